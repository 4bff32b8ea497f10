"""The code that was submitted is the code that runs."""

import os
import shutil
import subprocess
import sys
import time

import pytest

from phalanx_common.code import additions
from tests.support.code import (
    GATE,
    aged,
    at_gate,
    edit,
    make_project,
    need_root,
    paused,
    restarted,
    started,
    waiting,
)
from tests.support.live import until
from tests.support.needs import need


@pytest.fixture
def project(tmp_path):
    return make_project(tmp_path)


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
    return aged(top)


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
    until(lambda: f"{library}/tool/resuming.py" in additions.added(job.code, job.workdir))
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

    assert "after submission" not in ended.attempts[0].warning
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


def test_a_job_pauses_before_it_runs_an_edit_of_such_a_file_and_later_jobs_keep_it(cluster, project, library):
    (project / "go").touch()
    command, env = using(library)
    job, release = waiting(cluster, *command, workdir=project, **env)
    edit(library / "tool/resuming.py", "print('later resuming')")
    release()

    assert f"needs {library}/tool/resuming.py, which changed" in paused(cluster, job).reason
    assert cluster.output(job) == "first tool\n"

    edit(library / "tool/resuming.py", "print('mended resuming')")
    second, release = waiting(cluster, *command, workdir=project, **env)
    cluster.client.resume(job.id)
    assert "mended resuming" in cluster.output(cluster.wait(job), attempt=2)
    edit(library / "tool/resuming.py", "print('too late')")
    release()
    assert "mended resuming" in cluster.output(cluster.wait(second))


@pytest.mark.parametrize("name", ["lib/plugin.py", "made/by_another_job.py"])
def test_a_new_module_is_no_edit_and_is_kept_as_it_first_ran(cluster, project, library, name):
    path = (project if name.startswith("lib") else library) / name
    script = f"import sys; sys.path += [sys.argv[1].replace(':', '/')]; import {path.stem}"
    folder = str(path.parent).replace("/", ":")
    job, release = waiting(cluster, sys.executable, "-c", script, folder, workdir=project)
    path.parent.mkdir(exist_ok=True)
    path.write_text("print('as imported')")
    release()
    assert f"{name} as it was written after submission" in cluster.wait(job).attempts[0].warning
    edit(path, "print('too late')")

    assert cluster.output(cluster.wait(cluster.client.resubmit(job.id))) == "as imported\n"


def test_what_only_another_node_imports_is_kept_too(cluster, project, library):
    script = (
        "import os, sys; sys.path += [sys.argv[1].replace(':', '/')]\nif int(os.environ['RANK']): import tool"
    )
    folder = str(library).replace("/", ":")
    job = cluster.wait(cluster.submit(sys.executable, "-c", script, folder, workdir=project, nodes=2))
    edit_all_of(library)

    assert cluster.output(cluster.wait(cluster.client.resubmit(job.id)), rank=1) == "first tool\n"


def test_what_a_shell_in_the_job_imports_does_not_pause_it(cluster, project, library):
    job = started(cluster, project)
    edit_all_of(library)

    done = cluster.cli("exec", job.id, "--", "env", "-C", library, sys.executable, "-c", "import tool")

    assert (done.stdout, cluster.client.status(job.id).state) == ("later tool\n", "running")
    cluster.client.cancel(job.id)


@pytest.mark.parametrize("nodes", [1, 2])
def test_nor_does_an_edit_reach_the_attempt_that_is_running(cluster, project, nodes):
    (project / "evaluate.py").write_text("import sys, lib.model; print(open(sys.argv[1]).read(), end='')")
    job = at_gate(cluster, project, f"{sys.executable} evaluate.py config.yaml", nodes=nodes)
    edit(project / "evaluate.py", "print('half done'")
    (project / "lib/model.py").write_text("print('later model')")
    edit(project / "config.yaml", "later config\n")
    (project / "go").touch()

    assert cluster.output(cluster.wait(job), rank=nodes - 1) == "waiting\nfirst model\nfirst config\n"
    assert (project / "config.yaml").read_text() == "later config\n"


@pytest.mark.parametrize("name", ["config.yaml", "config.json"])
def test_nor_settings_that_python_opens_just_after_the_edit(cluster, project, name):
    need_root()
    (project / name).write_text("first\n")
    script = f"""import os, pathlib
print("waiting")
while not os.path.exists("go"): os.sched_yield()
print(pathlib.Path("{name}").read_text(), end="")"""
    job = cluster.submit(sys.executable, "-c", script, workdir=project)
    until(lambda: "waiting" in cluster.output(job))
    edit(project / name, "later\n")
    (project / "go").touch()

    assert cluster.output(cluster.wait(job)) == "waiting\nfirst\n"


