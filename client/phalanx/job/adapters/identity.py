"""Telling one training run of a job from another, in a way that holds from one attempt to the next.

A job may train many times: in a loop, in stages, or in several processes. A run is known by its command line,
its settings and its traits, and `turns.py` finds its saves by those. Whatever differs between attempts by
itself, such as the time in a folder's name, is masked.
"""

import hashlib
import itertools
import os
import pickle
import re
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from .. import fence, layout, randomness
from ..environment import Environment

_TIME = re.compile(
    r"(?<!\d)(20\d\d[-_.]?[01]\d[-_.]?[0-3]\d([-_T /]*\d\d[-:_.h]?\d\d([-:_.m]?\d\d(\.\d+)?)?)?"
    r"|\d\d[-:]\d\d[-:]\d\d|[12]\d{9}(\d{3}|\.\d+)?)(?!\d)"
)
# These are the names that Python and mktemp give to folders, and the address in an object's repr.
_TEMPORARY = re.compile(r"(?<=/)tmp(\w{8}|\.\w{10})\b|\b0x[0-9a-f]{6,}")
# These could also be sizes or ranges, so they count as times only in the name of an output.
_TIME_IN_OUTPUT = re.compile(
    r"(?<!\d)(\d{4,8}[-_T]\d{4,6}|\d{10,14}|(\d\d[-_:.h]){2,}\d{2,4})(?!\d)|(?<=version_)\d+"
    r"|(\d\d-?)?(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[-_]?\d{2,4}"
)
_RANDOM_IN_OUTPUT = re.compile(r"(?=[a-f]*\d)[0-9a-f]{6,}(-[0-9a-f]{4,})*")
# These flags say where to resume or to meet, and not what to compute.
_CHANGING_FLAG = re.compile(
    r"-*\+*(resume|ckpt[-_]path|(master|main_process|rdzv|dist)[-_](addr|ip|port|url))[\w-]*"
)

_SHORT_NUMBER = 3  # So many digits are more likely a fold's number than a job's or a time.

_generators_at_import: randomness.States = {}


def own_rank() -> int:
    return int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0)


def environment() -> Environment:
    return Environment.parse(os.environ | {"RANK": "0", "WORLD_SIZE": "1"})


def masked(text: object) -> str:
    return _TIME.sub("TIME", _without_job_id(_without_scratch(str(text))))


def without_instants(text: str) -> str:
    """A bare date stays, since in data it is seldom today's."""
    return _TIME.sub(
        lambda time: time[0] if time[1].startswith("20") and not time[2] else "TIME", _without_scratch(text)
    )


def has_time(text: str) -> bool:
    return bool(_TIME.search(_without_scratch(text)))


def _without_job_id(text: str) -> str:
    """Outputs are often named after the job. A small number in a longer name is more likely a fold's."""
    for job_id in filter(None, map(os.environ.get, ("PHALANX_JOB_ID", "PHALANX_ARRAY_ID"))):
        before = r"[/_-]" if len(job_id) > _SHORT_NUMBER else r"/|(?:job|run|slurm)[_-]?"
        text = re.sub(rf"({before}){job_id}(?=[/_-]|$)", r"\1JOB", text)
    return text


def _without_scratch(text: str) -> str:
    for name in ("PHALANX_CHECKPOINT_DIR", "TMPDIR"):
        text = text.replace(os.environ.get(name) or "\0", name)
    return _TEMPORARY.sub("TEMPORARY", text)


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


@cache
def script() -> str:
    return os.path.abspath(sys.argv[0]) if sys.argv else ""


@cache
def variables() -> dict[str, str]:
    return dict(os.environ)


@cache
def arguments() -> list[str]:
    words, is_value = [], False
    for word in sys.argv[1:]:
        if _CHANGING_FLAG.fullmatch(word.partition("=")[0]):
            is_value = "=" not in word
        elif is_value and not word.startswith("-"):
            is_value = False
        else:
            words.append(word)
            is_value = False
    return words


@cache
def process() -> str:
    """Name this process by its command line and its place in the job."""
    return digest(_process())


@cache
def _process() -> tuple[object, ...]:
    place = [os.environ.get(name) for name in ("RANK", "LOCAL_RANK")]
    if place[0] is None:
        place.append(os.environ.get("NODE_RANK") or os.environ.get("SLURM_PROCID"))
    return script(), list(map(masked, arguments())), place


