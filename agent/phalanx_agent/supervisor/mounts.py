"""Mount namespaces, through which a job sees other files than the rest of its node does."""

import ctypes
import os
import socket
import stat
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from phalanx_agent.supervisor.accounts import Account

_CLONE_NEWNS, _CLONE_NEWUTS, _CLONE_NEWUSER = 0x20000, 0x4000000, 0x10000000
_MS_NOSUID, _MS_NODEV, _MS_BIND, _MS_REC, _MS_SLAVE = 2, 4, 0x1000, 0x4000, 0x80000
# These calls have the same numbers on every architecture.
_SYS_OPEN_TREE, _SYS_MOVE_MOUNT, _SYS_MOUNT_SETATTR = map(ctypes.c_long, (428, 429, 442))
_AT_FDCWD, _CLONE_RECURSIVE, _FROM_DESCRIPTOR_THROUGH_LINKS = -100, 0x8001, 0x34
_READ_ONLY, _WHOLE_TREE, _MNT_DETACH = 1, 0x9000, 2

libc = ctypes.CDLL(None, use_errno=True)


class Overlay(NamedTuple):
    """The job sees the file `source` in the place of `target`."""

    source: bytes
    target: bytes


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def unshare() -> None:
    """Give this process a namespace that hears of the host's mounts, and keeps its own to itself."""
    if (uid := os.geteuid()) == 0:
        checked(libc.unshare(_CLONE_NEWNS))
    else:
        gid = os.getegid()
        checked(libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNS))
        for name, text in (
            ("setgroups", "deny"),
            ("uid_map", f"{uid} {uid} 1"),
            ("gid_map", f"{gid} {gid} 1"),
        ):
            Path("/proc/self", name).write_text(text)
    checked(libc.mount(None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_SLAVE), None))


def join(path: str) -> None:
    with closing(os.open(path, os.O_RDONLY)) as namespace:
        enter(namespace)


def enter(namespace: int) -> None:
    """This also takes the process to the namespace's root."""
    checked(libc.setns(namespace, _CLONE_NEWNS))


def own_namespace() -> int:
    return os.open("/proc/self/ns/mnt", os.O_RDONLY)


@contextmanager
def returning() -> Iterator[None]:
    """Come back to this namespace and its root, wherever the block goes."""
    with closing(own_namespace()) as home:
        try:
            yield
        finally:
            enter(home)


def mount(source: str, target: str, kind: str = "", options: str = "") -> None:
    """Mount a file system on which no file is a device or gives privileges. With no `kind` it is a bind."""
    flags = ctypes.c_ulong(_MS_NOSUID | _MS_NODEV if kind else _MS_BIND)
    checked(libc.mount(os.fsencode(source), os.fsencode(target), kind.encode(), flags, options.encode()))


def clone(path: str) -> int:
    """Return a copy of the mounts at and below a path, which `attach` can put in another namespace."""
    return checked(
        libc.syscall(_SYS_OPEN_TREE, _AT_FDCWD, os.fsencode(path), _CLONE_RECURSIVE | os.O_CLOEXEC)
    )


def attach(tree: int, target: str, *, is_read_only: bool) -> None:
    if is_read_only:
        attributes = struct.pack("=Q24x", _READ_ONLY)
        checked(
            libc.syscall(
                _SYS_MOUNT_SETATTR, tree, b"", _WHOLE_TREE, attributes, ctypes.c_size_t(len(attributes))
            )
        )
    checked(
        libc.syscall(
            _SYS_MOVE_MOUNT, tree, b"", _AT_FDCWD, os.fsencode(target), _FROM_DESCRIPTOR_THROUGH_LINKS
        )
    )


@contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def take_host_name(name: str, hosts_file: str) -> None:
    """This process must already have a mount namespace that is the job's own."""
    if not os.path.samefile(hosts_file, "/etc/hosts"):
        mount(hosts_file, "/etc/hosts")
    checked(libc.unshare(_CLONE_NEWUTS))
    socket.sethostname(name)


def unshare_for_own_account() -> None:
    """Move to a copy of this mount namespace, in a user namespace that belongs to the effective uid."""
    checked(libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNS))


def overlay(overlays: Sequence[Overlay], account: Account | None) -> None:
    """The paths come from the job's owner, who may cover only files that they could have changed anyway."""
    with file_rights_of(account):
        # A container whose image has files in the home directory sees none of the host's there.
        for each in (each for each in overlays if os.path.lexists(each.target)):
            with _opened(each.source) as source, _opened(each.target) as target:
                is_theirs = account is None or os.stat(target).st_uid == account.uid
                if not (is_theirs or os.access(target, os.W_OK, effective_ids=True)):
                    raise PermissionError(0, f"{os.fsdecode(each.target)!a} is another user's")
                if not os.path.samefile(source, target):  # Another rank may have been here first.
                    checked(libc.mount(source, target, None, ctypes.c_ulong(_MS_BIND), None))


def remove_overlays(overlays: Sequence[Overlay], account: Account | None) -> None:
    """Show the owner's own files again. This process must have a copy of the job's namespace."""
    with file_rights_of(account):
        for each in overlays:
            with suppress(OSError), _opened(each.source) as source, _opened(each.target) as target:
                if os.path.samefile(source, target):
                    checked(libc.umount2(target, _MNT_DETACH))


@contextmanager
def file_rights_of(account: Account | None) -> Iterator[None]:
    """Look up paths as the account would, while keeping root's right to mount."""
    if account is None:
        yield
        return
    groups = os.getgroups()
    os.setgroups(account.groups)
    libc.setfsgid(account.gid)
    libc.setfsuid(account.uid)
    try:
        yield
    finally:
        libc.setfsuid(os.geteuid())
        libc.setfsgid(os.getegid())
        os.setgroups(groups)


@contextmanager
def _opened(path: bytes) -> Iterator[bytes]:
    """Give a name for a regular file that no later change of a link can redirect."""
    with closing(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)) as descriptor:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise OSError(0, "it is no longer a file")
        yield f"/proc/self/fd/{descriptor}".encode()
