"""Starting one rank without ever waiting for it: its program may be on a file system that hangs."""

import contextlib
import marshal
import os
import pickle
import signal
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import phalanx_agent
from phalanx_agent import supervisor
from phalanx_agent.supervisor import accounts, cgroups, launcher, mounts, prctl, processes, runtime
from phalanx_agent.supervisor.logs import Log
from phalanx_agent.supervisor.runtime import Allocation, JobStep, Process

ANSWER_S = 30.0


def _code_of(module: ModuleType) -> tuple[str, object]:
    return module.__name__, module.__spec__.loader.get_code(module.__name__)  # type: ignore[union-attr]


# A launcher is given its code from memory, since an upgrade may have replaced the files by then.
_MODULES = phalanx_agent, supervisor, prctl, cgroups, accounts, mounts, runtime, launcher
_CODE = marshal.dumps(list(map(_code_of, _MODULES)))
_PYTHON = os.path.realpath(sys.executable)
_LOADER = """
import marshal, sys
with open(int(sys.argv[3]), "rb") as file:
    modules = marshal.loads(file.read())
for name, code in modules:
    module = sys.modules[name] = type(sys)(name)
    exec(code, vars(module))
module.main()
"""


@dataclass(slots=True)
class Rank:
    number: int
    pid: int
    output: int
    launch: int
    log: Log
    launch_error: str = ""
    exit_code: int | None = None

    def close(self) -> None:
        self.log.close()
        os.close(self.output)
        os.close(self.launch)


class HostRuntime:
    """Runs a step's program on the host itself, through a launcher."""

    def __init__(self) -> None:
        self.pid: int | None = None
        self._start_launcher()

    def start(
        self, allocation: Allocation, step: JobStep, env: dict[str, str], inputs: Sequence[int] = ()
    ) -> Process:
        if self.pid is None:  # A job of the agent's own account may have killed it.
            self._launcher.close()
            self._start_launcher()
        output, output_end = os.pipe()
        verdict, verdict_end = os.pipe()
        with mounts.closing(output_end), mounts.closing(verdict_end):
            if account := allocation.account:  # Otherwise the job could not open /dev/stderr.
                os.fchown(output_end, account.uid, account.gid)
            with _in_memory(pickle.dumps((allocation, step, env))) as request:
                pid = self._ask([request, output_end, verdict_end, *inputs])
        os.set_blocking(output, False)
        return Process(pid, output, verdict)

    def _ask(self, descriptors: list[int]) -> int:
        try:
            socket.send_fds(self._launcher, [b"!"], descriptors)
            pid = int(self._launcher.recv(16))
        except (OSError, ValueError):
            processes.send(filter(None, [self.pid]), signal.SIGKILL)
            raise OSError(0, "its launcher does not answer") from None
        if pid < 0:
            raise OSError(-pid, os.strerror(-pid))
        return pid

    def _start_launcher(self) -> None:
        self._launcher, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._launcher.settimeout(ANSWER_S)
        with theirs, _in_memory(_CODE) as code:
            descriptors = theirs.fileno(), code
            for each in descriptors:
                os.set_inheritable(each, True)
            command = [_PYTHON, "-I", "-S", f"-Xutf8={sys.flags.utf8_mode}", "-c", _LOADER]
            self.pid = os.posix_spawn(_PYTHON, [*command, *map(str, (os.getpid(), *descriptors))], os.environ)


def _in_memory(content: bytes) -> contextlib.AbstractContextManager[int]:
    os.pwrite(file := os.memfd_create("phalanx"), content, 0)
    return mounts.closing(file)
