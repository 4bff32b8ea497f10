"""A supervisor's part in job steps and sessions, whose code is in `phalanx_slurm.steps`.

It describes the job to its own processes, starts a session for each visitor that the agent hands over, and
hands a batch job's calls to the agent and its requests for containers to a child. It reads nothing that any
of them sends.
"""

import contextlib
import math
import os
import signal
import socket
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import msgspec

from phalanx_agent.supervisor import processes, records
from phalanx_agent.supervisor.mailbox import Mailbox
from phalanx_agent.supervisor.poller import READ_BYTES, Poller
from phalanx_agent.supervisor.runtime import Process
from phalanx_agent.supervisor.sandbox import for_steps
from phalanx_common.inputs import hostlist
from phalanx_proto.protocol import Launch
from phalanx_slurm import pythonpath
from phalanx_slurm.steps.job import FILE_NAME, SCRIPT_NAME

SESSIONS_MAX = 256
INPUT_WAIT_S = 60.0
HOSTS = "hosts"


class Visit(msgspec.Struct):
    """The agent sends this with a visitor's connection."""

    programs: str
    is_input: bool


# It is given the program and its descriptors, and returns None if the task is not running.
StartSession = Callable[[str, Sequence[int]], Process | None]


class Visits:
    def __init__(
        self,
        directory: Path,
        task: records.Task,
        launch: Launch,
        poller: Poller,
        start: StartSession,
        remark: Callable[[str], None],
    ) -> None:
        self._directory, self._task, self._launch = directory, task, launch
        self._poller, self._start, self._remark = poller, start, remark
        self._mailbox: Mailbox | None = None
        self._input: int | None = None  # This end of the first rank's input waits for its visitor.
        self.input_due_at = math.inf
        self._sessions = 0
        self.holder: for_steps.Holder | None = None
        self.container_maker: int | None = None
        self._listeners: list[socket.socket] = []
        listener = self._listen(directory, records.VISITS, socket.SOCK_DGRAM)
        poller.watch(listener.fileno(), partial(self._admit, listener))

    def describe_job(self, mailbox: Mailbox) -> None:
        """Write the job's files, unless that has been done. Raises OSError."""
        if self._mailbox:
            return
        mailbox.write_privately(FILE_NAME, msgspec.json.encode(self._description(mailbox)))
        self._mailbox, launch = mailbox, self._launch
        if launch.addresses:
            names = zip(launch.addresses, hostlist.expand(launch.node_list), strict=True)
            ours = "".join(f"{address} {name}\n" for address, name in names)
            mailbox.write(HOSTS, f"{Path('/etc/hosts').read_text(errors='replace')}\n{ours}")
        if launch.batch:
            if script := launch.batch.script:
                mailbox.write_privately(
                    SCRIPT_NAME, pythonpath.mend_script(script) if self._task.adapters else script
                )
            listener = self._listen(mailbox.directory, records.CALLS, socket.SOCK_STREAM)
            listener.listen(socket.SOMAXCONN)
            mailbox.give(records.CALLS)
            self._poller.watch(listener.fileno(), partial(self._pass_on_call, listener))
            images = self._listen(mailbox.directory, records.IMAGES, socket.SOCK_SEQPACKET)
            images.listen(socket.SOMAXCONN)
            mailbox.give(records.IMAGES)
            self._poller.watch(images.fileno(), partial(self._start_container_maker, images, mailbox))

    def open_input(self, mailbox: Mailbox, now: float) -> int:
        """Return the end of a pipe that the first rank is to read."""
        reading, self._input = os.pipe()
        if account := mailbox.account:  # Otherwise the job could not open /dev/stdin.
            os.fchown(reading, account.uid, account.gid)
        self.input_due_at = now + INPUT_WAIT_S
        return reading

    def close_input(self) -> None:
        if self._input is not None:
            os.close(self._input)
        self._input, self.input_due_at = None, math.inf

    def close(self) -> None:
        """The job's processes must be gone."""
        processes.send(processes.with_descendants(filter(None, [self.container_maker])), signal.SIGKILL)
        if self._mailbox:
            for name in (FILE_NAME, SCRIPT_NAME):
                (self._mailbox.directory / name).unlink(missing_ok=True)

    def stop_listening(self) -> None:
        self.close_input()
        for each in self._listeners:
            each.close()

    def _listen(self, directory: Path, name: str, kind: socket.SocketKind) -> socket.socket:
        self._listeners.append(listener := records.listen(directory, name, kind))
        return listener

    def _description(self, mailbox: Mailbox) -> dict[str, object]:
        task, launch = self._task, self._launch
        return {
            "job_id": task.assignment.id.job_id,
            "restarts": launch.restarts,
            "name": launch.name,
            "node": task.node,
            "node_rank": launch.node_rank,
            "node_list": launch.node_list,
            "address": task.address,
            "hub_address": launch.master_address,
            "hub_port": launch.master_port + 1,
            "cpus": launch.cpus,
            "gpus": len(launch.devices),
            "memory_bytes": launch.memory_bytes,
            "secret": f"{launch.secret}.{task.assignment.id.attempt}",
            "scratch": task.scratch.tmpdir,
            "images": str(mailbox.directory / records.IMAGES),
            "adapters": task.adapters,
            "ends_at": task.assignment.ends_at,
            "shell_idle_s": launch.shell_idle_s,
            "is_batch": bool(launch.batch),
            "options": launch.batch.options if launch.batch else {},
        }

    def _admit(self, listener: socket.socket) -> None:
        note, connections, _, _ = socket.recv_fds(listener, READ_BYTES, 1)
        visit = msgspec.json.decode(note, type=Visit)
        pipes = [self._input] if visit.is_input and self._input is not None else []
        try:
            if self._sessions < SESSIONS_MAX and (
                session := self._start(visit.programs, connections + pipes)
            ):
                self._sessions += 1
                os.close(session.launch)
                self._poller.watch(session.output, partial(self._hear_session, session.output))
                if pipes:
                    self.close_input()
        except OSError as error:
            self._remark(f"a session could not be started: {error.strerror}")
        finally:
            for each in connections:
                os.close(each)

    def _hear_session(self, output: int) -> None:
        """A session prints only if it fails."""
        if data := os.read(output, READ_BYTES):
            self._remark(data.decode(errors="replace").strip())
        else:
            self._sessions -= 1
            self._poller.drop(output)
            os.close(output)

    def _start_container_maker(self, listener: socket.socket, mailbox: Mailbox) -> None:
        """It is started for the first step that wants a container, and serves the later ones too."""
        self._poller.drop(descriptor := listener.fileno())
        with listener, contextlib.suppress(OSError):
            arguments = (
                self._task,
                self._launch,
                mailbox.account,
                self.holder,
                os.getpid(),
                descriptor,
            )
            self.container_maker = processes.fork(for_steps.serve, *arguments, keep=[descriptor])

    def _pass_on_call(self, listener: socket.socket) -> None:
        # With no agent, the caller tries again.
        with (
            contextlib.suppress(OSError),
            listener.accept()[0] as call,
        ):
            records.hand_over(
                call, str(self._task.assignment.id).encode(), self._directory.parents[1], records.CALLS
            )
