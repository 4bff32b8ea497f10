"""An agent that is root runs jobs as their submitters, and holds them to their memory and CPUs."""

import contextlib
import os
import pwd
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from phalanx_agent.supervisor import cgroups
from phalanx_agent.supervisor.plans import Policy
from phalanx_agent.supervisor.processes import is_alive
from phalanx_agent.tasks.forks import Forks
from tests.agent.test_stalls import Task
from tests.support.accounts import as_nobody
from tests.support.live import until
from tests.support.needs import need
from tests.support.network_disk import over_the_network
from tests.support.site import SECRET, open_site

ROOT = Path(__file__).parents[2]
PYTHON = "/usr/bin/python3"  # The one that runs the tests may be where only root can read it.


@pytest.fixture(scope="module")
def site():
    with open_site() as made:
        yield made


def may_run(path):
    return subprocess.run([*as_nobody(), "/bin/sh", "-c", f"test -x {path}"]).returncode == 0


def enforces(site, what):
    need(what in site.node("strict").agent.enforces, f"cgroups cannot limit {what} here")


def test_a_job_has_its_submitters_identity_and_nothing_of_the_agents(site):
    nobody = pwd.getpwnam("nobody")
    script = "cat /proc/self/status; env | sed 's/=/: /'; echo fds: $(ls /proc/self/fd) > /dev/stderr"

    said = site.run("nobody", script, env={"HOME": "/root", "USER": "root"})

    facts = {name: value.split() for name, _, value in (line.partition(":") for line in said.splitlines())}
    assert (facts["Uid"], facts["Gid"]) == ([str(nobody.pw_uid)] * 4, [str(nobody.pw_gid)] * 4)
    assert sorted(map(int, facts["Groups"])) == sorted(os.getgrouplist("nobody", nobody.pw_gid))
    assert (facts["HOME"], facts["USER"], facts["LOGNAME"]) == ([nobody.pw_dir], ["nobody"], ["nobody"])
    assert (int(facts["CapPrm"][0], 16), facts["NoNewPrivs"]) == (0, ["1"])
    assert facts["fds"] == ["0", "1", "2", "3"]  # The last is the listing's own.
    assert SECRET not in said


def test_the_trainer_runs_on_a_simulated_node_whose_state_it_cannot_read(site):
    need(may_run(PYTHON), f"there is no {PYTHON}")
    shutil.copy(ROOT / "client/phalanx/testbed/device.py", site.public)
    (site.public / "device.py").chmod(0o644)

    script = "import device; print(device.Devices().compute(0))"
    assert site.run("nobody", [PYTHON, "-c", script], node="gpu01", gpus=1) == "True\n"


def test_all_but_those_that_need_root_are_the_jobs_account_and_none_has_its_variables(site):
    job = site.start(
        "nobody", "echo $$; echo step 3; sleep 600", step_pattern=r"step (\d+)", env={"PYTHONPATH": "/theirs"}
    )
    site.wait_for(job, lambda now: now.step == 3)

    rank = psutil.Process(int(site.output(job).split()[0]))
    supervisor = rank.parent()
    helpers = [child for child in supervisor.children() if child != rank]
    theirs = [each for each in helpers if each.name() not in ("phalanx-prepare", "phalanx-launch")]
    assert [set(each.uids()) for each in theirs] == [set(rank.uids())] * 2
    assert not any("/theirs" in each.environ().values() for each in [supervisor, *helpers])
    assert site.run("nobody", f"cat /proc/{theirs[0].pid}/environ 2>&1 | grep -c {SECRET}; true") == "0\n"
    site.cancel(job)


def test_a_job_sees_the_output_of_the_one_before_though_another_account_submitted_both(site):
    (work := site.public / "chain").mkdir()
    (work / "result.json").write_text("old\n")
    subprocess.run(["chown", "-R", "nobody", work], check=True)
    script = "until [ -e go ]; do sleep 0.02; done; echo new > result.json"
    first = site.start("nobody", script, workdir=work)
    second = site.start("nobody", "cat result.json", workdir=work, after_ok=first.id)
    (work / "go").touch()

    assert site.output(site.wait(second)) == "new\n"


def test_source_that_a_job_writes_over_the_network_is_its_output(site):
    for name in ("served", "mounted"):
        (site.public / name).mkdir()
    (site.public / "served/made.py").write_text("old\n")
    subprocess.run(["chown", "-R", "mail", site.public / "served"], check=True)
    script = "until [ -e go ]; do sleep 0.02; done; echo new > made.py"
    # No other test has this account, whose processes would be taken for its owner's.
    with over_the_network(site.public / "served", site.public / "mounted") as work:
        first = site.start("mail", script, node="gpu01", workdir=work)
        second = site.start("mail", "cat made.py", node="gpu01", workdir=work, after_ok=first.id)
        (work / "go").touch()

        assert site.output(site.wait(second)) == "new\n"


