"""`status`: one job in full."""

import shlex
from collections import Counter
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import typer

from phalanx_common.errors import NotFoundError
from phalanx_tools.cli import price
from phalanx_tools.output import (
    AsJson,
    JobId,
    Only,
    as_fields,
    coloured,
    connect,
    count,
    describe_recovery,
    local,
    money,
    plain,
    print_facts,
    print_json,
    print_table,
)

if TYPE_CHECKING:
    from phalanx.client import Client
    from phalanx_common.values import Attempt, Forecast, Job

LAST_LINES = 15

# An array that has not ended is in the first of these states that any of its jobs is in.
_LIVE_STATES = ("running", "starting", "stopping", "queued", "paused")
# For the causes whose names do not explain themselves, where the scheduler gave no detail.
_MEANINGS = {
    "exited-after-save": "it exited when it was asked to save, so its work is not finished",
    "superseded": "an earlier attempt turned out to have finished the job",
    "unfenced": "it did not start, as an earlier attempt may be alive and could not be shut out",
}


def status(job_id: JobId, only: Only = False, as_json: AsJson = False) -> None:
    """Show a job, and what became of each of its attempts. An array's id first sums up the array."""
    with connect() as client:
        job = client.status(job_id)
        array = client.jobs(include_ended=True, array_id=job.id) if job.leads_array and not only else []
        circuits = "" if as_json else _describe_circuits(client, job)
    if as_json:
        print_json({**as_fields(job), **_array_fields(array)} if array else job)
        return
    if array:
        _print_array(array)
    _print_status(job, circuits, is_under_array=bool(array))


def describe_size(job: "Job") -> str:
    def share(nodes: int) -> str:
        return f"{count(nodes * job.procs_per_node, 'rank')}, {count(nodes * job.gpus_per_node, 'GPU')}"

    if job.elastic:
        now = f", now {job.running_nodes}" if job.running_nodes else ""
        return f"{job.min_nodes} to {job.nodes} nodes{now} (on each node: {share(1)})"
    each = f" (on each node: {share(1)})" if job.nodes > 1 else ""
    return f"{count(job.nodes, 'node')}, {share(job.nodes)}{each}"


def describe_states(jobs: "list[Job]") -> str:
    return ", ".join(f"{number:,} {state}" for state, number in Counter(j.state for j in jobs).most_common())


def _array_fields(array: "list[Job]") -> dict[str, Any]:
    """The state and the end of the array as a whole, which agree with what `wait` says of it."""
    from phalanx.calls import array_outcome

    states = Counter(job.state for job in array)
    fields = {"array_states": states, "reason": describe_states(array), "exit_code": None, "ended_at": None}
    if live := [state for state in _LIVE_STATES if states[state]]:
        return fields | {"state": live[0]}
    ended = {"ended_at": max(job.ended_at for job in array if job.ended_at)}
    try:
        outcome = array_outcome(array)
    except NotFoundError:  # Some of its jobs have left the history.
        return fields | ended | {"state": "unknown"}
    return fields | ended | {"state": outcome.state, "exit_code": outcome.exit_code}


def _print_array(array: "list[Job]") -> None:
    fields, first = _array_fields(array), array[0]
    ending = f" with status {fields['exit_code']}" if fields["state"] == "failed" else ""
    if not fields["ended_at"] and (failures := fields["array_states"]["failed"]):
        ending = f", and {count(failures, 'job')} {coloured('failed')} so far"
    typer.echo(f"Array {first.array_id} ({plain(first.name)}): {coloured(fields['state'])}{ending}")
    print_facts(("Whole array", _describe_array(array)))
    print()


