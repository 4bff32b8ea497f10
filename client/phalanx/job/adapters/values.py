"""Turns an attribute of a script's object into a value that can be saved, and back.

It is saved as plain collections and tensors, in which anything else stands as
`(_MARK, form, name, contents)`. So a save loads without the script's classes.

An attribute is restored in place where it can be, since other objects may share it. A setting or a large
tensor that training has not changed is not saved, and keeps the value that the new attempt has given it.
"""

import argparse
import copy
import enum
import functools
import inspect
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from .. import randomness
from . import traits

VALUES_MAX = 1_000_000  # An attribute may grow to so many values. A tensor counts as one.
FIRST_VALUES_MAX = 100_000  # One that has more before training is data.
_LARGE = 100_000  # A tensor with more elements is saved only once it has changed.
_SAMPLED, _SUMMED_MAX = 256, 1 << 26

_DISTRIBUTED = ("torch.distributed", "torch.nn.parallel", "torch.jit", "deepspeed")
_SCALARS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.Size)
_DICTS, _TENSORS = (dict, OrderedDict, Counter), (torch.Tensor, torch.nn.Parameter)
_HOOKS = frozenset(vars(torch.nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}

_MARK = "phalanx.attribute"
_LEFT = (_MARK, "left", "", None)  # This is left to the new attempt.
_ABSENT: Any = object()

Place = tuple[object, ...]  # These names, keys and indices lead from an owner to a value.


class TooLargeError(Exception):
    pass


class _LostError(Exception):
    """The new attempt has not made this part of an attribute, and we cannot."""


class Live:
    """What the framework saves. An attribute that holds one of these only refers to it."""

    def __init__(self, model: Any, owners: dict[str, object], others: list[Any]) -> None:
        tensors = [*model.named_parameters(), *model.named_buffers()]
        self.named = {f"model.{name}".rstrip("."): each for name, each in (*model.named_modules(), *tensors)}
        self.named |= owners
        self.names = dict.fromkeys(map(id, others), "") | {
            id(each): name for name, each in self.named.items()
        }
        self._addresses = {each.data_ptr() for each in (*dict(tensors).values(), *others) if _is_tensor(each)}

    def holds(self, value: Any) -> bool:
        is_view = _is_tensor(value) and value.data_ptr() != 0 and value.data_ptr() in self._addresses
        return is_view or id(value) in self.names


class Describer:
    def __init__(self, live: Live, first: dict[Place, object], is_first: bool) -> None:
        self._live, self._first, self._is_first = live, first, is_first
        self._done: dict[int, tuple[Any, Any]] = {}  # What is shared stays shared. The values keep their ids.
        self._values_left = 0

    def whole_attribute(self, value: Any, place: Place) -> Any:
        self._values_left, done = FIRST_VALUES_MAX if self._is_first else VALUES_MAX, len(self._done)
        try:
            return self._attribute(value, place)
        except Exception:
            while len(self._done) > done:
                self._done.popitem()
            raise

    def _attribute(self, value: Any, place: Place) -> Any:
        saved = self._value(value, place)
        is_setting = type(saved) in _SCALARS or _form(saved) == "named"
        return _LEFT if is_setting and self._is_unchanged(saved, place) else saved

    def _value(self, value: Any, place: Place) -> Any:
        self._values_left -= 1
        if self._values_left < 0:
            raise TooLargeError
        if type(value) in _SCALARS:
            return value
        if self._live.holds(value):
            return (_MARK, "live", name, None) if (name := self._live.names.get(id(value))) else _LEFT
        if id(value) not in self._done:
            self._done[id(value)] = value, self._new_value(value, place)
        return self._done[id(value)][1]

    def _new_value(self, value: Any, place: Place) -> Any:
        kind = type(value)
        if _is_tensor(value) or _is_array(value):
            return self._tensor(value, place)
        if kind in (list, deque):
            return self._filled(value, [] if kind is list else deque(maxlen=value.maxlen), place)
        if kind in _DICTS:
            return self._filled(value, kind(), place)
        if kind is defaultdict:
            return _MARK, "defaultdict", _name(value.default_factory), self._filled(value, {}, place)
        if kind in (tuple, set):
            return kind(self._value(each, (*place, number)) for number, each in enumerate(value))
        if isinstance(value, tuple) and hasattr(kind, "_make"):
            return _MARK, "namedtuple", _name(kind), self._value(list(value), place)
        if isinstance(value, torch.optim.Optimizer):
            return _MARK, "optimizer", "", self._value(value.state_dict(), place)
        if randomness.is_generator(value):
            return _MARK, "generator", "", value
        if _is_self_contained(value):
            return _MARK, "copy", "", value
        if name := _name(value):
            return _MARK, "named", name, None
        if _is_open_to_us(value):
            contents: dict[str, Any] = {}
            self._done[id(value)] = value, (saved := (_MARK, "object", _name(kind), contents))
            left_out = _HOOKS if isinstance(value, torch.nn.Module) else ()
            for name, each in _fields(value).items():
                if name not in left_out:
                    contents[name] = self._attribute(each, (*place, name))
            return saved
        return _LEFT

    def _filled(self, value: Any, saved: Any, place: Place) -> Any:
        self._done[id(value)] = value, saved
        if isinstance(value, dict):
            for key, each in list(value.items()):
                key = self._value(key, ())
                saved[key] = self._value(each, (*place, key))
        else:
            saved.extend(self._value(each, (*place, number)) for number, each in enumerate(list(value)))
        members = saved.values() if isinstance(saved, dict) else saved
        return _LEFT if members and all(each is _LEFT for each in members) else saved

    def _tensor(self, value: Any, place: Place) -> Any:
        """A large one that is a part of a graph is a layer's latest output."""
        is_large = torch.Size(value.shape).numel() > _LARGE
        if is_large and (getattr(value, "grad_fn", None) or self._is_unchanged(_fingerprint(value), place)):
            return _LEFT
        if type(value) is torch.nn.Parameter:
            return _MARK, "parameter", "", (value.detach(), value.requires_grad)
        return value.detach() if _is_tensor(value) else value

    def _is_unchanged(self, value: object, place: Place) -> bool:
        if self._is_first:
            self._first[place] = value
        first = self._first.get(place, _ABSENT)
        return type(first) is type(value) and first == value


class Restorer:
    def __init__(self, live: Live, first: dict[Place, object], relocated: Callable[[str], str]) -> None:
        self._live, self._first, self._relocated = live, first, relocated
        self._done: dict[int, Any] = {}
        self._filled: set[int] = set()

    def attribute(self, thing: object, name: str, saved: Any, place: Place) -> None:
        first = self._first.get(place, _ABSENT)
        if _form(saved) != "left":
            _set_field(thing, name, self._value(_fields(thing).get(name, _ABSENT), saved, place))
        elif type(first) in _SCALARS and first is not None:
            _set_field(thing, name, first)  # A hook that begins training may have changed it.

    def _value(self, current: Any, saved: Any, place: Place) -> Any:
        if type(saved) in _SCALARS:
            return self._relocated(saved) if isinstance(saved, str) else saved
        if _form(saved) == "left":
            if current is _ABSENT:
                raise _LostError
            return current
        if id(saved) not in self._done:
            # What it holds now may also be a part of the model, or of an attribute that is already restored.
            if self._live.holds(current) or id(current) in self._filled:
                current = _ABSENT
            self._done[id(saved)] = restored = self._new_value(current, saved, place)
            self._filled.add(id(restored))
        return self._done[id(saved)]

    def _new_value(self, current: Any, saved: Any, place: Place) -> Any:
        if _form(saved):
            return self._marked(current, saved, place)
        if isinstance(saved, dict | list | deque):
            return self._refilled(
                current if type(current) is type(saved) else copy.copy(saved), saved, place, current
            )
        if isinstance(saved, tuple):
            return tuple(self._items(current, saved, place))
        if isinstance(saved, set):
            members = {self._value(_ABSENT, each, ()) for each in saved}
            if type(current) is not set:
                return members
            current.clear()
            current.update(members)
            return current
        return _copied_into(current, saved)

    def _marked(self, current: Any, saved: Any, place: Place) -> Any:
        _, form, name, contents = saved
        if form == "live":
            return self._live.named[name]
        if form == "named":
            return _find(name)
        if form == "defaultdict":
            target = current if type(current) is defaultdict else defaultdict(_find(name))
            return target if _form(contents) == "left" else self._refilled(target, contents, place, current)
        if form == "namedtuple":
            return _find(name)._make(self._items(current, contents, place))
        if form == "optimizer":
            current.load_state_dict(self._value(_ABSENT, contents, place))
            return current
        if form == "parameter":
            tensor = _copied_into(current, contents[0])
            parameter = tensor if type(tensor) is torch.nn.Parameter else torch.nn.Parameter(tensor, False)
            return parameter.requires_grad_(contents[1])
        if form == "generator" and type(current) is type(contents):
            randomness.set_state(current, randomness.state_of(contents))
            return current
        return self._object(current, saved, place) if form == "object" else contents

    def _object(self, current: Any, saved: Any, place: Place) -> Any:
        _, _, name, contents = saved
        is_new = _name(type(current)) != name
        self._done[id(saved)] = target = self._make(name) if is_new else current
        for each, value in contents.items():
            if is_new and _form(value) == "left" and each not in _fields(target):
                raise _LostError
            self.attribute(target, each, value, (*place, each))
        return target

    def _make(self, name: str) -> Any:
        """A module that is like a part of the model was most likely copied from it."""
        for each in self._live.named.values():
            if isinstance(each, torch.nn.Module) and _name(type(each)) == name:
                return copy.deepcopy(each)
        made = object.__new__(_find(name))
        if isinstance(made, torch.nn.Module):
            torch.nn.Module.__init__(made)
        return made

    def _refilled(self, target: Any, saved: Any, place: Place, current: Any) -> Any:
        self._done[id(saved)] = target
        if isinstance(saved, dict):
            held, members = current if isinstance(current, dict) else {}, {}
            for saved_key, each in saved.items():
                key = self._value(_ABSENT, saved_key, ())
                # Only the outer one's factory can make an inner `defaultdict` whose own is a lambda.
                is_made = _form(each) == "defaultdict" and getattr(held, "default_factory", None)
                now = held[key] if is_made else held.get(key, _ABSENT)
                members[key] = self._value(now, each, (*place, saved_key))
            target.clear()
            target.update(members)
        else:
            items = self._items(current, saved, place)
            target.clear()
            target.extend(items)
        return target

    def _items(self, current: Any, saved: Any, place: Place) -> list[Any]:
        held = dict(enumerate(current)) if isinstance(current, list | tuple | deque) else {}
        return [self._value(held.get(at, _ABSENT), each, (*place, at)) for at, each in enumerate(saved)]


def _form(saved: Any) -> str:
    is_marked = type(saved) is tuple and len(saved) == len(_LEFT) and type(saved[0]) is str
    return saved[1] if is_marked and saved[0] == _MARK else ""


def _is_tensor(value: Any) -> bool:
    return type(value) in _TENSORS and value.layout == torch.strided and not value.is_meta


def _is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and type(value) is numpy.ndarray and value.dtype.kind in "biufc"


def _is_self_contained(value: Any) -> bool:
    """These are pickled as they are."""
    package, name = type(value).__module__.partition(".")[0], type(value).__name__
    if package == "pandas":
        return name in ("DataFrame", "Series") and value.size <= _LARGE
    if package == "numpy" and hasattr(value, "dtype"):
        return not value.shape and not value.dtype.hasobject
    return package in ("pathlib", "datetime")


def _is_open_to_us(value: Any) -> bool:
    """A library's objects may stand for files, threads or connections, unless they offer their state."""
    kind = type(value)
    if kind.__module__.startswith(_DISTRIBUTED) or not (hasattr(value, "__dict__") or _slots(kind)):
        return False
    if isinstance(value, torch.nn.Module) or kind in (types.SimpleNamespace, argparse.Namespace):
        return True
    bases = (each for each in kind.__mro__ if each.__module__ not in ("abc", "typing") and each is not object)
    return all(map(traits.is_in_script, bases)) or (
        hasattr(kind, "load_state_dict") and not hasattr(kind, "__iter__")
    )


def _slots(kind: type) -> dict[str, Any]:
    members = (each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).items())
    return {name: each for name, each in members if inspect.ismemberdescriptor(each)}


