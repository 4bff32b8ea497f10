"""What each team and user holds, and has had."""

import bisect
from collections import Counter, deque
from collections.abc import Iterable

from phalanx_proto.protocol import Cause
from phalanx_scheduler.model.attempts import Attempt
from phalanx_scheduler.model.jobs import Account, Job
from phalanx_scheduler.model.sharing import Use

CPUS_PER_GPU = 100  # What a job with no accelerator is charged.
# What is held now counts as if it had been for this share of a half-life, or one user would get all that is
# free in one pass. By default that is an hour.
LOOKAHEAD = 1 / 168
FIRST_GUESS_S = 600.0
LENGTHS_NEEDED, LENGTHS_KEPT = 16, 256


class Lengths:
    """Of the latest jobs to have run to their end. They are not stored, and are soon learned again."""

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
        """Three in four were shorter. None until enough have been seen."""
        seen = len(self._in_order)
        return self._in_order[3 * seen // 4] if seen >= LENGTHS_NEEDED else None


class Shares:
    def __init__(self, stored: Iterable[Use], now: float, half_life_s: float) -> None:
        self.half_life_s = half_life_s
        self.users: dict[Account, Use] = {}
        self.groups: dict[str, Use] = {}
        self.running: dict[str, Counter[str]] = {}  # By accelerator, and then by team.
        self.lengths = Lengths()
        self._usual_s: dict[Account, float] = {}
        for use in stored:
            use.change(-use.gpus, now, half_life_s)  # Its attempts are added as they are loaded.
            account = Account(use.team, use.user)
            self.users[account] = use
            self.group(account).gpu_s += use.gpu_s
            self.group(account).at = now

    def user(self, account: Account) -> Use:
        return self.users.get(account) or self.users.setdefault(account, Use(*account))

    def group(self, account: Account) -> Use:
        return self.groups.get(account.group) or self.groups.setdefault(account.group, Use(account.team))

    def hold(self, job: Job, attempt: Attempt, now: float, sign: int = 1) -> None:
        account, nodes = job.account, len(attempt.tasks)
        each = attempt.gpus / nodes or next(iter(attempt.tasks.values())).cpus / CPUS_PER_GPU
        for use in (self.user(account), self.group(account)):
            use.change(sign * each * (nodes + job.spec.spares), now, self.half_life_s)
        if attempt.gpus:
            if (name := attempt.accelerator.upper()) not in self.running:
                self.running[name] = Counter()
            self.running[name][account.team] += sign * attempt.gpus

    def release(self, job: Job, attempt: Attempt, now: float) -> None:
        self.hold(job, attempt, now, -1)
        if attempt.cause in (Cause.COMPLETED, Cause.TIME_LIMIT):
            self.lengths.add(job.standing.run_s)
        usual_s = self.usual_run_s(job.account)
        self._usual_s[job.account] = usual_s + (max(0.0, now - attempt.placed_at) - usual_s) / 8

    def load(self, use: Use, now: float) -> float:
        return use.as_of(now, self.half_life_s) + use.gpus * LOOKAHEAD * self.half_life_s

    def usual_run_s(self, account: Account) -> float:
        return self._usual_s.get(account, FIRST_GUESS_S)
