"""What a user has had of the cluster lately."""

import math
from dataclasses import dataclass


@dataclass(slots=True)
class Use:
    team: str = ""
    user: str = ""
    gpu_s: float = 0.0  # As of `at`, with older seconds counting for less.
    at: float = 0.0
    gpus: float = 0.0  # Held since then.
    served_at: float = 0.0  # When the first of its waiting jobs last started.

    def as_of(self, now: float, half_life_s: float) -> float:
        mean_life_s = half_life_s / math.log(2)
        faded = -math.expm1(-max(0.0, now - self.at) / mean_life_s)
        return self.gpu_s + (self.gpus * mean_life_s - self.gpu_s) * faded

    def change(self, gpus: float, now: float, half_life_s: float) -> None:
        self.gpu_s, self.at, self.gpus = self.as_of(now, half_life_s), now, max(0.0, self.gpus + gpus)
