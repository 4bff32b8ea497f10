"""Finds the complete checkpoints in a directory, whichever library wrote them.

The answer becomes the path that the next attempt resumes from, so doubt counts against a checkpoint: passing
over a good one costs some steps, and offering a torn one costs the job. `formats` judges each file or folder
by itself. This module walks the directory, and joins the parts that make up one save.
"""

import heapq
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from . import fence, files, formats, layout
from .formats import Candidate, Found

__all__ = [
    "QUICK",
    "THOROUGH",
    "Found",
    "Limits",
    "Search",
    "all_checkpoints",
    "complete_checkpoints",
    "held_below",
]

MAX_DEPTH = 4  # Lightning's default, lightning_logs/version_0/checkpoints, is three down.

_DIGITS = re.compile(r"\d+")
_LIKELY = re.compile(r"checkpoint|ckpt", re.IGNORECASE)
_MODEL_PARALLEL = re.compile(r"(mp|tp)_rank_\d+\w*")


class Limits(NamedTuple):
    """How much of a directory a search looks at. It may also hold samples, or a whole data set."""

    directories: int
    entries: int


THOROUGH = Limits(20_000, 1_000_000)  # For choosing what to resume from.
QUICK = Limits(500, 50_000)  # For the look that is taken every second.


def complete_checkpoints(directory: Path) -> list[Found]:
    """The complete checkpoints, oldest first: the last is the one to resume from.

    A missing directory has none. Any other I/O error is raised, as it says nothing about what is there.
    """
    return Search(directory).found


def all_checkpoints(directory: Path) -> list[Found]:
    """List the complete checkpoints, and after them the adapters' saves, which only an adapter can load."""
    adapters = Search(directory / layout.ADAPTERS).found
    return complete_checkpoints(directory) + [each._replace(writer="adapter") for each in adapters]


def held_below(directory: Path) -> list[Path]:
    """The folders below this one that are other jobs' checkpoint directories, such as an array's."""
    return Search(directory).held


class Search:
    """One look through a directory. Other jobs' directories below it are left out, unless `enters_held`."""

    def __init__(self, root: Path, limits: Limits = THOROUGH, *, enters_held: bool = False) -> None:
        self.held: list[Path] = []
        self.is_cut_off = False
        self._torn: list[Path] = []
        candidates = list(self._walk(root, limits, enters_held))
        candidates = _join_parts(_join_model_parallel(candidates), self._torn, root)
        if any(candidate.found.step is not None for candidate in candidates):
            # The best so far is seldom the newest, and its file is written at any time.
            candidates = [
                c for c in candidates if c.found.step is not None or "best" not in c.found.path.name
            ]
        if all(candidate.found.step is not None for candidate in candidates):
            candidates.sort(key=lambda each: (each.found.step, each.found.saved_at, each.found.path))
        else:
            candidates.sort(key=lambda each: (each.found.saved_at, each.found.step or 0, each.found.path))
        if len(candidates) > 1 and frozenset() < candidates[-1].parts < candidates[-2].parts:
            candidates.pop()  # Some of its parts have yet to be begun.
        self.found = [candidate.found for candidate in candidates]

    def _walk(self, root: Path, limits: Limits, enters_held: bool) -> Iterator[Candidate]:
        """The newest folder of each series comes before the second of any, so none hides another."""
        heap = [(0, False, 0, root)]
        directories_left, entries_left = limits
        while heap and directories_left > 0 and entries_left > 0:
            age, unlikely, depth, path = heapq.heappop(heap)
            entries = _list(path, entries_left, is_root=depth == 0)
            directories_left, entries_left = directories_left - 1, entries_left - len(entries)
            names = [entry.name for entry in entries]
            if depth and fence.PRIVATE in names and fence.last_claim(path):
                self.held.append(path)
                if not enters_held:
                    continue
            if judge := formats.judge_for(path, names, is_root=depth == 0):
                candidate = None
                with files.unless_gone():
                    candidate = judge(path, names)
                if candidate:
                    yield candidate
                else:
                    self._torn.append(path)
                continue  # The parts of a checkpoint, torn or not, can look like checkpoints themselves.
            for entry in entries:
                with files.unless_gone():
                    if (
                        entry.name.endswith(".ckpt")
                        and entry.is_file()
                        and (file := formats.lightning_file(Path(entry)))
                    ):
                        yield file
            below = [entry.name for entry in entries if depth < MAX_DEPTH and _worth_entering(entry)]
            newer = Counter[str]()
            for name in sorted(below, key=lambda name: (formats.step_in(name) or 0, name), reverse=True):
                series = _DIGITS.sub("", name)
                is_unlikely = (unlikely or depth == 0) and not _LIKELY.search(name)
                heapq.heappush(heap, (age + newer[series], is_unlikely, depth + 1, path / name))
                newer[series] += 1
        self.is_cut_off = bool(heap) or entries_left <= 0


