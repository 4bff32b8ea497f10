"""`State` is all that the core knows. Its parts are in `records`, and its methods span several of them."""

from collections import Counter
from dataclasses import dataclass, field

from phalanx_proto.protocol import Switch, TaskId
from phalanx_scheduler.core.outcome import Note, Outcome
from phalanx_scheduler.core.records.attempts import AttemptHealth, History, Running
from phalanx_scheduler.core.records.buckets import Queue
from phalanx_scheduler.core.records.burn_ins import BurnIns
from phalanx_scheduler.core.records.caps import Caps
from phalanx_scheduler.core.records.fleet import Fleet, Member, Windows
from phalanx_scheduler.core.records.jobs import Jobs
from phalanx_scheduler.core.records.moves import Moves
from phalanx_scheduler.core.records.reservations import Reservations
from phalanx_scheduler.core.records.shares import Shares
from phalanx_scheduler.core.records.site import Data, Pools, Power
from phalanx_scheduler.core.records.timers import AllTimers
from phalanx_scheduler.cost.learning import Correction, CorrectionKey
from phalanx_scheduler.cost.site import Site
from phalanx_scheduler.model.attempts import Attempt
from phalanx_scheduler.model.jobs import NEXT_STATES, Job, JobState, Submission
from phalanx_scheduler.model.nodes import Facility
from phalanx_scheduler.model.settings import Settings
from phalanx_scheduler.model.topology import Circuit
from phalanx_scheduler.placement.pool_options import PoolOption, PoolOptions
from phalanx_scheduler.placement.proposals import Network

SAVE_MARGIN = 1.25  # The next step or save may take this much longer than the last.


class BrokenInvariantError(AssertionError):
    """Phalanx has a bug. The scheduler stops rather than act on state that it cannot trust."""


@dataclass(slots=True)
class Brake:
    """The brake is on while most of the fleet is silent, and silence alone then ends no attempt."""

    on: bool = False
    since_s: float | None = None  # Most of the fleet fell silent at this time.
    released_s: float = 0.0


@dataclass(slots=True)
class Passes:
    """One scheduling pass leaves this for the next, besides its reservations."""

    last_change_at: float = 0.0  # The queue or the fleet had last changed before the pass at this time.
    time_sliced_at: float = 0.0  # Time slicing last stopped a job at this moment.
    # This is the sum of the quotas, by accelerator.
    quota_totals: dict[str, int] = field(default_factory=dict)
    with_spares: set[int] = field(default_factory=set)  # These jobs keep standby nodes.
    growing: set[int] = field(default_factory=set)  # These elastic jobs have just saved, and may be resized.


@dataclass(slots=True)
class Outbox:
    """The outbox tracks what the agents have yet to be told."""

    owed_orders: set[str] = field(default_factory=set)
    settled: dict[str, set[TaskId]] = field(default_factory=dict)  # These ends are to be acknowledged.


@dataclass(slots=True)
class Companions:
    """These say where each job has keepers and standbys. `queue/companions.py` works them out."""

    nodes: dict[int, set[str]] = field(default_factory=dict)
    told: dict[int, tuple[bool, int]] = field(default_factory=dict)  # The nodes have been told to keep these.
    # A large gang has this node warm, but not reserved.
    warm_idle: dict[int, str] = field(default_factory=dict)
    lacking: set[int] = field(default_factory=set)  # These gangs have found no such node.
    retry_at: float = 0.0


