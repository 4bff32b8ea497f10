"""This module acts on the facility's reports about a rack or a pod: a leak, its coolant, its power limit."""

from dataclasses import replace

from phalanx_proto.protocol import Switch
from phalanx_scheduler.core.events import FacilityReported
from phalanx_scheduler.core.lifecycle import holds
from phalanx_scheduler.core.records.fleet import Member
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.nodes import Facility, Hold, Leave, Owner

COOLER_BY_CELSIUS = 3.0  # The coolant must be this far below the limit before the hold is lifted.
EMPTY_SWITCHES_MAX = 10_000  # At most this many switches are remembered that have no nodes yet.


def on_report(state: State, event: FacilityReported) -> None:
    where, before = event.where, state.facilities.get(event.where, Facility())
    said = {name: value for name in Facility.__slots__ if (value := getattr(event, name)) is not None}
    after = replace(before, **said)
    if after == before:
        return
    if before == Facility() and len(state.facilities) > EMPTY_SWITCHES_MAX and not _nodes_below(state, where):
        return
    state.facilities[where] = after
    if bool(after.leak) != bool(before.leak):
        state.note("facility-leak", f"{where} {'leaks' if after.leak else 'is dry again'}")
    if after.power_limit_watts != before.power_limit_watts:
        state.note("facility-power", f"{where} may draw {after.power_limit_watts:,.0f} W")
        state.power.switches = None
    if (after.leak, _too_warm(state, after)) != (before.leak, _too_warm(state, before)):
        for name in _nodes_below(state, where):
            apply(state, state.fleet.members[name])


def apply(state: State, member: Member) -> None:
    """Place or lift the node's facility holds. Holds outlive a restart, so only a new report lifts one."""
    known = {str(s): state.facilities[s] for s in member.node.inventory.path if s in state.facilities}
    leaks = {where: facility.leak for where, facility in known.items()}
    warm = {where: _too_warm(state, facility) for where, facility in known.items()}
    for owner, verdicts in ((Owner.LEAK, leaks), (Owner.COOLANT, warm)):
        hold = member.node.holds.get(owner) or member.suppressed_holds.get(owner)
        where = next((where for where, is_amiss in verdicts.items() if is_amiss), None)
        if where and owner is Owner.LEAK:
            holds.impose(
                state, member, owner, Hold(f"{where} leaks", state.now, Leave.NOW, state.now, subject=where)
            )
        elif where:
            reason = f"the coolant of {where} is over {state.settings.health.coolant_celsius:g} C"
            holds.impose(state, member, owner, Hold(reason, state.now, Leave.SAFELY, subject=where))
        elif hold and (
            verdicts.get(hold.subject) is False or hold.subject not in map(str, member.node.inventory.path)
        ):
            holds.lift(state, member, owner)


def _too_warm(state: State, facility: Facility) -> bool | None:
    """Say whether the coolant is too warm, or return None if that is unknown or too close to call."""
    celsius, limit = facility.coolant_celsius, state.settings.health.coolant_celsius
    return None if celsius is None or limit - COOLER_BY_CELSIUS < celsius <= limit else celsius > limit


def _nodes_below(state: State, where: Switch) -> list[str]:
    domains = (domain for path, domain in state.fleet.known.domains.items() if path[-1:] == (where,))
    return [name for domain in domains for below in domain.walk() for name in below.nodes]
