"""Starting one rank without ever waiting for it: its program may be on a file system that hangs."""

import contextlib
import os
import resource
import signal
from dataclasses import dataclass

from phalanx_agent.supervisor import cgroups, processes
from phalanx_agent.supervisor.logs import Log
from phalanx_agent.supervisor.spares import Spare
from phalanx_proto.protocol import Launch

EXIT_NO_WORKDIR, EXIT_CANNOT_RUN, EXIT_NOT_FOUND = 125, 126, 127  # As env(1) has them.


@dataclass(slots=True)
class Rank:
    number: int
    pid: int
    log: Log
    output: int  # A pipe with both its streams.
    launch: int  # A pipe that closes once the program runs, or first says why it cannot.
    launched: bool = False
    launch_error: str = ""
    exit_code: int | None = None


def spare() -> Spare:
    return Spare(_become_rank)


def spawn(process: Spare, number: int, log: Log, launch: Launch, env: dict[str, str], cgroup: str) -> Rank:
    output, output_end = os.pipe()
    verdict, verdict_end = os.pipe()
    try:
        process.start(launch, env, cgroup, os.getpid(), descriptors=[output_end, verdict_end])
    finally:
        os.close(output_end)
        os.close(verdict_end)
    os.set_blocking(output, False)
    return Rank(number, process.pid, log, output, verdict)


def _become_rank(
    launch: Launch, env: dict[str, str], cgroup: str, parent: int, output: int, verdict: int
) -> None:
    processes.die_with(parent)
    os.setsid()
    cgroups.join(cgroup)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.umask(launch.umask)
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)  # Python or nohup ignored them, and exec would pass that on.
    _raise_limits()

    program, node = launch.command[0], env["PHALANX_NODE"]
    try:
        os.chdir(launch.workdir)
    except OSError as error:
        problem = f"cannot enter {launch.workdir} on {node}: {error.strerror}; check --workdir"
        code = EXIT_NO_WORKDIR
    else:
        try:
            os.execvpe(program, launch.command, env)
        except FileNotFoundError:
            where = f"from {launch.workdir}" if "/" in program else "on the job's PATH"
            problem = (
                f"{program!r} (or its #! interpreter) was not found {where} on {node}; check the command"
            )
            code = EXIT_NOT_FOUND
        except OSError as error:
            problem = f"cannot run {program!r} on {node}: {error.strerror}; check its mode and its #! line"
            code = EXIT_CANNOT_RUN
    os.write(verdict, problem.encode(errors="replace")[:4000])
    os._exit(code)


def _raise_limits() -> None:
    """RDMA needs to lock memory, and data loaders need files."""
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    for limit in (resource.RLIMIT_MEMLOCK, resource.RLIMIT_NOFILE):
        hard = resource.getrlimit(limit)[1]
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(limit, (hard, hard))
