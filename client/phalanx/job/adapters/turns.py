"""Which of the earlier attempts' runs a run goes on with, among those with its command line and settings."""

import itertools
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from . import identity, traits
from .patching import warn

FINISHED = "finished"  # This file in a run's folder has the id of the job that finished it.
_RECORD = "run.json"


class Record(NamedTuple):
    traits: dict[str, str]
    dated_words: list[str]
    turn: int  # The attempt had completed so many runs of this kind before it.
    first_step: int  # The job's steps count on from here.

    def write(self, folder: Path) -> None:
        (folder / _RECORD).write_text(json.dumps(self._asdict()))


def choose(
    kind: str, own: dict[str, str], ledger: identity.Ledger, folder_of: Callable[[str], Path]
) -> tuple[str, Record]:
    """Return the name of the run, and its record. `own` has its traits."""
    names = (f"{kind}-{number}" for number in itertools.count())
    begun = list(itertools.takewhile(lambda name: folder_of(name).exists(), names))
    left = {name: _record_in(folder_of(name)) for name in begun if not ledger.is_complete(name)}
    words = traits.dated_words()
    record = Record(own, list(map(identity.digest, words)), len(begun) - len(left), ledger.steps())
    # A date in an output's name is new in each attempt. One in an input's name tells runs apart.
    inputs = {identity.digest(each) for each in words if _is_older(each, ledger.began_at())}

    def differences(other: Record) -> list[str]:
        found = [name for name in own if own[name] != other.traits.get(name)]
        return found if inputs.issubset(other.dated_words) else [*found, "input files"]

    for name, other in left.items():
        if other is None or not differences(other):
            return name, record._replace(first_step=other.first_step) if other else record
    # Some scripts differ a little in every attempt. A run that was cut off has its last batch checked.
    newest = left.get(begun[-1]) if begun else None
    if newest and newest.turn == record.turn and not (folder_of(begun[-1]) / FINISHED).exists():
        return begun[-1], record._replace(first_step=newest.first_step)
    if nearest := min(map(differences, filter(None, left.values())), key=len, default=None):
        warn(f"began a new run, as those that it has saved differ in their {' and '.join(nearest)}")
    return f"{kind}-{len(begun)}", record


def _record_in(folder: Path) -> Record | None:
    """A run that has none was cut off before it could save."""
    with suppress(OSError, ValueError):
        return Record(**json.loads((folder / _RECORD).read_text()))
    return None


def _is_older(path: str, than: float) -> bool:
    with suppress(OSError, ValueError):
        return os.stat(path).st_mtime < than
    return False
