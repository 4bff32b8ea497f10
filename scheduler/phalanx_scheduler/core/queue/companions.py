"""This module decides which nodes keep a job's snapshots and warm processes between its attempts.

They are its own nodes and its spares and, until it has resumed, the nodes that it had before it failed. A
large gang with no spares also keeps one idle node warm. A node that is not the job's own is given up to any
other job.
"""

from collections.abc import Iterable

from phalanx_proto.protocol import Intent
from phalanx_scheduler.core.queue import spares
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.causes import is_failure
from phalanx_scheduler.model.jobs import Job, JobState

LARGE_GANG_NODES = 8
RETRY_S = 10.0


def follow(state: State) -> None:
    """Bring the companions up to date with what has just changed."""
    companions, outcome = state.companions, state.outcome
    due = {job.id for job in outcome.jobs.values() if job.status.has_keepers or job.status.warm_after}
    if companions.nodes:
        for attempt in outcome.attempts.values():
            if attempt.placed_at == state.now:
                due.update(*(state.fleet.members[name].companions for name in attempt.tasks))
    if companions.lacking and state.now >= companions.retry_at:
        due, companions.retry_at = due | companions.lacking, state.now + RETRY_S
    review(state, due)


def review(state: State, job_ids: Iterable[int]) -> None:
    companions, members = state.companions, state.fleet.members
    for job_id in sorted(job_ids):
        job = state.jobs.get(job_id)
        companions.lacking.discard(job_id)
        before, nodes = companions.nodes.pop(job_id, set()), _nodes(state, job) if job else set()
        changed, told = before ^ nodes, companions.told.pop(job_id, None)
        if job and nodes:
            companions.nodes[job_id] = nodes
            companions.told[job_id] = job.status.has_keepers, job.status.warm_after
            changed |= nodes if told != companions.told[job_id] else set()
        if companions.warm_idle.get(job_id) not in nodes:
            companions.warm_idle.pop(job_id, None)
        for member in (members[name] for name in changed if name in members):
            (member.companions.add if member.name in nodes else member.companions.discard)(job_id)
            if member.session:
                member.session.companions_changed = True
                state.outbox.owed_orders.add(member.name)


def _nodes(state: State, job: Job) -> set[str]:
    status, attempt, members = job.status, state.attempts.get(job.id), state.fleet.members
    if (
        not (status.has_keepers or status.warm_after)
        or job.spec.cold_restarts
        or status.state is JobState.PAUSED
    ):
        return set()
    nodes = {*status.spares, *(attempt.tasks if attempt else ())}
    # The last attempt that took a step has the snapshots. After a planned stop only its standbys are of use.
    earlier = state.history.earlier.get(job.id, ())
    if last := state.history.last.get(job.id):
        stepped = next((each for each in reversed(earlier) if each.step is not None), last)
        if is_failure(last.cause) or status.claim_until:
            nodes.update(
                name
                for name in (*stepped.tasks, *last.tasks)
                if name in members
                and all(each.placed_at <= (last.ended_at or 0) for each in members[name].attempts.values())
            )
    if idle := _warm_idle_node(state, job):
        nodes.add(idle)
    return nodes & members.keys()


def _warm_idle_node(state: State, job: Job) -> str | None:
    companions, attempt = state.companions, state.attempts.get(job.id)
    member = state.fleet.members.get(companions.warm_idle.get(job.id, ""))
    if member and not member.attempts and (member.name in state.fleet.free.chains or attempt is None):
        return member.name
    is_large = attempt is not None and len(attempt.tasks) >= LARGE_GANG_NODES and attempt.intent is Intent.RUN
    companions.warm_idle.pop(job.id, None)
    if (
        attempt
        and is_large
        and job.status.warm_after
        and not job.spec.spares
        and (option := state.option_of(attempt))
    ):
        taken = {
            *state.reservations.by_node,
            *companions.warm_idle.values(),
            *spares.doubtful_for(state, attempt),
        }
        for name in spares.nearest(state, job, attempt, option, taken, LARGE_GANG_NODES):
            if not (state.fleet.members[name].attempts or state.is_rented(name)):
                return companions.warm_idle.setdefault(job.id, name)
        companions.lacking.add(job.id)
    return None
