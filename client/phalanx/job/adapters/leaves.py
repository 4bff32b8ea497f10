"""The values that are saved whole: tensors, tables and plain data. Each has a token that shows a change."""

import io
import pickle
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from .. import randomness
from . import traits

_LARGE = 100_000  # This counts a tensor's elements.
_SAMPLED, _SUMMED_MAX = 256, 1 << 26


class TooLargeError(Exception):
    """The message says which limit was passed."""


def is_tensor(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not value.is_meta
    )


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and type(value) is numpy.ndarray and value.dtype.kind in "biufc"


def is_large(tensor: Any) -> bool:
    return bool(torch.Size(tensor.shape).numel() > _LARGE)


def is_self_contained(value: Any) -> bool:
    """These are pickled as they are."""
    package = traits.package_of(type(value))
    if package == "numpy" and hasattr(value, "dtype"):
        return not value.shape and not value.dtype.hasobject
    return package in ("pathlib", "datetime")


def is_simple_iterator(kind: type) -> bool:
    return kind.__module__ in ("builtins", "itertools") and issubclass(kind, Iterator)


def token_of(value: Any) -> object:
    """The value is a tensor, an array or a random generator."""
    if is_tensor(value) or is_array(value):
        return _fingerprint(value)
    state = randomness.state_of(value)
    return state.tolist() if is_tensor(state) else pickle.dumps(state)


def pickled_if_plain(value: object, size_max: int) -> bytes | None:
    """Plain data is numbers, strings, and the built-in collections and iterators."""
    try:
        _PlainPickler(file := _Limited(size_max), pickle.HIGHEST_PROTOCOL).dump(value)
    except (pickle.PicklingError, TypeError):
        return None
    return file.getvalue()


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
    return zlib.crc32(sys.modules["numpy"].asarray(cells).tobytes())


def _fingerprint(value: Any) -> str:
    """A change through `.data` leaves a tensor's version alone, so its values count too."""
    count, version = torch.Size(value.shape).numel(), None
    stride = max(1, count // _SAMPLED)
    if is_tensor(value):
        version, value = None if value.is_inference() else value._version, value.detach()
        sample = value.take(torch.arange(0, count, stride, device=value.device))
        # PyTorch sums whole numbers by making a wider copy of them.
        is_summed = count <= (_SUMMED_MAX if value.is_floating_point() else _SUMMED_MAX // 16)
    else:
        sample, is_summed = value.flat[::stride], count <= _SUMMED_MAX
    return repr((tuple(value.shape), version, value.sum().item() if is_summed else None, sample.tolist()))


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
