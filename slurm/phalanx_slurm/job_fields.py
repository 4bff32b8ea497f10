"""A job in Slurm's words, for `squeue`, `sacct` and `scontrol`."""

import os
from datetime import datetime
from functools import cached_property

from phalanx_common.inputs import hostlist
from phalanx_slurm import patterns
from phalanx_slurm.cluster import ENDED, Record
from phalanx_slurm.steps.job import ANY_POOL

CODES = {
    "PENDING": "PD",
    "RUNNING": "R",
    "COMPLETING": "CG",
    "COMPLETED": "CD",
    "CANCELLED": "CA",
    "FAILED": "F",
    "TIMEOUT": "TO",
    "NODE_FAIL": "NF",
    "OUT_OF_MEMORY": "OOM",
    "PREEMPTED": "PR",
    "REQUEUED": "RQ",
    "SUSPENDED": "S",
    "CONFIGURING": "CF",
    "BOOT_FAIL": "BF",
    "DEADLINE": "DL",
    "RESIZING": "RS",
}
_STATES = {
    "QUEUED": "PENDING",
    "PAUSED": "PENDING",
    "STARTING": "RUNNING",
    "RUNNING": "RUNNING",
    "STOPPING": "COMPLETING",
    "SUCCEEDED": "COMPLETED",
    "CANCELLED": "CANCELLED",
    "FAILED": "FAILED",
    "REQUEUED": "REQUEUED",  # No job has this state. `sacct -D` gives it to an earlier run.
}
_FAILURES = {
    "CAUSE_TIME_LIMIT": "TIMEOUT",
    "CAUSE_OUT_OF_MEMORY": "OUT_OF_MEMORY",
    "CAUSE_PREEMPTED": "PREEMPTED",
}


