"""Mends two things in Accelerate's `save_state` and `load_state` that would spoil a resume."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from . import patching

_NUMBERED = re.compile(r"checkpoint_(\d+)")


def install(module: ModuleType) -> None:
    def save(original: Callable[..., Any], folder: str, *arguments: Any, **keywords: Any) -> Any:
        _expect_last_rank(folder, module.PartialState())
        return original(folder, *arguments, **keywords)

    patching.wrap(module, "save_accelerator_state", save)
    patching.wrap(module.Accelerator, "load_state", _load_and_count_on)


def _expect_last_rank(folder: str, state: Any) -> None:
    """Make the last rank's file, empty, so that a save to which that rank never writes looks torn.

    The first rank does not, since many scripts save from it alone.
    """
    if 0 < state.process_index < state.num_processes - 1:
        with suppress(OSError):
            Path(folder, f"random_states_{state.num_processes - 1}.pkl").open("x").close()


def _load_and_count_on(load: Callable[..., Any], accelerator: Any, *arguments: Any, **keywords: Any) -> Any:
    """Automatic names would begin at 0 again, so that `total_limit` deleted the newest saves first."""
    result = load(accelerator, *arguments, **keywords)
    project = accelerator.project_configuration
    if project.automatic_checkpoint_naming and "PHALANX_RESUME_FROM" in os.environ:
        with suppress(OSError):
            names = os.listdir(os.path.join(project.project_dir, "checkpoints"))
            taken = [int(match[1]) + 1 for match in map(_NUMBERED.fullmatch, names) if match]
            project.iteration = max([project.iteration, *taken])
    return result
