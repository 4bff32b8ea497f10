"""Fits the cost model anew, and reports its errors on each table under a fit that left that table out."""

import argparse
from collections import defaultdict
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from benchmarks.cost import cases, plot
from benchmarks.cost.fit import OF_COLLECTIVES, OF_STEPS, PRIOR, errors, fit
from phalanx_proto.workload import Recompute
from phalanx_scheduler.cost import shapes
from phalanx_scheduler.cost.calibration import Calibration
from phalanx_scheduler.cost.predict import memory_bytes

LARGE_BYTES = 256 << 20
SHIFT = 1.05  # A range has a margin if it still holds when every run is this much slower, or faster.


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cost", description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("docs/cost-model.png"), metavar="FILE")
    target = parser.parse_args().plot

    links = _collectives()
    tables = cases.steps(links)
    fitted = fit(links, OF_STEPS, tables.values())
    blind = {name: fit(links, OF_STEPS, _others(tables, name)) for name in tables}
    unseen = {name: [row.resplit(blind[name]) for row in rows] for name, rows in tables.items()}
    left_out = {name: errors(rows, blind[name]) for name, rows in unseen.items()}
    _step_times(tables, left_out, fitted)
    for name in cases.CHIPS:
        rows = cases.steps(blind[name], chips={}, only=name)[name]
        print(f"With the catalogue's chip, {name} is off by {np.abs(errors(rows, blind[name])).mean():.1%}")
    _ranges(blind)
    _repeats(tables)

    print("\nOnly vTrain's table shows the host's time, so with it left out that comes from the prior:")
    for scale in (0.5, 0.75, 1.5):
        off = errors(tables["vtrain"], replace(blind["vtrain"], launch_s=scale * PRIOR.launch_s))
        print(f"  at {scale:g} times the prior, its error is {np.abs(off).mean():.1%}")
    _choices(tables["vtrain"], blind["vtrain"])
    rows = [row for rows in tables.values() for row in rows]
    unfit = sum(
        memory_bytes(row.run.workload, row.split, row.run.system) > row.run.system.memory_bytes
        for row in rows
    )
    print(f"\nDeclared not to fit: {unfit} of {len(rows):,} runs")

    print(f"\n{'Parameter':24}{'prior':>10}{'fitted':>10}{'shipped':>10}")
    for name, value in asdict(fitted).items():
        print(f"{name:24}{getattr(PRIOR, name):10.3g}{value:10.3g}{getattr(Calibration(), name):10.3g}")
    plot.draw(
        {name: np.array([row.measured_s for row in rows]) for name, rows in tables.items()}, left_out, target
    )


def _others(tables: dict[str, list], name: str) -> list[list]:
    return [rows for other, rows in tables.items() if other != name]


def _collectives() -> Calibration:
    sweeps = cases.all_reduces()
    large = {name: [row for row in rows if row.size_bytes >= LARGE_BYTES] for name, rows in sweeps.items()}
    # Training sends large messages, so those count as a table of their own too.
    tables = {name: [rows, large[name]] for name, rows in sweeps.items()}
    fitted = fit(PRIOR, OF_COLLECTIVES, [rows for pair in tables.values() for rows in pair])
    print(
        f"All-reduce of {LARGE_BYTES >> 20} MiB and more: absolute error, and that of a fit without the sweep"
    )
    print(f"{'':16}{'rows':>6}{'mean':>8}{'worst':>8}{'mean':>12}{'worst':>8}{'median, all sizes':>20}")
    for name, rows in large.items():
        blind = fit(PRIOR, OF_COLLECTIVES, [each for pair in _others(tables, name) for each in pair])
        seen, unseen, every = (
            np.abs(errors(*each)) for each in ((rows, fitted), (rows, blind), (sweeps[name], fitted))
        )
        figures = f"{seen.mean():8.1%}{seen.max():8.1%}{unseen.mean():12.1%}{unseen.max():8.1%}"
        print(f"{name:16}{len(rows):6}{figures}{np.median(every):20.1%}")
    return fitted


