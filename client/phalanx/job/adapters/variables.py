"""Finds where a script keeps state other than in its modules and callbacks.

That is in global variables, closures and class attributes, in its data sets and samplers, and in objects that
only a library holds, such as a hook. Most of a script's variables have nothing to do with training, so the
search begins at the framework's own objects, and takes only the globals that the code it meets has named.
"""

import functools
import gc
import inspect
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from itertools import count, islice
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from ..loader_settings import is_plain
from . import assignments, data_owners, fields, traits
from .fields import Holds, Owner
from .outside_edits import OutsideEdits

OBJECTS_MAX = 200_000  # The search goes by breadth, so it gives up only deep in some data.
_MEMBERS_MAX = 256  # It looks at no more of a collection's members.
_OURS = __name__.partition(".adapters")[0]  # A job imports this library under another name.
_OF_TOKENIZERS = ("model_max_length", "padding_side", "truncation_side")
_COLLECTIONS = (dict, list, tuple, set, frozenset)


class Globals:
    """A module's variables. In a spawned process, the main script's functions have a copy of their own."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self.__dict__ = variables


class Variables:
    def __init__(self, roots: Callable[[], Iterable[object]]) -> None:
        self._roots = roots
        self._first = self._now = _Search(roots())
        self._held = labelled(self._first.held, lambda each: type(each).__name__)
        self._tokenizers = labelled(self._first.tokenizers, lambda _: "tokenizer")
        self._modules: dict[str, Globals] = {}
        self._data = labelled(self._first.data, lambda each: f"data.{type(each).__name__}")
        # A function or a class keeps its label, whatever training adds.
        self._code = labelled(self._first.code.values(), _qualified)
        self.outside_edits = OutsideEdits(self.codes())

    def search_again(self) -> None:
        self._now = _Search(self._roots())
        found = self._first.code | self._now.code
        self._code = {label: each for label, each in self._code.items() if id(each) in found}
        known = set(map(id, self._code.values()))
        for each in found.values():
            labels = (f"{_qualified(each)}[{number}]".removesuffix("[1]") for number in count(1))
            if id(each) not in known:
                self._code[next(label for label in labels if label not in self._code)] = each
        self.outside_edits = OutsideEdits(self.codes())

    def owners(
        self, loaders: Iterable[Any], validation: Iterable[Any], described: Container[int]
    ) -> dict[str, Owner]:
        """The arguments are as for `data_owners.made_for`."""
        owners = {}
        for name, variables in (self._first.modules | self._now.modules).items():
            named = self._first.names.get(name, set()) | self._now.names.get(name, set())
            owners[name] = Owner(
                self._modules.setdefault(name, Globals(variables)), named.__contains__, Holds.VARIABLES
            )
        for label, each in self._tokenizers.items():
            owners[label] = Owner(each, _OF_TOKENIZERS.__contains__, Holds.VARIABLES)
        shared = self._shared()
        for label, each in self._code.items():
            owners[label] = Owner(each, fields.other_than(shared[label]), Holds.VARIABLES)
        owners["object"] = Owner(self._held, holds=Holds.VARIABLES)
        known = [*self._data.values(), *self._held.values()]
        made = data_owners.made_for(loaders, validation, known, described)
        watched = data_owners.watched_in(loaders)
        for label, each in (self._data | made).items():
            owners[label] = owner = data_owners.of(each)
            # It may be made anew in each epoch, and reading all of it would then take long.
            if label in made and data_owners.is_data_set(owner) and id(each) not in watched:
                owners[label] = self.outside_edits.part_of(owner)
        return owners

    def codes(self) -> Iterator[CodeType]:
        return (code for each in self._functions().values() for code in assignments.nested(each.__code__))

    def made_in_training(self) -> dict[str, tuple[object, dict[str, str]]]:
        """Describe the functions that are new, each by its code and by whose variables it shares."""
        shared = self._shared()
        return {
            label: (assignments.signature(each.__code__), shared[label])
            for label, each in self._functions().items()
            if id(each) not in self._first.code
        }

    def make_again(self, functions: Mapping[str, tuple[object, Mapping[str, str]]]) -> None:
        """Make those that this attempt lacks. Their own variables are empty until they are restored."""
        for label, (signature, shared) in functions.items():
            known = self._functions()
            if label in known and assignments.signature(known[label].__code__) == signature:
                continue
            alike = ((code, each) for each in known.values() for code in assignments.nested(each.__code__))
            for code, outer in alike:
                if assignments.signature(code) == signature and known.keys() >= set(shared.values()):
                    cells = {name: fields.cells(known[owner])[name] for name, owner in shared.items()}
                    closure = tuple(cells[name] if name in cells else CellType() for name in code.co_freevars)
                    self._code[label] = FunctionType(code, outer.__globals__, closure=closure)
                    break

    def _functions(self) -> dict[str, FunctionType]:
        return {label: each for label, each in self._code.items() if type(each) is FunctionType}

    def _shared(self) -> dict[str, dict[str, str]]:
        """For each function, return the variables that an earlier one has too, with that one's label."""
        shared: dict[str, dict[str, str]] = {label: {} for label in self._code}
        first_with: dict[int, str] = {}
        for label, function in self._functions().items():
            for name, cell in fields.cells(function).items():
                if (owner := first_with.setdefault(id(cell), label)) != label:
                    shared[label][name] = owner
        return shared


