"""`sinfo`: lists the partitions and their nodes."""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

from phalanx_common.errors import InputError
from phalanx_common.inputs import hostlist
from phalanx_common.inputs.escaping import quote
from phalanx_slurm.cluster import Cluster, Record
from phalanx_slurm.formats import Field, Format
from phalanx_slurm.job_fields import duration
from phalanx_slurm.main import connect
from phalanx_slurm.options import Table
from phalanx_slurm.steps.job import ANY_POOL

_TABLE = Table(
    "sinfo",
    "partition=/p nodes=/n states=/t Node/N noheader/h format=/o Format=/O summarize/s list-reasons/R "
    "long/l exact/e all/a help",
)
_SHORT = {"allocated": "alloc", "mixed": "mix", "drained": "drain", "draining": "drng", "unknown": "unk"}


class _Row(NamedTuple):
    partition: str
    nodes: list[Record]
    max_time_s: float = 0.0


def state_of(node: Record) -> str:
    match node["state"].removeprefix("NODE_STATE_"):
        case "READY":
            return "idle" if not node["jobs"] else "mixed" if node["free_cpus"] else "allocated"
        case "HELD":
            return "draining" if node["jobs"] else "drained"
        case "OFF":
            return "idle~"
        case "BOOTING":
            return "idle#"
        case "LOST":
            return "down*"
    return "unknown*"


def reason_of(node: Record) -> str:
    return str(
        node["holds"][0]["reason"] if node["holds"] else "Not responding" if "*" in state_of(node) else "none"
    )


def _short(node: Record) -> str:
    state, star, _ = state_of(node).partition("*")
    return _SHORT.get(state, state) + star


def _counts(row: _Row, busy: Callable[[Record], int], total: Callable[[Record], int]) -> str:
    """Write what is allocated, idle and otherwise, and the total."""
    used, all_ = sum(map(busy, row.nodes)), sum(map(total, row.nodes))
    idle = sum(total(node) - busy(node) for node in row.nodes if state_of(node).startswith(("idle", "mixed")))
    return f"{used}/{idle}/{all_ - used - idle}/{all_}"


def _gres(node: Record, count: int) -> str:
    return f"gpu:{node['accelerator'].lower()}:{count}" if node["gpus"] else "(null)"


# Nodes share a row if they are alike in those of these fields that are shown.
_OF_A_NODE: list[Field[_Row]] = [
    Field("R", "partitionname", "PARTITION", lambda row: row.partition),
    Field(
        "P",
        "partition",
        "PARTITION",
        lambda row: f"{ANY_POOL}*" if row.partition == ANY_POOL else row.partition,
    ),
    Field("a", "available", "AVAIL", lambda _: "up"),
    Field(
        "l",
        "time",
        "TIMELIMIT",
        lambda row: duration(row.max_time_s, is_short=True) if row.max_time_s else "infinite",
    ),
    Field("t", "statecompact", "STATE", lambda row: _short(row.nodes[0])),
    Field("T", "statelong", "STATE", lambda row: state_of(row.nodes[0])),
    Field("n", "nodehost", "HOSTNAMES", lambda row: row.nodes[0]["name"]),
    Field("c", "cpus", "CPUS", lambda row: row.nodes[0]["cpus"]),
    Field("m", "memory", "MEMORY", lambda row: int(row.nodes[0]["memory_bytes"]) >> 20),
    Field("e", "freemem", "FREE_MEM", lambda row: int(row.nodes[0]["free_memory_bytes"]) >> 20),
    Field("G", "gres", "GRES", lambda row: _gres(row.nodes[0], row.nodes[0]["gpus"])),
    Field(
        "",
        "gresused",
        "GRES_USED",
        lambda row: _gres(row.nodes[0], row.nodes[0]["gpus"] - row.nodes[0]["free_gpus"]),
    ),
    Field("f", "features", "AVAIL_FEATURES", lambda row: row.nodes[0]["accelerator"].lower() or "(null)"),
    Field("E", "reason", "REASON", lambda row: reason_of(row.nodes[0])),
]
_OF_A_ROW: list[Field[_Row]] = [
    Field("D", "nodes", "NODES", lambda row: len(row.nodes)),
    Field("N", "nodelist", "NODELIST", lambda row: hostlist.fold(node["name"] for node in row.nodes)),
    Field(
        "F",
        "nodeaiot",
        "NODES(A/I/O/T)",
        lambda row: _counts(row, lambda node: bool(node["jobs"]), lambda _: 1),
    ),
    Field(
        "C",
        "cpusstate",
        "CPUS(A/I/O/T)",
        lambda row: _counts(row, lambda node: node["cpus"] - node["free_cpus"], lambda node: node["cpus"]),
    ),
]


def main(arguments: list[str]) -> int:
    options, stray = _TABLE.parse(arguments, mixed=True)
    if stray:
        raise InputError(f"Unknown argument {quote(stray[0])}; choose with --partition or --nodes")
    cluster = connect()
    rows = [row for row in _one_for_each_node(cluster) if _is_wanted(row, options)]
    layout = Format(_OF_A_NODE + _OF_A_ROW, options, _usual(options, rows))
    alike: dict[object, _Row] = {}
    for place, row in enumerate(rows):
        key = (
            place
            if "Node" in options
            else tuple(each.field.read(row) for each in layout.columns if each.field in _OF_A_NODE)
        )
        alike.setdefault(key, row._replace(nodes=[])).nodes.extend(row.nodes)
    if "long" in options and "noheader" not in options:
        print(time.strftime("%a %b %d %H:%M:%S %Y"))
    distinct = (
        row._replace(nodes=list({node["name"]: node for node in row.nodes}.values()))
        for row in alike.values()
    )
    layout.show(distinct, has_heading="noheader" not in options)
    return 0


def _one_for_each_node(cluster: Cluster) -> list[_Row]:
    pools = {ANY_POOL: "*"} | cluster.info["slurm"]["partitions"]
    return [
        _Row(name, [node], cluster.info["slurm"].get("max_time_s", {}).get(pools[name], 0.0))
        for name in sorted(pools)
        for node in cluster.nodes
        if pools[name] in ("*", node["pool"])
    ]


def _is_wanted(row: _Row, options: dict[str, str]) -> bool:
    [node] = row.nodes
    states = {state_of(node).rstrip("*~#"), _short(node).rstrip("*~#"), "all"}
    return (
        row.partition in options.get("partition", row.partition).split(",")
        and node["name"] in hostlist.expand(options.get("nodes") or node["name"])
        and not states.isdisjoint(options.get("states", "all").lower().split(","))
        and ("list-reasons" not in options or reason_of(node) != "none")
    )


def _usual(options: dict[str, str], rows: list[_Row]) -> str:
    partition = max([9, *(len(row.partition) + 1 for row in rows)])
    if "list-reasons" in options:
        return "%40E %N"
    if "summarize" in options:
        return f"%{partition}P %.5a %.10l %.16F %N"
    if "Node" in options:
        node = max([8, *(len(row.nodes[0]["name"]) for row in rows)])
        return f"%{node}N %.6D %.{partition}P " + ("%.11T %4c %.6m %.8f %20E" if "long" in options else "%6t")
    return (
        os.environ.get("SINFO_FORMAT")
        or f"%{partition}P %.5a %.10l %.6D %.{'11T' if 'long' in options else '6t'} %N"
    )
