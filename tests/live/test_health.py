"""Faults from end to end: real daemons and a real trainer, on devices that only show symptoms."""

import contextlib
import json
import subprocess
import sys

import pytest

from tests.support.driver import FakeDriver
from tests.support.live import TRAINER, until

QUICK = ("probe=3s", "patience_min=20s", "health.straggler=2s", "health.hang_still=4s", "health.starved=2s")


@pytest.fixture
def start(start_cluster, tmp_path):
    rules = tmp_path / "rules.yaml"
    rules.write_text("limits: {sustained: 500ms, clear_after: 1s}\n")

    def start(*agent_settings, nodes=3):
        settings = ("telemetry=200ms", f"rules={rules}", *agent_settings)
        return start_cluster(
            nodes=nodes, gpus_per_node=2, nodes_per_rack=3, scheduler_settings=QUICK, agent_settings=settings
        )

    return start


def train(cluster, *options, **keys):
    command = (*TRAINER, "--steps=100000", "--step-s=0.05", "--save-every=10", *options)
    job = cluster.submit(*command, nodes=2, gpus_per_node=2, procs_per_node="gpu", **keys)
    return cluster.wait_for(job, lambda job: job.checkpoint_step)


def restarted(cluster, job):
    return cluster.wait_for(job, lambda job: job.restarts and job.attempts[-1].resumed_step).attempts


def holds(cluster, node):
    return [hold.owner for hold in cluster.node(node).holds]


@pytest.mark.parametrize("kind", ["xid:79", "link-down"])
def test_a_fatal_fault_is_recovered_from_and_the_repaired_node_returns(start, kind):
    cluster = start()
    job = train(cluster)
    assert cluster.cli("fault", "gpu02", kind).returncode == 0
    first, second = restarted(cluster, job)
    assert (first.cause, first.blame, second.nodes) == ("hardware-fault", "node", ("gpu01", "gpu03"))

    shown = json.loads(cluster.cli("node", "gpu02", "--json").stdout)
    assert (shown["state"], len(shown["devices"]), len(shown["faults"])) == ("held", 2, 1)
    assert [event["kind"] for event in shown["history"]].count("fault-fatal") == 1
    assert "2 simulated H100" in cluster.cli("node", "gpu02").stdout
    assert cluster.cli("retest", "gpu02").returncode == 1

    cluster.bed.fault("gpu02", "clear")
    assert until(lambda: cluster.node("gpu02").state == "ready" and cluster.node("gpu02").probation_until)


def test_a_vanished_gpu_is_found_under_a_job_that_does_not_notice(start):
    cluster = start()
    job = cluster.submit("sleep", "1000", gpus=2)
    cluster.wait_for(job, lambda job: job.state == "running")
    cluster.bed.fault("gpu01", "off-bus", device=1)
    first, _ = cluster.wait_for(job, lambda job: job.restarts).attempts
    assert (first.cause, holds(cluster, "gpu01")) == ("hardware-fault", ["health"])


@pytest.mark.parametrize(("kind", "cause"), [("ecc", "node-unwell"), ("slow", "straggler")])
def test_a_sick_or_slow_device_is_left_with_no_step_lost(start, kind, cause):
    cluster = start()
    job = train(cluster)
    cluster.bed.fault("gpu02", kind, device=1)
    first, second = restarted(cluster, job)
    assert (first.cause, second.resumed_step, second.nodes) == (cause, first.step, ("gpu01", "gpu03"))
    assert cluster.client.node("gpu02").devices[1].id in first.detail


def test_a_hung_rank_is_named_with_its_stack(start):
    cluster = start()
    job = train(cluster)
    cluster.bed.fault("gpu02", "hang", device=1)
    first, _ = restarted(cluster, job)
    assert (first.cause, first.first_failure.rank, first.first_failure.node) == ("hung", 3, "gpu02")
    assert "device.py" in cluster.cli("status", job.id).stdout
    assert "star.py" in cluster.output(job, rank=1, attempt=1)


def test_a_job_that_waits_for_its_data_is_flagged(start):
    cluster = start()
    job = train(cluster, "--step-s=0.01", "--input-s=0.15")
    cluster.wait_for(job, lambda job: job.concerns)
    assert "input pipeline" in cluster.cli("jobs").stdout


