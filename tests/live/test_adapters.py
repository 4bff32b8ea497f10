"""How the adapters reach a job, and what the supervisor does for them.

`tests/frameworks` has the real ones.
"""

import ast
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from phalanx_agent.libraries import Libraries
from phalanx_slurm.pythonpath import mend_makefile, mend_script
from tests.support.live import until
from tests.support.needs import need

# It speaks as an adapter does: after a step it saves if it has been told to stop, and waits to be killed.
ADAPTED = """
    exec 3<>"$PHALANX_REPORTS"
    echo "adapter Trainer pid=1 same_size=1" >&3
    step=0
    until step=$((step + 1)); echo "step $step" >&3; grep -q 'stop 1' "$PHALANX_NOTICES"; do sleep 0.02; done
    [ -e finishes ] && exit 0
    printf 'saved %s\\nparked pid=1\\n' $step >&3
    sleep 600
"""


def saved_and_paused(cluster, job):
    """Unlike real ranks, those of `ADAPTED` take steps before the other nodes have started theirs."""
    cluster.wait_for(job, lambda job: job.step and job.attempts[0].started_at)
    cluster.client.pause(job.id)
    assert cluster.wait_for(job, lambda job: job.state == "paused").checkpoint_step
    return job


def test_they_load_nothing_into_other_programs_and_another_sitecustomize_still_runs(cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("theirs = 'ran'")
    script = "import sys, sitecustomize; print(sitecustomize.theirs, len(sys.meta_path), sorted(sys.modules))"
    keys = {"env": {"PYTHONPATH": str(tmp_path)}}
    with_them, without = (
        cluster.output(
            cluster.wait(cluster.submit(sys.executable, "-c", script, no_adapters=off, **keys))
        ).split(" ", 2)
        for off in (False, True)
    )

    assert (with_them[0], int(with_them[1])) == ("ran", int(without[1]) + 1)
    assert "phalanx_job" not in with_them[2]


@pytest.mark.parametrize("is_old", [False, True])
def test_two_copies_of_them_or_a_python_too_old_for_them_still_run_the_other_one(tmp_path, is_old):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    ours = [Libraries(tmp_path / name, is_for_others=False).adapters() for name in "ab"]
    ast.parse(Path(ours[0], "sitecustomize.py").read_text(), feature_version=(3, 4))
    script = (
        "del sys.addaudithook; " * is_old
        + "import sitecustomize; print('Finder object' in str(sys.meta_path))"
    )
    env = {"PYTHONPATH": ":".join([*ours, str(tmp_path)])}

    done = subprocess.run(
        [sys.executable, "-Sc", f"import sys; {script}"], env=env, capture_output=True, text=True
    )

    assert (done.stdout.split(), done.stderr) == (["theirs", str(not is_old)], "")


def test_a_version_that_is_not_understood_is_left_alone_and_status_says_so(cluster, tmp_path):
    (tmp_path / "transformers").mkdir()
    (tmp_path / "transformers/__init__.py").write_text("__version__ = '9.0.0'")
    (tmp_path / "transformers/trainer.py").write_text("class Trainer:\n  def train(self): print('trained')")
    script = "from transformers.trainer import Trainer; Trainer().train()"

    job = cluster.wait(cluster.submit(sys.executable, "-c", script, env={"PYTHONPATH": str(tmp_path)}))

    assert (job.state, cluster.output(job).splitlines()[-1]) == ("succeeded", "trained")
    assert "adapter" in cluster.cli("status", job.id).stdout


@pytest.mark.parametrize(
    ("flag", "off", "has_them"), [("", False, True), ("-E", False, False), ("", True, False)]
)
def test_a_python_that_has_phalanx_finds_them_though_pythonpath_is_gone(cluster, flag, off, has_them):
    command = f"unset PYTHONPATH; {sys.executable} {flag} -c 'import sys; print(sys.meta_path)'"

    job = cluster.wait(cluster.submit("sh", "-c", command, no_adapters=off))

    assert job.state == "succeeded" and ("adapting.Finder" in cluster.output(job)) is has_them


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("export PYTHONPATH=/a\nprintenv PYTHONPATH", "/ours:/a"),
        ('true && A=1 PYTHONPATH="/a b" printenv PYTHONPATH', "/ours:/a b"),
        ("env PYTHONPATH=/a:/b printenv PYTHONPATH", "/ours:/a:/b"),
        ("env -u A PYTHONPATH=/a printenv PYTHONPATH", "/ours:/a"),
        ("export PYTHONPATH=~/a; printenv PYTHONPATH", "/ours:/home/a"),
        ("export PYTHONPATH=/a:$PYTHONPATH; printenv PYTHONPATH", "/a:/ours"),
        ("# <<< it's conda <<<\nif :; then export PYTHONPATH=/a; fi; printenv PYTHONPATH", "/ours:/a"),
        ("cat <<END\nEND\ntime PYTHONPATH=/a printenv PYTHONPATH", "/ours:/a"),
        ("export PYTHONPATH=/a; dirname $PYTHONPATH/train.py", "/a"),
        (
            'export PYTHONPATH=/a; echo "${PYTHONPATH}/b \\$PYTHONPATH" `printenv PYTHONPATH`',
            "/a/b $PYTHONPATH /ours:/a",
        ),
        ('PYTHONPATH=/a; export PYTHONPATH="/b:$PYTHONPATH"; printenv PYTHONPATH', "/b:/ours:/a"),
        ('PYTHONPATH=/a; sh -c "PYTHONPATH=$PYTHONPATH printenv PYTHONPATH"', "/ours:/a"),
        ("set -u; unset PHALANX_ADAPTERS; PYTHONPATH=/a; echo $PYTHONPATH", "/a"),
        ("export PYTHONPATH=/a; sh -c 'echo $PYTHONPATH/b'", "/a/b"),
        ("export PYTHONPATH=/a:/b; echo ${PYTHONPATH%%:*}", "/a"),
        ("PYTHONPATH=/bin/echo; $PYTHONPATH ran", "ran"),
        ('export PYTHONPATH=""; printenv PYTHONPATH', ""),
        ('echo "cd x && PYTHONPATH=. y"', "cd x && PYTHONPATH=. y"),
        ("echo PYTHONPATH=/a", "PYTHONPATH=/a"),
        ("cat <<'END'\nPYTHONPATH=/a\nEND", "PYTHONPATH=/a"),
    ],
)
def test_a_shell_script_keeps_them_on_pythonpath_and_is_otherwise_unchanged(script, said):
    env = {"PHALANX_ADAPTERS": "/ours", "PYTHONPATH": "/ours", "HOME": "/home"}
    text = mend_script(f"#!/bin/bash\n{script}".encode())

    assert subprocess.check_output(["bash", "-c", text], env=env, text=True) == f"{said}\n"


