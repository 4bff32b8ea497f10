"""`sacct`: lists jobs, those that have ended too.

A batch script has a row of its own, but steps have none. With -D, so has each earlier run of a job.
"""

import contextlib
import os
import re
import time
from collections.abc import Callable
from datetime import date, datetime

from phalanx_common.errors import InputError, NotFoundError
from phalanx_common.inputs.escaping import quote
from phalanx_slurm import job_fields, selection
from phalanx_slurm.cluster import Cluster, Record
from phalanx_slurm.job_fields import Shown, duration, moment, unix_time
from phalanx_slurm.main import connect
from phalanx_slurm.options import Table

_TABLE = Table(
    "sacct",
    "jobs=/j user|uid=/u allusers/a name= partition=/r account|accounts=/A qos=/q nodelist=/N state=/s "
    "starttime=/S endtime=/E format|fields=/o brief/b noheader/n parsable/p parsable2/P delimiter= "
    "allocations/X duplicates/D array helpformat/e help/h",
)
_USUAL = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_UNITS_S = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400, "week": 604_800}

# A column that is aligned on the left has a negative width.
_FIELDS: dict[str, tuple[int, Callable[[Shown], object]]] = {
    "JobID": (-12, lambda job: job.id),
    "JobIDRaw": (-12, lambda job: job.raw_id),
    "JobName": (10, lambda job: job.name),
    "User": (9, lambda job: job.user),
    "Account": (10, lambda job: job.account),
    "Partition": (10, lambda job: job.partition),
    "QOS": (10, lambda job: job.options.get("qos", "")),
    "State": (10, lambda job: "RUNNING" if job.state == "COMPLETING" else job.state),
    "ExitCode": (8, lambda job: job.exit_code),
    "Reason": (22, lambda job: job.reason),
    "Submit": (19, lambda job: moment(job.submitted_at)),
    "Eligible": (19, lambda job: moment(job.begin_at or job.submitted_at)),
    "Start": (19, lambda job: moment(job.started_at)),
    "End": (19, lambda job: moment(job.ended_at)),
    "Elapsed": (10, lambda job: duration(job.elapsed_s)),
    "ElapsedRaw": (10, lambda job: int(job.elapsed_s)),
    "CPUTime": (10, lambda job: duration(int(job.elapsed_s) * job.cpus)),
    "CPUTimeRAW": (10, lambda job: int(job.elapsed_s) * job.cpus),
    "Timelimit": (10, lambda job: duration(job.limit_s) if job.limit_s else "UNLIMITED"),
    "TimelimitRaw": (12, lambda job: int(job.limit_s // 60) or "UNLIMITED"),
    "NNodes": (8, lambda job: job.nodes),
    "ReqNodes": (8, lambda job: job.nodes),
    "AllocNodes": (10, lambda job: job.nodes if job.attempt else 0),
    "NodeList": (15, lambda job: job.node_list or "None assigned"),
    "NTasks": (8, lambda job: job.tasks),
    "NCPUS": (10, lambda job: job.cpus),
    "AllocCPUS": (10, lambda job: job.cpus if job.attempt else 0),
    "ReqCPUS": (8, lambda job: job.cpus),
    "ReqMem": (10, lambda job: job.memory),
    "AllocTRES": (10, lambda job: job.tres if job.attempt else ""),
    "ReqTRES": (10, lambda job: job.tres),
    "Priority": (10, lambda job: job.job["priority"]),
    "Restarts": (8, lambda job: job.job["restarts"]),
    "Comment": (14, lambda job: job.options.get("comment", "")),
    "WorkDir": (20, lambda job: job.job["workdir"]),
    "Cluster": (10, lambda _: "phalanx"),
    # Phalanx does not measure these. Slurm leaves them empty too if it has no plug-in for that.
    **dict.fromkeys(("MaxRSS", "MaxVMSize", "AveRSS", "AveCPU"), (10, lambda _: "")),
    **dict.fromkeys(("TotalCPU", "UserCPU", "SystemCPU", "MaxDiskRead", "MaxDiskWrite"), (12, lambda _: "")),
}
_NOT_OF_A_STEP = ("User", "Partition", "QOS", "Timelimit", "TimelimitRaw", "Priority", "Reason", "WorkDir")


def main(arguments: list[str]) -> int:
    options, stray = _TABLE.parse(arguments, mixed=True)
    if stray:
        raise InputError(f"Unknown argument {quote(stray[0])}; name jobs as in -j 7,8")
    if "helpformat" in options:
        print(*sorted(_FIELDS))
        return 0
    usual = "JobID,State,ExitCode" if "brief" in options else os.environ.get("SACCT_FORMAT", _USUAL)
    columns = [_column(item) for item in options.get("format", usual).replace(" ", "").split(",") if item]
    rows = [[name for name, _ in columns]] if "noheader" not in options else []
    for job in _jobs(options):
        values = {name: str(_FIELDS[name][1](job)) for name, _ in columns}
        rows.append([values[name] for name, _ in columns])
        if (
            "allocations" not in options
            and job.attempt
            and job.job["details"]["is_batch"]
            and "interactive" not in job.options
        ):
            values |= {"JobID": f"{job.id}.batch", "JobIDRaw": f"{job.raw_id}.batch", "JobName": "batch"}
            rows.append(["" if name in _NOT_OF_A_STEP else values[name] for name, _ in columns])
    if options.keys() & {"parsable", "parsable2"}:
        delimiter = options.get("delimiter", "|")
        for row in rows:
            print(delimiter.join(row) + delimiter * ("parsable" in options))
        return 0
    if "noheader" not in options:
        rows.insert(1, ["-" * abs(width) for _, width in columns])
    for row in rows:
        print("".join(f"{_fitted(text, width)} " for text, (_, width) in zip(row, columns, strict=True)))
    return 0


def _jobs(options: dict[str, str]) -> list[Shown]:
    cluster, since_s = connect(), 0.0
    if "jobs" in options:
        ids = selection.ids_in([options["jobs"]])
        jobs = selection.by_id((each.partition(".")[0] for each in ids), cluster)
    else:
        since_s = _time(options.get("starttime", "today"))
        jobs = cluster.jobs(include_ended=True, ended_since=time.strftime("%FT%TZ", time.gmtime(since_s)))
        if not options.keys() & {"allusers", "user"}:
            options["me"] = ""
    if "duplicates" in options:
        runs = (run for job in jobs for run in _runs(job, cluster))
        jobs = [run for run in runs if (unix_time(run.get("ended_at")) or since_s) >= since_s]
    shown = selection.matching(jobs, options, cluster)
    if "endtime" in options:
        shown = [job for job in shown if (job.submitted_at or 0) <= _time(options["endtime"])]
    return shown if "array" in options else job_fields.joined(shown)


def _runs(job: Record, cluster: Cluster) -> list[Record]:
    """Return a record for each of a job's runs. As in Slurm, each was submitted when the one before ended."""
    if not job["attempts"]:
        return [job]
    if job["restarts"]:  # A list has only the latest attempt of each job.
        with contextlib.suppress(NotFoundError):
            job = cluster.call("GetJob", id=job["id"])
    attempts, runs = job["attempts"], []
    for attempt in attempts if Shown(job, 0).is_waiting else attempts[:-1]:
        ended = {"state": "REQUEUED", "attempts": [attempt], "ended_at": attempt.get("ended_at")}
        exit_code = attempt.get("first_failure", {}).get("exit_code", 0)
        runs.append(job | ended | {"restarts": attempt["number"] - 1, "exit_code": exit_code})
        job = job | {"submitted_at": ended["ended_at"] or job["submitted_at"]}
    return [*runs, job]


def _column(item: str) -> tuple[str, int]:
    written, _, width = item.partition("%")
    begun = [name for name in _FIELDS if name.lower().startswith(written.lower())]
    if not begun or not re.fullmatch(r"(-?[0-9]{1,4})?", width):
        raise InputError(f"Invalid field requested: {quote(item)}; `sacct --helpformat` lists them")
    name = next((name for name in begun if name.lower() == written.lower()), begun[0])
    return name, int(width) if width else _FIELDS[name][0]


def _fitted(text: str, width: int) -> str:
    text = text[: abs(width) - 1] + "+" if 0 < abs(width) < len(text) else text
    return text.ljust(-width) if width < 0 else text.rjust(width)


def _time(text: str) -> float:
    if ago := re.fullmatch(r"now(?:-(\d{1,9})(second|minute|hour|day|week)?s?)?", text.lower()):
        return max(0.0, time.time() - int(ago[1] or 0) * _UNITS_S[ago[2] or "second"])
    today = date.today().isoformat()
    written = (
        today if text.lower() in ("today", "midnight") else f"{today}T{text}" if text[2:3] == ":" else text
    )
    try:
        return datetime.fromisoformat(written).timestamp()
    except ValueError:
        raise InputError(
            f"Invalid time {quote(text)}; write one such as 2027-01-31T22:00 or now-7days"
        ) from None
