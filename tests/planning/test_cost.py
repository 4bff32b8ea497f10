"""The cost model's formulas: against plain arithmetic, the directions that physics demands, and the data."""

import itertools
import statistics
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.cost import cases
from phalanx_common import workloads
from phalanx_proto.workload import Kernels, Precision, Recompute, Sharding, Split, Transformer, Workload
from phalanx_scheduler import cluster_config
from phalanx_scheduler.cost import experts, layers, memory, money, planner, shapes, splits, uncertainty
from phalanx_scheduler.cost.calibration import Calibration
from phalanx_scheduler.cost.collectives import Group
from phalanx_scheduler.cost.hardware import GIB, System
from phalanx_scheduler.cost.learning import Correction, CorrectionKey, fingerprint
from phalanx_scheduler.cost.predict import memory_bytes, predict
from phalanx_scheduler.cost.roofline import Roofline
from phalanx_scheduler.cost.site import Pool, Site
from tests.support.shared import data

SITE = cluster_config.load()
A100, H100, MI300X = (System.usual(SITE.find(name)) for name in ("A100", "H100", "MI300X"))
IDEAL = Calibration(
    scaleup_share=1, scaleout_share=1, scaleup_latency_s=1e-5, scaleout_latency_s=0, pipelining=0
)
GPT3 = Workload(
    transformer=Transformer(96, 12288, 49152, 96, 96, 128, 51200), seq_len=2048, global_batch=1536
)
LLAMA = Workload(
    transformer=Transformer(32, 4096, 14336, 32, 8, 128, 128256, True), seq_len=8192, global_batch=512
)
SPLIT = Split(8, 8, 1, 16, 1, 1, 1, Recompute.SELECTIVE, Sharding.ZERO1)
ALONE = Split(1, 1, 1, 1, 1, 1, 1)


def test_an_all_reduce_takes_a_latency_and_twice_n_minus_one_nths_of_the_transfer():
    ring = Group(replace(A100, calibration=IDEAL), 8)
    assert ring.all_reduce(3e9) == pytest.approx(1e-5 + 2 * 7 / 8 * 3e9 / 300e9)
    assert ring.all_gather(3e9) == ring.reduce_scatter(3e9) == pytest.approx(ring.all_reduce(3e9) / 2)
    assert ring.send(3e9) == pytest.approx(0.01, rel=0.001)
    assert Group(A100, 1).all_reduce(3e9) == 0


def test_across_nodes_a_reduction_uses_every_card_and_an_all_to_all_cannot_merge():
    system = replace(A100, calibration=replace(IDEAL, tiers_exposed=0))
    assert Group(system, 64).all_reduce(8e9) == pytest.approx(2 * 7 / 8 * 1e9 / 25e9, rel=0.001)
    assert Group(system, 64).all_to_all(8e9) == pytest.approx(7 / 8 * 8e9 / 25e9, rel=0.001)
    thin = replace(system, oversubscription=4)
    assert Group(thin, 64).all_reduce(8e9) == pytest.approx(4 * Group(system, 64).all_reduce(8e9), rel=0.001)
    assert Group(thin, 8).all_reduce(8e9) == Group(system, 8).all_reduce(8e9)


def test_a_pair_in_a_mesh_has_one_link():
    assert Group(replace(MI300X, calibration=IDEAL), 2).all_reduce(64e9) == pytest.approx(1, rel=0.001)


@pytest.mark.parametrize(("name", "link"), [("MI300X", 64e9), ("v5e", 50e9), ("v5p", 100e9)])
def test_a_send_on_a_mesh_or_a_torus_has_one_link(name, link):
    system = replace(System.usual(SITE.find(name)), calibration=IDEAL)
    assert Group(system, 8).send(link) == pytest.approx(1, rel=0.001)


def test_a_token_crosses_the_network_once_for_each_domain_that_wants_it():
    pair = Group(replace(A100, calibration=replace(IDEAL, tiers_exposed=0)), 16)
    assert pair.all_to_all(25e9, copies=8) == pytest.approx(1 - 0.5**8, rel=0.001)


