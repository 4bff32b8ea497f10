"""This module decodes stored records, and makes each of the scheduler's through its constructor.

msgspec would fill in a bare instance instead, which in the compiled build is not a whole object. So it
decodes into a `Struct` with the same fields, whose values are then passed on.
"""

import dataclasses
from collections.abc import Callable
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import msgspec
from msgspec.structs import astuple

T = TypeVar("T")
Finish = Callable[[Any], Any]


def decode(record: bytes, kind: type[T]) -> T:
    stand_in, finish = _plan(kind)  # type: ignore[arg-type]
    decoded = msgspec.json.decode(record, type=stand_in)
    value: T = finish(decoded) if finish else decoded
    return value


@cache
def _plan(hint: Any) -> tuple[Any, Finish | None]:
    """Return the type for msgspec to decode, and what turns that into the hint's type if they differ."""
    if dataclasses.is_dataclass(hint) and hint.__module__.startswith("phalanx_scheduler."):
        return _plan_record(hint)
    origin, arguments = get_origin(hint), get_args(hint)
    parts = get_type_hints(hint).values() if hasattr(hint, "_fields") else arguments
    if not (nested := [plan for plan in map(_plan, parts) if plan[1]]):
        return hint, None
    inner, finish = nested[0]
    assert finish is not None
    if origin is UnionType and arguments[1:] == (NoneType,):
        return inner | None, lambda value: None if value is None else finish(value)
    if origin is list or (origin is tuple and arguments[1:] == (...,)):
        return list[inner], lambda values: origin(map(finish, values))  # type: ignore[valid-type]
    if origin is dict and not _plan(arguments[0])[1]:
        mapping = origin[arguments[0], inner]
        return mapping, lambda values: {key: finish(value) for key, value in values.items()}
    raise TypeError(f"a stored record cannot have a field of type {hint}")


def _plan_record(cls: Any) -> tuple[Any, Finish]:
    hints, fields = get_type_hints(cls), dataclasses.fields(cls)
    plans = [_plan(hints[each.name]) for each in fields]
    stand_in = msgspec.defstruct(
        cls.__name__,
        [(each.name, plan[0], _default(each)) for each, plan in zip(fields, plans, strict=True)],
        gc=False,
    )
    nested = [(place, finish) for place, (_, finish) in enumerate(plans) if finish]

    def make(decoded: Any) -> Any:
        if type(decoded) is cls:  # It was absent, and this is its field's default.
            return decoded
        values = list(astuple(decoded))
        for place, finish in nested:
            if values[place] is not None:
                values[place] = finish(values[place])
        return cls(*values)

    return stand_in, make


def _default(field: "dataclasses.Field[Any]") -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return msgspec.field(default_factory=field.default_factory)
    return msgspec.NODEFAULT if field.default is dataclasses.MISSING else field.default
