"""The attributes of a script's own modules and callbacks, and its variables, which no framework saves.

A counter that warms up a loss, a list of an epoch's outputs or a moving average of the weights is as much a
part of the run as the weights are. This module saves and restores them all. `layers.py` and `variables.py`
say whose they are, and `values.py` says how each is saved.
"""

import copy
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from .. import randomness
from ..position import Position
from . import (
    assignments,
    data_owners,
    fields,
    hooks,
    inheritance,
    layers,
    traits,
    values,
    workers,
)
from .caches import Caches
from .clocks import Clocks
from .fields import Holds, Owner
from .iterators import Failures, Iterators
from .leaves import TooLargeError
from .patching import describe, warn
from .replayed import Counters, Replayed
from .restorer import Restorer
from .script_paths import ScriptPaths
from .values import is_same
from .variables import Globals, Reach, Variables, labelled

# Of an attribute that passes its limits before training, only the edits are saved.
_FIRST = values.Limits(100_000, bulk_bytes=8 << 20)
_LATER = values.Limits(1_000_000, bulk_bytes=64 << 20)
# A variable may be a cache of samples, so it has limits on its tensors too. They leave room for a copy of the
# model with its optimizer's state.
_TENSORS_MAX, _BYTES_MAX, _BYTES_PER_WEIGHT = 2_000, 256 << 20, 16

_READING_SHARE = 0.01  # Reading large data as epochs begin may take this much of the time.

_HOOKS, _NOTES = "hooks", ""  # The notes are no owner's.

Saved = Mapping[str, Mapping[Any, Any]]


def of_callbacks(callbacks: Iterable[object]) -> dict[str, Owner]:
    return {
        label: Owner(each) for label, each in labelled(callbacks, lambda each: type(each).__name__).items()
    }


def of_optimizers(optimizers: Iterable[object]) -> dict[str, Owner]:
    """Return those of the script's own classes, whose `state_dict` leaves their attributes out."""

    def keeps(name: str) -> bool:
        return name not in ("state", "param_groups", "defaults", "step") and not name.startswith("_optimizer")

    own = (each for each in optimizers if traits.is_in_script(type(each)))
    return {label: Owner(each, keeps) for label, each in labelled(own, lambda _: "optimizer").items()}