def test_experts_get_their_tokens_in_fp8_and_beside_the_computing():
    work = workloads.read("deepseek-v3")
    split = Split(1, 1, 1, 64, 64, 1, 1, Recompute.NONE, Sharding.ZERO1)
    whole_s, narrow_s = (
        experts.exchange_s(replace(work, precision=each), work.transformer, split, H100, 1 << 16)
        for each in (Precision.BF16, Precision.FP8)
    )
    assert narrow_s == pytest.approx(3 / 4 * whole_s, rel=0.03)
    fused, eager = (
        predict(replace(work, kernels=each), split, H100) for each in (Kernels.FUSED, Kernels.FLASH)
    )
    assert fused.terms.interconnect_s < 0.8 * eager.terms.interconnect_s


def test_experts_spread_over_tensor_ranks_stay_whole():
    model = workloads.read("deepseek-v3").transformer
    cut, spread = (memory.parameters(model, Split(2, 1, 1, 16, ep))[1] for ep in (16, 32))
    assert cut == spread == memory.parameters(model, Split(1, 1, 1, 32, 32))[1]


def test_deepseek_v3_need_not_recompute_in_full_on_its_own_split():
    work = workloads.read({"preset": "deepseek-v3", "tp": 1, "pp": 16, "ep": 64, "precision": "fp8"})
    assert splits.best(work, 2048, H100).split.recompute is Recompute.SELECTIVE


def test_finer_interleaving_makes_room_to_recompute_less():
    work = replace(GPT3, global_batch=256, split=Split(8, 8, 1, micro_batch=1))
    finest = Split(8, 8, 1, 16, 1, 12, 1, Recompute.NONE, Sharding.ZERO1)
    memory_gb = 1.001 * memory_bytes(work, finest, H100) / GIB
    tight = replace(H100, accelerator=replace(H100.accelerator, memory_gb=memory_gb))
    assert splits.best(work, 1024, tight).split == finest


@pytest.mark.parametrize("sequences", [2, 3, 4])
def test_a_tpu_has_room_for_its_published_batches(sequences):
    work = workloads.read({"preset": "llama3-70b", "global_batch": 256 * sequences})
    split = Split(1, 1, 1, 256, 1, 1, sequences, Recompute.FULL, Sharding.FSDP)
    assert memory_bytes(work, split, System.usual(SITE.find("v6e"))) <= 32 * GIB


def test_unfused_kernels_wait_for_gathered_weights():
    split = Split(1, 1, 1, 384, 1, 1, 4, Recompute.FULL, Sharding.FSDP)
    gathers_s = 96 * 3 * Group(A100, 384).all_gather(2 * 12 * 12288**2)
    terms = predict(replace(GPT3, kernels=Kernels.UNFUSED), split, A100).terms
    assert terms.interconnect_s == pytest.approx(gathers_s)


@pytest.mark.parametrize(
    ("name", "count", "sharding"), [("GB200", 128, Sharding.HSDP), ("v5e", 384, Sharding.FSDP)]
)
def test_a_job_that_fills_no_whole_number_of_domains_still_reduces_across_them(name, count, sharding):
    system, work = System.usual(SITE.find(name)), replace(LLAMA, global_batch=count)
    split = Split(1, 1, 1, count, 1, 1, 1, Recompute.FULL, sharding)
    assert memory.shards(split, system) == count // 2
    assert predict(work, split, replace(system, nic_gbps=0.01)).bottleneck == "interconnect"


def test_interleaving_does_not_hurry_a_lone_micro_batch():
    lone = replace(GPT3, global_batch=16)
    plain, interleaved = (predict(lone, replace(SPLIT, virtual_stages=n), A100).step_s for n in (1, 4))
    assert plain <= interleaved < 1.1 * plain


