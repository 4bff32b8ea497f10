"""What can be seen of a daemon from outside."""

import urllib.request
from pathlib import Path

import psutil

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def cpu_s(process: psutil.Process) -> float:
    """Of all its threads."""
    times = process.cpu_times()
    return times.user + times.system


def resident_mb(process: psutil.Process) -> float:
    return process.memory_info().rss / 1e6


def peak_mb(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def scrape(url: str) -> dict[str, float]:
    """By series, as each is written."""
    with _DIRECT.open(url, timeout=60) as response:
        lines = response.read().decode().splitlines()
    samples = (line.rpartition(" ") for line in lines if not line.startswith("#"))
    return {series: float(value) for series, _, value in samples}
