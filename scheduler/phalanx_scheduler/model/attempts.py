"""An attempt: one run of a job on one placement, made of a task on each node."""

from dataclasses import dataclass
from enum import StrEnum


class Cause(StrEnum):
    COMPLETED = "completed"
    RANK_FAILED = "rank-failed"
    LAUNCH_FAILED = "launch-failed"
    LAUNCH_REFUSED = "launch-refused"
    NODE_LOST = "node-lost"
    SUPERVISOR_LOST = "supervisor-lost"
    FENCED = "fenced"
    CANCELLED = "cancelled"
    TIME_LIMIT = "time-limit"
    DRAINED = "drained"


class Blame(StrEnum):
    JOB = "job"
    NODE = "node"
    CLUSTER = "cluster"


BLAME_FOR: dict[Cause, Blame | None] = {
    Cause.COMPLETED: None,
    Cause.CANCELLED: None,
    Cause.RANK_FAILED: Blame.JOB,
    Cause.LAUNCH_FAILED: Blame.JOB,
    Cause.TIME_LIMIT: Blame.JOB,
    Cause.FENCED: Blame.CLUSTER,
    Cause.DRAINED: Blame.CLUSTER,
    Cause.LAUNCH_REFUSED: Blame.NODE,
    Cause.NODE_LOST: Blame.NODE,
    Cause.SUPERVISOR_LOST: Blame.NODE,
}


class Intent(StrEnum):
    """In order of severity."""

    RUN = "run"
    SAVE_THEN_STOP = "save-then-stop"
    TERMINATE = "terminate"
    KILL = "kill"

    def exceeds(self, other: "Intent") -> bool:
        order = list(Intent)
        return order.index(self) > order.index(other)


class TaskState(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    ENDED = "ended"
    ABANDONED = "abandoned"  # Given up without being seen dead.

    @property
    def live(self) -> bool:
        return self in (TaskState.PENDING, TaskState.RUNNING)


@dataclass(slots=True)
class Task:
    node: str
    node_rank: int
    devices: tuple[str, ...]
    cpus: int
    memory_bytes: int
    state: TaskState = TaskState.PENDING
    completed: bool = False  # Its ranks all exited 0 of their own accord.


@dataclass(frozen=True, slots=True)
class RankFailure:
    rank: int
    node: str
    exit_code: int
    last_lines: str


@dataclass(slots=True)
class Attempt:
    job_id: int
    number: int
    tasks: dict[str, Task]  # By node, in rank order.
    within: str
    simulated: bool
    master_address: str
    master_port: int
    predecessor_unconfirmed: bool
    save_interval_s: float
    placed_at: float
    started_at: float | None = None
    ended_at: float | None = None

    intent: Intent = Intent.RUN
    intent_at: float = 0.0
    kill_after_s: float = 0.0
    save_request: int = 0
    warned_of_time_limit: bool = False

    step: int | None = None
    resumed_step: int | None = None
    checkpoint_step: int | None = None
    checkpoint_at: float | None = None
    listening: bool = False
    progressed: bool = False  # It saved a checkpoint newer than any before.
    finished: bool = False  # The job said that its work is complete.
    warning: str = ""

    cause: Cause | None = None
    detail: str = ""
    stopped_at: float | None = None  # When its useful work ended.
    first_failure: RankFailure | None = None
    # The node that did not answer the probe after a crash. Until it is heard or given up, it has the blame.
    awaited_node: str = ""

    @property
    def blame(self) -> Blame | None:
        return BLAME_FOR[self.cause] if self.cause else None

    def unsaved_s(self, now: float) -> float:
        until = now if self.stopped_at is None else self.stopped_at
        return max(0.0, until - (self.checkpoint_at or self.started_at or until))
