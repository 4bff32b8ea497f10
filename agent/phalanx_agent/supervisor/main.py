"""The supervisor's process. It tells `machine.py` what happens to one task, and carries out its effects.

It is one loop that never blocks, with or without an agent to talk to. It keeps the agent's account, so all
that touches the job's paths, memory or pattern is left to its children. After a task that ended tidily it
takes another of the same account's.
"""

import contextlib
import math
import os
import signal
import socket
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from phalanx_agent.supervisor import (
    cgroups,
    cleanup,
    environment,
    hooks,
    limits,
    prctl,
    preparer,
    processes,
    procfs,
    records,
    storage_worker,
)
from phalanx_agent.supervisor.agent_connection import AgentConnection
from phalanx_agent.supervisor.checkpoint_activity import OpenFiles
from phalanx_agent.supervisor.disk_guard import DiskGuard
from phalanx_agent.supervisor.helpers import Helpers
from phalanx_agent.supervisor.idle_detector import IdleDetector
from phalanx_agent.supervisor.machine import Do, Effect, Machine, Permit, Phase, Remark
from phalanx_agent.supervisor.mailbox import Mailbox
from phalanx_agent.supervisor.matcher import Matcher
from phalanx_agent.supervisor.pace import Source
from phalanx_agent.supervisor.poller import READ_BYTES, Poller
from phalanx_agent.supervisor.rank_group import RankGroup, Surroundings, how_it_ended
from phalanx_agent.supervisor.ranks import HostRuntime
from phalanx_agent.supervisor.runtime import Process, Runtime
from phalanx_agent.supervisor.sandbox import scratch
from phalanx_agent.supervisor.sandbox.for_steps import Holder
from phalanx_agent.supervisor.sigterm import Sigterm
from phalanx_agent.supervisor.stack_dump import StackDump
from phalanx_agent.supervisor.visits import Visits
from phalanx_agent.supervisor.warmth import Warmth
from phalanx_proto.protocol import Assignment, Cause, Code
from phalanx_proto.records import changed

WAIT_MAX_S = 60.0
# Waking for each report costs more than reading it, so those of a fast job are left to gather.
FAST_STEP_S, GATHER_S, GATHER_BYTES_MAX = 0.004, 0.02, 1 << 14
MEMORY_POLL_S = 1.0
LAST_ROUND_WAIT_S = 3.0
STORE_RETRY_S = 1.0
SETTLE_WAIT_S, SETTLE_POLL_MIN_S, SETTLE_POLL_MAX_S = 5.0, 0.005, 0.5
LAST_COPY_WAIT_S = 20.0  # The task has ended by then, so a slow copy of its output holds up nothing.
# What is in a container exists nowhere else. When its copy stalls, the result waits for the first of these
# times, and the supervisor for the second.
RESULT_STALL_S, CONTAINER_STALL_S = 60.0, 3600.0


def prepare() -> tuple[Helpers, Runtime]:
    """Do what can be done before the first task is known."""
    os.setsid()
    prctl.become_subreaper()
    return Helpers(), HostRuntime()


def supervise(
    helpers: Helpers, runtime: Runtime, directory: Path, listener: int, warmth: Warmth | None = None
) -> bool:
    """Says whether this process can take another task, for which nothing of this one may be left."""
    if (task := records.read(directory / records.TASK, records.Task)) is None:
        return False
    descriptors = procfs.own_descriptors() - 1
    link = socket.socket(fileno=listener)
    if not Supervisor(directory, task, link, helpers, runtime, warmth or Warmth()).run():
        return False
    if warmth or set(processes.children(os.getpid())) != {*helpers.pids, runtime.pid}:
        return False
    return procfs.own_descriptors() == descriptors


