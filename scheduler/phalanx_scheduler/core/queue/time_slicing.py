"""Time slicing preempts a job that has run far longer than is usual, in favour of those that wait.

Nobody says how long a job will run, but run times have a heavy tail: most jobs are short, and one that has
run for long will likely run for long yet. So the many gain more than the one loses. Where jobs are all of one
length, as in a sweep, none is ever unusual, and none is stopped. Only preemptible jobs take part.

One that restarts cheaply is a possible victim of any job ahead of it, whatever their sizes and again and
again, within the cap that moves have. Any other yields only once, only if it has one node, and only while it
would lose next to nothing.
"""

import itertools
import math
from collections.abc import Iterator

from phalanx_proto.protocol import Cause, Intent
from phalanx_scheduler.core.health import evacuation
from phalanx_scheduler.core.lifecycle import attempts, maintenance
from phalanx_scheduler.core.queue import backfill, move_plans, quotas, reserving
from phalanx_scheduler.core.queue.order import group_load
from phalanx_scheduler.core.records.buckets import Bucket
from phalanx_scheduler.core.records.reservations import Purpose, Reservation, Reservations
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.attempts import Attempt
from phalanx_scheduler.model.formatting import format_duration
from phalanx_scheduler.model.jobs import Job
from phalanx_scheduler.model.settings import DAY_S
from phalanx_scheduler.placement.capacity import NodeResources

TIMES_THE_USUAL = 2.0
# A stopped job goes back in its user's order, by at most this much in all. Between users, fair share decides.
SET_BACK_MAX_S = 3 * DAY_S
WEIGHED_MAX = 64  # A pass weighs at most this many long runs, and as many buckets.
CHEAP_WEIGHED_MAX = 256
AGAIN_AFTER_S = 10.0


def stop_long_runs(state: State, reservations: Reservations) -> None:
    """Stop long runs to make room for the jobs that the pass has left waiting."""
    if not state.attempts.time_slicing_candidates or (long_s := _long_s(state)) == math.inf:
        return
    if state.now < state.passes.time_sliced_at + AGAIN_AFTER_S:
        reservations.request_pass_by(state.passes.time_sliced_at + AGAIN_AFTER_S)
        return
    long_running = []
    # The oldest are tried first.
    for attempt in filter(None, map(state.attempts.time_slicing_candidates.get, state.shares.preemptible)):
        if state.now < attempt.placed_at + long_s:
            reservations.request_pass_by(attempt.placed_at + long_s)
            break
        if evacuation.is_cheap(state, attempt):
            long_running.append(attempt)
            if len(long_running) == WEIGHED_MAX:
                break
    if not long_running:
        return

    long_running.sort(key=lambda each: each.gpus)
    leaving = sum(state.attempts[each].cause is Cause.PREEMPTED for each in state.attempts.stopping)
    buckets = (
        bucket for (shape, _), alike in state.queue.shapes.items() if shape.nodes == 1 for bucket in alike
    )
    for bucket in sorted(itertools.islice(buckets, WEIGHED_MAX), key=lambda each: each.sort_keys[0]):
        served, leaving = min(bucket.size, leaving), max(0, leaving - bucket.size)
        if served < bucket.size and _stop_one(state, reservations, bucket, long_running):
            state.passes.time_sliced_at = state.now
            reservations.request_pass_by(state.now + AGAIN_AFTER_S)


def yielding_to(state: State, job: Job, reservations: Reservations) -> list[int]:
    """Return the long runs that restart so cheaply that this job may preempt them, whatever their size."""
    if reservations.long_runs is None:
        reservations.long_runs = sorted(_cheap_long_runs(state), reverse=True)
    turn_at, found = job.status.turn_at or job.submission.at, []
    # Of two jobs that are both set back, one must be well ahead, or they would take turns for little gain.
    turn_at += max(0.0, turn_at - state.now)
    for _, job_id in itertools.takewhile(lambda each: each[0] > turn_at, reservations.long_runs):
        attempt = state.attempts.get(job_id)
        if attempt and attempt.intent is Intent.RUN and _is_fair(state, job, state.jobs[job_id], attempt):
            found.append(job_id)
    return found


def make_way(state: State, attempt: Attempt, job: Job) -> None:
    """Stop a long run for the job's sake, and send it back in the queue."""
    status = state.jobs[attempt.job_id].status
    status.turn_at = _next_turn_at(state, attempt)
    ran = format_duration(round(status.run_s + state.now - attempt.placed_at))
    why = f"made way for job {job.id} and others, after running for {ran}"
    attempts.stop_after_save(state, attempt, Cause.PREEMPTED, why)


