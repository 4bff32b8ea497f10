"""Brings the state that an earlier release's adapters saved beside a checkpoint to today's form."""

from collections.abc import Iterable
from typing import Any

from . import layers, values


def of_trainer(saved: dict[str, Any]) -> None:
    if "attributes" not in saved:
        saved["attributes"] = dict(saved["callbacks"])
    _add_rates(saved)


def of_lightning(saved: dict[str, Any], callbacks: Iterable[str], source: str) -> None:
    """`callbacks` and `source`, which makes the loaders, are labels of owners."""
    if "attributes" not in saved:
        saved["attributes"] = dict(zip(callbacks, saved["callbacks"], strict=False))
        for label, state in saved["metrics"].items():  # A collection of metrics repeats its members.
            kept = {name: each for name, each in state.items() if type(each) is not dict}
            saved["attributes"][f"model.{label}"] = kept
        saved["attributes"]["model"] = saved["module"]
    _add_rates(saved)
    if "now" in (data := saved.get("data", {})):
        changes, generators = data["at_making"]
        data["at_making"] = _by_place(changes, source), generators
        for (label, name, *key), value in _by_place(data.pop("now"), source).items():
            owner = saved["attributes"].setdefault(label, {})
            if not key:
                owner[name] = value
            elif values.form(owner.get(name)) != "object":
                owner[name] = (values.MARK, "object", "", {key[0]: value})
            else:
                owner[name][-1][key[0]] = value


def _add_rates(saved: dict[str, Any]) -> None:
    for (name, rate), value in saved.pop("rates", {}).items():
        saved["attributes"].setdefault(layers.label_of(name), {})[rate] = value


def _by_place(changes: list[dict[str, Any]], source: str) -> dict[Any, Any]:
    """The changes are those of the module's `hparams`, and then of the source and of its `hparams`."""
    holders = [("model", "_hparams"), (source,), (source, "_hparams")]
    return {
        (*holder, name if len(holder) == 1 else (name,)): value
        for holder, each in zip(holders, changes, strict=False)
        for name, value in each.items()
    }