@pytest.mark.parametrize(("factor", "step_s"), [(0.1, 8), (1.5, 8), (4, 16)])
def test_a_correction_leaves_the_input_pipeline_alone(factor, step_s):
    work = Workload(step_times_s={"H100": 4}, global_batch=800, input_rate=100)
    kind = CorrectionKey(fingerprint(work), "H100")
    site, known = Site(pools=(Pool("all", H100),)), {kind: Correction(*kind, factor, 1)}
    (option,) = planner.plan(work, site, [1], corrections=known).options
    assert option.step_s == option.prediction.step_s == pytest.approx(step_s)
    assert (option.prediction.bottleneck == "input") == (step_s == 8)


def test_a_name_goes_before_an_alias_and_an_earlier_entry_before_a_later():
    one, other = (
        replace(A100.accelerator, aliases=("H100", "ours")),
        replace(H100.accelerator, aliases=("ours",)),
    )
    site = Site((one, other))
    assert (site.find("NVIDIA h100"), site.find("Ours"), site.find("v5e")) == (other, one, None)
    assert replace(site, accelerators=(other,)).find("ours") is other


@given(
    st.integers(1, 1 << 16),
    st.integers(1, 1 << 16),
    st.integers(1, 1 << 16),
    st.sampled_from(SITE.accelerators),
)
def test_no_product_beats_the_roofline(rows, inner, columns, chip):
    flops, size_bytes = 2 * rows * inner * columns, 2 * (rows * inner + inner * columns + rows * columns)
    roof = min(chip.bf16_tflops * 1e12, flops / size_bytes * chip.memory_gb_per_sec * 1e9)
    assert flops / sum(Roofline(System.usual(chip), Precision.BF16).matmul(rows, inner, columns)) < roof


def test_larger_products_are_more_efficient():
    rates = [n**3 / sum(Roofline(H100, Precision.BF16).matmul(n, n, n)) for n in (256, 1024, 4096, 16384)]
    assert rates == sorted(rates)


def test_the_bubble_is_the_textbook_one_and_interleaving_divides_it():
    plain, interleaved = (predict(GPT3, replace(SPLIT, virtual_stages=n), A100).terms for n in (1, 4))
    working_s = plain.compute_s + plain.memory_s + plain.interconnect_s
    assert plain.bubble_s / working_s == pytest.approx(7 / 96, abs=0.03)
    assert plain.bubble_s - interleaved.bubble_s == pytest.approx(3 / 4 * 7 / 96 * working_s, rel=0.1)


def test_each_stage_of_sharding_holds_less():
    split = Split(1, 1, 1, 64, 1, 1, 1, Recompute.FULL)
    order = (Sharding.DDP, Sharding.ZERO1, Sharding.ZERO2, Sharding.HSDP, Sharding.FSDP)
    ddp, *held = (memory_bytes(LLAMA, replace(split, sharding=each), H100) for each in order)
    assert ddp == pytest.approx(16 * 8.03e9, rel=0.1)
    assert ddp > held[0] > held[1] > held[3] < held[2]


def test_recomputing_trades_time_for_memory():
    ways = [
        predict(GPT3, replace(SPLIT, recompute=each), A100)
        for each in (Recompute.NONE, Recompute.SELECTIVE, Recompute.FULL)
    ]
    assert ways[0].step_s < ways[1].step_s < ways[2].step_s
    assert ways[0].memory_bytes > ways[1].memory_bytes > ways[2].memory_bytes


def test_context_parallelism_makes_room_for_a_long_sequence():
    long = replace(LLAMA, seq_len=1 << 20, global_batch=8)
    assert splits.best(long, 256, H100).split.cp > 1


def test_total_parameters_set_the_memory_and_active_ones_the_computing():
    def mixture(experts):
        model = replace(LLAMA.transformer, experts=experts, active_experts=2, expert_ffn=14336)
        return predict(
            replace(LLAMA, transformer=model), Split(1, 1, 1, 8, 1, 1, 1, Recompute.FULL, Sharding.DDP), H100
        )

    few, many = mixture(4), mixture(16)
    assert many.terms.compute_s == pytest.approx(few.terms.compute_s, rel=0.02)
    assert many.memory_bytes > 3 * few.memory_bytes


