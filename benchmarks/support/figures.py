"""Reading a count from the command line, summing up timings, and naming the machine."""

import argparse
import math
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path

import psutil

_CPU_AT_START = psutil.cpu_times()


def count(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {number}")
    return number


def percentile(values: Sequence[float], percent: int) -> float:
    """By nearest rank, so it is always a value that was measured."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def verdict(measured: float, target: float) -> str:
    return "met" if measured <= target else "MISSED"


def machine() -> str:
    return f"{len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f}"


def stolen() -> str:
    """A virtual machine's load does not show the other guests of its host."""
    spent = {name: now - getattr(_CPU_AT_START, name) for name, now in psutil.cpu_times()._asdict().items()}
    wanted_s = sum(spent.values()) - spent["idle"] - spent["iowait"]
    return f"the host withheld {spent['steal'] / (wanted_s or 1):.0%} of the CPU time that was wanted"


def processor() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {names[0] if names else platform.machine()}"
