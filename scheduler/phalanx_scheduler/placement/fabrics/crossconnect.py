"""Pods of GPUs that are joined only by optical circuits.

A gang is placed as in any tree, and gets a circuit between each two pods that its rings or pipelines pass
between. It gets more where they would be full, but no larger a share of a pod's ports than of its nodes.
"""

import math
from collections import Counter
from collections.abc import Iterator

from phalanx_scheduler.cost.fabrics import CrossConnect
from phalanx_scheduler.cost.site import Pool
from phalanx_scheduler.model.errands import Circuit
from phalanx_scheduler.model.jobs import Shape
from phalanx_scheduler.placement import traffic
from phalanx_scheduler.placement.candidates import Candidates
from phalanx_scheduler.placement.capacity import Domain
from phalanx_scheduler.placement.fabrics.tree import Tree
from phalanx_scheduler.placement.proposals import Links, Network, Proposal, Request

_Pair = tuple[Domain, Domain]


class CrossConnected:
    rigid = True

    def __init__(self, pool: Pool, wiring: CrossConnect) -> None:
        self._tree, self._wiring = Tree(pool), wiring
        self._flows_per_port = wiring.port_gbps / (pool.system.nic_gbps * pool.system.per_node)

    def problem(self, shape: Shape) -> str | None:
        return self._tree.problem(shape)

    def ideal(self, shape: Shape) -> Links:
        return self._tree.ideal(shape)

    def propose(self, request: Request) -> Iterator[Proposal]:
        for candidates in self._narrowing(request):
            wired = (
                self._wire(each, request)
                for each in self._tree.propose(request._replace(candidates=candidates))
            )
            if first := next(filter(None, wired), None):
                yield first
                yield from filter(None, wired)
                return

    def _narrowing(self, request: Request) -> Iterator[Candidates]:
        """A ring through three pods or more needs two ports of each, and between two, one."""
        candidates = request.candidates
        yield candidates
        pods = [each for each in candidates.capacity.root.walk() if each.level == self._wiring.level]
        ports = {pod: len(self._free_ports(pod, request.network)) for pod in pods if candidates.count(pod)}
        two = sorted((pod for pod in ports if ports[pod]), key=candidates.count)[-2:]
        for kept in (two, [pod for pod in ports if ports[pod] >= 2]):
            if sum(map(candidates.count, kept)) >= candidates.shape.nodes:
                yield candidates.besides(
                    node for pod in ports if pod not in kept for node in candidates.nodes(pod)
                )

    def _wire(self, proposal: Proposal, request: Request) -> Proposal | None:
        chains, level = request.network.layout.chains, self._wiring.level
        pods = [
            next((each for each in chains[node] if each.level == level), chains[node][0])
            for node in proposal.nodes
        ]
        ring = Counter(traffic.ring_hops(pods, request.pattern))
        pipe = Counter(_pair(*hop) for hop in traffic.pipe_hops(pods, request.pattern))
        if not (ring or pipe):
            return proposal
        flows: dict[_Pair, int] = {}
        for hop, count in (*ring.items(), *pipe.items()):
            flows[_pair(*hop)] = max(flows.get(_pair(*hop), 0), count)
        free = {pod: self._free_ports(pod, request.network) for pod in dict.fromkeys(pods)}
        if (counts := self._share_out(flows, free, Counter(pods))) is None:
            return None

        def slowdown(sent: Counter[_Pair], least: float) -> float:
            return max(
                [least, *(count / counts[_pair(*hop)] / self._flows_per_port for hop, count in sent.items())]
            )

        links = proposal.links
        return proposal._replace(
            links=links._replace(
                ring_slowdown=slowdown(ring, links.ring_slowdown),
                pipe_slowdown=slowdown(pipe, links.pipe_slowdown),
            ),
            circuits=tuple(
                Circuit.between(free[one].pop(0), free[other].pop(0))
                for (one, other), count in counts.items()
                for _ in range(count)
            ),
            switching_s=self._wiring.switch_s,
        )

    def _share_out(
        self, flows: dict[_Pair, int], free: dict[Domain, list[str]], nodes: Counter[Domain]
    ) -> dict[_Pair, int] | None:
        counts, used = dict.fromkeys(flows, 1), Counter(pod for pair in flows for pod in pair)
        if any(used[pod] > len(free[pod]) for pod in used):
            return None
        most = {
            pod: min(len(free[pod]), math.ceil(self._wiring.ports * nodes[pod] / pod.size)) for pod in used
        }
        while full := [
            pair
            for pair in flows
            if flows[pair] > counts[pair] * self._flows_per_port
            and all(used[pod] < most[pod] for pod in pair)
        ]:
            pair = max(full, key=lambda each: flows[each] / counts[each])
            counts[pair] += 1
            used.update(pair)
        return counts

    def _free_ports(self, pod: Domain, network: Network) -> list[str]:
        name = "/".join(switch.name for switch in pod.path)
        ports = (f"{name}/{number}" for number in range(self._wiring.ports if pod.path else 0))
        return list(filter(network.is_free, ports))


def _pair(one: Domain, other: Domain) -> _Pair:
    return (one, other) if one.key < other.key else (other, one)
