"""What Lightning's checkpoint leaves out of a run, other than its place in the data."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from . import attributes, data_owners, earlier_saves, fields, layers, loggers, traits
from .data_source import DataSource, ValidationSource
from .fields import Holds, Owner
from .run import Run
from .structure import Structure

_LAST_SAVE = ("_last_checkpoint_saved", "_last_global_step_saved", "_defer_save_until_validation")
# A callback may change these settings of the Trainer's.
_SETTINGS = (
    *("gradient_clip_val", "gradient_clip_algorithm", "limit_train_batches", "limit_val_batches"),
    *("check_val_every_n_epoch", "val_check_interval", "log_every_n_steps"),
)


class LeftOutState:
    def __init__(self, trainer: Any, run: Run, *, is_replicated: bool) -> None:
        self._trainer, self._run, self._relocated = trainer, run, run.relocated
        self._structure = Structure(trainer.lightning_module, is_followed=is_replicated)
        self._made_each_epoch: set[tuple[str, str]] = set()  # These are attributes, with their owners.
        self.attributes = attributes.Attributes(
            trainer.lightning_module, self._owners, self._saved_elsewhere, run.position, self._counters
        )
        self.data = DataSource(trainer, self.attributes.replayed)
        self.validation = ValidationSource(trainer, self.attributes)

    def follow_epoch_hooks(self, run_hooks: Callable[[], None]) -> None:
        before, self.validation.has_training_begun = self._objects(), True
        run_hooks()
        self._made_each_epoch |= {key for key, each in self._objects().items() if each is not before.get(key)}

    def capture(self) -> dict[str, Any]:
        trainer, module = self._trainer, self._trainer.lightning_module
        results = trainer.fit_loop.epoch_loop._results
        is_manual = not module.automatic_optimization  # Then gradients may last beyond a step.
        return {
            "made_each_epoch": self._made_each_epoch & self._objects().keys(),
            "attributes": self.attributes.capture(),
            "last_saves": [
                {name: value for name, value in vars(each).items() if name in _LAST_SAVE}
                for each in trainer.checkpoint_callbacks
            ],
            "loggers": loggers.capture(trainer.loggers),
            "training": [each.training for each in module.modules()],
            "parameters": [
                (each.requires_grad, each.grad if is_manual else None) for each in module.parameters()
            ],
            "structure": self._structure.capture(),
            "rewound": [weights.data_ptr() == first.data_ptr() for weights, first in self._lottery_tickets()],
            "limits": (trainer.max_epochs, trainer.max_steps),
            "groups": [layers.groups_of(each, module) for each in trainer.optimizers],
            "data": self.data.state(),
            **self.validation.state(),
            "logged": {key: each.metric_state for key, each in results.items() if each.is_tensor},
            "callback_metrics": dict(trainer.callback_metrics),
            "accumulate": trainer.accumulate_grad_batches,
        }

    # A resumed run calls these in order, as Lightning gets to each part.

    def prepare_to_load(self, saved: dict[str, Any]) -> None:
        loop = self._trainer.fit_loop
        source = "model" if loop._data_source.instance is self._trainer.lightning_module else "datamodule"
        earlier_saves.of_lightning(saved, attributes.of_callbacks(self._callbacks()), source)
        self._structure.hold_back_weights(saved.get("structure"))
        if "limits" in saved:
            loop.max_epochs, loop.epoch_loop.max_steps = saved["limits"]

    def restore_groups(self, saved: dict[str, Any]) -> None:
        for optimizer, groups in zip(self._trainer.optimizers, saved.get("groups", ()), strict=False):
            if len(groups) > len(optimizer.param_groups):
                new = self._structure.new_parameters(saved.get("structure"))
                layers.add_groups(optimizer, self._trainer.lightning_module, groups, new)

    def restore_loader(self, saved: dict[str, Any]) -> None:
        self._structure.note_loaded()
        self._make_first_loaders(saved)

    def restore_in_epoch(self, saved: dict[str, Any]) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        if bar := trainer.progress_bar_callback:
            bar.on_train_epoch_start(trainer, module)
        # This one would have no scheduler until the next epoch, and would save itself as not yet begun.
        for callback in trainer.callbacks:
            if traits.is_a(callback, "StochasticWeightAveraging"):
                callback.on_train_epoch_start(trainer, module)
        self._restore_structure(saved)
        self.validation.make_late_again(saved, self._relocated)
        self._restore_attributes(saved)
        if self._make_what_is_missing(saved):
            self._restore_attributes(saved)
        self._restore_the_rest(saved)
        self._restore_logged(saved["logged"])

    def restore_after_data(self, saved: dict[str, Any]) -> None:
        self._run.resume_attributes(self.attributes)
        self.validation.start_workers(saved)

    def restore_finished(self, saved: dict[str, Any]) -> None:
        """A finished run needs only this. A test after it may use what its loaders were made with."""
        self._structure.note_loaded()
        if any(map(data_owners.is_made_with_a_loader, saved["attributes"])):
            with suppress(Exception):  # A loader's hook may rely on a hook that runs only in training.
                self._make_first_loaders(saved)
                self.validation.make_late_again(saved, self._relocated)
        self._restore_structure(saved)
        self._restore_attributes(saved)
        self._run.resume_attributes(self.attributes)
        self._restore_the_rest(saved)

    def _make_first_loaders(self, saved: dict[str, Any]) -> None:
        self.attributes.prepare_workers(saved["attributes"], self._relocated)
        if "data" in saved:
            collections = partial(self.attributes.restore_collections, saved["attributes"], self._relocated)
            self.data.make_again(saved["data"], collections)
        self.validation.make_early_again(saved)
        self.attributes.prepare_workers(saved["attributes"], self._relocated)

    def _make_what_is_missing(self, saved: dict[str, Any]) -> bool:
        """Run the hooks again that began the epoch by making what cannot be saved, such as a progress bar."""
        trainer, module = self._trainer, self._trainer.lightning_module
        missing = (made := saved.get("made_each_epoch", set())) - self._objects().keys()
        missing |= {("model", name) for name in saved.get("names", ()) if name not in vars(module)}
        self._made_each_epoch |= made
        labels = {label for label, _ in missing}
        callbacks = attributes.of_callbacks(self._callbacks())
        is_any = not labels <= {*callbacks, "model"}  # Any hook may have made a variable.
        for label, callback in callbacks.items():
            if is_any or label in labels:
                callback.thing.on_train_epoch_start(trainer, module)
        if is_any or "model" in labels:
            module.on_train_epoch_start()
        return bool(labels)

    def _restore_structure(self, saved: dict[str, Any]) -> None:
        self._run.resume_structure(self._structure, is_finished=saved["is_finished"])
        for (weights, first), is_shared in zip(
            self._lottery_tickets(), saved.get("rewound", ()), strict=False
        ):
            if is_shared:
                first.data = weights.data

    def _lottery_tickets(self) -> Iterator[tuple[Any, Any]]:
        """Yield the weights that ModelPruning rewinds, each with its copy from before training.

        On a CPU the two share their memory after the first rewind, which makes the later ones do nothing.
        """
        for callback in self._trainer.callbacks:
            copies = callback._original_layers if traits.is_a(callback, "ModelPruning") else None
            for each in (copies or {}).values():
                for number, name in each["names"]:
                    layer = callback._parameters_to_prune[number][0]
                    yield getattr(layer, f"{name}_orig", getattr(layer, name)), getattr(each["data"], name)

    def _restore_attributes(self, saved: dict[str, Any]) -> None:
        self.attributes.restore(saved["attributes"], self._relocated)

    def _restore_the_rest(self, saved: dict[str, Any]) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        for callback, last_save in zip(
            trainer.checkpoint_callbacks, saved.get("last_saves", ()), strict=False
        ):
            vars(callback).update(self._relocated(last_save))
        loggers.restore(trainer.loggers, saved.get("loggers", ()))
        for each, is_training in zip(module.modules(), saved["training"], strict=False):
            each.training = is_training
        layers.set_learning(module, (requires_grad for requires_grad, _ in saved["parameters"]))
        for each, (_, grad) in zip(module.parameters(), saved["parameters"], strict=False):
            if grad is not None:
                each.grad = grad
        trainer._logger_connector._callback_metrics.update(saved["callback_metrics"])
        trainer.accumulate_grad_batches = saved["accumulate"]

    def _restore_logged(self, logged: dict[str, Any]) -> None:
        """The sums behind `self.log(on_epoch=True)` can be restored only once the script logs them again."""
        results = self._trainer.fit_loop.epoch_loop._results

        def update_metrics(key: str, *arguments: Any) -> None:
            vars(results[key]).update(logged.pop(key, {}))
            type(results).update_metrics(results, key, *arguments)
            if not logged:
                vars(results).pop("update_metrics", None)

        if logged:
            results.update_metrics = update_metrics

    def _callbacks(self) -> list[Any]:
        return [each for each in self._trainer.callbacks if not traits.is_frameworks(type(each))]

    def _owners(self) -> dict[str, Owner]:
        trainer, module = self._trainer, self._trainer.lightning_module
        owners = attributes.of_callbacks(self._callbacks()) | layers.owners(module)
        owners["model"] = Owner(module, _not_lightnings(module, "LightningModule"))
        owners["trainer"] = Owner(trainer, _SETTINGS.__contains__)
        if (data := trainer.datamodule) is not None:
            owners["datamodule"] = Owner(data, _not_lightnings(data, "LightningDataModule"), Holds.VARIABLES)
        return owners | attributes.of_optimizers(trainer.optimizers)

    def _objects(self) -> dict[tuple[str, str], object]:
        """Return the attributes and variables that are neither a layer's nor None."""
        return {
            (label, name): value
            for label, owner in self.attributes.owners().items()
            if owner.holds is not Holds.DATA and not label.startswith(("model.", "hooks"))
            for name, value in owner.kept().items()
            if value is not None
        }

    def _counters(self) -> list[tuple[object, str]]:
        """These are behind `current_epoch` and `global_step`."""
        loop = self._trainer.fit_loop
        return [
            (loop.epoch_progress.current, "processed"),
            (loop.epoch_progress.current, "completed"),
            (loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total, "completed"),
            (loop.epoch_loop.manual_optimization.optim_step_progress.total, "completed"),
        ]

    def _saved_elsewhere(self) -> list[Any]:
        trainer = self._trainer
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
        states = torch.utils._pytree.tree_leaves([each.state_dict() for each in self._callbacks()])
        tensors = [each for each in states if isinstance(each, torch.Tensor)]
        return [trainer, trainer.datamodule, *trainer.optimizers, *schedulers, *tensors]


def _not_lightnings(thing: object, base: str) -> Callable[[str], bool]:
    return fields.other_than(vars(next(each for each in type(thing).__mro__ if each.__name__ == base)()))
