"""The named parts of anything that can hold a script's state, and which objects are ours to look into.

Reading and writing them runs none of the script's code, and a frozen data class allows it.
"""

import argparse
import dataclasses
import enum
import inspect
from collections import ChainMap, OrderedDict, UserDict, UserList, deque
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from ..loader_settings import in_this_process, per_class
from . import traits

_DISTRIBUTED = ("torch.distributed", "torch.nn.parallel", "torch.jit", "deepspeed")
# The objects of these modules are settings and numbers, which training may change or replace.
_OF_PLAIN_OBJECTS = (
    *("torchvision.transforms", "albumentations", "scipy.sparse", "torch.distributions", "omegaconf"),
    *("timm.data.mixup", "timm.data.auto_augment", "timm.data.transforms", "timm.data.random_erasing"),
)
# These bases keep nothing but fields.
_BARE = frozenset((dict, ChainMap, *UserDict.__mro__, *UserList.__mro__))
_DEFAULTS = ("__defaults__", "__kwdefaults__")
EVERY_MODULES = frozenset(vars(torch.nn.Module()))  # Every module has these attributes.

Name = Any  # It is a string, or a tuple that holds the key of a dictionary's item.


class Holds(enum.Enum):
    """This decides an owner's limits, and whether a small tensor is saved though it has not changed."""

    STATE = enum.auto()  # It is a module or a callback.
    VARIABLES = enum.auto()  # Most of these are settings, data or caches.
    DATA = enum.auto()  # It is a data set or a sampler.


class Owner(NamedTuple):
    """Its fields are saved one by one."""

    thing: Any
    keeps: Callable[[Name], bool] = lambda _: True
    holds: Holds = Holds.STATE

    def kept(self) -> dict[Name, Any]:
        return {name: each for name, each in of(self.thing).items() if self.keeps(name)}

    def narrowed(self, keeps: Callable[[Name], bool]) -> "Owner":
        return self._replace(keeps=lambda name: keeps(name) and self.keeps(name))


def other_than(names: Any) -> Callable[[Name], bool]:
    return lambda name: name not in names


def of(thing: Any) -> dict[Name, Any]:
    """A function's are the variables of its closure, its attributes and its default arguments."""
    kind = type(thing)
    found = dict(getattr(thing, "__dict__", {}))
    if issubclass(kind, type):
        return {name: each for name, each in found.items() if not name.startswith("__")}
    if kind is FunctionType:
        found |= {name: each for name in _DEFAULTS if (each := getattr(thing, name))}
        for name, cell in cells(thing).items():
            with suppress(ValueError):
                found[name] = cell.cell_contents
    elif issubclass(kind, dict):
        found |= {(key,): each for key, each in list(dict.items(thing)) if type(key) in (str, int)}
    for name in _slots(kind):
        with suppress(AttributeError):
            found[name] = getattr(kind, name).__get__(thing)
    return found


def write(thing: Any, name: Name, value: Any) -> None:
    kind = type(thing)
    if type(name) is tuple:
        base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
        base.__setitem__(thing, name[0], value)
    elif issubclass(kind, type):
        type.__setattr__(thing, name, value)
    elif kind is FunctionType and name in cells(thing):
        cells(thing)[name].cell_contents = value
    elif kind is FunctionType:
        setattr(thing, name, value)
    elif name in _slots(kind):
        getattr(kind, name).__set__(thing, value)
    else:
        vars(thing)[name] = in_this_process(name, value)


def delete(thing: Any, name: Name) -> None:
    if type(name) is tuple:
        thing.pop(name[0], None)
    elif issubclass(type(thing), type):
        type.__delattr__(thing, name)
    elif name in _slots(type(thing)):
        getattr(type(thing), name).__delete__(thing)
    else:
        getattr(thing, "__dict__", {}).pop(name, None)


def fill(collection: Any, members: Any) -> None:
    collection.clear()
    (collection.update if isinstance(collection, set | dict) else collection.extend)(members)


def members_of(thing: Any) -> Any:
    """Copy a collection of the script's own class into a built-in one."""
    base = collection_below(type(thing))
    return base(base.__iter__(thing), *_maxlen(thing))


def write_members(thing: Any, members: Any) -> None:
    type(members).__init__(thing, members, *_maxlen(members))


def _maxlen(collection: Any) -> list[int | None]:
    return [collection.maxlen] if issubclass(type(collection), deque) else []


def cells(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


@per_class
def is_open(kind: type) -> bool:
    """A library's objects may stand for files, threads or connections, unless they offer their state."""
    if str(kind.__module__).startswith(_DISTRIBUTED) or not (kind.__dictoffset__ or _slots(kind)):
        return False
    if issubclass(kind, torch.nn.Module) or kind in (SimpleNamespace, argparse.Namespace):
        return True
    if str(kind.__module__).startswith(_OF_PLAIN_OBJECTS):
        return True
    return not _others_bases(kind) or (hasattr(kind, "load_state_dict") and not hasattr(kind, "__iter__"))


@per_class
def collection_below(kind: type) -> Any:
    """Return `list`, `deque` or `set` for a script's subclass of one. A dictionary's items are fields."""
    bases = _others_bases(kind)
    return bases[0] if bases in ([list], [deque], [set]) and bases != [kind] else None


def _others_bases(kind: type) -> list[type]:
    bases = (each for each in kind.__mro__ if each.__module__ not in ("abc", "typing") and each not in _BARE)
    return [each for each in bases if not traits.is_in_script(each)]


@per_class
def is_configuration(kind: type) -> bool:
    """A library's configuration can be changed in place, but not made."""
    if str(kind.__module__).startswith(_DISTRIBUTED):
        return False
    return (
        issubclass(kind, dict | argparse.Namespace)
        or dataclasses.is_dataclass(kind)
        or any(
            each.__name__.endswith(("Config", "ConfigDict")) or traits.package_of(each) == "pydantic"
            for each in kind.__mro__
        )
    )


@per_class
def _slots(kind: type) -> list[str]:
    names = (each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base))
    return [each for each in names if inspect.ismemberdescriptor(inspect.getattr_static(kind, each))]
