"""Which files a snapshot of a job's code has, and who may read them."""

import hypothesis
import pytest
from hypothesis import strategies as st

from phalanx_common.code import places, selection, snapshots
from phalanx_common.code.store import (
    Store,
    read_manifest,
)
from phalanx_common.errors import InputError


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def kept(root, *command, **more):
    code = snapshots.take(places.Invocation(str(root), command, **more))
    return sorted(read_manifest(code.manifest))


def test_source_and_configuration_are_kept_and_data_environments_and_outputs_are_not(tmp_path):
    make(
        tmp_path, "train.py", "run", "conf/model/small.yaml", "LICENSE", "weights.pt", "big.json", ".git/x.py"
    )
    make(tmp_path, "env/pyvenv.cfg", "env/lib/x.py", "out/checkpoint-5/config.json", "wandb/config.yaml")
    make(tmp_path, *(f"data/{number}.json" for number in range(selection.DATA_ENTRIES + 1)))
    (tmp_path / "run").chmod(0o755)
    (tmp_path / "big.json").write_bytes(bytes(selection.CONFIGURATION_BYTES_MAX + 1))

    assert kept(tmp_path) == ["conf/model/small.yaml", "run", "train.py"]


def test_of_a_home_directory_only_the_folders_that_the_command_names_are_kept(tmp_path, monkeypatch):
    make(tmp_path, "top.py", "this/train.py", "other/train.py")
    monkeypatch.setenv("HOME", str(tmp_path))

    assert kept(tmp_path, "python", "-m", "this.train") == ["this/train.py", "top.py"]


def test_large_source_and_a_program_that_the_command_runs_are_kept(tmp_path):
    for name in ("tables.py", "a.out", "solver", "other", "train.json"):
        (tmp_path / name).write_bytes(bytes(selection.CONFIGURATION_BYTES_MAX + 1))
        (tmp_path / name).chmod(0o755)

    assert kept(tmp_path, "sh", "-c", "./a.out train.json; ./solver") == ["a.out", "solver", "tables.py"]


def test_source_in_the_rest_of_the_repository_is_kept_and_other_runs_outputs_are_not(tmp_path):
    make(tmp_path, ".git/HEAD", "src/model.py", "runs/2/config.json", "runs/1/job.yaml", "configs/a.yaml")

    assert kept(tmp_path / "runs/1") == [f"{tmp_path}/configs/a.yaml", f"{tmp_path}/src/model.py", "job.yaml"]


@pytest.mark.parametrize(
    "command",
    [
        "python '{root}/my project/train.py' --config={root}/settings/a.yaml",
        'python "../my project/train.py" --config ../settings/a.yaml',
        "cd ~/'my project' && python train.py $HOME/settings/a.yaml",
        'cd ../settings; python "../my project/train.py" a.yaml',
        'TOP=$SLURM_SUBMIT_DIR/..; cd "${{TOP}}/my project"; python -m train $SETTINGS/a.yaml',
        "PYTHONPATH='../my project' python -m train ../settings/a.yaml",
        "python link/train.py ../settings/a.yaml",
        "srun '--container-mounts={root}/my project:/code' python /code/train.py /mounted/a.yaml",
    ],
)
@pytest.mark.parametrize("is_in_script", [False, True])
def test_code_that_is_named_outside_is_kept(tmp_path, monkeypatch, command, is_in_script):
    outside = ["my project/lib/model.py", "my project/train.py", "settings/a.yaml"]
    make(tmp_path, *outside, "settings/b.yaml", "run/job.sh")
    make(tmp_path, "env/lib/python3.11/site-packages/tool.py", "env/bin/tool.py")
    (tmp_path / "run/link").symlink_to("../my project")
    monkeypatch.setenv("HOME", str(tmp_path))
    command = (
        command.format(root=tmp_path)
        + f"; {tmp_path}/env/bin/tool.py ../env/lib/python3.11/site-packages/tool.py"
    )
    (tmp_path / "run/job.sh").write_text(f"# It's a comment on ../settings/b.yaml\n{command}" * is_in_script)

    names = kept(
        tmp_path / "run",
        *(["bash", "job.sh"] if is_in_script else ["sh", "-c", command]),
        env={"SETTINGS": f"{tmp_path}/settings"},
        mounts=[f"{tmp_path}/settings:/mounted:ro"],
    )

    assert names == [*(f"{tmp_path}/{name}" for name in outside), "job.sh"]


