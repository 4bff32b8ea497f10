"""How often a TPU v4 pod with failing hosts can give a slice, with optical switches and without.

In each trial every one of 1,024 hosts is down by chance, and the allocator is asked for each slice. A fixed
block is a job that names its nodes. The derived figures are binomial. "Differ" counts the trials in which the
allocator's answer is not the one that the failed hosts dictate.
"""

import argparse
import math
import random
from typing import NamedTuple

from benchmarks.placement.rig import Rig
from benchmarks.support import figures

HOSTS, CUBE_HOSTS, CUBES = 1024, 16, 64
AVAILABILITIES = (0.99, 0.995, 0.999)


class Ask(NamedTuple):
    optical: bool
    cubes: int
    fixed: bool = False


ASKS = {
    "One fixed cube": Ask(True, 1, fixed=True),
    "Static, a fixed 1,024 chips": Ask(False, 16, fixed=True),
    "Static, a fixed 2,048 chips": Ask(False, 32, fixed=True),
    "Static, 1,024 chips anywhere": Ask(False, 16),
    "Static, 2,048 chips anywhere": Ask(False, 32),
    "Static, 3,072 chips anywhere": Ask(False, 48),
    "Optical, any 32 cubes": Ask(True, 32),
    "Optical, any 48 cubes": Ask(True, 48),
    "Optical, any 56 cubes": Ask(True, 56),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trials", type=figures.count, default=1000)


def run(options: argparse.Namespace) -> None:
    print(
        f"{'Hosts are up':30}"
        + "".join(f"{each:>9.1%}{'derived':>9}" for each in AVAILABILITIES)
        + "   differ"
    )
    group = {"accelerator": "TPU-v4", "count": HOSTS}
    rigs = {
        optical: Rig({"nodes": [group | {"torus": {"chips": "16x16x16", "optical": optical}}]})
        for optical in (False, True)
    }
    for name, ask in ASKS.items():
        rig, row, differ = rigs[ask.optical], "", 0
        nodes = ask.cubes * CUBE_HOSTS
        job = rig.admit(nodes=nodes, gpus_per_node=4, nodelist=tuple(rig.nodes[:nodes]) if ask.fixed else ())
        for up in AVAILABILITIES:
            draw, placed = random.Random(up), 0
            for _ in range(options.trials):
                down = [host for host in range(HOSTS) if draw.random() >= up]
                rig.fail(rig.nodes[host] for host in down)
                found = rig.decide(job) is not None
                placed, differ = placed + found, differ + (_must(ask, down) not in (found, None))
            derived = "" if (chance := _derived(ask, up)) is None else f"{chance:.3f}"
            row += f"{placed / options.trials:9.3f}{derived:>9}"
        print(f"{name:30}{row}{differ if derived else '':9}", flush=True)


def _must(ask: Ask, down: list[int]) -> bool | None:
    if ask.fixed:
        return min(down, default=HOSTS) >= ask.cubes * CUBE_HOSTS
    return CUBES - len({host // CUBE_HOSTS for host in down}) >= ask.cubes if ask.optical else None


def _derived(ask: Ask, up: float) -> float | None:
    whole = up**CUBE_HOSTS
    if ask.fixed:
        return whole**ask.cubes
    chances = (
        math.comb(CUBES, n) * whole**n * (1 - whole) ** (CUBES - n) for n in range(ask.cubes, CUBES + 1)
    )
    return sum(chances) if ask.optical else None
