"""Whether a task has written a file, by the best evidence that its node has.

The kernel tells through `own_writes.py` on the local disk of the working directory, and through
`folder_writes.py` elsewhere. Both need root. Failing that, `declared_writes.py` has the job's own word.
"""

import contextlib
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import psutil

from phalanx_agent.supervisor import environment, processes, procfs
from phalanx_agent.supervisor.code.declared_writes import DeclaredWrites
from phalanx_agent.supervisor.code.folder_writes import FolderWrites
from phalanx_agent.supervisor.code.own_writes import HANDLES_KEPT, OwnWrites
from phalanx_agent.supervisor.mounts import closing
from phalanx_agent.supervisor.privileged import Preparer
from phalanx_common.code import selection
from phalanx_common.code.places import Places
from phalanx_proto.protocol import Launch

SAVE_S = 1.0  # An editor takes less than this from writing a file to renaming it.
EDITOR = re.compile(r"jupyter(lab|[- ](lab|notebook|server))|jupyter\w*\.sh|code-server|code tunnel|\bsshd\b")

CLOCK_OF_FILES = 5  # This is CLOCK_REALTIME_COARSE, which may be some milliseconds behind the other.
_MAKE_MOUNTS = frozenset({"apptainer", "singularity", "enroot", "podman", "ch-run", "bwrap", "unshare"})


class Witness:
    def __init__(
        self, launch: Launch, places: Places, mailbox: Path, own_writes: OwnWrites | None, preparer: Preparer
    ) -> None:
        self.began_ns = time.clock_gettime_ns(CLOCK_OF_FILES)
        self.declared = DeclaredWrites(mailbox, places)
        self.unheard: set[str] = set()  # Only a look shows that one of these has changed.
        self._workdir, self._places, self._own_writes = launch.workdir, places, own_writes
        self._folder_writes = FolderWrites(launch.workdir, preparer, self._other_writer)
        self._by_folder: set[str] = set()
        self._is_contained = bool(launch.container) or "--container-image" in places.names
        self._makes_mounts = not _MAKE_MOUNTS.isdisjoint(places.names)
        self._mount_of = cache(_mount_of)

    @property
    def descriptors(self) -> list[int]:
        """`listen` must be called as soon as one of these can be read."""
        return [self._folder_writes.group] if self._folder_writes.group else []

    @property
    def count(self) -> int:
        return self._own_writes.count if self._own_writes else 0

    def watch(self, names: Iterable[str]) -> None:
        for name in names:
            if not self._is_on_own_mount(name):
                is_watched = self._folder_writes.watch(self.real_path(name))
                (self._by_folder if is_watched else self.unheard).add(name)

    def listen(self) -> bool:
        """Say whether a watched file may have been written on this host since the last call."""
        self.declared.hear()
        return self._folder_writes.hear() | bool(self._own_writes and self._own_writes.hear())

    def refresh_named(self) -> None:
        """An NFS client may go on showing a file's old time for a minute, unless the file is opened."""
        for path in self._places.named if self._by_folder else ():
            if selection.name_of(path, self._places) in self._by_folder and path.suffix != ".py":
                with contextlib.suppress(OSError):
                    os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))

    def close(self) -> None:
        self.declared.close()
        self._folder_writes.close()

    def has_written(self, name: str, since_count: int = 0) -> bool | None:
        """Returns None if that cannot be known. It is sure only of the time since `count` was that."""
        heard = self._heard(name, since_count)
        return True if heard is None and self.declared.includes(name) else heard

    def has_changed(
        self, name: str, status: os.stat_result, inode_before: str, since_count: int
    ) -> bool | None:
        """Say whether a change that has just been noticed is the task's. Returns None if it may well be."""
        has_written = self.has_written(name, since_count)
        is_replaced = str(status.st_ino) != inode_before
        if has_written or (is_replaced and self._has_moved_in(name, status, is_heard=has_written is False)):
            return True
        if has_written is False or self._places.effects.may_write(Path(self.real_path(name))):
            return has_written
        if name.endswith(".json"):  # Compiled libraries write that, but other settings come through Python.
            return self.declared.has_json_beside(name) or None
        return False if selection.is_source(name) or self.declared.has_python else None

    def other_job(self, name: str) -> str:
        """Return the job of this host that has written a file, which may have hidden this task's write."""
        return self._folder_writes.other_job(self.real_path(name)) if name in self._by_folder else ""

    def _heard(self, name: str, since_count: int) -> bool | None:
        if self._own_writes and self._own_writes.includes(os.path.join(self._workdir, name)):
            return True
        if name in self._by_folder:
            return self._folder_writes.is_own(self.real_path(name))
        return False if self._is_on_own_mount(name) and self.count - since_count < HANDLES_KEPT else None

    def _has_moved_in(self, name: str, status: os.stat_result, *, is_heard: bool) -> bool:
        """Nothing hears who renames or links a file. An editor renames one that it has only just written."""
        is_older = status.st_mtime_ns < self.began_ns or status.st_ctime - status.st_mtime > SAVE_S
        return is_older and (
            self._places.effects.may_move_to(Path(self._places.workdir, name))
            or os.path.islink(os.path.join(self._workdir, name))
            or self.declared.includes(name)
            or (self._places.effects.unpacks and not is_heard)
        )

    def _is_on_own_mount(self, name: str) -> bool:
        """That is the working directory's, which in a container has nothing outside it."""
        if self._own_writes is None or self._makes_mounts or (self._is_contained and os.path.isabs(name)):
            return False
        path = os.path.join(self._workdir, name)
        try:
            folder = os.path.dirname(os.path.realpath(path) if os.path.islink(path) else path)
            return self._mount_of(folder) == self._mount_of(self._workdir)
        except OSError:
            return False

    def _other_writer(self, mount: int) -> str | None:
        """Return the job that has a mount, or nothing for a person. Returns None if it is this task's."""
        if mount in procfs.mount_ids(os.getpid()):
            return ""
        if any(mount in procfs.mount_ids(pid) for pid in _own_processes()):
            return None
        if pids := _processes_with(mount):
            return _job_of(pids)
        # It has gone since. It was a session's or another job's, unless this job has containers.
        return None if self._is_contained or self._makes_mounts else ""

    def real_path(self, name: str) -> str:
        return os.path.realpath(os.path.join(self._workdir, name))


def being_written() -> set[int]:
    """Return the inodes that the task has open for writing, since a write is heard only when it has ended."""
    return {inode for pid in _own_processes() for inode in procfs.open_to_write(pid)}


def _own_processes() -> list[int]:
    """A session's are left out, since what it writes is an edit."""
    return processes.with_descendants(pid for pid in processes.children(os.getppid()) if not _is_session(pid))


def _is_session(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return environment.IN_SESSION in psutil.Process(pid).environ()
    return False


def _processes_with(mount: int) -> list[int]:
    """Only the account's own can be seen."""
    members = defaultdict(list)
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            members[os.readlink(f"/proc/{pid}/ns/mnt")].append(pid)
    return next((pids for pids in members.values() if mount in procfs.mount_ids(pids[0])), [])


def _job_of(pids: list[int]) -> str:
    """Returns nothing if a person works through these processes."""
    job = ""
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            variables = (process := psutil.Process(pid)).environ()
            if environment.IN_SESSION in variables or EDITOR.search(" ".join(process.cmdline())):
                return ""
            job = variables.get("PHALANX_JOB_ID", job)
    return job and f"job {job}"


def _mount_of(folder: str) -> int:
    with closing(os.open(folder, os.O_PATH)) as descriptor:
        return procfs.mount_id(descriptor)
