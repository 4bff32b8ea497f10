"""Starting one rank without ever waiting for it: its program may be on a file system that hangs."""

import contextlib
import os
import resource
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from phalanx_agent.supervisor import accounts, limits, mounts
from phalanx_agent.supervisor.logs import Log
from phalanx_agent.supervisor.prefork import PreforkedChild
from phalanx_agent.supervisor.runtime import Allocation, JobStep, Process

EXIT_NO_WORKDIR, EXIT_CANNOT_RUN, EXIT_NOT_FOUND = 125, 126, 127  # As env(1) has them.
EXIT_NOT_LIMITED = 124  # Only the supervisor sees this one, and it refuses the launch.
EXIT_NOT_OVERLAID = 123  # Likewise, and it pauses the job.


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
    """Runs a step's program on the host itself. The first rank's process is forked ahead of time."""

    def __init__(self) -> None:
        self._forked: PreforkedChild | None = None

    def get_ready(self) -> None:
        self._forked = PreforkedChild(_become_rank, _prepare)

    def start(
        self, allocation: Allocation, step: JobStep, env: dict[str, str], inputs: Sequence[int] = ()
    ) -> Process:
        child, self._forked = self._forked or PreforkedChild(_become_rank, _prepare), None
        output, output_end = os.pipe()
        verdict, verdict_end = os.pipe()
        try:
            if account := allocation.account:  # Otherwise the job could not open /dev/stderr.
                os.fchown(output_end, account.uid, account.gid)
            child.start(allocation, step, env, os.getpid(), descriptors=[output_end, verdict_end, *inputs])
        finally:
            child.close()
            os.close(output_end)
            os.close(verdict_end)
        os.set_blocking(output, False)
        return Process(child.pid, output, verdict)


def _prepare() -> tuple[()]:
    raise_limits()
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "r+b", 0) as file:
        if int(file.read()) < 0:  # What shields the agent must not shield its jobs.
            os.pwrite(file.fileno(), b"0", 0)
    return ()


def _become_rank(
    allocation: Allocation,
    step: JobStep,
    env: dict[str, str],
    parent: int,
    output: int,
    verdict: int,
    *inputs: int,
) -> None:
    """The job's variables are only data here. They take effect with the exec, which is after `become`."""
    os.setsid()
    account, env = allocation.account, env | allocation.device_env
    if failure := limits.join(allocation):
        os.write(verdict, failure.encode())
        os._exit(EXIT_NOT_LIMITED)
    try:
        if allocation.namespace:
            mounts.join(allocation.namespace)
        if step.is_session and allocation.namespace:
            mounts.unshare()  # In a copy of the mounts, its edits do not pass for the job's output.
            mounts.remove_overlays(allocation.overlays, account)
        elif allocation.overlays and not step.is_session:
            if not allocation.namespace:
                mounts.unshare()
            mounts.overlay(allocation.overlays, account)
    except OSError as error:
        os.write(verdict, f"{allocation.node} could not change its mounts: {error.strerror}".encode())
        os._exit(EXIT_NOT_OVERLAID if allocation.overlays else EXIT_NOT_LIMITED)
    if allocation.hosts_file:
        with contextlib.suppress(OSError):  # A container may forbid this, and has names of its own.
            if not (allocation.namespace or (allocation.overlays and not step.is_session)):
                mounts.unshare()
            mounts.take_host_name(allocation.node, allocation.hosts_file)
    try:
        accounts.become(account, parent)
    except accounts.RefusedError as refusal:
        os.write(verdict, str(refusal).encode())
        os._exit(EXIT_CANNOT_RUN)
    os.dup2(output, 1)
    os.dup2(output, 2)
    for each in inputs[:1]:
        os.dup2(each, 0)
    for each in inputs[1:]:
        os.set_inheritable(each, True)
    os.umask(step.umask)
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)  # Python or nohup ignored them, and exec would pass that on.

    program, node = step.command[0], allocation.node + (f" as {account.name}" if account else "")
    try:
        os.chdir(step.workdir)
    except OSError as error:
        problem = f"cannot enter {step.workdir} on {node}: {error.strerror}; check --workdir"
        code = EXIT_NO_WORKDIR
    else:
        try:
            os.execvpe(program, [*step.command, *map(str, inputs[1:])], env)
        except FileNotFoundError:
            where = f"from {step.workdir}" if "/" in program else "on the job's PATH"
            problem = (
                f"{program!r} (or its #! interpreter) was not found {where} on {node}; check the command"
            )
            code = EXIT_NOT_FOUND
        except OSError as error:
            problem = f"cannot run {program!r} on {node}: {error.strerror}; check its mode and its #! line"
            code = EXIT_CANNOT_RUN
    os.write(verdict, problem.encode(errors="replace")[:4000])
    os._exit(code)


def raise_limits() -> None:
    """RDMA needs to lock memory, and data loaders need files."""
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    for limit in (resource.RLIMIT_MEMLOCK, resource.RLIMIT_NOFILE):
        hard = resource.getrlimit(limit)[1]
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(limit, (hard, hard))
