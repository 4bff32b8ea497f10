"""Finds how each layer of a config mixes its tokens, which configs say in a dozen ways."""

from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any, NamedTuple

from phalanx_common.errors import InputError
from phalanx_common.inputs import fields
from phalanx_common.inputs.escaping import quote
from phalanx_common.workloads.huggingface.config import Config


class Kind(Enum):
    FULL = "full"
    WINDOW = "window"
    LINEAR = "linear"  # It keeps a state of a fixed size, as do Mamba and a short convolution.
    MLP = "mlp"
    EXPERTS = "experts"


class Layers(NamedTuple):
    mixers: list[Kind]
    # Some models list their MLPs as layers of their own. Otherwise this is empty, and each mixer has one.
    mlps: list[Kind]


_KINDS = {
    name: kind
    for kind, names in {
        Kind.FULL: "full_attention attention global indexed_attention deepseek_sparse_attention * G",
        Kind.WINDOW: "sliding_attention chunked_attention local L",
        Kind.LINEAR: "linear_attention mamba conv M",
        Kind.MLP: "mlp -",
        Kind.EXPERTS: "moe E",
    }.items()
    for name in names.split()
}
# In these classes one layer in so many is full, though their older files do not say so.
_FULL_EVERY = {"gemma2": 2, "gpt_oss": 2, "gemma3_text": 6, "gemma4_text": 6}


def of(config: Config, family: str, shape: Mapping[str, Any]) -> Layers:
    count = shape["layers"]
    if not (found := listed(config)):
        is_full, others = _rule(config, family)
        return Layers([Kind.FULL if is_full(layer) else others for layer in range(count)], [])
    name, kinds = found
    if len(kinds) < count:
        raise InputError(f"{config.place(name)}: {name} lists {len(kinds)} of {count} layers: complete it")
    mlps: list[Kind] = [kind for kind in kinds[:count] if kind in (Kind.MLP, Kind.EXPERTS)]
    if 2 * mlps.count(Kind.EXPERTS) > count or len(mlps) == count:
        raise config.refusal(name, "an MLP with no attention or state-space layer before it")
    return Layers([kind for kind in kinds[:count] if kind not in (Kind.MLP, Kind.EXPERTS)], mlps)


def listed(config: Config) -> tuple[str, list[Kind]] | None:
    """Returns the field that lists every layer, and its kinds."""
    for name in ("layer_types", "layers_block_type", "hybrid_override_pattern", "attention_layers"):
        value = config.raw(name)
        if words := list(value) if isinstance(value, str) else config.get(name, fields.list_of(fields.text)):
            for word in words:
                if word not in _KINDS:
                    raise config.refusal(name, f"a layer of the kind {quote(word)}")
            return name, [_KINDS[word] for word in words]
    return None


def window(config: Config) -> int:
    if not config.flag("use_sliding_window", default=True):
        return 0
    # This layout gives the span on both sides of a token, and a decoder sees one side.
    one_side = config.count("local_attention") // 2 if config.has("global_attn_every_n_layers") else 0
    return config.count("sliding_window attention_chunk_size sliding_window_size window_size", one_side)


def _rule(config: Config, family: str) -> tuple[Callable[[int], bool], Kind]:
    """Returns a test of whether a layer has full attention, and the kind of the other layers."""
    if (numbers := config.layer_numbers("attn_layer_indices full_attn_idxs")) is not None:
        return numbers.__contains__, Kind.LINEAR
    if "attn_layer_indices" in config.values:  # It is null, so no layer has attention.
        return (lambda layer: False), Kind.LINEAR
    if from_one := config.layer_numbers("linear_attn_config.full_attn_layers"):
        return (lambda layer: layer + 1 in from_one), Kind.LINEAR
    if marks := config.get("attn_type_list", fields.list_of(fields.text)):
        return (lambda layer: marks[layer % len(marks)] == "1"), Kind.LINEAR
    if period := config.count("attn_layer_period"):
        offset = config.count("attn_layer_offset")
        return (lambda layer: layer % period == offset), Kind.LINEAR
    if every := config.count("full_attention_interval", 4 if config.has("linear_num_value_heads") else 0):
        return (lambda layer: (layer + 1) % every == 0), Kind.LINEAR
    if not window(config):
        return (lambda layer: True), Kind.WINDOW
    if isinstance(pattern := config.raw("sliding_window_pattern"), str) and pattern.isalpha():
        return (lambda layer: pattern[layer % len(pattern)] == "G"), Kind.WINDOW
    if marks := config.get("hybrid_layer_pattern", fields.list_of(fields.text)):
        return (lambda layer: marks[layer % len(marks)] == "0"), Kind.WINDOW
    usual = 4 if config.has("attention_chunk_size") else _FULL_EVERY.get(family, 0)
    if every := config.count(
        "sliding_window_pattern global_attn_every_n_layers no_rope_layer_interval", usual
    ):
        return (lambda layer: (layer + 1) % every == 0), Kind.WINDOW
    first = config.count("max_window_layers")
    return (lambda layer: layer < first), Kind.WINDOW
