"""A node leaves a relay that passes on no answers, however the relay plays for time."""

import asyncio
import time

from phalanx_agent.relaying.lane import Lane
from phalanx_agent.relaying.wire import PING, Wire
from phalanx_proto.v1 import agents_pb2 as pb


async def test_a_new_lane_gets_no_more_time_than_the_last_had_left():
    async def answer_only_pings(reader, writer):
        wire = Wire(reader, writer)
        while await wire.receive(1000) is not None:
            wire.send(PING)
        wire.close()

    async with await asyncio.start_server(answer_only_pings, "127.0.0.1", 0) as relay:
        order = pb.RelayOrder(host="127.0.0.1", port=relay.sockets[0].getsockname()[1], ping_s=0.01)
        beat_s = 3600.0
        opening = Lane.open(order, "gpu01", "token", lambda: beat_s, time.monotonic() - 2 * beat_s)

        assert await asyncio.wait_for(opening, 20) is None
