"""The adapter for Lightning, under either of its package names.

Lightning saves and loads its own checkpoint, in a folder of ours. By itself it would restart the loader's
epoch, forget the random state and the epoch's metrics, and skip a plateau scheduler's next update. The
adapter restores those, and then lets the loops go on as if they had never been restarted.

Everything is patched on classes, since some strategies pickle the Trainer.
"""

import contextlib
import importlib
import inspect
import os
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from .. import peers
from . import identity, patching, side_loaders, traits
from .data_source import loaders_of
from .lightning_state import LeftOutState
from .patching import NotUnderstoodError, wrap
from .run import Run, step_aside

NAME = "Lightning"
_CHECKPOINT = "state.ckpt"
_CALL = "_phalanx_call"
_HEAVY = ("state_dict", "optimizer_states")

_fits: "weakref.WeakKeyDictionary[Any, _Fit]" = weakref.WeakKeyDictionary()


def install(package: ModuleType) -> None:
    if not patching.is_wanted():
        return
    _leave_launching_to_lightning()
    identity.repeat_unseeded_choices()
    try:
        patching.require_version("Lightning", _version(package), (2, 5), below=3)
    except NotUnderstoodError as error:
        step_aside(NAME, error)
        return

    def find(module: str, name: str) -> Any:
        return getattr(importlib.import_module(f"{package.__name__}.{module}"), name)

    side_loaders.install()
    connector = find("trainer.connectors.checkpoint_connector", "_CheckpointConnector")
    fit_loop = find("loops.fit_loop", "_FitLoop")
    fetcher = find("loops.fetchers", "_PrefetchDataFetcher")
    epoch_loop = find("loops.training_epoch_loop", "_TrainingEpochLoop")
    wrap(find("trainer.connectors.accelerator_connector", "_AcceleratorConnector"), "__init__", _span_nodes)
    wrap(package.Trainer, "fit", _fit)
    wrap(package.Trainer, "_run", _run)
    wrap(connector, "_restore_modules_and_callbacks", _begin)
    wrap(connector, "resume_start", _during_fit(_Fit.load, lambda connector: connector.trainer))
    wrap(connector, "restore_optimizers", _during_fit(_Fit.load_optimizers, lambda each: each.trainer))
    strategy = find("strategies.strategy", "Strategy")
    wrap(
        strategy,
        "setup_optimizers",
        _during_fit(_Fit.make_optimizers, lambda each: each.lightning_module._trainer),
    )
    wrap(package.Trainer, "save_checkpoint", _during_fit(_Fit.note_own_save, lambda trainer: trainer))
    wrap(fit_loop, "run", _during_fit(_Fit.run_loop, lambda loop: loop.trainer))
    wrap(fit_loop, "setup_data", _during_fit(_Fit.make_loader, lambda loop: loop.trainer))
    evaluation_loop = find("loops.evaluation_loop", "_EvaluationLoop")
    wrap(evaluation_loop, "setup_data", _during_fit(_Fit.make_validation_loader, _trainer_validated_by))
    wrap(fit_loop, "on_advance_start", _during_fit(_Fit.run_epoch_hooks, lambda loop: loop.trainer))
    wrap(epoch_loop, "advance", _during_fit(_Fit.advance, lambda loop: loop.trainer))
    wrap(fetcher, "__iter__", _during_fit(_Fit.begin_epoch, _trainer_fed_by))
    wrap(fetcher, "__next__", _during_fit(_Fit.fetch, _trainer_fed_by))


def _version(package: ModuleType) -> str:
    from importlib.metadata import version  # The package sets its own only after it has imported this part.

    top = importlib.import_module(package.__name__.partition(".")[0])
    return str(getattr(top, "__version__", "") or version(top.__name__))


def _leave_launching_to_lightning() -> None:
    """If this is the only process on its node, Lightning must be free to start one for each device."""
    if patching.is_lone_process():
        for name in ("TORCHELASTIC_RUN_ID", "LOCAL_RANK"):
            os.environ.pop(name, None)


def _span_nodes(initialize: Callable[..., None], connector: Any, *arguments: Any, **keywords: Any) -> None:
    """A script that would use all of one node's devices uses all of the job's nodes."""
    nodes, gpus = int(os.environ.get("PET_NNODES", 1)), int(os.environ.get("PET_NPROC_PER_NODE", 1))
    takes_all = str(keywords.get("devices", "auto")) in ("auto", "-1", str(gpus))
    if keywords.get("num_nodes") == 1 and takes_all and patching.is_wanted():
        keywords["num_nodes"] = nodes
    initialize(connector, *arguments, **keywords)


