"""fanotify(7) tells of the writes through one mount, and so of one task's, which has mounts of its own.

Only root may use it. Files are known by their handles, which a rename does not change.
"""

import ctypes
import os
import struct

from phalanx_agent.supervisor.mounts import checked, libc

MODIFY, CLOSE_WRITE = 0x2, 0x8

_CLOEXEC, _NONBLOCK, _REPORT_FID = 0x1, 0x2, 0x200
_MARK_ADD, _MARK_MOUNT = 0x1, 0x10
_AT_FDCWD, _AT_SYMLINK_FOLLOW = -100, 0x400
_HANDLE_BYTES_MAX = 128


def new_group(*, reports_handles: bool) -> int:
    """Return a descriptor for events, each of which has a file's handle, or else an open descriptor of it."""
    flags = _CLOEXEC | _NONBLOCK | (_REPORT_FID if reports_handles else 0)
    return checked(libc.fanotify_init(flags, os.O_RDONLY | os.O_NONBLOCK))


def mark_mount(group: int, path: str, events: int) -> None:
    mask = ctypes.c_uint64(events)
    checked(libc.fanotify_mark(group, _MARK_ADD | _MARK_MOUNT, mask, _AT_FDCWD, os.fsencode(path)))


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
