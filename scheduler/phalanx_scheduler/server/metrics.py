"""The scheduler's Prometheus metrics. Those that are read off the state are in `gauges`."""

import contextlib
from collections.abc import Callable, Iterable

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from phalanx.errors import InputError
from phalanx_proto.protocol import Cause, Severity
from phalanx_scheduler.core import ledger
from phalanx_scheduler.core.outcome import Outcome
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.attempts import BLAME_FOR, Phase
from phalanx_scheduler.model.jobs import JobState
from phalanx_scheduler.model.ledger import Amount, Heading, wait
from phalanx_scheduler.server import accounts, gauges
from phalanx_scheduler.server.access.certificates import Certificates
from phalanx_scheduler.server.gauges import gauge, single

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
        self._waits = Histogram(
            "phalanx_queue_wait_seconds",
            "From a job's submission, or the end of its last attempt, to its placement.",
            ["phase"],
            buckets=(0.1, 1, 10, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 86_400, 3 * 86_400, 7 * 86_400),
            registry=registry,
        )
        # Prometheus sees no increase in a series that begins at 1.
        for phase in (Phase.QUEUED, Phase.RECOVERING):
            self._waits.labels(phase)
        for severity in Severity:
            self._faults.labels(severity)
        for state in JobState:
            if state.ended:
                self._ended.labels(state)
        for cause, blame in BLAME_FOR.items():
            self._attempts.labels(cause, blame or "none")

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
            elif note.kind == "job-starting" and (
                placed := outcome.attempts.get((note.job_id or 0, note.attempt or 0))
            ):
                waited = wait(placed.waited_from, placed.placed_at, placed.after)
                self._waits.labels(waited.phase).observe(waited.seconds)
        for attempt in outcome.ended_attempts:
            self._attempts.labels(attempt.cause, attempt.blame or "none").inc()
            if attempt.cause is not Cause.COMPLETED:
                gpus = sum(len(task.devices) for task in attempt.tasks.values())
                self._unsaved.labels(attempt.cause).inc(gpus * attempt.unsaved_s(attempt.ended_at or 0))

    def of_state(self, state: State, store_failed: bool, certificates: Certificates | None) -> list[Metric]:
        failed = single("store_failed", "1 while the state cannot be written.", store_failed)
        found = [*gauges.read(state), failed, *self.ledger(state)]
        with contextlib.suppress(InputError):  # The daemon's log tells of a damaged file.
            expiry: dict[tuple[str, ...], float] = (
                {(name,): at for name, at in certificates.expiry()._asdict().items()} if certificates else {}
            )
            found.append(gauge("certificate_expiry_timestamp_seconds", "When it expires.", ["of"], expiry))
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
            gauge(
                "ledger_gpu_seconds",
                "Accelerator time.",
                labels,
                {key: a.gpu_s for key, a in rows.items()},
            ),
            gauge(
                "ledger_joules",
                "Energy, at the meter.",
                labels,
                {key: a.energy_kwh * 3.6e6 for key, a in rows.items()},
            ),
            gauge("ledger_cost", "In the site's currency.", labels, costs),
        ]


class AtScrapeTime(Collector):
    def __init__(self, read: Callable[[], list[Metric]]) -> None:
        self._read = read

    def collect(self) -> Iterable[Metric]:
        return self._read()


def broker_gauges(connected: bool, malformed: int) -> list[Metric]:
    return [
        single("mqtt_connected", "1 while the scheduler is connected to its broker.", connected),
        CounterMetricFamily("phalanx_mqtt_malformed", "Messages that could not be read.", malformed),
    ]
