"""The commands that look after the scheduler's settings and state."""

import time
from pathlib import Path
from typing import Annotated

import typer

from phalanx import home
from phalanx.cli.daemons import StoreUrl, read_store
from phalanx.cli.output import AsJson, connect, print_json, remark
from phalanx.errors import InputError, PhalanxError


def reload(as_json: AsJson = False) -> None:
    """Have the scheduler read its settings and cluster file again. If either is bad, nothing changes."""
    with connect() as client:
        reloaded = client.reload()
    if as_json:
        print_json(reloaded)
        return
    if in_force := [name for name in reloaded.changed if name not in reloaded.after_restart]:
        remark(f"now in force: {', '.join(in_force)}")
    if reloaded.after_restart:
        remark(f"only after a restart of the scheduler: {', '.join(reloaded.after_restart)}")
    if not reloaded.changed:
        remark("no setting has changed")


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
    store: StoreUrl = None,
) -> None:
    """Put a backup in place, on the scheduler's host and while the scheduler and any standby are stopped.

    Jobs that were submitted after the backup are forgotten, and their processes are killed.
    """
    from phalanx_scheduler.store import StoreError, backup

    if not file.is_file():
        raise InputError(f"{file} is not a file; name one that `phalanx backup` wrote")
    testbed, real = home.directory() / "testbed" / "scheduler", home.directory() / "scheduler"
    directory = state_dir or (testbed if testbed.exists() and not real.exists() else real)
    database = read_store(store)
    try:
        restored = backup.restore(file, directory, time.time(), database)
    except StoreError as error:
        raise PhalanxError(str(error)) from None
    place = database.name if database else directory
    remark(f"restored {place} with {restored.live_jobs} live jobs; ids go on from {restored.next_job_id}")
    if restored.set_aside:
        remark(f"the state that was there is now in {restored.set_aside}")
