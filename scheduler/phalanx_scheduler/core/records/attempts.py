"""These records hold the attempts that are in memory: those that run, and the ended ones of live jobs."""

import bisect
import math
from dataclasses import dataclass, field

from phalanx_proto.protocol import Intent, Progress, Stall, Usage
from phalanx_scheduler.core.records.buckets import Queue, SortKey
from phalanx_scheduler.model.attempts import ATTEMPTS_REMEMBERED, Attempt
from phalanx_scheduler.model.jobs import Job, Submission

CONCERNS = ("hung", "straggler", "starved", "staying", "idle")


@dataclass(slots=True)
class StragglerLag:
    node: str
    since_s: float
    lost_s: float = 0.0  # The whole gang has waited this long for the slow node.


@dataclass(slots=True)
class StallGroup:
    """These ranks of a hung job stalled in the same place. `stall` is that of the lowest."""

    stall: Stall
    node: str
    ranks: int = 0


@dataclass(slots=True)
class AttemptHealth:
    """This is what recent beats say of a running attempt. It is not stored, and uses the listening clock."""

    alive_s: float  # The attempt last gave a sign of life at this time.
    reviewed_s: float
    progress: dict[str, Progress] = field(default_factory=dict)  # The key is the node.
    usage: dict[str, Usage] = field(default_factory=dict)
    concerns: dict[str, str] = field(default_factory=dict)  # The key is one of `CONCERNS`.
    lag: StragglerLag | None = None
    starved_since_s: float | None = None
    idle_since_s: float | None = None
    idle_at_step: int | None = None  # The job had reported this step when its GPUs fell idle.
    idle_notice_s: float | None = None  # Its owner was told at this time.
    hang: str = ""
    node_list: str = ""  # The host list is made once, since every node's orders have it.
    mtbf_s: float = 0.0  # The job has been told this mean time between the failures that snapshots cover.
    prepared: set[str] = field(default_factory=set)  # These nodes of a gated attempt are ready to start.
    savers: set[str] = field(default_factory=set)  # These nodes report a save under way.
    saving_step: int | None = None  # This is the step of the latest save that any node has announced.
    awaited_step: int | None = None  # A background save of this step was under way when the stop was ordered.
    saving_seen_s: float = -math.inf
    told_of_saving: bool = False  # The nodes have been told that a save is under way.
    overrode_save: bool = False  # A task was signalled while it took a save to be under way.
    stopping_since_s: float | None = None
    asked_for_move_at: float = -math.inf  # It was asked to save for a move at this time of `now`.
    stall_groups: dict[tuple[object, ...], StallGroup] = field(default_factory=dict)


SOON_S = 5.0
GUESS_MIN_S = 60.0


class ExpectedEnds:
    """This keeps the time at which each running attempt is expected to end, soonest first.

    A time limit is a promise. With none, the forecast is used if there is one, and otherwise the attempt is
    expected to last as long again as it has so far. A guess that has passed is made anew, so it doubles.
    """

    def __init__(self) -> None:
        self.at: dict[int, float] = {}  # The key is the job's id.
        self.in_order: list[tuple[float, int]] = []

    def expect(self, job: Job, attempt: Attempt, now: float, usual_s: float) -> None:
        self.forget(job.id)
        left_s, forecast, work = job.time_left_s, job.status.forecast, job.spec.workload
        if attempt.intent is not Intent.RUN:
            at = now
        elif left_s is not None:
            at = attempt.placed_at + left_s
        elif forecast and work and work.steps > (job.status.step or 0):
            at = now + max(GUESS_MIN_S, (work.steps - (job.status.step or 0)) * forecast.step_s)
        else:
            ran_s = now - attempt.placed_at
            at = now + max(GUESS_MIN_S, ran_s, usual_s - ran_s)
        self.at[job.id] = at = at if at > now else now + SOON_S
        bisect.insort(self.in_order, (at, job.id))

    def forget(self, job_id: int) -> None:
        if job_id in self.at:
            del self.in_order[bisect.bisect_left(self.in_order, (self.at.pop(job_id), job_id))]

    def overdue(self, now: float) -> list[int]:
        return [job_id for _, job_id in self.in_order[: bisect.bisect_left(self.in_order, (now, 0))]]


