"""What a fleet of light agents costs the scheduler, how soon it misses one, and how soon all are back.

The cluster is 90% full of jobs that report their steps. The scheduler is killed and started again at once,
and the time runs until the last agent has its orders. Last, a few agents fall silent. Any other node that was
lost at any time is a false loss.
"""

import argparse
import contextlib
import random
import statistics
import time
from collections.abc import Iterator
from urllib.error import HTTPError

from benchmarks.scale import crowd, daemon, estate, readings
from benchmarks.scale.verdicts import Figure
from benchmarks.support import figures, scratch
from phalanx.client import Client

SILENCED = 20
LOSS_S = 300.0
SCRAPES_MAX = 10


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nodes", type=figures.count, default=5000)
    parser.add_argument("--waiting", type=int, default=0)
    parser.add_argument("--seconds", type=figures.count, default=30, help="over which CPU time is taken")


def run(options: argparse.Namespace) -> Iterator[Figure]:
    with scratch.directory() as root:
        made = estate.make(root / "state", options.nodes, options.waiting)
        with (
            daemon.running(made) as scheduler,
            crowd.running(made, scheduler.address, options.nodes) as fleet,
            scheduler.client() as client,
        ):
            yield Figure("Agents", options.nodes)
            yield Figure("Tasks that they report", sum(map(len, made.running.values())))
            beat_s = _beat_s(scheduler)
            yield Figure("The beat", beat_s, "s")
            yield Figure("Agents with no relay", fleet.wait_for_relays())
            time.sleep(2 * beat_s)
            yield Figure("The scheduler's CPU", _share(scheduler, options.seconds), "cores", at_most=0.25)
            yield Figure("Its memory", readings.resident_mb(scheduler.process), "MB")

            scheduler.kill()
            began = time.monotonic()
            scheduler.start()
            fleet.wait_until_connected()
            yield Figure("All are back after a restart", time.monotonic() - began, "s", at_most=15)
            yield Figure("The scheduler's CPU time until then", readings.cpu_s(scheduler.process), "s")

            time.sleep(2 * beat_s)
            silenced = random.Random(0).sample(range(options.nodes), min(SILENCED, 1 + options.nodes // 10))
            fleet.freeze(silenced)
            yield from _detection(client, {f"n{number}" for number in silenced}, time.time())


def _beat_s(scheduler: daemon.Daemon) -> float:
    """The scheduler may still be too busy with the arrivals for a scrape."""
    for _ in range(SCRAPES_MAX):
        with contextlib.suppress(HTTPError):
            return readings.scrape(scheduler.metrics_url)["phalanx_beat_seconds"]
    raise SystemExit(f"the scheduler refused {SCRAPES_MAX} scrapes in a row")


def _share(scheduler: daemon.Daemon, seconds: float) -> float:
    began, began_cpu_s = time.monotonic(), readings.cpu_s(scheduler.process)
    time.sleep(seconds)
    return (readings.cpu_s(scheduler.process) - began_cpu_s) / (time.monotonic() - began)


def _detection(client: Client, silenced: set[str], since: float) -> Iterator[Figure]:
    while not silenced <= {event.node for event in client.events(kind="node-lost")}:
        if time.time() > since + LOSS_S:
            raise SystemExit(f"a silent node was not lost in {LOSS_S:g} s")
        time.sleep(1)
    for state, false_most in (("suspect", None), ("lost", 0)):
        events = client.events(kind=f"node-{state}")
        after_s = [event.at.timestamp() - since for event in events if event.node in silenced]
        true_s = [seconds for seconds in after_s if seconds > 0]
        yield Figure(f"A silent node is {state} after, median", statistics.median(true_s), "s")
        yield Figure("  at worst", max(true_s), "s", at_most=5 if state == "suspect" else None)
        yield Figure(f"Nodes falsely {state}", len(events) - len(true_s), at_most=false_most)
