"""Where the faults of a replay come from."""

from pathlib import Path

from phalanx.cli.simulating.assuming import duration
from phalanx.errors import InputError
from phalanx.inputs import fields, ranges
from phalanx.inputs.units import format_duration
from phalanx.traces import faults
from phalanx_scheduler.cost.site import Site
from phalanx_scheduler.model.settings import DAY_S
from phalanx_scheduler.simulator import fleet, outages
from phalanx_scheduler.simulator.results import Fact

RATE_MAX = 1_000_000


def read(
    file: Path | None, watched: str | None, rate: str | None, repair_time: str | None, site: Site
) -> tuple[outages.Faults, list[Fact]]:
    if file and rate:
        raise InputError("--faults and --fault-rate are two sources of faults; give one of the two")
    for flag, given, needs, other in (
        ("--fault-nodes", watched, "--faults", file),
        ("--repair-time", repair_time, "--fault-rate", rate),
    ):
        if given and not other:
            raise InputError(f"{flag} goes with {needs}; add that, or leave it out")
    if file:
        return _from_file(file, watched, site)
    if rate is None:
        return outages.NONE, [Fact("Faults", "none; --faults or --fault-rate adds some")]
    with fields.prefixed("--fault-rate"):
        per_1000 = ranges.real(0, RATE_MAX)(rate)
    with fields.prefixed("--repair-time"):
        repair_s = duration(0, 3650 * DAY_S)(repair_time or "20h")
    text = f"at random, {per_1000:g} in 1,000 node-days, each repaired in {format_duration(repair_s)}"
    return outages.AtRandom(per_1000 / 1000 / DAY_S, repair_s), [Fact("Faults", text)]


def _from_file(file: Path, watched: str | None, site: Site) -> tuple[outages.Faults, list[Fact]]:
    with fields.prefixed("--fault-nodes"):
        count = None if watched is None else ranges.whole(1, 1_000_000)(watched)
    trace, facts = faults.read(file, count)
    names = tuple(fleet.inventories(site))
    if {name for name, history in trace.histories.items() if history} <= set(names):
        return outages.AsGiven(trace, names), [
            *facts,
            Fact("Faults fall", "on the nodes that they name, once"),
        ]
    how = "on each node as on one of that trace's, drawn by the seed, from a day drawn by the seed"
    return outages.FromTrace(trace), [*facts, Fact("Faults fall", how)]
