"""For how long a job that has gone quiet has also done nothing: no computing, no disk and no download.

A quiet job that is busy may be evaluating or compiling. One that is still is waiting for something.
"""

import contextlib
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from phalanx_agent.supervisor import processes, procfs

QUIET_S = 1.0
LOOK_EVERY_S = 1.0
LOOK_EVERY_MAX_S = 10.0
OWN_CORES_MAX = 0.005  # A tree with thousands of threads is looked at less often.
# Each is for one process, and is above what watchdogs, heartbeats and pollers use.
BUSY_CORES = 0.02
BUSY_BYTES_PER_S = 100_000


class _Work(NamedTuple):
    cpu_s: float = 0.0
    moved_bytes: int = 0


class Stillness:
    def __init__(self, roots: Callable[[], list[int]]) -> None:
        self.still_s = 0.0
        self.look_at = math.inf
        self._roots = roots
        self._work: dict[int, _Work] | None = None
        self._looked_at = self._rested_at = 0.0

    def heard(self, now: float) -> None:
        """The job has shown life, so nothing is looked at until it has been quiet again."""
        self.still_s, self._work = 0.0, None
        self.look_at = max(now + QUIET_S, self._rested_at)

    def look(self, now: float) -> bool:
        """Says whether `still_s` has changed."""
        began_s, before_s = time.process_time(), self.still_s
        work = {}
        for pid in processes.with_descendants(self._roots()):
            with contextlib.suppress(OSError):
                work[pid] = _Work(procfs.cpu_s(pid), procfs.moved_bytes(pid))
        passed_s = now - self._looked_at
        still = self._work is not None and bool(work) and not _is_busy(self._work, work, passed_s)
        self.still_s = self.still_s + passed_s if still else 0.0
        self._work, self._looked_at = work, now
        self._rested_at = now + min((time.process_time() - began_s) / OWN_CORES_MAX, LOOK_EVERY_MAX_S)
        self.look_at = max(now + LOOK_EVERY_S, self._rested_at)
        return self.still_s != before_s


def _is_busy(before: dict[int, _Work], after: dict[int, _Work], passed_s: float) -> bool:
    for pid, work in after.items():
        earlier = before.get(pid, _Work())
        if work.cpu_s - earlier.cpu_s > BUSY_CORES * passed_s:
            return True
        if work.moved_bytes - earlier.moved_bytes > BUSY_BYTES_PER_S * passed_s:
            return True
    return any(map(procfs.waits_in_kernel, after))
