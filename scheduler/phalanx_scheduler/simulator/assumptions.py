"""What a trace does not say. It is the same for every policy."""

from dataclasses import dataclass

from phalanx_proto.workload import Workload


@dataclass(frozen=True, slots=True)
class Assumptions:
    save_s: float = 60.0
    startup_s: float = 60.0  # A traced run includes one.
    # What a job keeps to when it has no advice. None is Daly's interval, for the true rate of faults.
    checkpoint_interval_s: float | None = 3600.0
    listening: float = 1.0  # The share of jobs that take advice, and save when asked.
    preemptible: float = 1.0
    time_limit_s: float | None = None
    spread_penalty: float = 0.03  # For a gang that is under more of the lowest switches than it needs.
    workload: Workload | None = None  # Of every gang. Then the cost model says what a placement costs.
