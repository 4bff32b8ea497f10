"""The `Agents` service lets nodes join, and serves their streams."""

import asyncio
from collections.abc import AsyncIterator

import grpc

from phalanx_proto.v1 import agents_pb2 as pb
from phalanx_proto.v1 import agents_pb2_grpc, types_pb2
from phalanx_scheduler.core.outcome import RefusalCode
from phalanx_scheduler.model.access import Role, Token
from phalanx_scheduler.model.checks import name_problem
from phalanx_scheduler.server import sessions
from phalanx_scheduler.server.access import audit, calls
from phalanx_scheduler.server.access.keyring import Keyring
from phalanx_scheduler.server.committing import Context, commit, forbid, nothing, refuse
from phalanx_scheduler.server.driver import Driver
from phalanx_scheduler.server.logs import LogRelay
from phalanx_scheduler.server.relays import Relays
from phalanx_scheduler.server.sessions import Session, Sessions
from phalanx_scheduler.server.tunnels import Tunnels


class AgentsService(agents_pb2_grpc.AgentsServicer):
    def __init__(
        self,
        driver: Driver,
        keyring: Keyring,
        logs: LogRelay,
        tunnels: Tunnels,
        all_sessions: Sessions,
        relays: Relays,
    ) -> None:
        self._keyring = keyring
        self._driver = driver
        self._logs, self._tunnels = logs, tunnels
        self._sessions, self._relays = all_sessions, relays

    async def Join(self, request: pb.JoinRequest, context: Context) -> pb.JoinResponse:
        """Register a node's token.

        A name stays with the first to take it, unless its pool turns the node off.
        """
        name, driver, keyring = request.node, self._driver, self._keyring
        if problem := name_problem("a node", name):
            await refuse(context, RefusalCode.INVALID, problem)
        async with keyring.changing:
            known, held = keyring.by_digest(request.digest), keyring.of_node(name)
            if known and known.revoked_at:
                remedy = "to join anew, delete credentials.json from the agent's state directory"
                await forbid(driver, context, f"the token of {name} has been revoked; {remedy}")
            if held and held is not known and name not in driver.state.fleet.off:
                remedy = (
                    f"give this agent its own --name; or, if it is that node, `phalanx revoke --node {name}`"
                )
                await forbid(driver, context, f"another agent has joined as {name}; {remedy}")
            await calls.add(
                driver, keyring, context, Token(request.digest, name, Role.NODE, driver.clock.now()), held
            )
        return pb.JoinResponse()

    async def Attach(  # type: ignore[override]  # gRPC lets a stream be written through its context.
        self, messages: AsyncIterator[pb.AgentMessage], context: Context
    ) -> None:
        first = await anext(messages, pb.AgentMessage())
        if not sessions.is_hello(first):
            await refuse(context, RefusalCode.INVALID, "an agent's first message must be a whole Hello")
        if first.hello.node != (own := audit.caller().name):
            await forbid(
                self._driver, context, f"this token speaks only for {own}; give the agent --name {own}"
            )
        outbox = asyncio.Queue[pb.SchedulerMessage | None]()
        session, event = self._sessions.open(first, outbox)
        try:
            await commit(self._driver, context, event, nothing)
            self._relays.direct[own] = session
            await self._sessions.hear(session, first)
            listening = asyncio.create_task(self._listen(messages, session))
            listening.add_done_callback(lambda _: outbox.put_nowait(None))
            try:
                while message := await outbox.get():
                    await context.write(message)
            finally:
                listening.cancel()
        except grpc.aio.InternalError:  # The stream broke under a write.
            return
        finally:
            if self._relays.direct.get(own) is session:
                del self._relays.direct[own]
            await self._sessions.close(session)

    async def _listen(self, messages: AsyncIterator[pb.AgentMessage], session: Session) -> None:
        async for message in messages:
            if not await self._sessions.hear(session, message):
                return

    async def Relay(  # type: ignore[override]
        self, frames: AsyncIterator[pb.Parcels], context: Context
    ) -> None:
        await self._relays.serve(audit.caller().name, frames, context)

    async def UploadLogs(
        self, messages: AsyncIterator[pb.UploadLogsRequest], context: Context
    ) -> pb.UploadLogsResponse:
        await self._logs.receive(audit.caller().name, messages)
        return pb.UploadLogsResponse()

    async def Tunnel(  # type: ignore[override]
        self, pieces: AsyncIterator[types_pb2.Piece], context: Context
    ) -> None:
        await self._tunnels.serve_agent(audit.caller().name, pieces, context)
