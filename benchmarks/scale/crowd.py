"""A light agent for each node of an estate, all in one other process."""

import asyncio
import contextlib
import itertools
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Iterable, Iterator

from benchmarks.scale.estate import Estate
from benchmarks.scale.light import LightAgent
from benchmarks.support import isolation
from phalanx_scheduler.server import gc_tuning

WAIT_S, SETTLE_S = 300.0, 15.0

_SPAWN = multiprocessing.get_context("spawn")


@contextlib.contextmanager
def running(estate: Estate, address: str, agents: int) -> Iterator["Crowd"]:
    """Of the estate's first nodes. Gives the crowd once all of them are connected."""
    if (most := resource.getrlimit(resource.RLIMIT_NOFILE)[1]) < agents + 100:
        raise SystemExit(f"{agents:,} agents need a file each, and `ulimit -Hn` is {most:,}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if agents > (quick := isolation.connections_max()):
        print(f"Agents past {quick:,} will be slow to connect. As root they get more ports.", file=sys.stderr)
    crowd = Crowd(estate, address, agents)
    crowd.process.start()
    try:
        crowd.wait_until_connected()
        yield crowd
    finally:
        crowd.process.kill()
        crowd.process.join()


class Crowd:
    def __init__(self, estate: Estate, address: str, agents: int) -> None:
        self._frozen, self._lowest_epoch, self._epoch = _SPAWN.RawArray("b", agents), _SPAWN.RawValue("q"), 0
        self._direct = _SPAWN.RawValue("q")
        self.process = _SPAWN.Process(
            target=_main, args=(estate, address, self._frozen, self._lowest_epoch, self._direct)
        )

    def wait_until_connected(self) -> None:
        """Until every agent has orders from a later scheduler than the last time."""
        deadline = time.monotonic() + WAIT_S
        while (epoch := self._lowest_epoch.value) <= self._epoch:
            if time.monotonic() > deadline or not self.process.is_alive():
                raise SystemExit(f"the agents did not all connect in {WAIT_S:g} s")
            time.sleep(0.05)
        self._epoch = epoch

    def wait_for_relays(self) -> int:
        """Until no more agents move to relays.

        Returns how many are left that neither have one nor are one.
        """
        before = -1
        while (direct := self._direct.value) not in (0, before):
            before = direct
            time.sleep(SETTLE_S)
        return direct

    def freeze(self, numbers: Iterable[int]) -> None:
        """They say no more, and their connections stay open."""
        for number in numbers:
            self._frozen[number] = True


def _main(estate: Estate, address: str, frozen, lowest_epoch, direct) -> None:
    async def serve() -> None:
        async with asyncio.TaskGroup() as tasks:
            for agent in agents:
                tasks.create_task(agent.run(address))
            for turn in itertools.count():
                if not multiprocessing.parent_process().is_alive():
                    os._exit(1)
                for agent in agents[turn % 5 :: 5]:
                    agent.ping()
                direct.value = sum(not (agent.lane or agent.relay) for agent in agents)
                lowest_epoch.value = min(agent.epoch for agent in agents)
                await asyncio.sleep(0.1)

    with gc_tuning.brief_pauses():
        agents = [LightAgent(n, estate, lambda n=n: frozen[n]) for n in range(len(frozen))]
        asyncio.run(serve())
