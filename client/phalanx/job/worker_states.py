"""The random state of a DataLoader's workers, which lives in other processes.

A worker stamps the number of each batch that it sends with the state that the batch has left it in, and the
iterator logs the stamps. A resumed loader hands those states to its new workers. So they need not load the
epoch's earlier batches to draw the same numbers, and persistent ones go on where the old ones were.
"""

import fcntl
import os
import pickle
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from inspect import signature
from itertools import islice
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.utils.data._utils import worker as _torchs
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter as _Iterator

from . import randomness
from .loader_settings import LoaderSettings, is_plain

_LOG = "_phalanx_worker_log"
_OBJECTS_MAX, _MEMBERS_MAX = 1_000, 32  # These bound the search for a data set's own generators.
_STAMP_BYTES, _PIPE_BYTES_MAX = 16 << 10, 1 << 20
_ROUNDS_SPARE = 8  # A log reaches back so many batches of each worker, besides those that are read ahead.
_BATCH_WAIT_S = 2.0  # A stream may never send the batch that it was asked for.

_worker_loop, _reset, _get_data = _torchs._worker_loop, _Iterator._reset, _Iterator._get_data

# There is one for each worker. It is empty if the worker has not told its state.
States = list[bytes]
_Found = dict[str, tuple[dict[str, Any], str]]  # Each path leads to an object's attributes, and one's name.


class Place(NamedTuple):
    """A replay begins with this batch. Each worker takes its state, if known, once it has loaded one batch.

    That batch goes unused, and makes any generator that the data set does not have from the start.
    """

    number: int = 0
    states: Sequence[bytes] = ()


class Log:
    """What an iterator's workers have told it in one epoch, which it began at the batch `first`."""

    def __init__(self, latest: Sequence[bytes], first: int = 0, prefetch_factor: int = 0) -> None:
        self.latest, self._first = list(latest), first
        self._span = len(latest) * (2 * prefetch_factor + _ROUNDS_SPARE)
        self._after: dict[int, bytes] = {}
        self.unclaimed: deque[Any] = deque()  # These replies were taken before the iterator wanted them.
        self.reader: int | None = None  # This thread has asked for a reply since `at_rest` last did.

    def hear(self, stamp: "_Stamp") -> None:
        number = self._first + stamp
        self.latest[stamp.worker] = self._after[number] = stamp.state
        self._after.pop(number - self._span, None)

    def place_by(self, number: int) -> Place:
        """Return the last place from which a replay has this batch right, and each worker has its own."""
        count = len(self.latest)
        first = max(0, number // count - 1) * count
        states = [self._after.get(each, b"") for each in range(first, first + count)]
        return Place(first, states if first and all(states) else ())


class _ThisThread(threading.local):
    heard: Log | None = None
    start = Place()


_this_thread = _ThisThread()


def install() -> None:
    """Another version of PyTorch may call its workers otherwise, and is then left alone."""
    is_known = {"index_queue", "data_queue", "collate_fn"} <= signature(_worker_loop).parameters.keys()
    if is_known and _Iterator._reset is _reset:
        _torchs._worker_loop, _Iterator._reset, _Iterator._get_data = _serve, _begin_epoch, _hear


def take_heard() -> Log | None:
    """Return the log of the workers from which this thread has last had a batch, and forget it."""
    log, _this_thread.heard = _this_thread.heard, None
    return log


def latest_of(iterator: object) -> States:
    """The list goes on changing until the iterator has begun its next epoch."""
    log = _log_of(iterator)
    return log.latest if log else []


def at_rest(iterator: Any) -> States:
    """Return the states that its next epoch will begin with, if it is not drawn from again before that.

    The workers of an epoch that was cut short go on to load what they had been asked for.
    """
    if (log := _log_of(iterator)) and log.reader == threading.get_ident():
        log.reader = None
        asked = [task for task in iterator._task_info.values() if len(task) == 1]
        for _ in range(sum(iterator._workers_status[worker] for (worker,) in asked) - len(log.unclaimed)):
            has_come, reply = iterator._try_get_data(_BATCH_WAIT_S)
            if not has_come:
                break
            log.unclaimed.append(reply)
            if isinstance(reply[0], _Stamp):
                log.hear(reply[0])
    return list(latest_of(iterator))


def hand_over(iterator: Any, states: Sequence[bytes], *, after_a_batch: bool = False) -> None:
    """Its workers first load what they have been asked for so far."""
    if _log_of(iterator) and len(states) == iterator._num_workers:
        for queue, state in zip(iterator._index_queues, states, strict=True):
            queue.put(_Handed(state, after_a_batch))


@contextmanager
def starting_at(place: Place) -> Iterator[None]:
    """The iterators that begin an epoch in this block have skipped to this place."""
    _this_thread.start = place
    try:
        yield
    finally:
        _this_thread.start = Place()


def _log_of(iterator: object) -> Log | None:
    return getattr(iterator, "__dict__", {}).get(_LOG)


def _begin_epoch(iterator: Any, loader: Any, first_iter: bool = False) -> None:
    if first_iter and _torchs._worker_loop is _serve:
        vars(iterator)[_LOG] = Log([b""] * iterator._num_workers)
        _make_room(iterator)
    hand_over(iterator, _this_thread.start.states, after_a_batch=True)
    _reset(iterator, loader, first_iter)  # It hears the last epoch's unused batches, and drops them.
    if old := _log_of(iterator):
        vars(iterator)[_LOG] = Log(old.latest, _this_thread.start.number, iterator._prefetch_factor)


def _make_room(iterator: Any) -> None:
    """The stamps must not fill the replies' pipe, as a worker cannot exit while it waits to write there."""
    size = _STAMP_BYTES * (iterator._prefetch_factor * iterator._num_workers + 4)
    with suppress(OSError, AttributeError):
        fcntl.fcntl(iterator._worker_result_queue._reader, fcntl.F_SETPIPE_SZ, min(size, _PIPE_BYTES_MAX))


def _hear(iterator: Any) -> Any:
    if not (log := _log_of(iterator)):
        return _get_data(iterator)
    log.reader = threading.get_ident()
    reply = log.unclaimed.popleft() if log.unclaimed else _get_data(iterator)
    if isinstance(reply[0], _Stamp):
        log.hear(reply[0])
        _this_thread.heard = log
    return reply


# The rest runs in a worker.


class _Stamp(int):
    """PyTorch takes it for the batch's number."""

    worker: int
    state: bytes


class _Handed(NamedTuple):
    state: bytes
    after_a_batch: bool


def _serve(*arguments: Any) -> None:
    call = signature(_worker_loop).bind(*arguments)
    named, state = call.arguments, _OwnState(call.arguments["collate_fn"])
    named["index_queue"] = _Orders(named["index_queue"], state)
    named["data_queue"] = _Replies(named["data_queue"], state)
    parent = os.getppid()
    _worker_loop(*call.args)
    if os.getppid() != parent:  # Nobody will read the replies that are still to be written.
        named["data_queue"].cancel_join_thread()


class _Queue:
    def __init__(self, queue: Any, state: "_OwnState") -> None:
        self._queue, self._state = queue, state

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)


