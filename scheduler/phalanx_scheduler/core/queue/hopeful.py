"""Of the lines that are too far back for a reservation, the few that might start now."""

import math
from collections.abc import Iterator

from phalanx_scheduler.core.queue import backfill
from phalanx_scheduler.core.queue.board import Board
from phalanx_scheduler.core.queue.lines import Line
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.jobs import Shape
from phalanx_scheduler.placement.capacity import Room


def lines(state: State, board: Board) -> Iterator[Line]:
    free = state.fleet.free
    most_gpus = max((room.free.gpus for room in free.by_room), default=-1)
    needed_at = {each.job_id: backfill.needed_at(state, each) for each in board.reservations}
    # For each amount of room, until when each node that has it may be used, the latest first.
    untils: dict[Room, list[float]] = {room: [] for room in free.by_room}
    for node, reservation in board.by_node.items():
        if room := free.room(node):
            untils[room].append(needed_at[reservation.job_id])

    def horizon(shape: Shape) -> float:
        """By when a job of this shape must be gone, at best."""
        rooms = [room for room in untils if room.holds(shape)] if shape.gpus_per_node <= most_gpus else []
        reserved = sorted((at for room in rooms for at in untils[room]), reverse=True)
        lacking = shape.nodes - sum(len(free.by_room[room]) for room in rooms) + len(reserved)
        return math.inf if lacking <= 0 else reserved[lacking - 1] if lacking <= len(reserved) else state.now

    for (shape, needs), alike in state.queue.shapes.items():
        ways = state.ways.of(state.jobs[next(iter(alike)).places[0].job_id].submission) if needs else []
        until = max(map(horizon, [way.shape for way in ways] or [shape]))
        if until == math.inf:
            yield from alike
        elif until > state.now:
            yield from (
                line for line in alike if backfill.gone_at(state, state.jobs[line.places[0].job_id]) <= until
            )