def test_so_is_a_program_outside_and_what_it_runs_if_it_is_a_script(tmp_path):
    make(tmp_path, "bin/launch", "build/solver", "build/other", "run/job.yaml")
    (tmp_path / "bin/launch").write_text("#!/usr/bin/env bash\n../build/solver; ../bin/launch")
    for name in ("bin/launch", "build/solver", "build/other"):
        (tmp_path / name).chmod(0o755)

    names = kept(tmp_path / "run", "../bin/launch")

    assert names == [f"{tmp_path}/bin/launch", f"{tmp_path}/build/solver", "job.yaml"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tool.pth", "import os\n{root}/tool/src\n"),
        ("__editable___tool_0_1_finder.py", "MAPPING: dict[str, str] = {{'tool': '{root}/tool/src/tool'}}\n"),
        ("__editable___tool_0_1_finder.py", "MAPPING = {{'model': '{root}/tool/src/tool/model'}}\n"),
    ],
)
def test_an_editable_package_is_kept_for_a_job_that_runs_its_python(tmp_path, name, text):
    make(tmp_path, "tool/src/tool/model.py", "env/pyvenv.cfg", "env/bin/python3", "env/bin/activate")
    make(tmp_path, "env/bin/tool", pointer := f"env/lib/python3.12/site-packages/{name}", "run/job.yaml")
    (tmp_path / pointer).write_text(text.format(root=tmp_path))
    active, both = (
        {"PATH": f"{tmp_path}/env/bin:/usr/bin"},
        [f"{tmp_path}/tool/src/tool/model.py", "job.yaml"],
    )

    assert kept(tmp_path / "run", "tool", env=active) == both
    assert kept(tmp_path / "run", "../env/bin/python3", "-m", "tool") == both
    assert kept(tmp_path / "run", "sh", "-c", ". ../env/bin/activate; tool") == both
    assert kept(tmp_path / "run", "hostname", env=active) == ["job.yaml"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("project/scripts/go.sh", 'cd "$(dirname "${BASH_SOURCE[0]}")/.."; python -m lib.model'),
        ("project/scripts/go.py", ""),
        ("run/go.py", "sys.path.insert(0, '../project/lib')"),
    ],
)
def test_so_is_what_a_script_finds_for_itself(tmp_path, name, text):
    make(tmp_path, name, "project/.git/HEAD", "project/lib/model.py", "run/job.yaml")
    (tmp_path / name).write_text(text)

    assert f"{tmp_path}/project/lib/model.py" in kept(tmp_path / "run", f"../{name}")


@pytest.mark.parametrize(
    ("script", "is_kept"),
    [
        ("pip install ../tree", True),
        ("cp -r ../tree/. here", True),
        ("cd ../tree; git log; echo pull; rm -rf build; rsync -a out ../tree", True),
        ("rm -rf ../tree && git clone origin ../tree\ncd ../tree", False),
        ("git clone ../tree here", False),
        ("cd ../tree; git pull", False),
        ("git -C ../tree \\\n checkout main; python ../tree/tool/__init__.py", False),
        ("rsync -a source/ ../tree; cd ../tree", False),
        ("rsync -a source/tree ..; cd ../tree", False),
    ],
)
def test_a_project_that_is_named_is_kept_unless_the_job_replaces_it(tmp_path, script, is_kept):
    package = ["tree/tool/__init__.py", "tree/tool/defaults.yaml"]
    make(tmp_path, *package, "tree/.git/HEAD", "tree/results.json", "run/job.yaml")

    names = kept(tmp_path / "run", "sh", "-c", script)

    assert names == [f"{tmp_path}/{name}" for name in package] * is_kept + ["job.yaml"]


@pytest.mark.parametrize(
    ("script", "is_kept", "is_pulled"),
    [
        ("rm -rf src", False, False),
        ("git pull", True, True),
        ("cd src && git checkout main", True, True),
        ("git checkout -b run; echo run git pull first", True, False),
        ("git clone origin new; cd new; git checkout v1; rm -rf src", True, False),
        ("cd $(mktemp -d); git pull; rsync -a ~/src .", True, False),
        ("git -C $OTHER pull; cd ..; rm -r src", True, False),
    ],
)
def test_the_working_directory_is_replaced_only_where_the_job_is_surely_in_it(
    tmp_path, script, is_kept, is_pulled
):
    make(tmp_path, "own/.git/HEAD", "own/src/model.py", "own/job.yaml")

    found = places.find(places.Invocation(str(tmp_path / "own"), ["sh", "-c", script]))

    assert ("src/model.py" in selection.files_in(found), bool(found.pulled)) == (is_kept, is_pulled)


def test_so_is_a_plain_folder_of_modules_that_the_job_copies(tmp_path):
    make(tmp_path, "lib/tool.py", "run/job.yaml")

    assert kept(tmp_path / "run", "cp", "-r", "../lib", "here") == [f"{tmp_path}/lib/tool.py", "job.yaml"]
    assert kept(tmp_path / "run", "ls", "../lib") == ["job.yaml"]


