"""Gives a resumed run the output folder that it would have had without the restart.

Trainer's `load_best_model_at_end` and Lightning's `ckpt_path="best"` read a checkpoint from earlier in the
run. A restart may not find it there. If the folder is named after the time, each attempt has a new one, and
the old one's contents are brought over. If it was in TMPDIR or in a container's image, or the script begins
by emptying it, they are gone. So the checkpoints that matter are also linked or copied to the run's folder.

    RUN/.outputs/
        STEP.json       the folders and the script's checkpoints from that step on
        NAME            a link to a checkpoint, or a copy of it
"""

import json
import math
import os
import re
import shutil
from collections import deque
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from .. import files, layout
from . import identity

STEPS_REMEMBERED = 4
_CHECKPOINT = re.compile(r"(tmp-)?checkpoint-\d+|.*\.ckpt")
# The new attempt may have written one of these before training, or been given an earlier run's.
_WEIGHTS = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".npy", ".npz", ".pkl")


class _Listing(NamedTuple):
    job_id: str
    folders: list[str]
    copies: dict[str, str]  # Each checkpoint that the script has saved has the name of our copy, or "".


class Outputs:
    def __init__(self, run_folder: Path, folders: Sequence[str]) -> None:
        """Only rank 0 calls the methods that read or write files."""
        self._run_folder, self._folder = run_folder, run_folder / ".outputs"
        self.folders = [each and os.path.abspath(each) for each in (*folders, os.environ.get("TMPDIR", ""))]
        self._copies: dict[str, str] = {}
        self._has_news = True
        self._wanted: Container[str] = ()
        # These have snapshots, or saves that are still being written.
        self.recent_steps: deque[int] = deque(maxlen=STEPS_REMEMBERED)

    def relocated(self, value: Any, old_folders: Sequence[str]) -> Any:
        """Move the paths in a value from an earlier attempt's folders to this one's."""
        if isinstance(value, dict):
            return {
                self.relocated(key, old_folders): self.relocated(each, old_folders)
                for key, each in value.items()
            }
        if isinstance(value, str) and "/" in value and "\0" not in value:
            path = os.path.abspath(value)
            for old, new in sorted(zip(old_folders, self.folders, strict=False), reverse=True):
                if old and new and f"{path}/".startswith(f"{old}/"):
                    return value if old == new else new + path.removeprefix(old)
        return value

    def note(self, checkpoint: Path) -> None:
        """The script has saved this."""
        self._copies[os.path.abspath(checkpoint)], self._has_news = "", True

    def keep(self, wanted: Sequence[str | None], step: int) -> None:
        """Link or copy those of the wanted checkpoints that are new. Raises OSError, once for each."""
        paths = {os.path.abspath(each) for each in wanted if each}
        if not self._has_news and all(each in self._wanted for each in paths):
            return
        self._has_news, self._wanted = False, paths
        known = dict.fromkeys(paths, "") | self._copies
        self._copies = {path: name for path, name in known.items() if os.path.exists(path)}
        for path in sorted(self._copies, key=os.path.islink):
            # A link such as `last.ckpt` is pointed elsewhere without a save.
            name = self._copies.get(os.path.realpath(path) if os.path.islink(path) else path)
            self._copies[path] = (name or self._add(Path(path))) if path in paths else ""
        self._write(step)
        self.prune()

    def put_back(self, step: int, began_at: float) -> None:
        """Restore the outputs as they were at this step, and forget the later listings."""
        self.recent_steps.append(step)
        for later in (each for each in self._steps() if each > step):
            (self._folder / f"{later}.json").unlink()
        if not (steps := self._steps()):
            return
        old = self._read(steps[-1])
        for path, name in old.copies.items():
            new = Path(self.relocated(path, old.folders))
            if os.path.lexists(path) and not os.path.lexists(new):
                _bring(Path(path), new, may_move=old.job_id == os.environ["PHALANX_JOB_ID"])
            if name:
                _restore(self._folder / name, new)
            self._copies[str(new)] = name

        def is_brought_apart(path: Path) -> bool:
            return bool(_CHECKPOINT.fullmatch(path.name)) or str(path) in (*self.folders, *old.folders)

        for old_folder, folder in zip(old.folders[:-1], self.folders[:-1], strict=False):
            if old_folder and folder and old_folder != folder:
                _copy_the_rest(Path(old_folder), Path(folder), began_at, is_brought_apart)
        self._write(step)

    def copy_over(self, old: Path, new: Path, began_at: float) -> None:
        """Bring what the script has written by hand to a path that the framework does not know of."""
        if str(new) not in self.folders:
            passed_over = {*self.folders, str(new)}
            _copy_the_rest(old, new, began_at, lambda path: str(path) in passed_over)

    def prune(self) -> None:
        """Keep only the newest, and what a run could go on from."""
        saved = [*self.recent_steps, *(each.step for each in layout.published(self._run_folder)), math.inf]
        steps, needed = self._steps(), set()
        for step in saved:
            if earlier := [each for each in steps if each <= step]:
                needed |= {f"{earlier[-1]}.json", *self._read(earlier[-1]).copies.values()}
        for name in set(files.names_in(self._folder)) - needed:
            _delete(self._folder / name)

    def _add(self, checkpoint: Path) -> str:
        self._folder.mkdir(exist_ok=True)
        _copy(checkpoint, self._folder / (name := files.unique_name("copy")))
        return name

    def _steps(self) -> list[int]:
        stems = (each.removesuffix(".json") for each in files.names_in(self._folder))
        return sorted(map(int, filter(str.isdecimal, stems)))

    def _read(self, step: int) -> _Listing:
        return _Listing(**json.loads((self._folder / f"{step}.json").read_text()))

    def _write(self, step: int) -> None:
        listing = _Listing(os.environ["PHALANX_JOB_ID"], self.folders, self._copies)
        self._folder.mkdir(exist_ok=True)
        files.write_synced(draft := self._folder / files.unique_name("draft"), json.dumps(listing._asdict()))
        draft.rename(self._folder / f"{step}.json")


