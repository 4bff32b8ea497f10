"""A long list or dictionary from before training, such as a data set's samples. Only its edits are saved.

Training may shuffle it, filter it or give some rows new labels. Each row has a hash, by which it is found
again. So a save has the rows' numbers in their new order, and the few rows that are new or edited.
"""

from array import array
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from . import fields
from .leaves import TooLargeError, is_array, is_tensor

_ROWS_MAX = 2_000_000  # Only a sample of more is compared, and its edits are not saved.
_DEEP_MAX = 100_000  # With more rows, what is in their fields is not compared.
_SAMPLED, _FIELDS_MIN, _DEPTH_MAX = 2_000, 32, 3
GONE: Any = object()
_PLAIN = frozenset((type(None), bool, int, float, str, bytes))
_IMMUTABLE = _PLAIN | {tuple}
_NEW = -1


class Edits(NamedTuple):
    sources: "array[int]"  # Each row has the number that it had before training, if it had one.
    changed: dict[int, Any]  # The rows that are new or edited go by their numbers now.


class Rows:
    def __init__(self, collection: Any) -> None:
        """No row is kept, since the script may free them all to load others."""
        self._count = len(collection)
        # A row with more fields than this is known by a sample of them.
        self._width = max(_FIELDS_MIN, 2 * _ROWS_MAX // max(1, self._count))
        self._hashes = self._hashes_of(_rows_of(collection))
        self._ids = _ids_of(collection) if self._count <= _ROWS_MAX else None
        self._originals: dict[int, Any] = {}
        sample = self._hashes[:: 1 + len(self._hashes) // _SAMPLED]
        self._latest: tuple[object, Edits | None] = (self._count, sample), None

    def __len__(self) -> int:
        return self._count

    def edits(self, collection: Any, *, is_quick: bool = False) -> Edits | None:
        rows = _rows_of(collection)
        glance = len(collection), self._hashes_of(rows[:: 1 + len(rows) // _SAMPLED])
        if not (is_quick and glance == self._latest[0]):
            self._latest = glance, self._compared(rows, collection)
        return self._latest[1]

    def _compared(self, rows: list[Any], collection: Any) -> Edits | None:
        if (hashes := self._hashes_of(rows)) == self._hashes and len(collection) == self._count:
            return None
        if max(len(collection), self._count) > _ROWS_MAX:
            raise TooLargeError(f"{_ROWS_MAX:,} rows")
        numbers = dict(zip(self._hashes, range(len(self)), strict=True))
        sources = array("i", [numbers.get(each, _NEW) for each in hashes])
        changed = {at: rows[at] for at, source in enumerate(sources) if source == _NEW}
        if changed and self._ids and (ids := _ids_of(collection)):
            numbers = dict(zip(self._ids, range(len(self)), strict=True))
            for at in changed:
                sources[at] = numbers.get(ids[at], _NEW)
        return Edits(sources, changed)

    def in_order(self, collection: Any, sources: Iterable[int] | None) -> list[Any]:
        """Return the rows from before training that have these numbers, with GONE for each that is not there.

        A run restores its data several times, so a row that one leaves out is kept for the next.
        """
        rows, edits = _rows_of(collection), self.edits(collection)
        self._latest = None, None  # The rows are about to be changed.
        found = dict(zip(edits.sources if edits else range(len(rows)), rows, strict=True))
        self._originals = originals = found | self._originals
        by_hash = {self._hashes[number]: row for number, row in originals.items() if number != _NEW}
        return [
            GONE if each == _NEW else originals.get(each, by_hash.get(self._hashes[each], GONE))
            for each in (range(len(self)) if sources is None else sources)
        ]

    def let_go(self) -> None:
        self._originals = {}

    def _hashes_of(self, rows: list[Any]) -> "array[int]":
        if set(map(type, rows)) <= _IMMUTABLE and not (rows and _has_mutable(rows[0])):
            with suppress(TypeError):
                return array("q", map(hash, rows))
        depth = _DEPTH_MAX if self._count <= _DEEP_MAX else 0
        return array("q", [self._hash(each, depth + (type(each) is tuple)) for each in rows])

    def _hash(self, value: Any, depth: int) -> int:
        """What can be edited goes by its contents as well as its id, which another object may take over."""
        kind = type(value)
        if kind in _PLAIN:
            return hash(value)
        if is_tensor(value) or is_array(value):
            return hash((id(value), self._contents(value)))
        if kind is dict:
            held = tuple(value.values())
        elif issubclass(kind, list | tuple):
            held = (len(value), *value[:: 1 + len(value) // self._width])
        else:
            held = tuple(fields.of(value).values()) if fields.is_open(kind) and not callable(value) else ()
        if not _PLAIN.issuperset(map(type, held)):
            held = tuple(
                [
                    each if type(each) in _PLAIN else self._hash(each, depth - 1) if depth else id(each)
                    for each in held
                ]
            )
        return hash(held if kind is tuple and len(value) < self._width else (id(value), held))

    def _contents(self, numbers: Any) -> object:
        version = None
        if is_tensor(numbers):
            version = None if numbers.is_inference() else numbers._version
            try:
                numbers = numbers.numpy()
            except (RuntimeError, TypeError):  # It is on a device, or NumPy lacks its type.
                return version
        step = 1 + numbers.size // self._width
        return version, (numbers if step == 1 else numbers.flat[::step]).tobytes()


def _rows_of(collection: Any) -> list[Any]:
    step = len(collection) // _SAMPLED if len(collection) > _ROWS_MAX else 1
    if type(collection) is list:
        return collection[::step]
    return list(islice(collection.items() if type(collection) is dict else collection, 0, None, step))


def _has_mutable(row: Any) -> bool:
    return type(row) is tuple and not set(map(type, row)) <= _IMMUTABLE


def _ids_of(collection: Any) -> "array[int] | None":
    """Only rows that can be edited in place have any use for them."""
    members = collection.values() if type(collection) is dict else collection
    return None if set(map(type, members)) <= _IMMUTABLE else array("Q", map(id, members))
