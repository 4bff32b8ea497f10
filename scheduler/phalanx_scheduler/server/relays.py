"""This module serves the relays of a large fleet, and chooses them.

A relay is an agent that carries its neighbours' streams on one of its own, each in a sealed *lane*. It is not
trusted. It can close a lane, or say that its node fell silent, which stops new work there until the node has
come back directly. No job is given up on its word.
"""

import asyncio
import math
import os
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable

import grpc
from google.protobuf.message import DecodeError

from phalanx_proto.protocol import Switch
from phalanx_proto.sealing import Seal
from phalanx_proto.transport import LANES_MAX, NONCE_BYTES
from phalanx_proto.v1 import agents_pb2 as pb
from phalanx_scheduler.core.outcome import Refusal
from phalanx_scheduler.model.access import Token
from phalanx_scheduler.server import sessions
from phalanx_scheduler.server.access.keyring import Keyring
from phalanx_scheduler.server.committing import Context
from phalanx_scheduler.server.driver import Driver
from phalanx_scheduler.server.sessions import Session, Sessions
from phalanx_scheduler.store import StoreError

SLOWED_BEATS_MIN = 2  # Relays are used once the fleet's size has slowed the beat by this factor.
LANES = LANES_MAX // 2  # The rest are for nodes that have been told, and are still on their way.
ORDERS_AT_ONCE = 400
ORDER_AGAIN_BEATS = 4
QUIET_PINGS, LATE = 4, 1.25


class Lane:
    """This is the scheduler's end of a lane, and its session's outbox."""

    __slots__ = ("number", "relay", "seal", "session", "token")
    session: Session

    def __init__(self, relay: "Relay", number: int, token: Token, seal: Seal) -> None:
        self.relay, self.number, self.token, self.seal = relay, number, token, seal

    def put_nowait(self, message: pb.SchedulerMessage | None) -> None:
        if message is not None and self.relay.may_speak(self.token):
            self.relay.send(pb.Parcel(lane=self.number, sealed=self.seal.close(message.SerializeToString())))
        else:
            self.relay.close_soon(self.number)

    def read(self, parcel: pb.Parcel) -> pb.AgentMessage:
        if (message := self.seal.open(parcel.sealed)) is None:
            raise DecodeError("the seal is broken")
        return pb.AgentMessage.FromString(message)

    def on_answer(self, answer: asyncio.Future[bool]) -> None:
        """A node that is refused goes directly, and is told why there."""
        if answer.cancelled() or answer.exception() or not answer.result():
            self.put_nowait(None)


class Relay:
    """This is one stream from a relay."""

    def __init__(
        self, driver: Driver, keyring: Keyring, all_sessions: Sessions, order: pb.RelayOrder
    ) -> None:
        self._driver, self._keyring, self._sessions = driver, keyring, all_sessions
        self.order = order
        self.lanes: dict[int, Lane] = {}
        self._challenge = os.urandom(NONCE_BYTES)
        self._unsent: list[pb.Parcel] = []
        self._closing: list[int] = []
        self._has_news = asyncio.Event()
        self._quiet_pings: int | None = 0  # This is None while a frame is being read.
        self.fell_silent = False

    async def serve(self, frames: AsyncIterator[pb.Parcels], context: Context) -> None:
        await context.write(pb.Parcels(challenge=self._challenge, ping_s=self.order.ping_s))
        parts = self._read(frames), self._write(context), self._wait_for_silence()
        tasks = list(map(asyncio.create_task, parts))
        try:
            for each in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                each.result()
        finally:
            for each in tasks:
                each.cancel()
            await asyncio.shield(self._close_all())

    def may_speak(self, token: Token) -> bool:
        return self._keyring.of_node(token.name) is token and not token.in_doubt

    def send(self, parcel: pb.Parcel) -> None:
        self._unsent.append(parcel)
        self._has_news.set()

    def close_soon(self, number: int) -> None:
        self._closing.append(number)
        self.send(pb.Parcel(lane=number, closed=True))

    async def _read(self, frames: AsyncIterator[pb.Parcels]) -> None:
        async for frame in frames:
            self._quiet_pings = None
            for parcel in frame.parcels:
                if parcel.closed:
                    await self._close(parcel.lane, fell_silent=parcel.fell_silent)
                    continue
                try:
                    lane = self.lanes.get(parcel.lane)
                    is_sound = await (self._hear(lane, parcel) if lane else self._open(parcel))
                except (DecodeError, StoreError):
                    is_sound = False
                if not is_sound:
                    await self._close(parcel.lane)
                    self.send(pb.Parcel(lane=parcel.lane, closed=True))
            self._quiet_pings = 0

    async def _write(self, context: Context) -> None:
        while await self._has_news.wait():
            self._has_news.clear()
            parcels, self._unsent = self._unsent, []
            while self._closing:
                await self._close(self._closing.pop())
            try:
                await context.write(pb.Parcels(parcels=parcels))
            except grpc.aio.InternalError:  # The stream broke under the write.
                return

    async def _wait_for_silence(self) -> None:
        """Only wakings that are on time count, so that a busy or paused scheduler takes nobody for silent."""
        while (self._quiet_pings or 0) < QUIET_PINGS:
            began_at, ping_s = time.monotonic(), self.order.ping_s
            await asyncio.sleep(ping_s)
            if self._quiet_pings is not None and time.monotonic() - began_at < LATE * ping_s:
                self._quiet_pings += 1
        self.fell_silent = True

    async def _open(self, parcel: pb.Parcel) -> bool:
        token = self._keyring.of_node(parcel.node)
        member = self._driver.state.fleet.members.get(parcel.node)
        if not (token and member and self.may_speak(token)) or len(self.lanes) >= LANES_MAX:
            return False
        lane = Lane(
            self, parcel.lane, token, Seal(token.digest, self._challenge, parcel.nonce, is_node=False)
        )
        first = lane.read(parcel)
        hello, node = first.hello, member.node
        # A relay could repeat a Hello or hold one back, and an old one would pass for news of a reboot.
        is_new = hello.clock_s > self._sessions.latest_hello_at[node.name]
        is_known = (hello.node, hello.agent_id, hello.boot_id) == (node.name, node.agent_id, node.boot_id)
        if not (is_new and is_known and sessions.is_hello(first)):
            return False
        lane.session, event = self._sessions.open(first, lane)
        self.lanes[lane.number] = lane
        answer = await self._driver.enqueue(event, lambda reply: not isinstance(reply, Refusal), None)
        answer.add_done_callback(lane.on_answer)
        return await self._sessions.hear(lane.session, first)

    async def _hear(self, lane: Lane, parcel: pb.Parcel) -> bool:
        message = lane.read(parcel)
        if message.report.whole:  # By this answer the node knows that its relay passes its beats on.
            lane.put_nowait(pb.SchedulerMessage())
        return self.may_speak(lane.token) and await self._sessions.hear(lane.session, message)

    async def _close(self, number: int, *, fell_silent: bool = False) -> None:
        if lane := self.lanes.pop(number, None):
            lane.session.fell_silent = fell_silent
            await self._sessions.close(lane.session)

    async def _close_all(self) -> None:
        for number in list(self.lanes):
            await self._close(number, fell_silent=self.fell_silent)


