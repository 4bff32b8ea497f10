import json
import os
import pickle
import shutil
import sys
import zipfile
from importlib.util import find_spec

import pytest

from phalanx.job import fence, frameworks
from phalanx.job.frameworks import complete_checkpoints
from tests.job.harness import finish
from tests.support.needs import need


def found(directory):
    return [
        (str(each.path.relative_to(directory)), each.step, each.writer)
        for each in complete_checkpoints(directory)
    ]


def steps(directory):
    return [each.step for each in complete_checkpoints(directory)]


def write(path, text="", *, at=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    if at:
        os.utime(path, (at, at))


def archive(path, *, at=None):
    write(path)
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("data.pkl", "never loaded")
    if at:
        os.utime(path, (at, at))


def dcp(path):
    write(path / "__0_0.distcp", at=100)
    write(path / ".metadata", at=101)


def trainer(root, step, ranks=2):
    path = root / f"checkpoint-{step}"
    write(path / "model.safetensors", at=100)
    write(path / "trainer_state.json", json.dumps({"global_step": step}), at=101)
    for rank in range(ranks):
        archive(path / f"rng_state_{rank}.pth", at=102)
    return path


def test_a_missing_directory_has_no_checkpoints(tmp_path):
    assert complete_checkpoints(tmp_path / "missing") == []


def test_our_own_checkpoints_are_found_once_published_and_not_looked_into(job):
    first, second = job.ranks(2)
    first("with job.save(1) as folder: (folder / '__0_0.distcp').touch(); (folder / '.metadata').touch()")
    assert found(job.directory) == []
    second("save(1)")
    assert found(job.directory) == [("step-00000001", 1, "phalanx")]


def test_real_dcp_checkpoints_count_except_where_a_save_was_cut_short(job):
    need(find_spec("torch"), "PyTorch is not installed")
    script = """
import os, torch, torch.distributed.checkpoint as dcp

class Killed(dcp.FileSystemWriter):
    def finish(self, metadata, results):
        pass

state = {"weights": torch.ones(4)}
for step in (30, 9, 10):
    dcp.save(state, checkpoint_id=f"checkpoints/step-{step}")
for step in (30, 40):
    dcp.save(state, storage_writer=Killed(f"checkpoints/step-{step}"))
dcp.save(state, checkpoint_id="checkpoints/step-20", use_collectives=False)
"""
    finish(job.launch([sys.executable, "-c", script]))
    assert (job.directory / "step-30/.metadata").exists()
    assert found(job.directory) == [(f"step-{step}", step, "torch-dcp") for step in (9, 10, 20)]


def test_dcp_without_collectives_needs_the_metadata_of_every_rank(tmp_path):
    for name in ("__0_0.distcp", "__1_0.distcp", "__0.metadata"):
        write(tmp_path / "step_5" / name)
    assert steps(tmp_path) == []
    write(tmp_path / "step_5/__1.metadata")
    assert steps(tmp_path) == [5]


@pytest.mark.parametrize(
    "tear",
    [
        lambda path: (path / "trainer_state.json").unlink(),
        lambda path: write(path / "trainer_state.json", '{"global_step": 10'),
        lambda path: write(path / "checkpoint-is-incomplete.txt"),
        lambda path: write(path / "model.safetensors", "being written again"),
        lambda path: (path / "rng_state_0.pth").unlink(),
        lambda path: (path / "rng_state_1.pth").unlink(),
        lambda path: write(path / "rng_state_1.pth", "PK"),
        lambda path: path.rename(path.with_name("tmp-checkpoint-1000")),
    ],
)
def test_a_torn_trainer_checkpoint_is_passed_over(tmp_path, tear):
    trainer(tmp_path, 500)
    newest = trainer(tmp_path, 1000)
    dcp(newest / "optimizer_0")
    assert steps(tmp_path) == [500, 1000]
    tear(newest)
    assert found(tmp_path) == [("checkpoint-500", 500, "huggingface")]


def test_a_first_trainer_checkpoint_needs_every_rank_that_its_arguments_count(tmp_path):
    first = trainer(tmp_path, 500, ranks=2)
    archive(first / "optimizer.pt")
    with zipfile.ZipFile(first / "training_args.bin", "w") as file:
        file.writestr("data.pkl", pickle.dumps({"distributed_state": {"num_processes": 3}}, protocol=2))
    assert steps(tmp_path) == []
    archive(first / "rng_state_2.pth")
    assert steps(tmp_path) == [500]


def test_an_orbax_checkpoint_needs_its_final_name_and_a_commit(tmp_path):
    uncommitted = json.dumps({"commit_timestamp_nsecs": None})
    write(tmp_path / "1/_CHECKPOINT_METADATA", json.dumps({"commit_timestamp_nsecs": 17}))
    for name in ("2", "3", "4.orbax-checkpoint-tmp"):
        write(tmp_path / name / "_CHECKPOINT_METADATA", uncommitted)
    for name in ("2", "4.orbax-checkpoint-tmp"):
        write(tmp_path / name / "commit_success.txt")
    assert found(tmp_path) == [("1", 1, "orbax"), ("2", 2, "orbax")]


def test_lightning_files_go_by_time_if_one_has_no_step_and_a_half_copied_one_is_passed_over(tmp_path):
    folder = tmp_path / "lightning_logs/version_0/checkpoints"
    archive(folder / "epoch=1-step=200.ckpt", at=100)
    archive(folder / "hpc_ckpt_1.ckpt", at=200)
    archive(folder / "epoch=2-step=300-v1.ckpt", at=300)
    write(folder / "last.ckpt", "PK\x03\x04" + "half" * 100)
    os.mkfifo(folder / "pipe.ckpt")
    assert steps(tmp_path) == [200, None, 300]


def test_the_search_is_bounded_keeps_the_newest_and_says_that_it_was_cut_off(tmp_path):
    for step in range(1, 13):
        dcp(tmp_path / f"step-{step}")
    search = frameworks.Search(tmp_path, frameworks.Limits(directories=4, entries=1000))
    assert ([each.step for each in search.found], search.is_cut_off) == ([10, 11, 12], True)
    assert not frameworks.Search(tmp_path).is_cut_off


@pytest.mark.parametrize("sample", ["samples/step_{}", "step_{}", "zz-{:x}"])
def test_folders_of_samples_hide_no_checkpoint_even_from_the_quick_look(tmp_path, sample):
    dcp(tmp_path / "checkpoints/step-900")
    for number in range(1000, 1700):
        (tmp_path / sample.format(number)).mkdir(parents=True)
    assert [each.step for each in frameworks.Search(tmp_path, frameworks.QUICK).found] == [900]


def test_another_jobs_directory_below_is_not_searched(tmp_path):
    dcp(tmp_path / "3/step-7")
    fence.claim(tmp_path / "3", fence.Holder("here", 12, 1))
    assert (steps(tmp_path), frameworks.held_below(tmp_path)) == ([], [tmp_path / "3"])


def test_the_search_neither_goes_deep_nor_follows_links(tmp_path):
    dcp(tmp_path / "a/b/c/d/step-1")
    (tmp_path / "shortcut").symlink_to(tmp_path / "a/b/c")
    assert steps(tmp_path) == []
    shutil.move(tmp_path / "a/b/c/d/step-1", tmp_path / "a/b/c")
    assert steps(tmp_path) == [1]


def test_a_step_that_only_one_model_parallel_rank_wrote_is_passed_over(tmp_path):
    for name in ("mp_rank_00/step=30", "mp_rank_01/step=30", "mp_rank_00/step=60"):
        archive(tmp_path / f"{name}.ckpt")
    assert found(tmp_path) == [("mp_rank_00/step=30.ckpt", 30, "lightning")]


@pytest.mark.parametrize(
    ("pattern", "offered"), [("step-{0}/{1}", "step-30"), ("{1}/step-{0}", "model/step-30")]
)
@pytest.mark.parametrize("is_begun", [False, True])
def test_a_model_whose_optimizer_is_missing_is_passed_over(tmp_path, pattern, offered, is_begun):
    for step, part in ((30, "model"), (30, "optimizer"), (60, "model")):
        dcp(tmp_path / pattern.format(step, part))
    if is_begun:
        write(tmp_path / pattern.format(60, "optimizer") / "__0_0.distcp")
    assert found(tmp_path) == [(offered, 30, "torch-dcp")]


def test_a_trainer_checkpoint_of_weights_alone_is_passed_over(tmp_path):
    trainer(tmp_path, 500)
    trainer(tmp_path, 1000, ranks=0)
    assert steps(tmp_path) == [500]


@pytest.mark.parametrize(
    ("name", "first", "last"),
    [("epoch=0-step={}.ckpt", "__1_0.distcp", "meta.pt"), ("iter_00000{}", "common.pt", "metadata.json")],
)
def test_a_sharded_save_needs_its_last_file(tmp_path, name, first, last):
    for step in (30, 60):
        write(tmp_path / name.format(step) / first, at=100)
        dcp(tmp_path / name.format(step))
    write(tmp_path / name.format(30) / last)
    assert steps(tmp_path) == [30]


@pytest.mark.parametrize(
    ("file", "tracker", "names", "writer"),
    [
        ("global_step{}/mp_rank_00_model_states.pt", "latest", "global_step40", "deepspeed"),
        (
            "iter_00000{}/mp_rank_00/model_optim_rng.pt",
            "latest_checkpointed_iteration.txt",
            "40\n",
            "megatron",
        ),
    ],
)
def test_deepspeed_and_megatron_saves_count_once_their_tracker_names_them(
    tmp_path, file, tracker, names, writer
):
    for step in (20, 40, 60):
        archive(tmp_path / file.format(step))
    assert found(tmp_path) == []
    write(tmp_path / tracker, names)
    assert found(tmp_path) == [(file.format(step).partition("/")[0], step, writer) for step in (20, 40)]


@pytest.mark.parametrize(("ahead_s", "offered"), [(1, [7]), (60, [])])
def test_a_shard_from_a_node_whose_clock_is_a_little_ahead_hides_nothing(tmp_path, ahead_s, offered):
    write(tmp_path / "step-7/.metadata")
    write(tmp_path / "step-7/__0_0.distcp", at=(tmp_path / "step-7/.metadata").stat().st_mtime + ahead_s)
    assert steps(tmp_path) == offered


def test_a_lightning_file_is_judged_by_its_contents_without_being_loaded(tmp_path):
    def save(name, **contents):
        with zipfile.ZipFile(tmp_path / name, "w") as file:
            file.writestr("archive/data.pkl", pickle.dumps({"epoch": 1, **contents}, protocol=2))

    save("last.ckpt", global_step=300, optimizer_states=[])
    save("top.ckpt", global_step=400, state_dict={})
    assert found(tmp_path) == [("last.ckpt", 300, "lightning")]


def test_accelerates_state_is_complete_once_every_rank_has_written_its_random_state(tmp_path):
    for number, ranks in enumerate((2, 2, 1, 0)):
        write(tmp_path / f"checkpoint_{number}/model.safetensors", at=100)
        for rank in range(ranks):
            archive(tmp_path / f"checkpoint_{number}/random_states_{rank}.pkl", at=200 + number)
    assert found(tmp_path) == [(f"checkpoint_{number}", None, "accelerate") for number in (0, 1)]
