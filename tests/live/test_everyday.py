"""Arrays, dependencies, and changing a job's course."""

import json
import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import phalanx
from phalanx import calls
from phalanx_common.credentials import read_credentials
from phalanx_tools.cli import status
from tests.support.live import TRAINER, is_listening, until

ENDLESS = [*TRAINER, "--steps=1000000", "--step-s=0.02"]


@pytest.fixture(autouse=True)
def leave_idle(cluster):
    yield
    for job in [cluster.client.cancel(job.id) for job in reversed(cluster.client.jobs())]:
        cluster.wait(job)


def done(cluster, *arguments):
    finished = cluster.cli(*arguments)
    assert finished.returncode == 0, finished.stderr
    return finished


def waiting(cluster, **keys):
    return cluster.submit("true", after_any=cluster.submit("sleep", "600").id, **keys)


def states(cluster, array_id):
    return [job.state for job in cluster.client.jobs(include_ended=True, array_id=array_id)]


def test_an_array_runs_no_more_than_its_cap_and_fails_as_its_first_failure_did(cluster):
    script = """
        until [ -e sweep-go ]; do sleep 0.05; done
        echo $PHALANX_ARRAY_ID $PHALANX_ARRAY_INDEX; [ $PHALANX_ARRAY_INDEX != 5 ] || exit 7
    """
    flags = ["--array", "1,3,5-9:2%2", "--name", "sweep", "--checkpoint-dir", "sweep"]
    first = int(done(cluster, "submit", *flags, "--", "sh", "-c", script).stdout)
    until(lambda: states(cluster, first) == ["running"] * 2 + ["queued"] * 3)

    rows = [line.split()[:2] for line in done(cluster, "jobs").stdout.splitlines()[1:]]
    assert [name for _, name in rows] == ["sweep[1]", "sweep[3]", "sweep[5,7,9]"]
    assert rows[-1][0] == f"{first + 2}-{first + 4}"
    assert len(done(cluster, "jobs", "--array", first).stdout.splitlines()) == 6
    (cluster.work / "sweep-go").touch()

    assert cluster.cli("wait", first).returncode == 7
    jobs = [cluster.client.status(first + offset) for offset in range(5)]
    assert [cluster.output(job) for job in jobs] == [f"{first} {index}\n" for index in (1, 3, 5, 7, 9)]
    assert len({job.checkpoint_dir for job in jobs}) == 5
    assert {Path(job.checkpoint_dir).parent.name for job in jobs} == {"sweep"}
    runs = [job.attempts[0] for job in jobs]
    assert max(sum(b.placed_at <= a.placed_at < b.ended_at for b in runs) for a in runs) == 2
    assert cluster.cli("wait", first, "--only").returncode == 0
    assert f"4 succeeded, 1 failed (failed: job {first + 2})" in done(cluster, "status", first).stdout
    assert json.loads(done(cluster, "status", first, "--json").stdout)["array_states"]["failed"] == 1


def test_an_arrays_id_steers_all_its_jobs_unless_told_otherwise(cluster):
    client, first = cluster.client, waiting(cluster, array=range(3)).id

    assert "3 paused" in done(cluster, "pause", first).stderr
    client.resume(first, only=True)
    assert states(cluster, first) == ["queued", "paused", "paused"]
    client.update(first, priority=4, array_running=1)
    client.update(first, priority=5, only=True)
    assert [job.priority for job in client.jobs(array_id=first)] == [5, 4, 4]
    done(cluster, "cancel", first, "--only")
    client.resume(first)
    assert states(cluster, first) == ["cancelled", "queued", "queued"]
    with pytest.raises(TimeoutError):
        client.wait(first, timeout_s=0.1)
    client.cancel(first)
    assert states(cluster, first) == ["cancelled"] * 3


def test_a_job_waits_for_those_that_it_names(cluster):
    gate = "until [ -e stage-go ]; do sleep 0.05; done"
    good, bad = (cluster.submit("sh", "-c", f"{gate}; exit {status}") for status in (0, 1))
    after_good = cluster.submit("true", after_ok=good.id)
    after_bad = cluster.submit("true", after_ok=[good.id, bad.id])
    after_both = int(done(cluster, "submit", "--after-any", f"{good.id},{bad.id}", "--", "true").stdout)
    assert str(good.id) in cluster.client.why(after_good.id).reason

    (cluster.work / "stage-go").touch()

    good, bad, after_good, after_bad = map(cluster.wait, (good, bad, after_good, after_bad))
    assert after_good.attempts[0].placed_at >= good.ended_at
    assert cluster.client.wait(after_both).attempts[0].placed_at >= max(good.ended_at, bad.ended_at)
    assert after_bad.state != "succeeded" and not after_bad.attempts
    assert str(bad.id) in after_bad.reason


