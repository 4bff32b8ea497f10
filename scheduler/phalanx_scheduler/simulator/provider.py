"""What the core asks of the site: pools that grow and shrink, and optical circuits. Nothing here fails."""

from phalanx_scheduler.core.cluster import Cluster
from phalanx_scheduler.core.events import CircuitsReported, ErrandEnded
from phalanx_scheduler.core.outcome import Outcome
from phalanx_scheduler.core.site import circuits
from phalanx_scheduler.model.errands import Circuit
from phalanx_scheduler.simulator.clock import Clock
from phalanx_scheduler.simulator.nodes import Nodes


class Provider:
    def __init__(self, cluster: Cluster, clock: Clock, nodes: Nodes) -> None:
        self._cluster, self._clock, self._nodes = cluster, clock, nodes

    def serve(self, outcome: Outcome) -> None:
        state, now = self._cluster.state, self._clock.now
        for errand in outcome.errands:
            order = state.pools.orders[errand.key]
            pool = state.site.pool(order.pool, "")
            assert pool is not None and pool.growth is not None
            self._clock.at(now + pool.growth.boot_s * order.grows, self._supply, errand.key)
        for attempt in outcome.attempts.values() if outcome.circuits_changed else ():
            if attempt.awaits_circuits and attempt.quote and attempt.ended_at is None:
                self._clock.at(now + attempt.quote.switching_s, self._switch, attempt.circuits)

    def _supply(self, key: str) -> None:
        order = self._cluster.state.pools.orders[key]
        for node in map(self._nodes.by_name.__getitem__, order.nodes):
            if order.grows:
                node.is_wanted = True
                self._nodes.boot(node)
            else:
                self._nodes.shut_down(node)
        self._cluster.handle(ErrandEnded(key), self._clock.now)

    def _switch(self, made: tuple[Circuit, ...]) -> None:
        state = self._cluster.state
        standing = circuits.wanted(state) & state.made_circuits.union(made)
        self._cluster.handle(CircuitsReported(standing), self._clock.now)
