"""The iterators that a script draws from by hand go on after a restart from where they were."""

import csv
import functools
import itertools
import json
import random
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from unittest.mock import Mock

import pytest

from tests.frameworks.restoring import StartAgain, attempt
from tests.support.needs import need


@pytest.fixture(autouse=True)
def _torch(tmp_path, monkeypatch):
    need(find_spec("torch"), "torch is not installed")
    monkeypatch.chdir(tmp_path)
    for shard in range(3):
        lines = (json.dumps([10 * shard + each, "x" * 3000]) + "\n" for each in range(7))
        (tmp_path / f"{shard}.jsonl").write_text("".join(lines))
        (tmp_path / f"{shard}.csv").write_text("".join(f"{shard},{each}\n" for each in range(7)))


@pytest.fixture
def warnings(monkeypatch):
    from phalanx.job.adapters import attributes, iterators, script_state

    said = []
    for module in (attributes, iterators, script_state):
        monkeypatch.setattr(module, "warn", said.append)
    return said


count_load = Mock()  # A counter of the script's own would be restored.


class Noisy:
    def __len__(self):
        return 15

    def __getitem__(self, index):
        import torch

        count_load()
        return index + torch.rand(())


def loader(**settings):
    from torch.utils.data import DataLoader

    return DataLoader(Noisy(), 3, **{"shuffle": "sampler" not in settings} | settings)


def persistent(**settings):
    return loader(num_workers=1, persistent_workers=True, prefetch_factor=1, **settings)


def stream():
    from torch.utils.data import DataLoader, IterableDataset

    class Stream(IterableDataset):
        def __iter__(self):
            return (each + random.random() for each in range(11))

    return DataLoader(Stream(), 2)


def forever(batches):
    while True:
        yield from batches


def with_epochs():
    from torch.utils.data import DistributedSampler

    batches = loader(sampler=DistributedSampler(range(15), 1, 0))
    for epoch in itertools.count():
        batches.sampler.set_epoch(epoch)
        for number, batch in enumerate(batches):
            yield batch + 100 * number + 1000 * epoch


def permutations():
    import torch

    while True:
        yield from torch.randperm(15).split(3)


def shuffled(items):
    generator = random.Random(1)
    while True:
        generator.shuffle(items)
        yield from items


def lines():
    for _ in range(9):
        for shard in random.sample(range(3), 3):
            with open(f"{shard}.jsonl") as file:
                for line in file:
                    yield json.loads(line)[0]


def rows():
    for shard in itertools.cycle(range(3)):
        with open(f"{shard}.csv") as file:
            yield from csv.reader(file)


def buffered(source):
    buffer = []
    for each in source:
        buffer.append(each)
        if len(buffer) > 3:
            yield buffer.pop(random.randrange(len(buffer)))


def shards(data):
    taken = 0
    while True:
        shard = data[taken % len(data)]
        taken += 1
        yield from shard


def mixed(sources):
    while True:
        yield next(random.choice(sources))


def read_ahead():
    with ThreadPoolExecutor(1) as pool:
        for number in pool.map(abs, range(99)):
            yield 2 * number


def cycle():
    from torch.utils.data import DataLoader

    return itertools.cycle(DataLoader(range(15), 3, shuffle=True))


def sampled():
    from torch.utils.data import RandomSampler

    return iter(RandomSampler(range(5), num_samples=60))


class Drawing:
    def __init__(self, make):
        self.iterator = make()

    def draw(self):
        return next(self.iterator)


class Lazily(Drawing):
    def __init__(self, make):
        self.make, self.iterator = make, None

    def draw(self):
        if self.iterator is None:
            self.iterator = self.make()
        return next(self.iterator)


class Catching(Lazily):
    def draw(self):
        try:
            return next(self.iterator)
        except (TypeError, StopIteration):
            self.iterator = self.make()
            return next(self.iterator)


class Prepared(Catching):
    def __init__(self, make):
        self.make = make().__iter__
        self.iterator = self.make()


class OnSchedule:
    def __init__(self, make):
        self.batches, self.step = make(), 0

    def draw(self):
        if self.step % 5 == 0:
            self.batches_left = iter(self.batches)
        self.step += 1
        return next(self.batches_left)


class Switching:
    def __init__(self, make):
        self.loaders, self.step = [make(), make(sampler=[1, 2, 3] * 9)], 0
        self.iterator = forever(self.loaders[0])

    def draw(self):
        drawn, self.step = next(self.iterator), self.step + 1
        if self.step == 3:
            self.iterator = forever(self.loaders[1])
        return drawn


@functools.cache  # A restore can find only a class that is alive.
def labelled_class():
    import torch
    from torch.utils.data import Dataset

    class Labelled(Dataset):
        def __init__(self, samples):
            self.samples, self.labels = samples, torch.rand(6)

        def __len__(self):
            return 6

        def __getitem__(self, index):
            return self.samples[index], self.labels[index]

    return Labelled


class Relabelling:
    def __init__(self, make):
        self.data, self.step = Noisy(), 0
        self.batches = make()
        self.iterator = iter(self.batches)

    def draw(self):
        import torch
        from torch.utils.data import DataLoader, Subset

        if (step := self.step) % 8 == 2:
            self.batches = DataLoader(
                labelled_class()(Subset(self.data, torch.randperm(15)[:6].tolist())), 3, shuffle=True
            )
        if step % 2 == 0:
            self.iterator = iter(self.batches)
        self.step += 1
        return next(self.iterator)


