"""Real frameworks come back from a lost node warm and from memory, with the weights of an undisturbed run."""

import shlex
import shutil
import sys
from importlib.util import find_spec

import pytest

from tests.frameworks import disturbing
from tests.frameworks.attempts import OFFLINE, SCRIPTS
from tests.slurm.conftest import start_slurm  # noqa: F401
from tests.support import images, keepers
from tests.support.live import until
from tests.support.needs import need

pytestmark = pytest.mark.timeout(600)

# Lightning's own save at an epoch's end would be newer than a snapshot.
LIGHTNING = "{'devices': 1, 'num_nodes': 2, 'enable_checkpointing': False}"
TORCHRUN = f"{sys.executable} -m torch.distributed.run"


@pytest.fixture
def bed(start_slurm):  # noqa: F811
    return start_slurm(nodes=3, gpus_per_node=1, scheduler_settings=("probe=3s", "patience_min=30s"))


def lose_a_node(cluster, job, parents=1, held_in=range(1, 7)):
    """Step the job until it has a snapshot and is warm everywhere, and then kill its first node."""
    workdir = cluster.work / "disturbed"
    nodes = disturbing.reach(cluster, job, held_in[0])
    until(
        lambda: all(
            len(keepers.warm_parents(cluster, node)) == parents for node in ("gpu01", "gpu02", "gpu03")
        ),
        200,
    )
    for step in held_in[:-1]:
        (workdir / f"hold-{step}").unlink()
        disturbing.reach(cluster, job, step + 1)
    cluster.wait_for(job, lambda job: job.attempts[0].snapshot_step)
    cluster.bed.fault(nodes[0], "kill")
    cluster.wait_for(job, lambda job: job.attempts[0].ended_at)
    (workdir / f"hold-{held_in[-1]}").unlink()


def prepare(cluster, held_in=range(1, 7)):
    shutil.copytree(SCRIPTS, cluster.work / "disturbed")
    for step in held_in:
        (cluster.work / f"disturbed/hold-{step}").touch()


@pytest.mark.parametrize(
    ("package", "command", "parents", "is_contained"),
    [
        ("torch", f"env PYTHONPATH=. {sys.executable} keep_script.py --wrap ddp --wide", 1, False),
        ("torch", f"{TORCHRUN} keep_script.py --wrap fsdp", 2, False),
        ("transformers", f"{sys.executable} trainer_script.py", 1, True),
    ],
    ids=["ddp", "fsdp-under-torchrun", "trainer-in-a-container"],
)
def test_a_lost_node_changes_no_weight(bed, package, command, parents, is_contained):
    need(find_spec(package), f"{package} is not installed")
    size = {"nodes": 2, "gpus_per_node": 1}
    calm = disturbing.weights_of(
        bed, disturbing.submit(bed, "calm", command.split(), cold_restarts=True, **size)
    )
    prepare(bed)
    size |= images.with_this_python(bed.work / "root") if is_contained else {}
    job = disturbing.submit(bed, "disturbed", command.split(), spares=1, checkpoint_interval="1h", **size)

    lose_a_node(bed, job, parents)

    assert disturbing.weights_of(bed, job) == calm
    recovery = bed.wait(job).attempts[1].recovery
    assert (recovery.from_memory, recovery.warm, recovery.why_cold) == (True, True, "")


def test_nor_under_srun_in_a_batch_script_that_runs_lightning(bed):
    need(find_spec("lightning"), "lightning is not installed")
    command = [sys.executable, "lightning_script.py", "--arguments", LIGHTNING]
    calm = disturbing.weights_of(
        bed, disturbing.submit(bed, "calm", command, nodes=2, gpus_per_node=1, cold_restarts=True)
    )
    prepare(bed)
    bed.env |= OFFLINE | {"OMP_NUM_THREADS": "1"}
    script = f"""#!/bin/bash
#SBATCH -N2 --ntasks-per-node=1 --gres=gpu:1 -J fit
srun {shlex.join(command)}
"""
    (bed.work / "disturbed/job.sbatch").write_text(script)
    printed = bed.sh(
        f"{sys.executable} -m phalanx submit --spares 1 --checkpoint-interval 1h job.sbatch",
        cwd=bed.work / "disturbed",
    ).stdout
    job = bed.client.status(int(printed))

    lose_a_node(bed, job)

    assert disturbing.weights_of(bed, job) == calm and calm.split()[-1] == "2"
    recovery = bed.wait(job).attempts[1].recovery
    assert (recovery.from_memory, recovery.warm, recovery.why_cold) == (True, True, "")
