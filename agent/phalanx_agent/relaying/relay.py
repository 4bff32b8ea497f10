"""Carries neighbours' streams to the scheduler on one, and tells it of any neighbour that falls silent.

Their pings end here. Their beats wait for the next round, so that the scheduler reads many in one message,
and all else goes at once. The relay sees only sealed parcels.
"""

import asyncio
import contextlib
import hmac
import itertools
import os
from dataclasses import dataclass
from typing import Any

import grpc

from phalanx_agent.relaying.wire import PING, SILENT_PINGS, Sender, Wire
from phalanx_proto.transport import LANES_MAX, REQUEST_BYTES_MAX
from phalanx_proto.v1 import agents_pb2 as pb

PARCEL_BYTES_MAX = REQUEST_BYTES_MAX // 2  # A node with more to say goes directly.
UNSENT_MAX = 16 * LANES_MAX
PASSWORD_BYTES, PASSWORD_S = 16, 5.0


@dataclass(slots=True)
class _Neighbour:
    sender: Sender
    quiet_pings: int = 0


class Relay:
    def __init__(self) -> None:
        self.port, self.password = 0, os.urandom(PASSWORD_BYTES)  # The password keeps jobs from taking lanes.
        self._neighbours: dict[int, _Neighbour] = {}
        self._lanes = itertools.count(1)
        self._greeting: pb.Parcel | None = None  # There is one while the scheduler is connected.
        self._ping_s = 1.0
        self._unsent: list[pb.Parcel] = []
        self._is_due = asyncio.Event()
        self._server: asyncio.Server | None = None

    async def listen(self, host: str) -> None:
        """Raises OSError."""
        self._server = await asyncio.start_server(self._serve, host, 0, backlog=LANES_MAX)
        self.port = self._server.sockets[0].getsockname()[1]

    def close(self) -> None:
        if self._server:
            self._server.close()
        self._drop_all()

    async def carry(self, call: Any, scheduler: str) -> bool:
        """Serve one stream to the scheduler. Says whether that has dismissed this relay."""
        async with asyncio.TaskGroup() as group:
            parts = group.create_task(self._write(call)), group.create_task(self._keep_time())
            try:
                async for frame in call:
                    self._hear_scheduler(frame, scheduler)
            except grpc.aio.AioRpcError as error:
                return error.code() is grpc.StatusCode.UNIMPLEMENTED
            finally:
                for each in parts:
                    each.cancel()
                call.cancel()
                if self._greeting:  # The neighbours come again, and wait here for the next scheduler.
                    self._greeting = None
                    self._drop_all()
        return True

    def admit(self, sender: Sender) -> int:
        """Give a neighbour its lane."""
        self._neighbours[lane := next(self._lanes)] = _Neighbour(sender)
        if self._greeting:
            sender.send(self._greeting)
        return lane

    def hear(self, lane: int, parcel: pb.Parcel) -> None:
        if not (neighbour := self._neighbours.get(lane)):
            return
        neighbour.quiet_pings = 0
        if parcel.closed or len(self._unsent) >= UNSENT_MAX:
            self.drop(lane)
        elif not parcel.sealed:
            neighbour.sender.send(PING)
        else:
            parcel.lane = lane
            self._send(parcel)

    def drop(self, lane: int, *, fell_silent: bool = False) -> None:
        if neighbour := self._neighbours.pop(lane, None):
            neighbour.sender.close()
            self._send(pb.Parcel(lane=lane, closed=True, fell_silent=fell_silent))

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(Wire(reader, writer)) as wire, contextlib.suppress(TimeoutError):
            first = await asyncio.wait_for(wire.receive(2 * PASSWORD_BYTES), PASSWORD_S)
            if (
                first
                and hmac.compare_digest(first.password, self.password)
                and len(self._neighbours) < LANES_MAX
            ):
                lane = self.admit(wire)
                while (parcel := await wire.receive(PARCEL_BYTES_MAX)) is not None:
                    self.hear(lane, parcel)
                self.drop(lane)

    def _hear_scheduler(self, frame: pb.Parcels, scheduler: str) -> None:
        if frame.challenge:
            self._ping_s = frame.ping_s
            self._greeting = pb.Parcel(nonce=frame.challenge, scheduler=scheduler)
            for each in self._neighbours.values():
                each.sender.send(self._greeting)
        for parcel in frame.parcels:
            if parcel.closed:
                self.drop(parcel.lane)
            elif neighbour := self._neighbours.get(parcel.lane):
                neighbour.sender.send(parcel)

    def _send(self, parcel: pb.Parcel) -> None:
        if self._greeting:
            self._unsent.append(parcel)
            if not parcel.can_wait:
                self._is_due.set()

    async def _write(self, call: Any) -> None:
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # The reader sees it too.
            await call.write(pb.Parcels(port=self.port, password=self.password))
            while await self._is_due.wait():
                frame, size = pb.Parcels(), 0
                while self._unsent and (not size or size + self._unsent[0].ByteSize() < PARCEL_BYTES_MAX):
                    size += self._unsent[0].ByteSize()
                    frame.parcels.append(self._unsent.pop(0))
                if not self._unsent:
                    self._is_due.clear()
                await call.write(frame)

    async def _keep_time(self) -> None:
        """It counts its own wakings, so that a pause of this agent is not taken for silence."""
        while True:
            await asyncio.sleep(self._ping_s)
            for lane, neighbour in list(self._neighbours.items()):
                neighbour.quiet_pings += 1
                if neighbour.quiet_pings > SILENT_PINGS:
                    self.drop(lane, fell_silent=True)
            self._is_due.set()  # Even an empty frame shows that this relay is alive.

    def _drop_all(self) -> None:
        for lane in list(self._neighbours):
            self.drop(lane)
        self._unsent.clear()
