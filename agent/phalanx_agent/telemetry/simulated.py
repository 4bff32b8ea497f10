"""Accelerators that do not exist, in a server to match.

A device is busy while a task holds it. Power follows the load at once, and temperature follows the power
with a lag. The noise is seeded by the node's name.
"""

import math
import random
import uuid
from collections.abc import Set
from dataclasses import dataclass

from phalanx_agent.telemetry.source import Source
from phalanx_proto.protocol import Reading

CPUS_PER_DEVICE = 12
HOST_BYTES_PER_DEVICE = 128 << 30
INLET_CELSIUS = 25.0
RISE_AT_FULL_POWER_CELSIUS = 50.0
THERMAL_LAG_S = 20.0
IDLE_POWER_SHARE = 0.12


@dataclass(frozen=True, slots=True)
class Model:
    memory_gb: int
    power_watts: int
    variable: str = "CUDA_VISIBLE_DEVICES"


MODELS = {
    "A100": Model(80, 400),
    "H100": Model(80, 700),
    "H200": Model(141, 700),
    "B200": Model(180, 1000),
    "GB200": Model(186, 1200),
    "MI300X": Model(192, 750, "ROCR_VISIBLE_DEVICES"),
    "TPU-V4": Model(32, 192, "TPU_VISIBLE_CHIPS"),
}


class Simulated(Source):
    simulated = True

    def __init__(self, node: str, accelerator: str, count: int) -> None:
        self._model = MODELS[accelerator]
        self._random = random.Random(node)
        self.accelerator = accelerator if count else ""
        self.ids = tuple(f"GPU-{uuid.UUID(int=self._random.getrandbits(128))}" for _ in range(count))
        self.cpus = CPUS_PER_DEVICE * max(1, count)
        self.memory_bytes = HOST_BYTES_PER_DEVICE * max(1, count)
        self._celsius = dict.fromkeys(self.ids, INLET_CELSIUS + RISE_AT_FULL_POWER_CELSIUS * IDLE_POWER_SHARE)
        self._read_at: float | None = None

    def read(self, busy: Set[str], now: float) -> list[Reading]:
        settled = 0.0 if self._read_at is None else 1 - math.exp((self._read_at - now) / THERMAL_LAG_S)
        self._read_at = now
        readings = []
        for device in self.ids:
            load = min(1.0, self._random.gauss(0.95, 0.02)) if device in busy else 0.0
            share = IDLE_POWER_SHARE + (1 - IDLE_POWER_SHARE) * load
            target = INLET_CELSIUS + RISE_AT_FULL_POWER_CELSIUS * share
            self._celsius[device] += (target - self._celsius[device]) * settled
            readings.append(
                Reading(
                    device,
                    utilization=round(load, 2),
                    memory_used_bytes=int(self._model.memory_gb * 1e9 * (0.85 if device in busy else 0.005)),
                    temperature_celsius=round(self._celsius[device] + self._random.gauss(0, 0.3), 1),
                    power_watts=round(self._model.power_watts * share * self._random.gauss(1, 0.01), 1),
                )
            )
        return readings

    def environment(self, devices: tuple[str, ...]) -> dict[str, str]:
        if self._model.variable == "CUDA_VISIBLE_DEVICES":
            return super().environment(devices)
        return {self._model.variable: ",".join(str(self.ids.index(device)) for device in devices)}
