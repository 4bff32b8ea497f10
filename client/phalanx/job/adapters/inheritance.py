"""What a loader's workers inherit from the script as they are forked, and how new ones get the same.

Persistent workers keep it for good, whatever a callback changes later, so it is described at each fork. A
resumed run restores each description before anything newer, while its data is as the script has made it, and
keeps a copy of the result. That copy is written back for the moment in which the new workers are forked.
"""

import copy
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

from .. import randomness
from ..loader_settings import is_plain
from . import fields, values
from .copies import Copy
from .fields import Name, Owner
from .script_state import NOTES, Saved, ScriptState
from .values import Place
from .variables import Reach

Described = Mapping[str, Any]


def describe(state: ScriptState, roots: Iterable[object], *, is_repeated: bool) -> Described:
    """Describe what the code of these objects can reach now. The result is empty if that cannot be done."""

    def is_noted(label: str, name: Name) -> bool:
        return (label, name) in state.first.saved

    described: Described = {}
    too_large = dict(state.too_large)
    with suppress(Exception):  # The script must not fail over it.
        state.variables.search_again()
        chosen = _within_reach(state, roots, owners := state.owners())
        if state.is_making:  # What is new is about to be noted as it is.
            chosen = {label: each.narrowed(partial(is_noted, label)) for label, each in chosen.items()}
        saved, describer = state.describe(owners, chosen, is_quick=is_repeated and state.may_look_quickly())
        described = _described(owners, saved, state.notes(describer))
    state.too_large = too_large
    return described


def describe_first(state: ScriptState, roots: Iterable[object]) -> Described:
    """Describe it as it was before training."""
    chosen = _within_reach(state, roots, owners := state.owners())
    return _described(
        owners, {label: dict.fromkeys(each.kept(), values.SAME) for label, each in chosen.items()}, {}
    )


def restore(
    state: ScriptState,
    described: Described,
    relocated: Callable[[str], str],
    labels: Iterable[str] | None = None,
) -> set[Place]:
    """Return the attributes that have not been restored."""
    saved = {each: described["attributes"][each] for each in labels or described["attributes"]}
    failed, _ = state.put_back(saved | {NOTES: described["notes"]}, relocated)
    return {*failed, *product(saved, state.misleading)}


class Inheritance:
    """It belongs to one loader's workers, in a resumed run."""

    def __init__(self, at_fork: Described) -> None:
        self.at_fork, self.copy = at_fork, Copy()
        self._copied: dict[str, object] = {}  # These are owners, by their labels.
        self._parts: dict[int, object] = {}

    def prepare(self, state: ScriptState, newest: Saved, relocated: Callable[[str], str]) -> None:
        """Copy the owners that are new since the last call. The run is going to restore `newest`."""
        owners, attributes = state.owners(), self.at_fork["attributes"]
        new = {
            each for each in attributes if each in owners and self._copied.get(each) is not owners[each].thing
        }
        before, failed = Copy(), set[Place]()
        if any(_changed_in(attributes[each]) for each in new):
            self._add_to(before, state, new, newest, failed)
            closures = attributes.keys() - owners.keys() - self._copied.keys()  # The restore makes these.
            failed = restore(state, self.at_fork, relocated, new | closures)
        if new:
            self._add_to(self.copy, state, new, newest, failed)
        self._copied |= {each: owners[each].thing for each in new}
        before.write()
        self._add_other_parts(state)

    def _add_to(
        self, target: Copy, state: ScriptState, labels: set[str], newest: Saved, failed: Container[Place]
    ) -> None:
        def is_described(label: str, name: Name) -> bool:
            return name not in self.at_fork["left_out"][label] and (label, name) not in failed

        owners = state.owners()
        chosen = [
            (
                each.narrowed(partial(is_described, label)),
                _changed_in(self.at_fork["attributes"][label]) | _changed_in(newest.get(label, {})),
            )
            for label, each in owners.items()
            if label in labels
        ]
        target.add(chosen, state.live(owners).holds, _changed_blocks(state, newest))

    def _add_other_parts(self, state: ScriptState) -> None:
        """A library's collator is no owner, but the position restores its plain values."""
        known = self._parts.keys() | {id(each.thing) for each in state.owners().values()}
        new = {id(each): each for each in randomness.parts_of(state.loaders) if id(each) not in known}
        self._parts |= new
        self.copy.add([(_plain_part_of(each), ()) for each in new.values()], lambda _: True, {})


def _within_reach(state: ScriptState, roots: Iterable[object], owners: dict[str, Owner]) -> dict[str, Owner]:
    reach = Reach(roots, hubs=(each.thing for each in state.own_owners().values()))
    narrowed = {label: reach.part_of(label, each) for label, each in state.worth_saving(owners).items()}
    return {label: each for label, each in narrowed.items() if each.kept()}


def _described(owners: Mapping[str, Owner], saved: Saved, notes: Mapping[str, Any]) -> Described:
    """An attribute with a part that cannot be saved is left out, as a hook may make that part again."""
    attributes = {
        label: {name: each for name, each in kept.items() if not values.lacks_a_part(each)}
        for label, kept in saved.items()
    }
    left_out = {label: owners[label].kept().keys() - kept for label, kept in attributes.items()}
    return {"attributes": copy.deepcopy(attributes), "left_out": left_out, "notes": notes}


def _changed_in(attributes: Mapping[Name, Any]) -> set[Name]:
    return {name for name, each in attributes.items() if not values.is_same(each)}


def _changed_blocks(state: ScriptState, saved: Saved) -> dict[int, Collection[int]]:
    """They go by the ids of their arrays."""
    arrays, blocks = state.first.arrays, saved[NOTES].get("blocks", {})
    return {id(arrays[place]()): each for place, each in blocks.items() if place in arrays}


def _plain_part_of(part: object) -> Owner:
    return Owner(part, {name for name, each in fields.of(part).items() if is_plain(each)}.__contains__)
