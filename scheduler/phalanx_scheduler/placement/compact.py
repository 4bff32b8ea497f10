"""The most compact placement of a gang, in rank order.

Take the lowest switch that has enough nodes with room. Among equals, take the one that needs the fewest
of its children, then the one that keeps the most preferred nodes, then the fullest, so that whole nodes
and racks stay free for the jobs that need them. Below it, take the largest children whole and fit the
remainder into the smallest child that holds it. Ranks follow the tree, so that a ring crosses each
switch once.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from phalanx_scheduler.model.jobs import Shape
from phalanx_scheduler.placement.capacity import Candidates, Capacity, Domain


@dataclass(frozen=True, slots=True)
class NoRoom:
    most_nodes: int  # In one place that the shape allows.


@dataclass(frozen=True, slots=True)
class Preference:
    """Nodes to take, where that costs no compactness: those with room in `capacity`, and in `nodes`."""

    capacity: Capacity
    nodes: tuple[str, ...] | None = None


class _Option(NamedTuple):
    """Ordered from the best to the worst."""

    spread: tuple[int, ...]
    not_preferred: int
    free_gpus_on_nodes: int
    free_gpus_around: tuple[int, ...]
    nodes: list[str]


def place(
    capacity: Capacity, shape: Shape, *, without: Iterable[str] = (), prefer: Preference | None = None
) -> list[str] | NoRoom:
    """The nodes for a gang, in rank order."""
    searches = [_Search(capacity, variant, without, prefer) for variant in _by_accelerator(capacity, shape)]
    options = [option for search in searches for option in search.options()]
    if options:
        return min(options).nodes
    return NoRoom(max((search.most_nodes() for search in searches), default=0))


def _by_accelerator(capacity: Capacity, shape: Shape) -> list[Shape]:
    if shape.accelerator or not shape.gpus_per_node:
        return [shape]
    names = sorted({room.accelerator for room in capacity.root.rooms if room.total.gpus})
    return [replace(shape, accelerator=name) for name in names]  # A gang never mixes accelerators.


class _Search:
    def __init__(self, capacity: Capacity, shape: Shape, without: Iterable[str], prefer: Preference | None):
        self.capacity = capacity
        self.shape = shape
        self.candidates = Candidates(capacity, shape, without=without)
        self.preferred = Candidates(prefer.capacity, shape, prefer.nodes, without) if prefer else None

    def options(self) -> Iterator[_Option]:
        for domain in self._lowest(self.capacity.root, allowed=not self.shape.within):
            nodes = self._fill(domain, self.shape.nodes)
            chains = [self.capacity.chain(node) for node in nodes]
            yield _Option(
                spread=_spread(chains),
                not_preferred=sum(not self._is_preferred(node) for node in nodes),
                free_gpus_on_nodes=sum(c[-1].nodes[n].free.gpus for n, c in zip(nodes, chains, strict=True)),
                free_gpus_around=tuple(
                    above.free_gpus for above in reversed(chains[0][: len(domain.path) + 1])
                ),
                nodes=nodes,
            )

    def most_nodes(self) -> int:
        root, level = self.capacity.root, self.shape.within
        domains = [d for d in root.walk() if d.path and d.path[-1].level == level] if level else [root]
        return max(map(self.candidates.count, domains), default=0)

    def _lowest(self, domain: Domain, allowed: bool) -> list[Domain]:
        """The switches here that hold the gang while none of their children does."""
        if self.candidates.count(domain) < self.shape.nodes:
            return []
        allowed = allowed or (bool(domain.path) and domain.path[-1].level == self.shape.within)
        below = [found for child in domain.children.values() for found in self._lowest(child, allowed)]
        holds_alone = sum(node in self.candidates for node in domain.nodes) >= self.shape.nodes
        return [*below, domain] if allowed and (holds_alone or not below) else below

    def _fill(self, domain: Domain, wanted: int) -> list[str]:
        attached = [node for node in domain.nodes if node in self.candidates]
        attached.sort(key=lambda node: (not self._is_preferred(node), domain.nodes[node], node))
        nodes = sorted(attached[:wanted])
        wanted -= len(nodes)
        sizes = {
            path: size for path, child in domain.children.items() if (size := self.candidates.count(child))
        }
        liked = {path: self.preferred.under(path) if self.preferred else 0 for path in sizes}
        shares = {}
        while wanted:
            path = min(sizes, key=lambda p: (-min(sizes[p], wanted), -min(liked[p], wanted), sizes[p], p))
            shares[path] = min(sizes.pop(path), wanted)
            wanted -= shares[path]
        for path in sorted(shares):
            nodes += self._fill(domain.children[path], shares[path])
        return nodes

    def _is_preferred(self, node: str) -> bool:
        return self.preferred is not None and node in self.preferred


def _spread(chains: list[list[Domain]]) -> tuple[int, ...]:
    """How many levels the gang spans, then how many switches it uses on each, from the top down."""
    depth = max(map(len, chains))
    used = [len({id(chain[min(level, len(chain) - 1)]) for chain in chains}) for level in range(depth)]
    crossed = [switches for switches in used if switches > 1]
    return (len(crossed), *crossed)
