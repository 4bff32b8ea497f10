"""The command line: what it prints, job files, and what it makes of bad input."""

import json
import socket
from datetime import UTC, datetime

import pytest

from phalanx_tools.cli.main import PANELS


def refused(done, status, *words):
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    [message] = done.stderr.splitlines()
    assert message.startswith("phalanx: ")
    assert all(word in message for word in words), message


def test_help_lists_every_command(cluster):
    shown = cluster.cli("--help").stdout

    assert all(path.partition(".")[2].rstrip("_") in shown for panel in PANELS.values() for path in panel)


def test_help_shows_arguments_and_flags_as_they_are_typed(cluster):
    shown = cluster.cli("help", "drain").stdout

    assert ("phalanx drain [OPTIONS] NODE..." in shown, "<" in shown) == (True, False), shown


def test_a_switch_stands_for_the_nodes_below_it(cluster):
    def held():
        return [node.name for node in cluster.client.nodes() for hold in node.holds if hold.owner == "admin"]

    assert cluster.cli("drain", "rack=r2", "gpu01", "--wait").returncode == 0
    assert held() == ["gpu01", "gpu03", "gpu04"]
    assert cluster.cli("undrain", "rack=r1", "rack=r2").returncode == 0
    assert held() == []

    window = cluster.cli("maintenance", "add", "rack=r1", "--start=+30d", "--for=1h").stdout.strip()
    [planned], [entry] = cluster.client.windows(), cluster.client.audit(last=1)
    cluster.client.remove_window(int(window))
    assert entry.subject.startswith(f"nodes gpu01, gpu02, from {planned.start.astimezone(UTC):%FT%R}")


def test_events_go_back_to_a_date(cluster):
    assert "node-joined" in cluster.cli("events", "--since", "2020-01-01").stdout


def test_submit_prints_only_the_id_and_tells_the_layout_aside(cluster):
    done = cluster.cli("submit", "--nodes", 2, "--gpus-per-node", 4, "--procs-per-node", "gpu", "--", "true")

    assert cluster.client.wait(int(done.stdout)).state == "succeeded"
    assert "2 nodes, 8 ranks, 8 GPUs" in done.stderr
    assert "--procs-per-node" not in done.stderr


def test_a_bare_python_with_several_gpus_gets_a_hint(cluster):
    done = cluster.cli("run", "--gpus", 4, "--", "python3", "-c", "pass")

    assert "--procs-per-node gpu" in done.stderr


def test_every_reading_command_prints_one_json_value(cluster):
    def read(*arguments):
        return json.loads(cluster.cli(*arguments, "--json").stdout)

    job = cluster.wait(cluster.submit("sh", "-c", "echo hello; exit 3"))

    status = read("status", job.id)
    [attempt] = status["attempts"]
    assert (status["id"], status["state"], status["exit_code"]) == (job.id, "failed", 3)
    assert (attempt["number"], attempt["cause"], attempt["blame"]) == (1, "rank-failed", "job")
    assert attempt["nodes"] == list(job.attempts[0].nodes)
    assert datetime.fromisoformat(status["submitted_at"]).tzinfo
    assert read("wait", job.id) == status
    assert read("jobs") == read("checkpoints", job.id) == []
    assert (job.id, "failed") in [(each["id"], each["state"]) for each in read("jobs", "--all")]
    assert read("logs", job.id) == [{"attempt": 1, "rank": 0, "text": "hello\n"}]
    assert [(node["name"], node["state"], node["holds"]) for node in read("nodes")] == [
        (f"gpu0{number}", "ready", []) for number in (1, 2, 3, 4)
    ]


def test_tables_have_a_line_for_each_job_and_node(cluster):
    job = cluster.submit("sleep", "600", name="[red]sweep", gpus=3, nodelist="gpu04")
    cluster.wait_for(job, lambda now: now.state == "running")

    jobs, nodes = (cluster.cli(command).stdout.splitlines() for command in ("jobs", "nodes"))
    impatient = cluster.cli("wait", job.id, "--timeout", "0.1s")

    cluster.wait(cluster.client.cancel(job.id))
    assert [line.split()[:2] for line in jobs] == [["ID", "NAME"], [str(job.id), "[red]sweep"]]
    assert len(nodes) == 5
    assert nodes[-1].split()[:6] == ["gpu04", "ready", "r2", "H100", "(simulated)", "5/8"]
    refused(impatient, 125, "has not ended")


