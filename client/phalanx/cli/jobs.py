"""The commands that look at jobs, wait for them and steer them."""

import shlex
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from phalanx.cli.output import (
    AsJson,
    JobId,
    coloured,
    connect,
    local,
    plain,
    print_facts,
    print_json,
    print_logs,
    print_table,
    remark,
)
from phalanx.errors import NotFoundError, PhalanxError

if TYPE_CHECKING:
    from phalanx.values import Attempt, Forecast, Job

LAST_LINES = 15


def jobs(
    include_ended: Annotated[bool, typer.Option("--all", "-a", help="Also those that have ended.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the jobs that are waiting or running."""
    with connect() as client:
        listed = client.jobs(include_ended=include_ended)
    if as_json:
        print_json(listed)
    elif not listed:
        remark("there are no jobs" if include_ended else "no job is waiting or running; --all shows the rest")
    else:
        from phalanx.inputs.units import format_duration

        header = ["ID", "NAME", "OWNER", "STATE", "NODES", "GPUS", "TIME", "STEP", "RESTARTS", "REASON"]
        rows = (
            [
                *(job.id, job.name[:30], job.owner, job.state, job.nodes, job.nodes * job.gpus_per_node),
                *(format_duration(job.run_s) if job.run_s else None, job.step, job.restarts),
                job.reason or "; ".join(f"{concern.kind}: {concern.text}" for concern in job.concerns),
            ]
            for job in listed
        )
        print_table(header, rows)


def status(job_id: JobId, as_json: AsJson = False) -> None:
    """Show a job, and what became of each of its attempts."""
    with connect() as client:
        job = client.status(job_id)
    print_json(job) if as_json else _print_status(job)


def wait(
    job_id: JobId,
    timeout: Annotated[str | None, typer.Option(metavar="DURATION", help="Give up after this long.")] = None,
    as_json: AsJson = False,
) -> None:
    """Wait until a job has ended, and exit with its status.

    The status is 124 after the time limit, 130 after a cancel, and 125 when the fault was not the job's.
    """
    from phalanx.inputs.units import parse_duration

    with connect() as client:
        try:
            job = client.wait(job_id, timeout_s=parse_duration(timeout) if timeout else None)
        except TimeoutError as error:
            raise PhalanxError(str(error)) from None
    if as_json:
        print_json(job)
    exit_as(job)


def logs(
    job_id: JobId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job has ended.")] = False,
    rank: Annotated[int | None, typer.Option(metavar="R", help="Only this rank.")] = None,
    attempt: Annotated[int | None, typer.Option(metavar="A", help="Only this attempt.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print the output of a job's ranks, attempt after attempt."""
    with connect() as client:
        job = client.status(job_id)
        if not job.attempts:
            remark(f"job {job.id} {'never ran' if job.ended else 'has not started'}: {job.reason}")
        lines = client.logs(job_id, rank=rank, attempt=attempt, follow=follow)
        if as_json:
            print_json(list(lines))
        else:
            print_logs(lines, label_ranks=rank is None and job.nodes * job.procs_per_node > 1)


def cancel(job_ids: Annotated[list[int], typer.Argument(metavar="ID...", show_default=False)]) -> None:
    """Cancel jobs. Their ranks get SIGTERM, and SIGKILL a few seconds later."""
    unknown = []
    with connect() as client:
        for job_id in job_ids:
            try:
                if (job := client.cancel(job_id)).state in ("succeeded", "failed"):
                    remark(f"job {job.id} had already {job.state}")
            except NotFoundError as error:  # One slip must not spare the rest.
                unknown.append(error)
    for earlier in unknown[:-1]:
        remark(str(earlier))
    if unknown:
        raise unknown[-1]


def checkpoint(job_id: JobId) -> None:
    """Ask a running job to save a checkpoint, and to carry on."""
    with connect() as client:
        client.checkpoint(job_id)
    remark(f"asked job {job_id} to save; `phalanx checkpoints {job_id}` will show it")


def checkpoints(job_id: JobId, as_json: AsJson = False) -> None:
    """List the complete checkpoints in a job's checkpoint directory, as this machine sees it."""
    from phalanx.job.frameworks import complete_checkpoints

    with connect() as client:
        job = client.status(job_id)
    found = [
        {**each._asdict(), "path": str(each.path), "saved_at": datetime.fromtimestamp(each.saved_at, UTC)}
        for each in complete_checkpoints(Path(job.checkpoint_dir))
    ]
    if as_json:
        print_json(found)
    elif found:
        rows = ([each["step"], local(each["saved_at"]), each["writer"], each["path"]] for each in found)
        print_table(["STEP", "SAVED", "WRITER", "PATH"], rows)
    else:
        told = (
            "" if job.checkpoint_step is None else f", though the job has reported step {job.checkpoint_step}"
        )
        remark(f"no complete checkpoint is to be seen in {job.checkpoint_dir}{told}")


def exit_as(job: "Job") -> NoReturn:
    if job.state != "succeeded":
        remark(
            f"job {job.id} {job.reason}" if job.state == "cancelled" else f"job {job.id} failed: {job.reason}"
        )
    raise typer.Exit(job.exit_code or 0)


def describe_size(job: "Job") -> str:
    def share(nodes: int) -> str:
        return f"{_count(nodes * job.procs_per_node, 'rank')}, {_count(nodes * job.gpus_per_node, 'GPU')}"

    each = f" (on each node: {share(1)})" if job.nodes > 1 else ""
    return f"{_count(job.nodes, 'node')}, {share(job.nodes)}{each}"


def _count(number: int, noun: str) -> str:
    return f"{number or 'no'} {noun}{'s' * (number > 1)}"


def _print_status(job: "Job") -> None:
    from phalanx.inputs.hostlist import fold
    from phalanx.inputs.units import format_duration

    ending = f" with status {job.exit_code}" if job.state == "failed" else ""
    typer.echo(f"Job {job.id} ({plain(job.name)}): {coloured(job.state)}{ending}")
    simulated = (
        "; the GPUs are simulated" if job.gpus_per_node and any(a.simulated for a in job.attempts) else ""
    )
    saved = "nothing saved" if job.checkpoint_step is None else f"saved at {job.checkpoint_step}"
    print_facts(
        ("Reason", job.reason),
        ("Command", shlex.join(job.command)),
        ("Directory", job.workdir),
        ("Size", describe_size(job) + simulated),
        ("Submitted", f"{local(job.submitted_at)} by {job.owner}"),
        ("Running time", job.run_s and format_duration(job.run_s)),
        ("Progress", job.step is not None and f"step {job.step}, {saved}"),
        ("Step time", job.forecast and _describe_forecast(job.forecast)),
        ("Checkpoints", job.checkpoint_step is not None and job.checkpoint_dir),
        *((concern.kind.capitalize(), concern.text) for concern in job.concerns),
    )
    if not job.attempts:
        return
    print()
    header = ["ATTEMPT", "NODES", "WITHIN", "STARTED", "STEPS", "CAUSE", "BLAME", "DETAIL"]
    rows = (
        [a.number, fold(a.nodes), a.within, local(a.placed_at), _steps(a), a.cause, a.blame, a.detail]
        for a in job.attempts
    )
    print_table(header, rows, indent="  ")
    for attempt in job.attempts:
        if attempt.warning:
            print(f"\n  Warning: attempt {attempt.number} {plain(attempt.warning)}")
    if failed := [attempt for attempt in job.attempts if attempt.first_failure]:
        _print_failure(failed[-1])


def _describe_forecast(forecast: "Forecast") -> str:
    from phalanx.inputs.units import format_duration

    text = f"{forecast.step_s:.3g} s {'measured' if forecast.measured else 'predicted'}"
    if forecast.learned_from and not forecast.measured:
        text += f" from {_count(forecast.learned_from, 'earlier job')}"
    if forecast.measured or forecast.learned_from:
        text += f"; the model alone says {forecast.model_step_s:.3g} s"
    left = "" if forecast.left_s is None else f"; {format_duration(forecast.left_s)} to go"
    return f"{text}, limited by {forecast.bottleneck.replace('-', ' ')}{left}"


def _print_failure(attempt: "Attempt") -> None:
    failure = attempt.first_failure
    assert failure is not None
    excuse = f" That was not its fault: {attempt.detail}." if attempt.blame in ("node", "cluster") else ""
    who, lines = (
        f"In attempt {attempt.number}, rank {failure.rank} on {failure.node}",
        failure.last_lines.splitlines(),
    )
    if attempt.cause == "hung":
        print(f"\n  {who} stood here. `phalanx logs` has the stack of every rank.")
    else:
        print(f"\n  {who} failed first, with status {failure.exit_code}.{plain(excuse)}")
        lines = lines[-LAST_LINES:]
    for line in lines:
        print(f"    | {plain(line)}")


def _steps(attempt: "Attempt") -> str:
    return "" if attempt.step is None else f"{attempt.resumed_step or 0}-{attempt.step}"
