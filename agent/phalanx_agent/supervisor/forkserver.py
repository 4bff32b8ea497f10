"""A warm process that forks supervisors and keeps the idle ones, so that a task need not wait for Python.

The agent sends a task's directory along with its listening socket. From then on some process always holds
that socket until the supervisor is done with the task, so "can I connect?" tells any later agent exactly
whether the task is still supervised, with no pid to be reused.

All that a supervisor needs is imported here. An upgrade may replace the files while it runs, and its children
may not be allowed to read them.
"""

import contextlib
import gc
import importlib
import math
import os
import signal
import socket
import sys
import time
from functools import partial
from pathlib import Path

from phalanx_agent.supervisor import cgroups, companions, processes, records
from phalanx_agent.supervisor.main import prepare, supervise
from phalanx_agent.supervisor.poller import Poller
from phalanx_agent.supervisor.prefork import PreforkedChild

REFILL_AFTER_S = 0.05
IDLE_S = 30.0
# What `phalanx.job` and the standard library import only on first use.
IMPORTED_LATE = (
    *("pickletools", "shutil", "tokenize", "unicodedata", "warnings", "zipfile"),
    *("encodings.ascii", "encodings.cp437", "encodings.idna", "encodings.utf_8_sig"),
)
_COMPANIONS = {records.KEEPER: companions.keep, records.STANDBY: companions.stand_by}


class _OnlyStandardLibrary:
    """Makes a late import fail in every test, and not just after an upgrade."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name.partition(".")[0] not in sys.stdlib_module_names:
            raise ModuleNotFoundError(f"a supervisor must import {name} before it is forked", name=name)


def main() -> None:
    agent = socket.socket(fileno=int(sys.argv[1]))
    if cgroup := sys.argv[2]:
        cgroups.join(cgroup)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps them.
    for name in IMPORTED_LATE:
        importlib.import_module(name)
    sys.meta_path.insert(0, _OnlyStandardLibrary)
    gc.freeze()  # So that a collection in a child does not copy every page.
    with contextlib.suppress(ConnectionError):  # The agent has gone. Its supervisors go on.
        _Server(agent).run()


class _Server:
    """A used supervisor serves only the account that its storage worker has become. A new one serves any."""

    def __init__(self, agent: socket.socket) -> None:
        self._agent, self._poller = agent, Poller()
        self._new: PreforkedChild | None = _supervisor()
        self._idle: dict[PreforkedChild, tuple[str, float]] = {}  # Each has an account, and a time to leave.
        self._refill_at = math.inf

    def run(self) -> None:
        self._agent.send(b"ready")
        self._poller.watch(self._agent.fileno(), self._hear_agent)
        while True:
            due_at = min([self._refill_at, *(until for _, until in self._idle.values())])
            self._poller.handle_ready(min(due_at - time.monotonic(), IDLE_S))
            now = time.monotonic()
            for each in [each for each, (_, until) in self._idle.items() if until <= now]:
                self._dismiss(each)
            if now >= self._refill_at:
                self._refill_at = math.inf
                with contextlib.suppress(OSError):
                    self._new = self._new or _supervisor()

    def _hear_agent(self) -> None:
        request, descriptors, _, _ = socket.recv_fds(self._agent, 8192, 1)
        if not request:
            raise ConnectionError
        kind, path, account = os.fsdecode(request).split("\0", 2)
        try:
            if kind in _COMPANIONS:
                processes.fork(_COMPANIONS[kind], Path(path), *descriptors, keep=descriptors)
            else:
                self._take(account).start(Path(path), descriptors=descriptors)
        except OSError as error:  # The agent sees the socket close, and refuses the launch.
            print(f"cannot start a supervisor: {error}", file=sys.stderr)
        os.close(descriptors[0])

    def _take(self, account: str) -> PreforkedChild:
        for each in reversed(self._idle):  # The latest goes first, so that those not needed can leave.
            if self._idle[each][0] == account and not each.has_died():
                del self._idle[each]
                return each
        child, self._new = self._new or _supervisor(), None
        # The next is made after a pause, so that it does not compete with this start.
        self._refill_at = time.monotonic() + REFILL_AFTER_S
        self._poller.watch(child.fileno(), partial(self._hear_supervisor, child, account))
        return child

    def _hear_supervisor(self, child: PreforkedChild, account: str) -> None:
        if child.wants_more(0):
            self._idle[child] = account, time.monotonic() + IDLE_S
        else:
            self._dismiss(child)

    def _dismiss(self, child: PreforkedChild) -> None:
        self._idle.pop(child, None)
        self._poller.drop(child.fileno())
        child.close()


def _supervisor() -> PreforkedChild:
    return PreforkedChild(supervise, prepare)


if __name__ == "__main__":
    main()
