"""What the storage worker, which is the job's account, asks of the preparer, which has stayed root."""

import contextlib
import os
import socket

import msgspec

from phalanx_agent.supervisor import fanotify, mounts
from phalanx_agent.supervisor.accounts import Account
from phalanx_agent.supervisor.mounts import Overlay
from phalanx_agent.supervisor.sandbox import scratch

ANSWER_WAIT_S = 2.0
REQUEST_BYTES_MAX = 1 << 16


class Cover(msgspec.Struct, tag=True):
    overlay: Overlay


class Uncover(msgspec.Struct, tag=True):
    overlay: Overlay


class MakeGroup(msgspec.Struct, tag=True):
    """The answer has a fanotify group that is deaf to the job's own mount of this folder."""

    workdir: bytes


class OpenLayers(msgspec.Struct, tag=True):
    """The answer has the folder with the writable layers of the task's containers, if it has had any."""


Request = Cover | Uncover | MakeGroup | OpenLayers
_decode = msgspec.json.Decoder(Request).decode


class Preparer:
    """This is the storage worker's end. A task that has no mount namespace has nobody to ask."""

    def __init__(self, link: socket.socket | None) -> None:
        self._link = link

    @property
    def is_there(self) -> bool:
        return self._link is not None

    def ask(self, request: Request) -> list[int]:
        """Return the descriptors that come with the answer. Raises OSError."""
        if self._link is None:
            raise OSError(0, "the node cannot change a running job's mounts")
        try:
            self._link.settimeout(ANSWER_WAIT_S)
            self._link.send(msgspec.json.encode(request))
            [error_number], descriptors, _, _ = socket.recv_fds(self._link, 1, 1)
        except (OSError, ValueError):
            self._link = None  # A late answer would be taken for the next request's.
            raise OSError(0, "the job's preparer does not answer") from None
        if error_number:
            raise OSError(error_number, os.strerror(error_number))
        return descriptors


def serve(worker: socket.socket, namespace: int, account: Account | None) -> bool:
    """Carry out one of the storage worker's requests, and say whether it may send another."""
    try:
        request = _decode(worker.recv(REQUEST_BYTES_MAX))
    except (OSError, msgspec.DecodeError):
        return False
    error_number, descriptors = 0, []
    try:
        if isinstance(request, OpenLayers):
            descriptors = [os.open(scratch.LAYERS, os.O_PATH)]
        else:
            with mounts.returning():
                mounts.enter(namespace)
                descriptors = _carry_out(request, account)
    except (OSError, ValueError) as error:
        error_number = getattr(error, "errno", 0) or 1
    with contextlib.suppress(OSError):
        socket.send_fds(worker, [bytes([error_number])], descriptors)
    for each in descriptors:
        os.close(each)
    return True


def _carry_out(request: Request, account: Account | None) -> list[int]:
    match request:
        case Cover(overlay):
            mounts.overlay([overlay], account)
        case Uncover(overlay):
            mounts.remove_overlays([overlay], account)
        case MakeGroup(workdir):
            group = fanotify.new_group(reports_handles=False)
            with contextlib.suppress(OSError, ValueError), mounts.file_rights_of(account):
                fanotify.ignore_mount(group, os.fsdecode(workdir), fanotify.CLOSE_WRITE)
            return [group]
    return []