@dataclass(slots=True)
class State:
    settings: Settings
    site: Site
    cluster_id: str
    epoch: int
    jobs: Jobs
    queue: Queue
    shares: Shares
    windows: Windows

    # There are two clocks. Timestamps, back-off and time limits go by `now`. Whatever waits for a node goes
    # by `listened_s`, which stands still while the scheduler is not there to hear it.
    now: float
    listened_s: float = 0.0
    arrived_s: float = 0.0  # The latest node to reconnect after the scheduler's start did so at this time.
    timers: AllTimers = field(default_factory=AllTimers)

    attempts: Running = field(default_factory=Running)
    history: History = field(default_factory=History)
    reservations: Reservations = field(default_factory=Reservations)
    caps: Caps | None = None  # This is None at a site that has no caps.
    companions: Companions = field(default_factory=Companions)
    moves: Moves = field(default_factory=Moves)
    passes: Passes = field(default_factory=Passes)
    corrections: dict[CorrectionKey, Correction] = field(default_factory=dict)

    fleet: Fleet = field(default_factory=Fleet)
    brake: Brake = field(default_factory=Brake)
    burn_ins: BurnIns = field(default_factory=BurnIns)
    strays: Counter[int] = field(default_factory=Counter)  # A restore forgot these jobs' running tasks.
    # Each program last worked on this node, at this time.
    worked: dict[tuple[str, ...], tuple[str, float]] = field(default_factory=dict)

    pool_options: PoolOptions = field(init=False)
    network: Network = field(init=False)
    made_circuits: frozenset[Circuit] = frozenset()
    power: Power = field(default_factory=Power)
    data: Data = field(default_factory=Data)
    pools: Pools = field(default_factory=Pools)
    facilities: dict[Switch, Facility] = field(default_factory=dict)

    outcome: Outcome = field(default_factory=Outcome)
    outbox: Outbox = field(default_factory=Outbox)

    def __post_init__(self) -> None:
        self.pool_options, self.network = PoolOptions(self.site, self.fleet.known), Network(self.fleet.known)

    @property
    def beat_s(self) -> float:
        return self.settings.beat_s_for(len(self.fleet.members))

    def add_job(self, job: Job) -> None:
        self.jobs.add(job)
        if job.status.moves_to:
            self.moves.under_way.add(job.id)
        if job.status.spares:
            self.passes.with_spares.add(job.id)

    def add_attempt(self, attempt: Attempt) -> None:
        """Book all that an attempt holds. It may be new, or have been read from the store."""
        job = self.jobs[attempt.job_id]
        self.attempts.add(job, attempt, AttemptHealth(self.listened_s, self.listened_s), self.queue)
        self.expect_end(attempt)
        self.network.carry(job.id, attempt.flows, attempt.circuits)
        self.outcome.circuits_changed |= bool(attempt.circuits)
        self.shares.hold(job, attempt, self.now, self.fleet.known)
        self._hold_caps(attempt)
        if job.spec.spares:
            self.passes.with_spares.add(job.id)
        if len(attempt.tasks) > 1:
            self.moves.gangs.set(job.id, attempt.placed_at + self.settings.queue.move_after_s)
        for name in attempt.tasks:
            member = self.fleet.members[name]
            member.attempts[job.id] = attempt
            self.fleet.recount(member)

    def remove_attempt(self, attempt: Attempt) -> None:
        """Give back all that an attempt held, and keep it in its job's history."""
        job = self.jobs[attempt.job_id]
        self.attempts.remove(job)
        self.history.add(attempt)
        self.timers.forget_job(job.id)
        self.moves.gangs.cancel(job.id)
        self.network.drop(attempt.flows, attempt.circuits)
        self.shares.release(job, attempt, self.now)
        if self.caps:
            self.caps.release(job.id)
        self.fleet.changed = True  # Even if the nodes are out of service, some quota has been freed.
        for name in attempt.tasks:
            member = self.fleet.members[name]
            del member.attempts[job.id]
            member.used_at = self.now
            if member.session:
                member.session.probes.pop(job.id, None)
            self.fleet.recount(member)
        self.outcome.circuits_changed |= bool(attempt.circuits)
        self.outcome.uses[job.account] = self.shares.user(job.account)
        self.outcome.ended_attempts.append(attempt)

    def recount_caps(self) -> None:
        """Count what runs under the caps, after the policy or the pools have changed."""
        self.caps = Caps(self.settings.policy) if self.settings.policy.has_caps else None
        for attempt in self.attempts.values():
            self._hold_caps(attempt)

    def _hold_caps(self, attempt: Attempt) -> None:
        if self.caps:
            account = self.jobs[attempt.job_id].account
            self.caps.hold(attempt.job_id, account, self.pool_of(attempt), attempt.gpus)

    def pool_of(self, attempt: Attempt) -> str:
        return self.site.pool_name(next(iter(attempt.tasks)))

    def revise_running(self, job: Job, submission: Submission) -> None:
        attempt = self.attempts[job.id]
        self.attempts.revise(job, submission, self.queue)
        self.expect_end(attempt)
        self.fleet.touched.update(attempt.tasks)

    def option_of(self, attempt: Attempt) -> PoolOption | None:
        """Return the attempt's pool option at its size, or None if the cluster file now rules it out."""
        job, member = self.jobs[attempt.job_id].submission, self.fleet.members[next(iter(attempt.tasks))]
        for option in self.pool_options.of(job):
            if option.shape.pool == member.pool and option.shape.accelerator in ("", attempt.accelerator):
                return self.pool_options.resized(job, option, len(attempt.tasks))
        return None

    def is_rented(self, node: str) -> bool:
        pool = self.site.pool(self.site.pool_name(node), "")
        return pool is not None and pool.growth is not None

    def stop_s(self, job: Job) -> float:
        """Return the longest that an orderly stop of the job is expected to take."""
        return self.save_lead_s(job) + self.settings.kill_wait_s

    def save_lead_s(self, job: Job) -> float:
        """Return how long the job needs to finish its step and save, once it is asked to."""
        status = job.status
        measured_s = status.longest_step_s + max(status.save_s or 0, status.save_took_s or 0)
        return max(job.spec.grace_s, min(SAVE_MARGIN * measured_s, self.settings.save_wait_s))

    def advance_time_limit_warning(self, job: Job, attempt: Attempt) -> None:
        """Bring the warning of the time limit forward, if the job's steps or saves now take longer."""
        if job.time_left_s is not None and not attempt.warned_of_time_limit:
            self.timers.job.bring_forward(job.id, attempt.placed_at + job.time_left_s - self.save_lead_s(job))

    def expect_end(self, attempt: Attempt) -> None:
        job = self.jobs[attempt.job_id]
        self.attempts.expected_ends.expect(job, attempt, self.now, self.shares.usual_run_s(job.account))

    def transition(
        self, job: Job, to: JobState, reason: str = "", exit_code: int | None = None, node: str = ""
    ) -> None:
        """Change a job's state, which happens nowhere else. A job that ends leaves memory."""
        status = job.status
        if to not in NEXT_STATES[status.state]:
            raise BrokenInvariantError(f"job {job.id} cannot go from {status.state} to {to}: {status}")
        self.jobs.set_state(job, to)
        status.reason = reason
        self.save_job(job)
        self.note(f"job-{to}", reason, job_id=job.id, attempt=status.last_attempt or None, node=node or None)
        if to.ended:
            status.exit_code, status.ended_at = exit_code, self.now
            self.history.forget(job.id)
            self.queue.remove(job)
            self.queue.changed |= job.id in self.passes.with_spares
            self.timers.job.cancel(job.id)

    def save_job(self, job: Job) -> None:
        self.outcome.jobs[job.id] = job

    def save_attempt(self, attempt: Attempt) -> None:
        self.outcome.attempts[attempt.job_id, attempt.number] = attempt

    def save_node(self, member: Member) -> None:
        self.outcome.nodes[member.name] = member.node
        self.fleet.refresh(member)

    def note(
        self,
        kind: str,
        text: str,
        job_id: int | None = None,
        attempt: int | None = None,
        node: str | None = None,
    ) -> None:
        self.outcome.notes.append(Note(self.now, kind, text, job_id, attempt, node))

    def set_concern(self, attempt: Attempt, kind: str, text: str | None, node: str | None = None) -> None:
        """Show something amiss with an attempt, or with None stop showing it.

        Only its start is on the timeline.
        """
        concerns = self.attempts.health[attempt.job_id].concerns
        if (text is None) == (kind in concerns):
            self.outcome.jobs_with_news.add(attempt.job_id)
            if text:
                self.note(f"job-{kind}", text, attempt.job_id, attempt.number, node)
        if text:
            concerns[kind] = text
        else:
            concerns.pop(kind, None)

    def mark_orders_dirty(self, attempt: Attempt, node: str | None = None) -> None:
        """Have the next orders, to one node or the whole gang, carry this attempt's news."""
        task_id = TaskId(attempt.job_id, attempt.number)
        for name in [node] if node else [task.node for task in attempt.tasks.values() if task.state.live]:
            if session := self.fleet.members[name].session:
                session.changed.add(task_id)
                self.outbox.owed_orders.add(name)
