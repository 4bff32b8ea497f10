"""These commands show the queue: what is in it, why a job waits, and how the teams stand."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from phalanx_common.errors import InputError
from phalanx_tools.output import (
    AsJson,
    JobId,
    connect,
    local,
    plain,
    print_facts,
    print_json,
    print_table,
    read_id,
    remark,
)

if TYPE_CHECKING:
    from phalanx_common.values import Explanation, Job, Team


def jobs(
    include_ended: Annotated[bool, typer.Option("--all", "-a", help="Include ended jobs.")] = False,
    array: Annotated[
        int | None,
        typer.Option(metavar="ID", parser=read_id, help="List only this array's jobs, with a row for each."),
    ] = None,
    user: Annotated[
        str, typer.Option("--user", "-u", metavar="NAME", help="List only this user's jobs.")
    ] = "",
    mine: Annotated[bool, typer.Option("--mine", help="List only your own jobs.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the jobs that are waiting or running."""
    if user and mine:
        raise InputError("give --user or --mine, and not both")
    with connect() as client:
        owner = client.info().caller.name if mine else user
        listed = client.jobs(include_ended=include_ended, array_id=array)
    listed = [job for job in listed if job.owner == owner] if owner else listed
    if as_json:
        print_json(listed)
    elif listed:
        _print_jobs(_folded(listed) if array is None else [[job] for job in listed])
    else:
        none = f"no job of {plain(owner)}'s" if owner else "no job"
        remark(f"there is {none}" if include_ended else f"{none} is waiting or running; --all shows the rest")


def why(job_id: JobId, as_json: AsJson = False) -> None:
    """Say why a job waits, when it may start, and what would help."""
    with connect() as client:
        explanation = client.why(job_id)
    if as_json:
        print_json(explanation)
    else:
        print_explanation(f"Job {job_id}", explanation)


def teams(as_json: AsJson = False) -> None:
    """List the teams, with their quotas and their shares of recent use."""
    with connect() as client:
        listed = client.teams()
    if as_json:
        print_json(listed)
    elif listed:
        header = ["TEAM", "WEIGHT", "QUOTA", "RUNNING", "WAITING JOBS", "RECENT GPU-HOURS", "USED", "DUE"]
        print_table(header, map(_team_row, listed))
    else:
        remark("the settings name no team, and nobody has run a job lately")


def print_explanation(subject: str, explanation: "Explanation") -> None:
    from phalanx_common.inputs import hostlist, units

    print(f"{subject}: {plain(explanation.reason)}")
    print_facts(
        ("Start", _describe_start(explanation)),
        ("Nodes" if explanation.starts_now else "Kept for it", hostlist.fold(sorted(explanation.nodes))),
        ("Preempts", units.format_ranges(explanation.preempts, runs_max=20)),
        *(("Would help", hint) for hint in explanation.hints),
    )


def _describe_start(explanation: "Explanation") -> str:
    from phalanx_common.inputs.units import format_duration

    if explanation.starts_now or not explanation.start_estimate:
        return "now" if explanation.starts_now else ""
    left_s = round((explanation.start_estimate - datetime.now(UTC)).total_seconds())
    when = f"in {format_duration(left_s)}" if left_s > 0 else "any moment now"
    return f"{local(explanation.start_estimate)}, {when}" + (" (a rough guess)" if explanation.rough else "")


def _folded(listed: "list[Job]") -> "list[list[Job]]":
    """Groups the jobs into rows. An array's jobs that have yet to run share one."""
    rows: dict[object, list[Job]] = {}
    for job in listed:
        is_alike = job.array_id and job.state in ("queued", "paused") and not job.run_s
        rows.setdefault((job.array_id, job.state) if is_alike else job.id, []).append(job)
    return list(rows.values())


def _print_jobs(groups: "list[list[Job]]") -> None:
    rows = list(map(_job_row, groups))
    has_teams = any(group[0].team for group in groups)
    header = [column for column in rows[0] if column != "TEAM" or has_teams]
    print_table(header, ([row[column] for column in header] for row in rows))


def _job_row(group: "list[Job]") -> dict[str, object]:
    from phalanx_common.inputs.units import format_duration

    job = group[0]
    ids, indices = str(job.id), ""
    if job.array_id:
        from phalanx_common.inputs.units import format_ranges

        ids = format_ranges(each.id for each in group)
        indices = f"[{format_ranges(each.array_index or 0 for each in group)}]"
    sizes = [job.running_nodes] if job.running_nodes else [job.min_nodes, job.nodes]
    nodes, gpus = ("-".join(dict.fromkeys(str(n * each) for n in sizes)) for each in (1, job.gpus_per_node))
    return {
        "ID": ids,
        "NAME": job.name[:30] + indices,
        "OWNER": job.owner,
        "TEAM": job.team,
        "STATE": job.state,
        "NODES": nodes + (f" of {job.min_nodes}-{job.nodes}" if job.elastic and job.running_nodes else ""),
        "GPUS": gpus,
        "TIME": format_duration(job.run_s) if job.run_s else None,
        "STEP": job.step,
        "RESTARTS": job.restarts,
        "REASON": job.reason or "; ".join(f"{concern.kind}: {concern.text}" for concern in job.concerns),
    }


def _team_row(team: "Team") -> list[object]:
    def listing(by_accelerator: dict[str, int]) -> str:
        return ", ".join(f"{number:,} {name}" for name, number in sorted(by_accelerator.items()))

    return [
        *(
            team.name,
            f"{team.weight:g}",
            listing(team.quota) + (" at most" if team.quota and not team.borrows else ""),
        ),
        *(listing(team.running), team.waiting_jobs, f"{team.recent_gpu_hours:,.2f}"),
        *(f"{team.used_share:.0%}", f"{team.due_share:.0%}"),
    ]
