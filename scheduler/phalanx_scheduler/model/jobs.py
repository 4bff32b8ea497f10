"""A job is what a user asked for (its `Submission`) and how far it has come (its `JobStatus`).

The field names of both are the stored format, so they cannot be renamed.
"""

import math
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

from phalanx_proto.protocol import Batch, Cause, Code
from phalanx_proto.recipes import recipe
from phalanx_proto.records import record
from phalanx_proto.workload import Workload
from phalanx_scheduler.model.attempts import Phase, Quote

EXIT_TIME_LIMIT = 124  # timeout(1) exits with this status.
EXIT_NOT_THE_JOBS_FAULT = 125
EXIT_CANCELLED = 130  # A shell reports this status after Ctrl-C.
EXIT_HUNG = 137  # A shell reports this status after SIGKILL.


class JobState(StrEnum):
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    PAUSED = "paused"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def ended(self) -> bool:
        return not NEXT_STATES[self]


NEXT_STATES: dict[JobState, set[JobState]] = {
    JobState.QUEUED: {
        JobState.STARTING,
        JobState.PAUSED,
        JobState.CANCELLED,
        JobState.SUCCEEDED,
        JobState.FAILED,
    },
    JobState.STARTING: {JobState.RUNNING, JobState.STOPPING},
    JobState.RUNNING: {JobState.STOPPING},
    JobState.STOPPING: {
        JobState.QUEUED,
        JobState.PAUSED,
        JobState.SUCCEEDED,
        JobState.FAILED,
        JobState.CANCELLED,
    },
    JobState.PAUSED: {JobState.QUEUED, JobState.CANCELLED, JobState.SUCCEEDED},
    JobState.SUCCEEDED: set(),
    JobState.FAILED: set(),
    JobState.CANCELLED: set(),
}


@record
class JobSpec:
    """A spec is the request as submitted, with any default time limit. `types.proto` explains each field."""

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
    team: str = ""
    preemptible: bool = False
    min_nodes: int | None = None
    node_multiple: int | None = None
    spares: int = 0
    after_ok: tuple[int, ...] = ()
    after_any: tuple[int, ...] = ()
    array: tuple[int, ...] = ()
    array_running: int = 0
    objective: str = ""
    deadline_s: float | None = None
    budget: float | None = None
    data: tuple[str, ...] = ()
    pool: str = ""
    segment: int = 0
    slice: str = ""
    resume: bool = False
    fresh: bool = False
    env_inherited: bool = False
    given_env: tuple[str, ...] = ()
    resubmits: int = 0
    checkpoint_ids: dict[int, int] = field(default_factory=dict)
    code: Code | None = None
    no_adapters: bool = False
    batch: Batch | None = None
    mpi: bool = False
    notify: tuple[str, ...] = ()
    notify_to: str = ""
    takes_input: bool = False
    cold_restarts: bool = False
    image: str = ""
    mounts: tuple[str, ...] = ()

    @property
    def begin_at(self) -> float:
        return self.batch.begin_at if self.batch else 0.0

    @property
    def slice_sides(self) -> tuple[int, ...]:
        return tuple(map(int, self.slice.lower().split("x"))) if self.slice else ()

    @property
    def total_gpus(self) -> int | None:
        return math.prod(self.slice_sides) if self.slice else self.gpus


@record
class Shape:
    """A shape is all that placement knows of a job, so jobs of one shape fit, or do not fit, alike."""

    nodes: int  # For an elastic job this is the minimum.
    gpus_per_node: int
    cpus_per_node: int | None = None
    memory_per_node_bytes: int | None = None
    accelerator: str = ""
    within: str = ""
    nodelist: frozenset[str] = frozenset()
    exclude: frozenset[str] = frozenset()
    pool: str | None = None  # None allows any pool, and "" means the nodes that belong to no pool.
    segment: int = 1  # The nodes come in groups of this many, each under one lowest switch.
    slice: tuple[int, ...] = ()
    closed_pools: tuple[str, ...] = ()  # The job's time limit is longer than these pools allow.


@dataclass(frozen=True, slots=True)
class ArrayElement:
    """This is a job's place in an array. The jobs of an array have consecutive ids."""

    array_id: int
    size: int
    index: int


class Account(NamedTuple):
    team: str  # The team is empty for a user who has none.
    user: str

    @property
    def group(self) -> str:
        """Return the name under which fair share is counted: the team, or the user if there is none."""
        return self.team or f"user {self.user}"


