"""Choosing the nodes that a blocked job waits for: those that will have room soonest.

Let the running attempts end, on paper and in their expected order, until the gang fits on the nodes that have
room. Most ends are guesses, and chasing them would throw away the room that has built up. So a reservation
stays where it is, and only swaps its latest nodes for any that fall free; when it is overdue, a far better
one may replace it.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from phalanx_proto.protocol import Intent
from phalanx_scheduler.core import maintenance
from phalanx_scheduler.core.queue.board import Board, Purpose, Reservation
from phalanx_scheduler.core.site import power
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.attempts import Attempt
from phalanx_scheduler.model.jobs import Job, Shape
from phalanx_scheduler.model.topology import Path, enclosing
from phalanx_scheduler.placement.candidates import Candidates
from phalanx_scheduler.placement.capacity import Room
from phalanx_scheduler.placement.earliest import earliest
from phalanx_scheduler.placement.ways import Way


def reserve(state: State, job: Job, way: Way, board: Board, old: Reservation | None) -> Reservation | None:
    """None if the job would not fit even with every node empty, short of those that the board has."""
    taken, caps = out_of_reach(state, job, board), power.caps_when_idle(state, job, way)
    kept = None
    if old and old.purpose is Purpose.WAITING and old.shape == way.shape:
        kept = _carried_over(state, old, taken, caps, may_swap=way.is_loose and not caps)
    if kept and old and state.now < old.at:
        return kept
    fresh = _plan(state, job, way, taken, caps)
    is_stuck = kept and kept.at <= state.now  # Its nodes are free, and still it has not started.
    return (
        kept
        if kept and not is_stuck and not (fresh and fresh.at - state.now < (kept.at - state.now) / 2)
        else fresh
    )


def out_of_reach(state: State, job: Job, board: Board) -> set[str]:
    return board.taken_from(job.id).union(*(each.nodes for each in maintenance.in_the_way(state, job)[0]))


def keep_healthy_nodes(state: State, job: Job, board: Board) -> Reservation | None:
    idle = Candidates(state.fleet.free, job.shape, without=board.taken_from(job.id))
    nodes = {node: state.now for node in job.standing.keep if node in idle}
    return Reservation(job.id, Purpose.RECOVERING, nodes, job.standing.claim_until) if nodes else None


def free_by_domain(state: State, shape: Shape, without: set[str]) -> dict[Path, list[str]]:
    """The nodes that have room now, under each switch that the shape may span."""
    free, found = Candidates(state.fleet.free, shape, without=without), dict[Path, list[str]]()
    for node in free.nodes(state.fleet.free.root):
        if (under := domain_of(state, shape, node)) is not None:
            found.setdefault(under, []).append(node)
    return found


def domain_of(state: State, shape: Shape, node: str) -> Path | None:
    return enclosing(state.fleet.members[node].node.inventory.path, shape.within)


def _plan(state: State, job: Job, way: Way, taken: set[str], caps: dict[str, int]) -> Reservation | None:
    shape, fleet = way.shape, state.fleet
    usable = Candidates(fleet.usable, shape, without=taken, caps=caps)
    if usable.total < shape.nodes:
        return None
    watts = power.node_watts(job, way)
    reservation = Reservation(job.id, Purpose.WAITING, {}, shape=shape, watts=watts)
    in_order = _as_room_appears(state, job, usable, taken)
    if way.is_loose and not caps:
        ready: dict[Path, list[str]] = {}
        for node in in_order:
            if (under := domain_of(state, shape, node)) is not None:
                ready.setdefault(under, []).append(node)
                if len(ready[under]) == shape.nodes:
                    reservation.under = under
                    return _timed(state, reservation, shape, ready[under])
        return None
    network = state.network.without()
    proposal = earliest(
        in_order,
        shape.nodes,
        lambda nodes: way.first(Candidates(fleet.usable, shape, among=nodes, caps=caps), network),
    )
    if proposal is None:
        return None
    reservation.ports = tuple(port for circuit in proposal.circuits for port in circuit)
    return _timed(state, reservation, shape, proposal.nodes)


def _as_room_appears(state: State, job: Job, usable: Candidates, taken: set[str]) -> Iterator[str]:
    fleet, shape = state.fleet, usable.shape
    yield from Candidates(fleet.free, shape, without=taken).nodes(fleet.free.root)
    yield from (
        node for node in sorted(fleet.away) if node in usable and fleet.members[node].room().holds(shape)
    )
    rooms: dict[str, Room] = {}
    guests = sorted(state.guests.get(job.id, ()))
    for job_id in itertools.chain(guests, (each for _, each in state.endings.in_order if each not in guests)):
        for node, task in state.attempts[job_id].tasks.items():
            if node in usable:
                room = rooms.get(node) or fleet.free.room(node) or fleet.members[node].room()
                rooms[node] = room.freed(len(task.devices), task.cpus, task.memory_bytes)
                if rooms[node].holds(shape) and not room.holds(shape):
                    yield node


def _carried_over(
    state: State, old: Reservation, taken: set[str], caps: dict[str, int], *, may_swap: bool
) -> Reservation | None:
    shape, fleet = old.shape, state.fleet
    assert shape is not None
    stale = list(old.nodes) if state.now >= old.at else [node for node in fleet.touched if node in old.nodes]
    usable = Candidates(fleet.usable, shape, caps=caps)
    if not (taken.isdisjoint(old.nodes) and all(node in usable for node in stale)):
        return None
    if not usable.keep_to_caps(list(old.nodes) if caps else []):
        return None
    kept = replace(old, nodes=dict(old.nodes), rough=set(old.rough))
    if not _timed(state, kept, shape, stale):
        return None
    domain = fleet.free.domains.get(old.under)
    if may_swap and domain and Candidates(fleet.free, shape).count(domain):
        idle = Candidates(fleet.free, shape, without=taken.union(kept.nodes))
        latest = sorted(
            (node for node, at in kept.nodes.items() if at > state.now), key=lambda node: -kept.nodes[node]
        )
        for late, node in zip(latest, idle.nodes(domain), strict=False):
            del kept.nodes[late]
            kept.rough.discard(late)
            kept.nodes[node] = state.now
        kept.at = max(kept.nodes.values())
    return kept


def _timed(state: State, reservation: Reservation, shape: Shape, nodes: list[str]) -> Reservation | None:
    """Works out when these of its nodes will have room. None if one never will."""
    for node in nodes:
        member, at = state.fleet.members[node], state.now
        room, endings = (
            member.room(),
            [(*_ending(state, each, reservation.job_id), each.job_id) for each in member.attempts.values()],
        )
        reservation.rough.discard(node)
        for ends_at, is_rough, job_id in sorted(endings):
            if room.holds(shape):
                break
            task, at = member.attempts[job_id].tasks[node], ends_at
            room = room.freed(len(task.devices), task.cpus, task.memory_bytes)
            if is_rough:
                reservation.rough.add(node)
        if not room.holds(shape):
            return None
        reservation.nodes[node] = at
    reservation.at = max(reservation.nodes.values())
    return reservation


def _ending(state: State, attempt: Attempt, host: int) -> tuple[float, bool]:
    """When it will be out of the host's way, and whether that is a guess."""
    job, at = state.jobs[attempt.job_id], state.endings.at[attempt.job_id]
    if host in attempt.guest_of:
        return min(
            at, max(state.now, attempt.placed_at + state.settings.queue.min_run_s) + state.stop_s(job)
        ), False
    return at, job.spec.time_limit_s is None and attempt.intent is Intent.RUN
