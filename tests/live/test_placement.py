"""Prices, data, pools, power and circuits, as a user of a cluster file meets them."""

import contextlib
import json
import os
import re
import signal
from pathlib import Path

import pytest

from phalanx_scheduler.server.optics import simulated
from tests.support.live import TRAINER, LiveCluster, is_listening, until

EXAMPLES = Path(__file__).parents[2] / "examples" / "clusters"
ENDLESS = [*TRAINER, "--steps", "1000000", "--step-s", "0.02", "--save-every", "1000000"]

TWO_SITES = """
sites:
  east: {gbps: 100, egress_per_gb: 0.02}
  west: {gbps: 100}
nodes:
  - {name: fast, names: "h[1-2]", accelerator: H100, site: east, levels: {rack: 2}, price: {per_hour: 8}}
  - {name: cheap, names: a1, accelerator: A100-80GB, site: west, price: {per_hour: 1}}
  - name: rented
    names: "s[1-3]"
    accelerator: MI300X
    site: west
    tenure: spot
    price: {per_hour: 50}
    grow: {command: testbed, idle: 1s}
datasets:
  c4: {size: 100G, at: [east]}
staging:
  command: >-
    cd "$PHALANX_HOME";
    echo $PHALANX_DATASET $PHALANX_FROM_SITE $PHALANX_TO_SITE $PHALANX_BYTES >> staged;
    until [ -e arrived ]; do sleep 0.05; done
"""

# Hosts of half a cube, so that three cubes take six processes and not 48.
THREE_CUBES = """
nodes:
  - names: "tpu[1-6]"
    accelerator: TPU-v4
    gpus_per_node: 32
    torus: {chips: 4x4x12, host: 4x4x2, optical: true}
"""


