"""The agent's handle on its fork server."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

START_S = 30.0
STOP_S = 1.0


class Forks:
    def __init__(self, cgroup: Path | None = None) -> None:
        """The server moves to `cgroup` before it forks, so that supervisors are not in the agent's own."""
        self._cgroup = cgroup
        self._start()
        self._socket.settimeout(START_S)
        self._socket.recv(16)
        self._socket.setblocking(False)

    def start(
        self, directory: Path, listener: socket.socket, kind: str = "supervisor", account: str = ""
    ) -> None:
        """The other kinds are `keeper` and `standby`."""
        if self._process.poll() is not None:
            self._socket.close()
            self._start()
        socket.send_fds(self._socket, [os.fsencode(f"{kind}\0{directory}\0{account}")], [listener.fileno()])

    def close(self) -> None:
        self._socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # It ends once it has started what it was sent.
            self._process.wait(STOP_S)

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "phalanx_agent.supervisor.forkserver",
                    str(theirs.fileno()),
                    str(self._cgroup or ""),
                ],
                env={name: value for name, value in os.environ.items() if name != "PHALANX_TOKEN"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C at the agent's terminal is for the agent alone.
            )
