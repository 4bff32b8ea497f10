"""What training changes in the make-up of a model, so that its checkpoint no longer fits a new one.

A script may prune its weights, keep a copy of a layer as a teacher, or fill a buffer that began as None. The
framework loads its checkpoint before any of that has happened again. So what does not fit is held back,
and is loaded once the hooks that begin training have run and the rest has been made again.
"""

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn.utils import prune

from . import layers
from .patching import NotUnderstoodError

# A layer's class, its parameters' names in order, and the shapes of the buffers that its checkpoint has.
Layer = tuple[str, tuple[str, ...], dict[str, tuple[int, ...]]]


class Structure:
    def __init__(self, model: Any, *, is_followed: bool) -> None:
        """One that is sharded is not followed, since the framework itself rebuilds it."""
        self._model, self._first, self._is_followed = model, _layers(model), is_followed
        self._held_back: dict[str, Any] = {}
        self._loading = ExitStack()

    def capture(self) -> dict[str, Any] | None:
        if not self._is_followed:
            return None
        now, modules = _layers(self._model), dict(self._model.named_modules())
        return {
            "changed": {label: each for label, each in now.items() if each != self._first.get(label)},
            "removed": self._first.keys() - now.keys(),
            "added": {
                label: repr(modules[label])
                for label in now.keys() - self._first.keys()
                if label.rpartition(".")[0] in self._first
            },
            "masks": {
                (label, name): _pruned_away(each, name)
                for label, each in modules.items()
                for name in _pruned(each)
            },
        }

    def hold_back_misfits(self, saved: Mapping[str, Any] | None) -> None:
        """Call this before the framework loads the weights, and `note_loaded` after it has."""

        def hold_back(model: Any, weights: dict[str, Any], *_: Any) -> None:
            present = model.state_dict()
            for key in list(weights):
                if key.rpartition(".")[0] in changed and not _fits(weights[key], present.get(key)):
                    self._held_back[key] = weights.pop(key)
            for key, each in present.items():
                if key.rpartition(".")[0] in changed:
                    weights.setdefault(key, each)

        changed = saved["changed"].keys() | saved["removed"] if saved else set()
        if changed:
            self._loading.enter_context(
                self._model._register_load_state_dict_pre_hook(hold_back, with_module=True)
            )

    def note_loaded(self) -> None:
        self._loading.close()

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Raises NotUnderstoodError if the model cannot be made as it was."""
        model = self._model
        layers.grow_trackers(model, set(map(layers.label_of, saved["changed"])))
        for label in (each for each in saved["changed"] if each in saved["added"]):
            self._add(label, saved["added"][label])
        for label in sorted(saved["removed"] & dict(model.named_modules()).keys(), reverse=True):
            parent, _, name = label.rpartition(".")
            delattr(model.get_submodule(parent), name)
        for label, module in model.named_modules():
            if label in saved["changed"] or _pruned(module):
                self._restore_layer(label, module, saved)
        now = _layers(model)
        for label, layer in (self._first | saved["changed"]).items():
            if label not in saved["removed"] and now.get(label) != layer:
                raise NotUnderstoodError(
                    f"it replaces or rebuilds the layer {label or 'at the top'} as it trains"
                )
        if self._held_back:
            model.load_state_dict(self._held_back, strict=False)
        self._held_back = {}

    def _add(self, label: str, description: str) -> None:
        """A new layer that is like another was most likely copied from it."""
        modules = dict(self._model.named_modules())
        parent, _, name = label.rpartition(".")
        like = (each for each in modules.values() if repr(each) == description)
        if label not in modules and (original := next(like, None)) is not None:
            setattr(modules[parent], name, copy.deepcopy(original))

    def _restore_layer(self, label: str, module: Any, saved: Mapping[str, Any]) -> None:
        masks = {name: each for (owner, name), each in saved["masks"].items() if owner == label}
        prefix = f"{label}." if label else ""
        for name in _pruned(module):
            if name not in masks:
                prune.remove(module, name)
        for name, (mask, hidden) in masks.items():
            if name not in _pruned(module):
                prune.identity(module, name)
            original = getattr(module, f"{name}_orig").detach()
            # Lightning's ModelPruning saves the weights with their masks applied, under their plain names.
            for key in (f"{prefix}{name}", f"{prefix}{name}_orig"):
                original.copy_(self._held_back.pop(key, original))
            original[mask != 1] = hidden
            setattr(module, name, getattr(module, f"{name}_mask").copy_(mask) * original)
        _, parameters, buffers = saved["changed"].get(label) or self._first[label]
        device = next(self._model.parameters()).device
        for name in buffers:
            if prefix + name in self._held_back and not _fits(
                self._held_back[prefix + name], module._buffers.get(name)
            ):
                module.register_buffer(name, self._held_back.pop(prefix + name).to(device))
        for name in filter(module._parameters.__contains__, parameters):  # Pruning changes their order.
            module._parameters[name] = module._parameters.pop(name)


def _layers(model: Any) -> dict[str, Layer]:
    """A lazy layer goes by the class that it will have."""
    return {
        label: (
            (getattr(each, "cls_to_become", None) or type(each)).__name__,
            tuple(name for name, parameter in each._parameters.items() if parameter is not None),
            {
                name: () if torch.nn.parameter.is_lazy(buffer) else tuple(buffer.shape)
                for name, buffer in each._buffers.items()
                if buffer is not None and name not in each._non_persistent_buffers_set
            },
        )
        for label, each in model.named_modules()
    }


def _fits(saved: Any, present: Any) -> bool:
    if present is None or not isinstance(saved, torch.Tensor):
        return present is not None
    return bool(torch.nn.parameter.is_lazy(present) or saved.shape == present.shape)


def _pruned(module: Any) -> list[str]:
    hooks = module._forward_pre_hooks.values()
    return [each._tensor_name for each in hooks if isinstance(each, prune.BasePruningMethod)]


def _pruned_away(module: Any, name: str) -> tuple[Any, Any]:
    """Return the mask, and the weights that it hides."""
    mask = getattr(module, f"{name}_mask")
    hidden = getattr(module, f"{name}_orig").detach()[mask != 1]
    return mask.bool() if torch.equal(mask.bool().to(mask.dtype), mask) else mask, hidden
