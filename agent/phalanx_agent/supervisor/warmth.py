"""A supervisor's part in a warm start. `phalanx.job.warm` has the rest.

A Python that starts warm leaves a stub in its place, and its work is done by a fork of a warm parent. So the
real process is elsewhere in the supervisor's tree than its launcher believes.
"""

import contextlib
import signal
from dataclasses import dataclass, field
from pathlib import Path

from phalanx.job.warm.stub import NAME_PREFIX
from phalanx_agent.supervisor import cgroups, processes, records
from phalanx_agent.supervisor.sandbox.making import Sandbox


@dataclass(frozen=True, slots=True)
class Warmth:
    name: str = ""  # The parents' sockets are named after this.
    parents: list[int] = field(default_factory=list)
    sandbox: Sandbox | None = None  # The parents run in this, so the ranks must too.
    why_cold: str = ""
    cgroups: tuple[str, ...] = ()  # The parents have been in these.

    def join(self, task: records.Task) -> None:
        """Move the parents under the task's limits. One that cannot be moved must not be used."""
        for pid in processes.with_descendants(self.parents):
            try:
                for cgroup in task.cgroups:
                    cgroups.write(cgroup, "cgroup.procs", pid)
            except OSError:
                processes.send([pid], signal.SIGKILL)
            with contextlib.suppress(OSError):
                Path(f"/proc/{pid}/oom_score_adj").write_text("0")
        for cgroup in self.cgroups:
            cgroups.remove(cgroup)

    def stand_ins(self, roots: list[int]) -> dict[int, int]:
        """Map each stub to the process that does its work. A stub's name says which that is."""
        forks = {
            f"{NAME_PREFIX}{pid}\n".encode(): pid for each in self.parents for pid in processes.children(each)
        }
        found = {}
        for pid in processes.with_descendants(roots) if forks else ():
            with contextlib.suppress(OSError, KeyError):
                found[pid] = forks[Path(f"/proc/{pid}/comm").read_bytes()]
        return found
