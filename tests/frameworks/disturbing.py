"""Taking a real job on a real testbed through a drain and a fault. The benchmark tells the same story."""

import re
import shutil
import site
import venv
from pathlib import Path
from typing import NamedTuple

from tests.frameworks.attempts import OFFLINE, SCRIPTS
from tests.support.live import until

SETTINGS = ("probe=3s", "patience_min=20s")


class Outcome(NamedTuple):
    calm: str  # Each of these two has a digest of the weights, the last step and the number of ranks.
    disturbed: str
    redone_after_drain: int
    job: object


def python_without_phalanx(directory):
    """A venv with this one's packages. It does not follow their .pth files, by which Phalanx is installed."""
    venv.create(directory, symlinks=True)
    [packages] = directory.glob("lib/*/site-packages")
    (packages / "frameworks.pth").write_text(site.getsitepackages()[0])
    return str(directory / "bin/python")


def submit(cluster, folder, command, **keys):
    workdir = cluster.work / folder
    shutil.copytree(SCRIPTS, workdir, dirs_exist_ok=True)
    return cluster.submit(*command, workdir=workdir, env=OFFLINE | {"OMP_NUM_THREADS": "1"}, **keys)


def said(cluster, job, word, **which):
    return re.findall(rf"^{word} (.*)", cluster.output(job, **which), re.MULTILINE)


def reach(cluster, job, step):
    """Wait until the script is held in that step, and return the attempt's nodes."""

    def is_there():
        now = cluster.client.status(job.id)
        assert not now.ended, cluster.output(job)
        return str(step) in said(cluster, job, "took step") and now.attempts[-1].nodes

    return until(is_there, timeout_s=200)


def ask_and_release(cluster, job, step, ask):
    """The script takes its next step only once the request has reached its first node."""
    node, attempt = reach(cluster, job, step)[0], cluster.client.status(job.id).attempts[-1].number
    ask(node)
    notices = cluster.bed.directory / node / f"tasks/{job.id}.{attempt}/notices"
    until(lambda: "stop 1" in notices.read_text())
    Path(job.workdir, f"hold-{step}").unlink()
    return node


def weights_of(cluster, job):
    assert cluster.client.wait(job.id, timeout_s=300).state == "succeeded", cluster.output(job)
    [weights] = said(cluster, job, "weights")  # The code after training has run once, and only at the end.
    return weights


def drain_and_fault(cluster, command, drained_in=1, **size):
    calm = weights_of(cluster, submit(cluster, "calm", command, cold_restarts=True, **size))
    (cluster.work / "disturbed").mkdir()
    for step in (drained_in, 7):
        (cluster.work / f"disturbed/hold-{step}").touch()
    job = submit(cluster, "disturbed", command, **size)

    ask_and_release(cluster, job, drained_in, cluster.client.drain)
    cluster.bed.fault(reach(cluster, job, 7)[-1], "xid:79")
    cluster.wait_for(job, lambda job: job.attempts[1].ended_at)
    (cluster.work / "disturbed/hold-7").unlink()

    disturbed = weights_of(cluster, job)
    first, second = ([int(step) for step in said(cluster, job, "took step", attempt=n)] for n in (1, 2))
    return Outcome(calm, disturbed, first[-1] + 1 - second[0], cluster.client.status(job.id))
