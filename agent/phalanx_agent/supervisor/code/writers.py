"""Who has changed a job's code: this job, another one, or a person.

Each job leaves a mark for every kept file that it writes, where later attempts and other jobs can find it. A
change that has no mark is an edit. A job's writes are heard through `own_writes.py` on a local disk, and
through `local_writes.py` on a network file system.
"""

import contextlib
import os
import re
import time
from collections.abc import Container, Iterable, Mapping
from itertools import filterfalse
from pathlib import Path

import psutil

from phalanx.job import fence
from phalanx_agent.supervisor import environment, processes, procfs
from phalanx_agent.supervisor.code.local_writes import LocalWrites
from phalanx_agent.supervisor.code.own_writes import HANDLES_KEPT, OwnWrites
from phalanx_common.code import selection, snapshots
from phalanx_common.code.store import (
    Store,
    own_cache,
    signature,
    stores_beside,
)
from phalanx_proto.protocol import Code, Launch

UNKNOWN = "unknown"
LOOKS_SHARE = 0.02  # Looking for changes takes at most this share of the time.
RENAME_WAIT_S = 2.0  # A file is often written under another name, and then renamed.
# Configuration is read early on, so the pause between looks grows with the attempt's age.
PAUSE_PER_AGE, PAUSE_MAX_S = 0.02, 5.0
SAVE_S = 1.0  # An editor takes less than this from writing a file to renaming it.

_CLOCK_OF_FILES = 5  # This is CLOCK_REALTIME_COARSE, which may be some milliseconds behind the other.
_EDITOR = re.compile(
    r"jupyter(lab|[- ](lab|notebook|server))|jupyter\w*\.sh|code-server|code tunnel|\bsshd\b"
)


