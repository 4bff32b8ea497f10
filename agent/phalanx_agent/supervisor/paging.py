"""Taking a forked process's page faults while it has nothing to do. They would slow a task's start.

Kernels before 5.14 refuse the advice, and the faults then come as they would have.
"""

import ctypes
from pathlib import Path

_MADV_POPULATE_READ, _MADV_POPULATE_WRITE = 22, 23
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)


def map_code() -> None:
    """A child starts with none of it mapped. It stays shared."""
    _advise(b"r-xp", _MADV_POPULATE_READ)


def copy_data() -> None:
    """Python writes to every object that it uses, and so copies its page. This costs about 10 MB."""
    _advise(b"rw-p", _MADV_POPULATE_WRITE)


def _advise(permissions: bytes, advice: int) -> None:
    for span, its_permissions, *_ in map(bytes.split, Path("/proc/self/maps").read_bytes().splitlines()):
        if its_permissions == permissions:
            start, end = (int(each, 16) for each in span.split(b"-"))
            _madvise(start, end - start, advice)