class Shown:
    """Each property is one field."""

    def __init__(self, job: Record, now: float) -> None:
        self.job, self._now, self.options, self._details = job, now, job["batch_options"], job["details"]
        self.is_waiting = job["state"] in ("JOB_STATE_QUEUED", "JOB_STATE_PAUSED")
        self.has_ended = job["state"] in ENDED
        self.attempt: Record = job["attempts"][-1] if job["attempts"] and not self.is_waiting else {}
        # The waiting jobs of an array share a row, so `joined` may add to these.
        self.indices = [job["array_index"]] if "array_id" in job else []
        self.name, self.user, self.raw_id = _line(job["name"]), job["owner"], job["id"]

    @property
    def id(self) -> str:
        if not self.indices:
            return str(self.raw_id)
        index = self.index if len(self.indices) == 1 else f"[{self.index}]"
        return f"{self.job['array_id']}_{index}"

    @property
    def index(self) -> str:
        if len(self.indices) < 2:
            return str(self.indices[0]) if self.indices else "N/A"
        cap = self._details["array_running"]
        return hostlist.fold(map(str, self.indices)).strip("[]") + (f"%{cap}" if cap else "")

    @cached_property
    def state(self) -> str:
        state = _STATES[self.job["state"].removeprefix("JOB_STATE_")]
        if state in ("FAILED", "REQUEUED"):
            blamed = "NODE_FAIL" if self.attempt.get("blame") == "BLAME_NODE" else state
            return _FAILURES.get(self.attempt.get("cause", ""), blamed)
        return state

    @property
    def reason(self) -> str:
        if not self.is_waiting:
            return {"FAILED": "NonZeroExitCode", "TIMEOUT": "TimeLimit"}.get(self.state, "None")
        if self.job["state"] == "JOB_STATE_PAUSED":
            return "JobHeldUser"
        if self._details["awaits"]:
            return "Dependency"
        if (self.begin_at or 0) > self._now or self.job["reason"].startswith("restarts in"):
            return "BeginTime"
        return "JobArrayTaskLimit" if self.job["reason"].startswith("its array may") else "Resources"

    @property
    def partition(self) -> str:
        return _line(self._details["partition"] or self._details["pool"] or ANY_POOL)

    @property
    def account(self) -> str:
        return _line(self.options.get("account") or self.job["team"])

    @property
    def nodes(self) -> int:
        return len(self.attempt.get("nodes", ())) or int(self.job["min_nodes"])

    @property
    def node_list(self) -> str:
        return hostlist.fold(self.attempt.get("nodes", ()))

    @property
    def tasks(self) -> int:
        each = self.options.get(
            "ntasks-per-node", "1" if self._details["is_batch"] else self.job["procs_per_node"]
        )
        return int(
            self.options.get("ntasks")
            or self.nodes * int(self.job["gpus_per_node"] or 1 if each == "gpu" else each)
        )

    @property
    def cpus(self) -> int:
        return self.nodes * int(self._details["cpus_per_node"])

    @property
    def memory(self) -> str:
        return _size(int(self._details["memory_per_node_bytes"]))

    @property
    def gres(self) -> str:
        return f"gres:gpu:{self.job['gpus_per_node']}" if self.job["gpus_per_node"] else "N/A"

    @property
    def tres(self) -> str:
        gpus, memory = (
            self.nodes * self.job["gpus_per_node"],
            self.nodes * int(self._details["memory_per_node_bytes"]),
        )
        figures = {"cpu": self.cpus, "gres/gpu": gpus, "mem": memory and _size(memory), "node": self.nodes}
        return ",".join(f"{name}={value}" for name, value in figures.items() if value)

    @property
    def dependency(self) -> str:
        return (
            f"{_line(self.options.get('dependency', 'afterany'))}(unfulfilled)"
            if self._details["awaits"]
            else "(null)"
        )

    @property
    def exit_code(self) -> str:
        if self.state in ("CANCELLED", "TIMEOUT"):
            return "0:15" if self.attempt else "0:0"
        return f"{self.job.get('exit_code', 0)}:0"

    @property
    def submitted_at(self) -> float | None:
        return unix_time(self.job["submitted_at"])

    @property
    def begin_at(self) -> float | None:
        return unix_time(self._details.get("begin_at"))

    @property
    def started_at(self) -> float | None:
        return unix_time(self.attempt.get("placed_at"))

    @property
    def ended_at(self) -> float | None:
        return unix_time(self.job.get("ended_at"))

    @property
    def expected_end(self) -> float | None:
        return self.ended_at or (self.started_at + self.limit_s if self.started_at and self.limit_s else None)

    @property
    def elapsed_s(self) -> float:
        # A job that is cancelled while it waits to run again ends later than its last run did.
        until = unix_time(self.attempt.get("ended_at")) or self.ended_at or self._now
        return max(0.0, until - self.started_at) if self.started_at else 0.0

    @property
    def limit_s(self) -> float:
        return float(self.job.get("time_limit_s", 0))

    def file(self, stream: str) -> str:
        """Return the path of its `output` or its `error`."""
        if not (pattern := self.options.get(stream) or self.options.get("output")):
            return ""
        env = {"SLURM_JOB_ID": self.raw_id, "SLURM_JOB_USER": self.user, "SLURM_JOB_NAME": self.name}
        if self.indices:
            env |= {"SLURM_ARRAY_JOB_ID": self.job["array_id"], "SLURM_ARRAY_TASK_ID": str(self.indices[0])}
        if self.attempt:
            env["SLURMD_NODENAME"] = self.attempt["nodes"][0]
        return _line(os.path.join(self.job["workdir"], patterns.expand(pattern, env)))


def joined(jobs: list[Shown]) -> list[Shown]:
    """Put the jobs of an array that wait for one reason in one row."""
    rows: dict[tuple[str, str], Shown] = {}
    for job in jobs:
        own = (job.raw_id, str(job.attempt.get("number", "")))
        key = (job.job["array_id"], job.reason) if job.is_waiting and job.indices else own
        if rows.setdefault(key, job) is not job:
            rows[key].indices += job.indices
    return list(rows.values())


def states_named(text: str) -> set[str]:
    words = set(text.upper().split(","))
    return {state for state, code in CODES.items() if words & {state, code, "ALL"}}


def unix_time(stamp: str | None) -> float | None:
    return datetime.fromisoformat(stamp).timestamp() if stamp else None


def moment(at: float | None, unknown: str = "Unknown") -> str:
    return datetime.fromtimestamp(at).isoformat(timespec="seconds") if at else unknown


def duration(seconds: float, *, is_short: bool = False) -> str:
    days, rest = divmod(int(seconds), 86_400)
    clock = f"{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"
    if days:
        return f"{days}-{clock}"
    return clock.removeprefix("00:").removeprefix("0") if is_short else clock


def _size(size_bytes: int) -> str:
    mib = size_bytes >> 20
    return f"{mib >> 10}G" if mib and not mib % 1024 else f"{mib}M" if mib else "0"


def _line(text: str) -> str:
    return "".join(each if each.isprintable() else "?" for each in text)
