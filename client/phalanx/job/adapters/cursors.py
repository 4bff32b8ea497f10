"""Says how far an iterator has got, and brings another that was made in the same way to that place.

Python cannot save a generator, but it shows what one is made of: its variables, and the iterators of the
loops that it is in. Those may be generators too. So there is a kind of cursor for each kind of iterator. Most
can be set at once, whatever the length of the run. The others are drawn from until they are where they were.
"""

import copy
import gc
import hashlib
import inspect
import io
import itertools
import math
import operator
import os
import re
import sys
import time
from collections import UserDict, deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Executor
from contextlib import nullcontext, suppress
from threading import Thread
from types import GeneratorType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import DataLoader

from .. import randomness
from ..loader_settings import is_plain
from . import assignments, fields, leaves, side_loaders, traits
from .frames import Frame, is_iterator
from .patching import overriding

_CSV = ("csv", "_csv")
_WAIT_MIN_S = 60
_ENDED = "ended"
_COMPARED_BYTES = 4096
_MEMBERS_MAX = _MISFITS_MAX = 100
_DIGESTED_MAX = 1 << 20
_EDITS = frozenset(("shuffle", "pop", "popleft"))  # A generator that calls one may change its arguments.

Saved = dict[str, Any]

# A stream that has been drawn from has the first place at which it was saved, and the time trained by then.
_waypoints: "WeakKeyDictionary[Any, tuple[Any, float]]" = WeakKeyDictionary()


class NotReachedError(Exception):
    """The new iterator does not come to the place that was saved."""


class Saving(NamedTuple):
    describe: Callable[[Any], Any]  # It returns None for a variable that is not the generator's to save.
    trained_s: float


class Way(NamedTuple):
    """This holds what a cursor needs in order to bring an iterator to its place."""

    restore: Callable[[Any, Any], Any]  # It takes a saved variable, and an object to restore it into or None.
    tell_of_other_batches: Callable[[], None]
    deadline_s: float = math.inf

    def within(self, trained_s: float) -> "Way":
        """To draw again what was drawn in training can take no longer than that training did."""
        return self._replace(deadline_s=min(self.deadline_s, time.monotonic() + max(_WAIT_MIN_S, trained_s)))

    def draw(self, iterator: Iterator[Any]) -> None:
        if time.monotonic() > self.deadline_s:
            raise NotReachedError
        try:
            next(iterator)
        except StopIteration:
            raise NotReachedError from None


def of(iterator: Any) -> "Cursor":
    kind = type(iterator)
    if kind is GeneratorType and not iterator.gi_running:  # Another thread may be running it.
        return _Generator(iterator) if iterator.gi_frame else _Ended(iterator)
    if side_loaders.follower_of(iterator):
        return _Loader(iterator)
    if kind is itertools.cycle:
        return _Cycle(iterator)
    if kind in leaves.SEQUENCE_ITERATORS or (kind.__module__, kind.__name__) == ("builtins", "iterator"):
        return _Sequence(iterator)
    if issubclass(kind, io.IOBase):
        return _File(iterator) if leaves.is_file_being_read(iterator) else _Ended(iterator)
    if kind in (enumerate, itertools.count) or kind.__module__ in _CSV or hasattr(kind, "__length_hint__"):
        return _Counted(iterator)
    if kind in (zip, map, filter) or fields.is_open(kind):
        return _Wrapper(iterator)
    return Cursor(iterator)


def is_spent(saved: Saved) -> bool:
    """Whether a loader in it had given its epoch's last batch."""
    return saved.get("is_spent", False) or any(map(is_spent, saved["parts"].values()))


