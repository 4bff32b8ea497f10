"""Keeps the random numbers in step when a restart starts a loader's persistent workers again.

A loader draws a seed for them only once, so a validation loader would draw one more in each attempt. The
new workers also take the old ones' random state, before the loader's next pass.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from .. import randomness, worker_states
from ..worker_states import States

_used = WeakIdKeyDictionary()  # Each loader has the facts by which another attempt knows it.
_starts, _expected = Counter[object](), Counter[object]()
_passed = WeakIdKeyDictionary()  # Training has begun a pass over these, and we have not only started them.
_owed: dict[object, list[States]] = {}  # Loaders with the same facts take turns, the longest unused first.


def begin_run() -> None:
    for each in (_used, _starts, _expected, _passed, _owed):
        each.clear()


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


def states(other_than: Iterable[object]) -> dict[object, list[States]]:
    """Return those of the workers that wait for a pass, leaving out the loaders that a replay brings back."""
    left_out, found = set(map(id, other_than)), dict[object, list[States]]()
    for loader, facts in _passed.items():
        with suppress(Exception):  # A worker may have died, and the script need not use its loader again.
            if id(loader) not in left_out:
                found.setdefault(facts, []).append(worker_states.at_rest(loader._iterator))
    return {facts: _owed.get(facts, []) + found.get(facts, []) for facts in found | _owed}


def expect(saved: Counter[object], their_states: Mapping[object, list[States]]) -> None:
    _expected.update(saved - Counter(_used.values()))
    _owed.update({facts: list(each) for facts, each in their_states.items()})


def expect_none() -> None:
    _expected.clear()


def before_iter(loader: Any, facts: object, begin: Callable[[], object]) -> None:
    _used[loader] = facts
    if loader._iterator is None:
        _starts[facts] += 1
        if _expected[facts] > 0:
            _expected[facts] -= 1
            start(loader, begin)
    if not _passed.pop(loader, None) and have_started(loader) and _owed.get(facts):
        worker_states.hand_over(loader._iterator, _owed[facts].pop(0))
    _passed[loader] = facts
