"""Whether a job can start now, and where. Every start goes through this, so every start honours reservations.

A job may use another's reserved nodes if its time limit ends before they are needed, or, as a guest, if it is
preemptible and can have its minimum run and still be gone by then.
"""

from dataclasses import replace
from typing import NamedTuple

from phalanx_scheduler.core import maintenance
from phalanx_scheduler.core.queue import quotas
from phalanx_scheduler.core.queue.board import Board, Purpose, Reservation
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.jobs import Job, Shape
from phalanx_scheduler.placement.capacity import Candidates
from phalanx_scheduler.placement.compact import NoRoom, Preference, place

ROUGH_HORIZON_S = 3600.0  # A guess is trusted no further, so a wrong one delays a job by no more.


class Fit(NamedTuple):
    nodes: list[str]
    backfilled: bool
    guest_of: tuple[int, ...]


def fit(state: State, job: Job, board: Board) -> Fit | None:
    free = state.fleet.free
    most = Candidates(free, job.shape).count(free.root)
    if most < job.shape.nodes:
        return None
    others = [each for each in board.reservations if each.job_id != job.id]
    closed = [
        each for each in others if not (ends_in_time(state, job, each) or _yields_in_time(state, job, each))
    ]
    windows, later_windows = maintenance.in_the_way(state, job)
    trial = (job.shape, job.submission.team, job.spec.no_restart, *map(id, closed), *map(id, windows))
    if trial in board.no_room:
        return None
    barred = frozenset[str]().union(*(each.nodes for each in closed), *(each.nodes for each in windows))
    step = job.spec.node_multiple or 1
    size = min(job.most_nodes, most - most % step)
    while size >= job.shape.nodes:
        most = size
        for shape, _ in quotas.allowances(state, job, replace(job.shape, nodes=size)):
            found = _place(state, job, shape, barred)
            if isinstance(found, NoRoom):
                most = size if state.promised else found.most_nodes
                continue
            unwanted = {*board.taken_from(job.id), *(node for each in later_windows for node in each.nodes)}
            nodes = _choosier(state, job, shape, barred, unwanted, found)
            hosts = {
                each.job_id: each
                for node in nodes
                if (each := board.by_node.get(node)) and each.job_id != job.id
            }
            guest_of = tuple(host for host, each in hosts.items() if not ends_in_time(state, job, each))
            return Fit(nodes, len(guest_of) < len(hosts), guest_of)
        size = min(size - step, most - most % step)
    board.no_room.add(trial)
    return None


def needed_at(state: State, reservation: Reservation) -> float:
    if reservation.purpose is not Purpose.WAITING or not state.settings.queue.backfill:
        return state.now
    return min(reservation.at, state.now + ROUGH_HORIZON_S) if reservation.rough else reservation.at


def ends_in_time(state: State, job: Job, reservation: Reservation) -> bool:
    left_s = job.time_left_s
    return left_s is not None and state.now + left_s + state.settings.kill_wait_s <= needed_at(
        state, reservation
    )


def _yields_in_time(state: State, job: Job, reservation: Reservation) -> bool:
    gone_at = state.now + state.settings.queue.min_run_s + state.stop_s(job)
    return job.spec.preemptible and gone_at <= needed_at(state, reservation)


def _choosier(
    state: State, job: Job, shape: Shape, barred: frozenset[str], unwanted: set[str], found: list[str]
) -> list[str]:
    """Off the nodes that are reserved or in doubt, if that can be done. A doubt never keeps a job waiting."""
    fleet, avoid = state.fleet, job.standing.avoid
    doubted: set[str] = set()
    if not state.settings.health.observe_only:
        doubted = fleet.shunned | fleet.doubted if shape.nodes > 1 else fleet.shunned
    for avoided in ((unwanted, doubted, avoid), (doubted, avoid), (avoid,)):
        if all(node not in names for names in avoided for node in found):
            return found
        if not isinstance(better := _place(state, job, shape, barred.union(*avoided)), NoRoom):
            return better
    return found


def _place(state: State, job: Job, shape: Shape, without: frozenset[str]) -> list[str] | NoRoom:
    free, kept = state.fleet.free, (*job.standing.keep, *job.standing.spares)
    return place(free, shape, without=without, prefer=Preference(free, kept) if kept else None)
