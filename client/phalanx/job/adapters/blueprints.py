"""Saves a module that training has made, without its weights, so that it can be made again.

It is pickled by the names of its classes, which the new attempt's script defines too. Its parts that were in
the model before training go by their names, since the optimizer has those very parameters.
"""

import io
import pickle
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from . import hooks, traits
from .patching import NotUnderstoodError

Facts = tuple[tuple[int, ...], torch.dtype, bool]

_loose: dict[int, bytes | None] = {}


def of(layer: Any, label: str, old_names: Mapping[int, str]) -> bytes | None:
    """`old_names` go by the ids of the old parts. Return None if the layer cannot be pickled."""
    parameters = {id(each): name for name, each in layer.named_parameters(label)}
    saved = {
        id(each)
        for module in layer.modules()
        for name, each in module._buffers.items()
        if each is not None and name not in module._non_persistent_buffers_set
    }
    tables = {id(each) for module in layer.modules() for each in hooks.tables_of(module)}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> object:
            if id(value) in old_names:
                return "old", old_names[id(value)]
            if id(value) in parameters:
                return "new", (parameters[id(value)], facts_of(value))
            if id(value) in saved:
                return "buffer", facts_of(value)
            if type(value) is type and "<locals>" in value.__qualname__:
                return "class", f"{value.__module__}:{value.__qualname__}"
            if id(value) in tables:  # The script's own hooks and functions are restored with its variables.
                return "table", [each for each in value.items() if hooks.is_a_librarys(each[1])]
            return (
                ("function", None)
                if traits.is_scripts_function(value) and "<" in value.__qualname__
                else None
            )

    try:
        Pickler(file := io.BytesIO()).dump(layer)
    except Exception:
        return None
    return file.getvalue()


def of_loose(module: Any) -> bytes | None:
    """This is for a module outside the model, such as a teacher that is loaded when it is first needed."""
    if id(module) not in _loose:
        _loose[id(module)] = of(module, "", {})
        weakref.finalize(module, _loose.pop, id(module))
    return _loose[id(module)]


def local_class(name: str) -> type:
    """Find a class that a function has defined, which no module has. The latest of that name is taken."""
    kinds, found = [object], None
    for kind in kinds:
        kinds += (each for each in type.__subclasses__(kind) if each.__base__ is kind)
        if f"{kind.__module__}:{kind.__qualname__}" == name:
            found = kind
    if found is None:
        raise NotUnderstoodError(f"the script has not yet defined {name}")
    return found


def facts_of(tensor: Any) -> Facts:
    return tuple(tensor.shape), tensor.dtype, tensor.requires_grad


def parameter(facts: Facts, device: torch.device) -> Any:
    return torch.nn.Parameter(torch.zeros(facts[0], dtype=facts[1], device=device), facts[2])


def make(blueprint: bytes, old: Mapping[str, Any], new: Mapping[str, Any], device: torch.device) -> Any:
    """`old` has the model's parts from before training, and `new` the parameters that training has added."""
    made: dict[str, Any] = {}
    makers: dict[str, Callable[[Any], object]] = {
        "old": old.__getitem__,
        "new": lambda what: (
            new[what[0]] if what[0] in new else made.setdefault(what[0], parameter(what[1], device))
        ),
        "buffer": lambda facts: torch.zeros(facts[0], dtype=facts[1], device=device),
        "table": OrderedDict,
        "class": local_class,
        "function": lambda _: None,
    }

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: tuple[str, Any]) -> object:
            return makers[reference[0]](reference[1])

    return Unpickler(io.BytesIO(blueprint)).load()
