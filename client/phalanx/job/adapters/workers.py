"""Has a loader's persistent workers go on as before when a restart starts them again, as for validation.

A loader draws a seed for them only once, so it would draw one more in each attempt. They keep the settings
and variables that they were forked with, whatever a callback changes later. And they have a random state.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from .. import randomness, worker_states
from ..loader_settings import LoaderSettings
from .patching import warn
from .replayed import Replayed

Saved = Mapping[str, Any]  # This describes one loader's workers.

_used = WeakIdKeyDictionary()  # Each loader has the facts by which another attempt knows it.
_starts, _expected = Counter[object](), Counter[object]()
_passed = WeakIdKeyDictionary()  # Training has begun a pass over these, and we have not only started them.
_forks = WeakIdKeyDictionary()  # Each loader has the moment at which its workers started.
_owed: dict[object, list[Saved]] = {}  # Among those with the same facts, the longest unused comes first.
_variables: weakref.WeakSet[Replayed] = weakref.WeakSet()  # It holds the run's variables while the run lasts.


class _Fork:
    def __init__(self, loader: Any) -> None:
        self._settings = LoaderSettings()
        self._values = self._settings.read(_copied_parts(loader))
        self._variables = next((each.changes() for each in _variables), None)

    def state(self, loader: Any) -> Saved:
        now = self._settings.read(_copied_parts(loader))
        return {
            "now": now,
            "older": {key: each for key, each in self._values.items() if each != now.get(key)},
            "variables": self._variables,
            "is_outdated": self._settings.has_replacements,
        }


def begin_run(variables: Replayed) -> None:
    for each in (_used, _starts, _expected, _passed, _owed, _variables):
        each.clear()
    _variables.add(variables)


def have_started(loader: Any) -> bool:
    return getattr(loader, "__dict__", {}).get("_iterator") is not None


def start(loader: Any, begin: Callable[[], object] | None = None) -> None:
    """Start its workers without drawing a number."""
    with randomness.left_unchanged(randomness.generators_of([loader])):
        (begin or loader.__iter__)()
    _passed.pop(loader, None)


def started(other_than: Iterable[object]) -> Counter[object]:
    """Count the loaders whose workers have started, leaving out those that are made anew."""
    left_out = set(map(id, other_than))
    alive = Counter(facts for loader, facts in _used.items() if id(loader) not in left_out)
    return Counter({facts: count for facts, count in alive.items() if _starts[facts] <= count}) + _expected


def states(other_than: Iterable[object]) -> dict[object, list[Saved]]:
    """Describe the workers that wait for a pass, leaving out the loaders that a replay brings back."""
    left_out, found = set(map(id, other_than)), dict[object, list[Saved]]()
    for loader, facts in _passed.items():
        with suppress(Exception):  # A worker may have died, and the script need not use its loader again.
            if id(loader) not in left_out:
                saved = {**_forks[loader].state(loader), "states": worker_states.at_rest(loader._iterator)}
                found.setdefault(facts, []).append(saved)
    return {facts: _owed.get(facts, []) + found.get(facts, []) for facts in found | _owed}


def expect(saved: Counter[object], their_states: Mapping[object, list[Saved]]) -> None:
    _expected.update(saved - Counter(_used.values()))
    _owed.update({facts: list(each) for facts, each in their_states.items()})


def expect_none() -> None:
    _expected.clear()


def before_iter(loader: Any, facts: object, begin: Callable[[], object]) -> None:
    _used[loader] = facts
    is_resumed = not _passed.pop(loader, None) and (have_started(loader) or _expected[facts] > 0)
    saved = _take_closest(_owed[facts], loader) if is_resumed and _owed.get(facts) else None
    if loader._iterator is None:
        _starts[facts] += 1
        with _as_at_fork(loader, saved) if saved else nullcontext():
            _forks[loader] = _Fork(loader)
            if _expected[facts] > 0:
                _expected[facts] -= 1
                start(loader, begin)
    if saved:
        worker_states.hand_over(loader._iterator, saved["states"])
    _passed[loader] = facts


def _take_closest(owed: list[Saved], loader: Any) -> Saved:
    settings = LoaderSettings().read(_copied_parts(loader)).items()
    likeness = [len(settings & each["now"].items()) for each in owed]
    return owed.pop(likeness.index(max(likeness)))


@contextmanager
def _as_at_fork(loader: Any, saved: Saved) -> Iterator[None]:
    if saved["is_outdated"]:
        warn(
            "gave a loader's new persistent workers its data as it is now, and the old ones had an older copy"
        )
    settings, parts = LoaderSettings(), _copied_parts(loader)
    now = settings.read(parts)
    older = {key: each for key, each in saved["older"].items() if key in now and each != now[key]}
    variables = None if saved["variables"] is None else next(iter(_variables), None)
    with variables.for_a_while(variables.generators() | saved["variables"]) if variables else nullcontext():
        settings.write(older, parts)
        try:
            yield
        finally:
            settings.write({key: now[key] for key in older}, parts)


def _copied_parts(loader: Any) -> list[Any]:
    """A sampler is not among them, as it runs in the script's own process."""
    return [loader.dataset, loader.collate_fn]
