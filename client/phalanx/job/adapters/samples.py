"""Describes a script's data, without calling its data sets or drawing a random number.

Every attempt takes a small sample. Reading it all can take a few seconds, so that is done only when a job
begins a run, or finds a finished one that it might load.
"""

import contextlib
import os
import sys
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

from . import identity

ITEMS_MAX = 64  # So many items of a collection are in a sample.
LEAVES_MAX, WHOLE_LEAVES_MAX = 50_000, 200_000
DEPTH_MAX = 8
TEXT_MAX = 1000
INT_BYTES = 8
FILE_BYTES_MAX, WHOLE_BYTES_MAX = 1 << 20, 256 << 20
# A loader or a Lightning module has these private attributes, which are not data.
_OF_TRAINING = ("_iterator", "_trainer", "_modules", "_parameters", "_buffers")


def sample_of(data: Any) -> list[object]:
    """Take a data set or a loader, or any object that has some as attributes."""
    sample = _Sample()
    return [
        list(islice(sample.leaves(each, DEPTH_MAX, is_item=False), LEAVES_MAX))
        for each in (data, *sample.attributes(data))
    ]


def whole_of(data: Any) -> list[object]:
    """Take the same, and leave nothing out until the limits are reached."""
    whole = _Whole()
    leaves = (
        leaf
        for each in (data, *whole.attributes(data))
        for leaf in whole.leaves(each, DEPTH_MAX, is_item=False)
    )
    return list(islice(leaves, WHOLE_LEAVES_MAX))


def described(value: Any) -> list[object]:
    """Take the value of a loop's variable, which may be a collection or any kind of settings."""
    if leaves := list(islice(_Sample().leaves([value], DEPTH_MAX, is_item=True), LEAVES_MAX)):
        return leaves
    if repr(value) == object.__repr__(value):
        return [type(value).__name__, *described(_Sample().attributes(value))]
    return [identity.without_instants(repr(value)[: 10 * TEXT_MAX])]


class _Sample:
    def leaves(self, value: Any, depth: int, *, is_item: bool) -> Iterator[object]:
        """Give the items in the collections that a value holds. Other scalars are mostly settings."""
        kind, parts = type(value), []
        with contextlib.suppress(Exception):
            if isinstance(value, str | os.PathLike):
                if is_item:
                    yield self._text(str(value))
            elif isinstance(value, int | float):
                if is_item:
                    yield value
            elif isinstance(value, dict):
                parts = self._values(value)
            elif isinstance(value, list | tuple | range):
                parts, is_item = self._items(value), True
            elif kind.__module__.startswith("pandas") and hasattr(kind, "iloc"):
                parts, is_item = value.iloc[self._items(range(len(value)))].to_numpy().tolist(), True
            elif hasattr(kind, "tolist") and hasattr(kind, "shape"):
                parts, is_item = self._rows(value), True
            elif kind.__module__ == "datasets.arrow_dataset":
                yield from self._arrow_rows(value)
            elif hasattr(kind, "__getitem__") or hasattr(kind, "__iter__"):
                # It is a data set, a loader or a sampler.
                parts, is_item = self.attributes(value), False
                yield from (self._file(each) for each in parts if isinstance(each, str | os.PathLike))
        for part in parts if depth else ():
            yield from self.leaves(part, depth - 1, is_item=is_item)

    def attributes(self, value: Any) -> list[Any]:
        """A cache is filled by training."""
        named = getattr(value, "__dict__", {}).items()
        return [each for name, each in named if self._looks_at(name) and "cache" not in name]

    def _looks_at(self, name: str) -> bool:
        """One of Hugging Face's streams has its source in a private attribute."""
        return name == "_ex_iterable" or not name.startswith("_")

    def _text(self, text: str) -> object:
        return identity.without_instants(text[:TEXT_MAX])

    def _values(self, values: dict[Any, Any]) -> list[Any]:
        return list(islice(values.values(), ITEMS_MAX))

    def _items(self, items: Any) -> list[Any]:
        return [items[each] for each in _spread(len(items))]

    def _rows(self, array: Any) -> list[Any]:
        """Each row is reduced to a line through its middle, since the edges of images are alike."""
        if not array.shape:
            return [array.tolist()]
        middle = [each // 2 for each in array.shape[1:-1]]
        line = [slice(None, None, array.shape[-1] // ITEMS_MAX or 1)] if len(array.shape) > 1 else []
        return [array[(each, *middle, *line)].tolist() for each in _spread(len(array))]

    def _arrow_rows(self, data: Any) -> Iterator[object]:
        """Arrow prints only the ends of long lists, and needs no copy for that."""
        query = sys.modules["datasets.formatting"].query_table
        for row in _spread(len(data)):
            for column in query(data.data, row, data._indices).columns:
                yield identity.digest(identity.without_instants(column.to_string(window=ITEMS_MAX // 2)))

    def _file(self, path: Any) -> object:
        with contextlib.suppress(OSError, ValueError):
            if os.path.isfile(path):
                with open(path, "rb") as file:
                    return os.path.getsize(path), identity.digest(file.read(FILE_BYTES_MAX))
        return identity.masked(path) if os.sep in str(path) else None


class _Whole(_Sample):
    """An array, a table or a file that does not fit in what is left of the limit is left to the sample."""

    def __init__(self) -> None:
        self._bytes_left = WHOLE_BYTES_MAX

    def leaves(self, value: Any, depth: int, *, is_item: bool) -> Iterator[object]:
        """A list of whole numbers, such as a row of tokens, is much quicker to take as one value."""
        if type(value) is list and value and set(map(type, value)) == {int}:
            return iter([hash(tuple(value)) if self._takes(INT_BYTES * len(value)) else None])
        return super().leaves(value, depth, is_item=is_item)

    def _looks_at(self, name: str) -> bool:
        return name not in _OF_TRAINING

    def _text(self, text: str) -> object:
        """Masking is slow, so it is kept for what may be a path or a time."""
        if len(text) <= TEXT_MAX and text.count(" ") <= 1:
            return super()._text(text)
        return zlib.crc32(text.encode(errors="replace")) if self._takes(len(text)) else None

    def _values(self, values: dict[Any, Any]) -> list[Any]:
        return list(islice(values.values(), WHOLE_LEAVES_MAX))

    def _items(self, items: Any) -> list[Any]:
        return list(items[:WHOLE_LEAVES_MAX])

    def _rows(self, array: Any) -> list[Any]:
        if not self._takes(array.nbytes):
            return []
        if isinstance(array, torch.Tensor):
            array = array.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        return [array.tolist() if array.dtype.hasobject else zlib.crc32(array.tobytes())]

    def _arrow_rows(self, data: Any) -> Iterator[object]:
        for table in (each.table for each in (data.data, data._indices) if each is not None):
            if self._takes(table.get_total_buffer_size()):
                chunks = (chunk for column in table.columns for chunk in column.chunks)
                yield from (zlib.crc32(each) for chunk in chunks for each in chunk.buffers() if each)

    def _file(self, path: Any) -> object:
        if os.path.isfile(path) and self._takes(os.path.getsize(path)):
            with open(path, "rb") as file:
                return zlib.crc32(file.read())
        return None

    def _takes(self, size_bytes: int) -> bool:
        if fits := size_bytes <= self._bytes_left:
            self._bytes_left -= size_bytes
        return fits


def _spread(count: int) -> list[int]:
    return list(range(0, count, -(-count // ITEMS_MAX) or 1))