class Previewing:
    """Its iterator is made anew each time, and must not be taken for the one that was saved."""

    def __init__(self, make):
        self.make, self.is_wanted = make, True

    def draw(self):
        if self.is_wanted:
            self.preview = itertools.islice(self.make(), 2)
        return next(self.preview)


class Validating:
    """It makes a pass over two like loaders in turn, and cuts one short."""

    def __init__(self, make):
        self.loaders, self.step = [make(), make()], 0

    def draw(self):
        self.step += 1
        return list(itertools.islice(self.loaders[self.step % 2], 2 if self.step % 2 else None))


class Scaling:
    def __init__(self, holder):
        self.rate, self.holder = 1.0, holder

    def __call__(self, samples):
        return [each * self.rate * self.holder.step for each in samples]


class Raising(Validating):
    """Its workers keep the rate and the step that they were forked with."""

    def __init__(self, make):
        self.loaders, self.step = [make(collate_fn=Scaling(self))] * 2, 0

    def draw(self):
        self.loaders[0].collate_fn.rate = 2.0 + self.step
        return super().draw()


class Uneven:
    """Its two loaders differ only in a rate, and one is used less often."""

    def __init__(self, make):
        self.loaders, self.step = [make(collate_fn=Scaling(self)) for _ in range(2)], 0
        self.loaders[1].collate_fn.rate = 5.0

    def draw(self):
        self.step += 1
        return list(self.loaders[self.step % 3 == 2])


@pytest.mark.parametrize(
    ("script", "make"),
    [
        (Drawing, lambda: forever(loader())),
        (Drawing, lambda: forever(loader(num_workers=1))),
        (Drawing, with_epochs),
        (Drawing, permutations),
        (Drawing, lambda: shuffled(list(range(5)))),
        (Drawing, lambda: buffered(lines())),
        (Drawing, rows),
        (Drawing, lambda: shards([[1, 2, 3], [4, 5, 6], [7, 8, 9]])),
        (Drawing, cycle),
        (Drawing, sampled),
        (Drawing, lambda: zip(forever(loader()), permutations(), strict=True)),
        (Lazily, lambda: forever(loader())),
        (Lazily, cycle),
        (Catching, lambda: iter(loader())),
        (OnSchedule, loader),
        (Switching, loader),
        (Drawing, read_ahead),
        (Drawing, lambda: (row for _ in range(9) for row in [{"number": each} for each in range(5)])),
        (Validating, persistent),
        (Raising, persistent),
        (Uneven, persistent),
        (Prepared, persistent),
        (Prepared, stream),
        (Drawing, lambda: forever(stream())),
        (Lazily, lambda: shuffled(list(range(5)))),
        (Drawing, lambda: enumerate(itertools.cycle(loader()))),
        (Relabelling, loader),
        (Drawing, lambda: itertools.cycle(loader())),
        (Drawing, lambda: mixed([forever(loader()), permutations()])),
    ],
)
def test_restarts_change_nothing_that_is_drawn(warnings, script, make):
    calm, _ = attempt(lambda: script(make), None, 24)

    drawn, saved = [], None
    for count in (3, 7, 0, 8, 6):
        more, saved = attempt(lambda: script(make), saved, count)
        drawn += more

    assert (drawn, warnings) == (calm, [])


def test_an_iterator_that_is_made_anew_each_time_is_not_moved_on(warnings):
    calm, _ = attempt(lambda: Previewing(loader), None, 4)

    first, saved = attempt(lambda: Previewing(loader), None, 2)

    assert first + attempt(lambda: Previewing(loader), saved, 2)[0] == calm


def test_the_earlier_epochs_are_not_loaded_again():
    _, saved = attempt(lambda: Drawing(with_epochs), None, 500)
    count_load.reset_mock()

    attempt(lambda: Drawing(with_epochs), saved, 0)

    assert 0 < count_load.call_count < 45


def test_an_iterator_that_shows_no_place_is_named(warnings):
    attempt(lambda: Drawing(lambda: iter(random.random, None)), None, 1)

    assert warnings == ["cannot save the iterator in Drawing.iterator, so a restart begins it again"]


def test_a_stream_that_never_comes_to_its_place_is_not_left_used_up(warnings):
    def script(size):
        return lambda: Drawing(lambda: itertools.chain(each for each in range(size)))

    _, saved = attempt(script(9), None, 5)

    with pytest.raises(StartAgain, match=r"Drawing\.iterator"):
        attempt(script(3), saved, 1)
    [(drawn, _)], _ = attempt(script(3), saved, 1, failures=["Drawing.iterator"])

    assert (drawn, len(warnings)) == ("0", 1)


def test_an_endless_stream_that_is_never_the_same_is_given_up_early(monkeypatch):
    from phalanx.job.adapters import cursors

    def stream():
        for sample in iter(lambda: random.SystemRandom().randbytes(16), None):
            count_load()
            yield sample

    monkeypatch.setattr(cursors, "time", Mock(monotonic=lambda: count_load.call_count))  # A draw is a second.
    count_load.reset_mock()
    next(iterator := stream())
    cursors.of(iterator).save(cursors.Saving(lambda _: None, 100))
    saved = cursors.of(iterator).save(cursors.Saving(lambda _: None, 5000))

    with pytest.raises(cursors.NotReachedError):
        cursors.of(stream()).bring(saved, cursors.Way(None, None).within(5000))

    assert 100 < count_load.call_count < 110
