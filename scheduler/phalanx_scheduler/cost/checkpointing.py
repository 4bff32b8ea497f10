"""How often to save: too often wastes time saving, too seldom wastes it redoing lost work."""

import math


def daly_interval_s(save_s: float, mtbf_s: float) -> float:
    """The best computing time between checkpoints, by Daly's higher-order estimate.

    `save_s` is how long one save blocks training, and `mtbf_s` is for the job as a whole.
    """
    if save_s >= 2 * mtbf_s:
        return mtbf_s
    ratio = save_s / (2 * mtbf_s)
    return math.sqrt(2 * save_s * mtbf_s) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - save_s


def failures_per_s(failures: int, observed_s: float, usual_mtbf_s: float) -> float:
    """One node's failure rate. It starts as one failure in the usual time, and learns from there."""
    return (1 + failures) / (usual_mtbf_s + max(0.0, observed_s))


def expected_loss_s(work_s: float, rate: float, save_s: float, restart_s: float, interval_s: float) -> float:
    """To saves, lost work and restarts, when failures come at random, `rate` times a second (Daly, 2006)."""
    if work_s <= 0:
        return 0.0
    if interval_s >= work_s:
        interval_s, save_s = work_s, 0.0
    tries_s = math.exp(min(rate * restart_s, 50)) * math.expm1(min(rate * (interval_s + save_s), 50)) / rate
    return max(0.0, work_s / interval_s * tries_s - work_s)
