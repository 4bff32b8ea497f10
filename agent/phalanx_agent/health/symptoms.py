"""From figures to signals: what is wrong in a reading, and what only shows over time."""

from collections import deque
from collections.abc import Iterator

from phalanx_agent.health.rules import Limits
from phalanx_agent.health.signals import Signal
from phalanx_agent.telemetry.source import Port, Sample
from phalanx_proto.protocol import Reading

HARDWARE_THERMAL, POWER_BRAKE = 0x40, 0x80  # Among NVML's reasons for a lower clock.


def amiss(reading: Reading, limits: Limits) -> Iterator[tuple[str, str]]:
    """Each field that is wrong, with the name of its signal."""
    if reading.row_remap_failed:
        yield "row_remap_failed", "row-remap-failed"
    if reading.ecc_uncorrected:
        yield "ecc_uncorrected", "ecc-uncorrected"
    own = reading.slowdown_celsius or 0  # Ada and later may give a margin near zero, not a temperature.
    if (reading.temperature_celsius or 0) >= (own if own > 50 else limits.gpu_celsius):
        yield "temperature_celsius", "overheating"
    if (reading.memory_celsius or 0) >= limits.memory_celsius:
        yield "memory_celsius", "overheating"
    if reasons := reading.clock_reasons:
        if reasons & HARDWARE_THERMAL:
            yield "clock_reasons", "overheating"
        if reasons & POWER_BRAKE:
            yield "clock_reasons", "power-brake"


class Symptoms:
    """Follows the samples of one source."""

    def __init__(self, limits: Limits, best_gbps: dict[str, float]) -> None:
        """`best_gbps` has each port that was ever up, and is kept current. The others are not cabled."""
        self._limits = limits
        self._best_gbps = best_gbps
        self._totals: dict[tuple[str, str], int] = {}
        self._rises: dict[tuple[str, str], deque[tuple[float, int]]] = {}

    def forget(self) -> None:
        self._rises.clear()

    def events(self, sample: Sample) -> Iterator[Signal]:
        for reading in sample.readings:  # The total stays up after a contained error, so only a rise counts.
            if rise := self._rise((reading.device, "uncorrected"), reading.ecc_uncorrected):
                yield Signal(reading.device, "ecc-uncorrected", f"ecc_uncorrected rose by {rise}")

    def conditions(self, sample: Sample, now: float, *, idle: bool) -> Iterator[Signal]:
        limits = self._limits
        for reading in sample.readings:
            for field, name in amiss(reading, limits):
                if name != "ecc-uncorrected":
                    yield Signal(reading.device, name, f"{field} is {getattr(reading, field):g}")
            if rose := self._mounts(reading.device, "ecc", reading.ecc_corrected, limits.ecc_corrected, now):
                yield Signal(reading.device, "ecc-rising", f"corrected errors {rose}")
        if sample.ports is not None:
            for port in sample.ports:
                yield from self._port(port, now)
            for name in sorted(self._best_gbps.keys() - {port.name for port in sample.ports}):
                yield Signal(name, "link-down", "the port has vanished")
        for disk in sample.disks:
            if not disk.writable:
                yield Signal(disk.path, "disk-unwritable", "it cannot be written to")
            elif disk.free_bytes < limits.disk_free_bytes:
                yield Signal(disk.path, "disk-full", f"{disk.free_bytes >> 20} MiB are free")
        available = sample.memory_available_bytes
        if idle and available is not None and available < limits.memory_available_bytes:
            yield Signal("", "low-memory", f"{available >> 20} MiB are available")

    def _port(self, port: Port, now: float) -> Iterator[Signal]:
        best_gbps, limits = self._best_gbps.get(port.name), self._limits
        if not port.up:
            if best_gbps is None:
                return
            yield Signal(port.name, "link-down", "the port was up before")
        elif best_gbps is None or (port.rate_gbps or 0) > best_gbps:
            self._best_gbps[port.name] = port.rate_gbps or 0
        elif port.rate_gbps and port.rate_gbps < best_gbps:
            yield Signal(port.name, "link-degraded", f"{port.rate_gbps:g} Gb/s, and was {best_gbps:g}")
        if rose := self._mounts(port.name, "downs", port.downs, limits.link_downs, now):
            yield Signal(port.name, "link-flapping", f"times down {rose}")
        if rose := self._mounts(port.name, "errors", port.errors, limits.link_errors, now):
            yield Signal(port.name, "link-errors", f"errors {rose}")

    def _mounts(self, device: str, counter: str, total: int | None, limit: int, now: float) -> str:
        """Says by how much a counter has risen within the window, if that reaches the limit."""
        key = (device, counter)
        if rise := self._rise(key, total):
            self._rises.setdefault(key, deque()).append((now, rise))
        rises = self._rises.get(key)
        if not rises:
            return ""
        while rises and rises[0][0] < now - self._limits.window_s:
            rises.popleft()
        lately = sum(rise for _, rise in rises)
        return f"rose by {lately:,} within {self._limits.window_s:g} s" if lately >= limit else ""

    def _rise(self, key: tuple[str, str], total: int | None) -> int:
        before = self._totals.get(key)
        if total is None or total == before:
            return 0
        self._totals[key] = total
        return 0 if before is None else max(0, total - before)  # It falls when it is reset.
