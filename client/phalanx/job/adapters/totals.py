"""The sums behind Trainer's logged loss, `training_loss` and `train_runtime`, which it restarts at zero."""

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from .patching import overriding

_COUNTERS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")


class Totals:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._module = trainer, sys.modules["transformers.trainer"]
        self._log_and_save, self._speed_metrics = trainer._maybe_log_save_evaluate, self._module.speed_metrics
        self._unlogged: Any = 0.0  # This is Trainer's sum of the losses since it last logged.
        self._owed = 0.0  # This was that sum when the run was saved, until it has been added.
        self._earlier_s, self._began_s = 0.0, time.monotonic()

    @contextmanager
    def following(self) -> Iterator[None]:
        with (
            overriding(self._trainer, _maybe_log_save_evaluate=self._end_step),
            overriding(self._module, speed_metrics=self._speeds),
        ):
            yield

    def state(self) -> dict[str, Any]:
        return {
            "counters": {name: value for name, value in vars(self._trainer).items() if name in _COUNTERS},
            "unlogged": self._owed + float(self._unlogged),
            "runtime_s": self._earlier_s + time.monotonic() - self._began_s,
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        vars(self._trainer).update(saved["counters"])
        self._owed, self._earlier_s = saved["unlogged"], saved["runtime_s"]

    def _end_step(self, unlogged: Any, *arguments: Any, **keywords: Any) -> Any:
        """The sum is a local variable in some versions, and only this call is given it."""
        if self._owed:
            unlogged += self._owed
        self._unlogged, self._owed = unlogged, 0.0
        return self._log_and_save(unlogged, *arguments, **keywords)

    def _speeds(self, split: str, start_time: float, *arguments: Any, **keywords: Any) -> Any:
        if split == "train" and "num_steps" in keywords:
            start_time -= self._earlier_s
        return self._speed_metrics(split, start_time, *arguments, **keywords)