def _fields(thing: object) -> dict[str, Any]:
    fields = dict(getattr(thing, "__dict__", {}))
    for name, slot in _slots(type(thing)).items():
        with suppress(AttributeError):
            fields[name] = slot.__get__(thing)
    return fields


def _set_field(thing: object, name: str, value: Any) -> None:
    """This runs none of the script's code, and a frozen data class allows it."""
    if slot := _slots(type(thing)).get(name):
        slot.__set__(thing, value)
    else:
        vars(thing)[name] = value


def _fingerprint(value: Any) -> tuple[object, ...]:
    """A change through `.data` leaves a tensor's version alone, so its values count too."""
    flat = (value.detach() if _is_tensor(value) else value).reshape(-1)
    version = value._version if _is_tensor(value) and not value.is_inference() else None
    total = flat.sum().item() if len(flat) <= _SUMMED_MAX else None
    return tuple(value.shape), version, total, flat[:: len(flat) // _SAMPLED].tolist()


def _copied_into(current: Any, saved: Any) -> Any:
    """A tensor or an array is restored in place if the one that is there can take it."""
    facts = ("shape", "dtype", "device")
    if any(getattr(current, each, None) != getattr(saved, each, None) for each in facts):
        return saved
    try:
        (current.detach() if _is_tensor(current) else current)[...] = saved
    except (RuntimeError, TypeError, ValueError):
        return saved
    return current


def _name(value: Any) -> str:
    """Name a class, or a function or a member of an enumeration that `_find` would find. Others have none."""
    if isinstance(value, type):
        return f"{value.__module__}:{value.__qualname__}"
    with suppress(AttributeError, KeyError):
        if isinstance(value, enum.Enum):
            name = f"{_name(type(value))}.{value.name}"
        else:
            name = f"{value.__module__}:{value.__name__}" if inspect.isroutine(value) else ""
        return name if _find(name) is value else ""
    return ""


def _find(name: str) -> Any:
    module, _, names = name.partition(":")
    return functools.reduce(getattr, names.split("."), sys.modules[module])
