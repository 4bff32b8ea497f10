"""A backup is taken while the scheduler serves, and is put back under running jobs."""

import os
import signal

from phalanx_agent.supervisor.processes import is_alive
from tests.support.live import TRAINER, until

PATIENT = ("probe=10s", "patience_min=30s")


def stop_scheduler(cluster):
    os.kill(cluster.bed.pid("scheduler"), signal.SIGKILL)
    until(lambda: not cluster.bed.pid("scheduler"))


def restore(cluster):
    stop_scheduler(cluster)
    restored = cluster.cli("restore", "backup.db")
    assert restored.returncode == 0, restored.stderr
    cluster.up()


def test_a_restore_keeps_running_jobs_and_reuses_no_id(start_cluster):
    cluster = start_cluster(nodes=1, scheduler_settings=PATIENT)
    wait = "until [ -e $0 ]; do sleep 0.05; done; echo $0 >> ran"
    lasting, brief = (cluster.submit("sh", "-c", wait, name) for name in ("lasting", "brief"))
    for job in (lasting, brief):
        cluster.wait_for(job, lambda job: job.state == "running")

    assert cluster.cli("backup", "backup.db").returncode == 0
    assert "already using" in cluster.cli("restore", "backup.db").stderr
    (cluster.work / "brief").touch()
    cluster.wait(brief)
    forgotten = cluster.submit("sh", "-c", "echo $$; exec sleep 600")
    forgotten_pid = int(until(lambda: cluster.output(forgotten)))
    restore(cluster)

    until(lambda: not is_alive(forgotten_pid))
    later = cluster.wait(cluster.submit("true"))
    assert (later.state, later.id > forgotten.id) == ("succeeded", True)
    (cluster.work / "lasting").touch()
    for job in (lasting, brief):
        assert [attempt.cause for attempt in cluster.wait(job).attempts] == ["completed"]
    assert (cluster.work / "ran").read_text() == "brief\nlasting\n"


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