def test_a_file_elsewhere_is_not_kept_for_having_the_name_of_a_setting(cluster, project, library):
    (library / "config.yaml").write_text("theirs")
    script = "import os; open(os.environ['L'] + '/config.yaml').read()"
    job, release = waiting(cluster, sys.executable, "-c", script, workdir=project, env={"L": str(library)})
    (library / "config.yaml").write_text("theirs again")
    release()

    assert cluster.wait(job).state == "succeeded" and not additions.added(job.code, job.workdir)


def test_make_builds_each_jobs_own_version(cluster, project):
    # The clock of files ticks a hundred times a second, and no real build is quicker than that.
    (project / "Makefile").write_text("built: main.c\n\t@cp main.c built; sleep 0.02")
    jobs = []
    for version in ("first", "second"):
        (project / "main.c").write_text(version)
        jobs.append(waiting(cluster, "sh", "-c", "make -s; cat built", workdir=project, clean_env=True))
    subprocess.run(["make", "-s"], cwd=project, check=True)

    for (job, release), version in zip(jobs, ("first", "second"), strict=True):
        release()
        assert cluster.output(cluster.wait(job)) == version


def test_nor_a_program_that_is_not_python_however_often_the_file_is_saved(cluster, project):
    job = at_gate(cluster, project, "cat config.yaml")
    edit(project / "config.yaml", "later config\n")
    cluster.wait_for(job, lambda job: "went back to the submitted config.yaml" in job.attempts[0].warning)
    edit(project / "config.yaml", "last config\n")
    edit(project / "train.sh", "")
    cluster.wait_for(job, lambda job: "train.sh" in job.attempts[0].warning)

    assert cluster.cli("exec", job.id, "--", "cat", "config.yaml").stdout == "last config\n"
    (project / "go").touch()
    assert cluster.output(cluster.wait(job)) == "waiting\nfirst config\n"


@pytest.mark.parametrize("command", [["bash", "inner.sh"], ["./inner.sh"]])
def test_nor_a_shell_that_is_part_of_the_way_through_the_script(cluster, project, command):
    (project / "inner.sh").write_text(f"#!/bin/bash\n{GATE}\necho first ending\n")
    (project / "inner.sh").chmod(0o755)
    need_root()
    job = cluster.submit(*command, workdir=project)
    until(lambda: "waiting" in cluster.output(job))
    (project / "inner.sh").write_text(f"#!/bin/bash\n{GATE}\necho later ending\n")
    (project / "go").touch()

    assert cluster.output(cluster.wait(job)) == "waiting\nfirst ending\n"


def test_what_the_job_writes_to_its_own_script_reaches_the_real_folder(cluster, project):
    (project / "run.sh").write_text(
        script := "echo '# done' | dd of=$0 conv=notrunc oflag=append status=none; exit\n"
    )

    job = cluster.wait(cluster.submit("sh", "run.sh", workdir=project))

    assert (job.attempts[0].warning, (project / "run.sh").read_text()) == ("", f"{script}# done\n")


@pytest.mark.parametrize(
    "script",
    [
        "[ run.sh -nt config.yaml ]",
        "chmod +x run.sh",
        "cp -l run.sh linked",
        'rm -- "$0"',
    ],
)
def test_a_job_does_not_notice_that_its_script_is_covered(cluster, project, script):
    os.utime(project / "config.yaml", (0, time.time() - 10))
    (project / "run.sh").write_text(script)

    job = cluster.submit("sh", "-e", "run.sh", workdir=project)

    assert cluster.wait_for(job, lambda job: job.ended_at or job.state == "paused").state == "succeeded"
    assert os.access(project / "run.sh", os.X_OK) == ("chmod" in script)


def test_the_makefile_is_code(cluster, project):
    (project / "Makefile").write_text("train:\n\t@echo first rule")
    job, release = waiting(cluster, "make", "-s", "train", workdir=project, clean_env=True)
    edit(project / "Makefile", "train:\n\t@echo later rule")
    release()

    assert cluster.output(cluster.wait(job)) == "first rule\n"


def test_a_file_that_the_job_is_still_writing_is_not_taken_for_an_edit(cluster, project):
    need_root()
    script = f"{{ echo ours; ({GATE}) >&2; }} > config.yaml; cat config.yaml"
    job = cluster.submit("sh", "-ec", script, workdir=project)
    until(lambda: "waiting" in cluster.output(job))
    edit(project / "train.sh", "")
    cluster.wait_for(job, lambda job: "train.sh" in job.attempts[0].warning)
    (project / "go").touch()

    assert cluster.output(cluster.wait(job)).endswith("waiting\nours\n")


