import json
from pathlib import Path

import pytest

from phalanx import spec
from phalanx_common import workloads
from phalanx_common.errors import InputError
from phalanx_common.inputs.yamlfile import read_mapping
from phalanx_common.workloads import keys, spellings
from phalanx_proto.convert import from_message
from phalanx_proto.workload import Precision, Recompute, Sharding, Split, Workload
from phalanx_scheduler.cost import shapes

SMALL = {"layers": 4, "hidden": 1024}


def sized(layers, hidden, heads, vocab, **others):
    named = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    return {**named, "vocab_size": vocab, **others}


def grouped(layers, hidden, heads, kv_heads, ffn, vocab, **others):
    return sized(layers, hidden, heads, vocab, num_key_value_heads=kv_heads, intermediate_size=ffn, **others)


def mixture(active, width, **others):
    return {"num_experts_per_tok": active, "moe_intermediate_size": width, **others}


LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
CONFIGS = {  # With the billions of parameters that each model is published with.
    "llama": (grouped(32, 4096, 32, 8, 14336, 128256, max_position_embeddings=131072), 8.03),
    "mistral": (grouped(40, 5120, 32, 8, 14336, 131072, head_dim=128), 12.2),
    "mixtral": (grouped(32, 4096, 32, 8, 14336, 32000, num_local_experts=8, num_experts_per_tok=2), 46.7),
    "qwen2": (grouped(24, 896, 14, 2, 4864, 151936, tie_word_embeddings=True), 0.494),
    "qwen3": (grouped(64, 5120, 64, 8, 25600, 151936, head_dim=128), 32.8),
    "qwen2_moe": (
        grouped(24, 2048, 16, 16, 5632, 151936)
        | mixture(4, 1408, num_experts=60, shared_expert_intermediate_size=5632),
        14.3,
    ),
    "qwen3_moe": (
        grouped(94, 4096, 64, 4, 12288, 151936, head_dim=128)
        | mixture(8, 1536, num_experts=128, decoder_sparse_step=1, mlp_only_layers=[]),
        235,
    ),
    "deepseek_v2": (
        grouped(27, 2048, 16, 16, 10944, 102400, q_lora_rank=None, **LATENT)
        | mixture(6, 1408, n_routed_experts=64, n_shared_experts=2, first_k_dense_replace=1),
        15.7,
    ),
    "deepseek_v3": (
        grouped(61, 7168, 128, 128, 18432, 129280, q_lora_rank=1536, **LATENT)
        | mixture(8, 2048, n_routed_experts=256, n_shared_experts=1, first_k_dense_replace=3),
        671,
    ),
    "chatglm": (
        {"num_layers": 28, "hidden_size": 4096, "ffn_hidden_size": 13696, "num_attention_heads": 32}
        | {"multi_query_attention": True, "multi_query_group_num": 2, "padded_vocab_size": 65024},
        6.24,
    ),
    "gpt2": ({"n_layer": 48, "n_embd": 1600, "n_head": 25, "n_inner": None, "vocab_size": 50257}, 1.56),
    "gpt_neox": (sized(44, 6144, 64, 50432, intermediate_size=24576), 20.6),
    "opt": (sized(40, 5120, 40, 50272, ffn_dim=20480), 12.9),
    "bloom": ({"n_layer": 70, "n_embed": 14336, "n_head": 112, "vocab_size": 250880}, 176),
    "falcon": (sized(32, 4544, 71, 65024, multi_query=True, num_kv_heads=71), 6.92),
    "mpt": (
        {"n_layers": 32, "d_model": 4096, "n_heads": 32, "expansion_ratio": 4, "vocab_size": 50432},
        6.65,
    ),
    "gemma": (grouped(28, 3072, 16, 16, 24576, 256000), 8.54),
    "phi": (sized(32, 2560, 32, 51200, intermediate_size=10240, num_key_value_heads=None), 2.78),
    "phi3": (grouped(32, 3072, 32, 32, 8192, 32064), 3.82),
}
DELTA_RULE = {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
GEMMA_4 = {"hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6, "tie_word_embeddings": True}
GEMMA_4 |= {"head_dim": 256, "global_head_dim": 512, "attention_k_eq_v": True, "sliding_window": 1024}
FIVE_TO_ONE = ["sliding_attention"] * 5 + ["full_attention"]
NAMELESS = {  # These have no model_type. Each has its published billions, and keys that it must give.
    "gpt-oss-120b": (
        grouped(36, 2880, 64, 8, 2880, 201088, head_dim=64, num_local_experts=128, experts_per_token=4)
        | {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 18},
        116.8,
        {"active_experts": 4, "window": 128, "window_layers": 18},
    ),
    "Llama 4 Maverick": (
        grouped(48, 5120, 40, 8, 8192, 202048, num_local_experts=128, num_experts_per_tok=1)
        | {"intermediate_size_mlp": 16384, "interleave_moe_layer_step": 2, "attention_chunk_size": 8192},
        400,
        {"dense_layers": 24, "shared_experts": 1, "ffn": 16384, "window_layers": 36},
    ),
    "GLM-4.7": (
        grouped(92, 5120, 96, 8, 12288, 151552, head_dim=128, num_nextn_predict_layers=1)
        | mixture(8, 1536, n_routed_experts=160, n_shared_experts=1, first_k_dense_replace=3),
        355,
        {"mtp_layers": 1},
    ),
    "Qwen3.5-27B": (
        grouped(64, 5120, 24, 4, 17408, 248320, head_dim=256, full_attention_interval=4)
        | {"linear_num_value_heads": 48, **DELTA_RULE},
        27,
        {"linear_layers": 48},
    ),
    "Qwen3.5-397B": (
        sized(
            60, 4096, 32, 248320, num_key_value_heads=2, head_dim=256, linear_num_value_heads=64, **DELTA_RULE
        )
        | mixture(10, 1024, num_experts=512, shared_expert_intermediate_size=1024),
        397,
        {"linear_layers": 45, "shared_experts": 1},
    ),
    "DeepSeek-V3.2": (
        CONFIGS["deepseek_v3"][0] | {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128},
        671,
        {"selected_keys": 2048},
    ),
    "Gemma 4 31B": (
        grouped(60, 5376, 32, 16, 21504, 262144, num_global_key_value_heads=4, **GEMMA_4)
        | {"layer_types": FIVE_TO_ONE * 10},
        30.7,
        {"window_layers": 50, "gated_mlp": True},
    ),
    "Gemma 4 26B": (
        grouped(30, 2816, 16, 8, 2112, 262144, num_global_key_value_heads=2, **GEMMA_4)
        | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
        | {"layer_types": FIVE_TO_ONE * 5},
        25.2,
        {"active_experts": 8, "shared_experts": 3},
    ),
    "Nemotron 3 Nano": (
        grouped(
            52, 2688, 32, 2, 1856, 131072, head_dim=128, mlp_hidden_act="relu2", tie_word_embeddings=False
        )
        | mixture(6, 1856, n_routed_experts=128, moe_shared_expert_intermediate_size=3712)
        | {"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8}
        | {"hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME"},
        31.6,
        {"layers": 29, "linear_layers": 23, "gated_mlp": False},
    ),
}
SILU = grouped(4, 512, 8, 2, 1024, 1000, hidden_act="silu", tie_word_embeddings=False)
SAVED = {"transformers_version": "5.0.0"}
MAMBA = {"mamba_n_heads": 16, "mamba_d_head": 64, "mamba_d_state": 64, "mamba_expand": 2}
BUILT = {  # Each has the parameters of the model that transformers builds from it.
    "no layer with attention": (SILU | MAMBA | {"attn_layer_indices": None}, 13_933_760),
    "latent attention with wide queries": (
        SILU | LATENT | {"num_key_value_heads": 8, "q_lora_rank": 768},
        21_087_744,
    ),
    "a shared expert that is not stated": (
        SILU | {"num_experts": 4, "moe_topk": 2, "head_dim": 64},
        35_116_032,
    ),
    "a plain MLP with no activation": (
        SAVED | {"n_layer": 4, "n_embd": 512, "n_head": 8, "dff": 3072, "vocab_size": 1000},
        17_321_960,
    ),
}


@pytest.fixture
def from_config(tmp_path):
    def read(config, **others):
        (tmp_path / "config.json").write_text(json.dumps(config, indent=2))
        return workloads.read({"config": tmp_path, **others})

    return read


@pytest.mark.parametrize(
    ("name", "total_b", "active_b"),
    [
        ("GPT-3 175B", 175, 175),
        ("meta-llama/Meta-Llama-3-8B-Instruct", 8.03, 8.03),
        ("llama3-70b", 70.6, 70.6),
        ("Llama 3.1 405B", 405, 405),
        ("mistralai/Mixtral-8x7B-v0.1", 46.7, 12.9),
        ("mixtral_8x22b", 141, 39),
        ("DeepSeek V3", 671, 37.5),  # Its publisher rounds this down to 37.
        ("THUDM/chatglm2-6b", 6.24, 6.24),
    ],
)
def test_presets_have_the_published_parameters(name, total_b, active_b):
    model = workloads.read(name).transformer
    looked_up = 0 if model.tied_embeddings else model.vocab * model.hidden  # Publishers count this table too.
    assert shapes.total_parameters(model) / 1e9 == pytest.approx(total_b, rel=0.01)
    assert (shapes.active_parameters(model) + looked_up) / 1e9 == pytest.approx(active_b, rel=0.01)


@pytest.mark.parametrize("family", CONFIGS)
def test_configs_have_the_published_parameters(family, from_config):
    config, total_b = CONFIGS[family]
    model = from_config({"model_type": family, **config}).transformer
    assert shapes.total_parameters(model) / 1e9 == pytest.approx(total_b, rel=0.01)


@pytest.mark.parametrize("name", NAMELESS)
def test_a_config_is_read_by_its_fields(name, from_config):
    config, total_b, expected = NAMELESS[name]
    model = from_config({"text_config": config}).transformer
    assert shapes.total_parameters(model) / 1e9 == pytest.approx(total_b, rel=0.01)
    assert {key: getattr(model, key) for key in expected} == expected


@pytest.mark.parametrize("name", BUILT)
def test_a_config_has_the_parameters_of_the_built_model(name, from_config):
    config, total = BUILT[name]
    assert shapes.total_parameters(from_config(config).transformer) == pytest.approx(total, rel=0.003)


def test_a_complete_config_must_tell_whether_its_mlp_is_gated(from_config):
    config = SAVED | sized(2, 512, 8, 1000, dim_ff=1280, dim_head=32)
    with pytest.raises(InputError, match=r'names no activation.*add "hidden_act"'):
        from_config(config)
    model = from_config(config | {"hidden_act": "relu"}).transformer
    assert (model.gated_mlp, model.ffn, model.head_dim) == (False, 1280, 32)
    assert from_config(config | {"use_swiglu": True}).transformer.gated_mlp


def test_shared_experts_may_be_listed_for_each_layer(from_config):
    config = SILU | {"num_experts": 4, "moe_topk": [2] * 4, "num_shared_expert": [3] * 4}
    assert from_config(config).transformer.shared_experts == 3


def test_local_layers_have_a_window(from_config):
    model = from_config(SILU | {"attention_layers": ["global", "local"] * 2, "window_size": 256}).transformer
    assert (model.window, model.window_layers) == (256, 2)


@pytest.mark.parametrize(("version", "tied"), [("4.50.0", False), ("5.0.0", True)])
def test_the_version_decides_between_two_tyings(version, tied, from_config):
    config = {"transformers_version": version, "tie_word_embeddings": True, "text_config": SILU}
    assert from_config(config).transformer.tied_embeddings is tied


def test_a_mixture_can_be_made_shallower_or_dense(from_config):
    alternating = NAMELESS["Llama 4 Maverick"][0]
    assert from_config(alternating, layers=8).transformer.dense_layers == 4
    assert from_config(alternating, window=0).transformer.window_layers == 0
    for layers, dense in [(8, 3), (2, 1)]:
        assert workloads.read({"preset": "deepseek-v3", "layers": layers}).transformer.dense_layers == dense
    assert workloads.read({"preset": "mixtral", "experts": 0}).transformer.active_experts == 0


def test_a_nested_config_takes_the_tying_from_above(from_config):
    nested = {"text_config": grouped(36, 2560, 32, 8, 9728, 151936, head_dim=128, zero_expert_num=0)}
    assert not from_config(nested).transformer.tied_embeddings
    assert from_config(nested | {"tie_word_embeddings": True}).transformer.tied_embeddings


def test_a_window_counts_only_where_the_config_uses_it(from_config):
    config = CONFIGS["mistral"][0] | {"sliding_window": 4096}
    assert from_config(config).transformer.window_layers == 40
    assert from_config(config | {"use_sliding_window": False}).transformer.window == 0
    assert from_config(config | {"model_type": "gemma2"}).transformer.window_layers == 20


def test_the_rest_of_a_config_follows_the_keys_that_override_it(from_config):
    config = NAMELESS["Qwen3.5-27B"][0]
    assert from_config(config, layers=8).transformer.linear_layers == 6
    assert from_config(config, hidden=1024).transformer.attention_params == 0


def test_a_config_and_its_preset_are_one_model(from_config):
    for family, preset in [("deepseek_v3", "deepseek-v3"), ("chatglm", "chatglm2"), ("llama", "llama3-8b")]:
        work = from_config({"model_type": family, **CONFIGS[family][0]})
        assert work.transformer == workloads.read(preset).transformer
    assert work.seq_len == 8192


@pytest.mark.parametrize(
    ("attention", "kv_heads"),
    [
        ({"model_type": "falcon", "new_decoder_architecture": True, "num_kv_heads": 8}, 8),
        ({"model_type": "falcon", "multi_query": False}, 16),
        ({"model_type": "mpt", "attn_config": {"attn_type": "multiquery_attention"}}, 1),
        ({"model_type": "mpt", "attn_config": {"attn_type": "grouped_query_attention", "kv_n_heads": 4}}, 4),
    ],
)
def test_configs_say_their_attention_in_many_ways(attention, kv_heads, from_config):
    assert from_config(sized(2, 1024, 16, 1000, **attention)).transformer.kv_heads == kv_heads


@pytest.mark.parametrize("window", [{"sliding_window": 64}, {"local_attention": 128}])
def test_a_decoder_that_is_named_after_an_encoder_is_read(window, from_config):
    config = sized(22, 768, 12, 50368, intermediate_size=1152, hidden_activation="gelu", **window)
    config |= {"model_type": "modernbert-decoder", "global_attn_every_n_layers": 3}
    model = from_config(config).transformer
    assert shapes.total_parameters(model) == pytest.approx(149.7e6, rel=0.02)
    assert model.window == 64
    with pytest.raises(InputError, match="has an encoder"):
        from_config(config | {"model_type": "modernbert"})


def test_only_a_cache_may_hold_integers():
    assert workloads.read(SMALL | {"output_len": 9, "cache_precision": "int8"}).cache_precision.bytes == 1
    with pytest.raises(InputError, match="bf16, fp16, fp8 or fp32"):
        workloads.read(SMALL | {"precision": "int8"})


def test_a_nested_config_leaves_out_its_defaults(from_config):
    nested = {"model_type": "llama", "vocab_size": 32064}
    model = from_config({"model_type": "llava", "hidden_size": 8, "text_config": nested}).transformer
    assert (model.layers, model.hidden, model.ffn, model.vocab) == (32, 4096, 11008, 32064)


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"model_type": "roberta"}, "line 2: 'roberta' has an encoder.*flops_per_step"),
        (SILU | {"type_vocab_size": 2}, "has an encoder"),
        (SILU | {"clamp_len": -1}, "clamp_len: attention with a recurrent memory"),
        (SILU | {"num_random_blocks": 3}, "attention to random blocks"),
        (SILU | {"adapter_reduction_factor": 2}, "an adapter for each language"),
        (
            SILU | {"moe_num_experts": 8, "moe_top_k": 4, "kv_channels": 64, "activation_function": "silu"},
            "attention whose heads are routed experts",
        ),
        ({"state_size": 16}, "line 2: state_size: a model of state-space layers alone cannot be modelled"),
        (sized(2, 64, 2, 9, layer_types=["full_attention", "odd"]), "layer_types: a layer of the kind 'odd'"),
        (sized(2, 64, 2, 9, layer_types=["full_attention"]), "layer_types lists 1 of 2 layers"),
        (sized(2, 64, 2, 9, cross_attention_layers=[1]), "cross-attention cannot be modelled"),
        (sized(2, 64, 2, 9, num_odd_experts=8), "num_odd_experts: a mixture that is described in this way"),
        (sized(2, 64, 2, 9, hidden_act="silu"), "has no intermediate_size"),
        ({"model_type": "llama", "hidden_size": 8}, "has no num_hidden_layers"),
        ({"model_type": "llama", "hidden_size": [8]}, "line 3: hidden_size: expected a whole number"),
    ],
)
def test_a_config_that_cannot_be_used_says_why(config, complaint, from_config):
    with pytest.raises(InputError, match=f"config.json.*{complaint}"):
        from_config(config)


