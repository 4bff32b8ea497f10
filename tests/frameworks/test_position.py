"""A loader that is resumed gives the batches that it would have given, whatever it draws from."""

import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec

import pytest

from tests.support.needs import need


@pytest.fixture
def data():
    need(find_spec("torch"), "torch is not installed")
    return import_module("tests.frameworks.loaders")


@pytest.mark.parametrize("is_persistent", [False, True])
def test_workers_go_on_with_their_numbers_and_do_not_load_the_epoch_again(data, is_persistent):
    def make():
        return data.loader(data.Augmented(data.Nested()), persistent_workers=is_persistent)

    reloaded = data.assert_stops_change_nothing(make, 20, 37, 38)

    assert max(reloaded) <= 2 * 16  # Seven batches are replayed, and each start reads four or five ahead.


def test_so_do_those_of_an_epoch_that_is_cut_short_while_they_read_ahead(data):
    def make():
        return data.loader(data.Augmented(data.always), persistent_workers=True)

    data.assert_stops_change_nothing(make, 17, limit=9, epochs=3)


def test_so_do_those_of_a_stream_that_counts_its_epochs(data):
    data.assert_stops_change_nothing(lambda: data.loader(data.Stream(), persistent_workers=True), 25)


def test_so_do_those_that_are_not_forked(data):
    def make():
        settings = {"persistent_workers": True, "multiprocessing_context": "spawn", "num_workers": 1}
        return data.loader(data.Stream(), **settings)

    data.assert_stops_change_nothing(make, 4, limit=3)


@pytest.mark.parametrize(
    "transform", ["data.rarely", "data.MadeLate()", "data.enclosed()", "data.Counting()"]
)
def test_an_augmentation_that_the_last_batch_may_not_show_goes_on_too(data, transform):
    def make():
        return data.loader(data.Augmented(eval(transform, {"data": data})))

    assert data.assert_stops_change_nothing(make, 15, epochs=1)[0] <= 2 * 11


@pytest.mark.parametrize(("chunk", "workers"), [(2, 2), (20, 2), (20, 0)])
def test_a_sampler_that_draws_as_it_goes_gives_the_same_samples(data, chunk, workers):
    def make():
        return data.loader(data.Augmented(float), sampler=data.Lazy(chunk), num_workers=workers)

    data.assert_stops_change_nothing(make, 15, 16, epochs=1)


def test_another_number_of_workers_still_skips_to_its_place(data):
    calm, saves = data.train(lambda: data.loader(data.Augmented(float)), epochs=1)

    (reloaded, *rest), _ = data.train(
        lambda: data.loader(data.Augmented(float), num_workers=1), saves[17], epochs=1
    )

    assert rest == calm[17:] and reloaded <= 2 * 9


def test_a_generator_that_is_out_of_sight_is_told_apart_from_other_samples(data):
    def make():
        return data.loader(data.Augmented(data.random.SystemRandom().random))

    _, saves = data.train(make, epochs=1)

    data.train(make, saves[9], epochs=1, expected=data.Match.SAME_SAMPLES)


def test_workers_end_when_their_script_is_killed_with_their_replies_unread(data):
    script = """
import os, time, torch
from phalanx.job import position, worker_states
worker_states._PIPE_BYTES_MAX = 4096
position.Position()
iterator = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
while iterator._worker_result_queue.empty():
    time.sleep(0.01)
os.kill(os.getpid(), 9)
"""
    # The output ends only when the worker does.
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=90)

    assert done.returncode == -9, done.stderr
