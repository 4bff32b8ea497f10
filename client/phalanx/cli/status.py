"""`status`: one job in full."""

import shlex
from collections import Counter
from typing import TYPE_CHECKING

import typer

from phalanx.cli import price
from phalanx.cli.output import (
    AsJson,
    JobId,
    as_fields,
    coloured,
    connect,
    count,
    local,
    money,
    plain,
    print_facts,
    print_json,
    print_table,
)

if TYPE_CHECKING:
    from phalanx.client import Client
    from phalanx.values import Attempt, Forecast, Job

LAST_LINES = 15


def status(job_id: JobId, as_json: AsJson = False) -> None:
    """Show a job, and what became of each of its attempts. An array's id also sums up the array."""
    with connect() as client:
        job = client.status(job_id)
        array = client.jobs(include_ended=True, array_id=job.id) if job.leads_array else []
        circuits = "" if as_json else _describe_circuits(client, job)
    if not as_json:
        _print_status(job, array, circuits)
    elif array:
        print_json({**as_fields(job), "array_states": Counter(each.state for each in array)})
    else:
        print_json(job)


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


def _print_status(job: "Job", array: "list[Job]", circuits: str) -> None:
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
        ("Placement", job.attempts and price.describe_placement(job.attempts[-1])),
        ("Circuits", circuits),
        ("Spares", fold(job.spares)),
        ("Submitted", f"{local(job.submitted_at)} by {job.owner}"),
        ("Team", job.team),
        ("Priority", f"{job.priority}, preemptible" if job.preemptible else job.priority),
        ("Array", job.array_id and f"index {job.array_index} of array {job.array_id}"),
        ("Whole array", array and _describe_array(array)),
        ("Running time", job.run_s and format_duration(job.run_s)),
        ("Time limit", job.time_limit_s and format_duration(job.time_limit_s)),
        ("Objective", job.objective),
        ("Deadline", job.deadline and local(job.deadline)),
        ("Spent", job.budget and f"{money(job.cost)} of a budget of {money(job.budget)}"),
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
    if price.is_worth_a_table(job.attempts[-1]):
        print()
        price.print_price(job.attempts[-1])
    if failed := [attempt for attempt in job.attempts if attempt.first_failure]:
        _print_failure(failed[-1])


def _describe_circuits(client: "Client", job: "Job") -> str:
    if not job.attempts or not job.attempts[-1].circuits:
        return ""
    return f"{job.attempts[-1].circuits:,} on the {'simulated ' * client.circuits().simulated}optical switch"


def _describe_array(array: "list[Job]") -> str:
    from phalanx.inputs.series import fold

    failed = [job.id for job in array if job.state == "failed"]
    ids = f" (failed: {'job' if len(failed) == 1 else 'jobs'} {fold(failed, runs_max=10)})" if failed else ""
    return f"{describe_states(array)}{ids}; `phalanx jobs --all --array {array[0].array_id}` lists them"


def _describe_forecast(forecast: "Forecast") -> str:
    from phalanx.inputs.units import format_duration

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
