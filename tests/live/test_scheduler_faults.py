"""The scheduler is killed, paused, starved of disk and doubled, and what it acknowledged still holds."""

import contextlib
import errno
import os
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from phalanx_agent.supervisor import records
from phalanx_common.errors import NotFoundError, UnavailableError
from tests.support.live import LiveCluster, until

PATIENT = ("probe=10s", "patience_min=30s")
UNTIL_TOLD = "until [ -e {} ]; do sleep 0.05; done"


def has_ended_on_node(cluster, job):
    paths = cluster.bed.directory.glob(f"*/tasks/{job.id}.1/{records.STATUS}")
    return any(records.read(path, records.Status).task.ended for path in paths)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    shared = LiveCluster(tmp_path_factory.mktemp("cluster"))
    try:
        shared.up(nodes=2, scheduler_settings=PATIENT)
        yield shared
    finally:
        shared.close()


def test_fifty_jobs_acknowledged_just_before_a_kill_all_run_once(cluster):
    def submit(number):
        return cluster.submit("sh", "-c", "echo $PHALANX_JOB_ID >> ran", request_id=f"request {number}")

    with ThreadPoolExecutor(10) as pool:
        jobs = list(pool.map(submit, range(50)))
    cluster.kill_scheduler()
    cluster.up()

    assert {cluster.wait(job).state for job in jobs} == {"succeeded"}
    assert sorted(map(int, (cluster.work / "ran").read_text().split())) == sorted(job.id for job in jobs)
    assert submit(7).id == jobs[7].id
    assert cluster.wait(cluster.submit("true")).id > max(job.id for job in jobs)


def test_results_that_arrive_during_an_outage_are_kept(cluster):
    failing = cluster.submit("sh", "-c", UNTIL_TOLD.format("outage") + "; echo last words; exit 7")
    lasting = cluster.submit("sh", "-c", UNTIL_TOLD.format("outage-over"), nodes=2)
    for job in (failing, lasting):
        cluster.wait_for(job, lambda job: job.state == "running")

    cluster.kill_scheduler()
    (cluster.work / "outage").touch()
    until(lambda: has_ended_on_node(cluster, failing))
    cluster.up()

    failed = cluster.wait(failing)
    assert (failed.exit_code, len(failed.attempts)) == (7, 1)
    assert failed.attempts[0].first_failure.last_lines == "last words\n"
    (cluster.work / "outage-over").touch()
    assert [attempt.cause for attempt in cluster.wait(lasting).attempts] == ["completed"]


def test_wait_and_follow_carry_on_with_no_line_lost_or_repeated(cluster):
    count = "n=0; until [ -e enough ]; do n=$((n + 1)); echo $n; echo $n >> counted; sleep 0.01; done; exit 3"
    job = cluster.submit("sh", "-c", count)
    counted, followed = cluster.work / "counted", cluster.work / "followed"
    phalanx = [sys.executable, "-m", "phalanx"]
    with (
        followed.open("w") as output,
        subprocess.Popen([*phalanx, "logs", "-f", str(job.id)], env=cluster.env, stdout=output) as follow,
        ThreadPoolExecutor(1) as pool,
    ):
        try:
            waiting = pool.submit(cluster.wait, job)
            until(followed.read_text)
            cluster.kill_scheduler()
            size = counted.stat().st_size
            until(lambda: counted.stat().st_size > size)
            cluster.up()
            until(lambda: followed.stat().st_size > size)
            (cluster.work / "enough").touch()
            assert waiting.result().exit_code == 3
            assert follow.wait(60) == 0
        finally:
            follow.kill()
    assert followed.read_text() == counted.read_text()


def test_a_pause_longer_than_its_patience_ends_nothing(start_cluster):
    cluster = start_cluster(nodes=1, scheduler_settings=("patience_max=5s",))
    job = cluster.submit("sh", "-c", UNTIL_TOLD.format("paused") + "; sleep 6; touch slept; exec sleep 600")
    cluster.wait_for(job, lambda job: job.state == "running")

    os.kill(cluster.bed.pid("scheduler"), signal.SIGSTOP)
    (cluster.work / "paused").touch()
    until((cluster.work / "slept").exists)
    os.kill(cluster.bed.pid("scheduler"), signal.SIGCONT)

    assert cluster.wait(cluster.submit("true")).state == "succeeded"
    assert [attempt.cause for attempt in cluster.client.status(job.id).attempts] == [None]


