"""`submit` and `run`, which take the same job."""

import contextlib
import os
import shlex
import shutil
import signal
import threading
from pathlib import Path
from time import sleep
from typing import TYPE_CHECKING, Annotated, Any

import typer

from phalanx_common import job_options
from phalanx_common.errors import InputError, PhalanxError, UnavailableError
from phalanx_tools.cli import sessions, slurm
from phalanx_tools.cli.job_flags import given_flags, takes_flags
from phalanx_tools.cli.jobs import exit_as
from phalanx_tools.cli.queue import print_explanation
from phalanx_tools.cli.status import describe_size
from phalanx_tools.output import connect, count, print_json, print_logs, remark

if TYPE_CHECKING:
    from phalanx.client import Client
    from phalanx_common.values import Job
    from phalanx_proto.v1.types_pb2 import JobSpec

EXIT_NOT_FOUND = 127
_SCRIPT = "batch script"  # No job file can have this key.
SIZES = {"nodes", "gpus", "gpus_per_node"}


class _NoProgramError(InputError):
    pass


JobFile = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[FILE] [-- COMMAND...]",
        help="Give a YAML job file, a command after `--`, or both. The file's keys are these flags. An "
        "sbatch script will do too.",
    ),
]
NoCheck = Annotated[
    bool,
    typer.Option(
        "--no-check",
        help="Submit even if the program or the working directory exists only on the nodes.",
        rich_help_panel=job_options.Panel.ENVIRONMENT,
    ),
]


@takes_flags(job_options.submittable())
def submit(
    context: typer.Context,
    file: JobFile = None,
    *,
    no_check: NoCheck = False,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run", help="Submit nothing, and say when the job would start and what would help."
        ),
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the job as JSON.")] = False,
    **_: Any,
) -> None:
    """Queue a job and print its id.

    For example: `phalanx submit --nodes 2 --gpus-per-node 8 -- torchrun train.py`
    """
    keys = _read_job(context, file or [], no_check=no_check)
    with connect() as client:
        if dry_run:
            from phalanx_common.values import Explanation
            from phalanx_proto.convert import from_message
            from phalanx_proto.v1 import scheduler_pb2 as pb

            request = pb.ExplainJobRequest(spec=_spec(client, keys, keeps_code=False))
            explanation = from_message(Explanation, client._call(client._stub.ExplainJob, request))
            if as_json:
                print_json(explanation)
            else:
                print_explanation("Not submitted", explanation)
            return
        job = _submit(client, keys)
    if as_json:
        print_json(job)
    else:
        print(job.id)


@takes_flags(job_options.submittable())
def run(context: typer.Context, file: JobFile = None, *, no_check: NoCheck = False, **_: Any) -> None:
    """Queue a job, stream its output and exit with its status. Ctrl-C cancels it.

    The status is 124 after the time limit, 130 after a cancel, and 125 when the fault was not the job's.
    """
    try:
        keys = _read_job(context, file or [], no_check=no_check)
    except _NoProgramError as error:
        remark(str(error))
        raise typer.Exit(EXIT_NOT_FOUND) from None
    if "array" in keys or (_SCRIPT in keys and slurm.is_array(keys[_SCRIPT][0], keys)):
        raise InputError(
            "`run` follows one job, not an array; use `phalanx submit`, and `phalanx wait` with its id"
        )
    with connect() as client:
        interrupted = _note_first_interrupt()  # Before the job exists, or a quick Ctrl-C would orphan it.
        job = _submit(client, keys, takes_input=(takes_input := sessions.has_input()))
        if takes_input:
            threading.Thread(target=sessions.feed_input, args=(client, job.id), daemon=True).start()
        threading.Thread(target=_cancel_when, args=(interrupted, client, job), daemon=True).start()
        try:
            with sessions.showing_idle_notices(client, job.id):
                print_logs(client.logs(job.id, follow=True), label_ranks=job.nodes * job.procs_per_node > 1)
            ended = client.wait(job.id)
        except (KeyboardInterrupt, BrokenPipeError, PhalanxError):
            remark(f"no longer following job {job.id}; `phalanx status {job.id}` shows whether it goes on")
            raise
    for attempt in ended.attempts:
        if attempt.warning:
            remark(f"attempt {attempt.number}: {attempt.warning}")
    exit_as(ended)


