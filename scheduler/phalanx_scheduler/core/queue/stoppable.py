"""Whom a job may stop: its guests, preemptible jobs of lower priority, and, while it is within its quota, the
jobs of teams that are over theirs.

In a large cluster those may be thousands. So only the nodes of the latest to have started are looked at,
which have least to lose, and the nodes that the job has reserved.
"""

import itertools
from collections.abc import Iterator

from phalanx_scheduler.core.queue import guests, quotas
from phalanx_scheduler.core.queue.board import Reservation
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.jobs import Job, Shape

LEADS, LEADS_PER_NODE = 128, 8


def find(
    state: State, job: Job, shape: Shape, reserved: Reservation | None, *, reclaims: bool, is_head: bool
) -> dict[int, bool]:
    """Each job, and whether it is only for what its team has borrowed."""
    name, most = shape.accelerator, LEADS + LEADS_PER_NODE * shape.nodes
    teams = state.shares.running.get(name, ()) if reclaims else ()
    borrowers = [each for each in teams if quotas.over_quota(state, each, name) > 0]
    outranked = sorted([priority for priority in state.preemptible if priority < job.spec.priority])
    if not (borrowers or outranked or is_head) and reserved and reserved.rough:
        return {}  # Its own guests are on its reserved nodes, and others are still in the way there.

    yielding = guests.of(state, job, most, is_head=is_head)
    found = {each: False for each in yielding if each not in state.stopping}
    preemptible = itertools.chain.from_iterable(reversed(state.preemptible[each]) for each in outranked)
    borrowing = _in_turn([reversed(state.by_team[team]) for team in borrowers])
    leads = {*itertools.islice(preemptible, most), *itertools.islice(borrowing, most)}
    if max(len(leads), len(state.all_guests) * is_head) >= most:
        nodes = set(reserved.nodes if reserved else ()).union(
            *[state.attempts[each].tasks for each in (*leads, *found)]
        )
        leads.update(*[state.fleet.members[node].attempts for node in nodes])

    team = job.submission.team
    for job_id in sorted(leads.difference(found, state.stopping)):
        other, attempt = state.jobs[job_id], state.attempts[job_id]
        if other.spec.no_restart:
            continue
        if guests.yields(state, attempt, job, is_head=is_head):
            found[job_id] = False
            continue
        theirs, held = attempt.team, attempt.accelerator.upper() if attempt.gpus else ""
        is_lower = other.spec.preemptible and other.spec.priority < job.spec.priority
        is_outranked = is_lower and not quotas.guards(state, attempt, against=job)
        if is_outranked and theirs == team:
            found[job_id] = False
        elif is_outranked or (theirs in borrowers and held == name):
            found[job_id] = held in state.promised
    return found


def _in_turn(lists: list[Iterator[int]]) -> Iterator[int]:
    return (each for row in itertools.zip_longest(*lists) for each in row if each is not None)
