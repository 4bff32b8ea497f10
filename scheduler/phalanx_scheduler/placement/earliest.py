"""For a gang that needs particular nodes: how far down a list must one go before it fits?"""

import itertools
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def earliest(nodes: Iterable[str], least: int, attempt: Callable[[list[str]], T | None]) -> T | None:
    """What `attempt` makes of the shortest beginning of the list for which it succeeds."""
    left, seen = iter(nodes), list[str]()
    found, too_few = None, least - 1
    while found is None:
        too_few = max(too_few, len(seen))
        seen += itertools.islice(left, max(least, len(seen)))
        if len(seen) <= too_few:
            return None
        found = attempt(seen)
    enough = len(seen)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        if (shorter := attempt(seen[:middle])) is None:
            too_few = middle
        else:
            found, enough = shorter, middle
    return found
