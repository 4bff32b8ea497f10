"""Processes that are forked before they are needed, since forks are most of the time that a start takes."""

import os
import pickle
import select
import socket
from collections.abc import Callable, Sequence

from phalanx_agent.supervisor import paging, processes, procfs

DESCRIPTORS_MAX = 4
IDLE_MS, IDLE_LOOKS = 100, 50

_Prepare = Callable[[], Sequence[object]]


class Spare:
    """A child that prepares itself and then waits for its work. It exits if its parent goes first.

    Once it has been idle for a while it takes its page faults too, unless others are waiting for the CPUs.
    With `copy_data` that includes its own copy of its parent's memory.
    """

    def __init__(self, work: Callable[..., None], prepare: _Prepare, *, copy_data: bool = False) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.pid = processes.fork(
                _wait, theirs.fileno(), work, prepare, copy_data, keep=[theirs.fileno()]
            )

    def start(self, *arguments: object, descriptors: Sequence[int]) -> None:
        """Has it call `work(*prepare(), *arguments, *descriptors)`. Raises OSError if it has died."""
        with self._socket:
            socket.send_fds(self._socket, [b"!"], descriptors)
            self._socket.sendall(pickle.dumps(arguments))


def _wait(descriptor: int, work: Callable[..., None], prepare: _Prepare, copy_data: bool) -> None:
    prepared = prepare()
    if _lull_comes_first(descriptor):
        paging.map_code()
        if copy_data:
            paging.copy_data()
    with socket.socket(fileno=descriptor) as parent, parent.makefile("rb") as stream:
        wanted, descriptors, _, _ = socket.recv_fds(parent, 1, DESCRIPTORS_MAX)
        if not wanted:
            return
        arguments = pickle.load(stream)
    for each in descriptors:
        os.set_inheritable(each, False)
    work(*prepared, *arguments, *descriptors)


def _lull_comes_first(descriptor: int) -> bool:
    work_comes = select.poll()
    work_comes.register(descriptor, select.POLLIN)
    for _ in range(IDLE_LOOKS):
        if work_comes.poll(IDLE_MS):
            break
        if not procfs.cpus_are_crowded():
            return True
    return False