def test_what_is_left_out_gets_usual_values_that_are_reported():
    reading = workloads.resolve({"layers": 24, "hidden": 2048, "vocab": 32000, "dp": 3})
    assert reading.defaults == {
        "ffn": 8192,
        "heads": 16,
        "kv_heads": 16,
        "head_dim": 128,
        "gated_mlp": False,
        "tied_embeddings": True,
        "seq_len": 2048,
        "global_batch": 2049,
        "kernels": "fused",
    }


@pytest.mark.parametrize("params_b", [0.125, 0.35, 1.3, 7, 70, 1000])
def test_a_number_of_parameters_is_enough(params_b):
    model = workloads.read({"params_b": params_b}).transformer
    assert shapes.total_parameters(model) / 1e9 == pytest.approx(params_b, rel=0.12)


def test_keys_override_a_preset_and_model_is_otherwise_a_label():
    work = workloads.read({"model": "Llama3-70B", "layers": 40, "TP": "8", "sharding": "fsdp FULL_SHARD"})
    assert (work.transformer.layers, work.transformer.hidden) == (40, 8192)
    assert work.split == Split(tp=8, sharding=Sharding.FSDP)
    assert workloads.read({"model": "Llama3-70B", **SMALL}).transformer.ffn == 4096


def test_tokens_become_steps():
    for tokens in ["300B", "3e11", 3e11, "0.3 T"]:
        assert workloads.read({"preset": "gpt3", "tokens": tokens}).steps == 95_368
    served = {"prompt_len": 500, "output_len": 100, "global_batch": 10, "tokens": "1M"}
    assert workloads.read(SMALL | served).steps == 1000