def test_a_jobs_paths_are_touched_only_as_its_account(site):
    site.run("nobody", "echo hello", checkpoint_dir="mine", output="mine/logs")

    made, owners = list((site.public / "mine").rglob("*")), set()
    for path in made:
        with contextlib.suppress(FileNotFoundError):  # The node is still tidying up.
            owners.add(path.owner())
    assert owners == {"nobody"}
    assert [path.read_text() for path in made if path.suffix == ".log"] == ["hello\n"]


@pytest.mark.parametrize("key", ["workdir", "checkpoint_dir", "output"])
def test_a_link_takes_a_job_nowhere_that_its_account_may_not_go(site, key):
    (private := site.public / f"private-{key}").mkdir(mode=0o700)
    (link := site.public / f"link-{key}").symlink_to(private)
    os.lchown(link, pwd.getpwnam("nobody").pw_uid, -1)

    job = site.wait(site.start("nobody", "echo hello", **{key: link}))

    assert "Permission denied" in job.reason + site.output(job)
    assert not list(private.iterdir())


def test_a_job_reaches_neither_the_agents_files_nor_another_jobs(site):
    other = site.start("daemon", "echo $PHALANX_REPORTS; sleep 600", node="gpu01")
    their_reports = until(lambda: site.output(other)).strip()
    (their_log,) = site.bed.directory.glob(f"gpu01/tasks/{other.id}.1/logs/*.log")
    task = f"{site.strict}/tasks/$PHALANX_JOB_ID.1"
    assert (site.strict / "credentials.json").exists()
    script = f"""
        for path in {site.strict}/credentials.json {site.strict}/lock {site.strict}/tasks {task}/task.json \\
                {task}/logs {task}/socket {their_log} {their_reports}; do
            if [ -r $path ] || [ -w $path ]; then echo "reached $path"; fi
        done
        for path in {site.strict} $PHALANX_NOTICES ${{PHALANX_NOTICES%/*}}; do
            if [ -w $path ]; then echo "may write $path"; fi
        done
    """

    assert site.run("nobody", script) == ""
    site.cancel(other)
    assert not Path(their_reports).parent.exists()


def test_the_library_reaches_its_supervisor_from_another_account(site):
    need(may_run(PYTHON), f"there is no {PYTHON}")
    shutil.copytree(ROOT / "client/phalanx/job", site.public / "library/phalanx/job")
    script = """if True:
        import itertools, time
        from phalanx import job
        for step in itertools.count(1):
            job.report_step(step)
            if job.should_save(step):
                with job.save(step) as directory:
                    (directory / "weights").write_text("learned")
                break
            time.sleep(0.02)
    """
    job = site.start("nobody", [PYTHON, "-c", script], checkpoint_dir="saves", env={"PYTHONPATH": "library"})
    site.wait_for(job, lambda now: (now.step or 0) > 1)

    site.client.checkpoint(job.id)

    job = site.wait(job)
    assert (job.state, job.checkpoint_step) == ("succeeded", job.step)
    assert [path.owner() for path in site.public.glob("saves/**/weights")] == ["nobody"]


def test_the_stacks_of_a_hung_job_are_taken_as_its_account(site):
    need(may_run(PYTHON), f"there is no {PYTHON}")
    (home := site.public / "hung").mkdir()
    shutil.chown(home, "nobody")
    (home / "train.py").write_text(
        "import os, time\ndef stuck():\n    open(os.environ['PHALANX_REPORTS'], 'w').write('step 1\\n')\n"
        "    time.sleep(600)\nstuck()\n"
    )
    theirs = {"accounts": Policy(False, 1000, False), "mailbox": str(site.public / "mailbox/1.1")}
    with contextlib.closing(Forks()) as forks:
        task = Task(forks, home, [PYTHON, "train.py"], unix_user="nobody", record=theirs)
        with contextlib.closing(task):
            [stall] = task.stalls_after(1)

    assert stall.calls == "stuck < <module>"


def test_a_job_that_kills_its_own_storage_worker_takes_the_blame(site):
    script = (
        "for pid in $(cat /proc/$PPID/task/$PPID/children); do [ $pid = $$ ] || kill -9 $pid; done; sleep 600"
    )

    job = site.wait(site.start("nobody", script))

    assert [attempt.blame for attempt in job.attempts] == ["job"]
    assert "a process of nobody, was killed by SIGKILL" in job.reason


def test_what_a_dead_supervisor_leaves_is_removed(site):
    job = site.start("nobody", "setsid sleep 600 & echo $$ $!; wait", no_restart=True)
    rank, daemon = map(int, until(lambda: site.output(job)).split())
    task = site.task(job)

    psutil.Process(rank).parent().kill()

    assert site.wait(job).attempts[0].cause == "supervisor-lost"
    assert not (is_alive(rank) or is_alive(daemon))
    assert not any(map(os.path.exists, [task.mailbox, *task.cgroups]))


