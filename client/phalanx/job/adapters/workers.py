"""Keeps the random numbers in step when a restart starts a loader's persistent workers again.

A loader draws a seed for them only once, so a validation loader would draw one more in each attempt.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from .. import randomness

_used = WeakIdKeyDictionary()  # Each loader has the facts by which another attempt knows it.
_starts, _expected = Counter[object](), Counter[object]()


def begin_run() -> None:
    for each in (_used, _starts, _expected):
        each.clear()


def have_started(loader: Any) -> bool:
    return getattr(loader, "__dict__", {}).get("_iterator") is not None


def start(loader: Any, begin: Callable[[], object] | None = None) -> None:
    """Start its workers without drawing a number."""
    with randomness.left_unchanged(randomness.generators_of([loader])):
        (begin or loader.__iter__)()


def started(other_than: Iterable[object]) -> Counter[object]:
    """Count the loaders whose workers have started, leaving out those that are made anew."""
    left_out = set(map(id, other_than))
    alive = Counter(facts for loader, facts in _used.items() if id(loader) not in left_out)
    return Counter({facts: count for facts, count in alive.items() if _starts[facts] <= count}) + _expected


def expect(saved: Counter[object]) -> None:
    _expected.update(saved - Counter(_used.values()))


def expect_none() -> None:
    _expected.clear()


def before_iter(loader: Any, facts: object, begin: Callable[[], object]) -> None:
    _used[loader] = facts
    if loader._iterator is not None:
        return
    _starts[facts] += 1
    if _expected[facts] > 0:
        _expected[facts] -= 1
        start(loader, begin)
