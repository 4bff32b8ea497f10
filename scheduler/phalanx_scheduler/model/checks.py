"""These checks find what is wrong with a job or a node in itself, whatever the cluster.

The limits on single options are in `job_options`, where the client finds them too. The checks here are of
options taken together, and of fields that only a program which uses the API directly can get wrong.
"""

import re
from collections.abc import Iterator
from dataclasses import fields, replace

from msgspec import json

from phalanx_common.job_options import (
    DEPENDENCIES_MAX,
    OPTIONS,
    PER_NODE_MAX,
    Between,
    Kind,
    OneLine,
    PathName,
)
from phalanx_proto.protocol import Inventory
from phalanx_proto.workload import Workload
from phalanx_scheduler.model.jobs import JobSpec

TEXT_BYTES_MAX = 1 << 20  # This limits the command, and also the environment.
WORD_BYTES_MAX = 128 * 1024 - 1  # Linux refuses a longer argument or variable.
ARRAY_BYTES_MAX = 128 << 20  # Each job of an array is stored with the command.
LAST_BEGIN_AT = 7_258_118_400

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,252}")
_DEFAULTS = {field.name: field.default for field in fields(JobSpec)}
_LIMITS = [(option.key, option.field, option.limit) for option in OPTIONS.values() if option.limit]
_DIGESTS = re.compile("[0-9a-f]{0,64} [0-9a-f]{0,64}")
_PATHS = [(option.key, option.field) for option in OPTIONS.values() if option.kind is Kind.PATH]


def spec_problem(spec: JobSpec) -> str | None:
    for check in (
        _limit_problems,
        _size_problems,
        _text_problems,
        _queue_problems,
        _batch_problems,
        _spec_workload_problems,
    ):
        for problem in check(spec):
            return problem
    return None


def name_problem(what: str, name: str) -> str | None:
    return (
        None if _NAME.fullmatch(name) else f"{name[:80]!r} cannot name {what}; use letters, digits and _.:-"
    )


def node_problem(name: str, inventory: Inventory) -> str | None:
    for word in (name, *(part for switch in inventory.path for part in (switch.level, switch.name))):
        if problem := name_problem("a node, level or switch", word):
            return problem
    if len(inventory.path) > 16:
        return f"the node is {len(inventory.path)} switches deep; the limit is 16"
    if len(set(inventory.devices)) != len(inventory.devices) or len(inventory.devices) > PER_NODE_MAX:
        return f"a node's devices must be distinct, and at most {PER_NODE_MAX}"
    if inventory.cpus < 1 or inventory.memory_bytes < 1 or not inventory.address:
        return "a node must have a CPU, some memory and an address"
    if inventory.port_count < 2 or not 0 < inventory.first_port <= 65536 - inventory.port_count:
        return "a node must lease at least two ports for rendezvous"
    return label_problem("accelerator", inventory.accelerator)


def label_problem(what: str, text: str) -> str | None:
    problem = OneLine().problem(text)
    return f"{what} {problem}" if problem else None


def _limit_problems(spec: JobSpec) -> Iterator[str]:
    for key, field, limit in _LIMITS:
        value = getattr(spec, field)
        # A field at its default was not given, and the default may lie outside the limit.
        if value != _DEFAULTS[field] and (problem := limit.problem(value)):
            yield f"{key} {problem}"
    if spec.min_nodes is not None and (problem := Between(1, spec.nodes or 1).problem(spec.min_nodes)):
        yield f"the fewest nodes {problem}"
    if problem := Between(0, 0o777).problem(spec.umask):
        yield f"umask {problem}"


def _size_problems(spec: JobSpec) -> Iterator[str]:
    if spec.gpus is not None and spec.gpus_per_node is not None:
        yield "give gpus (a total) or gpus_per_node, not both"
    if spec.gpus and spec.nodes and spec.gpus % spec.nodes:
        yield f"{spec.gpus} GPUs do not divide evenly among {spec.nodes} nodes; change one of the two"
    if spec.proc_per_gpu and (spec.procs_per_node or not (spec.gpus or spec.gpus_per_node or spec.slice)):
        yield "one rank per GPU needs gpus or gpus_per_node, and no number of procs_per_node"
    if spec.no_restart and spec.retries:
        yield "no_restart forbids the restarts that retries allows; give one of the two"
    if spec.mounts and not spec.image:
        yield "mount is about a container, and a job on the host sees every folder; give an image too"
    if spec.resume and spec.fresh:
        yield "resume uses what is in the checkpoint directory, and fresh sets it aside; give only one"
    if (spec.resume or spec.fresh) and not spec.checkpoint_dir:
        yield "resume and fresh are about what is in a checkpoint_dir; name one, or leave them out"
    if sum(map(len, spec.given_env)) + len(spec.given_env) > TEXT_BYTES_MAX:
        yield "given_env may hold 1 MiB of names"
    if spec.slice and (spec.nodes or spec.gpus or spec.gpus_per_node):
        yield "a slice is a size in itself; leave out nodes, gpus and gpus_per_node"


