"""Readings of a clock among a script's attributes and variables, such as the time at which training began.

A callback that stops training after some hours must not count the time that the job was down, and a monotonic
clock means nothing on another node. So such a reading is moved on by the time between the save and its use.
A value is taken for one only if both attempts have set it to what the clock showed.
"""

import time
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

_CLOCKS = {"wall": time.time, "monotonic": time.monotonic}
_AHEAD_S = {"wall": 90 * 86_400, "monotonic": 0}  # A deadline is ahead of the clock.


class Clocks:
    def __init__(self) -> None:
        self._began = _now()
        self._readings: dict[
            object, str | None
        ] = {}  # Each place that has been judged has its clock, or none.

    def state(self) -> dict[str, Any]:
        readings = {place: clock for place, clock in self._readings.items() if clock}
        return {"began": self._began, "now": _now(), "readings": readings}

    def moved_on(self, value: Any, current: Any, place: object, saved: Mapping[str, Any]) -> Any:
        """`current` is what this attempt has set the value to."""
        if type(value) not in (float, datetime):
            return value
        now = _now()
        if place not in self._readings:
            fitting = (
                name
                for name in _CLOCKS
                if _could_be(current, name, self._began, now)
                and _could_be(value, name, saved["began"], saved["now"])
            )
            self._readings[place] = saved["readings"].get(place) or next(fitting, None)
        if not (clock := self._readings[place]):
            return value
        down_s = now[clock] - saved["now"][clock]
        return value + (timedelta(seconds=down_s) if type(value) is datetime else down_s)


def _now() -> dict[str, float]:
    return {name: read() for name, read in _CLOCKS.items()}


def _could_be(value: object, clock: str, began: Mapping[str, float], now: Mapping[str, float]) -> bool:
    seconds = value.timestamp() if type(value) is datetime else value
    return type(seconds) is float and began[clock] <= seconds <= now[clock] + _AHEAD_S[clock]
