"""Translates a config into a workload's keys, by its fields.

A file leaves out what its class has as a default, and older ones often name no activation. Only for those
gaps does `model_type` count, so a model that is not known here is read like any other.
"""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from phalanx_common.errors import InputError
from phalanx_common.inputs import fields, ranges
from phalanx_common.inputs.escaping import quote
from phalanx_common.inputs.yamlfile import Document, read_mapping
from phalanx_common.workloads.huggingface import attention, layer_kinds, mlps
from phalanx_common.workloads.huggingface.config import REMEDY, Config
from phalanx_common.workloads.keys import KEYS, NAME_MAX_CHARS

_NAMES = {
    "layers": "num_hidden_layers n_layer n_layers num_layers",
    "hidden": "hidden_size n_embd n_embed d_model",
    "ffn": "inner_hidden_size intermediate_size ffn_hidden_size ffn_dim n_inner "
    "ffn_config.ffn_hidden_size block_ff_dim dff dim_ff",
    "heads": "num_attention_heads n_head n_heads num_heads attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "v_head_dim head_dim kv_channels attention_head_dim dim_head",
    "vocab": "padded_vocab_size vocab_size",
    "tied_embeddings": "tie_word_embeddings tie_embedding",
    "mtp_layers": "num_nextn_predict_layers mtp_num_hidden_layers num_mtp_modules",
    "seq_len": "max_position_embeddings n_positions seq_length max_seq_len",
}
_GATED = {"gated_mlp": True, "tied_embeddings": False}
_PLAIN = {"gated_mlp": False, "tied_embeddings": True}
_GEMMA = {"gated_mlp": True, "tied_embeddings": True, "head_dim": 256}
_CLASS_DEFAULTS: dict[str, Mapping[str, Any]] = {
    **dict.fromkeys(["llama", "llama4_text", "mistral", "mixtral", "qwen2", "qwen3", "bitnet"], _GATED),
    **dict.fromkeys(["qwen2_moe", "qwen3_moe", "deepseek", "deepseek_v2", "deepseek_v3", "kimi_k2"], _GATED),
    **dict.fromkeys(["chatglm", "glm", "glm4", "phi3", "phimoe", "olmo", "olmo2", "granite"], _GATED),
    **dict.fromkeys(["internlm2", "stablelm", "qwen2_vl", "qwen2_vl_text"], _GATED),
    **dict.fromkeys(["qwen2_5_vl", "qwen2_5_vl_text"], _GATED),
    **dict.fromkeys(["gemma", "gemma2", "gemma3_text", "gemma3n_text", "gemma4_text"], _GEMMA),
    **dict.fromkeys(["gpt2", "gpt_bigcode", "starcoder2", "opt", "bloom", "falcon", "mpt"], _PLAIN),
    **dict.fromkeys(["gpt_neox", "gptj", "phi"], _PLAIN | {"tied_embeddings": False}),
    "modernbert-decoder": _GATED | {"tied_embeddings": True},
}
# A `text_config` is often saved as its differences from these.
_NESTED_DEFAULTS = {
    "llama": {"layers": 32, "hidden": 4096, "ffn": 11008, "heads": 32, "vocab": 32000},
    "mistral": {"layers": 32, "hidden": 4096, "ffn": 14336, "heads": 32, "kv_heads": 8, "vocab": 32000},
    "gemma3_text": {"layers": 26, "hidden": 2304, "ffn": 9216, "heads": 8, "kv_heads": 4, "vocab": 262208},
}
_ENCODERS = ("bert", "t5", "bart", "electra", "vit", "clip", "whisper", "wav2vec")
# Each of these fields belongs to a kind of layer for which the cost model has no formula.
_UNMODELLED = {
    "cross_attention_layers": "cross-attention",
    "compress_rates": "compressed attention",
    "compress_ratios": "compressed attention",
    "zero_expert_num": "a mixture with experts that compute nothing",
    "block_configs": "a layer with a shape of its own",
    "lru_width": "a recurrent layer",
    "chunkwise_kernel": "a recurrent layer",
    "n_recurrent_loops": "a layer that runs more than once",
    "H_cycles": "a layer that runs more than once",
    "num_codebooks": "a decoder of audio codes",
    "num_mem_blocks": "attention that several layers share",
    "altup_num_inputs": "a layer with alternating updates",
    "state_size": "a model of state-space layers alone",
    "attention_hidden_size": "a recurrent or shared attention layer",
    "clamp_len": "attention with a recurrent memory of earlier segments",
    "num_random_blocks": "attention to random blocks",
    "adapter_reduction_factor": "an adapter for each language",
}
_ACTIVATION = (
    "hidden_act hidden_activation mlp_hidden_act activation_function activation ffn_config.ffn_act_fn.name"
)


def is_config(values: Mapping[str, object]) -> bool:
    return not values.keys().isdisjoint(
        ["model_type", "architectures", "text_config", *_NAMES["hidden"].split()]
    )


def read(path: Path) -> dict[str, Any]:
    """Reads a config, given the file or its folder."""
    path = path / "config.json" if os.path.isdir(path) else path
    return keys_of(read_mapping(path), path)


