"""Real agents speak through one of their own, which dies, freezes and lies."""

import asyncio
import contextlib
import dataclasses
import os
import signal

import grpc
import psutil
import pytest

from phalanx_proto.convert import to_message
from phalanx_proto.protocol import Agent, Hello, Inventory, Report
from phalanx_proto.sealing import Seal
from phalanx_proto.transport import authorization, digest, new_token
from phalanx_proto.v1 import agents_pb2 as pb
from phalanx_proto.v1 import agents_pb2_grpc
from tests.support.live import LiveCluster, until

NODES = ("gpu01", "gpu02", "gpu03")
# With three nodes, this slows the beat from 0.4 s to 3 s.
SETTINGS = ("beat=400ms", "beats_per_second=1")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    shared = LiveCluster(tmp_path_factory.mktemp("cluster"))
    try:
        shared.up(nodes=len(NODES), scheduler_settings=SETTINGS)
        yield shared
    finally:
        shared.close()


def relay_of(cluster):
    """Return the relay and its neighbours, once both of those are connected to it and ready."""

    def find():
        sockets = {name: psutil.Process(cluster.bed.pid(name)).net_connections() for name in NODES}
        for name in NODES:
            ports = {each.laddr for each in sockets[name] if each.status == psutil.CONN_LISTEN}
            led = [other for other in NODES if any(each.raddr in ports for each in sockets[other])]
            if len(led) == 2 and all(node.state == "ready" for node in cluster.client.nodes()):
                return name, led
        return None

    return until(find)


def suspected(cluster):
    return [(event.node, event.text) for event in cluster.client.events(kind="node-suspect")]


def test_jobs_and_their_logs_go_through_a_relay_and_outlive_it_and_the_scheduler(cluster, tmp_path):
    relay, neighbours = relay_of(cluster)
    script = f"echo $PHALANX_NODE; until [ -e {tmp_path}/done ]; do sleep 0.05; done"
    job = cluster.submit("sh", "-c", script, nodes=2, nodelist=",".join(neighbours))
    until(lambda: sorted(cluster.output(job).split()) == neighbours)

    for victim in ("scheduler", relay):
        os.kill(cluster.bed.pid(victim), signal.SIGKILL)
        until(lambda victim=victim: not cluster.bed.pid(victim))
        cluster.up()
        assert relay_of(cluster)[0] == relay or victim == relay

    (tmp_path / "done").touch()
    assert [attempt.cause for attempt in cluster.wait(job).attempts] == ["completed"]
    assert not cluster.client.events(kind="node-lost")


def test_a_relay_tells_of_a_silent_neighbour_and_a_silent_relay_loses_no_node(cluster):
    relay, neighbours = relay_of(cluster)

    cluster.bed.fault(neighbours[0], "freeze")
    until(lambda: (neighbours[0], "has fallen silent, or its relay has") in suspected(cluster))
    cluster.bed.fault(neighbours[0], "thaw")
    until(lambda: cluster.node(neighbours[0]).state == "ready")

    relay, neighbours = relay_of(cluster)
    cluster.bed.fault(relay, "freeze")
    job = cluster.submit("true", nodes=2, nodelist=",".join(neighbours))
    assert [attempt.cause for attempt in cluster.wait(job).attempts] == ["completed"]
    until(lambda: (relay, "has fallen silent, or its relay has") in suspected(cluster))
    cluster.bed.fault(relay, "thaw")
    assert {event.node for event in cluster.client.events(kind="node-lost")} <= {relay}


async def test_a_relay_can_neither_forge_nor_repeat_what_a_node_says(cluster):
    """The test is both the relay and an honest node, whose token the relay does not have."""
    tokens = {name: new_token() for name in ("liar", "honest")}
    joining = authorization((cluster.bed.directory / "scheduler" / "node.token").read_text().strip())
    inventory = Inventory((), "127.0.0.1", "H100", (), 1, 1 << 30, True, 20000, 256)
    hello = Hello("honest", "agent", "boot", "", 0, inventory, Report(1, True, (), 0, 1.0), 1.0, Agent())

    def message(**changes):
        return pb.AgentMessage(hello=to_message(pb.Hello, dataclasses.replace(hello, **changes)))

    async with grpc.aio.insecure_channel(cluster.client.address) as channel:
        stub = agents_pb2_grpc.AgentsStub(channel)
        for name, token in tokens.items():
            await stub.Join(pb.JoinRequest(node=name, digest=digest(token)), metadata=joining)
            await stub.Attach(iter([message(node=name)]), metadata=authorization(token)).read()
        unsent = []

        async def frames():  # A relay that sends none is taken for dead.
            while True:
                yield pb.Parcels(parcels=[unsent.pop() for _ in unsent])
                await asyncio.sleep(0.05)

        call = stub.Relay(frames(), metadata=authorization(tokens["liar"]))
        challenge, lanes = (await call.read()).challenge, iter(range(1, 100))

        async def is_answered(token, **changes):
            seal, lane = Seal(digest(token), challenge, b"nonce", is_node=True), next(lanes)
            sealed = seal.close(message(**changes).SerializeToString())
            unsent.append(pb.Parcel(lane=lane, node="honest", nonce=b"nonce", sealed=sealed))
            while True:
                for parcel in (each for each in (await call.read()).parcels if each.lane == lane):
                    if parcel.closed:
                        return False
                    orders = pb.SchedulerMessage.FromString(seal.open(parcel.sealed)).orders
                    assert orders.cluster_id and orders.cluster_id.encode() not in parcel.sealed
                    return True

        assert not await is_answered(tokens["liar"], clock_s=2.0)
        assert not await is_answered(tokens["honest"], clock_s=2.0, node="gpu01")
        assert not await is_answered(tokens["honest"], clock_s=2.0, boot_id="earlier")
        assert await is_answered(tokens["honest"], clock_s=2.0)
        assert not await is_answered(tokens["honest"], clock_s=2.0)
        call.cancel()


def test_a_revoked_relay_sends_its_neighbours_away(tmp_path):
    def listeners():
        return sum(each.status == psutil.CONN_LISTEN for each in agent.net_connections())

    with contextlib.closing(LiveCluster(tmp_path)) as cluster:
        cluster.up(nodes=len(NODES), scheduler_settings=SETTINGS)
        relay, _ = relay_of(cluster)
        agent = psutil.Process(cluster.bed.pid(relay))
        before = listeners()

        cluster.client.revoke_tokens(relay, node=True)

        until(lambda: listeners() < before)
