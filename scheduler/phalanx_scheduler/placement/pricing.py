"""Putting a price on a placement, and saying which of two a job would rather have."""

import math

from phalanx_proto.records import record
from phalanx_scheduler.cost.checkpointing import daly_interval_s, expected_loss_s
from phalanx_scheduler.model.quotes import Quote

# Prices this close are equal. The model cannot tell them apart, and then the tighter packing is worth more.
TOLERANCE = 0.002
RESTART_S = 10.0  # Besides the start-up that a job has been seen to need.


@record
class Goal:
    """Keep to the budget, then meet the deadline, then save time or cost, and then the other."""

    saves_cost: bool = False
    deadline_s: float = math.inf  # From now.
    budget: float = math.inf

    def prefers(self, one: Quote, other: Quote) -> bool:
        for mine, theirs in zip(self._figures(one), self._figures(other), strict=True):
            if not math.isclose(mine, theirs, rel_tol=TOLERANCE):
                return mine < theirs
        return False

    def _figures(self, quote: Quote) -> tuple[float, ...]:
        total_s, cost = quote.total_s, quote.cost
        over, late = (cost if cost > self.budget else 0.0), (total_s if total_s > self.deadline_s else 0.0)
        return (over, late, cost, total_s) if self.saves_cost else (over, late, total_s, cost)


@record
class Stakes:
    """What a failure and an hour cost one job on one pool."""

    save_s: float
    restart_s: float
    interval_s: float | None  # Between saves, if it keeps its own.
    per_hour: float | None  # For all its devices.

    def loss_s(self, work_s: float, failures_per_s: float) -> float:
        interval_s = self.interval_s or daly_interval_s(self.save_s, 1 / failures_per_s)
        return expected_loss_s(work_s, failures_per_s, self.save_s, self.restart_s, interval_s)

    def cost(self, held_s: float) -> float | None:
        return None if self.per_hour is None else self.per_hour * held_s / 3600
