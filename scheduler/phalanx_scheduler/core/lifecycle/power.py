"""This module keeps placements within budgets of power. `preemption.shed_power` acts when one is exceeded.

A node is booked for its host at all times, and a job for each device: at the catalogue's limit at first, and
then at the most that it has been seen to draw, with a margin.
"""

import math
from collections.abc import Iterable

from phalanx_proto.protocol import Switch, Usage
from phalanx_scheduler.core.events import PowerLimitSet
from phalanx_scheduler.core.outcome import Refusal, RefusalCode
from phalanx_scheduler.core.records.reservations import PlacementNow, Purpose, Reservation, Reservations
from phalanx_scheduler.core.records.site import Limit
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.attempts import Attempt
from phalanx_scheduler.model.formatting import format_watts, no_such
from phalanx_scheduler.model.jobs import Job
from phalanx_scheduler.model.nodes import Supply
from phalanx_scheduler.placement.pool_options import PoolOption

MARGIN = 1.1
CAPS_KEPT = 256
WATTS_MAX = 1e12
ROUNDING_WATTS = 0.01


def set_limit(state: State, event: PowerLimitSet) -> Refusal | None:
    where, watts, power = event.where, event.watts, state.power
    switches = {str(path[-1]) for path in state.fleet.known.domains if path}
    if str(where) not in switches and where not in power.commanded:
        return Refusal(RefusalCode.UNKNOWN, no_such("switch", str(where), sorted(switches)))
    if watts is None:
        power.commanded.pop(where, None)
    elif 0 <= watts <= WATTS_MAX:
        power.commanded[where] = watts
    else:
        return Refusal(RefusalCode.INVALID, f"a limit must be from 0 to {WATTS_MAX:g} W, not {watts:g}")
    state.outcome.power_limits[where] = watts
    said = "has its limit taken back" if watts is None else f"may draw {format_watts(watts)}"
    state.note("power-limit", f"{where} {said}")
    power.switches = None
    return None


def limits(state: State) -> dict[str, Limit]:
    power, domains = state.power, state.fleet.known.domains
    if power.switches != len(domains):
        found = {
            each.key: limit for path, each in domains.items() if path and (limit := _limit(state, path[-1]))
        }
        if found != power.limits:
            power.idle_caps.clear()
            state.fleet.changed = True
            state.fleet.touched.update(state.fleet.members)
        power.limits, power.switches, power.may_be_over = found, len(domains), True
    return power.limits


def device_watts(job: Job, option: PoolOption) -> float:
    return job.status.watts.get(option.shape.accelerator) or (
        option.pool.system.accelerator.watts if option.pool else 0.0
    )


def node_watts(job: Job, option: PoolOption) -> float:
    return device_watts(job, option) * option.shape.gpus_per_node


def caps(state: State, job: Job, option: PoolOption, more: dict[str, float] | None = None) -> dict[str, int]:
    """Return how many of the job's nodes fit below each switch that is short of power.

    `more` has the watts that count as booked below each switch, besides those on the meter.
    """
    return _caps(state, job, option, state.fleet.meter.booked, more or {})


def caps_on_free(
    state: State, job: Job, option: PoolOption, reservations: list[Reservation]
) -> dict[str, int]:
    """Return those of `caps` that bear on the nodes that have room now, which are usually few."""
    budgets, booked = limits(state), state.fleet.meter.booked
    if not (budgets and (each := node_watts(job, option))):
        return {}
    wanted, found, more = max(option.shape.nodes, job.most_nodes), {}, reserved(state, reservations)
    for domain, count in state.fleet.free.fit_index(option.shape).counts.items():
        if count and (limit := budgets.get(key := domain.key)):
            nodes = (limit.watts - booked[key] - more.get(key, 0.0) + ROUNDING_WATTS) / each
            if nodes < count and nodes < wanted:
                found[key] = int(nodes) if nodes > 0 else 0
    return found


def allows(state: State, job: Job, placement: PlacementNow, reservations: Reservations) -> bool:
    """Return whether the budgets allow the placement, even with the power of every reservation kept."""
    budgets, booked, each = limits(state), state.fleet.meter.booked, node_watts(job, placement.option)
    if reservations.watts is None:
        reservations.watts = reserved(state, reservations.in_order)
    return all(
        booked[key] + reservations.watts.get(key, 0.0) + watts <= budgets[key].watts + ROUNDING_WATTS
        for key, watts in below(state, [(node, each) for node in placement.proposal.nodes]).items()
        if key in budgets
    )


