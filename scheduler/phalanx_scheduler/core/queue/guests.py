"""A guest is a preemptible job that went ahead of one that was blocked. It yields when it is in the way.

It yields to the jobs whose reserved nodes it took. And wherever it is, it yields to the job at the head of
the queue, if that came before it. So no room stands idle while a large gang gathers, and the gang starts as
early as if nobody had passed it.
"""

from collections.abc import Iterable

from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.attempts import Attempt
from phalanx_scheduler.model.jobs import Job


def yields(state: State, attempt: Attempt, job: Job, *, is_head: bool) -> bool:
    if not attempt.guest_of:
        return False
    place = state.queue.place_for
    return job.id in attempt.guest_of or (is_head and place(job) < place(state.jobs[attempt.job_id]))


def of(state: State, job: Job, *, is_head: bool) -> Iterable[int]:
    """Those that yield to it: its own, and then the latest to have started."""
    own = state.guests.get(job.id, ())
    yield from sorted(own)
    if is_head:
        place_for, jobs = state.queue.place_for, state.jobs
        place = place_for(job)
        yield from (
            each for each in reversed(state.all_guests) if each not in own and place < place_for(jobs[each])
        )


def need_s(state: State, job_id: int) -> float:
    """For its own to be gone."""
    return max([state.stop_s(state.jobs[each]) for each in state.guests.get(job_id, ())], default=0.0)
