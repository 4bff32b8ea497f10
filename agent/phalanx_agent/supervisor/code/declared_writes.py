"""What a job says that it writes, which is all there is to go by where the kernel cannot tell.

Each of its Pythons names a file before it writes it (see `kept_code.py`), and its shell scripts are read.
"""

import contextlib
import os
from pathlib import Path

from phalanx_agent.supervisor import records
from phalanx_agent.supervisor.lines import Lines
from phalanx_agent.supervisor.poller import READ_BYTES
from phalanx_common.code import selection
from phalanx_common.code.places import Places

LINE_BYTES_MAX = 4200


class DeclaredWrites:
    def __init__(self, mailbox: Path, places: Places) -> None:
        self._places, self._fifo = places, os.open(mailbox / records.WRITES, os.O_RDWR | os.O_NONBLOCK)
        self._lines = Lines(LINE_BYTES_MAX)
        self._heard: set[bytes] = set()

    @property
    def has_python(self) -> bool:
        """Whether a Python with adapters has started, and none was ignored. Each sends an empty line."""
        return b"" in self._heard and len(self._heard) < selection.FILES_MAX

    def hear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            lines = self._lines.feed(os.read(self._fifo, READ_BYTES))
            self._heard.update(lines[: selection.FILES_MAX - len(self._heard)])

    def includes(self, name: str) -> bool:
        path = Path(self._places.workdir, name)
        real_path = Path(os.path.realpath(path))
        return self._places.effects.writes(real_path) or not self._heard.isdisjoint(
            map(key_of, (path, real_path))
        )

    def has_json_beside(self, name: str) -> bool:
        """A library that saves a model's JSON files leaves some of them to its compiled code."""
        if not (os.path.dirname(name) and (key := key_of(Path(self._places.workdir, name)))):
            return False
        folder = key.partition(b" ")[0] + b" "
        return any(each.startswith(folder) and each.endswith(b".json") for each in self._heard)

    def close(self) -> None:
        os.close(self._fifo)


def key_of(path: Path) -> bytes | None:
    """A Python knows a file by its folder's inode and its name, which are the same in any container."""
    with contextlib.suppress(OSError):
        return b"%d %s" % (path.parent.stat().st_ino, os.fsencode(path.name))
    return None
