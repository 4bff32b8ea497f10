"""A warm process that forks supervisors, so that a task starts without waiting for Python to.

The agent sends a task's directory along with its listening socket. From then on some process always holds
that socket until the supervisor exits, so "can I connect?" tells any later agent exactly whether the
task is still supervised, with no pid to be reused.
"""

import contextlib
import gc
import os
import select
import signal
import socket
import sys
from pathlib import Path

from phalanx_agent.supervisor.main import prepare, supervise
from phalanx_agent.supervisor.spares import Spare

REFILL_AFTER_S = 0.05


def main() -> None:
    agent = socket.socket(fileno=int(sys.argv[1]))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps them.
    gc.freeze()  # So that a collection in a child does not copy every page.
    with contextlib.suppress(ConnectionError):  # The agent died with something unread.
        _serve(agent)


def _serve(agent: socket.socket) -> None:
    spare: Spare | None = Spare(supervise, prepare)
    agent.send(b"ready")
    while True:
        # The next spare is made after a pause, so that it does not compete with the start just before.
        if spare is None and not select.select([agent], [], [], REFILL_AFTER_S)[0]:
            with contextlib.suppress(OSError):
                spare = Spare(supervise, prepare)
        path, descriptors, _, _ = socket.recv_fds(agent, 4096, 1)
        if not path:  # The agent has gone. Its supervisors go on.
            return
        try:
            (spare or Spare(supervise, prepare)).start(Path(os.fsdecode(path)), descriptors=descriptors)
        except OSError as error:  # The agent sees the socket close, and refuses the launch.
            print(f"cannot start a supervisor: {error}", file=sys.stderr)
        spare = None
        os.close(descriptors[0])


if __name__ == "__main__":
    main()
