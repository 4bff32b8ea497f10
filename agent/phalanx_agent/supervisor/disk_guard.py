"""Keeps a task from filling the disk that has the agent's state and every job's log.

Its scratch space has a cap, but it may also write to /tmp or a home directory on that disk, where no kernel
limit applies to one task. So once little is left, its supervisor counts what it adds. The task has mount
namespaces of its own, so fanotify(7) marks on their mounts hear its writes and nobody else's. Files
that it writes through memory are found among its processes' mappings.

A task is stopped when it has added more than is left. Each such task thus leaves half of what it found, and a
task that writes little is never stopped for another's files.
"""

import contextlib
import ctypes
import errno
import math
import os
import shutil
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from phalanx_agent.supervisor import fanotify, limits, procfs
from phalanx_agent.supervisor.mounts import checked, closing, libc
from phalanx_agent.supervisor.poller import Poller

LOW_BYTES = 4 << 30
FILL_BYTES_PER_S = 20 << 30  # No disk fills faster, so this says how soon to look again.
LOOK_MIN_S, LOOK_MAX_S = 0.1, 5.0
FILES_KEPT = 1 << 16
CLOCK_TICK_S = 0.02  # The times of files lag by up to this.

_AT_EMPTY_PATH, _STATX_BTIME = 0x1000, 0x800
_STATX = struct.Struct("=80xqI164x")  # The time of birth of struct statx.


@dataclass(slots=True)
class _File:
    handle: bytes
    first_bytes: int
    last_bytes: int


