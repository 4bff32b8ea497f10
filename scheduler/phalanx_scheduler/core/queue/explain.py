"""Why a job waits, when it may start, and what would help: the pass's own questions, asked without acting."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from phalanx_scheduler.core import gates, maintenance
from phalanx_scheduler.core.admission import describe
from phalanx_scheduler.core.queue import backlog, fitting, preemption, quotas, reserving
from phalanx_scheduler.core.queue.board import Board, Purpose, Reservation
from phalanx_scheduler.core.queue.order import Order
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model import words
from phalanx_scheduler.model.jobs import Job, JobState
from phalanx_scheduler.placement.capacity import Candidates
from phalanx_scheduler.placement.compact import NoRoom, place

_KEPT = {
    Purpose.WAITING: "kept for job {}, which is ahead of it",
    Purpose.PREEMPTING: "kept for job {}, for which it is being freed",
    Purpose.RECOVERING: "kept for job {}, which is recovering",
    Purpose.SPARES: "kept as spares for job {}",
}


@dataclass(frozen=True, slots=True)
class Explanation:
    reason: str
    start_estimate: float | None = None
    rough: bool = False
    hints: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()
    starts_now: bool = False
    preempts: tuple[int, ...] = ()


def reason(state: State, job: Job) -> str:
    """Quick enough for a list of every job."""
    if job.id not in state.queue.jobs:
        return gates.reason(state, job)
    first = state.queue.jobs[job.id][0].places[0].job_id
    if first != job.id and job.id not in state.queue.claimants:
        return f"behind job {first}, which {reason(state, state.jobs[first])}"
    if job.id not in state.board.reasons:
        state.board.reasons[job.id] = _obstacle(state, job, _ahead_of(state, job))
    return state.board.reasons[job.id]


def explain(state: State, job: Job) -> Explanation:
    """Also for a job that has not been submitted."""
    standing, is_real = job.standing, job.id in state.jobs
    if standing.state is not JobState.QUEUED:
        verb = "has" if standing.state in (JobState.SUCCEEDED, JobState.FAILED) else "is"
        detail = standing.reason.removeprefix(standing.state)  # As in "paused by ada".
        return Explanation(
            f"it {verb} {standing.state}{': ' * (0 < len(detail) == len(standing.reason))}{detail}"
        )
    if standing.awaits or (is_real and job.id not in state.queue.jobs):
        return Explanation(
            gates.reason(state, job), gates.opens_at(state, job), rough=standing.not_before <= state.now
        )

    board, line = _ahead_of(state, job), state.queue.line_for(job)
    first = line.places[0] if line else None
    is_behind = (
        first is not None and first < state.queue.place_for(job) and job.id not in state.queue.claimants
    )
    own = state.board.of(job.id)
    if own and own.purpose is Purpose.PREEMPTING:
        return Explanation(reason(state, job), own.at, nodes=tuple(own.nodes), preempts=own.victims)
    if not (is_real or is_behind) and (found := fitting.fit(state, job, board)):
        return Explanation("it would start now", state.now, nodes=tuple(found.nodes), starts_now=True)
    if not is_behind and (eviction := preemption.find(state, job, board, in_time=True)) and eviction.victims:
        return _by_preemption(state, eviction)

    text = _obstacle(state, job, board)
    if is_behind and first:
        text = f"behind job {first.job_id}, which {reason(state, state.jobs[first.job_id])}"
    at, rough = _estimate(state, job, board, own, is_behind=is_behind)
    return Explanation(text, at, rough, tuple(_hints(state, job, board)), tuple(own.nodes) if own else ())


def _ahead_of(state: State, job: Job) -> Board:
    board, own = Board(), state.board.of(job.id)
    rank = None if own else Order(state).rank(job)
    is_past = False
    for each in state.board.reservations:
        is_past |= each is own
        if each.purpose in (Purpose.SPARES, Purpose.PREEMPTING) or (
            not is_past if rank is None else each.rank < rank
        ):
            board.add(each)
    return board


def _obstacle(state: State, job: Job, board: Board) -> str:
    fleet, shape, needs = state.fleet, job.shape, f"needs {describe(job.shape)}"
    own = state.board.of(job.id)
    if own and own.purpose is Purpose.PREEMPTING:
        return f"waits for {_jobs(own.victims)} to stop and make room for it"
    allowed = quotas.allowances(state, job, shape)
    if not allowed:
        return f"{needs}; {_quota_obstacle(state, job)}"
    windows = maintenance.in_the_way(state, job)[0]
    in_service = _most(state, job, usable=True)
    if (
        windows
        and _most(state, job, usable=True, without={node for each in windows for node in each.nodes})
        < shape.nodes
    ):
        return f"{needs}; {maintenance.describe(state, windows[0])}"
    if in_service < shape.nodes:
        return f"{needs}; only {in_service} such in service, the rest being silent or held"
    most = _most(state, job, usable=False)
    if most >= shape.nodes:
        free = Candidates(fleet.free, shape)
        if blocker := next(
            (
                each
                for each in board.reservations
                if each.job_id != job.id and any(node in free for node in each.nodes)
            ),
            None,
        ):
            return f"{needs}; the room that is free is {_KEPT[blocker.purpose].format(blocker.job_id)}"
        return f"{needs}; {maintenance.describe(state, windows[0])}" if windows else f"{needs}; it is next"
    free_gpus = sum(
        room.free.gpus * nodes
        for room, nodes in fleet.free.root.rooms.items()
        if shape.accelerator in ("", room.accelerator)
    )
    if shape.gpus_per_node and free_gpus >= shape.nodes * shape.gpus_per_node:
        where = f"in one {shape.within}" if shape.within else "on nodes that it can use"
        return f"{needs}; {free_gpus:,} GPUs are free, but only {most * shape.gpus_per_node:,} {where}"
    return f"{needs}; {most} such free"


def _most(state: State, job: Job, *, usable: bool, without: set[str] | None = None) -> int:
    """Of the nodes that it needs, how many there are in one place."""
    capacity, counts = state.fleet.usable if usable else state.fleet.free, [0]
    for allowed in quotas.allowances(state, job, job.shape):
        for shape in quotas.by_accelerator(state, allowed.shape):
            if shape.within:
                found = place(capacity, shape, without=without or ())
                counts.append(found.most_nodes if isinstance(found, NoRoom) else shape.nodes)
            else:
                counts.append(Candidates(capacity, shape, without=without or ()).count(capacity.root))
    return max(counts)


def _quota_obstacle(state: State, job: Job) -> str:
    team, name = job.submission.team, quotas.by_accelerator(state, job.shape)[0].accelerator
    quota = quotas.quota(state, team, name)
    used = quotas.over_quota(state, team, name) + quota
    whose = (
        f"team {team} uses {used:,} of its quota of {quota:,} {name}"
        if team
        else f"it has no quota of {name}"
    )
    settings = state.settings.teams.get(team)
    return whose + (
        ", and may not borrow"
        if settings and not settings.borrow
        else ", and a job with --no-restart cannot borrow"
    )


def _by_preemption(state: State, eviction: preemption.Eviction) -> Explanation:
    ripe_at = max(state.now, *(preemption.ripens_at(state, each) for each in eviction.victims))
    text = f"it will stop {_jobs(eviction.victims)}"
    if ripe_at > state.now:
        text += f" in {words.duration(round(ripe_at - state.now))}, after the minimum run time"
    stop_s = max(state.stop_s(state.jobs[each]) for each in eviction.victims)
    return Explanation(text, ripe_at + stop_s, nodes=tuple(eviction.nodes), preempts=eviction.victims)


def _estimate(
    state: State, job: Job, board: Board, own: Reservation | None, *, is_behind: bool
) -> tuple[float | None, bool]:
    if own and own.purpose is Purpose.WAITING:
        return max(state.now, own.at), bool(own.rough)
    if not is_behind and job.id not in state.jobs and (plan := reserving.reserve(state, job, board, None)):
        return max(state.now, plan.at), bool(plan.rough)
    alone = reserving.reserve(state, job, Board(), None)
    if alone is None:
        windows = maintenance.in_the_way(state, job)[0]
        return (
            (max(each.end for each in windows), True)
            if windows and quotas.allowances(state, job, job.shape)
            else (None, False)
        )
    return max(state.now, alone.at) + backlog.wait_s(state, job), True


def _hints(state: State, job: Job, board: Board) -> Iterator[str]:
    spec, shape = job.spec, job.shape

    def starts(**changes: object) -> bool:
        other = replace(job.submission, **changes)  # type: ignore[arg-type]  # Each is one of its fields.
        return (
            fitting.fit(state, replace(job, submission=other), Board(board.reservations, board.by_node))
            is not None
        )

    if starts():
        return  # Only its turn is lacking.
    for flag, given, looser in (
        (f"--within {shape.within}", shape.within, replace(shape, within="")),
        ("--nodelist", shape.nodelist, replace(shape, nodelist=frozenset())),
        ("--exclude", shape.exclude, replace(shape, exclude=frozenset())),
        (f"--accelerator {shape.accelerator}", shape.accelerator, replace(shape, accelerator="")),
    ):
        if given and starts(shape=looser):
            yield f"without `{flag}` it would start now"
    if spec.no_restart and starts(spec=replace(spec, no_restart=False)):
        yield "without `--no-restart` it would start now"
    deadlines = [fitting.needed_at(state, each) for each in board.reservations] + [
        each.start - spec.grace_s for each in state.windows.values()
    ]
    for deadline in sorted(set(deadlines), reverse=True)[: state.settings.queue.reservations]:
        limit_s = _round_down(0.95 * (deadline - state.now - state.settings.kill_wait_s) + job.standing.run_s)
        if limit_s > job.standing.run_s and starts(spec=replace(spec, time_limit_s=limit_s)):
            yield f"with `--time {_as_flag(limit_s)}` or less it would start now"
            break
    if not (spec.preemptible or spec.no_restart) and starts(spec=replace(spec, preemptible=True)):
        yield "with `--preemptible` it would start now, and yield when the nodes are needed"
    if shape.nodes > 1 and not spec.no_restart:
        elastic = replace(spec, nodes=job.most_nodes, node_multiple=spec.node_multiple or 1)
        smaller = replace(
            job.submission, spec=elastic, shape=replace(shape, nodes=elastic.node_multiple or 1)
        )
        if found := fitting.fit(
            state, replace(job, submission=smaller), Board(board.reservations, board.by_node)
        ):
            least = len(found.nodes)
            yield f"with `--nodes {least}-{job.most_nodes}` it would start now, on {least}"
    for priority in sorted(each + 1 for each in state.preemptible if each >= spec.priority)[:3]:
        raised = replace(job, submission=replace(job.submission, spec=replace(spec, priority=priority)))
        if (
            eviction := preemption.find(state, raised, _ahead_of(state, raised), in_time=True)
        ) and eviction.victims:
            yield f"with `--priority {priority}` it would stop {_jobs(eviction.victims)}"
            break


def _round_down(seconds: float) -> int:
    unit = 3600 if seconds >= 36_000 else 60 if seconds >= 600 else 1
    return int(seconds // unit * unit)


def _as_flag(seconds: int) -> str:
    return next(
        f"{seconds // unit}{letter}"
        for unit, letter in ((3600, "h"), (60, "m"), (1, "s"))
        if seconds % unit == 0
    )


def _jobs(ids: tuple[int, ...]) -> str:
    return f"job{'s' * (len(ids) > 1)} {words.some_of(map(str, ids))}"
