"""What is saved of the data sets whose fetches are not watched, such as those for validation."""

import io
import multiprocessing
import pickle
import random
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from tests.frameworks.restoring import Callback, carry_over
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


class ForEachEpoch(InRecords):
    def __init__(self):
        self.built_epoch, self.epoch, self.order = None, 0, None

    def __getitem__(self, index):
        if self.built_epoch != self.epoch:
            self.order, self.built_epoch = [2] * 5, self.epoch
        return self.order[index] * self.size


class WithGenerator(InRecords):
    def __init__(self):
        self.generator = self.file = None

    def __getitem__(self, index):
        if self.generator is None:
            self.generator, self.file = random.Random(0), io.BytesIO(bytes([2] * 5))
        return self.file.getvalue()[index] * self.size


class WithNestedNumber:
    def __init__(self):
        self.state, self.rows = SimpleNamespace(shard=None), None

    def forget(self):
        self.state.shard = None

    def __getitem__(self, index):
        state = self.state
        if state.shard != 1:
            self.rows, state.shard = [2] * 5, 1
        return self.rows[index] * self.size


def retrying(fetch):
    return lambda *arguments: fetch(*arguments)


class Decorated:
    __init__ = forget = InFile.forget
    load, __getitem__ = InFile.load, retrying(InFile.__getitem__)


class Opened:
    """The script opens it, in each attempt."""

    def __init__(self):
        self.is_open, self.files = False, {}

    def forget(self):
        if not self.is_open:
            self.files["numbers"], self.is_open = io.BytesIO(bytes([2] * 5)), True

    def __getitem__(self, index):
        return self.files["numbers"].getvalue()[index] * self.size


class InSharedMemory:
    def __init__(self):
        self.is_filled, self.samples = multiprocessing.Value("b"), multiprocessing.Array("b", 100_000)

    def forget(self):
        self.is_filled.value = False

    def __getitem__(self, index):
        if not self.is_filled.value:
            self.samples[index], self.is_filled.value = 2, True
        return self.samples[index] * self.size


@pytest.mark.parametrize(
    "kind",
    [InFile, InPlace, InRecords, ForEachEpoch, WithGenerator, WithNestedNumber, InSharedMemory, Decorated],
)
def test_a_setting_is_saved_and_what_a_fetch_has_loaded_is_not(kind):
    data, size = restored(kind, lambda data: data[4])

    assert (data[4], size < 10_000) == (10, True)


def test_a_flag_is_not_restored_without_the_files_that_it_stands_for():
    data, _ = restored(Opened, lambda _: None)

    data.forget()

    assert data[4] == 10


def test_a_length_is_not_restored_without_the_file_that_it_describes():
    class Measured:
        def __init__(self):
            self.file, self.length = io.BytesIO(b"ab"), 2

        def forget(self):
            self.file, self.length = io.BytesIO(), 0

    data, _ = restored(Measured, lambda _: None)

    assert (data.size, data.length) == (5, 2)


def test_a_new_collator_is_saved_though_it_has_the_id_of_an_object_that_has_gone():
    import torch

    from phalanx.job.adapters import attributes
    from phalanx.job.position import Position

    class Collator:
        pass

    callback = Callback(old=[Collator() for _ in range(900)])
    own = attributes.Attributes(
        torch.nn.Linear(2, 2), lambda: attributes.of_callbacks([callback]), list, Position()
    )
    ids, made = set(map(id, callback.old[::2])), []
    del callback.old[::2]  # The others keep the memory in use for objects of this size.
    while id(collator := Collator()) not in ids:
        made.append(collator)
        assert len(made) < 10_000_000
    own.begin_epoch([torch.utils.data.DataLoader(range(4), collate_fn=collator)])

    collator.rates = [0.125]

    assert any(each.get("rates") == [0.125] for each in own.capture().values())


@pytest.mark.parametrize("count", [300, 1500])
def test_an_edit_to_the_last_of_many_joined_data_sets_is_restored(count):
    import torch
    from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

    from phalanx.job.adapters import attributes
    from phalanx.job.position import Position

    class Relabelling(Callback):
        def on_epoch_end(self):
            self.data.datasets[-1].tensors[0].fill_(5)

    def begin():
        callback = Relabelling(data=ConcatDataset([TensorDataset(torch.ones(1)) for _ in range(count)]))
        own = attributes.Attributes(
            torch.nn.Linear(2, 2), lambda: attributes.of_callbacks([callback]), list, Position()
        )
        own.begin_epoch([DataLoader(callback.data)])
        return callback, own

    (old, saving), (new, restoring) = begin(), begin()
    old.on_epoch_end()

    restoring.resume(pickle.loads(pickle.dumps(saving.capture())), str, None)

    assert [int(each) for (each,) in new.data] == [1] * (count - 1) + [5]
