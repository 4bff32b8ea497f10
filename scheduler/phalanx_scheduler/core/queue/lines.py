"""The jobs that are ready to start, in lines that fare alike, so that a pass looks only at each first."""

import heapq
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from phalanx_scheduler.model.jobs import Account, Job, Shape


class Place(NamedTuple):
    """Among one user's jobs. All age at one rate, so their order never changes while they wait."""

    rank: float
    job_id: int


class _Kind(NamedTuple):
    account: Account
    shape: Shape
    needs: str
    most_nodes: int
    length: int | None  # Its time limit, to a power of two: a short job can go where a long one cannot.
    preemptible: bool
    no_restart: bool


@dataclass(slots=True, eq=False)
class Line:
    kind: _Kind
    places: list[Place] = field(default_factory=list)  # A heap. Jobs that left stay, unless they are first.
    size: int = 0


class Queue:
    def __init__(self, ageing_s: float) -> None:
        self.ageing_s = ageing_s
        self.jobs: dict[int, tuple[Line, Place]] = {}
        self.claimants: set[int] = set()
        self.accounts: dict[Account, dict[_Kind, Line]] = {}
        self.shapes: dict[tuple[Shape, str], dict[Line, None]] = {}  # With their needs.
        self.changed = False  # Since the last scheduling pass.
        self._fronts: dict[Account, list[tuple[Place, Line]]] = {}

    def place_for(self, job: Job) -> Place:
        return Place((job.standing.turn_at or job.submission.at) / self.ageing_s - job.spec.priority, job.id)

    def line_for(self, job: Job) -> Line | None:
        return self.accounts.get(job.account, {}).get(_kind(job))

    def add(self, job: Job) -> None:
        kind, place = _kind(job), self.place_for(job)
        lines = self.accounts.setdefault(kind.account, {})
        if (line := lines.get(kind)) is None:
            line = lines[kind] = Line(kind)
            self.shapes.setdefault((kind.shape, kind.needs), {})[line] = None
        self.jobs[job.id] = line, place
        line.size += 1
        heapq.heappush(line.places, place)
        if job.standing.claim_until:
            self.claimants.add(job.id)
        if line.places[0] is place or job.standing.claim_until:
            self._front_changed(kind.account)

    def remove(self, job: Job) -> None:
        if job.id not in self.jobs:
            return
        line, place = self.jobs.pop(job.id)
        kind = line.kind
        line.size -= 1
        if line.places[0] == place or job.id in self.claimants:
            self._front_changed(kind.account)
        self.claimants.discard(job.id)
        while line.places and not self.holds(line, line.places[0]):
            heapq.heappop(line.places)
        if not line.size:
            del self.accounts[kind.account][kind]
            del self.shapes[kind.shape, kind.needs][line]
            if not self.accounts[kind.account]:
                del self.accounts[kind.account]
            if not self.shapes[kind.shape, kind.needs]:
                del self.shapes[kind.shape, kind.needs]

    def holds(self, line: Line, place: Place) -> bool:
        entry = self.jobs.get(place.job_id)
        return entry is not None and entry[0] is line and entry[1] is place

    def fronts(self, account: Account) -> list[tuple[Place, Line]]:
        """The first of each of its lines, in order."""
        if account not in self._fronts:
            lines = self.accounts[account].values()
            self._fronts[account] = sorted(
                ((line.places[0], line) for line in lines), key=lambda front: front[0]
            )
        return self._fronts[account]

    def _front_changed(self, account: Account) -> None:
        self.changed = True
        self._fronts.pop(account, None)


def _kind(job: Job) -> _Kind:
    left_s, spec = job.time_left_s, job.spec
    length = None if left_s is None else math.frexp(left_s)[1]
    return _Kind(
        job.account,
        job.shape,
        job.submission.needs,
        job.most_nodes,
        length,
        spec.preemptible,
        spec.no_restart,
    )
