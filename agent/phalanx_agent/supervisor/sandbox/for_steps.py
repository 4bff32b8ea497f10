"""Makes containers for a batch job's steps, as `srun --container-image` asks.

A step's tasks are started by the job's own processes, which have no right to enter a mount namespace. So each
container is handed over inside a user namespace that belongs to the job's account, and maps only that
account. `phalanx_slurm.steps.entering` is the other end.
"""

import contextlib
import os
import signal
import socket
from pathlib import Path
from typing import NamedTuple

import msgspec

from phalanx_agent.supervisor import mounts, prctl, processes, records
from phalanx_agent.supervisor.accounts import Account
from phalanx_agent.supervisor.code.own_writes import OwnWrites
from phalanx_agent.supervisor.holding import StopError
from phalanx_agent.supervisor.sandbox import container
from phalanx_common import images
from phalanx_proto.protocol import Container, Launch

CONTAINERS_MAX = 32
REQUEST_BYTES_MAX = 1 << 18

_Answer = tuple[dict[str, object], list[int]]


class Holder(NamedTuple):
    """This is the task's preparer, with two of its descriptors."""

    pid: int
    namespace: int
    own_writes: int | None


def serve(
    task: records.Task,
    launch: Launch,
    account: Account | None,
    holder: Holder | None,
    parent: int,
    descriptor: int,
) -> None:
    prctl.die_with(parent)
    prctl.become_subreaper()  # Otherwise what runc leaves behind would pass for the job's.
    if holder:
        mounts.join(f"/proc/{holder.pid}/fd/{holder.namespace}")
    listener, made = socket.socket(fileno=descriptor), dict[Container, _Answer]()
    listener.setblocking(True)
    while True:
        with contextlib.suppress(OSError, msgspec.DecodeError), listener.accept()[0] as link:
            wanted = msgspec.json.decode(link.recv(REQUEST_BYTES_MAX), type=Container)
            if not (answer := made.get(wanted)):
                answer = _make(wanted, task, launch, account, len(made))
                if answer[1] and holder:
                    _watch_writes(holder, answer[1][-1], wanted, launch, account)
                    made[wanted] = made[Container(wanted.image, wanted.mounts, str(answer[0]["digest"]))] = (
                        answer
                    )
            socket.send_fds(link, [msgspec.json.encode(answer[0])], answer[1])


def _watch_writes(
    holder: Holder, namespace: int, wanted: Container, launch: Launch, account: Account | None
) -> None:
    """Otherwise what a step writes would be taken for its owner's edit, and undone at a restart."""
    if holder.own_writes is not None:
        with contextlib.suppress(OSError):
            own_writes = OwnWrites.of_process(holder.pid, holder.own_writes)
            with mounts.closing(own_writes.descriptor):
                own_writes.watch(namespace, launch.workdir, wanted.mounts, account)


def _make(
    wanted: Container, task: records.Task, launch: Launch, account: Account | None, count: int
) -> _Answer:
    is_digest = (
        not wanted.digest or wanted.digest.startswith("sha256:") or not images.image_problem(wanted.digest)
    )
    if images.image_problem(wanted.image) or images.mounts_problem(wanted.mounts) or not is_digest:
        return {"error": "its image or its mounts are not written as --container-image takes them"}, []
    if count >= 2 * CONTAINERS_MAX:
        return {"error": f"a job may use at most {CONTAINERS_MAX} different containers on a node"}, []
    try:
        made = container.make(wanted, task, launch, account, on_pull=lambda: None)
        namespaces = _hand_over(made.namespace, account) if account else [made.namespace]
    except StopError as stop:
        return {
            "error": stop.result.detail.replace("--image", "--container-image").replace(
                "--mount", "--container-mounts"
            )
        }, []
    except OSError as error:
        return {"error": f"{task.node} could not give the step its container: {error.strerror}"}, []
    assert task.containers is not None
    env = made.env | {"PATH": f"{task.containers.programs}{os.pathsep}{made.env['PATH']}"}
    return {"digest": made.image.digest, "env": env}, namespaces


def _hand_over(namespace: int, account: Account) -> list[int]:
    """Return a user namespace of the account's, and a copy of the mount namespace that belongs to it."""
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            end = theirs.fileno()
            pid = processes.fork(_become_owner, namespace, account, end, keep=[namespace, end])
        try:
            if not ours.recv(1):
                raise OSError(0, "it allows no user namespaces")
            for name, number in (("uid_map", account.uid), ("gid_map", account.gid)):
                Path(f"/proc/{pid}/{name}").write_text(f"{number} {number} 1")
            return [os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in ("user", "mnt")]
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _become_owner(namespace: int, account: Account, descriptor: int) -> None:
    mounts.enter(namespace)
    prctl.keep_capabilities()  # Many systems let only a privileged process make a user namespace.
    os.setegid(account.gid)
    os.seteuid(account.uid)
    mounts.unshare_for_own_account()
    os.write(descriptor, b"!")
    os.read(descriptor, 1)
