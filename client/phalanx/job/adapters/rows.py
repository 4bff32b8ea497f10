"""A long list or dictionary from before training, such as a data set's samples. Only its edits are saved.

Training may shuffle it, filter it or give some rows new labels. Each row has a hash of all that it holds, by
which it is found again. So a save has the rows' numbers in their new order, and the few rows that are new or
edited.
"""

import marshal
import zlib
from array import array
from collections import deque
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from . import blocks, fields, leaves

_SAMPLED, _BATCH = 2_000, 4_096
_LONG = 64  # This counts the values in a part of a row.
_CHEAP = 300_000  # A collection with no more values is always read in full.
GONE: Any = object()
_PLAIN = frozenset((type(None), bool, int, float, str, bytes))
_IMMUTABLE = _PLAIN | {tuple}
_MINUS_ONE = hash("-1")  # Python gives -1 the hash of -2.
_NEW = -1


class Edits(NamedTuple):
    sources: "array[int]"  # Each row has the number that it had before training, if it had one.
    numbers: "array[int]"  # These are where the rows that are new or edited stand now.
    changed: list[Any]


class _Look(NamedTuple):
    glance: object
    checksum: int
    edits: Edits | None


class Rows:
    def __init__(self, collection: Any, others: Container[int]) -> None:
        """No row is kept, since the script may free them all to load others.

        `others` has the ids of what is saved by other means, though a row may refer to it.
        """
        self._others, self._id, self._ids = others, id(collection), _ids_of(collection)
        self._hashes = (hasher := self._hasher()).of(collection)
        self._is_cheap = len(self) + hasher.values <= _CHEAP
        self.has_hidden_edits = False  # A full look has found some that a quick one would miss.
        self._originals: list[Any] = []
        self._latest = _Look(_glance(self._hashes), zlib.crc32(self._hashes), None)

    def __len__(self) -> int:
        return len(self._hashes)

    def edits(self, collection: Any, *, is_quick: bool = False) -> Edits | None:
        """A quick look takes it to be as it last was, if a sample is."""
        if is_quick and not self._is_cheap:
            sample = self._hasher().of(collection, 1 + len(collection) // _SAMPLED)
            if (len(collection), sample.tobytes()) == self._latest.glance:
                return self._latest.edits
        hashes = self._hasher().of(collection)
        edits = None if np.array_equal(hashes, self._hashes) else self._compared(hashes, collection)
        last, self._latest = self._latest, _Look(_glance(hashes), zlib.crc32(hashes), edits)
        if last.glance == self._latest.glance and last.checksum != self._latest.checksum:
            self.has_hidden_edits = not self._is_cheap
        return edits

    def _compared(self, hashes: Any, collection: Any) -> Edits:
        sources = _places(hashes, self._hashes)
        numbers = np.flatnonzero(sources == _NEW).astype(np.intc)
        if len(numbers) and self._ids is not None and (ids := _ids_of(collection)) is not None:
            sources[numbers] = _places(ids, self._ids)[numbers]
        rows = _rows_of(collection)
        return Edits(
            array("i", sources.tobytes()), array("i", numbers.tobytes()), [rows[at] for at in numbers]
        )

    def in_order(self, collection: Any, sources: Iterable[int] | None) -> list[Any]:
        """Return the rows from before training that have these numbers, with GONE for each that is not there.

        A run restores its data several times, so a row that one leaves out is kept for the next.
        """
        rows, edits = _rows_of(collection), self.edits(collection)
        self._latest = _Look(None, 0, None)  # The rows are about to be changed.
        self._originals = originals = self._originals or [GONE] * len(self)
        for number, row in zip(edits.sources if edits else range(len(rows)), rows, strict=True):
            if number != _NEW and originals[number] is GONE:
                originals[number] = row
        is_there = np.fromiter((each is not GONE for each in originals), bool, len(self))
        there, gone = np.flatnonzero(is_there), np.flatnonzero(~is_there)
        for number, twin in zip(gone, _places(self._hashes[gone], self._hashes[there]), strict=True):
            if twin != _NEW:  # An equal row serves as well.
                originals[number] = originals[there[twin]]
        if sources is None:
            return originals.copy()
        return [GONE if each == _NEW else originals[each] for each in sources]

    def let_go(self) -> None:
        self._originals = []

    def _hasher(self) -> "_Hasher":
        return _Hasher(self._id, self._ids, self._others)


class _Hasher:
    """What can be edited goes by its contents as well as its id, which another object may take over."""

    def __init__(self, collection: int, rows: Any, others: Container[int]) -> None:
        self._rows, self._others, self._reader = rows, others, blocks.Reader()
        self._known = {collection: collection}  # These long parts may be shared by many rows.
        self.values = 0  # This counts those that it has read.

    def of(self, collection: Any, step: int = 1) -> Any:
        hashes = self._of_rows(list(islice(collection, 0, None, step)))
        if type(collection) is dict:
            hashes = hashes * 1_000_003 + self._of_rows(list(islice(collection.values(), 0, None, step)))
        return hashes

    def _of_rows(self, rows: list[Any]) -> Any:
        batches = (rows[start : start + _BATCH] for start in range(0, len(rows), _BATCH))
        return np.fromiter(chain.from_iterable(map(self._of_batch, batches)), np.int64, len(rows))

    def _of_batch(self, rows: list[Any]) -> Iterator[int]:
        """Python's own hash is much faster, and gives the same for plain rows."""
        members = list(chain.from_iterable(rows)) if set(map(type, rows)) == {tuple} else rows
        return map(hash if _are_plain(members) else self._of, rows)

    def _of(self, value: Any, *, is_part: bool = False) -> int:
        if (kind := type(value)) in _PLAIN:
            return _MINUS_ONE if value == -1 else hash(value)
        held = self._held_by(value)
        self.values += len(held)
        if not _are_plain(held):
            if is_part and id(value) in self._row_ids:  # It has a hash of its own.
                return id(value)
            held = tuple(
                [each if type(each) in _PLAIN and each != -1 else self._of_part(each) for each in held]
            )
        return hash(held if kind is tuple else (id(value), held))

    def _of_part(self, value: Any) -> int:
        if (key := id(value)) in self._known or key in self._others:
            return self._known.get(key, key)
        self._known[key], before = key, self.values  # It may hold itself.
        self._known[key] = result = self._of(value, is_part=True)
        if self.values - before < _LONG:
            del self._known[key]
        return result

    def _held_by(self, value: Any) -> tuple[Any, ...]:
        kind = type(value)
        if kind is dict:
            return *value, *value.values()
        if kind is list and len(value) > _LONG and type(value[0]) is type(value[-1]) in (int, float):
            with suppress(ValueError):  # This is the fastest way through a list of tokens.
                self.values += len(value)
                return (marshal.dumps(value, 2),)  # Later versions depend on the counts of references.
        if issubclass(kind, list | tuple | set | frozenset | deque):
            return tuple(value)
        if leaves.is_tensor(value) or leaves.is_array(value):
            self.values += value.nbytes // 256
            return self._reader.token(value)
        items = (*dict.keys(value), *dict.values(value)) if issubclass(kind, dict) else ()
        if fields.is_open(kind) and not callable(value):
            return *items, *fields.of(value).values()
        return (str(value),) if leaves.is_self_contained(value) else items

    @cached_property
    def _row_ids(self) -> set[int]:
        return set() if self._rows is None else set(self._rows.tolist())


def _are_plain(values: Any) -> bool:
    return _PLAIN.issuperset(map(type, values)) and -1 not in values


def _places(wanted: Any, among: Any) -> Any:
    """Return where each is, or _NEW. One that is still in its own place is found there."""
    places = np.arange(len(wanted), dtype=np.intc)
    is_moved = np.ones(len(wanted), bool)
    is_moved[: len(among)] = wanted[: len(among)] != among[: len(wanted)]
    places[moved := np.flatnonzero(is_moved)] = _NEW
    if len(moved) and len(among):
        order, moved = np.argsort(among), moved[np.argsort(wanted[moved])]  # A search in order is faster.
        nearest = order[np.searchsorted(among[order], wanted[moved]).clip(max=len(among) - 1)]
        places[moved] = np.where(among[nearest] == wanted[moved], nearest, _NEW)
    return places


def _glance(hashes: Any) -> object:
    return len(hashes), hashes[:: 1 + len(hashes) // _SAMPLED].tobytes()


def _rows_of(collection: Any) -> list[Any]:
    return list(collection.items() if type(collection) is dict else collection)


def _ids_of(collection: Any) -> Any:
    """Only rows that can be edited in place have any use for them."""
    members = collection.values() if type(collection) is dict else collection
    return None if set(map(type, members)) <= _IMMUTABLE else np.fromiter(map(id, members), np.uint64)
