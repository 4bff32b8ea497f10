"""The real Lightning under its adapter, on one rank."""

import pytest

from tests.frameworks.attempts import (
    Job,
    Server,
    assert_new_folders_change_nothing,
    assert_stops_change_nothing,
    named_after_the_time,
    on_a_vanishing_disk,
)

SCRIPT = "lightning_script.py"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server"), "lightning")
    yield server
    server.close()


@pytest.mark.parametrize(
    ("arguments", "every"),
    [
        ([], 2),
        (["--loader", {"num_workers": 2}], 7),
        (["--arguments", {"max_steps": 11}, "--stages", 2], 5),
        (["--arguments", {"val_check_interval": 6}], 2),
        (["--arguments", {"limit_train_batches": 10, "logger": False, "enable_checkpointing": False}], 3),
        (["--reloading", "--arguments", {"reload_dataloaders_every_n_epochs": 2, "max_epochs": 4}], 15),
    ],
    ids=["plain", "workers", "two-stages", "validating-in-mid-epoch", "short-epochs", "reloading"],
)
def test_stops_in_mid_epoch_change_no_weight_and_no_metric(server, tmp_path, arguments, every):
    assert_stops_change_nothing(server, tmp_path, SCRIPT, *arguments, every=every)


@pytest.mark.parametrize("arguments", [[], ["--prune"]], ids=["whole", "pruned"])
def test_a_script_that_changes_its_data_layers_and_metrics_comes_through(server, tmp_path, arguments):
    assert_stops_change_nothing(server, tmp_path, "changing_lightning_script.py", *arguments, every=4)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--arguments", {}],
        ["--arguments", {"reload_dataloaders_every_n_epochs": 2, "val_check_interval": 2}],
        ["--arguments", {"check_val_every_n_epoch": 2, "num_sanity_val_steps": 0}],
        ["--persistent", "--arguments", {"num_sanity_val_steps": 0}],
        ["--persistent", "--arguments", {"reload_dataloaders_every_n_epochs": 2}],
        ["--kind", "stream"],
        ["--kind", "plain"],
    ],
    ids=[
        "concat",
        "reloading",
        "validating-late",
        "persistent",
        "persistent-and-reloading",
        "stream",
        "plain-object",
    ],
)
def test_edits_to_the_data_for_training_and_validation_come_through(server, tmp_path, arguments):
    assert_stops_change_nothing(server, tmp_path, "edited_data_script.py", "lightning", *arguments, every=5)


def test_a_finished_run_has_the_data_that_its_loaders_were_made_with(server, tmp_path):
    job = Job(server, tmp_path, "edited_data_script.py", "lightning")
    job.attempt()

    again = job.attempt()

    assert (again.steps, again.said("validated on"), again.reported("warning")) == ([], ["4"], [])


def test_global_variables_closures_hooks_and_changed_data_come_through(server, tmp_path):
    assert_stops_change_nothing(server, tmp_path, "variables_lightning_script.py", every=3)


def test_the_best_model_is_loaded_though_it_was_saved_on_a_disk_that_has_gone(server, tmp_path):
    assert_new_folders_change_nothing(
        server, tmp_path, SCRIPT, "--best", every=10, folder=on_a_vanishing_disk
    )


@pytest.mark.parametrize(
    ("last", "folder", "every"), [("link", on_a_vanishing_disk, 5), ("file", named_after_the_time, 3)]
)
def test_the_scripts_own_objects_logs_and_checkpoints_come_through(server, tmp_path, last, folder, every):
    assert_new_folders_change_nothing(
        server, tmp_path, "stateful_lightning_script.py", last, every=every, folder=folder
    )


def test_a_checkpoint_that_lightning_writes_over_in_place_does_not_change_our_save(server, tmp_path):
    """It does so when TMPDIR is on another file system."""
    import torch

    job = Job(server, tmp_path, SCRIPT, "--overwrite")
    with on_a_vanishing_disk(job, 0):
        job.attempt(crash_at=18)
        [ours] = tmp_path.glob("phalanx-1/adapter-saves/*/step-00000008/shared/state.ckpt")

    assert torch.load(ours, weights_only=False)["global_step"] == 8


def test_a_crash_goes_back_to_the_scripts_own_save(server, tmp_path):
    calm = Job(server, tmp_path / "calm", SCRIPT).attempt(adapters=False)
    job = Job(server, tmp_path / "job", SCRIPT)
    job.attempt(crash_at=19)

    last = job.attempt()

    assert (last.steps[0], last.said("weights")) == (17, calm.said("weights"))
    assert [path.name for path in job.directory.glob("lightning_logs/*/checkpoints/*")] == [
        "epoch=2-step=24.ckpt"
    ]


def test_a_run_that_had_finished_is_not_trained_again(server, tmp_path):
    job = Job(server, tmp_path, SCRIPT)
    first, second = job.attempt(), job.attempt()

    assert (second.steps, second.said("weights")) == ([], first.said("weights"))


def test_a_resubmitted_job_trains_its_second_stage_again_only_if_the_first_has_changed(server, tmp_path):
    job, steps = Job(server, tmp_path, SCRIPT, "--stages", 2), []
    for epochs in "112":
        (tmp_path / "epochs").write_text(epochs)
        steps.append(len(job.attempt().steps))
        job.resubmit()

    assert steps == [8 + 24, 0, 16 + 24]


def test_persistent_workers_that_augment_resume_early_and_late_in_any_epoch(server, tmp_path):
    loader = {"num_workers": 1, "persistent_workers": True}
    assert_stops_change_nothing(server, tmp_path, SCRIPT, "--random-targets", "--loader", loader, every=7)


def test_a_sampler_may_shuffle_its_list_in_place_as_the_workers_start(server, tmp_path):
    arguments = SCRIPT, "--in-place", "--loader", {"num_workers": 1}
    calm = Job(server, tmp_path / "calm", *arguments).attempt(adapters=False)
    job = Job(server, tmp_path / "stopped", *arguments)
    job.attempt(stop_at=5)

    last = job.attempt()

    assert (last.steps[0], last.said("weights"), last.reported("warning")) == (6, calm.said("weights"), [])


def test_a_run_that_stops_early_as_it_is_told_to_stop_has_finished(server, tmp_path):
    calm = Job(server, tmp_path / "calm", SCRIPT, "--early").attempt(adapters=False)

    stopped = Job(server, tmp_path / "stopped", SCRIPT, "--early").attempt(stop_at=len(calm.steps))

    assert stopped.said("weights") == calm.said("weights") != []