def test_experts_are_cheaper_inside_a_large_scale_up_domain():
    work = replace(
        LLAMA, transformer=replace(LLAMA.transformer, experts=64, active_experts=8, expert_ffn=2048)
    )
    split, rack = (
        Split(1, 1, 1, 64, 64, 1, 1, Recompute.NONE, Sharding.ZERO1),
        System.usual(SITE.find("GB200")),
    )
    across = predict(work, split, replace(rack, domain=8))
    assert across.terms.interconnect_s > 5 * predict(work, split, rack).terms.interconnect_s
    assert across.bottleneck == "interconnect"


@pytest.mark.parametrize("name", ["A100", "B200"])
def test_decoding_is_bound_by_memory_and_a_long_prompt_by_computing(name):
    system = System.usual(SITE.find(name))
    chat = predict(replace(LLAMA, seq_len=100, output_len=500, global_batch=1), ALONE, system)
    weights_s = 2 * 7.5e9 / (system.accelerator.memory_gb_per_sec * 1e9)
    assert chat.bottleneck == "memory-bandwidth"
    assert weights_s < chat.serving.per_token_s < 2 * weights_s
    assert predict(replace(LLAMA, output_len=1, global_batch=1), ALONE, system).bottleneck == "compute"


def test_fewer_key_value_heads_give_a_longer_context_which_just_fits():
    def serve(kv_heads, seq_len=1):
        model = replace(LLAMA.transformer, kv_heads=kv_heads)
        return predict(
            replace(LLAMA, transformer=model, seq_len=seq_len, output_len=1, global_batch=4), ALONE, H100
        )

    multi, grouped, single = (serve(heads).serving.longest_context for heads in (32, 8, 1))
    assert (grouped / multi, single / grouped) == (pytest.approx(4, rel=0.05), pytest.approx(8, rel=0.05))
    assert serve(8, grouped - 1).memory_bytes <= 80 * GIB < serve(8, grouped).memory_bytes


def reshaped(work, **changes):
    return replace(work, transformer=replace(work.transformer, **changes))


def test_a_window_bounds_the_keys_that_are_read_and_cached():
    model = replace(LLAMA.transformer, window=100, window_layers=24)
    by_hand = statistics.fmean(min(token + 0.5, 100) for token in range(1000))
    assert shapes.mean_keys(model, 1000) == pytest.approx(3 / 4 * by_hand + 1 / 4 * 500)
    assert shapes.mean_keys(model, 80) == 40
    assert shapes.cached_tokens(model, 1000) == shapes.last_keys(model, 1000) == 75 + 250
    sparse = replace(LLAMA.transformer, selected_keys=100)
    assert shapes.last_keys(sparse, 10_000) < shapes.cached_tokens(sparse, 10_000) / 5


@pytest.mark.parametrize("changes", [{"window": 4096, "window_layers": 16}, {"linear_layers": 24}])
def test_layers_with_a_bounded_cache_give_a_longer_context_which_just_fits(changes):
    plain = replace(LLAMA, output_len=1, global_batch=4)
    work = reshaped(plain, **changes)
    longest = predict(work, ALONE, H100).serving.longest_context
    assert longest > 1.9 * predict(plain, ALONE, H100).serving.longest_context
    under, over = (memory_bytes(replace(work, seq_len=n), ALONE, H100) for n in (longest - 1, longest))
    assert under <= 80 * GIB < over


def test_the_cache_has_the_weights_precision_unless_its_own_is_given():
    work = replace(LLAMA, output_len=100, global_batch=16, precision=Precision.FP8)
    narrow, wide = (
        predict(replace(work, cache_precision=each), ALONE, H100) for each in (None, Precision.BF16)
    )
    assert wide.memory_bytes - narrow.memory_bytes == pytest.approx(16 * 8292 * 32 * 2048)
    assert wide.serving.per_token_s > 1.3 * narrow.serving.per_token_s


def test_predicting_a_further_token_costs_a_layer_and_an_output():
    split = Split(1, 1, 1, 64, 1, 1, 1, Recompute.NONE, Sharding.FSDP)
    plain, further = (predict(reshaped(LLAMA, mtp_layers=n), split, H100) for n in (0, 1))
    alike = predict(reshaped(LLAMA, layers=33, vocab=2 * 128256), split, H100)
    assert further.terms.compute_s == pytest.approx(alike.terms.compute_s, rel=0.001)
    assert further.memory_bytes > plain.memory_bytes


