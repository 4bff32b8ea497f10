"""The commands that look after nodes and the scheduler's state."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from phalanx import home
from phalanx.cli.output import AsJson, connect, print_json, print_table, remark
from phalanx.errors import InputError, PhalanxError

if TYPE_CHECKING:
    from phalanx.values import Node

Nodes = Annotated[
    list[str], typer.Argument(metavar="NODE...", help="Such as `gpu[01-08]`.", show_default=False)
]


def nodes(as_json: AsJson = False) -> None:
    """List the nodes, with their room, their jobs and their devices' readings."""
    with connect() as client:
        listed = client.nodes()
    if as_json:
        print_json(listed)
    elif listed:
        header = ["NODE", "STATE", "WHERE", "ACCELERATOR", "FREE GPUS", "FREE CPUS", "LOAD", "HEAT", "POWER"]
        print_table([*header, "JOBS", "NOTES"], map(_row, listed))
    else:
        remark("no node has joined yet; start `phalanx agent` on one")


def drain(
    names: Nodes, reason: Annotated[str, typer.Option(metavar="TEXT", help="Shown by `phalanx nodes`.")] = ""
) -> None:
    """Give nodes no new work, and have their jobs save and move.

    A job submitted with --no-restart is left to finish.
    """
    with connect() as client:
        client.drain(names, reason=reason)


def undrain(names: Nodes) -> None:
    """Return drained nodes to service."""
    with connect() as client:
        client.undrain(names)


def backup(file: Annotated[Path, typer.Argument(help="Where to write it.", show_default=False)]) -> None:
    """Copy the scheduler's state to a file, while it goes on serving."""
    with connect() as client:
        client.backup(file)
    remark(f"wrote {file}")


def restore(
    file: Annotated[Path, typer.Argument(help="What `phalanx backup` wrote.", show_default=False)],
    state_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The default is the scheduler's in PHALANX_HOME.")
    ] = None,
) -> None:
    """Put a backup in place, on the scheduler's host and while the scheduler is stopped.

    Jobs that were submitted after the backup are forgotten, and their processes are killed.
    """
    from phalanx_scheduler.store import backup
    from phalanx_scheduler.store.sqlite import StoreError

    if not file.is_file():
        raise InputError(f"{file} is not a file; name one that `phalanx backup` wrote")
    testbed, real = home.directory() / "testbed" / "scheduler", home.directory() / "scheduler"
    directory = state_dir or (testbed if testbed.exists() and not real.exists() else real)
    try:
        restored = backup.restore(file, directory, time.time())
    except StoreError as error:
        raise PhalanxError(str(error)) from None
    remark(f"restored {directory} with {restored.live_jobs} live jobs; ids go on from {restored.next_job_id}")
    if restored.set_aside:
        remark(f"the state that was there is now in {restored.set_aside}")


def _row(node: "Node") -> list[object]:
    def summary(field: str, combine: Callable[[list[float]], float], layout: str) -> str:
        figures = [figure for reading in node.readings if (figure := getattr(reading, field)) is not None]
        return layout.format(combine(figures)) if figures else ""

    notes = [f"{hold.owner}: {hold.reason}" for hold in node.holds] + [node.warning] * bool(node.warning)
    return [
        node.name,
        node.state,
        "/".join(switch.name for switch in node.path),
        node.accelerator and node.accelerator + " (simulated)" * node.simulated,
        f"{node.free_gpus}/{node.gpus}",
        f"{node.free_cpus}/{node.cpus}",
        summary("utilization", lambda figures: sum(figures) / len(figures), "{:.0%}"),
        summary("temperature_celsius", max, "{:.0f} C"),
        summary("power_watts", sum, "{:.0f} W"),
        ",".join(map(str, node.jobs)),
        "; ".join(notes),
    ]