class Kind(NamedTuple):
    name: str  # Runs of one kind have the same command line and settings.
    family: str  # Those of one family may differ in the names of their output folders.
    outputs: str  # This stands for those names, without anything that could be a time or the job's id.


def kind(settings: tuple[object, ...], folders: Sequence[str]) -> Kind:
    paths = [each for folder in folders if folder for each in (folder, os.path.dirname(folder) or folder)]
    names = {masked(spell(each)) for each in paths for spell in (str, os.path.abspath, os.path.relpath)}
    patterns = _TIME_IN_OUTPUT, _RANDOM_IN_OUTPUT
    parts = {found[0] for each in patterns for found in each.finditer(" ".join(sorted(names)))}
    parts = {each for each in parts if len(each) > _SHORT_NUMBER}

    def without_outputs(value: object) -> object:
        if isinstance(value, list | tuple):
            return list(map(without_outputs, value))
        if not isinstance(value, str):
            return value
        flag, _, text = value.rpartition("=")
        return flag if text in names or text in parts else value

    job_id = rf"(?<!\d){os.environ['PHALANX_JOB_ID']}(?!\d)"
    outputs = [re.sub(job_id, "JOB", _TIME_IN_OUTPUT.sub("TIME", masked(each))) for each in folders]
    family = without_outputs((_process(), settings))
    return Kind(digest((process(), *settings)), digest(family), digest(outputs))


class Ledger:
    """What this attempt has completed. It is kept behind the fence, so each attempt begins with none."""

    def __init__(self) -> None:
        here = environment()
        assert here.holder is not None
        self._folder = fence.claim(here.directory, here.holder)

    def next_of(self, kind: str) -> str:
        """Return the name of the first of this kind that has not been completed."""
        names = (f"{kind}-{number}" for number in itertools.count())
        return next(name for name in names if not self.is_complete(name))

    def is_complete(self, name: str) -> bool:
        return (self._folder / f"completed-{name}").exists()

    def is_taken_up(self, name: str) -> bool:
        return (self._folder / f"taken-up-{name}").exists()

    def take_up(self, name: str) -> None:
        (self._folder / f"taken-up-{name}").touch()

    def complete(self, name: str, steps: int = 0) -> None:
        (self._folder / f"completed-{name}").touch()
        if steps:
            self._steps_file().write_text(str(steps))

    def began_at(self) -> float:
        return (self._folder.parent / "holder.json").stat().st_mtime

    def steps(self) -> int:
        """Return the steps of the runs before this one. The job's steps count on from there."""
        with suppress(FileNotFoundError, ValueError):
            return int(self._steps_file().read_text())
        return 0

    def lock(self, name: str) -> socket.socket | None:
        """Hold the name on this node until the socket is closed. Return None if another process holds it."""
        lock = socket.socket(socket.AF_UNIX)
        try:
            lock.bind(f"\0phalanx-{self._folder.name}-{name}")
        except OSError:
            lock.close()
            return None
        return lock

    def _steps_file(self) -> Path:
        return self._folder / f"steps-{os.environ.get('NODE_RANK')}-{own_rank()}"


def repeat_unseeded_choices() -> None:
    """Give the generators the state that they had at this point of the first attempt.

    Then a script that sets no seed still splits and shuffles its data as it did before its restart.
    """
    if _generators_at_import or "--multiprocessing-fork" in sys.orig_argv:
        return
    process()  # It is named now, before a launcher or the script changes the variables or the arguments.
    variables()
    _generators_at_import.update(randomness.capture())
    if not (environment().directory / layout.ADAPTERS).exists():
        return
    with suppress(OSError, EOFError, pickle.UnpicklingError):
        randomness.restore(pickle.loads(_generators_file().read_bytes()))


def keep_unseeded_choices() -> None:
    path = _generators_file()
    if _generators_at_import and not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(_generators_at_import))


@cache
def this_invocation() -> str:
    """A shell may run the same command several times."""
    return Ledger().next_of(process())


def _generators_file() -> Path:
    return environment().directory / layout.ADAPTERS / "generators" / this_invocation()
