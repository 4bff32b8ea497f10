"""A TCP connection between rank 0 and each other rank.

The port may still be open in an earlier attempt, and anything may knock on it. So a rank opens with a line
that names its group and gives the job's key. Rank 0 drops whoever says anything else, and a rank keeps
dialling until it is welcomed.
"""

import selectors
import socket
import time
from contextlib import ExitStack, suppress
from typing import Any

REDIAL_S = 0.005  # Short at first, because every restart waits for this.
MAX_REDIAL_S = 0.25

_WELCOME = b"welcome\n"
_MAX_HELLO_BYTES = 1024


class Star:
    def __init__(self, peers: dict[int, socket.socket], silence_s: float | None) -> None:
        self._peers = peers
        for peer in peers.values():
            peer.settimeout(silence_s)
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    @classmethod
    def gather(
        cls,
        address: tuple[str, int],
        rank: int,
        world_size: int,
        *,
        purpose: str,
        group: str,
        timeout_s: float,
        key: str = "",
        silence_s: float | None = None,
    ) -> "Star":
        """Return once every rank has called this with the same `purpose`, `group` and `key`.

        Later on, a peer may be silent for `silence_s`, or by default for as long as its host is alive.
        """
        deadline_s = time.monotonic() + timeout_s

        def hello(rank: int) -> bytes:
            return f"phalanx {purpose}: {group}, rank {rank} of {world_size}{key and f', {key}'}\n".encode()

        if rank == 0:
            expected = range(1, world_size)
            peers = _admit(address, {hello(peer): peer for peer in expected}, deadline_s)
            absent = [peer for peer in expected if peer not in peers]
        else:
            hub = _dial(address, hello(rank), deadline_s)
            peers = {0: hub} if hub else {}
            absent = [] if hub else [0]
        star = cls(peers, silence_s)
        if absent:
            star.close()
            raise TimeoutError(
                f"{purpose} waited {timeout_s:g} s for all {world_size} ranks to meet at "
                f"{address[0]}:{address[1]}, and heard nothing from rank {absent[0]}. "
                "Every rank must call it."
            )
        if rank == 0:
            star.send(_WELCOME)
        return star

    def send(self, message: bytes) -> None:
        """Send from rank 0 to all the others, or from any other to rank 0."""
        for rank, peer in self._peers.items():
            try:
                peer.sendall(message)
            except OSError as error:
                raise ConnectionError(f"Lost the connection to rank {rank}: {error}.") from None

    def share(self, message: bytes) -> bytes:
        if 0 in self._peers:
            return self.receive(0, len(message))
        self.send(message)
        return message

    def receive(self, rank: int, size: int) -> bytes:
        try:
            return _read(self._peers[rank], size)
        except OSError as error:
            raise ConnectionError(f"Lost the connection to rank {rank}: {error}.") from None

    def close(self) -> None:
        for peer in self._peers.values():
            peer.close()


def _admit(address: tuple[str, int], ranks: dict[bytes, int], deadline_s: float) -> dict[int, socket.socket]:
    """Accept connections until every rank has said its hello. A silent caller holds nobody up."""
    peers: dict[int, socket.socket] = {}
    unknown: dict[socket.socket, bytes] = {}
    with _listen(address) as listener, selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ, listener)
        while len(peers) < len(ranks) and (left_s := deadline_s - time.monotonic()) > 0:
            for key, _ in selector.select(left_s):
                caller: socket.socket = key.data
                if caller is listener:
                    with suppress(BlockingIOError, ConnectionError):
                        caller = listener.accept()[0]
                        selector.register(caller, selectors.EVENT_READ, caller)
                        unknown[caller] = b""
                elif (hello := _hear(caller, unknown)) is not None:
                    selector.unregister(caller)
                    if hello in ranks:
                        peers[ranks[hello]] = caller
                    else:
                        caller.close()
    for caller in unknown:
        caller.close()
    return peers


def _hear(caller: socket.socket, unknown: dict[socket.socket, bytes]) -> bytes | None:
    """Read more of a caller's first line, and return it once there is no more to wait for."""
    chunk = b""
    with suppress(OSError):
        chunk = caller.recv(_MAX_HELLO_BYTES)
    unknown[caller] += chunk
    if chunk and b"\n" not in chunk and len(unknown[caller]) < _MAX_HELLO_BYTES:
        return None
    return unknown.pop(caller)


def _listen(address: tuple[str, int]) -> socket.socket:
    host, port = address
    family, resolved = _resolve(address)
    # A host's own name often means loopback to itself, and something else to its peers.
    if host not in (resolved[0], "localhost") and str(resolved[0]).startswith(("127.", "::1")):
        resolved = ("", port)
    listener = socket.create_server(resolved, family=family, backlog=socket.SOMAXCONN)
    listener.setblocking(False)
    return listener


def _dial(address: tuple[str, int], hello: bytes, deadline_s: float) -> socket.socket | None:
    began_s = time.monotonic()
    while (left_s := deadline_s - time.monotonic()) > 0:
        with suppress(OSError), ExitStack() as cleanup:
            family, resolved = _resolve(address)
            hub = cleanup.enter_context(socket.socket(family))
            # Dialling a local port that is not open yet can connect a socket to itself. It then hears its
            # own hello and hangs up, and must not keep rank 0 from binding the port.
            hub.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            hub.settimeout(left_s)
            hub.connect(resolved)
            hub.sendall(hello)
            if _read(hub, len(_WELCOME)) == _WELCOME:
                cleanup.pop_all()
                return hub
        time.sleep(min(max(REDIAL_S, (time.monotonic() - began_s) / 100), MAX_REDIAL_S))
    return None


def _resolve(address: tuple[str, int]) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    """Prefer IPv4, so that hosts which order a name's addresses differently still meet."""
    host, port = address
    answers = socket.getaddrinfo(host.encode(), port, type=socket.SOCK_STREAM)
    family, _, _, _, resolved = min(answers, key=lambda answer: answer[0] != socket.AF_INET)
    return family, resolved


def _read(peer: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (chunk := peer.recv(size - len(data))):
            raise ConnectionError("it was closed")
        data += chunk
    return data
