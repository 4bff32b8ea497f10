"""The scheduler is upgraded first, so it meets messages that lack its newer fields, or have some it lacks.

These peers speak by field number, with only the fields that the API began with.
"""

import queue
from dataclasses import replace

import grpc
import pytest

from phalanx_common.credentials import read_credentials
from phalanx_proto.protocol import PROTOCOL
from phalanx_proto.transport import authorization, digest, new_token
from phalanx_proto.v1 import agents_pb2, scheduler_pb2
from phalanx_tools import doctor
from tests.support.live import until


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def message(*fields):
    """Of numbers and their values, and with two fields that no release knows."""

    def field(number, value):
        if isinstance(value, int):
            return varint(number << 3) + varint(value)
        data = value.encode() if isinstance(value, str) else value
        return varint(number << 3 | 2) + varint(len(data)) + data

    return b"".join(field(*each) for each in (*fields, (9000, 7), (9001, "unknown")))


@pytest.fixture
def peer(start_cluster):
    cluster = start_cluster(nodes=1, scheduler_settings=("probe=30s", "patience_min=30s", "beat=10s"))
    credentials = read_credentials(cluster.bed.home)
    with credentials.route.channel(credentials.address, grpc) as channel:
        yield cluster, channel, authorization(credentials.token)


@pytest.mark.parametrize("protocol", [0, PROTOCOL])
def test_an_older_clients_job_runs_on_an_agent_only_if_it_speaks_this_protocol(peer, protocol):
    cluster, channel, as_admin = peer

    def call(method, *fields):
        return channel.unary_unary(f"/phalanx.v1.{method}")(message(*fields), metadata=as_admin, timeout=60)

    call("Agents/Join", (1, "old"), (2, digest(token := new_token())))
    inventory = message((2, "127.0.0.1"), (3, "Z1"), (4, "0"), (5, 8), (6, 1 << 34), (8, 20_000), (9, 256))
    agent = [(9, message((6, protocol)))] if protocol else []
    report = message((1, 1), (2, True))
    hello = message((1, "old"), (2, "agent"), (3, "boot"), (6, inventory), (7, report), *agent)
    (said := queue.Queue()).put(message((1, hello)))
    heard = channel.stream_stream("/phalanx.v1.Agents/Attach")(
        iter(said.get, None), metadata=authorization(token), timeout=120
    )
    try:
        all_orders = (agents_pb2.SchedulerMessage.FromString(each).orders for each in heard)
        assert next(all_orders).whole
        said.put(message())  # Of a kind that the scheduler does not know.
        until(lambda: cluster.node("old").state == ("ready" if protocol else "held"))

        spec = message((1, "true"), (12, "old"), (16, "/"))
        job = scheduler_pb2.Job.FromString(call("Scheduler/SubmitJob", (1, spec)))
        if not protocol:
            assert [hold.owner for hold in cluster.node("old").holds] == ["upgrade"]
            info, node = cluster.client.info(), cluster.node("old")
            same_number = replace(node, agent=replace(node.agent, version=info.version))
            assert "old: an older build" in doctor._versions(info, [same_number]).detail
            assert "must be upgraded" in doctor._isolation([node]).detail
            assert cluster.client.status(job.id).state == "queued"
            return
        orders = next(each for each in all_orders if each.tasks)
        assert list(orders.tasks[0].launch.command) == ["true"]

        task = message((1, message((1, job.id), (2, 1))), (2, True), (4, message((1, 1))), (5, True))
        said.put(message((2, message((1, 2), (2, True), (3, task), (4, orders.version)))))
        assert cluster.wait(job).state == "succeeded"
        assert scheduler_pb2.Job.FromString(call("Scheduler/GetJob", (1, job.id))).HasField("ended_at")
        for command in ("nodes",), ("node", "old"), ("status", job.id):
            assert cluster.cli(*command).returncode == 0
    finally:
        said.put(None)
        heard.cancel()
