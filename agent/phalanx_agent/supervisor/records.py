"""A task's directory on the node, through which the agent and the supervisor find each other again.

    task.json     the intent, written by the agent before the spawn and removed when the task is forgotten
    status.json   written by the supervisor; it outlives task.json, so that a task never runs twice
    given-up      there if the scheduler had given the task up before it heard of its end
    socket        the supervisor listens here for as long as it lives
    visits        and here for the connections of visitors: see visits.py
    reports       a FIFO, and
    notices       a file, for the job: see mailbox.py, which may put the two elsewhere
    logs/         each rank's output
    prolog.log    what the site's prolog printed, and
    epilog.log    its epilog

Only the agent's account may enter it. The socket carries one JSON value a line: Assignments in, Status out.
A supervisor may be older than its agent, so fields are only ever added, with defaults.
"""

import contextlib
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import msgspec

from phalanx_agent.supervisor.plans import Confinement, Containers, Hooks, Policy, Scratch
from phalanx_common import atomic
from phalanx_proto.protocol import Assignment, TaskStatus

FORMAT = 1
TASK, STATUS, SOCKET, REPORTS, NOTICES, LOGS = (
    "task.json",
    "status.json",
    "socket",
    "reports",
    "notices",
    "logs",
)

# In the mailbox, each Python of a job names the files that it runs, and reads which it may go on with.
USES, USABLE, WRITES = "uses", "usable", "writes"
GIVEN_UP, HOSTFILE, VISITS = "given-up", "hostfile", "visits"
KEEPER, STANDBY = "keeper", "standby"  # Each has a socket of its name in the job's directory on the node.
IMAGES = "images"  # A step asks for its container here, in the mailbox.
CALLS = "calls"  # A batch job calls here in its mailbox, and the agent listens here in its state directory.

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Task:
    assignment: Assignment
    cluster_id: str
    node: str
    boot_id: str
    device_env: dict[str, str]
    cgroup: str  # Where to make one. Empty if none can be made.
    log_bytes: int
    fence_poll_s: float
    memory_cgroup: str = ""  # Each is empty if there is no such limit, and may be `cgroup` itself.
    cpu_cgroup: str = ""
    accounts: Policy | None = None  # With none, the job runs as the agent does.
    mailbox: str = ""  # Where to make one, if the job runs as another account.
    adapters: str = ""  # The folder with their `sitecustomize.py`.
    programs: str = ""  # The folder with Slurm's commands.
    address: str = ""
    confinement: Confinement = field(default_factory=Confinement)
    scratch: Scratch = field(default_factory=Scratch)
    containers: Containers | None = None
    hooks: Hooks = field(default_factory=Hooks)
    format: int = FORMAT

    @property
    def cgroups(self) -> list[str]:
        return list(filter(None, dict.fromkeys([self.cgroup, *self.limiting_cgroups])))

    @property
    def limiting_cgroups(self) -> tuple[str, ...]:
        ours = self.confinement
        return self.memory_cgroup, self.cpu_cgroup, ours.cpuset_cgroup, ours.pids_cgroup, ours.devices_cgroup


@dataclass(frozen=True, slots=True)
class Companion:
    """A keeper or a standby reads this from the job's directory on the node, as `KIND.json`."""

    task: Task
    version: str
    warm_after: int = 0
    domain: str = ""  # Nodes that are likely to fail together have the same.
    identity: str = ""  # This is the key and the certificate of all the job's keepers, in PEM.


@dataclass(frozen=True, slots=True)
class Status:
    task: TaskStatus
    at: float  # By the monotonic clock, which all processes of one boot share.
    outputs: tuple[int, ...] = ()  # The inodes of the ranks' pipes, by which their orphans can be known.
    format: int = FORMAT


def read(path: Path, kind: type[T]) -> T | None:
    """Read a record, or return None if it is missing or was torn by a loss of power."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        return None


def write(path: Path, record: object, *, sync: bool = False) -> None:
    with atomic.replacing(path, sync=sync) as file:
        file.write(msgspec.json.encode(record))


def line(record: object) -> bytes:
    return msgspec.json.encode(record) + b"\n"


@contextlib.contextmanager
def socket_address(directory: Path, name: str = SOCKET) -> Iterator[str]:
    """A socket's address is limited to 107 bytes, and a state directory's path is not."""
    descriptor = os.open(directory, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)


def hand_over(connection: socket.socket, note: bytes, directory: Path, name: str) -> None:
    """Give a connection to the process that has this datagram socket. Raises OSError, and never blocks."""
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender,
        socket_address(directory, name) as address,
    ):
        sender.setblocking(False)
        sender.connect(address)
        socket.send_fds(sender, [note], [connection.fileno()])


def listen(directory: Path, name: str, kind: socket.SocketKind) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, kind)
    listener.setblocking(False)
    with socket_address(directory, name) as address:
        listener.bind(address)
    (directory / name).chmod(0o600)
    return listener
