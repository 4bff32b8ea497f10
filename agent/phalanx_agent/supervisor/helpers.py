"""A supervisor talks here to its preparer and its storage worker, which do the work that may hang.

Each serves one task after another, over a new connection for each. The supervisor never waits for either
while it has a task, and gives them up, with itself, after any task that did not end tidily.
"""

import contextlib
import os
import signal
import socket
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from phalanx_agent.supervisor import prctl, preparer, processes, records, storage_worker
from phalanx_agent.supervisor.accounts import Account
from phalanx_agent.supervisor.lines import Lines
from phalanx_agent.supervisor.mailbox import Mailbox
from phalanx_agent.supervisor.poller import READ_BYTES, Poller
from phalanx_agent.supervisor.prefork import PreforkedChild
from phalanx_proto.protocol import Launch

LINE_BYTES_MAX = 1 << 22
RELEASE_WAIT_S = 1.0

_Hear = Callable[[Any], None]


class Helper:
    def __init__(self, name: str, serve: Callable[..., bool], messages: object) -> None:
        self._child = PreforkedChild(serve, partial(_become, name, os.getpid()))
        self._decode = msgspec.json.Decoder(messages).decode
        self._link: socket.socket | None = None
        self._poller = Poller()
        self.untold: object = None
        self.pid: int | None = self._child.pid  # This is None once it has been reaped.
        self.descriptors: list[int] = []  # It has sent these.
        self.has_task = False

    def begin(self, poller: Poller, hear: _Hear, *arguments: object, descriptors: Sequence[int]) -> None:
        """Give it a task. If it has died, the supervisor learns that by reaping it."""
        self._poller, (self._link, theirs) = poller, socket.socketpair()
        self.has_task = True
        with theirs, contextlib.suppress(OSError):
            self._child.start(*arguments, descriptors=[theirs.fileno(), *descriptors])
        poller.watch(self._link.fileno(), partial(self._read, self._link, Lines(LINE_BYTES_MAX), hear))
        if self.untold is not None:
            self.tell(self.untold)

    @property
    def is_at_work(self) -> bool:
        return self._link is not None

    def tell(self, request: object) -> None:
        """If it has yet to begin, only the latest request is kept for it."""
        if self._link is None:
            self.untold = request
            return
        with contextlib.suppress(OSError):  # It has died, or hangs with its socket full.
            self._link.send(records.line(request), socket.MSG_DONTWAIT)

    def hang_up(self) -> None:
        if self._link:
            self._poller.drop(self._link.fileno())
            self._link.close()
            self._link = None
        while self.descriptors:
            os.close(self.descriptors.pop())

    def wants_more(self) -> bool:
        self.untold, self.has_task = None, False
        return not self.is_at_work and self._child.wants_more(RELEASE_WAIT_S)

    def has_died(self) -> bool:
        return self._child.has_died()

    def kill(self) -> None:
        processes.send(filter(None, [self.pid]), signal.SIGKILL)

    def dismiss(self) -> None:
        """It must be waiting for work, so that it dies at once."""
        self.kill()
        self._child.close()
        if self.pid:
            os.waitpid(self.pid, 0)

    def _read(self, link: socket.socket, lines: Lines, hear: _Hear) -> None:
        data = b""
        with contextlib.suppress(ConnectionError):  # It has exited with some of our requests unread.
            data, descriptors, _, _ = socket.recv_fds(link, READ_BYTES, 2)
            self.descriptors += descriptors
        if not data:
            self.hang_up()
        for line in lines.feed(data):
            hear(self._decode(line))


class Helpers:
    def __init__(self) -> None:
        self.preparer, self.worker = _preparer(), _worker()
        self._worker_account: Account | None = None

    @property
    def pids(self) -> tuple[int | None, ...]:
        return self.preparer.pid, self.worker.pid

    def replace_dead_preparer(self) -> None:
        if self.preparer.has_died():
            self.preparer.dismiss()
            self.preparer = _preparer()

    def begin_storage(
        self,
        poller: Poller,
        hear: _Hear,
        task: records.Task,
        launch: Launch,
        directory: Path,
        mailbox: Mailbox,
    ) -> None:
        """Raises OSError if no process or descriptor can be had."""
        account = mailbox.account
        if launch.has_code:
            mailbox.add_fifo(records.USES)
            mailbox.add_fifo(records.WRITES)
            mailbox.write_privately(records.USABLE, b"")
        # A prolog or an epilog may kill all of an account's processes, and so its idle worker. Nor can a
        # worker follow a change of the account's groups.
        if self.worker.has_died() or self._worker_account not in (None, account):
            self._replace_worker()
        new_account, self._worker_account = None if self._worker_account else account, account
        # It gets a descriptor, since the job's account may not pass through the task's directory.
        logs = os.open(directory / records.LOGS, os.O_PATH)
        try:
            arguments = task, launch, directory, mailbox.directory, new_account, os.getpid()
            self.worker.begin(poller, hear, *arguments, descriptors=[logs, *self.preparer.descriptors])
        finally:
            os.close(logs)

    def _replace_worker(self) -> None:
        old = self.worker
        old.dismiss()
        self.worker, self._worker_account = _worker(), None
        self.worker.untold = old.untold


def _preparer() -> Helper:
    return Helper("phalanx-prepare", preparer.serve, preparer.Message)


def _worker() -> Helper:
    return Helper("phalanx-storage", storage_worker.serve, storage_worker.Message)


def _become(name: str, parent: int) -> tuple[()]:
    prctl.die_with(parent)
    prctl.take_name(name)
    return ()
