"""The iterators that a script draws from by hand, such as a second loader's or a generator of samples.

`cursors.py` brings one to its place. This module finds the one to bring. The new attempt has most often made
it already. Otherwise we make it, if we have all that it was made from, or else wait for the script to do so.
"""

import inspect
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import CodeType, FunctionType, GeneratorType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import torch

from .. import randomness
from . import assignments, cursors, fields, side_loaders, traits, values
from .frames import Frame, is_iterator
from .leaves import TooLargeError
from .patching import warn
from .restorer import Restorer
from .values import Describer, Place, spelt

_LIMITS = values.Limits(100_000, bulk_bytes=16 << 20, bytes=64 << 20)  # These hold for each variable.
_WAIT_MIN_S = 60


class Failures(NamedTuple):
    """An iterator that has been drawn from in vain is spoilt, so the job starts again and leaves it alone."""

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
        self._too_large: set[tuple[int, type]] = set()
        self.brought: set[object] = set()  # These are their names.

    def capture(self, describer: Describer) -> dict[str, Any]:
        """Call this once all else has been described, which shows what a generator shares with the rest."""
        found = {place: saved for place, (_, saved) in self._awaited.items()}
        for place, iterator in list(describer.iterators.items()):
            saved = None
            with suppress(Exception):
                saved = cursors.of(iterator).save(partial(self._describe, describer))
            if saved and saved["place"] is not None and not self._has_failed(place):
                found[place] = saved | {"recipe": _recipe(iterator, describer)}
            else:
                warn(f"cannot save the iterator in {spelt(place[:2])}, so a restart begins it again")
        return {"places": found, "trained_s": time.monotonic() - self._began_s}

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
        if not places:
            return []
        describer, restorer = self._look()
        # The script must make these itself, as it makes something else along with them.
        guards = assignments.guards_of(set(made) - describer.unsaved - {place[-1] for place in places}, codes)
        lost = []
        with _sparing_random_state():
            for place, each in places.items():
                owner = describer.live.named.get(place[0])
                # One that training has put in another's place may be of another loader.
                is_needed = place[-1] in made or not is_iterator(_at(owner, place))
                if is_needed and len(place) == 2 and place[1] not in guards:
                    with suppress(Exception):
                        fields.write(owner, place[1], _make(each["recipe"], describer))
                if is_iterator(_at(owner, place)):
                    self._bring(place, _at(owner, place), each, restorer)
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
            if is_iterator(iterator := _at(owner, place)) and not getattr(iterator, "gi_running", False)
        }
        if not arrived:
            return
        saved = {place: self._awaited.pop(place)[1] for place in arrived}
        if not self._awaited:
            self.close()
        if sys.exc_info()[0]:  # The handler that has made it expects a first batch, and not the end.
            arrived = {place: each for place, each in arrived.items() if not cursors.is_spent(saved[place])}
        _take_back_seeds(list(arrived.values()))
        with _sparing_random_state():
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
        is_shared = type(value) not in values.SCALARS and (
            describer.origin_of(value) or describer.live.holds(value)
        )
        if is_shared or (key := (id(value), type(value))) in self._too_large:
            return None
        try:
            saved = describer.attribute(value, (), _LIMITS, fields.Holds.STATE)
        except TooLargeError:
            self._too_large.add(key)
            return None
        return None if values.form(saved) == "left" else [saved]

    def _bring(self, place: Place, iterator: Any, saved: Any, restorer: Restorer) -> None:
        """To draw again what was drawn in training can take no longer than training did."""

        def restore(variable: Any, into: Any) -> Any:
            holder = SimpleNamespace() if into is None else SimpleNamespace(value=into)
            restorer.attribute(holder, "value", variable[0], ())
            return holder.value

        def tell() -> None:
            warn(f"resumed the iterator in {spelt(place[:2])} at its place, but its batches are not the same")

        assert self._failures is not None
        cursor, now_s = cursors.of(iterator), time.monotonic()
        if not cursor.fits(saved):
            if not saved["is_file"]:
                warn(f"found another iterator in {spelt(place[:2])} than it had saved, and began it again")
            return
        try:
            cursor.bring(saved, cursors.Way(restore, tell, now_s + max(_WAIT_MIN_S, now_s - self._began_s)))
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


def _at(thing: Any, place: Place) -> Any:
    """Return what is at a place of this owner's, or None."""
    for step in place[1:]:
        try:
            if type(thing) is partial:
                thing = [thing.func, thing.args, thing.keywords]
            elif type(step) is int or (type(step) is tuple and step[0] in thing):
                thing = thing[step if type(step) is int else step[0]]  # type: ignore[index]
            else:
                thing = fields.of(thing)[step]
        except (LookupError, TypeError):
            return None
    return thing


def _recipe(thing: Any, describer: Describer) -> Any:
    """Say how an iterator, or what it was made from, can be had again. Return None if it cannot."""
    if type(thing) in values.SCALARS:
        return "value", thing
    if follower := side_loaders.follower_of(thing):
        return "iter", (loader := follower.loader()) is not None and _recipe(loader, describer)
    if type(thing) is GeneratorType and thing.gi_frame:
        frame = Frame(thing)
        arguments = {name: _recipe(frame.variables.get(name), describer) for name in frame.arguments()}
        return "call", (assignments.signature(frame.code), arguments)
    if type(thing) is enumerate:
        return "enumerate", _recipe(thing.__reduce__()[1][0], describer)
    if name := describer.live.names.get(id(thing)):
        return "at", (name,)
    return ("at", origin) if (origin := describer.origin_of(thing)) else None


def _make(recipe: Any, describer: Describer) -> Any:
    how, what = recipe
    if how == "value":
        return what
    if how == "at":
        if (found := _at(describer.live.named[what[0]], what)) is None:
            raise LookupError(what)
        return found
    if how != "call":
        return {"iter": iter, "enumerate": enumerate}[how](_make(what, describer))  # type: ignore[operator]
    arguments = {name: _make(each, describer) for name, each in what[1].items()}
    methods = (inspect.getattr_static(each, "__iter__", None) for each in arguments.values())
    functions = (each for each in (*describer.live.named.values(), *methods) if type(each) is FunctionType)
    function = next(each for each in functions if assignments.signature(each.__code__) == what[0])
    call = inspect.BoundArguments(inspect.signature(function), arguments)
    return function(*call.args, **call.kwargs)


def _take_back_seeds(iterators: list[Any]) -> None:
    """To make a loader's iterator draws a seed, which the run did not draw at this point the first time."""
    followers = [each for one in iterators for each in cursors.followers_in(one)]
    while latest := [each for each in followers if each.has_drawn_last()]:
        followers.remove(latest[0])
        torch.set_rng_state(latest[0].position.beginning()[0]["torch"])


@contextmanager
def _sparing_random_state() -> Iterator[None]:
    host, device = randomness.capture(), randomness.capture_device()
    yield
    randomness.restore(host)
    randomness.restore_device(device)
