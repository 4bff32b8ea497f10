"""The code that was submitted is the code that runs."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from phalanx_common.code.snapshots import read_manifest
from tests.support.live import until
from tests.support.needs import need

WAITS_ONCE = '[ "$PHALANX_ATTEMPT" -gt 1 ] || { echo waiting; exec sleep 600; }'


@pytest.fixture
def project(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "train.sh").write_text(
        f"{WAITS_ONCE}\n{sys.executable} -c 'import lib.model'\ncat config.yaml"
    )
    (tmp_path / "lib/model.py").write_text("print('first model')")
    (tmp_path / "config.yaml").write_text("first config\n")
    return tmp_path


def edit(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").rename(path)


def started(cluster, project, **keys):
    job = cluster.submit("sh", "train.sh", workdir=project, **keys)
    until(lambda: "waiting" in cluster.output(job))
    return job


def restarted(cluster, job, *flags):
    cluster.client.pause(job.id)
    cluster.wait_for(job, lambda job: job.state == "paused")
    assert cluster.cli("resume", job.id, *flags).returncode == 0
    return cluster.wait_for(job, lambda job: job.attempts[1:] and job.attempts[-1].ended_at)


def test_edits_reach_no_attempt_and_are_not_touched(cluster, project):
    job = started(cluster, project)
    edit(project / "lib/model.py", "print('later model')")
    (project / "train.sh").write_text("echo later script")

    ended = restarted(cluster, job)

    assert cluster.output(job, attempt=2) == "first model\nfirst config\n"
    assert "runs lib/model.py, train.sh as submitted" in ended.attempts[1].warning
    assert (project / "train.sh").read_text() == "echo later script"
    outside = subprocess.run([sys.executable, "-c", "import lib.model"], cwd=project, capture_output=True)
    assert outside.stdout == b"later model\n"


def test_nor_do_edits_to_a_project_outside_the_working_directory(cluster, project, tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    job = cluster.client.submit(command=f"cd {project} && sh train.sh", workdir=run)
    until(lambda: "waiting" in cluster.output(job))
    edit(project / "lib/model.py", "print('later model')")

    ended = restarted(cluster, job)

    assert cluster.output(job, attempt=2) == "first model\nfirst config\n"
    assert f"runs {project}/lib/model.py as submitted" in ended.attempts[1].warning


@pytest.fixture
def library(tmp_path_factory):
    """Nothing in a command shows where it is."""
    top = tmp_path_factory.mktemp("library") / "my-packages"
    (top / "tool").mkdir(parents=True)
    (top / "tool/__init__.py").write_text("print('first tool')")
    (top / "tool/resuming.py").write_text("print('first resuming')")
    (top / "a.yaml").write_text("first setting\n")
    return top


def using(library, then="import tool.resuming; print(open(sys.argv[1]).read(), end='')"):
    """The first attempt imports less than the others."""
    script = f"""import os, sys, time
sys.path += [os.path.dirname(sys.argv[1])]
import tool
if os.environ["PHALANX_ATTEMPT"] == "1" and not os.path.exists("go"):
    print("waiting")
