"""Keeps a script's best checkpoint, which the next attempt may not find where the script saved it.

Trainer's `load_best_model_at_end` and Lightning's `ckpt_path="best"` read a checkpoint from earlier in the
run. A restart loses it if it was in TMPDIR or in a container's image, or if the script begins by emptying its
output folder. So each new best is linked or copied to the run's folder, and is put back on resuming.

    RUN/.best/SERIES/STEP/      a series for each callback that keeps a best
        origin.json             where it was, and what TMPDIR was then
        copy                    the file or the folder
"""

import json
import math
import os
import shutil
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import files, layout

STEPS_REMEMBERED = 4


class Best:
    def __init__(self, run_folder: Path) -> None:
        self._run_folder, self._folder = run_folder, run_folder / ".best"
        self._copied: dict[int, tuple[str, int]] = {}  # Each series was last copied from this path and time.
        # These have snapshots, or saves that are still being written.
        self.recent_steps: deque[int] = deque(maxlen=STEPS_REMEMBERED)

    def keep(self, paths: Sequence[str | None], step: int) -> None:
        """Copy those that are new. Raises OSError, once for each."""
        for series, path in enumerate(paths):
            if path and os.path.exists(path):
                version = path, os.stat(path).st_mtime_ns
                if self._copied.get(series) != version:
                    self._copied[series] = version
                    self._add(self._folder / str(series), os.path.abspath(path), step)
                    self.prune()

    def put_back(self, step: int) -> None:
        """Restore what was the best at this step, and forget what came later."""
        self.recent_steps.append(step)
        for series in (self._folder / name for name in files.names_in(self._folder)):
            for later in (each for each in _steps(series) if each > step):
                files.discard(series / str(later), through=series)
            if steps := _steps(series):
                path = _restore(series / str(steps[-1]))
                self._copied[int(series.name)] = str(path), path.stat().st_mtime_ns

    def prune(self) -> None:
        """Keep only the newest, and what a run could go on from."""
        saved = [*self.recent_steps, *(each.step for each in layout.published(self._run_folder)), math.inf]
        for series in (self._folder / name for name in files.names_in(self._folder)):
            steps = _steps(series)
            needed = {max((each for each in steps if each <= step), default=None) for step in saved}
            for name in set(files.names_in(series)) - set(map(str, needed)):
                files.delete(series / name)

    def _add(self, series: Path, path: str, step: int) -> None:
        draft = series / files.unique_name("draft")
        try:
            draft.mkdir(parents=True)
            (draft / "origin.json").write_text(json.dumps({"path": path, "tmpdir": os.environ.get("TMPDIR")}))
            _copy(Path(path), draft / "copy")
            files.discard(series / str(step), through=series)
            draft.rename(series / str(step))
        finally:
            files.delete(draft)


def relocated(value: Any, old_tmpdir: str | None) -> Any:
    """Move the paths in a value from an earlier attempt's TMPDIR to this one's."""
    if isinstance(value, dict):
        return {relocated(key, old_tmpdir): relocated(each, old_tmpdir) for key, each in value.items()}
    if isinstance(value, str) and old_tmpdir and f"{value}/".startswith(f"{old_tmpdir}/"):
        return os.environ.get("TMPDIR", old_tmpdir) + value.removeprefix(old_tmpdir)
    return value


def _restore(kept: Path) -> Path:
    """Anything older in its place is the best of an earlier run that had the same output folder."""
    origin, copy = json.loads((kept / "origin.json").read_text()), kept / "copy"
    path = Path(relocated(origin["path"], origin["tmpdir"]))
    if not path.exists() or path.stat().st_mtime < copy.stat().st_mtime:
        path.parent.mkdir(parents=True, exist_ok=True)
        _copy(copy, draft := path.with_name(files.unique_name(".best")))
        with files.unless_gone():
            path.rename(path.with_name(files.unique_name(f".replaced-{path.name}")))
        draft.rename(path)
    return path


def _steps(series: Path) -> list[int]:
    return sorted(map(int, filter(str.isdecimal, files.names_in(series))))


def _copy(source: Path, target: Path) -> None:
    if source.is_dir():
        shutil.copytree(source, target, copy_function=_link_or_copy)
    else:
        _link_or_copy(source, target)


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    """Training waits for a copy, and most of Trainer's folder is an optimizer that nothing reads again."""
    try:
        os.link(source, target)
    except OSError:
        if Path(source).stem != "optimizer":
            shutil.copy2(source, target)
