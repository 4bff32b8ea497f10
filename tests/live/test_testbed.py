"""`up`, `down` and `fault`, and the two daemons started by hand."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from phalanx_common.credentials import Credentials, client_file, read_credentials, write_credentials
from tests.support.live import LiveCluster, processes_with, until


class User(LiveCluster):
    """Someone with an empty home and a shell."""

    def __init__(self, directory):
        super().__init__(directory)
        self.env["STARTED_BY"] = str(directory)
        self._started = []

    def json(self, command, *arguments):
        done = self.cli(command, "--json", *arguments)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def start(self, *arguments, **pipes):
        command = [sys.executable, "-m", "phalanx", *map(str, arguments)]
        self._started.append(process := subprocess.Popen(command, cwd=self.work, env=self.env, **pipes))
        return process

    def processes(self):
        return processes_with("STARTED_BY", self.env["STARTED_BY"])

    def close(self):
        for process in self._started:
            process.kill()
            process.communicate()
        super().close()


@pytest.fixture
def user(tmp_path):
    with contextlib.closing(User(tmp_path / "user")) as someone:
        yield someone


def test_up_starts_only_what_is_missing_and_down_leaves_nothing(user):
    first = user.json("up", "--nodes", 2, "--gpus-per-node", 4, "--accelerator", "mi300x", "--detach")
    assert [(node["state"], node["gpus"], node["accelerator"]) for node in user.json("nodes")] == [
        ("ready", 4, "MI300X")
    ] * 2
    assert user.cli("run", "--gpus", 2, "--", "printenv", "ROCR_VISIBLE_DEVICES").stdout == "0,1\n"
    job = user.json("submit", "--", "sh", "-c", "setsid sleep 600 & wait")
    until(lambda: "sleep" in [process.name() for process in user.processes()])

    client_file(user.bed.home).unlink()
    assert user.json("up", "--detach") == first
    different = user.cli("up", "--nodes", 3, "--set", "beat=2s", "--detach")
    assert "without beat=2s" in different.stderr
    assert (different.returncode, "phalanx down" in different.stderr) == (2, True)

    os.kill(first["scheduler_pid"], signal.SIGKILL)
    os.kill(first["nodes"][1]["pid"], signal.SIGKILL)
    until(lambda: not user.bed.pid("scheduler") and not user.bed.pid("gpu02"))
    second = user.json("up", "--detach")
    assert (second["address"], second["metrics_url"]) == (first["address"], first["metrics_url"])
    assert second["scheduler_pid"] != first["scheduler_pid"]
    assert [old == new for old, new in zip(first["nodes"], second["nodes"], strict=True)] == [True, False]
    assert user.json("status", job["id"])["state"] == "running"

    assert user.cli("down").returncode == 0
    assert user.processes() == []
    assert user.cli("down").returncode == 0
    assert "is down" in user.cli("fault", "gpu01", "freeze").stderr


def test_a_testbed_keeps_its_history_and_may_change_once_it_is_down(user):
    user.json("up", "--nodes", 1, "--detach")
    job = user.json("submit", "--gpus", 8, "--", "sleep", 600)
    user.cli("down")

    user.json("up", "--nodes", 2, "--gpus-per-node", 2, "--detach")

    assert user.cli("wait", job["id"]).returncode == 130
    assert [(node["state"], node["free_gpus"]) for node in user.json("nodes")] == [("ready", 2)] * 2


def test_up_in_the_foreground_ends_with_ctrl_c(user):
    def as_from_a_terminal():  # Tests that a script runs in the background inherit a deaf ear to Ctrl-C.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    up = user.start("up", "--nodes", 1, "--json", stdout=subprocess.PIPE, preexec_fn=as_from_a_terminal)
    assert json.loads(up.stdout.readline())["nodes"][0]["name"] == "gpu01"

    up.send_signal(signal.SIGINT)

    assert up.wait(120) == 0
    assert user.processes() == []


def test_two_homes_never_interfere(user, start_cluster):
    other = start_cluster(nodes=1, scheduler_settings=("patience_min=20s",))
    job = other.submit("sleep", "600")
    assert user.json("up", "--nodes", 1, "--detach")["address"] != other.client.address
    assert user.json("jobs") == []

    user.cli("fault", "gpu01", "power-off")
    user.cli("down")

    assert user.processes() == []
    assert other.wait_for(job, lambda now: now.state == "running").restarts == 0
    assert other.wait(other.submit("true")).state == "succeeded"


def test_up_down_and_fault_leave_a_real_clusters_credentials_alone(user):
    real = Credentials("127.0.0.1:0", "a-real-token")
    write_credentials(user.bed.home, real)

    refused = user.cli("up", "--detach")

    assert (refused.returncode, "real cluster" in refused.stderr) == (2, True)
    assert user.cli("down", "--erase").returncode == 0
    assert user.cli("fault", "gpu01", "power-off").returncode == 2
    assert read_credentials(user.bed.home) == real


@pytest.mark.parametrize(
    ("flag", "word"), [("--nodes=0", "--nodes"), ("--accelerator=V2", "H100"), ("--set=beet=1s", "beat")]
)
def test_up_starts_nothing_on_bad_input(user, flag, word):
    done = user.cli("up", flag, "--detach")

    assert (done.returncode, word in done.stderr) == (2, True), done.stderr
    assert user.processes() == []


def test_faults_silence_a_node_until_they_are_undone(start_cluster):
    cluster = start_cluster(nodes=1, scheduler_settings=("patience_min=30s",))
    job = cluster.submit("sh", "-c", "echo $$; exec sleep 600")
    rank = psutil.Process(int(until(lambda: cluster.output(job))))

    def fault(kind, state):
        assert cluster.cli("fault", "gpu01", kind).returncode == 0
        until(lambda: cluster.node("gpu01").state == state)

    fault("freeze", "suspect")
    assert rank.status() == psutil.STATUS_STOPPED
    fault("thaw", "ready")
    assert rank.status() == psutil.STATUS_SLEEPING

    cluster.cli("fault", "gpu01", "kill")
    assert not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE
    for node, kind in (("gpu01", "thaw"), ("gpu01", "melt"), ("gpu09", "freeze")):
        assert cluster.cli("fault", node, kind).returncode == 2
    fault("clear", "ready")
    job = cluster.wait_for(job, lambda now: now.restarts and now.state == "running")
    assert (job.attempts[0].cause, job.attempts[0].blame) == ("node-lost", "node")


def test_a_scheduler_and_an_agent_started_by_hand_make_a_cluster(user):
    scheduler = user.start("scheduler")
    until(lambda: read_credentials(user.bed.home))
    assert client_file(user.bed.home).stat().st_mode & 0o777 == 0o600
    assert read_credentials(user.bed.home).address.startswith("127.0.0.1:")
    assert "no node has joined" in user.cli("submit", "--", "true").stderr

    token = user.bed.home / "scheduler" / "node.token"
    flags = ("--location", "pod=p1,rack=r3", "--token-file", token, "--set", "allow_root=true")
    agent = user.start("agent", "--name", "box", *flags)
    [node] = until(lambda: user.json("nodes"))

    assert [switch["name"] for switch in node["path"]] == ["p1", "r3"]
    assert user.cli("run", "--within", "pod", "--", "printenv", "PHALANX_NODE").stdout == "box\n"
    for twin in (user.cli("scheduler"), user.cli("agent", "--name", "box")):
        assert (twin.returncode, "Traceback" in twin.stderr) == (1, False), twin.stderr
    assert user.cli("down").returncode == 0
    assert user.json("nodes")
    for daemon in (agent, scheduler):
        daemon.terminate()
        assert daemon.wait(60) == 0
    until(lambda: not user.processes())
