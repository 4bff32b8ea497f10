"""Builds a workload from its keys. They override a preset or a config, and defaults fill in the rest."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from phalanx_common.errors import InputError
from phalanx_common.inputs import fields
from phalanx_common.inputs.escaping import quote
from phalanx_common.workloads import defaults, huggingface, presets
from phalanx_common.workloads.keys import KEYS, OTHER_WORK, SHAPE, SPLIT, STEPS_MAX
from phalanx_proto.workload import Kernels, Split, Transformer, Workload

Place = Callable[[str], str]
_Refusal = Callable[[str, str], InputError]

_FIELDS = {
    "model": "name",
    "allreduce": "allreduce_bytes",
    "memory": "memory_bytes",
    "step_times": "step_times_s",
}
_OUTSIDE = {"accelerator": "accelerator", "n_accel": "gpus", "gpus": "gpus", "nodes": "nodes"}
_SAME_THING = [("steps", "tokens"), ("seq_len", "prompt_len"), ("preset", "config")]
_ATTENTION = {"hidden", "heads", "kv_heads", "head_dim", "kv_latent", "q_latent"}
_MIXTURE = ["active_experts", "shared_experts", "expert_ffn", "dense_layers"]


@dataclass(frozen=True, slots=True)
class ResolvedWorkload:
    workload: Workload
    defaults: dict[str, Any]  # These keys were not given, and took these values.


def read(values: object, place: Place = lambda key: "", *, folder: Path | None = None) -> Workload:
    """Reads a workload from its keys or a preset's name. A relative `config` is tried in `folder` first."""
    return resolve(values, place, folder=folder).workload


def resolve(
    values: object,
    place: Place = lambda key: "",
    *,
    folder: Path | None = None,
    base: Mapping[str, Any] | None = None,
) -> ResolvedWorkload:
    """Resolve a workload as `read` does. `base` is a config that has been read already."""
    with fields.prefixed(place("")):
        written = as_keys(values)
    lines = {fields.canonical(key): key for key in written if isinstance(key, str)}

    def refusal(key: str, problem: str) -> InputError:
        return InputError(": ".join(filter(None, [place(lines.get(key, key)), problem])))

    for key in sorted(_OUTSIDE.keys() & lines):
        raise refusal(key, f"{key} is not a workload's key: write `{_OUTSIDE[key]}` beside `workload`")
    given = fields.convert(written, KEYS, place=place)
    for one, other in _SAME_THING:
        if one in given and other in given:
            raise refusal(other, f"{one} and {other} say the same thing: keep one")
    if "prompt_len" in given:
        given["seq_len"] = given.pop("prompt_len")
    try:
        base = _base(given, folder) or base or {}
    except InputError as error:
        raise refusal("preset" if "preset" in given else "config", str(error)) from None
    keys = _inherited(base, given) | given
    if keys.keys().isdisjoint([*SHAPE, "params_b"]):
        _check_other_work(keys, refusal)
        return ResolvedWorkload(_workload(keys, None), {})
    taken = _complete(keys, base, refusal)
    model = Transformer(**{key: value for key, value in keys.items() if key in SHAPE})
    return ResolvedWorkload(_workload(keys, model), taken)


def as_keys(values: object) -> Mapping[str, object]:
    if isinstance(values, str):
        return {"config" if values.lower().endswith(".json") else "preset": values}
    if not isinstance(values, Mapping):
        raise InputError(f"expected a preset's name, or keys such as layers and hidden, got {quote(values)}")
    return values


def overridden(values: Mapping[str, object], changes: Mapping[str, object]) -> dict[str, object]:
    """Applies changes. A change also replaces a key that says the same thing in another way."""
    changed = set(map(fields.canonical, changes))
    changed.update(*(pair for pair in _SAME_THING if not changed.isdisjoint(pair)))
    return {key: value for key, value in values.items() if fields.canonical(key) not in changed} | {**changes}


def _base(given: Mapping[str, Any], folder: Path | None) -> Mapping[str, Any] | None:
    if "preset" in given:
        return presets.require(given["preset"])
    if "config" in given:
        path = Path(os.path.expanduser(given["config"]))
        return huggingface.read(folder / path if folder and os.path.exists(folder / path) else path)
    is_described = {"layers", "hidden"} <= given.keys() or not given.keys().isdisjoint(OTHER_WORK)
    return None if is_described else presets.find(given.get("model", ""))


