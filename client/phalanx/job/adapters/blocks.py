"""Finds what training has changed in a tensor or an array, by a checksum of each block of its memory.

Only a checksum shows every edit. NumPy has no version counter, PyTorch's misses a write through `.data`, and
a sum is the same after a swap. A large array from before training can be saved as its changed blocks.
"""

import ctypes
import enum
import math
import mmap
import os
import zlib
from array import array
from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from .. import position
from .leaves import is_tensor, sample_of

_BLOCK_BYTES, _BLOCKS_PER_TASK, _THREADS_MAX = 64 << 10, 256, 8
_SCRATCH_FILE_MAX = 256 << 20  # A mapped file of this size that can be written counts as memory.
_DEVICE_PIECE = 1 << 22  # This many elements are summed at once, which takes a few wider copies of them.
# These are the bits of an entry of /proc/self/pagemap.
_IS_PRESENT, _IS_SWAPPED, _IS_FILES = np.uint64(1 << 63), np.uint64(1 << 62), np.uint64(1 << 61)


class _Source(enum.Enum):
    """What is behind some memory. A mapped file may be far larger than memory, so it is not read in full."""

    MEMORY = enum.auto()
    FILE = enum.auto()  # It cannot be edited, or the file keeps the edits.
    COPIED_ON_WRITE = enum.auto()  # Only the pages that have been written are read.
    DEVICE = enum.auto()


class Reader:
    """One serves for a single look at the script's state, since it notes which files are mapped."""

    def token(self, value: Any, *, is_cheap: bool = False) -> tuple[object, ...]:
        source = self.source_of(value, is_cheap=is_cheap)
        place = None if source in (_Source.MEMORY, _Source.DEVICE) else address_of(value)
        return value.shape, _strides_of(value), place, *_checksums_of(value, source)

    def source_of(self, value: Any, *, is_cheap: bool) -> _Source:
        """One that is cheap to read counts as memory though it is a file's."""
        if _is_on_device(value):
            return _Source.DEVICE
        if is_cheap:
            return _Source.MEMORY
        starts, sources = self._mappings
        return sources[bisect_right(starts, address_of(value)) - 1]

    @cached_property
    def _mappings(self) -> tuple[list[int], list[_Source]]:
        starts, sources = [], []
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, access, _, _, inode, *path = line.split()
            start, end = (int(each, 16) for each in span.split(b"-"))
            starts.append(start)
            sources.append(_Source.MEMORY if inode == b"0" else _source_of(access, path, end - start))
        return starts, sources


class Blocks:
    """A large tensor or array, as it was before training."""

    def __init__(self, value: Any, reader: Reader, *, is_cheap: bool) -> None:
        self._is_cheap, self._glance = is_cheap, _glance(value)
        self._layout, self._address = _layout_of(value), address_of(value)
        self._source = reader.source_of(value, is_cheap=is_cheap)
        self._checksums = _checksums_of(value, self._source)
        # These number the blocks that have ever differed, as a new attempt's hooks may change them again.
        self.changed: set[int] = set()

    def looks_same(self, value: Any) -> bool:
        """This is quick. If it returns False, the value has been written to or replaced."""
        return _glance(value) == self._glance and _layout_of(value) == self._layout

    def is_edited_in_place(self, value: Any) -> bool:
        """Whether its changed blocks are all that a new attempt needs."""
        is_there = address_of(value) == self._address and not _is_on_device(value)
        return is_there and _layout_of(value) == self._layout

    def compare(self, value: Any, reader: Reader) -> None:
        """It must look the same, or have been edited in place."""
        now = _checksums_of(value, source := reader.source_of(value, is_cheap=self._is_cheap))
        if source is not self._source:  # It has moved, as to a device, where its checksums are others.
            self._source, self._checksums, self._address = source, now, address_of(value)
        elif len(now) == len(self._checksums):
            self.changed.update(np.flatnonzero(np.asarray(now) != np.asarray(self._checksums)).tolist())


def count_in(value: Any) -> int:
    memory = _memory_of(value)
    return math.ceil(len(memory) / _step_of(memory))


def size_of(value: Any, numbers: Collection[int]) -> int:
    memory = _memory_of(value)
    return len(numbers) * int(memory[: _step_of(memory)].nbytes)


def taken(value: Any, numbers: Collection[int]) -> tuple[object, int, dict[int, bytes]]:
    step = _step_of(memory := _memory_of(value))
    return _layout_of(value), step, {each: memory[each * step :][:step].tobytes() for each in numbers}


def put_back(value: Any, layout: object, step: int, blocks: Mapping[int, bytes]) -> None:
    if _layout_of(value) != layout or _is_on_device(value):
        raise ValueError("its shape or its type has changed")
    if is_tensor(value) or value.flags.writeable:  # Otherwise it is a view, and its base is restored.
        memory = _memory_of(value)
        for number, block in blocks.items():
            target = memory[number * step :][:step]
            target[...] = np.frombuffer(block, memory.dtype).reshape(target.shape)


