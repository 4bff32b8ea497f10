"""Pools that grow for waiting jobs and give idle nodes back, through the site's own commands.

    off -> booting -> on -> releasing -> off

A node that does not come in time, is lost or was reclaimed is released too, so that none is paid for and
forgotten. Each step is stored before its command runs, and a new core runs the commands of the unfinished
again.
"""

from phalanx_scheduler.core import holds, recovery
from phalanx_scheduler.core.fleet import CAPPED, Member
from phalanx_scheduler.core.outcome import Refusal
from phalanx_scheduler.core.site.records import Order
from phalanx_scheduler.core.state import State
from phalanx_scheduler.cost.site import Growth, Pool
from phalanx_scheduler.model import words
from phalanx_scheduler.model.errands import Errand, Trouble
from phalanx_scheduler.model.nodes import Hold, Leave, Owner, Supply

NODES_PER_COMMAND = 500  # Their names must fit in one variable.
NODES_PER_SECOND = 2000  # That are looked over.


def reclaim(state: State, nodes: tuple[str, ...]) -> Refusal | None:
    if refusal := holds.unknown(state, nodes):
        return refusal
    for member in (state.fleet.members[name] for name in nodes):
        if member.node.supply is Supply.ON and Owner.RECLAIM not in member.node.holds:
            state.note("node-reclaimed", "", node=member.name)
            holds.place(
                state, member, Owner.RECLAIM, Hold("its provider is taking it back", state.now, Leave.NOW)
            )
    return None


def by_supply(state: State, pool: Pool) -> dict[Supply, list[Member]]:
    found: dict[Supply, list[Member]] = {each: [] for each in Supply}
    for member in map(state.fleet.members.__getitem__, pool.names):
        found[member.node.supply].append(member)
    return found


def on_offer(state: State, pool: Pool, members: dict[Supply, list[Member]]) -> tuple[list[str], int]:
    """The nodes that are off, and how many of them may be asked for now."""
    off = [member.name for member in members[Supply.OFF] if not member.node.holds]
    if pool.growth is None or state.now < state.pools.troubles.get(pool.name, Trouble()).until:
        return off, 0
    most = len(pool.names) if pool.growth.most is None else pool.growth.most
    return off, max(0, min(len(off), most - len(pool.names) + len(members[Supply.OFF])))


def grow(state: State, pool: Pool, nodes: list[str]) -> None:
    members = (state.fleet.members[name] for name in nodes)
    _order(state, pool, [each for each in members if each.node.supply is Supply.OFF], Supply.BOOTING)


def came_on(state: State, member: Member) -> None:
    if member.node.supply is Supply.BOOTING:
        state.pools.troubles.pop(member.pool, None)
    member.used_at = state.now
    _move(state, member, Supply.ON)


def ended(state: State, key: str, failure: str) -> None:
    order = state.pools.orders.pop(key)
    pool, doing = state.site.pool(order.pool, ""), Supply.BOOTING if order.grows else Supply.RELEASING
    members = [each for name in order.nodes if (each := state.fleet.members[name]).node.supply is doing]
    if failure:
        _fail(state, order.pool, f"its command to {'grow' if order.grows else 'release'} {failure}")
        state.pools.ordered.difference_update(each.name for each in members)
        if order.grows and pool:
            _order(state, pool, members, Supply.RELEASING)
    elif not order.grows:
        for member in members:
            for owner in (*CAPPED, Owner.RECLAIM):  # What comes next under this name is another machine.
                member.node.holds.pop(owner, None)
            recovery.set_leftovers(state, member, set())
            _move(state, member, Supply.OFF)


def mind(state: State) -> None:
    pools = [pool for pool in state.site.pools if pool.growth]
    state.pools.due_at = state.now + max(1.0, sum(len(pool.names) for pool in pools) / NODES_PER_SECOND)
    for pool in pools:
        assert pool.growth is not None
        members, trouble = by_supply(state, pool), state.pools.troubles.get(pool.name, Trouble())
        if state.now >= trouble.until:
            for supply in (Supply.BOOTING, Supply.RELEASING):
                _order(
                    state,
                    pool,
                    [each for each in members[supply] if each.name not in state.pools.ordered],
                    supply,
                )
        elif state.queue.jobs:
            state.board.wake(trouble.until)
        timeout_s = pool.growth.timeout_s
        if late := [each for each in members[Supply.BOOTING] if state.now >= each.node.supply_at + timeout_s]:
            names = words.some_of(each.name for each in late)
            _fail(state, pool.name, f"{names} did not come within {words.duration(timeout_s)}")
        _order(state, pool, late + _unwanted(state, pool.growth, members[Supply.ON]), Supply.RELEASING)
        off, most = on_offer(state, pool, members)
        lacking = pool.growth.least - len(members[Supply.ON]) - len(members[Supply.BOOTING])
        grow(state, pool, off[: max(0, min(most, lacking))])


def _unwanted(state: State, growth: Growth, on: list[Member]) -> list[Member]:
    """A node that was drained stays: someone may be looking into it."""
    empty = [each for each in on if not (each.attempts or each.awaited_by or Owner.ADMIN in each.node.holds)]
    gone = {each.name: each for each in empty if each.node.lost or Owner.RECLAIM in each.node.holds}
    idle = [
        each
        for each in reversed(empty)
        if state.now >= each.used_at + growth.idle_s
        and each.name not in gone
        and each.name not in state.board.by_node
    ]
    return [*gone.values(), *idle[: max(0, len(on) - len(gone) - growth.least)]]


def _order(state: State, pool: Pool, members: list[Member], supply: Supply) -> None:
    if pool.growth is None:
        return
    grows, pools = supply is Supply.BOOTING, state.pools
    for member in members:
        _move(state, member, supply)
        member.node.supply_at = state.now  # Also when a new core repeats the command.
        pools.ordered.add(member.name)
    for at in range(0, len(members), NODES_PER_COMMAND):
        names = tuple(each.name for each in members[at : at + NODES_PER_COMMAND])
        pools.orders_made += 1
        key = f"{'grow' if grows else 'release'} {pool.name} {state.epoch}.{pools.orders_made}"
        command = pool.growth.grow_command if grows else pool.growth.release_command
        env = {"PHALANX_POOL": pool.name, "PHALANX_NODES": ",".join(names)}
        pools.orders[key] = Order(pool.name, names, grows)
        state.outcome.errands.append(Errand(key, command, env, pool.growth.timeout_s))
        state.note("pool-growing" if grows else "pool-releasing", f"{pool.name}: {words.some_of(names)}")


def _move(state: State, member: Member, supply: Supply) -> None:
    node = member.node
    if node.supply is not supply:
        node.supply, node.supply_at, node.lost = supply, state.now, False
        state.pools.ordered.discard(member.name)
        state.fleet.changed = state.power.may_be_over = True
        state.save_node(member)


def _fail(state: State, pool: str, text: str) -> None:
    state.pools.troubles.setdefault(pool, Trouble()).add(text, state.now)
    state.note("pool-failed", f"{pool}: {text}")
