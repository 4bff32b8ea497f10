"""Unchanged scripts on two ranks, submitted with a size and nothing else, from a venv without Phalanx."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

from phalanx.job.frameworks import complete_checkpoints
from tests.frameworks import disturbing
from tests.support.needs import need

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def python(tmp_path):
    python = disturbing.python_without_phalanx(tmp_path / "venv")
    assert subprocess.run([python, "-c", "import phalanx"], cwd="/", capture_output=True).returncode
    return python


@pytest.mark.parametrize(
    ("package", "adapter", "command", "size"),
    [
        ("transformers", "Trainer", ["trainer_script.py"], {"nodes": 2, "gpus_per_node": 1}),
        ("lightning", "Lightning", ["lightning_script.py", "--arguments", "{'devices': 2}"], {"gpus": 2}),
    ],
    ids=["trainer", "lightning"],
)
def test_a_drain_and_a_fault_change_no_weight(start_cluster, python, package, adapter, command, size):
    need(find_spec(package), f"{package} is not installed")
    cluster = start_cluster(nodes=4, scheduler_settings=disturbing.SETTINGS)

    outcome = disturbing.drain_and_fault(cluster, [python, *command], **size)

    assert outcome.disturbed == outcome.calm
    assert (outcome.calm.split()[-1], outcome.redone_after_drain) == ("2", 0)
    attempts = outcome.job.attempts
    assert [each.cause for each in attempts] == ["drained", "hardware-fault", "completed"]
    assert [(each.adapter, each.warning) for each in attempts] == [(adapter, "")] * 3
    assert attempts[2].resumed_step >= attempts[0].step > 0  # A snapshot may be newer than the drain's save.


def test_a_script_with_no_seed_keeps_its_split_through_a_pause(start_cluster, python):
    need(find_spec("lightning"), "lightning is not installed")
    cluster = start_cluster(nodes=1, scheduler_settings=disturbing.SETTINGS)
    (cluster.work / "job").mkdir()
    (cluster.work / "job/hold-1").touch()
    job = disturbing.submit(
        cluster, "job", ["sh", "-c", f"{python} lightning_script.py --unseeded; echo next step"]
    )

    disturbing.ask_and_release(cluster, job, 1, lambda _: cluster.client.pause(job.id))
    cluster.wait_for(job, lambda job: job.state == "paused")
    cluster.client.resume(job.id)

    disturbing.weights_of(cluster, job)
    before, after = disturbing.said(cluster, job, "validates on")
    assert before == after
    assert disturbing.said(cluster, job, "took step") == [str(step) for step in range(1, 25)]
    assert disturbing.said(cluster, job, "next") == ["step"]


def test_a_resubmitted_job_trains_again_after_a_success_but_not_after_a_late_crash(cluster, tmp_path):
    need(find_spec("lightning"), "lightning is not installed")
    (tmp_path / "target").write_text("1")
    script = f"{sys.executable} {disturbing.SCRIPTS}/folds_script.py lightning --by file"
    jobs = [cluster.wait(cluster.submit("sh", "-c", f"{script} && test -e mended", workdir=tmp_path))]
    (tmp_path / "mended").touch()

    for _ in range(2):
        jobs.append(cluster.wait(cluster.client.resubmit(jobs[-1].id)))

    outcomes = [(each.state, cluster.output(each).count("took step")) for each in jobs]
    assert outcomes == [("failed", 10), ("succeeded", 0), ("succeeded", 10)]
    assert f"job {jobs[1].id} succeeded" in jobs[2].attempts[0].warning


def test_a_first_save_needs_its_last_rank_and_accelerates_numbers_go_on(cluster, tmp_path):
    need(find_spec("transformers"), "transformers is not installed")
    script = disturbing.SCRIPTS / "first_save_script.py"

    job = cluster.wait(cluster.submit(sys.executable, script, procs_per_node=3, workdir=tmp_path))

    assert job.state == "succeeded", cluster.output(job)
    assert len(complete_checkpoints(tmp_path / "accelerate/alone")) == 1
    assert "next number 4" in cluster.output(job)
    for library in ("accelerate", "trainer"):
        assert len(complete_checkpoints(tmp_path / library / "whole")) == 1
        assert len(list((tmp_path / library / "torn").rglob("*_state*_0.*"))) == 1
        assert complete_checkpoints(tmp_path / library / "torn") == []


def test_accelerate_launch_spans_the_nodes_though_it_was_loaded_ahead_as_in_a_warm_start(cluster):
    name = "accelerate.commands.launch"
    script = f"import runpy, {name}; runpy.run_module('{name}', run_name='__main__')"
    command = [sys.executable, "-c", script, "--no_python", "printenv", "WORLD_SIZE"]

    job = cluster.wait(cluster.submit(*command, nodes=2, gpus_per_node=1, env={"GLOO_SOCKET_IFNAME": "lo"}))

    assert cluster.output(job).splitlines().count("2") == 2 and "RuntimeWarning" not in cluster.output(job)
