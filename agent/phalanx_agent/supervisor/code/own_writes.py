"""Telling the files that a job writes from those that its owner edits.

The job runs in a mount namespace of its own, so a fanotify(7) mark on its mount of the working directory
hears the job's writes and nobody else's.
"""

import contextlib
import ctypes
import os
import struct
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from phalanx_agent.supervisor import fanotify
from phalanx_agent.supervisor.accounts import Account
from phalanx_agent.supervisor.mounts import checked, closing, enter, file_rights_of, libc, returning
from phalanx_common.images import Mount

HANDLES_KEPT = 4096
_SYS_PIDFD_GETFD = ctypes.c_long(438)
_EVENT = struct.Struct("=I2xH12xi")  # The length, the header's length and the pid of fanotify_event_metadata.
_HANDLE_AT = 12  # The handle follows the record's header and the file system's id.


class OwnWrites:
    def __init__(self, descriptor: int | None = None) -> None:
        """Call this and `watch` as root. Both raise OSError if the kernel or the file system cannot."""
        self.descriptor = descriptor or fanotify.new_group(reports_handles=True)
        self._handles: deque[bytes] = deque(maxlen=HANDLES_KEPT)
        self.count = 0  # Of so many writes, only the latest are remembered.

    @classmethod
    def of_process(cls, pid: int, descriptor: int) -> "OwnWrites":
        with closing(os.pidfd_open(pid)) as process:
            return cls(checked(libc.syscall(_SYS_PIDFD_GETFD, process, descriptor, 0)))

    def watch(self, namespace: int, workdir: str, extra: Iterable[str], account: Account | None) -> None:
        """A container may also see the directory, or a part of it, through its `extra` mounts."""
        paths = [workdir]
        for each in map(Mount.of, extra):
            paths.append(each.target if Path(each.source).is_relative_to(workdir) else each.inside(workdir))
        with returning(), file_rights_of(account):
            enter(namespace)
            for path in filter(None, paths):
                fanotify.mark_mount(self.descriptor, path, fanotify.CLOSE_WRITE)

    def hear(self) -> bool:
        """Say whether the job has written any file since the last call."""
        count_before = self.count
        with contextlib.suppress(BlockingIOError):
            for _ in range(HANDLES_KEPT // 64):
                data = os.read(self.descriptor, 4096)
                while data:
                    length, header_length, pid = _EVENT.unpack_from(data)
                    if pid != os.getpid() and length > header_length:
                        self._handles.append(fanotify.handle_in(data[header_length + _HANDLE_AT : length]))
                        self.count += 1
                    data = data[length:]
        return self.count > count_before

    def includes(self, path: str) -> bool:
        return fanotify.handle_of(path) in self._handles
