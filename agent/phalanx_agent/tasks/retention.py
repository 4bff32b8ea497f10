"""Removing the directories of forgotten tasks, oldest first, once they are too old or too large."""

import contextlib
import shutil
from pathlib import Path

from phalanx_agent.supervisor import records

OVERHEAD_BYTES = 32 << 10  # What even a silent task costs in blocks, so that their number is bounded too.


def prune(tasks_dir: Path, before: float, limit_bytes: int) -> None:
    forgotten = []
    for directory in tasks_dir.iterdir():
        with contextlib.suppress(OSError):
            if not (directory / records.TASK).exists():
                size = sum(path.stat().st_size for path in (directory / records.LOGS).glob("*"))
                forgotten.append((directory.stat().st_mtime, size + OVERHEAD_BYTES, directory))
    total = 0
    for ended_at, size, directory in sorted(forgotten, reverse=True):
        total += size
        if (ended_at < before or total > limit_bytes) and not (directory / records.TASK).exists():
            shutil.rmtree(directory, ignore_errors=True)
