"""A job's result is its own, and true."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from phalanx.job import fence, layout
from tests.support.live import until

# It adds its argument to a total, once a step, and saves each step.
ADDER = """
import sys
from phalanx import job

done, total = 0, 0
if checkpoint := job.latest():
    done, total = checkpoint.step, int((checkpoint.folder(0) / "total").read_text())
for step in range(done + 1, int(sys.argv[2]) + 1):
    total += int(sys.argv[1])
    with job.save(step) as folder:
        (folder / "total").write_text(str(total))
job.finished()
print(total)
"""
# It keeps its place in a file of its own. What it does on the signal is its argument.
COUNTER = """
import os, signal, sys, time

asked = []
signal.signal(signal.SIGTERM if sys.argv[2] == "exit" else signal.SIGUSR1, lambda *_: asked.append(1))
place = sys.argv[1]
step = int(open(place).read()) if os.path.exists(place) else 0
while not os.path.exists(place + ".done"):
    step += 1
    time.sleep(0.05)
    print("step", step)
    if asked:
        asked.clear()
        open(place, "w").write(str(step))
        open(place + ".saves", "a").write("x")
        if sys.argv[2] == "exit":
            sys.exit(0)
"""
STEPS = {"step_pattern": r"step (\d+)"}


def add(cluster, rate, steps=4, **keys):
    return cluster.wait(cluster.submit(sys.executable, "-c", ADDER, str(rate), str(steps), **keys))


def count(cluster, place, on_signal, **keys):
    job = cluster.submit(sys.executable, "-c", COUNTER, place, on_signal, **STEPS, **keys)
    return cluster.wait_for(job, lambda job: (job.step or 0) >= 5)


def test_a_different_job_is_refused_the_first_ones_checkpoints_until_it_says_what_it_wants(cluster):
    first = add(cluster, 1, checkpoint_dir="rate")

    for other in (
        add(cluster, 2, checkpoint_dir="rate"),
        add(cluster, 1, checkpoint_dir="rate", env={"LR": "2"}),
    ):
        assert other.state == "failed"
        assert all(each in other.reason for each in (f"job {first.id}", "--resume", "--fresh"))

    assert cluster.output(add(cluster, 1, checkpoint_dir="rate")) == "4\n"
    assert cluster.output(add(cluster, 2, 5, checkpoint_dir="rate", resume=True)) == "6\n"
    fresh = add(cluster, 3, checkpoint_dir="rate", fresh=True)
    assert cluster.output(fresh) == "12\n"
    [aside] = (cluster.work / "rate").glob(".set-aside-*")
    assert (aside / "step-00000005/rank-0/total").read_text() == "6"
    assert str(aside) in fresh.attempts[0].warning


def test_the_command_line_refuses_it_before_it_is_queued(cluster):
    first = add(cluster, 1, checkpoint_dir="early")
    refused = cluster.cli("submit", "--checkpoint-dir", "early", "--", "true")
    assert (refused.returncode, refused.stdout) == (2, "")
    assert f"job {first.id}, which had another command" in refused.stderr


def test_a_resubmission_does_not_go_on_from_a_job_that_came_between(cluster):
    first = add(cluster, 1, checkpoint_dir="between")
    assert cluster.wait(cluster.client.resubmit(first.id)).attempts[0].resumed_step == 4
    add(cluster, 2, checkpoint_dir="between", fresh=True)
    assert cluster.wait(cluster.client.resubmit(first.id)).state == "failed"


def test_a_directory_in_which_a_job_left_only_its_logs_is_free(cluster):
    cluster.wait(cluster.submit("sh", "-c", "echo a slip; exit 1", checkpoint_dir="slip"))
    assert add(cluster, 1, checkpoint_dir="slip").state == "succeeded"


def test_all_the_nodes_of_a_fresh_job_see_the_directory_empty(cluster):
    add(cluster, 1, checkpoint_dir="gang")
    look = 'ls "$PHALANX_CHECKPOINT_DIR" | grep step- || echo none'
    job = cluster.wait(cluster.submit("sh", "-c", look, checkpoint_dir="gang", fresh=True, nodes=3))
    assert cluster.output(job) == "none\n" * 3


def test_an_arrays_parent_folder_is_not_resumed_from(cluster):
    array = add(cluster, 1, checkpoint_dir="sweep", array="0-1")
    job = add(cluster, 1, checkpoint_dir="sweep")
    assert job.state == "failed"
    assert f"job {array.id}" in job.reason or f"job {array.id + 1}" in job.reason


def test_another_owners_saves_are_neither_taken_nor_pruned(cluster):
    add(cluster, 1, checkpoint_dir="group")
    with cluster.client_of("bo") as bo:
        keys = {"command": [sys.executable, "-c", ADDER, "1", "4"], "workdir": cluster.work}
        assert "--resume" in bo.wait(bo.submit(**keys, checkpoint_dir="group").id).reason
        keys["command"][-1] = "9"
        assert bo.wait(bo.submit(**keys, checkpoint_dir="group", resume=True).id).state == "succeeded"
    assert [name.step for name in layout.published(cluster.work / "group")] == [2, 3, 4, 7, 8, 9]


def test_a_folder_that_no_job_has_held_is_resumed_from_and_the_job_says_so(cluster):
    add(cluster, 1, checkpoint_dir="original")
    shutil.copytree(cluster.work / "original/step-00000004", cluster.work / "copied/step-00000004")
    job = add(cluster, 2, 5, checkpoint_dir="copied")
    assert cluster.output(job) == "6\n"
    assert "no Phalanx job has held" in job.attempts[0].warning


def test_a_job_that_exits_in_answer_to_its_save_signal_is_not_finished(cluster):
    job = count(cluster, "exits", "exit", save_signal="TERM")
    after = cluster.submit("true", after_ok=[job.id])

    cluster.client.checkpoint(job.id)

    again = cluster.wait_for(job, lambda job: len(job.attempts) > 1 and job.attempts[1].resumed_step)
    assert (again.attempts[0].cause, cluster.client.status(after.id).state) == ("exited-after-save", "queued")
    assert again.attempts[1].resumed_step == int((cluster.work / "exits").read_text())
    assert cluster.client.goodput(job.id).seconds["redone"] == 0
    (cluster.work / "exits.done").touch()
    assert [cluster.wait(each).state for each in (job, after)] == ["succeeded"] * 2


def test_an_interval_sends_the_signal_and_a_job_that_goes_on_may_finish(cluster):
    job = count(cluster, "goes-on", "stay", save_signal="USR1", checkpoint_interval="0.3s")
    saves = cluster.work / "goes-on.saves"
    until(lambda: saves.exists() and len(saves.read_text()) >= 3)
    (cluster.work / "goes-on.done").touch()
    assert [attempt.cause for attempt in cluster.wait(job).attempts] == ["completed"]


def test_a_script_that_starts_again_from_nothing_is_warned_and_its_work_is_booked_as_redone(cluster):
    job = count(cluster, "forgets", "stay", grace="0s")
    cluster.client.pause(job.id)
    cluster.wait_for(job, lambda job: job.state == "paused")
    assert cluster.client.goodput(job.id).seconds["unknown"] > 0

    cluster.client.resume(job.id)

    again = cluster.wait_for(job, lambda job: len(job.attempts) > 1 and job.attempts[1].warning)
    assert again.attempts[1].resumed_step == 0
    assert "started again from step 0" in again.attempts[1].warning
    seconds = cluster.client.goodput(job.id).seconds
    assert (seconds["unknown"], seconds["redone"] > 0) == (0, True)
    cluster.wait(cluster.client.cancel(job.id))


@pytest.mark.parametrize("purged", ["fence-*/holder.json", "fence-*/staging-*", "tasks", "."])
def test_a_purged_fence_is_mended_and_costs_the_job_nothing(cluster, purged):
    name = f"purged-{len(purged)}"
    job = count(cluster, name, "stay", checkpoint_dir=f"{name}-dir")
    private = Path(job.checkpoint_dir, fence.PRIVATE)
    path = private if purged == "." else next(private.glob(purged))
    path.unlink() if path.is_file() else path.rename(cluster.work / f"{name}-gone")

    if "staging" not in purged:
        until(lambda: fence.holder(private.parent) and list(private.glob("tasks/*")))
    assert fence.claim(private.parent, fence.holder(private.parent)).is_dir()
    (cluster.work / f"{name}.done").touch()
    assert [attempt.cause for attempt in cluster.wait(job).attempts] == ["completed"]


def test_a_checkpoint_whose_path_is_not_text_is_offered_as_it_is(cluster):
    folder = os.fsencode(cluster.work) + b"/latin/r\xe9sultats/step-5"
    os.makedirs(folder)
    for name in (b"/__0_0.distcp", b"/.metadata"):
        open(folder + name, "w").close()
    job = cluster.wait(cluster.submit("sh", "-c", 'test -d "$PHALANX_RESUME_FROM"', checkpoint_dir="latin"))
    assert job.state == "succeeded"
    assert (
        cluster.cli("checkpoints", job.id).returncode
        == cluster.cli("checkpoints", job.id, "--json").returncode
        == 0
    )


@pytest.mark.parametrize("command", ["true", "false"])
def test_a_job_that_writes_nothing_leaves_nothing(cluster, command):
    job = cluster.wait(cluster.submit(command, nodes=1))
    until(lambda: not os.path.exists(job.checkpoint_dir))


def test_a_script_that_finishes_just_after_its_first_signal_is_not_run_for_ever(cluster):
    script = "trap 'exit 0' USR1; sleep 3 & wait"  # With no steps, it cannot be told from one that finished.
    job = cluster.wait(cluster.submit("sh", "-c", script, save_signal="USR1", checkpoint_interval="2.5s"))
    assert [attempt.cause for attempt in job.attempts] == ["exited-after-save", "completed"]


@pytest.mark.parametrize(("last_rank_exits_with", "stays"), [(0, False), (1, True)])
def test_a_finished_run_is_kept_for_the_next_job_only_if_some_node_failed(
    cluster, last_rank_exits_with, stays
):
    run = f"$PHALANX_CHECKPOINT_DIR/{layout.ADAPTERS}/run"
    script = f"""
        if [ $RANK = 0 ]; then
            [ -e {run} ] && echo found
            mkdir -p {run}/step-00000001; touch {run}/step-00000001/{layout.MANIFEST} {run}/{layout.FINISHED}
        else
            until grep -qs finished $PHALANX_CHECKPOINT_DIR/.phalanx/fence-*/released; do sleep 0.02; done
            exit {last_rank_exits_with}
        fi
    """
    first = cluster.wait(cluster.submit("sh", "-c", script, nodes=2))

    second = cluster.wait(cluster.client.resubmit(first.id))

    assert ("found" in cluster.output(second)) is stays
    assert second.attempts[0].warning.count("it trains again") == (0 if stays else 1)