def _during_fit(method: Callable[..., Any], trainer_of: Callable[[Any], Any]) -> Callable[..., Any]:
    """Make a wrapper that calls a method of the `_Fit` that is under way, or else the original."""

    def wrapper(original: Callable[..., Any], owner: Any, *arguments: Any, **keywords: Any) -> Any:
        trainer = trainer_of(owner)
        if trainer is not None and (fit := _fits.get(trainer)):
            return method(fit, lambda: original(owner, *arguments, **keywords), *arguments, **keywords)
        return original(owner, *arguments, **keywords)

    return wrapper


def _trainer_fed_by(fetcher: Any) -> Any:
    return next((trainer for trainer in _fits if trainer.fit_loop._data_fetcher is fetcher), None)


def _trainer_validated_by(loop: Any) -> Any:
    return loop.trainer if loop is loop.trainer.fit_loop.epoch_loop.val_loop else None


def _fit(fit: Callable[..., Any], trainer: Any, *arguments: Any, **keywords: Any) -> Any:
    """A process that is spawned cannot see the script's loops, so their description goes with the Trainer."""
    call = None
    with contextlib.suppress(Exception):
        if "Multiprocessing" in type(trainer.strategy.launcher).__name__:
            call = traits.of_call()
    with patching.overriding(trainer, **{_CALL: call}):
        return fit(trainer, *arguments, **keywords)


def _run(run: Callable[..., Any], trainer: Any, *arguments: Any, **keywords: Any) -> Any:
    try:
        return run(trainer, *arguments, **keywords)
    except Exception as error:
        if fit := _fits.get(trainer):
            fit.run.restart_if_resuming(error)
        raise
    finally:
        if fit := _fits.pop(trainer, None):
            fit.run.close()


def _begin(
    restore: Callable[..., None], connector: Any, path: Any = None, *rest: Any, **keywords: Any
) -> None:
    """Lightning calls this once its ranks have met, with the checkpoint that the script has named."""
    trainer = connector.trainer
    if trainer.state.fn == "fit" and not trainer.fast_dev_run and patching.is_wanted():
        try:
            _check(trainer, path)
            group = peers.of_torch(trainer.global_rank, trainer.world_size)
            data, call = trainer.fit_loop._data_source.instance, vars(trainer).get(_CALL)
            own = partial(traits.of, trainer.lightning_module, data, call)
            run = Run(NAME, group, _settings(trainer), _folders(trainer), own)
            fit = _Fit(trainer, run)
            named, device = Path(path).absolute() if path else None, trainer.strategy.root_device
            saved = run.find_save(
                named, trainer.lightning_module, device, is_replicated=_is_replicated(trainer)
            )
        except Exception as error:
            step_aside(NAME, error)
        else:
            _fits[trainer] = fit
            if saved:
                path = str(saved.shared / _CHECKPOINT)
                if "weights_only" in inspect.signature(restore).parameters:
                    rest, keywords = (False,), {}
    restore(connector, path, *rest, **keywords)


def _is_replicated(trainer: Any) -> bool:
    return type(trainer.strategy).__name__ in ("SingleDeviceStrategy", "DDPStrategy")


def _check(trainer: Any, named: Any) -> None:
    if any(type(each).__name__.endswith(("RateFinder", "SizeFinder")) for each in trainer.callbacks):
        raise NotUnderstoodError("it searches for a learning rate or a batch size")
    if "Async" in type(trainer.strategy.checkpoint_io).__name__:
        raise NotUnderstoodError("its checkpoints are written by an asynchronous plugin")
    if "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters:
        raise NotUnderstoodError("its training step fetches its own batches")
    if "://" in str(named):
        raise NotUnderstoodError("it resumes from a URL")


def _settings(trainer: Any) -> object:
    module = trainer.lightning_module
    hyperparameters = [*module.hparams.items(), *getattr(trainer.datamodule, "hparams", {}).items()]
    places = [trainer.default_root_dir, *(logger.save_dir for logger in trainer.loggers)]
    for callback in trainer.checkpoint_callbacks:  # The default folder gets a new number in each attempt.
        places.append(getattr(callback, "filename", None))
        if Path(getattr(callback, "dirpath", None) or "checkpoints").name != "checkpoints":
            places.append(callback.dirpath)
    return (
        type(module).__name__,
        [
            (name, identity.masked(value))
            for name, value in hyperparameters
            if isinstance(value, int | float | str)
        ],
        [name for name, _ in module.named_parameters()],
        (trainer.max_epochs, trainer.max_steps, trainer.accumulate_grad_batches, str(trainer.precision)),
        list(map(identity.masked, places)),
    )


