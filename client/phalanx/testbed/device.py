"""A rank's simulated devices, which slow it down or kill it as real ones would."""

import json
import os
import threading
import time
from pathlib import Path
from typing import Any

SLICE_S = 0.05
EXCHANGE_SHARE = 0.1  # Of a step's computing, on a link at its full rate.


class DeviceError(Exception):
    pass


class Devices:
    """On a real node there is no state to read, and nothing ever goes wrong."""

    def __init__(self) -> None:
        env = os.environ
        self._path = env.get("PHALANX_SIMULATED_STATE")
        self._indices = [int(index) for index in env.get("PHALANX_SIMULATED_DEVICES", "").split(",") if index]
        rank, ranks = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
        self._indices = self._indices[rank::ranks] or self._indices[:1]
        self._needs_network = int(env.get("GROUP_WORLD_SIZE", 1)) > 1
        self._at_start = self._read()

    def compute(self, work_s: float) -> bool:
        """Takes as long as that work would. Says whether the result is right."""
        while True:
            states = self._check()
            if work_s <= 0:
                return not any(state["corrupt"] for state in states)
            speed = min((state["speed"] for state in states), default=1)
            time.sleep(slice_s := min(SLICE_S, work_s / speed))
            work_s -= slice_s * speed + 1e-9

    def exchange(self, work_s: float) -> None:
        """Adds what a slow link would."""
        speed = min((state["link_speed"] for state in self._check()), default=1)
        if self._needs_network and speed < 1:
            time.sleep(work_s * EXCHANGE_SHARE * (1 / speed - 1))

    def _check(self) -> list[dict[str, Any]]:
        states = self._read()
        for index, before, now in zip(self._indices, self._at_start, states, strict=False):
            if not now["speed"] or now["kills"] > before["kills"]:
                raise DeviceError(f"simulated device {index}: unspecified launch failure")
            if self._needs_network and not now["link_speed"]:
                raise DeviceError(f"simulated device {index}: its network link is down")
            if now["stalls"] > before["stalls"]:
                threading.Event().wait()
        return states

    def _read(self) -> list[dict[str, Any]]:
        try:
            states = json.loads(Path(self._path).read_bytes()) if self._path and self._indices else None
        except (FileNotFoundError, PermissionError):  # Only the agent's own account can read it.
            return []
        return [states[index] for index in self._indices] if states else []
