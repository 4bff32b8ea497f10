"""What a position keeps of its loaders' worker processes, and how a replay takes them up again."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any

from . import randomness, worker_states


class Workers:
    """They are those of one epoch. Make this just before its iterator."""

    def __init__(self, loaders: Sequence[Any]) -> None:
        self.log: worker_states.Log | None = None  # The first fetch finds it.
        # The sampler is so many batches ahead of the fetches.
        self.read_ahead = max(map(_read_ahead, randomness.parts_of(loaders)), default=0)
        self._persistent = persistent(loaders)
        self.note_earlier([each._iterator for each in self._persistent])

    def note_earlier(self, iterators: Sequence[Any]) -> None:
        """Each loader with persistent workers has one from the epoch before, or None."""
        self.started = [each is None for each in iterators]  # To start them draws a seed.
        self._at_iter = list(map(worker_states.latest_of, iterators))

    def state(self, skipped_max: int) -> dict[str, Any]:
        place = {"place": tuple(self.log.place_by(skipped_max))} if self.log else {}
        return {"at_iter": list(map(list, self._at_iter)), **place}

    def rewind_to(self, saved: Mapping[str, Any]) -> None:
        """Give the persistent ones the states in which the saved epoch found them."""
        if "at_iter" in saved:
            self._at_iter = saved["at_iter"]
            for loader, states in zip(self._persistent, self._at_iter, strict=False):
                worker_states.hand_over(loader._iterator, states)


def persistent(loaders: Sequence[Any]) -> list[Any]:
    parts = randomness.parts_of(loaders)
    return [
        each
        for each in parts
        if getattr(each, "__dict__", {}).get("persistent_workers") and "_iterator" in vars(each)
    ]


def with_starts(position: Mapping[str, Any], loaders: Sequence[Any]) -> Iterator[tuple[Any, bool]]:
    """Pair each loader that has persistent workers with whether the saved epoch started them.

    An earlier release did not note which epoch did, and it is most often the first.
    """
    started = position.get("started_workers", repeat(position["epoch"] == 0))
    return zip(persistent(loaders), started, strict=False)


def _read_ahead(loader: Any) -> int:
    attributes = getattr(loader, "__dict__", {})
    return int((attributes.get("prefetch_factor") or 0) * (attributes.get("num_workers") or 0))