class User(LiveCluster):
    def start(self, text):
        (self.work / "cluster.yaml").write_text(text)
        patient = ("--set", "probe=3s", "--set", "patience_min=20s")  # For a busy test machine.
        self.says("up", "--detach", "--cluster-file", "cluster.yaml", *patient)
        self.client = self.bed.client(retry_s=60)
        return self

    def says(self, *arguments):
        done = self.cli(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def json(self, *arguments):
        return json.loads(self.says(*arguments, "--json"))

    def submits(self, *arguments):
        return self.client.status(self.says("submit", *arguments).strip())

    def training(self, job, attempt):
        return self.wait_for(job, lambda now: len(now.attempts) == attempt and is_listening(now))


@pytest.fixture(scope="module")
def two_sites(tmp_path_factory):
    with contextlib.closing(User(tmp_path_factory.mktemp("two-sites"))) as user:
        yield user.start(TWO_SITES)


@pytest.fixture
def user(two_sites):
    yield two_sites
    for job in two_sites.client.jobs():
        two_sites.wait(two_sites.client.cancel(job.id))
    for budget in two_sites.client.power_budgets():
        two_sites.client.set_power_limit(budget.where.level, budget.where.name, None)


def row(table, label):
    rows = (re.split(r"  +", line.strip()) for line in table.splitlines())
    return next(cells for first, *cells in rows if first == label)


def test_status_shows_the_price_beside_the_runner_up_and_the_objective_decides(user):
    (user.work / "job.yaml").write_text(
        "gpus: 8\ncommand: [sleep, '600']\nobjective: cost\nexclude: s[1-3]\n"
        "workload: {preset: llama3-8b, steps: 100}\n"
    )

    thrifty = user.submits("job.yaml")
    table, [attempt] = user.says("status", thrifty.id), user.json("status", thrifty.id)["attempts"]
    user.wait(user.client.cancel(thrifty.id))
    hasty = user.submits("job.yaml", "--objective", "time")

    assert row(table, "Pool") == ["cheap", "fast"]
    assert all(len(row(table, term)) == 2 for term in ("Running", "Time until it ends", "Cost"))
    assert attempt["quote"]["compute_cost"] < attempt["runner_up"]["compute_cost"]
    assert attempt["quote"]["run_s"] > attempt["runner_up"]["run_s"]
    assert hasty.attempts[0].quote.pool == "fast"


def test_a_data_set_is_staged_before_the_job_takes_accelerators(user):
    staged = user.bed.home / "staged"

    job = user.submits("--gpus", 8, "--pool", "cheap", "--data", "c4", "--", "true")

    until(lambda: staged.exists() and staged.read_text())
    assert user.json("datasets")[0]["staging"] == ["west"]
    assert "c4" in user.json("why", job.id)["reason"]
    assert (user.client.status(job.id).attempts, user.node("a1").free_gpus) == ((), 8)

    (user.bed.home / "arrived").touch()
    assert user.wait(job).state == "succeeded"
    assert staged.read_text() == f"c4 east west {100 << 30}\n"
    assert row(user.says("datasets"), "c4")[1:3] == ["east", "west"]

    user.says("datasets", "forget", "c4", "west")
    assert user.client.datasets()[0].copies == ()


def test_a_pool_starts_agents_for_a_job_and_stops_them_when_they_are_idle(user):
    def running():
        return [node for node in ("s1", "s2", "s3") if user.bed.pid(node)]

    assert "3 off" in row(user.says("pools"), "rented")
    assert running() == []

    job = user.submits("--gpus", 16, "--pool", "rented", "--", "sleep", 600)
    job = user.wait_for(job, lambda now: now.state == "running")
    assert running() == sorted(job.attempts[0].nodes)

    user.says("cancel", job.id)
    until(lambda: not running() and user.client.pools()[2].nodes == {"off": 3})

    assert user.says("run", "--gpus", 8, "--pool", "rented", "--", "echo", "again") == "again\n"


def test_a_power_limit_makes_a_job_save_and_yield_until_it_is_lifted(user):
    job = user.training(user.submits("--gpus", 8, "--pool", "fast", "--", *ENDLESS), attempt=1)

    user.says("power", "set", "site", "east", "1kW")

    [yielded] = user.wait_for(job, lambda now: now.state == "queued").attempts
    assert (yielded.cause, yielded.blame) == ("power-limit", "cluster")
    assert row(user.says("power"), "site east")[:2] == ["1 kW", "command"]
    assert "site east may draw" in user.json("why", job.id)["reason"]

    user.says("power", "unset", "site", "east")
    assert user.training(job, attempt=2).attempts[1].resumed_step == yielded.checkpoint_step > 0


def test_a_reclaim_notice_makes_a_job_save_and_move(user):
    job = user.training(user.submits("--gpus", 8, "--pool", "fast", "--", *ENDLESS), attempt=1)

    user.says("reclaim", *job.attempts[0].nodes)

    first, second = user.training(job, attempt=2).attempts
    assert (first.cause, first.blame) == ("reclaimed", "cluster")
    assert second.nodes != first.nodes
    assert second.resumed_step == first.checkpoint_step > 0


@pytest.mark.parametrize(
    ("line", "word"),
    [
        ("submit --gpus 8 --pool fats -- true", "fats"),
        ("submit --gpus 8 --data c5 -- true", "c5"),
        ("power set rack nowhere 30kW", "nowhere"),
        ("reclaim h9", "h9"),
        ("datasets forget c4 east", "east"),
        ("fault switch down", "no simulated optical switch"),
        ("fault s3 freeze", "off until"),
    ],
)
def test_a_name_that_the_cluster_file_lacks_gets_one_message(user, line, word):
    done = user.cli(*line.split())

    assert (done.returncode, len(done.stderr.splitlines()), word in done.stderr) == (2, 1, True), done.stderr


def test_a_slice_keeps_its_circuits_through_a_restart_and_leaves_a_broken_port(tmp_path):
    with contextlib.closing(User(tmp_path)) as user:
        switch = user.start(THREE_CUBES).bed.directory / "scheduler"

        job = user.submits("--slice", "4x4x8", "--", "sleep", 600)
        user.wait_for(job, lambda now: now.state == "running")
        circuits, touches = user.json("circuits")["circuits"], simulated.touches(switch)
        assert [(each["job_id"], each["made"]) for each in circuits] == [(job.id, True)] * 6
        assert "6 on the simulated optical switch" in user.says("status", job.id)

        os.kill(user.bed.pid("scheduler"), signal.SIGKILL)
        until(lambda: not user.bed.pid("scheduler"))
        user.says("up", "--detach")
        until(lambda: [each.made for each in user.client.circuits().circuits] == [True] * 6)
        assert simulated.touches(switch) == touches
        assert [attempt.ended_at for attempt in user.client.status(job.id).attempts] == [None]

        broken = circuits[0]["one"]
        user.says("fault", "switch", f"port-down:{broken}")
        moved = user.wait_for(job, lambda now: now.state == "running" and len(now.attempts) == 2)
        first, second = moved.attempts
        assert (first.cause, first.blame) == ("circuit-failed", "cluster")
        assert len(set(first.nodes) & set(second.nodes)) == 2
        assert user.says("circuits").count(broken) == 1  # Among the broken ports, and in no circuit.


def test_a_cluster_too_large_for_one_machine_is_refused(tmp_path):
    with contextlib.closing(User(tmp_path)) as user:
        done = user.cli("up", "--detach", "--cluster-file", EXAMPLES / "h100-fat-tree.yaml")

        assert (done.returncode, "16,384 nodes" in done.stderr) == (2, True), done.stderr
        assert not user.bed.is_running()
