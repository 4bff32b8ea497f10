"""Phalanx against `slurm-tuned`, on each trace at its own load and at 90%.

It runs with the users of `slurm-tuned`, with ordinary users, and with every job adapted and preemptible.
Ordinary users are also run under `slurm`, to compare like with like. Each figure is a mean over the seeds.
One that misses its target is in bold.
"""

import argparse
import statistics
from collections.abc import Callable

from benchmarks.replay import runs
from benchmarks.support import figures
from phalanx_common.inputs.units import format_duration

SITES = {
    "rival": ("--policy=slurm-tuned",),
    "ordinary rival": ("--policy=slurm",),
    "default": (),
    "tuned users": runs.TUNED_USERS,
    "preemptible": runs.ALL_PREEMPTIBLE,
}
LOADS = {"own": "1", "90%": "90%"}
LOST_TARGET, WAIT_TARGET = 0.75, 0.5

Figure = Callable[[dict], float]
Mean = Callable[[str, Figure], float]  # It gives a figure's mean over the seeds, for one of the sites.


def add_options(parser: argparse.ArgumentParser) -> None:
    runs.add_options(parser)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--seeds", type=figures.count, default=3)


def run(options: argparse.Namespace) -> None:
    rows = [
        (trace, load)
        for trace in sorted(options.traces, key=lambda each: each not in runs.TUNED_ON)
        for load in options.loads
        if (trace, load) != ("Venus", "90%") and not (trace in runs.WINDOWS and load == "own")
    ]
    cases = {
        (trace, load, site): [runs.of(trace, LOADS[load], seed, *flags) for seed in range(options.seeds)]
        for trace, load in rows
        for site, flags in SITES.items()
    }
    results = runs.simulate_all((each for seeds in cases.values() for each in seeds), options)

    def mean_for(trace: str, load: str) -> Mean:
        return lambda site, figure: statistics.fmean(
            figure(results[each]) for each in cases[trace, load, site]
        )

    for cells in (_losses, _causes, _waits):
        table = [(trace, load, cells(mean_for(trace, load))) for trace, load in rows]
        runs.print_row("Trace", "Load", *table[0][2])
        runs.print_row("---", "---", *["--:"] * len(table[0][2]))
        for trace, load, row in table:
            runs.print_row(trace + " (tuned on)" * (trace in runs.TUNED_ON), load, *row.values())
        print()
    if unfinished := sum(sum(each["unfinished"].values()) for each in results.values()):
        print(f"{unfinished:,} jobs did not finish.")


def _losses(mean: Mean) -> dict[str, str]:
    def against(site: str, rival: str) -> str:
        ratio = mean(site, runs.lost_hours) / mean(rival, runs.lost_hours)
        return f"{_share(mean, site)}, {_marked(f'{ratio:.2f}x', ratio > LOST_TARGET)}"

    return {
        "Careful: `slurm-tuned`": _share(mean, "rival"),
        "Careful: Phalanx": against("tuned users", "rival"),
        "Ordinary: `slurm`": _share(mean, "ordinary rival"),
        "Ordinary: Phalanx": against("default", "ordinary rival"),
        "Ordinary, against careful": against("default", "rival").partition(", ")[2],
        "Preemptible": against("preemptible", "rival"),
    }


def _causes(mean: Mean) -> dict[str, str]:
    def lost_to(*causes: str) -> Figure:
        return lambda result: sum(result["lost_gpu_hours"][each] for each in causes)

    saves, placing = lost_to("saves", "faults"), lost_to("placement", "moves")
    return {
        "Saves and faults: `slurm-tuned`": _share(mean, "rival", saves),
        "Saves and faults: Phalanx": _share(mean, "tuned users", saves),
        "Placement and moves: `slurm-tuned`": _share(mean, "rival", placing),
        "Placement and moves: Phalanx": _share(mean, "tuned users", placing),
        "Preemption, if preemptible": _share(mean, "preemptible", lost_to("preemption")),
    }


def _share(mean: Mean, site: str, figure: Figure = runs.lost_hours) -> str:
    return f"{mean(site, figure) / mean(site, lambda each: each['gpu_hours']):.3%}"


def _waits(mean: Mean) -> dict[str, str]:
    theirs_s, their_largest_s = mean("rival", runs.wait_s), mean("rival", runs.largest_p99_s)
    careful, preemptible = (
        mean(site, runs.wait_s) / (theirs_s or 1) for site in ("tuned users", "preemptible")
    )

    def largest(site: str) -> str:
        ours_s = mean(site, runs.largest_p99_s)
        return _marked(format_duration(ours_s), ours_s > their_largest_s)

    return {
        "Mean, `slurm-tuned`": format_duration(theirs_s),
        "Careful": f"{careful:.2f}x",
        "Preemptible": _marked(f"{preemptible:.2f}x", preemptible > WAIT_TARGET),
        "p99 of the largest, `slurm-tuned`": format_duration(their_largest_s),
        "p99, careful": largest("tuned users"),
        "p99, preemptible": largest("preemptible"),
    }


def _marked(text: str, is_missed: bool) -> str:
    return f"**{text}**" if is_missed else text
