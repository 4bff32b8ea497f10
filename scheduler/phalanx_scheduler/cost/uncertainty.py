"""This module says how far the truth may lie from a predicted step.

There are two doubts. What the workload leaves open may not be run as the planner has tuned it, so the range
takes in the usual recipe and plainer kernels. And each of those predictions may be wrong: least for the
arithmetic, which the chip sets, and most for memory traffic, communication and waiting, which the software
sets. The margins are wider on the slow side, because software can waste any amount of a device, and cannot
exceed it. `python -m benchmarks.cost` measures how often the range holds.
"""

from dataclasses import replace
from typing import NamedTuple

from phalanx_proto.workload import Kernels, Precision, Recompute, Sharding, Split, Transformer, Workload
from phalanx_scheduler.cost import recipes
from phalanx_scheduler.cost.hardware import System
from phalanx_scheduler.cost.predict import devices, predict
from phalanx_scheduler.cost.prediction import Prediction, Terms


class Margins(NamedTuple):
    """The two parts of a step may be off by these factors."""

    computing: float
    rest: float


# The first of each pair is for a shorter step, and the second for a longer one.
DENSE = Margins(1.2, 1.4), Margins(1.3, 1.8)
MIXTURE = Margins(1.3, 1.5), Margins(1.5, 2.0)
INFERENCE = Margins(1.35, 1.35), Margins(1.35, 1.35)
OTHER_WORK = 1.35  # This is assumed.
MEASURED = 1.1  # This is assumed for another size or split than was measured.
UNCALIBRATED = 1.15  # The margins are assumed to widen by this where the fit has not seen the chip.
# Without fused kernels, scaling the operands may cost all that FP8 gains over 16 bits.
PLAIN_FP8 = 2.0


def range_s(
    work: Workload, split: Split, system: System, step_s: float, *, learned: bool, kernels_known: bool
) -> tuple[float, float]:
    """Return the least and the most that a step is likely to take, given its prediction for this split."""
    model, chip = work.transformer, system.accelerator
    if learned or chip.name in work.step_times_s:
        return step_s / MEASURED, step_s * MEASURED
    if model is None:
        return step_s / OTHER_WORK, step_s * OTHER_WORK
    works = [work]
    is_open = work.kernels is Kernels.FUSED and not (kernels_known or chip.static_graphs)
    if is_open and (plain := _plain(work, model, split)):
        works.append(replace(work, kernels=plain))
    ends = [_ends_s(work, model, predict(work, split, system).terms)]
    ends += [_ends_s(each, model, _usual(each, split, system).terms) for each in works]
    if work.kernels is Kernels.FUSED and work.split.sharding is Sharding.DDP and split.dp * split.cp > 1:
        # What such stacks call DDP usually shards the optimizer, which leaves room to recompute less.
        ends.append(_ends_s(work, model, _usual(work, replace(split, sharding=Sharding.ZERO1), system).terms))
    wider = 1.0 if chip.calibrated else UNCALIBRATED
    return min(low_s for low_s, _ in ends) / wider, max(high_s for _, high_s in ends) * wider


def _usual(work: Workload, split: Split, system: System) -> Prediction:
    """Predict the same layout, with the settings that are left open as people usually have them."""
    given = work.split
    layout = replace(
        split, virtual_stages=given.virtual_stages, micro_batch=given.micro_batch, recompute=given.recompute
    )
    if work.is_inference or layout == split:
        return predict(work, split, system)
    return recipes.usual(replace(work, split=layout), devices(split), system).prediction


def _plain(work: Workload, model: Transformer, split: Split) -> Kernels | None:
    """Return the kernels that such work is as often run on as on the fused ones, which are the default."""
    if work.is_inference:
        return Kernels.COMPILED
    if not model.gated_mlp:  # Models of this kind are as old as the software that trains them.
        return Kernels.UNFUSED if work.precision is Precision.FP16 else Kernels.FLASH
    # FSDP is PyTorch's own. A pipeline with little recomputation needs a stack that was tuned further.
    untuned = split.pp == 1 or split.recompute is Recompute.FULL
    return Kernels.COMPILED if split.sharding in (Sharding.FSDP, Sharding.HSDP) and untuned else None


def _ends_s(work: Workload, model: Transformer, terms: Terms) -> tuple[float, float]:
    """Apply the margins to one prediction. The input pipeline's pace was given, so it is not in doubt."""
    shorter, longer = MIXTURE if model.experts else INFERENCE if work.is_inference else DENSE
    if work.precision is Precision.FP8 and work.kernels is not Kernels.FUSED and not work.is_inference:
        longer = Margins(PLAIN_FP8, longer.rest)
    rest_s = sum(terms) - terms.compute_s - terms.input_s
    fed_s = sum(terms) if terms.input_s else 0.0
    return (
        max(fed_s, terms.compute_s / shorter.computing + rest_s / shorter.rest),
        max(fed_s, terms.compute_s * longer.computing + rest_s * longer.rest),
    )
