"""What each team and user holds, and has had."""

from collections import Counter
from collections.abc import Iterable

from phalanx_scheduler.model.attempts import Attempt
from phalanx_scheduler.model.jobs import Account, Job
from phalanx_scheduler.model.sharing import Use

CPUS_PER_GPU = 100  # What a job with no accelerator is charged.
# What is held now counts as if it had been for this share of a half-life, or one user would get all that is
# free in one pass. By default that is an hour.
LOOKAHEAD = 1 / 168
FIRST_GUESS_S = 600.0


class Shares:
    def __init__(self, stored: Iterable[Use], now: float, half_life_s: float) -> None:
        self.half_life_s = half_life_s
        self.users: dict[Account, Use] = {}
        self.groups: dict[str, Use] = {}
        self.running: dict[str, Counter[str]] = {}  # By accelerator, and then by team.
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
            self.running.setdefault(attempt.accelerator.upper(), Counter())[account.team] += (
                sign * attempt.gpus
            )

    def release(self, job: Job, attempt: Attempt, now: float) -> None:
        self.hold(job, attempt, now, -1)
        usual_s = self.usual_run_s(job.account)
        self._usual_s[job.account] = usual_s + (max(0.0, now - attempt.placed_at) - usual_s) / 8

    def load(self, use: Use, now: float) -> float:
        return use.as_of(now, self.half_life_s) + use.gpus * LOOKAHEAD * self.half_life_s

    def usual_run_s(self, account: Account) -> float:
        return self._usual_s.get(account, FIRST_GUESS_S)