class _Search:
    def __init__(self, roots: Iterable[object]) -> None:
        self.code: dict[int, Any] = {}  # These are the script's functions and classes.
        self.modules: dict[str, dict[str, Any]] = {}
        self.names: dict[str, set[str]] = {}  # These are the globals that are named, by their module.
        self.held: list[object] = []
        self.data: list[object] = []
        self.tokenizers: list[object] = []
        self._seen: set[int] = set()
        self._search(roots)

    def _search(self, roots: Iterable[object]) -> None:
        queue, seen = list(roots), self._seen
        seen.update(map(id, queue))
        for thing in queue:
            try:
                found = list(filter(gc.is_tracked, self._visit(thing)))
            except Exception:  # It may be any object of any library, and training must not fail over it.
                continue
            for each in found:
                if id(each) not in seen and len(queue) < OBJECTS_MAX:
                    seen.add(id(each))
                    if type(each) is not OrderedDict or each:  # Each module has a dozen that are empty.
                        queue.append(each)

    def _visit(self, thing: Any) -> Iterable[Any]:
        """Return what the thing leads to."""
        kind = type(thing)
        if issubclass(kind, _COLLECTIONS):
            base: Any = next(each for each in _COLLECTIONS if issubclass(kind, each))
            return [kind, *islice(dict.values(thing) if base is dict else base.__iter__(thing), _MEMBERS_MAX)]
        if kind is FunctionType:
            return self._visit_function(thing)
        if issubclass(kind, type):
            return self._visit_class(thing)
        if issubclass(kind, ModuleType | FrameType) or str(kind.__module__).startswith(_OURS):
            return ()
        if kind is functools.partial and traits.is_scripts_function(thing.func):
            self.held += [thing.args, thing.keywords]
        elif kind is MethodType and _is_loose(thing.__self__):
            self.held.append(thing.__self__)
        elif callable(thing) and _is_loose(thing):
            self.held.append(thing)
        elif data_owners.is_data(thing):
            self.data.append(thing)
        elif traits.is_a(thing, "PreTrainedTokenizerBase"):
            self.tokenizers.append(thing)
        return gc.get_referents(thing)

    def _visit_function(self, function: FunctionType) -> Iterator[Any]:
        yield from fields.of(function).values()
        if not traits.is_scripts_function(function):
            return
        self.code[id(function)] = function
        names = sorted({name for code in assignments.nested(function.__code__) for name in code.co_names})
        modules = [function.__globals__]
        for variables in modules:
            if self.modules.setdefault(module := variables["__name__"], variables) is variables:
                self.names.setdefault(module, set()).update(names)
            for each in map(variables.get, names):
                if type(each) is not ModuleType:
                    yield each
                elif traits.is_scripts(vars(each).get("__file__")) and id(vars(each)) not in map(id, modules):
                    modules.append(vars(each))

    def _visit_class(self, kind: type) -> Iterable[Any]:
        if traits.is_in_script(kind):
            self.code[id(kind)] = kind
            return [*kind.__bases__, *vars(kind).values()]
        if not issubclass(kind, torch.nn.Module):
            return ()
        # The script may have replaced a method of a library's layer, or a function that it calls.
        near = [*vars(kind).values(), *getattr(sys.modules.get(kind.__module__), "__dict__", {}).values()]
        return [*kind.__bases__, *filter(traits.is_scripts_function, near)]


class Reach(_Search):
    """What the code of some objects can get to, such as a data set's in a worker.

    A callback or the trainer leads to everything, so of those it takes only the attributes that it names.
    """

    def __init__(self, roots: Iterable[object], hubs: Iterable[object]) -> None:
        self._hubs, self._met = set(map(id, hubs)), list[object]()
        self._found: dict[int, object] = {}
        super().__init__(roots)
        while new := [each for each in self._named_in_hubs() if id(each) not in self._found]:
            self._found |= {id(each): each for each in new}
            self._search(new)
        self._named = self._all_names()

    def part_of(self, label: str, owner: Owner) -> Owner:
        """Narrow an owner to the attributes that are within reach."""
        key, kind = id(owner.thing), type(owner.thing)
        if key in self._found and key not in self._hubs:
            return owner
        # Several functions may share a variable, which only the first of them owns.
        is_hub, is_closure = key in self._found, kind is FunctionType
        named = self._named if is_hub or is_closure else self.names.get(label, ())
        names = {
            name
            for name, each in owner.kept().items()
            if name in named or (is_hub if is_plain(each) else id(each) in self._found)
        }
        return owner._replace(keeps=names.__contains__)

    def _visit(self, thing: Any) -> Iterable[Any]:
        self._found[id(thing)] = thing
        if id(thing) in self._hubs:
            self._met.append(thing)
            return ()
        found = list(super()._visit(thing))
        self._found |= {id(each): each for each in found if not gc.is_tracked(each)}
        return found

    def _named_in_hubs(self) -> list[Any]:
        return [inspect.getattr_static(hub, name, None) for name in self._all_names() for hub in self._met]

    def _all_names(self) -> set[str]:
        """A library's property, such as `hparams`, most often stands for the same name with an underscore."""
        functions = (each for each in self.code.values() if type(each) is FunctionType)
        names = set[str]().union(*self.names.values(), *(each.__code__.co_freevars for each in functions))
        return names | {f"_{each}" for each in names}


def labelled(things: Iterable[Any], name_of: Callable[[Any], str]) -> dict[str, Any]:
    found, counts = {}, Counter[str]()
    for each in things:
        counts[name := name_of(each)] += 1
        found[name if counts[name] == 1 else f"{name}[{counts[name]}]"] = each
    return found


def _qualified(code: Any) -> str:
    return f"{code.__module__}.{code.__qualname__}"


def _is_loose(thing: object) -> bool:
    return not issubclass(type(thing), type) and traits.is_in_script(type(thing))
