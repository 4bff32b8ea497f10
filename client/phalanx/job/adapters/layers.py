"""What a script may change about any layer as it trains: its attributes, and whether it learns."""

from collections.abc import Container, Iterable, Sequence
from typing import Any

from . import fields, traits
from .fields import Holds, Owner


def owners(model: Any) -> dict[str, Owner]:
    """A metric and a layer of the script's own have all their attributes saved, and others their settings."""
    found = {}
    for name, each in model.named_modules():
        label = label_of(name)
        if not (traits.is_in_script(type(each)) or _is_metric(each)):
            found[label] = Owner(each, _settings(each).__contains__)
            continue
        found[label] = Owner(each, fields.other_than(fields.EVERY_MODULES))
        if unsaved := {(buffer,) for buffer in each._non_persistent_buffers_set}:
            found[f"{label}._buffers"] = Owner(each._buffers, unsaved.__contains__, Holds.VARIABLES)
    return found


def label_of(name: str) -> str:
    return f"model.{name}".rstrip(".")


def _settings(layer: Any) -> set[str]:
    """Name a library's rates, flags and configurations. A count may be the size of an unsaved cache."""
    names = set()
    for name in vars(layer).keys() - fields.EVERY_MODULES:
        kind = type(vars(layer)[name])
        is_count = kind is int and not ("cache" in name or layer._non_persistent_buffers_set)
        is_setting = is_count or kind in (bool, str, type(None)) or fields.is_configuration(kind)
        if kind is float or (is_setting and not name.startswith("_")):
            names.add(name)
    return names


def _is_metric(module: object) -> bool:
    return any(each.__module__.startswith("torchmetrics.") for each in type(module).__mro__)


def grow_trackers(model: Any, labels: Container[str]) -> None:
    """A `MetricTracker` gains a metric in each epoch."""
    for name, each in list(model.named_modules()):
        while _is_metric(each) and hasattr(each, "increment") and f"{label_of(name)}.{len(each)}" in labels:
            each.increment()


def set_learning(model: Any, flags: Iterable[bool]) -> None:
    for each, requires_grad in zip(model.parameters(), flags, strict=False):
        if each.requires_grad != requires_grad:
            each.requires_grad = requires_grad


def groups_of(optimizer: Any, model: Any) -> list[list[str | None]]:
    names = {id(each): name for name, each in model.named_parameters()}
    return [[names.get(id(each)) for each in group["params"]] for group in optimizer.param_groups]


def add_groups(
    optimizer: Any, model: Any, groups: Sequence[Sequence[str | None]], new: dict[str, Any]
) -> None:
    """An optimizer loads its state only if it has the groups that the script added as it thawed layers."""
    parameters = dict(model.named_parameters())
    parameters |= {f"{name}_orig": each for name, each in parameters.items()}  # Pruning renames a parameter.
    parameters |= new
    for names in groups[len(optimizer.param_groups) :]:
        optimizer.add_param_group({"params": [parameters[name] for name in names]})
