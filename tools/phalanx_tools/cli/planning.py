"""These planning commands need no cluster: `plan`, `accelerators`, `estimate` and `topology`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from phalanx_common.errors import PhalanxError
from phalanx_tools.output import AsJson, count, plain, print_json, print_table, remark

ClusterFile = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="Read the site's nodes, prices and accelerators from this file.",
        show_default=False,
    ),
]
if TYPE_CHECKING:
    from phalanx_proto.workload import Split
    from phalanx_tools.planner.runs import Run

NAME_MAX_CHARS = 30


def _flag(name: str, metavar: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, show_default=False)


def plan(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE",
            help="Give a job file with a `workload`, a Hugging Face config.json or its folder, or a preset.",
            show_default=False,
        ),
    ],
    cluster_file: ClusterFile = None,
    objective: Annotated[
        str | None,
        _flag("--objective", "time|cost", "Rank by this. The default is the job's objective, or time."),
    ] = None,
    gpus: Annotated[list[str] | None, _flag("--gpus", "N[,N...]", "Try only these numbers of GPUs.")] = None,
    accelerator: Annotated[
        list[str] | None, _flag("--accelerator", "NAME[,...]", "Try only these accelerators.")
    ] = None,
    settings: Annotated[
        list[str] | None, _flag("--set", "KEY=VALUE", "Set a key of the workload. It may be repeated.")
    ] = None,
    top: Annotated[str | None, _flag("--top", "N", "Show only the best N.")] = None,
    learned: Annotated[
        bool, typer.Option("--learned", help="Correct the predictions by what the scheduler has measured.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Rank the ways to run a job: on which accelerator, on how many, and split how.

    It needs no cluster. For example: `phalanx plan llama3-70b --gpus 512 --set tokens=1T`
    """
    from phalanx_common.inputs import fields, ranges
    from phalanx_tools.planner import report, request, search, text

    with fields.prefixed("--top"):
        most = None if top is None else ranges.whole(1, 1_000_000)(top)
    asked = request.read(file, cluster_file, objective, gpus or [], accelerator or [], settings or [])
    found = search.run(asked, learned=learned)
    facts = report.facts(asked, found, most, search.faster_on_fewer(asked, found))
    if as_json:
        print_json(facts)
    else:
        text.show(facts, in_full=most is not None)
    if not found.options:
        raise PhalanxError(search.why_nothing(found, as_json=as_json))


def accelerators(cluster_file: ClusterFile = None, as_json: AsJson = False) -> None:
    """List the accelerators that `plan` knows, and where their figures come from."""
    from phalanx_scheduler import cluster_config

    chips = cluster_config.load(cluster_file).accelerators
    if as_json:
        print_json(chips)
        return
    sources = list(dict.fromkeys(chip.source for chip in chips))

    def cell(chip: Any, name: str) -> str:
        value = getattr(chip, name)
        shown = f"{value:,g}" if isinstance(value, int | float) else value or "-"
        return shown + ("*" if name in chip.assumed else "")

    rows = (
        [
            chip.name,
            *(cell(chip, name) for name in _COLUMNS.values()),
            ",".join(chip.stacks),
            sources.index(chip.source) + 1,
        ]
        for chip in chips
    )
    print_table(["NAME", *_COLUMNS, "STACKS", "SOURCE"], rows)
    print("\nDense TFLOP/s. Bandwidths are one way, for one accelerator. A figure with * is assumed.")
    for number, source in enumerate(sources, 1):
        print(f"  {number}. {plain(source)}")


_COLUMNS = {
    "BF16": "bf16_tflops",
    "FP8": "fp8_tflops",
    "GiB": "memory_gb",
    "MEMORY GB/s": "memory_gb_per_sec",
    "SCALE-UP GB/s": "scaleup_gb_per_sec",
    "DOMAIN": "scaleup_domain",
    "FABRIC": "fabric",
    "NIC Gb/s": "nic_gbps",
    "WATTS": "watts",
    "COOLING": "cooling",
}


