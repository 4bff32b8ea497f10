"""What dcgm-exporter says of each GPU, under the names that it used before release 4.9 or since."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

from phalanx_agent.health.signals import Signal, pci_address

PREFIX = "DCGM_FI_DEV_"

# The figure that each name gives, and what turns it into that figure's unit.
_FIGURES: dict[str, tuple[str, float]] = {
    "GPU_TEMP": ("gpu_celsius", 1),
    "GPU_TEMP_CELSIUS": ("gpu_celsius", 1),
    "MEMORY_TEMP": ("memory_celsius", 1),
    "MEMORY_TEMP_CELSIUS": ("memory_celsius", 1),
    "SLOWDOWN_TEMP": ("slowdown_celsius", 1),
    "POWER_USAGE": ("power_watts", 1),
    "BOARD_POWER_WATTS": ("power_watts", 1),
    "GPU_UTIL": ("utilization", 0.01),
    "GPU_UTIL_RATIO": ("utilization", 1),
    "FB_USED": ("memory_used_bytes", 1 << 20),
    "FB_USED_BYTES": ("memory_used_bytes", 1),
    "XID_ERRORS": ("last_xid", 1),
    "XID_ERROR": ("last_xid", 1),
    "ROW_REMAP_FAILURE": ("row_remap_failed", 1),
    "ROW_REMAP_FAILED": ("row_remap_failed", 1),
    "ECC_DBE_VOL_TOTAL": ("ecc_uncorrected", 1),
    "CLOCK_THROTTLE_REASONS": ("clock_reasons", 1),
    "CLOCKS_EVENT_REASONS": ("clock_reasons", 1),
}
_HARDWARE_THERMAL, _POWER_BRAKE = 0x40, 0x80
_PCI = re.compile(r"([0-9a-f]{4,8}):([0-9a-f]{2}):([0-9a-f]{2})", re.I)


class ExporterFormatError(ValueError):
    """The message names the line."""


@dataclass(slots=True)
class Gpu:
    device: str
    uuid: str
    figures: dict[str, float] = field(default_factory=dict)  # What is absent is unknown, not zero.
    sources: dict[str, tuple[int, str]] = field(default_factory=dict)  # The line that gave each.


def read(lines: Iterable[str]) -> list[Gpu]:
    gpus: dict[str, Gpu] = {}
    for number, line in enumerate(lines, 1):
        if not line.lstrip().upper().startswith(PREFIX):
            continue
        try:
            [sample] = next(iter(text_string_to_metric_families(line.strip()))).samples
        except (ValueError, IndexError, StopIteration):
            raise ExporterFormatError(f"line {number} is not a metric with labels and a value") from None
        labels = {name.lower(): value for name, value in sample.labels.items()}
        uuid, index = (
            labels.get("uuid", ""),
            f"{labels.get('hostname', '')} gpu {labels.get('gpu', '?')}".strip(),
        )
        address = _PCI.match(labels.get("pci_bus_id", ""))
        gpu = gpus.setdefault(
            uuid or index, Gpu(pci_address(*address.groups()) if address else uuid or index, uuid)
        )
        figure, scale = _FIGURES.get(sample.name.upper().removeprefix(PREFIX), ("", 1))
        # A GPU is repeated for each MIG instance and each pod, and the worst figure is the one that matters.
        if (
            figure
            and _is_a_value(sample.value)
            and sample.value * scale >= gpu.figures.get(figure, -math.inf)
        ):
            gpu.figures[figure] = sample.value * scale
            gpu.sources[figure] = (number, f"{sample.name} {sample.value:g}")
    return list(gpus.values())


def signals(gpu: Gpu, limit: Callable[[str], float]) -> Iterator[Signal]:
    figures = gpu.figures
    reasons = int(figures.get("clock_reasons", 0))
    for figure, is_amiss, name in (
        ("last_xid", figures.get("last_xid", 0) > 0, f"xid:{figures.get('last_xid', 0):.0f}"),
        ("row_remap_failed", figures.get("row_remap_failed", 0) > 0, "row-remap-failed"),
        ("ecc_uncorrected", figures.get("ecc_uncorrected", 0) > 0, "ecc-uncorrected"),
        ("gpu_celsius", figures.get("gpu_celsius", -math.inf) >= _too_hot(figures, limit), "overheating"),
        (
            "memory_celsius",
            figures.get("memory_celsius", -math.inf) >= limit("memory_celsius"),
            "overheating",
        ),
        ("clock_reasons", reasons & _HARDWARE_THERMAL, "overheating"),
        ("clock_reasons", reasons & _POWER_BRAKE, "power-brake"),
    ):
        if is_amiss:
            line, evidence = gpu.sources[figure]
            yield Signal(gpu.device, name, evidence, line, gpu.uuid)


def _too_hot(figures: dict[str, float], limit: Callable[[str], float]) -> float:
    own = figures.get("slowdown_celsius", 0)  # Ada and later give a margin near zero here, not a temperature.
    return own if own > 50 else limit("gpu_celsius")


def _is_a_value(value: float) -> bool:
    """DCGM's markers for "no value" can leak. There are 16 from each of three bases."""
    is_marker = any(base <= value < base + 16 for base in (0x7FFFFFF0, 2**47)) or value >= 2.0**63 - 2048
    return math.isfinite(value) and not is_marker
