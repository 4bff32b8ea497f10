"""Defines each key of a workload. The limits are far past any real job and far short of an overflow."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from phalanx_common.errors import InputError
from phalanx_common.inputs import fields
from phalanx_common.inputs.escaping import quote
from phalanx_common.inputs.ranges import real, whole
from phalanx_common.workloads import spellings

Converters = dict[str, Callable[[object], Any]]

NAME_MAX_CHARS = 100
LIST_MAX = 64
ACCELERATORS_MAX = 1_000_000
STEPS_MAX = 10**12
BYTES_MAX = 2**60

_SUFFIXES = {"k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12, "p": 1e15}
_SUFFIXED = re.compile(r"\s*([0-9.]{1,30}) ?([kmbgtp])(?:flops?)?\s*", re.IGNORECASE)


def _name(value: object) -> str:
    if not 0 < len(name := fields.text(value).strip()) <= NAME_MAX_CHARS:
        raise InputError(f"expected a name of 1 to {NAME_MAX_CHARS} characters, got {quote(value)}")
    return name


def _switch(value: object) -> bool:
    """Reads a boolean, which published tables write as 0 or 1."""
    return str(value) == "1" if str(value) in ("0", "1") else fields.boolean(value)


def _amount(least: float, most: float) -> Callable[[object], float]:
    def convert(value: object) -> float:
        suffixed = _SUFFIXED.fullmatch(value) if isinstance(value, str) else None
        try:
            amount = fields.number(suffixed[1] if suffixed else value)
        except InputError:
            raise InputError(f"expected a number such as 5000, 300B or 3e11, got {quote(value)}") from None
        return real(least, most)(amount * _SUFFIXES[suffixed[2].lower()] if suffixed else value)

    return convert


def _steps(value: object) -> int:
    return whole(1, STEPS_MAX)(round(_amount(1, STEPS_MAX)(value), 3))


def _bytes(value: object) -> float:
    """Reads a size. A bare number will do, as the key's name has the unit."""
    try:
        amount = fields.number(value)
    except InputError:
        return float(fields.size(value))
    return real(1, BYTES_MAX)(amount) if amount else 0.0


def _size(value: object) -> float:
    return float(fields.size(value))


def _step_times(value: object) -> dict[str, float]:
    if not isinstance(value, Mapping) or not 0 < len(value) <= LIST_MAX:
        raise InputError(
            f"expected 1 to {LIST_MAX} accelerators with their times, such as {{H100: 0.4s}}, "
            f"got {quote(value)}"
        )
    times = {}
    for key, written in value.items():
        with fields.prefixed("", name := _name(key)):
            times[name] = fields.duration(written)
            if times[name] < 1e-6:
                raise InputError(f"a step takes a microsecond at least, not {quote(written)}")
    return times


def _stacks(value: object) -> tuple[str, ...]:
    names = fields.list_of(_name)(value.split(",") if isinstance(value, str) else value)
    if len(names) > LIST_MAX:
        raise InputError(f"expected {LIST_MAX} stacks at most, got {len(names):,}")
    return tuple(dict.fromkeys(map(spellings.stack, names)))


SHAPE: Converters = {
    "layers": whole(1, 10_000),
    "hidden": whole(1, 1_000_000),
    "ffn": whole(1, 10_000_000),
    "heads": whole(1, 10_000),
    "kv_heads": whole(1, 10_000),
    "head_dim": whole(1, 1_000_000),
    "vocab": whole(1, 10_000_000),
    "gated_mlp": _switch,
    "tied_embeddings": _switch,
    "experts": whole(0, 100_000),
    "active_experts": whole(0, 100_000),
    "shared_experts": whole(0, 100_000),
    "expert_ffn": whole(0, 10_000_000),
    "dense_layers": whole(0, 10_000),
    "kv_latent": whole(0, 1_000_000),
    "q_latent": whole(0, 1_000_000),
    **dict.fromkeys(["window", "selected_keys"], whole(0, 100_000_000)),
    **dict.fromkeys(["window_layers", "linear_layers"], whole(0, 10_000)),
    "mtp_layers": whole(0, 100),
    **dict.fromkeys(["attention_params", "lookup_params"], whole(0, 10**13)),
}
SPLIT: Converters = {
    **dict.fromkeys(["tp", "pp", "cp", "dp", "ep", "etp", "micro_batch"], whole(1, ACCELERATORS_MAX)),
    "virtual_stages": whole(1, 10_000),
    "recompute": spellings.recompute,
    "sharding": spellings.sharding,
}
OTHER_WORK: Converters = {
    "flops_per_step": _amount(1, 1e24),
    "bytes_per_step": _bytes,
    "allreduce": _size,
    "memory": _size,
    "step_times": _step_times,
}
KEYS: Converters = {
    "model": _name,
    "preset": _name,
    "config": fields.text,
    "params_b": real(0.001, 100_000),
    **SHAPE,
    **SPLIT,
    **OTHER_WORK,
    "seq_len": whole(1, 100_000_000),
    "prompt_len": whole(1, 100_000_000),
    "output_len": whole(0, 100_000_000),
    "global_batch": whole(1, 100_000_000),
    "precision": spellings.precision,
    "cache_precision": spellings.cache_precision,
    "kernels": spellings.kernels,
    "steps": _steps,
    "tokens": _amount(1, 1e18),
    "input_rate": real(0.001, 1e12),
    "input_rate_per_node": real(0.001, 1e12),
    "stacks": _stacks,
    "irregular_control_flow": _switch,
}
