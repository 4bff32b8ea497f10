"""The agents, as Prometheus's HTTP service discovery wants them."""

from phalanx_scheduler.core.state import State


def targets(state: State) -> list[dict[str, object]]:
    """A lost node stays, so that Prometheus shows it as down. One that its pool has turned off does not."""
    return [
        {"targets": [member.node.agent.metrics_address], "labels": {"node": name}}
        for name, member in state.fleet.members.items()
        if member.node.agent.metrics_address and name not in state.fleet.off
    ]
