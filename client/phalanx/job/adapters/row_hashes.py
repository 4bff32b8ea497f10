"""Gives each row of a long collection a hash of all that it holds, which `rows.py` compares.

What can be edited goes by its contents as well as its id, which another object may take over. A part that
rows share, such as a configuration or a node of a graph, counts in a row only by its id, and has a hash of
its own. So each is read once, no hash depends on the rows' order, and one edit does not change them all.
"""

import marshal
import math
import pickle
from collections import Counter, deque
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from .. import randomness
from . import blocks, fields, leaves

PLAIN = frozenset((type(None), bool, int, float, str, bytes))
_COLLECTIONS = (list, tuple, set, frozenset, deque)
_BATCH = 4_096
_LONG = 64  # A longer list of numbers is marshalled, which is faster than looking at each.
_DEPTH_MAX = 50  # A deeper part is treated as a shared one, which keeps the stack short.
_BYTES_PER_VALUE = 1024  # It takes about as long to read these as to hash a value.
_MINUS_ONE = hash("-1")  # Python gives -1 the hash of -2.


class Sharing(NamedTuple):
    """These are all ids."""

    collection: int
    others: Container[int]  # These are saved by other means.
    parts: set[int]
    bases: set[int]  # The rows have overlapping views of these tensors, such as windows on a series.


class Hasher:
    def __init__(self, sharing: Sharing, *, is_first: bool = False, shared_max: float = math.inf) -> None:
        """A hasher serves for one pass. Once it has read `shared_max` values, it reads no shared part."""
        self.found = sharing._replace(parts=set(), bases=set())  # Only the first pass makes use of this.
        self.parts: dict[int, tuple[int, Any]] = {}  # The shared ones go by their ids, with their hashes.
        self.values = 0  # This counts those that it has read.
        self._sharing, self._shared_max, self._reader = sharing, shared_max, blocks.Reader()
        self._is_first = is_first  # The first pass finds what the rows share.
        self._seen, self._waiting = {sharing.collection: sharing.collection}, list[Any]()
        self._viewed, self._bases = Counter[int](), dict[int, int]()

    def of(self, collection: Any, step: int = 1) -> Any:
        hashes: Iterator[int] = self._of_rows(every(step, collection))
        if type(collection) is dict:
            hashes = map(hash, zip(hashes, self._of_rows(every(step, collection.values())), strict=False))
        return np.fromiter(hashes, np.int64)

    def _of_rows(self, rows: list[Any]) -> Iterator[int]:
        return chain.from_iterable(
            self._of_batch(rows[at : at + _BATCH]) for at in range(0, len(rows), _BATCH)
        )

    def _of_batch(self, rows: list[Any]) -> Iterator[int]:
        """Python's own hash is much faster, and gives the same for plain rows."""
        if not _are_plain(members := list(flattened(rows))):
            return map(self._of_row, rows)
        self.values += len(members)
        return map(hash, rows)

    def _of_row(self, row: Any) -> int:
        result = self._of(row, 0)
        while self._waiting:
            part = self._waiting.pop()
            if self.values < self._shared_max:
                self.parts[id(part)] = self._of(part, 0), part
        return result

    def _of(self, value: Any, depth: int) -> int:
        if (kind := type(value)) in PLAIN:
            return _MINUS_ONE if value == -1 else hash(value)
        held = self._held_by(value)
        self.values += len(held)
        if not _are_plain(held):
            held = tuple(
                [each if type(each) in PLAIN and each != -1 else self._of_part(each, depth) for each in held]
            )
        return hash(held if kind is tuple else (id(value), held))

    def _of_part(self, value: Any, depth: int) -> int:
        if type(value) in PLAIN:
            return _MINUS_ONE
        if (key := id(value)) in self._sharing.others:
            return key
        if key in self._seen:
            self.found.parts.add(key)
            return self._seen[key]
        self._seen[key] = key
        if key not in self._sharing.parts and depth < _DEPTH_MAX:
            self._seen[key] = self._of(value, depth + 1)
        else:
            self.found.parts.add(key)
            self._waiting.append(value)
        return self._seen[key]

    def _held_by(self, value: Any) -> tuple[Any, ...]:
        kind = type(value)
        if kind is dict:
            return *value, *value.values()
        if kind is list and len(value) > _LONG and type(value[0]) is type(value[-1]) in (int, float):
            with suppress(ValueError):
                self.values += len(value) // 8
                return (marshal.dumps(value, 2),)  # Later versions depend on the counts of references.
        if issubclass(kind, _COLLECTIONS):
            return tuple(value)
        if issubclass(kind, np.generic):
            return (value.tobytes(),)
        if leaves.is_array(value) or leaves.is_tensor(value):
            return self._numbers(value)
        if leaves.is_packed(kind):
            return (pickle.dumps(value),)
        if randomness.is_generator(value):
            return (pickle.dumps(leaves.generator_token(value)),)
        if kind is np.ndarray:
            return tuple(value.flat) if value.dtype == object else ()
        items = (*dict.keys(value), *dict.values(value)) if issubclass(kind, dict) else ()
        if fields.is_open(kind) and not callable(value):
            return *items, *fields.of(value).values()
        return (str(value),) if leaves.is_self_contained(value) else items

    def _numbers(self, value: Any) -> tuple[Any, ...]:
        base = leaves.base_of(value)
        if base is not None and (leaves.is_tensor(base) or leaves.is_array(base)):
            self._viewed[key := id(base)] += value.nbytes
            if self._is_first and self._viewed[key] > 2 * base.nbytes:
                self.found.bases.add(key)
            if key in self.found.bases or key in self._sharing.bases:
                if key not in self._bases:
                    self._bases[key] = self._read(base)
                return self._bases[key], blocks.address_of(value), *value.shape
        return (self._read(value),)

    def _read(self, value: Any) -> int:
        self.values += 8 + value.nbytes // _BYTES_PER_VALUE
        return hash(self._reader.token(value))


def every(step: int, members: Any) -> list[Any]:
    """Return evenly spaced rows. Those of an array of objects are its cells."""
    if type(members) is np.ndarray:
        return list(members.flat[::step])
    return members[::step] if type(members) is list else list(islice(members, 0, None, step))


def flattened(rows: list[Any]) -> Iterable[Any]:
    """Return the rows' members if all are tuples, and otherwise the rows."""
    return chain.from_iterable(rows) if set(map(type, rows)) == {tuple} else rows


def _are_plain(values: Any) -> bool:
    return PLAIN.issuperset(map(type, values)) and -1 not in values