class Relays:
    def __init__(self, driver: Driver, keyring: Keyring, all_sessions: Sessions) -> None:
        self._driver, self._keyring, self._sessions = driver, keyring, all_sessions
        self.direct: dict[str, Session] = {}  # These nodes have streams of their own.
        self.by_node: dict[str, Relay] = {}
        self._ordered_at: dict[str, float] = {}
        self._appointed: set[str] = set()  # These have been told to relay, and have yet to.

    @property
    def are_wanted(self) -> bool:
        return self._driver.state.beat_s >= SLOWED_BEATS_MIN * self._driver.settings.beat_s

    async def serve(self, node: str, frames: AsyncIterator[pb.Parcels], context: Context) -> None:
        """Ending the stream dismisses the relay."""
        first, member = await anext(frames, pb.Parcels()), self._driver.state.fleet.members.get(node)
        if not (member and self.are_wanted):
            return
        order = pb.RelayOrder(
            host=member.node.inventory.address,
            port=first.port,
            password=first.password[:64],
            ping_s=self._driver.settings.beat_s,
        )
        relay = self.by_node[node] = Relay(self._driver, self._keyring, self._sessions, order)
        self._appointed.discard(node)
        try:
            await relay.serve(frames, context)
        finally:
            if self.by_node.get(node) is relay:
                del self.by_node[node]
                if relay.fell_silent and (own := self.direct.get(node)):
                    own.fell_silent = True
                    own.outbox.put_nowait(None)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._driver.settings.beat_s)
            state = self._driver.state
            # Nobody is moved while nodes are still arriving, since those need the scheduler more.
            if self.are_wanted and state.listened_s - state.arrived_s > state.settings.beat_s:
                self._assign()

    def _assign(self) -> None:
        """Send nodes that speak directly to a relay of their pod, and appoint one where none has room."""
        now = time.monotonic()
        before = now - ORDER_AGAIN_BEATS * self._driver.state.beat_s
        self._appointed = {each for each in self._appointed if self._ordered_at[each] >= before}
        due = [
            each
            for each in self.direct.keys() - self.by_node
            if self._ordered_at.get(each, -math.inf) < before
        ]
        if not due:
            return
        relays, awaited, orders_left = (
            self._by_pod(self.by_node),
            self._by_pod(self._appointed),
            ORDERS_AT_ONCE,
        )
        for pod, nodes in self._by_pod(due).items():
            for relay in (self.by_node[each] for each in relays.get(pod, ())):
                room = min(max(0, LANES - len(relay.lanes)), orders_left)
                for node in nodes[:room]:
                    self._order(node, pb.SchedulerMessage(use_relay=relay.order), now)
                    orders_left -= 1
                del nodes[:room]
            if not orders_left:
                return
            if pod not in awaited:
                for node in nodes[: -1 : LANES + 1]:  # One that is alone has nobody to relay for.
                    self._appointed.add(node)
                    self._order(node, pb.SchedulerMessage(be_relay=True), now)

    def _order(self, node: str, order: pb.SchedulerMessage, now: float) -> None:
        self._ordered_at[node] = now
        self.direct[node].outbox.put_nowait(order)

    def _by_pod(self, nodes: Iterable[str]) -> dict[tuple[Switch, ...], list[str]]:
        """A pod is here whatever is above a node's own switch."""
        members, pods = self._driver.state.fleet.members, defaultdict(list)
        for name in sorted(each for each in nodes if each in members):
            pods[members[name].node.inventory.path[:-1]].append(name)
        return pods
