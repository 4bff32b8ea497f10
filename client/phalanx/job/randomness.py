"""Capturing and restoring the random generators that a training step or a data loader draws from."""

import random
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

# These attributes lead from a loader to the objects that may hold a generator of their own.
_LINKS = (
    "base_dataloader",
    "batch_sampler",
    "sampler",
    "dataset",
    "collate_fn",
    "data_collator",
    "transform",
)
_OBJECTS_MAX = 64
_GLOBAL = ("random", "numpy", "torch")

# The generators go by their places in the loaders, since some are made only when the first batch is.
Generators = Mapping[str, Any]
States = dict[str, Any]


def capture(generators: Generators | None = None) -> States:
    """Return the state of the host's global generators, and of those given. It takes a few microseconds."""
    numpy, torch = sys.modules.get("numpy"), sys.modules["torch"]
    states = [random.getstate(), numpy and numpy.random.get_state(), torch.get_rng_state()]
    own = {name: state_of(each) for name, each in (generators or {}).items()}
    return dict(zip(_GLOBAL, states, strict=True)) | own


def restore(states: States | list[Any], generators: Generators | None = None) -> None:
    generators = generators or {}
    if isinstance(states, list):  # An earlier release saved them in order.
        states = dict(zip([*_GLOBAL, *generators], states, strict=False))
    random.setstate(states["random"])
    if states["numpy"]:
        import numpy

        numpy.random.set_state(states["numpy"])
    sys.modules["torch"].set_rng_state(states["torch"])
    for name in generators.keys() & states.keys():
        set_state(generators[name], states[name])


@contextmanager
def left_unchanged(generators: Generators | None = None) -> Iterator[None]:
    """Undo whatever the block draws from the global generators, and from those given."""
    host, device = capture(generators), capture_device()
    try:
        yield
    finally:
        restore(host, generators)
        restore_device(device)


def drawn_from(before: States, generators: Generators) -> States:
    """Return the earlier states of the generators that have changed since."""
    now = capture(generators).items()
    return {name: before[name] for name, each in now if name in before and not _is_same(before[name], each)}


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return all(_is_same(each, other[name]) for name, each in one.items())
    if hasattr(one, "shape"):
        return bool((one == other).all())
    if isinstance(one, tuple) and isinstance(one[0], str):  # It is NumPy's, which has an array in it.
        return all(map(_is_same, one, other))
    return bool(one == other)


def lacks_any(states: States | list[Any], generators: Generators) -> bool:
    """Whether one of the generators that were saved has not been made yet."""
    return isinstance(states, dict) and any("." in name and name not in generators for name in states)


def capture_device() -> Any:
    """Return the state of the generator on this rank's GPU, if it uses one."""
    cuda = sys.modules["torch"].cuda
    return cuda.get_rng_state() if cuda.is_initialized() else None


def restore_device(state: Any) -> None:
    if state is not None:
        sys.modules["torch"].cuda.set_rng_state(state)


def generators_of(loaders: Iterable[Any]) -> Generators:
    """Find the generators that belong to the loaders' samplers, data sets and collators."""
    found: dict[int, tuple[str, Any]] = {}
    for number, part in enumerate(parts_of(loaders)):
        for name, value in getattr(part, "__dict__", {}).items():
            if is_generator(value):
                found.setdefault(id(value), (f"{number}.{name}", value))
    return dict(found.values())


def parts_of(loaders: Iterable[Any]) -> Iterator[Any]:
    """Yield the loaders, and the samplers, data sets and collators that they are made of."""
    parts = list(loaders)
    for part in parts:
        yield part
        for link in _LINKS:
            below = getattr(part, "__dict__", {}).get(link)
            if below is not None and len(parts) < _OBJECTS_MAX and all(below is not each for each in parts):
                parts.append(below)


def is_generator(value: object) -> bool:
    kind = type(value)
    if str(kind.__module__).startswith(("numpy.random", "torch")):
        return kind.__name__ in ("Generator", "RandomState")
    return kind is random.Random


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.bit_generator.state if hasattr(generator, "bit_generator") else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)
