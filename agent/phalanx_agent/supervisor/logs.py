"""A rank's output on disk, rotated. Each segment is named for the offset of its first byte.

So an offset means the same for as long as the task is kept, and a reader can carry on from one.

Output that a full disk refuses still has its offsets, so the next segment shows how much was lost. As there
may be no next one, an empty file is named for the offset after the latest loss, and for whether the log has
been closed. Renaming that file needs no space.
"""

import contextlib
import os
import re
from functools import partial
from pathlib import Path

from phalanx_agent.supervisor import disk_reserve

SEGMENTS = 4
TAIL_BYTES = 4096

_NAME = re.compile(r"rank-(\d+)-(\d+)\.(log|open|closed)")


class Log:
    def __init__(self, directory: Path, rank: int, limit_bytes: int) -> None:
        self.tail = b""
        self._directory = directory
        self._rank = rank
        self._segment_bytes = max(1, limit_bytes // SEGMENTS)
        self._starts: list[int] = []
        self._offset = 0
        self._kept_to = 0  # The offset after the last byte that reached the disk.
        self._written = 0  # To the last segment.
        self._file: int | None = None
        self._is_closed = False
        self._end_file: Path | None = None
        self._note_end()  # Now, while there is still room for the file.

    def write(self, data: bytes) -> None:
        self.tail = (self.tail + data)[-TAIL_BYTES:]
        end = self._offset + len(data)
        with contextlib.suppress(OSError):  # A full disk costs the output, not the job.
            while self._offset < end:
                rest = data[self._offset - end :]
                self._offset += disk_reserve.drawing_on(self._directory.parent, partial(self._append, rest))
        self._offset = end
        if self._has_gap():
            self._note_end()

    def close(self) -> None:
        self._is_closed = True
        self._note_end()
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def last_lines(self) -> str:
        whole_lines = self.tail.partition(b"\n")[2] if self._offset > TAIL_BYTES else b""
        return (whole_lines or self.tail).decode(errors="replace")

    def _append(self, data: bytes) -> int:
        if not self._starts or self._written >= self._segment_bytes or self._has_gap():
            self._file = self._rotate()
        elif self._file is None:  # A remark may come after the ranks have ended.
            last = _segment(self._directory, self._rank, self._starts[-1])
            self._file = os.open(last, os.O_WRONLY | os.O_APPEND)
        written = os.write(self._file, data)
        self._written += written
        self._kept_to = self._starts[-1] + self._written
        return written

    def _has_gap(self) -> bool:
        return self._kept_to != self._offset

    def _note_end(self) -> None:
        path = self._directory / f"rank-{self._rank}-{self._offset}.{'closed' if self._is_closed else 'open'}"
        with contextlib.suppress(OSError):
            if self._end_file:
                self._end_file.rename(path)
            else:
                path.touch()
            self._end_file = path

    def _rotate(self) -> int:
        if self._file is not None:
            os.close(self._file)
            self._file = None
            if not self._written:  # Or every write that failed would push out a segment of real output.
                self._remove(self._starts.pop())
        if len(self._starts) >= SEGMENTS:
            self._remove(self._starts.pop(0))
        path = _segment(self._directory, self._rank, self._offset)
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.fchmod(file, 0o644)  # For the storage worker. The task's directory keeps everybody else out.
        self._starts.append(self._offset)
        self._written = 0
        return file

    def _remove(self, start: int) -> None:
        _segment(self._directory, self._rank, start).unlink(missing_ok=True)


def read(directory: Path, offsets: dict[int, int], most_bytes: int) -> list[tuple[int, int, bytes]]:
    """The next piece of each rank that has one, as (rank, offset, data). Advances `offsets`."""
    starts: dict[int, list[int]] = {}
    for name in _names(directory):
        if name[3] == "log":
            starts.setdefault(int(name[1]), []).append(int(name[2]))
    pieces = []
    for rank in sorted(offsets.keys() & starts.keys()):
        for start in sorted(starts[rank]):
            offset = max(offsets[rank], start)
            with (
                contextlib.suppress(FileNotFoundError),
                _segment(directory, rank, start).open("rb", 0) as file,
            ):
                if data := os.pread(file.fileno(), most_bytes, offset - start):
                    pieces.append((rank, offset, data))
                    offsets[rank] = offset + len(data)
                    break
    return pieces


def ends(directory: Path) -> dict[int, int]:
    """How many bytes each rank has printed, including any that were lost."""
    found: dict[int, int] = {}
    for name in _names(directory):
        with contextlib.suppress(FileNotFoundError):
            rank, end = int(name[1]), int(name[2]) + (directory / name[0]).stat().st_size
            found[rank] = max(end, found.get(rank, 0))
    return found


def is_open(directory: Path) -> bool:
    """Whether some rank's log has not been closed. Once its task is over, that log was cut short."""
    return any(name[3] == "open" for name in _names(directory))


def _names(directory: Path) -> list[re.Match[str]]:
    try:
        return list(filter(None, map(_NAME.fullmatch, os.listdir(directory))))
    except FileNotFoundError:
        return []


def _segment(directory: Path, rank: int, start: int) -> Path:
    return directory / f"rank-{rank}-{start}.log"