class DiskGuard:
    def __init__(
        self,
        directory: Path,
        node: str,
        poller: Poller,
        processes: Callable[[], Iterable[int]],
        stop: Callable[[str], None],
    ) -> None:
        self.look_at = math.inf
        self._directory, self._node = directory, node
        self._poller, self._processes, self._stop = poller, processes, stop
        self._events: int | None = None
        self._marked: set[tuple[int, int]] = set()  # Each is a namespace, and a process that was in it.
        self._files: dict[tuple[int, float], _File] = {}  # The key is the inode and its time of birth.
        self._added_bytes = self._most_free_bytes = self._last_free_bytes = 0
        self._since = 0.0

    def look(self, now: float) -> None:
        """Start or stop counting, by how much is free. An agent that is not root cannot count."""
        self.look_at = now + LOOK_MAX_S
        with contextlib.suppress(OSError):
            free_bytes = shutil.disk_usage(self._directory).free
            if free_bytes > 2 * LOW_BYTES:
                self.close()
            elif free_bytes < LOW_BYTES:
                self._count_from(free_bytes)
            pause_s = (free_bytes - LOW_BYTES) / FILL_BYTES_PER_S
            self.look_at = now + min(max(pause_s, LOOK_MIN_S), LOOK_MAX_S)

    def close(self) -> None:
        if self._events is not None:
            self._poller.drop(self._events)
            os.close(self._events)
            self._events = None

    def _count_from(self, free_bytes: int) -> None:
        if self._events is None:
            self._events = fanotify.new_group(reports_handles=False)
            self._poller.watch(self._events, self._hear)
            self._marked = set()
            self._files, self._added_bytes, self._most_free_bytes = {}, 0, free_bytes
            self._since = time.time() - CLOCK_TICK_S
        pids = list(self._processes())
        self._mark_new_namespaces(pids)
        # Mappings are slow to list, and matter only while the disk fills far enough to stop a task.
        if free_bytes < min(self._last_free_bytes, self._most_free_bytes / 2):
            self._count(_mapped_files(pids, os.stat(self._directory).st_dev))
        self._last_free_bytes = free_bytes

    def _mark_new_namespaces(self, pids: Iterable[int]) -> None:
        """Steps and sessions bring new ones. A number is used again once a namespace's processes are gone."""
        members = set()
        for pid in pids:
            with contextlib.suppress(OSError):
                members.add((os.stat(f"/proc/{pid}/ns/mnt").st_ino, pid))
        known = {namespace for namespace, _ in members & self._marked} | {os.stat("/proc/self/ns/mnt").st_ino}
        for namespace, pid in members:
            if namespace not in known:
                with contextlib.suppress(OSError):
                    self._mark_mounts(pid)
                    known.add(namespace)
        self._marked = {each for each in members if each[0] in known}

    def _mark_mounts(self, pid: int) -> None:
        assert self._events is not None
        with closing(os.open(self._directory, os.O_PATH)) as directory:
            disk, _ = _mounts("self")[procfs.mount_id(directory)]
        for number, (device, point) in _mounts(pid).items():
            if device == disk:
                with (
                    contextlib.suppress(OSError),
                    closing(os.open(b"/proc/%d/root%s" % (pid, point), os.O_PATH)) as root,
                ):
                    if procfs.mount_id(root) == number:  # Otherwise another mount covers it.
                        fanotify.mark_mount(self._events, f"/proc/self/fd/{root}", fanotify.MODIFY)

    def _hear(self) -> None:
        assert self._events is not None
        with contextlib.suppress(OSError):
            self._count(fanotify.open_files(self._events))

    def _count(self, files: Iterable[int]) -> None:
        """Add what these files have grown by, and close them."""
        path = ""
        for file in files:
            with contextlib.suppress(OSError), closing(file):
                self._added_bytes += (grown_bytes := self._growth(file))
                if grown_bytes > 0:
                    path = os.readlink(f"/proc/self/fd/{file}")
        free_bytes = shutil.disk_usage(self._directory).free
        self._most_free_bytes = max(self._most_free_bytes, free_bytes)
        taken_bytes = self._most_free_bytes - free_bytes  # All the node's processes have taken this much.
        if path and min(self._added_bytes, taken_bytes) > free_bytes and self._recount() > free_bytes:
            self._stop(
                f"was stopped before it filled the disk that has the logs of {self._node}: only "
                f"{limits.size(free_bytes)} were left as it wrote {path!a:.300}; "
                "write to $TMPDIR or to shared storage, and delete what it left"
            )

    def _growth(self, descriptor: int) -> int:
        status, born_at = os.fstat(descriptor), _born_at(descriptor)
        size_bytes = status.st_blocks * 512
        if (file := self._files.get((status.st_ino, born_at))) is None:
            if len(self._files) >= FILES_KEPT:
                self._recount()
                for key in list(self._files)[: -FILES_KEPT // 2]:  # What these added stays in the sum.
                    del self._files[key]
            before = 0 if born_at >= self._since else size_bytes
            file = _File(fanotify.handle_of(f"/proc/self/fd/{descriptor}"), before, before)
            self._files[status.st_ino, born_at] = file
        grown_bytes, file.last_bytes = size_bytes - file.last_bytes, size_bytes
        return grown_bytes

    def _recount(self) -> int:
        """Take out the files that have been deleted again, of which no mark hears."""
        with closing(os.open(self._directory, os.O_RDONLY)) as disk:
            for key, file in list(self._files.items()):
                try:
                    os.close(checked(libc.open_by_handle_at(disk, file.handle, os.O_PATH)))
                except OSError as error:
                    if error.errno == errno.ESTALE:
                        self._added_bytes -= self._files.pop(key).last_bytes - file.first_bytes
        return self._added_bytes


def _mapped_files(pids: Iterable[int], device: int) -> Iterator[int]:
    """Open the files on a device that these processes can write through memory, of which no mark hears."""
    wanted = b"%02x:%02x" % (os.major(device), os.minor(device))
    for pid in pids:
        with contextlib.suppress(OSError):
            for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines():
                span, rights, _, where, _ = line.split(b" ", 4)
                if where == wanted and rights[1::2] == b"ws":
                    start, end = (int(each, 16) for each in span.split(b"-"))
                    yield os.open(f"/proc/{pid}/map_files/{start:x}-{end:x}", os.O_PATH)


def _mounts(pid: int | str) -> dict[int, tuple[bytes, bytes]]:
    """Give the device and the mount point of each mount that a process sees."""
    rows = (line.split(b" ") for line in Path(f"/proc/{pid}/mountinfo").read_bytes().splitlines())
    return {int(row[0]): (row[2], row[4].decode("unicode_escape").encode("latin-1")) for row in rows}


def _born_at(file: int) -> float:
    status = ctypes.create_string_buffer(_STATX.size)
    checked(libc.statx(file, b"", _AT_EMPTY_PATH, _STATX_BTIME, status))
    seconds, nanoseconds = _STATX.unpack(status.raw)
    return float(seconds + nanoseconds / 1e9)
