"""How long a scheduler with a large state takes to serve again after it is killed.

The time runs from the start of the process until it has committed a submission and answered. No agent is
connected, and the state file is in the page cache.
"""

import argparse
import statistics
import time
from collections.abc import Iterator

from benchmarks.scale import daemon, estate, readings
from benchmarks.scale.verdicts import Figure
from benchmarks.support import figures, scratch


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nodes", type=figures.count, default=16_384)
    parser.add_argument("--waiting", type=int, default=100_000)
    parser.add_argument("--variables", type=int, default=estate.VARIABLES, help="in each job's environment")
    parser.add_argument("--runs", type=figures.count, default=3)


def run(options: argparse.Namespace) -> Iterator[Figure]:
    times_s, cpus_s = [], []
    with scratch.directory() as root:
        made = estate.make(root / "state", options.nodes, options.waiting, options.variables)
        yield Figure("The state file", (made.directory / "state.db").stat().st_size / 1e6, "MB")
        with daemon.running(made) as scheduler:
            for _ in range(options.runs):
                scheduler.kill()
                began = time.monotonic()
                scheduler.start()
                with scheduler.client() as client:
                    client.submit(command=["true"], gpus=8, team="t0", clean_env=True)
                times_s.append(time.monotonic() - began)
                cpus_s.append(readings.cpu_s(scheduler.process))
            yield Figure(
                f"Serving again, median of {options.runs}", statistics.median(times_s), "s", at_most=5
            )
            yield Figure("Its CPU time until then", statistics.median(cpus_s), "s")
            yield Figure("Its memory then", readings.resident_mb(scheduler.process), "MB")
            yield Figure("Its memory at the peak", readings.peak_mb(scheduler.process), "MB", at_most=1000)
