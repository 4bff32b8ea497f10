"""NVIDIA GPUs as NVML and dcgm-exporter both describe them."""

import re
from dataclasses import dataclass

from phalanx_agent.health.signals import pci_address

_BUS_ID = re.compile(r"([0-9a-f]{4,8}):([0-9a-f]{2}):([0-9a-f]{2})", re.I)


@dataclass(frozen=True, slots=True)
class FoundGpu:
    uuid: str
    model: str
    address: str  # Empty if unknown.


def address_of(bus_id: str) -> str:
    found = _BUS_ID.match(bus_id)
    return pci_address(*found.groups()) if found else ""


def short_name(product: str) -> str:
    """What users call it: H100, for an NVIDIA H100 80GB HBM3."""
    model = re.search(r"\b[A-Z]{1,2}\d{1,4}[A-Z]?\b", product)
    return (model[0] if model else product.removeprefix("NVIDIA ").replace(" ", "-")).upper()
