"""Reads what `plan` is asked, from its file and its flags. A flag wins over the file."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from phalanx import spec
from phalanx_common import job_parsers
from phalanx_common.errors import InputError
from phalanx_common.inputs import fields, ranges
from phalanx_common.inputs.escaping import quote
from phalanx_common.inputs.textfile import file_name
from phalanx_common.inputs.yamlfile import Document, read_mapping
from phalanx_common.workloads import ResolvedWorkload, defaults, huggingface, presets, reader
from phalanx_common.workloads.keys import ACCELERATORS_MAX, KEYS
from phalanx_proto.workload import Workload
from phalanx_scheduler import cluster_config
from phalanx_scheduler.cluster_config import converters
from phalanx_scheduler.cost.planner import Objective
from phalanx_scheduler.cost.site import Pool, Site

SIZES_MAX = 64

_COUNT = ranges.whole(1, ACCELERATORS_MAX)
_Resolve = Callable[[Mapping[str, object]], ResolvedWorkload]


@dataclass(frozen=True, slots=True)
class Request:
    source: str  # This names the file in messages.
    work: Workload
    defaults: dict[str, Any]
    site: Site  # The site has only the pools to try.
    counts: tuple[int, ...]  # These are the numbers of accelerators to try. If it is empty, any will do.
    objective: Objective

    @property
    def kernels_known(self) -> bool:
        return "kernels" not in self.defaults


def read(
    file: str,
    cluster_file: Path | None,
    objective: str | None,
    gpus: list[str],
    accelerators: list[str],
    settings: list[str],
) -> Request:
    with fields.prefixed("--objective"):
        asked_for = None if objective is None else job_parsers.objective(objective)
    with fields.prefixed("--set"):
        changes = {key: _setting(value) for key, value in map(fields.assignment, settings)}
    with fields.prefixed("--gpus"):
        counts = _counts(gpus)
    resolve, job, document = _read_file(file, changes)
    resolved = resolve({})
    source = file_name(Path(file))
    site = cluster_config.load(cluster_file)
    if accelerators:
        with fields.prefixed("--accelerator"):
            site = _only(site, _listed(accelerators))
    elif document and "accelerator" in job:
        with fields.prefixed(document.place("accelerator"), "accelerator"):
            site = _only(site, [job["accelerator"]])
    if document and "pool" in job and cluster_file and not accelerators:
        with fields.prefixed(document.place("pool"), "pool"):
            site = _in_pool(site, job["pool"])
    if document and not counts:
        with fields.prefixed(document.place("gpus" if "gpus" in job else "nodes")):
            counts, per_node = _size(job)
        site = replace(site, pools=tuple(_using(pool, per_node) for pool in site.pools))
    resolved = _with_divisible_batch(resolved, counts, resolve)
    with fields.prefixed(source, "step_times"):
        work = replace(resolved.workload, step_times_s=_by_catalogue_name(resolved.workload, site))
    goal = Objective(asked_for or job.get("objective", "time"))
    return Request(source, work, resolved.defaults, _distinct(site), counts, goal)


def _with_divisible_batch(
    resolved: ResolvedWorkload, counts: tuple[int, ...], resolve: _Resolve
) -> ResolvedWorkload:
    """Adjusts a default batch, so that it rules out none of the sizes that were asked for."""
    work = resolved.workload
    if "global_batch" not in resolved.defaults or work.is_inference:
        return resolved
    keys = {"global_batch": defaults.batch_for_sizes(work.global_batch, work.split, counts)}
    if keys["global_batch"] == work.global_batch:
        return resolved
    # The workload is resolved again, since the number of steps follows from the batch.
    return ResolvedWorkload(resolve(keys).workload, resolved.defaults | keys)


def _read_file(file: str, changes: Mapping[str, object]) -> tuple[_Resolve, dict[str, Any], Document | None]:
    """Returns a function that builds the workload given further keys, the job's other keys, and the file."""
    path, document, base = Path(file), None, None
    values: Mapping[str, object] = {}
    job: dict[str, Any] = {}
    within: list[str] = []
    if os.path.isdir(path) and (os.path.exists(path / "config.json") or not presets.find(file)):
        base = huggingface.read(path)
    elif not os.path.isfile(path) and presets.find(file):
        values = {"preset": file}
    elif not os.path.lexists(path):
        raise InputError(
            f"{file_name(path)} is neither a file nor a preset: check the path, or name one of "
            + presets.names()
        )
    elif path.suffix in (".py", ".sh"):
        raise InputError(
            f"{file_name(path)} is a script, and a plan needs the model's shape: give a job file with a "
            "`workload`, a Hugging Face config.json, or a preset such as llama3-8b"
        )
    elif huggingface.is_config((document := read_mapping(path)).values):
        base = huggingface.keys_of(document, path)
    else:
        values, job, within = _split(document)

    def place(key: str) -> str:
        if key in changes:
            return "--set"
        return document.place(*within, key) if document else file_name(path)

    def resolve(further: Mapping[str, object]) -> ResolvedWorkload:
        keys = reader.overridden(reader.overridden(values, changes), further)
        return reader.resolve(keys, place, folder=path.parent, base=base)

    return resolve, job, document


