"""Follows the position of each DataLoader iterator that the framework does not fetch from itself.

A script may draw from a second loader by hand, for unlabelled or replayed samples. Its order follows from the
random state when its iterator was made, so that must be noted before anybody knows that it will matter.
"""

import operator
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler
from torch.utils.data.dataloader import _BaseDataLoaderIter
from torch.utils.weak import WeakIdKeyDictionary

from .. import randomness
from ..loader_settings import LoaderSettings
from ..position import Match, Position, is_fetching, tensors_in
from . import workers
from .patching import wrap

# An endless sampler's epoch is the whole run. Past this, its workers' augmentation is not worth the wait.
_RELOADED_MAX = 2_000
_SOURCES = ("dataset", "sampler", "batch_sampler")
_FOLLOWER = "_phalanx_follower"

_settings = WeakIdKeyDictionary()  # A loader that has been iterated over has these.
_beginnings = WeakIdKeyDictionary()  # They go by the first batch's first tensor, which a cycle keeps.
before_first_fetch: list[Callable[[], None]] = []


def install() -> None:
    if not hasattr(DataLoader, _FOLLOWER):
        setattr(DataLoader, _FOLLOWER, None)
        wrap(DataLoader, "__iter__", torch._disable_dynamo(_begin))
        wrap(_BaseDataLoaderIter, "__next__", torch._disable_dynamo(_fetch))


def follower_of(iterator: object) -> "Follower | None":
    return vars(iterator).get(_FOLLOWER) if issubclass(type(iterator), _BaseDataLoaderIter) else None


def beginning_of(first_batch: Any) -> Any:
    return next((_beginnings.get(each) for each in tensors_in(first_batch)), None)


def note_beginning(first_batch: Any, beginning: Any) -> None:
    for tensor in islice(tensors_in(first_batch), 1):
        _beginnings[tensor] = beginning


class Follower:
    def __init__(self, loader: Any) -> None:
        self.loader = weakref.ref(loader)
        # A loader may hold its iterator, and a cycle of references would keep their workers running.
        self.loader_copy = object.__new__(DataLoader)
        vars(self.loader_copy).update(
            (name, None if isinstance(each, Iterator) and name not in _SOURCES else each)
            for name, each in vars(loader).items()
        )
        epoch = int(loader in _settings)
        self.position = Position(_settings.setdefault(loader, LoaderSettings()))
        self.position.begin_epoch([self.loader_copy])
        self.position.epoch, self._samplers_at_iter = epoch, self._read_samplers()
        self.position.workers.note_earlier([loader._iterator] if loader.persistent_workers else [])
        self.random_state_after_iter: Any = None

    def facts(self) -> object:
        """These tell it from the script's other loaders."""
        return _facts(self.loader_copy)

    def has_drawn_last(self) -> bool:
        """Whether nothing has drawn from PyTorch's generator since the iterator was made."""
        return bool(torch.equal(self.random_state_after_iter, torch.get_rng_state()))

    def state(self) -> dict[str, Any]:
        return {
            "position": self.position.state(),
            "is_spent": self.position.fetched == operator.length_hint(self.loader_copy, -1),
            "samplers": (self._samplers_at_iter, self._read_samplers()),
        }

    def beginning(self) -> tuple[Any, ...]:
        return self._samplers_at_iter, self.position.beginning()

    def resume(self, iterator: Any, saved: dict[str, Any]) -> bool:
        """Change it in place, as a generator's loop may hold it. Return whether its batches are the same."""
        at_iter, now = saved["samplers"]
        is_indexed = not isinstance(self.loader_copy.dataset, IterableDataset)
        is_long = is_indexed and saved["position"]["fetched"] > _RELOADED_MAX

        def worst(match: Match) -> Match:
            """A long replay makes do with its first try, which skips indices."""
            return Match.EXACT if is_long else match

        made: list[Any] = []

        def begin() -> Callable[[], Any]:
            made[:] = [self._new_iterator(at_iter)]
            return made[0].__next__  # type: ignore[no-any-return]

        match = self.position.resume(saved["position"], [self.loader_copy], begin, worst)
        self._become(iterator, made[0])
        self._write_samplers(now)
        return match is Match.EXACT

    def begin_again(self, iterator: Any, beginning: tuple[Any, ...]) -> None:
        """Go back to the start of an epoch, so that its batches come in the order that they once had."""
        samplers, states = beginning
        self._become(iterator, self.position.begin_as(states, lambda: self._new_iterator(samplers)))

    def _new_iterator(self, samplers: list[Any]) -> Any:
        self._write_samplers(samplers)
        self._samplers_at_iter = samplers
        loader, copy = self.loader(), self.loader_copy
        is_forking = loader is not None and copy.persistent_workers and not workers.have_started(copy)
        with workers.replaying(loader, self.facts()) if is_forking else nullcontext():
            return DataLoader.__iter__.__wrapped__(copy)

    def _become(self, iterator: Any, new: Any) -> None:
        """The new object gets the old workers, and stops them as it is freed."""
        vars(iterator).pop(_FOLLOWER)
        iterator.__dict__, new.__dict__ = vars(new) | {_FOLLOWER: self}, vars(iterator)
        self.loader_copy._iterator = None

    def _samplers(self) -> list[Any]:
        return [each for each in randomness.parts_of([self.loader_copy]) if isinstance(each, Sampler)]

    def _read_samplers(self) -> list[dict[str, int]]:
        """The script may have set an epoch or a batch size before the loader's first iterator was made."""
        return [
            {name: each for name, each in vars(sampler).items() if name in ("epoch", "batch_size")}
            for sampler in self._samplers()
        ]

    def _write_samplers(self, settings: list[dict[str, int]]) -> None:
        for sampler, each in zip(self._samplers(), settings, strict=False):
            vars(sampler).update(each)


def _facts(loader: Any) -> object:
    is_indexed = not isinstance(loader.dataset, IterableDataset)
    return (
        type(loader.dataset).__name__,
        is_indexed and operator.length_hint(loader.dataset),
        loader.batch_size,
    )


def _begin(begin: Callable[[Any], Any], loader: Any) -> Any:
    follower = None
    with ExitStack() as forking:
        with suppress(Exception):  # It may be any library's loader, and the script must not fail over it.
            if loader.persistent_workers:
                workers.begin_pass(loader, _facts(loader), lambda: begin(loader), forking)
            follower = None if is_fetching() else Follower(loader)
        iterator = begin(loader)
    if issubclass(type(iterator), _BaseDataLoaderIter):
        vars(iterator)[_FOLLOWER] = follower
        if follower:
            follower.random_state_after_iter = torch.get_rng_state()
    return iterator


def _fetch(fetch: Callable[[Any], Any], iterator: Any) -> Any:
    if (follower := follower_of(iterator)) and is_fetching():
        follower = vars(iterator)[_FOLLOWER] = None  # It feeds another loader, whose replay brings it back.
    if follower is None:
        return fetch(iterator)
    for each in () if follower.position.fetched else list(before_first_fetch):
        each()
    batch = follower.position.fetch(lambda: fetch(iterator))
    if follower.position.fetched == 1:
        note_beginning(batch, follower.beginning())
    return batch