@pytest.mark.parametrize(
    "command",
    [
        ["bash", "-ec", "PYTHONPATH=. printenv PYTHONPATH"],
        ["env", "-u", "B", "A=1", "PYTHONPATH=.", "printenv", "PYTHONPATH"],
    ],
)
def test_so_does_the_command(cluster, command):
    adapters = cluster.output(cluster.wait(cluster.submit("printenv", "PHALANX_ADAPTERS"))).strip()

    assert cluster.output(cluster.wait(cluster.submit(*command))) == f"{adapters}:.\n"


@pytest.mark.parametrize(
    ("head", "recipe", "said"),
    [
        ("export PYTHONPATH := /a", "printenv PYTHONPATH", "/ours:/a"),
        ("PYTHONPATH=/a", "PYTHONPATH=$(PYTHONPATH) printenv PYTHONPATH", "/ours:/a"),
        ("", "@PYTHONPATH=/a printenv PYTHONPATH", "/ours:/a"),
        ("", "cd / && A=1 PYTHONPATH=$(CURDIR) printenv PYTHONPATH", "/ours:/"),
        ("RUN = PYTHONPATH=/a printenv", "$(RUN) PYTHONPATH", "/ours:/a"),
        ("", "PYTHONPATH=/a:$$PYTHONPATH printenv PYTHONPATH", "/a:/ours"),
        ("PYTHONPATH = /a", "echo $(PYTHONPATH)", "/a"),
        ("", "echo PYTHONPATH=/a", "PYTHONPATH=/a"),
    ],
)
def test_so_does_a_makefile(head, recipe, said):
    env = {"PHALANX_ADAPTERS": "/ours", "PYTHONPATH": "/ours", "PATH": os.defpath}
    text = mend_makefile(f"{head}\ntrain:\n\t{recipe}\n".encode())

    assert subprocess.check_output(["make", "-sf", "-"], input=text, env=env, cwd="/").decode() == f"{said}\n"