def test_other_work():
    given = {"flops_per_step": "2 TFLOP", "allreduce": "100M", "step_times": {"H100": "400ms"}, "steps": "5k"}
    assert workloads.read(given | {"stacks": "CUDA, ONNX Runtime, our_own"}) == Workload(
        flops_per_step=2e12,
        allreduce_bytes=100 * 2**20,
        step_times_s={"H100": 0.4},
        steps=5000,
        stacks=("cuda", "onnx-runtime", "our-own"),
    )


@pytest.mark.parametrize(
    ("parse", "meaning", "words"),
    [
        (spellings.precision, Precision.BF16, ["BF16", "amp_bf16", "bf16-mixed", "torch.bfloat16"]),
        (spellings.precision, Precision.FP8, ["fp8-cs", "fp8-mx", "amp_fp8"]),
        (spellings.recompute, Recompute.FULL, ["full", "true", True]),
        (spellings.recompute, Recompute.NONE, ["none", "False", False]),
        (spellings.recompute, Recompute.MOST, ["qkv_proj_offloaded"]),
        (spellings.sharding, Sharding.FSDP, ["zero3", "fsdp FULL_SHARD"]),
        (spellings.sharding, Sharding.ZERO2, ["ZeRO-2", "SHARD_GRAD_OP"]),
        (spellings.sharding, Sharding.HSDP, ["HYBRID_SHARD"]),
    ],
)
def test_words(parse, meaning, words):
    assert set(map(parse, words)) == {meaning}


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ("llama3-7b", "unknown preset 'llama3-7b'.*Llama-3-8B"),
        ({"model": "lama"}, "'lama' is no preset"),
        ([1], "expected a preset's name, or keys"),
        ({"layer": 2}, "did you mean 'layers'"),
        ({"layers": 2}, "needs hidden"),
        (SMALL | {"heads": 7}, "heads 7 does not divide hidden 1024"),
        (SMALL | {"heads": 8, "kv_heads": 3}, "kv_heads 3 does not divide heads 8"),
        (SMALL | {"active_experts": 2}, "give experts too"),
        (SMALL | {"experts": 4, "active_experts": 5}, "from 1 to experts"),
        (SMALL | {"experts": 4, "dense_layers": 4}, "fewer than layers"),
        (SMALL | {"window_layers": 2}, "window_layers needs a window"),
        (SMALL | {"window": 0, "window_layers": 2}, "window_layers needs a window"),
        (SMALL | {"experts": 4, "etp": 3}, "etp 3 must divide tp, and so heads 8"),
        (SMALL | {"linear_layers": 5}, "come to 5, and layers is 4"),
        (SMALL | {"steps": 1, "tokens": 1}, "keep one"),
        (SMALL | {"n_accel": 8}, "write `gpus` beside `workload`"),
        (SMALL | {"flops_per_step": 1}, "remove it, or the shape"),
        (SMALL | {"precision": "int4"}, "expected bf16, fp16, fp8 or fp32"),
        ({"step_times": {"H100": 2}}, "H100: '2' has no unit"),
        ({"flops_per_step": 1e9, "input_rate": 10}, "give global_batch"),
        ({"flops_per_step": 1e9, "tokens": 10}, "for a transformer"),
    ],
)
def test_bad_keys(values, complaint):
    with pytest.raises(InputError, match=complaint):
        workloads.read(values)


