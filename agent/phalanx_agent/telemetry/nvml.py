"""Real NVIDIA GPUs, through NVML."""

import re
from collections.abc import Callable, Set
from typing import Any, TypeVar

import pynvml
import structlog

from phalanx_agent.telemetry.source import Source
from phalanx_proto.protocol import Reading

T = TypeVar("T")

log = structlog.get_logger()


def discover() -> Source:
    """The node's NVIDIA GPUs, or a node with no devices if it has none."""
    try:
        pynvml.nvmlInit()
        return Nvml() if pynvml.nvmlDeviceGetCount() else Source()
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            log.warning("nvml-unusable", error=str(error), remedy="check the driver; serving with no GPUs")
        return Source()


class Nvml(Source):
    def __init__(self) -> None:
        super().__init__()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        self._handles = {pynvml.nvmlDeviceGetUUID(handle): handle for handle in handles}
        self.ids = tuple(self._handles)
        self.accelerator = short_name(pynvml.nvmlDeviceGetName(handles[0]))

    def read(self, busy: Set[str], now: float) -> list[Reading]:
        return [_reading(device, handle) for device, handle in self._handles.items()]


def short_name(product: str) -> str:
    """ "NVIDIA H100 80GB HBM3" is what users call an H100."""
    model = re.search(r"\b[A-Z]{1,2}\d{1,4}[A-Z]?\b", product)
    return (model[0] if model else product.removeprefix("NVIDIA ").replace(" ", "-")).upper()


def _reading(device: str, handle: Any) -> Reading:
    return Reading(
        device,
        utilization=_if_known(lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100),
        memory_used_bytes=_if_known(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).used),
        temperature_celsius=_if_known(
            lambda: pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU)
        ),
        power_watts=_if_known(lambda: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000),
    )


def _if_known(query: Callable[[], T]) -> T | None:
    try:
        return query()
    except pynvml.NVMLError:
        return None
