"""This module builds the spec that runs a job, or the jobs of an array, again.

A copy goes on from the old job's checkpoints, and waits for whatever the old job was still waiting for. Where
no single copy would be right, the request is refused with what to ask for instead.
"""

from collections.abc import Sequence
from dataclasses import replace

from phalanx_common.job_options import BY_FIELD
from phalanx_scheduler.core.events import Changes, JobSubmitted
from phalanx_scheduler.core.handlers import job_control
from phalanx_scheduler.core.outcome import Refusal, RefusalCode
from phalanx_scheduler.model.formatting import plural
from phalanx_scheduler.model.jobs import Job, JobSpec, JobState

DEPENDENCIES = ("after_ok", "after_any")

# An update reaches only the jobs of an array that have not ended, so they can come to differ. These keys
# cannot change a result, so the values of the job that ended last serve for all.
_HARMLESS = frozenset({"name", "priority", "array_running"})


def of_job(job: Job, changes: Changes, *, fresh: bool) -> JobSpec | Refusal:
    """Return the spec of a job's copy. A job of an array is copied alone, and keeps the array's variables."""
    if not job.status.state.ended:
        return Refusal(
            RefusalCode.UNSUITABLE, f"job {job.id} has not ended; cancel it first, or use `phalanx update`"
        )
    if job.spec.batch and "interactive" in job.spec.batch.options:
        return Refusal(
            RefusalCode.UNSUITABLE, f"job {job.id} was interactive, and has no command to run again"
        )
    spec = replace(
        job.spec_as_given,
        array=(),
        array_running=0,
        env=job.environment,
        checkpoint_dir=job.checkpoint_dir if job.spec.checkpoint_dir or job.status.attempts_made else "",
        checkpoint_ids={},
        code=job.spec.code and job.code,
        resubmits=job.id,
    )
    return _completed(spec, [job], changes, fresh=fresh)


def of_array(jobs: Sequence[Job], changes: Changes, *, fresh: bool, failed: bool) -> JobSpec | Refusal:
    """Return the spec of an array's copy. `jobs` are the array's stored jobs, beginning with its first."""
    array_id = jobs[0].id
    if refusal := _not_over(jobs):
        return refusal
    if failed and not (jobs := [job for job in jobs if job.status.state is JobState.FAILED]):
        return Refusal(
            RefusalCode.UNSUITABLE,
            f"no job of array {array_id} failed; leave out --failed to run them all again",
        )
    latest = max(jobs, key=lambda job: (job.status.ended_at, job.id))
    if refusal := _unlike(array_id, jobs, latest.spec, changes):
        return refusal
    if latest.spec.fresh and not fresh and len({_has_run(job) for job in jobs}) > 1:
        return Refusal(
            RefusalCode.UNSUITABLE,
            f"array {array_id} was submitted with --fresh and only some of its jobs have run, so the others "
            "could resume from older checkpoints; resubmit it with --fresh, or its jobs one by one",
        )
    by_index = {job.submission.element.index: job for job in jobs if job.submission.element}
    code = latest.spec.code and latest.code
    spec = replace(latest.spec_as_given, array=tuple(by_index), code=code, resubmits=array_id)
    if spec.checkpoint_ids:
        ids = {index: job.spec.checkpoint_ids[index] for index, job in by_index.items()}
        spec = replace(spec, checkpoint_ids=ids)
    elif not spec.checkpoint_dir and any(job.status.attempts_made for job in jobs):
        ids = {index: job.id for index, job in by_index.items()}
        spec = replace(spec, checkpoint_dir=spec.workdir, checkpoint_ids=ids)
    return _completed(spec, jobs, changes, fresh=fresh)


def unmet_dependency(copy: JobSubmitted, changes: Changes) -> Refusal | None:
    """Refuse a copy that has kept a dependency which can never be met. `copy.ended` must be filled in."""
    old_id = copy.spec.resubmits
    for key in DEPENDENCIES:
        flag = key.replace("_", "-")
        if key in changes.fields:
            continue
        for job_id in getattr(copy.spec, key):
            if job_id not in copy.ended:
                fate = "which has left the history"
            elif key == "after_ok" and (failed_id := copy.ended[job_id]):
                fate = "which did not" if failed_id == job_id else f"and its job {failed_id} did not"
            else:
                continue
            verb = "succeed" if key == "after_ok" else "end"
            return Refusal(
                RefusalCode.UNSUITABLE,
                f"job {old_id} was waiting for {job_id} to {verb}, {fate}; name all that the copy is to wait "
                f"for with `phalanx resubmit {old_id} --{flag} ID`, or let it start with --unset {flag}",
            )
    return None


def _completed(spec: JobSpec, jobs: Sequence[Job], changes: Changes, *, fresh: bool) -> JobSpec | Refusal:
    if fresh:
        spec = replace(spec, checkpoint_dir="", checkpoint_ids={}, resume=False, fresh=False)
    # Both options were about another job's checkpoints, and this job now has its own.
    elif any(map(_has_run, jobs)):
        spec = replace(spec, resume=False, fresh=False)
    # A dependency that was met stays met, even once the history has forgotten the job that met it.
    awaited = set().union(*(job.status.awaits for job in jobs))

    def dependencies(key: str) -> tuple[int, ...]:
        if key in changes.fields:
            return tuple(getattr(changes.spec, key))
        return tuple(job_id for job_id in getattr(spec, key) if job_id in awaited)

    spec = replace(spec, after_ok=dependencies("after_ok"), after_any=dependencies("after_any"))
    if spec.batch:
        must_fail = {each for job in jobs for each in job.status.awaits_failure} & set(spec.after_any)
        spec = replace(spec, batch=replace(spec.batch, hold=False, after_not_ok=tuple(sorted(must_fail))))
    spec = replace(spec, takes_input=False)
    others = tuple(key for key in changes.fields if key not in DEPENDENCIES)
    copy = job_control.changed(spec, Changes(changes.spec, others))
    if fresh or isinstance(copy, Refusal):
        return copy
    return next(filter(None, (job_control.lost_by_resizing(job, copy) for job in jobs)), copy)


def _not_over(jobs: Sequence[Job]) -> Refusal | None:
    array_id, element = jobs[0].id, jobs[0].submission.element
    if live := sum(not job.status.state.ended for job in jobs):
        return Refusal(
            RefusalCode.UNSUITABLE,
            f"array {array_id} has {plural(live, 'job')} yet to end; wait for it or cancel it first, or "
            "resubmit one job that has ended by its own id (the first with --only)",
        )
    if element and len(jobs) < element.size:
        return Refusal(
            RefusalCode.UNSUITABLE,
            f"some jobs of array {array_id} have left the history; submit the array anew",
        )
    return None


def _unlike(array_id: int, jobs: Sequence[Job], spec: JobSpec, changes: Changes) -> Refusal | None:
    """Refuse to copy an array whose jobs differ in a way that could change their results."""
    if not any(job.submission.updated for job in jobs):
        return None
    for key in sorted(job_control.CHANGEABLE - _HARMLESS - set(changes.fields)):
        value = getattr(spec, key)
        if any(getattr(job.spec, key) != value for job in jobs):
            flag = BY_FIELD[key].flag.removeprefix("--")
            return Refusal(
                RefusalCode.UNSUITABLE,
                f"an update left the jobs of array {array_id} with different values of --{flag}; give one "
                f"for all of them, or --unset {flag}",
            )
    return None


def _has_run(job: Job) -> bool:
    return job.status.has_run or job.status.checkpoint_step is not None
