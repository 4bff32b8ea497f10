"""The plain attributes of a loader's data set, sampler and collator that change as training goes on.

A sampler may count its own epochs, and a callback may call `set_epoch` or lengthen the sequences. A new
attempt must have those values to make the same batches.

A value may also describe something that we do not save, such as the shard that is in memory. So once an
object has replaced anything but a plain value, only its counts of epochs are kept.
"""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

from . import randomness

_LEFT_TO_THEMSELVES = ("torch.utils.data", "accelerate", "lightning", "pytorch_lightning", "builtins")
_TUPLE_MAX, _WORD_MAX = 8, 10_000

_T = TypeVar("_T")

# A value goes by its object's place in the loaders, and its name.
Values = Mapping[tuple[int, str], object]


class LoaderSettings:
    def __init__(self) -> None:
        self._latest: dict[int, tuple[int, dict[str, object]]] = {}
        self._changing: set[tuple[int, str]] = set()
        self._opaque: set[int] = set()
        # These objects replace their own contents. They go by their ids.
        self.self_loading: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def read(self, loaders: Iterable[Any]) -> Values:
        """Return all the plain values, and note which attributes have changed since the last call."""
        values: dict[tuple[int, str], object] = {}
        for place, part in _parts(loaders):
            now = {name: each if is_plain(each) else _stand_in(each) for name, each in vars(part).items()}
            now = defaults_of(type(part)) | now
            identity, before = self._latest.get(place, (None, {}))
            if identity == id(part):
                for name in (name for name in now if name not in before or before[name] != now[name]):
                    if is_plain(now[name]):
                        self._changing.add((place, name))
                    elif not randomness.is_generator(vars(part)[name]):
                        self._opaque.add(place)
            self._latest[place] = id(part), now
            values.update(((place, name), each) for name, each in now.items() if is_plain(each))
        return values

    def note_fetch(self, loaders: Iterable[Any]) -> None:
        """Call this after each fetch, having called `read` before it."""
        for place, part in _parts(loaders):
            before = self._latest.get(place, (None, {}))[1]
            for name, each in vars(part).items():
                if not (
                    is_plain(each) or randomness.is_generator(each) or before.get(name) == _stand_in(each)
                ):
                    with suppress(TypeError):  # Its class may have slots.
                        self.self_loading[id(part)] = part

    def worth_saving(self, values: Values) -> Values:
        return {
            (place, name): value
            for (place, name), value in values.items()
            if (place, name) in self._changing and (place not in self._opaque or "epoch" in name)
        }

    def write(self, values: Values, loaders: Iterable[Any]) -> None:
        self._changing.update(values)
        for place, part in _parts(loaders):
            vars(part).update(
                (name, in_this_process(name, value))
                for (owner, name), value in values.items()
                if owner == place
            )


def _parts(loaders: Iterable[Any]) -> Iterator[tuple[int, Any]]:
    for place, part in enumerate(randomness.parts_of(loaders)):
        kind = type(part)
        is_followed = kind.__name__ == "BatchSampler" or not kind.__module__.startswith(_LEFT_TO_THEMSELVES)
        if hasattr(part, "__dict__") and is_followed:
            yield place, part


def is_plain(value: object) -> bool:
    """A path is not, since it may differ between attempts."""
    if type(value) is tuple:
        return len(value) <= _TUPLE_MAX and all(map(is_plain, value))
    if type(value) is str:
        return len(value) <= _WORD_MAX and "/" not in value
    return value is None or type(value) in (bool, int, float)


def in_this_process(name: object, value: object) -> object:
    """A collator of Hugging Face's seeds its generator again if another process has made it."""
    return os.getpid() if name == "_generator_pid" and value is not None else value


def per_class(find: Callable[[type], _T]) -> Callable[[type], _T]:
    """Cache a fact about classes without keeping one alive, as its methods' closures may hold a model."""
    known: WeakKeyDictionary[type, _T] = WeakKeyDictionary()

    @functools.wraps(find)
    def cached(kind: type) -> _T:
        return known[kind] if kind in known else known.setdefault(kind, find(kind))

    return cached


@per_class
def defaults_of(kind: type) -> dict[str, object]:
    """A counter may begin as an attribute of the class, which `self.count += 1` then hides."""
    members = (each for base in reversed(kind.__mro__) for each in vars(base).items())
    return {name: each for name, each in members if is_plain(each) and not name.startswith("__")}


def _stand_in(value: object) -> list[int]:
    """This shows whether an object has been replaced, and does not keep it alive."""
    return [id(value)]
