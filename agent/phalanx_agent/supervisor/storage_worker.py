"""The supervisor's child that does all the work on the job's own paths, where a file system may hang.

It becomes the job's account for good, and serves that account's later tasks too. Before the ranks start it
takes hold of the checkpoint directory, and finds the checkpoint to resume from. While they run it watches for
a successor at the fence and for new checkpoints, and copies their output to shared storage. At the end it
records their result in the fence, and copies what they have left in their containers.
"""

import contextlib
import math
import os
import select
import signal
import socket
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec

from phalanx.job import fence, frameworks, lineage
from phalanx_agent.supervisor import accounts, mounts, orphans, prctl, records
from phalanx_agent.supervisor.checkpoint_activity import Writing
from phalanx_agent.supervisor.code.own_writes import OwnWrites
from phalanx_agent.supervisor.code.submitted import SubmittedCode, invocation_of
from phalanx_agent.supervisor.code.used import UsedCode
from phalanx_agent.supervisor.code.witness import CLOCK_OF_FILES
from phalanx_agent.supervisor.copier import Copier
from phalanx_agent.supervisor.holding import Holding, StopError
from phalanx_agent.supervisor.lines import Lines
from phalanx_agent.supervisor.poller import READ_BYTES
from phalanx_agent.supervisor.privileged import OpenLayers, Preparer
from phalanx_agent.supervisor.sandbox import scratch
from phalanx_agent.supervisor.sandbox.outputs import Outputs
from phalanx_common.code import snapshots
from phalanx_common.errors import InputError
from phalanx_proto.protocol import Cause, Code, Launch, TaskResult

COPY_EVERY_S = 0.1
POLLS_PER_SCAN = 2
CODE_REMARKS_MAX = 10


# What the storage worker tells the supervisor.


class Looked(msgspec.Struct, tag=True):
    at: float


class CannotLook(msgspec.Struct, tag=True):
    problem: str


class Ready(msgspec.Struct, tag=True):
    resume_from: bytes  # A path need not be text.
    step: int | None
    remarks: list[str]
    overlays: list[mounts.Overlay]
    code: Code | None  # The job's snapshot, if this node has taken it.


class Covered(msgspec.Struct, tag=True):
    """There is news of the job's code. These are all the overlays that it has now."""

    overlays: list[mounts.Overlay]
    remarks: list[str]


class Saved(msgspec.Struct, tag=True):
    step: int | None


class Written(msgspec.Struct, tag=True):
    """The checkpoint directory has grown by this much."""

    size_bytes: int


class Notice(msgspec.Struct, tag=True):
    text: str


class Copying(msgspec.Struct, tag=True):
    """It is still copying what the job has left in its containers."""

    remarks: list[str]


class Stop(msgspec.Struct, tag=True):
    result: TaskResult


class Done(msgspec.Struct, tag=True):
    """The worker has made its last round."""


Message = Looked | CannotLook | Ready | Covered | Saved | Written | Notice | Copying | Stop | Done


# What the supervisor tells the storage worker.


class Permitted(msgspec.Struct, tag=True):
    """The scheduler has said that the task may run until then."""

    until: float


class Ended(msgspec.Struct, tag=True):
    finished: bool


class LastRound(msgspec.Struct, tag=True):
    """The job's processes are gone, and all their output is on the node's disk."""


class Tidy(msgspec.Struct, tag=True):
    """The scheduler has the result."""


Request = Permitted | Ended | LastRound | Tidy
_decode = msgspec.json.Decoder(Request).decode


def serve(
    task: records.Task,
    launch: Launch,
    directory: Path,
    mailbox: Path,
    new_account: accounts.Account | None,
    parent: int,
    descriptor: int,
    logs: int,
    preparer: int | None = None,
    own_writes: int | None = None,
) -> bool:
    """Runs until it has been told to tidy up, or the supervisor has gone. Says whether all went well."""
    with socket.socket(fileno=descriptor) as supervisor:
        try:
            if new_account:  # Scripts tidy up by killing all that is theirs.
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                os.environ.update(new_account.variables)
            accounts.become(new_account, parent)
            os.umask(launch.umask)
            output, writes = Path(f"/proc/self/fd/{logs}"), OwnWrites(own_writes) if own_writes else None
            with contextlib.ExitStack() as held:
                link = held.enter_context(socket.socket(fileno=preparer)) if preparer else None
                worker = _StorageWorker(task, launch, output, mailbox, supervisor, writes, Preparer(link))
                held.enter_context(contextlib.closing(worker)).run(parent, directory)
        except Exception as error:
            stop = failure(error, f"its storage worker on {task.node}")
            supervisor.sendall(records.line(stop) + records.line(Done()))
            supervisor.recv(1)  # Or the news of its exit might overtake the reason.
            return False
    for each in filter(None, (logs, own_writes)):
        os.close(each)
    return True


