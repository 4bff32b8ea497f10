"""A job: what was asked for, and how far it has come."""

from dataclasses import dataclass, field
from enum import StrEnum

from phalanx_proto.workload import Workload

EXIT_TIME_LIMIT = 124  # As timeout(1) has it.
EXIT_NOT_THE_JOBS_FAULT = 125
EXIT_CANCELLED = 130  # As a shell has it after Ctrl-C.
EXIT_HUNG = 137  # And after SIGKILL.


class JobState(StrEnum):
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def ended(self) -> bool:
        return not NEXT_STATES[self]


NEXT_STATES: dict[JobState, set[JobState]] = {
    JobState.QUEUED: {JobState.STARTING, JobState.CANCELLED, JobState.SUCCEEDED},
    JobState.STARTING: {JobState.RUNNING, JobState.STOPPING},
    JobState.RUNNING: {JobState.STOPPING},
    JobState.STOPPING: {JobState.QUEUED, JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED},
    JobState.SUCCEEDED: set(),
    JobState.FAILED: set(),
    JobState.CANCELLED: set(),
}


@dataclass(frozen=True, slots=True)
class JobSpec:
    """The request, just as it was submitted. `types.proto` explains each field."""

    command: tuple[str, ...]
    workdir: str
    name: str = ""
    nodes: int | None = None
    gpus_per_node: int | None = None
    gpus: int | None = None
    procs_per_node: int | None = None
    proc_per_gpu: bool = False
    cpus_per_node: int | None = None
    memory_per_node_bytes: int | None = None
    accelerator: str = ""
    within: str = ""
    nodelist: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    priority: int = 0
    time_limit_s: float | None = None
    env: dict[str, str] = field(default_factory=dict)
    umask: int = 0o022
    retries: int = 0
    no_restart: bool = False
    checkpoint_dir: str = ""
    output_dir: str = ""
    grace_s: float = 30.0
    checkpoint_interval_s: float | None = None
    step_pattern: str = ""
    save_signal: str = ""
    restart_after_confirmed_death: bool = False
    hang_timeout_s: float | None = None
    workload: Workload | None = None


@dataclass(frozen=True, slots=True)
class Shape:
    """All that placement needs to know. Jobs of one shape fit, or do not fit, alike."""

    nodes: int
    gpus_per_node: int
    cpus_per_node: int | None = None
    memory_per_node_bytes: int | None = None
    accelerator: str = ""
    within: str = ""
    nodelist: frozenset[str] = frozenset()
    exclude: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class Submission:
    """The part of a job that never changes, and so is written once."""

    owner: str
    request_id: str
    at: float
    spec: JobSpec
    shape: Shape


@dataclass(slots=True)
class Forecast:
    """Of a step on the latest placement."""

    accelerator: str
    simulated: bool
    model_step_s: float
    step_s: float
    learned_from: int
    bottleneck: str
    memory_gb: float
    measured: bool = False
    taught: bool = False  # Later jobs have learned from this one.


@dataclass(slots=True)
class Standing:
    """The part of a job that changes."""

    state: JobState = JobState.QUEUED
    reason: str = ""
    exit_code: int | None = None
    ended_at: float | None = None
    cancel_requested: bool = False
    last_attempt: int = 0
    attempts_made: int = 0
    has_run: bool = False
    skip_attempts: int = 0  # Numbers that may have been used after the backup that was restored.
    not_before: float = 0.0  # The end of its back-off.
    run_s: float = 0.0  # Over the attempts that have ended.
    step: int | None = None
    checkpoint_step: int | None = None
    best_step: int = 0  # The highest ever saved. Only a save beyond it is progress.
    taken_on_trust: int = 0  # Short attempts in a row whose saves named no step.
    save_s: float | None = None
    startup_s: float | None = None
    forecast: Forecast | None = None
    longest_step_s: float = 0.0
    moved_for_ranks: tuple[int, ...] = ()  # The latest stragglers for which a node was replaced.
    setbacks: dict[str, int] = field(default_factory=dict)  # Ends since the last progress, by blame.
    keep: tuple[str, ...] = ()  # The healthy nodes of its last attempt.
    avoid: tuple[str, ...] = ()  # The nodes that have failed it lately.
    # Tasks that were given up without being seen dead, as (node, attempt).
    unconfirmed: list[tuple[str, int]] = field(default_factory=list)
    beyond_proof: bool = False  # The agent that could have confirmed one of them has been replaced.

    @property
    def may_have_a_copy(self) -> bool:
        return bool(self.unconfirmed) or self.beyond_proof


@dataclass(slots=True)
class Job:
    id: int
    submission: Submission
    standing: Standing = field(default_factory=Standing)

    @property
    def spec(self) -> JobSpec:
        return self.submission.spec

    @property
    def shape(self) -> Shape:
        return self.submission.shape

    @property
    def name(self) -> str:
        return self.spec.name or self.spec.command[0].rpartition("/")[2]

    @property
    def procs_per_node(self) -> int:
        return self.shape.gpus_per_node if self.spec.proc_per_gpu else self.spec.procs_per_node or 1

    @property
    def checkpoint_dir(self) -> str:
        return self.spec.checkpoint_dir or f"{self.spec.workdir.rstrip('/')}/phalanx-{self.id}"

    @property
    def output_dir(self) -> str:
        return self.spec.output_dir or (self.spec.checkpoint_dir and f"{self.spec.checkpoint_dir}/logs")
