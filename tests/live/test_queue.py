"""Who goes first: preemption, quotas, backfill, elastic jobs, maintenance and reloads."""

import json
import sys
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.live import TRAINER, LiveCluster, is_listening, until

SETTINGS = """\
probe: 3s
patience_min: 20s
queue: {min_run: 1s}
teams:
  vision: {weight: 2, quota: {}, members: ["*"]}
  speech: {borrow: true, members: ["*"]}
"""
ENDLESS = [*TRAINER, "--steps=1000000", "--step-s=0.02"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    shared = LiveCluster(tmp_path_factory.mktemp("cluster"))
    (shared.work / "site.yaml").write_text(SETTINGS)
    try:
        started = shared.cli("up", "--nodes", 2, "--settings", "site.yaml", "--detach")
        assert started.returncode == 0, started.stderr
        shared.up()
        yield shared
    finally:
        shared.close()


@pytest.fixture(autouse=True)
def leave_idle(cluster):
    yield
    for window in cluster.client.windows():
        cluster.client.remove_window(window.id)
    for job in [cluster.client.cancel(job.id) for job in reversed(cluster.client.jobs())]:
        cluster.wait(job)
    until(lambda: all(node.state == "ready" and node.free_gpus == 8 for node in cluster.client.nodes()))


def read(cluster, *arguments):
    done = cluster.cli(arguments[0], "--json", *arguments[1:])
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def running(cluster, **keys):
    return cluster.wait_for(cluster.submit("sleep", "600", **keys), lambda job: job.state == "running")


def test_a_preempted_trainer_loses_no_step(cluster):
    trainer, size = [*TRAINER, "--steps=200"], {"nodes": 2, "gpus_per_node": 8}
    undisturbed = cluster.wait(cluster.submit(*trainer, "--result=undisturbed.json", **size))
    job = cluster.submit(*trainer, "--step-s=0.02", "--result=preempted.json", preemptible=True, **size)
    cluster.wait_for(job, lambda job: (job.step or 0) > 1)

    urgent = cluster.wait(cluster.submit("true", gpus=8, priority=10))

    job = cluster.wait(job)
    first, second = job.attempts
    assert undisturbed.state == urgent.state == job.state == "succeeded"
    assert (first.cause, first.blame) == ("preempted", "cluster")
    assert first.step == first.checkpoint_step == second.resumed_step
    steps = [line.split()[1] for line in cluster.output(job, rank=0).splitlines() if line.startswith("step")]
    assert steps == [str(step) for step in range(1, 201)]
    assert (cluster.work / "preempted.json").read_text() == (cluster.work / "undisturbed.json").read_text()
    assert cluster.client.goodput(job.id).seconds["redone"] == 0


@pytest.fixture
def set_quota(cluster):
    def reload(quota):
        (cluster.work / "site.yaml").write_text(SETTINGS.replace("quota: {}", f"quota: {{{quota}}}"))
        return cluster.cli("reload")

    yield reload
    assert reload("").returncode == 0


def test_a_misspelt_quota_is_refused_and_the_doctor_finds_one_with_no_nodes(cluster, set_quota):
    refused = set_quota("H10O: 8")
    assert refused.returncode == 2 and "did you mean 'H100'" in refused.stderr

    assert set_quota("H200: 8").returncode == 0

    [found] = [
        each for each in json.loads(cluster.cli("doctor", "--json").stdout) if each["check"] == "quotas"
    ]
    assert found["state"] == "warning" and "vision: H200" in found["detail"]


def test_a_misspelt_quota_starts_no_scheduler(cluster, tmp_path):
    (tmp_path / "bad.yaml").write_text("teams: {vision: {quota: {H10O: 8}}}\n")
    home = {"PHALANX_HOME": str(tmp_path)}
    try:
        done = cluster.cli("up", "-d", "--nodes", 1, "--settings", tmp_path / "bad.yaml", env=home)
    finally:
        cluster.cli("down", env=home)

    assert done.returncode != 0 and "did you mean 'H100'" in done.stderr


def test_a_team_takes_back_as_much_of_its_quota_as_it_needs(cluster, set_quota):
    set_quota("H100: 16")
    borrowers = [running(cluster, gpus=8, team="speech", grace="0.2s", preemptible=True) for _ in range(2)]

    owner = running(cluster, gpus=8, team="vision")

    causes = [cluster.client.status(job.id).attempts[0].cause for job in borrowers]
    assert sorted(causes, key=str) == [None, "preempted"]
    teams = {team["name"]: team for team in read(cluster, "teams")}
    assert (teams["vision"]["quota"], teams["vision"]["running"]) == ({"H100": 16}, {"H100": 8})
    assert (teams["speech"]["running"], teams["speech"]["waiting_jobs"]) == ({"H100": 8}, 1)
    assert "16 H100" in cluster.cli("teams").stdout
    header, *_, last = (line.split() for line in cluster.cli("jobs").stdout.splitlines())
    assert (last[0], last[header.index("TEAM")]) == (str(owner.id), "vision")


def test_only_a_job_that_will_end_in_time_goes_ahead_of_a_big_one(cluster):
    blocker = running(cluster, gpus=8, time="1h")
    big = cluster.submit("true", gpus=16, priority=10)
    long = cluster.submit("true", gpus=8, time="2h")

    short = cluster.wait(cluster.submit("true", gpus=8, time="10m"))

    assert short.state == "succeeded"
    assert [cluster.client.status(job.id).state for job in (big, long)] == ["queued", "queued"]
    cluster.client.cancel(blocker.id)
    assert cluster.wait(big).ended_at <= cluster.wait(long).ended_at


def test_why_and_a_dry_run_say_when_a_job_will_start(cluster):
    blocker = running(cluster, gpus=8, time="1h")
    fits, waits = (read(cluster, "submit", "--dry-run", "--gpus", n, "--", "true") for n in (8, 16))
    assert [job.id for job in cluster.client.jobs()] == [blocker.id]
    big = cluster.submit("true", gpus=16)

    why = read(cluster, "why", big.id)

    assert fits["starts_now"] and {*fits["nodes"], *blocker.attempts[0].nodes} == {"gpu01", "gpu02"}
    assert not waits["starts_now"]
    for answer in (waits, why):
        wait = datetime.fromisoformat(answer["start_estimate"]) - datetime.now(UTC)
        assert answer["reason"] and timedelta(minutes=58) < wait < timedelta(minutes=62)
    assert f"Job {big.id}: " in (text := cluster.cli("why", big.id).stdout) and "  Start  " in text
    assert read(cluster, "why", blocker.id)["start_estimate"] is None


def test_a_maintenance_window_admits_only_what_will_end_before_it(cluster):
    added = cluster.cli("maintenance", "add", "--start", "+1h", "--for", "2h", "--reason", "new cables")
    [window] = read(cluster, "maintenance")
    long = cluster.submit("true", time="2h")

    short = cluster.wait(cluster.submit("true", time="10m"))

    assert (window["id"], window["nodes"]) == (int(added.stdout), ["gpu01", "gpu02"])
    assert "gpu[01-02]  new cables" in cluster.cli("maintenance").stdout
    assert (short.state, cluster.client.status(long.id).state) == ("succeeded", "queued")
    assert "maintenance" in cluster.client.why(long.id).reason
    assert cluster.cli("maintenance", "remove", window["id"]).returncode == 0
    assert cluster.wait(long).state == "succeeded"


def test_a_window_that_opens_moves_a_job_and_gives_the_node_back_when_it_closes(cluster):
    job = cluster.wait_for(cluster.submit(*ENDLESS, gpus=8), is_listening)
    [node] = job.attempts[0].nodes

    cluster.client.add_window(node, start=datetime.now(UTC), duration="3s")

    assert cluster.node(node).holds
    first, second = cluster.wait_for(job, lambda job: job.attempts[1:] and job.attempts[1].step).attempts
    assert (first.cause, first.step) == ("maintenance", second.resumed_step)
    assert second.nodes != first.nodes
    until(lambda: not cluster.node(node).holds and not cluster.client.windows())


def test_a_reload_takes_a_good_file_and_nothing_of_a_bad_one(cluster):
    def weight():
        return next(team.weight for team in cluster.client.teams() if team.name == "vision")

    file = cluster.work / "site.yaml"
    file.write_text(SETTINGS.replace("weight: 2", "weight: 3"))
    assert any("teams" in name for name in read(cluster, "reload")["changed"])
    assert weight() == 3

    file.write_text(SETTINGS.replace("weight: 2", "weight: 4") + "kill_wait: soon\n")
    refused = cluster.cli("reload")

    assert (refused.returncode, weight()) == (2, 3)
    assert "site.yaml, line 7" in refused.stderr
    file.write_text(SETTINGS)
    assert "teams" in cluster.cli("reload").stderr
    assert weight() == 2


def test_a_bad_settings_file_starts_no_testbed(cluster, tmp_path):
    (tmp_path / "bad.yaml").write_text("probe: 3s\nqueue: {min_run: 30}\n")

    done = cluster.cli("up", "-d", "--settings", tmp_path / "bad.yaml", env={"PHALANX_HOME": str(tmp_path)})

    assert done.returncode == 2
    assert "bad.yaml, line 2" in done.stderr
    assert not (tmp_path / "testbed").exists()


def test_an_elastic_trainer_shrinks_when_a_node_dies_and_grows_when_it_is_back(start_cluster):
    cluster = start_cluster(nodes=2, scheduler_settings=("queue.min_run=1s",))

    def training_on(nodes):
        def has_saved(job):
            latest = job.attempts[-1] if job.running_nodes == nodes else None
            return latest and (latest.checkpoint_step or 0) > (latest.resumed_step or 0)

        return cluster.wait_for(job, has_saved)

    job = cluster.submit(*ENDLESS, "--save-every=20", nodes="1-2", gpus_per_node=8, output="logs")
    lost = training_on(2).attempts[0].nodes[1]

    cluster.bed.fault(lost, "kill")
    training_on(1)
    assert "1 of 1-2" in cluster.cli("jobs").stdout
    cluster.bed.fault(lost, "clear")

    first, second, third = training_on(2).attempts
    assert [len(attempt.nodes) for attempt in (first, second, third)] == [2, 1, 2]
    assert (first.cause, second.cause) == ("node-lost", "resized")
    assert third.resumed_step == second.step
    assert "1 to 2 nodes, now 2" in cluster.cli("status", job.id).stdout
    assert {line.attempt for line in cluster.client.logs(job.id, rank=1)} == {1, 3}
    assert "has no rank 1" in cluster.cli("logs", job.id, "--rank", 1, "--attempt", 2).stderr


def test_a_job_that_leaves_its_gpus_idle_is_told_saves_and_is_paused(start_cluster):
    cluster = start_cluster(
        nodes=1,
        scheduler_settings=("policy.idle.after=1s", "policy.idle.notice=1s", "patience_min=20s"),
        agent_settings=("telemetry=200ms",),
    )
    script = """
import signal, time
from phalanx import job

def save(*_):
    with job.save(11) as folder:
        (folder / "state").write_text("kept")

signal.signal(signal.SIGUSR1, save)
for step in range(12):
    time.sleep(0.02)
    job.report_step(step)
time.sleep(600)
"""
    job = cluster.submit(
        sys.executable, "-c", script, gpus=1, checkpoint_dir="idle", save_signal="USR1", grace="1h"
    )

    paused = cluster.wait_for(job, lambda now: now.state == "paused")

    assert "GPUs had been idle" in paused.attempts[0].detail
    assert any("unless it uses them" in event.text for event in cluster.client.events(job_id=job.id))
    assert [path.read_text() for path in (cluster.work / "idle").rglob("state")] == ["kept"]