def _note_first_interrupt() -> threading.Event:
    """The first Ctrl-C or SIGTERM only sets the event. A second one interrupts as usual."""
    interrupted = threading.Event()

    def note(number: int, _: object) -> None:
        signal.signal(number, signal.default_int_handler)
        interrupted.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, note)
    return interrupted


def _cancel_when(interrupted: threading.Event, client: "Client", job: "Job") -> None:
    """Cancel the job on an interrupt. This has a thread, so that the ranks' last words are still shown."""
    interrupted.wait()
    remark(f"cancelling job {job.id}; Ctrl-C again stops waiting for it")
    while True:
        try:
            client.cancel(job.id)
            return
        except UnavailableError:  # Like the logs, it sits out an outage.
            sleep(1)


def _read_job(context: typer.Context, files: list[str], *, no_check: bool) -> dict[str, Any]:
    from phalanx import spec

    flags = given_flags(context, job_options.submittable())
    spec.check_flags(flags)
    if context.obj:
        flags["command"] = context.obj
    if files and slurm.is_batch_script(files[0]):
        return flags | {_SCRIPT: [os.path.abspath(files[0]), *files[1:], *(context.obj or ())]}
    if not files and (script := slurm.batch_command(context.obj, flags.get("workdir", "."))):
        return flags | {_SCRIPT: script}
    from_file = _read_file(context, files, has_command="command" in flags)
    keys = _merge(from_file, flags)
    built = spec.build(spec.read(keys))
    if not no_check:
        _check_here(list(built.command), built.workdir, built.env.get("PATH"))
        if built.checkpoint_dir and not (built.array or built.resume or built.fresh):
            _check_checkpoints(built, keeps_code=not spec.read(keys).get("live_code"))
    return keys


def _spec(client: "Client", keys: dict[str, Any], *, keeps_code: bool) -> "JobSpec":
    from phalanx import calls

    if _SCRIPT in keys:
        return slurm.batch_spec(client, keys[_SCRIPT], {key: keys[key] for key in keys.keys() - {_SCRIPT}})
    return (calls.submission(keys, None) if keeps_code else calls.dry_run(keys)).spec


def _submit(client: "Client", keys: dict[str, Any], *, takes_input: bool = False) -> "Job":
    from phalanx_common.values import Job
    from phalanx_proto.convert import from_message
    from phalanx_proto.v1 import scheduler_pb2 as pb

    request = pb.SubmitJobRequest(spec=_spec(client, keys, keeps_code=True), request_id=os.urandom(16).hex())
    request.spec.takes_input = takes_input
    job = from_message(Job, client._call(client._stub.SubmitJob, request))
    announce(job)
    if job.gpus_per_node > 1 and "procs_per_node" not in keys and _is_bare_python(job.command):
        remark(
            f"one process gets all {job.gpus_per_node} GPUs of a node; for one each, add --procs-per-node gpu"
        )
    return job


def announce(job: "Job") -> None:
    if job.array_size:
        ids = (
            f"ids {job.id} to {job.id + job.array_size - 1}"
            if job.array_size > 1
            else f"index {job.array_index}"
        )
        remark(f"array {job.id}: {count(job.array_size, 'job')} ({ids}), each with {describe_size(job)}")
    else:
        remark(f"job {job.id}: {describe_size(job)}; {_whereabouts(job)}")