def test_a_failing_check_holds_its_node_until_it_passes(start, tmp_path):
    cluster = start(nodes=1)
    (settings := tmp_path / "agent.yaml").write_text(
        f"rules: {tmp_path}/rules.yaml\nsources:\n  checks:\n"
        f"    - {{name: mount, command: 'ls {tmp_path}/mounted', every: 200ms}}\n"
    )
    with agent(cluster, tmp_path, "--simulate=1xH100", f"--settings={settings}"):
        until(
            lambda: [
                hold for node in cluster.client.nodes() for hold in node.holds if "check:mount" in hold.reason
            ]
        )
        (tmp_path / "mounted").touch()
        until(lambda: cluster.node("extra").state == "ready")


def test_the_sites_commands_are_tried_in_turn_and_a_cured_node_returns(start, tmp_path):
    cure = 'test "$PHALANX_FAULT" = 119 && rm "$PHALANX_TESTBED_PART/simulated-faults.json"'
    cluster = start(f"reset_command={cure}", f"reboot_command=echo $PHALANX_NODE >> {tmp_path}/reboots")
    cluster.bed.fault("gpu01", "xid:119")
    cluster.bed.fault("gpu02", "xid:120")
    until(lambda: cluster.client.events(node="gpu01", kind="node-released"))
    until(lambda: (tmp_path / "reboots").exists() and (tmp_path / "reboots").read_text() == "gpu02\n")
    assert holds(cluster, "gpu02") == ["health"]
    until(lambda: "failed: status 1" in cluster.cli("events", "--node=gpu02", "--kind=fault").stdout)


def test_a_driver_that_blocks_makes_its_node_unknown_rather_than_healthy(start, tmp_path):
    cluster, driver = start(nodes=1), FakeDriver(tmp_path / "driver")
    settings = (
        f"rules={tmp_path}/rules.yaml",
        "telemetry=200ms",
        "sources.nvml_timeout=2s",
        "sources.kernel_log=null",
    )
    with agent(cluster, tmp_path, *(f"--set={each}" for each in settings), env=driver.environment):
        until(lambda: [node for node in cluster.client.nodes() if node.name == "extra" and node.readings])
        driver.change(1, {"hangs": "PowerUsage"})
        until(lambda: "health" in holds(cluster, "extra"))
        assert "unresponsive" in [fault.code for fault in cluster.node("extra").faults]
        until(lambda: not cluster.node("extra").readings)


def test_a_drain_waits_for_the_jobs_own_checkpoint(start):
    cluster = start()
    job = train(cluster)
    assert cluster.cli("drain", "gpu01", "--at-checkpoint", "--deadline=10m", "--wait").returncode == 0
    assert cluster.node("gpu01").jobs == ()
    assert restarted(cluster, job)[0].cause == "drained"


def test_the_timeline_is_paged_filtered_and_shown_as_text(cluster):
    for number in range(300):
        cluster.client.drain("gpu[01-04]", reason=f"[bold]{number}")
    cluster.client.undrain("gpu[01-04]")
    drains = cluster.client.events(kind="node-drained")
    assert len(drains) == 1200
    assert [event.id for event in drains] == sorted({event.id for event in drains})
    assert cluster.client.events(kind="node-drained", after_id=drains[-3].id) == drains[-2:]
    [line] = cluster.cli(
        "events", "--node=gpu02", "--kind=node-dr", "--last=1", "--since=1h"
    ).stdout.splitlines()
    assert line.endswith("[bold]299")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["node", "gpu1"], "did you mean 'gpu01'"),
        (["events", "--node=nope"], "no node 'nope'"),
        (["events", "--since=5"], "--since"),
        (["retest", "gpu09"], "no node 'gpu09'"),
        (["drain", "gpu01", "--deadline=soon"], "--deadline"),
        (["fault", "gpu01", "xid:x"], "overheat"),
        (["fault", "gpu01", "slow", "--device=8"], "devices 0 to 7"),
    ],
)
def test_a_slip_is_explained(cluster, arguments, words):
    result = cluster.cli(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr


@contextlib.contextmanager
def agent(cluster, directory, *flags, env=None):
    """One more node, called `extra`."""
    token = cluster.bed.directory / "scheduler" / "node.token"
    command = [sys.executable, "-m", "phalanx", "agent", "--name=extra", f"--token-file={token}", *flags]
    command.append("--set=allow_root=true")
    process = subprocess.Popen([*command, f"--state-dir={directory}/extra"], env=cluster.env | (env or {}))
    try:
        yield
    finally:
        process.terminate()
        process.wait(60)
