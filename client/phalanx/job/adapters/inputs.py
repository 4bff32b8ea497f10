"""The files that a script reads before it trains.

A resubmitted job may find a run that the old job had finished. It must not take that model if someone has
edited the data in between, which a sample of the data need not show.
"""

import contextlib
import os
import sys
from typing import Any, NamedTuple

from .. import layout
from . import identity

FILES_MAX = 100_000
_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/run/")

_paths: set[str] = set()


class Edit(NamedTuple):
    at: float
    path: str


def watch() -> None:
    """An audit hook cannot be removed, so there is one only where another job has finished a run."""
    marks = (identity.environment().directory / layout.ADAPTERS).glob(f"*/{layout.FINISHED}")
    with contextlib.suppress(OSError):
        if not _paths and any(each.read_text() != os.environ["PHALANX_JOB_ID"] for each in marks):
            _paths.update(os.path.abspath(word.rpartition("=")[2]) for word in sys.argv)
            sys.addaudithook(_note_reading)


def latest_edit() -> Edit | None:
    """What has been written during this attempt is the job's own work, such as a copy on a local disk."""
    if not _paths:
        return None
    edits, began_at = [], identity.Ledger().began_at()
    for path in filter(_may_be_data, list(_paths)):
        with contextlib.suppress(OSError):
            if os.path.isfile(path) and (at := os.path.getmtime(path)) < began_at:
                edits.append(Edit(at, path))
    return max(edits, default=None)


def _note_reading(event: str, details: tuple[Any, ...]) -> None:
    if event == "open" and len(_paths) < FILES_MAX:
        with contextlib.suppress(Exception):  # It may be given a descriptor, or Python may be shutting down.
            path, _, flags = details
            if flags & os.O_ACCMODE == os.O_RDONLY:
                _paths.add(os.path.abspath(os.fsdecode(path)))


def _may_be_data(path: str) -> bool:
    """Hidden folders hold caches and logins, which other jobs change."""
    is_code = path.endswith((".py", ".pyc")) or "-packages/" in path
    is_hidden = "/." in path.removeprefix(os.path.commonpath([path, os.getcwd()]))
    is_saved = path.startswith(f"{identity.environment().directory / layout.ADAPTERS}/")
    return not (is_code or is_hidden or is_saved or path.startswith(_OF_THE_SYSTEM))
