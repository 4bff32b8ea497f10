"""The `simulate` command replays a trace of jobs through the scheduler's own core."""

from pathlib import Path
from typing import Annotated, Any

import typer

from phalanx_tools.output import AsJson, print_json, remark

_CLUSTER, _POLICY, _FAULTS, _ASSUMED, _OUT = (
    "The cluster",
    "What to compare",
    "Faults",
    "Assumptions",
    "Output",
)


def _flag(panel: str, metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False, rich_help_panel=panel)


def simulate(
    trace: Annotated[
        Path,
        typer.Argument(
            help="Give `sacct -P` output, SWF, CSV or `phalanx jobs --all --json`. It may be gzipped.",
            show_default=False,
        ),
    ],
    columns: Annotated[
        list[str] | None,
        _flag("Options", "FIELD=NAME[:UNIT]", "Name a column that is not recognised.", "--column"),
    ] = None,
    load: Annotated[
        str | None,
        _flag("Options", "X|N%", "Submit jobs X times as fast, or so that they ask for N% of the cluster."),
    ] = None,
    seed: Annotated[
        str, _flag("Options", "S", "Seed the faults, and the choice of jobs that listen. The default is 0.")
    ] = "0",
    nodes: Annotated[str | None, _flag(_CLUSTER, "N", "Simulate this many nodes, in racks of 16.")] = None,
    gpus_per_node: Annotated[
        str | None, _flag(_CLUSTER, "G", "Give each node this many GPUs. The default is 8.")
    ] = None,
    accelerator: Annotated[
        str | None, _flag(_CLUSTER, "NAME", "Simulate this accelerator. The default is H100.")
    ] = None,
    price: Annotated[
        str | None, _flag(_CLUSTER, "AMOUNT", "Charge this for an accelerator for an hour.", "--price")
    ] = None,
    cluster_file: Annotated[
        Path | None,
        _flag(_CLUSTER, "FILE", "Read the cluster from this file, in place of the four flags above."),
    ] = None,
    policy_names: Annotated[
        list[str] | None,
        _flag(
            _POLICY, "NAME[,...]", "Run phalanx (the default), slurm-tuned, slurm, fifo or all.", "--policy"
        ),
    ] = None,
    settings_files: Annotated[
        list[Path] | None,
        _flag(_POLICY, "FILE", "Run a scheduler with these settings. It may be repeated.", "--settings"),
    ] = None,
    overrides: Annotated[
        list[str] | None, _flag(_POLICY, "KEY=VALUE", "Change a setting in every policy.", "--set")
    ] = None,
    faults_file: Annotated[
        Path | None,
        _flag(_FAULTS, "FILE", "Replay this trace of faults. By default there are none.", "--faults"),
    ] = None,
    fault_nodes: Annotated[str | None, _flag(_FAULTS, "N", "Say how many nodes that trace watched.")] = None,
    fault_rate: Annotated[
        str | None, _flag(_FAULTS, "R", "Draw random faults instead, so many in 1,000 node-days.")
    ] = None,
    repair_time: Annotated[
        str | None,
        _flag(_FAULTS, "DURATION", "A random fault takes this long to repair. The default is 20h."),
    ] = None,
    save_time: Annotated[
        str | None, _flag(_ASSUMED, "DURATION", "A save takes this long. The default is 1m.")
    ] = None,
    save_blocks: Annotated[
        str | None,
        _flag(
            _ASSUMED,
            "DURATION",
            "Every job's saves go on in the background after this long. By default only those of jobs that "
            "listen, and of slurm-tuned, do so, after 1/30 of --save-time.",
        ),
    ] = None,
    snapshot_time: Annotated[
        str | None,
        _flag(
            _ASSUMED,
            "DURATION",
            "A snapshot blocks its job for this long. The default is as long as a background save.",
        ),
    ] = None,
    startup_time: Annotated[
        str | None, _flag(_ASSUMED, "DURATION", "A job takes this long to start. The default is 1m.")
    ] = None,
    warm_startup_time: Annotated[
        str | None,
        _flag(_ASSUMED, "DURATION", "A warm restart takes this long. The default is 60% of --startup-time."),
    ] = None,
    cold_restarts: Annotated[
        bool,
        typer.Option(
            "--cold-restarts", help="Take no snapshots, and start no job warm.", rich_help_panel=_ASSUMED
        ),
    ] = False,
    spares: Annotated[
        str | None,
        _flag(_ASSUMED, "N", "A gang of 8 nodes or more that listens keeps N spare nodes. The default is 0."),
    ] = None,
    checkpoint_interval: Annotated[
        str | None,
        _flag(_ASSUMED, "DURATION|daly", "A job with no advice saves this often. The default is 1h."),
    ] = None,
    listening: Annotated[
        str | None,
        _flag(_ASSUMED, "N%", "This share of jobs uses a framework that Phalanx adapts. The default is 50%."),
    ] = None,
    preemptible: Annotated[
        str | None, _flag(_ASSUMED, "N%", "This share of jobs may be preempted. The default is none.")
    ] = None,
    time_limit: Annotated[
        str | None, _flag(_ASSUMED, "DURATION", "Give this time limit to the jobs that have none.")
    ] = None,
    spread_penalty: Annotated[
        str | None,
        _flag(_ASSUMED, "N%", "A gang on more racks than it needs is this much slower. The default is 3%."),
    ] = None,
    workload: Annotated[
        str | None,
        _flag(_ASSUMED, "PRESET", "Gangs train this model, and the cost model replaces --spread-penalty."),
    ] = None,
    schedule: Annotated[
        Path | None,
        _flag(_OUT, "FILE.csv", "Write the first policy's schedule, with a row for each attempt and node."),
    ] = None,
    report: Annotated[
        Path | None,
        _flag(_OUT, "FILE.html", "Write a report with plots. By default it compares all four policies."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Replay a trace of jobs through the real scheduler, on a virtual clock and simulated nodes.

    For example: `phalanx simulate jobs.txt --nodes 128 --fault-rate 4.2 --report report.html`
    """
    from phalanx_common.inputs import fields, ranges
    from phalanx_scheduler.simulator.replay import Scenario
    from phalanx_scheduler.simulator.results import Fact, Study
    from phalanx_tools.replay import assumptions, cluster, faults, outputs, policies
    from phalanx_tools.replay.traces import jobs

    outputs.check_paths(
        [schedule, report], inputs=[trace, faults_file, cluster_file, *(settings_files or [])]
    )
    with fields.prefixed("--seed"):
        chosen_seed = ranges.whole(0, 2**53)(seed)
    compared = policies.read(
        policy_names or [], settings_files or [], overrides or [], all_by_default=bool(report)
    )
    site = cluster.read(
        nodes, gpus_per_node, accelerator, price, cluster_file or policies.cluster_file(compared)
    )
    assumed = assumptions.read(
        save_time,
        save_blocks,
        snapshot_time,
        startup_time,
        warm_startup_time,
        spares,
        checkpoint_interval,
        listening,
        preemptible,
        time_limit,
        spread_penalty,
        workload,
        cold_restarts=cold_restarts,
    )
    traced = jobs.read(trace, columns or [])
    source, fault_facts = faults.read(faults_file, fault_nodes, fault_rate, repair_time, site, traced)
    speed, load_facts = cluster.load(load, traced.jobs, site)

    scenario = Scenario(traced.jobs, site, assumed, source, speed, chosen_seed)
    with outputs.schedule_writer(schedule) as write_attempt:
        results = policies.replay_all(scenario, compared, write_attempt)
    inputs = [
        *traced.facts,
        *cluster.describe(site),
        *load_facts,
        *fault_facts,
        Fact("Seed", str(chosen_seed)),
    ]
    if overrides:
        inputs.append(Fact("Settings changed", ", ".join(overrides)))
    described, deciding = assumptions.describe(assumed), assumptions.deciding(assumed, compared)
    better_users = assumptions.better_users(assumed, compared)
    study = Study(trace.name, cluster.gpus(site), inputs, described, results, deciding, better_users)
    if report:
        outputs.write_report(report, study)
    if as_json:
        print_json(study)
    else:
        outputs.print_study(study)
    for path in filter(None, (schedule, report)):
        remark(f"wrote {path}")