@pytest.mark.parametrize(
    "launch",
    [
        "subprocess.run(worker, env={**os.environ, 'PYTHONPATH': 'src'})",
        "os.environ['PYTHONPATH'] = 'src'; os.execv(worker[0], worker)",
        "make",
    ],
    ids=["subprocess", "environ", "make"],
)
def test_so_do_the_workers_of_a_launcher_though_their_python_lacks_phalanx(cluster, tmp_path, launch):
    need(os.geteuid() == 0 or "make" not in launch, "only root gives a job its own mounts from the start")
    venv.create(tmp_path / "env")
    (tmp_path / "worker.py").write_text("import sys; print(sys.meta_path, sys.path)")
    (tmp_path / "Makefile").write_text("train:\n\tPYTHONPATH=src env/bin/python worker.py")
    script = f"import os, subprocess; worker = ['env/bin/python', 'worker.py']; {launch}"
    command = ["make", "-s"] if "make" in launch else ["env/bin/python", "-c", script]

    said = cluster.output(cluster.wait(cluster.submit(*command, workdir=tmp_path, clean_env=True)))

    assert "adapting.Finder" in said and f"{tmp_path}/src" in said


@pytest.mark.parametrize(
    "run", ["os.system('echo $PYTHONPATH/a.py')", "subprocess.run(['sh', 'show.sh'], env=dict(os.environ))"]
)
def test_a_launchers_command_may_use_pythonpath_as_the_name_of_a_folder(cluster, tmp_path, run):
    (tmp_path / "show.sh").write_text('echo "${PYTHONPATH}"/a.py')
    script = f"import os, subprocess; os.environ['PYTHONPATH'] = '/src'; {run}"

    job = cluster.wait(cluster.submit(sys.executable, "-bb", "-c", script, workdir=tmp_path))

    assert cluster.output(job) == "/src/a.py\n"


def test_a_file_can_be_written_while_python_shuts_down(cluster, tmp_path):
    script = """import sys
class Saver:
    def __del__(self, open=open):
        with open("last.yaml", "wb") as file:
            file.write(b"saved")
sys.saver = Saver()"""

    cluster.wait(cluster.submit(sys.executable, "-c", script, workdir=tmp_path))

    assert (tmp_path / "last.yaml").read_text() == "saved"


@pytest.mark.parametrize("is_edited", [False, True])
def test_so_do_the_scripts_that_a_job_leads_to_though_its_python_lacks_phalanx(cluster, tmp_path, is_edited):
    need(os.geteuid() == 0, "only root gives a job its own mounts from the start")
    venv.create(tmp_path / "env")
    (tmp_path / "job.yaml").touch()
    (tmp_path / "run.sh").write_text(
        "sed -i s/a/b/ job.yaml; . ./paths.sh\nenv/bin/python -c 'import sys; print(sys.meta_path)'"
    )
    (tmp_path / "paths.sh").write_text(theirs := "export PYTHONPATH=src\n")
    blocker = cluster.submit("sleep", "600")
    job = cluster.submit("sh", "run.sh", workdir=tmp_path, after_any=blocker.id)
    if is_edited:
        (tmp_path / "paths.sh").write_text(theirs := "exit 1")
    cluster.client.cancel(blocker.id)

    assert "adapting.Finder" in cluster.output(cluster.wait(job))
    assert (tmp_path / "paths.sh").read_text() == theirs


