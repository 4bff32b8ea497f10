"""Tells the attributes of a data set that a callback may edit from those that it loads by itself.

Its caches and the shard in memory are left to the new attempt. So is the number of that shard, which would
otherwise stand beside another's samples. Only the training loader's fetches are watched. For any other data
set, an attribute is saved if the rest of the script names it, and its own fetches do not write to it.
"""

import functools
import inspect
import re
from collections.abc import Collection, Container, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from .. import randomness
from ..loader_settings import is_plain, per_class
from . import assignments, fields
from .fields import Name, Owner

_FETCHING = ("__getitem__", "__getitems__", "__iter__", "__next__", "__len__")
_SETTING_UP = re.compile(
    r"__init__|__post_init__|setup|prepare_data|\w+_dataloader"
)  # Each attempt runs them.


class OutsideEdits:
    def __init__(self, codes: Iterable[CodeType]) -> None:
        """`codes` are all the script's."""
        self._codes = {
            each for each in codes if not (_SETTING_UP.fullmatch(each.co_name) or each.co_name in _FETCHING)
        }
        self._editable: dict[type, set[str]] = {}

    def part_of(self, owner: Owner) -> Owner:
        """Its generators and its count of epochs are saved too, though it is a fetch that moves them on."""
        kind = type(owner.thing)
        if kind not in self._editable:
            self._editable[kind] = self._named_from_outside(kind) - _written_by_fetching(kind)
        names = self._editable[kind] | {
            name
            for name, each in fields.of(owner.thing).items()
            if randomness.is_generator(each) or ("epoch" in name and is_plain(each))
        }
        return owner.narrowed(names.__contains__)

    def tied_to(self, unsaved: Collection[Name]) -> Container[Name]:
        """Return the attributes that are set along with one of these, such as the length of a file."""
        together = map(assignments.stored_by, self._codes if unsaved else ())
        return {name for each in together if not each.isdisjoint(unsaved) for name in each}

    def _named_from_outside(self, kind: type) -> set[str]:
        own = _called(kind, [name for base in kind.__mro__ for name in vars(base)])
        named = {"set_epoch"} | _named_by(self._codes - own)
        return named | _named_by(_called(kind, named) - _called(kind, _FETCHING))


@per_class
def _written_by_fetching(kind: type) -> set[str]:
    cached = {
        name
        for base in kind.__mro__
        for name, each in vars(base).items()
        if type(each) is functools.cached_property
    }
    return cached.union(*map(assignments.written_by, _called(kind, _FETCHING)))


def _named_by(codes: Iterable[CodeType]) -> set[str]:
    found = set[str]()
    for each in codes:
        words = each.co_consts if "setattr" in each.co_names else ()
        found.update(each.co_names, (word for word in words if type(word) is str))
    return found


def _called(kind: type, methods: Iterable[str]) -> set[CodeType]:
    """Return the code of these methods, and of those that they call in turn."""
    names, found = list(methods), set[CodeType]()
    for name in names:
        members = (vars(base)[name] for base in kind.__mro__ if name in vars(base))
        for code in {code for each in members for code in _codes_of(each)} - found:
            found.add(code)
            names += set(code.co_names) - {"__init__"}
    return found


def _codes_of(member: Any) -> Iterator[CodeType]:
    """It may be a method, a decorated one or a property."""
    if type(member) is FunctionType:
        yield from assignments.nested(member.__code__)
    for link in ("__wrapped__", "fget", "fset", "func"):
        if callable(inner := inspect.getattr_static(member, link, None) and getattr(member, link)):
            yield from _codes_of(inner)
