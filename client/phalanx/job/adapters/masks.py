"""The masks of `torch.nn.utils.prune`, which Lightning's ModelPruning uses too."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.utils import prune

Masks = Mapping[str, tuple[Any, Any]]  # Each goes by its parameter's name, and has the weights that it hides.


def of(layer: Any) -> Masks:
    """A checkpoint may have the weights with their masks applied, and so lack the hidden ones."""
    found = {}
    for name in _pruned(layer):
        mask = getattr(layer, f"{name}_mask")
        is_binary = torch.equal(mask.bool().to(mask.dtype), mask)
        found[name] = mask.bool() if is_binary else mask, getattr(layer, f"{name}_orig").detach()[mask != 1]
    return found


def restore(layer: Any, masks: Masks, weights: dict[str, Any]) -> None:
    """`weights` are the layer's in the checkpoint. Those that are loaded here are taken out."""
    for name in _pruned(layer):
        if name not in masks:
            prune.remove(layer, name)
    for name, (mask, hidden) in masks.items():
        if name not in _pruned(layer):
            prune.identity(layer, name)
        original = getattr(layer, f"{name}_orig").detach()
        for key in (name, f"{name}_orig"):
            original.copy_(weights.pop(key, original))
        original[mask != 1] = hidden
        setattr(layer, name, getattr(layer, f"{name}_mask").copy_(mask) * original)


def _pruned(layer: Any) -> list[str]:
    hooks = layer._forward_pre_hooks.values()
    return [each._tensor_name for each in hooks if isinstance(each, prune.BasePruningMethod)]