class Cursor:
    """This kind is known only by the iterators that it draws from."""

    def __init__(self, iterator: Any) -> None:
        self.iterator = iterator

    def parts(self) -> "dict[object, Cursor]":
        kind = type(self.iterator)
        held = gc.get_referents(self.iterator) if leaves.is_simple_iterator(kind) else []
        if kind.__module__ in _CSV:
            held = gc.get_referents(getattr(self.iterator, "reader", self.iterator))
        inner = (each for one in held for each in (one if type(one) is tuple else [one]))
        return dict(enumerate(map(of, filter(is_iterator, inner))))

    def walk(self) -> "Iterator[Cursor]":
        yield self
        for each in self.parts().values():
            yield from each.walk()

    def followers(self) -> list[side_loaders.Follower]:
        return [each.follower for each in self.walk() if isinstance(each, _Loader)]

    def place(self) -> Any:
        """Return None if nothing shows how far it has got."""
        places = [each.place() for each in self.parts().values()]
        return places if places and None not in places else None

    def identity(self) -> object:
        """An iterator with another identity has other contents."""
        return type(self.iterator).__name__

    def fits(self, saved: Saved) -> bool:
        return bool(saved["place"] == _ENDED or saved["identity"] == self.identity())

    def save(self, saving: Saving) -> Saved:
        parts = {key: each.save(saving) for key, each in self.parts().items()}
        is_file = issubclass(type(self.iterator), io.IOBase)
        return {"identity": self.identity(), "place": self.place(), "parts": parts, "is_file": is_file}

    def prepare(self, saved: Saved) -> None:
        """Give its parts their saved order. To draw from it also draws from them, so this comes first."""
        for part, was in self._fitting_parts(saved):
            part.prepare(was)

    def bring(self, saved: Saved, way: Way) -> None:
        self.prepare(saved)
        while saved["place"] is not None and of(self.iterator).place() != saved["place"]:
            way.draw(self.iterator)
        self._bring_parts(saved, way)

    def approach(self, saved: Saved, way: Way) -> bool:
        """Return whether an outer loop's iterator is at its place. If it is not, move it nearer."""
        return bool(saved["place"] in (None, self.place()))

    def exhaust(self) -> None:
        """Have it end at the next draw, if that is cheap."""
        for each in self.parts().values():
            each.exhaust()

    def _bring_parts(self, saved: Saved, way: Way) -> None:
        for part, was in self._fitting_parts(saved):
            part.bring({"lines": saved.get("lines", ())} | was, way)

    def _fitting_parts(self, saved: Saved) -> "Iterator[tuple[Cursor, Saved]]":
        for key, part in of(self.iterator).parts().items():
            if (was := saved["parts"].get(key)) and part.fits(was):
                yield part, was


class _Ended(Cursor):
    def place(self) -> Any:
        return _ENDED

    def bring(self, saved: Saved, way: Way) -> None:
        """A file that is being written is the new attempt's own."""


class _Wrapper(Cursor):
    """It has no state but its parts, and the plain attributes if it is of the script's own class."""

    def parts(self) -> dict[object, Cursor]:
        attributes = fields.of(self.iterator).items()
        return super().parts() | {name: of(each) for name, each in attributes if is_iterator(each)}

    def place(self) -> Any:
        plain = {name: each for name, each in fields.of(self.iterator).items() if is_plain(each)}
        return (plain, super().place()) if plain or super().place() else None

    def bring(self, saved: Saved, way: Way) -> None:
        self._bring_parts(saved, way)
        for name, each in saved["place"][0].items() if saved["place"] else ():
            fields.write(self.iterator, name, each)


