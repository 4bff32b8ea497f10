"""The moments at which Lightning's loaders were made, as they may be anew in each epoch.

A callback may raise a data module's image size, and `train_dataloader` may draw another subset. A resumed run
must make each loader in the epoch, with the values and from the random state that the interrupted one did.
"""

from collections.abc import Callable, Mapping
from itertools import compress
from typing import Any

from .. import randomness
from . import workers
from .attributes import Attributes
from .patching import overriding
from .replayed import Replayed, Values

Saved = Mapping[str, Any]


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

    def make_again(self, saved: Saved, restore_collections: Callable[[], None]) -> None:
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


class ValidationSource:
    def __init__(self, trainer: Any, attributes: Attributes) -> None:
        self._trainer, self._loop, self._attributes = (
            trainer,
            trainer.fit_loop.epoch_loop.val_loop,
            attributes,
        )
        self._making: Saved | None = None  # It describes the moment at which the loaders were made.
        self.has_training_begun = False

    def follow(self, make_if_due: Callable[[], None]) -> None:
        loop, attributes = self._loop, self._attributes
        if loop._combined_loader is not None and not loop._should_reload_val_dl:
            make_if_due()
            return
        making = {
            "variables": attributes.replayed.read(),
            "generators": randomness.capture(),
            "stage": self._trainer.state.stage.value,
            "is_early": not self.has_training_begun,
        }
        with attributes.noting_what_is_made():
            make_if_due()
            attributes.validation = loaders_of(loop)
        self._making = making if attributes.validation else None

    def state(self) -> dict[str, Any]:
        started = list(map(workers.have_started, loaders_of(self._loop)))
        return {
            "validation": (self._loop._last_val_dl_reload_epoch, started),
            "validation_made": self._making,
        }

    def make_again(self, saved: Saved) -> bool:
        """Call this before the hooks that begin training, and again after them. Return whether it made any.

        By then Lightning may have made loaders too soon, or from the values that the script began with.
        """
        if "validation_made" not in saved:  # An earlier release did not note it.
            return False
        making = saved["validation_made"]
        if bool(making and making["is_early"]) == self.has_training_begun:
            return False
        self._loop._combined_loader, self._attributes.validation = None, []
        if making:
            with (
                self._attributes.replayed.for_a_while(making["variables"]),
                randomness.left_unchanged(),
                overriding(self._trainer.state, stage=type(self._trainer.state.stage)(making["stage"])),
            ):
                randomness.restore(making["generators"])
                self._loop.setup_data()
        self._making, self._loop._last_val_dl_reload_epoch = making, saved["validation"][0]
        return bool(making)

    def start_workers(self, saved: Saved) -> None:
        """If the loaders are reloaded, only those that are there now had started their workers."""
        if self._trainer.reload_dataloaders_every_n_epochs and "validation" in saved:
            workers.expect_none()
            self._loop._last_val_dl_reload_epoch, started = saved["validation"]
            for loader in compress(loaders_of(self._loop), started):
                workers.start(loader)


def loaders_of(loop: Any) -> list[Any]:
    return [] if loop._combined_loader is None else list(loop._combined_loader.flattened)
