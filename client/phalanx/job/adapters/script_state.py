"""All the owners of a script's state: what they held before training, and how they differ from that now.

`layers.py` and `variables.py` find the owners, and `values.py` describes each of their attributes.
"""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from ..position import Position
from . import assignments, data_owners, fields, hooks, values
from .caches import Caches
from .clocks import Clocks
from .fields import Holds, Owner
from .leaves import TooLargeError
from .outside_edits import written_by_fetching
from .patching import describe, warn
from .replayed import Counters, Replayed
from .restorer import Restorer
from .values import is_same
from .variables import Globals, Variables

# Of an attribute that passes its limits before training, only the edits are saved.
_FIRST = values.Limits(100_000, bulk_bytes=8 << 20)
_LATER = values.Limits(1_000_000, bulk_bytes=64 << 20)
# A variable may be a cache of samples, so it has limits on its tensors too. They leave room for a copy of the
# model with its optimizer's state.
_TENSORS_MAX, _BYTES_MAX, _BYTES_PER_WEIGHT = 2_000, 256 << 20, 16

_READING_SHARE = 0.01  # Reading large data as epochs begin may take this much of the time.

HOOKS, NOTES = "hooks", ""  # The notes are no owner's.

Saved = Mapping[str, Mapping[Any, Any]]