_account = lru_cache(maxsize=4096)(Account)  # Each scheduling decision asks for it a dozen times.


@record
class Submission:
    """A submission is the large part of a job, which changes only when the owner updates it."""

    owner: str
    request_id: str
    at: float
    spec: JobSpec
    shape: Shape
    team: str = ""
    element: ArrayElement | None = None
    updated: bool = False
    unix_user: str = ""
    needs: str = ""  # This is `placement_key(spec)`, a digest of what affects placement besides the shape.
    copies_logs: bool = False  # Without this, as in release 0.1, logs are copied only to a named directory.
    secret: str = ""  # The job's processes know each other by this.
    time_is_default: bool = False  # The site's policy gave the time limit, and not the owner.


@dataclass(slots=True)
class Forecast:
    """A forecast is the predicted time of one step on the job's latest placement."""

    accelerator: str
    simulated: bool
    model_step_s: float
    step_s: float
    learned_from: int
    bottleneck: str
    memory_gb: float
    measured: bool = False
    taught: bool = False  # This job's measured steps have already corrected the cost model.


@dataclass(slots=True)
class JobStatus:
    """A status is the part of a job that changes as the job waits and runs."""

    state: JobState = JobState.QUEUED
    reason: str = ""
    exit_code: int | None = None
    ended_at: float | None = None
    cancel_requested: bool = False
    pause_requested: bool = False
    requeue_requested: bool = False
    # The job depends on these jobs and arrays, which have not ended yet.
    awaits: list[int] = field(default_factory=list)
    # These of them have not failed so far, and the job runs only if they do.
    awaits_failure: tuple[int, ...] = ()
    # Until this time the job goes first in the queue, because it is recovering or has preempted others.
    claim_until: float = 0.0
    # Preemption freed these nodes for the job, which keeps them while its claim lasts.
    freed: tuple[str, ...] = ()
    # After time slicing has stopped it, the job queues as if it had been submitted at this time.
    turn_at: float | None = None
    spares: tuple[str, ...] = ()
    moves_to: tuple[str, ...] = ()  # A move is under way, and keeps these nodes for the job.
    awaited: Quote | None = None  # This is the quote of the pool for which the job chose to wait.
    passed_over: Quote | None = None  # This is the quote of the pool on which it could have started instead.
    # The job has been seen to need this much power for one device of each accelerator.
    watts: dict[str, float] = field(default_factory=dict)
    last_attempt: int = 0
    attempts_made: int = 0
    has_run: bool = False
    has_saved: bool = False
    has_keepers: bool = False
    needs_same_size: bool = False  # Its adapter's saves load on no other number of ranks.
    warm_after: int = 0  # This is the latest attempt that has recorded its imports.
    cold_startup_s: float = 0.0
    # The job comes from a backup and may have been cancelled or have finished since, so it may not start.
    in_doubt: bool = False
    # For each attempt that began after the backup, these nodes have reported that it finished.
    finished_since: dict[int, list[str]] = field(default_factory=dict)
    skip_attempts: int = 0  # This many attempt numbers may have been used after the restored backup.
    not_before: float = 0.0  # The job's back-off ends at this time.
    run_s: float = 0.0  # This much of the time limit has gone to the attempts that have ended.
    earlier_runs_s: float = 0.0  # A batch job's limit is for each attempt, so its run time is moved here.
    code: Code | None = None  # A node has taken this snapshot, or has added to the submitted one.
    image_digest: str = ""  # Every attempt runs the image that the first one found.
    step: int | None = None
    checkpoint_step: int | None = None
    best_step: int = 0  # This is the highest step ever saved. Only a save beyond it counts as progress.
    # This many short attempts in a row counted as progress although their saves named no step.
    taken_on_trust: int = 0
    save_s: float | None = None  # The latest save blocked training for this long.
    save_took_s: float | None = None  # The latest save took this long to complete.
    crashes: int = 0  # This many attempts ended by the job's own fault.
    unexplained: int = 0  # This many attempts have failed with no culprit since the last burn-in for the job.
    tested: tuple[str, ...] = ()  # That burn-in ran on these nodes.
    awaits_test: bool = False
    # The job has no retries left, and fails with this reason unless the burn-in finds a faulty node.
    fails_with: str = ""
    finished_in: int = 0  # This earlier attempt turned out to have finished while a later one ran.
    startup_s: float | None = None
    forecast: Forecast | None = None
    longest_step_s: float = 0.0
    moved_for_ranks: tuple[int, ...] = ()  # The nodes of these ranks were lately replaced for being slow.
    # This counts the attempts that have ended since the job last made progress, by blame.
    setbacks: dict[str, int] = field(default_factory=dict)
    keep: tuple[str, ...] = ()  # These nodes of the last attempt were healthy, so the next prefers them.
    avoid: tuple[str, ...] = ()  # The job has lately failed on these nodes.
    # These tasks, each as (node, attempt), were given up without being seen dead.
    unconfirmed: list[tuple[str, int]] = field(default_factory=list)
    beyond_proof: bool = False  # The agent that could have confirmed the death of such a task is gone.

    # The remaining fields are the job's ledger, which is complete up to `booked_until`.
    seconds: dict[Phase, float] = field(default_factory=dict)
    gpu_seconds: dict[Phase, float] = field(default_factory=dict)
    held_s: float = 0.0  # The job held nodes for this much of `seconds`.
    cost: float = 0.0  # The cost includes the fees for moving the job's data.
    booked_until: float | None = None
    waits_after: Cause | None = None  # The last attempt ended for this cause.

    @property
    def may_have_a_copy(self) -> bool:
        return bool(self.unconfirmed) or self.beyond_proof