class Running(dict[int, Attempt]):
    """This maps each job's id to its running attempt, and keeps the indexes by which the queue finds room."""

    def __init__(self) -> None:
        super().__init__()
        self.health: dict[int, AttemptHealth] = {}
        self.expected_ends = ExpectedEnds()
        self.stopping: set[int] = set()
        self.preemptible: dict[int, dict[int, None]] = {}  # The key is the priority.
        # The key is the job that these went ahead of.
        self.borrowers_by_lender: dict[int, dict[int, None]] = {}
        # Each borrower keeps the sort key that it had in the queue.
        self.borrower_sort_keys: dict[int, SortKey] = {}
        self.time_slicing_candidates: dict[int, Attempt] = {}  # Time slicing may stop these.

    def add(self, job: Job, attempt: Attempt, health: AttemptHealth, queue: Queue) -> None:
        self[job.id], self.health[job.id] = attempt, health
        self._index(job, attempt, queue)

    def revise(self, job: Job, submission: Submission, queue: Queue) -> None:
        """Give a running job new options, by which its attempt may be indexed otherwise."""
        self._unindex(job, self[job.id])
        job.submission = submission
        self._index(job, self[job.id], queue)

    def remove(self, job: Job) -> None:
        self._unindex(job, self.pop(job.id))
        del self.health[job.id]

    def order_to_stop(self, attempt: Attempt, intent: Intent) -> None:
        attempt.intent = intent
        self.stopping.add(attempt.job_id)

    def _index(self, job: Job, attempt: Attempt, queue: Queue) -> None:
        if job.spec.preemptible:
            self.preemptible.setdefault(job.spec.priority, {})[job.id] = None
            if len(attempt.tasks) == 1 and job.status.turn_at is None:
                self.time_slicing_candidates[job.id] = attempt
        for lender in attempt.guest_of:
            self.borrowers_by_lender.setdefault(lender, {})[job.id] = None
            self.borrower_sort_keys[job.id] = queue.sort_key_for(job)
        if attempt.intent is not Intent.RUN:
            self.stopping.add(job.id)

    def _unindex(self, job: Job, attempt: Attempt) -> None:
        self.expected_ends.forget(job.id)
        self.stopping.discard(job.id)
        self.borrower_sort_keys.pop(job.id, None)
        self.time_slicing_candidates.pop(job.id, None)
        if job.spec.preemptible:
            _discard(self.preemptible, job.spec.priority, job.id)
        for lender in attempt.guest_of:
            _discard(self.borrowers_by_lender, lender, job.id)


class History:
    """Ended attempts stay in memory while their job lives, since later news can change what they came to."""

    def __init__(self) -> None:
        self.earlier: dict[int, list[Attempt]] = {}  # Each job's attempts are listed oldest first.
        self.last: dict[int, Attempt] = {}  # A job's last attempt stays here until the next has resumed.
        # These jobs have failed while a silent node may still report that they had finished.
        self.failed_in_doubt: dict[int, tuple[Job, list[Attempt]]] = {}

    def add(self, attempt: Attempt) -> None:
        earlier = self.earlier.setdefault(attempt.job_id, [])
        earlier.append(attempt)
        del earlier[:-ATTEMPTS_REMEMBERED]
        self.last[attempt.job_id] = attempt

    def forget(self, job_id: int) -> None:
        self.earlier.pop(job_id, None)
        self.last.pop(job_id, None)


def _discard(groups: dict[int, dict[int, None]], key: int, job_id: int) -> None:
    del groups[key][job_id]
    if not groups[key]:
        del groups[key]
