"""How a task's processes are started.

An allocation is what a task holds on its node: an account, devices and limits. A job step is one command that
runs in it, as some ranks. A runtime starts a rank of a step inside an allocation. The steps are the job's own
command and each visitor's session. The one runtime, in `ranks.py`, serves containers too,
since to it a container is only a mount namespace: see `sandbox/runc.py`.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from phalanx_agent.supervisor.accounts import Account
from phalanx_agent.supervisor.mounts import Overlay


class Allocation(NamedTuple):
    node: str
    account: Account | None  # With none, the job runs as the agent does.
    device_env: dict[str, str]
    cgroups: tuple[str, ...]
    limiting_cgroups: tuple[str, ...]  # A rank that cannot join these must not run.
    namespace: str = ""  # Its ranks join the mount namespace at this path, which may be a container's.
    overlays: tuple[Overlay, ...] = ()
    hosts_file: str = ""  # A simulated node shows this as /etc/hosts, and its own name as the host's.


class JobStep(NamedTuple):
    command: tuple[str, ...]
    workdir: str
    umask: int
    is_session: bool = False


class Process(NamedTuple):
    pid: int
    output: int  # This pipe has both of its streams.
    launch: int  # This pipe closes once the program runs, or first says why it cannot.


class Runtime(Protocol):
    pid: int | None  # This child is the runtime's own. The supervisor sets None once it has reaped it.

    def start(
        self, allocation: Allocation, step: JobStep, env: dict[str, str], inputs: Sequence[int] = ()
    ) -> Process:
        """Start a child of this process without waiting for it. Raises OSError if none can be had.

        The first of `inputs` is its standard input. The numbers of any others follow its arguments.
        """
