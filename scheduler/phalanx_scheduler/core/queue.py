"""The jobs that are ready to start, kept by shape so that a pass looks only at the first of each."""

import heapq
from typing import NamedTuple

from phalanx_scheduler.model.jobs import Job, Shape


class Place(NamedTuple):
    """Ordered from the front of the queue."""

    is_new: bool  # A job that is recovering goes first: it has only just given up its nodes.
    minus_priority: int
    job_id: int


class Queue:
    def __init__(self) -> None:
        self.places: dict[int, Place] = {}
        self.reasons: dict[Shape, str] = {}  # Why the first job of each shape waits.
        self.changed = False  # Since the last scheduling pass.
        self._lines: dict[Shape, list[Place]] = {}  # Heaps. Jobs that left stay, and are skipped.

    def add(self, job: Job) -> None:
        place = self.places[job.id] = Place(job.standing.attempts_made == 0, -job.spec.priority, job.id)
        heapq.heappush(self._lines.setdefault(job.shape, []), place)
        self.changed |= self.first(job.shape) == place

    def remove(self, job: Job) -> None:
        if job.id in self.places:
            self.changed |= self.first(job.shape) == self.places[job.id]
            del self.places[job.id]

    def first(self, shape: Shape) -> Place | None:
        line = self._lines.get(shape, [])
        while line and self.places.get(line[0].job_id) != line[0]:
            heapq.heappop(line)
        if line:
            return line[0]
        self._lines.pop(shape, None)
        self.reasons.pop(shape, None)
        return None

    def firsts(self) -> list[Place]:
        return sorted(place for shape in list(self._lines) if (place := self.first(shape)))

    def reason(self, job: Job) -> str:
        first, reason = self.first(job.shape), self.reasons.get(job.shape, "")
        if first and first.job_id != job.id:
            return f"behind job {first.job_id}, which {reason}"
        return reason
