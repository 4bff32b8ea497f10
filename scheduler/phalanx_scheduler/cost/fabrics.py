"""How a pool's nodes are wired, where that is more than a tree of switches."""

import math
from dataclasses import dataclass

Dims = tuple[int, int, int]
"""A 2-D torus has a third side of 1."""

CUBE: Dims = (4, 4, 4)


@dataclass(frozen=True, slots=True)
class Grid:
    """One torus, or one cube of an optical pod."""

    name: str
    nodes: tuple[str, ...]  # With x varying fastest. An empty name is a gap.
    pod: str = ""  # Of a cube. Only those of one pod can be joined.


@dataclass(frozen=True, slots=True)
class Torus:
    chips: Dims  # Of each grid.
    host: Dims  # The chips of one node.
    grids: tuple[Grid, ...]
    wraps: tuple[bool, bool, bool] = (False, False, False)
    slices: tuple[Dims, ...] = ()  # The legal shapes, in chips. With none, those of TPUs.
    optical: bool = False  # The grids are cubes, whose faces meet at optical switches.
    switch_s: float = 10.0

    @property
    def hosts(self) -> Dims:
        return self.in_hosts(self.chips)

    def in_hosts(self, chips: Dims) -> Dims:
        x, y, z = (math.ceil(side / each) for side, each in zip(chips, self.host, strict=True))
        return x, y, z


@dataclass(frozen=True, slots=True)
class CrossConnect:
    """The switches of one level are joined by optical circuits, and by nothing else."""

    level: str
    ports: int  # Of each.
    port_gbps: float
    switch_s: float = 10.0
