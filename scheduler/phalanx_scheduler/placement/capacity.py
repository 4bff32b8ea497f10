"""Room on nodes, counted up the topology tree.

The simple way to learn how many nodes of a rack could take a job is to ask each node. But nodes are
much alike: with default shares, 8-GPU nodes of one type have only nine different amounts of room. So
each switch counts the nodes below it by their `Room`, a change to a node costs one step per level, and
a question costs one step per kind of room, however many nodes there are.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from phalanx_proto.protocol import Inventory
from phalanx_scheduler.model.jobs import Shape
from phalanx_scheduler.model.topology import Path


class Resources(NamedTuple):
    gpus: int
    cpus: int
    memory_bytes: int


class Room(NamedTuple):
    """Ordered from the tightest to the roomiest."""

    free: Resources
    total: Resources
    accelerator: str

    @classmethod
    def whole(cls, inventory: Inventory) -> "Room":
        total = Resources(len(inventory.devices), inventory.cpus, inventory.memory_bytes)
        return cls(total, total, inventory.accelerator)

    def demand(self, shape: Shape) -> Resources:
        """What a job takes here. Defaults are a share of the node, so they differ between nodes."""
        total, gpus = self.total, shape.gpus_per_node
        cpus = shape.cpus_per_node or max(1, total.cpus * gpus // max(1, total.gpus))
        part, whole = (gpus, total.gpus) if gpus else (cpus, total.cpus)
        return Resources(
            gpus, cpus, shape.memory_per_node_bytes or total.memory_bytes * part // max(1, whole)
        )

    def freed(self, gpus: int, cpus: int, memory_bytes: int) -> "Room":
        free = self.free
        more = Resources(free.gpus + gpus, free.cpus + cpus, free.memory_bytes + memory_bytes)
        return Room(more, self.total, self.accelerator)

    def holds(self, shape: Shape) -> bool:
        if shape.accelerator and shape.accelerator != self.accelerator:
            return False
        return all(wanted <= free for wanted, free in zip(self.demand(shape), self.free, strict=True))


@dataclass(slots=True)
class Domain:
    """A switch, and the nodes below it that have room."""

    path: Path
    rooms: dict[Room, int] = field(default_factory=dict)
    free_gpus: int = 0
    children: dict[Path, "Domain"] = field(default_factory=dict)
    nodes: dict[str, Room] = field(default_factory=dict)  # Those attached to this very switch.

    def walk(self) -> Iterator["Domain"]:
        yield self
        for child in self.children.values():
            yield from child.walk()


class Capacity:
    def __init__(self) -> None:
        self.root = Domain(())
        self.domains: dict[Path, Domain] = {(): self.root}
        self._chains: dict[str, list[Domain]] = {}  # By node: its switches, from the root down.

    def room(self, node: str) -> Room | None:
        chain = self._chains.get(node)
        return chain[-1].nodes[node] if chain else None

    def levels(self) -> set[str]:
        return {path[-1].level for path, domain in self.domains.items() if path and domain.rooms}

    def chain(self, node: str) -> list[Domain]:
        return self._chains[node]

    def put(self, node: str, path: Path, room: Room | None) -> bool:
        """Give a node this room, or take it out of the tree. Says whether anything changed."""
        old = self._chains.get(node)
        if self.room(node) == room and (old is None or old[-1].path == path):
            return False
        if old:
            self._count(old, old[-1].nodes.pop(node), -1)
            del self._chains[node]
        if room:
            chain = old if old and old[-1].path == path else self._grow(path)
            self._chains[node] = chain
            chain[-1].nodes[node] = room
            self._count(chain, room, +1)
        return True

    def _grow(self, path: Path) -> list[Domain]:
        chain = [self.root]
        for depth in range(1, len(path) + 1):
            prefix = path[:depth]
            if prefix not in self.domains:
                self.domains[prefix] = chain[-1].children[prefix] = Domain(prefix)
            chain.append(self.domains[prefix])
        return chain

    @staticmethod
    def _count(chain: list[Domain], room: Room, change: int) -> None:
        for domain in chain:
            domain.free_gpus += change * room.free.gpus
            if remaining := domain.rooms.get(room, 0) + change:
                domain.rooms[room] = remaining
            else:
                del domain.rooms[room]


class Candidates:
    """The nodes that could each take one task of a shape, counted by switch."""

    def __init__(
        self,
        capacity: Capacity,
        shape: Shape,
        among: Iterable[str] | None = None,
        without: Iterable[str] = (),
    ) -> None:
        self.capacity = capacity
        self.rooms = {room for room in capacity.root.rooms if room.holds(shape)}
        self._without = shape.exclude.union(without)
        self._among: frozenset[str] | None = shape.nodelist or None
        if among is not None:
            self._among = self._among.intersection(among) if self._among else frozenset(among)
        # Named nodes are counted one by one: as all there is, or as what to take off the tree's counts.
        named = self._without if self._among is None else self._among - self._without
        self._named = Counter(
            id(domain)
            for node in named
            if capacity.room(node) in self.rooms
            for domain in capacity.chain(node)
        )

    def __contains__(self, node: str) -> bool:
        return (
            self.capacity.room(node) in self.rooms
            and node not in self._without
            and (self._among is None or node in self._among)
        )

    def nodes(self, domain: Domain) -> Iterator[str]:
        if self.count(domain):
            yield from (node for node in domain.nodes if node in self)
            for child in domain.children.values():
                yield from self.nodes(child)

    def under(self, path: Path) -> int:
        domain = self.capacity.domains.get(path)
        return self.count(domain) if domain else 0

    def count(self, domain: Domain) -> int:
        named = self._named.get(id(domain), 0)
        if self._among is not None:
            return named
        return sum(nodes for room, nodes in domain.rooms.items() if room in self.rooms) - named
