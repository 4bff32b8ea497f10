"""What a replay came to. These are the fields of `phalanx simulate --json`; `docs/simulate.md` has each."""

from dataclasses import dataclass

LOSSES = {
    "faults": "work redone, the time until a fault is acted on, and starting again",
    "saves": "blocked by periodic checkpoints",
    "preemption": "saving, work redone and starting again, when the scheduler stops a job",
    "placement": "slower steps, for a gang that is spread out",
    "startup": "each job's first start-up",
}


@dataclass(frozen=True, slots=True)
class Spread:
    mean_s: float
    p50_s: float
    p99_s: float


@dataclass(frozen=True, slots=True)
class SizeClass:
    gpus: str  # Such as "1" or "9-32".
    jobs: int
    wait: Spread
    completion: Spread


@dataclass(frozen=True, slots=True)
class Moment:
    """Means over the stretch that begins then."""

    at_s: float
    held_gpus: float
    waiting_gpus: float
    down_gpus: float


@dataclass(frozen=True, slots=True)
class Result:
    name: str  # The policy's, or the settings file's.
    policy: str
    jobs: int  # Those that were admitted.
    finished: int
    unfinished: dict[str, int]  # By reason.
    span_s: float  # From the first submission to the last end.
    wait: Spread  # All of a job's time with no nodes, including that between attempts.
    first_wait: Spread
    completion: Spread
    by_size: list[SizeClass]
    utilisation: float
    goodput: float
    gpu_hours: float
    useful_gpu_hours: float
    lost_gpu_hours: dict[str, float]  # By the keys of LOSSES. With the useful, they sum to `gpu_hours`.
    node_faults: int
    interruptions: int  # Attempts that a fault ended.
    preemptions: int
    fairness: float  # Jain's index, from 0 to 1.
    fairness_among: str  # "users", or "jobs" in a trace that names none.
    cost: float | None
    energy_kwh: float
    wait_percentiles_s: list[float]  # From the 0th to the 100th.
    timeline: list[Moment]


@dataclass(frozen=True, slots=True)
class Fact:
    """Something that was read or assumed, in words."""

    label: str
    text: str


@dataclass(frozen=True, slots=True)
class Study:
    """Several replays of one trace, with all that they have in common."""

    title: str
    gpus: int
    inputs: list[Fact]
    assumptions: list[Fact]
    results: list[Result]
