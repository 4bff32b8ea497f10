"""A task's ranks: what they start in, their output, and what the end of each means for the task."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from phalanx_agent.supervisor import environment, launcher, limits, records
from phalanx_agent.supervisor.accounts import Account
from phalanx_agent.supervisor.code import pauses
from phalanx_agent.supervisor.logs import Log
from phalanx_agent.supervisor.machine import Machine, RankExit
from phalanx_agent.supervisor.mailbox import Mailbox
from phalanx_agent.supervisor.mounts import Overlay
from phalanx_agent.supervisor.poller import READ_BYTES, Poller
from phalanx_agent.supervisor.ranks import Rank
from phalanx_agent.supervisor.runtime import Allocation, JobStep, Process, Runtime
from phalanx_agent.supervisor.visits import HOSTS
from phalanx_proto.protocol import Cause, Launch
from phalanx_slurm import pythonpath
from phalanx_slurm.main import DAEMON, MPI_RANK, SESSION
from phalanx_slurm.steps.job import FILE_NAME, FILE_VARIABLE

DRAIN_READS = 32  # This is more than a pipe holds. A child that a rank left behind could write for ever.


@dataclass(slots=True)
class Surroundings:
    """The supervisor fills these in as its helpers report, before any rank starts."""

    launch: Launch
    warm_name: str
    account: Account | None = None
    mailbox: Mailbox | None = None
    namespace: str = ""
    root: str = ""  # The task's scratch space can be seen below this path.
    overlays: tuple[Overlay, ...] = ()
    resume_from: str = ""


class RankGroup:
    def __init__(
        self,
        task: records.Task,
        around: Surroundings,
        machine: Machine,
        poller: Poller,
        runtime: Runtime,
        on_output: Callable[[int, bytes], None],
    ) -> None:
        self.ranks: list[Rank] = []
        self._task, self._around, self._machine = task, around, machine
        self._poller, self._runtime, self._on_output = poller, runtime, on_output

    def start(self, logs: Path, open_input: Callable[[], int]) -> None:
        """Raises OSError, and keeps the ranks that have started by then."""
        task, launch = self._task, self._around.launch
        starter = (
            [f"{task.programs}/{DAEMON if launch.batch else MPI_RANK}"] if launch.batch or launch.mpi else []
        )
        command: Iterable[str] = launch.command
        if launch.adapters and task.adapters:
            command = pythonpath.mend_command(launch.command, task.adapters)
        step = JobStep((*starter, *command), launch.workdir, launch.umask)
        for local_rank, number in enumerate(self._machine.ranks):
            inputs = [open_input()] if launch.takes_input and not number else []
            log = Log(logs, number, task.log_bytes)
            process = self._runtime.start(self._allocation(), step, self._environment(local_rank), inputs)
            for each in inputs:
                os.close(each)
            self.ranks.append(rank := Rank(number, *process, log))
            self._poller.watch(rank.launch, partial(self._read_launch, rank))
            self._poller.watch(rank.output, partial(self._read_output, rank))

    def start_session(self, programs: str, inputs: Sequence[int]) -> Process:
        launch, mailbox = self._around.launch, self._around.mailbox
        assert mailbox is not None
        env = self._environment(0) | {
            FILE_VARIABLE: str(mailbox.directory / FILE_NAME),
            environment.IN_SESSION: "1",
        }
        program = f"{self._task.programs or programs}/{SESSION}"
        step = JobStep((program,), launch.workdir, launch.umask, is_session=True)
        return self._runtime.start(self._allocation(), step, env, inputs)

    def remark(self, text: str) -> None:
        for rank in self.ranks[:1]:
            rank.log.write(f"phalanx: {text}\n".encode(errors="replace"))

    def drain(self, rank: Rank) -> None:
        if rank.launch in self._poller:
            self._read_launch(rank)
        for _ in range(DRAIN_READS):
            if not (rank.output in self._poller and self._read_output(rank)):
                return

    def on_exit(self, rank: Rank, status: int, now: float) -> None:
        """The rank's output and reports must have been read."""
        machine, around = self._machine, self._around
        rank.exit_code = status if status >= 0 else 128 - status
        if machine.is_live:  # Even after a success, a script may have gone on without its killed trainer.
            self.check_memory(rank, now)
        if status and machine.is_live and (limit := limits.were_reached(self._task, around.root)):
            rank.log.write(f"phalanx: {limit}\n".encode())
        exit = RankExit(rank.number, rank.exit_code, how_it_ended(status), rank.log.last_lines())
        if status and machine.is_live:
            self._pause_if_obstructed(exit.last_lines.encode(), now, has_failed=True)
        if not rank.launch_error:
            machine.on_rank_exit(exit, now)
        elif status == launcher.EXIT_NOT_LIMITED:
            machine.conclude(Cause.LAUNCH_REFUSED, rank.launch_error, now)
        elif status == launcher.EXIT_NOT_OVERLAID:
            self._pause(around.overlays, rank.launch_error, now)
        else:
            machine.conclude(Cause.LAUNCH_FAILED, rank.launch_error, now, exit)

    def check_memory(self, rank: Rank, now: float) -> None:
        if not self._machine.has_result and (detail := limits.out_of_memory(self._task, self._around.launch)):
            exit = RankExit(rank.number, rank.exit_code or 0, "", rank.log.last_lines())
            self._machine.conclude(Cause.OUT_OF_MEMORY, detail, now, exit)

    def on_filling_disk(self, problem: str) -> None:
        if self._machine.is_live:
            self.remark(f"the job {problem}")
            exit = RankExit(self.ranks[0].number, 128 + signal.SIGKILL, "", self.ranks[0].log.last_lines())
            self._machine.conclude(Cause.RANK_FAILED, f"it {problem}", time.monotonic(), exit)

    def _pause_if_obstructed(self, output: bytes, now: float, *, has_failed: bool) -> None:
        if overlays := pauses.not_replaced(output, self._around.overlays, has_failed=has_failed):
            self._pause(overlays, "the job cannot replace a file without undoing that", now)

    def _pause(self, overlays: Sequence[Overlay], problem: str, now: float) -> None:
        names = [os.path.relpath(os.fsdecode(each.target), self._around.launch.workdir) for each in overlays]
        problem = f"{pauses.listed(names)!a} changed, and {problem}"
        stop = pauses.as_it_differs(problem, self._task.assignment.id.job_id)
        self._machine.conclude(Cause.CODE_CHANGED, stop.result.detail, now)

    def _allocation(self) -> Allocation:
        task, around = self._task, self._around
        return Allocation(
            task.node,
            around.account,
            task.device_env,
            tuple(task.cgroups),
            task.limiting_cgroups,
            around.namespace,
            around.overlays,
            str(around.mailbox.directory / HOSTS) if around.mailbox and around.launch.addresses else "",
        )

    def _environment(self, local_rank: int) -> dict[str, str]:
        around = self._around
        assert around.mailbox is not None
        return environment.for_rank(
            self._task,
            around.launch,
            around.account,
            around.mailbox.directory,
            local_rank,
            around.resume_from,
            has_fence=self._machine.has_fence,
        ) | ({"PHALANX_WARM": around.warm_name} if around.warm_name else {})

    def _read_launch(self, rank: Rank) -> None:
        rank.launch_error = os.read(rank.launch, READ_BYTES).decode(errors="replace")
        self._poller.drop(rank.launch)
        if not rank.launch_error:
            self._machine.on_rank_launched(time.monotonic())

    def _read_output(self, rank: Rank) -> bool:
        try:
            data = os.read(rank.output, READ_BYTES)
        except BlockingIOError:
            return False
        if not data:
            self._poller.drop(rank.output)
            return False
        rank.log.write(data)
        self._on_output(rank.number, data)
        if self._around.overlays:  # A message may come in pieces, and the log's tail has them together.
            self._pause_if_obstructed(max(data, rank.log.tail, key=len), time.monotonic(), has_failed=False)
        return True


def how_it_ended(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(-status).name}"
    return f"was killed by signal {-status}"
