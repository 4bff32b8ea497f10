"""This module counts the nodes' free resources up the topology tree.

The simple way to learn how many nodes of a rack could take a job is to ask each node. But nodes are much
alike: with default shares, 8-GPU nodes of one type have only nine different amounts of free resources. So
each switch counts the nodes below it by their `NodeResources`, and a change to a node costs one step per
level. Tasks are much alike too. For each size that is asked about, a `FitIndex` keeps the answer for every
switch, and catches up with the changes when it is next used.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from phalanx_proto.protocol import Inventory
from phalanx_scheduler.model.jobs import Shape
from phalanx_scheduler.model.topology import Path
from phalanx_scheduler.placement.devices import TPU_PARTS, is_tpu_host

FIT_INDEXES_MAX = 64
CHANGES_KEPT = 4096  # A fit index that is further behind is cheaper to make anew.
# A job that states no CPUs or memory can do without this part of its accelerators' share of them. Otherwise
# one small job with no accelerator would close its node to every job that wants all the accelerators.
CPU_JOB_SHARE = 0.25


class Resources(NamedTuple):
    gpus: int
    cpus: int
    memory_bytes: int

    def share_taken_by(self, task: "Resources") -> float:
        """Return the task's share of these CPUs or of this memory, whichever is larger."""
        return max(task.cpus / max(1, self.cpus), task.memory_bytes / max(1, self.memory_bytes))

    def gpus_displaced_by(self, task: "Resources") -> int:
        """Return the task's accelerators, or as many as its CPUs or memory are the share of, if more."""
        if self.cpus < self.gpus:  # Every task takes a CPU, which here is more than an accelerator's share.
            task = task._replace(cpus=0)
        return max(task.gpus, int(self.gpus * self.share_taken_by(task)))


ANY_WIDTH = 1 << 30


class NodeResources(NamedTuple):
    """These are one node's free and total resources. They sort from the fullest node to the emptiest."""

    free: Resources
    total: Resources
    accelerator: str
    pool: str = ""
    widest: int = ANY_WIDTH  # One task can get at most this many accelerators, where only some sets will do.

    @classmethod
    def whole(cls, inventory: Inventory, pool: str = "") -> "NodeResources":
        return cls.of(inventory, pool, len(inventory.devices), inventory.cpus, inventory.memory_bytes)

    @staticmethod
    def of(node: Inventory, pool: str, gpus: int, cpus: int, memory_bytes: int) -> "NodeResources":
        total = len(node.devices), node.cpus, node.memory_bytes
        return _node_resources((gpus, cpus, memory_bytes), total, node.accelerator, pool)

    def demand(self, shape: Shape) -> Resources:
        """Return what a task takes here.

        The default is its accelerators' share, if the others have enough.
        """
        return _demand(
            self.free, self.total, shape.gpus_per_node, shape.cpus_per_node, shape.memory_per_node_bytes
        )

    def shortchanges(self, shape: Shape) -> bool:
        """Return whether a job would get less here than it would on the empty node."""
        stated = shape.gpus_per_node, shape.cpus_per_node, shape.memory_per_node_bytes
        return _demand(self.free, self.total, *stated) != _demand(self.total, self.total, *stated)

    def would_starve_gpus(self, task: Resources) -> bool:
        """Return whether the task would leave the free accelerators with less than they need."""
        if not (left := self.free.gpus - task.gpus):
            return False
        cpus, memory_bytes = (_least(each, left, self.total.gpus) for each in self.total[1:])
        return self.free.cpus - task.cpus < cpus or self.free.memory_bytes - task.memory_bytes < memory_bytes

    def freed(self, gpus: int, cpus: int, memory_bytes: int) -> "NodeResources":
        return _freed(self, gpus, cpus, memory_bytes)

    def fits(self, shape: Shape) -> bool:
        if shape.accelerator not in ("", self.accelerator) or shape.pool not in (None, self.pool):
            return False
        gpus, cpus, memory_bytes = self.free
        if shape.gpus_per_node > gpus or shape.gpus_per_node > self.widest:
            return False
        if shape.gpus_per_node not in (0, *TPU_PARTS, self.total.gpus) and is_tpu_host(
            self.accelerator, self.total.gpus
        ):
            return False
        wanted = self.demand(shape)
        return wanted.cpus <= cpus and wanted.memory_bytes <= memory_bytes


# Nodes and tasks are much alike, so these three functions are mostly answered from their caches.
@lru_cache(maxsize=4096)
def _node_resources(
    free: tuple[int, int, int], total: tuple[int, int, int], accelerator: str, pool: str
) -> NodeResources:
    return NodeResources(Resources(*free), Resources(*total), accelerator, pool)