def test_a_gather_over_hundreds_of_nodes_waits_for_its_ring():
    def step_s(count, sharding):
        split = Split(1, 1, 1, count, 1, 1, 1, Recompute.NONE, sharding)
        return predict(replace(LLAMA, seq_len=4096, global_batch=count), split, H100).step_s

    assert step_s(128, Sharding.FSDP) < 1.2 * step_s(128, Sharding.HSDP)
    assert step_s(4096, Sharding.FSDP) > 3 * step_s(4096, Sharding.HSDP)


def test_a_spill_to_the_host_fits_and_takes_the_links_time():
    work, rack = replace(LLAMA, global_batch=64), System.usual(SITE.find("GB200"))
    split = Split(1, 1, 1, 8, 1, 1, 8, Recompute.NONE, Sharding.ZERO1)
    fast, slow, none = (
        predict(work, split, replace(rack, accelerator=replace(rack.accelerator, **changes)))
        for changes in ({}, {"offload_gb_per_sec": 10}, {"offload_gb": 0})
    )
    assert fast.memory_bytes == rack.memory_bytes < none.memory_bytes
    assert slow.step_s > 2 * (none.memory_bytes - rack.memory_bytes) / 10e9 > fast.step_s > none.step_s


def test_narrow_experts_stay_whole_unless_they_are_cut_by_request():
    fine = reshaped(LLAMA, experts=64, active_experts=8, expert_ffn=1024)
    whole, cut = (splits.best(replace(fine, split=Split(4, 1, 1, ep=8, etp=n)), 64, H100) for n in (0, 4))
    assert (whole.split.etp, cut.split.etp) == (1, 4)
    assert cut.prediction.step_s > 1.5 * whole.prediction.step_s
    assert splits.problem(fine, Split(tp=4, etp=3), None) == "etp 3 does not divide tp 4"
    assert "ep 64 x etp 2 does not divide" in splits.problem(fine, Split(4, 1, 1, ep=64, etp=2), 64)


def test_routing_leaves_a_small_micro_batch_waiting_for_the_host():
    fine = reshaped(replace(LLAMA, seq_len=1024), experts=64, active_experts=8, expert_ffn=512)
    small, large = (
        predict(fine, Split(1, 1, 1, 8, 8, 1, n, Recompute.NONE, Sharding.ZERO1), H100) for n in (1, 16)
    )
    assert small.terms.launch_s > small.terms.compute_s
    assert large.step_s < small.step_s / 2


def shown(work, count, system=H100, *, kernels_known=False):
    site = Site(pools=(Pool("all", system),))
    return planner.plan(work, site, [count], kernels_known=kernels_known).options[0]


def test_the_range_of_serving_takes_in_plainer_kernels_unless_they_are_known():
    work = replace(LLAMA, output_len=500, global_batch=32)
    option, plain_s = shown(work, 1), shown(replace(work, kernels=Kernels.COMPILED), 1).step_s
    assert option.range_s[0] < option.step_s < plain_s < option.range_s[1]
    assert shown(work, 1, kernels_known=True).range_s[1] < option.range_s[1]
    learned = uncertainty.range_s(work, ALONE, H100, option.step_s, learned=True, kernels_known=False)
    assert learned[1] == pytest.approx(1.1 * option.step_s)


def test_the_range_takes_in_the_usual_micro_batch_unless_one_is_given():
    work = workloads.read({"preset": "mixtral-8x22b", "seq_len": 4096, "global_batch": 256})
    work = replace(work, split=Split(8, 1, 1, 16, 1, sharding=Sharding.FSDP))
    tuned = shown(work, 128, kernels_known=True)
    usual_s = shown(replace(work, split=replace(work.split, micro_batch=1)), 128).step_s
    given = shown(replace(work, split=tuned.split), 128, kernels_known=True)
    assert given.step_s == tuned.step_s
    assert given.range_s[1] < usual_s < tuned.range_s[1]


