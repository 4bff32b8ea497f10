"""The core joined to its store. The live server and the fault simulation both drive this."""

from dataclasses import replace
from functools import cache, partial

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

_UNHAPPY = (JobState.FAILED, JobState.CANCELLED)


def open_cluster(store: Store, settings: Settings, site: Site, now: float) -> Cluster:
    """Each core has an epoch of its own, so that agents can refuse an earlier one."""
    store.advance_epoch()
    return Cluster(store.load(), settings, site, now)


def decide(cluster: Cluster, store: Store, events: list[Event], now: float) -> tuple[list[Reply], Outcome]:
    """Handle a batch of events. Nothing of the result may be sent before the outcome is committed."""
    earlier, history = _earlier_jobs(store, events), History(store)
    replies = [_handle(cluster, history, earlier, event, now) for event in events]
    cluster.handle(Tick(), now)
    return replies, cluster.take_outcome()


class History:
    """What is on disk of earlier jobs, read once for a batch, in which hundreds may wait for one array."""

    def __init__(self, store: Store) -> None:
        self.job, self.failures = cache(store.job), cache(partial(_failures, store))


def _failures(store: Store, ids: range) -> list[int]:
    """The first is enough."""
    return [each for each, how in store.states(ids[0], ids[-1]).items() if how in _UNHAPPY][:1]


def with_history(state: State, history: History, event: JobSubmitted) -> JobSubmitted | Refusal:
    """With what has become of the jobs that it depends on, some of which only the store remembers."""
    ended: dict[int, int | None] = {}
    awaited = 0
    for job_id in dict.fromkeys((*event.spec.after_ok, *event.spec.after_any)[: AFTER_MAX + 1]):
        if (job := state.jobs.get(job_id) or state.outcome.jobs.get(job_id) or history.job(job_id)) is None:
            continue
        element = job.submission.element
        ids = range(job_id, job_id + (element.size if element and element.array_id == job_id else 1))
        if (awaited := awaited + len(ids)) > AWAITED_MAX:
            return Refusal(Why.INVALID, f"a job may wait for {AWAITED_MAX:,} jobs of arrays; wait in stages")
        changed = state.outcome.jobs
        lately = [each for each in changed.keys() & ids if changed[each].standing.state in _UNHAPPY]
        ended[job_id] = min([*history.failures(ids), *lately], default=None)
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
    cluster: Cluster, history: History, earlier: dict[tuple[str, str], Job], event: Event, now: float
) -> Reply:
    if isinstance(event, JobSubmitted):
        if job := earlier.get((event.owner, event.request_id)):
            return admission.resubmitted(job, event)
        known = with_history(cluster.state, history, event)
        return known if isinstance(known, Refusal) else cluster.handle(known, now)
    return cluster.handle(event, now)