def _folders(trainer: Any) -> list[str]:
    """Return where the outputs go. A folder that is not a local one is empty."""
    folders = [getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks]
    for logger in trainer.loggers:
        folders += [logger.log_dir, logger.save_dir]
    folders.append(trainer.default_root_dir)
    return [str(each) if each and "://" not in str(each) else "" for each in folders]


class _Fit:
    def __init__(self, trainer: Any, run: Run) -> None:
        self.run, self._trainer = run, trainer
        self._step: int | None = None  # At the last point where a save could be taken.
        self._is_busy = False  # The adapter itself is saving, or replaying the epoch.
        self._own_save: tuple[Path, int, list[float]] | None = None  # It has the step and the weights' sums.
        self._state = LeftOutState(trainer, run, is_replicated=_is_replicated(trainer))

    # Lightning's methods. Each gets the original call, and then its arguments.

    def load(self, load: Callable[[], None], *_: Any, **__: Any) -> None:
        if (saved := self.run.resuming) and saved.common:
            with patching.overriding(self._trainer.strategy, load_checkpoint=lambda *_, **__: saved.common):
                load()
        else:
            load()
        if not saved:
            return
        self._state.prepare_to_load(saved.state)
        checkpoint = self._trainer._checkpoint_connector._loaded_checkpoint
        if newer := saved.state["newer_than_checkpoint"]:
            for optimizer, groups in zip(checkpoint["optimizer_states"], newer.pop("groups"), strict=True):
                optimizer["param_groups"] = groups
            checkpoint.update(newer)
        # In another folder, ModelCheckpoint would forget which checkpoint was the best.
        for callback in self._trainer.checkpoint_callbacks:
            state = self.run.relocated(checkpoint["callbacks"].get(callback.state_key, {}))
            if state.get("dirpath"):
                checkpoint["callbacks"][callback.state_key], callback.dirpath = state, state["dirpath"]

    def note_own_save(
        self, save: Callable[[], None], filepath: Any, weights_only: Any = None, **_: Any
    ) -> None:
        if self._is_busy or "://" in str(filepath):
            save()
            return
        if _is_replicated(self._trainer):  # Lightning writes in place if TMPDIR is on another file system.
            self.run.unlink(Path(filepath))
        save()
        self.run.note_own_save(Path(filepath))
        if _is_replicated(self._trainer) and not weights_only:
            self._own_save = Path(filepath), self._trainer.global_step, self._sums()

    def run_loop(self, run_loop: Callable[[], None]) -> None:
        trainer, run = self._trainer, self.run
        if run.resuming and run.resuming.state["is_finished"]:
            self._state.restore_finished(run.resuming.state)
            run.position.restore_generators(run.resuming.state["position"])
        else:
            if run.resuming:
                self._state.restore_loader(run.resuming.state)
            run_loop()
            stoppers = trainer.early_stopping_callbacks
            has_converged = any(0 < each.stopped_epoch >= trainer.current_epoch - 1 for each in stoppers)
            if trainer.should_stop and not has_converged:
                run.stop_if_cut_short()
            self._keep_own_saves(is_saving=True)
            self._save(is_finished=True)
        run.finish(trainer.global_step)

    def load_optimizers(self, load: Callable[[], None]) -> None:
        if self.run.resuming:
            self._state.restore_groups(self.run.resuming.state)
        load()

    def make_loader(self, make_if_due: Callable[[], None]) -> None:
        loop = self._trainer.fit_loop
        is_due = loop._combined_loader is None or loop._should_reload_train_dl
        with self._state.attributes.noting_what_is_made() if is_due else contextlib.nullcontext():
            self._state.data.follow(make_if_due)

    def make_validation_loader(self, make_if_due: Callable[[], None]) -> None:
        self._state.validation.follow(make_if_due)

    def make_optimizers(self, make: Callable[[], None], *_: Any) -> None:
        with self._state.attributes.noting_what_is_made():
            make()

    def run_epoch_hooks(self, run_hooks: Callable[[], None]) -> None:
        self._state.follow_epoch_hooks(run_hooks)

    def begin_epoch(self, begin: Callable[[], Any]) -> Any:
        if not self._is_busy:
            self._state.attributes.begin_epoch(self._loaders())
        if not (self._is_busy or self.run.resuming):
            self.run.position.begin_epoch(self._loaders())
        return begin()

    def fetch(self, fetch: Callable[[], Any]) -> Any:
        if self._is_busy:
            return fetch()
        batch = self._state.attributes.caches.watch(lambda: self.run.fetch(fetch))
        self.run.begin_work()
        return batch

    def advance(self, advance: Callable[[], None], fetcher: Any) -> None:
        """Lightning calls this for each batch, when it has validated and saved after the one before."""
        trainer, run = self._trainer, self.run
        if self._step is None:
            if run.resuming:
                self._resume(run.resuming.state, fetcher)
            run.begin_training(trainer.lightning_module, trainer.global_step)
        self._state.attributes.begin_step()
        # While gradients accumulate, the step stands still.
        if trainer.global_step != self._step:
            self._step = trainer.global_step
            is_asked = run.should_save(self._step)
            # A fault must go back no further than the script's own save, even if that cannot be linked.
            is_due = is_asked or self._own_save is not None
            can_link = self._can_link()
            self._keep_own_saves(is_saving=is_due)
            run.keep_between_saves(self._step, self._capture)
            if is_due and not can_link and run.may_save_in_background:
                run.save_in_background(self._step, self._capture)
            elif is_due and self._save(is_finished=False) and is_asked:
                run.stop_if_told()
        advance()
        run.end_work(trainer.global_step)

    # Saving.

    def _keep_own_saves(self, *, is_saving: bool) -> None:
        """If a callback monitors nothing, its latest is soon replaced, and is kept only with a save."""
        wanted: list[str | None] = []
        for each in self._trainer.checkpoint_callbacks:
            if is_saving or getattr(each, "monitor", None):
                wanted += [getattr(each, name, None) for name in ("best_model_path", "last_model_path")]
            if getattr(each, "save_top_k", 0) > 0:
                wanted += each.best_k_models
        self.run.keep_own_saves(wanted, self._trainer.global_step)

    def _can_link(self) -> bool:
        """Whether the script's own latest checkpoint has the weights and the optimizer as they are now."""
        if self._own_save:
            path, *state = self._own_save
            has_changed = self.run.peers.share(state != [self._trainer.global_step, self._sums()])
            if has_changed or not self.run.can_link(path):
                self._own_save = None
        return self._own_save is not None

    def _sums(self) -> list[float]:
        tensors = self._trainer.lightning_module.state_dict().values()
        return [float(each.sum(dtype=torch.float32)) for each in tensors if isinstance(each, torch.Tensor)]

    def _save(self, *, is_finished: bool) -> bool:
        trainer = self._trainer
        own_save = self._own_save if self._can_link() else None

        def write(shared: Path) -> dict[str, Any]:
            newer = None
            if own_save:
                self.run.link(own_save[0], shared / _CHECKPOINT)
                whole = trainer._checkpoint_connector.dump_checkpoint(False)
                newer = {key: value for key, value in whole.items() if key not in _HEAVY}
                newer["groups"] = [optimizer["param_groups"] for optimizer in whole["optimizer_states"]]
            else:
                trainer.save_checkpoint(shared / _CHECKPOINT, weights_only=False)
            return {"is_finished": is_finished, "newer_than_checkpoint": newer, **self._state.capture()}

        self._is_busy, self._own_save = True, None
        try:
            return self.run.save(trainer.global_step, write, is_last=is_finished)
        finally:
            self._is_busy = False

    def _capture(self) -> tuple[Any, dict[str, Any]]:
        own = {"is_finished": False, "newer_than_checkpoint": None, **self._state.capture()}
        return self._trainer._checkpoint_connector.dump_checkpoint(False), own

    # Resuming.

    def _resume(self, saved: dict[str, Any], fetcher: Any) -> None:
        trainer = self._trainer
        loaders, count = self._loaders(), trainer.fit_loop.epoch_loop.batch_progress.current.ready
        trainer.fit_loop._restarting = trainer.fit_loop.epoch_loop.restarting = False
        self._state.attributes.begin_epoch(loaders)
        self._state.restore_in_epoch(saved)
        self._is_busy = True
        if all(hasattr(loader, "load_state_dict") for loader in loaders):  # Lightning has restored those.
            self.run.position.begin_epoch(loaders)
            self.run.position.restore_generators(saved["position"])
        else:
            self.run.resume_data(loaders, lambda: iter(fetcher).__next__, self._state.attributes)
            if fetcher.length is not None:
                fetcher.fetched = count
        self._state.restore_after_data(saved)
        self._is_busy = False

    def _loaders(self) -> list[Any]:
        return loaders_of(self._trainer.fit_loop)
