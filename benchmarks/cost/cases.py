"""The measurements, each with what the model says of it under any calibration."""

import csv
from collections.abc import Callable
from dataclasses import dataclass, replace

from benchmarks.support import data
from phalanx_proto.workload import Kernels, Split
from phalanx_scheduler import cluster_config
from phalanx_scheduler.cost import planner, recipes
from phalanx_scheduler.cost.calibration import Calibration
from phalanx_scheduler.cost.collectives import Group
from phalanx_scheduler.cost.hardware import System
from phalanx_scheduler.cost.predict import predict
from phalanx_scheduler.cost.site import Pool, Site
from phalanx_tools.planner import runs

TABLES = (
    *("korthikanti_2022", "megatron_sc21_table1", "vtrain/ground_truth_single"),
    *("mosaic_a100_80gb", "mosaic_h100_bf16", "mosaic_h100_fp8"),
    *("llama3_405b", "megatron_bridge_llama3", "maxtext_tpu_v5e"),
    *("recent/torchtitan_llama3", "recent/tpu_recipes_v6e"),
    *("recent/megatron_bridge_moe", "recent/moe_modelzoo_qwen3", "recent/moe_parallel_folding"),
    *("recent/inference_trtllm_first_token", "recent/inference_trtllm_static_batch"),
)
# These tables' authors state that their chip was not the catalogue's.
CHIPS = {"torchtitan_llama3": {"H100": {"watts": 500, "memory_gb": 96, "memory_gb_per_sec": 2400}}}
SWEEPS = ("allreduce_aws_p4de", "allreduce_ml_engineering")


@dataclass(frozen=True)
class Step:
    run: runs.Run
    split: Split  # With what the table left open filled in, as `phalanx estimate` does.
    measured_s: float

    def predicted_s(self, calibration: Calibration) -> float:
        return predict(
            self.run.workload, self.split, replace(self.run.system, calibration=calibration)
        ).step_s

    def resplit(self, calibration: Calibration) -> "Step":
        way = recipes.usual(
            self.run.workload, self.run.count, replace(self.run.system, calibration=calibration)
        )
        return replace(self, split=way.split)


@dataclass(frozen=True)
class AllReduce:
    system: System
    ranks: int
    size_bytes: int
    measured_s: float

    def predicted_s(self, calibration: Calibration) -> float:
        return Group(replace(self.system, calibration=calibration), self.ranks).all_reduce(self.size_bytes)


def steps(
    calibration: Calibration, find: Callable = data.path, chips: dict = CHIPS, only: str = ""
) -> dict[str, list[Step]]:
    site, tables = cluster_config.load(), {}
    for path in TABLES:
        name = path.removeprefix("recent/").partition("/")[0]
        if only not in ("", name):
            continue
        changes = chips.get(name, {})
        own = (replace(chip, **changes.get(chip.name, {})) for chip in site.accelerators)
        tables[name] = [
            Step(run, run.workload.split, run.measured_s).resplit(calibration)
            for run in runs.read(
                find(f"throughput/{path}.csv"), replace(site, accelerators=tuple(own), pools=())
            )
        ]
    return tables


@dataclass(frozen=True)
class Range:
    """This is what `phalanx plan` shows first for a row, with the row's measurement."""

    step_s: float
    low_s: float
    high_s: float
    measured_s: float

    def holds(self, scale: float = 1.0) -> bool:
        return self.low_s <= scale * self.measured_s <= self.high_s


def ranges(rows: list[Step], calibration: Calibration, *, kernels_known: bool) -> list[Range]:
    """Give each row's keys to the planner, which chooses whatever the row leaves open.

    A row that states no kernels gets the default, or with `kernels_known` those that `estimate` guesses.
    """
    found = []
    for row in rows:
        known = kernels_known or row.run.states_kernels
        work = row.run.workload if known else replace(row.run.workload, kernels=Kernels.FUSED)
        site = Site(pools=(Pool("all", replace(row.run.system, calibration=calibration)),))
        best = planner.plan(work, site, [row.run.count], kernels_known=known).options[0]
        found.append(Range(best.step_s, *best.range_s, row.measured_s))
    return found


def share_held(found: list[Range], scale: float = 1.0) -> float:
    """Return the share of the ranges that hold, if every run had taken `scale` times as long."""
    return sum(each.holds(scale) for each in found) / len(found)


def all_reduces(find: Callable = data.path) -> dict[str, list[AllReduce]]:
    """By the machines that they were measured on."""
    site, sweeps = cluster_config.load(), {}
    for name in SWEEPS:
        with find(f"throughput/{name}.csv").open() as file:
            for row in csv.DictReader(file):
                chip, ranks, size_bytes = (
                    site.find(row["accelerator"]),
                    int(row["ranks"]),
                    int(row["size_bytes"]),
                )
                system = System.usual(
                    replace(chip, reduces_in_switch=False) if "ring forced" in row["notes"] else chip
                )
                if row["nic_gbps_per_node"]:
                    system = replace(system, nic_gbps=float(row["nic_gbps_per_node"]) / system.per_node)
                moved = 2 * (ranks - 1) / ranks * size_bytes
                time_s = (
                    float(row["time_us"]) / 1e6
                    if row["time_us"]
                    else moved / (float(row["busbw_gb_s"]) * 1e9)
                )
                key = f"{row['nodes']} x {chip.name}"
                sweeps.setdefault(key, []).append(AllReduce(system, ranks, size_bytes, time_s))
    return sweeps
