"""Connects Slurm's commands, and sessions, to the cluster from outside a job."""

import contextlib
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

import grpc

from phalanx.client import Client
from phalanx_common.errors import InputError, UnavailableError
from phalanx_proto import json_calls
from phalanx_proto.transport import NODE_IS_AWAY
from phalanx_proto.v1 import scheduler_pb2 as pb
from phalanx_slurm.cluster import Cluster, Record

PIECE_BYTES = 1 << 17


class FromOutside(Cluster):
    def __init__(self, client: Client | None = None) -> None:
        self._client = client or Client()

    def call(self, method: str, **request: object) -> Record:
        try:
            message = json_calls.request(method, request)
        except ValueError as error:
            raise InputError(f"the request cannot be used: {error}") from None
        return json_calls.fields(self._client._call(getattr(self._client._stub, method), message))

    def open_tunnel(
        self, job_id: int, attempt: int, node: str = "", *, is_input: bool = False
    ) -> socket.socket:
        first = pb.ConnectRequest(id=job_id, attempt=attempt, node=node, is_input=is_input)
        retries = self._client._retries()
        while True:
            ours, theirs = socket.socketpair()
            call = self._client._stub.Connect(_requests(first, ours), metadata=self._client._metadata())
            try:
                next(call, None)
            except grpc.RpcError as error:
                theirs.close()
                try:
                    time.sleep(retries.pause_s(error))
                except UnavailableError:
                    if any(each.key == NODE_IS_AWAY for each in error.trailing_metadata() or ()):
                        raise UnavailableError(
                            f"cannot enter job {job_id} now, as {error.details()}"
                        ) from None
                    raise
            else:
                threading.Thread(target=_deliver, args=(call, ours), daemon=True).start()
                return theirs


def _requests(first: pb.ConnectRequest, link: socket.socket) -> Iterator[pb.ConnectRequest]:
    yield first
    with contextlib.suppress(OSError):
        while data := link.recv(PIECE_BYTES):
            yield pb.ConnectRequest(data=data)


def _deliver(call: Any, link: socket.socket) -> None:
    with link:
        with contextlib.suppress(grpc.RpcError):
            for piece in call:
                with contextlib.suppress(OSError):  # What it has sent may still be on its way.
                    link.sendall(piece.data)
        with contextlib.suppress(OSError):
            link.shutdown(socket.SHUT_RDWR)
