"""Contiguous slices of a torus that is wired for good.

A slice may lie anywhere, across the seam of an axis that wraps too, so none is missed. It has wraparound only
along an axis that wraps and that it spans whole. To keep large slices possible, the grid is seen as a buddy
allocator sees memory, as aligned blocks that double in size: a slice keeps off the largest free blocks that
it can.
"""

import itertools
import math
from collections.abc import Iterator

from phalanx_scheduler.cost.fabrics import Dims, Grid, Torus
from phalanx_scheduler.model.jobs import Shape
from phalanx_scheduler.placement.compact import Search
from phalanx_scheduler.placement.fabrics import slices
from phalanx_scheduler.placement.fabrics.lattice import Lattice, bits
from phalanx_scheduler.placement.proposals import Links, Proposal, Request

SHAPES_TRIED = 6  # Of those that fit.


class Tori:
    rigid = True

    def __init__(self, torus: Torus) -> None:
        self._torus, self._lattice = torus, Lattice(torus.hosts, torus.wraps)
        self._blocks = list(_doublings(torus))

    def problem(self, shape: Shape) -> str | None:
        if slices.oriented(self._torus, shape):
            return None
        return slices.why_none(self._torus, shape, math.prod(self._torus.hosts))

    def ideal(self, shape: Shape) -> Links:
        return Links(shape.nodes, max(map(self._wrapped, slices.oriented(self._torus, shape)), default=0.0))

    def propose(self, request: Request) -> Iterator[Proposal]:
        candidates, shape = request.candidates, request.candidates.shape
        if shape.nodes == 1:  # Part of a node that is in use spoils nothing.
            for leaf, nodes in Search(candidates, request.prefer).best():
                if leaf.nodes[nodes[0]].free != leaf.nodes[nodes[0]].total:
                    yield Proposal(nodes, "", self.ideal(shape), {})
        shapes = slices.oriented(self._torus, shape)
        for domain in candidates.allowed():
            if candidates.count(domain) < shape.nodes:
                continue
            names = candidates.names(domain)
            counts = [len(names.intersection(grid.nodes)) for grid in self._torus.grids]
            for at in sorted(range(len(counts)), key=counts.__getitem__):
                if counts[at] >= shape.nodes:
                    found = self._carve(self._torus.grids[at], names, shapes)
                    yield from (each for each in found if candidates.keep_to_caps(each.nodes))

    def _carve(self, grid: Grid, names: set[str], shapes: list[Dims]) -> list[Proposal]:
        lattice, free, found = self._lattice, bits(grid.nodes, names), []
        whole = [
            lattice.covered(origins, block)
            for origins, (_, block) in zip(self._free_blocks(free), self._blocks, strict=True)
        ]
        fitting = (
            (chips, origins)
            for chips in shapes
            if (origins := lattice.origins(free, self._torus.in_hosts(chips)))
        )
        for chips, origins in itertools.islice(fitting, SHAPES_TRIED):
            box = self._torus.in_hosts(chips)
            for spared in dict.fromkeys(reversed(whole)):
                origins = origins & lattice.origins(free & ~spared, box) or origins
            origins = origins & lattice.aligned(box) or origins
            hosts = lattice.box((origins & -origins).bit_length() - 1, box)
            nodes = [grid.nodes[host] for host in hosts]
            left = [-each.bit_count() for each in self._free_blocks(free & ~bits(grid.nodes, set(nodes)))]
            where = f"{slices.name(chips, self._torus)} slice of {grid.name}"
            found.append((left[::-1], Proposal(nodes, where, Links(len(nodes), self._wrapped(chips)), {})))
        found.sort(key=lambda each: (each[0], -each[1].links.wrapped))
        return [proposal for _, proposal in found]

    def _free_blocks(self, free: int) -> list[int]:
        """For each size of block, the origins of those that are free."""
        found = []
        for axis, block in self._blocks:
            free &= self._lattice.shifted(free, axis, block[axis] // 2) & self._lattice.aligned(block)
            found.append(free)
        return found

    def _wrapped(self, chips: Dims) -> float:
        axes = [axis for axis in range(3) if self._torus.chips[axis] > 1]
        closed = sum(self._torus.wraps[axis] and chips[axis] == self._torus.chips[axis] for axis in axes)
        return closed / max(1, len(axes))


def _doublings(torus: Torus) -> Iterator[tuple[int, Dims]]:
    """From two hosts up, each time along the axis that keeps the block most cubic."""
    block = [1, 1, 1]
    while axes := [axis for axis in range(3) if 2 * block[axis] <= torus.hosts[axis]]:
        axis = min(axes, key=lambda each: block[each] * torus.host[each])
        block[axis] *= 2
        yield axis, (block[0], block[1], block[2])
