"""A quota is a guarantee: what a team leaves idle is lent, and taken back when it is wanted."""

from dataclasses import replace
from typing import NamedTuple

from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.jobs import Job, Shape


class Allowance(NamedTuple):
    shape: Shape
    is_own: bool  # It is within the team's quota, so it may take back what others have borrowed.


def allowances(state: State, job: Job, shape: Shape) -> list[Allowance]:
    """The shape as it may be placed, on the team's own quota first."""
    if not (state.promised and shape.gpus_per_node):
        return [Allowance(shape, is_own=False)]
    gpus, team = shape.nodes * shape.gpus_per_node, job.submission.team
    allowed = []
    for typed in by_accelerator(state, shape):
        name = typed.accelerator
        is_own = name in state.promised and over_quota(state, team, name) + gpus <= 0
        if is_own or name not in state.promised or _may_borrow(state, job, name, gpus):
            allowed.append(Allowance(typed, is_own))
    return sorted(allowed, key=lambda each: not each.is_own)


def by_accelerator(state: State, shape: Shape) -> list[Shape]:
    if shape.accelerator or not shape.gpus_per_node:
        return [shape]
    names = {room.accelerator for room in state.fleet.known.root.rooms if room.total.gpus}
    return [replace(shape, accelerator=name) for name in sorted(names)]


def over_quota(state: State, team: str, accelerator: str) -> int:
    """Negative while some of it is unused."""
    running = state.shares.running.get(accelerator)
    return (running[team] if running else 0) - quota(state, team, accelerator)


def quota(state: State, team: str, accelerator: str) -> int:
    settings = state.settings.teams.get(team)
    return settings.quota.get(accelerator, 0) if settings else 0


def _may_borrow(state: State, job: Job, accelerator: str, gpus: int) -> bool:
    team = state.settings.teams.get(job.submission.team)
    if team and not team.borrow:
        return False
    if not job.spec.no_restart:
        return True
    # It could never be made to give them back, so it gets only what is promised to nobody.
    rooms = state.fleet.known.root.rooms
    installed = sum(
        room.total.gpus * nodes for room, nodes in rooms.items() if room.accelerator == accelerator
    )
    borrowed = sum(
        max(0, over_quota(state, each, accelerator)) for each in state.shares.running.get(accelerator, ())
    )
    unused = max(0, -over_quota(state, job.submission.team, accelerator))
    return borrowed + gpus - unused <= installed - state.promised[accelerator]
