"""Tells the attributes of a data set that a callback may edit from those that it loads by itself.

Its caches and the shard in memory are left to the new attempt. So is the number of that shard, which would
otherwise stand beside another's samples. Only the training loader's fetches are watched. For any other data
set, an attribute is saved if the rest of the script names it, and its own fetches do not write to it.
"""

import functools
import re
from collections.abc import Collection, Container, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from .. import randomness
from ..loader_settings import is_plain, per_class
from . import assignments, fields
from .fields import Name, Owner

_FETCHING = ("__getitem__", "__getitems__", "__iter__", "__next__", "__len__")
_WRAPPERS = (property, staticmethod, classmethod, functools.cached_property, type(functools.cache(id)))
_LINKS = ("__wrapped__", "fget", "fset", "func")
# Each attempt runs these functions, so what they do to the data is no edit.
_SETTING_UP = re.compile(r"__init__|__post_init__|setup|prepare_data|\w+_dataloader")


class OutsideEdits:
    def __init__(self, codes: Iterable[CodeType]) -> None:
        """`codes` are all the script's."""
        self._codes = {
            each for each in codes if not (_SETTING_UP.fullmatch(each.co_name) or each.co_name in _FETCHING)
        }
        self._editable: dict[type, set[str]] = {}

    def part_of(self, owner: Owner) -> Owner:
        """A generator that a fetch only draws from is saved too, and so is a count of epochs."""
        kind, held = type(owner.thing), fields.of(owner.thing)
        written, guards = written_by_fetching(kind), _guards_in(kind)
        if kind not in self._editable:
            self._editable[kind] = self._named_from_outside(kind) - written
        names = self._editable[kind] - {name for name in guards if type(held.get(name)) is bool}
        names |= {name for name in held.keys() - written if randomness.is_generator(held[name])}
        names |= {
            name for name in held.keys() - (written & guards) if "epoch" in name and is_plain(held[name])
        }
        return owner.narrowed(names.__contains__)

    def tied_to(self, unsaved: Collection[Name]) -> Container[Name]:
        """Return the attributes that are set along with one of these, such as the length of a file."""
        return _written_along(unsaved, self._codes) if unsaved else ()

    def _named_from_outside(self, kind: type) -> set[str]:
        named = {"set_epoch"} | _named_by(self._codes - _methods_of(kind))
        return named | _named_by(_called(kind, named) - _called(kind, _FETCHING))


@per_class
def written_by_fetching(kind: type) -> set[str]:
    members = (each for base in kind.__mro__ for each in vars(base).items())
    cached = {name for name, each in members if type(each) is functools.cached_property}
    return cached.union(*map(assignments.written_by, _called(kind, _FETCHING)))


@per_class
def _guards_in(kind: type) -> set[str]:
    """Return the flags and numbers by which it knows what it has loaded."""
    methods = {each for each in _methods_of(kind) if not _SETTING_UP.fullmatch(each.co_name)}
    tested = set[str]().union(*map(assignments.tested_by, methods))
    return tested & _written_along(written_by_fetching(kind), methods)


def _written_along(names: Collection[Name], codes: Iterable[CodeType]) -> set[str]:
    together = map(assignments.written_by, codes)
    return {name for each in together if not each.isdisjoint(names) for name in each}


def _methods_of(kind: type) -> set[CodeType]:
    return _called(kind, [name for base in kind.__mro__ for name in vars(base)])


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
    """It may be a method, a property, or a decorator's wrapper, which may have the method in its closure."""
    found = [member]
    for each in found:
        inner = [getattr(each, link, None) for link in _LINKS if type(each) in _WRAPPERS]
        if type(each) is FunctionType:
            yield from assignments.nested(each.__code__)
            inner += [held for held in fields.of(each).values() if type(held) is FunctionType]
        found += [one for one in inner if callable(one) and all(one is not known for known in found)]
