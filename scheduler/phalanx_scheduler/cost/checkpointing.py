"""This module says how often to save. Too often wastes time on saves, and too seldom on lost work."""

import math
from dataclasses import dataclass

# In its first hour a job meets mostly the mistakes that show at once, which say little of the rest.
YOUNG_S = 3600.0
# Past that hour, jobs in Argonne's ThetaGPU log failed or were killed early once in seven times their age.
USUAL_MTBF_AGES = 7.0
USUAL_WEIGHT = 3.0  # That figure counts for this many mishaps in a user's record.
EXPOSURE_KEPT = 1000.0  # A record covers about this much, which is 300 jobs of a day.


@dataclass(slots=True)
class Mishaps:
    """This is the record of how often one user's jobs crash or are cancelled, once they are no longer young.

    The hazard is taken to be `rate` divided by the job's age. So a job's exposure is the logarithm of the
    factor by which it has aged.
    """

    count: float = USUAL_WEIGHT
    exposure: float = USUAL_WEIGHT * USUAL_MTBF_AGES

    @property
    def rate(self) -> float:
        return max(self.count, 1.0) / self.exposure

    def add(self, from_age_s: float, to_age_s: float, *, is_mishap: bool) -> None:
        self.count += is_mishap
        self.exposure += math.log(to_age_s / max(from_age_s, YOUNG_S))
        if self.exposure > EXPOSURE_KEPT:
            self.count, self.exposure = self.count * EXPOSURE_KEPT / self.exposure, EXPOSURE_KEPT


def daly_interval_s(save_s: float, mtbf_s: float) -> float:
    """Return the best computing time between checkpoints, by Daly's higher-order estimate.

    `save_s` is how long one save blocks training, and `mtbf_s` is for the job as a whole.
    """
    if save_s >= 2 * mtbf_s:
        return mtbf_s
    ratio = save_s / (2 * mtbf_s)
    return math.sqrt(2 * save_s * mtbf_s) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - save_s


def failures_per_s(failures: int, observed_s: float, usual_mtbf_s: float) -> float:
    """Return a node's failure rate, which starts as one failure in the usual time and learns from there."""
    return (1 + failures) / (usual_mtbf_s + max(0.0, observed_s))


def expected_loss_s(work_s: float, rate: float, save_s: float, restart_s: float, interval_s: float) -> float:
    """Return the time lost to saves, lost work and restarts, at `rate` failures a second (Daly, 2006)."""
    if work_s <= 0:
        return 0.0
    if interval_s >= work_s:
        interval_s, save_s = work_s, 0.0
    tries_s = math.exp(min(rate * restart_s, 50)) * math.expm1(min(rate * (interval_s + save_s), 50)) / rate
    return max(0.0, work_s / interval_s * tries_s - work_s)