class _Counted(Cursor):
    """Its place is a number that goes up with each draw."""

    def identity(self) -> object:
        return super().identity(), [each.identity() for each in self.parts().values()]

    def place(self) -> Any:
        if type(self.iterator) is enumerate:
            return self.iterator.__reduce__()[1][1]
        if type(self.iterator) is itertools.count:
            return float(re.split("[(,)]", repr(self.iterator))[1])
        return getattr(self.iterator, "line_num", -operator.length_hint(self.iterator))

    def bring(self, saved: Saved, way: Way) -> None:
        self.prepare(saved)
        self._draw_to(saved["place"], way)
        if not any(isinstance(each, _File) for each in self.parts().values()):
            self._bring_parts(saved, way)

    def approach(self, saved: Saved, way: Way) -> bool:
        if not self.parts():
            self._draw_to(saved["place"] - 1, way)
        return bool(self.place() >= saved["place"])

    def _draw_to(self, place: float, way: Way) -> None:
        loaders = [each.iterator for each in self.parts().values() if isinstance(each, _Loader)]
        with overriding(loaders[0], _next_data=lambda: None) if loaders else nullcontext():
            while self.place() < place:
                way.draw(self.iterator)

    def exhaust(self) -> None:
        if hasattr(self.iterator, "__length_hint__"):
            deque(itertools.islice(self.iterator, operator.length_hint(self.iterator)), maxlen=0)
        super().exhaust()


class _Sequence(Cursor):
    """It goes through a list, a tuple or an array, which may have been shuffled."""

    def parts(self) -> dict[object, Cursor]:
        return {}

    def place(self) -> Any:
        return self._reduced()[1]

    def save(self, saving: Saving) -> Saved:
        order = leaves.order_of(self._reduced()[0])
        return super().save(saving) | {"order": None if order is None else saving.describe(order)}

    def bring(self, saved: Saved, way: Way) -> None:
        self._reorder(saved, way)
        if saved["place"] < 0:
            self.exhaust()
        else:
            self.iterator.__setstate__(saved["place"])

    def approach(self, saved: Saved, way: Way) -> bool:
        if not self._reorder(saved, way) and self.place() == saved["place"]:
            return True
        self.iterator.__setstate__(saved["place"] - 1)
        return False

    def exhaust(self) -> None:
        self.iterator.__setstate__(len(self._reduced()[0]))

    def _reduced(self) -> tuple[Any, int]:
        _, (members,), *index = self.iterator.__reduce__()
        return members, index[0] if index else -1

    def _reorder(self, saved: Saved, way: Way) -> bool:
        """Return whether the order was another."""
        if saved["order"] is None:
            return False
        order, is_private = way.restore(saved["order"], None), _holders(self.iterator) == _holders(iter([]))
        if is_private and type(members := self._reduced()[0]) is list:  # It may be a random sample.
            is_other, members[:] = members != order, order
            return bool(is_other)
        return leaves.put_in_order(self._reduced()[0], order)


