"""The supervisor's child that does what needs root and may hang, before a task's ranks start.

It runs the prolog, looks up the account, and makes the sandbox. It then stays in the sandbox, holds its
descriptors and covers edited code until the task has ended, and is the one to wait while the kernel takes it
apart.
"""

import contextlib
import os
import select
import socket
from functools import partial
from pathlib import Path

import msgspec

from phalanx_agent.supervisor import accounts, hooks, mounts, privileged, records
from phalanx_agent.supervisor.code.own_writes import OwnWrites
from phalanx_agent.supervisor.holding import StopError
from phalanx_agent.supervisor.sandbox import making
from phalanx_agent.supervisor.sandbox.making import Sandbox
from phalanx_agent.supervisor.storage_worker import Stop, failure
from phalanx_proto.protocol import Cause, Launch


class PrologFailed(msgspec.Struct, tag=True):
    problem: str


class Pulling(msgspec.Struct, tag=True):
    """The preparer has begun to pull the image, and has it once it sends `Prepared`."""


class Prepared(msgspec.Struct, tag=True):
    """The numbers of descriptors here are the preparer's.

    If the job's code is kept or it may have containers, the storage worker's socket for `privileged` and a
    copy of `own_writes` come with it.
    """

    account: accounts.Account | None
    sandbox: Sandbox
    own_writes: int | None


Message = PrologFailed | Pulling | Prepared | Stop


def serve(
    task: records.Task, launch: Launch, directory: Path, sandbox: Sandbox | None, descriptor: int, *held: int
) -> bool:
    """Runs until the supervisor hangs up, and says whether this process is as it was before.

    A standby may have made the `sandbox` already, and `held` are then its descriptors.
    """
    with socket.socket(fileno=descriptor) as supervisor, mounts.closing(mounts.own_namespace()) as home:
        try:
            prepared = _prepare(task, launch, directory, sandbox, list(held), supervisor)
        except Exception as error:
            supervisor.sendall(records.line(failure(error, f"its preparer on {task.node}")))
            supervisor.recv(1)  # Or the news of its exit might overtake the reason.
            return False
        own_writes = [prepared.own_writes] if prepared.own_writes else []
        with contextlib.suppress(ConnectionError):
            _stand_by(supervisor, prepared, own_writes, launch.has_code or bool(task.containers))
        if prepared.sandbox.descriptors:
            mounts.enter(home)
        for each in (*own_writes, *prepared.sandbox.descriptors):
            os.close(each)
    return not launch.container  # Making one changes much of a process.


def _stand_by(supervisor: socket.socket, prepared: Prepared, own_writes: list[int], is_asked: bool) -> None:
    namespace = prepared.sandbox.for_ranks
    if namespace is None or not is_asked:
        supervisor.sendall(records.line(prepared))
    else:
        worker, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with worker:
            with theirs:
                socket.send_fds(supervisor, [b" "], [theirs.fileno(), *own_writes])
            supervisor.sendall(records.line(prepared))
            while supervisor not in select.select([supervisor, worker], [], [])[0]:
                if not privileged.serve(worker, namespace, prepared.account):
                    break
    supervisor.recv(1)


def _prepare(
    task: records.Task,
    launch: Launch,
    directory: Path,
    sandbox: Sandbox | None,
    held: list[int],
    supervisor: socket.socket,
) -> Prepared:
    if problem := hooks.prolog(task, directory):
        supervisor.sendall(records.line(PrologFailed(problem)))
        raise StopError(Cause.LAUNCH_REFUSED, f"the prolog failed on {task.node}")
    account = accounts.find(launch.unix_user, task.accounts, task.node)
    if sandbox is None:
        on_pull = partial(supervisor.sendall, records.line(Pulling()))
        sandbox = making.make(task, launch, account, on_pull, wants_namespace=launch.has_code)
    elif held:
        sandbox.descriptors = held
        mounts.enter(held[0])
    return Prepared(
        account, sandbox, _watch_own_writes(sandbox, launch, account) if launch.has_code else None
    )


def _watch_own_writes(sandbox: Sandbox, launch: Launch, account: accounts.Account | None) -> int | None:
    if sandbox.for_ranks is None:
        return None
    with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
        own_writes = OwnWrites()
        on_failure.callback(os.close, own_writes.descriptor)
        extra = launch.container.mounts if launch.container else ()
        own_writes.watch(sandbox.for_ranks, launch.workdir, extra, account)
        on_failure.pop_all()
        return own_writes.descriptor
    return None
