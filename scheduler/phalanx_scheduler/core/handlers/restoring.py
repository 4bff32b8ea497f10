"""This module handles what stays in doubt after a backup is restored without the state that followed it.

Any job in the backup may since have been cancelled or have finished, and any node may have been drained. So
jobs start no new attempt and nodes take no work until the administrator releases them. The agents settle what
they can: a job whose attempt still runs is as the backup has it, and one that finished on all its nodes has
succeeded.

Tasks that began after the backup are strays. They are left to run, and keep their nodes and their jobs
waiting.
"""

from collections.abc import Iterable

from phalanx_proto.protocol import Finished, Hello, TaskId, TaskStatus
from phalanx_scheduler.core.events import ReleaseRequested
from phalanx_scheduler.core.lifecycle import eligibility, holds
from phalanx_scheduler.core.outcome import Refusal, RefusalCode
from phalanx_scheduler.core.records.fleet import Member
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.jobs import Job, JobState
from phalanx_scheduler.model.nodes import Owner

# A restore advances the epoch by at least this much, which shows whether an agent has missed one.
EPOCHS_LEAP = 1000


def adopt_strays(state: State, member: Member, hello: Hello) -> None:
    """Record the running tasks that a restore made the scheduler forget, so that they are not killed."""
    # Two restores of one backup leap from the same epoch, so only the node's hold shows the second.
    leap = 1 if Owner.RESTORE in member.node.holds else EPOCHS_LEAP
    if not hello.cluster_id or state.epoch - hello.epoch < leap:
        return
    for status in hello.report.tasks:
        is_known = (
            member.wanted(status.id) or status.id in member.leftovers or status.id in member.node.strays
        )
        if not (is_known or status.ended):
            member.node.strays.append(status.id)
            state.strays[status.id.job_id] += 1
            text = "it began after the backup that was restored, and is left to run"
            state.note("task-spared", text, status.id.job_id, status.id.attempt, member.name)
            state.save_node(member)
            if job := state.jobs.get(status.id.job_id):
                state.queue.remove(job)


def on_report(
    state: State, member: Member, statuses: Iterable[TaskStatus], recalled: Iterable[Finished]
) -> None:
    """Settle the doubts that a report answers. Call this after the report's tasks have been applied."""
    for status in statuses:
        job = state.jobs.get(status.id.job_id)
        if status.id in member.node.strays and status.ended:
            if status.has_finished:
                _on_finished(state, member, Finished(status.id, status.nodes))
            forget_strays(state, member, [status.id])
        elif (
            job and job.status.in_doubt and member.wanted(status.id) and status.started and not status.result
        ):
            _release_job(state, job)
    for finished in recalled:
        if finished.id.job_id in state.jobs.held_by_restore:
            _on_finished(state, member, finished)


def forget_strays(state: State, member: Member, task_ids: list[TaskId]) -> None:
    """Forget strays that have ended, or that are now to be killed."""
    for task_id in task_ids:
        member.node.strays.remove(task_id)
        state.strays[task_id.job_id] -= 1
        state.outbox.owed_orders.add(member.name)
        state.save_node(member)
        if not state.strays[task_id.job_id]:
            del state.strays[task_id.job_id]
            if job := state.jobs.get(task_id.job_id):
                eligibility.queue_when_ready(state, job)


def stop_strays(state: State, job_id: int) -> None:
    """Stop the strays of a job that has been cancelled."""
    if job_id not in state.strays:
        return
    for member in state.fleet.members.values():
        forget_strays(state, member, [each for each in member.node.strays if each.job_id == job_id])


def release(state: State, event: ReleaseRequested) -> Refusal | None:
    if refusal := holds.refuse_unknown(state, event.nodes):
        return refusal
    if ended := next((each for each in event.job_ids if each not in state.jobs), None):
        return Refusal(
            RefusalCode.UNKNOWN, f"job {ended} is not held; `phalanx release` lists those that are"
        )
    for job_id in sorted(state.jobs.held_by_restore) if event.everything else event.job_ids:
        array = state.jobs.arrays.get(job_id)
        for each in state.jobs.held_by_restore.intersection(
            range(job_id, job_id + (array.size if array else 1))
        ):
            _release_job(state, state.jobs[each])
    for name in state.fleet.members if event.everything else event.nodes:
        holds.lift(state, state.fleet.members[name], Owner.RESTORE)
    return None


def _release_job(state: State, job: Job) -> None:
    state.jobs.release_from_restore(job)
    state.save_job(job)
    eligibility.queue_when_ready(state, job)


def _on_finished(state: State, member: Member, finished: Finished) -> None:
    job = state.jobs.get(finished.id.job_id)
    if job is None or finished.id.attempt <= job.status.last_attempt:
        return
    nodes = job.status.finished_since.setdefault(finished.id.attempt, [])
    if member.name not in nodes:
        nodes.append(member.name)
        state.save_job(job)
    if len(nodes) != finished.nodes:
        return
    if job.id in state.attempts:  # The backup's attempt is long over, and its node has yet to say so.
        job.status.finished_in = finished.id.attempt
    else:
        state.transition(
            job, JobState.SUCCEEDED, "it finished after the backup that was restored", exit_code=0
        )
