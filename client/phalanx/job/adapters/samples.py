"""Small samples of a script's data, taken without calling its data sets or drawing a random number."""

import contextlib
import os
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

from . import identity

ITEMS_MAX = 64  # So many items of a collection are looked at.
LEAVES_MAX = 50_000
DEPTH_MAX = 8
TEXT_MAX = 1000
FILE_BYTES_MAX = 1 << 20


def sample_of(data: Any) -> list[object]:
    """Take a data set or a loader, or any object that has some as attributes."""
    return [
        list(islice(_leaves(each, DEPTH_MAX, is_item=False), LEAVES_MAX))
        for each in (data, *_attributes(data))
    ]


def described(value: Any) -> list[object]:
    """Take the value of a loop's variable, which may be a collection or any kind of settings."""
    if leaves := list(islice(_leaves([value], DEPTH_MAX, is_item=True), LEAVES_MAX)):
        return leaves
    if repr(value) == object.__repr__(value):
        return [type(value).__name__, *described(_attributes(value))]
    return [identity.without_instants(repr(value)[: 10 * TEXT_MAX])]


def _leaves(value: Any, depth: int, *, is_item: bool) -> Iterator[object]:
    """Give a sample of the items in the collections that a value holds. Other scalars are mostly settings."""
    kind, parts = type(value), []
    with contextlib.suppress(Exception):
        if isinstance(value, str | os.PathLike):
            if is_item:
                yield identity.without_instants(str(value)[:TEXT_MAX])
        elif isinstance(value, int | float):
            if is_item:
                yield value
        elif isinstance(value, dict):
            parts = list(islice(value.values(), ITEMS_MAX))
        elif isinstance(value, list | tuple | range):
            parts, is_item = [value[each] for each in _spread(len(value))], True
        elif kind.__module__.startswith("pandas") and hasattr(kind, "iloc"):
            parts, is_item = value.iloc[_spread(len(value))].to_numpy().tolist(), True
        elif hasattr(kind, "tolist") and hasattr(kind, "shape"):
            parts, is_item = _rows(value), True
        elif kind.__module__ == "datasets.arrow_dataset":
            yield from _arrow_rows(value)
        elif hasattr(kind, "__getitem__") or hasattr(kind, "__iter__"):
            # It is a data set, a loader or a sampler.
            parts, is_item = _attributes(value), False
            yield from (_file(each) for each in parts if isinstance(each, str | os.PathLike))
    for part in parts if depth else ():
        yield from _leaves(part, depth - 1, is_item=is_item)


def _attributes(value: Any) -> list[Any]:
    """A cache is filled by training. One of Hugging Face's streams has its source in a private attribute."""
    return [
        each
        for name, each in getattr(value, "__dict__", {}).items()
        if name == "_ex_iterable" or not (name.startswith("_") or "cache" in name)
    ]


def _spread(count: int) -> list[int]:
    return list(range(0, count, -(-count // ITEMS_MAX) or 1))


def _rows(array: Any) -> list[Any]:
    """Each row is reduced to a line through its middle, since the edges of images are alike."""
    if not array.shape:
        return [array.tolist()]
    middle = [each // 2 for each in array.shape[1:-1]]
    line = [slice(None, None, array.shape[-1] // ITEMS_MAX or 1)] if len(array.shape) > 1 else []
    return [array[(each, *middle, *line)].tolist() for each in _spread(len(array))]


def _arrow_rows(data: Any) -> Iterator[str]:
    """Arrow prints only the ends of long lists, and needs no copy for that."""
    for row in _spread(len(data)):
        for column in sys.modules["datasets.formatting"].query_table(data.data, row, data._indices).columns:
            yield identity.digest(identity.without_instants(column.to_string(window=ITEMS_MAX // 2)))


def _file(path: Any) -> object:
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return os.path.getsize(path), identity.digest(file.read(FILE_BYTES_MAX))
    return identity.masked(path) if os.sep in str(path) else None
