"""Prints the commands' output. Users' text is never markup, and its control characters are escaped."""

import dataclasses
import json
import re
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from phalanx.client import Client
    from phalanx_common.values import LogLine, Recovery


def read_id(text: str) -> int:
    """`int` would take Slurm's 20_0, which is one job of array 20, for job 200."""
    if match := re.fullmatch(r"\s*(\d{1,18})_\S+", text):
        raise typer.BadParameter(
            f"each job of an array has an id of its own; `phalanx jobs --all --array {match[1]}` lists them"
        )
    if not re.fullmatch(r"\s*\+?\d{1,18}\s*", text):
        raise typer.BadParameter(f"an id is a positive whole number, not {text[:40]!r}")
    return int(text)


AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON value.")]
JobId = Annotated[
    int, typer.Argument(metavar="ID", parser=read_id, help="Give the job's id.", show_default=False)
]
JobIds = Annotated[
    list[int], typer.Argument(metavar="ID...", parser=read_id, help="Give the jobs' ids.", show_default=False)
]
Only = Annotated[bool, typer.Option("--only", help="Take an array's id to mean only its first job.")]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_COLOURS = {
    **dict.fromkeys(["running", "ready", "succeeded", "made", "ok"], "green"),
    **dict.fromkeys(["queued", "paused", "starting", "stopping", "held", "suspect", "unknown"], "yellow"),
    **dict.fromkeys(["booting", "pending", "warning"], "yellow"),
    **dict.fromkeys(["failed", "lost"], "red"),
}


def connect() -> "Client":
    from phalanx.client import Client  # Commands that reach no cluster do without gRPC.

    return Client(on_outage=remark)


def plain(text: str) -> str:
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def csv_text(text: str) -> str:
    """Makes text safe for a CSV cell. A leading apostrophe stops a spreadsheet from running a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return ("'" if is_formula else "") + plain(text)


def remark(text: str) -> None:
    print(f"phalanx: {plain(text)}", file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value, default=_jsonable, indent=2 if sys.stdout.isatty() else None), flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Prints a table whose rows are never wrapped or cut, so that it reads the same in a pipe."""
    cells = [
        list(header),
        *([plain("-" if cell in (None, "") else str(cell)) for cell in row] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = [cell.ljust(width) for cell, width in zip(row[:-1], widths, strict=False)] + row[-1:]
        if row is cells[0]:
            padded = [typer.style(cell, bold=True) for cell in padded]
        elif "STATE" in header:
            at = header.index("STATE")
            padded[at] = typer.style(padded[at], fg=_COLOURS.get(row[at]))
        typer.echo(indent + "  ".join(padded))


def print_facts(*facts: tuple[str, object]) -> None:
    """Print labelled facts, and leave out those that are empty."""
    for label, text in facts:
        if text:
            print(f"  {label:<13}{plain(str(text))}")


def local(moment: object) -> str:
    assert isinstance(moment, datetime)
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' if number > 1 else ''}" if number else f"no {noun}"


def share(part: float, whole: float) -> str:
    if 0 < part < whole / 1000:
        return "<0.1%"
    return f"{part / whole:.1%}" if whole else ""


def money(amount: float) -> str:
    return f"{amount:.2g}" if 0.0001 <= amount < 0.1 else f"{amount:,.2f}"


def coloured(state: str) -> str:
    return typer.style(state, fg=_COLOURS.get(state), bold=True)


def print_logs(lines: "Iterable[LogLine]", *, label_ranks: bool) -> None:
    attempt = None
    for line in lines:
        if attempt not in (None, line.attempt):
            remark(f"attempt {line.attempt}")
        attempt = line.attempt
        if line.rank is None:
            remark(line.text.rstrip())
        elif label_ranks:
            print(
                f"[{line.rank}] {line.text}", end="" if line.text.endswith(("\n", "\r")) else "\n", flush=True
            )
        else:
            print(line.text, end="", flush=True)


def _jsonable(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return as_fields(value)


def as_fields(value: object) -> dict[str, object]:
    assert dataclasses.is_dataclass(value)
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def describe_recovery(recovery: "Recovery", resumed_step: int | None = None) -> str:
    source = "memory" if recovery.from_memory else "the start" if resumed_step == 0 else "disk"
    start = "warm" if recovery.warm else f"cold, as {recovery.why_cold}" if recovery.why_cold else "cold"
    return (
        f"{recovery.noticing_s:.1f} s noticing, {recovery.waiting_s:.1f} s waiting for nodes, "
        f"{recovery.starting_s:.1f} s starting ({start}); from {source}, "
        f"with {count(recovery.steps_redone, 'step')} to do again"
    )