def test_ddp_may_mean_that_the_optimizer_is_sharded():
    work = replace(GPT3, split=Split(8, 6, 1, 16, 1, 1, 1, sharding=Sharding.DDP))
    sharded = replace(work, split=replace(work.split, sharding=Sharding.ZERO1))
    assert shown(work, 768).range_s[0] == pytest.approx(shown(sharded, 768).range_s[0])
    whole = replace(GPT3, split=Split(8, 2, sharding=Sharding.DDP))
    (ruled_out,) = planner.plan(whole, Site(pools=(Pool("all", H100),)), [256]).ruled_out
    assert "write sharding zero1" in ruled_out.reason


def test_the_range_widens_with_the_share_of_communication():
    work = replace(LLAMA, split=Split(1, 1, 1, 64, 1, 1, 1, Recompute.NONE, Sharding.FSDP))
    fast, slow = (shown(work, 64, replace(H100, nic_gbps=gbps), kernels_known=True) for gbps in (400, 10))
    assert slow.range_s[1] / slow.step_s > 1.1 * fast.range_s[1] / fast.step_s


def test_fp8_pays_for_a_copy_of_the_experts_tokens_and_an_odd_width_for_whole_tiles():
    def layer(precision=Precision.FP8, output_len=0, expert_ffn=1024):
        work = reshaped(LLAMA, experts=8, active_experts=2, expert_ffn=expert_ffn)
        work = replace(work, precision=precision, output_len=output_len)
        return layers.forward(work, work.transformer, ALONE, H100, 8192, 4096)

    casts = layers.CAST_TO_FP8 * (5 * 4096 + 2 * 1024)
    extra_s = layer().elementwise_s - layer(output_len=1).elementwise_s
    assert extra_s * Roofline(H100, Precision.FP8).bytes_per_s / 8192 == pytest.approx(casts + 8 * 2 * 4096)
    assert layer(expert_ffn=1032).routed_s > 1.05 * layer().routed_s


def test_other_work_goes_by_its_flops_its_bytes_its_measured_speed_or_its_input():
    eight = replace(ALONE, dp=8)
    assert predict(Workload(flops_per_step=1e15, bytes_per_step=1e9), eight, H100).bottleneck == "compute"
    assert (
        predict(Workload(flops_per_step=1e9, bytes_per_step=1e12), eight, H100).bottleneck
        == "memory-bandwidth"
    )
    assert (
        predict(Workload(flops_per_step=1e9, allreduce_bytes=1e9), eight, H100).bottleneck == "interconnect"
    )
    assert predict(Workload(step_times_s={"H100": 4}), eight, H100).step_s == 0.5
    starved = predict(Workload(step_times_s={"H100": 4}, global_batch=800, input_rate=100), eight, H100)
    assert (starved.step_s, starved.bottleneck) == (pytest.approx(8), "input")


def test_owning_costs_the_purchase_over_its_life_and_the_power():
    tariff = money.Electricity(pue=1.5, price_per_kwh=0.2)
    assert money.per_hour(money.Price(purchase=87_660, lifetime_years=5), 1500, tariff) == pytest.approx(2.3)
    assert money.per_hour(money.Price(per_hour=3), 1500, tariff) == 3
    assert money.per_hour(money.Price(), 1500, tariff) is None


def test_a_correction_follows_the_latest_jobs_and_its_key_never_changes():
    learned = Correction("", "H100", False).after(2).after(8)
    assert learned.factor == pytest.approx(4)
    for _ in range(20):
        learned = learned.after(1)
    assert learned.factor == pytest.approx(1, abs=0.01)
    assert fingerprint(GPT3) == "53cdc4715f7b9505"