def test_a_running_job_sees_what_another_job_writes(cluster, project):
    job = at_gate(cluster, project, "until grep -q theirs config.yaml; do sleep 0.02; done")
    edit(project / "config.yaml", "later config\n")
    cluster.wait_for(job, lambda job: job.attempts[0].warning)

    cluster.submit("sh", "-c", "echo theirs > config.yaml; touch go", workdir=project)

    assert cluster.wait(job).state == "succeeded"


def test_neither_a_new_file_that_is_named_nor_one_dated_in_the_future_pauses_a_job(cluster, project, library):
    os.utime(library / "tool/__init__.py", (0, time.time() + 3600))
    command = [sys.executable, library / "made.py", library / "best.yaml"]
    job, release = waiting(cluster, *command, workdir=project)
    (library / "made.py").write_text("import tool")
    (library / "best.yaml").touch()
    release()

    assert cluster.wait_for(job, lambda job: job.state == "paused" or job.ended_at).state == "succeeded"


def test_output_to_a_file_that_was_edited_is_put_beside_it(cluster, project):
    job, release = waiting(cluster, "sh", "-c", "echo result > config.yaml", workdir=project)
    edit(project / "config.yaml", "later config\n")
    release()

    assert f"left its output in config.yaml.job-{job.id}" in cluster.wait(job).attempts[0].warning
    assert (project / f"config.yaml.job-{job.id}").read_text() == "result\n"
    assert (project / "config.yaml").read_text() == "later config\n"


@pytest.mark.parametrize(
    "script",
    [
        "sed -i s/config/rate/ config.yaml; sleep 600",
        "tar cf all.tar config.yaml; tar xf all.tar; sleep 600",
        f"{sys.executable} -c \"import os; os.replace('train.sh', 'config.yaml')\"",
    ],
    ids=["sed", "tar", "python"],
)
def test_a_job_that_would_replace_an_edited_file_is_paused(cluster, project, script):
    job, release = waiting(cluster, "sh", "-c", script, workdir=project)
    edit(project / "config.yaml", "later config\n")
    release()

    assert "'config.yaml' changed, and the job cannot replace" in paused(cluster, job).reason
    cluster.client.cancel(job.id)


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

    ended = restarted(cluster, job)

    cluster.client.cancel(job.id)
    assert ended.state == "paused" and "tool/resuming.py can no longer be found" in ended.reason


def test_code_that_a_job_makes_for_itself_is_not_kept(cluster, project, tmp_path_factory):
    made = tmp_path_factory.mktemp("made")
    script = f"echo 'print(1)' > {made}/made.py; cd {made}; {sys.executable} -c 'import made'"

    job = cluster.wait(cluster.submit("sh", "-c", script, workdir=project))

    assert cluster.output(job) == "1\n" and f"{made}/made.py" not in additions.added(job.code, job.workdir)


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

    ended = restarted(cluster, job)

    cluster.client.cancel(job.id)
    assert (ended.state, ended.attempts[-1].cause) == ("paused", "code-changed")
    assert words in ended.reason and "--new-code" in ended.reason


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


def git(folder, *arguments):
    who = ["-c", "user.name=t", "-c", "user.email=t@example.org"]
    return subprocess.check_output(["git", *who, *arguments], cwd=folder, text=True)


@pytest.fixture
def repository(project):
    need(shutil.which("git"), "git is not installed")
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Begin"]):
        git(project, *arguments)
    return project


def test_status_shows_the_commit_and_whether_the_tree_was_dirty(cluster, repository):
    for state in ("clean", "dirty"):
        job = cluster.wait(cluster.submit("true", workdir=repository))
        commit = git(repository, "rev-parse", "HEAD")[:12]
        assert f"as submitted: commit {commit}, {state}" in cluster.cli("status", job.id).stdout
        edit(repository / "config.yaml", "later config\n")
    assert git(repository, "status", "--porcelain") == " M config.yaml\n"


@pytest.mark.parametrize("enter", ["", "cd $(pwd);"])
def test_a_job_may_pull_though_its_owner_has_pulled_meanwhile(cluster, repository, tmp_path_factory, enter):
    git(clone := tmp_path_factory.mktemp("clone"), "clone", "-q", repository, ".")
    job, release = waiting(
        cluster, "sh", "-ec", f"{enter} git pull -q; cat config.yaml lib/*.py", workdir=clone
    )
    for text in ("second config\n", "third config\n"):
        git(clone, "pull", "-q")
        edit(repository / "config.yaml", text)
        git(repository, "commit", "-qam", text)
    edit(clone / "lib/model.py", "print('half done'")
    release()

    if enter:  # Nothing shows which repository it means.
        assert "'config.yaml' changed, and the job cannot replace" in paused(cluster, job).reason
        cluster.client.cancel(job.id)
    else:
        assert cluster.output(cluster.wait(job)) == "third config\nprint('first model')"
