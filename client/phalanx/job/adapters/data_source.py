"""The moments at which Lightning's loaders were made, as they may be anew in each epoch.

A callback may raise a data module's image size, and `train_dataloader` may draw another subset. A resumed run
must make each loader in the epoch, with the values and from the random state that the interrupted one did.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import compress
from typing import Any

import torch

from .. import randomness
from . import inheritance, leaves, workers
from .patching import overriding
from .replayed import Replayed, Values
from .script_state import ScriptState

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
        with self._variables.for_a_while(variables), _sparing_buffers(self._loop.trainer.lightning_module):
            randomness.restore(generators)
            with overriding(self._loop.epoch_progress.current, processed=epoch, completed=epoch):
                self._loop.setup_data()
        self._at_making, self._set_at_first = (variables, generators), saved.get("set_at_first", {})
        self._variables.write({**self._set_at_first, **self._variables.read()})


class ValidationSource:
    def __init__(self, trainer: Any, attributes: ScriptState) -> None:
        self._trainer, self._attributes = trainer, attributes
        self._loop = trainer.fit_loop.epoch_loop.val_loop
        # These describe the moments at which the loaders were made before training, and last during it.
        self._early: Saved | None = None
        self._late: Saved | None = None
        self._may_make_early = True
        self.has_training_begun = False

    def follow(self, make_if_due: Callable[[], None]) -> None:
        loop, attributes = self._loop, self._attributes
        is_due = loop._combined_loader is None or loop._should_reload_val_dl
        if not (is_due and self._trainer.enable_validation):
            make_if_due()
        elif self.has_training_begun:
            source, is_repeated = loop._data_source, loop._combined_loader is not None
            hooks = [getattr(source.instance, source.name)] if source.is_module() else []
            inherited = inheritance.describe(attributes, hooks, is_repeated=is_repeated)
            self._late = {**self._make(make_if_due), "inherited": inherited}
        elif self._may_make_early:
            self._early = self._make(make_if_due)

    def state(self) -> dict[str, Any]:
        started = list(map(workers.have_started, loaders_of(self._loop)))
        return {
            "validation": (self._loop._last_val_dl_reload_epoch, started),
            "validation_made": (self._early, self._late),
        }

    def make_early_again(self, saved: Saved) -> None:
        """If the run made none before training, Lightning must not now, as a hook may work only once."""
        if "validation_made" in saved:  # An earlier release did not note it.
            self._early, self._may_make_early = saved["validation_made"][0], False
            if self._early:
                self._make_as(self._early, saved)

    def make_late_again(self, saved: Saved, relocated: Callable[[str], str]) -> None:
        """Call this after the hooks that begin training, and before the rest is restored."""
        self._late = saved.get("validation_made", (None, None))[1]
        if self._late:
            if inherited := self._late["inherited"]:
                inheritance.restore(self._attributes, inherited, relocated)
            # The hook may need something that has gone. Lightning then calls it when it next validates.
            with suppress(Exception):
                self._make_as(self._late, saved)

    def _make(self, make: Callable[[], None]) -> Saved:
        """Return the moment before it."""
        moment = {
            "variables": self._attributes.replayed.read(),
            "generators": randomness.capture(),
            "stage": self._trainer.state.stage.value,
            "metrics": dict(self._trainer.callback_metrics),
            "has_gradients": torch.is_grad_enabled(),
        }
        with self._attributes.noting_what_is_made():
            make()
            self._attributes.validation = loaders_of(self._loop)
        return moment

    def _make_as(self, moment: Saved, saved: Saved) -> None:
        trainer, loop = self._trainer, self._loop
        loop._combined_loader = None
        with (
            self._attributes.replayed.for_a_while(moment["variables"]),
            randomness.left_unchanged(),
            _sparing_buffers(trainer.lightning_module),
            overriding(trainer.state, stage=type(trainer.state.stage)(moment["stage"])),
            overriding(trainer._logger_connector, _callback_metrics=dict(moment["metrics"])),
            torch.set_grad_enabled(moment["has_gradients"]),
        ):
            randomness.restore(moment["generators"])
            self._make(partial(type(loop).setup_data.__wrapped__, loop))
        loop._last_val_dl_reload_epoch = saved["validation"][0]

    def start_workers(self, saved: Saved) -> None:
        """If the loaders are reloaded, only those that are there now had started their workers."""
        if self._trainer.reload_dataloaders_every_n_epochs and "validation" in saved:
            workers.expect_none()
            self._loop._last_val_dl_reload_epoch, started = saved["validation"]
            for loader in compress(loaders_of(self._loop), started):
                workers.start(loader)


def loaders_of(loop: Any) -> list[Any]:
    return [] if loop._combined_loader is None else list(loop._combined_loader.flattened)


@contextmanager
def _sparing_buffers(model: Any) -> Iterator[None]:
    """A hook may run the model, whose checkpoint already has the statistics from the first time."""
    loaded = (
        each
        for layer in model.modules()
        for name, each in layer._buffers.items()
        if name not in layer._non_persistent_buffers_set and leaves.is_tensor(each)
    )
    before = [(each, each.detach().clone()) for each in loaded]
    try:
        yield
    finally:
        for buffer, values in before:
            if buffer.shape == values.shape and not torch.equal(buffer, values):
                buffer.detach().copy_(values)
