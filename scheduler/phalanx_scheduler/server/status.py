"""The core's refusals and the store's failures as gRPC status codes."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import grpc

from phalanx_scheduler.core.cluster import Reply
from phalanx_scheduler.core.events import Event
from phalanx_scheduler.core.outcome import Refusal, Why
from phalanx_scheduler.server.driver import Driver
from phalanx_scheduler.store.sqlite import StoreError

T = TypeVar("T")
Context = Any  # grpc.aio.ServicerContext, whose generated stubs disagree with grpc's own.

PAGE_MAX = 1000

_CODES = {
    Why.INVALID: grpc.StatusCode.INVALID_ARGUMENT,
    Why.UNKNOWN: grpc.StatusCode.NOT_FOUND,
    Why.UNSUITABLE: grpc.StatusCode.FAILED_PRECONDITION,
    Why.TAKEN: grpc.StatusCode.ALREADY_EXISTS,
}


async def commit(driver: Driver, context: Context, event: Event, read: Callable[[Reply], T]) -> T:
    """Have the core handle an event, and end the call unless it was accepted and is on disk."""
    try:
        result = await driver.ask(event, lambda reply: reply if isinstance(reply, Refusal) else read(reply))
    except StoreError as error:
        await refuse_for_store(context, error)
    if isinstance(result, Refusal):
        await refuse(context, result.why, result.message)
    return result


async def page_size(asked: int, context: Context) -> int:
    if asked < 0:
        await refuse(context, Why.INVALID, f"page_size must not be negative, and is {asked}")
    return min(asked or PAGE_MAX, PAGE_MAX)


def nothing(_: Reply) -> None:
    return None


async def refuse(context: Context, why: Why, message: str) -> NoReturn:
    await _abort(context, _CODES[why], message)


async def refuse_for_store(context: Context, error: StoreError) -> NoReturn:
    await _abort(context, grpc.StatusCode.RESOURCE_EXHAUSTED, f"the scheduler could not record this: {error}")


async def _abort(context: Context, code: grpc.StatusCode, message: str) -> NoReturn:
    await context.abort(code, message[:2000])  # It travels in a header, and those have a limit.
    raise AssertionError("abort() raises")