def sum_on_device(tensor: Any) -> Any:
    """Weigh its bits by their places, which is far faster than a copy to the host for a CRC."""
    if tensor.numel() > _DEVICE_PIECE:
        first, second = map(sum_on_device, tensor.chunk(2, tensor.shape.index(max(tensor.shape))))
        return first * 1_000_003 + second
    kind = {1: torch.uint8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
    words = tensor.resolve_conj().clone(memory_format=torch.contiguous_format).view(-1).view(kind)
    weights = torch.arange(1, 2 * len(words), 2, device=tensor.device)
    return weights.pow_(3).mul_(words).sum()


def _source_of(access: bytes, path: list[bytes], size: int) -> _Source:
    if b"w" not in access:
        return _Source.FILE
    if path[0].startswith(b"/dev/") or path[-1] == b"(deleted)":  # This is shared or pinned memory.
        return _Source.MEMORY
    if b"p" in access:
        return _Source.COPIED_ON_WRITE
    return _Source.MEMORY if size <= _SCRATCH_FILE_MAX else _Source.FILE


def _checksums_of(value: Any, source: _Source) -> Sequence[int]:
    if source is _Source.FILE or not value.nbytes or not (address := address_of(value)):
        return ()  # A tensor has no address if its storage has been freed.
    if source is _Source.DEVICE:
        return (int(sum_on_device(value.detach())),)
    if source is _Source.MEMORY and value.nbytes <= _BLOCK_BYTES and _is_contiguous(value):
        return (zlib.crc32(ctypes.string_at(address, value.nbytes)),)
    memory = _memory_of(value)
    read = partial(_checksums_in, step=(step := _step_of(memory)), source=source)
    if len(tasks := _split(memory, step * _BLOCKS_PER_TASK)) == 1:
        return array("I", read(memory))
    with ThreadPoolExecutor(min(_THREADS_MAX, len(os.sched_getaffinity(0)))) as threads:
        return array("I", chain.from_iterable(threads.map(read, tasks)))


def _checksums_in(memory: Any, step: int, source: _Source) -> list[int]:
    if source is _Source.MEMORY:
        return [zlib.crc32(np.ascontiguousarray(each)) for each in _split(memory, step)]
    if not _is_written(memory):
        return [0] * math.ceil(len(memory) / step)
    return [zlib.crc32(each.tobytes()) if _is_written(each) else 0 for each in _split(memory, step)]


def _is_written(memory: Any) -> bool:
    """A page that has been written is the process's own, and no longer the file's."""
    first, last = (
        each.ctypes.data // mmap.PAGESIZE for each in (memory, memory[(slice(-1, None),) * memory.ndim])
    )
    with open("/proc/self/pagemap", "rb", buffering=0) as file:
        pages = np.frombuffer(os.pread(file.fileno(), 8 * (last - first + 1), 8 * first), np.uint64)
    return bool((pages[pages & _IS_FILES == 0] & (_IS_PRESENT | _IS_SWAPPED)).any())


def _memory_of(value: Any) -> Any:
    """Return a view that goes through its memory in order, and only once where its elements overlap.

    `Tensor.numpy()` would not do: it lacks some types, and the tensor could never be resized afterwards.
    """
    shape, _, strides = _layout_of(value)
    size, pairs = value.itemsize, list(zip(strides, shape, strict=True))
    address = address_of(value) + sum(stride * (count - 1) for stride, count in pairs if stride < 0)
    axes = sorted(((abs(stride), count) for stride, count in pairs if stride and count > 1), reverse=True)
    span = size + sum(stride * (count - 1) for stride, count in axes)
    if span <= size * math.prod(count for _, count in axes):
        size, axes = 1, [(1, span)]
    strides, shape = zip(*axes, strict=True)
    view = {
        "version": 3,
        "data": (address, False),
        "typestr": f"|V{size}",
        "shape": shape,
        "strides": strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=view, owner=value))


def _step_of(memory: Any) -> int:
    """Return how many indices of its first axis make a block."""
    return max(1, _BLOCK_BYTES // int(memory[:1].nbytes))


def _split(memory: Any, step: int) -> list[Any]:
    return [memory[start : start + step] for start in range(0, len(memory), step)]


def _layout_of(value: Any) -> tuple[tuple[int, ...], str, tuple[int, ...]]:
    return tuple(value.shape), str(value.dtype), _strides_of(value)


def _strides_of(value: Any) -> tuple[int, ...]:
    if isinstance(value, np.ndarray):
        return tuple(value.strides)
    return tuple([each * value.itemsize for each in value.stride()])


def _glance(value: Any) -> str:
    return repr((version_of(value), sample_of(value)))


def version_of(value: Any) -> int:
    return 0 if isinstance(value, np.ndarray) else position.version_of(value)


def address_of(value: Any) -> int:
    return int(value.ctypes.data if isinstance(value, np.ndarray) else value.data_ptr())


def _is_on_device(value: Any) -> bool:
    return not isinstance(value, np.ndarray) and not value.is_cpu


def _is_contiguous(value: Any) -> bool:
    return bool(value.flags.forc if isinstance(value, np.ndarray) else value.is_contiguous())
