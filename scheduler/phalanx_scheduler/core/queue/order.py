"""Whose turn it is.

One user's jobs go by priority and age. Between users only each one's first job is compared, and only that job
ages against the others, so a thousand jobs get no further than one would. It goes by: having waited so long
that its turn is firm; being within a quota; priority; the team's recent use for its weight; and the user's.
Age can lift a job to the highest priority that is waiting but not past it, so that fair share still decides.
"""

import bisect
import heapq
from collections import Counter
from collections.abc import Iterator, Mapping
from enum import IntEnum

from phalanx_scheduler.core.queue import quotas
from phalanx_scheduler.core.queue.board import Rank
from phalanx_scheduler.core.queue.lines import Line, Place
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.jobs import Account, Job, Shape
from phalanx_scheduler.model.settings import Turns


class Tier(IntEnum):
    CLAIM = 0
    FIRM = 1
    IN_QUOTA = 2
    REST = 3


class Order:
    """The first job of each line in turn. When one starts, the next of its line takes part."""

    def __init__(self, state: State) -> None:
        self._state = state
        queue = state.queue
        firsts = (state.jobs[queue.fronts(account)[0][0].job_id] for account in queue.accounts)
        self._top = max((job.spec.priority for job in firsts), default=0)
        # Many lines share these, and they hold until a job starts.
        self._loads: dict[Account, tuple[float, float]] = {}
        self._within: dict[tuple[str, Shape, str], bool] = {}

    def turns(self, fronts: Mapping[Account, list[tuple[Place, Line]]]) -> Iterator[tuple[Job, Line, Rank]]:
        state, queue = self._state, self._state.queue
        left = dict(fronts)
        heap = [(self.rank(state.jobs[each[0][0].job_id]), account, 0) for account, each in left.items()]
        heapq.heapify(heap)
        blocked = Counter[Account]()
        starts = 0  # A rank is stale only if a job has started since it was worked out.
        while heap:
            rank, account, ranked_at = heap[0]
            place, line = left[account][0]
            job = state.jobs[place.job_id]
            if ranked_at < starts:
                heapq.heapreplace(heap, (self.rank(job, blocked[account]), account, starts))
                continue
            yield job, line, rank
            rest = left[account] = left[account][1:]
            if job.id not in queue.jobs:
                starts, self._loads, self._within = starts + 1, {}, {}
                if line.size:
                    bisect.insort(rest, (line.places[0], line), key=lambda front: front[0])
            else:
                blocked[account] += 1
            if rest:
                rank = self.rank(state.jobs[rest[0][0].job_id], blocked[account])
                heapq.heapreplace(heap, (rank, account, starts))
            else:
                heapq.heappop(heap)

    def rank(self, job: Job, blocked: int = 0) -> Rank:
        """`blocked` counts its user's jobs that could not start, or one user would have every reservation."""
        state, account, priority = self._state, job.account, job.spec.priority
        shares, settings = state.shares, state.settings
        if state.now < job.standing.claim_until:
            return Tier.CLAIM, -priority, job.id
        if settings.queue.turns is Turns.ARRIVAL:
            return Tier.REST, *state.queue.place_for(job)
        if not blocked and is_first(state, job):
            since = max(job.standing.booked_until or job.submission.at, shares.user(account).served_at)
            if state.now - since >= settings.queue.firm_after_s and _is_under_its_share(state, account):
                return Tier.FIRM, since, job.id
            priority = max(
                priority, min(self._top, priority + int((state.now - since) / settings.queue.ageing_s))
            )
        if account not in self._loads:
            self._loads[account] = group_load(state, account), shares.load(shares.user(account), state.now)
        tier = Tier.IN_QUOTA if state.promised and self._is_within_quota(job) else Tier.REST
        return (
            tier,
            -priority,
            blocked,
            *self._loads[account],
            job.standing.turn_at or job.submission.at,
            job.id,
        )

    def _is_within_quota(self, job: Job) -> bool:
        key = job.submission.team, job.shape, job.submission.needs
        if (found := self._within.get(key)) is None:
            found = self._within[key] = quotas.is_within(self._state, job)
        return found


def is_first(state: State, job: Job) -> bool:
    """Of its user's waiting jobs."""
    queue, account = state.queue, job.account
    if entry := queue.jobs.get(job.id):
        return entry[1] <= queue.fronts(account)[0][0]
    return account not in queue.accounts or queue.place_for(job) <= queue.fronts(account)[0][0]


def group_load(state: State, account: Account) -> float:
    return state.shares.load(state.shares.group(account), state.now) / weight(state, account.team)


def weight(state: State, team: str) -> float:
    return settings.weight if (settings := state.settings.teams.get(team)) else 1.0


def _is_under_its_share(state: State, account: Account) -> bool:
    """Of what is held now, among those who hold or want any."""
    groups, waiting = state.shares.groups, {each.group for each in state.queue.accounts}
    active = [use for name, use in groups.items() if use.gpus > 1e-6 or name in waiting]
    due = weight(state, account.team) / (sum(weight(state, use.team) for use in active) or 1)
    return state.shares.group(account).gpus <= due * sum(use.gpus for use in active) + 1e-6
