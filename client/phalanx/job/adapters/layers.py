"""What a script may change about any layer as it trains: a rate such as dropout's, and whether it learns."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Rates = dict[tuple[str, str], float]  # Each goes by its module's name, and its own.


class LayerRates:
    """A whole number is no rate. In a library's layer, it may be the size of a cache that is not saved."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._first = self._numbers()

    def capture(self) -> Rates:
        changed = self._numbers().items() - self._first.items()
        return {key: now for key, now in changed if float in (type(now), type(self._first.get(key)))}

    def restore(self, rates: Mapping[tuple[str, str], float]) -> None:
        modules = dict(self._model.named_modules())
        for (label, name), value in rates.items():
            if label in modules:
                vars(modules[label])[name] = value

    def _numbers(self) -> Rates:
        return {
            (label, name): value
            for label, module in self._model.named_modules()
            for name, value in vars(module).items()
            if type(value) in (int, float)
        }


def set_learning(model: Any, flags: Iterable[bool]) -> None:
    for each, requires_grad in zip(model.parameters(), flags, strict=False):
        if each.requires_grad != requires_grad:
            each.requires_grad = requires_grad


def groups_of(optimizer: Any, model: Any) -> list[list[str | None]]:
    names = {id(each): name for name, each in model.named_parameters()}
    return [[names.get(id(each)) for each in group["params"]] for group in optimizer.param_groups]


def add_groups(optimizer: Any, model: Any, groups: Sequence[Sequence[str | None]]) -> None:
    """An optimizer loads its state only if it has the groups that the script added as it thawed layers."""
    parameters = dict(model.named_parameters())
    for names in groups[len(optimizer.param_groups) :]:
        optimizer.add_param_group({"params": [parameters[name] for name in names]})
