"""Whether the compiled build gives the plain one's results: `python -m benchmarks.builds COMPILED_PYTHON`.

Each plays seeds of the fault simulation, and replays a random trace on every example cluster.
"""

import argparse
import hashlib
import os
import random
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.support import figures, scratch
from phalanx_scheduler.core import cluster
from tests.simulation.scenario import play

CLUSTERS = Path(__file__).parents[1] / "examples" / "clusters"
ASSUMED = ("--load=90%", "--fault-rate=20", "--preemptible=30%", "--spares=1", "--json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("compiled", nargs="?", help="Without it, this prints its own build's results.")
    parser.add_argument("--seeds", type=figures.count, default=50)
    parser.add_argument("--jobs", type=figures.count, default=300)
    options = parser.parse_args()
    if options.compiled is None:
        print("plain" if cluster.__file__.endswith(".py") else "compiled")
        for name, result in _results(options.seeds, options.jobs):
            print(f"{name}: {hashlib.sha256(result.encode()).hexdigest()[:16]}")
        return

    plain, compiled = (_ask(python, options) for python in (sys.executable, options.compiled))
    if (plain[0], compiled[0]) != ("plain", "compiled"):
        sys.exit(
            f"this Python has the {plain[0]} build, and the one that was named has the {compiled[0]} one"
        )
    different = [one for one, other in zip(plain[1:], compiled[1:], strict=True) if one != other]
    for line in different:
        print(f"{line.partition(':')[0]} differs")
    print(f"{len(plain) - 1 - len(different)} of {len(plain) - 1} results are the same")
    sys.exit(bool(different))


def _ask(python: str, options: argparse.Namespace) -> list[str]:
    command = [python, "-m", "benchmarks.builds", f"--seeds={options.seeds}", f"--jobs={options.jobs}"]
    env = os.environ | {"PYTHONHASHSEED": "0"}
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=env).stdout.splitlines()


def _results(seeds: int, jobs: int) -> Iterator[tuple[str, str]]:
    for seed in range(seeds):
        world = play(seed)
        records = [(world.job(each).status, world.attempts(each)) for each in world.acknowledged.values()]
        yield f"seed {seed}", repr(records)
    with scratch.directory() as folder:
        (trace := folder / "trace.csv").write_text(_trace(jobs))
        runs = {"every policy": ("--nodes=32", "--policy=all")} | {
            path.name: (f"--cluster-file={path}", "--workload=llama3-8b")
            for path in sorted(CLUSTERS.glob("*.yaml"))
        }
        for name, flags in runs.items():
            command = [sys.executable, "-m", "phalanx", "simulate", trace, *flags, *ASSUMED]
            yield name, subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _trace(jobs: int) -> str:
    draw, rows = random.Random(0), ["job_id,user,arrival_s,service_sec,gpu_count"]
    for job in range(jobs):
        gpus = draw.choice([1, 2, 4, 8, 16, 32, 64, 128])
        rows.append(f"{job},user{draw.randrange(8)},{60 * job},{draw.lognormvariate(8, 1.5):.0f},{gpus}")
    return "\n".join(rows) + "\n"


if __name__ == "__main__":
    main()
