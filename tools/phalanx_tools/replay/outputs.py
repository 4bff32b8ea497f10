"""Writes the results of a replay: a table on the terminal, the schedule as CSV, and the HTML report.

No file is touched until its whole content is ready.
"""

import contextlib
import csv
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from phalanx_common.errors import InputError
from phalanx_common.inputs.textfile import file_name
from phalanx_common.inputs.units import format_duration
from phalanx_scheduler.model.attempts import Attempt
from phalanx_scheduler.simulator.clock import EPOCH
from phalanx_scheduler.simulator.results import LOSSES, Fact, Result, Spread, Study
from phalanx_scheduler.simulator.trace import TracedJob
from phalanx_tools.output import csv_text, money, plain, print_table
from phalanx_tools.replay.verdict import verdict


def print_study(study: Study) -> None:
    results = study.results
    _show_facts(f"{study.title}, replayed on simulated nodes", study.inputs)
    _show_facts("Assumed", study.assumptions)
    rows: dict[str, Callable[[Result], str]] = {
        "Jobs finished": lambda each: f"{each.finished:,}",
        "Wait: mean, p50, p99": lambda each: _spread(each.wait),
        "Wait for a first start": lambda each: _spread(each.first_wait),
        "Completion time": lambda each: _spread(each.completion),
        "Utilisation": lambda each: f"{each.utilisation:.1%}",
        "Goodput": lambda each: f"{each.goodput:.2%}",
        "GPU-hours held": lambda each: _amount(each.gpu_hours),
        **{f"  lost to {cause}": _lost(cause) for cause in LOSSES},
        "Hours lost, start-up aside": lambda each: _share_of_held(each.hours_lost, each),
        "Node faults; jobs hit": lambda each: f"{each.node_faults:,}; {each.interruptions:,}",
        "Preemptions; moves": lambda each: f"{each.preemptions:,}; {each.moves:,}",
        f"Fairness among {results[0].fairness_among}": lambda each: f"{each.fairness:.3f}",
        "Cost": lambda each: "no price" if each.cost is None else money(each.cost),
        "Energy": lambda each: f"{_amount(each.energy_kwh)} kWh",
    }
    print_table(
        ["", *(plain(each.name) for each in results)],
        ([label, *map(cell, results)] for label, cell in rows.items()),
    )
    if sizes := [(size, result) for result in results for size in result.by_size]:
        sizes.sort(key=lambda each: int(each[0].gpus.partition("-")[0]))
        print()
        print_table(
            ["GPUS", "POLICY", "JOBS", "WAIT: MEAN, P50, P99", "COMPLETION TIME"],
            (
                [size.gpus, result.name, f"{size.jobs:,}", _spread(size.wait), _spread(size.completion)]
                for size, result in sizes
            ),
        )
    if sentences := verdict(study):
        print("", *map(plain, sentences), sep="\n")
        _show_facts("That depends most on these assumptions", study.deciding)
    if lines := [
        f"  {each.name}: {jobs:,} {why}" for each in results for why, jobs in each.unfinished.items()
    ]:
        print("\nJobs that did not finish", *map(plain, lines), sep="\n")


def _show_facts(title: str, facts: list[Fact]) -> None:
    print(plain(title))
    width = max(len(fact.label) for fact in facts)
    for fact in facts:
        print(plain(f"  {fact.label:<{width}}  {fact.text}"))
    print()


def _lost(cause: str) -> Callable[[Result], str]:
    return lambda result: _share_of_held(result.lost_gpu_hours[cause], result)


def _share_of_held(hours: float, result: Result) -> str:
    return f"{_amount(hours)} ({hours / (result.gpu_hours or 1):.2%})"


def _spread(spread: Spread) -> str:
    return ", ".join(map(format_duration, (spread.mean_s, spread.p50_s, spread.p99_s)))


def _amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def check_paths(outputs: list[Path | None], inputs: list[Path | None]) -> None:
    """Check the output paths before a run of minutes, and not after it."""
    taken = {os.path.realpath(each) for each in inputs if each}
    for path in filter(None, outputs):
        if os.path.realpath(path) in taken:
            raise InputError(
                f"{file_name(path)} is named twice, and would be overwritten; choose another name"
            )
        if os.path.isdir(path):
            raise InputError(f"{file_name(path)} is a folder; name a file in it")
        if not os.access(path if os.path.exists(path) else os.path.join(path.parent, ""), os.W_OK):
            raise InputError(
                f"{file_name(path)} cannot be written; check that its folder exists and is yours"
            )
        taken.add(os.path.realpath(path))


@contextlib.contextmanager
def schedule_writer(path: Path | None) -> Iterator[Callable[[TracedJob, Attempt], None] | None]:
    if path is None:
        yield None
        return
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="backslashreplace", newline="") as rows:
        writer = csv.writer(rows, lineterminator="\n")
        writer.writerow(["job_id", "attempt", "node", "gpus", "start_s", "end_s"])

        def write(job: TracedJob, attempt: Attempt) -> None:
            times = [f"{at - EPOCH:.3f}" for at in (attempt.placed_at, attempt.ended_at or 0)]
            for node, task in attempt.tasks.items():
                writer.writerow([csv_text(job.id), attempt.number, node, len(task.devices), *times])

        yield write
        rows.seek(0)
        with path.open("w", encoding="utf-8", newline="") as file:
            shutil.copyfileobj(rows, file)


def write_report(path: Path, study: Study) -> None:
    from phalanx_tools.replay.report import render

    path.write_text(render(study), encoding="utf-8", errors="backslashreplace")