def _list(path: Path, limit: int, *, is_root: bool) -> list[os.DirEntry[str]]:
    try:
        with files.unless_gone(), os.scandir(path) as entries:
            return list(islice(entries, limit))
    except PermissionError:
        if is_root:  # Further down it is something like lost+found.
            raise
    return []


def _worth_entering(entry: os.DirEntry[str]) -> bool:
    passed_over = ".", layout.DAMAGED_PREFIX, layout.CONTAINER_FILES
    if entry.name.startswith(passed_over) or formats.ORBAX_UNFINISHED in entry.name:
        return False
    # Only the adapter that made such a save can load it.
    return entry.name != layout.ADAPTERS and entry.is_dir(follow_symlinks=False)


def _join_model_parallel(candidates: list[Candidate]) -> list[Candidate]:
    """Each model-parallel rank writes a file of the same name in its own folder, and all must be there."""
    found = {candidate.found.path for candidate in candidates}
    joined = []
    for candidate in candidates:
        path = candidate.found.path
        if _MODEL_PARALLEL.fullmatch(path.parent.name):
            root = path.parent.parent
            parts = sorted(root / n / path.name for n in files.names_in(root) if _MODEL_PARALLEL.fullmatch(n))
            if parts[:1] != [path] or not found.issuperset(parts):
                continue
        joined.append(candidate)
    return joined


def _join_parts(candidates: list[Candidate], torn: list[Path], root: Path) -> list[Candidate]:
    """A script may save its model and optimizer apart, as `step-9/model` or as `model/step-9`."""
    joined: list[Candidate] = []
    saves: dict[tuple[Path, int], list[Candidate]] = defaultdict(list)
    for candidate in candidates:
        if candidate.found.writer == "torch-dcp" and (save := _save_of(candidate.found.path, root)):
            saves[save].append(candidate)
        else:
            joined.append(candidate)
    unfinished = {_save_of(path, root) for path in torn}
    for (folder, step), parts in saves.items():
        if (folder, step) in unfinished:
            continue
        first = min(part.found.path for part in parts)
        path = folder if len(parts) > 1 and formats.step_in(first.name) is None else first
        names = {
            f"{_DIGITS.sub('', str(part.found.path.relative_to(folder)))} {rank}"
            for part in parts
            for rank in part.parts or [""]
        }
        saved_at = max(part.found.saved_at for part in parts)
        joined.append(Candidate(Found(path, step, "torch-dcp", saved_at), frozenset(names)))
    return joined


def _save_of(part: Path, root: Path) -> tuple[Path, int] | None:
    """Return the folder that holds all the parts of a save and its step, if `part` looks like one of them."""
    if part == root:
        return None
    if (step := formats.step_in(part.name)) is None:
        step = formats.step_in(part.parent.name)
        return None if step is None else (part.parent, step)
    is_part = part.parent != root and part.parent.name.lower().startswith(("model", "optim"))
    return (part.parent.parent, step) if is_part else None
