"""One part of a cluster file, which knows its line."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from phalanx.errors import InputError
from phalanx.inputs import fields
from phalanx.inputs.quoting import escape, quote
from phalanx.inputs.yamlfile import Document


@dataclass(frozen=True, slots=True)
class Section:
    document: Document
    value: object
    path: tuple[str | int, ...] = ()

    @property
    def place(self) -> str:
        return self.document.place(*self.path)

    def error(self, problem: str) -> InputError:
        names = [escape(step) if isinstance(step, str) else f"item {step + 1}" for step in self.path]
        return InputError(": ".join([self.place, *names, problem]))

    def read(self, converters: Mapping[str, Callable[[object], Any]]) -> dict[str, Any]:
        return fields.convert(self._mapping(), converters, place=self._place_of)

    def parts(self, *names: str) -> dict[str, "Section"]:
        """Under each name that is set, however its key is spelled."""
        written = fields.match_keys(self._mapping(), names, place=self._place_of)
        children = dict(self.entries())
        return {name: children[key] for name, key in written.items() if children[key].value is not None}

    def entries(self) -> Iterator[tuple[str, "Section"]]:
        for key, value in self._mapping().items():
            yield key, Section(self.document, value, (*self.path, key))

    def items(self) -> Iterator["Section"]:
        if not isinstance(self.value, list):
            raise self.error(f"expected a list, each item starting with `- `, got {quote(self.value)}")
        for index, value in enumerate(self.value):
            yield Section(self.document, value, (*self.path, index))

    def _mapping(self) -> dict[str, object]:
        if not isinstance(self.value, dict):
            raise self.error(f"expected indented lines of `key: value`, got {quote(self.value)}")
        return self.value

    def _place_of(self, key: str) -> str:
        return self.document.place(*self.path, key)
