"""One job on 16,384 GPUs for 54 days, interrupted as often as Llama 3 was, against the best possible goodput.

The optimum is the standard model's for random failures, at its best interval. It counts no time for noticing
a fault. The second figure is the optimum for as many faults as that seed happened to bring.
"""

import argparse
import math
import statistics

from benchmarks.replay import runs
from benchmarks.support import figures, scratch
from phalanx_scheduler.model.settings import DAY_S

NODES, SPARE_NODES, DAYS, INTERRUPTIONS = 2048, 32, 54, 419


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seeds", type=figures.count, default=3)
    parser.add_argument("--save", type=figures.count, default=60, help="seconds")
    parser.add_argument("--startup", type=figures.count, default=300, help="seconds")


def run(options: argparse.Namespace) -> None:
    best = optimum(DAYS * DAY_S / INTERRUPTIONS, options.save, options.startup)
    print(f"Saves of {options.save} s and start-ups of {options.startup} s allow a goodput of {best:.2%}.")
    goodputs = []
    with scratch.directory() as folder:
        (trace := folder / "job.csv").write_text(
            f"id,submit_s,run_s,gpus\n1,0,{DAYS * DAY_S * best:.0f},{8 * NODES}\n"
        )
        flags = [
            str(trace),
            f"--nodes={NODES + SPARE_NODES}",
            f"--fault-rate={1000 * INTERRUPTIONS / DAYS / NODES}",
        ]
        flags += [f"--save-time={options.save}s", f"--startup-time={options.startup}s", "--spread-penalty=0%"]
        for seed in range(options.seeds):
            result = runs.simulate((*flags, f"--seed={seed}"))
            goodputs.append(result["useful_gpu_hours"] * 3600 / (8 * NODES * result["span_s"]))
            own = optimum(result["span_s"] / result["interruptions"], options.save, options.startup)
            print(
                f"seed {seed}: {goodputs[-1]:.2%}, {result['interruptions']} faults ({own:.2%})",
                flush=True,
            )
    short = 100 * (best - statistics.fmean(goodputs))
    print(f"Mean {statistics.fmean(goodputs):.2%}, {short:.2f} points short: {figures.verdict(short, 1)}")


def optimum(mtbf_s: float, save_s: float, restart_s: float) -> float:
    def useful(interval_s: float) -> float:
        return interval_s / (
            mtbf_s * math.exp(restart_s / mtbf_s) * math.expm1((interval_s + save_s) / mtbf_s)
        )

    return max(map(useful, range(1, int(mtbf_s))))
