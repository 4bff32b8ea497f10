"""False holds: healthy simulated nodes, with all their noise, under the agent's monitor on a virtual clock.

Each node has 8 devices and lives one day, busy and idle by turns. Half are cooled by liquid. Applications
fault and get killed, and each time the monitor looks as it does after a crash.
"""

import argparse
import random
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.support import figures
from phalanx_agent.health.monitor import Monitor
from phalanx_agent.health.record import Record
from phalanx_agent.health.rules import Rules
from phalanx_agent.health.signals import Signal
from phalanx_agent.settings import Settings
from phalanx_agent.telemetry.hardware import Load
from phalanx_agent.telemetry.simulated.physics import DAY_S
from phalanx_agent.telemetry.simulated.server import Simulated
from phalanx_proto.protocol import TaskId

JOB_S = 3600.0


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.health.noise", description=__doc__)
    parser.add_argument("--node-days", type=figures.count, default=1000)
    parser.add_argument("--period-s", type=float, default=Settings().telemetry_s, help="between samples")
    parser.add_argument("--processes", type=figures.count)
    options = parser.parse_args()
    with ProcessPoolExecutor(options.processes) as pool:
        days = pool.map(live_a_day, range(options.node_days), [options.period_s] * options.node_days)
        total = sum(days, Counter({"false holds": 0}))
    print(f"{options.node_days:,} node-days, sampled every {options.period_s:g} s")
    for name in sorted({"false holds", *total}):
        print(f"{name:24}{total[name]:12,}")


def live_a_day(seed: int, period_s: float) -> Counter[str]:
    draw, seen = random.Random(seed), Counter[str]()
    hardware = Simulated(f"node{seed}", "H100", 8, Path(), ("air", "liquid")[seed % 2])
    monitor, machine, [source] = Monitor(Rules(), hardware, Record()), hardware.machine, hardware.sources
    now, job_ends_at, held = 0.0, 0.0, False
    tasks: dict[TaskId, tuple[str, ...]] = {}
    while (now := now + period_s) < DAY_S:
        crash = bool(tasks) and now >= job_ends_at and draw.random() < 0.2
        if crash:
            address = draw.choice(machine.devices).address
            codes = draw.choice([(13, 13, 43), (31, 43), (45,) * 50])
            monitor.tell([Signal(address, f"xid:{code}", "") for code in codes], now, tasks)
            seen["application faults"] += 1
        sample = machine.sample(now)
        monitor.take(source, sample, now, tasks, crash=crash)
        seen["samples"] += 1
        seen["sensor glitches"] += sum(
            (reading.temperature_celsius or 0) > 100 for reading in sample.readings
        )
        was_held, held = held, any(fault.unfits_node for fault in monitor.health().faults)
        seen["false holds"] += held and not was_held
        if now >= job_ends_at:
            job_ends_at = now + draw.expovariate(1 / JOB_S)
            tasks = {TaskId(int(now), 1): hardware.ids} if draw.random() < 0.8 else {}
            hardware.bear(dict.fromkeys(hardware.ids, Load(draw.uniform(0.5, 1), 1)) if tasks else {})
    seen["corrected memory errors"] = sum(device.ecc_corrected for device in machine.devices)
    seen["link drops"] = sum(device.link_downs for device in machine.devices)
    return seen


if __name__ == "__main__":
    main()