def test_an_editable_package_that_cannot_be_looked_up_is_passed_over(tmp_path):
    make(tmp_path, "env/pyvenv.cfg", "env/bin/python3", pointer := "env/lib/python3.12/site-packages/a.pth")
    make(tmp_path, "run/job.yaml")
    (tmp_path / pointer).write_text("/" + "too long" * 100)

    assert kept(tmp_path / "run", "../env/bin/python3") == ["job.yaml"]


def test_so_are_a_linked_package_and_linked_settings_but_not_linked_data(tmp_path):
    make(tmp_path, "lib/__init__.py", "configs/a.yaml", "data/convert.py", "run/job.yaml")
    for name in ("lib", "configs", "data"):
        (tmp_path / "run" / name).symlink_to(f"../{name}")

    assert kept(tmp_path / "run") == [f"{tmp_path}/configs/a.yaml", f"{tmp_path}/lib/__init__.py", "job.yaml"]


def test_of_the_files_in_use_caches_and_installed_packages_are_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "OUTSIDE_MAX", 2)
    used = [
        "large/a.py",
        "small/a.py",
        ".cache/a.py",
        "env/site-packages/a.py",
        "run/checkpoint-5/a.py",
        "a.json",
    ]
    make(tmp_path, *used, "large/b.py", "large/c.py", "small/b.py", "mounted/a.yaml")
    invocation = places.Invocation(str(tmp_path / "run"), (), mounts=[f"{tmp_path}/mounted:/in"])
    found, _ = places.of_use(invocation, ["/in/a.yaml", *(f"{tmp_path}/{name}" for name in used)])

    in_use, beside = selection.files_in_use(found, (), set())

    assert sorted(in_use) == [f"{tmp_path}/{name}" for name in ("large/a.py", "mounted/a.yaml", "small/a.py")]
    assert sorted(beside) == [f"{tmp_path}/small/a.py", f"{tmp_path}/small/b.py"]


@hypothesis.given(
    st.lists(
        st.text("'\"$~{}=:/.\n\0 ;#acd\udc80")
        | st.sampled_from(["cd", "--container-mounts=:", "rm", "-r", "rsync", "git", "pull", "-C"])
    )
)
def test_any_command_can_be_read(tmp_path_factory, command):
    empty = tmp_path_factory.getbasetemp() / "empty"
    empty.mkdir(exist_ok=True)
    found = places.find(places.Invocation(str(empty), command))
    assert all(each.is_file() for each in found.files) and all(each.is_dir() for each in found.folders)


def test_what_is_left_over_in_a_scratch_folder_is_not_code(tmp_path):
    make(tmp_path, "scratch/train.py", "run/job.yaml")
    (tmp_path / "scratch").chmod(0o1777)

    assert kept(tmp_path / "run", "sh", "-c", "cd ../scratch; python ../scratch/train.py") == ["job.yaml"]


def test_a_home_directory_is_known_behind_a_link(tmp_path, monkeypatch):
    make(tmp_path, "real/top.py", "real/other/train.py", "run/job.yaml")
    (tmp_path / "home").symlink_to("real")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))

    assert kept(tmp_path / "run", "sh", "-c", "python ~/top.py") == [f"{tmp_path}/real/top.py", "job.yaml"]


def test_of_too_much_code_outside_the_files_that_are_named_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "OUTSIDE_MAX", 2)
    make(tmp_path, "all/a.py", "all/b.py", "all/c.py", "run/job.yaml")

    assert kept(tmp_path / "run", "python", "../all/b.py") == [f"{tmp_path}/all/b.py", "job.yaml"]


def test_too_much_code_is_refused_with_the_limit_and_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "FILES_MAX", 2)
    make(tmp_path, "a.py", "b.py", "c.py")

    with pytest.raises(InputError, match=r"the limits are 2 source .* --live-code"):
        kept(tmp_path)


def test_a_copy_is_no_easier_to_read_than_its_file(tmp_path):
    make(tmp_path, "open.py", "secret.yaml", "closed/key.json")
    for name, mode in (("open.py", 0o644), ("secret.yaml", 0o600), ("closed", 0o700)):
        (tmp_path / name).chmod(mode)

    manifest = snapshots.take(places.Invocation(str(tmp_path), ())).manifest

    store, digests = Store.of(manifest), read_manifest(manifest)
    modes = {name: store.object(digest).stat().st_mode & 0o777 for name, digest in digests.items()}
    assert modes == {"open.py": 0o644, "secret.yaml": 0o600, "closed/key.json": 0o600}
