"""The values that are not looked into: tensors, tables and plain data."""

import array
import ctypes
import io
import pickle
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID

import numpy as np
import torch

from .. import randomness
from . import traits

SEQUENCE_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())))
_SELF_CONTAINED = (range, slice, Decimal, Fraction, UUID, re.Pattern, np.dtype)
_LARGE, _LARGE_BYTES = 100_000, 2 << 20  # The first counts a tensor's elements.
_SAMPLED = 256


class TooLargeError(Exception):
    """The message says which limit was passed."""


def is_tensor(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested)
    )


def is_sparse(value: Any) -> bool:
    return type(value) is torch.Tensor and "sparse" in str(value.layout)


def is_array(value: Any) -> bool:
    """A copy of a `memmap` has its class, but no file."""
    is_in_memory = type(value) is np.ndarray or (type(value) is np.memmap and value.mode is None)
    return is_in_memory and not value.dtype.hasobject


def base_of(numbers: Any) -> Any:
    """Return what a view of a tensor or an array is a view of, or None."""
    return numbers.base if isinstance(numbers, np.ndarray) else numbers._base


def is_large(tensor: Any) -> bool:
    return bool(torch.Size(tensor.shape).numel() > _LARGE or tensor.nbytes > _LARGE_BYTES)


def is_self_contained(value: Any) -> bool:
    """These are pickled as they are."""
    package = traits.package_of(type(value))
    if package == "numpy" and hasattr(value, "dtype"):
        return not value.shape and not value.dtype.hasobject
    return package in ("pathlib", "datetime") or issubclass(type(value), _SELF_CONTAINED)


def is_packed(kind: type) -> bool:
    """These hold numbers and nothing else, and can be edited in place."""
    return kind in (array.array, bytearray, np.matrix, np.ma.MaskedArray)


def is_shared_value(value: Any) -> bool:
    """It is a `Value` or an `Array` of `multiprocessing`, by which a script tells its workers the epoch."""
    raw = vars(value).get("_obj") if type(value).__module__ == "multiprocessing.sharedctypes" else value
    return issubclass(type(raw), ctypes.Array | ctypes._SimpleCData) and "_wrapper" in vars(raw)


def shared_bytes(value: Any) -> memoryview:
    raw = getattr(value, "_obj", value)
    return memoryview((ctypes.c_ubyte * ctypes.sizeof(raw)).from_buffer(raw)).cast("B")


def is_simple_iterator(kind: type) -> bool:
    return kind.__module__ in ("builtins", "itertools") and issubclass(kind, Iterator)


def is_file_being_read(file: Any) -> bool:
    with suppress(OSError, ValueError, AttributeError):
        return bool(file.readable() and file.seekable() and not file.writable() and file.fileno() >= 0)
    return False


def order_of(members: Any) -> Any:
    """Return a sequence that may have been shuffled as one value, or None if it is data of another kind."""
    if type(members) is list:
        return members if members and type(members[0]) in (int, str, tuple) else None
    if is_array(members):
        return members if members.dtype.kind in "iu" else None
    is_split = members and is_tensor(members[0]) and members[0].dtype == torch.int64
    return members[0]._base if is_split else None  # To iterate over a tensor makes a tuple of its views.


def put_in_order(members: Any, order: Any) -> bool:
    """Only a permutation is written, so this cannot spoil any data. Return whether the order has changed."""
    now = order_of(members)
    if type(now) is not type(order) or now is None:
        return False
    old, new = (each if type(each) is list else each.reshape(-1).tolist() for each in (now, order))
    if old == new or sorted(map(repr, old)) != sorted(map(repr, new)):
        return False
    now[:] = order
    return True


def generator_token(generator: Any) -> object:
    state = randomness.state_of(generator)
    return state.tolist() if is_tensor(state) else pickle.dumps(state)


def pickled_if_plain(
    value: object, size_max: int, parts: Mapping[int, int] | None = None, *, is_trusted: bool = False
) -> bytes | None:
    """Plain data is numbers, strings, and the built-in collections and iterators, or what is trusted.

    `parts` has, by their ids, the numbers that stand for objects which are saved by other means.
    """
    kind = pickle.Pickler if is_trusted else _PlainPickler
    pickler: Any = kind(file := _Limited(size_max), pickle.HIGHEST_PROTOCOL)
    if parts:
        pickler.persistent_id = lambda each: parts.get(id(each))
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError):
        return None
    return file.getvalue()


def unpickled(data: bytes, parts: Mapping[int, Any]) -> Any:
    class WithParts(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return parts[number]

    return WithParts(io.BytesIO(data)).load()


def is_table(value: Any) -> bool:
    return traits.package_of(type(value)) == "pandas" and type(value).__name__ in ("DataFrame", "Series")


def as_frame(table: Any) -> Any:
    return table.to_frame() if table.ndim == 1 else table


def column_token(column: Any) -> object:
    """A column of objects goes by their addresses, and one of Arrow's by those of its immutable buffers."""
    if type(column.array).__name__.startswith("Arrow"):
        chunks = column.array.__arrow_array__().chunks
        return [(each.offset, [getattr(part, "address", None) for part in each.buffers()]) for each in chunks]
    is_numpys = traits.package_of(type(column.dtype)) == "numpy" or column.dtype.name in ("str", "string")
    cells = column.array if is_numpys else sys.modules["pandas"].util.hash_pandas_object(column, index=False)
    return zlib.crc32(np.asarray(cells).tobytes())


def sample_of(value: Any) -> list[Any]:
    """Return some evenly spaced elements of a tensor or an array."""
    count = torch.Size(value.shape).numel()
    stride = max(1, count // _SAMPLED)
    if is_tensor(value):
        return list(value.detach().take(torch.arange(0, count, stride, device=value.device)).tolist())
    return list(value.flat[::stride].tolist())


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """Pickle calls this for all but numbers, strings and the built-in collections."""
        kind = value if type(value) is type else type(value)
        if value is iter or kind is range or is_simple_iterator(kind):
            return NotImplemented
        raise pickle.PicklingError


class _Limited(io.BytesIO):
    def __init__(self, size_max: int) -> None:
        self._size_max = size_max

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > self._size_max:
            raise TooLargeError(f"{self._size_max >> 20} MiB")
        return super().write(data)
