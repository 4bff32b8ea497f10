"""Finds the collections that grow as a batch is fetched. They are caches of the data, and are not saved.

A cache may be large, and one that was restored would hide that the data has been edited.
"""

from collections import Counter, OrderedDict, UserDict, UserList, defaultdict
from collections.abc import Callable, Container, Mapping
from itertools import repeat
from operator import is_
from typing import Any

from torch.utils.data import Sampler

from .fields import Holds, Name, Owner, collection_below, members_of
from .leaves import is_array, is_tensor

_FETCHES_WATCHED = 2
_COLLECTIONS = (list, set, dict, OrderedDict, defaultdict)


class Caches:
    def __init__(self, owners: Callable[[], Mapping[str, Owner]]) -> None:
        self.places: set[tuple[str, Name]] = set()
        self._owners, self._fetches = owners, Counter[object]()

    def watch(self, next_batch: Callable[[], Any], loader: object = None) -> Any:
        """`loader` tells one loader from another. Only data is watched for any but the training loader."""
        self._fetches[loader] += 1
        if self._fetches[loader] > _FETCHES_WATCHED:
            return next_batch()
        watched = (Holds.DATA, Holds.VARIABLES) if loader is None else (Holds.DATA,)
        before, batch = _sizes(self._owners(), watched), next_batch()
        for (label, name), size in _sizes(owners := self._owners(), watched).items():
            if size > before.get((label, name), 0):
                self.places.update((each, name) for each in _alike(owners, label))
        return batch


def _alike(owners: Mapping[str, Owner], label: str) -> list[str]:
    """The first batches may all come from one of several data sets of a class."""
    if owners[label].holds is not Holds.DATA:
        return [label]
    return [other for other, each in owners.items() if type(each.thing) is type(owners[label].thing)]


def _sizes(owners: Mapping[str, Owner], watched: Container[Holds]) -> dict[tuple[str, Name], int]:
    return {
        (label, name): _size(each)
        for label, owner in owners.items()
        if owner.holds in watched and not issubclass(type(owner.thing), Sampler)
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
