"""Remembering where a PyTorch data loader is in its epoch, and bringing a new one to the same place.

A plain DataLoader has no state to save. But its batches follow from the random generators: from their state
when the iterator was made and when the first batch was fetched, which fixes the order and the workers' seeds,
and from their state at the latest fetches that drew from them, which fixes the batches that were read ahead.
So we record those, with the workers' states and the settings that change, and replay the epoch so far.

Most of the replay needs no data, so the first try skips indices instead of loading them. That is wrong for
data with a state that we do not see. A digest of the last batch shows it, and the second try loads them all.
"""

import hashlib
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import IntEnum
from itertools import islice
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader, IterableDataset

from . import randomness, worker_states
from .loader_settings import LoaderSettings
from .loader_workers import Workers, persistent, with_starts
from .worker_states import Place

FETCHES_KEPT = 3  # No loader that we know reads further ahead in the main process.
_RELOADED = FETCHES_KEPT + 1
_SETTINGS, _VARIABLES = "settings", "variables"
_TENSORS_MAX = 16
_BYTES_MAX = 1 << 22


class Match(IntEnum):
    """How the last batch of a replay compares with the one that was saved."""

    EXACT = 0
    SAME_SAMPLES = 1  # Part of it is the same, such as the labels, so only the augmentation differs.
    DIFFERENT = 2


class Variables(Protocol):
    """These are values outside the loaders that batches may depend on."""

    def read(self) -> Any: ...
    def write(self, values: Any) -> None: ...


class _Fetching(threading.local):
    depth = 0


_fetching = _Fetching()


def is_fetching() -> bool:
    """Whether this thread is fetching a batch for a position."""
    return _fetching.depth > 0