@lru_cache(maxsize=4096)
def _demand(
    free: Resources, total: Resources, gpus: int, cpus: int | None, memory_bytes: int | None
) -> Resources:
    if not gpus:
        cpus = cpus or 1
        return Resources(0, cpus, memory_bytes or total.memory_bytes * cpus // max(1, total.cpus))

    def share(of_total: int, of_free: int) -> int:
        available = of_free - _least(of_total, max(0, free.gpus - gpus), total.gpus)
        return max(_least(of_total, gpus, total.gpus), min(of_total * gpus // max(1, total.gpus), available))

    return Resources(
        gpus,
        cpus or max(1, share(total.cpus, free.cpus)),
        memory_bytes or share(total.memory_bytes, free.memory_bytes),
    )


def _least(amount: int, gpus: int, total_gpus: int) -> int:
    """Return the least of a node's CPUs or memory that so many accelerators need."""
    return int(amount * gpus // max(1, total_gpus) * (1 - CPU_JOB_SHARE))


@lru_cache(maxsize=4096)
def _freed(resources: NodeResources, gpus: int, cpus: int, memory_bytes: int) -> NodeResources:
    free = resources.free
    more = Resources(free.gpus + gpus, free.cpus + cpus, free.memory_bytes + memory_bytes)
    # Which devices come free is not known here, so a plan is optimistic, and the start is checked again.
    return resources._replace(free=more, widest=ANY_WIDTH if gpus else resources.widest)


@dataclass(slots=True, eq=False)
class Domain:
    """A domain is a switch with the nodes below it."""

    path: Path
    key: str = ""  # This is the path as text, which is the same in every tree and quick to look up.
    parent: "Domain | None" = field(default=None, repr=False)
    counts_by_resources: dict[NodeResources, int] = field(default_factory=dict)
    size: int = 0
    free_gpus: int = 0
    children: list["Domain"] = field(default_factory=list)
    nodes: dict[str, NodeResources] = field(default_factory=dict)  # These are attached to this very switch.

    @property
    def level(self) -> str:
        return self.path[-1].level if self.path else ""

    def walk(self) -> Iterator["Domain"]:
        yield self
        for child in self.children:
            yield from child.walk()


_Change = tuple[str, Domain, NodeResources | None]
"""A change is a node, the switch that it is attached to, and its new resources."""


class FitIndex:
    """A fit index has the nodes on which one size of task fits, counted by switch."""

    def __init__(self, nodes: set[str], counts: dict[Domain, int]) -> None:
        self.nodes, self.counts = nodes, counts
        self.leaves: dict[int, dict[Domain, None]] = {}  # This groups the lowest switches by their counts.
        for domain, count in counts.items():
            if not domain.children:
                self.leaves.setdefault(count, {})[domain] = None
        self.seen = 0  # The index is up to date with this version of the capacity.
        self._fits: dict[NodeResources | None, bool] = {}
        self._places: Mapping[str, int] = {}
        self._bits = 0
        self._most = len(nodes)

    def bits(self, places: Mapping[str, int]) -> int:
        """Return the nodes as a bit mask. It is kept up to date for the `places` last asked about."""
        if places is not self._places:
            self._places, self._bits = places, bits(self.nodes, places)
        return self._bits

    def catch_up(self, changes: list[_Change], shape: Shape) -> None:
        fits, gains = self._fits, dict[Domain, int]()
        for node, leaf, resources in changes:
            if (has_room := fits.get(resources)) is None:
                has_room = fits[resources] = resources is not None and resources.fits(shape)
            if has_room is not (node in self.nodes):
                if has_room:
                    self.nodes.add(node)
                else:
                    self.nodes.remove(node)
                gains[leaf] = gains.get(leaf, 0) + (1 if has_room else -1)
                if node in self._places:
                    self._bits ^= 1 << self._places[node]
        self._most = max(self._most, len(self.nodes))
        # A set never shrinks, and is as slow to walk as it ever was.
        if len(self.nodes) < self._most // 8 - 8:
            self.nodes, self._most = set(self.nodes), len(self.nodes)
        for leaf, gain in gains.items():
            if not leaf.children:
                del self.leaves[self.counts[leaf]][leaf]
                self.leaves.setdefault(self.counts[leaf] + gain, {})[leaf] = None
            above: Domain | None = leaf
            while above:
                self.counts[above] += gain
                above = above.parent


def bits(nodes: Iterable[str], places: Mapping[str, int]) -> int:
    return sum(1 << places[node] for node in nodes if node in places)


class Capacity:
    """A capacity is a tree of switches, with the resources of the nodes below each."""

    def __init__(self) -> None:
        self.root = Domain(())
        self.domains: dict[Path, Domain] = {(): self.root}
        self.by_key: dict[str, Domain] = {"": self.root}
        self.chains: dict[str, list[Domain]] = {}  # This has each node's switches, from the root down.
        self.by_resources: dict[NodeResources, set[str]] = {}
        self.version = 0  # This counts the changes so far.
        self._changes: list[_Change] = []
        self._levels: tuple[int, set[str]] = 0, set()  # This caches the levels as of a version.
        self._fit_indexes: dict[tuple[object, ...], FitIndex] = {}

    def resources(self, node: str) -> NodeResources | None:
        chain = self.chains.get(node)
        return chain[-1].nodes[node] if chain else None

    def levels(self) -> set[str]:
        if self._levels[0] != self.version:
            self._levels = (
                self.version,
                {each.level for each in self.domains.values() if each.path and each.counts_by_resources},
            )
        return self._levels[1]

    def put(self, node: str, path: Path, resources: NodeResources | None) -> bool:
        """Set a node's resources, or with None take it out of the tree. Return whether anything changed."""
        chain = self.chains.get(node)
        has_moved = chain is not None and chain[-1].path != path
        if chain and has_moved:
            self.put(node, chain[-1].path, None)
            chain = None
        if (old := chain[-1].nodes[node] if chain else None) == resources:
            return has_moved
        chain = chain or self._grow(path)
        if old:
            del chain[-1].nodes[node], self.chains[node]
            self.by_resources[old].remove(node)
            if not self.by_resources[old]:
                del self.by_resources[old]
            self._count(chain, old, -1)
        if resources:
            chain[-1].nodes[node], self.chains[node] = resources, chain
            self.by_resources.setdefault(resources, set()).add(node)
            self._count(chain, resources, +1)
        self.version += 1
        self._changes.append((node, chain[-1], resources))
        if len(self._changes) > 2 * CHANGES_KEPT:
            del self._changes[:CHANGES_KEPT]
        return True

    def fit_index(self, shape: Shape) -> FitIndex:
        """Return the index of the nodes that have room for one task of the shape."""
        key = (
            shape.gpus_per_node,
            shape.cpus_per_node,
            shape.memory_per_node_bytes,
            shape.accelerator,
            shape.pool,
        )
        fit_index = self._fit_indexes.get(key)
        if fit_index and fit_index.seen == self.version:
            return fit_index
        if fit_index is None or self.version - fit_index.seen > CHANGES_KEPT:
            if len(self._fit_indexes) >= FIT_INDEXES_MAX:
                del self._fit_indexes[min(self._fit_indexes, key=lambda each: self._fit_indexes[each].seen)]
            fit_index = self._fit_indexes[key] = self._new_fit_index(shape)
        else:
            fit_index.catch_up(self._changes[fit_index.seen - self.version :], shape)
        fit_index.seen = self.version
        return fit_index

    def _new_fit_index(self, shape: Shape) -> FitIndex:
        nodes = set[str]().union(
            *(names for resources, names in self.by_resources.items() if resources.fits(shape))
        )
        counts = dict.fromkeys(self.by_key.values(), 0)
        for domain in reversed(counts):  # Children were made after their parents.
            counts[domain] += len(nodes.intersection(domain.nodes))
            if domain.parent:
                counts[domain.parent] += counts[domain]
        return FitIndex(nodes, counts)

    def _grow(self, path: Path) -> list[Domain]:
        chain = [self.root]
        for depth, switch in enumerate(path, 1):
            above = chain[-1]
            if (key := f"{above.key}/{switch}") not in self.by_key:
                domain = self.by_key[key] = self.domains[path[:depth]] = Domain(path[:depth], key, above)
                above.children.append(domain)
                # A switch that the indexes took for a lowest one may be so no longer.
                self._fit_indexes.clear()
            chain.append(self.by_key[key])
        return chain

    @staticmethod
    def _count(chain: list[Domain], resources: NodeResources, change: int) -> None:
        gpus = change * resources.free.gpus
        for domain in chain:
            domain.size += change
            domain.free_gpus += gpus
            if remaining := domain.counts_by_resources.get(resources, 0) + change:
                domain.counts_by_resources[resources] = remaining
            else:
                del domain.counts_by_resources[resources]