def _bring(old: Path, new: Path, *, may_move: bool) -> None:
    """What stayed behind would escape the script's limit on its checkpoints. Another job keeps its own."""
    new.parent.mkdir(parents=True, exist_ok=True)
    if may_move:
        with suppress(OSError):
            old.rename(new)
            return
    if old.exists():
        _restore(old, new)


def _restore(copy: Path, path: Path) -> None:
    """Anything older in its place is from an earlier run that had the same output folder."""
    if not path.exists() or path.stat().st_mtime < copy.stat().st_mtime:
        path.parent.mkdir(parents=True, exist_ok=True)
        _copy(copy, draft := path.with_name(files.unique_name(".restoring")))
        if path.exists():
            path.rename(path.with_name(files.unique_name(f".replaced-{path.name}")))
        draft.rename(path)


def _copy_the_rest(old: Path, new: Path, began_at: float, is_passed_over: Callable[[Path], bool]) -> None:
    """Copy the logs and other files that the run has written. A link would let the script write over both."""
    for path in [old] if old.is_file() else _files_under(old, is_passed_over):
        target = new / path.relative_to(old)
        if path.stat().st_mtime >= began_at and (path.suffix in _WEIGHTS or not target.exists()):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, draft := target.with_name(files.unique_name(".restoring")))
            draft.rename(target)


def _files_under(folder: Path, is_passed_over: Callable[[Path], bool]) -> Iterator[Path]:
    for path in (folder / name for name in files.names_in(folder)):
        is_ours = path == identity.environment().directory
        if not (is_ours or path.is_symlink() or is_passed_over(path)):
            yield from [path] if path.is_file() else _files_under(path, is_passed_over)


def _copy(source: Path, target: Path) -> None:
    if source.is_dir():
        shutil.copytree(source, target, copy_function=_link_or_copy)
    else:
        _link_or_copy(source.resolve(), target)


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    """Training waits for a copy, and most of Trainer's folder is an optimizer that nothing reads again."""
    try:
        os.link(source, target)
    except OSError:
        if Path(source).stem != "optimizer":
            shutil.copy2(source, target)


def _delete(path: Path) -> None:
    if path.is_dir():
        files.delete(path)
    else:
        path.unlink(missing_ok=True)
