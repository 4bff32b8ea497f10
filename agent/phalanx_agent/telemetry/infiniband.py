"""The ports of InfiniBand and RoCE adapters, from sysfs."""

import os
import re
from pathlib import Path

from phalanx_agent.telemetry.source import Port, Sample, Source, SourceError

PORTS_MAX = 256
FILE_MAX_BYTES = 100

# Those that a bad cable or transceiver raises. Discards and overruns come of congestion too.
_ERRORS = ("symbol_error", "port_rcv_errors", "link_error_recovery", "local_link_integrity_errors")
_ACTIVE = (4, 5)  # The second is ACTIVE_DEFER: the link is getting over an error, and still carries traffic.


class InfiniBand(Source):
    name = "infiniband"
    period_s = 5.0  # Reading a counter is a call to the adapter's firmware.

    def __init__(self, root: str) -> None:
        self._root = Path(root)

    def sample(self) -> Sample:
        try:
            folders = sorted(self._root.glob("*/ports/[0-9]*"))
        except OSError as error:
            raise SourceError(f"{self._root} cannot be read: {error.strerror}") from None
        if len(folders) > PORTS_MAX:
            raise SourceError(f"{self._root} has {len(folders)} ports, and the most is {PORTS_MAX}")
        return Sample(ports=tuple(map(_port, folders)))


def _port(folder: Path) -> Port:
    name = f"{folder.parents[1].name}:{folder.name}"  # As NCCL_IB_HCA writes it.
    try:
        state = re.match(r"(\d+):", _text(folder / "state"))
    except PermissionError as error:
        raise SourceError(f"{folder / 'state'} cannot be read: {error.strerror}") from None
    except OSError:  # The adapter has failed or is going, which must not hide the others.
        return Port(name, up=False)
    if not state:
        raise SourceError(f"{folder / 'state'} holds no state such as `4: ACTIVE`")
    up = int(state[1]) in _ACTIVE
    counters = folder / "counters"
    errors = [_count(path) for each in _ERRORS if os.path.exists(path := counters / each)]
    return Port(
        name,
        up,
        rate_gbps=_rate(folder / "rate") if up else None,  # A dead link shows a rate all the same.
        downs=_count(counters / "link_downed"),
        # A sum with a part missing would seem to grow when that part came back.
        errors=sum(filter(None, errors)) if errors and None not in errors else None,
    )


def _rate(path: Path) -> float | None:
    found = _match(r"(\d+(?:\.\d+)?) Gb/sec", path)
    return float(found) if found else None


def _count(path: Path) -> int | None:
    found = _match(r"(\d+)$", path)  # Or `N/A (no PMA)`.
    return int(found) if found else None


def _match(pattern: str, path: Path) -> str | None:
    try:
        found = re.match(pattern, _text(path))
    except OSError:
        return None
    return found[1] if found else None


def _text(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return file.read(FILE_MAX_BYTES).decode(errors="replace").strip()
