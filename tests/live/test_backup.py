"""A backup is taken while the scheduler serves, and is put back under running jobs."""

import json
import os
import signal

import pytest

from phalanx import AccessError
from tests.support.live import TRAINER, processes_with, until

PATIENT = ("probe=10s", "patience_min=30s")


def stop_scheduler(cluster):
    os.kill(cluster.bed.pid("scheduler"), signal.SIGKILL)
    until(lambda: not cluster.bed.pid("scheduler"))


def restore(cluster, *, state_is_lost=True):
    stop_scheduler(cluster)
    if state_is_lost:
        for path in (cluster.bed.directory / "scheduler").glob("state.db*"):
            path.write_text("torn")
    restored = cluster.cli("restore", "backup.db")
    assert restored.returncode == 0, restored.stderr
    cluster.up()


@pytest.mark.parametrize("state_is_lost", [False, True])
def test_a_restore_undoes_nothing_that_happened_since_the_backup(start_cluster, state_is_lost):
    cluster = start_cluster(nodes=3, scheduler_settings=PATIENT)
    wait = "until [ -e $0 ]; do sleep 0.05; done; echo $0 >> ran"
    lasting, brief = (
        cluster.submit("sh", "-c", wait, name, nodelist="gpu01") for name in ("lasting", "brief")
    )
    for job in (lasting, brief):
        cluster.wait_for(job, lambda job: job.state == "running")
    finished = cluster.submit("sh", "-c", "echo finished >> ran", after_ok=[brief.id], nodes=2)
    cancelled, waiting = (
        cluster.submit("sh", "-c", wait, each, after_ok=[lasting.id]) for each in ("ran", ".")
    )
    bo = cluster.client_of("bo")
    assert cluster.cli("backup", "backup.db").returncode == 0
    assert "already using" in cluster.cli("restore", "backup.db").stderr

    (cluster.work / "brief").touch()
    cluster.wait(finished)
    cluster.client.cancel(cancelled.id)
    cluster.client.revoke_tokens("bo")
    cluster.client.drain("gpu03")
    newer = cluster.submit("sh", "-c", wait, "newer", nodelist="gpu02")
    cluster.wait_for(newer, lambda job: job.state == "running")
    restore(cluster, state_is_lost=state_is_lost)

    (cluster.work / "lasting").touch()
    assert {cluster.wait(job).state for job in (lasting, brief, finished)} == {"succeeded"}
    with bo, pytest.raises(AccessError):
        bo.jobs()
    assert cluster.node("gpu03").state == "held"
    assert "Restore" in [entry.call for entry in cluster.client.audit()]
    if state_is_lost:
        assert "phalanx release" in cluster.client.why(cancelled.id).reason
        held = json.loads(cluster.cli("release", "--json").stdout)
        assert (held["job_ids"], "bo" in held["names"]) == ([cancelled.id, waiting.id], True)
        cluster.client.cancel(cancelled.id)
        assert cluster.cli("release", "--all").returncode == 0
    assert (cluster.wait(cancelled).state, cluster.wait(waiting).state) == ("cancelled", "succeeded")
    (cluster.work / "newer").touch()
    until(lambda: "newer" in (cluster.work / "ran").read_text())
    ran = sorted((cluster.work / "ran").read_text().split())
    assert ran == [".", "brief", "finished", "finished", "lasting", "newer"]
    until(lambda: cluster.node("gpu02").state == "ready")
    assert cluster.submit("true").id > newer.id


def test_a_job_that_restarted_since_the_backup_gets_past_its_own_fence(start_cluster):
    cluster = start_cluster(nodes=1, scheduler_settings=PATIENT)
    job = cluster.submit(*TRAINER, "--steps=1000000", "--step-s=0.02", "--save-every=5", checkpoint_dir="run")
    cluster.wait_for(job, lambda job: job.checkpoint_step)
    cluster.client.backup(cluster.work / "backup.db")
    cluster.client.drain("gpu01")
    cluster.wait_for(job, lambda job: job.state == "queued")
    cluster.client.undrain("gpu01")
    before = cluster.wait_for(job, lambda job: job.attempts[-1].number == 2 and job.attempts[-1].step)

    restore(cluster)

    cluster.client.release(everything=True)
    cluster.wait_for(job, lambda job: "after the restored backup is still running" in job.reason)
    [stray] = [each for each in processes_with("PHALANX_ATTEMPT", 2) if each.cwd() == str(cluster.work)]
    stray.kill()
    after = cluster.wait_for(
        job, lambda job: job.attempts[-1].number > 2 and job.attempts[-1].checkpoint_step
    )
    assert after.attempts[-1].resumed_step >= before.checkpoint_step


def test_a_job_saves_after_a_restore_and_still_does_on_request(start_cluster):
    cluster = start_cluster(nodes=1, scheduler_settings=PATIENT)
    job = cluster.submit(*TRAINER, "--steps=1000000", "--step-s=0.02", checkpoint_interval="1h")
    cluster.wait_for(job, lambda job: job.step and job.step > 1)
    cluster.client.backup(cluster.work / "backup.db")
    cluster.client.checkpoint(job.id)
    first = cluster.wait_for(job, lambda job: job.checkpoint_step).checkpoint_step

    restore(cluster)
    second = cluster.wait_for(job, lambda job: (job.checkpoint_step or 0) > first).checkpoint_step
    cluster.client.checkpoint(job.id)

    assert cluster.wait_for(job, lambda job: job.checkpoint_step > second).restarts == 0


def test_an_administrator_can_cancel_a_job_that_the_restored_state_never_knew(start_cluster):
    cluster = start_cluster(nodes=1, scheduler_settings=PATIENT)
    cluster.client.backup(cluster.work / "backup.db")
    job = cluster.wait_for(cluster.submit("sleep", "600"), lambda job: job.state == "running")
    for _ in range(2):  # The second leaps from the same epoch as the first.
        restore(cluster)
        until(lambda: any(each.kind == "task-spared" for each in cluster.client.events()))
    cluster.client.release(everything=True)
    until(lambda: f"job {job.id} began after" in str(cluster.node("gpu01").holds))

    assert cluster.cli("cancel", job.id).returncode == 0
    until(lambda: cluster.node("gpu01").state == "ready")
