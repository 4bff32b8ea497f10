"""Finds the collections that grow as a batch is fetched. They are caches of the data, and are not saved.

A cache may be large, and one that was restored would hide that the data has been edited.
"""

from collections import OrderedDict, UserDict, UserList, defaultdict
from collections.abc import Callable, Mapping
from itertools import repeat
from operator import is_
from typing import Any

from .data_owners import is_data_set
from .fields import Holds, Name, Owner, collection_below, members_of
from .leaves import is_array, is_tensor

_FETCHES_WATCHED = 2
_COLLECTIONS = (list, set, dict, OrderedDict, defaultdict)


class Caches:
    def __init__(self, owners: Callable[[], Mapping[str, Owner]]) -> None:
        self.places: set[tuple[str, Name]] = set()
        self._owners, self._fetches = owners, 0

    def watch(self, next_batch: Callable[[], Any]) -> Any:
        self._fetches += 1
        if self._fetches > _FETCHES_WATCHED:
            return next_batch()
        before, batch = self._sizes(), next_batch()
        self.places.update(place for place, size in self._sizes().items() if size > before.get(place, 0))
        return batch

    def _sizes(self) -> dict[tuple[str, Name], int]:
        return {
            (label, name): _size(each)
            for label, owner in self._owners().items()
            if owner.holds is Holds.VARIABLES or is_data_set(owner)
            for name, value in owner.kept().items()
            if type(each := _unwrapped(value)) in _COLLECTIONS or _is_flags(each)
        }


def _unwrapped(value: Any) -> Any:
    if issubclass(type(value), UserDict | UserList):
        return vars(value).get("data")
    return members_of(value) if collection_below(type(value)) else value


def _size(collection: Any) -> int:
    """A list may begin full of None, or its records may gain a field. Flags may say what has been loaded."""
    if _is_flags(collection):
        return int(collection.count_nonzero() if is_tensor(collection) else collection.sum())
    if type(collection) is not list:
        return len(collection)
    if set(map(type, collection)) == {dict}:
        return sum(map(len, collection))
    return len(collection) - sum(map(is_, collection, repeat(None)))


def _is_flags(value: Any) -> bool:
    return (is_tensor(value) or is_array(value)) and value.ndim == 1 and str(value.dtype).endswith("bool")