def _print_status(job: "Job", circuits: str, *, is_under_array: bool) -> None:
    from phalanx_common.inputs.hostlist import fold
    from phalanx_common.inputs.units import format_duration

    ending = f" with status {job.exit_code}" if job.state == "failed" else ""
    title = f"Its first job, {job.id}" if is_under_array else f"Job {job.id} ({plain(job.name)})"
    typer.echo(f"{title}: {coloured(job.state)}{ending}")
    for attempt in job.attempts:
        if attempt.warning:
            label = typer.style("Warning:", fg="yellow", bold=True)
            typer.echo(f"  {label} attempt {attempt.number}: {plain(attempt.warning)}")
    simulated = (
        "; the GPUs are simulated" if job.gpus_per_node and any(a.simulated for a in job.attempts) else ""
    )
    saved = "nothing saved" if job.checkpoint_step is None else f"saved at {job.checkpoint_step}"
    print_facts(
        ("Reason", job.reason),
        ("Command", shlex.join(job.command)),
        ("Directory", job.workdir),
        ("Image", job.image and "; ".join(dict.fromkeys(filter(None, [job.image, job.image_digest])))),
        ("Code", _describe_code(job)),
        ("Size", describe_size(job) + simulated),
        ("Placement", job.attempts and price.describe_placement(job.attempts[-1])),
        ("Circuits", circuits),
        ("Spares", fold(job.spares)),
        ("Submitted", f"{local(job.submitted_at)} by {job.owner}"),
        ("Team", job.team),
        ("Priority", f"{job.priority}, preemptible" if job.preemptible else job.priority),
        ("Array", job.array_id and f"index {job.array_index} of array {job.array_id}"),
        ("Running time", job.run_s and format_duration(job.run_s)),
        ("Time limit", job.time_limit_s and format_duration(job.time_limit_s)),
        ("Objective", job.objective),
        ("Deadline", job.deadline and local(job.deadline)),
        ("Spent", job.budget and f"{money(job.cost)} of a budget of {money(job.budget)}"),
        ("Progress", job.step is not None and f"step {job.step}, {saved}"),
        ("Snapshot", job.attempts and _describe_snapshot(job.attempts[-1])),
        *(
            (f"Recovery {each.number}", describe_recovery(each.recovery, each.resumed_step))
            for each in job.attempts[-3:]
            if each.recovery
        ),
        ("Adapter", job.attempts and job.attempts[-1].adapter),
        ("Step time", job.forecast and _describe_forecast(job.forecast)),
        ("Checkpoints", job.checkpoint_step is not None and job.checkpoint_dir),
        *((concern.kind.capitalize(), concern.text) for concern in job.concerns),
    )
    if not job.attempts:
        return
    print()
    header = ["ATTEMPT", "NODES", "WITHIN", "STARTED", "RESUMED FROM", "REACHED", "CAUSE", "BLAME", "DETAIL"]
    rows = (
        [a.number, fold(a.nodes), a.within, local(a.placed_at), *_steps(a), a.cause, a.blame, _detail(a)]
        for a in job.attempts
    )
    print_table(header, rows, indent="  ")
    if price.is_worth_a_table(job.attempts[-1]):
        print()
        price.print_price(job.attempts[-1])
    if failed := [attempt for attempt in job.attempts if attempt.first_failure]:
        _print_failure(failed[-1])


def _describe_snapshot(attempt: "Attempt") -> str:
    latest = f"step {attempt.snapshot_step}, at {local(attempt.snapshot_at)}" if attempt.snapshot_at else ""
    return "" if attempt.ended_at else "; ".join(filter(None, [latest, attempt.snapshot_note]))


def _describe_code(job: "Job") -> str:
    if job.code is None:
        return ""
    taken_at = datetime.fromtimestamp(job.code.taken_at, UTC)
    # A batch job's is taken at its first start, and --new-code takes it again.
    when = f"as it was at {local(taken_at)}" if taken_at > job.submitted_at else "as submitted"
    if not job.code.commit:
        return when
    return f"{when}: commit {job.code.commit[:12]}, {'dirty' if job.code.dirty else 'clean'}"


def _describe_circuits(client: "Client", job: "Job") -> str:
    if not job.attempts or not job.attempts[-1].circuits:
        return ""
    switch = "simulated optical switch" if client.circuits().simulated else "optical switch"
    return f"{job.attempts[-1].circuits:,} on the {switch}"


def _describe_array(array: "list[Job]") -> str:
    from phalanx_common.inputs.units import format_ranges

    failed = [job.id for job in array if job.state == "failed"]
    ids = (
        f" (failed: {'job' if len(failed) == 1 else 'jobs'} {format_ranges(failed, runs_max=10)})"
        if failed
        else ""
    )
    return f"{describe_states(array)}{ids}; `phalanx jobs --all --array {array[0].array_id}` lists them"


def _describe_forecast(forecast: "Forecast") -> str:
    from phalanx_common.inputs.units import format_duration

    text = f"{forecast.step_s:.3g} s {'measured' if forecast.measured else 'predicted'}"
    if forecast.learned_from and not forecast.measured:
        text += f" from {count(forecast.learned_from, 'earlier job')}"
    if forecast.measured or forecast.learned_from:
        text += f"; the model alone says {forecast.model_step_s:.3g} s"
    left = "" if forecast.left_s is None else f"; {format_duration(forecast.left_s)} to go"
    return f"{text}, limited by {forecast.bottleneck.replace('-', ' ')}{left}"


def _print_failure(attempt: "Attempt") -> None:
    failure = attempt.first_failure
    assert failure is not None
    why = _detail(attempt) or attempt.cause
    excuse = f" That was not its fault: {why}." if attempt.blame in ("node", "cluster") else ""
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


def _steps(attempt: "Attempt") -> tuple[str, str]:
    """Where the attempt resumed, and the last step that it reported."""
    step = attempt.resumed_step
    resumed = "unknown" if step is None else f"step {step}" if step else "the start"
    return resumed, "" if attempt.step is None else f"step {attempt.step}"


def _detail(attempt: "Attempt") -> str:
    return attempt.detail or _MEANINGS.get(attempt.cause or "", "")