class Position:
    def __init__(self, settings: LoaderSettings | None = None) -> None:
        self.variables: Variables | None = None  # A replay leaves them as they were at the last fetch.
        self.epoch = -1
        self.fetched = 0
        self.workers = Workers(())
        self._at_workers_start: randomness.States = {}  # Persistent ones keep the data set as it was then.
        self._loaders: Sequence[Any] = ()
        self._generators: randomness.Generators = {}
        self._settings = settings or LoaderSettings()
        self._at_iter: randomness.States = {}
        self._at_first_fetch: randomness.States = {}
        self._at_latest_fetches: deque[randomness.States] = deque(maxlen=FETCHES_KEPT)
        self._at_latest_draws: list[tuple[int, randomness.States]] = []  # Each has its fetch's number.
        self._latest: list[tuple[Any, int]] = []  # The last batch's tensors, with their version counters.
        worker_states.install()

    def begin_epoch(self, loaders: Sequence[Any]) -> None:
        """Call this just before the epoch's iterator is made."""
        self.epoch += 1
        self._rewind(loaders)

    def fetch(self, next_batch: Callable[[], Any]) -> Any:
        before = self._capture()
        worker_states.take_heard()
        _fetching.depth += 1
        try:
            batch = next_batch()
        finally:
            _fetching.depth -= 1
        self._settings.note_fetch(self._loaders)
        if not self._at_latest_fetches:
            self._at_first_fetch = before
            self._generators = randomness.generators_of(self._loaders)  # The first batch may have made some.
        elif drawn_from := randomness.drawn_from(before, self._generators):
            self._at_latest_draws.append((self.fetched, drawn_from))
            del self._at_latest_draws[: -FETCHES_KEPT - self.workers.read_ahead]
        self.workers.log = self.workers.log or worker_states.take_heard()
        self.fetched += 1
        self._at_latest_fetches.append(before)
        self._latest = [(each, version_of(each)) for each in islice(tensors_in(batch), _TENSORS_MAX)]
        return batch

    def is_self_loading(self, data: object) -> bool:
        """Whether a part of the loaders replaces what it holds as it is read, such as the shard in memory."""
        return id(data) in self._settings.self_loading

    def state(self) -> dict[str, Any]:
        """Return all that `resume` needs, with the generators as they are now."""
        # A training step may have changed a tensor in place, and then it says nothing about the loader.
        digests = [_digest(each) if version_of(each) == version else None for each, version in self._latest]
        now = self._capture()
        now.pop(_VARIABLES, None)
        # If the sampler draws as it goes, the fetches in which it made the last batches must be replayed too.
        reloaded = _RELOADED + (self.workers.read_ahead if self._at_latest_draws else 0)

        def trimmed(states: randomness.States) -> randomness.States:
            return states | {_SETTINGS: self._settings.worth_saving(states.get(_SETTINGS, {}))}

        return {
            "epoch": self.epoch,
            "fetched": self.fetched,
            "started_workers": self.workers.started,
            "workers": self.workers.state(self.fetched - reloaded),
            "settings_of_workers": trimmed(self._at_workers_start)[_SETTINGS],
            "at_iter": trimmed(self._at_iter),
            "at_first_fetch": trimmed(self._at_first_fetch),
            "at_latest_fetches": list(map(trimmed, self._at_latest_fetches)),
            "at_latest_draws": list(self._at_latest_draws),
            "digests": digests,
            "now": trimmed(now),
            "device": randomness.capture_device(),
        }

    def resume(
        self,
        saved: Mapping[str, Any],
        loaders: Sequence[Any],
        begin: Callable[[], Callable[[], Any]],
        worst: Callable[[Match], Match],
        rewind_data: Callable[[], object] = lambda: None,
    ) -> Match:
        """Replay the saved epoch, and restore the generators.

        `begin` makes a new iterator and returns its `__next__`. Making one may be a collective, so `worst`
        must give all the ranks the worst of their matches. It may also shuffle a sampler's list in place,
        which `rewind_data` must undo.
        """
        self.epoch = saved["epoch"]
        self._at_workers_start = {_SETTINGS: saved.get("settings_of_workers", {})}
        if worst(Match.DIFFERENT if _needs_a_first_batch(saved, loaders) else Match.EXACT):
            self._settings.write(self._at_workers_start[_SETTINGS], loaders)
            self._settings.read(loaders)
            begin()()
            self._settings.note_fetch(loaders)
            rewind_data()
        is_indexed = len(loaders) == 1 and not isinstance(getattr(loaders[0], "dataset", 0), IterableDataset)
        place = Place(*saved.get("workers", {}).get("place", [max(0, saved["fetched"] - _RELOADED)]))
        can_skip = is_indexed and isinstance(loaders[0], DataLoader) and any(saved["digests"])
        match = Match.DIFFERENT
        if worst(Match.EXACT if place.number and can_skip else Match.DIFFERENT) is Match.EXACT:
            match = worst(self._replay(saved, loaders, begin, place))
            if match is not Match.EXACT:
                rewind_data()
        if match is not Match.EXACT:
            match = worst(self._replay(saved, loaders, begin, Place()))
        self.restore_generators(saved)
        return match

    def beginning(self) -> tuple[randomness.States, randomness.States]:
        """Return the states that fix the epoch's order."""
        return self._at_iter, self._at_first_fetch

    def begin_as(self, beginning: Sequence[randomness.States], begin: Callable[[], Any]) -> Any:
        """Return a new iterator, whose first batch must be fetched before anything else draws a number."""
        self._restore(beginning[0], with_settings=False)
        self._rewind(self._loaders)
        iterator = begin()
        self._restore(beginning[1], with_settings=False)
        return iterator

    def restore_generators(self, saved: Mapping[str, Any]) -> None:
        self._restore(saved["now"])
        randomness.restore_device(saved["device"])

    def _capture(self) -> randomness.States:
        states = randomness.capture(self._generators) | {_SETTINGS: self._settings.read(self._loaders)}
        return states | {_VARIABLES: self.variables.read()} if self.variables else states

    def _restore(self, states: randomness.States, *, with_settings: bool = True) -> None:
        randomness.restore(states, self._generators)
        if self.variables and _VARIABLES in states:
            self.variables.write(states[_VARIABLES])
        if with_settings and _SETTINGS in states:
            self._settings.write(states[_SETTINGS], self._loaders)

    def _rewind(self, loaders: Sequence[Any]) -> None:
        self._loaders, self._generators = loaders, randomness.generators_of(loaders)
        self._at_iter = self._capture()
        self.workers = Workers(loaders)
        if any(self.workers.started):
            self._at_workers_start = self._at_iter
        self.fetched, self._latest, self._at_latest_draws = 0, [], []
        self._at_latest_fetches.clear()

    def _replay(
        self,
        saved: Mapping[str, Any],
        loaders: Sequence[Any],
        begin: Callable[[], Callable[[], Any]],
        place: Place,
    ) -> Match:
        count, latest, skipped = saved["fetched"], saved["at_latest_fetches"], place.number
        states = dict(enumerate(latest, count - len(latest))) | {skipped: saved["at_first_fetch"]}
        draws = dict(saved.get("at_latest_draws", ()))
        self._loaders, self._generators = loaders, randomness.generators_of(loaders)
        for loader, was_started in with_starts(saved, loaders):
            if was_started:
                loader._iterator = None
        self._restore(saved["at_iter"])
        self._rewind(loaders)
        self.fetched = skipped
        self.workers.rewind_to(saved.get("workers", {}))
        with _skipping(skipped, loaders) as samplers, worker_states.starting_at(place):
            next_batch = begin()
            for number in range(skipped, count):
                if number in states:  # A sampler may have counted the indices that were skipped.
                    self._restore(states[number], with_settings=number != skipped or not skipped)
                elif number in draws:
                    randomness.restore(randomness.capture() | draws[number], self._generators)
                try:
                    self.fetch(next_batch)
                except Exception as error:
                    if not (skipped or isinstance(error, StopIteration)):
                        raise
                    return Match.DIFFERENT  # The data may rely on what the skipped batches would have done.
        if skipped and not any(each.is_used for each in samplers):  # The loader has its own way to indices.
            return Match.DIFFERENT
        self._at_latest_draws = list(draws.items())
        pairs = zip(saved["digests"], self._latest, strict=False)
        compared = [(digest == _digest(tensor), tensor) for digest, (tensor, _) in pairs if digest]
        if all(is_same for is_same, _ in compared):
            return Match.EXACT
        is_telling = any(is_same and _varies_by_sample(tensor) for is_same, tensor in compared)
        return Match.SAME_SAMPLES if is_telling or _has_old_workers(saved, loaders) else Match.DIFFERENT


