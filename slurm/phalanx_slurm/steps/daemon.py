"""The step daemon, which is the one rank on each node of a batch job. It starts the tasks of each step there.

The first node's also runs the batch script, and exits with its status. The others exit when it does.
"""

import contextlib
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

from phalanx_slurm import patterns, pythonpath
from phalanx_slurm.main import IN_CONTAINER, MPI_RANK
from phalanx_slurm.steps import job as jobs
from phalanx_slurm.steps import task as tasks
from phalanx_slurm.steps import wire
from phalanx_slurm.steps.hub import Hub
from phalanx_slurm.steps.job import Job
from phalanx_slurm.steps.script import Script
from phalanx_slurm.steps.task import Sink, Task
from phalanx_slurm.steps.wire import Wire

CLAIM_S = 60.0  # An interactive allocation ends if its owner has not come by then.
_OF_THE_NODE = ("PHALANX_", "CUDA_DEVICE_ORDER", "NEURON_RT_VISIBLE", "TPU_", "HIP_VISIBLE")


def main(arguments: list[str]) -> NoReturn:
    os._exit(Daemon(Job()).run(arguments))


class Daemon:
    def __init__(self, job: Job) -> None:
        self._job, self._variables = job, jobs.batch_variables(job)
        self._listener = wire.listen(job.address, 0 if job.node_rank else job.hub_port)
        self._port = self._listener.getsockname()[1]
        self._hub = Hub(job, self._port)  # Only the first node's is used.
        self._steps: dict[int, list[Task]] = {}
        self._script: Script | None = None
        self._is_terminating = False
        self._is_claimed, self._is_released, self._status = threading.Event(), threading.Event(), 0

    def run(self, command: list[str]) -> int:
        signal.signal(signal.SIGTERM, self._terminate)
        threading.Thread(target=self._accept, daemon=True).start()
        if self._job.node_rank:
            self._follow_hub()
        else:
            self._hub.wait_for_nodes()
            self._status = (
                self._run_script(command) if "interactive" not in self._job.options else self._hold()
            )
        if self._is_terminating:  # The tasks may be saving. The supervisor decides for how long they may.
            for task in [task for step in list(self._steps.values()) for task in step]:
                task.has_ended.wait()
        return self._status

    def _run_script(self, command: list[str]) -> int:
        try:
            self._script = Script(self._job, command, os.environ | self._variables, self._signal)
        except OSError as error:
            print(f"phalanx: error: {error.filename}: {error.strerror}", file=sys.stderr, flush=True)
            return 1
        return self._script.wait()

    def _hold(self) -> int:
        """An interactive job has no script, and lasts as long as the session that claims it."""
        if self._is_claimed.wait(CLAIM_S):
            self._is_released.wait()
        return self._status

    def _follow_hub(self) -> None:
        job = self._job
        link = wire.dial(job.hub_address, job.hub_port, job.secret, waits=True)
        link.tell(verb="join", node=job.node, address=job.address, port=self._port)
        with contextlib.suppress(ConnectionError):
            while message := link.hear():
                self._signal_tasks(message["signal"], message["step"])

    def _terminate(self, *_: object) -> None:
        self._is_terminating = True
        if not (self._script or self._steps):
            os._exit(128 + signal.SIGTERM)
        self._signal_tasks(signal.SIGTERM, None)
        if self._script:
            self._script.signal(signal.SIGTERM, with_children=True)
        self._is_released.set()

    def _signal(self, number: int, *, to_steps: bool, to_script: bool, step: int | None = None) -> None:
        if to_steps:
            self._hub.tell_daemons(signal=number, step=step)
            self._signal_tasks(number, step)
        if to_script and self._script:
            self._script.signal(number, with_children=to_steps)

    def _signal_tasks(self, number: int, only_step: int | None) -> None:
        for step, its_tasks in list(self._steps.items()):
            for task in its_tasks if only_step in (None, step) else ():
                task.signal(number)

    def _accept(self) -> None:
        while True:
            with contextlib.suppress(OSError, RuntimeError):
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with contextlib.ExitStack() as closing, contextlib.suppress(OSError):
            closing.enter_context(connection)
            link = wire.authenticated(connection, self._job.secret, is_caller=False)
            message = link.hear()
            match message.pop("verb"):
                case "join":
                    self._hub.join(link, message)
                    closing.pop_all()
                case "place":
                    self._hub.wait_for_nodes()
                    poller = select.poll()
                    poller.register(connection, select.POLLIN)
                    self._hub.hold_step(link, message, has_gone=lambda: bool(poller.poll(0)))
                case "run":
                    self._run_tasks(link, message)
                case "signal":
                    self._signal(message.pop("number"), **message)
                    link.tell()
                case "claim":
                    self._serve_owner(link)

    def _serve_owner(self, link: Wire) -> None:
        self._is_claimed.set()
        try:
            while "status" not in (message := link.hear()):
                link.tell(idle_s=self._hub.idle_s())
            self._status = message["status"]
        finally:
            self._is_released.set()

    def _run_tasks(self, link: Wire, step: Mapping[str, Any]) -> None:
        started = self._steps[step["id"]] = list[Task]()
        try:
            for local, number in enumerate(step["numbers"]):
                try:
                    started.append(self._start(link, step, local, number))
                except OSError as error:  # Slurm exits with the error's number.
                    tasks.refuse(link, number, error, status=error.errno)
            tasks.serve(link, started)
        finally:
            for task in started:
                if self._is_terminating:
                    task.has_ended.wait()
                task.signal(signal.SIGKILL)
            del self._steps[step["id"]]

    def _start(self, link: Wire, step: Mapping[str, Any], local: int, number: int) -> Task:
        gpus, per_task = step["gpus"], step["gpus_per_task"]
        env = {name: value for name, value in step["env"].items() if not name.startswith("PHALANX_")}
        env |= {name: value for name, value in os.environ.items() if name.startswith(_OF_THE_NODE)}
        env |= jobs.device_variables(gpus[local * per_task :][:per_task] if per_task else gpus)
        env |= step["variables"] | {"SLURM_PROCID": str(number), "SLURM_LOCALID": str(local)}
        env["SLURMD_NODENAME"] = self._job.node
        callers = step["env"].get("PHALANX_TMPDIR")
        if env.get("TMPDIR", callers) == callers and "TMPDIR" in os.environ:  # Each node has its own.
            env["TMPDIR"] = os.environ["TMPDIR"]
        # Scripts often replace PYTHONPATH, which would cost them the adapters.
        if (adapters := self._job.adapters) and adapters not in env.get("PYTHONPATH", ""):
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [adapters, env.get("PYTHONPATH")]))
        if gpus:
            env |= {
                "SLURM_STEP_GPUS": jobs.device_numbers(gpus),
                "SLURM_GPUS_ON_NODE": str(per_task or len(gpus)),
            }
        sinks = []
        for kind, pattern in ((wire.STDOUT, step["output"]), (wire.STDERR, step["error"])):
            sink = tasks.sending(link, kind, number)
            if pattern:
                path = os.path.join(step["workdir"], patterns.expand(pattern, env))
                is_first = (kind == wire.STDOUT or pattern != step["output"]) and (
                    "%t" in pattern or not local
                )
                sink = partial(_write, patterns.open_output(path, appends=step["appends"] or not is_first))
            label = f"{number:>{step['label_width']}}: ".encode() if step["label_width"] else b""
            sinks.append(_by_lines(sink, label) if label or step["by_lines"] else sink)
        size = bytes.fromhex(step["terminal"]) if step["terminal"] and number == 0 else None
        ours = os.path.dirname(sys.argv[0])  # The step's own PATH may not have these programs.
        command = [
            os.path.join(ours, each) if each in (MPI_RANK, IN_CONTAINER) else each for each in step["command"]
        ]
        task = Task(
            link,
            number,
            list(pythonpath.mend_command(command, adapters)) if adapters else command,
            env,
            step["workdir"],
            (sinks[0], sinks[1]),
            terminal_size=size,
            umask=step["umask"],
        )
        if number not in step["readers"]:
            task.take_input(b"")
        return task


def _write(descriptor: int, data: bytes) -> None:
    with contextlib.suppress(OSError):  # A full disk costs the output, and not the job.
        if data:
            wire.write_all(descriptor, data)
        else:
            os.close(descriptor)


def _by_lines(sink: Sink, label: bytes) -> Sink:
    """Pass on whole lines, so that those of different tasks never mix."""
    pending = bytearray()

    def take(data: bytes) -> None:
        pending.extend(data)
        end = max(pending.rfind(b"\n"), -1 if label else pending.rfind(b"\r")) + 1
        if not data or len(pending) >= wire.CHUNK_BYTES:
            end = len(pending)
        if end:
            lines = bytes(pending[:end])
            del pending[:end]
            if label:
                lines = b"".join(label + line + b"\n" for line in lines.removesuffix(b"\n").split(b"\n"))
            sink(lines)
        if not data:
            sink(b"")

    return take
