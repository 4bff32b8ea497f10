"""The watts that are booked below each switch, by its key."""

from collections import defaultdict
from typing import NamedTuple

from phalanx_scheduler.placement.capacity import Domain


class _Draw(NamedTuple):
    chain: list[Domain]
    idle_watts: float
    watts: float


class Meter:
    def __init__(self) -> None:
        self.idle: dict[str, float] = defaultdict(float)
        self.booked: dict[str, float] = defaultdict(float)  # With the idle.
        self._draws: dict[str, _Draw] = {}

    def put(self, node: str, chain: list[Domain], idle_watts: float, jobs_watts: float) -> None:
        old, new = self._draws.get(node), _Draw(chain, idle_watts, idle_watts + jobs_watts)
        if old != new:
            self._draws[node] = new
            self._add(new, +1)
            if old:
                self._add(old, -1)

    def _add(self, draw: _Draw, sign: int) -> None:
        for domain in draw.chain:
            self.idle[domain.key] += sign * draw.idle_watts
            self.booked[domain.key] += sign * draw.watts
