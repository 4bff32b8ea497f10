"""The copies that a job sees in the place of its owner's files.

The storage worker makes them, as the job's account. Ranks mount those that are there when they start. Any
other is mounted by the preparer, which has stayed root, and which `serve` runs in.
"""

import contextlib
import os
import shutil
import socket
from pathlib import Path

import msgspec

from phalanx.job import fence
from phalanx_agent.supervisor import mounts
from phalanx_agent.supervisor.accounts import Account
from phalanx_agent.supervisor.mounts import Overlay
from phalanx_common.code import selection
from phalanx_common.code.store import digest_of
from phalanx_common.images import Mount
from phalanx_proto.protocol import Launch

ANSWER_WAIT_S = 2.0
REQUEST_BYTES_MAX = 1 << 16


class _Request(msgspec.Struct):
    overlay: Overlay
    is_wanted: bool


def serve(worker: socket.socket, namespace: int, account: Account | None) -> bool:
    """Carry out one of the storage worker's requests, and say whether it may send another."""
    try:
        request = msgspec.json.decode(worker.recv(REQUEST_BYTES_MAX), type=_Request)
    except (OSError, msgspec.DecodeError):
        return False
    error_number = 0
    with mounts.returning():
        mounts.enter(namespace)
        try:
            (mounts.overlay if request.is_wanted else mounts.remove_overlays)([request.overlay], account)
        except (OSError, ValueError) as error:
            error_number = getattr(error, "errno", 0) or 1
    with contextlib.suppress(OSError):
        worker.send(bytes([error_number]), socket.MSG_DONTWAIT)
    return True


class Covers:
    def __init__(self, launch: Launch, preparer: socket.socket | None) -> None:
        self._launch, self._preparer = launch, preparer
        self._copies: dict[str, Path] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._copies

    @property
    def can_mount(self) -> bool:
        return self._preparer is not None

    @property
    def overlays(self) -> list[Overlay]:
        return [each for name, copy in self._copies.items() for each in self._in_every_view(name, copy)]

    def add(self, name: str, content: bytes) -> None:
        """Cover a file for the ranks that have yet to start. Raises OSError."""
        self._copies[name] = self._copy(name, content)

    def mount(self, name: str, content: bytes) -> None:
        """Cover a file at once, or again if an editor has replaced it. Raises OSError."""
        copy = self._copy(name, content)
        for each in self._in_every_view(name, copy):
            self._ask(_Request(each, is_wanted=True))
        self._copies[name] = copy

    def unmount(self, name: str) -> bool:
        """Say whether the cover is gone. One that the job has written to stays."""
        with contextlib.suppress(OSError):
            if not self._is_written(name):
                for each in self._in_every_view(name, self._copies[name]):
                    self._ask(_Request(each, is_wanted=False))
                del self._copies[name]
        return name not in self._copies

    def hand_over_writes(self, suffix: str) -> list[str]:
        """Put what the job wrote to a covered file beside its owner's version. Returns the new names."""
        names = []
        for name, copy in self._copies.items():
            with contextlib.suppress(OSError):
                if self._is_written(name):
                    target = Path(self._launch.workdir, name)
                    (beside := Path(f"{target}{suffix}")).touch(target.stat().st_mode & 0o666)
                    shutil.copyfile(copy, beside)
                    names.append(name + suffix)
        return names

    def outdate_builds(self) -> None:
        """What the job has built from a cover must not pass for a build of the edit."""
        for name in self._copies:
            with contextlib.suppress(OSError):
                if name.endswith(selection.COMPILED):
                    os.utime(Path(self._launch.workdir, name))

    def _copy(self, name: str, content: bytes) -> Path:
        """The copy is the job's own and lasts between attempts, in case the job writes to it."""
        copy = Path(self._launch.checkpoint_dir, fence.PRIVATE, "code", _digest(name, content))
        if not copy.exists():
            copy.parent.mkdir(mode=0o700, exist_ok=True)
            draft = copy.with_suffix(f".{os.urandom(6).hex()}")
            draft.write_bytes(content)
            draft.chmod(0o600 | Path(self._launch.workdir, name).stat().st_mode & 0o777)
            # Python tells cached bytecode by the source's time, which must differ from the edited file's.
            os.utime(draft, (0, 10**9 + int(copy.name[:6], 16)))
            draft.rename(copy)
        if name.endswith(selection.COMPILED):
            os.utime(copy)  # Or make would keep what it has built from another version.
        return copy

    def _is_written(self, name: str) -> bool:
        with self._copies[name].open("rb") as copy:
            return _digest(name, copy.read(selection.FILE_BYTES_MAX + 1)) != self._copies[name].name

    def _in_every_view(self, name: str, copy: Path) -> list[Overlay]:
        """A container may see a file in several places, and has only some of the host's folders."""
        launch, path = self._launch, Path(self._launch.workdir, name)
        targets = [str(path)]
        if launch.container:
            is_seen = any(map(path.is_relative_to, (launch.workdir, os.path.expanduser("~"))))
            targets = targets if is_seen else []
            targets += filter(None, (Mount.of(each).inside(str(path)) for each in launch.container.mounts))
        return [Overlay(os.fsencode(copy), os.fsencode(each)) for each in targets]

    def _ask(self, request: _Request) -> None:
        if self._preparer is None:
            raise OSError(0, "the node cannot change the job's mounts")
        try:
            self._preparer.settimeout(ANSWER_WAIT_S)
            self._preparer.send(msgspec.json.encode(request))
            [error_number] = self._preparer.recv(1)
        except (OSError, ValueError):
            self._preparer = None  # A late answer would be taken for the next request's.
            raise OSError(0, "the job's preparer does not answer") from None
        if error_number:
            raise OSError(error_number, os.strerror(error_number))


def _digest(name: str, content: bytes) -> str:
    return digest_of(os.fsencode(name) + b"\0" + content)
