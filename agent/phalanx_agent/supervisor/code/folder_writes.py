"""Telling a job's writes from its owner's edits where `own_writes.py` cannot, as on a network file system.

inotify(7) hears what this host does in a folder, but not who does it. A fanotify(7) mark on the same folder
gives each written file as an open descriptor, whose mount shows whether the writer was outside the job. NFS
turns a file that is deleted while open into a .nfs file, so that group is deaf to the job's working
directory, and is read at once.
"""

import contextlib
import os
import struct
import time
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from phalanx_agent.supervisor import fanotify, procfs
from phalanx_agent.supervisor.mounts import checked, closing, libc
from phalanx_agent.supervisor.privileged import MakeGroup, Preparer

READS_MAX = 64
RENAME_WAIT_S = 2.0  # A file is often written under another name, and then renamed.

_CLOSE_WRITE, _MOVED_FROM, _MOVED_TO, _OVERFLOW, _IGNORED = 0x8, 0x40, 0x80, 0x4000, 0x8000
_EVENT = struct.Struct("=iIII")  # The watch, the mask, the cookie and the name's length of inotify_event.

_Item = TypeVar("_Item")
_File = tuple[int, str]  # This is the watch of its folder, and its name.


class FolderWrites:
    def __init__(self, workdir: str, preparer: Preparer, other_writer: Callable[[int], str | None]) -> None:
        """`other_writer` says who else has a mount, by its number, or returns None if it is the job's."""
        self._workdir, self._preparer, self._other_writer = workdir, preparer, other_writer
        self._inotify: int | None = None
        self.group: int | None = None  # `hear` must be called as soon as this can be read.
        self._folders: dict[str, tuple[int, int] | None] = {}  # Each has its watch and its inode.
        self._unmarked: set[int] = set()  # fanotify does not hear these watches' folders.
        self._deleted: set[int] = set()
        self._paths: dict[_File, str] = {}
        self._is_own: dict[str, bool | None] = {}
        self._other_jobs: dict[str, str] = {}
        self._written = _Recent[_File | int]()  # It has files, and the cookies of their renames.
        self._written_by_others = _Recent[tuple[int, int]]()
        self._mounts = _Recent[int]()  # To find a mount's owner takes a look through the processes.

    def watch(self, path: str) -> bool:
        """Say whether the file can be watched. Its path must have no links."""
        folder, name = os.path.split(path)
        if folder not in self._folders:
            self._folders[folder] = self._watch_folder(folder)
        if watched := self._folders[folder]:
            self._paths[watched[0], name] = path
        return bool(watched)

    def hear(self) -> bool:
        """Say whether this host has written a watched file since the last call."""
        for each in (self._written, self._written_by_others, self._mounts):
            each.forget_old()
        was_heard = dict(self._changes_here())
        self._hear_others()
        for file in was_heard:
            if not self._is_own.get(self._paths[file]):
                self._judge(file, was_heard[file])
        return bool(was_heard)

    def is_own(self, path: str) -> bool | None:
        """Say whether the job has written a watched file. Returns None if that cannot be known."""
        folder = os.path.dirname(path)
        with contextlib.suppress(OSError):
            if (
                (watched := self._folders.get(folder))
                and watched[0] not in self._deleted
                and watched[1] == os.stat(folder).st_ino
            ):
                return self._is_own.get(path, False)
        # The folder has been replaced, and nothing was heard in the new one.
        self._folders.pop(folder, None)
        for each in [each for each in self._paths.values() if os.path.dirname(each) == folder]:
            self._is_own[each] = None
            self.watch(each)
        return None

    def other_job(self, path: str) -> str:
        return self._other_jobs.pop(path, "")

    def close(self) -> None:
        for each in filter(None, (self._inotify, self.group)):
            os.close(each)

    def _watch_folder(self, folder: str) -> tuple[int, int] | None:
        try:
            self._inotify = self._inotify or checked(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
            inode, mask = os.stat(folder).st_ino, _CLOSE_WRITE | _MOVED_FROM | _MOVED_TO
            watch = checked(libc.inotify_add_watch(self._inotify, os.fsencode(folder), mask))
        except OSError:
            return None
        try:
            self.group = self.group or self._preparer.ask(MakeGroup(os.fsencode(self._workdir)))[0]
            fanotify.mark_folder(self.group, folder, fanotify.CLOSE_WRITE)
        except OSError:
            self._unmarked.add(watch)
        return watch, inode

    def _changes_here(self) -> Iterator[tuple[_File, bool]]:
        """Give each watched file that may have changed, and whether its writing was heard, by any name."""
        for file, mask, cookie in self._events():
            if mask & _OVERFLOW:
                yield from ((each, False) for each in self._paths)
            elif mask & _IGNORED:  # The folder has been deleted, and a new one may get its inode.
                self._deleted.add(file[0])
            elif mask & _CLOSE_WRITE:
                self._written.add(file)
            elif mask & _MOVED_FROM and file in self._written:
                self._written.add(cookie)
            if mask & (_CLOSE_WRITE | _MOVED_TO) and file in self._paths:
                yield file, bool(mask & _CLOSE_WRITE) or cookie in self._written

    def _events(self) -> Iterator[tuple[_File, int, int]]:
        with contextlib.suppress(BlockingIOError):
            for _ in range(READS_MAX if self._inotify else 0):
                data, at = os.read(self._inotify or 0, 1 << 16), 0
                while at < len(data):
                    watch, mask, cookie, length = _EVENT.unpack_from(data, at)
                    at += _EVENT.size + length
                    yield (watch, os.fsdecode(data[at - length : at].rstrip(b"\0"))), mask, cookie

    def _hear_others(self) -> None:
        for _ in range(READS_MAX if self.group else 0):
            try:
                files = fanotify.open_files(self.group or 0)
            except BlockingIOError:
                return
            except OSError:  # The file has gone from the server.
                continue
            for file in files:
                with contextlib.suppress(OSError), closing(file):
                    if (mount := procfs.mount_id(file)) not in self._mounts:
                        self._mounts.add(mount, self._other_writer(mount))
                    if (writer := self._mounts.get(mount)) is not None:
                        self._written_by_others.add(_identity(os.stat(file)), writer)

    def _judge(self, file: _File, was_heard: bool) -> None:
        self._is_own[path := self._paths[file]] = None
        with contextlib.suppress(OSError):
            if was_heard and file[0] not in self._unmarked:
                other = self._written_by_others.get(_identity(os.stat(path)))
                self._is_own[path], self._other_jobs[path] = other is None, other or ""


class _Recent(Generic[_Item]):
    """It remembers items, each with its writer, for as long as a rename may follow."""

    def __init__(self) -> None:
        self._items: dict[_Item, tuple[str | None, float]] = {}

    def __contains__(self, item: _Item) -> bool:
        return item in self._items

    def get(self, item: _Item) -> str | None:
        return self._items[item][0] if item in self._items else None

    def add(self, item: _Item, writer: str | None = "") -> None:
        self._items[item] = writer, time.monotonic()

    def forget_old(self) -> None:
        since = time.monotonic() - RENAME_WAIT_S
        self._items = {item: value for item, value in self._items.items() if value[1] > since}


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
