"""An attempt starts up, and then computes and saves in turn until its work is over.

Nothing happens step by step: `advance` works out in one go what a stretch of time has brought.
"""

import math
from dataclasses import dataclass

ROUNDING_S = 1e-3


@dataclass(slots=True)
class Training:
    """Work is in seconds on a good placement. All else is in seconds of the clock."""

    work: float
    saved: float
    slowdown: float
    save_s: float  # A save blocks for this long.
    interval_s: float
    at: float  # The fields below are as of this time.
    ready_at: float  # The start-up ends at this time.

    landing_s: float = 0.0  # A save then goes on in the background for this long.
    first_interval_s: float = math.inf  # The first save may come sooner than the rest.
    warm_up_s: float = 0.0  # The first snapshots block for this long in all, once the start-up is over.
    snapshot_share: float = 0.0  # Later ones take this share of the computing time.
    unsaved_s: float = 0.0  # The attempt has computed for this long since its last save.
    save_left_s: float | None = None
    is_asked: bool = False
    saves: int = 0
    saved_at: float = 0.0
    saved_before: float = 0.0  # This much had been saved before the latest save.
    saving_s: float = 0.0
    saving_before_stop_s: float = math.inf  # This much of `saving_s` came before any order to stop.
    computing_s: float = 0.0
    copying_s: float = 0.0  # Snapshots have taken this much of `computing_s`.

    @property
    def pace(self) -> float:
        """Return the computing time that a second of work takes."""
        return self.slowdown / (1 - self.snapshot_share)

    @property
    def snapshots_s(self) -> float:
        """Return for how long snapshots have blocked the attempt."""
        return self.copying_s + min(self.warm_up_s, max(0.0, self.at - self.ready_at))

    def set_snapshot_share(self, share: float) -> None:
        self.unsaved_s *= (1 - self.snapshot_share) / (1 - share)  # The work that is done stays the same.
        self.snapshot_share = share

    @property
    def done(self) -> float:
        return self.saved + self.unsaved_s / self.pace

    @property
    def lands_at(self) -> float:
        """Return when the latest save is on disk."""
        return self.saved_at + self.landing_s

    def landed(self, now: float) -> tuple[int, float, float]:
        """Return how many saves are on disk, the work that the last of them holds, and when it got there."""
        if now >= self.lands_at - ROUNDING_S:
            return self.saves, self.saved, min(now, self.lands_at)
        return self.saves - 1, self.saved_before, self.lands_at - self.interval_s - self.save_s

    def save_for_stop(self) -> None:
        """Begin a save after which the attempt computes no more, so that all of it blocks."""
        self.saving_before_stop_s = self.saving_s
        if self.save_left_s is None:
            self.is_asked = True
            self.save_s += self.landing_s + max(0.0, self.lands_at - self.at)  # It waits for the one before.
        else:
            self.save_left_s += self.landing_s
        self.landing_s = 0.0

    @property
    def ends_at(self) -> float:
        begins_at, left_s = self._computes_from, self._left_s
        if self.save_left_s is not None:
            return (
                begins_at + self.save_left_s + left_s + self._saves_in(left_s, self.interval_s) * self.save_s
            )
        return begins_at + left_s + self._saves_in(left_s, self._until_save_s) * self.save_s

    @property
    def next_saved_at(self) -> float:
        """Return when the next save will be complete, or infinity if the work is over first."""
        begins_at = self._computes_from
        if self.save_left_s is not None:
            return begins_at + self.save_left_s
        wait_s = self._until_save_s
        return begins_at + wait_s + self.save_s if wait_s < self._left_s else math.inf

    def advance(self, now: float) -> None:
        now = min(now, self.ends_at)
        if (saved_at := self.next_saved_at) <= now:
            self._compute(0.0 if self.save_left_s is not None else self._until_save_s)
            self._saved(saved_at, 1, self.save_s if self.save_left_s is None else self.save_left_s)
            period_s = self.interval_s + self.save_s
            if more := min(int((now - saved_at) // period_s), self._saves_in(self._left_s, self.interval_s)):
                self._compute(more * self.interval_s)
                self._saved(saved_at + more * period_s, more, more * self.save_s)
        passed_s, self.at = max(0.0, now - self._computes_from), max(self.at, now)
        if self.save_left_s is None:
            self._compute(computed_s := min(passed_s, self._until_save_s, self._left_s))
            passed_s -= computed_s
            if passed_s > 0 and self._left_s > ROUNDING_S:
                self.save_left_s = self.save_s
        if self.save_left_s is not None:
            self.save_left_s -= passed_s
            self.saving_s += passed_s

    @property
    def _computes_from(self) -> float:
        return max(self.at, self.ready_at + self.warm_up_s)

    @property
    def _left_s(self) -> float:
        return max(0.0, (self.work - self.saved) * self.pace - self.unsaved_s)

    @property
    def _until_save_s(self) -> float:
        interval_s = self.interval_s if self.saves else min(self.interval_s, self.first_interval_s)
        return 0.0 if self.is_asked else max(0.0, interval_s - self.unsaved_s)

    def _saves_in(self, computing_s: float, first_s: float) -> int:
        return math.ceil((computing_s - first_s) / self.interval_s) if first_s < computing_s else 0

    def _compute(self, seconds: float) -> None:
        self.unsaved_s += seconds
        self.computing_s += seconds
        self.copying_s += seconds * self.snapshot_share

    def _saved(self, at: float, saves: int, saving_s: float) -> None:
        self.saved_before = self.done - self.unsaved_s / saves / self.pace
        self.saved, self.unsaved_s, self.save_left_s, self.is_asked = self.done, 0.0, None, False
        self.at = self.saved_at = at
        self.saves += saves
        self.saving_s += saving_s
