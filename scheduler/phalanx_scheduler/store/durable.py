"""The core joined to its store. The live server and the fault simulation both drive this."""

from dataclasses import replace

from phalanx_scheduler.core import admission
from phalanx_scheduler.core.cluster import Cluster, Reply
from phalanx_scheduler.core.events import Event, JobSubmitted, Tick
from phalanx_scheduler.core.outcome import Outcome, Refusal, Why
from phalanx_scheduler.core.state import State
from phalanx_scheduler.cost.site import Site
from phalanx_scheduler.model.checks import AFTER_MAX
from phalanx_scheduler.model.jobs import Job, JobState
from phalanx_scheduler.model.settings import Settings
from phalanx_scheduler.store import Store

AWAITED_MAX = 50_000


def open_cluster(store: Store, settings: Settings, site: Site, now: float) -> Cluster:
    """Each core has an epoch of its own, so that agents can refuse an earlier one."""
    store.advance_epoch()
    return Cluster(store.load(), settings, site, now)


def decide(cluster: Cluster, store: Store, events: list[Event], now: float) -> tuple[list[Reply], Outcome]:
    """Handle a batch of events. Nothing of the result may be sent before the outcome is committed."""
    earlier = _earlier_jobs(store, events)
    replies = [_handle(cluster, store, earlier, event, now) for event in events]
    cluster.handle(Tick(), now)
    return replies, cluster.take_outcome()


def with_history(state: State, store: Store, event: JobSubmitted) -> JobSubmitted | Refusal:
    """With what has become of the jobs that it depends on, some of which only the store remembers."""
    ended: dict[int, int | None] = {}
    awaited = 0
    for job_id in dict.fromkeys((*event.spec.after_ok, *event.spec.after_any)[: AFTER_MAX + 1]):
        if (job := state.jobs.get(job_id) or state.outcome.jobs.get(job_id) or store.job(job_id)) is None:
            continue
        element = job.submission.element
        last_id = job_id + element.size - 1 if element and element.array_id == job_id else job_id
        if (awaited := awaited + last_id - job_id + 1) > AWAITED_MAX:
            return Refusal(Why.INVALID, f"a job may wait for {AWAITED_MAX:,} jobs of arrays; wait in stages")
        uncommitted = {
            each: state.outcome.jobs[each].standing.state
            for each in range(job_id, last_id + 1)
            if each in state.outcome.jobs
        }
        states = store.states(job_id, last_id) | uncommitted
        ended[job_id] = next(
            (each for each, how in states.items() if how in (JobState.FAILED, JobState.CANCELLED)), None
        )
    return replace(event, ended=ended) if ended else event


def _earlier_jobs(store: Store, events: list[Event]) -> dict[tuple[str, str], Job]:
    """By owner and request id. A retried submission may be of a job that has ended since."""
    requests: dict[str, list[str]] = {}
    for event in events:
        if isinstance(event, JobSubmitted):
            requests.setdefault(event.owner, []).append(event.request_id)
    return {
        (owner, job.submission.request_id): job
        for owner, request_ids in requests.items()
        for job in store.jobs_for_requests(owner, request_ids)
    }


def _handle(
    cluster: Cluster, store: Store, earlier: dict[tuple[str, str], Job], event: Event, now: float
) -> Reply:
    if isinstance(event, JobSubmitted):
        if job := earlier.get((event.owner, event.request_id)):
            return admission.resubmitted(job, event)
        known = with_history(cluster.state, store, event)
        return known if isinstance(known, Refusal) else cluster.handle(known, now)
    return cluster.handle(event, now)
