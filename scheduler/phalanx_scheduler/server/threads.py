"""Blocking work, away from the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, TypeVar

T = TypeVar("T")


async def off_loop(work: Callable[..., T], *arguments: Any, thread: Executor | None = None) -> T:
    """A cancellation waits for the thread, whose connection the caller is about to close or pass on."""
    done = asyncio.get_running_loop().run_in_executor(thread, work, *arguments)
    try:
        return await asyncio.shield(done)
    except asyncio.CancelledError:
        await asyncio.gather(done, return_exceptions=True)
        raise