class Writers:
    def __init__(
        self,
        launch: Launch,
        code: Code,
        me: str,
        command: str,
        moved: Container[str],
        own_writes: OwnWrites | None,
    ) -> None:
        self.me, self.is_editor, self._moved = me, bool(_EDITOR.search(command)), moved
        self.pause_s = 0.0  # The next look comes at least this long after the last.
        self._workdir, self._own_writes = launch.workdir, own_writes
        self._is_first_node = launch.node_rank == 0
        self._is_contained = bool(launch.container) or "--container-image" in command
        self.began_ns = time.clock_gettime_ns(_CLOCK_OF_FILES)
        self._since_ns = snapshots.submitted_ns(code)
        self._private = Store(Path(launch.checkpoint_dir, fence.PRIVATE))
        # The job's account may not be the one that submitted it, and then cannot write in that one's store.
        self._stores = stores_beside(code, launch.workdir)
        # Jobs with other working directories may write the same files.
        self._shared = Store(own_cache())
        self._signatures: dict[str, str] = {}
        self._local_writes = LocalWrites()
        self._on_network: set[str] = set()
        self._missing: set[str] = set()
        self._unheard: set[str] = set()  # Nothing tells who writes these configuration files.
        self._began_at = self._looked_at = time.monotonic()
        self._busy_until, self._writes_before = 0.0, 0

    def watch(self, names: Iterable[str]) -> None:
        self.watch_since({name: self._signature(name) for name in names})

    def watch_since(self, signatures: Mapping[str, str]) -> None:
        self._signatures |= signatures
        for name in filterfalse(self.hears, signatures):
            if self._local_writes.watch(self._real_path(name)):
                self._on_network.add(name)
            else:
                self._cannot_hear(name)
        self._busy_until = time.monotonic() + self.pause_s + RENAME_WAIT_S

    def close(self) -> None:
        self._local_writes.close()

    def refresh(self) -> None:
        """Make sure that `of` knows the latest marks of other nodes."""
        for store in (*self._stores, self._private, self._shared):
            store.refresh_marks()

    def of(self, name: str) -> str:
        """Return the job that has written the file since the submission, or UNKNOWN, or nothing."""
        marks = [(each, name) for each in (*self._stores, self._private)]
        marks.append((self._shared, self._real_path(name)))
        return next(filter(None, (store.written_since(key, self._since_ns) for store, key in marks)), "")

    def is_generated(self, name: str) -> bool:
        """Whether any job of this working directory has ever written the file."""
        return any(each.written_since(name, 0) for each in self._stores)

    def look(self, *, wants_edits: bool = False, is_last: bool = False) -> list[str]:
        """Mark what the job has written, if a look is due. Returns the other files that have changed."""
        self.listen()
        began_at = time.monotonic()
        is_busy = began_at < self._busy_until
        pause_s = self.pause_s if is_busy else max(self.pause_s, self.idle_pause_s)
        if not is_last and began_at < self._looked_at + pause_s:
            return []
        names: Iterable[str] = self._unheard
        if is_busy or is_last or (wants_edits and self._is_first_node):
            names = self._signatures
        elif wants_edits:  # Python asks about its modules, so a thousand nodes need not all watch them.
            names = (name for name in self._signatures if not name.endswith(".py"))
        writes = self._own_writes.count if self._own_writes else 0
        others = self.look_at(names, is_last=is_last)
        self._looked_at, self._writes_before = time.monotonic(), writes
        self.pause_s = (self._looked_at - began_at) / LOOKS_SHARE
        return others

    @property
    def idle_pause_s(self) -> float:
        return min(PAUSE_MAX_S, (time.monotonic() - self._began_at) * PAUSE_PER_AGE)

    def look_at(self, names: Iterable[str], *, is_last: bool = False) -> list[str]:
        changed = {name: now for name in names if (now := self._signature(name)) != self._signatures[name]}
        for name, now in list(changed.items()):
            if now:
                self._missing.discard(name)
            elif not (is_last or name in self._missing):  # It may be only for a moment, while it is saved.
                self._missing.add(name)
                del changed[name]
        if not changed:
            return []
        being_written = self._being_written()  # A write is heard only once its file is closed.
        self.listen()
        writers = {name: self._writer(name, being_written) for name in changed}
        self._signatures |= changed
        for name, writer in writers.items():
            if writer == self.me or (writer and not self.of(name)):
                self.mark(name, writer)
        return [name for name, writer in writers.items() if writer != self.me]

    def listen(self) -> None:
        if self._local_writes.hear() | bool(self._own_writes and self._own_writes.hear()):
            self._busy_until = time.monotonic() + self.pause_s + RENAME_WAIT_S

    def hears(self, name: str) -> bool:
        return name in self._on_network or self._is_on_own_mount(name)

    def has_written(self, name: str) -> bool | None:
        """Say whether this task has written the file. Returns None if that cannot be known."""
        if self._own_writes is None:
            return None
        if self._own_writes.includes(os.path.join(self._workdir, name)):
            return True
        return False if self._is_on_own_mount(name) and self._own_writes.count < HANDLES_KEPT else None

    def mark(self, name: str, writer: str) -> None:
        """What someone saves through a job, as in Jupyter, is an edit in the eyes of every other job."""
        if writer == self.me and not self.is_editor:
            with contextlib.suppress(OSError):
                self._shared.mark_written(self._real_path(name), writer)
        for store in (self._private,) if self.is_editor else (*self._stores, self._private):
            with contextlib.suppress(OSError):
                store.mark_written(name, writer)
                return

    def is_gone(self, name: str) -> bool:
        try:
            os.stat(os.path.join(self._workdir, name))
        except OSError as error:
            return not isinstance(error, PermissionError)
        return False

    def _writer(self, name: str, being_written: set[int]) -> str:
        try:
            status = os.stat(os.path.join(self._workdir, name))
        except OSError:
            return "" if selection.is_source(name) else UNKNOWN  # Nothing hears who deletes an output.
        if name in self._on_network:
            if not self._local_writes.includes(self._real_path(name)):
                return ""
            if not _is_owner_here():
                return self.me
            self._cannot_hear(name)
        if self.has_written(name) or status.st_ino in being_written:
            return self.me
        if self._may_have_moved_in(name, status):
            return UNKNOWN
        has_missed_some = self._own_writes and self._own_writes.count - self._writes_before >= HANDLES_KEPT
        return UNKNOWN if name in self._unheard or has_missed_some else ""

    def _is_on_own_mount(self, name: str) -> bool:
        """That is the working directory's, which in a container has nothing outside it."""
        if self._own_writes is None:
            return False
        if not os.path.isabs(name):
            return True
        with contextlib.suppress(OSError):
            return not self._is_contained and os.stat(name).st_dev == os.stat(self._workdir).st_dev
        return False

    def _cannot_hear(self, name: str) -> None:
        self._on_network.discard(name)
        if not selection.is_source(name):
            self._unheard.add(name)

    def _may_have_moved_in(self, name: str, status: os.stat_result) -> bool:
        """Nothing hears who renames or links a file. An editor renames one that it has only just written."""
        is_replaced = not self._signatures[name].startswith(f"{status.st_ino} ")
        is_older = status.st_mtime_ns < self.began_ns or status.st_ctime - status.st_mtime > SAVE_S
        is_likely = os.path.basename(name) in self._moved or os.path.islink(os.path.join(self._workdir, name))
        return is_replaced and is_older and is_likely

    def _being_written(self) -> set[int]:
        """Return the inodes that the job has open for writing. What a session writes is an edit."""
        if self._own_writes is None:
            return set()
        ranks = [pid for pid in processes.children(os.getppid()) if not _is_session(pid)]
        return {inode for pid in processes.with_descendants(ranks) for inode in procfs.open_to_write(pid)}

    def _real_path(self, name: str) -> str:
        return os.path.realpath(os.path.join(self._workdir, name))

    def _signature(self, name: str) -> str:
        with contextlib.suppress(OSError):
            return signature(os.stat(os.path.join(self._workdir, name)))
        return ""


def _is_session(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return environment.IN_SESSION in psutil.Process(pid).environ()
    return False


def _is_owner_here() -> bool:
    """Whether the account has a process on this host through which a person might edit."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            is_ours = process.name().startswith("phalanx-") or process.status() == psutil.STATUS_ZOMBIE
            if process.uids().real != os.getuid() or is_ours:
                continue
            # A process that sets its title loses its variables.
            variables = next(filter(None, map(_job_variables, [process, *process.parents()])), None)
            if (
                not variables
                or environment.IN_SESSION in variables
                or _EDITOR.search(" ".join(process.cmdline()))
            ):
                return True
    return False


def _job_variables(process: psutil.Process) -> dict[str, str]:
    with contextlib.suppress(psutil.AccessDenied):
        if "PHALANX_JOB_ID" in (variables := process.environ()):
            return variables
    return {}
