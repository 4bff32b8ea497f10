"""Telling a job's writes from its owner's edits on a network file system.

fanotify cannot report file handles for NFS or FUSE, and its other mode holds each written file open, which
NFS turns into a .nfs file if the job deletes it. But there inotify(7) hears only what this host does, and
people edit on another.
"""

import contextlib
import os
import re
import struct
from functools import cached_property
from pathlib import Path

from phalanx_agent.supervisor.mounts import checked, libc

READS_MAX = 64

_ON_THE_NETWORK = re.compile(r"nfs4?|lustre|gpfs|beegfs|ceph|wekafs|panfs|cifs|smb3|9p|virtiofs|fuse(\..*)?")
_MODIFY, _MOVED_TO, _CREATE, _DELETE, _OVERFLOW = 0x2, 0x80, 0x100, 0x200, 0x4000
_EVENT = struct.Struct("=iI4xI")  # The watch, the mask and the name's length of inotify_event.


class LocalWrites:
    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._folders: dict[str, tuple[int, int] | None] = {}  # Each has its watch and its inode.
        self._is_written: dict[tuple[int, str], bool] = {}

    def watch(self, path: str) -> bool:
        """Say whether the file is on the network, and can be watched. Its path must have no links."""
        folder, name = os.path.split(path)
        if folder not in self._folders:
            self._folders[folder] = self._watch_folder(folder)
        if watched := self._folders[folder]:
            self._is_written.setdefault((watched[0], name), False)
        return bool(watched)

    def hear(self) -> bool:
        """Say whether this host has written a watched file since the last call."""
        written: list[tuple[int, str]] = []
        with contextlib.suppress(BlockingIOError):
            for _ in range(READS_MAX if self._descriptor else 0):
                data, at = os.read(self._descriptor or 0, 1 << 16), 0
                while at < len(data):
                    watch, mask, length = _EVENT.unpack_from(data, at)
                    at += _EVENT.size + length
                    file = watch, os.fsdecode(data[at - length : at].rstrip(b"\0"))
                    written += self._is_written if mask & _OVERFLOW else self._is_written.keys() & [file]
        self._is_written |= dict.fromkeys(written, True)
        return bool(written)

    def includes(self, path: str) -> bool:
        """Whether this host may have written the file. Nothing is heard in a folder that was replaced."""
        folder, name = os.path.split(path)
        with contextlib.suppress(OSError):
            if (watched := self._folders.get(folder)) and watched[1] == os.stat(folder).st_ino:
                return self._is_written.get((watched[0], name), True)
        return True

    def close(self) -> None:
        if self._descriptor:
            os.close(self._descriptor)

    def _watch_folder(self, folder: str) -> tuple[int, int] | None:
        with contextlib.suppress(OSError):
            status = os.stat(folder)
            if status.st_dev in self._network_devices:
                self._descriptor = self._descriptor or checked(
                    libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
                )
                mask = _MODIFY | _MOVED_TO | _CREATE | _DELETE
                return checked(
                    libc.inotify_add_watch(self._descriptor, os.fsencode(folder), mask)
                ), status.st_ino
        return None

    @cached_property
    def _network_devices(self) -> set[int]:
        table = os.fsdecode(Path("/proc/self/mountinfo").read_bytes())
        return {
            os.makedev(int(major), int(minor))
            for major, minor, kind in re.findall(r"(?m)^\d+ \d+ (\d+):(\d+) .* - (\S+)", table)
            if _ON_THE_NETWORK.fullmatch(kind)
        }