def test_flags_win_over_the_job_file(cluster):
    (cluster.work / "job.yaml").write_text(
        "name: from-file\ngpus: 16\ntime: 1h30m\nenv: {A: file, B: 007}\ncommand: echo $A $B\n"
    )

    done = cluster.cli("submit", "job.yaml", "--gpus-per-node", 2, "--env", "A=flag")

    job = cluster.client.wait(int(done.stdout))
    assert (job.name, job.nodes, job.gpus_per_node) == ("from-file", 1, 2)
    assert cluster.output(job) == "flag 007\n"
    assert cluster.cli("run", "job.yaml", "--gpus", 0, "--", "echo", "other").stdout == "other\n"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("gpu_per_node: 8", ["gpu_per_node", "did you mean 'gpus_per_node'"]),
        ("nodes: [2]", ["nodes", "whole number"]),
        ("nodes: -2", ["nodes", "-2"]),
        ("time: 30", ["time", "no unit"]),
    ],
)
def test_a_mistake_in_a_job_file_is_named_with_its_line(cluster, line, words):
    (cluster.work / "bad.yaml").write_text(f"command: [hostname]\n{line}\n")

    refused(cluster.cli("submit", "bad.yaml"), 2, "bad.yaml, line 2", *words)


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("submit --gpus-per-node -1 -- true", 2, ["--gpus-per-node", "-1"]),
        ("submit --memory-per-node 64 -- true", 2, ["--memory-per-node", "no unit"]),
        ("submit --node 2 -- true", 2, ["--nodes"]),
        ("submit --nodes 5 -- true", 2, ["5 nodes", "4"]),
        ("submit --within rakc -- true", 2, ["rakc", "rack"]),
        ("submit", 2, ["no command"]),
        ("submit missing.yaml", 2, ["missing.yaml"]),
        ("submit python train.py", 2, ["phalanx submit -- python train.py"]),
        ("submit train.py", 2, ["phalanx submit -- python train.py"]),
        ("drain rack=r9", 2, ["no switch 'rack=r9'"]),
        ("submit python train.py --lr 3", 2, ["after `--`"]),
        ("submit -- no-such-program", 2, ["no-such-program", "--no-check"]),
        ("submit --workdir missing -- true", 2, ["missing", "does not exist"]),
        ("run -- no-such-program", 127, ["no-such-program"]),
        ("run --nodes two -- true", 125, ["--nodes", "'two'"]),
        ("status 999999", 2, ["no job 999999"]),
        ("cancel 20_0", 2, ["phalanx jobs --all --array 20"]),
        ("pause 20_0", 2, ["phalanx jobs --all --array 20"]),
        ("exec 20_0", 125, ["phalanx jobs --all --array 20"]),
        ("status first", 2, ["ID"]),
        ("logs 999999", 2, ["no job 999999"]),
        ("wait 999999", 125, ["no job 999999"]),
    ],
)
def test_bad_input_gets_one_message(cluster, line, status, words):
    refused(cluster.cli(*line.split()), status, *words)


def test_one_unknown_id_does_not_spare_the_other_jobs_from_a_cancel(cluster):
    job = cluster.submit("sleep", "600")

    refused(cluster.cli("cancel", 999999, job.id), 2, "no job 999999")

    assert cluster.wait(job).state == "cancelled"


def test_an_unreachable_scheduler_is_named(cluster):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"

        refused(cluster.cli("jobs", env={"PHALANX_ADDRESS": address}), 1, "cannot reach", address)


def test_missing_or_wrong_credentials_say_what_to_do(cluster, tmp_path):
    elsewhere = {"PHALANX_HOME": str(tmp_path)}

    refused(cluster.cli("jobs", env={"PHALANX_TOKEN": "wrong"}), 1, "token")
    refused(cluster.cli("run", "--", "true", env=elsewhere), 125, "phalanx up")
    refused(cluster.cli("submit", "--nodes", 0, "--", "true", env=elsewhere), 2, "--nodes")
    (tmp_path / "client.json").write_text("{")
    refused(cluster.cli("jobs", env=elsewhere), 2, "client.json")
