"""The scheduler's Prometheus metrics. No series names a job or a node, so their number stays small."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from phalanx.errors import InputError
from phalanx_proto.protocol import Cause
from phalanx_scheduler.core import ledger
from phalanx_scheduler.core.outcome import Outcome
from phalanx_scheduler.core.state import State
from phalanx_scheduler.core.vitals import CONCERNS
from phalanx_scheduler.model.jobs import JobState
from phalanx_scheduler.model.ledger import Amount, Heading
from phalanx_scheduler.model.nodes import NodeState, Owner
from phalanx_scheduler.server import accounts
from phalanx_scheduler.server.access.certificates import Certificates

LEDGER_SERIES_MAX = 2000


class Metrics:
    def __init__(self, booked: Iterable[tuple[Heading, Amount]]) -> None:
        self._booked = dict(booked)
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.commit_seconds = Histogram(
            "phalanx_store_commit_seconds",
            "Time to commit one batch of changes.",
            buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5),
            registry=registry,
        )
        self._submitted = Counter("phalanx_jobs_submitted", "Jobs accepted.", registry=registry)
        self._ended = Counter("phalanx_jobs_ended", "Jobs that have ended.", ["state"], registry=registry)
        self._attempts = Counter(
            "phalanx_attempts_ended", "Attempts that have ended.", ["cause", "blame"], registry=registry
        )
        self._unsaved = Counter(
            "phalanx_unsaved_gpu_seconds",
            "Accelerator time since the last checkpoint, in attempts that did not complete.",
            ["cause"],
            registry=registry,
        )
        self._faults = Counter(
            "phalanx_faults", "Faults that agents have found.", ["severity"], registry=registry
        )

    def count(self, outcome: Outcome) -> None:
        self._submitted.inc(len(outcome.submitted))
        for job in outcome.jobs.values():
            if job.standing.state.ended:
                self._ended.labels(job.standing.state).inc()
        for _, heading, amount in outcome.charges:
            self._booked[heading] = self._booked.get(heading, Amount()).plus(amount)
        for note in outcome.notes:
            if note.kind.startswith("fault-"):
                self._faults.labels(note.kind.removeprefix("fault-")).inc()
        for attempt in outcome.ended_attempts:
            self._attempts.labels(attempt.cause, attempt.blame or "none").inc()
            if attempt.cause is not Cause.COMPLETED:
                gpus = sum(len(task.devices) for task in attempt.tasks.values())
                self._unsaved.labels(attempt.cause).inc(gpus * attempt.unsaved_s(attempt.ended_at or 0))

    def of_state(self, state: State, store_failed: bool, certificates: Certificates | None) -> list[Metric]:
        found = [*gauges(state, store_failed), *self.ledger(state)]
        with contextlib.suppress(InputError):  # The daemon's log tells of a damaged file.
            expiry: dict[tuple[str, ...], float] = (
                {(name,): at for name, at in certificates.expiry()._asdict().items()} if certificates else {}
            )
            found.append(
                _gauge("phalanx_certificate_expiry_timestamp_seconds", "When it expires.", ["of"], expiry)
            )
        return found

    def ledger(self, state: State) -> list[Metric]:
        """Gauges, since a running job's useful time may yet turn out to be lost."""
        entries = [*self._booked.items(), *ledger.running(state)]
        # Past the cap, users are summed over, and then teams.
        for by in (("user", "team", "phase", "cause"), ("team", "phase", "cause"), ("phase", "cause")):
            if len(sums := accounts.grouped(entries, by)) <= LEDGER_SERIES_MAX:
                break
        labels = ["user", "team", "phase", "cause", "simulated"]
        rows: dict[tuple[str, ...], Amount] = {
            (h.user, h.team, h.phase, h.cause, str(h.simulated).lower()): amount for h, amount in sums.items()
        }
        costs = {key: amount.cost for key, amount in rows.items() if amount.cost is not None}
        return [
            _gauge(
                "phalanx_ledger_gpu_seconds",
                "Accelerator time.",
                labels,
                {key: a.gpu_s for key, a in rows.items()},
            ),
            _gauge(
                "phalanx_ledger_joules",
                "Energy, at the meter.",
                labels,
                {key: a.energy_kwh * 3.6e6 for key, a in rows.items()},
            ),
            _gauge("phalanx_ledger_cost", "In the site's currency.", labels, costs),
        ]


class AtScrapeTime(Collector):
    def __init__(self, read: Callable[[], list[Metric]]) -> None:
        self._read = read

    def collect(self) -> Iterable[Metric]:
        return self._read()


def gauges(state: State, store_failed: bool) -> list[Metric]:
    jobs = collections.Counter(job.standing.state for job in state.jobs.values())
    nodes: collections.Counter[NodeState] = collections.Counter()
    gpus: collections.Counter[tuple[str, ...]] = collections.Counter()
    for member in state.fleet.members.values():
        inventory = member.node.inventory
        nodes[member.state] += 1
        if inventory.devices:
            kind = (inventory.accelerator, str(inventory.simulated).lower())
            allocated = sum(len(task.devices) for task in member.tasks())
            free = len(member.free_devices()) if member.state is NodeState.READY else 0
            gpus[*kind, "allocated"] += allocated
            gpus[*kind, "free"] += free
            gpus[*kind, "unavailable"] += len(inventory.devices) - allocated - free
    members = state.fleet.members.values()
    holds = collections.Counter(owner for member in members for owner in member.holds)
    concerns = collections.Counter(kind for vitals in state.vitals.values() for kind in vitals.concerns)
    return [
        _gauge("phalanx_holds", "Holds on nodes.", ["owner"], {(o,): holds[o] for o in Owner}),
        _gauge(
            "phalanx_nodes_not_held",
            "Nodes that automation would hold if it might.",
            [],
            {(): sum(bool(member.withheld) for member in members)},
        ),
        _gauge("phalanx_lemons", "Nodes that fail too often.", [], {(): sum(m.lemon for m in members)}),
        _gauge(
            "phalanx_job_concerns",
            "Running jobs with something amiss.",
            ["kind"],
            {(k,): concerns[k] for k in CONCERNS},
        ),
        _gauge(
            "phalanx_jobs",
            "Jobs that have not ended.",
            ["state"],
            {(s,): jobs[s] for s in JobState if not s.ended},
        ),
        _gauge("phalanx_nodes", "Nodes.", ["state"], {(s,): nodes[s] for s in NodeState}),
        _gauge("phalanx_gpus", "Accelerators.", ["accelerator", "simulated", "state"], gpus),
        _gauge("phalanx_brake_on", "1 while most of the fleet is silent.", [], {(): state.brake.on}),
        _gauge("phalanx_store_failed", "1 while the state cannot be written.", [], {(): store_failed}),
    ]


def broker_gauges(connected: bool, malformed: int) -> list[Metric]:
    return [
        _gauge(
            "phalanx_mqtt_connected", "1 while the scheduler is connected to its broker.", [], {(): connected}
        ),
        CounterMetricFamily("phalanx_mqtt_malformed", "Messages that could not be read.", malformed),
    ]


def _gauge(name: str, text: str, labels: list[str], values: Mapping[tuple[str, ...], float]) -> Metric:
    family = GaugeMetricFamily(name, text, labels=labels)
    for key, value in values.items():
        family.add_metric([str(label) for label in key], value)
    return family
