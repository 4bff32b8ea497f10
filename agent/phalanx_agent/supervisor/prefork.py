"""Processes that are forked before they are needed, and may be used again.

A fork of Python costs far more than the call: the child then faults in each page that it touches.
"""

import contextlib
import os
import pickle
import select
import signal
import socket
from collections.abc import Callable, Sequence

from phalanx_agent.supervisor import processes

DESCRIPTORS_MAX = 4
SEND_S = 5.0

_Prepare = Callable[[], Sequence[object]]
_Work = Callable[..., bool | None]


class PreforkedChild:
    """A child that prepares itself and then waits for work. It exits if its parent closes this or goes.

    If the work returns True, the child says so and waits for more.
    """

    def __init__(self, work: _Work, prepare: _Prepare = tuple) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.pid = processes.fork(_wait, theirs.fileno(), work, prepare, keep=[theirs.fileno()])

    def start(self, *arguments: object, descriptors: Sequence[int]) -> None:
        """Have the child call `work(*prepare(), *arguments, *descriptors)`. Raises OSError if it has died."""
        processes.send([self.pid], signal.SIGCONT)  # One that has a user's account may have been stopped.
        self._socket.settimeout(SEND_S)
        socket.send_fds(self._socket, [b"!"], descriptors)
        self._socket.sendall(pickle.dumps(arguments))

    def wants_more(self, wait_s: float) -> bool:
        """Wait for the work to end, and say whether the child can be used again."""
        with contextlib.suppress(OSError):
            self._socket.settimeout(wait_s)
            return bool(self._socket.recv(1))
        return False

    def has_died(self) -> bool:
        """Ask this only of a child that is waiting for work."""
        return bool(select.select([self._socket], [], [], 0)[0])

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()


def _wait(descriptor: int, work: _Work, prepare: _Prepare) -> None:
    prepared = prepare()
    with socket.socket(fileno=descriptor) as parent:
        while (order := _receive(parent)) and work(*prepared, *order):
            with contextlib.suppress(ConnectionError):
                parent.send(b"!")


def _receive(parent: socket.socket) -> list[object]:
    with contextlib.suppress(ConnectionError):
        wanted, descriptors, _, _ = socket.recv_fds(parent, 1, DESCRIPTORS_MAX)
        for each in descriptors:
            os.set_inheritable(each, False)
        if wanted:
            with parent.makefile("rb") as stream:
                return [*pickle.load(stream), *descriptors]
    return []
