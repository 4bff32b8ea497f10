"""Idle nodes that a job has besides its own: replacements, or those that it is about to grow onto."""

import itertools
from dataclasses import replace

from phalanx_proto.protocol import Cause, Intent
from phalanx_scheduler.core import attempts, maintenance
from phalanx_scheduler.core.queue import quotas
from phalanx_scheduler.core.queue.board import Board, Purpose, Reservation
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.attempts import Attempt
from phalanx_scheduler.model.jobs import Job
from phalanx_scheduler.model.topology import common_path, enclosing
from phalanx_scheduler.placement.capacity import Candidates


def keep(state: State, board: Board) -> None:
    """Put on the board those that jobs already have."""
    for job_id in sorted(state.spared):
        job, attempt = state.jobs.get(job_id), state.attempts.get(job_id)
        if job is None:
            state.spared.remove(job_id)
        elif attempt is None and state.now >= job.standing.claim_until:
            state.spared.remove(job_id)
            _set(state, job, [], board)
        else:
            idle = Candidates(state.fleet.free, job.shape, without=attempt.tasks if attempt else ())
            nodes = [node for node in job.standing.spares if node in idle and node not in board.by_node]
            _set(
                state,
                job,
                nodes[: job.spec.spares] if attempt and attempt.intent is Intent.RUN else nodes,
                board,
            )


def top_up(state: State, job: Job, board: Board, also_taken: Board) -> None:
    attempt, have = state.attempts.get(job.id), job.standing.spares
    if attempt and attempt.intent is Intent.RUN and len(have) < job.spec.spares:
        taken = {*board.by_node, *also_taken.taken_from(job.id)}
        _set(state, job, [*have, *_nearest(state, job, attempt, taken, job.spec.spares - len(have))], board)


def grow(state: State, job: Job, board: Board) -> None:
    """It has just saved, and every waiting job has had its chance at the nodes that are still free."""
    attempt, step = state.attempts.get(job.id), job.spec.node_multiple or 1
    if (
        not attempt
        or attempt.intent is not Intent.RUN
        or state.now < attempt.placed_at + state.settings.queue.min_run_s
    ):
        return
    size = len(attempt.tasks)
    extra = _nearest(state, job, attempt, set(board.by_node), job.most_nodes - size)
    for more in range(len(extra) - len(extra) % step, 0, -step):
        if quotas.allowances(state, job, replace(job.shape, nodes=more, accelerator=attempt.accelerator)):
            state.spared.add(job.id)
            _set(state, job, [*job.standing.spares, *extra[:more]], board)
            attempts.stop_after_save(
                state, attempt, Cause.RESIZED, f"grows from {size} to {size + more} nodes"
            )
            return


def _nearest(state: State, job: Job, attempt: Attempt, taken: set[str], wanted: int) -> list[str]:
    fleet, shape = (
        state.fleet,
        replace(job.shape, accelerator=attempt.accelerator if attempt.gpus else job.shape.accelerator),
    )
    if not Candidates(fleet.free, shape).count(fleet.free.root):
        return []
    windows = (each.nodes for each in maintenance.in_the_way(state, job)[0])
    idle = Candidates(
        fleet.free, shape, without=taken.union(attempt.tasks, fleet.shunned, job.standing.avoid, *windows)
    )
    path = common_path(fleet.members[node].node.inventory.path for node in attempt.tasks)
    widest = len(enclosing(path, shape.within) or ())
    domains = (fleet.free.domains.get(path[:depth]) for depth in range(len(path), widest - 1, -1))
    found: dict[str, None] = {}
    for node in itertools.chain.from_iterable(idle.nodes(domain) for domain in domains if domain):
        if len(found) >= wanted:
            break
        found[node] = None
    return list(found)


def _set(state: State, job: Job, nodes: list[str], board: Board) -> None:
    if tuple(nodes) != job.standing.spares:
        job.standing.spares = tuple(nodes)
        state.save_job(job)
    if fresh := {node: state.now for node in nodes if node not in board.by_node}:
        board.add(Reservation(job.id, Purpose.SPARES, fresh))
