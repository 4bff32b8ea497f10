"""A long list or dictionary from before training, such as a data set's samples. Only its edits are saved.

Training may shuffle it, filter it or give some rows new labels. Each row has a hash of all that it holds, by
which it is found again. So a save has the rows' numbers in their new order, and the few rows that are new or
edited.
"""

import zlib
from array import array
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

import numpy as np

from .row_hashes import PLAIN, Hasher, Sharing, every, flattened

_SAMPLED = 2_000
_CHEAP = 30_000  # A collection with no more values is always read in full.
GONE: Any = object()
_NEW = -1


class Edits(NamedTuple):
    sources: "array[int]"  # Each row has the number that it had before training, if it had one.
    numbers: "array[int]"  # These are where the rows that are new or edited stand now.
    changed: list[Any]
    part_numbers: dict[int, int]  # Each part that rows share goes by its id.
    changed_parts: dict[int, Any]  # These go by their numbers.


class _Look(NamedTuple):
    glance: object
    checksum: int
    edits: Edits | None


class Rows:
    def __init__(self, collection: Any, others: Container[int]) -> None:
        """No row is kept, since the script may free them all to load others.

        `others` has the ids of what is saved by other means, though a row may refer to it.
        """
        self._ids, self._sharing = _ids_of(collection), Sharing(id(collection), others, set(), set())
        self._hashes = (hasher := Hasher(self._sharing, is_first=True)).of(collection)
        if hasher.found != self._sharing:
            self._sharing = hasher.found
            self._hashes = (hasher := Hasher(self._sharing)).of(collection)
        self._part_hashes = [each for each, _ in hasher.parts.values()]
        # The parts that rows share are numbered as they were met, which is the same in each attempt.
        self._part_numbers = {key: number for number, key in enumerate(hasher.parts)}
        self.parts: dict[int, Any] = {}  # A restore finds these, and they are kept for the next.
        self.undoing: list[Callable[[], object]] = []  # These undo what the last restore did inside rows.
        self._is_cheap = len(self) + hasher.values <= _CHEAP
        self.has_hidden_edits = False  # A full look has found some that a quick one would miss.
        self._originals: list[Any] = []
        self._latest = _Look(_glance(self._hashes), _checksum(self._hashes, hasher), None)

    def __len__(self) -> int:
        return len(self._hashes)

    def edits(self, collection: Any, *, is_quick: bool = False) -> Edits | None:
        """A quick look hashes only a sample of the rows. If that is unchanged, it returns the last result."""
        if is_quick and not self._is_cheap:
            count = collection.size if type(collection) is np.ndarray else len(collection)
            sample = (hasher := Hasher(self._sharing, shared_max=_CHEAP)).of(
                collection, 1 + count // _SAMPLED
            )
            if (count, sample.tobytes()) == self._latest.glance and not self._changed_parts(hasher):
                return self._latest.edits
        return self._edits(collection, Hasher(self._sharing))

    def _edits(self, collection: Any, hasher: Hasher) -> Edits | None:
        hashes, edits = hasher.of(collection), None
        if (parts := self._changed_parts(hasher)) or not np.array_equal(hashes, self._hashes):
            numbers = {
                key: self._part_numbers[key] for key in hasher.parts.keys() & self._part_numbers.keys()
            }
            edits = Edits(*self._compared(hashes, collection), numbers, parts)
        last, self._latest = self._latest, _Look(_glance(hashes), _checksum(hashes, hasher), edits)
        if last.glance == self._latest.glance and last.checksum != self._latest.checksum:
            self.has_hidden_edits = not self._is_cheap
        return edits

    def _changed_parts(self, hasher: Hasher) -> dict[int, Any]:
        numbered = ((self._part_numbers.get(key), each) for key, each in hasher.parts.items())
        return {
            number: part
            for number, (each, part) in numbered
            if number is not None and each != self._part_hashes[number]
        }

    def _compared(self, hashes: Any, collection: Any) -> tuple["array[int]", "array[int]", list[Any]]:
        sources = _places(hashes, self._hashes)
        new = np.flatnonzero(sources == _NEW).astype(np.intc)
        if len(new) and self._ids is not None and (ids := _ids_of(collection)) is not None:
            sources[new] = _places(ids, self._ids)[new]
        rows, numbers = _rows_of(collection), array("i", new.tobytes())
        return array("i", sources.tobytes()), numbers, [rows[at] for at in numbers]

    def in_order(self, collection: Any, sources: Iterable[int] | None) -> list[Any]:
        """Return the rows from before training that have these numbers, with GONE for each that is not there.

        A run restores its data several times, so a row that one leaves out is kept for the next.
        """
        rows, edits = _rows_of(collection), self._edits(collection, hasher := Hasher(self._sharing))
        for key in hasher.parts.keys() & self._part_numbers.keys():
            self.parts.setdefault(self._part_numbers[key], hasher.parts[key][1])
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

    def undo(self) -> None:
        while self.undoing:
            self.undoing.pop()()

    def let_go(self) -> None:
        self._originals, self.parts, self.undoing = [], {}, []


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


def _checksum(hashes: Any, hasher: Hasher) -> int:
    return zlib.crc32(hashes) + sum(each for each, _ in hasher.parts.values())


def _rows_of(collection: Any) -> list[Any]:
    return every(1, collection.items() if type(collection) is dict else collection)


def _ids_of(collection: Any) -> Any:
    """An edited row is known by its id, and a tuple by those of its members. Plain rows need none."""

    def id_of(row: Any) -> int:
        return (
            hash(tuple([id(each) for each in row if type(each) not in PLAIN]))
            if type(row) is tuple
            else id(row)
        )

    rows = every(1, collection.values() if type(collection) is dict else collection)
    return None if PLAIN.issuperset(map(type, flattened(rows))) else np.fromiter(map(id_of, rows), np.int64)
