"""For the values that are made by the hundred thousand."""

from dataclasses import dataclass
from typing import TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def record(cls: type[T]) -> type[T]:
    """A dataclass that mypy holds frozen. One that is frozen at run time takes five times as long to make."""
    return dataclass(slots=True, unsafe_hash=True)(cls)
