"""This module cancels, pauses, resumes and updates jobs that have been submitted."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

from phalanx_common.job_options import Change, changeable_fields, changeable_in_words
from phalanx_proto.protocol import Cause, Intent
from phalanx_scheduler.core.events import (
    CancelRequested,
    Changes,
    OwnersJobsCancelled,
    PauseRequested,
    RequeueRequested,
    ResumeRequested,
    UpdateRequested,
)
from phalanx_scheduler.core.handlers import restoring
from phalanx_scheduler.core.lifecycle import (
    admission,
    advice,
    attempts,
    eligibility,
    predecessors,
    team_reservations,
    time_limits,
)
from phalanx_scheduler.core.outcome import Refusal, RefusalCode
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.checks import spec_problem
from phalanx_scheduler.model.jobs import EXIT_CANCELLED, Job, JobSpec, JobState, Submission
from phalanx_scheduler.placement import pool_options

WHILE_RUNNING = changeable_fields(Change.WHILE_RUNNING)
_LAUNCHER = re.compile(r"torchrun|torch\.distributed|accelerate|deepspeed")
CHANGEABLE = changeable_fields(Change.WHILE_WAITING)


def cancel(state: State, event: CancelRequested) -> None:
    # An array is cancelled from the back, so that no job enters the queue only to be cancelled.
    for job in reversed(_jobs_named(state, event.job_id, whole_array=event.whole_array)):
        if attempt := state.attempts.get(job.id):
            saves_first = not job.status.cancel_requested and advice.has_put_off_saving(state, job, attempt)
            job.status.cancel_requested = True
            state.save_job(job)
            if saves_first:
                attempts.stop_after_save(state, attempt, Cause.CANCELLED, f"cancelled by {event.by}")
            else:
                attempts.stop(state, attempt, Intent.TERMINATE, Cause.CANCELLED, f"cancelled by {event.by}")
        else:
            state.transition(job, JobState.CANCELLED, f"cancelled by {event.by}", EXIT_CANCELLED)
        restoring.stop_strays(state, job.id)
    restoring.stop_strays(state, event.job_id)  # The restored state may never have known this job.


def cancel_all(state: State, event: OwnersJobsCancelled) -> None:
    owned = [job.id for job in state.jobs.values() if job.submission.owner == event.owner]
    for job_id in reversed(owned):
        if not (event.keep_running and job_id in state.attempts):
            cancel(state, CancelRequested(job_id, event.by))


def pause(state: State, event: PauseRequested) -> Refusal | None:
    jobs = _jobs_named(state, event.job_id, whole_array=event.whole_array)
    if not jobs:
        return _has_ended(event.job_id)
    if doomed := next((job for job in jobs if job.id in state.attempts and job.spec.no_restart), None):
        return Refusal(
            RefusalCode.UNSUITABLE,
            f"job {doomed.id} was submitted with --no-restart, so a pause would end it",
        )
    for job in reversed(jobs):
        if attempt := state.attempts.get(job.id):
            job.status.pause_requested = True
            state.save_job(job)
            attempts.stop_after_save(state, attempt, Cause.PAUSED, f"paused by {event.by}")
        elif job.status.state is JobState.QUEUED:
            state.queue.remove(job)
            job.status.claim_until, job.status.waits_after = 0.0, None
            state.transition(job, JobState.PAUSED, f"paused by {event.by}")
            eligibility.step_aside(state, job)
    return None


def resume(state: State, event: ResumeRequested) -> Refusal | None:
    jobs = _jobs_named(state, event.job_id, whole_array=event.whole_array)
    if poor := next((job for job in jobs if attempts.has_spent_budget(state, job)), None):
        return Refusal(
            RefusalCode.UNSUITABLE,
            f"job {poor.id} has spent its budget; raise it with `phalanx update {poor.id} --budget`",
        )
    for job in jobs:
        job.status.pause_requested = False
        state.save_job(job)
        if job.status.state is JobState.PAUSED:
            state.transition(job, JobState.QUEUED, "resumed")
        elif job.status.state is not JobState.QUEUED or not predecessors.why_wait(state, job):
            continue
        if event.confirm_dead and job.status.may_have_a_copy:
            predecessors.confirm_dead(state, job)
            state.note("job-confirmed-dead", "its earlier attempts were declared dead", job.id)
        eligibility.queue_when_ready(state, job)
    return None if jobs else _has_ended(event.job_id)


def requeue(state: State, event: RequeueRequested) -> Refusal | None:
    if (job := state.jobs.get(event.job_id)) is None:
        return _has_ended(event.job_id)
    if job.spec.no_restart:
        return Refusal(
            RefusalCode.UNSUITABLE, f"job {job.id} was submitted with --no-requeue or --no-restart"
        )
    if (attempt := state.attempts.get(job.id)) and attempt.number == event.attempt:
        job.status.requeue_requested = True
        state.save_job(job)
        attempts.stop_after_save(state, attempt, Cause.REQUEUED, f"requeued by {event.by}")
    return None


def update(state: State, event: UpdateRequested) -> Refusal | None:
    jobs = _jobs_named(state, event.job_id, whole_array=event.whole_array)
    if not jobs:
        return _has_ended(event.job_id)
    fields = set(event.changes.fields)
    if not fields <= WHILE_RUNNING and not (jobs := [job for job in jobs if job.id not in state.attempts]):
        return Refusal(
            RefusalCode.UNSUITABLE,
            f"job {event.job_id} is running, so only {changeable_in_words(Change.WHILE_RUNNING)} can "
            "change; pause it first",
        )
    revised = list(_revised(state, jobs, event))
    if refusal := next((each for each in revised if isinstance(each, Refusal)), None):
        return refusal
    submissions = [each for each in revised if isinstance(each, Submission)]
    for job, submission in zip(jobs, submissions, strict=True):
        if refusal := _broken_promise(state, job, submission.spec) or lost_by_resizing(job, submission.spec):
            return refusal
        if not event.by_admin and (refusal := _overstay(state, job, submission.spec)):
            return refusal
    if "array_running" in fields and (element := jobs[0].submission.element):
        state.jobs.arrays[element.array_id].admitted.difference_update(job.id for job in jobs)
    for job, submission in zip(jobs, submissions, strict=True):
        if "code" in fields:
            job.status.code = None
        _apply(state, job, submission)
    names = ", ".join(sorted(name.removesuffix("_s") for name in fields))
    state.note("job-updated", f"{names}, by {event.by}", event.job_id)
    if element := jobs[0].submission.element:
        eligibility.open_slots(state, element.array_id)
    return None


def changed(spec: JobSpec, changes: Changes) -> JobSpec | Refusal:
    if fixed := set(changes.fields) - CHANGEABLE:
        return Refusal(
            RefusalCode.INVALID, f"{min(fixed)[:80]!r} cannot be changed; cancel the job, and submit another"
        )
    if "code" in changes.fields and spec.batch and not changes.spec.code:
        options = {key: value for key, value in spec.batch.options.items() if key != "keeps-code"}
        spec = replace(spec, batch=replace(spec.batch, options=options))
    return replace(spec, **{name: getattr(changes.spec, name) for name in changes.fields})


def lost_by_resizing(job: Job, spec: JobSpec) -> Refusal | None:
    """Refuse a size on which the job would begin again, though it has saved."""
    old, shape, step = job.spec, job.shape, job.status.checkpoint_step
    if not (job.status.needs_same_size and step) or job.status.state is JobState.SUCCEEDED:
        return None
    nodes, gpus = spec.nodes or shape.nodes, shape.nodes * shape.gpus_per_node
    # A Trainer that is alone on one node has one rank for all its GPUs, unless a launcher starts it.
    has_launcher = spec.proc_per_gpu or bool(_LAUNCHER.search(" ".join(spec.command)))
    may_reshape = gpus > 0 and not spec.procs_per_node and (has_launcher or 1 not in (nodes, shape.nodes))
    is_alike = (
        all(getattr(spec, key) == getattr(old, key) for key in ("slice", "procs_per_node", "proc_per_gpu"))
        and spec.min_nodes in (None, old.min_nodes, nodes)
        and (spec.gpus or nodes * (spec.gpus_per_node or shape.gpus_per_node)) == gpus
    )
    if is_alike and (nodes == shape.nodes or may_reshape):
        return None
    return Refusal(
        RefusalCode.UNSUITABLE,
        f"job {job.id} has saved at step {step}, and can go on from there only on the same size; "
        f"to begin again on another, use `phalanx resubmit {job.id} --fresh` once it has ended",
    )


def _revised(state: State, jobs: list[Job], event: UpdateRequested) -> Iterator[Submission | Refusal]:
    # An array's jobs are nearly always alike, so the last check is reused.
    checked: tuple[JobSpec, Submission | Refusal] | None = None
    for job in jobs:
        spec = changed(job.spec, event.changes)
        if isinstance(spec, Refusal):
            yield spec
            return
        if job.id in state.attempts:  # A running job keeps its nodes, whatever has become of their pool.
            problem = spec_problem(spec)
            yield (
                Refusal(RefusalCode.INVALID, problem)
                if problem
                else _under_policy(
                    state,
                    job,
                    replace(job.submission, spec=spec, needs=pool_options.placement_key(spec)),
                    event,
                )
            )
            continue
        if checked is None or checked[0] != spec:
            checked = spec, admission.check(state, job.submission.owner, spec, groups=event.groups)
        if isinstance(found := checked[1], Refusal):
            yield found
            return
        revised = replace(
            job.submission,
            spec=found.spec,
            shape=found.shape,
            needs=found.needs,
            team=found.team,
            updated=True,
        )
        yield _under_policy(state, job, revised, event)


def _under_policy(
    state: State, job: Job, revised: Submission, event: UpdateRequested
) -> Submission | Refusal:
    """Hold an update to the site's policy. One that changes nothing relevant keeps what the job was given."""
    old, limit_s = job.submission, revised.spec.time_limit_s
    gives_time = "time_limit_s" in event.changes.fields
    shape = replace(revised.shape, closed_pools=old.shape.closed_pools)
    is_alike = (shape, revised.team, revised.needs) == (old.shape, old.team, old.needs)
    attempt = state.attempts.get(job.id)
    if not gives_time and (is_alike or attempt):
        return replace(revised, shape=shape)
    if old.time_is_default and not (gives_time or job.status.run_s):  # The default may now be another.
        revised = replace(revised, spec=replace(revised.spec, time_limit_s=None))
    is_shorter = limit_s is not None and limit_s <= (old.spec.time_limit_s or math.inf)
    is_exempt = (gives_time and event.by_admin) or (is_shorter and (is_alike or attempt is not None))
    if attempt:
        return time_limits.apply(state, revised, [state.pool_of(attempt)], is_exempt=is_exempt)
    return admission.apply_policy(state, revised, is_exempt=is_exempt)


