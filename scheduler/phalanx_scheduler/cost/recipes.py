"""This module completes a split as people usually run it, which is seldom the fastest way that fits."""

from dataclasses import replace

from phalanx_proto.workload import Recompute, Split, Workload
from phalanx_scheduler.cost import splits
from phalanx_scheduler.cost.divisors import largest_divisor
from phalanx_scheduler.cost.hardware import System

# Where a model is split, a micro-batch usually has up to this many tokens times the hidden size.
MICRO_BATCH_VALUES = 4096 * 4096


def usual(work: Workload, count: int, system: System) -> splits.PredictedSplit:
    """Return the usual split with its prediction. What no habit settles is the fastest that fits."""
    habitual = splits.ranked(replace(work, split=_habits(work, system)), count, system)
    if habitual and habitual[0].prediction.memory_bytes <= system.memory_bytes:
        return habitual[0]
    return splits.ranked(work, count, system)[0]


def _habits(work: Workload, system: System) -> Split:
    split, compiled = work.split, system.accelerator.static_graphs
    if work.is_inference:
        return split
    if compiled and not split.recompute:  # That is the default of the frameworks for such chips.
        split = replace(split, recompute=Recompute.FULL)
    if split.micro_batch or not split.dp:
        return split
    sequences = work.global_batch // split.dp
    if compiled and split.pp == 1:  # A compiled step takes its whole batch at once.
        return replace(split, micro_batch=sequences)
    if work.transformer and split.tp * split.pp * (split.ep or 1) > 1:
        most = MICRO_BATCH_VALUES // (work.seq_len * work.transformer.hidden)
        return replace(split, micro_batch=largest_divisor(sequences, most))
    return split
