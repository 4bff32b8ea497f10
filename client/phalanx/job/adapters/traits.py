"""What tells a training run from the others of its job that have the same command line and settings.

Its turn alone would not, since a script that is restarted often skips the runs whose results are there.
Nothing here runs the script's code, or draws a random number.
"""

import ast
import contextlib
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from itertools import islice
from types import FrameType
from typing import Any

from . import identity

SAMPLES = 64  # So many items of a collection are looked at.
LEAVES_MAX = 50_000
DEPTH_MAX = 8
BYTES_MAX = 1 << 20

# These variables differ between attempts by themselves.
_INCIDENTAL = re.compile(
    r"^(PHALANX|SLURM|PET|TORCH|CUDA|NCCL|OMP|WANDB|LD)|^(PYTHON)?PATH$|_ID$"
    r"|RANK|NODE|HOST|ADDR|PORT|TMP|JOB|RESUME|RESTART|TOKEN$"
)
_ADDRESS = re.compile(r"0x[0-9a-f]+")
_OURS = os.path.dirname(os.path.dirname(__file__))


def of(model: Any, data: Any) -> dict[str, str]:
    """Return digests by the names that a warning uses for them."""
    frames = list(_scripts_frames())
    traits: dict[str, Callable[[], object]] = {
        "place in the script": lambda: [_line(each).strip() for each in frames],
        "loop variables": lambda: [
            _sketch(value, is_item=True) for each in frames for value in _looped(each)
        ],
        "environment": lambda: [(name, identity.masked(value)) for name, value in _variables(frames)],
        "model": lambda: _described(model),
        "data": lambda: [_sketch(each) for each in [data, *_attributes(data)]],
    }
    digests = dict.fromkeys(traits, "")
    for name, find in traits.items():
        with contextlib.suppress(Exception):
            digests[name] = identity.digest(find())
    return digests


def dated_words() -> list[str]:
    """Return the arguments and variables that lose a date when they are masked."""
    words = [*identity.arguments(), *(value for _, value in _variables(list(_scripts_frames())))]
    return [word.rpartition("=")[2] for word in words if identity.has_time(word)]


def _scripts_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    libraries = ("<", _OURS, sysconfig.get_path("stdlib"))
    while frame:
        path = frame.f_code.co_filename
        if not (path.startswith(libraries) or "-packages/" in path):
            yield frame
        is_top = frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"
        frame = None if is_top else frame.f_back


def _line(frame: FrameType) -> str:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno)


def _source(path: str) -> str:
    return "".join(linecache.getlines(path))


def _looped(frame: FrameType) -> Iterator[object]:
    """Give the variables of the loops that the frame is in."""
    for node in ast.walk(ast.parse(_source(frame.f_code.co_filename))):
        loops = [node] if isinstance(node, ast.For) else getattr(node, "generators", ())
        if loops and vars(node)["lineno"] <= frame.f_lineno <= vars(node)["end_lineno"]:
            names = (each for loop in loops for each in ast.walk(loop.target) if isinstance(each, ast.Name))
            yield from (frame.f_locals.get(each.id) for each in names)


def _variables(frames: list[FrameType]) -> list[tuple[str, str]]:
    """Return those that the script names, as they were before it could set any."""
    paths = {identity.script(), *(each.f_code.co_filename for each in frames)}
    named = {name for path in paths for name in re.findall(r"""["'](\w+)["']""", _source(path))}
    given = identity.variables()
    return sorted((name, given[name]) for name in named & given.keys() if not _INCIDENTAL.search(name))


def _described(model: Any) -> object:
    numbers = {name: value for name, value in vars(model).items() if type(value) is float and name[:1] != "_"}
    return identity.masked(_ADDRESS.sub("", f"{model!r} {numbers}"))


def _sketch(value: Any, *, is_item: bool = False) -> list[object]:
    return list(islice(_leaves(value, DEPTH_MAX, is_item), LEAVES_MAX))


def _leaves(value: Any, depth: int, is_item: bool) -> Iterator[object]:
    """Give a sample of the items in the collections that a value holds. Other scalars are mostly settings."""
    kind, parts = type(value), []
    if isinstance(value, str | os.PathLike):
        yield from [identity.without_scratch(str(value)[:1000])] * is_item
    elif isinstance(value, int | float):
        yield from [value] * is_item
    elif isinstance(value, dict):
        parts = list(islice(value.values(), SAMPLES))
    elif isinstance(value, list | tuple | range):
        parts, is_item = [value[each] for each in _spread(len(value))], True
    elif kind.__module__.startswith("pandas") and hasattr(kind, "iloc"):
        parts, is_item = value.iloc[_spread(len(value))].to_numpy().tolist(), True
    elif hasattr(kind, "tolist") and hasattr(kind, "shape"):
        parts, is_item = _rows(value), True
    elif kind.__module__ == "datasets.arrow_dataset":
        parts, is_item = value.select(_spread(len(value)), keep_in_memory=True).to_list(), True
    elif hasattr(kind, "__getitem__") or hasattr(kind, "__iter__"):  # It is a data set, loader or sampler.
        parts, is_item = _attributes(value), False
        yield from (_file(each) for each in parts if isinstance(each, str | os.PathLike))
    for part in parts if depth else ():
        yield from _leaves(part, depth - 1, is_item)


def _attributes(value: Any) -> list[Any]:
    return [each for name, each in getattr(value, "__dict__", {}).items() if name[:1] != "_"]


def _spread(count: int) -> list[int]:
    return list(range(0, count, -(-count // SAMPLES) or 1))


def _rows(array: Any) -> list[Any]:
    if len(array.shape) < 2:
        return array[_spread(len(array))].tolist() if array.shape else [array.tolist()]
    return [_middle(array[each]) for each in _spread(len(array))]


def _middle(array: Any) -> Any:
    """A line through an image says more than its edge does."""
    while len(array.shape) > 1 and len(array):
        array = array[len(array) // 2]
    return array


def _file(path: Any) -> object:
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return os.path.getsize(path), identity.digest(file.read(BYTES_MAX))
    return identity.masked(path) if os.sep in str(path) else None
