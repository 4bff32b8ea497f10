"""Making room by stopping others. It is all tried on paper: nobody stops until a whole placement is known.

A job may stop its guests, preemptible jobs of lower priority, and, while it is within its quota, the jobs of
teams that are over theirs. Each victim costs what it would lose. Finding the cheapest set is a covering
problem, so: find the cheapest set for each node; take those sets in order of cost for each node gained, and
at every step see whether a single set would finish the job; and then spare whoever turns out not to be
needed.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from phalanx_proto.protocol import Cause, Intent
from phalanx_scheduler.core import maintenance
from phalanx_scheduler.core.queue import quotas
from phalanx_scheduler.core.queue.board import Board
from phalanx_scheduler.core.queue.reserving import domain_of, free_by_domain
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.attempts import Attempt
from phalanx_scheduler.model.jobs import Job, Shape
from phalanx_scheduler.model.topology import Path
from phalanx_scheduler.placement.capacity import Candidates

RESTART_S = 10.0  # Besides the start-up that a job has been seen to need.
SAVE_MAY_FAIL = 0.1  # So a job that saves when asked is still charged this share of its unsaved work.
_GONE_FOR_NOW = (Cause.PREEMPTED, Cause.CANCELLED, Cause.TIME_LIMIT, Cause.PAUSED)

Victims = frozenset[int]


@dataclass(frozen=True, slots=True)
class Eviction:
    loss: float  # In accelerator-seconds.
    victims: tuple[int, ...]  # With none, it is enough to wait for those that are leaving.
    leaving: tuple[int, ...]
    nodes: list[str]


def find(state: State, job: Job, board: Board, *, in_time: bool = False) -> Eviction | None:
    """`in_time` asks what could be done once every minimum run has passed."""
    found: list[Eviction] = []
    for allowed, is_own in quotas.allowances(state, job, job.shape):
        for shape in quotas.by_accelerator(state, allowed):
            may_stop = dict(_may_stop(state, job, shape.accelerator, reclaims=is_own))
            for job_id in [] if in_time else list(may_stop):
                if state.now < (ripe_at := ripens_at(state, job_id)):
                    board.wake(ripe_at)
                    del may_stop[job_id]
            if may_stop or state.now < job.standing.claim_until:
                found += _Trial(state, job, shape, board, may_stop).evictions()
    return min(found, key=lambda each: each.loss, default=None)


def ripens_at(state: State, job_id: int) -> float:
    return state.attempts[job_id].placed_at + state.settings.queue.min_run_s


def loss(state: State, attempt: Attempt) -> float:
    """A job that has shown no checkpoint is charged no lost work, so that silence protects nobody."""
    standing = state.jobs[attempt.job_id].standing
    lost_s = RESTART_S
    if attempt.checkpoint_at is not None or standing.checkpoint_step is not None or attempt.listening:
        unsaved_s = attempt.unsaved_s(state.now)
        lost_s += (standing.startup_s or 0) + (
            SAVE_MAY_FAIL * unsaved_s + (standing.save_s or 0) if attempt.listening else unsaved_s
        )
    return lost_s * (attempt.gpus or 0.01 * len(attempt.tasks))


def _may_stop(state: State, job: Job, accelerator: str, *, reclaims: bool) -> Iterator[tuple[int, bool]]:
    """Each job, and whether it is only for what its team has borrowed."""
    team, guests = job.submission.team, state.guests.get(job.id, set())
    teams = state.shares.running.get(accelerator, ())
    borrowers = (
        {each for each in teams if quotas.over_quota(state, each, accelerator) > 0} if reclaims else set()
    )
    outranked = (
        each for priority, jobs in state.preemptible.items() if priority < job.spec.priority for each in jobs
    )
    for job_id in sorted(state.attempts if borrowers else guests.union(outranked)):
        other, attempt = state.jobs[job_id], state.attempts[job_id]
        if attempt.intent is not Intent.RUN or other.spec.no_restart:
            continue
        theirs, held = other.submission.team, attempt.accelerator.upper() if attempt.gpus else ""
        # Or its team would take the room straight back.
        is_guaranteed = (
            theirs != team and held in state.promised and quotas.over_quota(state, theirs, held) <= 0
        )
        is_outranked = (
            other.spec.preemptible and other.spec.priority < job.spec.priority and not is_guaranteed
        )
        if job_id in guests or (is_outranked and theirs == team):
            yield job_id, False
        elif is_outranked or (theirs in borrowers and held == accelerator):
            yield job_id, held in state.promised


class _Trial:
    def __init__(self, state: State, job: Job, shape: Shape, board: Board, may_stop: dict[int, bool]) -> None:
        self._state, self._shape, self._may_stop = state, shape, may_stop
        self._taken = board.taken_from(job.id).union(
            *(each.nodes for each in maintenance.in_the_way(state, job)[0])
        )
        self._losses = {job_id: loss(state, state.attempts[job_id]) for job_id in may_stop}
        self._leaving = set(_leaving(state, job))

    def evictions(self) -> Iterator[Eviction]:
        """The cheapest under each switch."""
        state, shape = self._state, self._shape
        usable, free = (
            Candidates(state.fleet.usable, shape, without=self._taken),
            Candidates(state.fleet.free, shape),
        )
        domains: dict[Path | None, dict[str, Victims]] = {}
        for node in dict.fromkeys(
            node for each in (*self._may_stop, *sorted(self._leaving)) for node in state.attempts[each].tasks
        ):
            if node in usable and node not in free and (victims := self._cheapest_on(node)) is not None:
                domains.setdefault(domain_of(state, shape, node), {})[node] = victims
        idle = free_by_domain(state, shape, self._taken) if domains else {}
        for under, options in domains.items():
            if under is None:
                continue
            wanted = shape.nodes - len(idle.get(under, ()))
            if 0 < wanted <= len(options) and (victims := self._cover(options, wanted)) is not None:
                nodes = [node for node in options if self._has_room(node, victims)][:wanted]
                leaving = {
                    each for node in nodes for each in state.fleet.members[node].attempts
                } & self._leaving
                yield Eviction(
                    self._loss(victims),
                    tuple(sorted(victims)),
                    tuple(sorted(leaving)),
                    nodes + idle.get(under, []),
                )

    def _cheapest_on(self, node: str) -> Victims | None:
        attempts = self._state.fleet.members[node].attempts
        here = sorted(attempts.keys() & self._may_stop.keys())
        if not self._has_room(node, frozenset(here)):
            return None
        # Spare the dearest first; or else those that are dearest for what they would free.
        orders = [sorted(here, key=lambda each: -self._losses[each])]
        if len(here) > 1:
            orders.append(
                sorted(here, key=lambda each: -self._losses[each] / attempts[each].tasks[node].cpus)
            )
        options = []
        for order in orders:
            victims = frozenset(here)
            for job_id in order:
                if self._has_room(node, victims - {job_id}):
                    victims -= {job_id}
            options.append(victims)
        return min((each for each in options if self._is_fair(each)), key=self._loss, default=None)

    def _cover(self, options: dict[str, Victims], wanted: int) -> Victims | None:
        gains = Counter(options.values())
        need, largest = wanted - gains.pop(frozenset(), 0), max(gains.values(), default=0)
        left = sorted(
            gains, key=lambda each: (self._loss(each) / min(max(1, need), gains[each]), sorted(each))
        )
        chosen: Victims = frozenset()
        covers = []
        for at, victims in enumerate(left):
            if need <= 0:
                break
            if need <= largest:
                finishers = (chosen | each for each in left[at:] if gains[each] >= need)
                covers += sorted(filter(self._is_fair, finishers), key=self._loss)[:1]
            if self._is_fair(chosen | victims):
                chosen, need = chosen | victims, need - gains[victims]
        covers += [chosen] * (need <= 0)
        return min(
            (self._only_the_needed(each, options, wanted) for each in covers), key=self._loss, default=None
        )

    def _only_the_needed(self, victims: Victims, options: dict[str, Victims], wanted: int) -> Victims:
        attempts = self._state.attempts
        ready = {node for node in options if self._has_room(node, victims)}
        for job_id in sorted(victims, key=lambda each: (-self._losses[each], each)):
            fewer = victims - {job_id}
            lost = {
                node for node in ready.intersection(attempts[job_id].tasks) if not self._has_room(node, fewer)
            }
            if len(ready) - len(lost) >= wanted:
                victims, ready = fewer, ready - lost
        return victims

    def _has_room(self, node: str, victims: Victims) -> bool:
        member = self._state.fleet.members[node]
        room = self._state.fleet.free.room(node)
        assert room is not None
        for job_id, attempt in member.attempts.items():
            if job_id in victims or job_id in self._leaving:
                task = attempt.tasks[node]
                room = room.freed(len(task.devices), task.cpus, task.memory_bytes)
        return room.holds(self._shape)

    def _is_fair(self, victims: Victims) -> bool:
        """No team gives up another job once it is down to its quota."""
        state, sizes = self._state, dict[tuple[str, str], list[int]]()
        for job_id in victims:
            if self._may_stop[job_id]:
                attempt = state.attempts[job_id]
                sizes.setdefault(
                    (state.jobs[job_id].submission.team, attempt.accelerator.upper()), []
                ).append(attempt.gpus)
        return all(sum(gpus) - max(gpus) < self._borrowed(*key) for key, gpus in sizes.items())

    def _borrowed(self, team: str, accelerator: str) -> int:
        state = self._state
        going = (each for each in self._leaving if state.jobs[each].submission.team == team)
        gone = sum(
            state.attempts[each].gpus
            for each in going
            if state.attempts[each].accelerator.upper() == accelerator
        )
        return quotas.over_quota(state, team, accelerator) - gone

    def _loss(self, victims: Iterable[int]) -> float:
        return math.fsum(self._losses[each] for each in victims)


def guests_need_s(state: State, job_id: int) -> float:
    return max((state.stop_s(state.jobs[each]) for each in state.guests.get(job_id, ())), default=0.0)


def _leaving(state: State, job: Job) -> Iterator[int]:
    """Those that are on their way out, and those whose time is up by when the job's guests could be gone."""
    by = state.now + guests_need_s(state, job.id)
    yield from (each for each in state.stopping if state.attempts[each].cause in _GONE_FOR_NOW)
    for at, job_id in state.endings.in_order:
        if at > by:
            return
        if state.jobs[job_id].spec.time_limit_s and job_id not in state.stopping:
            yield job_id
