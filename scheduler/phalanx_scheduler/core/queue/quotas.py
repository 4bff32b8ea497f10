"""A quota is a guarantee: what a team leaves idle is lent, and taken back when it is wanted."""

from enum import Enum, auto

from phalanx_scheduler.core.queue import backfill
from phalanx_scheduler.core.queue.board import Board, Purpose, Reservation
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.attempts import Attempt
from phalanx_scheduler.model.jobs import Job, Shape
from phalanx_scheduler.placement.ways import Way


class Right(Enum):
    OWN = auto()  # Within the team's quota, so it may take back what others have borrowed.
    COMMON = auto()  # Nobody has a quota of these.
    BORROWED = auto()


def allowed(state: State, job: Job, board: Board) -> dict[Way, Right]:
    ways = state.ways.of(job.submission)
    return {way: found for way in ways if (found := right(state, job, way.shape, board))}


def right(state: State, job: Job, shape: Shape, board: Board) -> Right | None:
    gpus, name = shape.nodes * shape.gpus_per_node, shape.accelerator
    if not gpus or name not in state.promised:
        return Right.COMMON
    if over_quota(state, job.submission.team, name) + kept_from(state, job, name, board) + gpus <= 0:
        return Right.OWN
    return Right.BORROWED if _may_borrow(state, job, name, gpus) else None


def is_within(state: State, job: Job) -> bool:
    team, shapes = job.submission.team, (way.shape for way in state.ways.of(job.submission))
    return any(
        0 < each.nodes * each.gpus_per_node <= -over_quota(state, team, each.accelerator) for each in shapes
    )


def guards(state: State, attempt: Attempt, *, against: Job) -> bool:
    """Whether the attempt is within another team's quota, so that it would take its room straight back."""
    held = attempt.accelerator.upper() if attempt.gpus else ""
    is_others = attempt.team != against.submission.team
    return is_others and held in state.promised and over_quota(state, attempt.team, held) <= 0


def kept_from(state: State, job: Job, accelerator: str, board: Board) -> int:
    """The part of its team's cap that a job ahead of it waits for."""
    kept = board.quotas.get(job.submission.team)
    if not (kept and kept.shape and kept.job_id != job.id and kept.shape.accelerator == accelerator):
        return 0
    is_gone_in_time = backfill.ends_at(state, job) <= backfill.needed_at(state, kept)
    return 0 if is_gone_in_time else kept.shape.nodes * kept.shape.gpus_per_node


def reserve(state: State, job: Job, board: Board) -> Reservation | None:
    """Under a cap, a team's small jobs would starve its large one."""
    team = job.submission.team
    if team in board.quotas or team not in state.settings.teams or state.settings.teams[team].borrow:
        return None
    for shape in (way.shape for way in state.ways.of(job.submission)):
        lacking, rough = (
            over_quota(state, team, shape.accelerator) + shape.nodes * shape.gpus_per_node,
            set[str](),
        )
        for at, job_id in state.endings.in_order if lacking > 0 else ():
            attempt = state.attempts[job_id]
            if (attempt.team, attempt.accelerator.upper()) == (team, shape.accelerator):
                rough.update(() if state.jobs[job_id].spec.time_limit_s else attempt.tasks)
                if (lacking := lacking - attempt.gpus) <= 0:
                    return Reservation(job.id, Purpose.QUOTA, {}, at, shape=shape, team=team, rough=rough)
    return None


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
