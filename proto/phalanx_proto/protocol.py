"""What the scheduler and an agent tell each other, as plain values. The `.proto` files explain each field.

This module loads neither protobuf nor gRPC, so the pure cores and the supervisor can use it.
"""

from dataclasses import dataclass, field
from enum import StrEnum

from phalanx_proto.records import record

PROTOCOL = 4  # Raise it when an older agent would run a task wrongly, as by ignoring a new field of `Launch`.
BURN_IN_S = 300.0  # An agent gives a burn-in this long, and then counts it as failed.
GAVE_WAY = "it gave way to a job"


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
    INTERRUPTED = "interrupted"
    HARDWARE_FAULT = "hardware-fault"
    NODE_UNWELL = "node-unwell"
    STRAGGLER = "straggler"
    HUNG = "hung"
    EVACUATED = "evacuated"
    PREEMPTED = "preempted"
    PAUSED = "paused"
    RESIZED = "resized"
    MAINTENANCE = "maintenance"
    POWER_LIMIT = "power-limit"
    RECLAIMED = "reclaimed"
    CIRCUIT_FAILED = "circuit-failed"
    OUT_OF_MEMORY = "out-of-memory"
    EXITED_AFTER_SAVE = "exited-after-save"
    SUPERSEDED = "superseded"
    UNFENCED = "unfenced"
    CODE_CHANGED = "code-changed"
    REQUEUED = "requeued"
    PULL_FAILED = "pull-failed"
    MOVED = "moved"


class Intent(StrEnum):
    """What the scheduler wants of a task, in order of severity."""

    RUN = "run"
    SAVE_THEN_STOP = "save-then-stop"
    TERMINATE = "terminate"
    KILL = "kill"

    def exceeds(self, other: "Intent") -> bool:
        return _SEVERITY[self] > _SEVERITY[other]


_SEVERITY = {intent: place for place, intent in enumerate(Intent)}


@dataclass(frozen=True, slots=True, order=True)
class Switch:
    level: str
    name: str

    def __str__(self) -> str:
        return f"{self.level} {self.name}"


@dataclass(frozen=True, slots=True)
class Inventory:
    path: tuple[Switch, ...]
    address: str
    accelerator: str
    devices: tuple[str, ...]
    cpus: int
    memory_bytes: int
    simulated: bool
    first_port: int
    port_count: int
    links: tuple[int, ...] = ()


@record
class Reading:
    device: str
    utilization: float | None = None
    memory_used_bytes: int | None = None
    temperature_celsius: float | None = None
    power_watts: float | None = None
    memory_celsius: float | None = None
    slowdown_celsius: float | None = None
    clock_mhz: float | None = None
    clock_reasons: int | None = None
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    row_remap_failed: bool | None = None


@dataclass(frozen=True, slots=True, order=True)
class TaskId:
    job_id: int
    attempt: int

    def __str__(self) -> str:
        return f"{self.job_id}.{self.attempt}"

    def log_name(self, rank: int) -> str:
        """Return the name of a rank's file in the job's output directory."""
        return f"job-{self.job_id}/attempt-{self.attempt}-rank-{rank}.log"


class Severity(StrEnum):
    NOTICE = "notice"
    WARNING = "warning"
    FATAL = "fatal"


@dataclass(frozen=True, slots=True)
class Fault:
    id: int
    device: str
    code: str
    blame: str
    action: str
    severity: Severity | None  # None if a newer agent names one that this scheduler does not know.
    meaning: str = ""
    evidence: str = ""
    count: int = 1
    tasks: tuple[TaskId, ...] = ()
    network: bool = False

    @property
    def unfits_node(self) -> bool:
        """Whether it needs more of a cure than restarting a job."""
        return self.severity is Severity.WARNING or (
            self.severity is Severity.FATAL and self.action != "restart-job"
        )

    def __str__(self) -> str:
        code = f"Xid {self.code}" if self.code.isdigit() else self.code
        return code + (self.device and f" on {self.device}") + (self.meaning and f": {self.meaning}")


