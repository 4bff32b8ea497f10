"""Readings of a clock among a script's attributes and variables, such as the time at which training began.

A callback that stops training after some hours must not count the time that the job was down, and a monotonic
clock means nothing on another node. So such a reading is moved on by the time between the save and its use.
A value is taken for one if it is what the clock showed in the old attempt, or a deadline that both have set.
"""

import re
import time
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

_CLOCKS = {"wall": time.time, "monotonic": time.monotonic}
_SLACK_S = 60  # The hooks that begin training may come so much sooner or later in another attempt.
_AHEAD_MAX_S = 90 * 86_400
_LABEL = re.compile(r"(?i)(^|_)(id|name|seed|stamp|timestamp|version)$")  # Such a time only names something.


class Clocks:
    def __init__(self) -> None:
        self._began = _now()
        # Each place that has been judged has its clock, or none.
        self._readings: dict[object, str | None] = {}

    def state(self) -> dict[str, Any]:
        readings = {place: clock for place, clock in self._readings.items() if clock}
        return {"began": self._began, "now": _now(), "readings": readings}

    def moved_on(self, value: Any, current: Any, place: tuple[object, ...], saved: Mapping[str, Any]) -> Any:
        """`current` is what this attempt has set the value to."""
        if _seconds(value) is None or _LABEL.search(str(place[-1])):
            return value
        if place not in self._readings:
            fitting = (each for each in _CLOCKS if self._is_reading(value, current, each, saved))
            self._readings[place] = saved["readings"].get(place) or next(fitting, None)
        if not (clock := self._readings[place]):
            return value
        down_s = _now()[clock] - saved["now"][clock]
        return value + (timedelta(seconds=down_s) if type(value) is datetime else type(value)(down_s))

    def _is_reading(self, value: Any, current: Any, clock: str, saved: Mapping[str, Any]) -> bool:
        """A monotonic clock may show a number as small as a sum of losses, so it needs more proof."""
        old, new, began = _seconds(value) or 0, _seconds(current), saved["began"][clock]
        if not int(began) <= old <= saved["now"][clock] + _AHEAD_MAX_S or old == new:
            return False
        if clock == "monotonic" and any(each is not None and each % 1 == 0 for each in (old, new)):
            return False  # A round number is a setting, such as a temperature that began at 5,000.
        if old <= saved["now"][clock] and (clock == "wall" or current is None):
            return True
        if new is None or new < int(self._began[clock]):
            return False
        was_read = old <= saved["now"][clock] and new <= _now()[clock]
        return was_read or abs((new - self._began[clock]) - (old - began)) <= _SLACK_S


def _now() -> dict[str, float]:
    return {name: read() for name, read in _CLOCKS.items()}


def _seconds(value: Any) -> float | None:
    return value.timestamp() if type(value) is datetime else value if type(value) in (int, float) else None
