import contextlib
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from phalanx_common import workloads
from phalanx_scheduler.cost.learning import Correction, fingerprint
from phalanx_tools.planner import search

EXAMPLES = Path(__file__).parents[2] / "examples"
OWNED = EXAMPLES / "clusters" / "owned-and-rented.yaml"
SMALL = ["llama3-8b", "--accelerator", "H100", "--gpus", "8"]


@pytest.fixture
def plan(phalanx):
    return lambda *arguments, status=0: json.loads(phalanx("plan", *arguments, "--json", status=status).out)


def file(text, name="job.yaml"):
    Path(name).write_text(text)
    return name


def test_stating_the_kernels_narrows_the_range(plan):
    arguments = ["llama3-8b", "--gpus", "8", "--accelerator", "H100", "--set", "sharding=fsdp"]
    unsure, sure = (plan(*arguments, *more)["options"][0] for more in ([], ["--set", "kernels=fused"]))
    assert unsure["step_time_s"] == sure["step_time_s"]
    assert unsure["step_time_range_s"][1] > 1.1 * sure["step_time_range_s"][1]


def test_the_examples_plan_a_whole_run(plan, phalanx):
    arguments = [EXAMPLES / "gpt.yaml", "--cluster-file", OWNED]
    found = plan(*arguments)
    best = found["options"][0]
    assert [best[key] for key in ("accelerator", "gpus", "nodes", "tp", "pp", "dp")] == [
        *("A100-80GB", 1024, 128, 8, 8, 16)
    ]
    low, high = best["step_time_range_s"]
    assert low < best["step_time_s"] < high
    assert sum(best["terms"].values()) == pytest.approx(best["step_time_s"])
    assert best["cost"] == pytest.approx(best["cost_per_step"] * found["workload"]["steps"])
    assert best["memory_gb"] <= best["memory_capacity_gb"]
    assert (best["scaleup_domain_needed"], best["gpus_for_training_state"]) == (5, 33)
    text = phalanx("plan", *arguments).out
    for part in [
        "175B parameters",
        "tp8 pp8 dp16",
        "for the run",
        "COST",
        "scale-up domain of 5",
        "need 33 x A100-80GB",
        "taken as",
    ]:
        assert part in text


def test_the_objective_decides_the_order(plan):
    prices = file("prices: {H100: 20, A100: 1}", "cluster.yaml")
    asked = ["llama3-8b", "--gpus", "8,16", "--accelerator", "h100,a100,b200", "--cluster-file", prices]
    assert [each["accelerator"] for each in plan(*asked, "--top", 1)["options"]] == ["B200"]
    cheap = plan(*asked, "--objective", "cost")
    costs = [each["cost"] for each in cheap["options"]]
    assert (cheap["options"][0]["accelerator"], costs) == ("A100-80GB", sorted(costs))
    assert [(each["accelerator"], each["reason"]) for each in cheap["ruled_out"]] == [
        ("B200", "it has no price")
    ]


