"""Runs the planner, and tells an impossible request from one that only does not fit."""

from dataclasses import replace

from phalanx_common.errors import InputError
from phalanx_proto.workload import Workload
from phalanx_scheduler.cost import money, planner, splits
from phalanx_scheduler.cost.learning import Correction, CorrectionKey
from phalanx_scheduler.cost.planner import Objective, Option, Plan
from phalanx_tools.output import connect, remark
from phalanx_tools.planner.request import Request

FASTER_SHARE = 0.99  # A smaller gain is not worth a remark.


def run(asked: Request, *, learned: bool) -> Plan:
    work, site = asked.work, asked.site
    problems = [splits.problem(work, work.split, count) for count in asked.counts or [None]]
    if all(problems):
        raise _impossible(asked, str(problems[0]))
    prices = (money.per_hour(pool.price, 0, site.electricity) for pool in site.pools)
    if asked.objective is Objective.COST and all(price is None for price in prices):
        raise InputError(
            "--objective cost needs prices, and none are built in: give --cluster-file a file with a line "
            f"such as `prices: {{{site.pools[0].system.accelerator.name}: {{per_hour: 2.5}}}}`"
        )
    corrections = _corrections(work) if learned else None
    found = planner.plan(
        work, site, asked.counts, asked.objective, corrections, kernels_known=asked.kernels_known
    )
    if not found.options and asked.counts:
        _check_some_split_exists(asked)
    return found


def faster_on_fewer(asked: Request, found: Plan) -> Option | None:
    """Returns a faster option on fewer accelerators than were asked for, if there is one."""
    if not (asked.counts and found.options):
        return None
    best = found.options[0]
    counts = [2**power for power in range((best.count - 1).bit_length())]
    if not counts:
        return None
    known = best.correction
    corrections = {CorrectionKey(known.workload, known.accelerator): known} if known else None
    site = replace(asked.site, pools=(best.pool,))
    fewer = planner.plan(asked.work, site, counts, corrections=corrections, kernels_known=asked.kernels_known)
    return next((each for each in fewer.options if each.step_s < FASTER_SHARE * best.step_s), None)


def why_nothing(found: Plan, *, as_json: bool) -> str:
    """Returns an error that gives one reason, since a script's user may never see standard output."""
    last = found.ruled_out[-1]
    where = "`ruled_out` has" if as_json else "above are"
    return (
        f"no way to run it was found ({last.pool.name}: {last.reason}); {where} all the reasons. "
        "Allow more or other accelerators, or leave more of the split open"
    )


def _check_some_split_exists(asked: Request) -> None:
    work = asked.work
    if any(splits.best(work, count, pool.system) for count in asked.counts for pool in asked.site.pools):
        return
    count, model = asked.counts[0], work.transformer
    problem = splits.problem(work, replace(work.split, cp=work.split.cp or 1), count)
    if problem is None and model:
        problem = (
            f"no tp x pp x dp = {count:,} has tp dividing heads {model.heads}, pp dividing layers "
            f"{model.layers} and dp dividing global_batch {work.global_batch:,}"
        )
    raise _impossible(asked, problem or f"dp {work.split.dp:,} is not the {count:,} accelerators")


def _impossible(asked: Request, problem: str) -> InputError:
    remedy = "" if ";" in problem else "; change one of them, or leave it to the planner"
    return InputError(f"{asked.source}: {problem}{remedy}")


def _corrections(work: Workload) -> dict[CorrectionKey, Correction]:
    """Fetches the scheduler's learned corrections. Those from real hardware replace simulated ones."""
    with connect() as client:
        records = sorted(client.corrections(work), key=lambda each: not each.simulated)
    if not records:
        remark("the scheduler has measured no job of this kind yet, so these are the model's own figures")
    return {
        CorrectionKey(each.workload, each.accelerator): Correction(
            each.workload, each.accelerator, each.simulated, each.factor, each.jobs
        )
        for each in records
    }