def test_a_second_scheduler_on_one_state_is_refused(cluster):
    directory = cluster.bed.directory / "scheduler"
    second = cluster.cli("scheduler", "--state-dir", directory)

    assert second.returncode != 0
    assert f"already using {directory}" in second.stderr
    assert cluster.wait(cluster.submit("true")).state == "succeeded"


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: os.urandom(len(data)),
        lambda data: data[:4096].ljust(len(data), b"\xff"),
    ],
    ids=["emptied", "overwritten", "all-but-its-header"],
)
def test_a_damaged_state_file_is_named_and_left_alone(cluster, tmp_path, damage):
    state = tmp_path / "state.db"
    cluster.client.backup(state)
    state.write_bytes(damaged := damage(state.read_bytes()))

    started = cluster.cli("scheduler", "--state-dir", tmp_path)

    assert started.returncode != 0
    assert f"{state} is damaged" in started.stderr
    assert "phalanx restore" in started.stderr
    assert state.read_bytes() == damaged


@pytest.fixture
def small_cluster(tmp_path):
    """Its scheduler's state is on a small disk of its own, where this account may mount one."""
    cluster = LiveCluster(tmp_path)
    (disk := cluster.bed.directory / "scheduler").mkdir(parents=True)
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True)
    try:
        cluster.up(nodes=1, scheduler_settings=PATIENT)
        yield cluster
    finally:
        if mount.returncode == 0:
            subprocess.run(["umount", "--lazy", disk], check=True)
        cluster.close()


@contextlib.contextmanager
def full_disk(cluster):
    disk, scheduler = cluster.bed.directory / "scheduler", psutil.Process(cluster.bed.pid("scheduler"))
    if disk.is_mount():
        with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
            (disk / "filler").write_bytes(bytes(8 << 20))
        yield
        (disk / "filler").unlink()
    else:
        limit = scheduler.rlimit(resource.RLIMIT_FSIZE)
        scheduler.rlimit(resource.RLIMIT_FSIZE, (0, limit[1]))
        yield
        scheduler.rlimit(resource.RLIMIT_FSIZE, limit)


def test_a_full_disk_acknowledges_nothing_false_and_is_survived(small_cluster):
    cluster = small_cluster
    running = cluster.submit("sh", "-c", UNTIL_TOLD.format("full"))
    cluster.wait_for(running, lambda job: job.state == "running")

    with full_disk(cluster):
        with pytest.raises(UnavailableError, match=r"state\.db.*free some space"):
            cluster.submit("touch", "refused")
        with pytest.raises(UnavailableError, match="free some space"):
            cluster.client.cancel(running.id)
        (cluster.work / "full").touch()
        until(lambda: has_ended_on_node(cluster, running))
        assert [job.state for job in cluster.client.jobs(include_ended=True)] == ["running"]

    assert [attempt.cause for attempt in cluster.wait(running).attempts] == ["completed"]
    assert cluster.wait(cluster.submit("true")).state == "succeeded"
    assert not (cluster.work / "refused").exists()


def test_old_history_and_logs_are_removed_but_no_live_job_or_id(start_cluster):
    cluster = start_cluster(
        nodes=1, scheduler_settings=(*PATIENT, "history=1s"), agent_settings=("kept_logs_age=1s",)
    )
    live = cluster.submit("sh", "-c", "echo still here; exec sleep 600")
    until(lambda: cluster.output(live))
    old = cluster.submit("touch", "old")

    until(lambda: [job.id for job in cluster.client.jobs(include_ended=True)] == [live.id])
    until(lambda: os.listdir(cluster.bed.directory / "gpu01/tasks") == [f"{live.id}.1"])

    assert (cluster.work / "old").exists()
    with pytest.raises(NotFoundError):
        cluster.client.status(old.id)
    assert cluster.output(live) == "still here\n"
    assert cluster.submit("true").id > old.id


def test_a_client_that_gives_up_on_a_paused_scheduler_says_that_the_request_may_stand(start_cluster):
    cluster = start_cluster(nodes=1)
    scheduler = psutil.Process(cluster.bed.pid("scheduler"))
    with cluster.bed.client(retry_s=0) as impatient:
        impatient.nodes()
        scheduler.suspend()
        with pytest.raises(UnavailableError, match="may yet take effect"):
            impatient.submit(command=["true"], workdir=cluster.work, request_id="once")
    scheduler.resume()
    cluster.wait(cluster.submit("true", request_id="once"))
    assert len(cluster.client.jobs(include_ended=True)) == 1