def test_a_trainer_is_paused_changed_resumed_and_resubmitted_without_losing_a_step(cluster):
    def stepping(job, attempt):
        now = cluster.wait_for(job, lambda job: job.attempts[attempt - 1 :] and is_listening(job))
        return now.attempts[-1]

    job = cluster.submit(*ENDLESS, gpus=4)
    stepping(job, 1)

    assert "may lose" not in done(cluster, "pause", job.id).stderr
    [first] = cluster.wait_for(job, lambda job: job.state == "paused").attempts
    done(cluster, "update", job.id, "--nodes", 2, "--name", "wider")
    done(cluster, "resume", job.id)

    second = stepping(job, 2)
    assert (first.cause, first.step, len(second.nodes)) == ("paused", second.resumed_step, 2)
    ended = cluster.wait(cluster.client.cancel(job.id))
    copy = cluster.client.status(done(cluster, "resubmit", job.id, "--priority", 3).stdout)
    fresh = cluster.client.resubmit(job.id, fresh=True)
    assert (copy.name, copy.nodes, copy.gpus_per_node, copy.priority) == ("wider", 2, 4, 3)
    assert stepping(copy, 1).resumed_step >= ended.checkpoint_step
    assert not stepping(fresh, 1).resumed_step


def test_a_failed_array_says_so_and_runs_again_in_whole_or_in_part_from_its_own_checkpoints(cluster):
    script = """
        mkdir -p $PHALANX_CHECKPOINT_DIR; cd $PHALANX_CHECKPOINT_DIR
        echo $PHALANX_ARRAY_INDEX >> runs; echo $(cat runs); [ $PHALANX_ARRAY_INDEX = 1 ] || exit 7
    """

    def outputs(array_id):
        cluster.client.wait(int(array_id), timeout_s=120)
        jobs = cluster.client.jobs(include_ended=True, array_id=int(array_id))
        return [cluster.output(job).strip() for job in jobs]

    def ending(*flags):
        shown = json.loads(done(cluster, "status", first, "--json", *flags).stdout)
        return shown["state"], shown["exit_code"]

    first = cluster.submit("sh", "-c", script, array="1,5,9%2").id
    assert outputs(first) == ["1", "5", "9"]
    assert done(cluster, "status", first).stdout.startswith(f"Array {first} (sh): failed with status 7\n")
    assert (ending(), ending("--only")) == (("failed", 7), ("succeeded", 0))

    second = done(cluster, "resubmit", first).stdout.strip()
    assert outputs(second) == ["1 1", "5 5", "9 9"]
    assert outputs(done(cluster, "resubmit", second, "--failed").stdout) == ["5 5 5", "9 9 9"]
    single = cluster.wait(cluster.client.resubmit(int(second), only=True))
    assert (single.array_id, cluster.output(single)) == (None, "1 1 1\n")
    with pytest.raises(phalanx.InputError, match=f"give its array's id, {first}"):
        cluster.client.resubmit(first + 1, failed=True)


def test_part_of_an_array_does_not_pass_for_its_success(cluster):
    array = cluster.client.wait(cluster.submit("true", array="0-1").id, timeout_s=120).array_id
    part = cluster.client.jobs(include_ended=True, array_id=array)[:1]

    assert status._array_fields(part)["state"] == "unknown"
    with pytest.raises(phalanx.NotFoundError, match="nobody can tell"):
        calls.array_outcome(part)


def test_a_resubmitted_job_keeps_its_dependency_until_it_is_given_another_or_none(cluster):
    gate = cluster.submit("sleep", "600")
    job = cluster.client.cancel(cluster.submit("true", after_ok=gate.id).id)
    assert cluster.client.resubmit(job.id).reason == f"waits for job {gate.id} to succeed"

    cluster.wait(cluster.client.cancel(gate.id))
    refused = cluster.cli("resubmit", job.id)
    assert refused.returncode == 2
    assert f"resubmit {job.id} --after-ok ID" in refused.stderr and "--unset after-ok" in refused.stderr

    new_gate = cluster.client.resubmit(gate.id)
    copy = done(cluster, "resubmit", job.id, "--after-ok", new_gate.id, "--json")
    assert json.loads(copy.stdout)["reason"] == f"waits for job {new_gate.id} to succeed"
    free = int(done(cluster, "resubmit", job.id, "--unset", "after-ok").stdout)
    assert cluster.client.wait(free, timeout_s=120).state == "succeeded"


def test_the_word_that_earlier_attempts_are_dead_is_audited(cluster):
    job = cluster.client.pause(waiting(cluster).id)

    done(cluster, "resume", job.id, "--confirm-dead")

    [entry] = cluster.client.audit(last=1)
    assert (entry.call, "confirm_dead True" in entry.subject) == ("ResumeJob", True)


def test_status_shows_where_each_attempt_resumed_and_puts_warnings_first(cluster, capsys):
    job = cluster.wait(cluster.submit("true"))
    ends = [(0, "exited-after-save", ""), (None, "unfenced", "lost a save"), (40, "superseded", "was slow")]
    attempts = [
        replace(job.attempts[0], number=number, resumed_step=step, cause=cause, warning=warning)
        for number, (step, cause, warning) in enumerate(ends, 1)
    ]

    status._print_status(replace(job, attempts=attempts), "", is_under_array=False)

    lines = capsys.readouterr().out.splitlines()
    assert lines[1:3] == ["  Warning: attempt 2: lost a save", "  Warning: attempt 3: was slow"]
    expected = ("the start .* asked to save", "unknown .* may be alive", "step 40 .* have finished")
    assert all(re.search(pattern, row) for pattern, row in zip(expected, lines[-3:], strict=True))


