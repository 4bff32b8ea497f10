"""The adapter for Hugging Face's Trainer.

Trainer saves and loads its own checkpoint, in a folder of ours. It skips batches by itself when it resumes,
but that is not exact for a collator or a data set that draws random numbers. So the adapter feeds it the rest
of that epoch from an iterator of its own.
"""

import copy
import inspect
import math
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import files, formats, peers
from . import attributes, earlier_saves, fields, identity, layers, patching, side_loaders, traits
from .evaluation import Evaluation
from .fields import Owner
from .patching import NotUnderstoodError, overriding
from .run import Run, step_aside
from .structure import Structure
from .totals import Totals

NAME = "Trainer"
# These arguments do not change what is computed, and may differ between attempts.
_INCIDENTAL = (
    *("log", "run_name", "report_to", "hub_", "local_rank", "resume_from", "trackio", "disable_tqdm"),
    *("overwrite_output_dir", "_"),
)
_USED = (
    "get_batch_samples",
    "_save_checkpoint",
    "_get_output_dir",
    "_load_rng_state",
    "_maybe_log_save_evaluate",
    "_inner_training_loop",
)
_SAVING = (
    *("_save", "save_model", "_save_optimizer_and_scheduler"),
    *("_load_from_checkpoint", "_load_optimizer_and_scheduler"),
)


def install(module: ModuleType) -> None:
    if patching.is_wanted():
        identity.repeat_unseeded_choices()
        side_loaders.install()
        patching.wrap(module.Trainer, "train", _train)


def _train(train: Callable[..., Any], trainer: Any, *arguments: Any, **keywords: Any) -> Any:
    if not patching.is_wanted():
        return train(trainer, *arguments, **keywords)
    call = inspect.signature(train).bind(trainer, *arguments, **keywords)
    try:
        _check(trainer, call.arguments.get("trial"))
        group = peers.of_torch(trainer.args.process_index, trainer.args.world_size)
        run = Run(
            NAME,
            group,
            _settings(trainer),
            [trainer.args.output_dir],
            partial(traits.of, trainer.model, trainer.train_dataset),
        )
        named = _named_checkpoint(trainer, call.arguments.get("resume_from_checkpoint"))
        training = _Training(trainer, run)
        saved = run.find_save(
            named, trainer.model, trainer.args.device, is_replicated=_is_replicated(trainer)
        )
    except Exception as error:
        step_aside(NAME, error)
        return train(trainer, *arguments, **keywords)
    try:
        with ExitStack() as loading:
            if saved and saved.common:
                call.arguments["resume_from_checkpoint"] = loading.enter_context(
                    _loading(trainer, saved.common)
                )
            elif saved:
                call.arguments["resume_from_checkpoint"] = str(saved.shared / saved.state["folder"])
                if "model" in saved.state:
                    load = partial(_load_weights, trainer, saved.state)
                    loading.enter_context(overriding(trainer, _load_from_checkpoint=load))
            del saved  # It holds a copy of the whole state.
            return training.train(lambda: train(*call.args, **call.kwargs))
    except Exception as error:
        run.restart_if_resuming(error)
        raise
    finally:
        run.close()


def _is_replicated(trainer: Any) -> bool:
    """Whether every rank has the whole state, and Trainer saves and loads it in its usual way."""
    kind = trainer.accelerator.distributed_type.value
    is_plain = (kind == "NO" or kind.startswith("MULTI_")) and trainer.model_init is None
    is_whole = not any(hasattr(each, "device_mesh") or each.is_meta for each in trainer.model.parameters())
    is_usual = all(
        getattr(trainer, name).__module__.startswith("transformers.")
        for name in _SAVING
        if hasattr(trainer, name)
    )
    return is_plain and is_whole and is_usual


@contextmanager
def _loading(trainer: Any, common: dict[str, Any]) -> Iterator[str]:
    """Have Trainer resume from a state in memory. Only its own counters go through a file."""

    def load_optimizer(_: Any) -> None:
        for name, each in _stateful(trainer).items():
            each.load_state_dict(common.pop(name))

    with tempfile.TemporaryDirectory() as folder:
        common["counters"].save_to_json(str(Path(folder, "trainer_state.json")))
        loaders = {
            "_load_from_checkpoint": partial(_load_weights, trainer, common),
            "_load_optimizer_and_scheduler": load_optimizer,
        }
        with overriding(trainer, **loaders, _load_scaler=lambda _: None):
            yield folder


