"""What the client returns, and `--json` prints. `scheduler.proto` explains each field."""

from dataclasses import dataclass
from datetime import datetime

from phalanx_proto.protocol import Reading, Switch


@dataclass(frozen=True, slots=True)
class RankFailure:
    rank: int
    node: str
    exit_code: int
    last_lines: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Attempt:
    number: int
    nodes: tuple[str, ...]
    within: str
    simulated: bool
    placed_at: datetime
    started_at: datetime | None = None
    ended_at: datetime | None = None
    cause: str | None
    blame: str | None
    detail: str
    first_failure: RankFailure | None = None
    resumed_step: int | None = None
    step: int | None = None
    checkpoint_step: int | None = None
    unsaved_s: float
    warning: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """In a list of jobs, the fields from `command` on are empty."""

    id: int
    name: str
    owner: str
    state: str
    reason: str
    exit_code: int | None = None
    priority: int
    nodes: int
    gpus_per_node: int
    procs_per_node: int
    submitted_at: datetime
    ended_at: datetime | None = None
    run_s: float
    step: int | None = None
    checkpoint_step: int | None = None
    restarts: int
    command: tuple[str, ...]
    workdir: str
    checkpoint_dir: str
    output_dir: str
    checkpoint_interval_s: float | None = None
    attempts: tuple[Attempt, ...]

    @property
    def ended(self) -> bool:
        return self.ended_at is not None


@dataclass(frozen=True, slots=True)
class Hold:
    owner: str
    reason: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Node:
    name: str
    state: str
    holds: tuple[Hold, ...]
    path: tuple[Switch, ...]
    accelerator: str
    simulated: bool
    gpus: int
    free_gpus: int
    cpus: int
    free_cpus: int
    memory_bytes: int
    free_memory_bytes: int
    jobs: tuple[int, ...]
    readings: tuple[Reading, ...]
    warning: str


@dataclass(frozen=True, slots=True)
class LogLine:
    attempt: int
    rank: int | None  # None for a remark of Phalanx's own, such as that some output is missing.
    text: str  # With its line ending, if it had one.
