"""Saving and resuming a hand-written PyTorch loop.

    from phalanx.job.torch import keep

    state = keep(model=model, optimizer=optimizer, loader=loader)
    for step in range(state.step + 1, steps + 1):
        train(step)
        if state.end_step(step):
            break
    else:
        state.finish()

State that is sharded, as under FSDP2, goes through torch.distributed.checkpoint, and so loads on any number
of ranks. Under DistributedDataParallel only rank 0 writes the model and the optimizer. Between saves, the
state goes into snapshots in memory.
"""

import operator
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from . import api, layout, packing, peers, randomness
from .environment import Environment
from .position import Match, Position
from .resuming import Checkpoint
from .snapshots import Order, Snapshots

__all__ = ["State", "keep"]

SAVES_KEPT = 3
_OWN, _COMMON = "state.pt", "common.pt"

_trained: "list[weakref.ref[Any]]" = []  # A model is known by its first parameter, whatever wraps it.


def keep(
    *, model: Any, optimizer: Any = None, scheduler: Any = None, loader: Any = None, **others: Any
) -> "State":
    """Restore these objects from the newest checkpoint, if there is one, and keep them from now on.

    Call this on every rank, after wrapping the model and before iterating over the loader. `others` are any
    further objects with `state_dict` and `load_state_dict`, such as a GradScaler. The random state is kept
    too.
    """
    others = {name: each for name, each in (others | {"scheduler": scheduler}).items() if each is not None}
    for name, each in others.items():
        if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
            raise TypeError(f"keep cannot save {name}, which lacks state_dict or load_state_dict.")
    if loader is not None and not hasattr(loader, "__dict__"):
        raise TypeError(f"keep needs the DataLoader itself as its loader, and not a {type(loader).__name__}.")
    if optimizer is not None:
        _trained.append(weakref.ref(next(model.parameters(), model)))
        if _trained[0]() is not _trained[-1]():
            raise RuntimeError(
                "keep has looked after another model in this process, and would load its weights into this "
                "one. Train each model in a job of its own, as with --array."
            )
    return State(model, optimizer, loader, others)


