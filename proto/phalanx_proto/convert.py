"""Between protobuf messages and the dataclasses that the rest of Phalanx works with, by field name.

A dataclass may leave out fields of its message, but every field that it has must be in the message.

| In the message                         | In the dataclass                             |
| an unset optional, message or enum     | the field's default, or else None            |
| an enum's number that is not known     | likewise                                     |
| an enum, `JOB_STATE_QUEUED`            | a StrEnum or str, "queued"                   |
| a Timestamp                            | read as a datetime, written from Unix time   |
| repeated, map                          | tuple, dict                                  |
"""

import dataclasses
import types
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

T = TypeVar("T")
M = TypeVar("M", bound=Message)
Convert = Callable[[Any], Any]

_TIMESTAMP = "google.protobuf.Timestamp"
_EPOCH = datetime.fromtimestamp(0, UTC)


def from_message(cls: type[T], message: Message, **given: object) -> T:
    """Fields that are `given` take the place of the message's."""
    value: T = _reader(cast(Any, cls), message.DESCRIPTOR)(message, **given)
    return value


def to_message(cls: type[M], value: object) -> M:
    return cls(**_writer(cast(Any, type(value)), cls.DESCRIPTOR)(value))


def enum_number(enum: Any, word: str | None) -> Any:
    return _enum_words(enum.DESCRIPTOR)[word] if word else None


def timestamp(unix_s: float | None) -> Timestamp | None:
    return None if unix_s is None else set_time(Timestamp(), unix_s)


def set_time(stamp: Timestamp, unix_s: float) -> Timestamp:
    stamp.seconds, micros = divmod(round(unix_s * 1e6), 1_000_000)
    stamp.nanos = micros * 1000
    return stamp


@cache
def _reader(cls: Any, descriptor: Any) -> Callable[..., Any]:
    """Most fields are empty, so it starts from a blank and visits only those that are set."""
    plan = {field: (field.name, _read_value(hint, field)) for field, hint in _fields(cls, descriptor)}
    blank: dict[str, Any] = {
        each.name: None if each.default is dataclasses.MISSING else each.default
        for each in dataclasses.fields(cls)
    }
    for field, (name, convert) in plan.items():
        if not field.has_presence and (value := convert(field.default_value)) is not None:
            blank[name] = value
    maps = [name for name, value in blank.items() if isinstance(value, dict)]
    is_plain = not (hasattr(cls, "__slots__") or hasattr(cls, "__post_init__"))

    def read(message: Message, **given: object) -> Any:
        values = blank.copy()
        for name in maps:
            values[name] = {}
        for field, value in message.ListFields():
            if (step := plan.get(field)) and (step[1] is _same or (value := step[1](value)) is not None):
                values[step[0]] = value
        values.update(given)
        if not is_plain:
            return cls(**values)
        record = object.__new__(cls)  # As pickle does. A frozen class's __init__ would take most of the time.
        object.__setattr__(record, "__dict__", values)
        return record

    return read


def _read_value(hint: Any, field: Any) -> Convert:
    if get_origin(hint) is dict:
        return lambda entries: {key: entries[key] for key in entries}  # Quicker than dict() is on a map.
    if get_origin(hint) is tuple:
        item = _read_value(get_args(hint)[0], field)
        return lambda values: tuple(map(item, values))
    if field.enum_type:
        return {number: hint(word) for word, number in _enum_words(field.enum_type).items()}.get
    if not field.message_type:
        return _same
    if field.message_type.full_name == _TIMESTAMP:
        return lambda stamp: _EPOCH + timedelta(0, stamp.seconds, stamp.nanos // 1000)
    return _reader(hint, field.message_type)


@cache
def _writer(cls: Any, descriptor: Any) -> Convert:
    plan = [(field.name, _write_value(hint, field)) for field, hint in _fields(cls, descriptor)]
    return lambda record: {
        name: convert(value) for name, convert in plan if (value := getattr(record, name)) is not None
    }


def _write_value(hint: Any, field: Any) -> Convert:
    if get_origin(hint) is dict:
        return _same
    if get_origin(hint) is tuple:
        item = _write_value(get_args(hint)[0], field)
        return lambda values: list(map(item, values))
    if field.enum_type:
        return _enum_words(field.enum_type).__getitem__
    if not field.message_type:
        return _same
    if field.message_type.full_name == _TIMESTAMP:
        return timestamp
    return _writer(hint, field.message_type)


def _fields(cls: Any, descriptor: Any) -> list[tuple[Any, Any]]:
    hints = get_type_hints(cls)
    return [
        (descriptor.fields_by_name[field.name], _without_none(hints[field.name]))
        for field in dataclasses.fields(cls)
    ]


def _without_none(hint: Any) -> Any:
    return get_args(hint)[0] if isinstance(hint, types.UnionType) else hint


@cache
def _enum_words(enum: Any) -> dict[str, int]:
    prefix = enum.values_by_number[0].name.removesuffix("UNSPECIFIED")
    return {
        value.name.removeprefix(prefix).lower().replace("_", "-"): value.number
        for value in enum.values
        if value.number
    }


def _same(value: Any) -> Any:
    return value
