"""Runs the site's prolog before each task and its epilog after it, as the agent's account."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from phalanx_agent.supervisor import accounts, records

QUOTED_CHARS_MAX = 120


def prolog(task: records.Task, directory: Path) -> str:
    """Returns how it failed, or nothing if it did not."""
    return _run("prolog", task.hooks.prolog, task.hooks.prolog_timeout_s, task, directory)


def epilog(task: records.Task, directory: Path) -> str:
    return _run("epilog", task.hooks.epilog, task.hooks.epilog_timeout_s, task, directory)


def _run(name: str, command: str, timeout_s: float, task: records.Task, directory: Path) -> str:
    if not command:
        return ""
    path, which = directory / f"{name}.log", f"its {name} for job {task.assignment.id.job_id}"
    try:
        with path.open("wb") as log:
            hook = subprocess.Popen(
                ["/bin/sh", "-c", command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env=_variables(task),
                start_new_session=True,
            )
        if not (status := hook.wait(timeout_s)):
            return ""
        with path.open("rb") as log:
            log.seek(max(0, path.stat().st_size - 4 * QUOTED_CHARS_MAX))
            last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
    except OSError as error:
        return f"{which} could not be run: {error.strerror}"
    except subprocess.TimeoutExpired:
        with contextlib.suppress(OSError):
            os.killpg(hook.pid, signal.SIGKILL)
        return f"{which} took longer than {timeout_s:g} s ({name}_timeout)"
    said = "".join(filter(str.isprintable, last))[-QUOTED_CHARS_MAX:]
    return f"{which} exited with status {status}" + (said and f": {said}")


def _variables(task: records.Task) -> dict[str, str]:
    """The job's own variables are left out, since they could make root run anything."""
    launch, task_id = task.assignment.launch, task.assignment.id
    assert launch is not None
    ours = {
        "PATH": accounts.SYSTEM_PATH,
        "PHALANX_JOB_ID": task_id.job_id,
        "PHALANX_ATTEMPT": task_id.attempt,
        "PHALANX_OWNER": launch.owner,
        "PHALANX_UNIX_USER": launch.unix_user,
        "PHALANX_NODE": task.node,
        "PHALANX_NODELIST": launch.node_list,
        "PHALANX_DEVICE_UUIDS": ",".join(launch.devices),
        "SLURM_JOB_ID": task_id.job_id,
        "SLURM_JOB_USER": launch.unix_user,
        "SLURM_JOB_NODELIST": launch.node_list,
        "SLURMD_NODENAME": task.node,
    }
    return {name: str(value) for name, value in ours.items()}
