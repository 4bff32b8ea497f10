"""The two processes that a node runs for a job between its attempts. Each keeps the agent's account.

A keeper's guard starts the keeper as the job's account, and again if it dies. A standby is the next attempt's
supervisor, started early, with processes below it that have the job's imports loaded.
"""

import contextlib
import os
import select
import signal
import socket
from dataclasses import replace
from pathlib import Path

import msgspec

from phalanx.job.warm import hosting
from phalanx_agent.supervisor import (
    accounts,
    cgroups,
    environment,
    launcher,
    limits,
    main,
    mounts,
    prctl,
    processes,
    records,
)
from phalanx_agent.supervisor.keeper.server import Keeper
from phalanx_agent.supervisor.prefork import DESCRIPTORS_MAX
from phalanx_agent.supervisor.runtime import Allocation
from phalanx_agent.supervisor.sandbox import making
from phalanx_agent.supervisor.sandbox.making import Sandbox
from phalanx_agent.supervisor.warmth import Warmth
from phalanx_proto.protocol import Launch

POLL_S = 1.0
SANDBOX_BYTES_MAX = 1 << 18


def keep(directory: Path, descriptor: int) -> None:
    os.setsid()
    path, orders = directory / f"{records.KEEPER}.json", socket.socket(fileno=descriptor)
    if (record := records.read(path, records.Companion)) is None:
        return
    pid = 0
    while True:
        if not pid or os.waitpid(pid, os.WNOHANG)[0]:
            pid = processes.fork(_be_keeper, record, os.getpid(), keep=[])
        if select.select([orders], [], [], POLL_S)[0] or not path.exists():
            _end(record.task)
            return


def stand_by(directory: Path, descriptor: int) -> None:
    path, orders = directory / f"{records.STANDBY}.json", socket.socket(fileno=descriptor)
    if (record := records.read(path, records.Companion)) is None:
        return
    helpers, runtime = main.prepare()
    own, name = processes.children(os.getpid()), f"phalanx-warm-{os.urandom(12).hex()}"
    lifeline, _held_until_exit = os.pipe()
    news, its_end = socket.socketpair(type=socket.SOCK_DGRAM)
    ends = lifeline, its_end.fileno()
    host = processes.fork(_be_host, record.task, name, *ends, os.getpid(), keep=ends)
    while not select.select([orders], [], [], POLL_S)[0] and path.exists():
        continue
    with contextlib.suppress(BlockingIOError), orders:
        message, listeners, _, _ = socket.recv_fds(orders, 4096, 1)
        if listeners:
            orders.close()
            processes.send([host], signal.SIGKILL)
            os.waitpid(host, 0)
            parents = [pid for pid in processes.children(os.getpid()) if pid not in own]
            task_directory = Path(os.fsdecode(message))
            warmth = _warmth(
                record.task, task_directory, Warmth(name, parents, cgroups=tuple(record.task.cgroups)), news
            )
            main.supervise(helpers, runtime, task_directory, listeners[0], warmth)
    _end(record.task)


def _warmth(expected: records.Task, task_directory: Path, warmth: Warmth, news: socket.socket) -> Warmth:
    """Keep the parents and their sandbox if they were made for just what the task has been given."""
    task = records.read(task_directory / records.TASK, records.Task)
    why_cold = "its node was still getting ready for it"
    if task and select.select([news], [], [], 0)[0]:
        message, descriptors, _, _ = socket.recv_fds(news, SANDBOX_BYTES_MAX, DESCRIPTORS_MAX)
        if _surroundings(task) == _surroundings(expected):
            sandbox = msgspec.json.decode(message, type=Sandbox)
            sandbox.descriptors = descriptors
            return replace(warmth, sandbox=sandbox)
        why_cold = "it has other devices, CPUs or memory than its warm parent"
        for each in descriptors:
            os.close(each)
    processes.send(processes.with_descendants(warmth.parents), signal.SIGKILL)
    return Warmth(why_cold=why_cold)


def _surroundings(task: records.Task) -> tuple[object, ...]:
    launch = _launch(task)
    return sorted(launch.devices), launch.cpus, launch.memory_bytes, launch.container, task.scratch.covers


def _be_keeper(record: records.Companion, parent: int) -> None:
    launch = _launch(record.task)
    name = environment.keeper_name(record.task, launch)
    keeper = Keeper(
        record.task.node, record.task.address, record.domain, record.identity, launch.memory_bytes
    )
    _enter(record.task, accounts.find(launch.unix_user, record.task.accounts, record.task.node), parent)
    keeper.serve(name)


def _be_host(task: records.Task, name: str, lifeline: int, news: int, parent: int) -> None:
    prctl.die_with(parent)
    launch = _launch(task)
    account = accounts.find(launch.unix_user, task.accounts, task.node)
    sandbox = making.make(task, launch, account, on_pull=lambda: None, wants_namespace=True)
    with socket.socket(fileno=news) as standby:
        socket.send_fds(standby, [msgspec.json.encode(sandbox)], sandbox.descriptors)
    if sandbox.for_ranks is not None:
        mounts.enter(sandbox.for_ranks)
        if launch.addresses:
            mounts.take_host_name(task.node, "/etc/hosts")
    _enter(task, account, parent)
    os.dup2(lifeline, 0)
    os.umask(launch.umask)
    launch = environment.in_container(launch, sandbox.env) if launch.container else launch
    hosting.serve(
        Path(launch.checkpoint_dir), name, environment.for_rank(task, launch, account, Path(), 0, "")
    )


def _enter(task: records.Task, account: accounts.Account | None, parent: int) -> None:
    """Put this process under the job's limits and account. It is the first to go if memory runs out."""
    allocation = Allocation(task.node, None, {}, tuple(task.cgroups), task.limiting_cgroups)
    if limits.impose(task, _launch(task)) or launcher.join_cgroups(allocation):
        os._exit(1)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    launcher.raise_limits()
    accounts.become(account, parent)


def _launch(task: records.Task) -> Launch:
    assert task.assignment.launch is not None
    return task.assignment.launch


def _end(task: records.Task) -> None:
    while tree := processes.with_descendants(processes.children(os.getpid())):
        processes.send(tree, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            os.wait()
    for cgroup in task.cgroups:
        cgroups.remove(cgroup)
