"""What Lightning's checkpoint leaves out of a run, other than its place in the data."""

from collections.abc import Callable
from typing import Any

import torch

from . import attributes, layers, loggers, traits
from .data_source import DataSource

_LAST_SAVE = ("_last_checkpoint_saved", "_last_global_step_saved", "_defer_save_until_validation")


class LeftOutState:
    def __init__(self, trainer: Any, relocated: Callable[[Any], Any]) -> None:
        self._trainer, self._relocated = trainer, relocated
        self.data, self._rates = DataSource(trainer), layers.LayerRates(trainer.lightning_module)
        self._made_each_epoch: set[tuple[str, str]] = set()  # These are attributes, with their owners.
        self._attributes = attributes.Attributes(
            trainer.lightning_module, self._owners, self._saved_elsewhere
        )

    def follow_epoch_hooks(self, run_hooks: Callable[[], None]) -> None:
        before = self._objects()
        run_hooks()
        self._made_each_epoch |= {key for key, each in self._objects().items() if each is not before.get(key)}

    def capture(self) -> dict[str, Any]:
        trainer, module = self._trainer, self._trainer.lightning_module
        results = trainer.fit_loop.epoch_loop._results
        is_manual = not module.automatic_optimization  # Then gradients may last beyond a step.
        return {
            "made_each_epoch": self._made_each_epoch & self._objects().keys(),
            "attributes": self._attributes.capture(),
            "last_saves": [
                {name: value for name, value in vars(each).items() if name in _LAST_SAVE}
                for each in trainer.checkpoint_callbacks
            ],
            "loggers": loggers.capture(trainer.loggers),
            "training": [each.training for each in module.modules()],
            "parameters": [
                (each.requires_grad, each.grad if is_manual else None) for each in module.parameters()
            ],
            "rates": self._rates.capture(),
            "groups": [layers.groups_of(each, module) for each in trainer.optimizers],
            "data": self.data.state(),
            "logged": {key: each.metric_state for key, each in results.items() if each.is_tensor},
            "callback_metrics": dict(trainer.callback_metrics),
            "accumulate": trainer.accumulate_grad_batches,
        }

    # A resumed run calls these in order, as Lightning gets to each part.

    def restore_groups(self, saved: dict[str, Any]) -> None:
        for optimizer, groups in zip(self._trainer.optimizers, saved.get("groups", ()), strict=False):
            layers.add_groups(optimizer, self._trainer.lightning_module, groups)

    def restore_loader(self, saved: dict[str, Any]) -> None:
        if "data" in saved:
            self.data.make_again(saved["data"])

    def restore_in_epoch(self, saved: dict[str, Any]) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        if bar := trainer.progress_bar_callback:
            bar.on_train_epoch_start(trainer, module)
        # This one would have no scheduler until the next epoch, and would save itself as not yet begun.
        for callback in trainer.callbacks:
            if traits.is_a(callback, "StochasticWeightAveraging"):
                callback.on_train_epoch_start(trainer, module)
        lost = self._restore_attributes(saved)
        if self._make_what_is_missing(saved):
            lost = self._restore_attributes(saved)
        attributes.warn_of(lost)
        self._restore_the_rest(saved)
        self._restore_logged(saved["logged"])

    def restore_finished(self, saved: dict[str, Any]) -> None:
        """A finished run needs only this."""
        attributes.warn_of(self._restore_attributes(saved))
        self._restore_the_rest(saved)

    def _make_what_is_missing(self, saved: dict[str, Any]) -> bool:
        """Run the hooks again that began the epoch by making what cannot be saved, such as a progress bar."""
        trainer, module = self._trainer, self._trainer.lightning_module
        missing = (made := saved.get("made_each_epoch", set())) - self._objects().keys()
        missing |= {("model", name) for name in saved.get("names", ()) if name not in vars(module)}
        self._made_each_epoch |= made
        labels = {label for label, _ in missing}
        for label, callback in attributes.of_callbacks(self._callbacks()).items():
            if label in labels:
                callback.thing.on_train_epoch_start(trainer, module)
        if "model" in labels:
            module.on_train_epoch_start()
        return bool(labels)

    def _restore_attributes(self, saved: dict[str, Any]) -> list[str]:
        if "attributes" in saved:
            return self._attributes.restore(saved["attributes"], self._relocated)
        # An earlier release saved each kind of owner apart. A collection of metrics repeats its members.
        by_owner = dict(zip(attributes.of_callbacks(self._callbacks()), saved["callbacks"], strict=False))
        for label, state in saved["metrics"].items():
            by_owner[f"model.{label}"] = {
                name: each for name, each in state.items() if type(each) is not dict
            }
        return self._attributes.restore(by_owner | {"model": saved["module"]}, self._relocated)

    def _restore_the_rest(self, saved: dict[str, Any]) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        for callback, last_save in zip(
            trainer.checkpoint_callbacks, saved.get("last_saves", ()), strict=False
        ):
            vars(callback).update(self._relocated(last_save))
        loggers.restore(trainer.loggers, saved.get("loggers", ()))
        for each, is_training in zip(module.modules(), saved["training"], strict=False):
            each.training = is_training
        self._rates.restore(saved.get("rates", {}))
        layers.set_learning(module, (requires_grad for requires_grad, _ in saved["parameters"]))
        for each, (_, grad) in zip(module.parameters(), saved["parameters"], strict=False):
            if grad is not None:
                each.grad = grad
        if "data" in saved:
            self.data.write(saved["data"]["now"])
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

    def _owners(self) -> dict[str, attributes.Owner]:
        module = self._trainer.lightning_module
        lightnings_own = vars(next(k for k in type(module).__mro__ if k.__name__ == "LightningModule")())
        owners = attributes.of_callbacks(self._callbacks()) | attributes.of_layers(module)
        return owners | {"model": attributes.Owner(module, lightnings_own)}

    def _objects(self) -> dict[tuple[str, str], object]:
        """Return the attributes of the module and the callbacks, other than those that are None."""
        owners = attributes.of_callbacks(self._callbacks())
        owners["model"] = attributes.Owner(self._trainer.lightning_module)
        return {
            (label, name): value
            for label, owner in owners.items()
            for name, value in vars(owner.thing).items()
            if value is not None
        }

    def _saved_elsewhere(self) -> list[Any]:
        trainer = self._trainer
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
        states = torch.utils._pytree.tree_leaves([each.state_dict() for each in self._callbacks()])
        tensors = [each for each in states if isinstance(each, torch.Tensor)]
        return [trainer, trainer.datamodule, *trainer.optimizers, *schedulers, *tensors]
