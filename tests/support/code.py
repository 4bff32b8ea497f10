"""A project whose job waits in its first attempt, so that a test can edit it."""

import os
import sys
import time

from tests.support.live import until
from tests.support.needs import need

GATE = "echo waiting; until [ -e go ]; do sleep 0.02; done"
WAITS_ONCE = '[ "$PHALANX_ATTEMPT" -gt 1 ] || { echo waiting; exec sleep 600; }'


def make_project(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "train.sh").write_text(
        f"{WAITS_ONCE}\n{sys.executable} -c 'import lib.model'\ncat config.yaml"
    )
    (tmp_path / "lib/model.py").write_text("print('first model')")
    (tmp_path / "config.yaml").write_text("first config\n")
    return aged(tmp_path)


def aged(folder):
    """Python's cached bytecode would hide an edit of the same size in the same second."""
    for path in folder.rglob("*.py"):
        os.utime(path, (0, time.time() - 10))
    return folder


def edit(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").rename(path)


def started(cluster, project, **keys):
    job = cluster.submit("sh", "train.sh", workdir=project, **keys)
    until(lambda: "waiting" in cluster.output(job))
    return job


def restarted(cluster, job, *flags):
    cluster.client.pause(job.id)
    cluster.wait_for(job, lambda job: job.state == "paused")
    assert cluster.cli("resume", job.id, *flags).returncode == 0
    return cluster.wait_for(job, lambda job: job.attempts[1:] and job.attempts[-1].ended_at)


def need_root():
    need(os.geteuid() == 0, "only root can tell the job's writes from its owner's")


def at_gate(cluster, project, then, **keys):
    need_root()
    job = cluster.submit("sh", "-ec", f"{GATE}; {then}", workdir=project, **keys)
    until(lambda: "waiting" in cluster.output(job, rank=0))
    return job


def waiting(cluster, *command, **keys):
    """Return a job, and what lets it start."""
    blocker = cluster.submit("sleep", "600")
    job = cluster.submit(*command, after_any=blocker.id, **keys)
    return job, lambda: cluster.client.cancel(blocker.id)


def paused(cluster, job):
    job = cluster.wait_for(job, lambda job: job.state == "paused" or job.ended_at)
    assert (job.state, job.attempts[-1].cause) == ("paused", "code-changed"), cluster.output(job)
    return job
