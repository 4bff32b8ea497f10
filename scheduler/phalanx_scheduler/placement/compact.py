"""This module finds the most compact placements of a gang in a tree of switches.

Take the lowest switch that has enough nodes with room. Among equals, take the one that needs the fewest of
its children, then the one that keeps the most preferred nodes, then the fullest, so that whole nodes and
racks stay free for the jobs that need them. Below it, take the largest children whole and fit the remainder
into the smallest child that holds it. Ranks follow the tree, so that a ring crosses each switch once.
"""

import bisect
import heapq
import itertools
import operator
from collections.abc import Callable

from phalanx_scheduler.placement.candidates import Candidates
from phalanx_scheduler.placement.capacity import Domain, NodeResources

SHORTLIST = 3
_FULLNESS = operator.attrgetter("free_gpus", "key")

Penalty = Callable[[Domain], float]


class Search:
    def __init__(self, candidates: Candidates, prefer: tuple[str, ...] = (), grain: int = 1) -> None:
        """The search takes a multiple of `grain` nodes from each lowest switch."""
        self._candidates, self._shape, self._grain = candidates, candidates.shape, grain
        self._root, self._chains = candidates.capacity.root, candidates.capacity.chains
        self._preferred = [node for node in prefer if node in candidates]
        self._preferred_set = set(self._preferred)
        self._preferred_counts: dict[Domain, int] = {}
        for node in self._preferred:
            for domain in self._chains[node]:
                self._preferred_counts[domain] = self._preferred_counts.get(domain, 0) + 1
        self._sizes: dict[Domain, int] = {}

    def best(self) -> list[tuple[Domain, list[str]]]:
        """Return a few placements, the best first, each with the switch that it is under."""
        if self.size(self._root) < self._shape.nodes:
            return []
        if self._shape.nodes == 1 and not self._shape.within:
            return [(self._chains[node][-1], [node]) for node in self._one_node()]
        found = [(domain, self.fill(domain, self._shape.nodes)) for domain in self._leaves() or self._above()]
        return sorted(found, key=self._sort_key) if len(found) > 1 else found

    def most_nodes(self) -> int:
        """Return the most nodes that there are in one place that the shape allows."""
        return max(map(self.size, self._candidates.allowed()), default=0)

    def size(self, domain: Domain) -> int:
        count, grain = self._candidates.count(domain), self._grain
        if grain == 1 or not domain.children or count < grain:
            return count - count % grain
        if domain not in self._sizes:
            below = len(self._candidates.attached(domain)) + sum(self._sizes_below(domain))
            self._sizes[domain] = min(count, below) // grain * grain
        return self._sizes[domain]

    def _sizes_below(self, domain: Domain) -> list[int]:
        children, grain = domain.children, self._grain
        counts = self._candidates.counts(children)
        if grain == 1:
            return list(counts)
        return [
            self.size(child) if child.children else count - count % grain
            for child, count in zip(children, counts, strict=True)
        ]

    def holders(self) -> list[Domain]:
        """Return the switches above the lowest that can hold the gang, and under which it may go."""
        found, left = [], [self._root]
        for domain in left:
            if domain.children and self.size(domain) >= self._shape.nodes:
                if self._is_allowed(domain):
                    found.append(domain)
                left += [child for child in domain.children if child.children]
        return found

    def fill(self, domain: Domain, wanted: int, penalty: Penalty | None = None, unit: int = 1) -> list[str]:
        """Choose `wanted` nodes below a switch, in multiples of `unit` from each child where possible.

        A child's `penalty` counts before compactness.
        """
        nodes = self._candidates.attached(domain)
        most = min(wanted, len(nodes) - len(nodes) % self._grain)
        if most < len(nodes):
            nodes.sort(key=lambda node: (node not in self._preferred_set, domain.nodes[node], node))
        nodes = sorted(nodes[:most])
        if wanted > most:
            shares = self._share_out(domain, wanted - most, penalty, unit)
            for child in sorted(shares, key=lambda each: each.key):
                nodes += self.fill(child, shares[child], penalty, unit)
        return nodes

    def evenly(self, domain: Domain) -> list[str]:
        """Take nodes from the fewest lowest switches, with the smallest part as large as can be.

        The list is empty if that fails.
        """
        sizes, above = dict[Domain, int](), [domain]
        for each in above:
            above += [child for child in each.children if child.children]
            sizes.update(zip(each.children, self._sizes_below(each), strict=True))
        leaves = sorted((each for each in sizes if not each.children), key=sizes.__getitem__, reverse=True)
        totals = list(itertools.accumulate(map(sizes.__getitem__, leaves)))
        left, shares = self._shape.nodes, dict[Domain, int]()
        for others in reversed(range(min(len(leaves), bisect.bisect_left(totals, left) + 1))):
            share = left // self._grain // (others + 1) * self._grain
            shares[leaves[others]] = share = min(share, sizes[leaves[others]])
            left -= share
        nodes = [
            node
            for leaf in sorted(shares, key=lambda each: each.key)
            for node in self.fill(leaf, shares[leaf])
        ]
        return nodes if not left and self._candidates.keep_to_caps(nodes) else []

    def _share_out(
        self, domain: Domain, wanted: int, penalty: Penalty | None, unit: int
    ) -> dict[Domain, int]:
        preferred, shares, below = self._preferred_counts, {}, self._sizes_below(domain)
        if unit > 1 and sum(whole := [size - size % unit for size in below]) >= wanted:
            below = whole
        sizes = {child: size for child, size in zip(domain.children, below, strict=True) if size}
        penalties = {child: penalty(child) if penalty else 0 for child in sizes}
        left = sorted(sizes, key=lambda each: (-penalties[each], sizes[each], preferred.get(each, 0)))
        while sizes[left[-1]] < wanted:
            child = left.pop()
            shares[child], wanted = sizes[child], wanted - sizes[child]
        last = min(
            (child for child in left if sizes[child] >= wanted),
            key=lambda each: (penalties[each], -min(preferred.get(each, 0), wanted), sizes[each], each.key),
        )
        return shares | {last: wanted}

    def _one_node(self) -> list[str]:
        kept = [node for node in self._preferred if self._is_open(self._chains[node][-1])]
        if kept:
            return [min(kept, key=lambda node: (self._chains[node][-1].nodes[node], node))]
        for resources in sorted(self._root.counts_by_resources):
            if resources.fits(self._shape) and (node := self._with_room(self._root, resources)):
                return [node]
        return []

    def _with_room(self, domain: Domain, resources: NodeResources) -> str | None:
        """Find a node with these resources, under the fullest switch that has one."""
        candidates = self._candidates
        if here := [node for node, has in domain.nodes.items() if has == resources and node in candidates]:
            return min(here)
        # In a busy cluster few switches have any candidate, so only those are sorted.
        with_any = itertools.compress(domain.children, candidates.counts(domain.children))
        for child in sorted(with_any, key=_FULLNESS):
            if resources in child.counts_by_resources and (node := self._with_room(child, resources)):
                return node
        return None

    def _leaves(self) -> list[Domain]:
        """Return the fullest lowest switches that hold the gang, and the one with most preferred nodes."""
        wanted, found = self._shape.nodes, list[Domain]()
        for equals in self._candidates.leaves(wanted):
            equals.sort(key=lambda each: (each.free_gpus, (each.parent or each).free_gpus, each.key))
            found += itertools.islice(filter(self._is_open, equals), SHORTLIST - len(found))
            if len(found) == SHORTLIST:
                break
        preferred = [each for each in self._preferred_counts if not each.children and self._is_open(each)]
        return (
            list(dict.fromkeys([*found, max(preferred, key=self._preferred_counts.__getitem__)]))
            if preferred
            else found
        )

    def _above(self) -> list[Domain]:
        holders = self.holders()
        parents = {each.parent for each in holders}
        lowest = [
            each
            for each in holders
            if each not in parents or len(self._candidates.attached(each)) >= self._shape.nodes
        ]
        if len(lowest) <= SHORTLIST:
            return lowest
        return heapq.nsmallest(
            SHORTLIST,
            lowest,
            key=lambda each: (
                -len(each.path),
                self._children_needed(each),
                -self._preferred_counts.get(each, 0),
                each.free_gpus,
                each.key,
            ),
        )

    def _children_needed(self, domain: Domain) -> int:
        left, needed = self._shape.nodes, 0
        for size in sorted(self._sizes_below(domain), reverse=True):
            if left <= 0:
                break
            left, needed = left - size, needed + 1
        return needed

    def _is_allowed(self, domain: Domain) -> bool:
        return not self._shape.within or any(switch.level == self._shape.within for switch in domain.path)

    def _is_open(self, domain: Domain) -> bool:
        """Return whether the gang may go under this switch, given the caps on those above it."""
        above: Domain | None = domain
        while above and self._candidates.count(above) >= self._shape.nodes:
            above = above.parent
        return above is None and self._is_allowed(domain)

    def _sort_key(self, option: tuple[Domain, list[str]]) -> tuple[object, ...]:
        domain, nodes = option
        chains = [self._chains[node] for node in nodes]
        return (
            _spread(chains),
            -len(self._preferred_set.intersection(nodes)),
            sum(chain[-1].nodes[node].free.gpus for node, chain in zip(nodes, chains, strict=True)),
            [above.free_gpus for above in reversed(chains[0][: len(domain.path) + 1])],
            nodes,
        )


def _spread(chains: list[list[Domain]]) -> tuple[int, ...]:
    """Return how many levels the gang spans, then how many switches it uses on each, from the top."""
    chains = list({chain[-1]: chain for chain in chains}.values())
    depth = max(map(len, chains))
    used = [len({chain[min(level, len(chain) - 1)] for chain in chains}) for level in range(depth)]
    crossed = [switches for switches in used if switches > 1]
    return (len(crossed), *crossed)