def _long_s(state: State) -> float:
    """Return how long a long run is, which is infinite if time slicing is off or has too little to go by."""
    settings, usual_s = state.settings.queue, state.shares.lengths.usual_s
    if settings.is_strict or not settings.long_run_s or usual_s is None:
        return math.inf
    return max(settings.long_run_s, settings.min_run_s, TIMES_THE_USUAL * usual_s)


def _cheap_long_runs(state: State) -> Iterator[tuple[float, int]]:
    """Yield each with the turn that it would get, if it were stopped."""
    if (long_s := _long_s(state)) == math.inf:
        return
    for job_id in itertools.islice(state.shares.preemptible, CHEAP_WEIGHED_MAX):  # The oldest come first.
        attempt = state.attempts[job_id]
        if (ran_s := state.now - attempt.placed_at) < state.settings.queue.move_after_s:
            return
        if state.jobs[job_id].status.run_s + ran_s >= long_s and move_plans.restarts_cheaply(state, attempt):
            yield _next_turn_at(state, attempt), job_id


def _next_turn_at(state: State, attempt: Attempt) -> float:
    """Return when the job would count as submitted: as far ahead as the accelerator time that it has had."""
    job = state.jobs[attempt.job_id]
    ran_s = job.status.run_s + state.now - attempt.placed_at
    return min(state.now + ran_s * max(1, attempt.gpus), job.submission.at + ran_s + SET_BACK_MAX_S)


def _stop_one(state: State, reservations: Reservations, bucket: Bucket, long_running: list[Attempt]) -> bool:
    job = state.jobs[bucket.sort_keys[0].job_id]
    if job.status.turn_at is not None or job.submission.needs or state.now < job.status.claim_until:
        return False
    victim = next((each for each in long_running if _could_replace(state, reservations, job, each)), None)
    if victim is None:
        return False
    make_way(state, victim, job)
    return True


def _could_replace(state: State, reservations: Reservations, job: Job, attempt: Attempt) -> bool:
    ((node, task),) = attempt.tasks.items()
    resources, shape = state.fleet.free.resources(node), job.shape
    if (
        resources is None
        or resources.free.gpus + len(task.devices) < shape.gpus_per_node
        or resources.fits(shape)
    ):
        return False
    freed = resources.freed(len(task.devices), task.cpus, task.memory_bytes)
    if attempt.intent is not Intent.RUN or not freed.fits(shape):
        return False
    if node in shape.exclude or (shape.nodelist and node not in shape.nodelist):
        return False
    if not any(freed.fits(option.shape) for option in quotas.allowed(state, job, reservations)):
        return False
    gone_at = backfill.gone_at(state, job)
    if any(
        backfill.is_closed(state, each, job, gone_at)
        for each in _competing_reservations(reservations, job, node, freed)
    ):
        return False
    if any(node in window.nodes for window in maintenance.in_the_way(state, job)[0]):
        return False
    if node in reserving.closed_nodes(state, job, reservations):
        return False
    is_ahead = job.submission.at < _next_turn_at(state, attempt)
    return is_ahead and _is_fair(state, job, state.jobs[attempt.job_id], attempt)


def _competing_reservations(
    reservations: Reservations, job: Job, node: str, freed: NodeResources
) -> list[Reservation]:
    """Return the node's reservation, or else those ahead of the job that would take the freed node."""
    if (kept := reservations.by_node.get(node)) and kept.job_id != job.id:
        return [kept]
    ahead = itertools.takewhile(lambda each: each.job_id != job.id, reservations.in_order)
    return [
        each
        for each in ahead
        if each.purpose is Purpose.WAITING and each.shape and each.shape.nodes > 1 and freed.fits(each.shape)
    ]


def _is_fair(state: State, job: Job, other: Job, attempt: Attempt) -> bool:
    """Return whether the job comes before the other, which would otherwise just get its room back."""
    if job.spec.priority < other.spec.priority:
        return False
    mine, theirs, shares = job.account, other.account, state.shares
    if mine == theirs:
        return True
    if mine.group == theirs.group:
        return shares.load(shares.user(mine), state.now) <= shares.load(shares.user(theirs), state.now)
    if quotas.protects(state, attempt, against=job):
        return False
    return group_load(state, mine) <= group_load(state, theirs)