@pytest.mark.parametrize("key", sorted(keys.KEYS.keys() - {"model", "preset", "config"}))
def test_no_key_takes_a_number_out_of_range(key):
    for value in [-1, 1e300, float("nan"), 10**400]:
        with pytest.raises(InputError, match=f"^{key}: "):
            workloads.read(SMALL | {key: value})


def test_every_key_is_documented():
    page = (Path(__file__).parents[2] / "docs/planning.md").read_text()
    assert [key for key in keys.KEYS if f"`{key}`" not in page] == []


def test_a_job_carries_its_workload_to_the_scheduler():
    values = {"preset": "mixtral", "ep": 8, "recompute": "full", "stacks": ["cuda"]}
    built = spec.build(spec.read({"command": ["true"], "workload": values}))
    assert from_message(Workload, built.workload) == workloads.read(values)
    assert not spec.build(spec.read({"command": ["true"]})).HasField("workload")


def test_a_job_file_finds_a_config_beside_it_and_names_its_lines(tmp_path):
    (tmp_path / "model.json").write_text(json.dumps({"model_type": "gpt2", **CONFIGS["gpt2"][0]}))
    (job := tmp_path / "job.yaml").write_text("workload:\n  config: model.json\n")
    assert spec.read(spec.from_file(read_mapping(job), tmp_path))["workload"].transformer.layers == 48
    job.write_text("gpus: 8\nworkload:\n  config: model.json\n  tp: many\n")
    with pytest.raises(InputError, match=r"job\.yaml, line 4: tp: expected a whole number from 1"):
        spec.from_file(read_mapping(job), tmp_path)
