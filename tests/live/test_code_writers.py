"""What a job writes is output and what its owner writes is an edit, on every kind of disk and node."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.code import (
    GATE,
    WAITS_ONCE,
    at_gate,
    edit,
    make_project,
    need_root,
    paused,
    restarted,
    started,
    waiting,
)
from tests.support.live import LiveCluster, until
from tests.support.needs import need
from tests.support.network_disk import over_the_network


@pytest.fixture
def project(tmp_path):
    return make_project(tmp_path)


@pytest.fixture
def mounted(project, tmp_path_factory):
    with over_the_network(project, tmp_path_factory.mktemp("mounted")) as folder:
        yield folder


def python(script):
    return shlex.join([sys.executable, "-c", script])


def show(name):
    return python(f"print(open({str(name)!r}).read(), end='')")


def python_at_gate(cluster, project, then):
    gate = "import os, time\nprint('waiting')\nwhile not os.path.exists('go'): time.sleep(0.02)"
    job = cluster.submit("sh", "-ec", f"{python(gate)}\n{then}", workdir=project)
    until(lambda: "waiting" in cluster.output(job))
    return job


def test_on_a_network_file_system_edits_are_told_from_outputs_too(cluster, project, mounted):
    (project / "best.yaml").write_text("old\n")
    show = f"{sys.executable} -c \"print(open('config.yaml').read(), end='')\"; cat best.yaml"
    first = at_gate(cluster, mounted, f"echo new > draft; mv draft best.yaml; {show}")
    second = cluster.submit("sh", "-c", show, workdir=mounted, after_ok=first.id)
    edit(project / "config.yaml", "later config\n")
    (project / "go").touch()

    assert cluster.output(cluster.wait(first)) == "waiting\nfirst config\nnew\n"
    assert cluster.output(cluster.wait(second)) == "first config\nnew\n"


def test_the_jobs_of_an_array_lose_no_write_to_a_file_that_they_share(cluster, project):
    (project / "results.json").touch()
    adding = "cat results.json > all; echo 1 >> all; mv all results.json"
    script = f"for n in $(seq 10); do flock . sh -c '{adding}'; sleep 0.1; done"

    first = cluster.submit("sh", "-ec", script, workdir=project, array="0-3")

    jobs = [cluster.client.wait(first.id + index, timeout_s=120) for index in range(4)]
    assert {job.state for job in jobs} == {"succeeded"}
    assert (project / "results.json").read_text() == "1\n" * 40


def test_nor_do_jobs_that_write_it_at_the_same_moment_on_one_node_of_a_network(cluster, project, mounted):
    need_root()
    (project / "results.yaml").touch()
    script = (
        f"{GATE}; for n in 1 2 3; do echo 1 | flock . dd of=$NAME conv=notrunc oflag=append; sleep 0.4; done"
    )
    keys = {"workdir": mounted, "nodelist": "gpu01", "env": {"NAME": "results.yaml"}}
    jobs = [cluster.submit("sh", "-ec", script, **keys) for _ in range(2)]
    until(lambda: all("waiting" in cluster.output(job) for job in jobs))
    (project / "go").touch()

    assert [cluster.wait(job).attempts[0].warning for job in jobs] == ["", ""]
    assert (project / "results.yaml").read_text() == "1\n" * 6


@pytest.mark.parametrize("verb", ["mv", "ln -sf"])
def test_what_a_job_moves_into_place_is_not_rolled_back(cluster, project, verb):
    (project / "show.py").write_text("import sys; print(open(sys.argv[1]).read(), end='')")
    script = f"[ -e go ] || {verb} best config.yaml; touch go; {sys.executable} show.py config.yaml"
    job, release = waiting(cluster, "sh", "-ec", script, workdir=project)
    (project / "best").write_text("best\n")
    release()

    jobs = cluster.wait(job), cluster.wait(cluster.client.resubmit(job.id))

    assert [cluster.output(each) for each in jobs] == ["best\n"] * 2


@pytest.mark.parametrize("put", [shutil.copy2, os.replace], ids=["cp", "rsync"])
def test_an_edit_may_keep_an_old_time(cluster, project, put):
    (project / "backup").write_text("older config\n")
    job = at_gate(cluster, project, "cat config.yaml")
    put(project / "backup", project / "config.yaml")
    cluster.wait_for(job, lambda job: job.attempts[0].warning)
    (project / "go").touch()

    assert cluster.output(cluster.wait(job)) == "waiting\nfirst config\n"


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


def test_what_the_job_writes_is_never_rolled_back_though_an_edit_made_meanwhile_is(cluster, project):
    need_root()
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


def test_source_that_another_job_has_written_is_named(cluster, project):
    need_root()
    script = "until [ -e go ]; do sleep 0.02; done; echo made > lib/model.py"
    first = cluster.submit("sh", "-c", script, workdir=project)
    job = cluster.submit("cat", "lib/model.py", workdir=project, after_ok=first.id)
    (project / "go").touch()

    assert (
        cluster.wait(job).attempts[0].warning == f"runs lib/model.py as job {first.id} has written it since"
    )
    assert cluster.output(job) == "made\n"


@pytest.mark.parametrize("name", ["config.yaml", "config.json"])
def test_a_sweep_that_a_job_submits_runs_each_setting_and_a_successor_sees_the_last(cluster, project, name):
    (project / "sweep.py").write_text(f"""import os, pathlib, phalanx
