"""Whether a quantity that was sampled at even intervals has stopped growing."""

import statistics
from collections.abc import Sequence


def levels(samples: Sequence[float]) -> tuple[float, float]:
    """The medians of its second quarter and of its last. The first is for caches and pools to fill."""
    quarter = len(samples) // 4
    if not quarter:
        raise SystemExit(f"{len(samples)} samples are too few to judge; run it for longer")
    return statistics.median(samples[quarter : 2 * quarter]), statistics.median(samples[-quarter:])
