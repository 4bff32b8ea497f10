"""Which of the earlier attempts' runs a run goes on with, among those with its command line and settings."""

import itertools
import json
import os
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
    family: str = ""  # These two are from its `identity.Kind`.
    outputs: str = ""

    def write(self, folder: Path) -> None:
        (draft := folder / files.unique_name(_RECORD)).write_text(json.dumps(self._asdict()))
        draft.rename(folder / _RECORD)


def choose(
    kind: identity.Kind, own: traits.Traits, ledger: identity.Ledger, prefix: Path
) -> tuple[str, Record]:
    """Return the name of the run, and its record. A run's folder is the prefix with its name added."""
    return _Choice(kind, own, ledger, prefix).make()


class _Choice:
    def __init__(
        self, kind: identity.Kind, own: traits.Traits, ledger: identity.Ledger, prefix: Path
    ) -> None:
        self._own, self._ledger, self._prefix = own, ledger, prefix
        self._job_id = os.environ["PHALANX_JOB_ID"]
        names = (f"{kind.name}-{number}" for number in itertools.count())
        self._begun = list(itertools.takewhile(lambda name: self._folder_of(name).exists(), names))
        self._new_name = f"{kind.name}-{len(self._begun)}"
        self._left = {
            name: _record_in(self._folder_of(name)) for name in self._begun if not ledger.is_complete(name)
        }
        words, turn = own.dated_words, len(self._begun) - len(self._left)
        self._record = Record(
            own.digests,
            list(map(identity.digest, words)),
            turn,
            ledger.steps(),
            self._job_id,
            {},
            kind.family,
            kind.outputs,
        )
        # A date in an output's name is new in each attempt. One in an input's name tells runs apart.
        self._inputs = {identity.digest(each) for each in words if _is_older(each, ledger.began_at())}
        self._began_anew = prefix.with_name(f".began-anew-{self._job_id}")

    def make(self) -> tuple[str, Record]:
        alike = {}
        for name, other in self._left.items():
            if other is None:
                return self._begin(name)
            if not (found := self._differences(name, other)):
                return self._go_on(name, other)
            if _OF_A_LOOP.isdisjoint(found):
                alike[name] = other, found
        # Some scripts differ a little in every attempt. A run that was cut off has its last batch checked.
        if self._begun and (name := self._begun[-1]) in alike:
            newest = alike[name][0]
            may_be_it = newest.turn == self._record.turn or self._own.digests[traits.LOOPS]
            if (
                may_be_it
                and _was_cut_off(self._folder_of(name), self._ledger)
                and not self._is_in_doubt(newest)
            ):
                return self._go_on(name, newest)
        if not self._left and (renamed := self._renamed()):
            return self._go_on(*renamed)
        if nearest := min((found for _, found in alike.values()), key=len, default=None):
            warn(f"began a new run, as those that it has saved differ in their {' and '.join(nearest)}")
        return self._begin(self._new_name)

    def _renamed(self) -> tuple[str, Record] | None:
        """Find this run under other output folders, since a script may name those at random or by any clock.

        A run with quite other names may be another, unless this job was cut off in it at this very point.
        """
        own, prefix = self._record, self._prefix.name
        folders = (each for each in files.names_in(self._prefix.parent) if each.startswith(prefix))
        names = (each.removeprefix(prefix) for each in sorted(folders))
        relatives = {
            name: other
            for name in names
            if not self._ledger.is_taken_up(name)
            and (other := _record_in(self._folder_of(name)))
            and (other.family, other.first_step) == (own.family, own.first_step)
            and not self._differences(name, other)
        }
        for name, other in relatives.items():
            was_cut_off = other.job_id == self._job_id and _was_cut_off(self._folder_of(name), self._ledger)
            if other.outputs == own.outputs or was_cut_off:
                return name, other
        if any(layout.published(self._folder_of(name)) for name in relatives):
            warn("began a new run, as those that it has saved have other output folders")
        return None

    def _folder_of(self, name: str) -> Path:
        return self._prefix.with_name(self._prefix.name + name)

    def _differences(self, name: str, other: Record) -> list[str]:
        found = [trait for trait, digest in self._own.digests.items() if digest != other.traits.get(trait)]
        if not self._inputs.issubset(other.dated_words):
            found.append(_INPUTS)
        if not found and ((self._folder_of(name) / layout.FINISHED).exists() or self._is_in_doubt(other)):
            return self._changes(other)
        return found

    def _changes(self, other: Record) -> list[str]:
        """Compare the thorough traits. The first weights vary with any run that the script has skipped."""
        changes = [
            name for name, digest in other.thorough.items() if digest != self._own.thorough().get(name)
        ]
        return [name for name in changes if name != traits.WEIGHTS or self._is_in_doubt(other)]

    def _is_in_doubt(self, other: Record) -> bool:
        """Once this job has begun a run anew, an old job's later runs may rest on what has changed."""
        return other.job_id != self._job_id and self._began_anew.exists()

    def _begin(self, name: str) -> tuple[str, Record]:
        with files.unless_gone():
            self._began_anew.touch()
        return name, self._record._replace(thorough=self._own.thorough())

    def _go_on(self, name: str, other: Record) -> tuple[str, Record]:
        record = self._record._replace(first_step=other.first_step, thorough=other.thorough)
        if other.job_id != self._job_id:  # A mere restart is spared the reading of the data.
            if changes := self._changes(other):
                warn(f"goes on from job {other.job_id}'s save, with other {' and '.join(changes)}")
            record = record._replace(thorough=self._own.thorough())
            record.write(self._folder_of(name))
        return name, record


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
