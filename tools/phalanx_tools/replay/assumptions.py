"""Reads the assumptions of a replay from their flags, and describes them in words."""

from collections.abc import Callable
from typing import Any

from phalanx.job import snapshot_plans
from phalanx_common.errors import InputError
from phalanx_common.inputs import fields, ranges
from phalanx_common.inputs.escaping import quote
from phalanx_common.inputs.units import format_duration
from phalanx_common.workloads import reader
from phalanx_proto.workload import Workload
from phalanx_scheduler.core.queue.companions import LARGE_GANG_NODES
from phalanx_scheduler.model.settings import DAY_S
from phalanx_scheduler.simulator.policies import Policy
from phalanx_scheduler.simulator.results import Fact
from phalanx_scheduler.simulator.trace import Assumptions
from phalanx_tools.output import count

SPARES_MAX = 64


def read(
    save_time: str | None,
    save_blocks: str | None,
    snapshot_time: str | None,
    startup_time: str | None,
    warm_startup_time: str | None,
    spares: str | None,
    checkpoint_interval: str | None,
    listening: str | None,
    preemptible: str | None,
    time_limit: str | None,
    spread_penalty: str | None,
    workload: str | None,
    *,
    cold_restarts: bool,
) -> Assumptions:
    if cold_restarts and (snapshot_time or warm_startup_time):
        raise InputError(
            "with --cold-restarts there are no snapshots or warm starts; "
            "leave out --snapshot-time and --warm-startup-time"
        )
    if workload and spread_penalty:
        raise InputError(
            "with --workload the cost model says what a placement costs; leave out --spread-penalty"
        )
    flags: list[tuple[str, str, str | None, Callable[[str], Any]]] = [
        ("--save-time", "save_s", save_time, duration(0.001, DAY_S)),
        ("--save-blocks", "save_blocks_s", save_blocks, duration(0.001, DAY_S)),
        ("--snapshot-time", "snapshot_s", snapshot_time, duration(0.001, 60)),
        ("--startup-time", "startup_s", startup_time, duration(0, DAY_S)),
        ("--warm-startup-time", "warm_startup_s", warm_startup_time, duration(0, DAY_S)),
        ("--spares", "spares", spares, ranges.whole(0, SPARES_MAX)),
        ("--checkpoint-interval", "checkpoint_interval_s", checkpoint_interval, _interval),
        ("--listening", "listening", listening, share),
        ("--preemptible", "preemptible", preemptible, share),
        ("--time-limit", "time_limit_s", time_limit, duration(1, 3650 * DAY_S)),
        ("--spread-penalty", "spread_penalty", spread_penalty, share),
        ("--workload", "workload", workload, _workload),
    ]
    given = {}
    for flag, name, text, convert in flags:
        if text is not None:
            with fields.prefixed(flag):
                given[name] = convert(text)
    return Assumptions(**given, cold_restarts=cold_restarts, snapshot_rules=snapshot_plans)


def describe(assumed: Assumptions) -> list[Fact]:
    limit_s, blocks = assumed.time_limit_s, format_duration(assumed.background_blocks_s)
    snapshot = f"blocks a job that listens for {format_duration(assumed.snapshot_blocks_s)}"
    warm = f", or {format_duration(assumed.warm_start_s)} if it listens and its nodes are warm"
    spares = f"{count(assumed.spares, 'node')} for each gang of {LARGE_GANG_NODES} nodes or more that listens"
    return [
        Fact(
            "A save",
            f"lasts for {format_duration(assumed.save_s)}; in the background, it blocks for {blocks}",
        ),
        Fact("A snapshot", "is never taken" if assumed.cold_restarts else snapshot),
        Fact(
            "Start-up",
            f"takes {format_duration(assumed.startup_s)} of a traced run, and again at each restart"
            + ("" if assumed.cold_restarts else warm),
        ),
        *_habits(assumed),
        Fact("Spares", spares if assumed.spares else "none"),
        Fact("Time limits", f"the trace's, or else {format_duration(limit_s) if limit_s else 'none'}"),
        Fact("A fault", "kills its node with no warning, and the peers of its ranks crash"),
    ]


def deciding(assumed: Assumptions, policies: list[Policy]) -> list[Fact]:
    """Returns the assumptions that have most bearing on how Phalanx compares with these policies."""
    listening, others, *rest = _habits(assumed)
    facts = [listening, others]
    if tuned := next((each for each in policies if each.tunes_saves), None):
        tuned_saves = assumed.with_tuned_saves()
        text = f"every job saves {_saving(tuned_saves)}"
        if better_users(assumed, policies):
            flags = f"--checkpoint-interval daly --save-blocks {tuned_saves.background_blocks_s:.3g}s"
            text += f"; to give the other policies such users too, add {flags}"
        facts.append(Fact(f"Under {tuned.name}", text))
    crashes = (
        "none; Phalanx learns that, but still insures young jobs against them, which here is only a cost"
    )
    return [*facts, *rest, Fact("Jobs' own crashes", crashes)]


def better_users(assumed: Assumptions, policies: list[Policy]) -> list[str]:
    """Returns the policies whose users save better than those whom Phalanx does not advise."""
    differs = assumed.with_tuned_saves() != assumed and assumed.listening < 1
    return [each.name for each in policies if each.tunes_saves and differs]


def _habits(assumed: Assumptions) -> list[Fact]:
    placement = f"a gang on more racks than it needs is {assumed.spread_penalty * 100:g}% slower"
    if assumed.workload:
        placement = f"gangs train {assumed.workload.name}, as fast as the cost model predicts on their nodes"
    return [
        Fact(
            "Listening",
            f"{assumed.listening * 100:g}% of jobs use a framework that Phalanx adapts, "
            "so under Phalanx they save in the background as advised, and when asked",
        ),
        Fact("Other jobs", f"save {_saving(assumed)}"),
        Fact("Preemptible", f"{assumed.preemptible * 100:g}% of jobs, unless the trace says which"),
        Fact("Placement", placement),
    ]


def _saving(assumed: Assumptions) -> str:
    interval_s = assumed.checkpoint_interval_s
    when = (
        f"every {format_duration(interval_s)}" if interval_s else "at Daly's interval for the true fault rate"
    )
    return f"{when}, blocking for {format_duration(assumed.unadvised_blocks_s)}"


def duration(least_s: float, most_s: float) -> Callable[[str], float]:
    def convert(text: str) -> float:
        if not least_s <= (seconds := fields.duration(text)) <= most_s:
            limits = f"from {format_duration(least_s)} to {format_duration(most_s)}"
            raise InputError(f"expected a duration {limits}, got {quote(text)}")
        return seconds

    return convert


def share(text: str, most: float = 1.0) -> float:
    number = text.strip().removesuffix("%")
    if (number == text.strip() and number != "0") or not 0 <= (found := fields.number(number) / 100) <= most:
        raise InputError(f"expected a share from 0% to {most:,.0%}, with its % sign, got {quote(text)}")
    return found


def _interval(text: str) -> float | None:
    return None if text.strip().lower() == "daly" else duration(1, 365 * DAY_S)(text)


def _workload(name: str) -> Workload:
    return reader.read(name)
