"""`diagnose`: the health rules, applied to a saved file."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from phalanx.cli.output import AsJson, print_json, print_table, remark
from phalanx.errors import InputError

if TYPE_CHECKING:
    from phalanx_agent.health.rules import Limits, Rules
    from phalanx_agent.health.signals import Signal
    from phalanx_agent.telemetry.dcgm import Gpu

FILE_MAX_BYTES = 256 << 20
SNIFFED_CHARS = 8 << 20  # What kind of file it is must show within these.

_EXPORTER_LINE = re.compile(r"^[^\S\n]*DCGM_FI_DEV_\w+\s*\{", re.I | re.M)
_KERNEL_LINE = re.compile(
    r"^\[ *\d+\.\d+\]|^\[\w{3} \w{3} |^\d+,\d+,\d+,|^kern *:|^\d{4}-\d\d-\d\dT|kernel:|nvrm:", re.I | re.M
)


def diagnose(
    file: Annotated[
        Path, typer.Argument(help="From dmesg, journalctl -k or dcgm-exporter.", show_default=False)
    ],
    rules_file: Annotated[
        Path | None,
        typer.Option("--rules", metavar="FILE", help="A site's rules, ahead of the built-in ones."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say what a kernel log or dcgm-exporter's output shows, whose fault it is, and what to do.

    It needs no cluster. For this host: `dmesg | phalanx diagnose /dev/stdin`
    """
    from phalanx_agent.health.rules import Rules

    rules = Rules(rules_file)
    signals, what_was_read = _read(file, rules)
    findings = rules.judge(signals)
    if as_json:
        print_json({"findings": findings})
    elif findings:
        rows = (
            [
                f.device,
                f.code,
                f.blame,
                f.action,
                f.line,
                f"{f.count} ({', '.join(map(str, f.codes))})",
                f.meaning,
            ]
            for f in findings
        )
        print_table(["DEVICE", "CODE", "BLAME", "ACTION", "LINE", "SIGNALS", "MEANING"], rows)
    else:
        remark(f"no GPU fault in {what_was_read}")


def _read(file: Path, rules: "Rules") -> "tuple[list[Signal], str]":
    from phalanx.inputs.textfile import file_name, read_text
    from phalanx_agent.telemetry import dcgm
    from phalanx_agent.telemetry.kernel_log import KernelLog

    text = read_text(file, limit_bytes=FILE_MAX_BYTES, damaged_ok=True)
    lines = re.sub(r"\x1b\[[0-9;]*m", "", text).replace("\xa0", " ").split("\n")
    log = KernelLog()
    signals = [signal for number, line in enumerate(lines, 1) if (signal := log.read(line, number))]
    if _EXPORTER_LINE.search(text, endpos=SNIFFED_CHARS):
        try:
            gpus = dcgm.read(lines)
        except dcgm.ExporterFormatError as error:
            raise InputError(f"{file_name(file)}: {error}; save the exporter's /metrics again") from None
        signals += (signal for gpu in gpus for signal in exporter_signals(gpu, rules.limits))
        return signals, f"the exporter's figures for {len(gpus)} GPU{'s' * (len(gpus) != 1)}"
    # A clean bill of health for the wrong file would mislead.
    if not (signals or _KERNEL_LINE.search(text, endpos=SNIFFED_CHARS)):
        raise InputError(
            f"{file_name(file)} is neither a kernel log nor dcgm-exporter's output; "
            "save `dmesg`, `journalctl -k` or the exporter's /metrics"
        )
    return signals, f"{sum(map(bool, lines)):,} lines of kernel log"


def exporter_signals(gpu: "Gpu", limits: "Limits") -> "Iterator[Signal]":
    from phalanx_agent.health.signals import Signal
    from phalanx_agent.health.symptoms import amiss
    from phalanx_agent.telemetry.dcgm import LAST_XID

    xids = [(LAST_XID, f"xid:{gpu.last_xid}")] if gpu.last_xid else []
    for figure, name in (*xids, *amiss(gpu.reading(), limits)):
        line, evidence = gpu.sources[figure]
        yield Signal(gpu.device, name, evidence, line, gpu.uuid)
