"""A trace has a real cluster's jobs and faults. Assumptions fill in what it does not say."""

from dataclasses import dataclass, replace
from typing import Protocol

from phalanx_proto.records import record
from phalanx_proto.workload import Workload


@record
class TracedJob:
    id: str
    submit_s: float  # This counts from the first submission.
    run_s: float  # The job runs this long if undisturbed. No policy sees this.
    gpus: int | None  # This is the total, or None where a trace counts only whole nodes.
    nodes: int | None = None
    cpus: int | None = None  # This is the total. It matters only to a job with no accelerator.
    user: str = ""
    team: str = ""
    time_limit_s: float | None = None
    priority: int = 0
    preemptible: bool | None = None


@dataclass(frozen=True, slots=True)
class Outage:
    start_s: float
    end_s: float  # This is infinite for a node that never came back.


@dataclass(frozen=True, slots=True)
class FaultTrace:
    """This has a history for each node that was watched, including those that never failed."""

    histories: dict[str, tuple[Outage, ...]]  # Each history is in order, with no overlap.
    span_s: float
    began_at: float | None = None  # This is the first fault's Unix time, if the log has dates.


class SnapshotRules(Protocol):
    """These are the job library's rules for when to take snapshots. The scheduler cannot import them."""

    FIRST_AFTER_S: float
    WARM_UP_COUNT: int
    WARM_UP_INTERVAL_S: float
    REPLACED_FROM_S: float

    def interval_s(self, blocked_s: float, mtbf_s: float | None, age_s: float) -> float: ...


# Copying a GiB of state to memory blocked a job for 0.12 s, and saving it for 3.55 s (docs/performance.md).
COPY_SHARE = 1 / 30
# A warm start was measured at 0.2 to 0.3 of a cold one, but on CPUs. With GPUs it still has to set up NCCL.
WARM_SHARE = 0.6


@dataclass(frozen=True, slots=True)
class Assumptions:
    """These fill in what a trace does not say."""

    save_s: float = 60.0  # A save is on disk this long after it began.
    # If this is set, every job saves in the background, and a save blocks for only this long.
    save_blocks_s: float | None = None
    snapshot_s: float | None = None  # A snapshot blocks this long, or else as long as a background save.
    snapshot_rules: SnapshotRules | None = None  # Without these, no job takes snapshots.
    startup_s: float = 60.0  # A traced run includes one start-up.
    warm_startup_s: float | None = None
    cold_restarts: bool = False
    # A job that gets no advice saves this often. None means Daly's interval for the true rate of faults.
    checkpoint_interval_s: float | None = 3600.0
    listening: float = 0.5  # This share of jobs use a framework that Phalanx adapts, or `phalanx.job`.
    preemptible: float = 0.0
    spares: int = 0  # Each large gang that listens asks for this many spare nodes.
    time_limit_s: float | None = None
    spread_penalty: float = 0.03  # A gang under more lowest switches than it needs is this much slower.
    # If this is set, every gang runs it, and the cost model prices placements.
    workload: Workload | None = None

    @property
    def background_blocks_s(self) -> float:
        return min(self.save_s, self.save_blocks_s or COPY_SHARE * self.save_s)

    @property
    def unadvised_blocks_s(self) -> float:
        """Return how long a save blocks a job that does not listen."""
        return self.background_blocks_s if self.save_blocks_s else self.save_s

    @property
    def snapshot_blocks_s(self) -> float:
        return self.snapshot_s or self.background_blocks_s

    @property
    def warm_start_s(self) -> float:
        return WARM_SHARE * self.startup_s if self.warm_startup_s is None else self.warm_startup_s

    def with_tuned_saves(self) -> "Assumptions":
        """Return these assumptions with every job saving in the background, at Daly's interval."""
        return replace(self, save_blocks_s=self.background_blocks_s, checkpoint_interval_s=None)
