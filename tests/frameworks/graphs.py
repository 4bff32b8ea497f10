"""Random graphs of the values that scripts keep, and random edits to them. A seed decides each."""

import collections
import dataclasses
import enum
import pickle
import random
from datetime import date
from fractions import Fraction
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy
import torch

from phalanx.job.adapters import attributes
from phalanx.job.position import Position


class Phase(enum.Enum):
    WARM, COOL = range(2)


class Meter:
    pass


class Samples(torch.utils.data.Dataset):
    pass


@dataclasses.dataclass
class Record:
    loss: float = 0.0


class History(list):
    pass


class Settings(dict):
    pass


Pair = collections.namedtuple("Pair", "first second")

LEAVES = (
    *(int, float, str, numpy.float64, numpy.int32, Fraction, range),
    lambda number: (None, numpy.mean, numpy.dtype(int))[number % 3],
    lambda number: torch.arange(1.0 + number).topk(1),
    lambda number: Phase(number % 2),
    lambda number: Path(str(number)),
    lambda number: date.fromordinal(1 + number),
    lambda number: {number, "tag"},
    lambda number: torch.full((1 + number % 2,), float(number)),
    lambda number: numpy.full(1 + number % 2, number),
    random.Random,
)
SEQUENCES = (list, list, tuple, History, collections.deque, lambda members: Pair(*[*members, 0, 0][:2]))
MAPPINGS = (dict, dict, collections.OrderedDict, Settings, partial(collections.defaultdict, list))
OBJECTS = (Meter, Record, SimpleNamespace)
NAMES = ("loss", "count", "best", "rows")


def members_of(value):
    if isinstance(value, dict):
        return sorted(value.items()) if type(value) is Settings else list(value.items())
    if isinstance(value, list | tuple | collections.deque):
        return list(enumerate(value))
    return sorted(vars(value).items()) if isinstance(value, (*OBJECTS, Samples)) else None


def is_editable(value):
    return isinstance(value, set | torch.Tensor | numpy.ndarray | random.Random) or (
        members_of(value) is not None and not isinstance(value, tuple)
    )


def editable_in(root):
    """Return them in an order that depends on the graph alone."""
    found, waiting = {}, [root]
    for value in waiting:
        if id(value) not in found:
            found[id(value)] = value
            waiting += [each for _, each in members_of(value) or ()]
    return list(filter(is_editable, found.values()))


def made(chance, shared, depth=0):
    """Return a new value, whose parts may be among the shared ones."""
    roll = chance.random()
    if shared and roll < 0.1:
        return chance.choice(shared)
    if roll < 0.4 + 0.2 * depth:
        return chance.choice(LEAVES)(chance.randrange(9))
    members = [made(chance, shared, depth + 1) for _ in range(chance.randrange(4))]
    kind = chance.choice((*SEQUENCES, *MAPPINGS, *OBJECTS))
    if kind in OBJECTS:
        vars(thing := kind()).update(zip(NAMES, members, strict=False))
        return thing
    return kind(members if kind in SEQUENCES else zip(NAMES, members, strict=False))


def edit(root, seed):
    chance = random.Random(seed)
    shared = editable_in(root)[1:]
    target, name, new = chance.choice([root, *shared]), chance.choice(NAMES), made(chance, shared)
    is_removal = chance.random() < 0.25
    if isinstance(target, torch.Tensor | numpy.ndarray):
        target += 1
    elif isinstance(target, random.Random):
        target.random()
    elif isinstance(target, set):
        target ^= {chance.randrange(9)}
    elif isinstance(target, dict):
        target.pop(name, None) if is_removal else target.update({name: new})
    elif not isinstance(target, list | collections.deque):
        vars(target).pop(name, None) if is_removal else setattr(target, name, new)
    elif target and is_removal:
        del target[chance.randrange(len(target))]
    else:
        target.insert(chance.randint(0, len(target)), new)


def drawn(value, numbers=None):
    """Two graphs are drawn alike only if they have the same values, and share the same parts."""
    numbers = {} if numbers is None else numbers
    if is_editable(value):
        if id(value) in numbers:
            return numbers[id(value)]
        numbers[id(value)] = f"#{len(numbers)}"
    if (members := members_of(value)) is not None:
        return type(value).__name__, [(name, drawn(each, numbers)) for name, each in members]
    if isinstance(value, random.Random):
        return hash(value.getstate()[1])
    return sorted(map(repr, value)) if isinstance(value, set) else repr(value)


def begin(kind, seed, edits):
    """Return a callback or a data set as a new attempt makes it, and what saves it."""
    root, model = kind(), torch.nn.Linear(1, 1)
    for number in range(edits):
        edit(root, f"{seed} {number}")
    callbacks, data = ([], [root]) if kind is Samples else ([root], [])
    own = attributes.Attributes(model, lambda: attributes.of_callbacks(callbacks), lambda: data, Position())
    own.begin_epoch(data)
    return root, own


def assert_restarts_change_nothing(kind, seed, *, first_edits=10, edits=3, restarts=3):
    root, own = begin(kind, seed, first_edits)
    for attempt in range(restarts):
        own.begin_step()
        for number in range(edits):
            edit(root, f"{seed} {attempt} {number}")
        if kind is Samples and seed % 2:
            own.begin_epoch([root])
        expected, saved = drawn(root), pickle.loads(pickle.dumps(own.capture()))
        root, own = begin(kind, seed, first_edits)
        lost = own.restore(saved, str)
        next(own.starts_for_replay(saved, str))
        own.resume(saved, str, None)
        assert (drawn(root), lost) == (expected, []), (seed, attempt)