def test_pausing_a_job_that_tells_of_no_saves_gets_a_warning(cluster):
    job = cluster.wait_for(cluster.submit("sleep", "600", grace="0.2s"), lambda job: job.state == "running")

    assert "may lose" in done(cluster, "pause", job.id).stderr


@pytest.mark.parametrize(
    ("before", "changes", "size"),
    [
        ({"gpus": 16}, {"nodes": 4}, (4, 4, 8)),
        ({"gpus": 16}, {"gpus_per_node": 2}, (2, 2, 2)),
        ({"nodes": 4, "gpus_per_node": 1}, {"gpus": 16}, (2, 2, 8)),
        ({"nodes": 1, "gpus_per_node": 1}, {"gpus": 16, "nodes": 4}, (4, 4, 4)),
        ({"nodes": "2-4", "node_multiple": 2}, {"nodes": 3}, (3, 3, 0)),
        ({"nodes": "2-4"}, {"gpus_per_node": 8}, (2, 4, 8)),
        ({"gpus": 16}, {"nodes": "1-3"}, (1, 3, 8)),
    ],
)
def test_a_new_size_replaces_the_old_however_each_was_said(cluster, before, changes, size):
    job = cluster.client.update(waiting(cluster, **before).id, **changes)

    assert (job.min_nodes, job.nodes, job.gpus_per_node) == size


def test_a_key_can_be_put_back_to_its_default(cluster):
    job = waiting(cluster, time="1h", within="rack", preemptible=True, priority=2)

    flags = ["--unset", "time,within", "--unset", "preemptible", "--nodes", 4, "--json"]
    changed = json.loads(done(cluster, "update", job.id, *flags).stdout)

    assert [changed[key] for key in ("time_limit_s", "preemptible", "nodes", "priority")] == [
        None,
        False,
        4,
        2,
    ]
    assert cluster.client.status(job.id).submitted_at == job.submitted_at


def test_spares_are_shown_with_their_job(cluster):
    job = cluster.wait_for(cluster.submit("sleep", "600", gpus=8, spares=1), lambda job: job.spares)

    assert f"Spares       {job.spares[0]}" in done(cluster, "status", job.id).stdout


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("run --array 0-3 -- true", 125, ["phalanx submit"]),
        ("submit --array 9-0 -- true", 2, ["--array", "0-9"]),
        ("submit --after-ok 999999 -- true", 2, ["999999"]),
        ("submit --dry-run --nodes 5 -- true", 2, ["5 nodes"]),
        ("update 1", 2, ["nothing to change"]),
        ("update 1 --unset witin", 2, ["--unset", "did you mean 'within'"]),
        ("update 1 --time 1h --unset time", 2, ["--time", "both"]),
        ("why 999999", 2, ["no job 999999"]),
        ("report --by colour", 2, ["--by", "'colour'", "team"]),
        ("report --since 1d --until 2d", 2, ["before it begins"]),
        ("maintenance add --start 2h --for 1h", 2, ["--start", "+2h"]),
        ("maintenance add gpu09 --start now --for 1h", 2, ["gpu09"]),
        ("maintenance remove 999999", 2, ["999999"]),
    ],
)
def test_bad_input_gets_one_message(cluster, line, status, words):
    refused = cluster.cli(*line.split())

    [message] = refused.stderr.splitlines()
    assert (refused.returncode, refused.stdout) == (status, "")
    assert all(word in message for word in words), message


async def test_the_async_client_does_the_same(cluster):
    credentials = read_credentials(cluster.bed.home)
    async with phalanx.AsyncClient(credentials.address, credentials.token) as client:
        keys = {"command": "exit $PHALANX_ARRAY_INDEX", "workdir": cluster.work, "gpus": 1, "time": "2h"}
        assert (await client.dry_run(**keys)).starts_now
        window = await client.add_window(start=datetime.now(UTC) + timedelta(hours=1), duration="1h")
        array = await client.submit(**keys, array="0,3")
        assert await client.windows() == [window]
        assert (await client.pause(array.id)).state == "paused"
        assert "paused" in (await client.why(array.id)).reason
        assert (await client.update(array.id, name="pair")).name == "pair"
        with pytest.raises(phalanx.InputError, match="command cannot be changed"):
            await client.update(array.id, command="true")
        await client.remove_window(window.id)
        await client.resume(array.id)

        failed = await client.wait(array.id)

        assert (failed.array_index, failed.exit_code) == (3, 3)
        assert (await client.wait((await client.resubmit(failed.id)).id)).exit_code == 3
        again = await client.wait((await client.resubmit(array.id, failed=True)).id)
        assert (again.array_size, again.array_index, again.exit_code) == (1, 3, 3)
        assert (await client.goodput(failed.id)).wall_s > 0
        assert [team.name for team in await client.teams()] == [f"user {failed.owner}"]
        assert {row.user for row in await client.report(by="user")} == {failed.owner}
        assert (await client.reload()).changed == ()
