"""Killing what is left of a task once its supervisor is gone.

The cgroup has it all, where there is one. Elsewhere a process gives itself away by its environment, which
names the task's own directory; by writing to a rank's pipe, as setting a process's title wipes its
environment; or by descending from one that does either.
"""

import contextlib
import os
import signal
from collections.abc import Iterator
from pathlib import Path

import psutil

from phalanx_agent.supervisor import cgroups, processes, records


def kill(directory: Path, cgroup: str, outputs: tuple[int, ...]) -> bool:
    """Says whether there was anything to kill. Call again until there is not."""
    marker, pipes = str(directory / records.REPORTS), {f"pipe:[{inode}]" for inode in outputs}
    found = cgroups.members(cgroup)
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get("PHALANX_REPORTS") == marker or not pipes.isdisjoint(
                _streams(process.pid)
            ):
                found.append(process.pid)
    tree = processes.with_descendants(found)
    cgroups.kill(cgroup)
    processes.send(tree, signal.SIGKILL)
    if not found:
        cgroups.remove(cgroup)
    return bool(found)


def _streams(pid: int) -> Iterator[str]:
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            yield os.readlink(f"/proc/{pid}/fd/{descriptor}")
