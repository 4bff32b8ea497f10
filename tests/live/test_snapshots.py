"""Snapshots in memory on a real testbed, with the trainer that needs no PyTorch."""

import contextlib
import os
import re
import signal
import socket
import ssl
import subprocess

import psutil
import pytest

from tests.support import keepers
from tests.support.accounts import as_nobody
from tests.support.live import TRAINER, until
from tests.support.needs import need

STEPS = 150


@pytest.fixture
def bed(start_cluster):
    return start_cluster(nodes=6, nodes_per_rack=3, gpus_per_node=2, scheduler_settings=("probe=3s",))


def train(cluster, *flags, step_s=0.04, **keys):
    keys = {"nodes": 2, "gpus_per_node": 2, "procs_per_node": "gpu", **keys}
    return cluster.submit(
        *TRAINER,
        f"--steps={STEPS}",
        f"--step-s={step_s}",
        "--save-every=10000",
        "--snapshots",
        *flags,
        **keys,
    )


def with_snapshot(cluster, job):
    return cluster.wait_for(job, lambda job: job.attempts and job.attempts[-1].snapshot_step).attempts[-1]


def weights(cluster, job):
    assert cluster.wait(job).state == "succeeded", cluster.output(job)
    return re.findall(r"weights sha256 (\w+)", cluster.output(job))


@pytest.mark.parametrize("place", [0, 1])
def test_a_lost_node_is_replaced_in_its_rank_and_the_job_goes_on_from_memory(bed, place):
    calm, job = weights(bed, train(bed, step_s=0)), train(bed)
    first = with_snapshot(bed, job)

    bed.bed.fault(first.nodes[place], "kill")

    assert weights(bed, job) == calm
    second = bed.wait(job).attempts[1]
    assert [one == other for one, other in zip(first.nodes, second.nodes, strict=True)] == [
        place != 0,
        place != 1,
    ]
    assert second.recovery.from_memory and second.resumed_step >= first.snapshot_step
    assert bed.wait(job).checkpoint_step is None
    assert all("from memory" in bed.cli(view, job.id).stdout for view in ("status", "goodput"))
    assert bed.client.goodput(job.id).recoveries[0].starting_s == second.recovery.starting_s
    until(lambda: not [node for node in ("gpu01", "gpu02", "gpu03") if keepers.of(bed, node)])


def test_a_job_on_one_node_fetches_its_snapshot_from_the_node_that_it_has_left(bed):
    job = train(bed, nodes=1)
    first = with_snapshot(bed, job)
    assert bed.client.goodput(job.id).snapshot_step >= first.snapshot_step

    bed.bed.fault(first.nodes[0], "xid:79")

    second = bed.wait(job).attempts[1]
    assert "no partner" in first.snapshot_note
    assert second.nodes != first.nodes and second.recovery.from_memory


@pytest.mark.parametrize(
    ("damaged", "from_memory"), [([], True), ([0], False)], ids=["one-copy", "the-last-copy"]
)
def test_a_damaged_part_is_never_used(bed, damaged, from_memory):
    calm, job = weights(bed, train(bed, step_s=0)), train(bed)
    nodes = with_snapshot(bed, job).nodes
    with keepers.frozen_ranks(bed, nodes):
        for node in (nodes[1], *(nodes[each] for each in damaged)):
            keepers.damage(keepers.of(bed, node))
        bed.bed.fault(nodes[1], "xid:79")
        bed.wait_for(job, lambda job: job.attempts[0].ended_at)

    assert weights(bed, job) == calm
    assert bed.wait(job).attempts[1].recovery.from_memory is from_memory


@pytest.mark.parametrize("fault", ["power-off", "kill"])
def test_a_silent_node_is_given_up_long_before_its_next_beat_is_missed(start_cluster, fault):
    slow = start_cluster(nodes=3, gpus_per_node=2, scheduler_settings=("beat=40s",))
    job = train(slow, f"--steps={100 * STEPS}")
    nodes = with_snapshot(slow, job).nodes

    with keepers.frozen_ranks(slow, nodes[:1]):  # Under `srun`, no rank's failure tells of the loss either.
        slow.bed.fault(nodes[1], fault)
        lost = slow.wait_for(job, lambda job: job.attempts[0].ended_at).attempts[0]

    assert (lost.cause, lost.blame) == ("node-lost", "node")
    assert "answers neither its partner nor a probe" in [
        each.text for each in slow.client.events(node=nodes[1])
    ]


def test_a_keeper_that_stops_answering_costs_a_healthy_node_nothing_and_one_that_dies_is_replaced(bed):
    job = train(bed, f"--steps={100 * STEPS}")
    nodes = with_snapshot(bed, job).nodes
    keeper = keepers.of(bed, nodes[1])
    os.kill(keeper, signal.SIGSTOP)
    status = bed.bed.directory / nodes[0] / f"tasks/{job.id}.1/status.json"
    until(lambda: int(re.search(r'"silences":(\d+)', status.read_text())[1]) >= 4)
    step = bed.client.status(job.id).step

    os.kill(keeper, signal.SIGKILL)

    assert bed.wait_for(job, lambda job: job.attempts[-1].snapshot_step > step + 10).restarts == 0


def test_snapshots_that_do_not_fit_leave_the_job_to_its_disk_and_say_so(bed):
    job = train(bed, "--snapshot-mib=64", f"--steps={100 * STEPS}", memory_per_node="512M")

    attempt = bed.wait_for(job, lambda job: job.attempts and job.attempts[0].warning).attempts[0]

    assert "ask for more with --memory-per-node" in attempt.warning
    assert attempt.snapshot_step is None


def test_a_stranger_can_neither_read_nor_plant_a_snapshot(bed):
    need(os.geteuid() == 0, "only root can act as another account")
    keeper = keepers.of(bed, with_snapshot(bed, train(bed, f"--steps={100 * STEPS}")).nodes[0])
    ends = psutil.Process(keeper).net_connections("all")
    name = next(each.laddr for each in ends if each.family == socket.AF_UNIX and each.laddr)
    address = next(each.laddr for each in ends if each.status == psutil.CONN_LISTEN)
    hello = b'{"series": "", "attempt": 1, "reports": ""}'
    ask = f"""
import contextlib, socket
link = socket.socket(socket.AF_UNIX)
link.connect("\\0" + {name[1:]!r})
with contextlib.suppress(ConnectionError):
    link.sendall({len(hello).to_bytes(4, "big") + hello!r})
    assert not link.recv(1)
"""
    python = ["/usr/bin/python3", "-c", ask]

    assert [
        subprocess.run(each, capture_output=True).returncode for each in (python, as_nobody() + python)
    ] == [1, 0]
    assert subprocess.run([*as_nobody(), "ls", f"/proc/{keeper}/fd"], capture_output=True).returncode
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
    with trusting.wrap_socket(socket.create_connection(address, 60)) as link, contextlib.suppress(OSError):
        link.sendall((16).to_bytes(4, "big") + b'{"verb": "ping"}')
        assert not link.recv(1)