class State:
    def __init__(self, model: Any, optimizer: Any, loader: Any, others: dict[str, Any]) -> None:
        self.step = 0  # The last step that is done.
        self._model, self._optimizer, self._others = model, optimizer, others
        self._saved_step: int | None = None
        self._data = _Data(loader)
        self._is_sharded = any(hasattr(each, "device_mesh") for each in model.parameters()) or any(
            type(each).__name__ == "FullyShardedDataParallel" for each in model.modules()
        )
        self._is_replicated = isinstance(
            getattr(model, "_orig_mod", model), torch.nn.parallel.DistributedDataParallel
        )
        process = api.this_process()
        self._peers = _peers(process.environment)
        self._snapshots = self._start_snapshots(process)
        checkpoint = process.latest()
        self._saved_step = checkpoint.step if checkpoint else None
        if self._restore_snapshot(newer_than=self._saved_step or 0):
            process.reporter.send("resumed", self.step, memory=1)
        else:
            if checkpoint:
                self._restore(checkpoint)
                self.step = checkpoint.step
            process.reporter.send("resumed", self.step)
        if process.environment.holder:
            process.agreement.listen()

    @property
    def epoch(self) -> int:
        """The epoch that the loader goes on with, counted from 0, as in `range(state.epoch, epochs)`."""
        return self._data.epoch()

    def end_step(self, step: int, *, compute_s: float | None = None) -> bool:
        """Report the step, and save if it is time to. Returns True if the script must now exit."""
        self.step = operator.index(step)
        api.report_step(step, compute_s=compute_s, input_s=self._data.take_wait_s())
        if api.should_save(step):
            self._save()
        elif self._snapshots and (order := api.this_process().agreement.snapshot_order):
            self._snapshots.obey(Order(*order), self.step, self._pack)
        return api.should_stop()

    def finish(self) -> None:
        """Save the final state, and say that the job's work is complete."""
        if self._saved_step != self.step:
            self._save()
        api.finished()
        if self._snapshots:
            self._snapshots.close()
        if group := vars(self).pop("_group", None):  # Its threads could abort an interpreter that is exiting.
            dist.destroy_process_group(group)

    def _start_snapshots(self, process: api.Process) -> Snapshots | None:
        if not process.environment.holder:
            return None
        if self._peers is None or any(
            type(each).__name__ == "FullyShardedDataParallel" for each in self._model.modules()
        ):
            process.reporter.say("snapshots", "none, as they need torch.distributed, with DDP or FSDP2")
            return None
        snapshots = Snapshots(process.environment, self._peers, process.reporter)
        process.agreement.decide_snapshot = snapshots.decide
        return snapshots

    def _pack(self) -> packing.Packed:
        assert self._peers is not None
        common, own = self._common_state(), self._own_state()
        is_alike = self._is_replicated and not self._is_sharded
        state = packing.State(common, own) if is_alike else packing.State(None, own | {"common": common})
        return packing.Packed(state, self._peers, packing.buffers_of(self._model) if is_alike else ())

    def _restore_snapshot(self, newer_than: int) -> bool:
        if not (self._snapshots and self._peers and (found := self._snapshots.restore(newer_than))):
            return False
        common, own = packing.unpack(found[1], self._peers, packing.device_of(self._model))
        common = common or own["common"]
        if self._is_sharded:
            self._load_shards(_into_shards(self._common_state(), common))
        else:
            self._load_common(common)
        self._load_own(own, self._peers.size)
        self.step = found[0]
        return True

    def _own_state(self) -> dict[str, Any]:
        return {"data": self._data.state(), "others": _states(self._others)}

    def _save(self) -> None:
        process, step, group = api.this_process(), self.step, self._group if self._is_sharded else None
        with process.blocked_by_save(step) as request:
            own = packing.on_host(self._own_state())
            is_writer = self._is_sharded or not self._is_replicated or process.environment.rank == 0
            common = packing.on_host(self._common_state()) if is_writer else None

            def write() -> None:
                with process.saver.save(step, request, SAVES_KEPT) as folder:
                    torch.save(own, folder / _OWN)
                    if self._is_sharded:
                        import torch.distributed.checkpoint as dcp

                        dcp.save(common, checkpoint_id=folder.parent / layout.SHARED, process_group=group)
                    elif is_writer:
                        torch.save(common, folder / _COMMON)

            process.background.start(write, f"the save of step {step}")
        self._saved_step = step

    @cached_property
    def _group(self) -> Any:
        """The background thread needs a group of its own, or its collectives would mix with training's."""
        return dist.new_group(backend="gloo")

    def _common_state(self) -> dict[str, Any]:
        if not self._is_sharded:
            return _states({"model": self._plain_model(), "optimizer": self._optimizer})
        from torch.distributed.checkpoint.state_dict import get_state_dict

        model, optimizer = get_state_dict(self._model, self._optimizer or [])
        return {"model": model, "optimizer": optimizer}

    def _plain_model(self) -> Any:
        model = getattr(self._model, "_orig_mod", self._model)
        return model.module if self._is_replicated else model

    def _restore(self, checkpoint: Checkpoint) -> None:
        environment = api.this_process().environment
        rank = environment.rank if environment.rank < checkpoint.world_size else 0
        if not (checkpoint.folder(rank) / _OWN).exists():
            raise RuntimeError(
                f"{checkpoint.path} was not saved by keep. Give this job another --checkpoint-dir."
            )
        if self._is_sharded:
            self._restore_shards(checkpoint.path / layout.SHARED)
        else:
            is_resized = checkpoint.world_size != environment.world_size
            has_own = (checkpoint.folder(rank) / _COMMON).exists() and not is_resized
            self._load_common(_load(checkpoint.folder(rank if has_own else 0) / _COMMON))
        self._load_own(_load(checkpoint.folder(rank) / _OWN), checkpoint.world_size)

    def _load_common(self, common: dict[str, Any]) -> None:
        self._plain_model().load_state_dict(common["model"])
        if self._optimizer:
            self._optimizer.load_state_dict(common["optimizer"])

    def _load_own(self, own: dict[str, Any], saved_ranks: int) -> None:
        for name, each in self._others.items():
            each.load_state_dict(own["others"][name])
        self._data.restore(own["data"], saved_ranks, api.this_process().environment.world_size)

    def _restore_shards(self, folder: Path) -> None:
        import torch.distributed.checkpoint as dcp

        state = self._common_state()
        dcp.load(state, checkpoint_id=folder)
        self._load_shards(state)

    def _load_shards(self, state: dict[str, Any]) -> None:
        from torch.distributed.checkpoint.state_dict import set_state_dict

        set_state_dict(
            self._model,
            self._optimizer or [],
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )


