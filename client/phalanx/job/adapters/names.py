"""The names by which a save refers to classes, functions and the members of enumerations."""

import enum
import functools
import importlib
import sys
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np

from . import blueprints

_FUNCTIONS = (FunctionType, BuiltinFunctionType, np.ufunc, type(np.mean))


def name_of(value: Any) -> str:
    """Name a class, or a function or a member of an enumeration that `_find` would find. Others have none."""
    kind = type(value)
    if issubclass(kind, type):
        return f"{value.__module__}:{value.__qualname__}"
    with suppress(AttributeError, KeyError):
        if issubclass(kind, enum.Enum):
            name = f"{name_of(kind)}.{value.name}"
        else:
            name = f"{value.__module__}:{value.__name__}" if kind in _FUNCTIONS else ""
        return name if name and _find(name) is value else ""
    return ""


def _find(name: str) -> Any:
    module, _, names = name.partition(":")
    return functools.reduce(getattr, names.split("."), sys.modules[module])


def imported(name: str) -> Any:
    """Like `_find`, but the script may have imported or defined it in the middle of training."""
    if "<locals>" in name:
        return blueprints.local_class(name)
    if (module := name.partition(":")[0]) not in sys.modules:
        importlib.import_module(module)
    return _find(name)
