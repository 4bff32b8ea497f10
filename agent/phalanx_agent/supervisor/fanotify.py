"""fanotify(7) tells of the writes through one mount, and so of one task's, which has mounts of its own.

Only root may make a group or mark a mount. Files are known by their handles, which a rename does not change.
"""

import ctypes
import os
import struct

from phalanx_agent.supervisor.mounts import checked, libc

MODIFY, CLOSE_WRITE = 0x2, 0x8

_CLOEXEC, _NONBLOCK, _REPORT_FID = 0x1, 0x2, 0x200
_MARK_ADD, _MARK_MOUNT, _MARK_IGNORED_FOR_GOOD = 0x1, 0x10, 0x60
_ON_CHILD = 0x8000000
_AT_FDCWD, _AT_SYMLINK_FOLLOW = -100, 0x400
_HANDLE_BYTES_MAX = 128
_EVENT = struct.Struct("=16xi4x")  # The descriptor of fanotify_event_metadata.


def new_group(*, reports_handles: bool) -> int:
    """Return a descriptor for events, each of which has a file's handle, or else an open descriptor of it."""
    flags = _CLOEXEC | _NONBLOCK | (_REPORT_FID if reports_handles else 0)
    return checked(libc.fanotify_init(flags, os.O_RDONLY | os.O_NONBLOCK))


def mark_mount(group: int, path: str, events: int) -> None:
    _mark(group, _MARK_MOUNT, events, path)


def ignore_mount(group: int, path: str, events: int) -> None:
    _mark(group, _MARK_MOUNT | _MARK_IGNORED_FOR_GOOD, events, path)


def mark_folder(group: int, path: str, events: int) -> None:
    """Hear of the files that lie directly in a folder, through whichever mount."""
    _mark(group, 0, events | _ON_CHILD, path)


def open_files(group: int) -> list[int]:
    """Read some events of a group that reports no handles. The caller must close each file."""
    events = _EVENT.iter_unpack(os.read(group, 64 * _EVENT.size))
    return [file for [file] in events if file >= 0]  # Otherwise the queue has overflowed.


def handle_of(path: str) -> bytes:
    """Return a file's handle, or an empty one if it has none."""
    handle = ctypes.create_string_buffer(struct.pack("=I", _HANDLE_BYTES_MAX), 8 + _HANDLE_BYTES_MAX)
    mount_id = ctypes.byref(ctypes.c_int())
    failed = libc.name_to_handle_at(_AT_FDCWD, os.fsencode(path), handle, mount_id, _AT_SYMLINK_FOLLOW)
    return bytes(8) if failed else handle_in(handle.raw)


def handle_in(data: bytes) -> bytes:
    """Return the struct file_handle with which the data begins."""
    size: int = struct.unpack_from("=I", data)[0]
    return data[: 8 + size]


def _mark(group: int, flags: int, events: int, path: str) -> None:
    mask = ctypes.c_uint64(events)
    checked(libc.fanotify_mark(group, _MARK_ADD | flags, mask, _AT_FDCWD, os.fsencode(path)))
