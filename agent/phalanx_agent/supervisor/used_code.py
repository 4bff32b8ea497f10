"""Keeping the code that a job turns out to use, and that nobody could foresee when it was submitted.

Each Python on the job's first node names the files that it runs (see `sitecustomize.py`). Those that the
snapshot lacks are added to it, so that every later attempt runs what this one did.
"""

import contextlib
import fcntl
import os
import threading
import time
from pathlib import Path
from typing import NamedTuple

from phalanx_agent.supervisor.lines import Lines
from phalanx_agent.supervisor.submitted_code import SubmittedCode, invocation_of, listed
from phalanx_common.code import places, selection, snapshots
from phalanx_proto.protocol import Code, Launch

PIPE_BYTES = 1 << 20
PATH_BYTES_MAX = 4096
REMARKS_MAX = 3
_CLOCK_OF_FILES = 5  # This is CLOCK_REALTIME_COARSE, which may be some milliseconds behind the other.


class Addition(NamedTuple):
    code: Code
    files: selection.Files
    remarks: list[str]


class UsedCode:
    def __init__(self, launch: Launch, fifo: Path | None) -> None:
        self._launch, self._began_ns = launch, time.clock_gettime_ns(_CLOCK_OF_FILES)
        self._fifo = os.open(fifo, os.O_RDWR | os.O_NONBLOCK) if fifo else None
        if self._fifo:
            with contextlib.suppress(OSError):  # Each account has a limit on the size of its pipes.
                fcntl.fcntl(self._fifo, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        self._lines = Lines(PATH_BYTES_MAX)
        self._heard: set[bytes] = set()
        self._waiting: list[str] = []
        self._searched: set[Path] = set()
        self._old_folders: set[str] = set()
        self._remarks_left = REMARKS_MAX
        self._thread: threading.Thread | None = None
        self._addition: Addition | None = None

    def poll(self, code: SubmittedCode, *, waits: bool) -> Addition | None:
        """Return the next addition to the snapshot. A thread makes it, since the fence must not wait."""
        self._hear()
        if self._waiting and not self._thread:
            code.listen()
            paths, self._waiting = self._waiting, []
            self._thread = threading.Thread(target=self._add, args=(code, paths), daemon=True)
            self._thread.start()
        if self._thread is None:
            return None
        self._thread.join(None if waits else 0)
        if self._thread.is_alive():
            return None
        addition, self._addition, self._thread = self._addition, None, None
        return addition or self.poll(code, waits=waits)

    def close(self) -> None:
        if self._fifo:
            os.close(self._fifo)

    def _hear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for line in self._lines.feed(os.read(self._fifo, PIPE_BYTES)) if self._fifo else ():
                is_path = line.startswith(b"/") and b"\0" not in line
                if is_path and line not in self._heard and len(self._heard) < selection.FILES_MAX:
                    self._heard.add(line)
                    self._waiting.append(os.fsdecode(line))

    def _add(self, submitted: SubmittedCode, paths: list[str]) -> None:
        code = submitted.code
        try:
            kept = snapshots.read_manifest(code.manifest)
        except (OSError, ValueError):  # Only the submitting host has the snapshot, or it has been deleted.
            return
        found = places.of_use(invocation_of(self._launch), paths)
        used, beside = selection.files_in_use(found, kept, self._searched)
        beside = {name: each for name, each in beside.items() if each.st_ctime <= code.taken_at}
        self._old_folders |= set(map(os.path.dirname, beside))

        def may_be_own_work(name: str) -> bool:
            """The job must be free to make that again. If writes are not heard, its neighbours' age tells."""
            if used[name].st_ctime_ns < self._began_ns:
                return False
            if (has_written := submitted.has_written(name)) is not None:
                return has_written
            return found.copies or os.path.dirname(name) not in self._old_folders

        if not (used := {name: each for name, each in used.items() if not may_be_own_work(name)}):
            return
        late, files = [name for name, each in used.items() if each.st_ctime > code.taken_at], beside | used
        remark = f"runs {listed(late)} as changed after submission, since nothing showed that it was needed"
        try:
            code = snapshots.add(code, self._launch.workdir, files)
        except (OSError, ValueError) as error:
            problem = error.strerror if isinstance(error, OSError) else error
            remark = f"a restart would see {listed(list(used))} as it is then, for want of a copy: {problem}"
            self._addition = Addition(code, {}, self._rationed(remark))
        else:
            self._addition = Addition(code, files, self._rationed(remark) if late else [])

    def _rationed(self, remark: str) -> list[str]:
        self._remarks_left -= 1
        return [remark] if self._remarks_left >= 0 else []
