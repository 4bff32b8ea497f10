"""The visitor's end of a session, outside the job."""

import os
import socket
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from phalanx_common.errors import PhalanxError, UnavailableError
from phalanx_slurm.steps import terminal, wire
from phalanx_slurm.steps.resumable import COUNT, ID_BYTES, Resumable
from phalanx_slurm.steps.session import OUTAGE_S
from phalanx_slurm.steps.wire import Wire

RETRY_S = 0.25

Connect = Callable[[], socket.socket]  # It opens a tunnel to the job's node.


class EndedError(PhalanxError):
    """The session is over, and its command has given no status."""


def open_session(connect: Connect, request: Mapping[str, object]) -> Wire:
    session_id = os.urandom(ID_BYTES)

    def greet(received: int) -> tuple[socket.socket, int]:
        link = connect()
        link.sendall(session_id + COUNT.pack(received))
        return link, COUNT.unpack(wire.read_exactly(link.recv, COUNT.size))[0]

    def reconnect(received: int) -> tuple[socket.socket, int]:
        deadline = time.monotonic() + OUTAGE_S
        while time.monotonic() < deadline:
            try:
                return greet(received)
            except (UnavailableError, OSError):
                time.sleep(RETRY_S)
            except PhalanxError:  # The attempt has ended, or the token has been revoked.
                break
        raise ConnectionError

    try:
        link = Wire(Resumable(greet(-1)[0], reconnect))
    except OSError:
        raise EndedError(
            "the job's node could not open a session; the job may be ending, or release 0.1 may have "
            "started this attempt, and then only the next one can be entered"
        ) from None
    link.tell(**request)
    return link


def run(connect: Connect, request: Mapping[str, Any], *, has_terminal: bool) -> int:
    """Run a command in the job with this process's own streams, and return its status."""
    if has_terminal:
        env = {"TERM": os.environ.get("TERM", "dumb"), **request.get("env", {})}
        request = {**request, "terminal": terminal.size().hex(), "env": env}
    link = open_session(connect, request)
    terminal.forward_signals(link.send)
    with terminal.raw(has_terminal):
        return follow(link, terminal.pieces_of(0), 1)


def follow(link: Wire, pieces: Iterable[bytes], output: int) -> int:
    """Send the input and write the output until the other end has exited, and return its status."""
    feed = terminal.Input([link], [0], pieces)
    try:
        while (frame := link.receive())[0] != wire.EXIT:
            if frame[0] == wire.STDIN_TAKEN:
                feed.note(0)
            else:
                wire.write_all(output if frame[0] == wire.STDOUT else 2, frame[2])
    except BrokenPipeError:
        raise
    except ConnectionError:
        raise EndedError(
            "the session was cut off, as the job's attempt has ended or its node is gone"
        ) from None
    finally:
        feed.note(0, has_ended=True)
        link.tell()
        link.stream.close()
    return int(frame[2]) if int(frame[2]) >= 0 else 128 - int(frame[2])