@dataclass(frozen=True, slots=True)
class BurnIn:
    id: int
    devices: tuple[str, ...]
    pair_devices: int = 0
    address: str = ""
    port: int = 0
    leads: bool = False


@dataclass(frozen=True, slots=True)
class DeviceResult:
    device: str
    failure: str = ""
    compute_s: float | None = None


@dataclass(frozen=True, slots=True)
class BurnInResult:
    id: int
    skipped: str = ""
    devices: tuple[DeviceResult, ...] = ()
    pair_gbps: float | None = None
    pair_failure: str = ""


@record
class Health:
    faults: tuple[Fault, ...] = ()
    testing: bool = False
    retested: int = 0
    burn_in: BurnInResult | None = None


@dataclass(frozen=True, slots=True)
class Predecessor:
    attempt: int
    node_rank: int
    fenced: bool
    may_finish: bool


@dataclass(frozen=True, slots=True)
class Code:
    manifest: str
    sources: str
    commit: str = ""
    dirty: bool = False
    taken_at: float = 0.0
    submitting_job: int = 0


@dataclass(frozen=True, slots=True)
class Batch:
    script: bytes = b""
    options: dict[str, str] = field(default_factory=dict)
    begin_at: float = 0.0
    hold: bool = False
    singleton: bool = False
    after_not_ok: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Container:
    image: str
    mounts: tuple[str, ...] = ()
    digest: str = ""


@record
class Launch:
    command: tuple[str, ...]
    workdir: str
    env: dict[str, str]
    umask: int
    node_rank: int
    nodes: int
    procs_per_node: int
    devices: tuple[str, ...]
    master_address: str
    master_port: int
    checkpoint_dir: str
    checkpoint_dir_named: bool
    output_dir: str
    step_pattern: str
    save_signal: str
    predecessor_unconfirmed: bool
    unix_user: str = ""
    cpus: int = 0
    memory_bytes: int = 0
    predecessors: tuple[Predecessor, ...] = ()
    owner: str = ""
    recipe: str = ""
    resume: bool = False
    fresh: bool = False
    resubmits: int = 0
    signal_every_s: float = 0.0
    grace_s: float = 30.0
    node_list: str = ""
    is_workstation: bool = False
    adapters: bool = False
    code: Code | None = None
    batch: Batch | None = None
    mpi: bool = False
    takes_input: bool = False
    secret: str = ""
    name: str = ""
    restarts: int = 0
    shell_idle_s: float = 3600.0
    keeps_code: bool = False
    addresses: tuple[str, ...] = ()
    has_keepers: bool = False
    container: Container | None = None
    is_gated: bool = False
    given_env: tuple[str, ...] = ()

    @property
    def has_code(self) -> bool:
        """Whether there is a snapshot of the job's code, or the nodes are to take one."""
        return bool(self.code or self.keeps_code)


@dataclass(frozen=True, slots=True)
class Companion:
    job_id: int
    launch: Launch
    keeper: bool
    warm_after: int


@dataclass(frozen=True, slots=True)
class Companions:
    jobs: tuple[Companion, ...] = ()


@dataclass(frozen=True, slots=True)
class Agent:
    version: str = ""
    metrics_address: str = ""
    unix_user: str = ""
    enforces: tuple[str, ...] = ()
    burn_in: str = ""
    protocol: int = PROTOCOL
    unconfined: str = ""
    one_account: bool = False
    runtime: str = ""
    has_prolog: bool = False
    device_files: tuple[str, ...] = ()


@record
class Assignment:
    id: TaskId
    intent: Intent
    launch: Launch | None
    save_request: int
    save_interval_s: float
    kill_after_s: float
    hung: bool = False
    save_wait_s: float = 0.0
    saving: bool = False
    permit: int = 0
    ends_at: float = 0.0
    mtbf_s: float = 0.0
    may_start: bool = False


@record
class Orders:
    cluster_id: str
    epoch: int
    version: int
    whole: bool
    tasks: tuple[Assignment, ...]
    dropped: tuple[TaskId, ...]
    beat_s: float
    may_mend: bool = False
    retest: int = 0
    settled: tuple[TaskId, ...] = ()
    spared: tuple[TaskId, ...] = ()
    recall: tuple[int, ...] = ()
    burn_in: BurnIn | None = None
    companions: Companions | None = None
    probe: bool = False


