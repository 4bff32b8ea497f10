"""Hugging Face's real Trainer under its adapter, on one rank."""

import shutil

import pytest

from tests.frameworks.attempts import (
    Job,
    Server,
    assert_new_folders_change_nothing,
    assert_stops_change_nothing,
    named_after_the_time,
    on_a_vanishing_disk,
)

SCRIPT = "trainer_script.py"
EVALUATING = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True}
PERSISTENT = {"num_workers": 1, "persistent_workers": True}
PLATEAU = {"eval_strategy": "epoch", "lr_scheduler_type": "reduce_lr_on_plateau", "save_strategy": "epoch"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(
        tmp_path_factory.mktemp("server"), "transformers.trainer", "transformers.models.bert.modeling_bert"
    )
    yield server
    server.close()


@pytest.mark.parametrize(
    ("arguments", "every"),
    [
        ([], 2),
        (["--arguments", {"dataloader_num_workers": 2}], 5),
        (["--arguments", {"max_steps": 11}, "--stages", 2], 5),
        (["--arguments", {"max_steps": 20}, "--stream", "seeded"], 3),
        (["--arguments", {"max_steps": 20}, "--stream", "seeded", "--own-loader", PERSISTENT], 8),
        (["--arguments", EVALUATING, "--patience", 3], 3),
        (["--arguments", PLATEAU], 4),
    ],
    ids=["plain", "workers", "two-stages", "stream", "own-loader", "early-stopping", "plateau"],
)
def test_stops_in_mid_epoch_change_no_weight(server, tmp_path, arguments, every):
    assert_stops_change_nothing(server, tmp_path, SCRIPT, *arguments, every=every)


def test_the_best_model_is_loaded_though_it_was_saved_on_a_disk_that_has_gone(server, tmp_path):
    """The first evaluation is the best of each stage, so both have it under the same name."""
    arguments = EVALUATING | {"metric_for_best_model": "step", "greater_is_better": False, "max_steps": 8}
    assert_new_folders_change_nothing(
        server, tmp_path, SCRIPT, "--arguments", arguments, "--stages", 2, every=7, folder=on_a_vanishing_disk
    )


def test_the_scripts_own_objects_losses_and_checkpoints_come_through(server, tmp_path):
    assert_new_folders_change_nothing(
        server, tmp_path, "stateful_trainer_script.py", every=4, folder=named_after_the_time
    )


def test_closures_masks_and_a_changed_configuration_come_through(server, tmp_path):
    assert_stops_change_nothing(server, tmp_path, "variables_trainer_script.py", every=4)


@pytest.mark.parametrize(
    "arguments",
    [[], ["--persistent"], ["--kind", "stream"], ["--kind", "plain"]],
    ids=["concat", "persistent", "stream", "plain-object"],
)
def test_edits_to_the_data_for_training_and_evaluation_come_through(server, tmp_path, arguments):
    assert_stops_change_nothing(server, tmp_path, "edited_data_script.py", "trainer", *arguments, every=3)


def test_a_run_goes_on_in_an_output_folder_that_is_named_at_random(server, tmp_path):
    job, steps = Job(server, tmp_path, SCRIPT), []
    for job.env["OUT"] in ("runs/9f86d081", "runs/60303ae2"):
        steps += job.attempt(stop_at=2).steps

    assert steps == [1, 2, 3, 4]


def test_steps_are_reported_with_their_times_and_count_on_through_stages(server, tmp_path):
    attempt = Job(server, tmp_path, SCRIPT, "--arguments", {"max_steps": 2}, "--stages", 2).attempt()

    steps = [report.split() for report in attempt.reported("step")]
    assert [words[0] for words in steps] == ["1", "2", "3", "4"]
    times = dict(word.split("=") for word in steps[-1][1:])
    assert float(times["compute_s"]) > 0 and float(times["input_s"]) > 0


def test_a_crash_goes_back_to_the_scripts_own_save_which_we_neither_add_to_nor_prune(server, tmp_path):
    arguments = "--arguments", {"save_steps": 3, "save_total_limit": 2}
    calm = Job(server, tmp_path / "calm", SCRIPT, *arguments).attempt(adapters=False)
    job = Job(server, tmp_path / "job", SCRIPT, *arguments)
    job.attempt(stop_at=4)
    assert [path.name for path in (job.directory / "out").iterdir()] == ["checkpoint-3"]

    job.attempt(crash_at=7)
    last = job.attempt()

    assert (last.steps[0], last.said("weights")) == (10, calm.said("weights"))
    assert sorted(path.name for path in (job.directory / "out").iterdir()) == [
        "checkpoint-15",
        "checkpoint-16",
    ]


def test_a_crash_goes_no_further_back_than_an_own_save_that_cannot_be_linked(server, tmp_path):
    job = Job(server, tmp_path, SCRIPT, "--arguments", {"save_steps": 3, "max_steps": 9})
    with on_a_vanishing_disk(job, 0) as job.env["OUT"]:
        job.attempt(crash_at=8)

        assert job.attempt().steps[0] in (4, 7)  # The later save may still have been on its way to the disk.


def test_a_run_that_had_finished_is_not_trained_again(server, tmp_path):
    job = Job(server, tmp_path, SCRIPT, "--arguments", {"max_steps": 5})
    first, second = job.attempt(), job.attempt()

    assert (second.steps, second.said("weights")) == ([], first.said("weights"))


def test_another_jobs_checkpoints_in_the_output_folder_are_not_resumed_from(server, tmp_path):
    job = Job(server, tmp_path, SCRIPT, "--arguments", {"max_steps": 4})
    job.attempt(adapters=False)

    assert job.attempt().steps == [1, 2, 3, 4]


def test_the_checkpoint_that_the_script_names_is_where_it_begins(server, tmp_path):
    job = Job(server, tmp_path, SCRIPT, "--arguments", {"save_steps": 3})
    job.attempt(adapters=False)
    for step in (3, 6):
        shutil.move(tmp_path / f"out/checkpoint-{step}", tmp_path / f"given-{step}")
    job.argv += ["--resume", "given-6"]

    assert job.attempt(stop_at=1).steps == [7]
    assert job.attempt(stop_at=3).steps == [8, 9, 10]
    job.argv[-1] = "given-3"
    assert job.attempt(stop_at=1).steps == [4]


def test_other_settings_begin_anew_and_say_so(server, tmp_path):
    job = Job(server, tmp_path, SCRIPT)
    job.attempt(stop_at=2)
    job.argv += ["--arguments", "{'learning_rate': 0.1}"]

    attempt = job.attempt(stop_at=1)

    assert attempt.steps == [1]
    assert "began a new run" in attempt.reported("warning")[0]


def test_it_steps_aside_for_data_that_cannot_be_had_in_the_same_order_again(server, tmp_path):
    job = Job(server, tmp_path, SCRIPT, "--arguments", {"max_steps": 6}, "--stream", "unseeded")
    job.attempt(stop_at=3)

    doubting, last = job.attempt(), job.attempt()

    assert (doubting.steps, last.steps) == ([], [1, 2, 3, 4, 5, 6])
    assert "stepped aside" in last.reported("warning")[0]


def test_a_damaged_save_falls_back_and_a_failed_save_fails_no_job(server, tmp_path):
    job = Job(server, tmp_path, SCRIPT, "--arguments", {"save_strategy": "no"})
    job.attempt(stop_at=2)
    job.attempt(stop_at=2)
    [newest] = tmp_path.glob("phalanx-1/adapter-saves/*/step-00000004/shared/*/optimizer.pt")
    newest.write_bytes(b"torn")
    shutil.rmtree(tmp_path / "phalanx-1/adapter-saves/generators", ignore_errors=True)
    (tmp_path / "phalanx-1/adapter-saves/generators").touch()

    attempt = job.attempt(stop_at=2)

    assert (attempt.steps[0], len(attempt.said("weights"))) == (3, 1)
    assert "could not save" in attempt.reported("warning")[0]


def test_a_run_that_stops_early_as_it_is_told_to_stop_has_finished(server, tmp_path):
    arguments = "--arguments", EVALUATING, "--patience", 3
    calm = Job(server, tmp_path / "calm", SCRIPT, *arguments).attempt(adapters=False)

    stopped = Job(server, tmp_path / "stopped", SCRIPT, *arguments).attempt(stop_at=len(calm.steps))

    assert stopped.said("weights") == calm.said("weights") != []
