"""A tree of packet switches, whose lowest may be scale-up domains, as NVL72 racks are.

The most compact placements come first. Where the network could slow the job, others follow: under quieter
switches, with whole stages or whole pipelines under each lowest switch, in equal parts, and in both rank
orders.
"""

import itertools
import math
from collections.abc import Iterator

from phalanx_scheduler.cost.divisors import divisors
from phalanx_scheduler.cost.hardware import Fabric
from phalanx_scheduler.cost.site import Pool
from phalanx_scheduler.model.jobs import Shape
from phalanx_scheduler.placement import traffic
from phalanx_scheduler.placement.capacity import Domain
from phalanx_scheduler.placement.compact import Search
from phalanx_scheduler.placement.proposals import Links, Proposal, Request

GRAINS_TRIED = 3


class Tree:
    rigid = False

    def __init__(self, pool: Pool | None) -> None:
        self._uplinks = (
            traffic.Uplinks(dict(pool.uplinks), pool.system.oversubscription) if pool else traffic.Uplinks({})
        )
        self._domain_nodes = max(1, pool.system.domain // pool.system.per_node) if pool else 1
        # TPUs that no cluster file lays out are taken to be a slice already.
        self._is_one_domain = pool is not None and pool.system.accelerator.fabric in (
            Fabric.TORUS_2D,
            Fabric.TORUS_3D,
        )

    def problem(self, shape: Shape) -> str | None:
        return "it is no torus, so it has no slices" if shape.slice else None

    def ideal(self, shape: Shape) -> Links:
        return Links(min(shape.nodes, self._domain_nodes))

    def propose(self, request: Request) -> Iterator[Proposal]:
        seen, pattern = set[tuple[str, ...]](), request.pattern
        shape = request.candidates.shape
        may_turn = 1 < pattern.stages < shape.nodes // pattern.stride and pattern.stride % shape.segment == 0
        for nodes in self._sets(request):
            for ordered in [nodes, traffic.pipelines_together(nodes, pattern)] if may_turn else [nodes]:
                if (key := tuple(ordered)) not in seen:
                    seen.add(key)
                    yield self.weigh(ordered, request)

    def weigh(self, nodes: list[str], request: Request) -> Proposal:
        chains = request.network.layout.chains
        leaves, domain_nodes = [chains[node][-1] for node in nodes], min(len(nodes), self._domain_nodes)
        if domain_nodes > 1 and not self._is_one_domain:
            domain_nodes = min(domain_nodes, *(len(list(run)) for _, run in itertools.groupby(leaves)))
        sent = traffic.weigh(nodes, request.pattern, self._uplinks, request.network)
        links = Links(domain_nodes, 1.0, sent.ring_slowdown, sent.pipe_slowdown)
        return Proposal(nodes, _where(set(leaves)), links, sent.flows)

    def _sets(self, request: Request) -> Iterator[list[str]]:
        candidates, shape = request.candidates, request.candidates.shape
        search = Search(candidates, request.prefer, shape.segment)
        compact = search.best()
        yield from (nodes for _, nodes in compact)
        if not (compact and compact[0][0].children and (self._uplinks.are_scarce or self._domain_nodes > 1)):
            return

        def crowding(domain: Domain) -> float:
            there = request.network.layout.by_key[domain.key]
            return self._uplinks.slowdown(there, 1 + request.network.flows.get(domain.key, 0.0))

        tops = [domain for domain, _ in compact[:2]]
        tops += sorted(set(search.holders()).difference(tops), key=lambda each: (len(each.path), each.key))[
            :1
        ]
        grains = [Search(candidates, request.prefer, grain) for grain in self._grains(request)]
        for top in tops:
            able = (each for each in grains if each.size(top) >= shape.nodes)
            for each in (search, *itertools.islice(able, GRAINS_TRIED)):
                yield each.fill(top, shape.nodes, crowding if self._uplinks.are_scarce else None)

    def _grains(self, request: Request) -> list[int]:
        shape, pattern = request.candidates.shape, request.pattern
        grains = {shape.nodes // pattern.stages, pattern.stages * pattern.stride, pattern.stride}
        grains.update(each for each in divisors(shape.nodes) if each <= self._domain_nodes)
        grains = {math.lcm(each, shape.segment) for each in grains}
        fitting = (each for each in grains if shape.segment < each < shape.nodes and shape.nodes % each == 0)
        return sorted(fitting, reverse=True)


def _where(leaves: set[Domain]) -> str:
    """Such as "rack r1", or "3 racks of pod p1"."""
    first = min(leaves, key=lambda each: each.key)
    if len(leaves) == 1:
        return str(first.path[-1]) if first.path else ""
    above = first
    while above.parent and not all(f"{leaf.key}/".startswith(f"{above.key}/") for leaf in leaves):
        above = above.parent
    level = first.level or "switch"
    plural = level + ("es" if level.endswith(("s", "ch")) else "s")
    return f"{len(leaves):,} {plural}" + (f" of {above.path[-1]}" if above.path else "")
