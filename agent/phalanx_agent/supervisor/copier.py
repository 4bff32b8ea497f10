"""Copying the output of the ranks to shared storage. The storage worker does this, as the account of the job.

The node's log is the buffer: what cannot be copied now is tried again for as long as the node keeps it.
`phalanx_proto.logcopy` describes the files.
"""

import contextlib
import errno
import itertools
import math
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from phalanx_agent.supervisor import logs, records
from phalanx_proto import logcopy
from phalanx_proto.logcopy import Gap
from phalanx_proto.protocol import Launch, TaskId

COPY_BYTES = 1 << 20
RETRY_BYTES = 4096  # While the storage refuses them, reading more would be wasted.
LIMIT_BYTES = 1 << 30  # Of one rank in one attempt.
ENDING_BYTES = 1 << 20  # Kept beyond the limit, since the end says why a job stopped.
REWRITE_BYTES_MAX = 8 << 20
LEFT_BYTES_MIN = 256 << 20  # Copies leave this much of the disk that has the node's own logs.


class Copier:
    def __init__(
        self, task: records.Task, launch: Launch, source: Path, limit_bytes: int = LIMIT_BYTES
    ) -> None:
        first, task_id = launch.node_rank * launch.procs_per_node, task.assignment.id
        ranks = range(first, first + launch.procs_per_node) if launch.output_dir else ()
        self._copies = {
            rank: _Copy(Path(launch.output_dir), task_id, rank, limit_bytes, source) for rank in ranks
        }
        self._source = source
        self._output_dir = launch.output_dir
        self._has_begun = False
        self._has_complained = False

    def copy(self, for_s: float) -> str | None:
        """Copies for about this long, and returns a remark for the job's output if there is one.

        The last call has no limit of time. It comes after the ranks have ended, and finishes the files.
        """
        if not self._has_begun:
            self._has_begun = True
            for copy in self._copies.values():
                copy.set_aside_namesake()
        if for_s == math.inf:
            self._finish()
        else:
            self._catch_up([copy for copy in self._copies.values() if not copy.is_full], for_s)
        problem = next((copy.problem for copy in self._copies.values() if copy.problem), None)
        if problem is None or self._has_complained:
            return None
        self._has_complained = True
        return f"{logcopy.NOT_COPIED} {self._output_dir!r}: {problem}; --output chooses another place"

    def _catch_up(self, copies: list["_Copy"], for_s: float) -> None:
        deadline = time.monotonic() + for_s
        while copies and time.monotonic() < deadline:
            most_bytes = RETRY_BYTES if all(copy.problem for copy in copies) else COPY_BYTES
            pieces = logs.read(self._source, {copy.rank: copy.wanted for copy in copies}, most_bytes)
            copies = [
                self._copies[rank] for rank, offset, data in pieces if self._copies[rank].add(offset, data)
            ]

    def _finish(self) -> None:
        ends, copies = logs.ends(self._source), list(self._copies.values())
        self._catch_up([copy for copy in copies if not copy.is_full], math.inf)
        for copy in copies:
            copy.lift_limit(ends.get(copy.rank, 0))
        self._catch_up(copies, math.inf)
        for copy in copies:
            copy.finish(ends.get(copy.rank, 0))
        for copy in copies:  # This comes last because it is only tidying, and our time may run out.
            copy.drop_first_line()


