"""Predicting a placed job's steps, and learning from those that it then takes."""

import statistics
from dataclasses import replace

from phalanx_scheduler.core.state import State
from phalanx_scheduler.cost import planner, splits
from phalanx_scheduler.cost.hardware import GIB
from phalanx_scheduler.cost.learning import Correction, Kind, fingerprint
from phalanx_scheduler.cost.predict import corrected
from phalanx_scheduler.cost.prediction import Bottleneck
from phalanx_scheduler.model.attempts import Attempt
from phalanx_scheduler.model.jobs import Forecast, Job

TEACHES_AFTER_STEPS = 20  # The first steps are slow, with compiling and cold caches.


def foresee(state: State, job: Job, attempt: Attempt) -> None:
    work, before = job.spec.workload, job.standing.forecast
    inventory = state.fleet.members[next(iter(attempt.tasks))].node.inventory
    chip = state.site.find(inventory.accelerator) if work and job.shape.gpus_per_node else None
    if (
        before
        and chip
        and (before.accelerator, before.simulated) == (chip.name, attempt.simulated)
        and not job.spec.min_nodes
    ):
        return
    job.standing.forecast = None
    if work is None or chip is None:
        return
    work, per_node = state.site.with_own_names(work), job.shape.gpus_per_node
    system = state.site.system_of(chip)
    system = replace(
        system, per_node=per_node, domain=per_node if system.domain <= system.per_node else system.domain
    )
    if planner.unsuitable(work, chip):
        return
    count = len(attempt.tasks) * per_node
    if (way := splits.best(work, count, system)) is None:
        attempt.warning = f"has no prediction on {count:,} x {chip.name}: {splits.why_none(work, count)}"
        return
    known = state.corrections.get(Kind(fingerprint(work), chip.name, attempt.simulated))
    own, expected = way.prediction, corrected(work, way.split, system, known.factor if known else 1)
    memory_gb = own.memory_bytes / GIB
    job.standing.forecast = Forecast(
        accelerator=chip.name,
        simulated=attempt.simulated,
        # A wait for input that the correction has removed must not count in the next one.
        model_step_s=own.step_s - (0 if expected.terms.input_s else own.terms.input_s),
        step_s=expected.step_s,
        learned_from=known.jobs if known else 0,
        bottleneck=expected.bottleneck,
        memory_gb=memory_gb,
    )
    if memory_gb > chip.memory_gb:
        attempt.warning = (
            f"is predicted to need {memory_gb:,.0f} GiB of each {chip.name}, which has {chip.memory_gb:g}"
        )


def review(state: State, attempt: Attempt) -> None:
    job, vitals = state.jobs[attempt.job_id], state.vitals[attempt.job_id]
    forecast, work = job.standing.forecast, job.spec.workload
    if forecast is None or work is None:
        return
    steps_s = [
        each.pace.step_s for each in vitals.progress.values() if each.pace and 0 < each.pace.step_s < 1e9
    ]
    if not steps_s:
        return
    forecast.step_s, forecast.measured = statistics.median(steps_s), True
    is_settled = (attempt.step or 0) - (attempt.resumed_step or 0) >= TEACHES_AFTER_STEPS
    # A sick node says nothing of the model.
    if is_settled and not (forecast.taught or vitals.lag) and _can_teach(state, forecast):
        kind = Kind(fingerprint(state.site.with_own_names(work)), forecast.accelerator, forecast.simulated)
        learned = (state.corrections.get(kind) or Correction(*kind)).after(
            forecast.step_s / forecast.model_step_s
        )
        state.corrections[kind] = state.outcome.corrections[kind] = learned
        forecast.taught = True
        state.save_job(job)


def _can_teach(state: State, forecast: Forecast) -> bool:
    """Waiting for input hides the devices' speed, and a job that should not fit is not as described."""
    chip = state.site.find(forecast.accelerator)
    return (
        chip is not None and forecast.memory_gb <= chip.memory_gb and forecast.bottleneck != Bottleneck.INPUT
    )
