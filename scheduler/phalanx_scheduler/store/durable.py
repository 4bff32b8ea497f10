"""The core joined to its store. The live server and the fault simulation both drive this."""

from phalanx_scheduler.core import admission
from phalanx_scheduler.core.cluster import Cluster, Reply
from phalanx_scheduler.core.events import Event, JobSubmitted, Tick
from phalanx_scheduler.core.outcome import Outcome
from phalanx_scheduler.cost.site import Site
from phalanx_scheduler.model.settings import Settings
from phalanx_scheduler.store.sqlite import Store


def open_cluster(store: Store, settings: Settings, site: Site, now: float) -> Cluster:
    """Each core has an epoch of its own, so that agents can refuse an earlier one."""
    store.advance_epoch()
    return Cluster(store.load(), settings, site, now)


def decide(cluster: Cluster, store: Store, events: list[Event], now: float) -> tuple[list[Reply], Outcome]:
    """Handle a batch of events. Nothing of the result may be sent before the outcome is committed."""
    replies = [_repeated(store, event) or cluster.handle(event, now) for event in events]
    cluster.handle(Tick(), now)
    return replies, cluster.take_outcome()


def _repeated(store: Store, event: Event) -> Reply:
    """A retried submission may be of a job that has ended since, and which only the store remembers."""
    if isinstance(event, JobSubmitted) and (job := store.job_for_request(event.owner, event.request_id)):
        return admission.resubmitted(job, event)
    return None