def _load_weights(trainer: Any, state: dict[str, Any], *_: Any) -> None:
    trainer.model.load_state_dict(state.pop("model"), strict=not hasattr(trainer.model, "peft_config"))


def _weights(trainer: Any) -> dict[str, Any]:
    """The frozen base of a PEFT model is left out, as the script loads it."""
    weights: dict[str, Any] = trainer.model.state_dict()
    if not hasattr(trainer.model, "peft_config"):
        return weights
    trained = {id(each) for group in trainer.optimizer.param_groups for each in group["params"]}
    frozen = {
        name
        for name, each in trainer.model.named_parameters(remove_duplicate=False)
        if not (each.requires_grad or id(each) in trained)
    }
    return {
        name: each for name, each in weights.items() if re.sub(r"\.weight\..*", ".weight", name) not in frozen
    }


def _rank_allocator(trainer: Any) -> Any:
    """AdaLoRA has one. Trainer cannot resume from its checkpoints, whose ranks are lower than the model's."""
    return getattr(trainer.model, "rankallocator", None) if _is_replicated(trainer) else None


def _own_optimizer(trainer: Any) -> Any:
    """Return the optimizer without the wrapper that Accelerate puts around it."""
    return getattr(trainer.optimizer, "optimizer", trainer.optimizer)


def _stateful(trainer: Any) -> dict[str, Any]:
    parts = {
        "optimizer": trainer.optimizer,
        "scheduler": trainer.lr_scheduler,
        "scaler": trainer.accelerator.scaler,
    }
    return {name: each for name, each in parts.items() if each is not None}


def _check(trainer: Any, trial: object) -> None:
    patching.require_version("transformers", sys.modules["transformers"].__version__, (4, 57), below=6)
    if missing := [name for name in _USED if not hasattr(trainer, name)]:
        raise NotUnderstoodError(f"this Trainer has no {missing[0]}")
    if not getattr(trainer._inner_training_loop, "__module__", "").startswith("transformers."):
        raise NotUnderstoodError(f"{type(trainer).__name__} has a training loop of its own")
    if trial is not None or trainer.args.auto_find_batch_size:
        raise NotUnderstoodError("it searches for hyperparameters or for a batch size")


def _settings(trainer: Any) -> object:
    arguments = {
        name: identity.masked(value)
        for name, value in vars(trainer.args).items()
        if isinstance(value, int | float | str) and not name.startswith(_INCIDENTAL)
    }
    shapes = [(name, tuple(each.shape)) for name, each in trainer.model.named_parameters()]
    data = trainer.train_dataset
    return sorted(arguments.items()), shapes, len(data) if hasattr(type(data), "__len__") else None


def _named_checkpoint(trainer: Any, named: Any) -> Path | None:
    """Return the checkpoint that the script asks for, unless it is a save of its own that was torn."""
    output = Path(trainer.args.output_dir).absolute()
    if named is True and output.is_dir():
        named = sys.modules["transformers.trainer_utils"].get_last_checkpoint(str(output))
    if not named or named is True:
        return None
    path = Path(named).absolute()
    if path.parent != output:
        return path
    with files.unless_gone():
        return path if formats.huggingface(path, files.names_in(path)) else None
    return None


def _libraries_names(kind: type) -> set[str]:
    """Return the attributes that the base classes of the script's own Trainer use."""
    bases = (each for each in kind.__mro__ if not traits.is_in_script(each))
    methods = (
        inspect.unwrap(each) for base in bases for each in vars(base).values() if inspect.isfunction(each)
    )
    return {name for each in methods for name in each.__code__.co_names}


class _AlreadyFinished(BaseException):
    """Leaves the training loop once the final state of a finished run has been loaded."""


