"""What a process can ask of the kernel about itself, by prctl(2)."""

import ctypes
import os
import signal

_SET_PDEATHSIG, _SET_DUMPABLE, _SET_NAME, _SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVS = 1, 4, 15, 36, 38
_SET_SECUREBITS, _NO_SETUID_FIXUP = 28, 4
_prctl = ctypes.CDLL(None, use_errno=True).prctl


def become_subreaper() -> None:
    _prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


def take_name(name: str) -> None:
    """`ps` and `top` show its first 15 characters."""
    _prctl(_SET_NAME, name.encode(), 0, 0, 0)


def die_with(parent: int, by: int = signal.SIGKILL) -> None:
    _prctl(_SET_PDEATHSIG, ctypes.c_ulong(by), 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def seal(*, allow_setuid: bool) -> None:
    """Closes this process's memory and descriptors to its own account, and its children's way to root."""
    zeros = [ctypes.c_ulong(0)] * 3
    if _prctl(_SET_DUMPABLE, ctypes.c_ulong(0), *zeros) or (
        not allow_setuid and _prctl(_SET_NO_NEW_PRIVS, ctypes.c_ulong(1), *zeros)
    ):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def keep_capabilities() -> None:
    """A change of uid then leaves this process all that root may do."""
    _prctl(_SET_SECUREBITS, ctypes.c_ulong(_NO_SETUID_FIXUP), 0, 0, 0)