class _File(Cursor):
    def identity(self) -> object:
        """Its name may differ between attempts, and so may a time in its header."""
        size = os.fstat(number := self.iterator.fileno()).st_size
        return size, hashlib.sha256(os.pread(number, _COMPARED_BYTES, size // 2)).digest()

    def place(self) -> Any:
        """Text that is being iterated over tells only the end of the block that has been read."""
        try:
            return self.iterator.tell(), True
        except OSError:
            return self.iterator.buffer.tell(), False

    def bring(self, saved: Saved, way: Way) -> None:
        if saved["place"] == _ENDED or (saved["place"] == self.place() and not saved.get("lines")):
            return
        (offset, is_exact), file = saved["place"], self.iterator
        file.seek(offset if is_exact else 0)
        if not (is_exact or self._read_to(offset, saved.get("lines", ()))):
            file.seek(0)
            self._read_to(offset, None)

    def _read_to(self, offset: int, last_lines: Collection[object] | None) -> bool:
        """A generator's variables may have the last line that it read. If not, the block is read again."""
        for line in self.iterator:
            if (at := self.iterator.buffer.tell()) > offset:
                break
            if at == offset and (last_lines is None or _digest(line) in last_lines):
                return True
        return False

    def exhaust(self) -> None:
        self.iterator.seek(0, io.SEEK_END)


class _Loader(Cursor):
    def __init__(self, iterator: Any) -> None:
        super().__init__(iterator)
        follower = side_loaders.follower_of(iterator)
        assert follower is not None
        self.follower = follower

    def identity(self) -> object:
        return self.follower.facts()

    def place(self) -> Any:
        return self.follower.position.fetched

    def save(self, saving: Saving) -> Saved:
        return super().save(saving) | self.follower.state()

    def bring(self, saved: Saved, way: Way) -> None:
        if not self.follower.resume(self.iterator, saved):
            way.tell_of_other_batches()

    def exhaust(self) -> None:
        def stop() -> None:
            del attributes["_next_data"]  # A loader with persistent workers uses its iterator again.
            raise StopIteration

        (attributes := vars(self.iterator))["_next_data"] = stop


class _Cycle(Cursor):
    """It keeps the members of its first pass, which can be far too many to save."""

    def __init__(self, iterator: Any) -> None:
        super().__init__(iterator)
        held = gc.get_referents(iterator)
        self._source = next(filter(is_iterator, held), None)  # It lets go of this after the first pass.
        self._kept: list[Any] = next(each for each in held if type(each) is list)

    def parts(self) -> dict[object, Cursor]:
        return {}

    def walk(self) -> Iterator[Cursor]:
        yield self
        if self._source is not None:
            yield from of(self._source).walk()

    def place(self) -> Any:
        """Once it repeats, a whole turn leaves it where it was."""
        if self._source is not None:
            return len(self._kept)
        kept = list(map(id, self._kept))
        turn = list(map(id, itertools.islice(self.iterator, len(kept))))
        shifts = (at for at, each in enumerate(kept) if each == turn[0] and kept[at:] + kept[:at] == turn)
        return len(kept) + next(shifts, 0)

    def save(self, saving: Saving) -> Saved:
        """A loader's batches are saved if they are few, as they may have been augmented at random."""
        saved = super().save(saving) | {"beginning": side_loaders.beginning_of(self._kept[:1])}
        is_of_batches = self._kept and (
            type(self._kept[0]) in (list, dict, torch.Tensor) or saved["beginning"]
        )
        follower = side_loaders.follower_of(self._source)
        if is_of_batches and (follower or self._source is None):
            saved |= {
                "kept": saving.describe(self._kept),
                "source": follower and _Loader(self._source).save(saving),
            }
        return saved

    def prepare(self, saved: Saved) -> None:
        if saved.get("beginning") and (follower := side_loaders.follower_of(self._source)):
            self._kept.clear()
            follower.begin_again(self._source, saved["beginning"])

    def bring(self, saved: Saved, way: Way) -> None:
        is_loading = side_loaders.follower_of(self._source) is not None
        if saved.get("kept") and (is_loading or (self._source is None and not saved["source"])):
            self._kept[:] = way.restore(saved["kept"], None)
            side_loaders.note_beginning(self._kept[:1], saved["beginning"])
            if saved["source"]:
                _Loader(self._source).bring(saved["source"], way)
            elif is_loading:
                _Loader(self._source).exhaust()
                deque(itertools.islice(self.iterator, len(self._kept)), maxlen=0)
                self._source = None
        else:
            self.prepare(saved)
        count = saved["place"] - self.place()
        for _ in range(count % len(self._kept) if self._source is None and self._kept else count):
            way.draw(self.iterator)


class _Generator(Cursor):
    def __init__(self, iterator: Any) -> None:
        super().__init__(iterator)
        self._frame = frame = Frame(iterator)
        self._parts: dict[object, Cursor] = {}
        # What threads read ahead for it is never twice in the same place, so it goes by its own values.
        self._has_threads = any(
            issubclass(type(each), Executor | Thread) for each in frame.variables.values()
        )
        if self._has_threads:
            return
        parts: dict[object, Cursor] = dict(enumerate(map(of, frame.loops)))
        looped = {id(each.iterator) for one in parts.values() for each in one.walk()}
        named = {name: of(each) for name, each in _with_members(frame.variables) if is_iterator(each)}
        inner = {id(each.iterator) for one in named.values() for each in list(one.walk())[1:]}
        self._parts = parts | {
            name: each for name, each in named.items() if id(each.iterator) not in looped | inner
        }

    def parts(self) -> dict[object, Cursor]:
        return self._parts

    def identity(self) -> object:
        return assignments.signature(self._frame.code)

    def place(self) -> Any:
        """The values that its innermost loop has set count too, unless we can set those or their order."""
        places = super().place()
        is_samplers = f"{os.sep}torch{os.sep}" in self._frame.code.co_filename
        if places and (
            self._can_be_set() or is_samplers or any(type(each) is _Loader for each in self.walk())
        ):
            return self._frame.instruction, places
        variables = self._frame.variables
        names = sorted(self._frame.set_in_innermost_loop() & variables.keys())
        digests = {name: digest for name in names if (digest := _digest(variables[name]))}
        is_known = places or digests or not (self._parts or self._has_threads)
        return (self._frame.instruction, places, digests) if is_known else None

    def save(self, saving: Saving) -> Saved:
        variables = self._frame.variables
        can_be_set = self._can_be_set()
        described = {
            name: saving.describe(_contents(variables[name]))
            for name in self._own_variables()
            if can_be_set or randomness.is_generator(variables[name])
        }
        saved = super().save(saving)
        return saved | {
            "can_be_set": can_be_set,
            "instruction": self._frame.instruction,
            "counters": self._counters(),
            "is_started": inspect.getgeneratorstate(self.iterator) != inspect.GEN_CREATED,
            "lines": self._lines(),
            "waypoint": _waypoints.setdefault(self.iterator, (saved["place"], saving.trained_s)),
            "pass": vars(loader)["iteration"] if (loader := self._prepared_loader()) is not None else None,
            "variables": {name: each for name, each in described.items() if each is not None},
        }

    def bring(self, saved: Saved, way: Way) -> None:
        if saved["place"] == _ENDED:
            self.iterator.close()
            return
        if (loader := self._prepared_loader()) is not None:
            vars(loader)["iteration"] = saved["pass"]
        if not saved["is_started"]:
            self._bring_parts(saved, way)
            return
        if (saved["place"], saved["lines"]) == (self.place(), self._lines()):
            saved = saved | {"lines": ()}  # The replay of the training data has read its files to there.
        if not saved["can_be_set"] or any(each["place"] is None for each in saved["parts"].values()):
            # An endless stream with another order misses its first saved place, so we give up early.
            waypoint, trained_s = _waypoints[self.iterator] = saved["waypoint"]
            sooner = way.within(trained_s)
            while waypoint and saved["place"] and of(self.iterator).place() not in (waypoint, saved["place"]):
                sooner.draw(self.iterator)
            super().bring(saved, way)
        else:
            misfits = iter(range(_MISFITS_MAX))  # A loader that has been replaced will never fit.
            while not _Generator(self.iterator)._is_ready(saved, way, misfits):
                way.draw(self.iterator)
            self._bring_parts(saved, way)
        _Generator(self.iterator)._write(saved["variables"], way)

    def _is_ready(self, saved: Saved, way: Way, misfits: Iterator[int]) -> bool:
        """Whether all but the innermost loop are in place. If not, the next draw leaves what is wrong."""
        if self._frame.instruction != saved["instruction"]:
            return False
        loops = [self._parts[number] for number in range(len(self._frame.loops))]
        for number, each in enumerate(loops[: len(self._frame.outer_loops)]):
            if not each.approach(saved["parts"][number], way):
                for inner in loops[number + 1 :]:
                    inner.exhaust()
                return False
        parts = saved["parts"]
        wrong = [each for key, each in self._parts.items() if key in parts and not each.fits(parts[key])]
        if any(isinstance(each, _Loader) for each in wrong) and next(misfits, None) is None:
            way.tell_of_other_batches()
            return True
        is_behind = any(each < saved["counters"].get(name, 0) for name, each in self._counters().items())
        for each in wrong or (loops[len(self._frame.outer_loops) :] if is_behind else []):
            each.exhaust()
        return not (wrong or is_behind)

    def _prepared_loader(self) -> Any:
        """A loader of Accelerate's counts its passes, and shuffles by that count."""
        owner = self._frame.variables.get("self")
        return (
            owner if traits.package_of(type(owner)) == "accelerate" and "iteration" in vars(owner) else None
        )

    def _lines(self) -> set[object]:
        return {_digest(each) for each in self._frame.variables.values() if type(each) is str}

    def _counters(self) -> dict[str, int]:
        """These may say which shard is in memory. A loader needs none, and is slow to start again."""
        if self._has_loader():
            return {}
        names = self._own_variables() - self._frame.set_in_innermost_loop()
        return {name: each for name in names if type(each := self._frame.variables[name]) is int}

    def _has_loader(self) -> bool:
        return any(isinstance(each, _Loader) for each in self._parts.values())

    def _can_be_set(self) -> bool:
        """A library's generator may keep some of its state in objects that are not ours to look into."""
        path = self._frame.code.co_filename
        is_open = self._has_loader() or traits.is_scripts(path) or f"{os.sep}tqdm{os.sep}" in path
        return is_open and not self._has_threads

    def _own_variables(self) -> set[str]:
        """An argument is most often the data, which the new attempt has too."""
        frame = self._frame
        given = set(frame.arguments()) - assignments.variables_set_by(frame.code)
        may_edit = not _EDITS.isdisjoint(frame.code.co_names)
        return {
            name
            for name, each in frame.variables.items()
            if not is_iterator(each)
            and (
                name not in given
                or randomness.is_generator(each)
                or (may_edit and type(each) in (list, deque))
            )
        }

    def _write(self, saved: Saved, way: Way) -> None:
        """A variable is given a new object, since its old one may be a part of the data."""
        frame, values = self._frame, {}
        looped = [each._reduced()[0] for each in self._parts.values() if isinstance(each, _Sequence)]
        for name, each in saved.items():
            now = frame.variables.get(name)
            is_kept = randomness.is_generator(now) or (
                type(now) in (list, deque) and name in frame.arguments()
            )
            if any(now is members for members in looped) and not is_kept:
                continue
            with suppress(Exception):
                values[name] = value = way.restore(each, now if is_kept else None)
                if isinstance(now, UserDict) and type(value) is dict:
                    values[name] = copy.copy(now)
                    values[name].data = value
        frame.write(values)


def _holders(iterator: Any) -> int:
    """Count the references to the sequence that it goes through."""
    return sys.getrefcount(iterator.__reduce__()[1][0])


def _with_members(variables: dict[str, Any]) -> Iterator[tuple[object, Any]]:
    """A generator may draw from a few iterators in a list, or from one that its loader keeps."""
    for name, value in variables.items():
        yield name, value
        if type(value) in (list, tuple, dict) and len(value) <= _MEMBERS_MAX:
            members = value.values() if type(value) is dict else value
            yield from (((name, number), each) for number, each in enumerate(members))
        elif issubclass(type(value), DataLoader):
            yield from (((name, key), each) for key, each in vars(value).items() if key != "_iterator")


def _contents(value: Any) -> Any:
    """A tokenizer's batch is a `UserDict`."""
    return value.data if isinstance(value, UserDict) else value


def _digest(value: Any) -> bytes | None:
    """A line's end does not count, nor does a float, which may be a time."""
    if leaves.is_tensor(value) or leaves.is_array(value):
        value = leaves.sample_of(value)
    with suppress(leaves.TooLargeError):
        if not is_iterator(value) and type(value) is not float:
            plain = value.strip() if type(value) is str else value
            if leaves.pickled_if_plain(plain, _DIGESTED_MAX):
                return hashlib.sha256(repr(plain).encode(errors="replace")).digest()
    return None
