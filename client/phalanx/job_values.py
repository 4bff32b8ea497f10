"""The part of `values` that describes a job. It is apart so that a list of jobs need not load the rest."""

from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True, slots=True)
class RankFailure:
    rank: int
    node: str
    exit_code: int
    last_lines: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Quote:
    pool: str
    accelerator: str
    where: str
    step_s: float | None = None
    length_known: bool
    wait_s: float
    staging_s: float
    switching_s: float
    run_s: float
    network_s: float
    failures_s: float
    compute_cost: float | None = None
    egress_cost: float

    @property
    def total_s(self) -> float:
        return self.wait_s + self.staging_s + self.switching_s + self.run_s + self.network_s + self.failures_s

    @property
    def cost(self) -> float | None:
        """None for a pool with no price."""
        return None if self.compute_cost is None else self.compute_cost + self.egress_cost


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
    quote: Quote | None = None
    runner_up: Quote | None = None
    circuits: int


@dataclass(frozen=True, slots=True)
class Forecast:
    model_step_s: float
    step_s: float
    measured: bool
    learned_from: int
    bottleneck: str
    memory_gb: float
    left_s: float | None = None


@dataclass(frozen=True, slots=True)
class Concern:
    kind: str
    text: str


@dataclass(frozen=True, kw_only=True)  # With no slots, a long list of them is read twice as fast.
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
    concerns: tuple[Concern, ...]
    team: str
    preemptible: bool
    min_nodes: int
    running_nodes: int
    time_limit_s: float | None = None
    array_id: int | None = None
    array_index: int | None = None
    array_size: int | None = None
    command: tuple[str, ...]
    workdir: str
    checkpoint_dir: str
    output_dir: str
    checkpoint_interval_s: float | None = None
    attempts: tuple[Attempt, ...]
    forecast: Forecast | None = None
    spares: tuple[str, ...]
    objective: str = ""
    deadline: datetime | None = None
    budget: float | None = None
    cost: float = 0.0

    @property
    def ended(self) -> bool:
        return self.ended_at is not None

    @property
    def elastic(self) -> bool:
        return 0 < self.min_nodes < self.nodes

    @property
    def leads_array(self) -> bool:
        """Its id is also its array's."""
        return self.array_id == self.id
