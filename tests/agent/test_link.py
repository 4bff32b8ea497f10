"""A real agent, against a scheduler whose every word the test chooses."""

import asyncio
import os
import subprocess
import sys
import time

import grpc

from phalanx_proto.transport import SERVER_OPTIONS, new_token
from phalanx_proto.v1 import agents_pb2 as pb
from phalanx_proto.v1 import agents_pb2_grpc

OVER_TWO_BEATS_S = 2.5


class SlowScheduler(agents_pb2_grpc.AgentsServicer):
    def __init__(self):
        self.after_hello = asyncio.Queue()

    async def Attach(self, messages, context):
        await anext(messages)
        await asyncio.sleep(OVER_TWO_BEATS_S)
        orders = pb.Orders(cluster_id="slow", epoch=1, version=1, whole=True, beat_s=0.1)
        await context.write(pb.SchedulerMessage(orders=orders))
        async for message in messages:
            self.after_hello.put_nowait(message)


def test_an_agent_does_not_beat_until_its_hello_is_answered(tmp_path):
    async def first_report():
        server, scheduler = grpc.aio.server(), SlowScheduler()
        agents_pb2_grpc.add_AgentsServicer_to_server(scheduler, server)
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        flags = f"--scheduler=127.0.0.1:{port}", "--name=n1", "--simulate=1xH100", "--set=allow_root=true"
        agent = subprocess.Popen(
            [sys.executable, "-m", "phalanx", "agent", *flags],
            env=os.environ | {"PHALANX_HOME": str(tmp_path), "PHALANX_TOKEN": new_token()},
        )
        try:
            return (await asyncio.wait_for(scheduler.after_hello.get(), 60)).report
        finally:
            agent.terminate()
            await asyncio.to_thread(agent.wait, 60)
            await server.stop(None)

    assert asyncio.run(first_report()).orders_version == 1


def test_the_scheduler_keeps_a_fleet_in_line_for_longer_than_it_takes_to_let_it_in():
    """gRPC ignores an option that it does not know, so this one is shown to work, at one second."""
    options, wait = dict(SERVER_OPTIONS), "grpc.server_max_unrequested_time_in_server"
    assert options[wait] >= 300

    async def answers():
        server = grpc.aio.server(options=list((options | {wait: 1}).items()))
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            grpc.channel_ready_future(channel).result(60)
            calls = [channel.unary_unary("/no/such").future(b"") for _ in range(3)]
            time.sleep(OVER_TWO_BEATS_S)  # The loop is busy.
            codes = {await asyncio.to_thread(call.code) for call in calls}
        await server.stop(None)
        return codes

    assert grpc.StatusCode.CANCELLED in asyncio.run(answers())
