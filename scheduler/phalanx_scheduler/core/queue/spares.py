"""Spares are idle nodes that a job keeps besides its own, as replacements or to grow onto."""

import itertools
from collections.abc import Iterable
from dataclasses import replace

from phalanx_proto.protocol import Cause, Intent
from phalanx_scheduler.core.lifecycle import attempts, maintenance, power, team_reservations
from phalanx_scheduler.core.queue import quotas
from phalanx_scheduler.core.records.reservations import Purpose, Reservation, Reservations
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.attempts import Attempt
from phalanx_scheduler.model.jobs import Job
from phalanx_scheduler.model.topology import common_path, enclosing
from phalanx_scheduler.placement.candidates import Candidates
from phalanx_scheduler.placement.pool_options import PoolOption


def keep(state: State, reservations: Reservations, job_ids: Iterable[int]) -> None:
    """Reserve the spares that these jobs already have, as far as they are still idle."""
    for job_id in sorted(job_ids):
        job, attempt = state.jobs.get(job_id), state.attempts.get(job_id)
        if job is None:
            state.passes.with_spares.remove(job_id)
        elif attempt is None and state.now >= job.status.claim_until:
            state.passes.with_spares.remove(job_id)
            _set(state, job, [], reservations)
        else:
            idle = Candidates(state.fleet.free, job.shape, without=attempt.tasks if attempt else ())
            nodes = [node for node in job.status.spares if node in idle or node in state.fleet.away]
            closed = team_reservations.closed_nodes(state, job)
            nodes = [node for node in nodes if node not in reservations.by_node and node not in closed]
            is_running = attempt is not None and attempt.intent is Intent.RUN
            _set(state, job, nodes[: job.spec.spares] if is_running else nodes, reservations)


def top_up(state: State, job: Job, reservations: Reservations, also_taken: Reservations) -> None:
    """Give a running job as many spares as it asked for, and trusted ones in place of doubtful ones."""
    attempt, have = state.attempts.get(job.id), job.status.spares
    if not attempt or attempt.intent is not Intent.RUN:
        return
    doubtful = doubtful_for(state, attempt)
    if len(set(have) - doubtful) >= job.spec.spares or not (option := state.option_of(attempt)):
        return
    taken = {*reservations.by_node, *also_taken.taken_from(job.id)}
    wanted = len(state.fleet.members) if option.fabric.rigid else job.spec.spares + len(doubtful)
    idle = sorted([*have, *nearest(state, job, attempt, option, taken, wanted)], key=doubtful.__contains__)
    nodes = list(dict.fromkeys([*_replacements(state, attempt, option, idle), *idle]))[: job.spec.spares]
    while len(nodes) > len(have) and not quotas.status(
        state, job, replace(option.shape, nodes=len(nodes)), reservations, is_spare=True
    ):
        nodes.pop()
    if not set(nodes).issuperset(have):
        reservations.remove(job.id)
    _set(state, job, nodes, reservations)


def doubtful_for(state: State, attempt: Attempt) -> set[str]:
    """A restart would take any other free node before one of these, and so find it cold."""
    is_choosy = len(attempt.tasks) > 1 and not state.settings.health.observe_only
    return state.fleet.avoided_by_gangs if is_choosy else set()


def _replacements(state: State, attempt: Attempt, option: PoolOption, idle: list[str]) -> list[str]:
    """Choose the spares. On a rigid fabric they are the nodes that the job would move onto if it lost one.

    They may be a whole cube.
    """
    if not option.fabric.rigid:
        return []
    own = list(attempt.tasks)
    candidates = Candidates(state.fleet.usable, option.shape, among=own[1:] + idle)
    proposal = option.first(candidates, state.network.without([attempt.job_id]), tuple(own))
    return [node for node in proposal.nodes if node not in attempt.tasks] if proposal else []


def lend(state: State, job: Job, reservations: Reservations, *, all_of_them: bool = False) -> list[int]:
    """Unreserve the spares of the jobs that this one could preempt. `keep` reserves again what is left."""
    owners = {each.job_id for each in reservations.in_order if each.purpose is Purpose.SPARES}
    running = sorted(owners & state.attempts.keys() - state.attempts.stopping)
    found = [each for each in running if all_of_them or _outranks(state, job, state.jobs[each])]
    for job_id in found:
        reservations.remove(job_id)
    return found


def _outranks(state: State, job: Job, owner: Job) -> bool:
    if owner.spec.preemptible and owner.spec.priority < job.spec.priority:
        return True
    name, team = state.attempts[owner.id].accelerator.upper(), owner.submission.team
    excess = quotas.over_quota(state, team, name) + len(owner.status.spares) * owner.shape.gpus_per_node
    return (
        excess > 0
        and team != job.submission.team
        and name in state.passes.quota_totals
        and quotas.is_within(state, job)
    )


def grow(state: State, job: Job, reservations: Reservations) -> None:
    """Restart an elastic job on more nodes. It has just saved, and every waiting job has had its chance."""
    attempt, step = state.attempts.get(job.id), job.spec.node_multiple or 1
    if (
        not attempt
        or attempt.intent is not Intent.RUN
        or state.now < attempt.placed_at + state.settings.queue.min_run_s
    ):
        return
    if (option := state.option_of(attempt)) is None:
        return
    size, fleet = len(attempt.tasks), state.fleet
    idle = nearest(state, job, attempt, option, set(reservations.by_node), len(fleet.members))
    closing = {node for each in maintenance.in_the_way(state, job)[0] for node in each.nodes}
    closing |= team_reservations.closed_nodes(state, job)
    among = [node for node in (*attempt.tasks, *idle) if node not in closing]
    caps, network = (
        power.caps(state, job, option, power.freed_by(state, [job.id])),
        state.network.without([job.id]),
    )
    most = min(job.most_nodes, Candidates(fleet.usable, option.shape, among=among, caps=caps).total)
    for nodes in range(most - most % step, size, -step):
        may = quotas.status(state, job, replace(option.shape, nodes=nodes - size), reservations)
        if may and (larger := state.pool_options.resized(job.submission, option, nodes)):
            candidates = Candidates(fleet.usable, larger.shape, among=among, caps=caps)
            if proposal := larger.first(candidates, network, tuple(attempt.tasks)):
                state.passes.with_spares.add(job.id)
                extra = [node for node in proposal.nodes if node not in attempt.tasks]
                _set(state, job, [*job.status.spares, *extra], reservations)
                attempts.stop_after_save(state, attempt, Cause.RESIZED, f"grows from {size} to {nodes} nodes")
                return


def nearest(
    state: State, job: Job, attempt: Attempt, option: PoolOption, taken: set[str], wanted: int
) -> list[str]:
    fleet, shape = state.fleet, option.shape
    if not Candidates(fleet.free, shape).count(fleet.free.root):
        return []
    windows = [each.nodes for each in maintenance.in_the_way(state, job)[0]]
    windows.append(team_reservations.closed_nodes(state, job))
    idle = Candidates(
        fleet.free,
        shape,
        without=taken.union(attempt.tasks, fleet.avoided_by_all, job.status.avoid, *windows),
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


def _set(state: State, job: Job, nodes: list[str], reservations: Reservations) -> None:
    if tuple(nodes) != job.status.spares:
        job.status.spares = tuple(nodes)
        state.save_job(job)
    if fresh := {node: state.now for node in nodes if node not in reservations.by_node}:
        reservations.add(Reservation(job.id, Purpose.SPARES, fresh))
