"""Holds a task to its memory, CPUs, processes and devices, in cgroups of either version."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

from phalanx_agent.supervisor import cgroups, device_rules, records
from phalanx_proto.protocol import Launch

PERIOD_US = 100_000
NEAR_LIMIT = 0.95  # The charge that fails may be that of a huge page.


def impose(task: records.Task, launch: Launch) -> str:
    """Make the task's cgroups. Returns why a limit could not be set, or nothing if all were."""
    for cgroup in task.cgroups:
        with contextlib.suppress(OSError):
            os.mkdir(cgroup)
    ours = task.confinement
    limits: list[tuple[str, str, Callable[[str, Any], None], object]] = [
        ("memory", task.memory_cgroup, _limit_memory, launch.memory_bytes),
        ("CPUs", task.cpu_cgroup, _limit_cpus, launch.cpus),
        ("CPUs", ours.cpuset_cgroup, _pin, ours.cpus),
        ("processes", ours.pids_cgroup, _limit_processes, ours.processes),
        ("devices", ours.devices_cgroup, device_rules.close, ours.closed_devices),
    ]
    for what, cgroup, limit, amount in limits:
        try:
            if cgroup:
                limit(cgroup, amount)
        except OSError as error:
            return f"{task.node} could not limit the job's {what}: {error.strerror}; {cgroups.REMEDY}"
    return ""


def out_of_memory(task: records.Task, launch: Launch) -> str:
    """What to tell the user, if the kernel has killed any of the task's processes for memory."""
    if not (cgroup := task.memory_cgroup):
        return ""
    words = cgroups.read(cgroup, "memory.events") or cgroups.read(cgroup, "memory.oom_control")
    counts = dict(zip(words[::2], map(int, words[1::2]), strict=False))
    if not counts.get("oom_kill"):
        return ""
    peak = cgroups.read(cgroup, "memory.peak") or cgroups.read(cgroup, "memory.max_usage_in_bytes")
    peak_bytes, limit = int(peak[0]) if peak else 0, size(launch.memory_bytes)
    if counts.get("oom") or peak_bytes >= NEAR_LIMIT * launch.memory_bytes:
        return (
            f"ran out of memory on {task.node}: its processes needed more than their {limit}; "
            "ask for more with --memory-per-node"
        )
    used = f"at most {size(peak_bytes)}" if peak else "less than all"
    return (
        f"was killed as {task.node} itself ran out of memory, when it had used {used} of its {limit}; "
        "see what else runs there, or ask for more with --memory-per-node so that fewer jobs share it"
    )


def were_reached(task: records.Task, root: str) -> str:
    """Say which limit a task has run into, if any. Its own error seldom says that there is one."""
    ours, scratch = task.confinement, task.scratch
    if ours.pids_cgroup and cgroups.read(ours.pids_cgroup, "pids.events")[1:2] not in ([], ["0"]):
        return f"the job reached its limit of {ours.processes:,} processes and threads on {task.node}"
    with contextlib.suppress(OSError):
        left = os.statvfs(f"{root}{scratch.tmpdir}")
        if scratch.size_bytes and (left.f_bavail < (1 - NEAR_LIMIT) * left.f_blocks or not left.f_favail):
            return f"the job filled its {size(scratch.size_bytes)} of scratch space (TMPDIR) on {task.node}"
    return ""


def _limit_memory(cgroup: str, size_bytes: int) -> None:
    # With no swap, or a job that is too large would crawl instead of ending. Not all kernels count it.
    if os.path.exists(f"{cgroup}/memory.max"):
        cgroups.write(cgroup, "memory.max", size_bytes)
        with contextlib.suppress(OSError):
            cgroups.write(cgroup, "memory.swap.max", 0)
    else:
        cgroups.write(cgroup, "memory.limit_in_bytes", size_bytes)
        with contextlib.suppress(OSError):
            cgroups.write(cgroup, "memory.oom_control", 0)  # It may have inherited "pause instead of kill".
            cgroups.write(cgroup, "memory.memsw.limit_in_bytes", size_bytes)


def _limit_cpus(cgroup: str, cpus: int) -> None:
    if os.path.exists(f"{cgroup}/cpu.max"):
        cgroups.write(cgroup, "cpu.max", f"{cpus * PERIOD_US} {PERIOD_US}")
    else:  # A new cgroup has the same period.
        cgroups.write(cgroup, "cpu.cfs_quota_us", cpus * PERIOD_US)


def _pin(cgroup: str, cpus: tuple[int, ...]) -> None:
    if os.path.exists(f"{cgroup}/tasks"):  # Version 1 lets nothing in until it has memory nodes too.
        cgroups.write(cgroup, "cpuset.mems", *cgroups.read(os.path.dirname(cgroup), "cpuset.mems"))
    cgroups.write(cgroup, "cpuset.cpus", ",".join(map(str, cpus)))


def _limit_processes(cgroup: str, count: int) -> None:
    cgroups.write(cgroup, "pids.max", count)


def size(size_bytes: int) -> str:
    unit, shift = ("GiB", 30) if size_bytes >> 30 else ("MiB", 20)
    return f"{round(size_bytes / (1 << shift), 1):g} {unit}"
