"""Reads a table of runs as workloads for the cost model. docs/estimate.md has the columns.

What a row leaves out gets a usual value. That never depends on the row's measurement, name or source, or
the error that we report would flatter us. A measurement only shows that the run was possible.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TypeVar

from phalanx_common.errors import InputError
from phalanx_common.inputs import fields
from phalanx_common.inputs.csvfile import Row, Table, heading_key, read_table
from phalanx_common.inputs.escaping import quote
from phalanx_common.workloads import spellings
from phalanx_proto.workload import Kernels, Precision, Recompute, Sharding, Split, Transformer, Workload
from phalanx_scheduler.cluster_config import catalogue
from phalanx_scheduler.cost import shapes, splits
from phalanx_scheduler.cost.hardware import System
from phalanx_scheduler.cost.site import Site
from phalanx_tools.planner import guesses

ROWS_MAX = 100_000
WARNINGS_MAX = 20

T = TypeVar("T")
_Warn = Callable[[str], None]

_REQUIRED = ("layers", "hidden", "seq_len", "global_batch", "accelerator")
_WHOLE_LIMITS = {
    **guesses.SHAPE_LIMITS,
    **dict.fromkeys(["n_accel", "tp", "pp", "cp", "dp", "ep", "etp"], (1, 10_000_000)),
    **dict.fromkeys(["seq_len", "global_batch", "micro_batch"], (1, 100_000_000)),
    "output_len": (0, 100_000_000),
    "virtual_stages": (0, 10_000),
    "gpus_per_node": (1, catalogue.PER_NODE_MAX),
}
_MEASUREMENT_LIMITS = {
    **dict.fromkeys(["step_time_s", "derived_step_time_s"], (0.0001, 1_000_000)),
    **dict.fromkeys(["iteration_time_ms", "tokens_per_s_per_accel"], (0.001, 1_000_000_000)),
    "tflops_per_accel": (0.001, 1_000_000),
    "mfu_pct": (0.001, 100),
}
_LIMITS = {
    "params_b": (0.0001, 1_000_000),
    "nic_gbps_per_node": (0.001, 1_000_000),
    "oversubscription": (1, 1_000),
    **_MEASUREMENT_LIMITS,
}
_EMPTY_IF_ZERO = {"cp", "ep", "etp", *_MEASUREMENT_LIMITS}
_ZERO = re.compile(r"0+(?:[.,]0*)?%?")
_SUMMARY = re.compile(r"(?:(?:grand |sub)?totals?|sum|average|mean):?", re.IGNORECASE)
_FLAGS = ("gated_mlp", "tied_embeddings")
_WORDS = (
    "precision",
    "cache_precision",
    "recompute",
    "sharding",
    "kernels",
    "flops_count",
    "model",
    "notes",
    "source",
)
_COLUMNS = dict.fromkeys([*_REQUIRED, *_WHOLE_LIMITS, *_LIMITS, *_FLAGS, *_WORDS])

_VTRAIN_HEADINGS = {
    "# GPUs": "n_accel",
    "hidden size": "hidden",
    "attention heads": "heads",
    "sequence length": "seq_len",
    "tensor parallelism": "tp",
    "data parallelism": "dp",
    "pipeline parallelism": "pp",
}
_VTRAIN_CELLS = {
    "accelerator": "A100-80GB",
    "precision": "fp16",
    "recompute": "full",
    "sharding": "ddp",
    "virtual_stages": "1",
}


@dataclass(frozen=True, slots=True)
class Run:
    line: int
    workload: Workload  # Its split may have settings left open, for `recipes.usual`.
    count: int
    system: System
    measured_s: float | None
    states_kernels: bool  # Otherwise the workload's kernels are a guess.


def read(path: Path, site: Site, *, warn: _Warn = lambda text: None) -> list[Run]:
    """Returns a run for each row, in order. `warn` is told what was ignored, rounded or guessed."""
    table = read_table(
        path, _COLUMNS, aliases=_VTRAIN_HEADINGS | {"prompt_len": "seq_len"}, rows_max=ROWS_MAX
    )
    table = replace(table, rows=[row for row in table.rows if not _is_summary(table, row)])
    written = set(map(heading_key, table.headings.values()))
    if written >= set(map(heading_key, _VTRAIN_HEADINGS)):
        table = replace(
            table,
            headings={column: column for column in _VTRAIN_CELLS} | table.headings,
            rows=[Row(row.line, _VTRAIN_CELLS | row.cells) for row in table.rows],
        )
    if missing := [column for column in _REQUIRED if column not in table.headings]:
        raise InputError(f"{table.name} has no column for {', '.join(missing)}: add what is missing")
    if not table.rows:
        raise InputError(f"{table.name} has a header and no rows: add a row for each run")
    if table.unknown:
        shown = ", ".join(map(quote, table.unknown[:10]))
        if len(table.unknown) > 10:
            shown += ", ..."
        warn(f"{table.name}: these columns are not known, and are ignored: {shown}")
    system_of = cache(lambda name: _usual_system(name, site))
    runs, warnings = [], dict[str, list[Row]]()
    for row in table.rows:
        texts: list[str] = []
        runs.append(_run(table, _without_zeros(row), system_of, texts.append))
        for text in texts:
            warnings.setdefault(text, []).append(row)
    for text, (first, *others) in list(warnings.items())[:WARNINGS_MAX]:
        place = table.place(first)
        if others:
            place += f" and {len(others):,} more"
        warn(f"{place}: {text}")
    if len(warnings) > WARNINGS_MAX:
        warn(f"{table.name}: {len(warnings) - WARNINGS_MAX:,} more warnings are not shown")
    return runs


def _is_summary(table: Table, row: Row) -> bool:
    if row.cells.keys() >= {*_REQUIRED}:  # A complete row is a run, whatever its name.
        return False
    return row.line in table.total_lines or bool(_SUMMARY.fullmatch(row.cells.get("model", "")))


def _without_zeros(row: Row) -> Row:
    zeros = [column for column in _EMPTY_IF_ZERO & row.cells.keys() if _ZERO.fullmatch(row.cells[column])]
    return Row(row.line, {column: text for column, text in row.cells.items() if column not in zeros})


def _run(table: Table, row: Row, system_of: Callable[[str], System], warn: _Warn) -> Run:
    whole = {
        column: count
        for column in row.cells
        if column in _WHOLE_LIMITS and (count := table.integer(row, column, *_WHOLE_LIMITS[column]))
    }
    amounts = {
        column: amount
        for column in row.cells
        if column in _LIMITS and (amount := table.number(row, column, *_LIMITS[column]))
    }
    system = table.value(row, "accelerator", system_of)
    precision = table.value(row, "precision", spellings.precision) or Precision.BF16
    cache_precision = table.value(row, "cache_precision", spellings.cache_precision)
    recompute = _if_known(row, "recompute", spellings.recompute, warn)
    sharding = _if_known(row, "sharding", spellings.sharding, warn)
    kernels = table.value(row, "kernels", spellings.kernels)
    gated, tied = (table.value(row, column, _flag) for column in _FLAGS)
    counts_recomputed = bool(table.value(row, "flops_count", _counts_recomputed))

    with fields.prefixed(table.place(row)):
        if system is None or not all(column in row.cells for column in _REQUIRED):
            empty = ", ".join(column for column in _REQUIRED if column not in row.cells)
            raise InputError(f"there is no usual value for {empty}: fill in what is empty")
        system = _adjusted(system, whole, amounts)
        if not system.accelerator.runs(precision):
            raise InputError(f"{system.accelerator.name} has no {precision}: check the row, or write bf16")
        model = _model(row, whole, gated, tied, amounts.get("params_b"), warn)
        split, count = _split(whole, model, recompute, sharding)
        work = Workload(
            name=row.cells.get("model", ""),
            transformer=model,
            split=split,
            seq_len=whole["seq_len"],
            global_batch=whole["global_batch"],
            output_len=whole.get("output_len", 0),
            precision=precision,
            cache_precision=cache_precision,
        )
        split = _with_open_degrees(work, whole, count, system) or split
        engine_recipe = spellings.is_engine_recipe(row.cells.get("precision", ""))
        kernels = kernels or guesses.kernels(
            replace(work, split=split), model, system, engine_recipe=engine_recipe
        )
        if sharding is Sharding.DDP and kernels is Kernels.FUSED:  # Those stacks always shard the optimizer.
            split = replace(split, sharding=Sharding.ZERO1)
        work = replace(work, split=split, kernels=kernels)
        measured_s = _measured_s(amounts, work, count, system, counts_recomputed=counts_recomputed)
        checked = work
        if measured_s:
            work, checked = _as_it_ran(work, model, warn)
        if problem := splits.problem(checked, checked.split, count):
            raise InputError(f"{problem}: change one of these numbers")
    return Run(row.line, work, count, system, measured_s, "kernels" in row.cells)


def _if_known(row: Row, column: str, meaning: Callable[[str], T], warn: _Warn) -> T | None:
    """Reads a setting, or warns and returns None if its spelling is unknown, so that the planner chooses."""
    if column not in row.cells:
        return None
    try:
        return meaning(row.cells[column])
    except InputError as error:
        warn(f"{column} is taken as empty: {error}")
        return None


def _model(
    row: Row,
    whole: dict[str, int],
    gated: bool | None,
    tied: bool | None,
    params_b: float | None,
    warn: _Warn,
) -> Transformer:
    hints = {name: whole[name] for name in (*guesses.SHAPE_LIMITS, "tp", "ep", "seq_len") if name in whole}
    for name in ("experts", "window_layers"):  # For these, a 0 says something that an empty cell does not.
        if name in row.cells:
            hints.setdefault(name, 0)
    model = guesses.transformer(tuple(hints.items()), gated, tied, params_b)
    if model.experts and "experts" not in hints:
        warn(
            f"params_b {params_b:g} is far more than a dense model of this shape has, so it is taken as "
            f"{model.experts:,} experts with {model.active_experts} active: fill in experts to say otherwise"
        )
    return model


def _with_open_degrees(work: Workload, whole: dict[str, int], count: int, system: System) -> Split | None:
    """Leaves an empty tp or pp open if there are fewer sequences than replicas, as it cannot have meant 1."""
    split = work.split
    if work.global_batch * split.tp * split.pp * split.cp >= count:
        return None
    split = replace(split, tp=whole.get("tp", 0), pp=whole.get("pp", 0), dp=whole.get("dp", 0))
    work = replace(work, split=split)
    return None if splits.problem(work, split, count) or not splits.best(work, count, system) else split


def _as_it_ran(work: Workload, model: Transformer, warn: _Warn) -> tuple[Workload, Workload]:
    """Returns the workload to predict for a measured row, and a copy with even stages to validate."""
    split, layers = work.split, model.layers
    at_once = (split.dp or 1) * (split.micro_batch or 1)
    if not work.is_inference and (shortfall := -work.global_batch % at_once):
        warn(
            f"global_batch {work.global_batch:,} is no multiple of the {at_once:,} sequences "
            f"that run at once, and is predicted as {work.global_batch + shortfall:,}"
        )
        work = replace(work, global_batch=work.global_batch + shortfall)
    if 0 < split.pp <= layers and (
        uneven := splits.stage_problem(layers, split.pp, split.virtual_stages or 1)
    ):
        most = math.ceil(layers / split.pp)
        warn(f"{uneven}, so the fullest stage is predicted with {most}")
        split = replace(split, virtual_stages=min(split.virtual_stages, most))
        work, layers = replace(work, split=split), split.pp * (split.virtual_stages or 1)
    return work, replace(work, transformer=replace(model, layers=layers))


def _usual_system(name: str, site: Site) -> System:
    accelerator = catalogue.require(site, name)
    own = (pool.system for pool in site.pools if pool.system.accelerator.name == accelerator.name)
    return next(own, None) or System.usual(accelerator)


def _adjusted(system: System, whole: dict[str, int], amounts: dict[str, float]) -> System:
    if per_node := whole.get("gpus_per_node"):
        system = replace(system, per_node=per_node, domain=catalogue.domain_of(system.accelerator, per_node))
    if node_gbps := amounts.get("nic_gbps_per_node"):
        system = replace(system, nic_gbps=node_gbps / system.per_node)
    if oversubscription := amounts.get("oversubscription"):
        system = replace(system, oversubscription=oversubscription)
    return system


def _split(
    whole: dict[str, int], model: Transformer, recompute: Recompute | None, sharding: Sharding | None
) -> tuple[Split, int]:
    tp, pp, cp = (whole.get(name, 1) for name in ("tp", "pp", "cp"))
    if "n_accel" not in whole and "dp" not in whole:
        raise InputError("n_accel and dp are both empty: fill in one of them")
    count = whole.get("n_accel") or tp * pp * cp * whole["dp"]
    if count > (count_max := _WHOLE_LIMITS["n_accel"][1]):
        raise InputError(f"tp x pp x cp x dp is {count:,}, over the limit of {count_max:,}: check them")
    # dp is left open where it does not divide, so that the error names only numbers that the row has.
    dp = whole.get("dp") or (0 if count % (tp * pp * cp) else count // (tp * pp * cp))
    ep = whole.get("ep", 0 if model.experts else 1)
    settings = (
        whole.get("virtual_stages", 0),
        whole.get("micro_batch", 0),
        recompute,
        sharding,
        whole.get("etp", 0),
    )
    return Split(tp, pp, cp, dp, ep, *settings), count


def _measured_s(
    amounts: dict[str, float], work: Workload, count: int, system: System, *, counts_recomputed: bool
) -> float | None:
    """Return the measured step time, from the figure that rests on the fewest conventions."""
    if step_s := amounts.get("step_time_s") or amounts.get("derived_step_time_s"):
        return step_s
    if step_ms := amounts.get("iteration_time_ms"):
        return step_ms / 1000
    tokens = work.global_batch * (work.output_len or work.seq_len) / count
    if tokens_per_s := amounts.get("tokens_per_s_per_accel"):
        return tokens / tokens_per_s
    if work.is_inference:  # Sources do not agree on what its FLOPs are.
        return None
    assert work.transformer is not None
    causal = work.kernels in (Kernels.FUSED, Kernels.COMPILED) and not system.accelerator.static_graphs
    flops = tokens * shapes.training_flops_per_token(work.transformer, work.seq_len, causal=causal)
    if tflops := amounts.get("tflops_per_accel"):
        return flops * (4 / 3 if counts_recomputed else 1) / (tflops * 1e12)
    if mfu_pct := amounts.get("mfu_pct"):
        return flops / (mfu_pct / 100 * system.accelerator.peak_flops(work.precision))
    return None


def _flag(text: str) -> bool:
    digit = text.rstrip("0").rstrip(".,") if text[1:2] in (".", ",") else text  # pandas writes 1.0.
    if digit in ("0", "1"):
        return digit == "1"
    try:
        return fields.boolean(text)
    except InputError:
        raise InputError(f"expected 0 or 1, got {quote(text)}") from None


def _counts_recomputed(text: str) -> bool:
    if text.lower() not in ("model", "hardware"):
        raise InputError(f"expected model or hardware, got {quote(text)}")
    return text.lower() == "hardware"
