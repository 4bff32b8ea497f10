"""The scheduling pass. It runs when room or the front of a line has changed, or when a time has come.

Jobs that have a claim go first, and then the rest in turn. Each starts if it fits, or else makes room if it
may, or else reserves the nodes that it will wait for. After a few have reserved, only the lines whose shape
fits the free room are still looked at. So a pass costs the same however many jobs wait.
"""

from phalanx_proto.protocol import Cause
from phalanx_scheduler.core import attempts
from phalanx_scheduler.core.queue import fitting, preemption, reserving, spares
from phalanx_scheduler.core.queue.board import Board, Purpose, Rank, Reservation
from phalanx_scheduler.core.queue.lines import Line, Place
from phalanx_scheduler.core.queue.order import Order, Tier, is_first
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.jobs import Account, Job
from phalanx_scheduler.model.nodes import NodeState
from phalanx_scheduler.placement.capacity import Candidates

IDLE_PASS_S = 60.0  # Waiting jobs age, and use fades.
LOOKS_PER_RESERVATION = 4
CLAIM_SLACK_S = 60.0


def schedule(state: State) -> None:
    queue, fleet = state.queue, state.fleet
    if not (queue.changed or fleet.changed or state.growing or state.now >= state.board.wake_at):
        return
    _Pass(state).run()
    queue.changed = fleet.changed = False
    fleet.touched.clear()


def restore(state: State) -> None:
    """The board is not stored, but what was freed for a job is still its own after a restart."""
    for job in (state.jobs[each] for each in sorted(state.queue.claimants)):
        if nodes := job.standing.freed:
            there = {each for node in nodes for each in state.fleet.members[node].attempts}
            victims = tuple(sorted(there & state.stopping))
            at = state.now + max((state.stop_s(state.jobs[each]) for each in victims), default=0)
            state.board.add(
                Reservation(job.id, Purpose.PREEMPTING, dict.fromkeys(nodes, at), at, victims=victims)
            )


