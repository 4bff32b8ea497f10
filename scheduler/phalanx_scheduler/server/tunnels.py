"""The scheduler relays a session between a visitor and a job's node, and reads none of it.

As with logs, we ask on the control stream and the agent dials back, so a node opens no port.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import grpc

from phalanx_proto.transport import NODE_IS_AWAY
from phalanx_proto.v1 import agents_pb2, types_pb2
from phalanx_proto.v1 import scheduler_pb2 as pb
from phalanx_scheduler.core.outcome import RefusalCode
from phalanx_scheduler.model.formatting import list_names
from phalanx_scheduler.server.committing import Context, refuse
from phalanx_scheduler.server.driver import Driver

DIAL_BACK_S = 10.0
_ABOUT_THE_NODE = ((NODE_IS_AWAY, "yes"),)
PROTOCOL_OF_TUNNELS = 3  # Older agents ignore a request for one.


@dataclass(slots=True)
class _Tunnel:
    node: str
    # This gets the agent's call, once it has dialled back.
    agent: asyncio.Future[tuple[AsyncIterator[types_pb2.Piece], Context]] = field(
        default_factory=asyncio.Future
    )
    visitor_has_left: asyncio.Event = field(default_factory=asyncio.Event)


class Tunnels:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._asked: dict[bytes, _Tunnel] = {}

    async def serve_visitor(
        self, first: pb.ConnectRequest, requests: AsyncIterator[pb.ConnectRequest], context: Context
    ) -> None:
        request_id = secrets.token_hex(16)
        tunnel = self._asked[request_id.encode()] = await self._ask(first, request_id, context)
        try:
            pieces, agent = await asyncio.wait_for(tunnel.agent, DIAL_BACK_S)
            await context.write(types_pb2.Piece())
            directions = [
                asyncio.create_task(_relay(requests, agent)),
                asyncio.create_task(_relay(pieces, context)),
            ]
            try:
                await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for direction in directions:
                    direction.cancel()
        except TimeoutError:
            await context.abort(
                grpc.StatusCode.UNAVAILABLE, f"{tunnel.node} is not answering", _ABOUT_THE_NODE
            )
        finally:
            del self._asked[request_id.encode()]
            tunnel.visitor_has_left.set()

    async def serve_agent(self, node: str, pieces: AsyncIterator[types_pb2.Piece], context: Context) -> None:
        tunnel = self._asked.get((await anext(pieces, types_pb2.Piece())).data)
        if tunnel and tunnel.node == node and not tunnel.agent.done():
            tunnel.agent.set_result((pieces, context))
            await tunnel.visitor_has_left.wait()

    async def _ask(self, first: pb.ConnectRequest, request_id: str, context: Context) -> _Tunnel:
        async with self._driver.settled() as state:
            attempt = state.attempts.get(first.id)
            if attempt is None or attempt.number != first.attempt:
                text = f"attempt {first.attempt} of job {first.id} is not running"
                await refuse(context, RefusalCode.UNSUITABLE, text)
            if (node := first.node or next(iter(attempt.tasks))) not in attempt.tasks:
                text = f"job {first.id} is not on {node[:80]!r}, but on {list_names(attempt.tasks)}"
                await refuse(context, RefusalCode.UNKNOWN, text)
            member = state.fleet.members[node]
            if member.node.agent.protocol < PROTOCOL_OF_TUNNELS:
                text = f"the agent of {node} is too old to let anyone into a job; upgrade it"
                await refuse(context, RefusalCode.UNSUITABLE, text)
            session = member.session
            if not (session and (outbox := self._driver.outboxes.get(session.id))):
                await context.abort(grpc.StatusCode.UNAVAILABLE, f"{node} is not connected", _ABOUT_THE_NODE)
            assert outbox is not None
            task = types_pb2.TaskId(job_id=first.id, attempt=first.attempt)
            request = agents_pb2.TunnelRequest(request_id=request_id, task=task, is_input=first.is_input)
            outbox.put_nowait(agents_pb2.SchedulerMessage(tunnel_request=request))
        return _Tunnel(node)


async def _relay(
    source: AsyncIterator[pb.ConnectRequest] | AsyncIterator[types_pb2.Piece], sink: Context
) -> None:
    try:
        async for piece in source:
            await sink.write(types_pb2.Piece(data=piece.data))
    except (grpc.aio.BaseError, asyncio.InvalidStateError):  # Either end may go at any time.
        return
