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
_RECORD, _INPUTS = "run.json", "input files"
_OF_A_LOOP = frozenset(
    {traits.LOOPS, traits.ENVIRONMENT, _INPUTS}
)  # Runs that differ in these are not the same.


class Record(NamedTuple):
    traits: dict[str, str]
    dated_words: list[str]
    turn: int  # The attempt had completed so many runs of this kind before it.
    first_step: int  # The job's steps count on from here.

    def write(self, folder: Path) -> None:
        (folder / _RECORD).write_text(json.dumps(self._asdict()))


def choose(
    kind: str, own: traits.Traits, ledger: identity.Ledger, folder_of: Callable[[str], Path]
) -> tuple[str, Record]:
    """Return the name of the run, and its record."""
    names = (f"{kind}-{number}" for number in itertools.count())
    begun = list(itertools.takewhile(lambda name: folder_of(name).exists(), names))
    left = {name: _record_in(folder_of(name)) for name in begun if not ledger.is_complete(name)}
    words = own.dated_words
    record = Record(own.digests, list(map(identity.digest, words)), len(begun) - len(left), ledger.steps())
    # A date in an output's name is new in each attempt. One in an input's name tells runs apart.
    inputs = {identity.digest(each) for each in words if _is_older(each, ledger.began_at())}

    def differences(other: Record) -> list[str]:
        found = [name for name, digest in own.digests.items() if digest != other.traits.get(name)]
        return found if inputs.issubset(other.dated_words) else [*found, _INPUTS]

    for name, other in left.items():
        if other is None or not differences(other):
            return name, record._replace(first_step=other.first_step) if other else record
    # Some scripts differ a little in every attempt. A run that was cut off has its last batch checked.
    alike = {
        name: other for name, other in left.items() if other and _OF_A_LOOP.isdisjoint(differences(other))
    }
    if begun and (newest := alike.get(begun[-1])) and _was_cut_off(folder_of(begun[-1]), ledger):
        is_its_turn = newest.turn == record.turn
        if is_its_turn or own.digests[traits.LOOPS]:
            return begun[-1], record._replace(first_step=newest.first_step)
    if nearest := min(map(differences, alike.values()), key=len, default=None):
        warn(f"began a new run, as those that it has saved differ in their {' and '.join(nearest)}")
    return f"{kind}-{len(begun)}", record


def _was_cut_off(folder: Path, ledger: identity.Ledger) -> bool:
    return not (folder / FINISHED).exists() and _is_older(str(folder / _RECORD), ledger.began_at())


def _record_in(folder: Path) -> Record | None:
    """A run that has none was cut off before it could save."""
    with suppress(OSError, ValueError):
        return Record(**json.loads((folder / _RECORD).read_text()))
    return None


def _is_older(path: str, than: float) -> bool:
    with suppress(OSError, ValueError):
        return os.stat(path).st_mtime < than
    return False