def _overstay(state: State, job: Job, spec: JobSpec) -> Refusal | None:
    """Refuse a longer time limit that would keep a running job on nodes that are reserved for a team."""
    attempt, limit_s = state.attempts.get(job.id), spec.time_limit_s or math.inf
    if not attempt or spec.preemptible or limit_s <= (job.spec.time_limit_s or math.inf):
        return None
    gone_at = attempt.placed_at + limit_s - job.status.run_s + state.stop_s(job)
    if kept := team_reservations.reached_by(state, attempt, gone_at):
        text = f"job {job.id} runs on nodes that are {team_reservations.describe(state, kept)}"
        return Refusal(RefusalCode.UNSUITABLE, f"{text}, so it cannot have that long; pause it first")
    return None


def _broken_promise(state: State, job: Job, spec: JobSpec) -> Refusal | None:
    """Refuse a longer time limit for a backfilled job if it would delay a reservation."""
    attempt = state.attempts.get(job.id)
    if not (attempt and attempt.backfilled) or (spec.time_limit_s or math.inf) <= (
        job.spec.time_limit_s or 0
    ):
        return None
    ends_at = attempt.placed_at + (spec.time_limit_s or math.inf) - job.status.run_s
    for kept in filter(None, map(state.reservations.by_node.get, attempt.tasks)):
        if ends_at > kept.at and spec.time_limit_s != job.spec.time_limit_s:
            return Refusal(
                RefusalCode.UNSUITABLE,
                f"job {job.id} went ahead of job {kept.job_id} by promising to end in time, so it cannot "
                "have that long; pause it first",
            )
    return None


def _apply(state: State, job: Job, submission: Submission) -> None:
    state.outcome.revised.append(job)
    state.save_job(job)
    if attempt := state.attempts.get(job.id):
        state.revise_running(job, replace(submission, updated=True))
        attempt.warned_of_time_limit = False
        state.timers.job.set(job.id, state.now)
        state.mark_orders_dirty(attempt)
    else:
        state.queue.remove(job)
        job.submission, job.status.forecast = submission, None
        eligibility.queue_when_ready(state, job)
    state.queue.changed = True


def _jobs_named(state: State, job_id: int, *, whole_array: bool) -> list[Job]:
    """Return the live jobs that a request means: one job, or all those of its array."""
    array = state.jobs.arrays.get(job_id) if whole_array else None
    return [
        state.jobs[each]
        for each in range(job_id, job_id + (array.size if array else 1))
        if each in state.jobs
    ]


def _has_ended(job_id: int) -> Refusal:
    return Refusal(
        RefusalCode.UNSUITABLE, f"job {job_id} has ended; `phalanx resubmit {job_id}` queues it again"
    )
