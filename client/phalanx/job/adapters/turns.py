"""Which of the earlier attempts' runs a run goes on with, among those with its command line and settings."""

import itertools
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .. import files, layout
from . import identity, traits
from .patching import warn

_RECORD, _INPUTS = "run.json", "input files"
# Runs that differ in these are not the same.
_OF_A_LOOP = frozenset({traits.LOOPS, traits.ENVIRONMENT, _INPUTS})


class Record(NamedTuple):
    traits: dict[str, str]
    dated_words: list[str]
    turn: int  # The attempt had completed so many runs of this kind before it.
    first_step: int  # The job's steps count on from here.
    job_id: str = ""  # This job was the last to train it, with these thorough traits.
    thorough: dict[str, str] = {}  # noqa: RUF012

    def write(self, folder: Path) -> None:
        (draft := folder / files.unique_name(_RECORD)).write_text(json.dumps(self._asdict()))
        draft.rename(folder / _RECORD)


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
    job_id = os.environ["PHALANX_JOB_ID"]
    # This is there once an old job's finished run has been trained again, which outdates its other runs.
    anew = folder_of(kind).with_name(f".anew-{job_id}")

    def is_outdated(other: Record) -> bool:
        return other.job_id != job_id and anew.exists()

    def differences(name: str, other: Record) -> list[str]:
        found = [trait for trait, digest in own.digests.items() if digest != other.traits.get(trait)]
        if not inputs.issubset(other.dated_words):
            found.append(_INPUTS)
        if not found and ((folder_of(name) / layout.FINISHED).exists() or is_outdated(other)):
            return _changes(other, own)
        return found

    def begin(name: str) -> tuple[str, Record]:
        return name, record._replace(job_id=job_id, thorough=own.thorough())

    def go_on(name: str, other: Record) -> tuple[str, Record]:
        if other.job_id == job_id:  # A restart is spared the reading of the data.
            return name, record._replace(
                first_step=other.first_step, job_id=other.job_id, thorough=other.thorough
            )
        if changes := _changes(other, own):
            warn(f"goes on from job {other.job_id}'s save, with other {' and '.join(changes)}")
        taken = begin(name)[1]._replace(first_step=other.first_step)
        taken.write(folder_of(name))
        return name, taken

    alike = {}
    for name, other in left.items():
        if other is None:
            return begin(name)
        if not (found := differences(name, other)):
            return go_on(name, other)
        if _OF_A_LOOP.isdisjoint(found):
            alike[name] = found
    # Some scripts differ a little in every attempt. A run that was cut off has its last batch checked.
    newest = left[begun[-1]] if begun and begun[-1] in alike else None
    if newest and _was_cut_off(folder_of(begun[-1]), ledger) and not is_outdated(newest):
        is_its_turn = newest.turn == record.turn
        if is_its_turn or own.digests[traits.LOOPS]:
            return go_on(begun[-1], newest)
    if nearest := min(alike.values(), key=len, default=None):
        if any(_is_anothers_result(folder_of(name)) for name in alike):
            anew.touch()
        warn(f"began a new run, as those that it has saved differ in their {' and '.join(nearest)}")
    return begin(f"{kind}-{len(begun)}")


def _changes(other: Record, own: traits.Traits) -> list[str]:
    return [name for name, digest in other.thorough.items() if digest != own.thorough().get(name)]


def _is_anothers_result(folder: Path) -> bool:
    path = folder / layout.FINISHED
    return path.exists() and path.read_text() != os.environ["PHALANX_JOB_ID"]


def _was_cut_off(folder: Path, ledger: identity.Ledger) -> bool:
    return not (folder / layout.FINISHED).exists() and _is_older(str(folder / _RECORD), ledger.began_at())


def _record_in(folder: Path) -> Record | None:
    """A run that has none was cut off before it could save."""
    with suppress(OSError, ValueError):
        return Record(**json.loads((folder / _RECORD).read_text()))
    return None


def _is_older(path: str, than: float) -> bool:
    with suppress(OSError, ValueError):
        return os.stat(path).st_mtime < than
    return False
