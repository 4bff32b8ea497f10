"""The nodes that could each take one task of a shape, counted by switch. Good until the capacity changes."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain

from phalanx_scheduler.model.jobs import Shape
from phalanx_scheduler.model.topology import Path
from phalanx_scheduler.placement.capacity import Capacity, Domain, Tally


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
        self.capacity, self.shape, self._caps = capacity, shape, caps or {}
        self._tally = capacity.tally(shape)
        if among is not None or shape.nodelist:
            named = self._tally.nodes.intersection(shape.nodelist if among is None else among)
            named = named & shape.nodelist if shape.nodelist else named
            self._tally = Tally(named, self._by_switch(sorted(named)))
        nodes = self._tally.nodes
        self._without = nodes.intersection(without) | nodes.intersection(shape.exclude)
        self._less = self._by_switch(self._without) if self._without else {}
        for key in sorted(self._caps, key=len, reverse=True):  # From the bottom up.
            domain = capacity.by_key.get(key)
            excess = self.count(domain) - self._caps[key] if domain else 0
            while domain and excess > 0:
                self._less[domain] = self._less.get(domain, 0) + excess
                domain = domain.parent

    def __contains__(self, node: str) -> bool:
        return node in self._tally.nodes and node not in self._without

    @property
    def total(self) -> int:
        return self.count(self.capacity.root)

    def count(self, domain: Domain) -> int:
        return self._tally.counts.get(domain, 0) - self._less.get(domain, 0)

    def under(self, path: Path) -> int:
        domain = self.capacity.domains.get(path)
        return self.count(domain) if domain else 0

    def attached(self, domain: Domain) -> list[str]:
        nodes, without = self._tally.nodes, self._without
        return [node for node in domain.nodes if node in nodes and node not in without]

    def nodes(self, domain: Domain) -> Iterator[str]:
        """In the tree's order."""
        if self.count(domain):
            yield from self.attached(domain)
            for child in domain.children:
                yield from self.nodes(child)

    def names(self, domain: Domain) -> set[str]:
        """Not to be changed."""
        if domain.parent or self._caps:
            return set(self.nodes(domain))
        return self._tally.nodes - self._without if self._without else self._tally.nodes

    def leaves(self, at_least: int) -> Iterator[list[Domain]]:
        """The lowest switches that have so many, in groups of one count, from the fewest up."""
        lessened: dict[int, list[Domain]] = {}
        for domain in self._less:
            if not domain.children:
                lessened.setdefault(self.count(domain), []).append(domain)
        for count in sorted(self._tally.leaves.keys() | lessened.keys()):
            if count >= at_least:
                whole = [each for each in self._tally.leaves.get(count, ()) if each not in self._less]
                yield whole + lessened.get(count, [])

    def allowed(self) -> list[Domain]:
        """The switches under any one of which the shape may go."""
        found, left = [], [self.capacity.root]
        for domain in left:
            if domain.level == self.shape.within:
                found.append(domain)
            else:
                left += domain.children
        return found

    def keep_to_caps(self, nodes: list[str]) -> bool:
        taken = self._by_switch(nodes) if self._caps else {}
        return all(count <= self._caps.get(domain.key, count) for domain, count in taken.items())

    def besides(self, nodes: Iterable[str]) -> "Candidates":
        left = self.names(self.capacity.root).difference(nodes)
        return Candidates(self.capacity, self.shape, among=left, caps=self._caps)

    def _by_switch(self, nodes: Iterable[str]) -> dict[Domain, int]:
        return dict(Counter(chain.from_iterable(map(self.capacity.chains.__getitem__, nodes))))
