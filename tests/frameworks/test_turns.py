"""A run is never given the saves of another that has the same command line and settings."""

import os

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
