"""A node's stream to the scheduler by way of a relay. To the link it looks like a call of `Attach`.

The node trusts its relay with nothing. It leaves one that stops answering its pings, or through which the
scheduler's answers to its beats stop coming, and does so before the scheduler would think it lost.
"""

import asyncio
import math
import os
import time
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING

from phalanx_agent.relaying.wire import PING, SILENT_PINGS, Wire
from phalanx_proto.transport import MESSAGE_BYTES_MAX, NONCE_BYTES, digest
from phalanx_proto.v1 import agents_pb2 as pb

if TYPE_CHECKING:
    from phalanx_proto.sealing import Seal

CONNECT_S = 1.0
UNANSWERED_BEATS_MAX = 1.5
GREETING_WAIT_MAX_S = 30.0  # A scheduler that has just started waits twice as long for each node.


class Lane:
    _seal: "Seal"

    def __init__(
        self, wire: Wire, node: str, ping_s: float, beat_s: Callable[[], float], answered_at: float
    ) -> None:
        self.scheduler = ""  # The relay says that this one leads.
        self._wire, self._ping_s, self._beat_s = wire, ping_s, beat_s
        self._head = pb.Parcel(node=node, nonce=os.urandom(NONCE_BYTES))
        self._quiet_pings, self._has_given_up = 0, False
        self.answered_at, self._greeted_at = answered_at, -math.inf
        self._pinging = asyncio.create_task(self._ping())

    @classmethod
    async def open(
        cls, order: pb.RelayOrder, node: str, token: str, beat_s: Callable[[], float], answered_at: float
    ) -> "Lane | None":
        """Wait until the relay has a scheduler, or return None if it cannot be used.

        `answered_at` goes on from the lane before, so that a relay gains no time by closing one.
        """
        from phalanx_proto.sealing import Seal  # The ciphers take 6 MB, which a small cluster's agents save.

        try:
            wire = Wire(*await asyncio.wait_for(asyncio.open_connection(order.host, order.port), CONNECT_S))
        except (OSError, OverflowError):
            return None
        wire.send(pb.Parcel(password=order.password))
        lane, greeting = cls(wire, node, order.ping_s, beat_s, answered_at), None
        try:
            async with asyncio.timeout(GREETING_WAIT_MAX_S):
                greeting = await lane._receive()
        except TimeoutError:
            return None
        finally:
            if greeting is None:
                lane.cancel()
        if greeting is None:
            return None
        lane.scheduler, lane._greeted_at = greeting.scheduler, time.monotonic()
        lane._seal = Seal(digest(token), greeting.nonce, lane._head.nonce, is_node=True)
        return lane

    async def write(self, message: pb.AgentMessage, *, can_wait: bool = False) -> None:
        parcel, self._head = self._head, pb.Parcel()
        parcel.sealed, parcel.can_wait = self._seal.close(message.SerializeToString()), can_wait
        self._wire.send(parcel)

    async def done_writing(self) -> None:
        self._wire.send(pb.Parcel(closed=True))

    def cancel(self) -> None:
        self._pinging.cancel()
        self._wire.close()

    @property
    def was_closed_by_relay(self) -> bool:
        """A relay closes its lanes when it loses the scheduler, and is then worth coming back to."""
        return not self._has_given_up

    async def __aiter__(self) -> AsyncIterator[pb.SchedulerMessage]:
        while parcel := await self._receive():
            if (message := self._seal.open(parcel.sealed)) is None:
                self._has_given_up = True
                return
            self.answered_at = time.monotonic()
            yield pb.SchedulerMessage.FromString(message)

    async def _receive(self) -> pb.Parcel | None:
        while (parcel := await self._wire.receive(MESSAGE_BYTES_MAX)) is not None:
            self._quiet_pings = 0
            if parcel != PING:
                break
        return parcel

    async def _ping(self) -> None:
        while self._quiet_pings < SILENT_PINGS and time.monotonic() < self._answer_due_at():
            self._wire.send(PING)
            self._quiet_pings += 1
            await asyncio.sleep(self._ping_s)
        self._has_given_up = True
        self._wire.close()

    def _answer_due_at(self) -> float:
        """A beat may wait for one ping at the relay, and a Hello behind those of a fleet."""
        beat_s = self._beat_s()
        return max(self.answered_at + UNANSWERED_BEATS_MAX * beat_s + self._ping_s, self._greeted_at + beat_s)
