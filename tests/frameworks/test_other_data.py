"""What is saved of the data sets whose fetches are not watched, such as those for validation."""

import io
from importlib.util import find_spec

import pytest

from tests.frameworks.restoring import carry_over
from tests.support.needs import need


@pytest.fixture(autouse=True)
def _torch():
    need(find_spec("torch"), "torch is not installed")


class Editing:
    def __init__(self, data):
        self.data = data

    def on_epoch_end(self):
        self.data.size = 5
        self.data.forget()


def restored(kind, then):
    """Edit a data set of a script's, and return it as a new attempt has it, with the size of the save."""
    from torch.utils.data import Dataset

    def train(old):
        old.on_epoch_end()
        then(old.data)

    class Samples(kind, Dataset):
        size = 1

    new, lost, size = carry_over(lambda _: Editing(Samples()), train, is_last=True)
    assert lost == []
    return new.data, size


class InFile:
    def __init__(self):
        self.forget()

    def forget(self):
        self.number = self.shard = None

    def __getitem__(self, index):
        if index // 2 != self.number:
            self.number = index // 2
            self.load()
        return self.shard.getvalue()[index % 2] * self.size

    def load(self):
        self.shard = io.BytesIO(bytes([self.number] * 2))


class InPlace:
    def __init__(self):
        self.is_loaded, self.columns = False, {}

    def forget(self):
        self.is_loaded = False
        self.columns.clear()

    def __getitem__(self, index):
        if not self.is_loaded:
            self.columns["numbers"], self.is_loaded = bytes([2] * 100_000), True
        return self.columns["numbers"][index] * self.size


class InRecords:
    def __init__(self):
        self.records = [{} for _ in range(5)]

    def forget(self):
        pass

    def __getitem__(self, index):
        record = self.records[index]
        return record.setdefault("image", bytes([2] * 100_000))[0] * self.size


@pytest.mark.parametrize("kind", [InFile, InPlace, InRecords])
def test_a_setting_is_saved_and_what_a_fetch_has_loaded_is_not(kind):
    data, size = restored(kind, lambda data: data[4])

    assert (data[4], size < 10_000) == (10, True)


def test_a_length_is_not_restored_without_the_file_that_it_describes():
    class Opened:
        def __init__(self):
            self.file, self.length = io.BytesIO(b"ab"), 2

        def forget(self):
            self.file, self.length = io.BytesIO(), 0

    data, _ = restored(Opened, lambda _: None)

    assert (data.size, data.length) == (5, 2)
