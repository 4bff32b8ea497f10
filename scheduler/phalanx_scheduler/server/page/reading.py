"""Reading much of the core without holding up its work, and packing what was read."""

import asyncio
import gzip
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

import msgspec

from phalanx_proto.protocol import Cause
from phalanx_scheduler.core.state import State
from phalanx_scheduler.server.driver import Driver

SLICE_S = 0.003
# What is said of such an end may quote the job's command or its directories.
PRIVATE_CAUSES = frozenset({Cause.LAUNCH_FAILED, Cause.LAUNCH_REFUSED, Cause.FENCED})

T = TypeVar("T")


class Reader:
    """The core moves on between slices, so a snapshot may mix moments that are a little apart."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.spent_s = 0.0

    async def aside(self, work: Callable[[], T]) -> T:
        """On a thread. That still takes turns with the loop at the interpreter, so it counts as spent."""
        return await asyncio.to_thread(self._timed, work)

    async def once(self, view: Callable[[State], T]) -> T:
        await asyncio.sleep(0)  # A lock that is free is taken without letting anything else run.
        async with self.driver.settled() as state:
            return self._timed(lambda: view(state))

    async def each(self, items: Iterable[T], visit: Callable[[State, T], None]) -> None:
        rest = iter(items)

        def some(state: State) -> bool:
            until = time.perf_counter() + SLICE_S
            for item in rest:
                visit(state, item)
                if time.perf_counter() > until:
                    return True
            return False

        while await self.once(some):
            pass

    def _timed(self, work: Callable[[], T]) -> T:
        began = time.thread_time()
        result = work()
        self.spent_s += time.thread_time() - began
        return result


def pack(value: object) -> bytes:
    return gzip.compress(msgspec.json.encode(value), compresslevel=4)
