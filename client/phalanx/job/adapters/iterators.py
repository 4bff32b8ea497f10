"""The iterators that a script draws from by hand, such as a second loader's or a generator of samples.

`cursors.py` brings one to its place. This module finds the one to bring. The new attempt has most often made
it already. Otherwise `recipes.py` makes it, or else we wait for the script to do so.
"""

import copy
import sys
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn
from weakref import WeakSet

import torch
from torch.utils.data import DataLoader

from .. import randomness
from . import assignments, cursors, fields, recipes, side_loaders, traits, values, workers
from .frames import is_iterator
from .leaves import TooLargeError
from .patching import warn
from .recipes import at
from .restorer import Restorer
from .values import Describer, Place, spelt

_LIMITS = values.Limits(100_000, bulk_bytes=16 << 20, bytes=64 << 20)  # These hold for each variable.
_LONG = 1_000  # Two shorter collections could well have the same id and length, one after the other.


class Failures(NamedTuple):
    """An iterator that misses its place cannot be rewound, so the job restarts and then leaves it alone."""

    earlier: Collection[str]
    start_again: Callable[[str], NoReturn]


class Iterators:
    def __init__(self, look: Callable[[], tuple[Describer, Restorer]]) -> None:
        """`look` describes the script's state as it is now."""
        self._look, self._began_s = look, time.monotonic()
        self._failures: Failures | None = None
        self._awaited: dict[Place, tuple[object, Any]] = {}  # Each has its owner, and what was saved.
        self._watching = ExitStack()
        self._on_arrival: Callable[[Place], None] = lambda _: None
        self._too_large: set[tuple[int, int]] = set()  # These collections go by their ids and lengths.
        self._set_up: WeakSet[Any] | None = None  # The script had made these loaders before its first step.
        self._rebuilt: WeakSet[Any] = WeakSet()
        self.brought: set[object] = set()  # These name the iterators and loaders that are restored.

    def begin_step(self, owners: Callable[[], Mapping[str, fields.Owner]]) -> None:
        if self._set_up is None:
            held = (each for owner in owners().values() for each in owner.kept().values())
            self._set_up = WeakSet(
                each for each in held if type(each) is DataLoader and each not in self._rebuilt
            )
        self.bring_arrivals()
        workers.end_replays()

    def capture(self, describer: Describer, fed: Collection[object]) -> dict[str, Any]:
        """Call this once all else has been described. `fed` are the loaders that the framework has."""
        describe = partial(self._describe, describer)
        writer = recipes.Writer(describer, describe)
        saving = cursors.Saving(describe, time.monotonic() - self._began_s)
        loaders = {
            place: (writer.of_new(each), workers.have_started(each))
            for place, each in describer.loaders.items()
            if self._set_up is not None
            and (type(each) is not DataLoader or not (each in self._set_up or each in fed))
        }
        found = {place: saved for place, (_, saved) in self._awaited.items()}
        replayed = list(randomness.parts_of(fed))
        for place, iterator in list(describer.iterators.items()):
            saved = None
            with suppress(Exception):
                cursor = cursors.of(iterator)
                replayed += [each.loader() for each in cursor.followers()]
                recipe = writer.of_new(iterator) if place[-1] in describer.unsaved else None
                saved = cursor.save(saving) | {"recipe": recipe}
            if saved and saved["place"] is not None and not self._has_failed(place):
                found[place] = saved
            else:
                warn(f"cannot save the iterator in {spelt(place[:2])}, so a restart begins it again")
        return {
            "loaders": loaders,
            "places": found,
            "started": workers.started(other_than=map(describer.loaders.get, loaders)),
            "workers": workers.states(replayed),
            "trained_s": saving.trained_s,
        }

    def restore(
        self,
        saved: Mapping[str, Any],
        made: Collection[object],
        codes: Collection[CodeType],
        failures: Failures,
        on_arrival: Callable[[Place], None],
    ) -> list[Place]:
        """Return those that cannot be had. `made` names all that training made and could not save."""
        self._began_s -= saved["trained_s"]
        self._failures, self._on_arrival = failures, on_arrival
        places = {place: each for place, each in saved["places"].items() if not self._has_failed(place)}
        with randomness.left_unchanged():
            lost = (
                self._bring_all(saved["loaders"], places, made, codes) if places or saved["loaders"] else []
            )
        workers.expect(saved["started"])
        return lost

    def _bring_all(
        self,
        loaders: Mapping[Place, Any],
        places: Mapping[Place, Any],
        made: Collection[object],
        codes: Collection[CodeType],
    ) -> list[Place]:
        def make(place: Place, recipe: recipes.Recipe | None) -> bool:
            with suppress(Exception):
                if recipe and len(place) == 2 and place[1] not in guards:
                    fields.write(owners[place[0]], place[1], maker.make(recipe))
                    self.brought.add(place[1])
                    return True
            return False

        describer, restorer = self._look()
        owners: dict[Any, Any] = describer.live.named
        # A generator may edit its arguments as it starts, so they must not count as restored.
        maker = recipes.Maker(owners, lambda saved: _restored(restorer, copy.deepcopy(saved)))
        # The script must make these itself, as it makes something else along with them.
        guards = assignments.guards_of(
            set(made) - describer.unsaved - {each[-1] for each in (*loaders, *places)}, codes
        )
        lost = []
        for place, (recipe, has_workers) in loaders.items():
            is_made, loader = make(place, recipe), at(owners.get(place[0]), place)
            if is_made and type(loader) is DataLoader:
                self._rebuilt.add(loader)
                if has_workers:
                    workers.start(loader)
            elif not is_made and loader is not None and place in describer.unchanged:
                lost.append(place)  # It would be used as if it were new.
        for place, each in places.items():
            make(place, each["recipe"])  # The one that is there may be of another loader.
            if is_iterator(iterator := at(owner := owners.get(place[0]), place)):
                self._bring(place, iterator, each, restorer)
            elif assignments.is_made_on_demand(place[1:], codes):
                self._await(place, owner, each)
            elif not each["is_file"]:
                lost.append(place)
        return lost

    def awaited_attributes(self) -> set[Any]:
        return {place[:2] for place in self._awaited}

    def bring_arrivals(self) -> None:
        """Bring those that the script has made since the last call. This is quick if there are none."""
        arrived = {
            place: iterator
            for place, (owner, _) in self._awaited.items()
            if is_iterator(iterator := at(owner, place)) and not getattr(iterator, "gi_running", False)
        }
        if not arrived:
            return
        saved = {place: self._awaited.pop(place)[1] for place in arrived}
        if not self._awaited:
            self.close()
        if sys.exc_info()[0]:  # The handler that has made it expects a first batch, and not the end.
            arrived = {place: each for place, each in arrived.items() if not cursors.is_spent(saved[place])}
        _take_back_seeds(list(arrived.values()))
        with randomness.left_unchanged():
            restorer = self._look()[1]
            for place, iterator in arrived.items():
                self._bring(place, iterator, saved[place], restorer)
            for place in saved:
                self._on_arrival(place[:2])

    def close(self) -> None:
        self._watching.close()

    def _has_failed(self, place: Place) -> bool:
        return self._failures is not None and spelt(place) in self._failures.earlier

    def _describe(self, describer: Describer, value: Any) -> Any:
        """What the script holds elsewhere is saved there."""
        is_held = describer.live.holds(value) or describer.place_in_script(value)
        is_shared = is_held and type(value) not in values.SCALARS
        key = (id(value), len(value)) if type(value) in (list, tuple, set, dict) else None
        if is_shared or key in self._too_large:
            return None
        try:
            saved = describer.attribute(value, (), _LIMITS, fields.Holds.STATE)
        except TooLargeError:
            if key and key[1] > _LONG:
                self._too_large.add(key)
            return None
        return None if values.form(saved) == "left" else [saved]

    def _bring(self, place: Place, iterator: Any, saved: Any, restorer: Restorer) -> None:
        def tell() -> None:
            warn(f"resumed the iterator in {spelt(place[:2])} at its place, but its batches are not the same")

        assert self._failures is not None
        cursor, way = cursors.of(iterator), cursors.Way(partial(_restored, restorer), tell)
        if not cursor.fits(saved):
            if not saved["is_file"]:
                warn(f"found another iterator in {spelt(place[:2])} than it had saved, and began it again")
            return
        try:
            cursor.bring(saved, way.within(time.monotonic() - self._began_s))
        except Exception:
            self._failures.start_again(spelt(place))
        self.brought.add(place[-1])

    def _await(self, place: Place, owner: object, saved: Any) -> None:
        """A script's object tells us at once. Otherwise a loader's first fetch does, or the next step."""

        def set_and_bring(thing: object, name: str, value: object) -> None:
            original(thing, name, value)
            self.bring_arrivals()

        if not self._awaited:
            side_loaders.before_first_fetch.append(self.bring_arrivals)
            self._watching.callback(side_loaders.before_first_fetch.remove, self.bring_arrivals)
        self._awaited[place] = owner, saved
        if traits.is_in_script(kind := type(owner)):
            original, own = kind.__setattr__, vars(kind).get("__setattr__")
            undo = (
                partial(setattr, kind, "__setattr__", own) if own else partial(delattr, kind, "__setattr__")
            )
            self._watching.callback(undo)
            kind.__setattr__ = set_and_bring  # type: ignore[method-assign]


def _restored(restorer: Restorer, variable: Any, into: Any = None) -> Any:
    holder = SimpleNamespace() if into is None else SimpleNamespace(value=into)
    restorer.attribute(holder, "value", variable[0], ())
    return holder.value


def _take_back_seeds(iterators: list[Any]) -> None:
    """Making a loader's iterator draws a seed, which an undisturbed run does not draw at this point."""
    followers = [each for one in iterators for each in cursors.of(one).followers()]
    while latest := [each for each in followers if each.has_drawn_last()]:
        followers.remove(latest[0])
        torch.set_rng_state(latest[0].position.beginning()[0]["torch"])
