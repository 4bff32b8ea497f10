"""Makes a save of Accelerate's show how many ranks should write to it, which Accelerate does not record.

The first rank makes the last one's file, empty, before it writes its own. A save whose last ranks never wrote
then looks torn, and is not offered to the next attempt.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from . import patching


def install(module: ModuleType) -> None:
    def save(original: Callable[..., Any], folder: str, *arguments: Any, **keywords: Any) -> Any:
        state = module.PartialState()
        if state.process_index == 0 and state.num_processes > 1:
            with suppress(OSError):
                Path(folder, f"random_states_{state.num_processes - 1}.pkl").open("x").close()
        return original(folder, *arguments, **keywords)

    patching.wrap(module, "save_accelerator_state", save)
