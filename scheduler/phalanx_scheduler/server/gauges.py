"""What the scheduler's state looks like to Prometheus.

Whatever names a job, a node, a team or a switch keeps to the few that matter most, so the number of series is
bounded whatever the size of the cluster.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any

from prometheus_client.core import GaugeMetricFamily, Metric

from phalanx_scheduler.core.site import power
from phalanx_scheduler.core.state import State
from phalanx_scheduler.core.vitals import CONCERNS
from phalanx_scheduler.model.attempts import Attempt
from phalanx_scheduler.model.jobs import JobState
from phalanx_scheduler.model.nodes import NodeState, Owner
from phalanx_scheduler.server import accounts

JOBS_MAX = 200
NODES_MAX = 500
TEAMS_MAX = 100
SWITCHES_MAX = 1000
VERSIONS_MAX = 20
NAME_CHARACTERS_MAX = 64
OTHERS = "(others)"

_OUT_OF_SERVICE = (NodeState.LOST, NodeState.HELD, NodeState.SUSPECT)  # The worst first.
_OF_A_JOB = {
    "gpus": "Accelerators that it holds.",
    "attempt": "The number of its running attempt.",
    "step": "Its latest step.",
    "checkpoint_step": "The step of its latest checkpoint.",
    "step_seconds": "The length of a step on its slowest node.",
    "unsaved_seconds": "The work that a failure now would lose.",
    "goodput_ratio": "The useful share of the time in which it has held nodes.",
    "utilization_ratio": "The mean of its accelerators' utilization.",
}

Values = Mapping[Any, float]  # By a tuple of labels.


def read(state: State) -> list[Metric]:
    return [*_fleet(state), *_queue(state), *_running(state), *_facility(state)]


def gauge(name: str, text: str, labels: Iterable[str], values: Values) -> Metric:
    family = GaugeMetricFamily(f"phalanx_{name}", text, labels=list(labels))
    for key, value in values.items():
        family.add_metric([str(each).lower() if isinstance(each, bool) else str(each) for each in key], value)
    return family


def single(name: str, text: str, value: float) -> Metric:
    return gauge(name, text, (), {(): value})


def _fleet(state: State) -> Iterator[Metric]:
    fleet, nodes, holds, versions = state.fleet, Counter[NodeState](), Counter[Owner](), Counter[str]()
    gpus, pools = Counter[tuple[object, ...]](), Counter[tuple[object, ...]]()
    out: dict[NodeState, list[str]] = {each: [] for each in _OUT_OF_SERVICE}
    for name, member in fleet.members.items():
        inventory, now = member.node.inventory, member.state
        nodes[now] += 1
        pools[member.pool, inventory.simulated, now] += 1
        if now is not NodeState.READY:
            holds.update(member.holds.keys())
        if now in out:
            out[now].append(name)
        if name not in fleet.off:
            versions[member.node.agent.version[:NAME_CHARACTERS_MAX]] += 1
        if inventory.devices:
            kind = (member.pool, inventory.accelerator, inventory.simulated)
            allocated = sum(len(task.devices) for task in member.tasks())
            rest = len(inventory.devices) - allocated
            free = 0 if now is not NodeState.READY else len(member.free_devices()) if member.broken else rest
            gpus[*kind, "allocated"] += allocated
            gpus[*kind, "free"] += free
            gpus[*kind, "off" if name in fleet.off else "unavailable"] += rest - free
            gpus[*kind, "unavailable"] += 0
    worst = [fleet.members[name] for names in out.values() for name in names[:NODES_MAX]][:NODES_MAX]
    members = fleet.members.values()

    yield gauge("nodes", "Nodes.", ["state"], {(each,): nodes[each] for each in NodeState})
    yield gauge("gpus", "Accelerators.", ["pool", "accelerator", "simulated", "state"], gpus)
    yield gauge("pool_nodes", "Nodes, by their pool.", ["pool", "simulated", "state"], pools)
    yield gauge(
        "pool_trouble",
        "1 while a pool fails to grow or shrink.",
        ["pool"],
        {(pool.name,): pool.name in state.pools.troubles for pool in state.site.pools if pool.growth},
    )
    yield gauge(
        "node_out_of_service",
        "1 for a node that is lost, held or suspect.",
        ["node", "state", "holds", "simulated"],
        {(m.name, m.state, ",".join(sorted(m.holds)), m.node.inventory.simulated): 1 for m in worst},
    )
    yield gauge("holds", "Holds on nodes.", ["owner"], {(each,): holds[each] for each in Owner})
    yield gauge(
        "agents",
        "Agents, by their release.",
        ["version"],
        {(version,): count for version, count in versions.most_common(VERSIONS_MAX)},
    )
    yield single(
        "nodes_not_held",
        "Nodes that automation would hold if it might.",
        sum(bool(member.withheld) for member in members),
    )
    yield single("lemons", "Nodes that fail too often.", sum(member.lemon for member in members))
    yield single("brake_on", "1 while most of the fleet is silent.", state.brake.on)
    yield single("beat_seconds", "Between an agent's reports.", state.beat_s)
    yield single("epoch", "It rises with each start, takeover and restore.", state.epoch)


def _queue(state: State) -> Iterator[Metric]:
    jobs = Counter(map(attrgetter("standing.state"), state.jobs.values()))
    waiting, wanted, since = Counter[str](), Counter[str](), dict[str, float]()
    for account, lines in state.queue.accounts.items():  # Far fewer than the jobs in them.
        team = account.team
        waiting[team] += sum(line.size for line in lines.values())
        wanted[team] += sum(line.size * k.shape.nodes * k.shape.gpus_per_node for k, line in lines.items())
        firsts = (state.jobs[line.places[0].job_id] for line in lines.values())
        at = min(job.standing.booked_until or job.submission.at for job in firsts)
        since[team] = min(at, since.get(team, at))
    held = Counter[tuple[str, str, bool]]()
    for attempt in state.attempts.values():
        held[attempt.team, attempt.accelerator, attempt.simulated] += attempt.gpus

    weights = Counter(dict.fromkeys(("", *state.settings.teams), 0))
    weights.update(wanted)
    for (team, _, _), count in held.items():
        weights[team] += count
    named = dict(weights.most_common(TEAMS_MAX))
    rows: dict[str, dict[Any, float]] = defaultdict(lambda: defaultdict(float))
    for team in weights:
        key = (team if team in named else OTHERS,)
        rows["jobs"][key] += waiting[team]
        rows["gpus"][key] += wanted[team]
        rows["oldest"][key] = max(rows["oldest"][key], state.now - since.get(team, state.now))
    for (team, *kind), count in (+held).items():
        rows["held"][team if team in named else OTHERS, *kind] += count
    quotas = {
        (name, accelerator): quota
        for name, team in state.settings.teams.items()
        for accelerator, quota in team.quota.items()
        if name in named
    }
    states = {(each,): jobs[each] for each in JobState if not each.ended}

    yield gauge("jobs", "Jobs that have not ended.", ["state"], states)
    yield gauge("queued_jobs", "Jobs that wait for nothing but their turn.", ["team"], rows["jobs"])
    yield gauge("queued_gpus", "The fewest accelerators that they ask for.", ["team"], rows["gpus"])
    yield gauge(
        "queued_longest_seconds",
        "The longest wait of one that is first among its like.",
        ["team"],
        rows["oldest"],
    )
    yield gauge("team_gpus", "Accelerators in use.", ["team", "accelerator", "simulated"], rows["held"])
    yield gauge("team_quota_gpus", "Accelerators that are promised.", ["team", "accelerator"], quotas)


def _running(state: State) -> Iterator[Metric]:
    rows: dict[str, dict[Any, float]] = defaultdict(dict)
    # Of one size the oldest, so that an array of short jobs does not churn the series.
    for attempt in heapq.nsmallest(JOBS_MAX, state.attempts.values(), key=lambda a: (-a.gpus, a.job_id)):
        job = state.jobs[attempt.job_id]
        simulated = attempt.simulated and attempt.gpus > 0
        key = (str(job.id), job.name[:NAME_CHARACTERS_MAX], job.submission.owner, simulated)
        goodput = accounts.goodput(state, job, ())
        figures = _figures(state, attempt)
        figures["goodput_ratio"] = goodput.goodput if goodput.HasField("goodput") else None
        for name, figure in figures.items():
            if figure is not None:
                rows[name][key] = figure
        rows["phase"] |= {(*key, phase): seconds for phase, seconds in goodput.seconds.items() if seconds}
    concerns = Counter(kind for vitals in state.vitals.values() for kind in vitals.concerns)

    labels = ["job_id", "name", "user", "simulated"]
    for name, text in _OF_A_JOB.items():
        yield gauge(f"job_{name}", text, labels, rows[name])
    yield gauge("job_phase_seconds", "Its life so far.", [*labels, "phase"], rows["phase"])
    yield gauge(
        "job_concerns", "Running jobs with something amiss.", ["kind"], {(k,): concerns[k] for k in CONCERNS}
    )


def _figures(state: State, attempt: Attempt) -> dict[str, float | None]:
    vitals, standing = state.vitals[attempt.job_id], state.jobs[attempt.job_id].standing
    loads = [usage.utilization for usage in vitals.usage.values()]
    return {
        "gpus": attempt.gpus,
        "attempt": attempt.number,
        "step": attempt.step,
        "checkpoint_step": standing.checkpoint_step,
        "step_seconds": max((p.pace.step_s for p in vitals.progress.values() if p.pace), default=None),
        "unsaved_seconds": attempt.unsaved_s(state.now),
        "utilization_ratio": sum(loads) / len(loads) if loads else None,
    }


def _facility(state: State) -> Iterator[Metric]:
    fleet, limits = state.fleet, power.limits(state)
    booked = fleet.meter.booked
    simulated = {
        domain.key
        for name, member in fleet.members.items()
        if member.node.inventory.simulated
        for domain in fleet.known.chains[name]
    }
    fullest = heapq.nlargest(SWITCHES_MAX, limits, key=lambda k: booked.get(k, 0) / max(limits[k].watts, 1))
    budgets = {(key.removeprefix("/"), key in simulated): key for key in fullest}
    warm = (
        (f.coolant_celsius, str(at)) for at, f in state.facilities.items() if f.coolant_celsius is not None
    )
    leaks = [str(at) for at, facility in state.facilities.items() if facility.leak]

    labels = ["switch", "simulated"]
    yield gauge(
        "power_limit_watts",
        "The lowest limit on a switch's nodes.",
        labels,
        {row: limits[key].watts for row, key in budgets.items()},
    )
    yield gauge(
        "power_booked_watts",
        "Against that limit, for hosts and jobs.",
        labels,
        {row: booked.get(key, 0) for row, key in budgets.items()},
    )
    yield gauge(
        "cluster_booked_watts",
        "For all hosts and jobs.",
        ["simulated"],
        {("" in simulated,): booked.get("", 0)},
    )
    yield gauge(
        "coolant_celsius",
        "As the facility last reported it.",
        ["switch"],
        {(at,): celsius for celsius, at in heapq.nlargest(SWITCHES_MAX, warm)},
    )
    yield single("coolant_limit_celsius", "Over it, nodes are held.", state.settings.health.coolant_celsius)
    yield gauge("leak", "1 for a switch that leaks.", ["switch"], {(at,): 1 for at in leaks[:SWITCHES_MAX]})
