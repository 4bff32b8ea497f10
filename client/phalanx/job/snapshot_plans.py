"""The decisions about snapshots that rank 0 makes for all. There is no I/O here."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

Id = tuple[int, int]  # This is the attempt, and a number that rises with each of its snapshots.

USES_MAX = 2  # A snapshot is passed over once so many attempts have resumed from it and got no further.
# Failure rates are only estimates, so a new attempt takes snapshots at least as often as costs this share of
# its time. The share has halved at this age, and goes on falling.
YOUNG_SHARE, YOUNG_S = 0.004, 600.0
INTERVAL_MIN_S = 1.0
# The first use of each buffer is slow, and says nothing of later ones. So an attempt begins with a few
# snapshots close together, to learn what one costs.
FIRST_AFTER_S, WARM_UP_COUNT, WARM_UP_INTERVAL_S = 1.0, 2, 5.0
# A save to disk takes the place of a snapshot if those are so far apart that its time to land matters little.
REPLACED_FROM_S = 300.0


class Address(NamedTuple):
    node: str
    host: str
    port: int
    domain: str


class Label(NamedTuple):
    id: Id
    step: int
    rank: int
    ranks: int
    size: int

    @classmethod
    def of(cls, fields: Sequence[Any]) -> "Label":
        return cls((fields[0][0], fields[0][1]), *fields[1:])


class Holding(NamedTuple):
    label: Label
    uses: int
    holder: Address


def partners(keepers: Iterable[Address]) -> dict[Address, Address]:
    """Give each keeper another to copy to, in another failure domain as far as that can be."""
    ring = sorted(set(keepers), key=lambda each: (each.domain, each.node))
    largest = max(Counter(each.domain for each in ring).values())
    shift = largest if largest < len(ring) else 1
    return dict(zip(ring, ring[shift:] + ring[:shift], strict=True)) if len(ring) > 1 else {}


def usable(holdings: Iterable[Holding], ranks: int, newer_than: int) -> list[list[list[Holding]]]:
    """Return the snapshots that have a part for every rank, newest first, each as its holdings by rank."""
    by_id: dict[Id, dict[int, list[Holding]]] = {}
    for each in holdings:
        if each.label.ranks == ranks and each.label.step > newer_than:
            by_id.setdefault(each.label.id, {}).setdefault(each.label.rank, []).append(each)
    whole = [
        [parts[rank] for rank in range(ranks)]
        for _, parts in sorted(by_id.items(), reverse=True)
        if len(parts) == ranks
    ]
    # What has crashed twice may be the cause, and an older snapshot would only lead back to it.
    is_suspect = bool(whole) and max(each.uses for part in whole[0] for each in part) >= USES_MAX
    return [] if is_suspect else whole


def interval_s(blocked_s: float, mtbf_s: float | None, age_s: float) -> float:
    """Return the time between the snapshots of an attempt of this age.

    They block so briefly that the first term of Daly's formula is enough.
    """
    young_s = blocked_s / YOUNG_SHARE
    if not mtbf_s:
        return max(INTERVAL_MIN_S, young_s)
    return max(INTERVAL_MIN_S, min(math.sqrt(2 * blocked_s * mtbf_s), young_s * (1 + age_s / YOUNG_S)))
