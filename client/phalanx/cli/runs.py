"""A table of training runs, as workloads that the cost model can predict. docs/estimate.md has the columns.

What a row leaves out gets a usual value. That never depends on the row's measurement, name or source, or
the error that we report would flatter us.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path

from phalanx.errors import InputError
from phalanx.inputs import fields
from phalanx.inputs.csvfile import Row, Table, heading_key, read_table
from phalanx.inputs.quoting import quote
from phalanx.workloads import words
from phalanx_proto.workload import Kernels, Precision, Recompute, Sharding, Split, Transformer, Workload
from phalanx_scheduler.catalogue import entries
from phalanx_scheduler.cost import shapes, splits
from phalanx_scheduler.cost.hardware import System
from phalanx_scheduler.cost.site import Site

ROWS_MAX = 100_000
USUAL_VOCAB, USUAL_HEAD_DIM, USUAL_ACTIVE_EXPERTS = 50_257, 128, 2
PARAMS_TOLERANCE = 0.1
PARAMS_MISS_MAX = 0.25  # If no shape comes this near, params_b counts something else, such as experts.
# By how much more closely a shape must match params_b, which may be nominal, to beat the plain one.
GATED_HANDICAP = 0.02
HEAD_DIM_HANDICAPS = {128: 0.03, 256: 0.08}

_REQUIRED = ("layers", "hidden", "seq_len", "global_batch", "accelerator")
_SHAPE_LIMITS = {
    **dict.fromkeys(["layers", "heads", "kv_heads", "head_dim"], (1, 10_000)),
    **dict.fromkeys(["hidden", "ffn", "vocab"], (1, 10_000_000)),
    **dict.fromkeys(["experts", "active_experts", "shared_experts", "dense_layers"], (0, 10_000)),
    **dict.fromkeys(["expert_ffn", "kv_latent", "q_latent"], (0, 10_000_000)),
}
_WHOLE_LIMITS = {
    **_SHAPE_LIMITS,
    **dict.fromkeys(["n_accel", "tp", "pp", "cp", "dp", "ep"], (1, 10_000_000)),
    **dict.fromkeys(["seq_len", "global_batch", "micro_batch"], (1, 100_000_000)),
    "virtual_stages": (0, 10_000),
    "gpus_per_node": (1, entries.PER_NODE_MAX),
}
_LIMITS = {
    "params_b": (0.0001, 1_000_000),
    "nic_gbps_per_node": (0.001, 1_000_000),
    "oversubscription": (1, 1_000),
    **dict.fromkeys(["step_time_s", "derived_step_time_s"], (0.0001, 1_000_000)),
    **dict.fromkeys(["iteration_time_ms", "tokens_per_s_per_accel"], (0.001, 1_000_000_000)),
    "tflops_per_accel": (0.001, 1_000_000),
    "mfu_pct": (0.001, 100),
}
_FLAGS = ("gated_mlp", "tied_embeddings")
_WORDS = ("precision", "recompute", "sharding", "kernels", "flops_count", "model", "notes", "source")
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
    workload: Workload  # Its split may have settings left open, for `splits.best`.
    count: int
    system: System
    measured_s: float | None


def read(path: Path, site: Site, *, warn: Callable[[str], None] = lambda text: None) -> list[Run]:
    """A run for each row, in the file's order. `warn` hears of columns that mean nothing here."""
    table = read_table(path, _COLUMNS, aliases=_VTRAIN_HEADINGS, rows_max=ROWS_MAX)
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
        shown = ", ".join(map(quote, table.unknown[:10])) + ", ..." * (len(table.unknown) > 10)
        warn(f"{table.name}: these columns are not known, and are ignored: {shown}")
    system_of = cache(lambda name: _usual_system(name, site))
    return [_run(table, row, system_of) for row in table.rows]