class _Orders(_Queue):
    def get(self, timeout: float) -> Any:
        while isinstance(order := self._queue.get(timeout=timeout), _Handed):
            self._state.handed = order.state
            if not order.after_a_batch:
                self._state.take_handed()
        return order


class _Replies(_Queue):
    def put(self, reply: tuple[Any, Any]) -> None:
        with suppress(Exception):  # The data set may be any library's, and the script must not fail over it.
            if isinstance(reply[0], int):
                self._state.take_handed()
                stamp = _Stamp(reply[0])
                stamp.worker, stamp.state = _torchs.get_worker_info().id, self._state.read()
                reply = stamp, reply[1]
        self._queue.put(reply)


class _OwnState:
    """These are the global generators, those in the worker's objects, and the settings that it changes."""

    def __init__(self, collate: object) -> None:
        self._collate, self._settings = collate, LoaderSettings()
        self._found: _Found | None = None
        self.handed = b""

    def read(self) -> bytes:
        """The first call is after a batch, so what is made on first use, such as a handle, is no change."""
        if self._found is None:
            self._found = _search(self._loader())
        values = self._settings.read([self._loader()])
        epochs = {key: each for key, each in values.items() if "epoch" in key[1]}
        # The queue's own pickling would put each tensor in shared memory.
        states = randomness.capture(_generators(self._found))
        return pickle.dumps((states, {**epochs, **self._settings.worth_saving(values)}))

    def take_handed(self) -> None:
        state, self.handed = self.handed, b""
        if state:
            with suppress(Exception):  # The replay's check then finds that the batches differ.
                (states, values), loader = pickle.loads(state), self._loader()
                self._settings.write(values, [loader])
                randomness.restore(states, _generators(_search(loader)))

    def _loader(self) -> object:
        """It has those parts of the loader that a worker has."""
        collate = self._collate.__self__ if type(self._collate) is MethodType else self._collate
        return SimpleNamespace(dataset=_torchs.get_worker_info().dataset, collate_fn=collate)


def _generators(found: _Found) -> randomness.Generators:
    values = {path: members.get(name) for path, (members, name) in found.items()}
    return {path: each for path, each in values.items() if randomness.is_generator(each)}


def _search(loader: object) -> _Found:
    """Find the generators in the objects nearest to it, and in their classes and modules."""
    found, objects, seen = {}, [("", loader)], {id(torch.default_generator)}
    for path, owner in islice(objects, _OBJECTS_MAX):
        members, is_shallow = _members(owner), issubclass(type(owner), type | ModuleType)
        for name, each in {**({} if is_shallow else _named_by(owner)), **members}.items():
            if id(each) in seen or is_plain(each):
                continue
            if randomness.is_generator(each):
                seen.add(id(each))
                found[f"{path}.{name}"] = members, name
            elif not is_shallow:
                seen.add(id(each))
                objects.append((f"{path}.{name}", each))
    return found


def _members(owner: Any) -> Any:
    if type(owner) in (list, tuple):
        return dict(enumerate(owner[:_MEMBERS_MAX]))
    if type(owner) is dict:
        return dict(enumerate(islice(owner.values(), _MEMBERS_MAX)))
    if type(owner) is CellType:
        with suppress(ValueError):  # It may be empty.
            return {0: owner.cell_contents}
    return vars(owner) if type(owner).__dictoffset__ else {}


def _named_by(owner: Any) -> dict[str, object]:
    """Return what it leads to besides its members."""
    kind = type(owner)
    if kind is MethodType:
        return {"self": owner.__self__}
    if kind is partial:
        return {"parts": (owner.func, owner.args, owner.keywords)}
    if kind is FunctionType:
        module = sys.modules.get(owner.__module__)
        return {"cells": owner.__closure__, "defaults": owner.__defaults__, "module": module}
    return {"class": kind, "module": sys.modules.get(kind.__module__)}
