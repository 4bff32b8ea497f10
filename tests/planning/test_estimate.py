import csv
import json
import subprocess
import sys
from dataclasses import replace

import pytest

from phalanx_common.errors import InputError
from phalanx_proto.workload import Kernels, Precision, Recompute, Sharding, Split, Transformer
from phalanx_scheduler import cluster_config
from phalanx_scheduler.cost import recipes, shapes
from phalanx_tools.planner import runs
from tests.support.shared import data

GPT = {"layers": 32, "hidden": 4096, "seq_len": 2048, "global_batch": 64, "accelerator": "h100", "n_accel": 8}
TABLES = {  # Whether the models are gated, and their kernels.
    "korthikanti_2022": (False, Kernels.UNFUSED),
    "megatron_sc21_table1": (False, Kernels.UNFUSED),
    "mosaic_a100_80gb": (False, Kernels.FLASH),
    "mosaic_h100_bf16": (False, Kernels.FLASH),
    "mosaic_h100_fp8": (False, Kernels.FLASH),
    "llama3_405b": (True, Kernels.FUSED),
    "maxtext_tpu_v5e": (True, Kernels.FUSED),
    "megatron_bridge_llama3": (True, Kernels.FUSED),
}


@pytest.fixture
def write(tmp_path):
    def write(*rows):
        with (path := tmp_path / "runs.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, dict.fromkeys(key for row in rows for key in row))
            writer.writeheader()
            writer.writerows(rows)
        return path

    return write


@pytest.fixture
def run(write):
    return lambda **cells: runs.read(write(GPT | cells), cluster_config.load())[0]


@pytest.fixture
def warned(write):
    def warned(**cells):
        texts = []
        return runs.read(write(GPT | cells), cluster_config.load(), warn=texts.append)[0], "\n".join(texts)

    return warned


def best(run):
    return recipes.usual(run.workload, run.count, run.system)


def phalanx(*arguments):
    command = [sys.executable, "-m", "phalanx", "estimate", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_a_bare_row_gets_usual_values(run):
    bare = run()
    assert bare.workload.transformer == Transformer(32, 4096, 16384, 32, 32, 128, 50257, tied_embeddings=True)
    assert bare.workload.split == Split(tp=1, pp=1, cp=1, dp=8, ep=1)
    assert (bare.line, bare.workload.precision, bare.measured_s) == (2, Precision.BF16, None)
    assert run(n_accel="", dp=4, tp=2, pp=2).count == 16
    assert run(hidden=2304, tp=8).workload.transformer.heads == 16


@pytest.mark.parametrize(
    ("cells", "gated", "head_dim"),
    [
        ({"params_b": 7}, False, 128),
        ({"params_b": 7, "ffn": 11008, "vocab": 32000}, True, 128),
        ({"params_b": 16, "ffn": 28672, "heads": 64, "vocab": 32000}, True, 128),
        ({"params_b": 13.3, "ffn": 11008, "heads": 64}, True, 256),
        ({"params_b": 1.24, "layers": 16, "hidden": 2048, "ffn": 8192, "heads": 32, "kv_heads": 8,
          "vocab": 128256}, True, 64),
        ({"params_b": 1.44, "layers": 24, "hidden": 2048, "ffn": 8192, "seq_len": 65536}, False, 128),
        ({"params_b": 47, "ffn": 14336, "kv_heads": 8}, True, 128),
        ({"kv_heads": 8}, True, 128),
        ({"ffn": 11008}, True, 128),
        ({"ffn": 11008, "params_b": 7, "gated_mlp": "0.0", "head_dim": 64}, False, 64),
    ],
)  # fmt: skip
def test_the_parameter_count_gives_away_the_shape(run, cells, gated, head_dim):
    model = run(**cells).workload.transformer
    assert (model.gated_mlp, model.head_dim, model.tied_embeddings) == (gated, head_dim, not gated)


def test_an_empty_ffn_is_solved_only_where_the_usual_one_is_far_off(run):
    assert run(params_b=7).workload.transformer.ffn == 16384
    llama = run(params_b=70.55, layers=80, hidden=8192, kv_heads=8, vocab=128256).workload.transformer
    assert llama.ffn == pytest.approx(28672, rel=0.001)
    mixtral = run(params_b=46.7, kv_heads=8, vocab=32000, experts=8, gated_mlp=1).workload.transformer
    assert (mixtral.expert_ffn, mixtral.active_experts) == (pytest.approx(14336, rel=0.001), 2)


@pytest.mark.parametrize(
    ("cells", "kernels", "sharding"),
    [
        ({"precision": "FP16", "sharding": "ddp"}, Kernels.UNFUSED, Sharding.DDP),
        ({"precision": "fp16", "kv_heads": 8}, Kernels.FUSED, None),
        ({"sharding": "fsdp", "kv_heads": 8}, Kernels.COMPILED, Sharding.FSDP),
        ({"sharding": "fsdp", "kv_heads": 8, "precision": "fp8-cs"}, Kernels.FUSED, Sharding.FSDP),
        ({"output_len": 1, "vocab": 32000}, Kernels.COMPILED, None),
        ({"output_len": 1, "vocab": 128256}, Kernels.FUSED, None),
        ({}, Kernels.FLASH, None),
        ({"sharding": "SHARD_GRAD_OP"}, Kernels.FLASH, Sharding.ZERO2),
        ({"sharding": "fsdp _HYBRID_SHARD_ZERO2"}, Kernels.FLASH, Sharding.HSDP),
        ({"sharding": "ddp"}, Kernels.FUSED, Sharding.ZERO1),
        ({"sharding": "fsdp FULL_SHARD"}, Kernels.FLASH, Sharding.FSDP),
        ({"sharding": "fsdp", "tp": 2}, Kernels.FUSED, Sharding.FSDP),
        ({"sharding": "fsdp", "accelerator": "TPU v5p"}, Kernels.FUSED, Sharding.FSDP),
        ({"sharding": "fsdp", "kernels": "Fused"}, Kernels.FUSED, Sharding.FSDP),
    ],
)
def test_the_recipe_gives_away_the_kernels(run, cells, kernels, sharding):
    work = run(**cells).workload
    assert (work.kernels, work.split.sharding) == (kernels, sharding)


def test_a_compiled_step_takes_its_whole_batch_at_once(run):
    assert best(run(accelerator="v5p")).split.micro_batch == 8
    assert best(run(accelerator="v5p", micro_batch=2)).split.micro_batch == 2


def test_an_open_recipe_is_the_usual_one_if_that_fits(run):
    assert best(run(accelerator="v5p")).split.recompute is Recompute.FULL
    assert best(run(tp=4)).split.micro_batch == 2
    crowded = best(run(accelerator="v5e", global_batch=8192))
    assert crowded.split.micro_batch < 1024
    assert crowded.prediction.memory_bytes <= 16 * 2**30


def test_a_row_with_an_output_is_inference(warned, run):
    served = {"n_accel": 1, "seq_len": 128, "output_len": 128, "global_batch": 1000, "precision": "fp8"}
    row, warnings = warned(**served, tokens_per_s_per_accel=25_600)
    prediction = best(row).prediction
    assert (row.measured_s, warnings) == (5, "")
    assert prediction.step_s == pytest.approx(
        prediction.serving.first_token_s + 127 * prediction.serving.per_token_s
    )
    assert (
        prediction.memory_bytes
        < 80 * 2**30
        < best(run(**served, cache_precision="bf16")).prediction.memory_bytes
    )
    assert run(**served, cache_precision="INT8").workload.cache_precision.bytes == 1
    assert run(**served, tflops_per_accel=100).measured_s is None
    assert not run(output_len=0).workload.is_inference


def test_a_row_of_totals_is_passed_over(write):
    named = {"model": "small"} | GPT
    for total in (
        {"model": "Total", "n_accel": 16},
        {"layers": "Sum:"},
        {"remark": "grand total"},
    ):
        assert len(runs.read(write(named, total, named, total), cluster_config.load())) == 2
    assert len(runs.read(write(named, named | {"model": "Sum"}), cluster_config.load())) == 2


def test_a_row_describes_its_nodes(run):
    assert run(nic_gbps_per_node=800).system.nic_gbps == 100
    small = run(nic_gbps_per_node=800, gpus_per_node=4, oversubscription=3).system
    assert (small.per_node, small.domain, small.nic_gbps, small.oversubscription) == (4, 4, 200, 3)


def test_each_kind_of_measurement_becomes_a_step_time(run):
    bare, tokens = run(), 64 * 2048 / 8
    flops = tokens * shapes.training_flops_per_token(bare.workload.transformer, 2048, causal=False)
    assert run(step_time_s=2, derived_step_time_s=3).measured_s == 2
    assert run(derived_step_time_s=3, tokens_per_s_per_accel=1).measured_s == 3
    assert run(tokens_per_s_per_accel=tokens / 4, tflops_per_accel=1).measured_s == 4
    assert run(tflops_per_accel=400, mfu_pct=1).measured_s == pytest.approx(flops / 400e12)
    assert run(tflops_per_accel=400, flops_count="hardware").measured_s == pytest.approx(flops / 300e12)
    peak = bare.system.accelerator.peak_flops(Precision.BF16)
    assert run(mfu_pct="50%").measured_s == pytest.approx(2 * flops / peak)
    assert run(tflops_per_accel=400, accelerator="v5p").measured_s == pytest.approx(flops / 400e12)
    assert run(tflops_per_accel=400, kernels="fused").measured_s < 0.99 * flops / 400e12


@pytest.mark.parametrize(
    ("cells", "complaint"),
    [
        ({"tp": 3, "heads": 32}, "tp 3 does not divide heads 32"),
        ({"layers": 10, "pp": 8}, "pp 8 does not divide layers 10"),
        ({"micro_batch": 3}, "dp 8 x micro_batch 3 does not divide global_batch 64"),
        ({"tp": 16}, "tp 16 .* does not divide 8 accelerators"),
        ({"dp": 4}, ".* but there are 8 accelerators"),
        ({"heads": 32, "kv_heads": 5}, "kv_heads 5 does not divide heads 32"),
        ({"experts": 2, "active_experts": 4}, "active_experts 4 is more than experts 2"),
        ({"n_accel": ""}, "n_accel and dp are both empty"),
        ({"n_accel": "", "dp": 10**7, "tp": 2}, ".* over the limit of 10,000,000"),
        ({"hidden": ""}, "there is no usual value for hidden"),
        ({"layers": 0}, "layers: expected a whole number from 1 to 10,000"),
        ({"params_b": 0.1}, "params_b 0.1 is far from"),
        ({"accelerator": "Z80"}, "accelerator: .*'Z80'.*H100"),
        ({"accelerator": "A100", "precision": "fp8"}, "A100-80GB has no fp8"),
        ({"global_batch": 3, "tp": 1, "pp": 1}, "dp 8 does not divide global_batch 3"),
        ({"n_accel": 7, "global_batch": 2, "heads": 32}, "dp 7 does not divide global_batch 2"),
        ({"layers": 4, "pp": 8, "step_time_s": 1}, "pp 8 does not divide layers 4"),
        ({"layers": 10, "pp": 3, "step_time_s": 1}, ".* does not divide 8 accelerators"),
        ({"experts": 64, "ep": 16, "tp": 2}, "ep 16 does not divide tp 2 x dp 4"),
        ({"params_b": 1e6}, "params_b .* would take over 10,000 experts"),
        ({"accelerator": "H100-128"}, "accelerator: unknown"),
        ({"output_len": 1, "global_batch": 3, "tp": 1, "pp": 1}, "dp 8 is more than global_batch 3"),
        ({"window_layers": 4}, "window_layers needs a window"),
        (
            {"window": 4, "window_layers": 30, "linear_layers": 3},
            "window_layers and linear_layers come to 33",
        ),
        ({"etp": 2}, "etp 2 needs experts"),
        ({"gated_mlp": 2}, "gated_mlp: expected 0 or 1"),
        ({"flops_count": "all"}, "flops_count: expected model or hardware"),
    ],
)
def test_a_bad_row_is_named_with_its_numbers(run, cells, complaint):
    with pytest.raises(InputError, match=rf"runs\.csv, line 2: {complaint}"):
        run(**cells)


@pytest.mark.parametrize(
    "cells",
    [
        {"layers": 126, "pp": 16, "virtual_stages": 8, "n_accel": 16},
        {"experts": 128, "n_accel": 256, "tp": 2, "pp": 8, "ep": 32},
        {"precision": "fp8-current-scaling"},
        {"accelerator": "v5p-128"},
        {"accelerator": "TPU v5e-16x16"},
    ],
)
def test_what_published_tables_write_is_predicted(warned, cells):
    row, warnings = warned(**cells)
    assert (best(row).prediction.step_s > 0, warnings) == (True, "")


def test_a_zero_is_an_empty_cell(run):
    assert run(cp=0, ep="0.0", mfu_pct="0%", step_time_s=0) == run()


def test_a_batch_smaller_than_the_job_leaves_tp_and_pp_to_the_planner(run):
    split = best(run(n_accel=256)).split
    assert (split.tp * split.pp * split.dp, 64 % split.dp) == (256, 0)
    assert best(run(n_accel=256, tp=2)).split.tp == 2


def test_an_unknown_setting_is_empty_with_one_warning_for_all_its_rows(write):
    done = phalanx(write(*[GPT | {"recompute": "custom", "sharding": "ours"}] * 3), "--json")
    assert len(json.loads(done.stdout)["rows"]) == 3
    recompute, sharding = done.stderr.splitlines()
    assert "line 2 and 2 more: recompute is taken as empty" in recompute
    assert "'ours'" in sharding


def test_a_row_that_evidently_ran_is_rounded_up(warned, run):
    row, warnings = warned(micro_batch=3, tokens_per_s_per_accel=2048)
    assert (row.workload, row.measured_s) == (run(micro_batch=3, global_batch=72).workload, 8)
    assert "predicted as 72" in warnings
    long = {"pp": 8, "virtual_stages": 1, "micro_batch": 1, "global_batch": 1024, "vocab": 128}
    row, warnings = warned(layers=10, step_time_s=1, **long)
    assert "pp 8 does not divide layers 10" in warnings
    even = run(layers=16, **long)
    assert best(row).prediction.step_s == pytest.approx(best(even).prediction.step_s, rel=0.03)


def test_a_mixture_is_known_by_its_parameters(warned):
    mixtral = {"params_b": 47, "ffn": 14336, "kv_heads": 8, "vocab": 32000}
    row, warnings = warned(**mixtral)
    model = row.workload.transformer
    assert (model.experts, model.active_experts, model.expert_ffn) == (8, 2, 14336)
    assert "8 experts with 2 active" in warnings
    spread = warned(**mixtral, ep=16, n_accel=16)[0].workload.transformer
    assert (spread.experts, shapes.total_parameters(spread)) == (16, pytest.approx(47e9, rel=0.01))
    dense, warnings = warned(**mixtral, experts=0)
    assert (dense.workload.transformer.experts, warnings) == (0, "")


def test_json_has_the_rows_in_order_and_marks_what_does_not_fit(write):
    huge = GPT | {"layers": 96, "hidden": 12288, "sharding": "ddp", "recompute": "none"}
    rows = [GPT | {"step_time_s": 2, "colour": "red"}, huge]
    done = phalanx(write(*rows), "--json")
    result = json.loads(done.stdout)
    first, second = result["rows"]
    assert (first["line"], first["fits"], second["fits"], second["error"]) == (2, True, False, None)
    assert first["error"] == pytest.approx(first["step_time_s"] / 2 - 1)
    assert first["memory_gb"] <= 80 < second["memory_gb"]
    assert first["split"]["micro_batch"] >= 1
    assert result["mean_absolute_error"] == abs(first["error"])
    assert "ignored: 'colour'" in done.stderr


def test_the_table_uses_the_sites_accelerator_and_keeps_names_as_text(write, tmp_path):
    (site := tmp_path / "site.yaml").write_text("accelerators:\n  Z80: {like: H100, memory_gb: 4}\n")
    path = write(GPT | {"accelerator": "z80", "model": "a\n\x1b[2J", "step_time_s": 2})
    _, row, _, summary = phalanx(path, "--cluster-file", site).stdout.splitlines()
    assert all(part in row for part in [r"a\n\x1b[2J", "8 x Z80", "does not fit", "2.000 s"])
    assert summary.startswith("Mean absolute error: ")


def test_a_missing_column_is_bad_input(write):
    done = phalanx(write({"layers": 2, "hidden": 256, "seq_len": 8}), "--json")
    assert (done.returncode, done.stdout) == (2, "")
    assert "has no column for global_batch, accelerator" in done.stderr


@pytest.mark.parametrize("name", TABLES)
def test_a_published_table_needs_no_names_or_measurements(write, name):
    path = data(f"throughput/{name}.csv")
    whole = runs.read(path, cluster_config.load(), warn=pytest.fail)
    assert {(run.workload.transformer.gated_mlp, run.workload.kernels) for run in whole} == {TABLES[name]}
    header, *rows = csv.reader(path.read_text().splitlines())
    kept = slice(header.index("params_b"), header.index("step_time_s"))
    blind = write(*(dict(zip(header[kept], row[kept], strict=True)) for row in rows))
    assert runs.read(blind, cluster_config.load()) == [
        replace(run, workload=replace(run.workload, name=""), measured_s=None) for run in whole
    ]


def test_vtrains_table_is_known_by_its_header():
    read = runs.read(
        data("throughput/vtrain/ground_truth_single.csv"), cluster_config.load(), warn=pytest.fail
    )
    first = read[0]
    assert (len(read), first.count, first.system.accelerator.name) == (1440, 2, "A100-80GB")
    assert first.workload.split == Split(1, 2, 1, 1, 1, 1, 8, Recompute.FULL, Sharding.DDP)
    assert (first.workload.kernels, first.measured_s) == (Kernels.UNFUSED, pytest.approx(0.372, abs=0.001))


def test_no_layer_has_the_window_if_the_row_says_so(run):
    assert run(window=128).workload.transformer.window_layers == 32
    assert run(window=128, window_layers=0).workload.transformer.window_layers == 0


def test_a_prompt_may_be_named_as_in_a_workload(write):
    row = {key.replace("seq_len", "prompt_len"): value for key, value in GPT.items()}
    assert runs.read(write(row | {"output_len": 16}), cluster_config.load())[0].workload.seq_len == 2048


def test_shared_experts_are_not_dropped_in_silence(run):
    with pytest.raises(InputError, match="line 2: shared_experts is for a mixture"):
        run(shared_experts=2)


@pytest.mark.parametrize("label", ["Total", "Average"])
def test_a_summary_is_skipped_though_its_label_is_not_in_the_first_column(write, label):
    assert len(runs.read(write(GPT, {"n_accel": 8, "model": label}), cluster_config.load())) == 1
