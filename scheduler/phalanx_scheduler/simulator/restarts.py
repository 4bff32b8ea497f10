"""This module says what survives an attempt, and how soon the next one starts.

Both depend on the job's keepers and warm parents, which are on the nodes where the core has ordered them.
"""

import math
import random
from dataclasses import dataclass

from phalanx_scheduler.core.lifecycle.advice import FALLBACK_SHARE
from phalanx_scheduler.simulator.nodes import Node, Nodes
from phalanx_scheduler.simulator.recording import Recorder
from phalanx_scheduler.simulator.submitting import ReplayedJob
from phalanx_scheduler.simulator.trace import Assumptions
from phalanx_scheduler.simulator.training import Training

COPY_S = 6.0  # A snapshot has reached the partner, and counts, this long after it was taken.


@dataclass(frozen=True, slots=True)
class Cadence:
    """This says when an attempt takes snapshots, once it has taken the first few."""

    every_s: float
    counts_from_saves: bool  # Each save to disk takes the place of a snapshot.

    def share(self, blocks_s: float, save_interval_s: float) -> float:
        """Return the share of the computing time that they take."""
        if not self.counts_from_saves:
            return blocks_s / (blocks_s + self.every_s)
        return (save_interval_s // (blocks_s + self.every_s)) * blocks_s / save_interval_s

    def since_last_s(self, training: Training, margin_s: float = 0.0) -> float:
        """Return the computing time since the newest snapshot that is so old, or else since the start."""
        since_save_s, all_s = training.unsaved_s, training.computing_s
        if not self.counts_from_saves:
            return min(all_s, margin_s + (all_s - margin_s) % self.every_s)
        if since_save_s - margin_s >= self.every_s:
            return margin_s + (since_save_s - margin_s) % self.every_s
        period_s = (training.saved - training.saved_before) * training.pace if training.saves else 0.0
        return since_save_s + period_s % self.every_s if period_s > self.every_s else all_s


class Restarts:
    def __init__(self, nodes: Nodes, recorder: Recorder, assumed: Assumptions) -> None:
        self._nodes, self._recorder, self._assumed = nodes, recorder, assumed
        self._draw = random.Random("snapshots")

    def cadence(self, mtbf_s: float, training: Training) -> Cadence | None:
        """Return the cadence of an attempt that listens, or None if it takes no snapshots.

        The time between them grows with the attempt's age, so this has its mean until the next save.
        """
        assumed, rules = self._assumed, self._assumed.snapshot_rules
        if assumed.cold_restarts or rules is None:
            return None
        taken, ahead_s, last_s = 0, 0.0, 0.0
        while ahead_s < training.interval_s:
            age_s = training.computing_s + ahead_s
            gap_s = max(COPY_S, rules.interval_s(assumed.snapshot_blocks_s, mtbf_s, age_s))
            more = math.ceil((training.interval_s - ahead_s) / gap_s) if gap_s == last_s else 1
            taken, ahead_s, last_s = taken + more, ahead_s + more * gap_s, gap_s
        every_s = ahead_s / taken
        return Cadence(every_s, every_s >= rules.REPLACED_FROM_S)

    def warm_up_s(self, work_s: float) -> float:
        """Return for how long its first snapshots block an attempt that listens, and has this much to do."""
        assumed, rules = self._assumed, self._assumed.snapshot_rules
        if assumed.cold_restarts or rules is None:
            return 0.0
        fitting = math.ceil(max(0.0, work_s - rules.FIRST_AFTER_S) / rules.WARM_UP_INTERVAL_S)
        return min(fitting, rules.WARM_UP_COUNT + 1) * assumed.snapshot_blocks_s

    def stopped(self, replayed: ReplayedJob, training: Training, now: float) -> None:
        """Keep what is on disk. A save that was still going on in the background is lost."""
        saves, saved, _ = training.landed(now)
        if saves:
            replayed.on_disk = saved
        training.saved, replayed.snapshot_nodes = replayed.on_disk, ()

    def crashed(
        self,
        replayed: ReplayedJob,
        training: Training,
        survivors: list[Node],
        cadence: Cadence | None,
        now: float,
    ) -> None:
        """Keep the newest snapshot too, if the surviving nodes have all of it."""
        done, since_s = training.done, cadence.since_last_s(training, COPY_S) if cadence else 0.0
        self.stopped(replayed, training, now)
        if cadence and survivors and self._draw.random() >= FALLBACK_SHARE:
            training.saved = max(replayed.on_disk, replayed.saved, done - since_s / training.pace)
            replayed.snapshot_nodes, replayed.snapshot_at = tuple(node.name for node in survivors), now

    def begin(self, job_id: int, replayed: ReplayedJob, nodes: list[Node], now: float) -> tuple[float, bool]:
        """Settle what an attempt resumes from. Return its start-up time, and whether that is a warm one."""
        assumed = self._assumed
        if replayed.saved > replayed.on_disk:
            keepers = (self._nodes.by_name[name] for name in replayed.snapshot_nodes)
            if any(node.companions.get(job_id, now + 1) > replayed.snapshot_at for node in keepers):
                self._recorder.snapshot_lost(replayed)
        # A parent takes about as long to load as a cold start does.
        is_warm = all(node.companions.get(job_id, now + 1) <= now - assumed.startup_s for node in nodes)
        return min(assumed.warm_start_s if is_warm else assumed.startup_s, replayed.traced.run_s), is_warm
