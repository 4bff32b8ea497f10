"""What a loader's workers inherit from the script as they are forked, and how new ones get the same.

Persistent workers keep it for good, whatever a callback changes later, so it is described at each fork. A
resumed run restores each description before anything newer, while its data is as the script has made it, and
keeps a copy of the result. That copy is written back for the moment in which the new workers are forked.
"""

import copy
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from ..loader_settings import is_plain
from . import fields, values
from .copies import Copy
from .fields import Name, Owner
from .values import Place

Saved = Mapping[str, Mapping[Any, Any]]
Described = Mapping[str, Any]


def described(owners: Mapping[str, Owner], saved: Saved, notes: Mapping[str, Any]) -> Described:
    """An attribute with a part that cannot be saved is left out, as a hook may make that part again."""
    attributes = {
        label: {name: each for name, each in kept.items() if not values.lacks_a_part(each)}
        for label, kept in saved.items()
    }
    left_out = {label: owners[label].kept().keys() - kept for label, kept in attributes.items()}
    return {"attributes": copy.deepcopy(attributes), "left_out": left_out, "notes": notes}


class Resuming(NamedTuple):
    """This is what an inheritance needs of a run that resumes."""

    look: Callable[[], tuple[dict[str, Owner], values.Live]]
    restore: Callable[[Saved, Mapping[str, Any]], Container[Place]]  # It returns what it has not restored.
    saved: Saved  # The run goes on from this.
    changed_blocks: Mapping[int, Collection[int]]  # They go by the ids of large arrays.
    parts: Iterable[object]  # The training loader's position has the plain values of these.


class Inheritance:
    def __init__(self, at_fork: Described) -> None:
        self.at_fork, self.copy = at_fork, Copy()
        self._copied: dict[str, object] = {}  # These are owners, by their labels.
        self._parts: dict[int, object] = {}

    def prepare(self, run: Resuming) -> None:
        """Call this again whenever a loader has been made, and before its data is restored."""
        owners, live = run.look()
        wanted = {
            label: each
            for label, each in self.at_fork["attributes"].items()
            if label in owners and self._copied.get(label) is not owners[label].thing
        }
        before, failed = Copy(), set[Place]()
        if any(map(_changed_in, wanted.values())):
            self._add(before, run, wanted, failed)
            functions = self.at_fork["attributes"].keys() - owners.keys() - self._copied.keys()
            closures = {label: self.at_fork["attributes"][label] for label in functions}
            self._add(self.copy, run, wanted, run.restore(wanted | closures, self.at_fork["notes"]))
        elif wanted:
            self._add(self.copy, run, wanted, failed)
        self._copied |= {label: owners[label].thing for label in wanted}
        before.write()
        new = {
            id(each): each
            for each in run.parts
            if id(each) not in self._parts and not live.names.get(id(each))
        }
        self._parts |= new
        self.copy.add([(_plain_part_of(each), ()) for each in new.values()], live.holds, {})

    def _add(self, target: Copy, run: Resuming, wanted: Saved, failed: Container[Place]) -> None:
        def keeps(label: str, name: Name) -> bool:
            is_left_out = name in self.at_fork["left_out"][label] or (label, name) in failed
            return owners[label].keeps(name) and not is_left_out

        owners, live = run.look()
        chosen = [
            (
                owners[label]._replace(keeps=partial(keeps, label)),
                _changed_in(each) | _changed_in(run.saved.get(label, {})),
            )
            for label, each in wanted.items()
            if label in owners
        ]
        target.add(chosen, live.holds, run.changed_blocks)


def _changed_in(attributes: Mapping[Name, Any]) -> set[Name]:
    return {name for name, each in attributes.items() if not values.is_same(each)}


def _plain_part_of(part: object) -> Owner:
    return Owner(part, {name for name, each in fields.of(part).items() if is_plain(each)}.__contains__)
