"""`phalanx simulate`, as a user types it."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

JOBS = "job_id,user,submit_s,duration_s,gpus\n" + "".join(
    f"{'=j' if n == 3 else 'j'}{n},u{n % 3},{1000 + 700 * n},{400 + n * n * 37},{(1, 8, 12, 2)[n % 4]}\n"
    for n in range(40)
)


@pytest.fixture
def simulate(phalanx):
    Path("jobs.csv").write_text(JOBS)
    return lambda *flags, status=0: phalanx("simulate", "jobs.csv", *flags, status=status)


def test_it_says_what_it_read_and_assumed_beside_the_figures(simulate):
    text = simulate("--nodes=3", "--save-time=2m", "--price=2", "--load=80%").out
    for said in (
        "duration_s",
        "3 nodes of 8 simulated H100",
        "80.0% of the cluster",
        "for 2m00s",
        "lost to saves",
    ):
        assert said in text


def test_policies_that_run_in_forks_give_the_same_results(simulate):
    flags = "--nodes=3", "--policy=phalanx,slurm,fifo", "--fault-rate=300", "--json"
    code = (
        "from phalanx_tools.cli.main import main; from phalanx_tools.replay import policies; "
        "policies.FORK_FROM_JOBS = 0; policies.STEPS_PER_UPDATE = 10; main()"
    )
    forked = subprocess.check_output([sys.executable, "-c", code, "simulate", "jobs.csv", *flags])
    assert json.loads(forked) == json.loads(simulate(*flags).out)


def test_the_schedule_has_a_row_for_each_attempt_and_node_and_overbooks_none(simulate):
    study = json.loads(
        simulate("--nodes=3", "--fault-rate=3000", "--repair-time=1h", "--schedule=s.csv", "--json").out
    )
    rows = list(csv.DictReader(Path("s.csv").read_text().splitlines()))
    assert list(rows[0]) == ["job_id", "attempt", "node", "gpus", "start_s", "end_s"]
    assert len({row["job_id"] for row in rows}) == 40
    assert "'=j3" in {row["job_id"] for row in rows}
    assert min(float(row["start_s"]) for row in rows) == 0
    assert max(int(row["attempt"]) for row in rows) > 1
    gpu_s = sum(int(row["gpus"]) * (float(row["end_s"]) - float(row["start_s"])) for row in rows)
    assert gpu_s / 3600 == pytest.approx(study["results"][0]["gpu_hours"], rel=1e-5)
    for row in rows:
        at = float(row["start_s"])
        beside = (
            each
            for each in rows
            if each["node"] == row["node"] and float(each["start_s"]) <= at < float(each["end_s"])
        )
        assert sum(int(each["gpus"]) for each in beside) <= 8


def test_a_report_compares_the_policies_or_the_settings_files(simulate):
    names = [
        each["name"] for each in json.loads(simulate("--nodes=3", "--report=r.html", "--json").out)["results"]
    ]
    assert names == ["phalanx", "slurm-tuned", "slurm", "fifo"]
    Path("now.yaml").write_text("queue: {guests: false}")
    Path("new.yaml").write_text("{}")
    now, new = json.loads(
        simulate(
            "--nodes=3",
            "--settings=now.yaml",
            "--settings=new.yaml",
            "--preemptible=100%",
            "--report=r.html",
            "--json",
        ).out
    )["results"]
    assert new["wait"]["mean_s"] < now["wait"]["mean_s"]
    assert "now.yaml" in Path("r.html").read_text()


def test_the_verdict_names_the_best_rival_and_what_decides_it(simulate):
    verdict = simulate("--nodes=3", "--policy=all", "--listening=30%").out.partition("GPU-hours lost: ")[2]
    assert "with slurm-tuned" in verdict.splitlines()[0]
    for said in (
        "30% of jobs use a framework",
        "0% of jobs, unless",
        "--checkpoint-interval daly --save-blocks 2s",
    ):
        assert said in verdict


def test_with_a_workload_the_cost_model_prices_a_spread_gang(simulate):
    Path("c.yaml").write_text(
        'nodes: [{names: "n[1-4]", accelerator: A100, levels: {rack: 2}, oversubscription: {rack: 16}}]'
    )
    study = json.loads(
        simulate("--cluster-file=c.yaml", "--workload=llama3-8b", "--policy=fifo", "--json").out
    )
    assert study["results"][0]["finished"] == 40
    assert study["results"][0]["lost_gpu_hours"]["placement"] > 0


@pytest.mark.parametrize(
    ("faults", "said", "first_attempt"),
    [
        ("node1,2027-01-04 10:10,2027-01-04 10:15", "on their own dates", (0, 600)),
        (
            "node1,2027-01-02 09:00,2027-01-02 10:00\nnode1,2027-01-04 09:00,2027-01-04 10:05",
            "own",
            (300, 2100),
        ),
        ("node1,2026-01-04 10:10,2026-01-04 10:15", "their dates are not the jobs'", (300, 2100)),
        ("node1,900,1000", "timed from the first submission", (0, 900)),
    ],
)
def test_the_clusters_own_faults_fall_when_they_did(simulate, faults, said, first_attempt):
    Path("jobs.csv").write_text("submit,duration,gpus\n2027-01-04 10:00,1800,8\n")
    Path("faults.csv").write_text(f"node,start,end\n{faults}\n")
    assert said in simulate("--nodes=1", "--faults=faults.csv", "--schedule=s.csv").out
    first = next(csv.DictReader(Path("s.csv").read_text().splitlines()))
    # It takes a while to find that a lone node has died.
    assert (float(first["start_s"]), float(first["end_s"])) == pytest.approx(first_attempt, abs=60)


def test_a_log_of_faults_that_names_a_node_too_many_says_so(simulate):
    Path("faults.csv").write_text("node,start,end\nnode1,0,60\nnode9,0,90000\n")
    assert (
        "lacks 1 of the nodes that fail, such as 'node9'" in simulate("--nodes=3", "--faults=faults.csv").out
    )


def test_the_same_seed_gives_the_same_bytes_in_any_process(tmp_path):
    (tmp_path / "jobs.csv").write_text(JOBS)

    def run(seed, hashing):
        flags = [
            "--nodes=3",
            "--fault-rate=3000",
            f"--seed={seed}",
            "--json",
            "--schedule=s.csv",
            "--report=r.html",
        ]
        env = os.environ | {"PYTHONHASHSEED": hashing}
        command = [sys.executable, "-m", "phalanx", "simulate", "jobs.csv", *flags]
        printed = subprocess.run(command, cwd=tmp_path, env=env, check=True, capture_output=True).stdout
        return printed, (tmp_path / "s.csv").read_bytes(), (tmp_path / "r.html").read_bytes()

    assert (first := run(1, "1")) == run(1, "2")
    assert first[1] != run(2, "1")[1]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ([], "give --nodes"),
        (["--nodes=0"], "--nodes: expected a whole number"),
        (["--nodes=2", "--policy=sjf"], "phalanx, slurm, fifo or all"),
        (["--nodes=2", "--save-time=60"], "--save-time"),
        (["--nodes=2", "--preemptible=0.5"], "with its % sign"),
        (["--nodes=2", "--spares=65"], "--spares: expected a whole number"),
        (["--nodes=2", "--cold-restarts", "--snapshot-time=1s"], "leave out --snapshot-time"),
        (["--nodes=2", "--set=queue.move_share=2"], "from 0 to 1"),
        (["--nodes=2", "--load=0"], "--load"),
        (["--nodes=2", "--repair-time=1h"], "goes with --fault-rate"),
        (["--nodes=2", "--set=queue.gests=false"], "guests"),
        (["--nodes=2", "--schedule=jobs.csv"], "would be overwritten"),
        (["--nodes=2", "--report=missing/r.html"], "cannot be written"),
    ],
)
def test_bad_flags_are_refused_before_anything_runs(simulate, flags, said):
    assert said in simulate(*flags, status=2).err
    assert Path("jobs.csv").read_text() == JOBS