def _needs_a_first_batch(saved: Mapping[str, Any], loaders: Sequence[Any]) -> bool:
    """An earlier epoch may have started persistent workers, or made a collator's generator.

    A longer replay has made the generator before it reaches the batches that matter.
    """
    if any(each._iterator is None and not was_started for each, was_started in with_starts(saved, loaders)):
        return True
    is_short = saved["epoch"] > 0 and saved["fetched"] <= FETCHES_KEPT
    return is_short and randomness.lacks_any(saved["at_iter"], randomness.generators_of(loaders))


def _has_old_workers(saved: Mapping[str, Any], loaders: Sequence[Any]) -> bool:
    """No replay brings back what earlier epochs have left in them unseen, and it may fill a batch."""
    return not all(was_started for _, was_started in with_starts(saved, loaders))


class _Skipping:
    """A sampler that leaves out the beginning of its first epoch."""

    def __init__(self, sampler: Any, count: int) -> None:
        self._sampler, self.count, self.is_used = sampler, count, False

    def __iter__(self) -> Iterator[Any]:
        self.is_used = True
        return islice(self._sampler, self.count, None)

    def __len__(self) -> int:
        return len(self._sampler)


@contextmanager
def _skipping(count: int, loaders: Sequence[Any]) -> Iterator[list[_Skipping]]:
    """Make the DataLoader iterators that begin in this block skip so many batches of indices."""
    original, made = DataLoader._index_sampler, []

    def index_sampler(loader: Any) -> _Skipping:
        made.append(_Skipping(original.fget(loader), count))
        return made[-1]

    if count:
        DataLoader._index_sampler = property(index_sampler)
        for each in persistent(loaders):
            if each._iterator is not None:  # It is used again, and has taken its sampler already.
                made.append(_Skipping(each._iterator._index_sampler, count))
                each._iterator._index_sampler = made[-1]
    try:
        yield made
    finally:
        DataLoader._index_sampler = original
        for sampler in made:
            sampler.count = 0  # Persistent workers keep their sampler for later epochs.


def tensors_in(batch: Any) -> Iterator[Any]:
    if isinstance(batch, torch.Tensor):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for each in islice(batch.values() if isinstance(batch, Mapping) else batch, _TENSORS_MAX):
            yield from tensors_in(each)


def version_of(tensor: Any) -> int:
    """Count the writes to it, even those that have left its values as they were."""
    return 0 if tensor.is_inference() else int(tensor._version)


def _digest(tensor: Any) -> str | None:
    if tensor.layout != torch.strided or tensor.is_nested or type(tensor) is not torch.Tensor:
        return None
    flat = tensor.detach().reshape(-1)[: _BYTES_MAX // tensor.element_size()]
    data = bytearray(flat.numel() * flat.element_size())
    if data:
        torch.frombuffer(data, dtype=flat.dtype).copy_(flat)
    return hashlib.sha256(data).hexdigest()


def _varies_by_sample(tensor: Any) -> bool:
    return bool(tensor.dim() and len(tensor) > 1 and (tensor != tensor[:1]).any())
