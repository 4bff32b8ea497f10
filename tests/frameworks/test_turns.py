"""A run is never given the saves of another that has the same command line and settings."""

import os
import runpy
import weakref

import pytest

from tests.frameworks.attempts import Job, Server

SCRIPT = "folds_script.py"


@pytest.fixture(scope="module", params=["trainer", "lightning"])
def start(request, tmp_path_factory):
    module = {"trainer": "transformers.trainer", "lightning": "lightning"}[request.param]
    server = Server(tmp_path_factory.mktemp("server"), module)
    yield lambda directory, *arguments: Job(server, directory, SCRIPT, request.param, *arguments)
    server.close()


@pytest.mark.parametrize("by", ["data", "global"])
def test_a_loop_that_skips_what_is_done_resumes_the_run_that_was_cut_off(start, tmp_path, by):
    job = start(tmp_path, "--by", by)

    attempts = [job.attempt(stop_at=14), job.attempt(stop_at=3), job.attempt()]

    assert [each.said("learnt") for each in attempts] == [["1"], [], ["5", "9"]]
    assert [step for each in attempts for step in each.steps] == [*range(1, 11)] * 3


def test_it_trains_the_next_run_if_it_was_cut_off_between_two(start, tmp_path):
    job = start(tmp_path, "--by", "global")
    for target in (5, 9):
        (tmp_path / f"done-{target}").touch()
    job.attempt()
    (tmp_path / "done-5").unlink()

    assert job.attempt().said("learnt") == ["5"]


def test_a_finished_run_is_trained_again_if_its_data_has_changed(start, tmp_path):
    job, said = start(tmp_path, "--by", "file"), []
    for target in "119":
        (tmp_path / "target").write_text(target)
        said.append(((attempt := job.attempt()).said("learnt"), len(attempt.steps)))

    assert said == [(["1"], 10), (["1"], 0), (["9"], 10)]
    assert "differ in their data" in attempt.output


def test_or_if_it_reads_the_file_of_another_date(start, tmp_path):
    job = start(tmp_path, "--by", "file", "--file", "")
    for month in "12":
        (tmp_path / f"2026-0{month}-01.txt").write_text("1")
        os.utime(tmp_path / f"2026-0{month}-01.txt", (0, 0))

    steps = []
    for month in "121":
        job.argv[-1] = f"2026-0{month}-01.txt"
        steps.append(len(job.attempt().steps))

    assert steps == [10, 10, 0]


def test_after_an_edit_that_no_sample_shows_only_a_finished_run_is_trained_again(start, tmp_path):
    job, steps = start(tmp_path, "--by", "list"), []
    for last, stop_at in [(1, 4), (2, None), (2, None), (3, None)]:
        (tmp_path / "targets").write_text("1\n" * 999 + f"{last}\n")
        steps.append(len((attempt := job.attempt(stop_at=stop_at)).steps))
        job.resubmit()

    assert steps == [4, 6, 0, 10] and "differ in their data" in attempt.output


def test_once_a_finished_fold_is_trained_again_so_is_the_unfinished_one(start, tmp_path):
    job = start(tmp_path, "--by", "list", "--folds", 2)
    (tmp_path / "targets").write_text("1\n" * 1000)
    job.attempt(stop_at=17)
    (tmp_path / "targets").write_text("1\n" * 999 + "2\n")
    job.resubmit()

    attempts = [job.attempt(stop_at=4), job.attempt(stop_at=8), job.attempt()]

    assert [step for each in attempts for step in each.steps] == [*range(1, 11)] * 2
    assert not any("another command line" in each.output for each in attempts)


def test_an_output_that_is_named_after_the_job_does_not_hide_the_old_jobs_run(start, tmp_path):
    job = start(tmp_path, "--by", "file", "--out", "runs/1")
    (tmp_path / "target").write_text("1")
    job.attempt(stop_at=4)
    job.resubmit()
    job.argv[-1] = "runs/2"

    assert job.attempt().steps == [*range(5, 11)]


def test_a_run_that_the_script_abandons_is_not_given_to_the_next(start, tmp_path):
    job = start(tmp_path, "--by", "start")
    job.attempt(stop_at=7)

    assert job.attempt().steps == [*range(1, 11)] * 2


@pytest.mark.parametrize("start", ["trainer"], indirect=True)
def test_runs_that_share_an_output_folder_do_not_damage_each_others_saves(start, tmp_path):
    job = start(tmp_path, "--repeat", "--arguments", {"save_steps": 5})
    job.attempt(stop_at=27)

    last = job.attempt()

    assert (last.steps, last.said("learnt")) == ([8, 9, 10], ["1", "5", "9"])


def test_samples_tell_data_apart_whatever_holds_it():
    import numpy
    import torch

    from phalanx.job.adapters.samples import sample_of

    def data(value, cache):
        rows = torch.utils.data.TensorDataset(torch.full((100, 3, 8, 8), value))
        rows.sparse, rows.cache, rows.pid = torch.eye(2).to_sparse(), cache, len(cache)
        rows.matrix = numpy.ones((3, 3)).view(numpy.matrix)
        return torch.utils.data.DataLoader(torch.utils.data.Subset(rows, range(50)))

    assert sample_of(data(1, [])) == sample_of(data(1, [7])) != sample_of(data(2, []))


@pytest.mark.parametrize("holder", ["tensor", "array", "tokens", "text", "file"])
def test_the_whole_of_the_data_shows_one_changed_value(holder, tmp_path):
    import numpy
    import torch

    from phalanx.job.adapters.samples import sample_of, whole_of

    def describe(value):
        numbers, rows = [1] * 2_000_000, torch.utils.data.Dataset()
        numbers[-3] = value
        (tmp_path / "rows").write_bytes(bytes(numbers))
        rows._held = {
            "tensor": lambda: torch.tensor(numbers, dtype=torch.bfloat16).view(-1, 10).T,
            "array": lambda: numpy.array(numbers),
            "tokens": lambda: [{"input_ids": numbers[at : at + 1000]} for at in range(0, len(numbers), 1000)],
            "text": lambda: [bytes(numbers).decode()],
            "file": lambda: tmp_path / "rows",
        }[holder]()
        return sample_of(loader := torch.utils.data.DataLoader(rows)), whole_of(loader)

    first, again, changed = map(describe, (1, 1, 2))

    assert first == again and first[0] == changed[0] and first[1] != changed[1]


def test_an_edit_of_the_models_code_counts_unless_it_is_a_comment_or_runs_after_training(tmp_path):
    from phalanx.job.adapters import traits

    def describe(name, rate, score):
        text = "import torch\nclass Model(torch.nn.Module):\n"
        text += f"  def configure_optimizers(self): return {rate}\n  def test_step(self): return {score}\n"
        (tmp_path / name).write_text(text)
        return traits.of(runpy.run_path(tmp_path / name)["Model"](), []).thorough()

    assert describe("a.py", "1", 1) == describe("b.py", "1  # Fast.", 2) != describe("c.py", "2", 1)


def test_a_model_that_a_loop_deletes_is_freed():
    import torch

    from phalanx.job.adapters import traits

    seen = set()
    for _fold in (1, 2):
        reference = weakref.ref(model := torch.nn.Linear(1, 1))
        seen.add(traits.of_call().digests[traits.LOOPS])
        del model
        assert reference() is None
    assert len(seen) == 2
