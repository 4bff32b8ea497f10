"""From a job's keys, as a job file, flags or Python give them, to the request that the scheduler gets."""

import os
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from phalanx_common import job_options, job_parsers
from phalanx_common.errors import InputError
from phalanx_common.inputs import fields
from phalanx_common.job_options import OPTIONS, Kind
from phalanx_slurm import containers, inheritance, programs

if TYPE_CHECKING:
    from phalanx_common.inputs.yamlfile import Document
    from phalanx_proto.protocol import Code
    from phalanx_proto.v1 import types_pb2

KEYS = job_parsers.parsers(job_options.submittable())

_PATHS_FROM_WORKDIR = {option.field for option in OPTIONS.values() if option.kind is Kind.PATH} - {"workdir"}


def read(values: Mapping[str, object], place: Callable[[str], str] = lambda key: "") -> dict[str, Any]:
    """Parses the keys. It leaves out `check_limits`, as `plan` may study a job too large to submit."""
    return unpack(fields.convert(values, KEYS, place=place))


def unpack(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Splits the values of `nodes` and `array`, which each fill two fields, and completes an image."""
    values = dict(keys)
    if "nodes" in values:
        values["min_nodes"], values["nodes"] = values["nodes"]
    if "array" in values:
        values["array"], values["array_running"] = values["array"]
    if values.get("image"):
        values["image"] = containers.image(values["image"])
    if values.get("mount"):
        values["mount"] = containers.mounts(values["mount"])
    return values


def check_limits(keys: Mapping[str, Any], place: str = "", written: str = "") -> None:
    """Refuses parsed values that the scheduler would refuse. The error names `written`, or else the key."""
    for key, value in keys.items():
        option = OPTIONS.get(key)
        if option is None or option.limit is None or value is None:
            continue
        if option.kind is Kind.RANK_COUNT and value == job_parsers.ONE_RANK_PER_GPU:
            continue
        if problem := option.limit.problem(_deadline_s(value) if option.kind is Kind.DEADLINE else value):
            with fields.prefixed(place, written or key):
                raise InputError(problem)


def to_fields(keys: Mapping[str, Any], submitted_at: datetime | None = None) -> dict[str, Any]:
    """Gives parsed values the protocol's names and units. `submitted_at` is for a job that exists already."""
    values = {OPTIONS[key].field if key in OPTIONS else key: value for key, value in keys.items()}
    if values.get("deadline_s") is not None:
        values["deadline_s"] = _deadline_s(values["deadline_s"], submitted_at)
    return values


def _deadline_s(given: float | datetime, submitted_at: datetime | None = None) -> float:
    """The scheduler counts a deadline from the job's submission, which is now unless it is given."""
    now = datetime.now(UTC)
    ahead_s = (given - now).total_seconds() if isinstance(given, datetime) else given
    return ahead_s + (now - (submitted_at or now)).total_seconds()


def from_file(document: "Document", folder: Path) -> dict[str, Any]:
    """Returns keys for `read`. They are checked now, while an error can still name its line."""
    values = dict(document.values)
    if key := workload_key(values):
        from phalanx_common import workloads

        values[key] = workloads.read(values[key], partial(document.place, key), folder=folder)
    for written in fields.match_keys(values, KEYS, place=document.place).values():
        parsed = read({written: values[written]}, document.place)
        check_limits(parsed, document.place(written), written)
    return {fields.canonical(key): value for key, value in values.items() if value is not None}


def workload_key(values: Mapping[str, object]) -> str | None:
    """Returns the `workload` key as the user spelled it, or None if it is not set."""
    written = (key for key, value in values.items() if value is not None)
    return next((key for key in written if fields.canonical(key) == "workload"), None)


def check_flags(flags: Mapping[str, object]) -> None:
    """Checks flags early, so that an error names the flag and not the job file's key."""
    for key, parse in job_parsers.parsers(OPTIONS[key] for key in flags).items():
        with fields.prefixed(OPTIONS[key].flag):
            parsed = unpack({key: parse(flags[key])})
        check_limits(parsed, written=OPTIONS[key].flag)


class ProgramCache:
    """Remembers what was found in programs' files, so that a batch of jobs reads each file only once."""

    def __init__(self) -> None:
        self.locate = cache(programs.locate)
        self.launches_tasks = cache(programs.launches_tasks)
        self.uses_mpi = cache(programs.uses_mpi)


def build(keys: Mapping[str, Any]) -> "types_pb2.JobSpec":
    """Takes what `read` gave. The job gets this process's directory, umask and environment."""
    job = build_bare(keys, own_umask(), ProgramCache())
    if job.env_inherited:
        job.env.update(inherited_environment() | dict(job.env))
    return job


def build_bare(keys: Mapping[str, Any], umask: int, known: ProgramCache) -> "types_pb2.JobSpec":
    """Like `build`, but leaves out the inherited variables, which a batch sends once for all its jobs."""
    from phalanx_proto import convert  # `plan` reads job files too, and has no use for protobuf.
    from phalanx_proto.v1 import types_pb2, workload_pb2

    check_limits(keys)
    values = to_fields({key: value for key, value in keys.items() if key not in ("clean_env", "live_code")})
    _check_checkpoint_choice(values)
    try:
        workdir = values["workdir"] = os.path.abspath(os.path.expanduser(values.get("workdir", ".")))
    except FileNotFoundError:
        raise InputError(
            "the current directory no longer exists; change to another, or give a workdir"
        ) from None
    for key in values.keys() & _PATHS_FROM_WORKDIR:  # Links are resolved, so that a directory has one name.
        values[key] = values[key] and os.path.realpath(os.path.join(workdir, os.path.expanduser(values[key])))
    if values.get("procs_per_node") == job_parsers.ONE_RANK_PER_GPU:
        values.update(procs_per_node=None, proc_per_gpu=True)
    if "workload" in values:
        values["workload"] = convert.to_message(workload_pb2.Workload, values["workload"])
    given = values.get("env", {})
    values["env"] = {name: _own_value(name) if value is None else value for name, value in given.items()}
    if not keys.get("clean_env"):
        values.update(env_inherited=True, given_env=sorted(given))
    if inheritance.SURROGATE.search(workdir):
        raise InputError(f"the name of the directory {workdir!r} is not UTF-8; give another workdir")
    _settle_launching(values, known)
    return types_pb2.JobSpec(**values, umask=umask)


def _settle_launching(values: dict[str, Any], known: ProgramCache) -> None:
    """Keep a command from running as several worlds of one, or from being launched once by each node."""
    command, workdir = values.get("command"), values["workdir"]
    if not command or "\0" in "".join(command[:2]):
        return
    search_path = values["env"].get("PATH") or os.environ.get("PATH", os.defpath)
    command = [known.locate(command[0], search_path, workdir), *command[1:]]
    is_one_rank = not values.keys() & {"nodes", "gpus", "slice", "procs_per_node"}
    if known.launches_tasks(programs.launching_words(command), search_path, workdir):
        each = values.get("procs_per_node") or "gpu"
        values.update(batch={"options": {"ntasks-per-node": str(each), "whole": ""}}, mpi=False)
    elif not is_one_rank and "mpi" not in values and known.uses_mpi(command[0], search_path, workdir):
        values["mpi"] = True


def keep_code(
    workdir: str,
    command: Sequence[str],
    env: Mapping[str, str],
    mounts: Sequence[str] = (),
    like: "Code | None" = None,
) -> "types_pb2.Code | None":
    """Take a snapshot of the job's code, which every attempt then runs."""
    from phalanx_common.code import places, snapshots
    from phalanx_proto import convert
    from phalanx_proto.v1 import types_pb2

    code = snapshots.take(places.Invocation(workdir, command, env, mounts), like=like)
    return convert.to_message(types_pb2.Code, code) if code else None


def _check_checkpoint_choice(values: Mapping[str, Any]) -> None:
    chosen = [f"--{key}" for key in ("resume", "fresh") if values.get(key)]
    if len(chosen) > 1:
        raise InputError("--resume goes on from the checkpoints and --fresh sets them aside; keep one")
    if chosen and not values.get("checkpoint_dir"):
        raise InputError(f"{chosen[0]} needs --checkpoint-dir, to say which checkpoints are meant")


def _own_value(name: str) -> str:
    """The value of a variable that was named without one."""
    with fields.prefixed("env", name):
        if name not in os.environ:
            raise InputError(
                "it has no value, and is not set in your environment; export it, or give it a value, "
                'which may be empty (NAME= in a flag, "" in a file)'
            )
        return fields.text(os.environ[name])


def inherited_environment() -> dict[str, str]:
    return inheritance.without_our_paths(
        {name: value for name, value in os.environ.items() if inheritance.is_inherited(name, value)}
    )


def own_umask() -> int:
    try:
        with open("/proc/self/status", "rb", 0) as status:  # os.umask() would change it under other threads.
            return int(status.read(256).partition(b"\nUmask:")[2].split()[0], 8)
    except (OSError, IndexError):
        return 0o022
