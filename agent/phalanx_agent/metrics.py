"""The agent's Prometheus metrics, built from live state at each scrape."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from phalanx_agent.node import Node
from phalanx_proto.protocol import Reading

_DEVICE_GAUGES = (
    ("utilization", "phalanx_gpu_utilization_ratio", "Share of time in which the device was busy."),
    ("memory_used_bytes", "phalanx_gpu_memory_used_bytes", "Device memory in use."),
    ("temperature_celsius", "phalanx_gpu_temperature_celsius", "Temperature of the chip."),
    ("power_watts", "phalanx_gpu_power_watts", "Power drawn by the board."),
)


@dataclass(frozen=True, slots=True)
class View:
    node: Node
    readings: list[Reading]
    tasks: list[tuple[str, ...]]
    connected: bool


def registry(look: Callable[[], View]) -> CollectorRegistry:
    metrics = CollectorRegistry()
    ProcessCollector(registry=metrics)
    metrics.register(_Live(look))
    return metrics


class _Live(Collector):
    def __init__(self, look: Callable[[], View]) -> None:
        self._look = look

    def collect(self) -> Iterator[Metric]:
        view = self._look()
        name, inventory = view.node.name, view.node.inventory
        for metric, text, value in (
            ("phalanx_agent_connected", "1 while the agent has a stream to the scheduler.", view.connected),
            ("phalanx_agent_tasks", "Tasks whose processes are alive.", len(view.tasks)),
        ):
            family = GaugeMetricFamily(metric, text, labels=["node"])
            family.add_metric([name], value)
            yield family
        for field, metric, text in _DEVICE_GAUGES:
            family = GaugeMetricFamily(metric, text, labels=["node", "device", "accelerator", "simulated"])
            for reading in view.readings:
                if (figure := getattr(reading, field)) is not None:
                    labels = [name, reading.device, inventory.accelerator, str(inventory.simulated).lower()]
                    family.add_metric(labels, figure)
            yield family
