"""Whom a job may stop: its guests, preemptible jobs of lower priority, and, while it is within its quota, the
jobs of teams that are over theirs.

In a large cluster those may be thousands. So only the nodes of the latest to have started are looked at,
which have least to lose, and the nodes that the job has reserved.
"""

import itertools
from collections.abc import Iterable, Iterator

from phalanx_proto.protocol import Intent
from phalanx_scheduler.core.queue import guests, quotas
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.jobs import Job, Shape

LEADS, LEADS_PER_NODE = 128, 8


def find(
    state: State, job: Job, shape: Shape, reserved: Iterable[str], *, reclaims: bool, is_head: bool
) -> dict[int, bool]:
    """Each job, and whether it is only for what its team has borrowed."""
    name = shape.accelerator
    teams = state.shares.running.get(name, ()) if reclaims else ()
    borrowers = [each for each in teams if quotas.over_quota(state, each, name) > 0]
    outranked = sorted(priority for priority in state.preemptible if priority < job.spec.priority)
    if not (borrowers or outranked or job.id in state.guests or (is_head and state.all_guests)):
        return {}

    most = LEADS + LEADS_PER_NODE * shape.nodes
    sources = [
        guests.of(state, job, is_head=is_head),
        itertools.chain.from_iterable(reversed(state.preemptible[priority]) for priority in outranked),
        _in_turn([reversed(state.by_team[team]) for team in borrowers]),
    ]
    taken = [list(itertools.islice(each, most)) for each in sources]
    leads = set[int]().union(*taken)
    if any(len(each) == most for each in taken):
        nodes = itertools.chain(reserved, *(state.attempts[each].tasks for each in leads))
        leads = leads.union(*(state.fleet.members[node].attempts for node in set(nodes)))

    found, team, own = {}, job.submission.team, set(taken[0])
    for job_id in sorted(leads):
        other, attempt = state.jobs[job_id], state.attempts[job_id]
        if attempt.intent is not Intent.RUN or other.spec.no_restart:
            continue
        if job_id in own or guests.yields(state, attempt, job, is_head=is_head):
            found[job_id] = False
            continue
        theirs, held = attempt.team, attempt.accelerator.upper() if attempt.gpus else ""
        # Or its team would take the room straight back.
        is_guaranteed = (
            theirs != team and held in state.promised and quotas.over_quota(state, theirs, held) <= 0
        )
        is_outranked = (
            other.spec.preemptible and other.spec.priority < job.spec.priority and not is_guaranteed
        )
        if is_outranked and theirs == team:
            found[job_id] = False
        elif is_outranked or (theirs in borrowers and held == name):
            found[job_id] = held in state.promised
    return found


def _in_turn(lists: list[Iterator[int]]) -> Iterator[int]:
    return (each for row in itertools.zip_longest(*lists) for each in row if each is not None)