def _step_times(
    tables: dict[str, list[cases.Step]], left_out: dict[str, np.ndarray], fitted: Calibration
) -> None:
    print(f"\n{'Mean error':30}{'rows':>6}{'left out':>10}{'in the fit':>12}{'constant':>10}")
    lines = []
    for name, rows in tables.items():
        alike = [other for other in _others(tables, name) if _kind(other) == _kind(rows)]
        efficiency = np.median([np.median(_efficiencies(other)) for other in alike])
        offs = (left_out[name], errors(rows, fitted), _efficiencies(rows) / efficiency - 1)
        lines.append((name, len(rows), *(np.abs(off).mean() for off in offs)))
    for kind in dict.fromkeys(map(_kind, tables.values())):
        own = [line for line in lines[: len(tables)] if _kind(tables[line[0]]) == kind]
        means = np.mean([line[2:] for line in own], axis=0)
        lines.append((f"mean of the {kind} tables", sum(line[1] for line in own), *means))
    for name, count, blind, seen, constant in lines:
        print(f"{name:30}{count:6}{blind:10.1%}{seen:12.1%}{constant:10.1%}")


def _ranges(blind: dict[str, Calibration]) -> None:
    print("\nThe range that `plan` shows, on the catalogue's chips, by a fit that left the table out.")
    print(
        f"`shifted` is what still holds if all runs take {SHIFT - 1:.0%} more, or less. The ends are medians."
    )
    heading = f"{'holds':>10}{'shifted':>9}{'from':>6}{'to':>6}"
    print(f"{'':30}{'as written':>31}{'kernels given':>31}\n{'':30}{heading}{heading}")
    for name, rows in cases.steps(Calibration(), chips={}).items():
        line = f"{name:30}"
        for known in (False, True):
            found = cases.ranges(rows, blind[name], kernels_known=known)
            shifted = min(cases.share_held(found, scale) for scale in (SHIFT, 1 / SHIFT))
            low, high = np.median(
                [(each.low_s / each.step_s, each.high_s / each.step_s) for each in found], 0
            )
            line += f"{cases.share_held(found):10.0%}{shifted:9.0%}{low:6.2f}{high:6.2f}"
        print(line)


def _kind(rows: list[cases.Step]) -> str:
    work = rows[0].run.workload
    return "inference" if work.is_inference else "mixture" if work.transformer.experts else "dense"


def _repeats(tables: dict[str, list[cases.Step]]) -> None:
    print("\nRows that differ only in their measurement leave any predictor at least this error:")
    for name, rows in tables.items():
        groups = defaultdict(list)
        for row in rows:
            groups[repr(replace(row.run.workload, split=row.split)), row.run.system].append(row.measured_s)
        least = sum(
            min(sum(abs(guess / each - 1) for each in times) for guess in times) for times in groups.values()
        )
        if least:
            print(f"  {name}: {least / len(rows):.1%}")


def _efficiencies(rows: list[cases.Step]) -> np.ndarray:
    """The share of the peak that each run reached, with recomputed FLOPs counted in its favour."""
    shares = []
    for row in rows:
        work, chip = row.run.workload, row.run.system.accelerator
        flops = (
            work.global_batch
            * work.seq_len
            * shapes.training_flops_per_token(work.transformer, work.seq_len, causal=False)
        )
        if work.is_inference:  # Each token takes one forward pass.
            flops *= (1 + (work.output_len - 1) / work.seq_len) / 3
        flops *= 4 / 3 if row.split.recompute in (Recompute.FULL, Recompute.MOST) else 1
        shares.append(flops / (row.measured_s * row.run.count * chip.peak_flops(work.precision)))
    return np.array(shares)


def _choices(rows: list[cases.Step], calibration: Calibration) -> None:
    """Only vTrain's table has many splits of one model."""
    print("\nThe split ranked first, against the best measured for the same model, batch and GPUs:")
    for title, same in (
        ("any micro-batch", lambda split: 0),
        ("a given micro-batch", lambda split: split.micro_batch),
    ):
        groups = defaultdict(list)
        for row in rows:
            groups[
                row.run.workload.transformer, row.run.workload.global_batch, row.run.count, same(row.split)
            ].append(row)
        lost = np.array(
            [
                min(group, key=lambda row: row.predicted_s(calibration)).measured_s
                / min(row.measured_s for row in group)
                - 1
                for group in groups.values()
                if len(group) > 1
            ]
        )
        print(
            f"  {title}: {lost.mean():.1%} slower on average and {lost.max():.0%} at worst; "
            f"within 5% in {(lost <= 0.05).sum()} of {len(lost)}"
        )


if __name__ == "__main__":
    main()
