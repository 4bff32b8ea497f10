"""What tells a training run from the others of its job that have the same command line and settings.

Its turn alone would not, since a script that is restarted often skips the runs whose results are there.
"""

import ast
import contextlib
import functools
import inspect
import linecache
import os
import re
import sys
import sysconfig
import textwrap
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import torch

from . import identity
from .samples import described, sample_of, whole_of

LOOPS, ENVIRONMENT, WEIGHTS = "loop variables", "environment", "first weights"

# These variables differ between attempts by themselves.
_INCIDENTAL = re.compile(
    r"^(PHALANX|SLURM|PET|TORCH|CUDA|NCCL|OMP|PMI|WANDB|LD)|^(PYTHON)?PATH$|_ID$"
    r"|RANK|NODE|HOST|ADDR|PORT|TMP|JOB|RESUME|RESTART|TOKEN$"
)
_MAY_BE_RANDOM = re.compile(r"[0-9a-f-]{8,}|\d{4,}")
_AFTER_TRAINING = re.compile(r"(on_)?(test|predict|generate)")
_FRAMEWORKS = ("torch", "transformers", "lightning", "pytorch_lightning", "torchmetrics", "accelerate")
_LIBRARIES = ("<", os.path.dirname(os.path.dirname(__file__)), sysconfig.get_path("stdlib"))


class Traits(NamedTuple):
    digests: dict[str, str]  # They go by the names that a warning uses for them.
    dated_words: list[str]  # These arguments and variables lose a date when they are masked.
    thorough: Callable[[], dict[str, str]] = dict  # These digests are slow to make, and easily differ.


def of_call() -> Traits:
    """Describe the script's call of `train()` or `fit()`, which must be under way in this thread."""
    frames = list(_scripts_frames())
    variables = _variables()
    seed = torch.initial_seed()
    digests = _digests(
        {
            "line in the script": lambda: [_lines(each)[each.f_lineno - 1].strip() for each in frames],
            LOOPS: lambda: [*(each for frame in frames for each in _looped(frame)), *_hydras_overrides()],
            ENVIRONMENT: lambda: [_MAY_BE_RANDOM.sub("", identity.masked(each)) for each in variables],
            "seed": lambda: seed if seed < 2**32 else None,  # PyTorch's own choice is larger.
        }
    )
    words = (each.rpartition("=")[2] for each in (*identity.arguments(), *variables))
    return Traits(digests, list(filter(identity.has_time, words)))


def of(model: Any, data: Any, call: Traits | None = None) -> Traits:
    """`call` is for a process that the script's own has spawned."""
    call = call or of_call()
    digests = _digests({"model": lambda: _model(model), "data": lambda: sample_of(data)})
    thorough = {
        "data": lambda: whole_of(data),
        "model's code": lambda: _training_code(model),
        WEIGHTS: lambda: _weights(model),
    }
    return call._replace(digests=call.digests | digests, thorough=functools.cache(lambda: _digests(thorough)))


def _digests(finders: dict[str, Callable[[], object]]) -> dict[str, str]:
    """A trait that is empty, or cannot be had, has an empty digest."""
    digests = dict.fromkeys(finders, "")
    for name, find in finders.items():
        with contextlib.suppress(Exception):
            digests[name] = "" if (found := find()) in ([], None) else identity.digest(found)
    return digests


def is_scripts(path: object) -> bool:
    return isinstance(path, str) and not (path.startswith(_LIBRARIES) or "-packages/" in path)


def is_scripts_function(thing: object) -> bool:
    return type(thing) is FunctionType and is_scripts(thing.__code__.co_filename)


def is_in_script(kind: type) -> bool:
    path = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return not is_frameworks(kind) and is_scripts(path)


def is_frameworks(kind: type) -> bool:
    return package_of(kind) in _FRAMEWORKS


def package_of(kind: type) -> str:
    """A proxy's class may have something other than a string as its module."""
    return str(kind.__module__).partition(".")[0]


def is_a(thing: object, name: str) -> bool:
    """Go by the name of a class, since Lightning has two packages that define each."""
    return any(each.__name__ == name for each in type(thing).__mro__)


def _scripts_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if is_scripts(frame.f_code.co_filename):
            yield frame
        is_top = frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"
        frame = None if is_top else frame.f_back


def _lines(frame: FrameType) -> list[str]:
    return linecache.getlines(frame.f_code.co_filename)


def _looped(frame: FrameType) -> list[object]:
    """Describe the variables of the loops that the frame is in."""
    names = []
    for node in ast.walk(ast.parse("".join(_lines(frame)))):
        loops = [node] if isinstance(node, ast.For) else getattr(node, "generators", ())
        if loops and vars(node)["lineno"] <= frame.f_lineno <= vars(node)["end_lineno"]:
            names += [
                each.id for loop in loops for each in ast.walk(loop.target) if isinstance(each, ast.Name)
            ]
    if not names:
        return []
    variables = frame.f_locals
    values = [variables.get(name) for name in names]
    # Before Python 3.13 a function's are a copy, which would keep a model alive after `del`.
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(variables) is dict:
        variables.clear()
    return list(map(described, values))


def _hydras_overrides() -> list[str]:
    """The loop of a multirun is Hydra's."""
    config = getattr(sys.modules.get("hydra.core.hydra_config"), "HydraConfig", None)
    if config and config.initialized() and config.get().mode.name == "MULTIRUN":
        return list(map(identity.masked, config.get().overrides.task))
    return []


def _variables() -> list[str]:
    """Return those that the script's modules name, as they were before it could set any."""
    files = (inspect.getattr_static(each, "__file__", None) for each in list(sys.modules.values()))
    named = set()
    for path in {identity.script(), *filter(is_scripts, files)}:
        if not str(path).endswith(".so"):
            with contextlib.suppress(OSError), open(os.fsencode(str(path)), "rb") as file:
                named.update(re.findall(rb"""["'](\w+)["']""", file.read()))
    given = sorted(identity.variables().items())
    return [
        f"{name}={value}"
        for name, value in given
        if os.fsencode(name) in named and not _INCIDENTAL.search(name)
    ]


def _model(model: Any) -> str:
    numbers = {name: value for name, value in vars(model).items() if type(value) is float and name[:1] != "_"}
    return identity.masked(f"{model!r} {numbers}")


def _weights(model: Any) -> list[object]:
    """A sharded tensor is left out, since to read it takes all the ranks."""
    whole = (each for each in model.parameters() if type(each) is torch.nn.Parameter)
    return [each.detach().reshape(-1)[-4:].tolist() for each in whole]


def _training_code(model: Any) -> list[str]:
    """Describe the script's own classes in a model, but not the methods that run only after training."""
    kinds = {kind for each in model.modules() for kind in type(each).__mro__}
    return sorted(
        ast.dump(ast.parse(textwrap.dedent(inspect.getsource(method))))
        for kind in kinds
        for name, method in vars(kind).items()
        if inspect.isfunction(method)
        and is_scripts(method.__code__.co_filename)
        and not _AFTER_TRAINING.match(name)
    )