def _inherited(base: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the shape of a preset or a config, in step with the keys that override it."""
    keys = {key: value for key, value in base.items() if key not in ("seq_len", "global_batch")}
    if "layers" in given:
        for key in keys.keys() & {"window_layers", "linear_layers", "lookup_params"}:
            keys[key] = keys[key] * given["layers"] // base["layers"]
        if dense := keys.get("dense_layers"):
            # A few dense layers lead a mixture at any depth, but many alternate with the others.
            if 4 * dense > base["layers"]:
                dense = dense * given["layers"] // base["layers"]
            keys["dense_layers"] = min(dense, given["layers"] - 1)
    if given.get("experts") == 0:
        keys = {key: value for key, value in keys.items() if key not in _MIXTURE}
    if given.get("window") == 0:
        keys.pop("window_layers", None)
    if any(given[key] != base.get(key) for key in given.keys() & _ATTENTION):
        keys.pop("attention_params", None)
    return keys


def _complete(keys: dict[str, Any], base: Mapping[str, Any], refusal: _Refusal) -> dict[str, Any]:
    """Adds the defaults to a transformer's keys, and returns those defaults."""
    for key in sorted(OTHER_WORK.keys() & keys):
        raise refusal(key, f"{key} follows from a transformer's shape: remove it, or the shape")
    if "params_b" not in keys and (missing := [key for key in ("layers", "hidden") if key not in keys]):
        raise refusal("", f"a transformer needs {' and '.join(missing)}; or give a preset or a config")
    taken = defaults.shape(keys) | defaults.batch(keys, base)
    if "kernels" not in keys:
        taken["kernels"] = Kernels.FUSED
    for key, value in taken.items():
        try:
            KEYS[key](value)
        except InputError as error:
            raise refusal("", f"{key} follows from the other keys, which need a check: {error}") from None
    keys |= taken
    _check_shape(keys, taken, refusal)
    if "tokens" in keys:
        per_step = keys["global_batch"] * (keys.get("output_len") or keys["seq_len"])
        keys["steps"] = math.ceil(keys["tokens"] / per_step)
        if keys["steps"] > STEPS_MAX:
            raise refusal("tokens", f"that many tokens take over {STEPS_MAX:,} steps: check the batch")
    return taken


def _check_shape(keys: Mapping[str, Any], taken: Mapping[str, Any], refusal: _Refusal) -> None:
    heads, experts = keys["heads"], keys.get("experts", 0)
    if heads % keys["kv_heads"]:
        raise refusal("kv_heads", f"kv_heads {keys['kv_heads']} does not divide heads {heads}: change one")
    if "head_dim" in taken and "heads" not in taken and keys["hidden"] % heads:
        raise refusal("heads", f"heads {heads} does not divide hidden {keys['hidden']}: give head_dim")
    if keys.get("window_layers") and not keys.get("window"):
        raise refusal("window_layers", "window_layers needs a window: give its length in tokens")
    if (special := keys.get("window_layers", 0) + keys.get("linear_layers", 0)) > keys["layers"]:
        raise refusal(
            "window_layers" if keys.get("window_layers") else "linear_layers",
            f"window_layers and linear_layers come to {special}, and layers is {keys['layers']}: lower them",
        )
    if not experts:
        for key in filter(keys.get, _MIXTURE):
            raise refusal(key, f"{key} is for a mixture: give experts too")
    elif not 1 <= keys["active_experts"] <= experts:
        raise refusal("active_experts", f"active_experts must be from 1 to experts, which is {experts}")
    elif heads % (keys.get("etp") or 1):
        raise refusal("etp", f"etp {keys['etp']} must divide tp, and so heads {heads}: change it")
    elif not keys["expert_ffn"]:
        raise refusal("expert_ffn", "expert_ffn must be 1 or more in a mixture")
    elif keys.get("dense_layers", 0) >= keys["layers"]:
        raise refusal("dense_layers", f"dense_layers must be fewer than layers, which is {keys['layers']}")


def _check_other_work(keys: Mapping[str, Any], refusal: _Refusal) -> None:
    remedy = f"give layers and hidden, a config, or a preset ({presets.names()})"
    if not any(map(keys.get, ["flops_per_step", "bytes_per_step", "step_times"])):
        problem = f"model {quote(keys['model'])} is no preset" if "model" in keys else "no work is described"
        raise refusal(
            "model", f"{problem}: under `workload` {remedy}; or, for other work, flops_per_step or step_times"
        )
    for key in filter(keys.get, ["tokens", "seq_len", "output_len", "cache_precision"]):
        raise refusal(key, f"{key} is for a transformer: {remedy}")
    for key in filter(keys.get, ["input_rate", "input_rate_per_node"]):
        if "global_batch" not in keys:
            raise refusal(key, f"{key} is in samples a second: give global_batch, the samples in a step")


def _workload(keys: Mapping[str, Any], model: Transformer | None) -> Workload:
    named = {_FIELDS.get(key, key): value for key, value in keys.items()}
    return Workload(
        transformer=model,
        split=Split(**{key: value for key, value in keys.items() if key in SPLIT}),
        **{name: value for name, value in named.items() if name in Workload.__dataclass_fields__},
    )
