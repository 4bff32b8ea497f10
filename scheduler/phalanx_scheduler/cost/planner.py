"""The planner ranks the ways to run a workload: on which accelerator, on how many, and with which split."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

from phalanx_proto.workload import Sharding, Split, Workload
from phalanx_scheduler.cost import money, splits, uncertainty
from phalanx_scheduler.cost.hardware import GIB, Accelerator, System
from phalanx_scheduler.cost.learning import Correction, CorrectionKey, fingerprint
from phalanx_scheduler.cost.predict import corrected, predict
from phalanx_scheduler.cost.prediction import Prediction
from phalanx_scheduler.cost.site import Pool, Site

COUNT_MAX = 16_384  # The planner tries no more accelerators unless it is asked to.
SCALING_MIN = 0.5  # Sizes are tried until an accelerator does less than this share of what it did at best.
HEADROOM = 0.08  # This share of the memory is left for an allocator's fragments.
SPLITS_SHOWN = 5  # This many splits are shown where there is only one size to try.


class Objective(StrEnum):
    TIME = "time"
    COST = "cost"


@dataclass(frozen=True, slots=True)
class Option:
    pool: Pool
    count: int
    split: Split
    prediction: Prediction  # This and the figures below include the correction.
    correction: Correction | None
    step_s: float
    range_s: tuple[float, float]
    energy_kwh: float  # This and the cost are for one step.
    cost: float | None


@dataclass(frozen=True, slots=True)
class RuledOut:
    pool: Pool
    counts: tuple[int, ...]  # This is empty if the pool is ruled out at any size.
    reason: str


@dataclass(slots=True)
class Plan:
    options: list[Option] = field(default_factory=list)  # The best comes first.
    ruled_out: list[RuledOut] = field(default_factory=list)


def plan(
    work: Workload,
    site: Site,
    counts: Sequence[int] = (),
    objective: Objective = Objective.TIME,
    corrections: Mapping[CorrectionKey, Correction] | None = None,
    *,
    kernels_known: bool = False,
) -> Plan:
    """Search all the site's pools for the best plan.

    With no `counts`, all sizes that are worth a try are searched. `kernels_known` says that the
    workload's kernels were given, and are not only the default, which narrows the ranges.
    """
    found, learned = Plan(), fingerprint(work)
    for pool in site.pools:
        if reason := unsuitable(work, pool.system.accelerator):
            found.ruled_out.append(RuledOut(pool, (), reason))
        elif objective is Objective.COST and money.per_hour(pool.price, 0, site.electricity) is None:
            found.ruled_out.append(RuledOut(pool, (), "it has no price"))
        else:
            correction = (corrections or {}).get(CorrectionKey(learned, pool.system.accelerator.name))
            _search(found, work, pool, counts, site.electricity, correction, kernels_known)
    found.options.sort(
        key=lambda each: (each.cost if objective is Objective.COST else 0, each.step_s, each.count)
    )
    return found


def unsuitable(work: Workload, chip: Accelerator) -> str | None:
    if work.stacks and set(work.stacks).isdisjoint(chip.stacks):
        runs = ", ".join(chip.stacks) or "no known stack"
        return f"it runs {runs}, and the job needs {' or '.join(work.stacks)}"
    if work.irregular_control_flow and chip.static_graphs:
        return "it needs static graphs, and the job's control flow is irregular"
    if chip.name in work.step_times_s:
        return None
    if not (work.transformer or work.flops_per_step or work.bytes_per_step):
        return "the job gives no measured speed for it"
    return None if chip.runs(work.precision) else f"it has no {work.precision.upper()}"


def _search(
    found: Plan,
    work: Workload,
    pool: Pool,
    counts: Sequence[int],
    electricity: money.Electricity,
    correction: Correction | None,
    kernels_known: bool,
) -> None:
    system, sizes = pool.system, counts or list(_sizes(work, pool))
    too_small: list[int] = []
    least_s = math.inf  # This is the least accelerator time for a step so far.
    for count in sizes:
        if pool.nodes is not None and count > pool.nodes * system.per_node:
            found.ruled_out.append(
                RuledOut(pool, (count,), f"there are only {pool.nodes * system.per_node:,}")
            )
            continue
        candidates = [] if splits.problem(work, work.split, count) else _with_headroom(work, count, system)
        if not candidates:
            _rule_out(found, pool, count, splits.why_none(work, count))
        elif (needed := candidates[0].prediction.memory_bytes) > system.memory_bytes:
            if too_small:  # They share one line, with the figure of the largest.
                found.ruled_out.remove(
                    next(
                        each
                        for each in found.ruled_out
                        if each.pool is pool and each.counts == tuple(too_small)
                    )
                )
            too_small.append(count)
            has_gb = system.accelerator.memory_gb
            reason = f"on {count:,} it needs at least {needed / GIB:,.0f} GiB of each, and has {has_gb:g}"
            if work.split.sharding is Sharding.DDP and work.transformer and not work.is_inference:
                reason += "; for Megatron's DDP with a distributed optimizer, write sharding zero1"
            found.ruled_out.append(RuledOut(pool, tuple(too_small), reason))
        elif not counts and least_s < SCALING_MIN * count * candidates[0].prediction.step_s:
            reason = f"each would do under {SCALING_MIN:.0%} of what it does in a smaller job"
            found.ruled_out.append(RuledOut(pool, tuple(each for each in sizes if each >= count), reason))
            return
        else:
            least_s = min(least_s, count * candidates[0].prediction.step_s)
            shown = candidates[: SPLITS_SHOWN if len(sizes) == 1 else 1]
            found.options += (
                _option(work, pool, count, candidate, electricity, correction, kernels_known)
                for candidate in shown
            )


def _with_headroom(work: Workload, count: int, system: System) -> list[splits.PredictedSplit]:
    """Rank the splits. One that fills the memory or spills to the host is offered only if no other fits."""
    chip = system.accelerator
    cramped = replace(
        system, accelerator=replace(chip, memory_gb=chip.memory_gb * (1 - HEADROOM), offload_gb=0)
    )
    candidates = splits.ranked(work, count, cramped)
    if candidates and candidates[0].prediction.memory_bytes > cramped.memory_bytes:
        return splits.ranked(work, count, system)
    return [
        splits.PredictedSplit(candidate.split, predict(work, candidate.split, system))
        for candidate in candidates[:SPLITS_SHOWN]
    ]


def _sizes(work: Workload, pool: Pool) -> Iterator[int]:
    """Yield the least size that the split allows, its doublings, and the whole pool."""
    given = work.split
    count = (given.tp or 1) * (given.pp or 1) * (given.cp or 1) * (given.dp or 1)
    most = COUNT_MAX if pool.nodes is None else pool.nodes * pool.system.per_node
    yield count
    if given.dp and (work.transformer is None or (given.tp and given.pp)):
        return
    while (count := count * 2) < most:
        yield count
    if count // 2 < most:
        yield most


def _rule_out(found: Plan, pool: Pool, count: int, reason: str) -> None:
    last = found.ruled_out[-1] if found.ruled_out else None
    if last and last.pool is pool and last.reason == reason:
        found.ruled_out[-1] = RuledOut(pool, (*last.counts, count), reason)
    else:
        found.ruled_out.append(RuledOut(pool, (count,), reason))


def _option(
    work: Workload,
    pool: Pool,
    count: int,
    candidate: splits.PredictedSplit,
    electricity: money.Electricity,
    correction: Correction | None,
    kernels_known: bool,
) -> Option:
    chip = pool.system.accelerator
    prediction = (
        corrected(work, candidate.split, pool.system, correction.factor)
        if correction
        else candidate.prediction
    )
    step_s = prediction.step_s
    watts, hours = money.watts(chip, prediction.terms, electricity), count * step_s / 3600
    price = money.per_hour(pool.price, watts, electricity)
    return Option(
        pool,
        count,
        candidate.split,
        prediction,
        correction,
        step_s,
        uncertainty.range_s(
            work,
            candidate.split,
            pool.system,
            step_s,
            learned=correction is not None,
            kernels_known=kernels_known,
        ),
        watts * hours / 1000,
        None if price is None else price * hours,
    )