def keys_of(document: Document, path: Path) -> dict[str, Any]:
    """Translate a config into a workload's keys, with the longest context as `seq_len`."""
    config = Config(document)
    family = config.get("model_type", fields.text, "").strip().lower()
    _refuse_unmodelled(config, family)
    keys = _shape(config, family)
    kinds = layer_kinds.of(config, family, keys)
    keys |= attention.heads(config, family)
    keys["layers"] = len(kinds.mixers)
    mixture, spare_params = mlps.keys(config, keys, kinds)
    keys |= mixture
    if attention.has_experts(config, keys):
        raise config.refusal("kv_channels", "attention whose heads are routed experts")
    keys |= attention.keys(config, keys, kinds.mixers, spare_params)
    if width := config.count("hidden_size_per_layer_input"):
        tokens = config.count("vocab_size_per_layer_input", keys.get("vocab", 0))
        keys["lookup_params"] = keys["layers"] * width * tokens
    for key, value in keys.items():
        with fields.prefixed(document.name, f"its fields give {key}"):
            KEYS[key](value)
    return keys | {"model": _label(document, path)}


def _refuse_unmodelled(config: Config, family: str) -> None:
    # Only models of BERT's kind have embeddings for the types of tokens.
    is_encoder = config.has("type_vocab_size") and not config.flag("is_decoder")
    is_encoder |= any(word in family for word in _ENCODERS) and not family.endswith("decoder")
    if is_encoder or config.flag("is_encoder_decoder"):
        raise InputError(
            f"{config.place('model_type')}: {quote(family)} has an encoder, and only decoders are modelled "
            "by their shape: give the workload's flops_per_step or step_times instead"
        )
    for name, layer in _UNMODELLED.items():
        if config.has(name):
            raise config.refusal(name, layer)


def _shape(config: Config, family: str) -> dict[str, Any]:
    keys = dict(_CLASS_DEFAULTS.get(family, {})) | (_NESTED_DEFAULTS.get(family, {}) if config.within else {})
    saved_by = str(config.document.values.get("transformers_version", ""))
    own = config.keys(_NAMES)
    keys |= own
    # Version 4 of the library heeds the language model's own tying, and later ones that of the whole file.
    outer_decides = "tied_embeddings" not in own or (saved_by and not saved_by.startswith("4."))
    if outer_decides and (tied := config.document.values.get("tie_word_embeddings")) in ("true", "false"):
        keys["tied_embeddings"] = tied == "true"
    if "layers" not in keys and (listed := layer_kinds.listed(config)):
        keys["layers"] = len(listed[1])
    for key in ("layers", "hidden", "heads"):
        _require(config, keys, key)
    if ratio := config.get("expansion_ratio", ranges.real(1, 10)):
        keys.setdefault("ffn", round(ratio * keys["hidden"]))
    if "ffn" in keys and config.flag("block_auto_adjust_ff_dim"):  # The width is that of a plain MLP.
        unit = config.count("block_multiple_of") or 256
        keys["ffn"] = unit * math.ceil(2 * keys["ffn"] // 3 / unit)
    if "inner_hidden_size" in config.values:  # Only the first ChatGLM has this key, and a plain MLP.
        keys["gated_mlp"] = False
    if "gated_mlp" not in keys:
        keys["gated_mlp"] = _is_gated(config, keys)
    gated = keys["gated_mlp"]
    if gated and "moe_intermediate_size" not in config.values:
        _require(config, keys, "ffn")
    # Version 4 of the library leaves the key out of a file only if the embeddings are tied.
    keys.setdefault("tied_embeddings", not gated or (saved_by.startswith("4.") and not config.within))
    return keys


def _require(config: Config, keys: Mapping[str, Any], key: str) -> None:
    if key not in keys:
        name = "intermediate_size" if key == "ffn" else _NAMES[key].split()[0]
        raise InputError(f"{config.document.name} has no {name}: add it, or {REMEDY}")


def _is_gated(config: Config, keys: Mapping[str, Any]) -> bool:
    """Tells a gated MLP by its activation."""
    name = config.get(_ACTIVATION, fields.text)
    if name is None:
        return _is_gated_without_activation(config, keys)
    if "gelu" in name.lower():  # It is gated in the models that also have RMS norms.
        return "rms_norm_eps" in config.values
    return any(word in name.lower() for word in ("silu", "swi", "glu", "situ"))


def _is_gated_without_activation(config: Config, keys: Mapping[str, Any]) -> bool:
    if any("swiglu" in name and config.has(name) for name in map(str, config.values)):
        return True
    if config.has("conv_L_cache") or config.has("ffn_config"):  # The MLPs of these layouts are always gated.
        return True
    if config.has("n_embd"):  # The fields are GPT-2's, and so is the MLP.
        return False
    has_gpt_proportions = keys.get("ffn", 4 * keys["hidden"]) == 4 * keys["hidden"] and "kv_heads" not in keys
    # A file that the library saved is complete, so its class fixes the MLP, and a wrong guess would miss the
    # parameters by up to a half. An excerpt that someone wrote has more likely left out the usual activation.
    if "transformers_version" in config.document.values and not has_gpt_proportions:
        raise InputError(
            f"{config.document.name} names no activation, so an MLP with a gate cannot be told from one "
            'without: add "hidden_act": "silu" if it has three matrices, or "relu" if it has two'
        )
    return not has_gpt_proportions


def _label(document: Document, path: Path) -> str:
    folder = Path(os.path.abspath(path)).parent.name
    own = document.values.get("_name_or_path") or (folder if path.name == "config.json" else path.stem)
    return str(own).encode(errors="replace").decode().replace("\0", "")[-NAME_MAX_CHARS:]
