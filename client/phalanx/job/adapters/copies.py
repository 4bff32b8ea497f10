"""The contents of a script's objects at one moment, which can be written back for a while.

Unlike a restore, this keeps every object's identity, so it is safe in the middle of training.
"""

import copy
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from operator import is_
from types import MethodType
from typing import Any

import numpy as np

from . import blocks, fields, leaves
from .fields import Owner
from .values import SCALARS

_COLLECTIONS = (list, set, deque, dict, OrderedDict, defaultdict, Counter)
_OF_TABLES = ("_mgr", "_item_cache")  # A pandas table keeps its columns in these.
_OBJECTS_MAX, _BYTES_MAX = 20_000, 64 << 20  # This much is copied of a value that training has never changed.
_CHANGED_BYTES_MAX = 256 << 20  # Of a larger array, a save has only the changed blocks, and so has a copy.

# It writes what it has into an object, and returns what undoes that, or None if there was no difference.
_Writer = Callable[[], "_Writer | None"]


class Copy:
    def __init__(self) -> None:
        self._writers: list[_Writer] = []

    def add(
        self,
        owners: Iterable[tuple[Owner, Collection[fields.Name]]],
        is_left_out: Callable[[Any], bool],
        changed_blocks: Mapping[int, Collection[int]],
    ) -> None:
        """Each owner has the names of its attributes that training changes. The blocks go by arrays' ids."""
        walk = _Walk(self._writers, is_left_out, changed_blocks)
        unchanged = []
        for owner, changed in owners:
            self._writers.append(partial(_write_fields, owner, held := owner.kept()))
            unchanged += [each for name, each in held.items() if name not in changed]
            walk.copy([each for name, each in held.items() if name in changed], is_changed=True)
        for each in unchanged:
            walk.copy([each], is_changed=False)

    def write(self) -> "Copy":
        """Return a copy of what this has replaced."""
        replaced = Copy()
        for writer in self._writers:
            with suppress(Exception):  # An array may have been resized since.
                replaced._writers[:0] = filter(None, [writer()])
        return replaced


class _Walk:
    def __init__(
        self,
        writers: list[_Writer],
        is_left_out: Callable[[Any], bool],
        changed: Mapping[int, Collection[int]],
    ) -> None:
        self._writers, self._is_left_out, self._changed_blocks = writers, is_left_out, changed
        self._seen: set[int] = set()
        self._bytes_left = _BYTES_MAX

    def copy(self, things: list[Any], *, is_changed: bool) -> None:
        for thing in things:
            if id(thing) in self._seen or type(thing) in SCALARS or self._is_left_out(thing):
                continue
            self._seen.add(id(thing))
            with suppress(Exception):  # It may be any library's, and the script must not fail over it.
                room = None if is_changed else max(0, _OBJECTS_MAX - len(things))
                parts = islice(self._visit(thing, is_changed), room)
                things += [each for each in parts if type(each) not in SCALARS]

    def _visit(self, thing: Any, is_changed: bool) -> Iterable[Any]:
        """Return what the thing holds."""
        kind, keep = type(thing), self._writers.append
        if leaves.is_tensor(thing) or leaves.is_array(thing):
            self._visit_numbers(thing, is_changed)
        elif leaves.is_table(thing):
            if is_changed or self._has_room(int(leaves.as_frame(thing).memory_usage().sum())):
                columns = Owner(thing.copy(), _OF_TABLES.__contains__)
                keep(partial(_write_fields, columns._replace(thing=thing), columns.kept()))
        elif kind in _COLLECTIONS or kind is np.ndarray:
            if is_changed or self._has_room(8 * len(thing)):
                keep(partial(_write_members, thing, _members_of(thing)))
            return _values_in(thing)
        elif issubclass(kind, tuple):
            return tuple.__iter__(thing)
        elif kind is partial:
            return thing.func, thing.args, thing.keywords
        elif kind is MethodType:
            return [thing.__self__]
        elif fields.is_open(kind) or fields.is_configuration(kind) or fields.collection_below(kind):
            keep(partial(_write_fields, Owner(thing), held := fields.of(thing)))
            if fields.collection_below(kind):
                keep(partial(_write_members, thing, members := _members_of(thing)))
                return [*held.values(), *members]
            return held.values()
        return ()

    def _visit_numbers(self, numbers: Any, is_changed: bool) -> None:
        if not numbers.nbytes or _is_shared(numbers):
            return
        is_whole = numbers.nbytes <= _CHANGED_BYTES_MAX if is_changed else self._has_room(numbers.nbytes)
        chosen = range(blocks.count_in(numbers)) if is_whole else self._changed_blocks.get(id(numbers), ())
        self._writers.append(partial(_write_blocks, numbers, blocks.taken(numbers, chosen)))

    def _has_room(self, size: int) -> bool:
        if has_room := size <= self._bytes_left:
            self._bytes_left -= size
        return has_room


def _write_fields(owner: Owner, wanted: Mapping[fields.Name, Any]) -> _Writer | None:
    now = owner.kept()
    names = {each for each in now.keys() | wanted.keys() if now.get(each, now) is not wanted.get(each, now)}
    for name in names:
        if name in wanted:
            fields.write(owner.thing, name, wanted[name])
        else:
            fields.delete(owner.thing, name)
    replaced = {name: each for name, each in now.items() if name in names}
    return partial(_write_fields, Owner(owner.thing, names.__contains__), replaced) if names else None


def _write_members(thing: Any, wanted: Any) -> _Writer | None:
    now = _members_of(thing)
    has_same_keys = len(now) == len(wanted) and (not isinstance(now, dict) or all(map(is_, now, wanted)))
    if has_same_keys and all(map(is_, _values_in(now), _values_in(wanted))):
        return None
    if type(thing) is np.ndarray:
        thing[...] = wanted
    elif type(thing) in _COLLECTIONS:
        fields.fill(thing, wanted)
    else:
        fields.write_members(thing, wanted)
    return partial(_write_members, thing, now)


def _write_blocks(numbers: Any, wanted: tuple[object, int, dict[int, bytes]]) -> _Writer | None:
    if (now := blocks.taken(numbers, wanted[-1])) == wanted:
        return None
    blocks.put_back(numbers, *wanted)
    return partial(_write_blocks, numbers, now)


def _members_of(thing: Any) -> Any:
    return fields.members_of(thing) if fields.collection_below(type(thing)) else copy.copy(thing)


def _values_in(members: Any) -> Iterable[Any]:
    if isinstance(members, dict):
        return members.values()
    return members.flat if type(members) is np.ndarray else members  # type: ignore[no-any-return]


def _is_shared(numbers: Any) -> bool:
    """Other processes see such memory as it changes. A GPU's counts too, and so does a mapped file."""
    while isinstance(numbers, np.ndarray) and numbers.base is not None:
        numbers = numbers.base
    return bool(numbers.is_shared()) if leaves.is_tensor(numbers) else not isinstance(numbers, np.ndarray)