@pytest.mark.parametrize(
    "first", ["sed -i s/src/src/ run.sh", "tar cf a run.sh; tar xf a", ": git diff --quiet"]
)
def test_a_script_that_the_job_rewrites_or_checks_is_left_as_it_is_and_named(cluster, tmp_path, first):
    (tmp_path / "run.sh").write_text(text := "export PYTHONPATH=src; cat run.sh")

    job = cluster.wait(cluster.submit("sh", "-ec", f"{first}; sh run.sh", workdir=tmp_path))

    assert cluster.output(job) == text and "run.sh replaces PYTHONPATH" in job.attempts[0].warning


def test_so_is_a_makefile_that_asks_git(cluster, tmp_path):
    (tmp_path / "Makefile").write_text(text := "all:\n\t@: git diff; PYTHONPATH=src cat Makefile")

    job = cluster.wait(cluster.submit("make", "-s", workdir=tmp_path, clean_env=True))

    assert cluster.output(job) == text and "Makefile replaces PYTHONPATH" in job.attempts[0].warning


def test_a_script_may_use_pythonpath_as_the_name_of_a_folder(cluster, tmp_path):
    need(os.geteuid() == 0, "only root gives a job its own mounts from the start")
    (tmp_path / "run.sh").write_text("echo $PYTHONPATH/train.py")

    job = cluster.submit("sh", "run.sh", workdir=tmp_path, env={"PYTHONPATH": "/src"})

    assert cluster.output(cluster.wait(job)) == "/src/train.py\n"


def test_the_time_limit_costs_no_step(cluster):
    job = cluster.wait(cluster.submit("sh", "-c", ADAPTED, time="2s"))

    assert (job.exit_code, job.checkpoint_step) == (124, job.step)


def test_a_script_that_finishes_while_it_is_asked_to_stop_is_not_run_again(cluster, tmp_path):
    (tmp_path / "finishes").touch()
    job = cluster.submit("sh", "-c", ADAPTED, workdir=tmp_path)
    cluster.wait_for(job, lambda job: job.step)

    cluster.client.pause(job.id)

    assert cluster.wait(job).state == "succeeded"


def test_an_elastic_job_keeps_the_size_on_which_its_saves_load(cluster):
    job = cluster.submit("sh", "-c", ADAPTED, nodes="1-3")

    fixed = until(lambda: (now := cluster.client.status(job.id)).min_nodes == 3 and now)

    cluster.wait(cluster.client.cancel(job.id))
    assert "keeps its present size" in fixed.attempts[0].warning


def test_a_new_size_on_which_a_job_would_begin_again_is_refused(cluster):
    job = saved_and_paused(cluster, cluster.submit("sh", "-c", ADAPTED, nodes=2))

    assert cluster.client.update(job.id, nodes=2, priority=-1).priority == -1
    refused = [cluster.cli("update", job.id, "--nodes", 1)]
    cluster.wait(cluster.client.cancel(job.id))
    refused.append(cluster.cli("resubmit", job.id, "--nodes", 1))

    for each in refused:
        assert each.returncode and "only on the same size" in each.stderr, each
    cluster.wait(cluster.client.cancel(cluster.client.resubmit(job.id, nodes=1, fresh=True).id))


def test_the_same_ranks_may_be_spread_over_other_nodes(cluster):
    script = f"# It stands for torchrun.\n{ADAPTED}"
    job = saved_and_paused(cluster, cluster.submit("sh", "-c", script, nodes=2, gpus_per_node=1))

    assert cluster.client.update(job.id, nodes=1, gpus_per_node=2).nodes == 1

    cluster.wait(cluster.client.cancel(job.id))