def _text_problems(spec: JobSpec) -> Iterator[str]:
    if not spec.command or not spec.command[0]:
        yield "the job has no command; give one after `--`, or as `command` in the job file"
    names = "".join(spec.env)
    for key, texts, joined in (
        ("command", spec.command, "".join(spec.command)),
        ("env", map("=".join, spec.env.items()), names + "=" * len(spec.env) + "".join(spec.env.values())),
    ):
        whole = joined.encode()
        is_long = len(whole) > WORD_BYTES_MAX and max(len(text.encode()) for text in texts) > WORD_BYTES_MAX
        if is_long or len(whole) > TEXT_BYTES_MAX:
            yield f"{key} may hold 1 MiB, and 128 KiB in one item; pass more than that in a file"
        if b"\0" in whole:
            yield f"{key} holds a NUL character, which no process can be given"
    if "" in spec.env or "=" in names:
        name = next(name for name in spec.env if not name or "=" in name)
        yield f"{name[:80]!r} cannot name an environment variable"
    for key, field in _PATHS:
        path = getattr(spec, field)
        if path != _DEFAULTS[field] and not path.startswith("/"):
            yield f"{key} must be an absolute path, not {path[:80]!r}"
    if code := spec.code:
        if code.manifest and (PathName().problem(code.manifest) or not code.manifest.startswith("/")):
            yield "code.manifest must be an absolute path on one line"
        if not _DIGESTS.fullmatch(f"{code.sources} {code.commit}"):
            yield "code.sources and code.commit must be digests in hex"
    try:
        if spec.step_pattern and not re.compile(spec.step_pattern).groups:
            yield r"step_pattern needs a group round the step, as in 'step (\d+)'"
    except (re.error, OverflowError, ValueError, RecursionError) as error:
        yield f"step_pattern is not a regular expression: {error}"


def _queue_problems(spec: JobSpec) -> Iterator[str]:
    if spec.min_nodes and spec.gpus:
        yield "a range of nodes needs gpus_per_node, and not a total of gpus"
    if spec.node_multiple and not spec.nodes:
        yield "node_multiple needs a range of nodes, such as 4-8"
    for nodes in (spec.min_nodes, spec.nodes or 1):
        if nodes and nodes % (spec.node_multiple or 1):
            yield f"{nodes} nodes are no multiple of node_multiple {spec.node_multiple}; change either"
    if spec.no_restart and (spec.preemptible or spec.spares or spec.min_nodes not in (None, spec.nodes or 1)):
        yield "no_restart rules out preemptible, spares and a range of nodes, which all restart the job"
    if len(spec.after_ok) + len(spec.after_any) > DEPENDENCIES_MAX:
        yield f"a job may wait for at most {DEPENDENCIES_MAX:,} others; an array's id stands for all its jobs"
    if len(set(spec.array)) != len(spec.array) or min(spec.array, default=0) < 0:
        yield "an array's indices must all be different, and none may be negative"
    if spec.array and len(spec.array) * _stored_bytes(spec) > ARRAY_BYTES_MAX:
        yield (
            "an array's jobs may hold 128 MiB in all, with their commands and lists of nodes; "
            "put the command in a script, or split the array"
        )


def _batch_problems(spec: JobSpec) -> Iterator[str]:
    if batch := spec.batch:
        if len(batch.script) > TEXT_BYTES_MAX:
            yield "a batch script may hold 1 MiB; put its data in another file"
        if len(json.encode(batch.options)) > WORD_BYTES_MAX:
            yield "batch.options may hold 128 KiB"
        if not 0 <= batch.begin_at < LAST_BEGIN_AT:
            yield "batch.begin_at must be a Unix time before the year 2200"
        if len(batch.after_not_ok) > DEPENDENCIES_MAX or not set(batch.after_not_ok) <= set(spec.after_any):
            yield "batch.after_not_ok must be among after_any"
        if spec.mpi:
            yield "mpi is for a job whose ranks Phalanx starts; in a batch script, use `srun --mpi=pmix`"


def _stored_bytes(spec: JobSpec) -> int:
    """Return the bytes that each job of an array takes in the store.

    The environment and indices are shared.
    """
    # The shape stores these again.
    lists_again = json.encode((spec.nodelist, spec.exclude, spec.after_ok, spec.after_any))
    return len(json.encode(replace(spec, env={}, array=()))) + len(lists_again)


def _spec_workload_problems(spec: JobSpec) -> Iterator[str]:
    return workload_problems(spec.workload) if spec.workload else iter(())


def workload_problems(work: Workload) -> Iterator[str]:
    """Yield what would make the cost model divide by zero. The client checks more, and names the place."""
    model = work.transformer
    figures = {
        f.name: getattr(part, f.name) for part in (work, work.split, model) if part for f in fields(part)
    }
    for key, value in (*figures.items(), *(("step_times", each) for each in work.step_times_s.values())):
        if isinstance(value, int | float) and not (value == 0 or 1e-9 <= value <= 1e27):
            yield f"the workload's {key} must be 0, or from 1e-9 to 1e27, not {value:g}"
    needed = []
    if model:
        needed += [
            "layers",
            "hidden",
            "ffn",
            "heads",
            "kv_heads",
            "head_dim",
            "vocab",
            "seq_len",
            "global_batch",
        ]
        if model.experts:
            needed += ["active_experts", "expert_ffn"]
    yield from (f"the workload needs {key}" for key in needed if not figures[key])
    if (
        model
        and model.experts
        and (model.active_experts > model.experts or model.dense_layers > model.layers)
    ):
        yield "the workload has more active_experts than experts, or more dense_layers than layers"
    if model and model.window_layers + model.linear_layers > model.layers:
        yield "the workload has more window_layers and linear_layers than layers"
    if not (model or work.flops_per_step or work.bytes_per_step or work.step_times_s):
        yield "the workload needs a transformer's shape, FLOPs or bytes per step, or measured step times"
    if max(len(work.step_times_s), len(work.stacks)) > 64:
        yield "the workload may name at most 64 accelerators or stacks"
    if problem := label_problem("the workload's name", work.name):
        yield problem
