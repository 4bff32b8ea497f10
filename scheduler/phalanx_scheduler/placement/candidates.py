"""Candidates are the nodes that could each take one task of a shape, counted by switch.

They are valid only until the capacity changes.
"""

import heapq
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, repeat

from phalanx_scheduler.model.jobs import Shape
from phalanx_scheduler.model.topology import Path
from phalanx_scheduler.placement.capacity import Capacity, Domain, FitIndex, bits

_NOBODY: set[str] = set()


class Candidates:
    def __init__(
        self,
        capacity: Capacity,
        shape: Shape,
        *,
        among: Iterable[str] | None = None,
        without: Collection[str] = (),
        caps: Mapping[str, int] | None = None,
    ) -> None:
        """`caps` has the most nodes that may be taken below some switches, by their keys."""
        self.capacity, self.shape = capacity, shape
        self._fit_index = capacity.fit_index(shape)
        if among is not None or shape.nodelist:
            named = self._fit_index.nodes.intersection(shape.nodelist if among is None else among)
            named = named & shape.nodelist if shape.nodelist else named
            self._fit_index = FitIndex(named, self._by_switch(sorted(named)))
        nodes = self._fit_index.nodes
        self._without = nodes.intersection(without) if without else _NOBODY
        if shape.exclude:
            self._without = self._without | nodes.intersection(shape.exclude)
        self._caps: dict[Domain, int] = {}
        # Many instances are made only for their total, so the counts by switch are computed on demand.
        self._counted = None if self._without else self._fit_index.counts
        self._lessened: set[Domain] = set()  # These switches have been counted lower than in the fit index.
        if caps:
            self._cap(caps)

    @property
    def _counts(self) -> dict[Domain, int]:
        if self._counted is None:
            self._counted = self._uncapped()
        return self._counted

    def _uncapped(self) -> dict[Domain, int]:
        counts, less = self._fit_index.counts.copy(), self._by_switch(self._without)
        for domain, count in less.items():
            counts[domain] -= count
        self._lessened.update(less)
        return counts

    def excluding(self, switches: Iterable[Domain]) -> "Candidates":
        other = Candidates(self.capacity, self.shape)
        other._fit_index, other._without = self._fit_index, self._without
        other._cap({each.key: most for each, most in self._caps.items()} | {each.key: 0 for each in switches})
        return other

    def _cap(self, caps: Mapping[str, int]) -> None:
        """Apply caps on the number of nodes below switches. Only those that bind are kept."""
        counts, by_key, binding = self._uncapped(), self.capacity.by_key, dict[Domain, int]()
        for key in sorted(caps, key=len, reverse=True):  # The lowest switches come first.
            domain, most = by_key.get(key), caps[key]
            if domain and (excess := counts.get(domain, 0) - most) > 0:
                binding[domain] = most
                while domain:
                    counts[domain] -= excess
                    domain = domain.parent
        self._counted, self._caps = counts, binding
        self._lessened.update(binding)

    def __contains__(self, node: str) -> bool:
        return node in self._fit_index.nodes and node not in self._without

    @property
    def total(self) -> int:
        return (
            self.count(self.capacity.root) if self._caps else len(self._fit_index.nodes) - len(self._without)
        )

    def count(self, domain: Domain) -> int:
        return self._counts.get(domain, 0)

    def counts(self, domains: list[Domain]) -> Iterator[int]:
        return map(self._counts.get, domains, repeat(0))

    def under(self, path: Path) -> int:
        domain = self.capacity.domains.get(path)
        return self.count(domain) if domain else 0

    def attached(self, domain: Domain) -> list[str]:
        nodes, without = self._fit_index.nodes, self._without
        return [node for node in domain.nodes if node in nodes and node not in without]

    def nodes(self, domain: Domain) -> Iterator[str]:
        """Yield the candidates below a switch, in the tree's order."""
        if self.count(domain):
            yield from self.attached(domain)
            for child in domain.children:
                yield from self.nodes(child)

    def first(self, domain: Domain) -> list[str]:
        """Return as many candidates as the shape needs, in order of name."""
        return heapq.nsmallest(self.shape.nodes, self.names(domain))

    def names(self, domain: Domain) -> set[str]:
        """Return the candidates below a switch. The caller must not change the set."""
        if domain.parent or self._caps:
            return set(self.nodes(domain))
        return self._fit_index.nodes - self._without if self._without else self._fit_index.nodes

    def bits(self, domain: Domain, places: Mapping[str, int]) -> int:
        """Return the candidates below a switch as a bit mask, with each node's bit at its place."""
        if domain.parent:
            return bits(self.nodes(domain), places)
        counts = self._counts
        shut = (each for top in self._lessened if not counts[top] for each in top.walk())
        return self._fit_index.bits(places) & ~bits(
            self._without.union(*(each.nodes for each in shut)), places
        )

    def leaves(self, at_least: int) -> Iterator[list[Domain]]:
        """Yield the lowest switches with enough candidates, in groups of one count, fewest first."""
        counts, lessened = self._counts, dict[int, list[Domain]]()
        for domain in self._lessened:
            if (count := counts[domain]) >= at_least and not domain.children:
                lessened.setdefault(count, []).append(domain)
        for count in sorted(self._fit_index.leaves.keys() | lessened.keys()):
            if count >= at_least:
                whole = [each for each in self._fit_index.leaves.get(count, ()) if each not in self._lessened]
                yield whole + lessened.get(count, [])

    def allowed(self) -> list[Domain]:
        """Return the switches under any one of which the shape may go."""
        found, left = [], [self.capacity.root]
        for domain in left:
            if domain.level == self.shape.within:
                found.append(domain)
            else:
                left += domain.children
        return found

    def keep_to_caps(self, nodes: list[str]) -> bool:
        taken = self._by_switch(nodes) if self._caps else {}
        return all(count <= self._caps.get(domain, count) for domain, count in taken.items())

    def _by_switch(self, nodes: Iterable[str]) -> dict[Domain, int]:
        return dict(Counter(chain.from_iterable(map(self.capacity.chains.__getitem__, nodes))))
