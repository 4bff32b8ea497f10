"""A supervisor's contact with whichever agent there is: instructions come in, and its status goes out.

The status goes to the agent that is connected, and to disk for the one that comes next.
"""

import contextlib
import math
import socket
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec

from phalanx_agent.supervisor import disk_reserve, records
from phalanx_agent.supervisor.lines import Lines
from phalanx_agent.supervisor.poller import READ_BYTES, Poller
from phalanx_proto.protocol import Assignment

STEPS_EVERY_S = 0.2

_decode_assignment = msgspec.json.Decoder(Assignment).decode


class AgentConnection:
    def __init__(
        self,
        directory: Path,
        listener: socket.socket,
        poller: Poller,
        status: Callable[[], records.Status],
        obey: Callable[[Assignment], None],
    ) -> None:
        self.publish_at = math.inf
        self._directory = directory
        self._listener = listener
        self._poller = poller
        self._status = status
        self._obey = obey
        self._agent: socket.socket | None = None
        self._worth_storing = False
        poller.watch(listener.fileno(), self._accept)

    def changed(self, *, urgent: bool = True) -> None:
        """What is not urgent, such as steps, is sent now and then and never stored."""
        self._worth_storing |= urgent
        self.publish_at = min(self.publish_at, time.monotonic() + (0 if urgent else STEPS_EVERY_S))

    def publish(self) -> None:
        status = self._status()
        if self._worth_storing:
            self._write(status, sync=False)
        self.publish_at, self._worth_storing = math.inf, False
        if self._agent:
            try:
                self._agent.sendall(records.line(status))
            except OSError:  # It has gone, or stopped reading. It will connect again.
                self._hang_up()

    def store(self, *, sync: bool = False) -> bool:
        return self._write(self._status(), sync=sync)

    def close(self) -> None:
        self._hang_up()
        self._listener.close()

    def _write(self, status: records.Status, *, sync: bool) -> bool:
        try:
            path = self._directory / records.STATUS
            disk_reserve.drawing_on(self._directory, partial(records.write, path, status, sync=sync))
        except OSError:  # The disk is full.
            return False
        return True

    def _accept(self) -> None:
        self._hang_up()
        agent = self._agent = self._listener.accept()[0]
        agent.setblocking(False)
        self._poller.watch(agent.fileno(), partial(self._hear, agent, Lines(READ_BYTES)))
        self.publish()

    def _hear(self, agent: socket.socket, lines: Lines) -> None:
        data = b""
        with contextlib.suppress(OSError):
            data = agent.recv(READ_BYTES)
        if not data:
            self._hang_up()
        for line in lines.feed(data):
            self._obey(_decode_assignment(line))

    def _hang_up(self) -> None:
        if self._agent:
            self._poller.drop(self._agent.fileno())
            self._agent.close()
            self._agent = None