client, settings = phalanx.Client(), pathlib.Path({name!r})
for after in (os.environ["BLOCKER"], os.environ["PHALANX_JOB_ID"]):
    for setting in ("one", "two"):
        settings.write_text(setting)
        print(after := client.submit(command=["cat", settings.name], after_any=after).id)
settings.write_text("last")""")
    (project / name).write_text("none")
    blocker = cluster.submit("sleep", "600")
    env = {"BLOCKER": str(blocker.id), "PHALANX_HOME": str(cluster.bed.home)}
    sweep = cluster.wait(cluster.submit(sys.executable, "sweep.py", workdir=project, env=env))
    cluster.client.cancel(blocker.id)

    jobs = [cluster.client.wait(int(each), timeout_s=120) for each in cluster.output(sweep).split()]

    assert [cluster.output(each).strip() for each in jobs] == ["one", "two", "last", "last"]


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
    "save",
    [
        "echo later > config.yaml",
        "sed -i s/first/later/ config.yaml",
        "mv older config.yaml",
        "mkdir notes; echo later > notes/new; mv notes/new config.yaml",
    ],
)
@pytest.mark.parametrize("where", ["login", "session"])
def test_they_are_told_apart_on_the_network_though_the_owner_is_on_the_node(
    cluster, project, mounted, where, save
):
    (project / "best.yaml").write_text("old\n")
    (project / "older").write_text("later\n")
    os.utime(project / "older", (0, 0))
    shown = f"{show('config.yaml')}; cat best.yaml"
    need_root()
    first = python_at_gate(cluster, mounted, f"echo new | dd of=best.yaml status=none; {shown}")
    second = cluster.submit("sh", "-c", shown, workdir=mounted, after_ok=first.id)
    save = ["sh", "-c", save]
    if where == "login":
        subprocess.run(save, cwd=mounted, check=True)
    else:
        assert cluster.cli("exec", first.id, "--", *save).returncode == 0
    (project / "go").touch()

    assert cluster.output(cluster.wait(first)) == "waiting\nfirst config\nnew\n"
    assert cluster.output(cluster.wait(second)) == "first config\nnew\n"


@pytest.mark.parametrize(
    "write",
    [
        python("import os; os.system('rm -r out; mkdir out'); open('out/best.yaml', 'w').write('new')"),
        "mkdir stage; printf new > stage/best.yaml; touch -d yesterday stage/*; mv stage/* out/",
        "printf new > draft; touch -d yesterday draft\n"
        + python("import os; os.system('mv draft out/best.yaml && true')"),
    ],
    ids=["remade", "glob", "system"],
)
def test_output_that_is_not_heard_on_the_network_is_not_rolled_back(cluster, project, mounted, write):
    need_root()
    (project / "out").mkdir()
    (project / "out/best.yaml").write_text("old")
    first = python_at_gate(cluster, mounted, write)
    second = cluster.submit("cat", "out/best.yaml", workdir=mounted, after_ok=first.id)
    (project / "go").touch()

    assert cluster.output(cluster.wait(second)) == "new"


def test_edits_are_told_from_outputs_on_another_disk(cluster, project):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        files = [Path(elsewhere, name) for name in ("settings.yaml", "made.sh")]
        for each in files:
            each.write_text("first\n")
        shown = f"cat {files[0]} {files[1]}"
        first = at_gate(cluster, project, f"echo ours | dd of={files[1]} status=none; {shown}")
        second = cluster.submit("sh", "-c", shown, workdir=project, after_ok=first.id)
        files[0].write_text("later\n")
        cluster.wait_for(first, lambda job: "went back" in job.attempts[0].warning)
        (project / "go").touch()

        assert cluster.output(cluster.wait(first)) == "waiting\nfirst\nours\n"
        assert cluster.output(cluster.wait(second)) == "first\nours\n"


@pytest.mark.parametrize("is_remote", [False, True], ids=["local", "network"])
def test_what_a_job_writes_in_a_container_of_its_own_making_is_output(cluster, project, mounted, is_remote):
    (project / "best.yaml").write_text("old\n")
    workdir = mounted if is_remote else project
    first = at_gate(cluster, workdir, "echo new | unshare --mount dd of=best.yaml status=none")
    second = cluster.submit("cat", "config.yaml", "best.yaml", workdir=workdir, after_ok=first.id)
    (workdir / "config.yaml").write_text("later config\n")
    (project / "go").touch()

    assert cluster.output(cluster.wait(second)) == "first config\nnew\n"


def test_an_older_file_that_python_renames_into_place_is_output(cluster, project):
    (project / "best").write_text("best\n")
    os.utime(project / "best", (0, 0))
    first = at_gate(cluster, project, python("import os; os.replace('best', 'config' + '.yaml')"))
    second = cluster.submit("cat", "config.yaml", workdir=project, after_ok=first.id)
    (project / "go").touch()

    assert cluster.output(cluster.wait(second)) == "best\n"


@pytest.fixture(scope="module")
def unprivileged(tmp_path_factory):
    """In a user namespace its agent has an ordinary account's rights, and still owns the tests' files."""
    cluster = LiveCluster(tmp_path_factory.mktemp("unprivileged"))
    as_user = ["unshare", "--map-user=65534", "--map-group=65534"] * (os.geteuid() == 0)
    need(
        not subprocess.run([*as_user, "unshare", "--user", "true"]).returncode, "there are no user namespaces"
    )
    try:
        up = [*as_user, sys.executable, "-m", "phalanx", "up", "--detach", "--nodes=1"]
        subprocess.run(up, env=cluster.env, check=True, timeout=120)
        cluster.client = cluster.bed.client(retry_s=60)
        yield cluster
    finally:
        cluster.close()


@pytest.mark.parametrize(
    "write",
    [
        python("open('best.yaml', 'w').write('new\\n')"),
        python("import os; os.system('echo new > best.yaml')"),
        "echo new > best.yaml",
        "echo new | tee best.yaml",
        "sed -i s/old/new/ best.yaml",
        "echo new > lib/best.yaml; cp lib/best.yaml .",
        "mkdir more; echo new > more/best.yaml; cp more/* .",
    ],
    ids=["open", "system", "redirect", "tee", "sed", "cp", "glob"],
)
def test_without_root_the_job_says_what_it_writes_and_the_rest_are_edits(unprivileged, project, write):
    (project / "best.yaml").write_text("old\n")
    copy = python("import os; os.system('cp config.yaml lib')")
    first = python_at_gate(unprivileged, project, f"{write}; cp config.yaml lib; {copy}")
    second = unprivileged.submit("cat", "config.yaml", "best.yaml", workdir=project, after_ok=first.id)
    edit(project / "config.yaml", "later config\n")
    (project / "go").touch()

    assert unprivileged.output(unprivileged.wait(second)) == "first config\nnew\n"


@pytest.mark.parametrize(("flags", "said"), [([], "submitted"), (["--new-code"], "changed")])
def test_a_job_is_paused_if_nothing_tells_who_wrote_a_file_that_it_uses(unprivileged, project, flags, said):
    for name in ("model.json", "unused.json"):
        (project / name).write_text("submitted")
    first = python_at_gate(unprivileged, project, "true")
    second = unprivileged.submit("cat", "model.json", workdir=project, after_ok=first.id)
    other = unprivileged.submit("true", workdir=project, after_ok=first.id)
    for name in ("model.json", "unused.json"):
        (project / name).write_text("changed")
    (project / "go").touch()

    assert "model.json changed while a job ran" in paused(unprivileged, second).reason
    assert unprivileged.cli("resume", second.id, *flags).returncode == 0
    assert unprivileged.output(unprivileged.wait(second)).strip() == said
    assert unprivileged.wait(other).state == "succeeded"


@pytest.mark.parametrize("write", ["for n in best; do echo new > $n.yaml; done", "make -s"])
def test_what_a_script_may_have_written_is_not_called_an_edit(unprivileged, project, write):
    (project / "best.yaml").write_text("old\n")
    (project / "Makefile").write_text("all:\n\techo new > best.yaml")
    first = python_at_gate(unprivileged, project, write)
    second = unprivileged.submit("cat", "best.yaml", workdir=project, after_ok=first.id)
    (project / "go").touch()

    assert "cannot tell who wrote" in paused(unprivileged, second).reason
    unprivileged.client.cancel(second.id)


def test_nor_is_json_that_compiled_code_saves_beside_pythons(unprivileged, project):
    for name in ("config.json", "tokenizer.json"):
        (project / "lib" / name).write_text("old")
    save = (
        python("open('lib/config.json', 'w').write('new')")
        + "; printf new | dd of=lib/tokenizer.json status=none"
    )

    job = python_at_gate(unprivileged, project, f"{save}; {show('lib/tokenizer.json')}")
    (project / "go").touch()

    assert unprivileged.output(unprivileged.wait(job)) == "waiting\nnew"


@pytest.mark.parametrize("name", ["config.yaml", "config.json", "lib/model.py"])
def test_so_is_one_that_is_about_to_read_an_edit_that_cannot_be_covered(unprivileged, project, name):
    (project / name).write_text("print('first')\n")
    job = python_at_gate(unprivileged, project, python("import lib.model") if ".py" in name else show(name))
    edit(project / name, "print('later')\n")
    (project / "go").touch()

    assert name in paused(unprivileged, job).reason and "later" not in unprivileged.output(job)
    unprivileged.client.resume(job.id)
    assert unprivileged.wait(job).state == "succeeded" and "first" in unprivileged.output(job, attempt=2)


def test_jobs_may_still_share_a_file_that_they_all_write(unprivileged, project):
    (project / "results.json").write_text("")
    add = python(
        "import pathlib; path = pathlib.Path('results.json'); path.write_text(path.read_text() + '1')"
    )
    script = f"for n in 1 2 3; do flock . {add}; done"

    first = unprivileged.submit("sh", "-ec", script, workdir=project, array="0-2")

    assert {unprivileged.client.wait(first.id + each, timeout_s=120).state for each in range(3)} == {
        "succeeded"
    }
    assert (project / "results.json").read_text() == "1" * 9


def test_a_cover_from_the_start_holds_through_further_edits(unprivileged, project):
    blocker = unprivileged.submit("sleep", "600")
    script = f"{python('pass')}; {GATE}; {show('config.yaml')}"
    job = unprivileged.submit("sh", "-c", script, workdir=project, after_any=blocker.id)
    edit(project / "config.yaml", "later config\n")
    unprivileged.client.cancel(blocker.id)
    until(lambda: "waiting" in unprivileged.output(job))
    (project / "config.yaml").write_text("last config\n")
    (project / "go").touch()

    assert unprivileged.output(unprivileged.wait(job)) == "waiting\nfirst config\n"
