"""Space that a node sets aside on the disk of its state, and gives to logs and results if that disk fills.

`disk_guard.py` stops a task that fills it by writing. But one call of fallocate(2) can take all that is left.
"""

import contextlib
import errno
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

NAME = "reserve"
SIZE_BYTES_MAX, SHARE_MAX = 1 << 30, 1 / 8

T = TypeVar("T")


def set_aside(tasks_dir: Path) -> None:
    """Make the reserve, or make it larger if there is now more room."""
    with contextlib.suppress(OSError), (tasks_dir.parent / NAME).open("ab") as file:
        size_bytes = min(SIZE_BYTES_MAX, int(SHARE_MAX * shutil.disk_usage(tasks_dir).free))
        os.posix_fallocate(file.fileno(), 0, size_bytes)


def drawing_on(task_dir: Path, write: Callable[[], T]) -> T:
    """If a write finds the disk full, free the reserve and try once more."""
    try:
        return write()
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
    with contextlib.suppress(OSError):
        os.truncate(task_dir.parents[1] / NAME, 0)
    return write()