def test_a_preset_a_config_and_bare_keys_give_one_plan(plan):
    Path("model").mkdir()
    config = {"model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "vocab_size": 128256}
    config |= {"intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    file(json.dumps(config | {"max_position_embeddings": 8192}), "model/config.json")
    expected = plan(*SMALL)["options"]
    for source in ["model", "model/config.json", file("workload: llama3-8b")]:
        assert plan(source, *SMALL[1:])["options"] == expected
    assert plan(file("model: Llama3-8B\naccelerator: H100\nn_accel: 8"))["options"] == expected


def test_flags_win_over_the_file(plan):
    job = file("gpus: 8\naccelerator: A100\nworkload: {preset: llama3-8b, tp: 8, tokens: 1T}")
    found = plan(job, "--gpus", 16, "--accelerator", "H200", "--set", "tp=", "--set", "steps=10")
    assert {(each["accelerator"], each["gpus"]) for each in found["options"]} == {("H200", 16)}
    assert (found["workload"]["tp"], found["workload"]["steps"]) == (None, 10)


def test_part_of_each_node_is_slower_than_a_whole_one(plan):
    def best(size):
        return plan(file(f"{size}\naccelerator: H100\nworkload: {{preset: llama3-8b, tp: 8}}"))["options"][0]

    spread, packed = best("nodes: 8\ngpus_per_node: 1"), best("gpus: 8")
    assert (spread["nodes"], packed["nodes"]) == (8, 1)
    assert spread["step_time_s"] > packed["step_time_s"]


def test_inference_shows_latencies_and_the_longest_context(plan, phalanx):
    asked = ["chatglm2-6b", "--gpus", 1, "--accelerator", "A100-40GB", "--set", "output_len=128"]
    (shared,), (own,) = plan(*asked)["options"], plan(*asked, "--set", "kv_heads=32")["options"]
    assert shared["step_time_s"] == pytest.approx(shared["first_token_s"] + 127 * shared["per_token_s"])
    assert shared["longest_context"] > 15 * own["longest_context"]
    assert "PER TOKEN" in phalanx("plan", *asked).out


@pytest.mark.parametrize(
    ("asked", "batch"),
    [
        ("llama3-70b --gpus 72 --accelerator GB200", 2016),
        ("llama3-8b --gpus 24", 504),
        ("llama3-8b --gpus 24,40 --accelerator H100", 480),
        ("gpt3 --gpus 448 --set tp=8 --set pp=8 --accelerator H100", 1533),
        ("gpt3 --gpus 1024 --accelerator H100", 1536),
    ],
)
def test_an_assumed_batch_suits_the_sizes_asked_for(plan, asked, batch):
    found = plan(*asked.split(), "--set", "tokens=1T")
    work = found["workload"]
    assert work["global_batch"] == work["usual"]["global_batch"] == batch
    assert work["steps"] == pytest.approx(1e12 / batch / work["seq_len"], abs=1)
    assert ",".join(map(str, sorted({each["gpus"] for each in found["options"]}))) == asked.split()[2]


def test_it_says_when_fewer_would_be_faster(plan, phalanx):
    asked = ["llama3-70b", "--gpus", 64, "--accelerator", "H100", "--set", "output_len=256"]
    found = plan(*asked)
    assert found["faster_on_fewer"]["gpus"] == 8
    assert found["faster_on_fewer"]["step_time_s"] < found["options"][0]["step_time_s"]
    assert found["options"][0]["gpus_for_training_state"] is None
    assert "on 8 x H100. A batch of 1 was assumed" in phalanx("plan", *asked).out
    assert plan(*asked, "--set", "dp=8")["workload"]["global_batch"] == 8
    assert plan(*SMALL)["faster_on_fewer"] is None


def test_measured_speeds_go_by_any_spelling(plan, phalanx):
    job = file("gpus: 1\nworkload: {step_times: {NVIDIA A100-SXM4-40GB: 2s, v5e: 3s}, stacks: [cuda]}")
    found = plan(job)
    assert [(each["accelerator"], each["step_time_s"]) for each in found["options"]] == [("A100-40GB", 2)]
    reasons = {each["accelerator"]: each["reason"] for each in found["ruled_out"]}
    assert "needs cuda" in reasons["TPU-v5e"]
    assert found["assumed"] == {"A100-40GB": ["matmul_tflops", "nic_gbps"]}
    assert "250 ms" in phalanx("plan", job, "--set", "step_times=h100:250ms").out


def test_nothing_fitting_fails_with_the_reasons(plan, phalanx):
    asked = ["llama3-405b", "--gpus", 8, "--accelerator", "H100"]
    found = plan(*asked, status=1)
    assert (found["options"], found["ruled_out"][0]["gpus"]) == ([], [8])
    printed = phalanx("plan", *asked, status=1)
    assert "Ruled out" in printed.out
    assert "GiB" in printed.err


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("gpt3 --set tp=7", "tp 7 does not divide heads 96"),
        ("gpt3 --set tp=8 --set pp=8 --gpus 1000", "tp 8 x pp 8 = 64 does not divide 1,000"),
        (
            "gpt3 --set tp=8 --set pp=8 --gpus 448 --set global_batch=1536",
            "dp 7 does not divide global_batch 1,536",
        ),
        ("gpt3 --gpus 7 --set global_batch=1536", "= 7 has tp dividing heads 96"),
        ("gpt3 --objective cost", "prices: {"),
        ("gpt3 --objective fast", "--objective: expected time or cost"),
        ("gpt3 --gpus 1,024", "write 1024"),
        ("gpt3 --top 0", "--top: expected a whole number from 1"),
        ("gpt3 --accelerator H10", "--accelerator: unknown accelerator 'H10'"),
        ("gpt3 --set tp", "--set: expected NAME=value"),
        ("gpt3 --set tp=x", "--set: tp: expected a whole number"),
        (f"gpt3 --accelerator v5e --cluster-file {OWNED}", "no nodes with 'v5e'"),
        (f"{EXAMPLES}/ddp.py", "ddp.py is a script"),
        ("gpt4", "neither a file nor a preset"),
        (f"{EXAMPLES}/ddp.yaml", "ddp.yaml: no work is described"),
    ],
)
def test_bad_requests(arguments, complaint, phalanx):
    printed = phalanx("plan", *arguments.split(), "--json", status=2)
    assert complaint in printed.err
    assert printed.out == ""