def _split(document: Document) -> tuple[Mapping[str, object], dict[str, Any], list[str]]:
    """Returns the workload's keys, the job's keys, and the path to the former. They may be mixed."""
    values = document.values
    if key := spec.workload_key(values):
        job = spec.read({name: value for name, value in values.items() if name != key}, document.place)
        with fields.prefixed(document.place(key), key):
            return reader.as_keys(values[key]), job, [key]
    known = fields.match_keys(values, [*spec.KEYS, *KEYS, "n_accel"], place=document.place)
    job = spec.read({key: values[key] for name, key in known.items() if name in spec.KEYS}, document.place)
    if key := known.get("n_accel"):  # Published throughput tables use this name.
        with fields.prefixed(document.place(key), key):
            job.setdefault("gpus", _COUNT(values[key]))
    return {key: values[key] for name, key in known.items() if name in KEYS}, job, []


def _setting(text: str) -> object:
    """Read a value as a file would have it: nothing unsets the key, and `H100:0.4s,A100:1s` is a mapping."""
    if ":" in text and not os.path.exists(text):
        pairs = (item.partition(":") for item in text.strip(" {}").split(","))
        return {name.strip(): value for name, _, value in pairs}
    return text.strip(" []") or None


def _listed(flags: list[str]) -> list[str]:
    return [item.strip() for flag in flags for item in flag.split(",")]


def _counts(flags: list[str]) -> tuple[int, ...]:
    items = _listed(flags)
    if len(items) > SIZES_MAX:
        raise InputError(f"expected {SIZES_MAX} sizes at most, got {len(items):,}")
    if any(item.startswith("0") for item in items[1:]):
        raise InputError(f"commas part the sizes in {quote(','.join(items))}: write 1024, not 1,024")
    return tuple(sorted(set(map(_COUNT, items))))


def _size(job: Mapping[str, Any]) -> tuple[tuple[int, ...], int | None]:
    """Returns the job's accelerators in all and on each node, as `submit` would take them."""
    nodes, per_node, total = job.get("nodes"), job.get("gpus_per_node"), job.get("gpus")
    if "slice" in job:
        return (_COUNT(math.prod(map(int, job["slice"].split("x")))),), None
    if total and nodes and total != nodes * (per_node or total // nodes):
        raise InputError(f"gpus {total:,} does not match nodes {nodes:,}: change one, or leave it out")
    if nodes and not (total or per_node):
        raise InputError("the job has nodes but no accelerators: give gpus_per_node, or pass --gpus")
    total = total or (nodes or 1) * (per_node or 0)
    with fields.prefixed("", "accelerators in all"):
        return ((_COUNT(total),) if total else ()), (total // nodes if nodes else per_node)


def _using(pool: Pool, per_node: int | None) -> Pool:
    """Narrows a pool for a job that takes part of each node, and so less of each scale-up domain."""
    system = pool.system
    if not per_node or per_node >= system.per_node:
        return pool
    domain = min(system.domain, per_node * max(1, system.domain // system.per_node))
    return replace(pool, system=replace(system, per_node=per_node, domain=domain))


def _only(site: Site, names: list[str]) -> Site:
    """Keep only the pools that are named, by their own name or their accelerator's."""
    chosen: set[str] = set()
    for name in names:
        named = {pool.name for pool in site.pools if pool.name.lower() == name.lower()}
        chip = site.find(name) if named else cluster_config.require(site, name)
        named |= {pool.name for pool in site.pools if pool.system.accelerator is chip}
        if not named:
            kinds = ", ".join(dict.fromkeys(pool.system.accelerator.name for pool in site.pools))
            raise InputError(f"the cluster file has no nodes with {quote(name)}: choose among {kinds}")
        chosen |= named
    return replace(site, pools=tuple(pool for pool in site.pools if pool.name in chosen))


def _in_pool(site: Site, name: str) -> Site:
    pools = {pool.name: pool for pool in site.pools}
    if name not in pools:
        raise InputError(converters.unknown("pool", name, pools))
    return replace(site, pools=(pools[name],))


def _distinct(site: Site) -> Site:
    """Drops duplicate pools. A Slurm topology makes one for each root, and each would be searched."""
    first: dict[object, Pool] = {}
    for pool in site.pools:
        first.setdefault((pool.system, pool.nodes, pool.price), pool)
    return replace(site, pools=tuple(first.values()))


def _by_catalogue_name(work: Workload, site: Site) -> dict[str, float]:
    times: dict[str, float] = {}
    for written, step_s in work.step_times_s.items():
        if (name := cluster_config.require(site, written).name) in times:
            raise InputError(f"{name} is there twice: keep one")
        times[name] = step_s
    return times
