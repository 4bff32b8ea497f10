"""What a batch job gains from Phalanx, and what it may do as its owner."""

import os
import re
import signal

import pytest

from phalanx_tools.replay.traces import jobs as traces
from phalanx_tools.replay.traces import sacct
from tests.slurm.conftest import PATIENT
from tests.support.live import until

WAIT = "until [ -e go ]; do sleep 0.05; done"


def test_a_lost_node_restarts_the_script_with_its_id_its_output_and_the_files_of_its_first_start(start_slurm):
    slurm = start_slurm(nodes=3)
    (code := slurm.work / "train.py").write_text("print('as submitted')")
    script = f"""
    echo "$SLURM_JOB_ID ${{SLURM_RESTART_COUNT:-0}} $(python3 train.py)"
    srun bash -c "echo up; {WAIT}"
    echo after
    """
    job = slurm.sbatch(script, "-N2 --hold --time=10")
    code.write_text("print('at the first start')")
    slurm.client.resume(job.id)
    slurm.file_of(job, "up\nup\n")
    lost = slurm.wait_for(job, lambda job: job.code).attempts[0].nodes[1]
    code.write_text("print('edited later')")

    slurm.bed.fault(lost, "power-off")
    slurm.wait_for(job, lambda job: len(job.attempts) == 2)
    (slurm.work / "go").touch()

    ended = slurm.wait(job)
    assert [(each.cause, each.blame) for each in ended.attempts] == [
        ("node-lost", "node"),
        ("completed", None),
    ]
    assert "as it was at" in slurm.cli("status", job.id).stdout
    assert lost not in ended.attempts[1].nodes
    assert slurm.sh("sacct -DnXP -o State,NNodes").stdout.split() == ["NODE_FAIL|2", "COMPLETED|2"]
    said = [line for line in slurm.file_of(job).splitlines() if line != "up" and not line.startswith("srun:")]
    assert said == [f"{job.id} 0 at the first start", f"{job.id} 1 at the first start", "after"]


def test_a_script_that_requeues_itself_at_its_time_limit_gets_a_new_one(slurm):
    script = """
    [ "$SLURM_RESTART_COUNT" = 1 ] && { echo $((SLURM_JOB_END_TIME - $(date +%s) > 2)); exit; }
    trap 'scontrol requeue $SLURM_JOB_ID; exit 0' TERM
    echo ready; sleep 99 & wait
    """
    job = slurm.sbatch(script)
    slurm.file_of(job, "ready")

    slurm.client.update(job.id, time="5s")

    assert [each.cause for each in slurm.wait(job).attempts] == ["requeued", "completed"]
    assert slurm.file_of(job).split()[-1] == "1"

    listed = slurm.sh(f"sacct --duplicates -nXP -j {job.id} -o State,Restarts,Submit,End").stdout
    first, second = (line.split("|") for line in listed.splitlines())
    assert (first[:2], second[:3]) == (["REQUEUED", "0"], ["COMPLETED", "1", first[3]])
    assert slurm.sh(f"sacct -nXP -j {job.id} -o State").stdout == "COMPLETED\n"
    (log := slurm.work / "jobs.txt").write_text(slurm.sh(sacct.COMMAND).stdout)
    long, short = (each for each in traces.read(log).jobs if each.id.startswith(str(job.id)))
    assert long.run_s > short.run_s
    assert short.submit_s >= long.submit_s + long.run_s


def test_a_job_acts_as_its_owner_with_no_token_and_no_more_rights(slurm):
    others = slurm.sbatch("true", "--hold")
    with slurm.client_of("ada") as ada:
        env = f"PHALANX_ADDRESS={ada.address} PHALANX_TOKEN={ada._metadata()[0][1].split()[1]}"
        script = f"""
        cat /proc/$$/environ $PHALANX_JOB_FILE | grep -ac phx_
        sbatch --parsable --hold --wrap true; scancel {others.id}; sbatch --nice=-9 --wrap true
        echo asked; {WAIT}; squeue; echo over
        """
        job = ada.status(int(slurm.sh(f"{env} sbatch --parsable", input=f"#!/bin/bash\n{script}").stdout))
    tokens, successor, *refusals, _ = slurm.file_of(job, "asked").splitlines()
    slurm.cli("revoke", "ada")
    (slurm.work / "go").touch()

    assert (tokens, slurm.client.status(int(successor)).owner) == ("0", "ada")
    assert "ask them, or an administrator" in refusals[0] and "a priority of at most 0" in refusals[1]
    assert "whose owner has a token" in slurm.file_of(job, "over")
    assert (f"SubmitJob by job {job.id}.1", "ada") in [(each.call, each.who) for each in slurm.client.audit()]


def test_steps_and_calls_outlive_both_daemons(start_slurm):
    slurm = start_slurm(nodes=2, scheduler_settings=PATIENT)
    job = slurm.sbatch(f"echo ready; {WAIT}; srun echo step; sbatch --hold --wrap true", "-N2")
    slurm.file_of(job, "ready")
    slurm.wait_for(job, lambda job: job.state == "running")
    for part in ("scheduler", "gpu01", "gpu02"):
        os.kill(slurm.bed.pid(part), signal.SIGKILL)
        until(lambda part=part: not slurm.bed.pid(part))

    (slurm.work / "go").touch()
    slurm.file_of(job, "step\nstep\n")
    slurm.up()

    assert (slurm.wait(job).state, slurm.wait(job).restarts) == ("succeeded", 0)
    assert re.search(rf"Submitted batch job {job.id + 1}\n", slurm.file_of(job))


def test_a_batch_job_can_be_told_to_run_its_files_as_they_are_from_now_on(slurm):
    (slurm.work / "live.sh").write_text("echo up; sleep 600")
    job = slurm.sbatch("sh live.sh")
    slurm.wait_for(job, lambda job: job.code)
    slurm.client.pause(job.id)
    slurm.wait_for(job, lambda job: job.state == "paused")
    (slurm.work / "live.sh").write_text("true")

    slurm.client.update(job.id, live_code=True)
    slurm.client.resume(job.id)

    ended = slurm.wait(job)
    assert (ended.state, ended.code) == ("succeeded", None)


@pytest.mark.parametrize("wrapping", ["{}", 'srun bash -c "{}"'])
def test_a_script_that_replaces_pythonpath_keeps_the_adapters_in_any_python(slurm, wrapping):
    script = "export PYTHONPATH=$PWD; /usr/bin/python3 -c 'import sys; print(sys.meta_path)'"
    job = slurm.sbatch(wrapping.format(script))

    assert slurm.wait(job).state == "succeeded" and "adapting.Finder" in slurm.file_of(job)