def _run(table: Table, row: Row, system_of: Callable[[str], System]) -> Run:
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
    precision = table.value(row, "precision", words.precision) or Precision.BF16
    recompute = table.value(row, "recompute", words.recompute)
    sharding = table.value(row, "sharding", words.sharding)
    kernels = table.value(row, "kernels", words.kernels)
    gated, tied = (table.value(row, column, _flag) for column in _FLAGS)
    counts_recomputed = bool(table.value(row, "flops_count", _counts_recomputed))

    with fields.prefixed(table.place(row)):
        if system is None or not all(column in row.cells for column in _REQUIRED):
            empty = ", ".join(column for column in _REQUIRED if column not in row.cells)
            raise InputError(f"there is no usual value for {empty}: fill in what is empty")
        system = _adjusted(system, whole, amounts)
        if not system.accelerator.runs(precision):
            raise InputError(f"{system.accelerator.name} has no {precision}: check the row, or write bf16")
        hints = tuple((name, whole[name]) for name in (*_SHAPE_LIMITS, "tp", "seq_len") if name in whole)
        model = _transformer(hints, gated, tied, amounts.get("params_b"))
        split, count = _split(whole, model, recompute, sharding)
        kernels = kernels or _usual_kernels(model, split, precision, system)
        if sharding is Sharding.DDP and kernels is Kernels.FUSED:  # Those stacks always shard the optimizer.
            split = replace(split, sharding=Sharding.ZERO1)
        work = Workload(
            name=row.cells.get("model", ""),
            transformer=model,
            split=split,
            seq_len=whole["seq_len"],
            global_batch=whole["global_batch"],
            precision=precision,
            kernels=kernels,
        )
        if problem := splits.problem(work, split, count):
            raise InputError(f"{problem}: change one of these numbers")
    if system.accelerator.static_graphs and split.pp == 1 and not split.micro_batch:
        work = replace(work, split=replace(split, micro_batch=work.global_batch // split.dp))
    measured_s = _measured_s(amounts, work, count, system, counts_recomputed=counts_recomputed)
    return Run(row.line, work, count, system, measured_s)


def _usual_system(name: str, site: Site) -> System:
    accelerator = entries.require(site, name)
    own = (pool.system for pool in site.pools if pool.system.accelerator.name == accelerator.name)
    return next(own, None) or System.usual(accelerator)


def _adjusted(system: System, whole: dict[str, int], amounts: dict[str, float]) -> System:
    if per_node := whole.get("gpus_per_node"):
        system = replace(system, per_node=per_node, domain=entries.domain_of(system.accelerator, per_node))
    if node_gbps := amounts.get("nic_gbps_per_node"):
        system = replace(system, nic_gbps=node_gbps / system.per_node)
    if oversubscription := amounts.get("oversubscription"):
        system = replace(system, oversubscription=oversubscription)
    return system


@lru_cache(maxsize=256)
def _transformer(
    hints: tuple[tuple[str, int], ...], gated: bool | None, tied: bool | None, params_b: float | None
) -> Transformer:
    given = dict(hints)
    hidden, tp, seq_len = given["hidden"], given.pop("tp", 1), given.pop("seq_len")
    step = math.lcm(tp, given.get("kv_heads", 1))  # Our own guess must not be what fails to divide.
    heads = given.get("heads") or step * max(1, round(hidden / given.get("head_dim", USUAL_HEAD_DIM) / step))
    kv_heads, ffn = given.get("kv_heads", heads), given.get("ffn", 4 * hidden)

    def build(ffn: int, gated: bool, head_dim: int) -> Transformer:
        mixture = {"active_experts": min(USUAL_ACTIVE_EXPERTS, given.get("experts", 0)), "expert_ffn": ffn}
        usual = {"ffn": ffn, "heads": heads, "kv_heads": heads, "head_dim": head_dim, "vocab": USUAL_VOCAB}
        numbers = usual | (mixture if "experts" in given else {}) | given
        return Transformer(**numbers, gated_mlp=gated, tied_embeddings=not gated if tied is None else tied)

    head_dim = given.get("head_dim") or max(1, round(hidden / heads))
    model = build(ffn, (ffn != 4 * hidden or kv_heads < heads) if gated is None else gated, head_dim)
    _check_shape(model)
    if params_b is None:
        return model

    def miss(model: Transformer) -> float:
        counts = [shapes.total_parameters(model)]
        if not model.gated_mlp:  # It may have learned positions, a table that grows with the context.
            counts.append(counts[0] + seq_len * hidden)
        elif tied is None:  # A small one often ties its embeddings, which must not make it look plain.
            counts.append(counts[0] - model.vocab * hidden)
        return min((count / 1e9 / params_b - 1 for count in counts), key=abs)

    def distance(model: Transformer) -> float:
        unusual = HEAD_DIM_HANDICAPS[model.head_dim] if model.head_dim != head_dim else 0
        return abs(miss(model)) + unusual + GATED_HANDICAP * model.gated_mlp

    gatings = [False, True] if gated is None else [gated]
    if "ffn" in given:
        head_dims = [head_dim] if "head_dim" in given else [head_dim, *HEAD_DIM_HANDICAPS]
        nearest = min((build(ffn, *choice) for choice in itertools.product(gatings, head_dims)), key=distance)
        return nearest if abs(miss(nearest)) <= PARAMS_MISS_MAX else model
    # With no ffn, another width of MLP is a likelier cause of a gap than another width of head.
    model = min((build(ffn, gating, head_dim) for gating in gatings), key=distance)
    gap = params_b * 1e9 - (usual_count := shapes.total_parameters(model))
    per_unit = shapes.total_parameters(build(ffn + 1, model.gated_mlp, head_dim)) - usual_count
    share = gap / 1e9 / params_b if model.gated_mlp else miss(model)
    if abs(share) <= PARAMS_TOLERANCE or per_unit < 1:
        return model
    solved, (low, high) = round(ffn + gap / per_unit), _SHAPE_LIMITS["ffn"]
    if not low <= solved <= high:
        raise InputError(
            f"params_b {params_b:g} is far from the {usual_count / 1e9:.3g} billion that {model.layers} "
            f"layers of hidden {hidden:,} usually have: correct it, or fill in ffn"
        )
    return build(solved, model.gated_mlp, head_dim)


def _check_shape(model: Transformer) -> None:
    if model.heads % model.kv_heads:
        raise InputError(f"kv_heads {model.kv_heads} does not divide heads {model.heads}: change one of them")
    for part, whole in (("active_experts", "experts"), ("dense_layers", "layers")):
        if (some := getattr(model, part)) > (most := getattr(model, whole)):
            raise InputError(f"{part} {some} is more than {whole} {most}: change one of them")


def _split(
    whole: dict[str, int], model: Transformer, recompute: Recompute | None, sharding: Sharding | None
) -> tuple[Split, int]:
    tp, pp, cp = (whole.get(name, 1) for name in ("tp", "pp", "cp"))
    if "n_accel" not in whole and "dp" not in whole:
        raise InputError("n_accel and dp are both empty: fill in one of them")
    count = whole.get("n_accel") or tp * pp * cp * whole["dp"]
    if count > (count_max := _WHOLE_LIMITS["n_accel"][1]):
        raise InputError(f"tp x pp x cp x dp is {count:,}, over the limit of {count_max:,}: check them")
    # Left open where it does not divide, so that the complaint names only numbers that the row has.
    dp = whole.get("dp") or (0 if count % (tp * pp * cp) else count // (tp * pp * cp))
    ep = whole.get("ep", 0 if model.experts else 1)
    settings = (whole.get("virtual_stages", 0), whole.get("micro_batch", 0), recompute, sharding)
    return Split(tp, pp, cp, dp, ep, *settings), count


def _usual_kernels(model: Transformer, split: Split, precision: Precision, system: System) -> Kernels:
    """A recipe gives away its vintage."""
    if system.accelerator.static_graphs:
        return Kernels.FUSED
    if precision is Precision.FP16:
        return Kernels.UNFUSED
    like_gpt2 = not model.gated_mlp and model.kv_heads == model.heads
    fsdp_alone = split.sharding in (Sharding.FSDP, Sharding.HSDP) and split.tp * split.pp * split.cp == 1
    if (
        like_gpt2
        and not fsdp_alone
        and split.recompute is Recompute.FULL
        and not system.accelerator.fp8_tflops
    ):
        return Kernels.UNFUSED
    return Kernels.FLASH if like_gpt2 and fsdp_alone else Kernels.FUSED


def _measured_s(
    amounts: dict[str, float], work: Workload, count: int, system: System, *, counts_recomputed: bool
) -> float | None:
    """From the figure that rests on the fewest conventions."""
    if step_s := amounts.get("step_time_s") or amounts.get("derived_step_time_s"):
        return step_s
    if step_ms := amounts.get("iteration_time_ms"):
        return step_ms / 1000
    tokens = work.global_batch * work.seq_len / count
    if tokens_per_s := amounts.get("tokens_per_s_per_accel"):
        return tokens / tokens_per_s
    assert work.transformer is not None
    causal = work.kernels is Kernels.FUSED and not system.accelerator.static_graphs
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
