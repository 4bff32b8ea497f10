"""Persistent workers keep the data that they were forked with, and so do those of a later attempt."""

import functools
import io
import operator
import pickle
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from tests.frameworks.restoring import attempt
from tests.support.needs import need

RATES = [1]


@pytest.fixture(autouse=True)
def _torch():
    need(find_spec("torch"), "torch is not installed")
    need(find_spec("pandas"), "pandas is not installed")


@functools.cache  # A restore can find only a class that is alive.
def samples_class():
    import numpy
    import pandas
    import torch

    class Samples(torch.utils.data.Dataset):
        def __init__(self):
            RATES[:] = [1]
            self.settings, self.names = SimpleNamespace(size=1), ["first"]
            self.labels, self.large = torch.ones(4), numpy.ones(300_000)
            self.rows, self.table = [{"label": 1} for _ in range(2000)], pandas.DataFrame({"label": [1, 1]})
            self.transform = functools.partial(operator.mul, 1)
            self.shared, self.file = torch.ones(1).share_memory_(), None

        def __len__(self):
            return 4

        def __getitem__(self, index):
            parts = [self.settings, self.names, self.labels, self.large[7], self.rows[9], self.table.label[0]]
            others = [getattr(self, "added", None), self.shared, self.file and self.file.getvalue()]
            return repr([*parts, self.transform(index), RATES, *others])

    return Samples


def edit(data, number):
    data.settings.size = data.large[7] = data.rows[9]["label"] = data.table["label"] = data.added = number
    data.names.append(number)
    data.labels.mul_(number)
    data.transform = functools.partial(operator.mul, number)
    RATES.append(number)


class Validating:
    """It makes a pass in every other step, and also looks at its own copy of the data."""

    def __init__(self, edited_in):
        from torch.utils.data import DataLoader

        self.data, self.step, self.edited_in = samples_class()(), 0, edited_in
        self.loader = DataLoader(self.data, 2, num_workers=1, persistent_workers=True, collate_fn=list)

    def draw(self):
        self.step += 1
        if self.step in self.edited_in:
            edit(self.data, self.step + 1)
        return self.from_workers(), self.data[1]

    def from_workers(self):
        return None if self.step % 2 else list(self.loader)


class Drawing(Validating):
    def __init__(self, edited_in):
        super().__init__(edited_in)
        self.batches = (batch for _ in range(9) for batch in self.loader)

    def from_workers(self):
        return next(self.batches)


class Prepared(Drawing):
    """Its workers are forked before training."""

    def __init__(self, edited_in):
        super().__init__(edited_in)
        next(iter(self.loader))


class Opening(Validating):
    """It opens a file for the workers in each attempt, and tells them a number through shared memory."""

    def from_workers(self):
        self.data.file = self.data.file or io.BytesIO(b"text")
        self.data.shared.fill_(self.step)
        return super().from_workers()


@pytest.mark.parametrize(
    ("script", "edited_in"),
    [
        (Validating, [3]),
        (Validating, [4]),
        (Validating, [1, 3, 4, 6]),
        (Drawing, [1, 2, 5]),
        (Prepared, [1, 4]),
        (Opening, [1, 3]),
    ],
    ids=["before-the-restart", "after-the-restart", "before-the-fork", "drawn", "prepared", "opening"],
)
def test_edits_reach_the_workers_only_if_they_would_have_without_a_restart(script, edited_in):
    calm, _ = attempt(lambda: script(edited_in), None, 8)

    drawn, saved = [], None
    for count in (3, 2, 0, 3):
        more, saved = attempt(lambda: script(edited_in), saved, count)
        drawn += more

    assert drawn == calm


def test_an_array_that_is_too_large_to_copy_is_put_back_by_its_changed_blocks():
    import numpy

    from phalanx.job.adapters.copies import Copy
    from phalanx.job.adapters.fields import Owner

    data, copy = SimpleNamespace(labels=numpy.zeros(300 << 20, numpy.uint8)), Copy()
    copy.add([(Owner(data), ["labels"])], lambda _: False, {id(data.labels): [1]})
    data.labels[70_000] = 1

    edited = copy.write()
    assert not data.labels[70_000]
    edited.write()
    assert data.labels[70_000]


def test_a_save_does_not_repeat_what_the_workers_cannot_reach():
    import torch

    class Averaging(Validating):
        def __init__(self):
            super().__init__([])
            self.average, self.loader.collate_fn = None, self.collate

        def collate(self, samples):
            return samples[: self.step]

        def draw(self):
            self.average = torch.rand(100_000)
            return super().draw()

    _, saved = attempt(Averaging, None, 2)

    assert 400_000 < len(pickle.dumps(saved)) < 500_000
