"""Data that draws random numbers in many ways, and a loop that stops and resumes a loader of it."""

import multiprocessing
import pickle
import random

import numpy
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from phalanx.job.position import Match, Position

BATCHES, EPOCHS = 20, 2
loads = multiprocessing.Value("i")
GENERATOR = random.Random(0)


class Augmented:
    def __init__(self, transform):
        self.transform, self.length = transform, 0

    def __len__(self):
        return 2 * BATCHES

    def __getitem__(self, index):
        with loads.get_lock():
            loads.value += 1
        return index, float(self.transform()) + self.length


def always():
    return random.random() + numpy.random.random() + torch.rand(())


def rarely():
    return random.random() < 0.05


class Nested:
    def __init__(self):
        self.steps = [{"rng": numpy.random.default_rng(0)}]

    def __call__(self):
        return self.steps[0]["rng"].random() + GENERATOR.random()


def enclosed():
    generator = random.Random(0)
    return lambda: generator.random() > 0.95


class Counting:
    """It picks a new size at every seventh sample."""

    count = size = 0

    def __call__(self):
        self.count += 1
        self.size = self.size if self.count % 7 else random.random()
        return self.size + random.random()


class MadeLate:
    rng = None

    def __call__(self):
        self.rng = self.rng or random.Random(0)
        return self.rng.random() > 0.95


class Stream(IterableDataset):
    epoch = 0

    def __iter__(self):
        for index in range(get_worker_info().id, 2 * BATCHES, 2):
            yield index, random.random() + self.epoch
        self.epoch += 1


class Lazy:
    """It shuffles so many samples when it gets to them, with a generator that training draws from too."""

    def __init__(self, chunk):
        self.chunk = chunk

    def __iter__(self):
        for _ in range(0, 2 * BATCHES, self.chunk):
            yield from random.choices(range(2 * BATCHES), k=self.chunk)


def loader(data, **settings):
    is_shuffled = not ("sampler" in settings or isinstance(data, Stream))
    workers = {"num_workers": 2, "multiprocessing_context": "fork"} if settings.get("num_workers", 2) else {}
    return DataLoader(data, 2, is_shuffled, **workers | settings)


def train(make, saved=None, *, limit=BATCHES, epochs=EPOCHS, expected=Match.EXACT):
    """Return each step's batch, and the saves before the steps."""
    for seed in (random.seed, numpy.random.seed, torch.manual_seed):
        seed(0)
    batches, position, taken, saves, iterators = make(), Position(), [], [], []

    def begin():
        iterators[:] = [iter(batches)]
        return iterators[0].__next__

    if saved:
        batches.dataset.length, loads.value = saved["epoch"], 0
        assert position.resume(saved, [batches], begin, lambda match: match) is expected
        taken.append(loads.value)
    while True:
        while iterators and position.fetched < limit:
            saves.append(pickle.loads(pickle.dumps(position.state())))
            taken.append([each.tolist() for each in position.fetch(iterators[0].__next__)])
            random.random(), numpy.random.random(), torch.rand(())
        if position.epoch == epochs - 1:
            return taken, saves
        batches.dataset.length = position.epoch + 1
        position.begin_epoch([batches])
        begin()


def assert_stops_change_nothing(make, *stops, **length):
    """Each attempt goes on from a save of the one before. Return the samples that each replay has loaded."""
    (calm, saves), begun, reloaded = train(make, **length), 0, []
    for stop in stops:
        (count, *rest), saves = train(make, saves[stop - begun], **length)
        assert rest == calm[stop:], stop
        begun = stop
        reloaded.append(count)
    return reloaded
