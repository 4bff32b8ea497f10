"""These results are the fields of `phalanx simulate --json`. `docs/simulate.md` explains each."""

import math
from dataclasses import dataclass, field

LOSSES = {
    "faults": "work redone, the time until a fault is acted on, and starting again",
    "saves": "blocked by periodic checkpoints and snapshots",
    "preemption": "saving, work redone and starting again, when the scheduler stops a job",
    "moves": "saving and starting again, when the scheduler moves a job",
    "placement": "slower steps, for a gang that is spread out",
    "spares": "idle nodes that jobs keep as replacements",
    "startup": "each job's first start-up, which no policy can avoid",
}


@dataclass(frozen=True, slots=True)
class Spread:
    mean_s: float
    p50_s: float
    p99_s: float


@dataclass(frozen=True, slots=True)
class SizeClass:
    gpus: str  # This is a label such as "1" or "9-32".
    jobs: int
    wait: Spread
    completion: Spread


@dataclass(frozen=True, slots=True)
class Moment:
    """These are means over the stretch that begins at `at_s`."""

    at_s: float
    held_gpus: float
    waiting_gpus: float
    down_gpus: float


@dataclass(frozen=True, slots=True)
class Result:
    name: str  # This names the policy, or the settings file.
    policy: str
    jobs: int  # This counts the jobs that were admitted.
    finished: int
    unfinished: dict[str, int]  # The key is the reason.
    span_s: float  # This runs from the first submission to the last end.
    wait: Spread  # This is all of a job's time with no nodes, including that between attempts.
    first_wait: Spread
    completion: Spread
    by_size: list[SizeClass]
    utilisation: float
    goodput: float
    gpu_hours: float
    useful_gpu_hours: float
    # The keys are those of LOSSES. With the useful hours they sum to `gpu_hours`.
    lost_gpu_hours: dict[str, float]
    node_faults: int
    interruptions: int  # A fault ended this many attempts.
    preemptions: int
    fairness: float  # This is Jain's index, from 0 to 1.
    fairness_among: str  # This is "users", or "jobs" for a trace that names none.
    cost: float | None
    energy_kwh: float
    wait_percentiles_s: list[float]  # These run from the 0th to the 100th.
    timeline: list[Moment]
    moves: int = 0

    @property
    def hours_lost(self) -> float:
        """Return the GPU-hours lost to every cause on which a policy has a bearing."""
        return math.fsum(hours for cause, hours in self.lost_gpu_hours.items() if cause != "startup")


@dataclass(frozen=True, slots=True)
class Fact:
    """A fact is something that was read or assumed, in words."""

    label: str
    text: str


@dataclass(frozen=True, slots=True)
class Study:
    """A study is several replays of one trace, with all that they have in common."""

    title: str
    gpus: int
    inputs: list[Fact]
    assumptions: list[Fact]
    results: list[Result]
    # These of the assumptions have most bearing on how the policies compare.
    deciding: list[Fact] = field(default_factory=list)
    # Under these policies, users save better than they do under the rest.
    better_users: list[str] = field(default_factory=list)