class _Copy:
    """One rank's file. It is opened for each write, since a network file system sends data when it closes."""

    def __init__(self, directory: Path, task_id: TaskId, rank: int, limit_bytes: int, source: Path) -> None:
        self.rank = rank
        self._source = source
        self.problem = ""  # Why the latest write failed, if it did.
        self.is_full = False
        self._path = directory / task_id.log_name(rank)
        self._task_id = task_id
        self._limit_bytes: float = limit_bytes
        self._over_limit = f"a copy keeps only the first {limit_bytes:,} bytes and the last {ENDING_BYTES:,}"
        self._offset = 0  # How much of the rank's output is in the file, or is marked there as missing.
        self._skip_to = 0
        self._size = 0
        self._unmarked_bytes = 0  # How much output the file has after its last line of ours.
        self._is_finished = False

    @property
    def wanted(self) -> int:
        """The offset of the next byte to copy."""
        return max(self._offset, self._skip_to)

    def set_aside_namesake(self) -> None:
        """Another cluster, or this one before it was restored, may have had a job with the same id."""
        with contextlib.suppress(OSError):
            if self._path.exists():
                names = (Path(f"{self._path}.{number}") for number in itertools.count(1))
                self._path.rename(next(name for name in names if not name.exists()))

    def add(self, offset: int, data: bytes) -> bool:
        """Says whether it can take more."""
        try:
            with self._opened() as file:
                self._check_room(file)
                if self._size and os.fstat(file).st_size < self._size:
                    # Somebody has deleted or emptied it, so it starts again with what the node still has.
                    self._offset = self._size = 0
                    return True
                self._skip(
                    file,
                    offset,
                    "rotated away on the node before it was copied, or lost to a full disk there",
                )
                room = max(0, self._limit_bytes + len(logcopy.UNFINISHED) - self._size)
                self._append(file, data[: int(min(room, len(data)))])
                if len(data) > room:
                    self._append_line(file, self._mark(None, self._over_limit))
                    self.is_full = True
        except OSError as error:
            self.problem = error.strerror or "it cannot be written"
            return False
        self.problem = ""
        return not self.is_full

    def lift_limit(self, end: int) -> None:
        if self.is_full:
            self.is_full, self._limit_bytes, self._skip_to = False, math.inf, end - ENDING_BYTES

    def finish(self, end: int) -> None:
        """If even this fails, the first line still says that the copy is unfinished."""
        if not end:
            return
        reason = f"it could not be copied: {self.problem}" if self.problem else "the node's disk was full"
        with contextlib.suppress(OSError), self._opened() as file:
            if os.fstat(file).st_size < self._size:
                self._offset = self._size = self._unmarked_bytes = 0
                reason = "this file was deleted or emptied while the job ran"
            try:
                self._skip(file, end, reason)
            except OSError:
                if not self._size:  # An empty file would pass for that of a rank which printed nothing.
                    self._path.rename(f"{self._path}.disk-was-full")
                    return
                self._take_back(logcopy.MARK_BYTES_MAX)
                self._skip(file, end, reason)
            os.ftruncate(file, self._size)
            os.pwrite(file, logcopy.FINISHED, 0)
            self._is_finished = True

    def drop_first_line(self) -> None:
        """Leaves exactly what the rank printed, if nothing is missing."""
        if self._is_finished and self._size <= REWRITE_BYTES_MAX:
            fresh = self._path.with_name(f".{self._path.name}.new")
            try:
                fresh.write_bytes(self._path.read_bytes().removeprefix(logcopy.FINISHED))
                fresh.replace(self._path)
            except OSError:
                with contextlib.suppress(OSError):
                    fresh.unlink()

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW
        try:
            file = os.open(self._path, flags, 0o666)
        except FileNotFoundError:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            file = os.open(self._path, flags, 0o666)
        before = self._offset, self._size, self._unmarked_bytes
        try:
            yield file
        finally:
            try:
                os.close(file)
            except OSError:  # Only now does a network file system say that it had no room.
                self._offset, self._size, self._unmarked_bytes = before
                self.is_full = self._is_finished = False
                raise

    def _check_room(self, file: int) -> None:
        is_our_disk = os.fstat(file).st_dev == self._source.stat().st_dev
        if is_our_disk and shutil.disk_usage(self._source).free < LEFT_BYTES_MIN:
            raise OSError(errno.ENOSPC, "the node's disk is nearly full")

    def _skip(self, file: int, offset: int, reason: str) -> None:
        """Brings the file up to this offset, with a mark for whatever it lacks."""
        if not self._size:
            os.ftruncate(file, 0)
            self._append_line(file, logcopy.UNFINISHED)
        if offset > self._offset:
            is_by_choice = offset == self._skip_to
            self._append_line(file, self._mark(offset, self._over_limit if is_by_choice else reason))
            self._offset = offset

    def _mark(self, end: int | None, reason: str) -> bytes:
        return logcopy.mark(self._task_id, self.rank, Gap(self._offset, end, reason))

    def _append(self, file: int, data: bytes) -> None:
        while data:
            written = os.pwrite(file, data, self._size)
            self._size += written
            self._offset += written
            self._unmarked_bytes += written
            data = data[written:]

    def _append_line(self, file: int, line: bytes) -> None:
        """Writes all of it or none, since half a mark would be read as output."""
        written = 0
        try:
            while written < len(line):
                written += os.pwrite(file, line[written:], self._size + written)
        except OSError:
            os.ftruncate(file, self._size)
            raise
        self._size += written
        self._unmarked_bytes = 0

    def _take_back(self, most_bytes: int) -> None:
        """Gives up the last of the output, whose space on a full disk can then hold a mark."""
        taken = min(most_bytes, self._unmarked_bytes)
        self._size -= taken
        self._offset -= taken
        self._unmarked_bytes -= taken
