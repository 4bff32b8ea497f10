"""The `events` command shows the cluster's timeline."""

import time
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from phalanx_common.errors import InputError, UnavailableError
from phalanx_tools.output import AsJson, connect, local, plain, print_json, read_id, remark

if TYPE_CHECKING:
    from phalanx_common.values import Event

SHOWN = 100
POLL_S = 0.5


def events(
    node: Annotated[str, typer.Option(metavar="NAME", help="Show only this node's events.")] = "",
    job: Annotated[
        int | None, typer.Option(metavar="ID", parser=read_id, help="Show only this job's events.")
    ] = None,
    kind: Annotated[
        str,
        typer.Option(
            metavar="TEXT", help="Show only kinds that begin with this, such as fault, node or job."
        ),
    ] = "",
    since: Annotated[
        str | None,
        typer.Option(metavar="7d|DATE", help="Show all events since this long ago, or since this date."),
    ] = None,
    last: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, max=10**7, help=f"Show only the latest N. The default is {SHOWN}."),
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing events as they happen.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show what has happened to jobs and nodes, oldest first."""
    from phalanx_common.inputs import fields, times

    if follow and as_json:
        raise InputError("--json prints one value, and --follow never ends; give one of the two")
    with fields.prefixed("--since"):
        start = None if since is None else times.past(since, datetime.now(UTC))
    with connect() as client:
        newest_id = max((event.id for event in client.events(last=1)), default=0) if follow else 0
        most = SHOWN if last is None and start is None else last
        found = client.events(node=node, job_id=job, kind=kind.lower(), since=start, last=most)
        if as_json:
            print_json(found)
        elif found or follow:
            print_events(found)
        else:
            remark("there is no such event")
        while follow:
            newest_id = max([newest_id, *(event.id for event in found)])
            time.sleep(POLL_S)
            try:
                found = client.events(node=node, job_id=job, kind=kind.lower(), after_id=newest_id)
            except UnavailableError:  # The command keeps following while the scheduler restarts.
                found = []
            print_events(found)


def print_events(shown: "Iterable[Event]", indent: str = "") -> None:
    """Print events in columns of a fixed width, so that more can follow."""
    for event in shown:
        job = (
            ""
            if event.job_id is None
            else f"job {event.job_id}" + (f".{event.attempt}" if event.attempt else "")
        )
        line = (
            f"{indent}{local(event.at)}  {event.kind:<15} {event.node or '-':<8} {job or '-':<9} {event.text}"
        )
        print(plain(line.replace("\n", " ").rstrip()), flush=True)
