"""What the agent needs from a node's hardware. By itself, this is a node with no devices."""

import os
from collections.abc import Set

import psutil

from phalanx_proto.protocol import Reading


class Source:
    simulated = False

    def __init__(self) -> None:
        self.accelerator = ""
        self.ids: tuple[str, ...] = ()
        self.cpus = len(os.sched_getaffinity(0))
        self.memory_bytes = psutil.virtual_memory().total

    def read(self, busy: Set[str], now: float) -> list[Reading]:
        """`busy` names the devices that tasks hold. May block."""
        return []

    def environment(self, devices: tuple[str, ...]) -> dict[str, str]:
        """The variables that show a task these devices alone. Empty shows none, where unset shows all."""
        # By UUID, because CUDA and NVML may number devices differently.
        return {"CUDA_VISIBLE_DEVICES": ",".join(devices)}