@dataclass(slots=True)
class Job:
    id: int
    submission: Submission
    status: JobStatus = field(default_factory=JobStatus)

    @property
    def spec(self) -> JobSpec:
        return self.submission.spec

    @property
    def code(self) -> Code | None:
        return self.status.code or self.spec.code

    @property
    def spec_as_given(self) -> JobSpec:
        return replace(self.spec, time_limit_s=None) if self.submission.time_is_default else self.spec

    @property
    def shape(self) -> Shape:
        return self.submission.shape

    @property
    def name(self) -> str:
        return self.spec.name or self.spec.command[0].rpartition("/")[2]

    @property
    def account(self) -> Account:
        return _account(self.submission.team, self.submission.owner)

    @property
    def most_nodes(self) -> int:
        return max(self.shape.nodes, self.spec.nodes or 0)

    @property
    def waits_since(self) -> float:
        """Return when the job was submitted, or when its last attempt ended."""
        return self.status.booked_until or self.submission.at

    @property
    def time_left_s(self) -> float | None:
        """Return what is left of the time limit at the start of the job's next or running attempt."""
        limit_s = self.spec.time_limit_s
        return None if limit_s is None else max(0.0, limit_s - self.status.run_s)

    @property
    def environment(self) -> dict[str, str]:
        if (element := self.submission.element) is None:
            return self.spec.env
        return self.spec.env | {
            "PHALANX_ARRAY_ID": str(element.array_id),
            "PHALANX_ARRAY_INDEX": str(element.index),
        }

    @property
    def can_save(self) -> bool:
        """Return whether the job has shown, or its owner has said, that it keeps checkpoints."""
        spec, status = self.spec, self.status
        return bool(status.has_saved or status.checkpoint_step or spec.save_signal or spec.checkpoint_dir)

    @property
    def recipe(self) -> str:
        spec = self.spec
        return recipe(spec.command, self.environment, self.given_env, spec.image, spec.mounts)

    @property
    def given_env(self) -> tuple[str, ...]:
        """Return the names of the variables that were set for this job, and not merely passed on."""
        return self.spec.given_env if self.spec.env_inherited else tuple(self.spec.env)

    @property
    def procs_per_node(self) -> int:
        if self.spec.batch:  # Its one rank on each node is a step daemon.
            return 1
        return self.shape.gpus_per_node if self.spec.proc_per_gpu else self.spec.procs_per_node or 1

    @property
    def checkpoint_dir(self) -> str:
        if self.spec.checkpoint_dir and (element := self.submission.element):
            if first_id := self.spec.checkpoint_ids.get(element.index):
                return f"{self.spec.checkpoint_dir.rstrip('/')}/phalanx-{first_id}"
            return f"{self.spec.checkpoint_dir}/{element.index}"
        return self.spec.checkpoint_dir or f"{self.spec.workdir.rstrip('/')}/phalanx-{self.id}"

    @property
    def output_dir(self) -> str:
        if self.spec.output_dir or not (self.spec.checkpoint_dir or self.submission.copies_logs):
            return self.spec.output_dir
        if self.spec.checkpoint_ids:
            return f"{self.checkpoint_dir}/logs"
        return f"{self.spec.checkpoint_dir or self.checkpoint_dir}/logs"
