"""The agents, as Prometheus's HTTP service discovery wants them."""

from phalanx import home
from phalanx.errors import InputError
from phalanx_scheduler.core.fleet import Member
from phalanx_scheduler.core.state import State


def targets(state: State) -> list[dict[str, object]]:
    """A lost node stays, so that Prometheus shows it as down. One that its pool has turned off does not."""
    return [
        {
            "targets": [member.node.agent.metrics_address],
            "labels": {"node": name, "switch": "/".join(map(str, member.node.inventory.path))},
        }
        for name, member in state.fleet.members.items()
        if name not in state.fleet.off and _can_be_scraped(member)
    ]


def _can_be_scraped(member: Member) -> bool:
    """Another host's loopback would be taken for Prometheus's own."""
    address, own = member.node.agent.metrics_address, member.node.inventory.address
    try:
        home.split_address(address)
        return not home.is_loopback(address) or home.is_loopback(f"[{own}]:0" if ":" in own else f"{own}:0")
    except InputError:
        return False