def _read_file(context: typer.Context, files: list[str], *, has_command: bool) -> dict[str, Any]:
    from phalanx import spec
    from phalanx_common.inputs.yamlfile import read_mapping

    if not files:
        return {}
    is_program = files[0].endswith((".py", ".sh")) or (
        not os.path.exists(files[0]) and shutil.which(files[0])
    )
    if len(files) > 1 or (is_program and not has_command):
        meant = shlex.join(["python", *files] if files[0].endswith(".py") else files)
        raise InputError(f"a command goes after `--`, as in: {context.command_path} -- {meant[:200]}")
    path = Path(files[0])
    return spec.from_file(read_mapping(path), path.parent)


def _merge(from_file: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """A flag wins over the file, also where it says the same thing another way."""
    from phalanx import spec

    for one, other in (("gpus", "gpus_per_node"), ("retries", "no_restart"), ("resume", "fresh")):
        if flags.keys() & {one, other}:
            from_file = {key: value for key, value in from_file.items() if key not in (one, other)}
    if "slice" in flags:
        from_file = {key: value for key, value in from_file.items() if key not in (*SIZES, "node_multiple")}
    elif flags.keys() & SIZES:
        from_file = {key: value for key, value in from_file.items() if key != "slice"}
    if "nodes" in flags and spec.read(flags)["min_nodes"] is None:
        from_file = {key: value for key, value in from_file.items() if key != "node_multiple"}
    variables = spec.read(from_file).get("env", {}) | spec.read(flags).get("env", {})
    return from_file | flags | {"env": variables}


def _check_here(command: list[str], workdir: str, path: str | None) -> None:
    """The nodes have the last word, but a slip is best caught before a wait in the queue."""
    remedy = "or add --no-check if only the nodes have it"
    if not os.path.isdir(workdir):
        raise InputError(f"the working directory {workdir} does not exist; check --workdir, {remedy}")
    if not command or not command[0]:
        return  # The scheduler says so.
    program = command[0]
    folders = (path or os.environ.get("PATH", os.defpath)).split(os.pathsep) if "/" not in program else [""]
    if not any(os.path.isfile(os.path.join(workdir, folder, program)) for folder in folders):
        where = f"from {workdir}" if "/" in program else "on your PATH"
        raise _NoProgramError(
            f"the program {program[:200]!r} was not found {where}; check the command, {remedy}"
        )


def _check_checkpoints(spec: "JobSpec", *, keeps_code: bool) -> None:
    """Refuse a directory with a different job's work now, as its node would after a wait in the queue."""
    from phalanx.job import fence, frameworks, lineage
    from phalanx_common.code import places, snapshots
    from phalanx_proto.recipes import recipe

    directory = Path(spec.checkpoint_dir)
    with contextlib.suppress(OSError, fence.FencedError):  # The nodes may see more than this machine does.
        if not directory.is_dir() or fence.sign_of_life(directory):  # A holder that lives is refused anyway.
            return
        with connect() as client:
            info = client.info()
        given = spec.given_env if spec.env_inherited else spec.env
        invocation = places.Invocation(spec.workdir, spec.command, spec.env, spec.mounts)
        code = snapshots.take(invocation) if keeps_code else None
        origin = fence.Origin(
            info.caller.name,
            recipe(spec.command, spec.env, given, spec.image, spec.mounts),
            code.manifest if code else "",
        )
        if refusal := lineage.refusal(directory, info.cluster_id, origin, snapshots.is_same_code):
            raise InputError(refusal)
        if fence.last_claim(directory) is None and (found := frameworks.complete_checkpoints(directory)):
            remark(lineage.unheld_notice(directory, found[-1]))


def _whereabouts(job: "Job") -> str:
    from phalanx_common.inputs.hostlist import fold

    if not job.attempts:
        return f"{job.state}: {job.reason}"
    attempt = job.attempts[-1]
    return f"on {fold(attempt.nodes)}" + (" (simulated)" if attempt.simulated and job.gpus_per_node else "")


def _is_bare_python(command: tuple[str, ...]) -> bool:
    launched = any(
        word.startswith(("torch.distributed.", "accelerate", "deepspeed")) for word in command[1:4]
    )
    return os.path.basename(command[0]).startswith("python") and not launched
