"""The deterministic fault simulation, over many seeds: `python -m benchmarks.simulation [--seeds N]`.

`--first S --seeds 1` replays one seed, with its traceback.
"""

import argparse
import collections
import multiprocessing
import sys
import time

from tests.simulation.scenario import play


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--processes", type=int, help="The default is one for each CPU.")
    arguments = parser.parse_args()
    if arguments.seeds == 1:
        play(arguments.first)

    began, totals, failures = time.monotonic(), collections.Counter(), 0
    seeds = range(arguments.first, arguments.first + arguments.seeds)
    with multiprocessing.Pool(arguments.processes) as pool:
        for seed, (counts, failure) in zip(seeds, pool.imap(_try, seeds, chunksize=10), strict=True):
            totals += counts
            if failure:
                failures += 1
                print(f"seed {seed}: {failure[:400]}", flush=True)
    for what, number in sorted(totals.items()):
        print(f"{number:>10,}  {what}")
    print(f"{len(seeds):,} seeds in {time.monotonic() - began:.0f} s; {failures} failed")
    sys.exit(failures > 0)


def _try(seed):
    try:
        world = play(seed)
    except Exception as error:
        return collections.Counter(), repr(error)
    counts = collections.Counter()
    for job_id in world.acknowledged.values():
        counts[f"jobs {world.state(job_id)}"] += 1
        counts.update(f"attempts ended by {attempt.cause}" for attempt in world.attempts(job_id))
    return counts, None


if __name__ == "__main__":
    main()
