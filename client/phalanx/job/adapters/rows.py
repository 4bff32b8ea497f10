"""A long list or dictionary from before training, such as a data set's samples. Only its edits are saved.

Training may shuffle it, filter it or give some rows new labels. Each row has a hash of all that it holds, by
which it is found again. So a save has the rows' numbers in their new order, and the few rows that are new or
edited.
"""

import zlib
from array import array
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import numpy as np

from .row_hashes import PLAIN, Hasher, Sharing

_SAMPLED = 2_000
_CHEAP = 300_000  # A collection with no more values is always read in full.
GONE: Any = object()
_NEW = -1


class Edits(NamedTuple):
    sources: "array[int]"  # Each row has the number that it had before training, if it had one.
    numbers: "array[int]"  # These are where the rows that are new or edited stand now.
    changed: list[Any]
    is_in_place: bool  # One of them stands for an edit to a part that other rows share, so no copy will do.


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
        self._parts = {key: each for key, (each, _) in hasher.parts.items()}
        self._is_cheap = len(self) + hasher.values <= _CHEAP
        self.has_hidden_edits = False  # A full look has found some that a quick one would miss.
        self._originals: list[Any] = []
        self._latest = _Look(_glance(self._hashes), _checksum(self._hashes, hasher), None)

    def __len__(self) -> int:
        return len(self._hashes)

    def edits(self, collection: Any, *, is_quick: bool = False) -> Edits | None:
        """A quick look takes it to be as it last was, if a sample is."""
        if is_quick and not self._is_cheap:
            hasher = Hasher(self._sharing, shared_max=_CHEAP)
            sample = hasher.of(collection, 1 + len(collection) // _SAMPLED)
            if (len(collection), sample.tobytes()) == self._latest.glance and not self._sharers(hasher):
                return self._latest.edits
        hashes, edits = (hasher := Hasher(self._sharing)).of(collection), None
        if (sharers := self._sharers(hasher)) or not np.array_equal(hashes, self._hashes):
            edits = self._compared(hashes, sharers, collection)
        last, self._latest = self._latest, _Look(_glance(hashes), _checksum(hashes, hasher), edits)
        if last.glance == self._latest.glance and last.checksum != self._latest.checksum:
            self.has_hidden_edits = not self._is_cheap
        return edits

    def _sharers(self, hasher: Hasher) -> list[int]:
        """Return one row for each shared part that has changed."""
        return [row for key, (each, row) in hasher.parts.items() if self._parts.get(key) != each]

    def _compared(self, hashes: Any, sharers: list[int], collection: Any) -> Edits:
        sources = _places(hashes, self._hashes)
        is_changed = sources == _NEW
        if is_changed.any() and self._ids is not None and (ids := _ids_of(collection)) is not None:
            sources[is_changed] = _places(ids, self._ids)[is_changed]
        is_changed[sharers] = True
        rows, numbers = _rows_of(collection), array("i", np.flatnonzero(is_changed).astype(np.intc).tobytes())
        return Edits(array("i", sources.tobytes()), numbers, [rows[at] for at in numbers], bool(sharers))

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
    return list(collection.items() if type(collection) is dict else collection)


def _ids_of(collection: Any) -> Any:
    """Only rows that can be edited in place have any use for them."""
    members = collection.values() if type(collection) is dict else collection
    return None if set(map(type, members)) <= PLAIN | {tuple} else np.fromiter(map(id, members), np.uint64)
