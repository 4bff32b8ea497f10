"""A small process that starts a supervisor's ranks, as that supervisor's children.

A fork copies its parent's page tables, and both then fault on every page that they write. So ranks are forked
from this Python, which has loaded little and does little. It may import only the standard library and the
modules that `ranks.py` gives it.
"""

import contextlib
import ctypes
import os
import pickle
import resource
import signal
import socket
import sys
import warnings  # noqa: F401  `os.execvpe` imports this, when a rank may no longer see our library.

from phalanx_agent.supervisor import accounts, cgroups, mounts, prctl
from phalanx_agent.supervisor.runtime import Allocation, JobStep

EXIT_NO_WORKDIR, EXIT_CANNOT_RUN, EXIT_NOT_FOUND = 125, 126, 127  # As env(1) has them.
EXIT_NOT_LIMITED = 124  # Only the supervisor sees this one, and it refuses the launch.
EXIT_NOT_OVERLAID = 123  # Likewise, and it pauses the job.
DESCRIPTORS_MAX = 5

_SYS_CLONE = {"x86_64": 56, "aarch64": 220, "riscv64": 220, "ppc64le": 120}
_CLONE_PARENT = 0x8000
_syscall = ctypes.PyDLL(
    None, use_errno=True
).syscall  # It keeps the interpreter's lock, which the child needs.


def main() -> None:
    """Each request is a file with a pickled step, and then its pipes.

    The answer is a pid, or minus an errno.
    """
    parent, supervisor = int(sys.argv[1]), socket.socket(fileno=int(sys.argv[2]))
    _get_ready(parent)
    while descriptors := socket.recv_fds(supervisor, 1, DESCRIPTORS_MAX)[1]:
        for each in descriptors:
            os.set_inheritable(each, False)
        with open(descriptors.pop(0), "rb") as request:
            allocation, step, env = pickle.load(request)
        if (pid := _fork_sibling()) == 0:
            try:
                _become_rank(allocation, step, env, parent, *descriptors)
            finally:
                os._exit(EXIT_CANNOT_RUN)
        for each in descriptors:
            os.close(each)
        supervisor.send(b"%d" % pid)


def _get_ready(parent: int) -> None:
    prctl.die_with(parent)
    prctl.take_name("phalanx-launch")
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # The listing's own descriptor is closed already.
            os.set_inheritable(descriptor, descriptor <= 2)
    os.environ.clear()
    raise_limits()
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "r+b", 0) as file:
        if int(file.read()) < 0:  # What shields the agent must not shield its jobs.
            os.pwrite(file.fileno(), b"0", 0)
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)  # Python or nohup ignored them, and exec would pass that on.


def _fork_sibling() -> int:
    """Fork a child for this process's parent.

    Python's own care after a fork is for threads, and there are none.
    """
    arguments = _SYS_CLONE.get(os.uname().machine, -1), _CLONE_PARENT | signal.SIGCHLD, 0, 0, 0, 0
    pid: int = _syscall(*map(ctypes.c_long, arguments))
    return pid if pid >= 0 else -ctypes.get_errno()


def join_cgroups(allocation: Allocation) -> str:
    """Move this process into the task's cgroups. Returns why it would escape a limit, if it would."""
    for cgroup in allocation.cgroups:
        try:
            cgroups.join(cgroup)
        except OSError as error:
            if cgroup in allocation.limiting_cgroups:
                problem = f"{allocation.node} could not put the job under its limits: {error.strerror}"
                return f"{problem}; {cgroups.REMEDY}"
    return ""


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
    if failure := join_cgroups(allocation):
        os.write(verdict, failure.encode())
        os._exit(EXIT_NOT_LIMITED)
    try:
        if allocation.namespace:
            mounts.join(allocation.namespace)
    except OSError as error:  # The preparer has died, which is no fault of the job's code.
        os.write(verdict, f"{allocation.node} has lost the job's sandbox: {error.strerror}".encode())
        os._exit(EXIT_NOT_LIMITED)
    try:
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
