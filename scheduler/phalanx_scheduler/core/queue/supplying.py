"""The nodes that a pool would have to start for a job, and for those in line behind it."""

import math

from phalanx_scheduler.core.queue import reserving
from phalanx_scheduler.core.queue.board import Board, Purpose, Reservation
from phalanx_scheduler.core.queue.endings import SOON_S
from phalanx_scheduler.core.site import pools, power
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.jobs import Job
from phalanx_scheduler.model.nodes import Supply
from phalanx_scheduler.placement.candidates import Candidates
from phalanx_scheduler.placement.earliest import earliest
from phalanx_scheduler.placement.ways import Way


def plan(state: State, job: Job, way: Way, board: Board) -> Reservation | None:
    pool, shape, fleet = way.pool, way.shape, state.fleet
    if pool is None or pool.growth is None:
        return None
    taken, members = reserving.out_of_reach(state, job, board), pools.by_supply(state, pool)
    suitable, (off, most) = (
        Candidates(fleet.known, shape, without=taken),
        pools.on_offer(state, pool, members),
    )
    boot_s = pool.growth.boot_s
    # One that has come may still be running its checks.
    coming = [
        *members[Supply.BOOTING],
        *(each for each in members[Supply.ON] if each.testing and not each.node.holds),
    ]
    due = dict.fromkeys(Candidates(fleet.free, shape, without=taken).nodes(fleet.free.root), state.now)
    due |= {
        each.name: max(each.node.supply_at + boot_s, state.now + SOON_S)
        for each in coming
        if each.name in suitable
    }
    due |= {name: state.now + boot_s for name in off if most and name in suitable}

    caps, is_off = power.caps(state, job, way), set(off).__contains__
    proposal = earliest(
        due,
        shape.nodes,
        lambda nodes: way.first(Candidates(fleet.known, shape, among=nodes, caps=caps), state.network),
    )
    nodes = {node: due[node] for node in proposal.nodes} if proposal else {}
    at, most = max(nodes.values(), default=state.now), most - sum(map(is_off, nodes))
    if at <= state.now or most < 0:
        return None
    line, tasks_per_node = (
        state.queue.line_for(job),
        max(1, pool.system.per_node // (shape.gpus_per_node or 1)),
    )
    wanted = math.ceil((line.size if line else 1) * shape.nodes / tasks_per_node)
    for node in due:
        if len(nodes) < wanted and node not in nodes and due[node] > state.now and most >= is_off(node):
            nodes[node], most = due[node], most - is_off(node)
    return Reservation(job.id, Purpose.BOOTING, nodes, at, shape=shape)