@pytest.mark.parametrize(
    ("split", "count", "words"),
    [
        (Split(tp=7), None, "tp 7 does not divide heads 96"),
        (Split(pp=7), None, "pp 7 does not divide layers 96"),
        (Split(pp=8, virtual_stages=5), None, "pp 8 x virtual_stages 5 does not divide layers 96"),
        (Split(tp=8, pp=8), 100, "tp 8 x pp 8 = 64 does not divide 100 accelerators"),
        (Split(8, 8, 1, 4), 512, "= 256, but there are 512"),
        (Split(8, 8, 1), 448, "dp 7 does not divide global_batch 1,536"),
        (Split(cp=3), None, "cp 3 does not divide seq_len 2,048"),
        (Split(ep=2), None, "ep 2 needs experts"),
    ],
)
def test_an_impossible_split_names_the_numbers(split, count, words):
    assert words in splits.problem(GPT3, split, count)


@pytest.mark.parametrize(("work", "count"), [(GPT3, 256), (GPT3, 1024), (LLAMA, 8), (LLAMA, 256)])
def test_the_search_finds_what_trying_everything_would(work, count):
    twos, times_s = [1, 2, 4, 8, 16, 32], []
    for tp, pp, chunks, micro_batch, recompute, sharding in itertools.product(
        twos[:4],
        twos,
        [1, 2, 3, 4, 6, 12],
        twos[:4],
        [Recompute.NONE, Recompute.SELECTIVE, Recompute.FULL],
        [Sharding.ZERO1, Sharding.FSDP],
    ):
        split = Split(tp, pp, 1, count // (tp * pp), 1, chunks, micro_batch, recompute, sharding)
        is_fed = chunks == 1 or (pp > 1 and work.global_batch >= split.dp * micro_batch * pp)
        if (
            split.dp
            and is_fed
            and not splits.problem(work, split, count)
            and memory_bytes(work, split, H100) <= 80 * GIB
        ):
            times_s.append(predict(work, split, H100).step_s)
    assert splits.best(work, count, H100).prediction.step_s <= 1.03 * min(times_s)


@settings(max_examples=50)
@given(st.sampled_from(SITE.accelerators), st.sampled_from([8, 24, 64, 512]), st.sampled_from(Kernels))
def test_a_faster_network_never_slows_a_step(chip, count, kernels):
    work, system = replace(LLAMA, kernels=kernels, global_batch=1536), System.usual(chip)
    split, slow = splits.best(work, count, system)
    assert splits.problem(work, split, count) is None
    assert min(slow.terms) >= -1e-9
    assert predict(work, split, replace(system, nic_gbps=4 * system.nic_gbps)).step_s <= slow.step_s


# A table's mean error is at most 8%, but for these, whose rows differ in software that they do not state.
LOOSER = {
    "torchtitan_llama3": 0.13,
    "megatron_bridge_moe": 0.19,
    "moe_modelzoo_qwen3": 0.13,
    "moe_parallel_folding": 0.12,
    "inference_trtllm_first_token": 0.1,
}


def test_every_published_run_fits_and_every_table_is_near_its_predictions():
    for name, rows in cases.steps(Calibration(), data).items():
        errors = [abs(row.predicted_s(Calibration()) / row.measured_s - 1) for row in rows]
        assert statistics.fmean(errors) <= LOOSER.get(name, 0.08), name
        assert all(
            memory_bytes(r.run.workload, r.split, r.run.system) <= r.run.system.memory_bytes for r in rows
        ), name


def test_the_range_that_plan_shows_holds_for_nine_rows_in_ten_of_every_table():
    for name, rows in cases.steps(Calibration(), data, chips={}).items():
        sample = rows[::7] if len(rows) > 1000 else rows
        for known in (False, True):
            found = cases.ranges(sample, Calibration(), kernels_known=known)
            assert cases.share_held(found) >= 0.9, (name, known)
        assert statistics.median(each.high_s / each.low_s for each in found) < 2.8, name


def test_large_all_reduces_are_within_fifteen_per_cent_on_average():
    for name, rows in cases.all_reduces(data).items():
        large = [row for row in rows if row.size_bytes >= 256 << 20]
        assert (
            statistics.fmean(abs(row.predicted_s(Calibration()) / row.measured_s - 1) for row in large)
            <= 0.15
        ), name