def caps_when_idle(state: State, job: Job, option: PoolOption) -> dict[str, int]:
    if not limits(state):
        return {}
    meter, known = state.fleet.meter, state.power.idle_caps
    if (
        key := (meter.idle_version, node_watts(job, option), max(option.shape.nodes, job.most_nodes))
    ) not in known:
        if len(known) >= CAPS_KEPT:
            known.clear()
        known[key] = _caps(state, job, option, meter.idle, {})
    return known[key]


def below(state: State, draws: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Sum the watts of some nodes by switch. `draws` is not read unless there is a budget."""
    sums = dict[str, float]()
    if not limits(state):
        return sums
    for node, watts in draws:
        for domain in state.fleet.known.chains[node]:
            sums[domain.key] = sums.get(domain.key, 0.0) + watts
    return sums


def reserved(state: State, reservations: Iterable[Reservation]) -> dict[str, float]:
    """Return the power kept for reservations, which small jobs elsewhere in a rack would otherwise use up."""
    draws = (
        (node, each.watts)
        for each in reservations
        if each.watts
        for node, at in each.nodes.items()
        if at <= state.now or each.purpose is not Purpose.WAITING
    )
    return below(state, draws)


class Headroom:
    """This books power on paper, one node at a time."""

    def __init__(self, state: State, taken: dict[str, float]) -> None:
        self._state, self._taken = state, taken

    def take(self, node: str, watts: float) -> bool:
        """Take this much power for the node, with its host's if it is off.

        Return whether there was enough.
        """
        fleet, budgets, taken = self._state.fleet, limits(self._state), self._taken
        if fleet.members[node].node.supply is Supply.OFF:
            watts += fleet.members[node].host_watts
        keys = [domain.key for domain in fleet.known.chains[node] if domain.key in budgets]
        if any(
            fleet.meter.booked[k] + taken.get(k, 0.0) + watts > budgets[k].watts + ROUNDING_WATTS
            for k in keys
        ):
            return False
        taken.update((key, taken.get(key, 0.0) + watts) for key in keys)
        return True


def freed_by(state: State, job_ids: Iterable[int]) -> dict[str, float]:
    """Return the watts that stopping these jobs would free below each switch, as negative numbers."""
    attempts = (state.attempts[each] for each in job_ids)
    return below(
        state,
        (
            (task.node, -each.booked_watts * len(task.devices))
            for each in attempts
            for task in each.tasks.values()
        ),
    )


def observe(state: State, attempt: Attempt, node: str, usage: Usage | None) -> None:
    """Adjust the power that is booked for an attempt to what its devices are seen to draw."""
    if not (usage and usage.power_watts and 0 < usage.power_watts < WATTS_MAX and attempt.started_at):
        return
    peak = attempt.peak_watts = max(attempt.peak_watts, usage.power_watts)
    wanted = max(peak, min(MARGIN * peak, state.fleet.members[node].device_watts))
    began_at = attempt.first_step_at or (math.inf if attempt.expects_steps else attempt.started_at)
    has_settled = state.now >= began_at + state.settings.queue.power_settle_s
    if peak > attempt.booked_watts or (has_settled and MARGIN * wanted < attempt.booked_watts):
        # Without rounding, each watt of a ramp would be a write.
        attempt.booked_watts = math.ceil(wanted / 5) * 5
        job = state.jobs[attempt.job_id]
        expected = job.status.watts.get(attempt.accelerator, state.fleet.members[node].device_watts)
        if has_settled or wanted > expected:
            job.status.watts[attempt.accelerator] = attempt.booked_watts
            state.save_job(job)
        state.save_attempt(attempt)
        for name in attempt.tasks:
            state.fleet.refresh(state.fleet.members[name])
        state.power.may_be_over = True
        state.fleet.changed |= bool(limits(state))


def _caps(
    state: State, job: Job, option: PoolOption, booked: dict[str, float], more: dict[str, float]
) -> dict[str, int]:
    budgets, domains = limits(state), state.fleet.known.by_key
    if not (budgets and (each := node_watts(job, option))):
        return {}
    wanted = max(option.shape.nodes, job.most_nodes)
    needed = wanted * each - ROUNDING_WATTS
    return {
        key: max(0, nodes)
        for key, limit in budgets.items()
        if (left := limit.watts - (booked[key] + more.get(key, 0.0))) < needed
        and (nodes := int((left + ROUNDING_WATTS) / each)) < domains[key].size
    }


def _limit(state: State, where: Switch) -> Limit | None:
    filed, facility = state.site.power_watts, state.facilities.get(where)
    heeds_facility = facility and not state.settings.health.observe_only
    said = {
        "file": filed.get(str(where), filed.get(where.level)),
        "facility": facility.power_limit_watts if facility and heeds_facility else None,
        "command": state.power.commanded.get(where),
    }
    return min((Limit(watts, source) for source, watts in said.items() if watts is not None), default=None)