def failure(error: Exception, helper: str) -> Stop:
    """Say what an error means for the task. A helper may have no log to write to."""
    if isinstance(error, StopError):
        return Stop(replace(error.result, detail=_printable(error.result.detail)))
    if isinstance(error, accounts.RefusedError):
        return Stop(TaskResult(Cause.LAUNCH_FAILED, str(error)))
    return Stop(TaskResult(Cause.SUPERVISOR_LOST, f"{helper} failed: {error!a:.300}"))


class _StorageWorker:
    def __init__(
        self,
        task: records.Task,
        launch: Launch,
        output: Path,
        mailbox: Path,
        supervisor: socket.socket,
        own_writes: OwnWrites | None,
        preparer: Preparer,
    ) -> None:
        self._launch, self._node, self._poll_s = launch, task.node, task.fence_poll_s
        self._task, self._supervisor = task, supervisor
        self._holding = Holding(task, launch)
        self._directory = self._holding.directory
        self._copier = Copier(task, launch, output)
        self._began_ns = time.clock_gettime_ns(CLOCK_OF_FILES)
        self._writing = Writing(self._directory)
        self._mailbox, self._own_writes, self._preparer = mailbox, own_writes, preparer
        self._code: SubmittedCode | None = None
        self._used: UsedCode | None = None
        self._code_remarks_left = CODE_REMARKS_MAX
        self._latest: frameworks.Found | None = None
        self._holds = False  # It has been let in, and has been neither replaced nor told of the end.
        self._was_let_in = False
        self._may_scan = False  # What is saved after a successor's claim is not this attempt's.

    def run(self, parent: int, directory: Path) -> None:
        def outlive_supervisor(*_: object) -> None:
            """Only the ranks' own processes die with it, and the agent may not be there to kill the rest."""
            if os.getppid() != parent:
                try:
                    while self._holds and orphans.kill(directory, self._task, ()):
                        time.sleep(0.01)
                finally:
                    os._exit(1)

        signal.signal(signal.SIGHUP, outlive_supervisor)
        prctl.die_with(parent, by=signal.SIGHUP)
        with contextlib.suppress(ConnectionError):
            self._keep()
        while self._holds:  # The supervisor's socket closes a moment before the news of its death.
            time.sleep(0.01)
        prctl.die_with(parent)

    def close(self) -> None:
        if self._used:
            self._used.close()
        if self._code:
            self._code.writers.witness.close()

    def _keep(self) -> None:
        self._prepare()
        supervisor = self._supervisor.fileno()
        lines, poll_at, polls, is_done = Lines(READ_BYTES), time.monotonic() + self._poll_s, 0, False
        while True:
            uses = self._used.descriptors if self._used and self._holds else []
            wait_s = None if is_done else min(COPY_EVERY_S, self._poll_s)
            if supervisor in select.select([supervisor, *uses], [], [], wait_s)[0]:
                if not (data := self._supervisor.recv(READ_BYTES)):
                    return
                for request in map(_decode, lines.feed(data)):
                    if isinstance(request, Tidy):
                        self._holding.tidy()
                        return
                    self._serve(request)
                    is_done |= isinstance(request, LastRound)
            if self._holds and time.monotonic() >= poll_at:
                poll_at, polls = time.monotonic() + self._poll_s, polls + 1
                self._look()
                if polls % POLLS_PER_SCAN == 0:
                    self._scan()
            if self._holds:
                self._follow_code()
            if not is_done:
                self._copy(COPY_EVERY_S)  # Until the end, the fence must not wait for it.

    def _serve(self, request: Request) -> None:
        match request:
            case Permitted(until):
                self._holding.sure_until = max(self._holding.sure_until, until)
            case Ended(finished):
                if self._code and self._holds:
                    self._code.writers.look(is_last=True)
                self._holds = False
                self._holding.record_end(finished=finished)
            case LastRound():
                if self._code and self._used:
                    self._used.finish()
                    self._code.finish()
                    self._report_code(self._code)
                self._scan()
                with self._keeping_outputs():
                    self._copy(math.inf)
                self._send(Done())

    @contextlib.contextmanager
    def _keeping_outputs(self) -> Iterator[None]:
        """They are named at once, while the task can still report, and are copied after the block."""
        layers = None
        with contextlib.suppress(OSError):
            if self._task.containers and self._was_let_in:
                [layers] = self._preparer.ask(OpenLayers())
        if layers is None:
            yield
            return
        with mounts.closing(layers):
            outputs = Outputs(layers, self._launch, self._task.assignment.id.job_id, self._began_ns)
            self._report_copying(outputs.remark())
            yield
            self._report_copying(outputs.copy(on_progress=self._report_copying))

    def _report_copying(self, remark: str = "") -> None:
        self._send(Copying([_printable(remark)] if remark else []))

    def _prepare(self) -> None:
        launch, holding = self._launch, self._holding
        try:
            scratch.make_plain(self._task.scratch)
        except OSError as error:
            self._stop(
                TaskResult(Cause.LAUNCH_REFUSED, f"{self._node} could not make a TMPDIR: {error.strerror}")
            )
            return
        try:
            holding.take()
            self._latest = self._find_checkpoint()
            self._send(Looked(holding.look()))
        except StopError as stop:
            self._stop(stop.result)
            return
        except (OSError, RuntimeError, ValueError) as error:
            problem = self._describe(error)
            # A resubmitted job is given the old job's default directory, which may never have been usable.
            is_inherited = self._directory == Path(launch.workdir, f"phalanx-{launch.resubmits}")
            if launch.checkpoint_dir_named and not (is_inherited and not os.path.exists(self._directory)):
                self._stop(TaskResult(Cause.LAUNCH_FAILED, f"{problem}; check --checkpoint-dir"))
                return
            if launch.predecessors:
                self._stop(TaskResult(Cause.UNFENCED, problem))
                return
            self._send(CannotLook(problem))
        code = launch.code or (self._take_code() if launch.keeps_code else None)
        remarks = holding.remarks
        if code:
            job_id = self._task.assignment.id.job_id
            self._code = SubmittedCode(launch, code, job_id, self._mailbox, self._own_writes, self._preparer)
            try:
                self._code.prepare()
            except StopError as stop:
                self._stop(stop.result)
                return
            self._used = UsedCode(launch, self._code, self._mailbox)
            remarks, self._code.remarks = remarks + self._code.remarks, []
        self._holds = self._was_let_in = self._may_scan = True
        path, step = (os.fsencode(self._latest.path), self._latest.step) if self._latest else (b"", None)
        news = None if launch.node_rank or launch.code else code
        overlays = self._code.covers.overlays if self._code else []
        self._send(Ready(path, step, list(map(_printable, remarks)), overlays, news))

    def _take_code(self) -> Code | None:
        """Every node takes the snapshot, which is stored once, so as to notice the job's own writes."""
        try:
            return snapshots.take(invocation_of(self._launch))
        except InputError as error:
            problem = str(error).partition(";")[0]
            self._holding.remarks.append(f"a restart would see the files as they are then, since {problem}")
            return None

    def _follow_code(self) -> None:
        if self._code and self._used:
            try:
                self._used.poll()
            except StopError as stop:
                self._stop(stop.result)
            self._report_code(self._code)

    def _report_code(self, code: SubmittedCode) -> None:
        # They are taken one by one, since the thread that judges used files may be adding another.
        if remarks := [code.remarks.pop(0) for _ in code.remarks[:]]:
            shown = remarks[: self._code_remarks_left]
            self._code_remarks_left -= len(shown)
            self._send(Covered(code.covers.overlays, list(map(_printable, shown))))

    def _find_checkpoint(self) -> frameworks.Found | None:
        search = frameworks.Search(self._directory, enters_held=self._launch.resume)
        latest = search.found[-1] if search.found else None
        if search.is_cut_off:
            self._holding.remarks.append(
                f"the search for checkpoints was cut off after {frameworks.THOROUGH.directories:,} folders "
                f"or {frameworks.THOROUGH.entries:,} entries; keep other files out of {self._directory}"
            )
        if latest and self._holding.was_unheld:
            self._holding.remarks.append(lineage.unheld_notice(self._directory, latest))
        return latest

    def _look(self) -> None:
        try:
            self._send(Looked(self._holding.look()))
        except StopError as stop:
            self._holds = self._may_scan = False
            self._stop(stop.result)
        except (OSError, RuntimeError, ValueError) as error:
            self._send(CannotLook(self._describe(error)))

    def _scan(self) -> None:
        """Look for the saves of a script that does not report them. One node is enough for that."""
        if self._launch.node_rank or not self._may_scan:
            return
        # Storage has bad moments, and they are no reason to end a job.
        with contextlib.suppress(OSError, RuntimeError, ValueError):
            if fence.is_guarded(self._directory, self._holding.me):
                return
            found = frameworks.Search(self._directory, frameworks.QUICK).found
            grown_bytes = self._writing.grown_bytes()
            # An older one comes to the top while the newest is being written over, and is no save.
            if found and (self._latest is None or _is_newer(found[-1], self._latest)):
                self._latest = found[-1]
                self._send(Saved(self._latest.step))
            elif grown_bytes:
                self._send(Written(grown_bytes))

    def _copy(self, for_s: float) -> None:
        if self._was_let_in and (remark := self._copier.copy(for_s)):
            self._send(Notice(_printable(remark)))

    def _stop(self, result: TaskResult) -> None:
        self._send(Stop(replace(result, detail=_printable(result.detail))))

    def _describe(self, error: Exception) -> str:
        problem = error.strerror if isinstance(error, OSError) else error
        return _printable(f"cannot use {self._directory} on {self._node}: {problem}")

    def _send(self, message: Message) -> None:
        self._supervisor.sendall(records.line(message))


def _is_newer(found: frameworks.Found, than: frameworks.Found) -> bool:
    return found.saved_at > than.saved_at or (found.step or 0) > (than.step or 0)


def _printable(text: str) -> str:
    """A message may quote a path that is not UTF-8."""
    return text.encode(errors="backslashreplace").decode()
