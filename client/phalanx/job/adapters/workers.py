"""Keeps the random numbers in step when a restart starts a loader's persistent workers again.

A loader draws a seed for them only once, so a validation loader would draw one more in each attempt.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from .. import randomness

_used = WeakIdKeyDictionary()  # Each loader has the facts by which another attempt knows it.
_starts, _expected = Counter[object](), Counter[object]()


def begin_run() -> None:
    for each in (_used, _starts, _expected):
        each.clear()


def started() -> Counter[object]:
    """Count the loaders whose workers have started, leaving out those that the script makes anew."""
    alive = Counter(_used.values())
    return Counter({facts: count for facts, count in alive.items() if _starts[facts] <= count}) + _expected


def expect(saved: Counter[object]) -> None:
    _expected.update(saved - Counter(_used.values()))


def before_iter(loader: Any, facts: object, start: Callable[[], object]) -> None:
    _used[loader] = facts
    if loader._iterator is not None:
        return
    _starts[facts] += 1
    if _expected[facts] > 0:
        _expected[facts] -= 1
        states = randomness.capture(generators := randomness.generators_of([loader]))
        start()
        randomness.restore(states, generators)
