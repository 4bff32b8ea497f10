"""Builds a dataclass of settings from a YAML file and `--set KEY=VALUE` flags.

The dataclass is the schema: each field's type picks its converter. A field's name carries its unit and
a user's value does, so `grace_s` is written `grace: 5s`, and `log_bytes` is written `log: 64M`.
Likewise `end_at` is written `end: 2027-01-31`. A set holds the names of nodes, and is written as a hostlist.

The file and each flag are layers, and later ones win. Dataclasses and dicts merge key by key, so that
`--set health.interval=5s` leaves the rest of `health` alone. Anything else comes whole from its last layer.
"""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from enum import StrEnum
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

from phalanx_common.errors import InputError
from phalanx_common.inputs import fields, times
from phalanx_common.inputs.escaping import escape, quote
from phalanx_common.inputs.yamlfile import Document, read_mapping

T = TypeVar("T")
_Converter = Callable[[object], Any]

_FLAG = "--set"
_BY_TYPE: dict[type, _Converter] = {
    bool: fields.boolean,
    int: fields.integer,
    float: fields.number,
    str: fields.text,
}
_BY_SUFFIX: dict[str, _Converter] = {
    "_s": fields.duration,
    "_bytes": fields.size,
    "_at": lambda value: times.date(fields.text(value)).timestamp(),
}
_QUOTED = re.compile(r"""^(['"])(.*)\1$""")
# A comma inside a hostlist's brackets separates nothing.
_FLAG_ITEM = re.compile(r"(?:\[[^\[\]]*+\]|[^,])++")


@dataclasses.dataclass(frozen=True, slots=True)
class _Layer:
    """Holds what the file or one flag says about one setting."""

    value: Any
    document: Document | None  # The document is None for a flag.
    path: tuple[str | int, ...] = ()

    def child(self, key: str | int) -> "_Layer":
        return _Layer(self.value[key], self.document, (*self.path, key))

    def place(self, *keys: str) -> str:
        """Name the place for a message, such as `site.yaml, line 7: queues[1].name`.

        With `keys`, the line is that of the nested value that they lead to.
        """
        source = self.document.place(*self.path, *keys) if self.document else _FLAG
        label = "".join(f"[{key}]" if isinstance(key, int) else f".{escape(key)}" for key in self.path)
        return f"{source}: {label[1:]}" if label else source

    def expected(self, kind: str) -> InputError:
        return InputError(f"{self.place()}: expected {kind}, got {quote(self.value)}")


def load(cls: type[T], file: Path | None, overrides: Sequence[str], base: T | None = None) -> T:
    layers = []
    if file is not None:
        document = read_mapping(file)
        layers.append(_Layer(document.values, document))
    layers += map(_flag_layer, overrides)
    return _record(cls, layers, default=base)


def keys(cls: type) -> list[str]:
    """Returns the names of the settings as users write them. A nested dataclass counts as one."""
    return list(_fields_by_key(cls))


def _flag_layer(override: str) -> _Layer:
    with fields.prefixed(_FLAG):
        dotted_key, text = fields.assignment(override)
    value: object = text
    for key in reversed(dotted_key.split(".")):
        value = {key: value}
    return _Layer(value, document=None)


def _build(hint: Any, layers: list[_Layer], unit: _Converter | None, default: object = None) -> Any:
    last = layers[-1]
    if _is_optional(hint):
        if last.value is None or (last.document is None and last.value in ("", "null")):
            return None
        (hint,) = set(get_args(hint)) - {NoneType}
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return _record(hint, layers, default)
    if get_origin(hint) is tuple:
        return tuple(_build(get_args(hint)[0], [item], unit) for item in _items(last))
    if get_origin(hint) is dict:
        return {key: _build(get_args(hint)[1], entry, unit) for key, entry in _entries(layers).items()}
    with fields.prefixed(last.place()):
        if get_origin(hint) is frozenset:
            return frozenset(fields.hostnames(last.value))
        if issubclass(hint, StrEnum):
            return _choice(hint, last.value)
        return (unit if unit and hint in (int, float) else _BY_TYPE[hint])(last.value)


def _record(cls: type[T], layers: list[_Layer], default: Any) -> T:
    """Builds a dataclass.

    What the layers leave out comes from `default`, or else from the class's defaults.
    """
    by_key, hints = _fields_by_key(cls), get_type_hints(cls)
    given: dict[str, list[_Layer]] = defaultdict(list)
    for layer in layers:
        for key, written in fields.match_keys(_keys_in(layer), by_key, place=layer.place).items():
            if layer.value[written] is not None or _is_optional(hints[by_key[key].name]):
                given[key].append(layer.child(written))

    place = " with ".join(dict.fromkeys(layer.place() for layer in layers)) or "settings"
    arguments = {}
    for key, field in by_key.items():
        fallback = _default_of(field) if default is None else getattr(default, field.name)
        if key in given:
            inherited = None if fallback is dataclasses.MISSING else fallback
            arguments[field.name] = _build(hints[field.name], given[key], _unit(field.name), inherited)
        elif fallback is dataclasses.MISSING:
            raise InputError(f"{place}: {key!r} is required: add it")
        else:
            arguments[field.name] = fallback
    try:
        return cls(**arguments)
    except ValueError as error:  # The error's arguments may go on with the keys that lead to the bad value.
        message, *keys = error.args
        if keys and keys[0] in given:
            place = given[keys[0]][-1].place(*keys[1:])
        raise InputError(f"{place}: {escape(str(message), 500)}") from None


def _items(layer: _Layer) -> list[_Layer]:
    if layer.document is None and isinstance(layer.value, str):
        written = layer.value.strip()
        if written.startswith("[") and written.endswith("]"):
            written = written[1:-1]
        items = [_QUOTED.sub(r"\2", item.strip()) for item in _FLAG_ITEM.findall(written)]
        layer = dataclasses.replace(layer, value=items)
    if not isinstance(layer.value, list):
        raise layer.expected("a list such as [a, b]")
    return [layer.child(index) for index in range(len(layer.value))]


def _entries(layers: list[_Layer]) -> dict[str, list[_Layer]]:
    entries = defaultdict(list)
    for layer in layers:
        for key in _keys_in(layer):
            entries[key].append(layer.child(key))
    return entries


def _keys_in(layer: _Layer) -> list[str]:
    if not isinstance(layer.value, dict | None):
        raise layer.expected("`key: value` lines indented below it" if layer.document else "NAME.KEY=value")
    return list(layer.value or ())


def _choice(choices: type[StrEnum], value: object) -> StrEnum:
    for choice in choices:
        if isinstance(value, str) and fields.canonical(value) == fields.canonical(choice):
            return choice
    raise InputError(f"expected one of {', '.join(choices)}, got {quote(value)}")


def _fields_by_key(cls: Any) -> dict[str, dataclasses.Field[Any]]:
    settable = [field for field in dataclasses.fields(cls) if field.init]
    return {field.name.rpartition("_")[0] if _unit(field.name) else field.name: field for field in settable}


def _unit(name: str) -> _Converter | None:
    return next((converter for suffix, converter in _BY_SUFFIX.items() if name.endswith(suffix)), None)


def _default_of(field: dataclasses.Field[Any]) -> object:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _is_optional(hint: Any) -> bool:
    return get_origin(hint) in (Union, UnionType)
