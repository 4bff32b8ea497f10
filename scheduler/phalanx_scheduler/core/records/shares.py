"""These records count what each team and user holds and has used, for quotas and fair share."""

import bisect
import itertools
from collections import Counter, deque
from collections.abc import Collection, Iterable

from phalanx_proto.protocol import Cause
from phalanx_scheduler.cost.checkpointing import YOUNG_S, Mishaps
from phalanx_scheduler.model import causes
from phalanx_scheduler.model.attempts import Attempt
from phalanx_scheduler.model.causes import Trait
from phalanx_scheduler.model.jobs import Account, Job
from phalanx_scheduler.model.ledger import FairShareUsage
from phalanx_scheduler.placement.capacity import CPU_JOB_SHARE, Capacity, Resources

CPUS_PER_GPU = 100  # Fair share charges a job with no accelerator one GPU for this many CPUs.
# What is held now counts as if it had been for this share of a half-life, or one user would get all that is
# free in one pass. By default that is an hour.
LOOKAHEAD = 1 / 168
FIRST_GUESS_S = 600.0
LENGTHS_NEEDED, LENGTHS_KEPT = 16, 256


class RunTimes:
    """This keeps the run times of the latest jobs that ran to their end.

    They are not stored, and are soon learned again.
    """

    def __init__(self) -> None:
        self._latest: deque[float] = deque()
        self._in_order: list[float] = []

    def add(self, run_s: float) -> None:
        self._latest.append(run_s)
        bisect.insort(self._in_order, run_s)
        if len(self._latest) > LENGTHS_KEPT:
            del self._in_order[bisect.bisect_left(self._in_order, self._latest.popleft())]

    @property
    def usual_s(self) -> float | None:
        """Return the 75th percentile, or None until enough jobs have been seen."""
        seen = len(self._in_order)
        return self._in_order[3 * seen // 4] if seen >= LENGTHS_NEEDED else None


class Shares:
    def __init__(self, stored: Iterable[FairShareUsage], now: float, half_life_s: float) -> None:
        self.half_life_s = half_life_s
        self.users: dict[Account, FairShareUsage] = {}
        self.groups: dict[str, FairShareUsage] = {}
        self.running: dict[str, Counter[str]] = {}  # This counts GPUs by accelerator, and then by team.
        # These count likewise what is charged to quotas: for all jobs, and for those that are not
        # preemptible.
        self.charged: dict[str, Counter[str]] = {}
        self.non_preemptible: dict[str, Counter[str]] = {}
        self.charges: dict[int, Counter[str]] = {}  # This has the charges by job, and then by accelerator.
        # Small CPU jobs that are not preemptible hold this share of each node.
        self.cpu_job_share: dict[str, float] = {}
        self._cpu_job_shares: dict[str, dict[int, float]] = {}  # This has the same by node, and then by job.
        # These are the preemptible jobs in the order in which they started. An update does not change that
        # order.
        self.preemptible: dict[int, None] = {}
        self.preemptible_by_team: dict[str, dict[int, None]] = {}  # These jobs have accelerators.
        self.preemptible_cpu_jobs: dict[int, None] = {}
        self.lengths = RunTimes()
        self._usual_s: dict[Account, float] = {}
        self._mishaps: dict[Account, Mishaps] = {}  # These are not stored, so a restart errs towards saving.
        for use in stored:
            use.change(-use.gpus, now, half_life_s)  # The user's attempts are added again as they are loaded.
            account = Account(use.team, use.user)
            self.users[account] = use
            self.group(account).gpu_s += use.gpu_s
            self.group(account).at = now

    def user(self, account: Account) -> FairShareUsage:
        return self.users.get(account) or self.users.setdefault(account, FairShareUsage(*account))

    def group(self, account: Account) -> FairShareUsage:
        return self.groups.get(account.group) or self.groups.setdefault(
            account.group, FairShareUsage(account.team)
        )

    def hold(self, job: Job, attempt: Attempt, now: float, nodes: Capacity) -> None:
        charges = self.charges[job.id] = Counter[str]()
        for name, task in attempt.tasks.items():
            whole, taken = nodes.resources(name), Resources(len(task.devices), task.cpus, task.memory_bytes)
            assert whole is not None
            if taken.gpus:
                is_sized = job.shape.cpus_per_node or job.shape.memory_per_node_bytes
                displaced = whole.total.gpus_displaced_by(taken) if is_sized else taken.gpus
                charges[attempt.accelerator.upper()] += displaced
            elif whole.total.gpus and not job.spec.preemptible:
                if (share := whole.total.share_taken_by(taken)) > CPU_JOB_SHARE:
                    charges[whole.accelerator] += whole.total.gpus_displaced_by(taken)
                else:
                    self._cpu_job_shares.setdefault(name, {})[job.id] = share
                    self.cpu_job_share[name] = sum(self._cpu_job_shares[name].values())
        for index in self._indexes(job, attempt):
            index[job.id] = None
        self._count(job, attempt, now, +1)

    def _indexes(self, job: Job, attempt: Attempt) -> list[dict[int, None]]:
        if not job.spec.preemptible:
            return []
        if not attempt.gpus:
            return [self.preemptible, self.preemptible_cpu_jobs]
        return [self.preemptible, self.preemptible_by_team.setdefault(job.submission.team, {})]

    def _count(self, job: Job, attempt: Attempt, now: float, sign: int) -> None:
        account, nodes = job.account, len(attempt.tasks)
        each = attempt.gpus / nodes or next(iter(attempt.tasks.values())).cpus / CPUS_PER_GPU
        for use in (self.user(account), self.group(account)):
            use.change(sign * each * (nodes + job.spec.spares), now, self.half_life_s)
            if attempt.ended_at is not None:  # After an outage, the end is reported long after it came.
                use.gpu_s = max(0.0, use.gpu_s - each * nodes * (now - attempt.ended_at))
        if attempt.gpus:
            if (name := attempt.accelerator.upper()) not in self.running:
                self.running[name] = Counter()
            self.running[name][account.team] += sign * attempt.gpus
        for name, gpus in self.charges[job.id].items():
            for sums in (self.charged,) if job.spec.preemptible else (self.charged, self.non_preemptible):
                if name not in sums:
                    sums[name] = Counter()
                sums[name][account.team] += sign * gpus

    def release(self, job: Job, attempt: Attempt, now: float) -> None:
        self._count(job, attempt, now, -1)
        del self.charges[job.id]
        for index in self._indexes(job, attempt):
            del index[job.id]
        for name in () if attempt.gpus else attempt.tasks.keys() & self._cpu_job_shares.keys():
            self._cpu_job_shares[name].pop(job.id, None)
            self.cpu_job_share[name] = sum(self._cpu_job_shares[name].values())
            if not self._cpu_job_shares[name]:
                del self._cpu_job_shares[name], self.cpu_job_share[name]
        if causes.has(attempt.cause, Trait.RAN_ITS_COURSE):
            self.lengths.add(job.status.run_s)
        usual_s = self.usual_run_s(job.account)
        self._usual_s[job.account] = usual_s + (max(0.0, now - attempt.placed_at) - usual_s) / 8

    def latest_started(self, jobs: Collection[int], most: int) -> list[int]:
        """Return the latest of these preemptible jobs to have started, in no particular order."""
        if len(jobs) <= most:
            return sorted(jobs)
        return list(itertools.islice(filter(jobs.__contains__, reversed(self.preemptible)), most))

    def load(self, use: FairShareUsage, now: float) -> float:
        return use.as_of(now, self.half_life_s) + use.gpus * LOOKAHEAD * self.half_life_s

    def usual_run_s(self, account: Account) -> float:
        return self._usual_s.get(account, FIRST_GUESS_S)

    def mishaps_of(self, account: Account) -> Mishaps:
        return self._mishaps.get(account) or self._mishaps.setdefault(account, Mishaps())

    def count_mishaps(self, job: Job, attempt: Attempt, ran_s: float) -> None:
        """Add an attempt to its owner's record, once the job's run time includes it."""
        if ran_s > 0 and (age_s := job.status.earlier_runs_s + job.status.run_s) > YOUNG_S:
            is_mishap = attempt.cause is Cause.CANCELLED or causes.has(attempt.cause, Trait.CRASH)
            self.mishaps_of(job.account).add(age_s - ran_s, age_s, is_mishap=is_mishap)
