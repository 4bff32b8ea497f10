"""The attributes of a script's own modules and callbacks, which no framework saves.

A counter that warms up a loss, a list of an epoch's outputs or a moving average of the weights is as much a
part of the run as the weights are. This module says whose attributes are saved, and `values.py` says how.
"""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from . import traits, values
from .patching import warn


class Owner(NamedTuple):
    thing: Any
    left_out: Container[str] = ()


def of_callbacks(callbacks: Iterable[object]) -> dict[str, Owner]:
    owners, counts = {}, Counter[str]()
    for each in callbacks:
        counts[name := type(each).__name__] += 1
        owners[name if counts[name] == 1 else f"{name}[{counts[name]}]"] = Owner(each)
    return owners


def of_layers(model: Any) -> dict[str, Owner]:
    """Return a model's metrics, and its modules whose classes are in the script's files."""
    modules = {f"model.{name}".rstrip("."): each for name, each in model.named_modules()}
    left_out = vars(torch.nn.Module())
    return {
        name: Owner(each, left_out)
        for name, each in modules.items()
        if traits.is_in_script(type(each)) or _is_metric(each)
    }


def _is_metric(module: object) -> bool:
    return any(each.__module__.startswith("torchmetrics.") for each in type(module).__mro__)


class Attributes:
    def __init__(
        self, model: Any, owners: Callable[[], dict[str, Owner]], saved_elsewhere: Callable[[], list[Any]]
    ) -> None:
        """Call this before any hook of training has run."""
        self._model, self.owners, self._saved_elsewhere = model, owners, saved_elsewhere
        self._first: dict[values.Place, object] = {}
        self._too_large: set[values.Place] = set()
        self._capture(is_first=True)

    def capture(self) -> dict[str, dict[str, Any]]:
        """The tensors are not copies, so the result must be written before training goes on."""
        return self._capture(is_first=False)

    def restore(self, saved: Mapping[str, Mapping[str, Any]], relocated: Callable[[str], str]) -> list[str]:
        """Return the attributes that could not be restored."""
        for label, (thing, _) in self.owners().items():
            # A `MetricTracker` gains a metric in each epoch.
            while _is_metric(thing) and hasattr(thing, "increment") and f"{label}.{len(thing)}" in saved:
                thing.increment()
        owners, lost = self.owners(), []
        restorer = values.Restorer(self._live(owners), self._first, relocated)
        for label in filter(saved.__contains__, owners):
            for name, value in saved[label].items():
                try:
                    restorer.attribute(owners[label].thing, name, value, (label, name))
                except Exception:
                    lost.append(f"{label}.{name}")
        return lost

    def _live(self, owners: dict[str, Owner]) -> values.Live:
        things = {label: each.thing for label, each in owners.items()}
        return values.Live(self._model, things, self._saved_elsewhere())

    def _capture(self, *, is_first: bool) -> dict[str, dict[str, Any]]:
        owners = self.owners()
        describer = values.Describer(self._live(owners), self._first, is_first)
        saved: dict[str, dict[str, Any]] = {label: {} for label in owners}
        for label, (thing, left_out) in owners.items():
            for name, value in list(vars(thing).items()):
                if name in left_out or (label, name) in self._too_large:
                    continue
                try:
                    saved[label][name] = describer.whole_attribute(value, (label, name))
                except (values.TooLargeError, RuntimeError):
                    self._too_large.add((label, name))
                    if not is_first:
                        warn(
                            f"does not save {label}.{name}, which has more than {values.VALUES_MAX:,} values"
                        )
        return saved


def warn_of(lost: list[str]) -> None:
    if lost:
        warn(f"could not restore {', '.join(lost)}; make such objects before training begins")
