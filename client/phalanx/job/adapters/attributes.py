"""The attributes of a script's own modules and callbacks, and its variables, which no framework saves.

A counter that warms up a loss, a list of an epoch's outputs or a moving average of the weights is as much a
part of the run as the weights are. This module saves and restores them all, each at its moment in a run.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..position import Position
from . import hooks, layers, traits, values, workers
from .fields import Holds, Owner
from .iterators import Failures, Iterators
from .patching import warn
from .replayed import Counters
from .script_paths import ScriptPaths
from .script_state import HOOKS, NOTES, Saved, ScriptState
from .values import is_same
from .variables import labelled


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


class Attributes(ScriptState):
    def __init__(
        self,
        model: Any,
        owners: Callable[[], dict[str, Owner]],
        saved_elsewhere: Callable[[], list[Any]],
        position: Position,
        counters: Counters = list,
    ) -> None:
        """Call this before any hook of training has run. `saved_elsewhere` includes the trainer."""
        super().__init__(model, owners, saved_elsewhere, position, counters)
        self._data_at_epoch: dict[str, dict[Any, Any]] = {}
        self._sampled_at_epoch: dict[str, dict[Any, Any]] = {}
        self._is_epoch_unchecked = False  # It has begun with a quick look, and no save has followed.
        self.iterators = Iterators(lambda: self.look(self.owners(), str)[1:])
        self._brought, self._paths = self.iterators.brought, ScriptPaths(self.first)
        workers.begin_run(self)

    def begin_epoch(self, loaders: list[Any]) -> None:
        """Call this before the epoch's iterator is made, when a sampler may shuffle its list in place."""
        self.loaders = loaders
        data = self._training_data(owners := self.owners())
        self._note(
            owners, {label: each for label, each in data.items() if self._noted.get(label) is not each.thing}
        )
        self._is_epoch_unchecked = is_quick = self.may_look_quickly()
        self._data_at_epoch = copy.deepcopy(self.describe(owners, data, is_quick=is_quick)[0])
        self._sampled_at_epoch = {}

    def begin_step(self) -> None:
        self._note_start()
        self.iterators.begin_step(self.owners)

    def capture(self) -> dict[str, dict[Any, Any]]:
        """The tensors are not copies, so the result must be written before training goes on."""
        self.variables.search_again()
        data = self._training_data(owners := self.owners())
        saved, describer = self.describe(owners, self.worth_saving(owners))
        for label in saved.keys() - data.keys():
            if owners[label].holds is Holds.DATA:  # No digest of a batch would show that a part is missing.
                unsaved = {name for name, each in saved[label].items() if values.lacks_a_part(each)}
                unsaved |= describer.unsaved & owners[label].kept().keys()
                tied = self.variables.outside_edits.tied_to(unsaved)
                saved[label] = {name: each for name, each in saved[label].items() if name not in tied}
        self._check_epoch(saved, {each[:2] for each in describer.hidden})
        for place, limit in self.too_large.items():
            if limit and place not in self.caches.places:
                warn(f"does not save {values.spelt(place)}, which has more than {limit}")
        for label, name in self.caches.places:
            self._data_at_epoch.get(label, {}).pop(name, None)
        saved[NOTES] = {
            **self.notes(describer),
            "clocks": self._clocks.state(),
            "hides edits": self._hides_edits,
            "blocks": {place: set(each.changed) for place, each in self.first.blocks.items() if each.changed},
            "paths": self._paths.state(),
            "iterators": self.iterators.capture(describer, self.loaders),
            "sampled at epoch": self._sampled_at_epoch,
            "data at epoch": {label: each for label, each in self._data_at_epoch.items() if label in data},
        }
        return saved

    def prepare_workers(self, saved: Saved, relocated: Callable[[str], str]) -> None:
        """Call this before any hook of a resumed run can edit the data, and when loaders have been made."""
        theirs = saved.get(NOTES, {}).get("iterators", {}).get("workers", {})
        for each in workers.owe(theirs):
            with suppress(Exception):  # The save is worth more than the workers' copy of the data.
                each.prepare(self, saved, relocated)

    def restore(self, saved: Saved, relocated: Callable[[str], str]) -> list[str]:
        """Return the attributes that could not be restored. The digest of a batch speaks for the data."""
        self.prepare_workers(saved, relocated)
        layers.grow_trackers(self._model, saved)
        lost, owners = self.put_back(saved, relocated)
        wanted = {name: each for name, each in owners[HOOKS].thing.items() if (name,) in saved.get(HOOKS, {})}
        if HOOKS in saved and hooks.install(self._model, wanted):
            lost, owners = self.put_back(saved, relocated)  # An attribute may be the handle of a new one.
        return [values.spelt(each) for each in lost if owners[str(each[0])].holds is not Holds.DATA]

    def resume(self, saved: Saved, relocated: Callable[[str], str], failures: Failures) -> None:
        """This is a run's last restore. The iterators come first, as drawing from one may change the rest."""

        def restore_arrival(attribute: Any) -> None:
            label, name = attribute
            if lost_attributes.get(attribute):
                self.put_back(
                    {label: {name: lost_attributes.pop(attribute)}, NOTES: {"unsaved": unsaved}}, relocated
                )

        notes, lost, lost_attributes = saved.get(NOTES, {}), set(), {}
        unsaved, self._is_last_restore = notes.get("unsaved", set()), True
        if "iterators" in notes:
            codes = list(self.variables.codes())
            places = self.iterators.restore(notes["iterators"], unsaved, codes, failures, restore_arrival)
            lost = {values.spelt(each[:2]) for each in places}
        lost.update(self.restore(saved, relocated))
        for label, name in self.iterators.awaited_attributes():
            if (spelt := values.spelt((label, name))) in lost:
                lost.remove(spelt)
                lost_attributes[label, name] = saved[label][name]
        for each in self.first.rows.values():
            each.let_go()
        if lost:
            warn(f"could not restore {', '.join(sorted(lost))}; make such objects before training begins")

    def restore_collections(self, saved: Saved, relocated: Callable[[str], str]) -> None:
        """A loader may be made from these. A flag would tell the hooks that they had already run."""
        chosen = {
            label: {name: each for name, each in saved[label].items() if type(each) not in values.SCALARS}
            for label, owner in self.owners().items()
            if label in saved and label != HOOKS and (label == "model" or owner.holds is not Holds.STATE)
        }
        self.put_back(chosen | {NOTES: _without_clocks(saved)}, relocated)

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
            return partial(self.put_back, {**data, **notes}, relocated)

        notes = {NOTES: _without_clocks(saved)}
        self._data_at_epoch = notes[NOTES].get("data at epoch", {})
        self._sampled_at_epoch = notes[NOTES].get("sampled at epoch", {})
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
        self.put_back(
            {label: dict.fromkeys(each.kept(), values.SAME) for label, each in variables.items()} | notes, str
        )
        yield has_changed(Holds.VARIABLES), rewind

    def moved_paths(self, saved: Saved) -> set[tuple[Path, Path]]:
        return self._paths.moved(saved.get(NOTES, {}).get("paths"))

    def _note_start(self) -> None:
        """Find the blocks that the first hooks have changed. They are saved even if they are put back."""
        if not self._has_started and self.first.blocks:
            owners, labels = self.owners(), {place[0] for place in self.first.blocks}
            chosen = {label: each for label, each in owners.items() if label in labels}
            self.describe(owners, chosen, is_quick=True, reads_tensors=True)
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


def _without_clocks(saved: Saved) -> dict[str, Any]:
    """A reading of a clock can be told only once the hooks that begin training have run."""
    return {name: each for name, each in saved.get(NOTES, {}).items() if name != "clocks"}
