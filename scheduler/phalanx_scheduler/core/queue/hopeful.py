"""Of the lines that are too far back for a reservation, the few that might start now."""

from collections import Counter
from collections.abc import Iterator

from phalanx_scheduler.core.queue import backfill
from phalanx_scheduler.core.queue.board import Board
from phalanx_scheduler.core.queue.lines import Line
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.jobs import Job, Shape


def lines(state: State, board: Board) -> Iterator[Line]:
    most_gpus = max((room.free.gpus for room in state.fleet.free.by_room), default=-1)
    for (shape, needs), alike in state.queue.shapes.items():
        ways = state.ways.of(_first(state, next(iter(alike))).submission) if needs else []
        shapes = [each for each in [way.shape for way in ways] or [shape] if each.gpus_per_node <= most_gpus]
        if rooms := [room for each in shapes if (room := _Room(state, board, each)).is_enough]:
            yield from (line for line in alike if any(room.is_open_to(line) for room in rooms))


def _first(state: State, line: Line) -> Job:
    return state.jobs[line.places[0].job_id]


class _Room:
    """What is free for one shape, wherever it is."""

    def __init__(self, state: State, board: Board, shape: Shape) -> None:
        roomy = state.fleet.free.tally(shape).nodes
        self._state, self.is_enough = state, len(roomy) >= shape.nodes
        self._kept = (
            Counter(board.by_node[n] for n in board.by_node.keys() & roomy) if self.is_enough else Counter()
        )
        self._to_spare = len(roomy) - shape.nodes
        self._is_open_to_all = self._kept.total() <= self._to_spare
        self._answers: dict[tuple[float, bool], bool] = {}

    def is_open_to(self, line: Line) -> bool:
        if self._is_open_to_all:
            return True
        state, job = self._state, _first(self._state, line)
        gone_at = backfill.gone_at(state, job)
        if (key := (gone_at, job.spec.preemptible)) not in self._answers:
            closed = (
                nodes for each, nodes in self._kept.items() if backfill.is_closed(state, each, job, gone_at)
            )
            self._answers[key] = sum(closed) <= self._to_spare
        return self._answers[key]
