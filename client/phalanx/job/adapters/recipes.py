"""Says how a loader or an iterator that training has made can be made again, from what a new attempt has.

A loader of pseudo-labelled samples, for example, is a `Subset` of a data set that both attempts have.
"""

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType, GeneratorType
from typing import Any

from torch.utils import data

from . import assignments, fields, leaves, names, side_loaders, traits, values
from .frames import Frame
from .values import Describer, Place

_REBUILT = (
    *(data.DataLoader, data.Subset, data.TensorDataset, data.ConcatDataset, data.BatchSampler),
    *(data.RandomSampler, data.SequentialSampler, data.SubsetRandomSampler, data.WeightedRandomSampler),
    data.DistributedSampler,
)

Recipe = tuple[str, Any]


class Writer:
    def __init__(self, describer: Describer, describe: Callable[[Any], Any]) -> None:
        self._describer, self._describe = describer, describe
        self._done: dict[int, Recipe] = {}

    def of(self, thing: Any) -> Recipe:
        if type(thing) in values.SCALARS:
            return "scalar", thing
        if name := self._describer.live.names.get(id(thing)):
            return "at", (name,)
        if origin := self._describer.place_in_script(thing):
            return "at", origin
        if id(thing) not in self._done:
            self._done[id(thing)] = self.of_new(thing)
        return self._done[id(thing)]

    def of_new(self, thing: Any) -> Recipe:
        kind = type(thing)
        if follower := side_loaders.follower_of(thing):
            loader = follower.loader()  # One that reads a stream has no length, and so no truth value.
            return "iter", self.of(follower.loader_copy if loader is None else loader)
        if kind is GeneratorType and thing.gi_frame:
            frame = Frame(thing)
            arguments = {name: self.of(frame.variables.get(name)) for name in frame.arguments()}
            return "call", (assignments.signature(frame.code), arguments)
        if kind is enumerate or kind in leaves.SEQUENCE_ITERATORS:
            return "enumerate" if kind is enumerate else "iter", self.of(thing.__reduce__()[1][0])
        if kind in _REBUILT or _is_scripts_data(kind):
            held = vars(thing) | ({"_iterator": None} if kind is data.DataLoader else {})
            return "object", (names.name_of(kind), {name: self.of(each) for name, each in held.items()})
        if kind is list and thing and isinstance(thing[0], data.Dataset | data.DataLoader):
            return "list", list(map(self.of, thing))
        return "value", self._describe(thing)


class Maker:
    def __init__(self, named: dict[str, Any], restore: Callable[[Any], Any]) -> None:
        self._named, self._restore = named, restore
        self._done: dict[int, Any] = {}

    def make(self, recipe: Recipe) -> Any:
        """Raises LookupError if this attempt lacks a part."""
        if id(recipe) not in self._done:
            self._done[id(recipe)] = self._new(*recipe)
        return self._done[id(recipe)]

    def _new(self, how: str, what: Any) -> Any:
        if how == "scalar":
            return what
        if how in ("at", "value"):
            found = at(self._named[what[0]], what) if how == "at" else what and self._restore(what)
            if found is None:
                raise LookupError(what)
            return found
        if how == "list":
            return list(map(self.make, what))
        if how in ("iter", "enumerate"):
            return (iter if how == "iter" else enumerate)(self.make(what))
        parts = {name: self.make(each) for name, each in what[1].items()}
        if how == "object":
            vars(made := object.__new__(names.imported(what[0]))).update(parts)
            return made
        methods = (inspect.getattr_static(each, "__iter__", None) for each in parts.values())
        for function in (*self._named.values(), *methods):
            if type(function) is FunctionType and assignments.signature(function.__code__) == what[0]:
                call = inspect.BoundArguments(inspect.signature(function), parts)
                return function(*call.args, **call.kwargs)
        raise LookupError(what[0])


def _is_scripts_data(kind: type) -> bool:
    """One that is built on a library's data set may have state that its attributes do not show."""
    bases = (each for each in kind.__mro__ if not traits.is_in_script(each))
    is_own = all(
        traits.package_of(each) in ("torch", "typing", "abc", "collections", "builtins") for each in bases
    )
    return is_own and issubclass(kind, data.Dataset | data.Sampler) and traits.is_in_script(kind)


def at(thing: Any, place: Place) -> Any:
    """Return what is at a place of this owner's, or None."""
    for step in place[1:]:
        try:
            if step == values.MEMBERS:
                thing = fields.members_of(thing)
            elif type(thing) is partial:
                thing = [thing.func, thing.args, thing.keywords]
            elif type(step) is int or (type(step) is tuple and step[0] in thing):
                thing = thing[step if type(step) is int else step[0]]  # type: ignore[index]
            else:
                thing = fields.of(thing)[step]
        except (LookupError, TypeError):
            return None
    return thing
