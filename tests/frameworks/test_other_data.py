"""What is saved of the data sets that the framework does not train on, such as those for validation."""

import io
import pickle
from importlib.util import find_spec

import pytest

from tests.frameworks.restoring import Callback, carry_over
from tests.support.needs import need


@pytest.fixture(autouse=True)
def _torch():
    need(find_spec("torch"), "torch is not installed")


def sharded():
    from torch.utils.data import Dataset

    class Sharded(Dataset):
        def __init__(self):
            self.size, self.number, self.shard = 1, None, None

        def __getitem__(self, index):
            if index // 2 != self.number:
                self.number = index // 2
                self.load()
            return self.shard.getvalue()[index % 2] * self.size

        def load(self):
            self.shard = io.BytesIO(bytes([self.number] * 2))

    return Sharded()


def test_a_setting_is_restored_but_not_the_number_of_a_shard_that_is_not_loaded():
    def train(old):
        old.data.size = 5
        assert old.data[4] == 10

    new, lost, _ = carry_over(lambda _: Callback(data=sharded()), train, is_last=True)

    assert (lost, new.data.number, new.data[4]) == ([], None, 10)


def test_a_length_is_not_restored_without_the_file_that_it_describes():
    from torch.utils.data import Dataset

    class Opened(Dataset):
        def __init__(self):
            self.size = 1
            self.open(b"ab")

        def open(self, text):
            self.file, self.length = io.BytesIO(text), len(text)

    def train(old):
        old.data.size = 5
        old.data.open(b"abcd")

    new, _, _ = carry_over(lambda _: Callback(data=Opened()), train, is_last=True)

    assert (new.data.size, new.data.length) == (5, 2)


def test_the_caches_that_a_validation_fills_are_not_saved():
    import torch
    from torch.utils.data import ConcatDataset, DataLoader, Dataset

    from phalanx.job.adapters import attributes, side_loaders
    from phalanx.job.position import Position

    class Caching(Dataset):
        def __init__(self):
            self.cache = {}

        def __len__(self):
            return 6

        def __getitem__(self, index):
            return self.cache.setdefault(index, torch.rand(5000))

    side_loaders.install()
    data = ConcatDataset([Caching(), Caching()])
    saving = attributes.Attributes(torch.nn.Linear(2, 2), dict, lambda: [data], Position())

    assert len(list(DataLoader(data, 2))) == 6
    assert len(pickle.dumps(saving.capture())) < 4000