@pytest.mark.parametrize(
    ("account", "remedy"),
    [("root", "allow_root=true"), ("daemon", "lower min_uid"), ("no-such-account", "make it on every node")],
)
def test_an_unfit_account_is_refused_unless_the_agent_allows_it(site, account, remedy):
    job = site.wait(site.start(account, "true", checkpoint_dir=f"for-{account}"))

    assert (job.state, job.attempts[-1].cause) == ("failed", "launch-failed")
    assert remedy in job.reason
    assert not (site.public / f"for-{account}").exists()


def test_a_testbed_of_roots_gives_root_only_to_a_token_that_names_it(site):
    own = site.wait(site.submit("id", "-un", nodelist="gpu01"))
    stranger = site.wait(site.start("no-such-account", "touch ran", node="gpu01"))

    assert site.output(own) == "root\n"
    assert site.run("daemon", "id -un", node="gpu01") == "daemon\n"
    assert (stranger.state, "gpu01 has no account" in stranger.reason) == ("failed", True)
    assert not (site.public / "ran").exists()


def test_a_job_that_cannot_write_its_working_directory_runs_and_prints_only_its_own_output(site):
    token = site.client.add_token("reader", unix_user="nobody")
    script = "printf begun; sleep 0.3; echo ' and done'"

    done = site.cli(
        "run",
        f"--workdir={site.public.parent}",
        "--clean-env",
        "--",
        "sh",
        "-c",
        script,
        env={"PHALANX_TOKEN": token},
    )

    assert (done.returncode, done.stdout) == (0, "begun and done\n")
    assert done.stderr.count(f"the output is not being copied to '{site.public.parent}/phalanx-") == 1


def test_a_real_node_that_allows_root_still_refuses_a_stranger(site):
    with site.agent("lax", site.strict.with_name("lax"), "--set=allow_root=true", "--set=allow_setuid=true"):
        assert site.run("root", "id -u", node="lax") == "0\n"
        assert site.run("nobody", "grep NoNewPrivs /proc/self/status", node="lax").split()[1] == "0"
        assert "has no account" in site.wait(site.start("no-such-account", "true", node="lax")).reason


def test_root_refuses_a_state_directory_that_others_can_write(site):
    (directory := site.public / "state").mkdir()
    shutil.chown(directory, "nobody")
    token = site.bed.directory / "scheduler" / "node.token"

    refused = site.cli("agent", "--name=open", f"--token-file={token}", f"--state-dir={directory}")

    assert (refused.returncode, "chown -R root" in refused.stderr) == (1, True)


@pytest.mark.parametrize(
    "script",
    ["exec tail /dev/zero", "tail /dev/zero; true", "tail /dev/zero; sleep 600"],
    ids=["a-rank", "hidden-by-a-script", "a-helper"],
)
def test_running_out_of_memory_is_reported_as_such(site, script):
    enforces(site, "memory")

    job = site.wait(site.start("nobody", f"ulimit -v 1000000; {script}", memory_per_node="32MiB"))

    assert (job.state, job.exit_code) == ("failed", 137)
    assert (job.attempts[0].cause, job.attempts[0].blame) == ("out-of-memory", "job")
    assert all(words in job.reason for words in ("on strict", "32 MiB", "--memory-per-node"))


def test_another_kill_is_not_taken_for_lack_of_memory(site):
    assert site.wait(site.start("nobody", "kill -KILL $$")).attempts[0].cause == "rank-failed"


def test_a_job_is_held_to_its_cpus(site):
    enforces(site, "cpu")
    job = site.start("nobody", "echo $$; yes > /dev/null & yes > /dev/null", cpus_per_node=1)
    rank, cgroup = int(until(lambda: site.output(job))), site.task(job).cpu_cgroup

    assert rank in cgroups.members(cgroup)
    assert (cgroups.read(cgroup, "cpu.max") or cgroups.read(cgroup, "cpu.cfs_quota_us"))[0] == "100000"
    site.cancel(job)
    assert not os.path.exists(cgroup)


def test_a_simulated_node_does_not_ration_cpus_that_it_lacks(site):
    assert "cpu" not in site.node("gpu01").agent.enforces


def test_a_node_with_fewer_gpus_than_expected_is_held(site):
    with site.agent("short", site.strict.with_name("short"), "--simulate=7xH100", "--set=expected_gpus=8"):
        [fault] = until(lambda: site.node("short").faults)
        assert "has 7 devices, and expected_gpus is 8" in fault.evidence
        assert site.node("short").state == "held"


def test_steps_sessions_and_a_jobs_own_submissions_run_as_its_account(site):
    script = """
    srun id -un; sbatch -WQ -w gpu01 -o successor --wrap 'id -un'; cat successor
    echo $PHALANX_JOB_FILE; sleep 99
    """
    job = site.start("daemon", script, node="gpu01")
    *accounts, job_file = until(lambda: "job.json" in (text := site.output(job)) and text.split())

    assert [*accounts, site.cli("exec", job.id, "--", "id", "-un").stdout.strip()] == ["daemon"] * 3
    for name in ("job.json", "calls"):
        path = Path(job_file).with_name(name)
        assert (
            path.exists() and subprocess.run([*as_nobody(), "test", "-r", path, "-o", "-w", path]).returncode
        )
    site.cancel(job)
