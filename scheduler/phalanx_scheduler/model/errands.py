"""What the core wants done outside itself, besides tasks: a site's commands, and optical circuits."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class Errand:
    """A command for /bin/sh. It is run again after a restart of the scheduler, so it must bear repeating."""

    key: str
    command: str
    env: dict[str, str]
    timeout_s: float


class Circuit(NamedTuple):
    """Two ports, in sorted order."""

    one: str
    other: str

    @classmethod
    def between(cls, one: str, other: str) -> "Circuit":
        return cls(*sorted((one, other)))