class _Data:
    """Follows the loader's iterators, and makes the first one after a restart go on in mid-epoch."""

    def __init__(self, loader: Any) -> None:
        self._loader, self._position, self._wait_s = loader, Position(), 0.0
        self._is_stateful = hasattr(loader, "load_state_dict")
        self._resuming: dict[str, Any] | None = None
        self._counts_epochs = False
        if loader is not None and not self._is_stateful:
            kind = type(loader)
            loader.__class__ = type(
                kind.__name__, (kind,), {"__iter__": lambda _: self._iterate(kind.__iter__)}
            )

    def epoch(self) -> int:
        self._counts_epochs = True
        return max(0, self._resuming["position"]["epoch"] if self._resuming else self._position.epoch)

    def take_wait_s(self) -> float | None:
        wait_s, self._wait_s = self._wait_s, 0.0
        return None if self._loader is None or self._is_stateful else wait_s

    def state(self) -> dict[str, Any]:
        return self._resuming or {
            "position": self._position.state(),
            "sampler_epoch": getattr(self._sampler(), "epoch", None),
            "loader": self._loader.state_dict() if self._is_stateful else None,
        }

    def restore(self, saved: dict[str, Any], saved_ranks: int, ranks: int) -> None:
        position = saved["position"]
        if ranks == saved_ranks:
            self._position.restore_generators(position)
        else:  # A DistributedSampler deals out one order, so this many batches cover the same samples.
            position |= {"fetched": position["fetched"] * saved_ranks // ranks, "digests": [], "workers": {}}
        if self._is_stateful:
            self._loader.load_state_dict(saved["loader"])
        elif position["epoch"] >= 0:
            self._resuming = saved

    def _iterate(self, iterate: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
        saved, self._resuming = self._resuming, None
        if saved:
            rest = self._resume(saved, iterate)
            is_at_end = hasattr(self._loader.dataset, "__len__") and self._position.fetched >= len(
                self._loader
            )
            # A script that takes its epochs from us still has the last lines of that epoch to run.
            if self._counts_epochs or not is_at_end:
                return self._follow(rest)
        self._position.begin_epoch([self._loader])
        return self._follow(iterate(self._loader))

    def _resume(self, saved: dict[str, Any], iterate: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
        iterators, position, sampler = [], saved["position"], self._sampler()
        scripts_epoch = getattr(sampler, "epoch", 0)
        if sampler is not None:
            sampler.set_epoch(saved["sampler_epoch"])
        # The script may have drawn numbers since `keep` restored the generators, and must not draw them
        # again.
        now = randomness.capture()

        def begin() -> Callable[[], Any]:
            iterators.append(iterate(self._loader))
            return iterators[-1].__next__

        if self._position.resume(position, [self._loader], begin, lambda match: match) is Match.DIFFERENT:
            print("phalanx: the loader's order is not what it was before the restart.", file=sys.stderr)
            api.this_process().reporter.say(
                "warning", "resumed with its data in another order; seed the loader"
            )
        randomness.restore(now)
        if sampler is not None and scripts_epoch > saved["sampler_epoch"]:
            sampler.set_epoch(scripts_epoch)
        return iterators[-1]

    def _follow(self, iterator: Iterator[Any]) -> Iterator[Any]:
        while True:
            began_s = time.monotonic()
            try:
                batch = self._position.fetch(iterator.__next__)
            except StopIteration:
                return
            self._wait_s += time.monotonic() - began_s
            yield batch

    def _sampler(self) -> Any:
        """Return the sampler whose order depends on an epoch that the script sets, if there is one."""
        parts = randomness.parts_of([self._loader])
        return next((each for each in parts if hasattr(each, "set_epoch") and hasattr(each, "epoch")), None)


def _peers(environment: Environment) -> peers.Peers | None:
    if environment.world_size > 1 and not (
        dist.is_initialized() and dist.get_world_size() == environment.world_size
    ):
        return None
    return peers.of_torch(environment.rank, environment.world_size)


def _into_shards(present: Any, saved: Any) -> Any:
    """A snapshot has only this rank's piece of each sharded tensor, so it is copied into the present one."""
    if hasattr(present, "device_mesh"):
        present.to_local().detach().copy_(saved)
        return present
    if isinstance(saved, dict) and isinstance(present, dict):
        return {key: _into_shards(present.get(key), each) for key, each in saved.items()}
    return saved


def _states(objects: dict[str, Any]) -> dict[str, Any]:
    return {name: each.state_dict() for name, each in objects.items() if each is not None}


def _load(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=False)
