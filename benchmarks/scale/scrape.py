"""How long a scrape of a large scheduler takes, and how long it holds up heartbeats.

Every node has a light agent, the cluster is full, and the queue is long. One more agent times its beats, 5 ms
apart, during each scrape and for as long after it. The target for a beat is that for any pause.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.scale import crowd, daemon, echo, estate, readings
from benchmarks.scale.verdicts import Figure
from benchmarks.support import figures, scratch

BEAT_GAP_S = 0.005
QUIET_S = 5.0


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nodes", type=figures.count, nargs="+", default=[5000, 16_384])
    parser.add_argument("--waiting", type=int, default=100_000)
    parser.add_argument("--scrapes", type=figures.count, default=10)


def run(options: argparse.Namespace) -> Iterator[Figure]:
    for nodes in options.nodes:
        yield Figure("Nodes", nodes)
        with scratch.directory() as root:
            made = estate.make(root / "state", nodes, options.waiting)
            with (
                daemon.running(made) as scheduler,
                crowd.running(made, scheduler.address, nodes - 1),
                echo.attached(made, scheduler.address, nodes - 1) as beat,
            ):
                with scheduler.client() as client:
                    client.drain(f"n{nodes - 1}")  # So that it gets no orders but its answers.
                    _wait_until_full(client)
                yield from _measure(scheduler, beat, options.scrapes)


def _wait_until_full(client) -> None:
    """The last tenth is filled as the agents arrive."""
    last = None
    while last != (last := client.events(kind="job-starting", last=1)):
        time.sleep(QUIET_S)


def _measure(scheduler: daemon.Daemon, beat: Callable[[], float], scrapes: int) -> Iterator[Figure]:
    def beats_ms(is_over: Callable[[], bool]) -> Iterator[float]:
        while not is_over():
            yield 1000 * beat()
            time.sleep(BEAT_GAP_S)

    times_s, during_ms, between_ms = [], [], []
    with ThreadPoolExecutor(1) as thread:
        for _ in range(scrapes):
            began = time.monotonic()
            scraping = thread.submit(lambda: (len(readings.scrape(scheduler.metrics_url)), time.monotonic()))
            during_ms += [1000 * beat(), *beats_ms(scraping.done)]
            series, ended = scraping.result()
            times_s.append(ended - began)
            between_ms += beats_ms(thread.submit(time.sleep, times_s[-1]).done)
    yield Figure("  Series", series)
    yield Figure(f"  A scrape, median of {scrapes}", statistics.median(times_s), "s", at_most=1)
    yield Figure("    at worst", max(times_s), "s")
    for when, times_ms, most in (("during a scrape", during_ms, 100), ("between scrapes", between_ms, None)):
        yield Figure(f"  A beat's round trip {when}, median", statistics.median(times_ms), "ms")
        yield Figure("    at worst", max(times_ms), "ms", at_most=most)
    yield Figure("  The scheduler's memory", readings.resident_mb(scheduler.process), "MB")
