"""The script's variables as they were at an earlier moment of the run, when a loader or a batch was made.

A collator may read a sequence length that a callback raises, and a data set may draw from a global generator.
A resumed run gets the same batches only if it makes them with the values that those had then. This is read
before every batch, so it has only numbers, flags, words and generators, in a limited number of places.
The framework's counts of steps and epochs are among them.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from .. import randomness
from ..loader_settings import defaults_of, is_plain
from . import fields
from .values import Place

_VALUES_MAX = 2_000
_FIELDS_MAX = 500  # A dictionary with more is data.
_DEPTH_MAX = 5
_GENERATOR = "random state"  # This stands as a generator's first value, and ends the place of its state.

_COUNTER = "counter"  # The place of each begins with this.

Values = Mapping[Place, Any]
Counters = Callable[[], list[tuple[object, str]]]  # Each is an attribute of one of the framework's objects.


class Replayed:
    def __init__(self, is_left_alone: Callable[[object, object], bool], counters: Counters) -> None:
        """`is_left_alone` takes a name and a value."""
        self._is_left_alone, self._counters = is_left_alone, counters
        # Each has its place, and its first values.
        self._holders: list[tuple[Place, object, dict[fields.Name, object]]] = []

    def follow(self, owners: Mapping[str, fields.Owner]) -> None:
        """Call this before training has changed them. Each replaces any that had its label."""
        self._holders = [each for each in self._holders if each[0][0] not in owners]
        queue: list[tuple[Place, fields.Owner]] = [((label,), each) for label, each in owners.items()]
        seen = {id(each.thing) for each in owners.values()} | {id(each[1]) for each in self._holders}
        count = sum(len(each[2]) for each in self._holders)
        for place, owner in queue:
            if first := _first_values(owner):
                self._holders.append((place, owner.thing, first))
            if (count := count + len(first)) > _VALUES_MAX:
                break
            for name, each in owner.kept().items():
                if id(each) not in seen and len(place) < _DEPTH_MAX and _holds_settings(each):
                    seen.add(id(each))
                    queue.append(((*place, name), fields.Owner(each)))

    def read(self) -> dict[Place, Any]:
        """Return the counters, the values that training has changed, and the generators' states."""
        values = self.counts()
        for place, thing, first in self._holders:
            now = fields.of(thing)
            for name, was in first.items():
                if (each := now.get(name, was)) is not was and is_plain(each):
                    values[(*place, name)] = each
                elif each is not was and randomness.is_generator(each):
                    values[(*place, name, _GENERATOR)] = randomness.state_of(each)
        return values

    def changes(self) -> dict[Place, Any]:
        return {place: each for place, each in self.read().items() if place[-1] != _GENERATOR}

    def counts(self) -> dict[Place, Any]:
        return {(_COUNTER, number): getattr(*each) for number, each in enumerate(self._counters())}

    def write_counts(self, values: Values) -> None:
        for number, (thing, name) in enumerate(self._counters()):
            if (_COUNTER, number) in values:
                setattr(thing, name, values[_COUNTER, number])

    def write(self, values: Values) -> None:
        self.write_counts(values)
        for place, thing, first in self._holders:
            now = fields.of(thing)
            for name in filter(now.__contains__, first):
                is_generator = randomness.is_generator(now[name])
                wanted = values.get((*place, name), first[name])
                # A generator that was made with the first batch is None before it.
                is_replaceable = wanted is not _GENERATOR and (is_generator or is_plain(now[name]))
                if is_generator and (*place, name, _GENERATOR) in values:
                    randomness.set_state(now[name], values[(*place, name, _GENERATOR)])
                elif is_replaceable and wanted is not now[name] and not self._is_left_alone(name, wanted):
                    fields.write(thing, name, wanted)

    @contextmanager
    def for_a_while(self, values: Values) -> Iterator[None]:
        """Write the values for the length of the block. What the block itself sets is kept."""
        before = self.read()
        self.write(values)
        written = self.changes()
        try:
            yield
        finally:
            self.write(before | dict(self.changes().items() - written.items()))


def _first_values(owner: fields.Owner) -> dict[fields.Name, object]:
    found = defaults_of(type(owner.thing)) | fields.of(owner.thing)
    marked = {name: _GENERATOR if randomness.is_generator(each) else each for name, each in found.items()}
    return {name: each for name, each in marked.items() if owner.keeps(name) and is_plain(each)}


def _holds_settings(thing: Any) -> bool:
    kind = type(thing)
    if issubclass(kind, torch.nn.Module) or (issubclass(kind, dict) and dict.__len__(thing) > _FIELDS_MAX):
        return False
    return fields.is_open(kind) or fields.is_configuration(kind)
