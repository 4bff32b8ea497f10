"""A warm process that forks supervisors, so that a task starts without waiting for Python to.

The agent sends a task's directory along with its listening socket. From then on some process always holds
that socket until the supervisor exits, so "can I connect?" tells any later agent exactly whether the
task is still supervised, with no pid to be reused.
"""

import contextlib
import gc
import os
import signal
import socket
import sys
from pathlib import Path

from phalanx_agent.supervisor.main import supervise
from phalanx_agent.supervisor.processes import fork


def main() -> None:
    agent = socket.socket(fileno=int(sys.argv[1]))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps them.
    gc.freeze()  # So that a collection in a child does not copy every page.
    with contextlib.suppress(ConnectionError):  # The agent died with something unread.
        _serve(agent)


def _serve(agent: socket.socket) -> None:
    agent.send(b"ready")
    while True:
        path, descriptors, _, _ = socket.recv_fds(agent, 4096, 1)
        if not path:  # The agent has gone. Its supervisors go on.
            return
        try:
            fork(supervise, Path(os.fsdecode(path)), descriptors[0], keep=descriptors)
        except OSError as error:  # The agent sees the socket close, and refuses the launch.
            print(f"cannot start a supervisor: {error}", file=sys.stderr)
        os.close(descriptors[0])


if __name__ == "__main__":
    main()