while os.environ["PHALANX_ATTEMPT"] == "1" and not os.path.exists("go"):
    time.sleep(0.02)
{then}"""
    return ["sh", "-c", f'{sys.executable} -c "$S" "$(echo $L | tr : /)"'], {
        "env": {"S": script, "L": str(library / "a.yaml").replace("/", ":")}
    }


def started_using(cluster, workdir, library, array=None, **keys):
    command, env = using(library, **keys)
    job = cluster.submit(*command, workdir=workdir, array=array, **env)
    until(lambda: "waiting" in cluster.output(job))
    until(lambda: f"{library}/tool/resuming.py" in read_manifest(cluster.client.status(job.id).code.manifest))
    return job


def edit_all_of(library):
    for name in ("tool/__init__.py", "tool/resuming.py", "a.yaml"):
        edit(library / name, (library / name).read_text().replace("first", "later"))


def test_nor_do_edits_to_what_only_the_running_job_shows_that_it_uses(cluster, tmp_path, library):
    job = started_using(cluster, tmp_path, library)
    edit_all_of(library)

    ended = restarted(cluster, job)
    (tmp_path / "go").touch()
    copy = cluster.wait(cluster.client.resubmit(job.id))
    renewed = cluster.wait(cluster.client.resubmit(copy.id, new_code=True))

    assert not ended.attempts[0].warning
    assert (
        cluster.output(job, attempt=2)
        == cluster.output(copy)
        == "first tool\nfirst resuming\nfirst setting\n"
    )
    assert cluster.output(renewed) == "later tool\nlater resuming\nlater setting\n"


def test_new_code_is_kept_at_once_wherever_the_old_was(cluster, project, library):
    job = started_using(cluster, project, library)
    cluster.client.pause(job.id)
    cluster.wait_for(job, lambda job: job.state == "paused")
    edit_all_of(library)
    cluster.client.update(job.id, live_code=False)
    edit(library / "tool/resuming.py", "print('too late')")

    cluster.client.resume(job.id)

    assert cluster.output(cluster.wait(job), attempt=2) == "later tool\nlater resuming\nlater setting\n"


def test_such_a_file_is_named_if_it_was_edited_while_the_job_waited(cluster, project, library):
    (project / "go").touch()
    first, (command, env) = cluster.submit("sleep", "600"), using(library)
    job = cluster.submit(*command, workdir=project, after_any=first.id, **env)
    edit(library / "tool/resuming.py", "print('later resuming')")
    cluster.client.cancel(first.id)

    warning = cluster.wait(job).attempts[0].warning

    assert warning.startswith(f"runs {library}/tool/resuming.py as changed after submission")
    assert "as submitted, but for edits" in cluster.cli("status", job.id).stdout


def test_such_a_file_is_kept_though_it_was_edited_while_the_job_ran(cluster, project, library):
    need(os.geteuid() == 0, "only root can tell the job's writes from its owner's")
    job = started_using(cluster, project, library, then=f"sys.path += ['{library}' + '/more']; import late")
    (library / "more").mkdir()
    (library / "more/late.py").write_text("print('as imported')")
    (project / "go").touch()
    assert "more/late.py as changed after submission" in cluster.wait(job).attempts[0].warning
    edit(library / "more/late.py", "print('too late')")

    assert cluster.output(cluster.wait(cluster.client.resubmit(job.id))).endswith("as imported\n")


def test_the_jobs_of_an_array_share_such_files(cluster, project, library):
    job = started_using(cluster, project, library, array="0-1%1")
    edit_all_of(library)
    (project / "go").touch()

    second = cluster.wait(cluster.client.status(job.id + 1))

    assert cluster.output(second) == "first tool\nfirst resuming\nfirst setting\n"


def test_such_a_file_is_not_rolled_back_if_the_job_writes_it(cluster, project, library):
    then = "print(open(sys.argv[1]).read()); open(sys.argv[1], 'w').write('its own')"
    job = started_using(cluster, project, library, then=then)
    (project / "go").touch()

    copy = cluster.client.resubmit(cluster.wait(job).id)

    assert cluster.output(cluster.wait(copy)) == "first tool\nits own\n"


def test_a_job_is_paused_if_a_module_that_its_code_imports_has_been_deleted(cluster, project, library):
    (library / "tool/__init__.py").write_text("from . import resuming")
    job = started_using(cluster, project, library)
    (library / "tool/resuming.py").unlink()

    paused = restarted(cluster, job)

    cluster.client.cancel(job.id)
    assert paused.state == "paused" and "tool/resuming.py can no longer be found" in paused.reason


def test_code_that_a_job_makes_for_itself_is_not_kept(cluster, project, tmp_path_factory):
    made = tmp_path_factory.mktemp("made")
    script = f"echo 'print(1)' > {made}/made.py; cd {made}; {sys.executable} -c 'import made'"

    job = cluster.wait(cluster.submit("sh", "-c", script, workdir=project))

    assert cluster.output(job) == "1\n" and f"{made}/made.py" not in read_manifest(job.code.manifest)


@pytest.mark.parametrize(("first", "said"), [("", "first\n"), ("rm -r $P/build;", "gone\n")])
def test_a_build_of_the_edit_is_covered_too_unless_the_job_deletes_it(cluster, project, library, first, said):
    (library / "setup.py").touch()
    (library / "tool/model.py").write_text("first\n")
    script = f"{first} : pip install $P; cat $P/build/lib/tool/model.py 2>&- || echo gone"
    blocker = cluster.submit("sleep", "600")
    job = cluster.submit("sh", "-ec", script, workdir=project, env={"P": str(library)}, after_any=blocker.id)
    edit(library / "tool/model.py", "later\n")
    shutil.copytree(library / "tool", library / "build/lib/tool")
    cluster.client.cancel(blocker.id)

    assert cluster.output(cluster.wait(job)) == said


def test_a_jobs_output_on_another_disk_is_not_rolled_back(cluster, project):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        Path(best := f"{elsewhere}/best.yaml").write_text("of an earlier run\n")
        job = cluster.submit("sh", "-c", f"cat {best}; echo ours > {best}; {WAITS_ONCE}", workdir=project)
        until(lambda: "waiting" in cluster.output(job))

        restarted(cluster, job)

    assert cluster.output(job, attempt=2) == "ours\n"


def test_a_job_may_delete_its_old_output(cluster, project):
    (project / "done.json").write_text("{}")
    job = cluster.submit("sh", "-c", f"rm -f done.json; {WAITS_ONCE}", workdir=project)
    until(lambda: "waiting" in cluster.output(job))

    assert restarted(cluster, job).attempts[-1].cause == "completed"


@pytest.mark.parametrize(("keys", "flags"), [({"live_code": True}, []), ({}, ["--new-code"])])
def test_new_code_runs_when_it_is_asked_for(cluster, project, keys, flags):
    job = started(cluster, project, **keys)
    edit(project / "config.yaml", "later config\n")

    restarted(cluster, job, *flags)

    assert cluster.output(job, attempt=2) == "first model\nlater config\n"


def test_a_copy_runs_the_old_code_unless_it_is_given_the_new(cluster, project):
    job = cluster.wait(cluster.submit("cat", "config.yaml", workdir=project))
    edit(project / "config.yaml", "later config\n")

    copies = [cluster.wait(cluster.client.resubmit(job.id, new_code=new)) for new in (False, True)]

    assert [cluster.output(copy) for copy in copies] == ["first config\n", "later config\n"]


def test_what_the_job_writes_is_never_rolled_back_though_an_edit_made_meanwhile_is(cluster, project):
    need(os.geteuid() == 0, "only root can tell the job's writes from its owner's")
    for name in ("state.json", "best.yaml"):
        (project / name).write_text("old\n")
    writes = "echo new > state.json; echo new > draft; mv draft best.yaml"
    reads = "cat state.json best.yaml config.yaml > out"
    script = f'[ "$PHALANX_ATTEMPT" -gt 1 ] || {{ {writes}; }}\n{WAITS_ONCE}\n{reads}\n'
    (project / "train.sh").write_text(script)
    job = started(cluster, project)
    (project / "config.yaml").write_text("later config\n")
    assert cluster.cli("exec", job.id, "--", "sh", "-c", "echo 'rm out' >> train.sh").returncode == 0

    restarted(cluster, job)

    assert (project / "out").read_text() == "new\nnew\nfirst config\n"


def test_a_shell_in_a_job_edits_the_owners_file_and_not_the_submitted_copy(cluster, project):
    script = "cat config.yaml; until [ -e go ]; do sleep 0.02; done; cat config.yaml"
    first = cluster.submit("sleep", "600")
    job = cluster.submit("sh", "-c", script, workdir=project, after_any=first.id)
    edit(project / "config.yaml", "later config\n")
    cluster.client.cancel(first.id)
    until(lambda: "first config" in cluster.output(job))

    assert cluster.cli("exec", job.id, "--", "sh", "-c", "echo more >> config.yaml").returncode == 0

    (project / "go").touch()
    assert cluster.output(cluster.wait(job)).endswith("first config\nfirst config\n")
    assert (project / "config.yaml").read_text() == "later config\nmore\n"


def test_source_that_another_job_has_written_is_named(cluster, project):
    need(os.geteuid() == 0, "only root can tell the job's writes from its owner's")
    script = "until [ -e go ]; do sleep 0.02; done; echo made > lib/model.py"
    first = cluster.submit("sh", "-c", script, workdir=project)
    job = cluster.submit("cat", "lib/model.py", workdir=project, after_ok=first.id)
    (project / "go").touch()

    assert (
        cluster.wait(job).attempts[0].warning == f"runs lib/model.py as job {first.id} has written it since"
    )
    assert cluster.output(job) == "made\n"


def test_what_is_saved_through_jupyter_in_another_job_is_an_edit(cluster, project):
    script = "until [ -e go ]; do sleep 0.02; done; echo later > config.yaml"
    editor = cluster.submit("sh", "-c", script, "jupyter-lab", workdir=project)
    job = cluster.submit("cat", "config.yaml", workdir=project, after_ok=editor.id)
    (project / "go").touch()

    assert cluster.output(cluster.wait(job)) == "first config\n"


@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_a_job_sees_what_the_job_before_it_wrote(cluster, project, tmp_path_factory, is_elsewhere):
    need(os.geteuid() == 0 or not is_elsewhere, "only root can tell the job's writes from its owner's")
    (project / "best.json").write_text("old\n")
    script = "until [ -e go ]; do sleep 0.02; done; echo new > best.json"
    first = cluster.submit("sh", "-c", script, workdir=project)
    workdir = tmp_path_factory.mktemp("run") if is_elsewhere else project
    second = cluster.submit("cat", f"{project}/best.json", workdir=workdir, after_ok=first.id)
    (project / "go").touch()

    assert cluster.output(cluster.wait(second)) == "new\n"


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda project: (project / "lib/model.py").unlink(), "lib/model.py can no longer be found"),
        (
            lambda project: [
                shutil.rmtree(project / f".phalanx-code-{os.getuid()}"),
                edit(project / "train.sh", ""),
            ],
            "its source files have changed",
        ),
    ],
    ids=["deleted", "store-gone"],
)
def test_where_nothing_can_be_done_the_job_is_paused_and_says_why(cluster, project, spoil, words):
    job = started(cluster, project)
    spoil(project)

    paused = restarted(cluster, job)

    cluster.client.cancel(job.id)
    assert (paused.state, paused.attempts[-1].cause) == ("paused", "code-changed")
    assert words in paused.reason and "--new-code" in paused.reason


def test_a_deleted_file_that_nothing_names_stops_no_job(cluster, project):
    (project / "scratchpad.py").touch()
    job = started(cluster, project)
    (project / "scratchpad.py").unlink()

    assert restarted(cluster, job).state == "succeeded"


def test_edited_code_is_another_job_to_a_checkpoint_directory_but_new_outputs_are_not(cluster, project):
    (project / "train.sh").write_text('date +%N | tee result.json > "$PHALANX_CHECKPOINT_DIR/weights"')

    def run():
        flags = ["--workdir", project, "--checkpoint-dir", "saves"]
        return cluster.cli("run", *flags, "--", "sh", "train.sh", input="as from a terminal")

    assert [run().returncode for _ in range(3)] == [0] * 3
    edit(project / "config.yaml", "later config\n")
    assert "whose code has been edited since; add --resume" in run().stderr


def test_status_shows_the_commit_and_whether_the_tree_was_dirty(cluster, project):
    need(shutil.which("git"), "git is not installed")

    def git(*arguments):
        who = ["-c", "user.name=t", "-c", "user.email=t@example.org"]
        return subprocess.check_output(["git", *who, *arguments], cwd=project, text=True)

    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Begin"]):
        git(*arguments)
    for state in ("clean", "dirty"):
        job = cluster.wait(cluster.submit("true", workdir=project))
        assert f"commit {git('rev-parse', 'HEAD')[:12]}, {state}" in cluster.cli("status", job.id).stdout
        edit(project / "config.yaml", "later config\n")
    assert git("status", "--porcelain") == " M config.yaml\n"