@dataclass(frozen=True, slots=True)
class Estimate:
    """Holds one row of the JSON."""

    line: int
    model: str
    accelerator: str
    n_accel: int
    step_time_s: float
    memory_gb: float  # The unit is GiB, as on a data sheet.
    bottleneck: str
    fits: bool
    measured_step_time_s: float | None
    error: float | None  # The error is a share of the measurement. Above 0, the prediction is too slow.
    split: "Split"
    kernels: str


def estimate(
    file: Annotated[Path, typer.Argument(help="Read this CSV table of runs.", show_default=False)],
    cluster_file: Annotated[
        Path | None,
        typer.Option(
            "--cluster-file",
            metavar="FILE",
            help="Read the site's own accelerators and networks from this file.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Predict the step time and memory of each run in a table, and compare with its measurement.

    It needs no cluster. A row needs `layers`, `hidden`, `seq_len`, `global_batch`, `accelerator` and
    `n_accel`. Others, such as `tp`, `pp`, `micro_batch` and `step_time_s`, may be left out.
    A row with `output_len` is inference.
    """
    from phalanx_scheduler import cluster_config
    from phalanx_tools.planner import runs

    rows = [_estimate(run) for run in runs.read(file, cluster_config.load(cluster_file), warn=remark)]
    errors = [abs(row.error) for row in rows if row.error is not None]
    mean_error = sum(errors) / len(errors) if errors else None
    if as_json:
        print_json({"rows": rows, "mean_absolute_error": mean_error})
        return
    header = ["LINE", "MODEL", "ON", "SPLIT", "STEP", "MEMORY", "BOTTLENECK", "MEASURED", "ERROR"]
    print_table(header, map(_cells, rows))
    if errors:
        print(f"\nMean absolute error: {mean_error:.1%} over {count(len(errors), 'row')}.")


def _estimate(run: "Run") -> Estimate:
    from phalanx_scheduler.cost import recipes
    from phalanx_scheduler.cost.hardware import GIB

    way = recipes.usual(run.workload, run.count, run.system)
    prediction = way.prediction
    return Estimate(
        line=run.line,
        model=run.workload.name,
        accelerator=run.system.accelerator.name,
        n_accel=run.count,
        step_time_s=prediction.step_s,
        memory_gb=prediction.memory_bytes / GIB,
        bottleneck=prediction.bottleneck,
        fits=prediction.memory_bytes <= run.system.memory_bytes,
        measured_step_time_s=run.measured_s,
        error=prediction.step_s / run.measured_s - 1 if run.measured_s else None,
        split=way.split,
        kernels=run.workload.kernels,
    )


def _cells(row: Estimate) -> list[object]:
    from phalanx_common.inputs.escaping import escape

    degrees = {name: getattr(row.split, name) for name in ("tp", "pp", "cp", "dp", "ep")}
    return [
        row.line,
        escape(row.model, NAME_MAX_CHARS),
        f"{row.n_accel:,} x {row.accelerator}",
        " ".join(f"{name}{degree}" for name, degree in degrees.items() if degree > 1),
        _seconds(row.step_time_s),
        f"{row.memory_gb:,.1f} GiB" + (" (does not fit)" if not row.fits else ""),
        row.bottleneck,
        row.measured_step_time_s and _seconds(row.measured_step_time_s),
        None if row.error is None else f"{row.error:+.1%}",
    ]


def _seconds(seconds: float) -> str:
    """Format a time in one unit and to four figures, so that it can be held against its measurement."""
    return f"{seconds:#.4g} s" if seconds < 999 else f"{seconds:,.0f} s"


def topology(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE",
            help="Give a cluster file, topology.conf, topology.yaml or `scontrol show topology` output.",
            show_default=False,
        ),
    ],
    name: Annotated[
        str,
        typer.Option(
            "--name", metavar="NAME", help="Choose one of a Slurm file's topologies.", show_default=False
        ),
    ] = "",
    in_full: Annotated[bool, typer.Option("--all", help="Draw every switch, and cut no list short.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check a cluster file or a Slurm topology, and draw it.

    It needs no cluster. For example: `phalanx topology /etc/slurm/topology.conf`
    """
    from phalanx_scheduler import cluster_config
    from phalanx_tools.cli.drawing import report, text

    found = cluster_config.load_either(file, name)
    if as_json:
        print_json(report.facts(found))
    else:
        text.show(str(file), found, in_full=in_full)
