"""Killing what is left of a task once its supervisor is gone.

The cgroup has it all, where there is one. Elsewhere a process gives itself away by its environment, which
names the task's own directory, or by descending from one that does.
"""

import contextlib
import signal
from pathlib import Path

import psutil

from phalanx_agent.supervisor import cgroups, processes, records


def kill(directory: Path, cgroup: str) -> bool:
    """Says whether there was anything to kill. Call again until there is not."""
    marker = str(directory / records.REPORTS)
    found = cgroups.members(cgroup)
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get("PHALANX_REPORTS") == marker:
                found.append(process.pid)
    tree = processes.with_descendants(found)
    cgroups.kill(cgroup)
    processes.send(tree, signal.SIGKILL)
    if not found:
        cgroups.remove(cgroup)
    return bool(found)
