"""Carrying out the reconciler's effects with real supervisors, and passing their statuses back."""

import asyncio
import contextlib
import itertools
import os
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import structlog

from phalanx_agent import ports
from phalanx_agent.node import Node
from phalanx_agent.reconciler import Observed
from phalanx_agent.supervisor import hooks, orphans, records
from phalanx_agent.supervisor.lines import Lines
from phalanx_agent.tasks import planning
from phalanx_agent.tasks.companions import Companions
from phalanx_agent.tasks.forks import Forks
from phalanx_agent.telemetry.hardware import UnusableDevicesError
from phalanx_proto.protocol import (
    Assignment,
    Cause,
    Companion,
    Intent,
    Launch,
    TaskId,
    TaskResult,
    TaskStatus,
)

_decode_status = msgspec.json.Decoder(records.Status).decode

log = structlog.get_logger()


class Runner:
    def __init__(
        self,
        node: Node,
        forks: Forks,
        group: asyncio.TaskGroup,
        on_status: Callable[[TaskStatus, float], None],
    ) -> None:
        self._node = node
        self._forks = forks
        self._companions = Companions(node, forks)
        self._group = group
        self._on_status = on_status
        self._connections: dict[TaskId, socket.socket] = {}
        self._instructions: dict[TaskId, Assignment] = {}
        self._cpus: dict[TaskId, tuple[int, ...]] = {}  # Each live task is pinned to these.

    def adopt(self) -> list[Observed]:
        """The tasks that an earlier agent left, whether they still run or not."""
        adopted = []
        for path in sorted(self._node.tasks_dir.glob(f"*/{records.TASK}")):
            task = records.read(path, records.Task)
            if task is None or task.assignment.launch is None:
                path.unlink()
                continue
            task_id, same_boot = task.assignment.id, task.boot_id == self._node.boot_id
            supervised = same_boot and self._connect(task_id)
            stored = records.read(path.with_name(records.STATUS), records.Status)
            if same_boot and not supervised and not stored:  # It never began, so it still can.
                path.unlink()
                continue
            status = stored.task if stored else TaskStatus(task_id)
            if not (same_boot or status.ended):
                status = _ended(status, Cause.NODE_LOST, f"{self._node.name} rebooted")
                self._store(status)
            at = stored.at if stored and same_boot else time.monotonic()
            adopted.append(Observed(status, at, task.assignment.launch.devices))
            if not status.ended:
                self._cpus[task_id] = task.confinement.cpus
                self._group.create_task(self._follow(task, status))
            elif supervised:
                self._connections.pop(task_id).close()
            log.info("task-adopted", job=task_id.job_id, attempt=task_id.attempt, ended=status.ended)
        return adopted

    def start(self, assignment: Assignment, cluster_id: str) -> None:
        task_id, name = assignment.id, self._node.name
        if stored := records.read(self._node.task_dir(task_id) / records.STATUS, records.Status):
            status = stored.task  # Only a scheduler restored from a backup asks for a task twice.
        elif assignment.launch is None:
            status = TaskStatus(task_id)
        else:
            try:
                self._spawn(assignment, assignment.launch, cluster_id)
                return
            except (OSError, UnusableDevicesError) as error:
                log.warning("launch-refused", job=task_id.job_id, attempt=task_id.attempt, error=str(error))
                status = _ended(
                    TaskStatus(task_id), Cause.LAUNCH_REFUSED, f"{name} could not start it: {error}"
                )
        if assignment.intent is not Intent.RUN and not status.result:
            status = replace(status, result=TaskResult(Cause.INTERRUPTED, told_to_stop=True))
        status = _ended(status, Cause.SUPERVISOR_LOST, f"{name} has no record of it")
        asyncio.get_running_loop().call_soon(self._on_status, status, time.monotonic())

    def instruct(self, assignment: Assignment) -> None:
        self._instructions[assignment.id] = assignment
        if connection := self._connections.get(assignment.id):
            with contextlib.suppress(OSError):  # Then the connection is over, and `_follow` sees to that.
                connection.sendall(records.line(assignment))

    def forget(self, task_id: TaskId, *, was_given_up: bool) -> None:
        self._instructions.pop(task_id, None)
        task = self._node.task_dir(task_id) / records.TASK
        with contextlib.suppress(OSError):
            if was_given_up:
                os.truncate(task, 0)  # It holds the job's environment.
                task.rename(task.with_name(records.GIVEN_UP))
            else:
                task.unlink()

    def accompany(self, wanted: Sequence[Companion], cluster_id: str) -> None:
        """Start and end keepers and standbys, so that the node has just these."""
        self._companions.keep_only(wanted)
        for each in wanted:
            try:
                self._companions.ensure(each, partial(self._record, cluster_id=cluster_id))
            except (OSError, UnusableDevicesError) as error:  # The job then restarts cold, from disk.
                log.warning("companion-not-started", job=each.job_id, error=str(error))

    def _record(self, assignment: Assignment, name: str, cluster_id: str) -> records.Task:
        others = (cpus for task_id, cpus in self._cpus.items() if task_id.job_id != assignment.id.job_id)
        return planning.record(self._node, assignment, cluster_id, name, itertools.chain(*others))

    def _spawn(self, assignment: Assignment, launch: Launch, cluster_id: str) -> None:
        directory = self._node.task_dir(assignment.id)
        if launch.node_rank == 0:
            ports.check_free(launch.master_port, launch.master_port + 1)
        task = self._record(assignment, str(assignment.id), cluster_id)
        self._companions.give_way(assignment.id.job_id, launch.devices)
        directory.mkdir(mode=0o700, exist_ok=True)
        records.write(directory / records.TASK, task)
        for leftover in (records.SOCKET, records.VISITS, records.REPORTS, records.USES, records.WRITES):
            (directory / leftover).unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener, records.socket_address(directory) as address:
            listener.bind(address)
            listener.listen()
            if not self._companions.give_to_standby(assignment.id.job_id, directory, listener):
                self._forks.start(directory, listener, account=launch.unix_user)
        self._connect(assignment.id)
        log.info(
            "task-started", job=assignment.id.job_id, attempt=assignment.id.attempt, devices=launch.devices
        )
        self._cpus[assignment.id] = task.confinement.cpus
        self._group.create_task(self._follow(task, None))

    def _connect(self, task_id: TaskId) -> bool:
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        try:
            with records.socket_address(self._node.task_dir(task_id)) as address:
                connection.connect(address)
        except OSError:
            connection.close()
            return False
        self._connections[task_id] = connection
        if instruction := self._instructions.get(task_id):
            self.instruct(instruction)
        return True

    async def _follow(self, task: records.Task, status: TaskStatus | None) -> None:
        task_id, loop = task.assignment.id, asyncio.get_running_loop()
        # A supervisor hangs up on an agent that stalls, so only a refused connection means that it is gone.
        while task_id in self._connections or self._connect(task_id):
            lines = Lines(1 << 20)
            try:
                while data := await loop.sock_recv(self._connections[task_id], 1 << 16):
                    for heard in map(_decode_status, lines.feed(data)):
                        status = heard.task
                        self._report(status, heard.at)
                        if status.ended:
                            return
            except ConnectionError:
                pass
            finally:
                self._connections.pop(task_id).close()
        await self._clean_up(task, status)

    async def _clean_up(self, task: records.Task, heard: TaskStatus | None) -> None:
        task_id, name = task.assignment.id, self._node.name
        directory = self._node.task_dir(task_id)
        stored = records.read(directory / records.STATUS, records.Status)
        if stored and stored.task.ended:
            self._report(stored.task, stored.at)
            return
        if last := (stored.task if stored and stored.task.result else heard or (stored and stored.task)):
            status = _ended(last, Cause.SUPERVISOR_LOST, f"its supervisor on {name} died")
        else:
            status = _ended(TaskStatus(task_id), Cause.LAUNCH_REFUSED, f"{name} could not start a supervisor")
        self._report(replace(status, ended=False), time.monotonic())
        while await asyncio.to_thread(orphans.kill, directory, task, stored.outputs if stored else ()):
            await asyncio.sleep(0.05)
        problem = await asyncio.to_thread(hooks.epilog, task, directory)
        status = replace(status, node_problem=status.node_problem or problem)
        self._store(status)
        self._report(status, time.monotonic())

    def _report(self, status: TaskStatus, at: float) -> None:
        if status.ended:
            self._cpus.pop(status.id, None)
        self._on_status(status, at)
        if status.ended and (result := status.result):
            cause = "stopped" if result.told_to_stop else result.cause
            log.info(
                "task-ended",
                job=status.id.job_id,
                attempt=status.id.attempt,
                cause=cause,
                status=result.exit_code,
            )

    def _store(self, status: TaskStatus) -> None:
        path: Path = self._node.task_dir(status.id) / records.STATUS
        with contextlib.suppress(OSError):
            records.write(path, records.Status(status, time.monotonic()))


def _ended(status: TaskStatus, cause: Cause, detail: str) -> TaskStatus:
    """A result that the supervisor had already reached stands."""
    return replace(status, result=status.result or TaskResult(cause, detail), ended=True)