def test_a_models_name_cannot_drive_the_terminal(phalanx):
    assert phalanx("plan", *SMALL, "--set", "model=x", "--set", "model=a\x1bc").out.startswith("a\\x1bc: ")


def test_learned_corrections_prefer_real_hardware(plan, monkeypatch):
    kind = fingerprint(workloads.read("llama3-8b"))
    records = [Correction(kind, "H100", False, 2.0, 3), Correction(kind, "H100", True, 9.0, 1)]
    client = SimpleNamespace(corrections=lambda work: records)
    monkeypatch.setattr(search, "connect", lambda: contextlib.nullcontext(client))
    own, learned = plan(*SMALL)["options"][0], plan(*SMALL, "--learned")["options"][0]
    assert learned["step_time_s"] == pytest.approx(2 * own["step_time_s"])
    assert learned["learned"] == {"factor": 2, "jobs": 3, "simulated": False}


def test_the_catalogue_is_listed_with_its_sources(phalanx):
    listed = json.loads(phalanx("accelerators", "--cluster-file", OWNED, "--json").out)
    assert all(each["source"] for each in listed)
    assert listed[-1]["name"] == "A100-PCIe"
    assert "150*" in phalanx("accelerators").out


def test_other_commands_do_not_load_the_planner():
    code = "import sys, phalanx_tools.cli.main, phalanx.spec; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"phalanx_scheduler", "phalanx_common.workloads", "yaml"}.isdisjoint(loaded.split())


@pytest.mark.parametrize("example", sorted((EXAMPLES / "clusters").iterdir()), ids=lambda path: path.stem)
def test_every_example_cluster_can_be_planned_on(example, plan):
    options = plan("llama3-8b", "--cluster-file", example, "--gpus", "32", "--objective", "cost")["options"]
    assert options[0]["cost"] > 0


def test_a_job_files_pool_slice_and_objective_are_followed(plan, phalanx):
    cluster = file(
        "nodes:\n- {count: 2, accelerator: H100, price: 3}\n- {count: 2, accelerator: H100, price: 1}\n"
        "- {count: 2, accelerator: B200, price: 9}",
        "cluster.yaml",
    )

    def pools(keys, *flags):
        found = plan(file(f"workload: llama3-8b\nslice: 4x4\n{keys}"), "--cluster-file", cluster, *flags)
        assert {option["gpus"] for option in found["options"]} == {16}
        return list(dict.fromkeys(option["pool"] for option in found["options"]))

    assert pools("pool: H100") == ["H100"]
    assert pools("objective: cost")[0] == "H100 #2"
    assert pools("objective: cost", "--objective", "time")[0] == "B200"
    wrong = phalanx("plan", file("workload: llama3-8b\npool: b200"), "--cluster-file", cluster, status=2)
    assert "line 2: pool: there is no pool 'b200': did you mean 'B200'?" in wrong.err


def test_pools_that_are_alike_are_planned_once(plan):
    file("".join(f"SwitchName=s{root} Nodes=r{root}n[1-2]\n" for root in range(50)), "topology.conf")
    cluster = file("topology: topology.conf\nnodes: [{accelerator: H100}]", "cluster.yaml")
    options = plan("llama3-8b", "--cluster-file", cluster)["options"]
    assert {option["pool"] for option in options} == {"H100/s0"}
    assert max(option["nodes"] for option in options) == 2
