"""How long one scrape holds up a large scheduler: `python -m deploy.scrape_cost`."""

import gc
import statistics
import time

from benchmarks.queue import Bench
from benchmarks.support import figures
from phalanx_scheduler.server.metrics import Metrics

NODES, WAITING = 16_384, 100_000


def main() -> None:
    bench, metrics, times_s = Bench(NODES), Metrics([]), []
    bench.fill(WAITING)
    gc.freeze()
    for _ in range(9):
        began_s = time.thread_time()
        families = metrics.of_state(bench.state, False, None)
        times_s.append(time.thread_time() - began_s)
    print(f"{NODES:,} nodes, {len(bench.state.attempts):,} jobs running and {WAITING:,} waiting")
    series = sum(len(family.samples) for family in families)
    print(f"{statistics.median(times_s) * 1000:.0f} ms of CPU for {series:,} series ({figures.machine()})")


if __name__ == "__main__":
    main()