@record
class Pace:
    step_s: float
    longest_step_s: float
    compute_s: float | None = None
    input_s: float | None = None
    slowest_rank: int = 0
    slowest_compute_s: float | None = None
    slowest_device: str = ""


@record
class Standstill:
    waiting: int = 0
    stopped: int = 0
    linked: int = 0
    stuck_s: float = 0.0
    mute_s: float = 0.0


@record
class Progress:
    step: int | None = None
    resumed_step: int | None = None
    saves: int = 0
    checkpoint_step: int | None = None
    checkpoint_age_s: float = 0.0
    answered_request: int = 0
    save_s: float | None = None
    startup_s: float | None = None
    listening: bool = False
    finished: bool = False
    signs_of_life: int = 0
    saving: bool = False
    still_s: float = 0.0
    pace: Pace | None = None
    age_s: float = 0.0
    last_step_s: float | None = None
    saving_s: float = 0.0
    first_step: int | None = None
    step_stride: int | None = None
    steps_wrap: bool = False
    save_under_way: bool = False
    saving_step: int | None = None
    save_took_s: float | None = None
    standstill: Standstill | None = None
    offered_step: int | None = None
    adapter: str = ""
    needs_same_size: bool = False
    wants_keeper: bool = False
    wants_warmth: bool = False
    snapshot_step: int | None = None
    snapshot_s: float = 0.0
    has_partner: bool = False
    snapshot_note: str = ""
    silent_peer: str = ""
    silences: int = 0
    resumed_from_memory: bool = False
    start: str = ""


@record
class Usage:
    utilization: float
    clock_mhz: float | None = None
    lowest_clock_mhz: float | None = None
    lowest_clock_device: str = ""
    power_watts: float | None = None


@dataclass(frozen=True, slots=True)
class Stall:
    rank: int
    step: int | None = None
    blocked: bool = False
    communicating: bool = False
    calls: str = ""
    stack: str = ""


@record
class TaskResult:
    cause: Cause | None  # None if a newer agent names a cause that this scheduler does not know.
    detail: str = ""
    rank: int | None = None
    exit_code: int = 0
    last_lines: str = ""
    told_to_stop: bool = False
    stalls: tuple[Stall, ...] = ()
    answered_signal: bool = False
    save_cut_off: bool = False
    finished_attempt: int = 0
    finished_age_s: float = 0.0


@record
class TaskStatus:
    id: TaskId
    started: bool = False
    progress: Progress = Progress()
    result: TaskResult | None = None
    ended: bool = False
    result_age_s: float = 0.0
    usage: Usage | None = None
    fenced: bool = False
    fence_problem: str = ""
    permit_request: int = 0
    started_s: float | None = None
    ended_s: float | None = None
    remark: str = ""
    nodes: int = 0
    code: Code | None = None
    prepared: bool = False
    pulling: bool = False
    pulled_s: float | None = None
    image_digest: str = ""
    node_problem: str = ""

    @property
    def has_finished(self) -> bool:
        """Many trainers exit with 0 when they are asked to save or stop, so that alone does not show it."""
        if self.result is None or self.result.cause is not Cause.COMPLETED:
            return False
        return self.progress.finished or not (self.result.told_to_stop or self.result.answered_signal)


@dataclass(frozen=True, slots=True)
class Finished:
    id: TaskId
    nodes: int


@record
class Report:
    version: int
    whole: bool
    tasks: tuple[TaskStatus, ...]
    orders_version: int
    beat_s: float
    leaving: bool = False
    health: Health = Health()
    finished: tuple[Finished, ...] = ()


@dataclass(frozen=True, slots=True)
class Hello:
    node: str
    agent_id: str
    boot_id: str
    cluster_id: str
    epoch: int
    inventory: Inventory
    report: Report
    clock_s: float
    agent: Agent = Agent(protocol=0)  # One that says nothing of itself is taken for the oldest.