class ScriptState:
    def __init__(
        self,
        model: Any,
        owners: Callable[[], dict[str, Owner]],
        saved_elsewhere: Callable[[], list[Any]],
        position: Position,
        counters: Counters,
    ) -> None:
        self._model, self.own_owners, self._saved_elsewhere = model, owners, saved_elsewhere
        self.first, self._clocks, self._signals = values.First(), Clocks(), assignments.Signals()
        self.too_large: dict[values.Place, str] = {}  # Each has the limit that training took it past.
        self.misleading: set[str] = set()  # These were set with something that this attempt lacks.
        self._brought: Collection[object] = ()  # These name what has been restored by other means.
        self.loaders: list[Any] = []
        self.validation: list[Any] = []  # The framework validates on these loaders or data sets.
        self.variables, self._position = Variables(self._roots), position
        # Reading large data may take longer than an epoch. A quick look then serves for a while, unless a
        # save has found an edit that this would miss.
        self._quick_until_s, self._hides_edits = 0.0, False
        self._has_started = self._is_last_restore = self.is_making = False
        self._noted: dict[str, object] = {}  # These owners have had their first values taken.
        self._first_names: dict[str, set[fields.Name]] = {}  # Training may delete these of their attributes.
        position.variables = self.replayed = Replayed(self._is_left_alone, counters)
        self.caches = Caches(self.owners)
        self._note(first := self.owners(), first)

    def owners(self) -> dict[str, Owner]:
        """A value that is shared is known by the first place where it is met, so new owners come last."""
        owners = self.variables.owners(self.loaders, self.validation, self.first.objects) | self.own_owners()
        owners[HOOKS] = Owner(hooks.of(self._model), holds=Holds.VARIABLES)
        return {label: owners[label] for label in self._noted if label in owners} | owners

    def live(self, owners: dict[str, Owner]) -> values.Live:
        return values.Live(self._model, owners, self._saved_elsewhere())

    @contextmanager
    def noting_what_is_made(self) -> Iterator[None]:
        """The framework makes the optimizers or a loader in this block, and a new attempt will too.

        So what it makes, such as a schedule's closure, has not been changed by training.
        """
        self.variables.search_again()
        before = {label: (each.thing, set(each.kept())) for label, each in self.owners().items()}
        self.is_making = True
        try:
            yield
        finally:
            self.is_making = False
        self.variables.search_again()
        owners, new, named = self.owners(), {}, {}
        for label, each in owners.items():
            thing, names = before.get(label, (None, set()))
            # The block may have begun an epoch, and a sampler may have shuffled its list since.
            is_noted = each.holds is Holds.DATA and self._noted.get(label) is each.thing
            if thing is not each.thing and label != HOOKS and not is_noted:
                new[label] = each
            elif type(thing) is Globals:  # The new code may name more of a module's variables.
                named[label] = each._replace(keeps=(each.kept().keys() - names).__contains__)
        self._note(owners, new)
        self.describe(owners, named, is_first=True)

    def worth_saving(self, owners: dict[str, Owner]) -> dict[str, Owner]:
        """Leave out what data sets load by themselves, or a whole data set if its code does not show what."""
        watched, chosen = data_owners.watched_in(self.loaders), {}
        for label, each in owners.items():
            is_loading = self._position.is_self_loading(each.thing)
            if not data_owners.is_data_set(each) or (id(each.thing) in watched and not is_loading):
                chosen[label] = each
            elif not is_loading or written_by_fetching(type(each.thing)):
                chosen[label] = self.variables.outside_edits.part_of(each)
        return chosen

    def may_look_quickly(self) -> bool:
        return not self._hides_edits and time.monotonic() < self._quick_until_s

    def describe(
        self,
        owners: dict[str, Owner],
        chosen: dict[str, Owner],
        *,
        is_first: bool = False,
        is_quick: bool = False,
        reads_tensors: bool = False,
    ) -> tuple[dict[str, dict[Any, Any]], values.Describer]:
        self._signals.look(self.variables.codes)
        describer = values.Describer(self.live(owners), self.first, self._signals.sets, is_first=is_first)
        describer.is_passed_over = lambda label, name: (
            not chosen[label].keeps(name) if label in chosen else label in owners
        )
        describer.is_quick, describer.reads_tensors = is_quick, reads_tensors
        limits = self._limits(is_first=is_first)
        saved: dict[str, dict[Any, Any]] = {label: {} for label in chosen}
        began_s = time.monotonic()
        for label, owner in chosen.items():
            if self._noted.get(label) is owner.thing and (names := self._first_names.get(label)):
                saved[label] = dict.fromkeys(names - fields.of(owner.thing).keys(), values.DELETED)
            for name, value in owner.kept().items():
                if (place := (label, name)) in self.caches.places:
                    continue
                if place in self.too_large:
                    if place in self.first.tokens and value is not None:
                        describer.unsaved.add(name)
                    continue
                try:
                    saved[label][name] = describer.attribute(value, place, limits[owner.holds], owner.holds)
                except TooLargeError as error:
                    self.too_large[place] = "" if is_first else str(error)
                    describer.unsaved.add(name)
                except Exception as error:
                    if not is_first and owner.holds is not Holds.DATA:
                        warn(f"could not save {values.spelt(place)}: {describe(error)}")
        if not is_quick:
            now_s = time.monotonic()
            self._quick_until_s = max(self._quick_until_s, now_s + (now_s - began_s) / _READING_SHARE)
        return saved, describer

    def notes(self, describer: values.Describer) -> dict[str, Any]:
        """Any restore needs these."""
        return {
            "functions": self.variables.made_in_training(),
            "unsaved": set(describer.unsaved),
            "replaced": set(self.first.replaced),
        }

    def look(
        self, owners: dict[str, Owner], relocated: Callable[[str], str]
    ) -> tuple[Saved, values.Describer, Restorer]:
        now, describer = self.describe(owners, owners, is_quick=True)
        return now, describer, Restorer(describer.live, self.first, describer.unchanged, relocated)

    def put_back(
        self, saved: Saved, relocated: Callable[[str], str], *, replaces_views: bool = False
    ) -> tuple[list[values.Place], dict[str, Owner]]:
        """Return the attributes that could not be restored, and all the owners."""
        notes, lost = saved.get(NOTES, {}), list[values.Place]()
        self._has_started, self._hides_edits = True, self._hides_edits or notes.get("hides edits", False)
        self.first.replaced |= notes.get("replaced", set())
        for where in notes.get("blocks", {}).keys() & self.first.blocks.keys():
            self.first.blocks[where].changed |= notes["blocks"][where]
        self.variables.search_again()
        self.variables.make_again(notes.get("functions", {}))
        for where, rows in self.first.rows.items():
            if where[1] in saved.get(str(where[0]), {}):
                rows.undo()  # Later, this could undo the restoring of a part that an attribute shares.
        owners = self.owners()
        now, describer, restorer = self.look(owners, relocated)
        same = values.same_places({label: each for label, each in saved.items() if label != NOTES})
        origins = (each for each, value in describer.unchanged.items() if describer.origin_of(value) == each)
        restorer.spare(each for each in origins if any(each[: 1 + at] in same for at in range(len(each))))
        missing = notes.get("unsaved", set()) - describer.unsaved - set(self._brought)
        restorer.keeps_new_keys, restorer.replaces_views = NOTES in saved, replaces_views
        restorer.deletes = self._is_last_restore
        restorer.left_alone = self.misleading = assignments.guards_of(missing, self.variables.codes())
        for label in filter(
            saved.__contains__, owners if self._is_last_restore else self._before_replays(owners)
        ):
            for name, value in saved[label].items():
                place = label, name
                if is_same(value) and (is_same(now[label].get(name)) or place not in self.first.saved):
                    continue
                try:
                    if "clocks" in notes:
                        value = self._on_our_clock(value, owners[label].thing, place, notes["clocks"])
                    restorer.attribute(owners[label].thing, name, value, place)
                except Exception:
                    lost.append(place)
        if restorer.has_doubtful_views:
            return self.put_back(saved, relocated, replaces_views=True)
        return lost, owners

    def _roots(self) -> list[Any]:
        things = (each.thing for each in self.own_owners().values())
        return [*things, hooks.of(self._model), *self.loaders, *self._saved_elsewhere(), *self.validation]

    def _training_data(self, owners: dict[str, Owner]) -> dict[str, Owner]:
        parts = set(map(id, data_owners.parts_of(self.loaders)))
        return self.worth_saving(
            {
                label: each
                for label, each in owners.items()
                if each.holds is Holds.DATA and id(each.thing) in parts
            }
        )

    def _note(self, owners: dict[str, Owner], new: dict[str, Owner]) -> None:
        if replaced := new.keys() & self._noted.keys():
            self.first.forget(replaced)
        self._noted |= {label: each.thing for label, each in new.items()}
        self._first_names |= {
            label: set(each.kept()) for label, each in new.items() if each.holds is not Holds.VARIABLES
        }
        self.describe(owners, new, is_first=True)
        outside = {label: each for label, each in new.items() if not label.startswith("model.")}
        self.replayed.follow({label: each for label, each in outside.items() if each.holds is not Holds.DATA})

    def _is_left_alone(self, name: object, value: object) -> bool:
        return name in self.misleading or self._signals.sets(name, value)

    def _before_replays(self, owners: dict[str, Owner]) -> list[str]:
        """Another loader's sampler must wait, as its replay may shuffle its list once more."""
        training = self._training_data(owners)
        return [
            label
            for label, each in owners.items()
            if label in training or not data_owners.is_sampler(each.thing)
        ]

    def _on_our_clock(self, value: Any, thing: object, place: values.Place, clocks: Mapping[str, Any]) -> Any:
        reading = value[-1] if values.form(value) == "copy" else value
        moved = self._clocks.moved_on(reading, fields.of(thing).get(place[-1]), place, clocks)
        if moved is reading:
            return value
        return moved if reading is value else (*value[:-1], moved)

    def _limits(self, *, is_first: bool) -> dict[Holds, values.Limits]:
        sizes = [each.numel() for each in self._model.parameters() if not torch.nn.parameter.is_lazy(each)]
        data = _FIRST._replace(tensors=_TENSORS_MAX + 2 * len(sizes), bytes=_BYTES_MAX)
        variables = (data if is_first else _LATER)._replace(bytes=_BYTES_MAX + _BYTES_PER_WEIGHT * sum(sizes))
        return {Holds.STATE: _FIRST if is_first else _LATER, Holds.VARIABLES: variables, Holds.DATA: data}