class Attributes:
    def __init__(
        self,
        model: Any,
        owners: Callable[[], dict[str, Owner]],
        saved_elsewhere: Callable[[], list[Any]],
        position: Position,
        counters: Counters = list,
    ) -> None:
        """Call this before any hook of training has run. `saved_elsewhere` includes the trainer."""
        self._model, self._own_owners, self._saved_elsewhere = model, owners, saved_elsewhere
        self._first, self._clocks, self._signals = values.First(), Clocks(), assignments.Signals()
        self._too_large: dict[values.Place, str] = {}  # Each has the limit that training took it past.
        self._misleading: set[str] = set()  # These were set with something that this attempt lacks.
        self._loaders: list[Any] = []
        self.validation: list[Any] = []  # The framework validates on these loaders or data sets.
        self._variables, self._position = Variables(self._roots), position
        self._data_at_epoch: dict[str, dict[Any, Any]] = {}
        # An epoch may take less time than reading large data does. It then begins with a quick look, unless a
        # save has found an edit that this would miss.
        self._hides_edits = self._is_epoch_unchecked = False
        self._quick_until_s, self._sampled_at_epoch = 0.0, dict[str, dict[Any, Any]]()
        self._has_started = self._is_last_restore = self._is_making = False
        self._noted: dict[str, object] = {}  # These owners have had their first values taken.
        self._first_names: dict[str, set[fields.Name]] = {}  # Training may delete these of their attributes.
        position.variables = self.replayed = Replayed(self._is_left_alone, counters)
        workers.begin_run(self)
        self.caches, self.iterators = (
            Caches(self.owners),
            Iterators(lambda: self._look(self.owners(), str)[1:]),
        )
        self._note(first := self.owners(), first)
        self._paths = ScriptPaths(self._first)

    def owners(self) -> dict[str, Owner]:
        """A value that is shared is known by the first place where it is met, so new owners come last."""
        owners = (
            self._variables.owners(self._loaders, self.validation, self._first.contents) | self._own_owners()
        )
        owners[_HOOKS] = Owner(hooks.of(self._model), holds=Holds.VARIABLES)
        return {label: owners[label] for label in self._noted if label in owners} | owners

    @contextmanager
    def noting_what_is_made(self) -> Iterator[None]:
        """The framework makes the optimizers or a loader in this block, and a new attempt will too.

        So what it makes, such as a schedule's closure, has not been changed by training.
        """
        self._variables.search_again()
        before = {label: (each.thing, set(each.kept())) for label, each in self.owners().items()}
        self._is_making = True
        try:
            yield
        finally:
            self._is_making = False
        self._variables.search_again()
        owners, new, named = self.owners(), {}, {}
        for label, each in owners.items():
            thing, names = before.get(label, (None, set()))
            # The block may have begun an epoch, and a sampler may have shuffled its list since.
            is_noted = each.holds is Holds.DATA and self._noted.get(label) is each.thing
            if thing is not each.thing and label != _HOOKS and not is_noted:
                new[label] = each
            elif type(thing) is Globals:  # The new code may name more of a module's variables.
                named[label] = each._replace(keeps=(each.kept().keys() - names).__contains__)
        self._note(owners, new)
        self._describe(owners, named, is_first=True)

    def begin_epoch(self, loaders: list[Any]) -> None:
        """Call this before the epoch's iterator is made, when a sampler may shuffle its list in place."""
        self._loaders = loaders
        data = self._training_data(owners := self.owners())
        self._note(
            owners, {label: each for label, each in data.items() if self._noted.get(label) is not each.thing}
        )
        self._is_epoch_unchecked = is_quick = self._may_look_quickly()
        self._data_at_epoch = copy.deepcopy(self._describe(owners, data, is_quick=is_quick)[0])
        self._sampled_at_epoch = {}

    def begin_step(self) -> None:
        self._note_start()
        self.iterators.begin_step(self.owners)

    def capture(self) -> dict[str, dict[Any, Any]]:
        """The tensors are not copies, so the result must be written before training goes on."""
        self._variables.search_again()
        data = self._training_data(owners := self.owners())
        saved, describer = self._describe(owners, self._worth_saving(owners))
        for label in saved.keys() - data.keys():
            if owners[label].holds is Holds.DATA:  # No digest of a batch would show that a part is missing.
                unsaved = describer.unsaved & fields.of(owners[label].thing).keys()
                tied = self._variables.outside_edits.tied_to(unsaved)
                saved[label] = {name: each for name, each in saved[label].items() if name not in tied}
        self._check_epoch(saved, {each[:2] for each in describer.hidden})
        for place, limit in self._too_large.items():
            if limit and place not in self.caches.places:
                warn(f"does not save {values.spelt(place)}, which has more than {limit}")
        for label, name in self.caches.places:
            self._data_at_epoch.get(label, {}).pop(name, None)
        saved[_NOTES] = {
            **self._notes(describer),
            "clocks": self._clocks.state(),
            "hides edits": self._hides_edits,
            "blocks": {
                place: set(each.changed) for place, each in self._first.blocks.items() if each.changed
            },
            "paths": self._paths.state(),
            "iterators": self.iterators.capture(describer, self._loaders),
            "sampled at epoch": self._sampled_at_epoch,
            "data at epoch": {label: each for label, each in self._data_at_epoch.items() if label in data},
        }
        return saved

    def describe_inheritance(self, parts: list[Any], *, is_repeated: bool) -> inheritance.Described:
        """Describe what some objects can reach now, such as those of a worker that is being forked."""
        self._variables.search_again()
        chosen, too_large = self._within_reach(parts, owners := self.owners()), dict(self._too_large)
        if self._is_making:  # What is new is about to be noted as it is.
            chosen = {label: self._noted_part(label, each) for label, each in chosen.items()}
        saved, describer = self._describe(owners, chosen, is_quick=is_repeated and self._may_look_quickly())
        self._too_large = too_large
        return inheritance.described(owners, saved, self._notes(describer))

    def restore_inheritance(self, described: inheritance.Described, relocated: Callable[[str], str]) -> None:
        self._restore({**described["attributes"], _NOTES: described["notes"]}, relocated)

    def describe_first_inheritance(self, parts: list[Any]) -> inheritance.Described:
        chosen = self._within_reach(parts, owners := self.owners())
        saved = {label: dict.fromkeys(each.kept(), values.SAME) for label, each in chosen.items()}
        return inheritance.described(owners, saved, {})

    def prepare_workers(self, saved: Saved, relocated: Callable[[str], str]) -> None:
        """Call this before any hook of a resumed run can edit the data, and when loaders have been made."""

        def look() -> tuple[dict[str, Owner], values.Live]:
            return (owners := self.owners()), values.Live(self._model, owners, self._saved_elsewhere())

        def restore(attributes: Saved, notes: Mapping[str, Any]) -> set[values.Place]:
            failed, _ = self._restore({**attributes, _NOTES: notes}, relocated)
            return {*failed, *product(attributes, self._misleading)}

        notes, arrays = saved.get(_NOTES, {}), self._first.arrays
        blocks = {
            id(arrays[place]()): each for place, each in notes.get("blocks", {}).items() if place in arrays
        }
        run = inheritance.Resuming(look, restore, saved, blocks, list(randomness.parts_of(self._loaders)))
        workers.prepare(notes.get("iterators", {}).get("workers", {}), run)

    def restore(self, saved: Saved, relocated: Callable[[str], str]) -> list[str]:
        """Return the attributes that could not be restored. The digest of a batch speaks for the data."""
        self.prepare_workers(saved, relocated)
        layers.grow_trackers(self._model, saved)
        lost, owners = self._restore(saved, relocated)
        wanted = {
            name: each for name, each in owners[_HOOKS].thing.items() if (name,) in saved.get(_HOOKS, {})
        }
        if _HOOKS in saved and hooks.install(self._model, wanted):
            lost, owners = self._restore(saved, relocated)  # An attribute may be the handle of a new one.
        return [values.spelt(each) for each in lost if owners[str(each[0])].holds is not Holds.DATA]

    def resume(self, saved: Saved, relocated: Callable[[str], str], failures: Failures) -> None:
        """This is a run's last restore. The iterators come first, as drawing from one may change the rest."""

        def restore_arrival(attribute: Any) -> None:
            label, name = attribute
            if lost_attributes.get(attribute):
                self._restore(
                    {label: {name: lost_attributes.pop(attribute)}, _NOTES: {"unsaved": unsaved}}, relocated
                )

        notes, lost, lost_attributes = saved.get(_NOTES, {}), set(), {}
        unsaved, self._is_last_restore = notes.get("unsaved", set()), True
        if "iterators" in notes:
            codes = list(self._variables.codes())
            places = self.iterators.restore(notes["iterators"], unsaved, codes, failures, restore_arrival)
            lost = {values.spelt(each[:2]) for each in places}
        lost.update(self.restore(saved, relocated))
        for label, name in self.iterators.awaited_attributes():
            if (spelt := values.spelt((label, name))) in lost:
                lost.remove(spelt)
                lost_attributes[label, name] = saved[label][name]
        for each in self._first.rows.values():
            each.let_go()
        if lost:
            warn(f"could not restore {', '.join(sorted(lost))}; make such objects before training begins")

    def restore_collections(self, saved: Saved, relocated: Callable[[str], str]) -> None:
        """A loader may be made from these. A flag would tell the hooks that they had already run."""
        chosen = {
            label: {name: each for name, each in saved[label].items() if type(each) not in values.SCALARS}
            for label, owner in self.owners().items()
            if label in saved and label != _HOOKS and (label == "model" or owner.holds is not Holds.STATE)
        }
        self._restore(chosen | {_NOTES: _without_clocks(saved)}, relocated)

    def starts_for_replay(
        self, saved: Saved, relocated: Callable[[str], str]
    ) -> Iterator[tuple[bool, Callable[[], object]]]:
        """Go through the states that the epoch may have begun in.

        Yield whether each is worth a try, and what brings the data back to it once an iterator has been made.
        """

        def held(holds: Holds) -> dict[str, Any]:
            return {
                label: saved.get(label, {}) for label, each in self.owners().items() if each.holds is holds
            }

        def has_changed(holds: Holds) -> bool:
            return not all(is_same(each) for kept in held(holds).values() for each in kept.values())

        def rewinding(data: Saved) -> Callable[[], object]:
            return partial(self._restore, {**data, **notes}, relocated)

        notes = {_NOTES: _without_clocks(saved)}
        self._data_at_epoch = notes[_NOTES].get("data at epoch", {})
        self._sampled_at_epoch = notes[_NOTES].get("sampled at epoch", {})
        self._is_epoch_unchecked = False
        rewind = rewinding(self._data_at_epoch)
        rewind()
        yield True, rewind
        if self._sampled_at_epoch:  # The edits that `_check_epoch` found may have come later.
            rewind = rewinding(self._sampled_at_epoch)
            rewind()
        yield bool(self._sampled_at_epoch), rewind
        self.restore(saved, relocated)  # A callback may have changed the data since the epoch began.
        rewind = rewinding(held(Holds.DATA))
        yield has_changed(Holds.DATA), rewind
        # The loader itself may have used up a variable, such as a list of the files that are left.
        variables = {label: each for label, each in self.owners().items() if each.holds is Holds.VARIABLES}
        self._restore(
            {label: dict.fromkeys(each.kept(), values.SAME) for label, each in variables.items()} | notes, str
        )
        yield has_changed(Holds.VARIABLES), rewind

    def moved_paths(self, saved: Saved) -> set[tuple[Path, Path]]:
        return self._paths.moved(saved.get(_NOTES, {}).get("paths"))

    def _note_start(self) -> None:
        """Find the blocks that the first hooks have changed. They are saved even if they are put back."""
        if not self._has_started and self._first.blocks:
            owners, labels = self.owners(), {place[0] for place in self._first.blocks}
            chosen = {label: each for label, each in owners.items() if label in labels}
            self._describe(owners, chosen, is_quick=True, reads_tensors=True)
        self._has_started = True

    def _check_epoch(self, saved: Saved, hidden: set[values.Place]) -> None:
        """The edits that the epoch's first save finds count as made before it began, so workers get them."""
        missed = {
            (label, name): saved[label][name]
            for label, each in self._data_at_epoch.items()
            for name in each
            if (label, name) in hidden and name in saved.get(label, {})
        }
        self._hides_edits |= bool(missed)
        if missed and self._is_epoch_unchecked:
            self._sampled_at_epoch = {label: dict(each) for label, each in self._data_at_epoch.items()}
            for (label, name), value in copy.deepcopy(missed).items():
                self._data_at_epoch[label][name] = value
        self._is_epoch_unchecked = False

    def _may_look_quickly(self) -> bool:
        return not self._hides_edits and time.monotonic() < self._quick_until_s

    def _notes(self, describer: values.Describer) -> dict[str, Any]:
        """Any restore needs these."""
        return {
            "functions": self._variables.made_in_training(),
            "unsaved": set(describer.unsaved),
            "replaced": set(self._first.replaced),
        }

    def _within_reach(self, parts: list[Any], owners: dict[str, Owner]) -> dict[str, Owner]:
        reach = Reach(parts, hubs=(each.thing for each in self._own_owners().values()))
        narrowed = {label: reach.part_of(label, each) for label, each in self._worth_saving(owners).items()}
        return {label: each for label, each in narrowed.items() if each.kept()}

    def _noted_part(self, label: str, owner: Owner) -> Owner:
        return owner._replace(keeps=lambda name: owner.keeps(name) and (label, name) in self._first.saved)

    def _is_left_alone(self, name: object, value: object) -> bool:
        return name in self._misleading or self._signals.sets(name, value)

    def _roots(self) -> list[Any]:
        things = (each.thing for each in self._own_owners().values())
        return [*things, hooks.of(self._model), *self._loaders, *self._saved_elsewhere(), *self.validation]

    def _training_data(self, owners: dict[str, Owner]) -> dict[str, Owner]:
        parts = set(map(id, data_owners.parts_of(self._loaders)))
        return self._worth_saving(
            {
                label: each
                for label, each in owners.items()
                if each.holds is Holds.DATA and id(each.thing) in parts
            }
        )

    def _worth_saving(self, owners: dict[str, Owner]) -> dict[str, Owner]:
        def may_load(data: object) -> bool:
            return id(data) not in watched or self._position.is_self_loading(data)

        watched = data_owners.watched_in(self._loaders)
        return {
            label: self._variables.outside_edits.part_of(each)
            if data_owners.is_data_set(each) and may_load(each.thing)
            else each
            for label, each in owners.items()
        }

    def _note(self, owners: dict[str, Owner], new: dict[str, Owner]) -> None:
        for label in new.keys() & self._noted.keys():
            self._first.forget(label)
        self._noted |= {label: each.thing for label, each in new.items()}
        self._first_names |= {
            label: set(each.kept()) for label, each in new.items() if each.holds is not Holds.VARIABLES
        }
        self._describe(owners, new, is_first=True)
        outside = {label: each for label, each in new.items() if not label.startswith("model.")}
        self.replayed.follow({label: each for label, each in outside.items() if each.holds is not Holds.DATA})

    def _restore(
        self, saved: Saved, relocated: Callable[[str], str], *, replaces_views: bool = False
    ) -> tuple[list[values.Place], dict[str, Owner]]:
        notes, lost = saved.get(_NOTES, {}), list[values.Place]()
        self._has_started, self._hides_edits = True, self._hides_edits or notes.get("hides edits", False)
        self._first.replaced |= notes.get("replaced", set())
        for where in notes.get("blocks", {}).keys() & self._first.blocks.keys():
            self._first.blocks[where].changed |= notes["blocks"][where]
        self._variables.search_again()
        self._variables.make_again(notes.get("functions", {}))
        for where, rows in self._first.rows.items():
            if where[1] in saved.get(str(where[0]), {}):
                rows.undo()  # Later, this could undo the restoring of a part that an attribute shares.
        owners = self.owners()
        now, describer, restorer = self._look(owners, relocated)
        same = values.same_places({label: each for label, each in saved.items() if label != _NOTES})
        origins = (each for each, value in describer.unchanged.items() if describer.origin_of(value) == each)
        restorer.spare(each for each in origins if any(each[: 1 + at] in same for at in range(len(each))))
        missing = notes.get("unsaved", set()) - describer.unsaved - self.iterators.brought
        restorer.keeps_new_keys, restorer.replaces_views = _NOTES in saved, replaces_views
        restorer.deletes = self._is_last_restore
        restorer.left_alone = self._misleading = assignments.guards_of(missing, self._variables.codes())
        for label in filter(
            saved.__contains__, owners if self._is_last_restore else self._before_replays(owners)
        ):
            for name, value in saved[label].items():
                place = label, name
                if is_same(value) and (is_same(now[label].get(name)) or place not in self._first.saved):
                    continue
                try:
                    if "clocks" in notes:
                        value = self._on_our_clock(value, owners[label].thing, place, notes["clocks"])
                    restorer.attribute(owners[label].thing, name, value, place)
                except Exception:
                    lost.append(place)
        if restorer.has_doubtful_views:
            return self._restore(saved, relocated, replaces_views=True)
        return lost, owners

    def _before_replays(self, owners: dict[str, Owner]) -> list[str]:
        """Another loader's sampler must wait, as its replay may shuffle its list once more."""
        training = self._training_data(owners)
        return [
            label
            for label, each in owners.items()
            if label in training or not data_owners.is_sampler(each.thing)
        ]

    def _look(
        self, owners: dict[str, Owner], relocated: Callable[[str], str]
    ) -> tuple[Saved, values.Describer, Restorer]:
        now, describer = self._describe(owners, owners, is_quick=True)
        return now, describer, Restorer(describer.live, self._first, describer.unchanged, relocated)

    def _on_our_clock(self, value: Any, thing: object, place: values.Place, clocks: Mapping[str, Any]) -> Any:
        reading = value[-1] if values.form(value) == "copy" else value
        moved = self._clocks.moved_on(reading, fields.of(thing).get(place[-1]), place, clocks)
        if moved is reading:
            return value
        return moved if reading is value else (*value[:-1], moved)

    def _describe(
        self,
        owners: dict[str, Owner],
        chosen: dict[str, Owner],
        *,
        is_first: bool = False,
        is_quick: bool = False,
        reads_tensors: bool = False,
    ) -> tuple[dict[str, dict[Any, Any]], values.Describer]:
        self._signals.look(self._variables.codes)
        live = values.Live(self._model, owners, self._saved_elsewhere())
        describer = values.Describer(live, self._first, self._signals.sets, is_first=is_first)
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
                if place in self._too_large:
                    if place in self._first.tokens and value is not None:
                        describer.unsaved.add(name)
                    continue
                try:
                    saved[label][name] = describer.attribute(value, place, limits[owner.holds], owner.holds)
                except TooLargeError as error:
                    self._too_large[place] = "" if is_first else str(error)
                    describer.unsaved.add(name)
                except Exception as error:
                    if not is_first and owner.holds is not Holds.DATA:
                        warn(f"could not save {values.spelt(place)}: {describe(error)}")
        if not is_quick:
            now_s = time.monotonic()
            self._quick_until_s = max(self._quick_until_s, now_s + (now_s - began_s) / _READING_SHARE)
        return saved, describer

    def _limits(self, *, is_first: bool) -> dict[Holds, values.Limits]:
        sizes = [each.numel() for each in self._model.parameters() if not torch.nn.parameter.is_lazy(each)]
        data = _FIRST._replace(tensors=_TENSORS_MAX + 2 * len(sizes), bytes=_BYTES_MAX)
        variables = (data if is_first else _LATER)._replace(bytes=_BYTES_MAX + _BYTES_PER_WEIGHT * sum(sizes))
        return {Holds.STATE: _FIRST if is_first else _LATER, Holds.VARIABLES: variables, Holds.DATA: data}


def _without_clocks(saved: Saved) -> dict[str, Any]:
    """A reading of a clock can be told only once the hooks that begin training have run."""
    return {name: each for name, each in saved.get(_NOTES, {}).items() if name != "clocks"}