class _Pass:
    def __init__(self, state: State) -> None:
        self._state = state
        self._old, self._board = state.board, Board()
        self._seen: set[int] = set()
        self._reserved = 0
        state.board = self._board

    def run(self) -> None:
        state, board, queue = self._state, self._board, self._state.queue
        if queue.jobs:
            board.wake(state.now + IDLE_PASS_S)
            for job_id in state.endings.overdue(state.now):
                state.expect_end(state.attempts[job_id])
        for reservation in self._old.reservations:
            if reservation.purpose is Purpose.PREEMPTING and self._still_stands(reservation):
                board.add(reservation)
        spares.keep(state, board)
        self._serve_claims()
        for job_id in sorted(state.spared):
            spares.top_up(state, state.jobs[job_id], board, also_taken=self._old)
        if queue.jobs:
            self._serve_in_turn()
        for job_id in sorted(state.growing & state.attempts.keys()):
            spares.grow(state, state.jobs[job_id], board)
        state.growing.clear()

    def _still_stands(self, reservation: Reservation) -> bool:
        """What was freed belongs to the job that it was freed for, until that job has had its turn."""
        is_waiting = reservation.job_id in self._state.queue.claimants
        return is_waiting and self._node_states(reservation) <= {NodeState.READY, NodeState.UNKNOWN}

    def _node_states(self, reservation: Reservation) -> set[NodeState]:
        return {self._state.fleet.members[node].state for node in reservation.nodes}

    def _serve_claims(self) -> None:
        state = self._state
        for job in sorted((state.jobs[each] for each in state.queue.claimants), key=_claim_rank):
            if state.now < job.standing.claim_until:
                self._board.wake(job.standing.claim_until)
                self._consider(job, _claim_rank(job))
            else:
                state.queue.claimants.remove(job.id)
                self._board.remove(job.id)
                job.standing.claim_until, job.standing.freed = 0.0, ()

    def _serve_in_turn(self) -> None:
        state, queue, order = self._state, self._state.queue, Order(self._state)
        most, looks = state.settings.queue.reservations, 0
        blocked: set[Line] = set()
        for job, line, rank in order.turns({account: queue.fronts(account) for account in queue.accounts}):
            if not self._consider(job, rank):
                blocked.add(line)
                looks += 1
                if self._reserved >= most or looks >= LOOKS_PER_RESERVATION * most:
                    break
        else:
            return
        free, fronts = state.fleet.free, dict[Account, list[tuple[Place, Line]]]()
        for shape, lines in queue.shapes.items():
            if Candidates(free, shape).count(free.root) >= shape.nodes:
                for line in lines - blocked:
                    fronts.setdefault(line.kind.account, []).append((line.places[0], line))
        # Most cannot start, and finding that out is cheaper than putting them in order.
        hopeful = {
            account: sorted(kept, key=lambda front: front[0])
            for account, each in fronts.items()
            if (
                kept := [
                    front for front in each if fitting.fit(state, state.jobs[front[0].job_id], self._board)
                ]
            )
        }
        for job, _, _ in order.turns(hopeful):
            self._start(job)

    def _consider(self, job: Job, rank: Rank) -> bool:
        """Says whether it started."""
        state, board = self._state, self._board
        if job.id in self._seen:
            return False
        if self._start(job):
            return True
        self._seen.add(job.id)
        if standing := board.of(job.id):
            if state.stopping.intersection(standing.victims) or NodeState.UNKNOWN in self._node_states(
                standing
            ):
                return False
            board.remove(job.id)
        reservation = self._make_room(job) or reserving.reserve(state, job, board, self._old.of(job.id))
        if reservation is None and rank[0] == Tier.CLAIM:
            reservation = reserving.keep_healthy_nodes(state, job, board)
        if reservation:
            reservation.rank = rank
            board.add(reservation)
            self._reserved += 1
            if (due := reservation.at - preemption.guests_need_s(state, job.id)) > state.now:
                board.wake(due)
            board.wake(max(reservation.at, state.now + 1))
        return False

    def _start(self, job: Job) -> bool:
        state = self._state
        if (found := fitting.fit(state, job, self._board)) is None:
            return False
        if is_first(state, job):
            state.shares.user(job.account).served_at = state.now
        state.queue.remove(job)
        self._board.remove(job.id)
        job.standing.spares = ()
        attempts.start(state, job, found.nodes, backfilled=found.backfilled, guest_of=found.guest_of)
        for host in found.guest_of:
            if reservation := self._board.of(host):
                self._board.wake(reservation.at - state.stop_s(job))
        if job.spec.spares:
            spares.top_up(state, job, self._board, also_taken=self._old)
        return True

    def _make_room(self, job: Job) -> Reservation | None:
        state = self._state
        eviction = preemption.find(state, job, self._board)
        if eviction is None or not (eviction.victims or state.now < job.standing.claim_until):
            return None
        for job_id in eviction.victims:
            attempts.stop_after_save(state, state.attempts[job_id], Cause.PREEMPTED, _why(state, job_id, job))
        going = (*eviction.victims, *eviction.leaving)
        at = state.now + max(state.stop_s(state.jobs[each]) for each in going)
        if eviction.victims:
            job.standing.claim_until = at + state.settings.cleanup_s + CLAIM_SLACK_S
            job.standing.freed = tuple(eviction.nodes)
            state.queue.claimants.add(job.id)
            state.save_job(job)
        return Reservation(job.id, Purpose.PREEMPTING, dict.fromkeys(eviction.nodes, at), at, victims=going)


def _claim_rank(job: Job) -> Rank:
    return Tier.CLAIM, -job.spec.priority, job.id


def _why(state: State, victim_id: int, job: Job) -> str:
    victim = state.jobs[victim_id]
    if job.id in state.attempts[victim_id].guest_of:
        return f"made room for job {job.id}, whose nodes it was using meanwhile"
    if victim.spec.preemptible and victim.spec.priority < job.spec.priority:
        return f"made room for job {job.id}, which has a higher priority"
    return f"made room for job {job.id}, as team {job.submission.team} took back its quota"