class _Training:
    def __init__(self, trainer: Any, run: Run) -> None:
        self._trainer, self._run = trainer, run
        self._get_batch_samples = trainer.get_batch_samples
        self._save_checkpoint = trainer._save_checkpoint
        self._call_event = trainer.callback_handler.call_event
        self._is_training = self._has_resumed = False
        self._resumed_epoch: Iterator[Any] | None = None
        self._own_save: Path | None = None  # The script has saved here, and nothing has changed since.
        self._setting_up = ExitStack()  # It is closed when Trainer has made its optimizer and its loader.
        self._latest_save: str | None = None
        self._logs: dict[str, Any] = {}
        self._totals, self._libraries_names = Totals(trainer), _libraries_names(type(trainer))
        self._evaluation = Evaluation(trainer)
        self._allocator = _rank_allocator(trainer)
        self._structure = Structure(trainer.model, is_followed=_is_replicated(trainer))
        self._attributes = attributes.Attributes(
            trainer.model, self._owners, self._saved_elsewhere, run.position, self._counters
        )

    def train(self, train: Callable[[], Any]) -> Any:
        trainer, run = self._trainer, self._run
        try:
            with ExitStack() as patches:
                patches.enter_context(
                    overriding(
                        trainer, get_batch_samples=self._fetch_step, _save_checkpoint=self._save_scripts_own
                    )
                )
                patches.enter_context(overriding(trainer.callback_handler, call_event=self._on_event))
                patches.enter_context(self._totals.following())
                if run.resuming:
                    earlier_saves.of_trainer(run.resuming.state)
                    self._structure.hold_back_weights(run.resuming.state.get("structure"))
                    patches.enter_context(overriding(trainer, _load_rng_state=lambda checkpoint: None))
                    patches.enter_context(
                        overriding(trainer.args, ignore_data_skip=False, eval_on_start=False)
                    )
                patches.enter_context(self._setting_up).enter_context(self._attributes.noting_what_is_made())
                self._attributes.validation = self._evaluation.data_sets()
                output = train()
        except _AlreadyFinished:
            return self._skip_to_end()
        run.finish(trainer.state.global_step)
        return output

    def _on_event(self, event: str, args: Any, state: Any, control: Any, **keywords: Any) -> Any:
        run = self._run
        if event == "on_step_end":
            run.end_work(state.global_step)
        elif event == "on_log":
            self._logs = keywords["logs"]
        elif event == "on_evaluate":
            self._evaluation.note_kept_loader()
        elif event == "on_train_begin" and run.resuming:
            self._structure.note_loaded()
            # Trainer forgets a best checkpoint that is not where it was.
            best, self._latest_save = run.resuming.state.get("own_saves", (state.best_model_checkpoint, None))
            state.best_model_checkpoint, self._latest_save = map(run.relocated, (best, self._latest_save))
        elif event == "on_train_end":
            self._save_the_end()
        if event == "on_train_begin":
            self._attributes.begin_epoch([self._loader])  # No callback has changed its sampler yet.
            self._setting_up.close()
            if run.resuming:
                self._attributes.prepare_workers(run.resuming.state["attributes"], run.relocated)
        control = self._call_event(event, args, state, control, **keywords)
        if event == "on_train_begin" and run.resuming and run.resuming.state["output"]:
            raise _AlreadyFinished
        if event == "on_epoch_begin" and not run.resuming:
            self._resumed_epoch = None
            self._attributes.begin_epoch([self._loader])
            run.position.begin_epoch([self._loader])
        elif event == "on_save":
            run.note_own_save(path := Path(args.output_dir, f"checkpoint-{state.global_step}"))
            self._own_save, self._latest_save = None if args.save_only_model else path, str(path)
        elif event in ("on_step_begin", "on_evaluate"):  # An evaluation may lower the learning rate.
            self._own_save = None
        return control

    def _save_the_end(self) -> None:
        """This comes before `on_train_end`, whose callbacks a later attempt runs again on the same state."""
        trainer, step = self._trainer, self._trainer.state.global_step
        has_converged = any(
            each.early_stopping_patience_counter >= each.early_stopping_patience > 0
            for each in trainer.callback_handler.callbacks
            if traits.is_a(each, "EarlyStoppingCallback") and hasattr(each, "from_state")
        )
        if step < trainer.state.max_steps and not has_converged:
            self._run.stop_if_cut_short()
        if trainer.args.load_best_model_at_end:
            self._own_save = None
        self._run.keep_own_saves([trainer.state.best_model_checkpoint, self._latest_save], step)
        output = sys.modules["transformers.trainer_utils"].TrainOutput
        self._save(output(step, self._logs.get("train_loss", math.nan), self._logs))

    @property
    def _loader(self) -> Any:
        return self._trainer.callback_handler.train_dataloader

    def _fetch_step(self, epoch_iterator: Iterator[Any], *arguments: Any, **keywords: Any) -> Any:
        """Trainer calls this between steps, when it has logged, evaluated and saved."""
        trainer, run = self._trainer, self._run
        if not self._is_training:
            if run.resuming:
                self._resume(run.resuming.state)
            elif trainer.state.global_step:
                self._follow_own_resume()
            run.begin_training(trainer.model, trainer.state.global_step)
            self._is_training = True
        elif self._has_resumed and not run.position.fetched:
            self._set_epoch()  # Trainer cannot tell how many epochs an iterable data set has had.
        self._attributes.begin_step()
        # Trainer may ask again when the epoch's batches have run out, and that is no place to resume at.
        if run.position.fetched < self._batches_in_epoch():
            is_asked = run.should_save(trainer.state.global_step)
            # A fault must go back no further than the script's own save, even if that cannot be linked.
            is_due = is_asked or self._own_save is not None
            step, can_link = trainer.state.global_step, self._can_link()
            latest = self._latest_save if is_due else None
            run.keep_own_saves([trainer.state.best_model_checkpoint, latest], step)
            run.keep_between_saves(step, self._capture)
            if is_due and not can_link and run.may_save_in_background:
                run.save_in_background(step, self._capture)
            elif is_due and self._save(None) and is_asked:
                run.stop_if_told()
        iterator = epoch_iterator if self._resumed_epoch is None else self._resumed_epoch
        fetch = partial(run.fetch, iterator.__next__)
        batches = self._get_batch_samples(
            _Fetching(partial(self._attributes.caches.watch, fetch)), *arguments, **keywords
        )
        run.begin_work()
        return batches

    def _save_scripts_own(self, *arguments: Any, **keywords: Any) -> Any:
        trainer = self._trainer
        self._run.unlink(Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}"))
        self._run.peers.most(0)
        return self._save_checkpoint(*arguments, **keywords)

    def _batches_in_epoch(self) -> float:
        try:
            return len(self._loader)
        except TypeError:
            return math.inf

    def _follow_own_resume(self) -> None:
        """The script has resumed from a checkpoint of its own, and Trainer skips the batches before it."""
        step, arguments, position = self._trainer.state.global_step, self._trainer.args, self._run.position
        position.epoch, batches = 0, self._batches_in_epoch()
        if batches < math.inf:
            position.epoch, step = divmod(step, math.ceil(batches / arguments.gradient_accumulation_steps))
        position.fetched = 0 if arguments.ignore_data_skip else step * arguments.gradient_accumulation_steps

    def _can_link(self) -> bool:
        if self._own_save and not self._run.can_link(self._own_save):
            self._own_save = None
        return self._own_save is not None

    def _save(self, output: Any) -> bool:
        trainer, step = self._trainer, self._trainer.state.global_step
        own_save = self._own_save if self._can_link() else None
        self._own_save = None

        def write(shared: Path) -> dict[str, Any]:
            folder = shared / f"checkpoint-{step}"
            if own_save:
                self._run.link(own_save, folder)
            else:
                self._write_checkpoint(shared)
            if trainer.args.should_save:
                (folder / "trainer_state.json").unlink(missing_ok=True)
                trainer.state.save_to_json(str(folder / "trainer_state.json"))
            weights = {"model": _weights(trainer)} if self._allocator else {}
            return {"folder": folder.name, **weights, **self._own_state(output)}

        return self._run.save(step, write, is_last=output is not None)

    def _own_state(self, output: Any) -> dict[str, Any]:
        return {
            "output": output,
            "attributes": self._attributes.capture(),
            "structure": self._structure.capture(),
            "learning": [each.requires_grad for each in self._trainer.model.parameters()],
            "flos": self._trainer.current_flos,
            "totals": self._totals.state(),
            "own_saves": (self._trainer.state.best_model_checkpoint, self._latest_save),
        }

    def _capture(self) -> tuple[Any, dict[str, Any]]:
        trainer = self._trainer
        common = {name: each.state_dict() for name, each in _stateful(trainer).items()}
        return common | {"model": _weights(trainer), "counters": trainer.state}, self._own_state(None)

    def _write_checkpoint(self, shared: Path) -> None:
        trainer, state = self._trainer, self._trainer.state
        with (
            overriding(trainer, _get_output_dir=lambda trial: str(shared)),
            overriding(trainer.args, save_total_limit=None, push_to_hub=False, save_only_model=False),
            overriding(
                state,
                best_model_checkpoint=state.best_model_checkpoint,
                stateful_callbacks=copy.deepcopy(state.stateful_callbacks),
            ),
        ):
            self._save_checkpoint(trainer.model_wrapped, None)

    def _owners(self) -> dict[str, Owner]:
        """A callback of the framework's may bear on training too, as by the patience of early stopping."""
        trainer, callbacks = self._trainer, self._trainer.callback_handler.callbacks
        owners = attributes.of_callbacks(
            each for each in callbacks if not traits.is_frameworks(type(each)) or hasattr(each, "from_state")
        )
        owners |= self._evaluation.owners()
        if traits.is_in_script(type(trainer)):
            owners["trainer"] = Owner(trainer, fields.other_than(self._libraries_names))
        if self._allocator:
            owners["allocator"] = Owner(self._allocator)
        owners["args"] = Owner(trainer.args, lambda name: not name.startswith("_"))
        return owners | layers.owners(trainer.model) | attributes.of_optimizers([_own_optimizer(trainer)])

    def _counters(self) -> list[tuple[object, str]]:
        return [(self._trainer.state, "global_step"), (self._trainer.state, "epoch")]

    def _saved_elsewhere(self) -> list[Any]:
        trainer = self._trainer
        parts = [trainer.model_wrapped, trainer.train_dataset, trainer.state, trainer.control]
        return [trainer, *parts, _own_optimizer(trainer), *_stateful(trainer).values()]

    def _resume(self, saved: dict[str, Any]) -> None:
        def begin() -> Callable[[], Any]:
            self._set_epoch()
            iterator: Iterator[Any] = iter(self._loader)
            self._resumed_epoch = iterator
            return iterator.__next__

        self._restore_model(saved)
        if "totals" in saved:
            self._totals.restore(saved["totals"])
        self._trainer.current_flos = saved.get("flos", 0)
        self._run.resume_data([self._loader], begin, self._attributes)
        self._resume_attributes()
        self._has_resumed = True

    def _resume_attributes(self) -> None:
        self._run.resume_attributes(self._attributes)
        self._evaluation.make_kept_loader()

    def _set_epoch(self) -> None:
        if hasattr(self._loader, "set_epoch"):
            self._loader.set_epoch(self._run.position.epoch)

    def _restore_model(self, saved: dict[str, Any]) -> None:
        self._run.resume_structure(self._structure, is_finished=bool(saved["output"]))
        layers.set_learning(self._trainer.model, saved.get("learning", ()))
        self._attributes.restore(saved["attributes"], self._run.relocated)

    def _skip_to_end(self) -> Any:
        trainer, saved = self._trainer, self._run.resuming
        assert saved is not None
        self._restore_model(saved.state)
        self._resume_attributes()
        self._run.position.restore_generators(saved.state["position"])
        trainer.control = trainer.callback_handler.on_train_end(trainer.args, trainer.state, trainer.control)
        if hook := getattr(trainer, "neftune_hook_handle", None):
            hook.remove()
        trainer.is_in_train = False
        self._run.finish(trainer.state.global_step)
        return saved.state["output"]


class _Fetching:
    def __init__(self, fetch: Callable[[], Any]) -> None:
        self._fetch = fetch

    def __iter__(self) -> "_Fetching":
        return self

    def __next__(self) -> Any:
        return self._fetch()
