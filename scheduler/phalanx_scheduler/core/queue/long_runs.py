"""A job that has run far longer than is usual makes way, once, for those that wait.

Nobody says how long a job will run, but run times have a heavy tail: most jobs are short, and one that has
run for long will likely run for long yet. So the many gain more than the one loses. Where jobs are all of
one length, as in a sweep, none is ever unusual, and none is stopped. Only preemptible jobs of one node take
part, since a gang would be slow to gather again.
"""

import itertools

from phalanx_proto.protocol import Cause, Intent
from phalanx_scheduler.core import attempts, maintenance
from phalanx_scheduler.core.queue import backfill, quotas
from phalanx_scheduler.core.queue.board import Board
from phalanx_scheduler.core.queue.lines import Line
from phalanx_scheduler.core.queue.order import group_load
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model import words
from phalanx_scheduler.model.attempts import Attempt
from phalanx_scheduler.model.jobs import Job
from phalanx_scheduler.model.settings import DAY_S

TIMES_THE_USUAL = 2.0
SET_BACK_S = 7 * DAY_S  # Among its owner's jobs. Between users, fair share decides as ever.
WEIGHED_MAX = 64  # Of the long runs, and of the lines.
AGAIN_AFTER_S = 10.0


def make_way(state: State, board: Board) -> None:
    """For the jobs that the pass has left waiting."""
    least_s, usual_s = state.settings.queue.long_run_s, state.shares.lengths.usual_s
    if not (least_s and usual_s is not None and state.might_make_way):
        return
    if state.now < state.made_way_at + AGAIN_AFTER_S:
        board.wake(state.made_way_at + AGAIN_AFTER_S)
        return
    long_s, long_runs = max(least_s, TIMES_THE_USUAL * usual_s), []
    for attempt in itertools.islice(state.might_make_way.values(), WEIGHED_MAX):  # The oldest first.
        if state.now < attempt.placed_at + long_s:
            board.wake(attempt.placed_at + long_s)
            break
        long_runs.append(attempt)
    if not long_runs:
        return

    long_runs.sort(key=lambda each: each.gpus)
    leaving = sum(state.attempts[each].cause is Cause.PREEMPTED for each in state.stopping)
    lines = (line for (shape, _), alike in state.queue.shapes.items() if shape.nodes == 1 for line in alike)
    for line in sorted(itertools.islice(lines, WEIGHED_MAX), key=lambda each: each.places[0]):
        served, leaving = min(line.size, leaving), max(0, leaving - line.size)
        if served < line.size and _stop_one(state, board, line, long_runs):
            state.made_way_at = state.now
            board.wake(state.now + AGAIN_AFTER_S)


def _stop_one(state: State, board: Board, line: Line, long_runs: list[Attempt]) -> bool:
    job = state.jobs[line.places[0].job_id]
    if job.standing.turn_at is not None or job.submission.needs or state.now < job.standing.claim_until:
        return False
    victim = next((each for each in long_runs if _could_replace(state, board, job, each)), None)
    if victim is None:
        return False
    ran_s, standing = state.now - victim.placed_at, state.jobs[victim.job_id].standing
    standing.turn_at = state.now + SET_BACK_S
    why = f"made way for job {job.id} and others, after running for {words.duration(round(ran_s))}"
    attempts.stop_after_save(state, victim, Cause.PREEMPTED, why)
    return True


def _could_replace(state: State, board: Board, job: Job, attempt: Attempt) -> bool:
    ((node, task),) = attempt.tasks.items()
    room, shape = state.fleet.free.room(node), job.shape
    if room is None or room.free.gpus + len(task.devices) < shape.gpus_per_node or room.holds(shape):
        return False
    if attempt.intent is not Intent.RUN or not room.freed(
        len(task.devices), task.cpus, task.memory_bytes
    ).holds(shape):
        return False
    if node in shape.exclude or (shape.nodelist and node not in shape.nodelist):
        return False
    other, kept = state.jobs[attempt.job_id], board.by_node.get(node)
    if kept and kept.job_id != job.id and backfill.is_closed(state, kept, job, backfill.gone_at(state, job)):
        return False
    if any(node in window.nodes for window in maintenance.in_the_way(state, job)[0]):
        return False
    return _is_fair(state, board, job, other, attempt)


def _is_fair(state: State, board: Board, job: Job, other: Job, attempt: Attempt) -> bool:
    """The other must be one that would not simply get its room back."""
    if job.spec.priority < other.spec.priority or not quotas.allowed(state, job, board):
        return False
    mine, theirs, shares = job.account, other.account, state.shares
    if mine.group == theirs.group:
        return shares.load(shares.user(mine), state.now) <= shares.load(shares.user(theirs), state.now)
    name = attempt.accelerator.upper()
    if name in state.promised and quotas.over_quota(state, theirs.team, name) <= 0:
        return False
    return group_load(state, mine) <= group_load(state, theirs)
