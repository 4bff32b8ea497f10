"""What training changes in the make-up of a model, so that its checkpoint no longer fits a new one.

A script may prune its weights, add or replace a layer, or fill a buffer that began as None. The framework
loads its checkpoint before any of that has happened again. So the weights of such layers are held back, and
are loaded once the hooks that begin training have run and the rest has been made again.
"""

import weakref
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from .. import packing
from . import blueprints, layers, masks
from .patching import NotUnderstoodError

Shapes = list[tuple[str, tuple[int, ...]]]
Layer = tuple[str, Shapes, Shapes]  # These are its class, its parameters and the buffers in its checkpoint.


class Structure:
    def __init__(self, model: Any, *, is_followed: bool) -> None:
        """A sharded model is not followed, since the framework itself rebuilds it."""
        self._model, self._first, self._is_followed = model, _layers(model), is_followed
        self._old_parts = weakref.WeakValueDictionary([*model.named_modules(), *model.named_parameters()])
        self._first_aliases = _aliases(model)
        self._blueprints: dict[str, tuple[list[Layer], bytes | None]] = {}
        self._held_back: dict[str, dict[str, Any]] = defaultdict(dict)
        self._new_parameters: dict[str, Any] = {}
        self._loading = ExitStack()

    def capture(self) -> dict[str, Any] | None:
        if not self._is_followed:
            return None
        now, modules = _layers(self._model), dict(self._model.named_modules())
        aliases = _aliases(self._model)
        old_names = {id(each): name for name, each in self._old_parts.items()}
        new = {label for label, each in modules.items() if old_names.get(id(each)) != label}
        return {
            "changed": {
                label: each for label, each in now.items() if label in new or each != self._first[label]
            },
            "aliases": {
                label: aliases.get(label) for label, _ in aliases.items() ^ self._first_aliases.items()
            },
            "removed": self._first.keys() - now.keys(),
            "blueprints": {
                label: self._blueprint(label, modules[label], old_names)
                for label in now
                if label in new and label.rpartition(".")[0] not in new
            },
            "parameters": {
                name: blueprints.facts_of(each)
                for name, each in self._model.named_parameters()
                if id(each) not in old_names
            },
            "masks": {label: found for label, each in modules.items() if (found := masks.of(each))},
        }

    # A resumed run calls these in order.

    def hold_back_weights(self, saved: Mapping[str, Any] | None) -> None:
        """Call this before the framework loads the model's weights."""

        def hold_back(model: Any, weights: dict[str, Any], *_: Any) -> None:
            present = model.state_dict()
            for key in filter(is_affected, list(weights)):
                label, _dot, name = key.rpartition(".")
                self._held_back[label][name] = weights[key]
                if key.startswith(aliases) or not _fits(weights[key], present.get(key)):
                    del weights[key]
            for key in filter(is_affected, present):
                weights.setdefault(key, present[key])

        def is_affected(key: str) -> bool:
            return key.rpartition(".")[0] in changed or key.startswith(aliases)

        if saved:
            changed = saved["changed"].keys() | saved["removed"]
            aliases = tuple(f"{label}." for label in saved["aliases"])
            if changed or aliases:
                hook = self._model._register_load_state_dict_pre_hook(hold_back, with_module=True)
                self._loading.enter_context(hook)

    def note_loaded(self) -> None:
        self._loading.close()

    def new_parameters(self, saved: Mapping[str, Any] | None) -> dict[str, Any]:
        """An optimizer needs these before their layers are made."""
        if saved and not self._new_parameters:
            device = packing.device_of(self._model)
            self._new_parameters = {
                name: blueprints.parameter(each, device) for name, each in saved["parameters"].items()
            }
        return self._new_parameters

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Raises NotUnderstoodError if the model cannot be made as it was."""
        model = self._model
        layers.grow_trackers(model, set(map(layers.label_of, saved["changed"])))
        self._make_layers(saved)
        for label, original in saved["aliases"].items():
            if original is not None:
                parent, _, name = label.rpartition(".")
                setattr(model.get_submodule(parent), name, model.get_submodule(original))
        for label in sorted(saved["removed"] & dict(model.named_modules()).keys(), reverse=True):
            parent, _, name = label.rpartition(".")
            delattr(model.get_submodule(parent), name)
        for label, layer in model.named_modules():
            weights = self._held_back.pop(label, {})
            masks.restore(layer, saved["masks"].get(label, {}), weights)
            if label in saved["changed"]:
                self._restore_tensors(label, layer, saved, weights)
        now, self._new_parameters = _layers(model), {}
        self._held_back.clear()
        for label, wanted in (self._first | saved["changed"]).items():
            if label not in saved["removed"] and now.get(label) != wanted:
                raise NotUnderstoodError(
                    f"training changes {layers.label_of(label)} in a way that cannot be saved"
                )

    def has_all_weights(self, saved: Mapping[str, Any]) -> bool:
        """A finished run can do without a loss or a metric."""
        now = _layers(self._model)
        differing = (label for label, each in saved["changed"].items() if now.get(label) != each)
        return not any(label in now or any(saved["changed"][label][1:]) for label in differing)

    def _blueprint(self, label: str, layer: Any, old_names: Mapping[int, str]) -> bytes | None:
        make_up = list(_layers(layer).values())
        if self._blueprints.get(label, ([], None))[0] != make_up:
            self._blueprints[label] = make_up, blueprints.of(layer, label, old_names)
        return self._blueprints[label][1]

    def _make_layers(self, saved: Mapping[str, Any]) -> None:
        """A hook that begins training may have made one already."""
        parts, modules = dict(self._old_parts), dict(self._model.named_modules())
        for label, blueprint in saved["blueprints"].items():
            if blueprint and modules.get(label) is self._old_parts.get(label):
                parent, _, name = label.rpartition(".")
                layer = blueprints.make(
                    blueprint, parts, self.new_parameters(saved), packing.device_of(self._model)
                )
                setattr(modules[parent], name, layer)

    def _restore_tensors(
        self, label: str, layer: Any, saved: Mapping[str, Any], weights: dict[str, Any]
    ) -> None:
        _, parameters, buffers = saved["changed"][label]
        for name, _ in parameters:
            if name in weights and not _fits(weights[name], layer._parameters.get(name)):
                setattr(layer, name, self.new_parameters(saved)[f"{label}.{name}".lstrip(".")])
            layer._parameters[name] = layer._parameters.pop(name)  # Pruning changes their order.
        for name, _ in buffers:
            if name in weights and not _fits(weights[name], layer._buffers.get(name)):
                layer.register_buffer(name, weights[name].to(packing.device_of(self._model), copy=True))
        errors: list[str] = []
        layer._load_from_state_dict(weights, "", {"version": layer._version}, False, [], [], errors)
        if errors:
            raise NotUnderstoodError(errors[0])


def _layers(model: Any) -> dict[str, Layer]:
    """A lazy layer goes by the class that it will have."""
    return {
        label: (
            (getattr(each, "cls_to_become", None) or type(each)).__name__,
            _shapes(each._parameters),
            sorted(
                shape for shape in _shapes(each._buffers) if shape[0] not in each._non_persistent_buffers_set
            ),
        )
        for label, each in model.named_modules()
    }


def _aliases(model: Any) -> dict[str, str]:
    """Return the other names of layers that the model holds twice, each with the layer's first name."""
    names = {id(each): label for label, each in model.named_modules()}
    members = ((names[id(parent)], *each) for parent in model.modules() for each in parent._modules.items())
    labelled = ((f"{parent}.{name}".lstrip("."), names.get(id(each))) for parent, name, each in members)
    return {label: first for label, first in labelled if first not in (label, None)}


def _shapes(tensors: Mapping[str, Any]) -> Shapes:
    return [
        (name, () if is_lazy(each) else tuple(each.shape))
        for name, each in tensors.items()
        if each is not None
    ]


def _fits(saved: Any, present: Any) -> bool:
    if present is None or not isinstance(saved, torch.Tensor):
        return present is not None
    return bool(is_lazy(present) or saved.shape == present.shape)
