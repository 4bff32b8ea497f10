"""Features that have their own tests, here used at the same time."""

import contextlib
import json
import sys

from tests.support.live import TRAINER, LiveCluster, is_listening, until
from tests.support.postgres import Postgres
from tests.support.standby import Pair, spawn

ENDLESS = [*TRAINER, "--steps", "1000000", "--step-s", "0.02", "--save-every", "1000000"]
PATIENT = ("--set=probe=10s", "--set=patience_min=30s")  # For a busy test machine.

SPOT = "nodes: [{names: 's[1-3]', accelerator: H100, tenure: spot}]"

THREE_CUBES = """
nodes:
  - names: "tpu[1-3]"
    accelerator: TPU-v4
    gpus_per_node: 64
    torus: {{chips: 4x4x12, host: 4x4x4, optical: true}}
optical_switch:
  command: cd {work} && exec {python} -I switch.py
"""

# Each scheduler would have a simulated switch of its own, and these two must share one.
SWITCH = """
import json, os, sys, time
from pathlib import Path

request, scheduler, state = json.load(sys.stdin), os.getppid(), Path("circuits")
made = json.loads(state.read_text())
if request["action"] == "read":
    print(json.dumps({"circuits": made}))
    sys.exit()
asked = [sorted(each) for each in request["circuits"]]
stalls = request["action"] == "connect" and os.path.exists("stall")
if request["action"] == "connect":
    made += asked[:1] if stalls else asked
else:
    made = [each for each in made if each not in asked]
Path("new").write_text(json.dumps(made))
os.rename("new", state)
if stalls:
    os.rename("stall", "stalled")
    while os.getppid() == scheduler:
        time.sleep(0.05)
"""


def test_an_elastic_job_loses_no_step_to_a_reclaim_and_a_preemption_during_drains(tmp_path):
    with contextlib.closing(LiveCluster(tmp_path)) as cluster:
        (cluster.work / "cluster.yaml").write_text(SPOT)
        up = cluster.cli("up", "--detach", "--cluster-file=cluster.yaml", "--set=queue.min_run=0s", *PATIENT)
        assert up.returncode == 0, up.stderr
        client = cluster.client = cluster.bed.client(retry_s=60)
        until(lambda: [node.state for node in client.nodes()] == ["ready"] * 3)
        job = cluster.submit(*ENDLESS, nodes="1-3", gpus_per_node=8, preemptible=True)

        def training(number):
            return cluster.wait_for(
                job, lambda now: len(now.attempts) == number and is_listening(now)
            ).attempts

        training(1)
        client.drain("s1", deadline_s=3600)
        client.reclaim("s2")
        training(2)

        client.drain("s3", deadline_s=3600)
        urgent = cluster.submit("true", gpus=8, priority=1)
        assert client.why(urgent.id).preempts == ()  # It could not have the node that this would free.
        client.undrain("s3")
        assert cluster.wait(urgent).state == "succeeded"
        first, second, third = training(3)

        assert (first.cause, second.cause) == ("reclaimed", "preempted")
        assert [each.nodes for each in (first, second, third)] == [("s1", "s2", "s3"), ("s3",), ("s3",)]
        assert (second.resumed_step, third.resumed_step) == (first.checkpoint_step, second.checkpoint_step)
        assert not client.goodput(job.id).seconds.get("redone")


def test_a_standby_finishes_the_swap_of_a_cube_that_its_leader_began(tmp_path):
    work, file = tmp_path / "work", tmp_path / "cluster.yaml"
    file.write_text(THREE_CUBES.format(work=work, python=sys.executable))
    flags = f"--set=cluster_file={file}", *PATIENT
    with Postgres() as postgres, Pair(tmp_path, postgres.new_database(), *flags) as pair:
        (work / "switch.py").write_text(SWITCH)
        (work / "circuits").write_text("[]")
        pair.up(nodes=0)
        posing = "--simulate=64xH100", "--pose-as=TPU-v4", "--set=allow_root=true"
        for name in ("tpu1", "tpu2", "tpu3"):
            pair.processes[name] = spawn(pair, name, "agent", f"--name={name}", *posing)
        until(lambda: [node.state for node in pair.client.nodes()] == ["ready"] * 3)
        job = pair.submit("sleep", "600", slice="4x4x8")
        kept, drained = pair.wait_for(job, lambda now: now.state == "running").attempts[0].nodes
        leader, standby = pair.leader()

        (work / "stall").touch()
        pair.client.drain(drained)
        until((work / "stalled").exists)
        pair.processes[leader].kill()

        moved = pair.wait_for(job, lambda now: now.state == "running" and len(now.attempts) > 1)
        [spare] = {"tpu1", "tpu2", "tpu3"} - {kept, drained}
        assert pair.leads(standby)
        assert [(each.cause, each.nodes) for each in moved.attempts] == [
            ("drained", (kept, drained)),
            (None, (kept, spare)),
        ]
        wanted = sorted(sorted([each.one, each.other]) for each in pair.client.circuits().circuits)
        assert sorted(json.loads((work / "circuits").read_text())) == wanted != []
