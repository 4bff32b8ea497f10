"""The scheduling pass: start every waiting job that fits, in the queue's order.

A job that does not fit reserves the nodes that it would get if they were empty, as many of them as
possible already free, and later jobs may use only the others. So small jobs cannot starve a large one,
and a job blocks nothing that it could not use. One that would not fit even then, because nodes are down
or held, reserves nothing. A pass runs only when room or the front of the queue has changed.
"""

import heapq

from phalanx_scheduler.core import attempts
from phalanx_scheduler.core.admission import describe
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.jobs import Job
from phalanx_scheduler.placement.compact import NoRoom, Preference, place

RESERVATIONS_MAX = 16  # Each costs a search, and the jobs behind these move up to get theirs.


def start_what_fits(state: State) -> None:
    queue, fleet = state.queue, state.fleet
    if not (queue.changed or fleet.changed):
        return
    reserved: dict[str, int] = {}  # The job, by node.
    reservations = 0
    firsts = queue.firsts()
    while firsts:
        job = state.jobs[heapq.heappop(firsts).job_id]
        found = _place(state, job, reserved)
        if isinstance(found, NoRoom):
            queue.reasons[job.shape] = _why_not(state, job, found, reserved)
            if reservations < RESERVATIONS_MAX:
                claim = place(fleet.usable, job.shape, without=reserved, prefer=Preference(fleet.free))
                if not isinstance(claim, NoRoom):
                    reserved.update(dict.fromkeys(claim, job.id))
                    reservations += 1
            continue
        queue.remove(job)
        attempts.start(state, job, found)
        if following := queue.first(job.shape):
            heapq.heappush(firsts, following)
    queue.changed = fleet.changed = False


def _place(state: State, job: Job, reserved: dict[str, int]) -> list[str] | NoRoom:
    free, standing = state.fleet.free, job.standing
    prefer = Preference(free, standing.keep) if standing.keep else None
    unwanted: set[str] = set()
    if not state.settings.health.observe_only:
        unwanted = state.fleet.shunned | state.fleet.doubted if job.shape.nodes > 1 else state.fleet.shunned
    # From the choosiest down: a doubt about a node never keeps a job waiting.
    for avoided in dict.fromkeys((frozenset(unwanted).union(standing.avoid), frozenset(standing.avoid))):
        if avoided:
            found = place(free, job.shape, without=avoided.union(reserved), prefer=prefer)
            if not isinstance(found, NoRoom):
                return found
    return place(free, job.shape, without=reserved, prefer=prefer)


def _why_not(state: State, job: Job, found: NoRoom, reserved: dict[str, int]) -> str:
    needs = f"needs {describe(job.shape)}"
    if reserved and not isinstance(nodes := place(state.fleet.free, job.shape), NoRoom):
        ahead = next(reserved[node] for node in nodes if node in reserved)
        return f"{needs}; the room that is free is kept for job {ahead}, which is ahead of it"
    if isinstance(usable := place(state.fleet.usable, job.shape), NoRoom):
        return f"{needs}; only {usable.most_nodes} such in service, the rest being silent or held"
    return f"{needs}; {found.most_nodes} such free"