class Supervisor:
    def __init__(
        self,
        directory: Path,
        task: records.Task,
        listener: socket.socket,
        helpers: Helpers,
        runtime: Runtime,
        warmth: Warmth,
    ) -> None:
        assert task.assignment.launch is not None
        self._directory, self._task, self._launch = directory, task, task.assignment.launch
        self._machine = Machine(task.assignment, task.node, task.fence_poll_s, time.monotonic())
        self._warmth, self._poller = warmth, Poller()
        self._agent = AgentConnection(directory, listener, self._poller, self._status, self._obey)
        self._helpers, self._runtime = helpers, runtime
        self._worker_is_done = self._worker_knows_result = False
        self._progressed_at = 0.0  # The storage worker was last known to be getting on with its last round.

        self._around = Surroundings(self._launch, warmth.name if warmth.parents else "")
        self._group = RankGroup(task, self._around, self._machine, self._poller, runtime, self._on_output)
        self._ranks, self._remark = self._group.ranks, self._group.remark
        self._limit_failure = ""
        self._matcher: Matcher | None = None
        self._idle_detector = IdleDetector(self._tree, self._launch)
        self._disk_guard = DiskGuard(
            directory, task.node, self._poller, self._writers, self._group.on_filling_disk
        )
        self._signs_of_life: int | None = None  # The idle detector has been told of this many.
        self._open_files: OpenFiles | None = None
        self._visits = Visits(directory, task, self._launch, self._poller, self._start_session, self._remark)
        self._code: Code | None = None
        self._frozen: list[int] = []
        self._sigterm: Sigterm | None = None
        self._stack_dump: StackDump | None = None
        self._post_notices_at = self._read_reports_at = self._check_memory_at = math.inf

    def run(self) -> bool:
        """Says whether the helpers can serve another task."""
        with self._poller.woken_by(signal.SIGCHLD):
            self._open()
            while not self._machine.has_result or self._tree():
                self._turn()
            self._close()
        self._agent.close()
        self._visits.stop_listening()
        for rank in self._ranks:
            rank.close()
        if self._around.mailbox:
            os.close(self._around.mailbox.reports)
        return bool(self._ranks) and self._helpers.worker.wants_more() and self._helpers.preparer.wants_more()

    def _open(self) -> None:
        self._agent.store()  # An agent takes a task with no status for one that never began.
        (self._directory / records.LOGS).mkdir(exist_ok=True)
        (self._directory / records.LOGS).chmod(0o755)  # The storage worker reads it as the job's account.
        sandbox = self._warmth.sandbox
        self._helpers.replace_dead_preparer()
        self._helpers.preparer.begin(
            self._poller,
            self._hear_preparer,
            *(self._task, self._launch, self._directory, sandbox),
            descriptors=sandbox.descriptors if sandbox else (),
        )
        self._limit_failure = limits.impose(self._task, self._launch)
        self._warmth.join(self._task)
        if self._warmth.why_cold:
            self._machine.on_reports(f"cold {self._warmth.why_cold}\n".encode(), time.monotonic())

    def _turn(self) -> None:
        machine, now = self._machine, time.monotonic()
        due_at = min(
            self._post_notices_at,
            self._read_reports_at,
            self._check_memory_at,
            self._idle_detector.look_at,
            self._disk_guard.look_at,
            self._visits.input_due_at,
            self._stack_dump.over_at if self._stack_dump else math.inf,
            self._agent.publish_at,
        )
        self._poller.handle_ready(min(WAIT_MAX_S, machine.wait_s(now), due_at - now))
        self._reap()
        now = time.monotonic()
        self._watch_job(now)
        self._watch_saves(now)
        machine.tick(now)
        self._carry_out_effects()
        if machine.has_result:
            self._kill()
        elif self._sigterm and machine.is_live and not machine.waits_for_save(now):
            self._sigterm.follow_up(self._tree, now)
        if now >= self._post_notices_at:
            self._post_notices()
        if time.monotonic() >= self._agent.publish_at:
            self._agent.publish()

    def _close(self) -> None:
        ended_at = time.monotonic()
        for rank in self._ranks:
            self._group.drain(rank)
            rank.log.close()
        self._read_reports()
        has_containers = bool(self._ranks and self._around.root) and os.path.isdir(
            self._around.root + scratch.LAYERS
        )
        self._await_last_round(has_containers)
        self._run_epilog()
        self._machine.on_ended(ended_at)
        self._kill()
        self._visits.close()
        self._disk_guard.close()
        cleanup.remove(self._task)
        self._carry_out_effects()
        self._agent.publish()
        is_stored = self._agent.store(sync=True)
        if self._ranks:  # Otherwise the storage worker may still be preparing, and must not go on with that.
            self._settle(CONTAINER_STALL_S if has_containers else LAST_COPY_WAIT_S)
            self._helpers.preparer.hang_up()
        for helper in (self._helpers.preparer, self._helpers.worker):
            if helper.is_at_work:
                helper.kill()
        # On a full disk the result is in this process alone, which must stay until the task is forgotten.
        while not is_stored and (self._directory / records.TASK).exists():
            self._poller.handle_ready(STORE_RETRY_S)
            is_stored = self._agent.store(sync=True)

    def _await_last_round(self, has_containers: bool) -> None:
        """Only a success waits for the copy of its containers' files, since the next job may read them."""
        self._helpers.worker.tell(storage_worker.LastRound())
        self._progressed_at = now = time.monotonic()
        deadline = now + (LAST_ROUND_WAIT_S if self._ranks else 0)
        awaits_copy = has_containers and self._machine.status(now).has_finished
        while self._awaits_helpers and time.monotonic() < deadline:
            self._turn()
            if awaits_copy:
                deadline = self._progressed_at + RESULT_STALL_S
        if awaits_copy and not self._worker_is_done:
            self._machine.on_storage_remarks(
                ["its storage has stalled, so its container's files are not copied yet"]
            )

    def _run_epilog(self) -> None:
        """The task keeps its devices until this returns.

        Its result is known, so nothing else needs watching.
        """
        if (pid := self._helpers.preparer.pid) and not self._ranks:  # The prolog or a pull may still run.
            processes.send(processes.with_descendants([pid])[1:], signal.SIGKILL)
        if self._task.hooks.epilog:
            self._agent.publish()
            self._machine.on_hook_failed(hooks.epilog(self._task, self._directory))

    def _settle(self, stall_s: float) -> None:
        """Wait until the scheduler has the result, since a successor may need its record in the fence."""
        self._progressed_at, pause_s, is_told = time.monotonic(), SETTLE_POLL_MIN_S, False
        while self._helpers.worker.is_at_work:
            if self._worker_is_done:
                self._helpers.preparer.hang_up()
            wait_s = SETTLE_WAIT_S if self._worker_is_done else stall_s
            if time.monotonic() > self._progressed_at + wait_s:
                return
            if self._worker_is_done and not (is_told or (self._directory / records.TASK).exists()):
                if (self._directory / records.GIVEN_UP).exists():
                    return  # A successor may be on its way, with orders from before the result was heard.
                is_told = True
                self._helpers.worker.tell(storage_worker.Tidy())
            self._poller.handle_ready(pause_s)
            pause_s = min(1.5 * pause_s, SETTLE_POLL_MAX_S)

    @property
    def _awaits_helpers(self) -> bool:
        matching = self._matcher is not None and self._matcher.busy_with is not None
        return matching or (self._helpers.worker.is_at_work and not self._worker_is_done)

    # The machine's effects.

    def _carry_out_effects(self) -> None:
        while effects := self._machine.take_effects():
            for effect in effects:
                self._carry_out(effect, time.monotonic())

    def _carry_out(self, effect: Effect, now: float) -> None:
        machine = self._machine
        match effect:
            case Do.START_RANKS:
                self._start_ranks(now)
            case Do.FREEZE:
                self._frozen, _ = processes.freeze(self._tree())
            case Do.THAW:
                processes.send(reversed(self._frozen), signal.SIGCONT)
            case Do.WATCH_OPEN_FILES:
                if not (self._open_files and machine.is_saving):
                    self._open_files = OpenFiles(self._tree(), now)
            case Do.SEND_SAVE_SIGNAL:
                number = signal.Signals[f"SIG{self._launch.save_signal}"]
                handlers = self._handlers(number)
                processes.send(handlers, number)
                machine.on_save_signal(now, is_handled=bool(handlers))
            case Do.SEND_SIGTERM:
                self._sigterm = Sigterm(self._tree(), self._handlers(signal.SIGTERM))
            case Do.TAKE_STACKS:
                self._stack_dump = StackDump(
                    self._ranks,
                    self._tree(),
                    self._warmth.stand_ins(self._tree()),
                    self._around.account,
                    self._poller,
                )
            case Do.HAND_IN_STACKS:
                assert self._stack_dump is not None
                machine.on_stacks(self._stack_dump.close(machine.tracker.pacer.steps()))
                self._stack_dump = None
            case Do.KILL:
                self._kill()
            case Do.POST_NOTICES:
                self._post_notices()
            case Do.REPORT_NOW | Do.REPORT_SOON:
                self._agent.changed(urgent=effect is Do.REPORT_NOW)
            case Remark(text):
                self._remark(text)
            case Permit(until):
                self._helpers.worker.tell(storage_worker.Permitted(until))

    def _start_ranks(self, now: float) -> None:
        task, launch, machine = self._task, self._launch, self._machine
        if self._limit_failure:
            machine.conclude(Cause.LAUNCH_REFUSED, self._limit_failure, now)
            return
        mailbox = self._around.mailbox
        assert mailbox is not None
        try:
            self._group.start(self._directory / records.LOGS, partial(self._visits.open_input, mailbox, now))
        except OSError as error:
            detail = f"{task.node} could not start a process: {error.strerror}"
            machine.conclude(Cause.LAUNCH_REFUSED, detail, now)
            return
        if task.memory_cgroup:
            self._check_memory_at = now + MEMORY_POLL_S
        if self._around.namespace:
            self._disk_guard.look(now)
        try:
            if launch.step_pattern:
                self._matcher = Matcher(
                    launch.step_pattern, self._around.account, self._poller, self._printed_step, self._remark
                )
        except OSError as error:
            self._remark(f"--step-pattern is ignored, as no process could be had for it: {error.strerror}")

    def _start_session(self, programs: str, inputs: Sequence[int]) -> Process | None:
        if self._machine.phase is not Phase.RUNNING or not self._around.mailbox:
            return None
        self._visits.describe_job(self._around.mailbox)
        return self._group.start_session(programs, inputs)

    def _kill(self) -> None:
        if tree := self._tree():
            cgroups.kill(self._task.cgroup)
            processes.send(processes.with_descendants(tree), signal.SIGKILL)
        if self._machine.has_final_result and not self._worker_knows_result:
            self._worker_knows_result = True
            self._helpers.worker.tell(
                storage_worker.Ended(self._machine.status(time.monotonic()).has_finished)
            )

    def _post_notices(self) -> None:
        try:
            if self._around.mailbox:
                self._around.mailbox.write(records.NOTICES, self._machine.notices())
            self._post_notices_at = math.inf
        except OSError:  # The disk is full.
            self._post_notices_at = time.monotonic() + STORE_RETRY_S

    # The job's processes.

    def _tree(self) -> list[int]:
        """The roots of the job's process tree: its ranks, and whatever they have orphaned."""
        helpers = (
            *self._helpers.pids,
            self._runtime.pid,
            self._matcher and self._matcher.pid,
            self._visits.container_maker,
        )
        return [pid for pid in processes.children(os.getpid()) if pid not in helpers]

    def _writers(self) -> list[int]:
        return processes.with_descendants(filter(None, [self._helpers.preparer.pid, *self._tree()]))

    def _handlers(self, number: int) -> list[int]:
        roots = [pid for pid in self._tree() if pid not in self._warmth.parents]
        return processes.handlers(roots, number, self._warmth.stand_ins(self._tree()))

    def _watch_job(self, now: float) -> None:
        machine = self._machine
        if self._around.mailbox and now >= self._read_reports_at:
            self._read_reports_at = math.inf
            self._poller.watch(self._around.mailbox.reports, self._read_reports)
        if now >= self._check_memory_at:  # The victim may be a data loader, for which a rank waits for ever.
            self._check_memory_at = now + MEMORY_POLL_S
            self._group.check_memory(self._ranks[0], now)
        if now >= self._disk_guard.look_at:
            self._disk_guard.look(now)
        if now >= self._visits.input_due_at:
            self._visits.close_input()
            self._remark("its standard input is empty, as `phalanx run` is no longer there to give it")
        if self._stack_dump and now >= self._stack_dump.over_at:
            machine.conclude(Cause.HUNG, "", now)
        if not machine.is_live:
            self._idle_detector.look_at = math.inf
        elif machine.phase is Phase.FROZEN:
            self._idle_detector.heard(now)
        elif self._signs_of_life != machine.tracker.signs_of_life and machine.may_hang:
            self._signs_of_life = machine.tracker.signs_of_life
            self._idle_detector.heard(now)
        elif now >= self._idle_detector.look_at:
            self._idle_detector.look(now)
            self._agent.changed(urgent=False)

    def _watch_saves(self, now: float) -> None:
        machine = self._machine
        if not machine.watches_open_files(now):
            self._open_files = None
        if self._open_files and self._open_files.shows_save(self._tree, now):
            machine.on_writing(now)
        # Its files may still be on their way to disk.
        if machine.is_live and machine.has_stopped_writing(now):
            tree = processes.with_descendants(self._tree())
            if any(map(procfs.waits_in_kernel, tree)):
                machine.on_writing(now)

    def _on_output(self, rank: int, data: bytes) -> None:
        self._idle_detector.printed_at = time.monotonic()
        if self._matcher:
            self._matcher.feed(rank, data)

    def _printed_step(self, rank: int, step: int) -> None:
        self._machine.tracker.stepped(Source(rank, printed=True), step, time.monotonic())
        self._agent.changed(urgent=False)

    def _read_reports(self) -> None:
        if self._around.mailbox is None:
            return
        reports = self._around.mailbox.reports
        with contextlib.suppress(BlockingIOError):
            data, now = os.read(reports, READ_BYTES), time.monotonic()
            self._machine.on_reports(data, now)
            is_fast = self._machine.tracker.pacer.latest_step_s < FAST_STEP_S
            if is_fast and len(data) < GATHER_BYTES_MAX and reports in self._poller:
                self._poller.drop(reports)
                self._read_reports_at = now + GATHER_S

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = child[0], os.waitstatus_to_exitcode(child[1])
                if pid in self._helpers.pids:
                    self._helper_ended(pid, status, time.monotonic())
                elif pid == self._runtime.pid:
                    self._runtime.pid = None
                elif self._matcher and pid == self._matcher.pid:
                    self._matcher.pid = None
                for rank in self._ranks:
                    if rank.pid == pid and rank.exit_code is None:
                        self._group.drain(rank)
                        self._read_reports()
                        self._group.on_exit(rank, status, time.monotonic())

    # The helpers.

    def _hear_preparer(self, message: preparer.Message) -> None:
        machine, now = self._machine, time.monotonic()
        match message:
            case _ if machine.has_result:
                pass
            case preparer.PrologFailed(problem):
                machine.on_hook_failed(problem)
            case preparer.Pulling():
                machine.on_pulling()
            case preparer.Prepared():
                self._use_sandbox(message, now)
            case storage_worker.Stop(result):
                machine.on_storage_stop(result, now)

    def _hear_worker(self, message: storage_worker.Message) -> None:
        machine, now = self._machine, time.monotonic()
        match message:
            case storage_worker.Looked(at):
                machine.on_fence_seen(at)
            case storage_worker.CannotLook(problem):
                machine.on_fence_unreachable(problem)
            case storage_worker.Ready(resume_from, step, remarks, overlays, code) if (
                machine.phase is Phase.PREPARING
            ):
                self._around.resume_from = os.fsdecode(resume_from)
                self._around.overlays, self._code = tuple(overlays), code
                machine.on_storage_ready(step, remarks)
            case storage_worker.Covered(overlays, remarks):
                self._around.overlays = tuple(overlays)
                machine.on_storage_remarks(remarks)
            case storage_worker.Copying(remarks):
                self._progressed_at = now
                if remarks:
                    machine.on_storage_remarks(remarks)
            case storage_worker.Saved(step):
                machine.on_checkpoint_found(step, now)
            case storage_worker.Written(size_bytes):
                machine.on_checkpoints_grown(size_bytes, now)
            case storage_worker.Notice(text):
                self._remark(text)
            case storage_worker.Stop(result):
                self._reap()  # Ranks that have just finished keep their result.
                machine.on_storage_stop(result, time.monotonic())
            case storage_worker.Done():
                self._worker_is_done, self._progressed_at = True, now

    def _use_sandbox(self, prepared: preparer.Prepared, now: float) -> None:
        around, sandbox = self._around, prepared.sandbox
        around.account = prepared.account
        self._machine.on_sandbox(sandbox.digest, sandbox.remark, now)
        if sandbox.descriptors and (pid := self._helpers.preparer.pid):
            around.namespace, around.root = f"/proc/{pid}/fd/{sandbox.for_ranks}", f"/proc/{pid}/root"
            self._visits.holder = Holder(pid, sandbox.descriptors[0], prepared.own_writes)
        if self._launch.container:
            around.launch = environment.in_container(self._launch, sandbox.env)
        try:
            mailbox = around.mailbox = Mailbox(self._task, self._directory, around.account)
            self._helpers.begin_storage(
                self._poller, self._hear_worker, self._task, self._launch, self._directory, mailbox
            )
            mailbox.write(records.HOSTFILE, environment.host_file(self._launch))
            if self._launch.batch or self._launch.mpi:
                self._visits.describe_job(mailbox)
        except OSError as error:
            detail = f"{self._task.node} could not make the job's files: {error}"
            self._machine.conclude(Cause.LAUNCH_REFUSED, detail, now)
        else:
            self._poller.watch(mailbox.reports, self._read_reports)
            self._post_notices()

    def _helper_ended(self, pid: int, status: int, now: float) -> None:
        is_worker = pid == self._helpers.worker.pid
        helper = self._helpers.worker if is_worker else self._helpers.preparer
        helper.pid, name = None, f"its {'storage worker' if is_worker else 'preparer'} on {self._task.node}"
        helper.hang_up()
        if not helper.has_task:  # It is replaced when it is needed.
            return
        # Its user may signal the worker, and must not get the node blamed that way.
        if is_worker and self._around.account and status < 0:
            detail = f"{name}, a process of {self._around.account.name}, {how_it_ended(status)}"
            self._machine.conclude(Cause.RANK_FAILED, detail, now)
        else:
            self._machine.conclude(Cause.SUPERVISOR_LOST, f"{name} died", now)

    # The agent.

    def _obey(self, assignment: Assignment) -> None:
        self._reap()  # A rank that has already ended did so of its own accord.
        self._machine.on_orders(assignment, time.monotonic())
        self._carry_out_effects()

    def _status(self) -> records.Status:
        self._carry_out_effects()  # A hung job's result is not whole until its stacks have been handed in.
        now = time.monotonic()
        task = self._machine.status(now)
        progress = changed(
            task.progress, still_s=self._idle_detector.still_s, standstill=self._idle_detector.standstill
        )
        outputs = tuple(os.fstat(rank.output).st_ino for rank in self._ranks)
        return records.Status(changed(task, progress=progress, code=self._code), now, outputs)
