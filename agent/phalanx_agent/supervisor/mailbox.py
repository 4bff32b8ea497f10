"""The files through which a job talks to its supervisor: see docs/job-protocol.md.

A job of the agent's own account finds them in the task's directory. No other may enter that, so it gets a
directory under /run. That is root's too, and so the job can put no link in the supervisor's way.
"""

import os
import shutil
from pathlib import Path

from phalanx_agent.supervisor import records
from phalanx_agent.supervisor.accounts import Account
from phalanx_common import atomic

PARENT = Path("/run/phalanx-tasks")


class Mailbox:
    def __init__(self, task: records.Task, task_directory: Path, account: Account | None) -> None:
        self.directory = Path(task.mailbox) if account else task_directory
        self.account = account
        if account:
            remove(task.mailbox)
            for each in (self.directory.parent, self.directory):
                each.mkdir(mode=0o711, exist_ok=True)
                each.chmod(0o711)  # Whatever the agent's umask.
        # Open for writing too, or it would read as ended whenever no rank had it open.
        self.reports = os.open(self.add_fifo(records.REPORTS), os.O_RDWR | os.O_NONBLOCK)

    def add_fifo(self, name: str) -> Path:
        os.mkfifo(self.directory / name, 0o600)
        self.give(name)
        return self.directory / name

    def write(self, name: str, text: str) -> None:
        with atomic.replacing(self.directory / name, mode=0o644) as file:
            file.write(text.encode())

    def write_privately(self, name: str, content: bytes) -> None:
        with atomic.replacing(self.directory / name, mode=0o700) as file:
            file.write(content)
        self.give(name)

    def give(self, name: str) -> None:
        if self.account:
            os.chown(self.directory / name, self.account.uid, self.account.gid)


def remove(directory: str) -> None:
    if directory:
        shutil.rmtree(directory, ignore_errors=True)
