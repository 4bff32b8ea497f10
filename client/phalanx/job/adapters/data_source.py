"""The moment at which Lightning's training loader was made, as it may be anew in each epoch.

A callback may raise a data module's image size, and `train_dataloader` may draw another subset. A resumed run
must make its loader in the epoch, with the values and from the random state that the interrupted one did.
"""

from collections.abc import Callable, Mapping
from itertools import compress
from typing import Any

from .. import randomness
from . import workers
from .patching import overriding
from .replayed import Replayed, Values


class DataSource:
    def __init__(self, trainer: Any, variables: Replayed) -> None:
        self._loop, self._variables = trainer.fit_loop, variables
        self._at_making = variables.read(), randomness.capture()
        self._set_at_first: Values = {}  # The hooks that begin training may need what the first making set.

    def follow(self, make_if_due: Callable[[], None]) -> None:
        before, loader = (self._variables.read(), randomness.capture()), self._loop._combined_loader
        changes = self._variables.changes()
        make_if_due()
        if loader is None:
            self._set_at_first = dict(self._variables.changes().items() - changes.items())
        if self._loop._combined_loader is not loader:
            self._at_making = before

    def state(self) -> dict[str, Any]:
        made_in = self._loop._last_train_dl_reload_epoch
        return {"at_making": self._at_making, "made_in": made_in, "set_at_first": self._set_at_first}

    def make_again(self, saved: Mapping[str, Any], restore_collections: Callable[[], None]) -> None:
        variables, generators = saved["at_making"]
        epoch = saved["made_in"]
        if epoch > 0:
            restore_collections()
        with self._variables.for_a_while(variables):
            randomness.restore(generators)
            with overriding(self._loop.epoch_progress.current, processed=epoch, completed=epoch):
                self._loop.setup_data()
        self._at_making, self._set_at_first = (variables, generators), saved.get("set_at_first", {})
        self._variables.write({**self._set_at_first, **self._variables.read()})

    def validation_state(self) -> tuple[float, list[bool]]:
        loop = self._loop.epoch_loop.val_loop
        return loop._last_val_dl_reload_epoch, list(map(workers.have_started, loaders_of(loop)))

    def restore_validation(self, saved: tuple[float, list[bool]]) -> None:
        """If the loaders are reloaded, only those that are there now had started their workers."""
        loop = self._loop.epoch_loop.val_loop
        if self._loop.trainer.reload_dataloaders_every_n_epochs:
            workers.expect_none()
            loop._last_val_dl_reload_epoch = saved[0]
            for loader in compress(loaders_of(loop), saved[1]):
                workers.start(loader)


def loaders_of(loop: Any) -> list[Any]:
    return [] if loop._combined_loader is None else list(loop._combined_loader.flattened)
