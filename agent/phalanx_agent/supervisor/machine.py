"""What a supervisor decides about its task, from the ranks' start until the last process is gone.

    PREPARING   The storage worker runs the prolog, pulls the image and claims the fence. The gang may then
    wait. RUNNING     The ranks run, and hear the scheduler's requests.
    FROZEN      They are stopped, as neither the fence nor the scheduler can be reached. See `lease.py`.
    HUNG        The scheduler has found that the job hangs, and the ranks' stacks are being taken.
    DYING       The result is known, and whatever is left of the process tree is killed.
    ENDED       The tree is gone, and the storage worker has made its last round.

The machine is pure. Its `on_` methods take in what has happened, and `take_effects` says what to do about it.
`main.py` drives it with real processes, and the simulation drives it with imaginary ones.
"""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto

from phalanx_agent.supervisor.lease import Lease
from phalanx_agent.supervisor.pace import Layout
from phalanx_agent.supervisor.progress import Tracker
from phalanx_agent.supervisor.save_signal import SaveSignal
from phalanx_agent.supervisor.termination import Termination
from phalanx_proto.protocol import Assignment, Cause, Intent, Stall, TaskResult, TaskStatus
from phalanx_proto.records import changed

DYING_POLL_S = 0.02
SAVE_POLL_S = 0.5
EXIT_KILLED = 137


class Phase(Enum):
    PREPARING = auto()
    RUNNING = auto()
    FROZEN = auto()
    HUNG = auto()
    DYING = auto()
    ENDED = auto()


class Do(Enum):
    """The effects that need no arguments."""

    START_RANKS = auto()
    FREEZE = auto()
    THAW = auto()
    WATCH_OPEN_FILES = auto()  # Until `watches_open_files` is false, call `on_writing` when they show a save.
    SEND_SAVE_SIGNAL = auto()  # Answer with `on_save_signal`.
    SEND_SIGTERM = auto()
    TAKE_STACKS = auto()
    HAND_IN_STACKS = auto()  # Answer with `on_stacks`.
    KILL = auto()  # Keep at it until the whole tree is gone.
    POST_NOTICES = auto()
    REPORT_NOW = auto()
    REPORT_SOON = auto()


@dataclass(frozen=True, slots=True)
class Remark:
    """Add this line to the job's output."""

    text: str


@dataclass(frozen=True, slots=True)
class Permit:
    """Tell the storage worker that the scheduler lets the task run until then."""

    until: float


Effect = Do | Remark | Permit


@dataclass(frozen=True, slots=True)
class RankExit:
    rank: int
    exit_code: int  # It is 128 plus the signal's number if a signal killed the rank.
    how: str  # These words end a sentence about the rank, such as "exited with status 1".
    last_lines: str = ""


class Machine:
    def __init__(self, assignment: Assignment, node: str, fence_poll_s: float, now: float) -> None:
        assert assignment.launch is not None
        self.phase = Phase.PREPARING
        self.assignment, self._launch, self._node = assignment, assignment.launch, node
        first = self._launch.node_rank * self._launch.procs_per_node
        self.ranks = range(first, first + self._launch.procs_per_node)
        layout = Layout(self.ranks, self._launch.devices)
        self.tracker = Tracker(now, layout, listening=bool(self._launch.save_signal))
        self.tracker.save_request = assignment.save_request
        self.is_saving = False
        self._began_at = now
        self._effects: list[Effect] = []
        self._lease = Lease(fence_poll_s)
        self._is_storage_ready = self._has_ranks = False
        self._storage_remarks: list[str] = []
        self._ranks_launched = 0
        self._exits: dict[int, RankExit] = {}
        self._save_signal: SaveSignal | None = None
        self._is_signal_requested = False
        self._termination: Termination | None = None
        self._has_been_told_to_stop = assignment.intent is not Intent.RUN
        self._result: TaskResult | None = None
        self._result_at = 0.0
        self._is_result_final = True  # Whether an exit answered the save signal depends on the last scan.
        self._is_pulling = False
        self._pulled_s: float | None = None
        self._image_digest = self._node_problem = ""
        self._started_s: float | None = None
        self._ended_s: float | None = None

    def take_effects(self) -> list[Effect]:
        effects, self._effects = self._effects, []
        return effects

    # The scheduler's orders.

    def on_orders(self, assignment: Assignment, now: float) -> None:
        before, intent = self.assignment, assignment.intent
        if before.intent.exceeds(intent):
            return
        self.assignment = assignment
        if assignment.permit > before.permit:
            self._lease.granted(assignment.permit)
            if self._lease.fenced:
                self._effects.append(Permit(self._lease.good_until))
        if intent is Intent.KILL or (intent is not Intent.RUN and not self._has_ranks):
            self.conclude(Cause.INTERRUPTED, "", now)
        elif intent is Intent.TERMINATE and (assignment.hung or self.phase is Phase.HUNG):
            self._take_stacks()
        elif self._termination:
            self._termination.revise(assignment, now)
        elif intent is Intent.TERMINATE:
            self._termination = Termination(assignment, now)
            self._effects.append(Do.WATCH_OPEN_FILES)
        self._post_notices()
        if assignment.save_request > before.save_request and self._save_signal and self.is_live:
            self._is_signal_requested = True
            self._effects += [Do.WATCH_OPEN_FILES, Do.SEND_SAVE_SIGNAL]

    def _take_stacks(self) -> None:
        if self.is_live:
            self.phase, self._termination = Phase.HUNG, None
            self._effects += [
                Do.TAKE_STACKS,
                Remark("the job has hung, so its ranks are aborted to show their stacks"),
            ]

    def _post_notices(self) -> None:
        # A job that is ending a save before its SIGTERM must not be moved to begin another.
        is_put_off = self._termination is not None and not self._termination.has_begun
        if self.assignment.intent is not Intent.RUN and not is_put_off:
            self._has_been_told_to_stop = True
        self.tracker.save_request = self.assignment.save_request
        self._effects.append(Do.POST_NOTICES)

    # What the storage worker has found.

    def on_pulling(self) -> None:
        self._is_pulling = True
        self._effects.append(Do.REPORT_NOW)

    def on_sandbox(self, image_digest: str, remark: str, now: float) -> None:
        self._pulled_s = now - self._began_at if self._is_pulling else None
        self._is_pulling, self._image_digest = False, image_digest
        self._storage_remarks += filter(None, [remark])

    def on_hook_failed(self, problem: str) -> None:
        self._node_problem = self._node_problem or problem

    def on_fence_seen(self, at: float) -> None:
        if not self._lease.fenced or self._lease.problem:
            self._effects.append(Do.REPORT_NOW if self._has_ranks else Do.REPORT_SOON)
        self._lease.looked(at)

    def on_fence_unreachable(self, problem: str) -> None:
        self._lease.failed(problem)

    def on_storage_ready(self, checkpoint_step: int | None, remarks: list[str]) -> None:
        self._is_storage_ready = True
        self._storage_remarks += remarks
        if self._launch.is_gated:
            self._effects.append(Do.REPORT_NOW)
        self.tracker.offered(checkpoint_step)

    def on_storage_remarks(self, remarks: list[str]) -> None:
        self._storage_remarks += remarks
        self._effects.append(Do.REPORT_NOW)

    def on_checkpoint_found(self, step: int | None, now: float) -> None:
        if not self.tracker.reported.adapter:  # An adapter reports the saves that it can resume from.
            self.tracker.saved(step, now)
            self._effects.append(Do.REPORT_NOW)

    def on_checkpoints_grown(self, size_bytes: int, now: float) -> None:
        self.tracker.written(size_bytes, now, is_stopping=self.assignment.intent is not Intent.RUN)
        self._effects.append(Do.REPORT_SOON)

    def on_storage_stop(self, result: TaskResult, now: float) -> None:
        """The task may not go on, as when a later attempt has taken the fence."""
        if self._result is None:
            self.conclude(result.cause or Cause.SUPERVISOR_LOST, result.detail, now)
            if result.finished_attempt:
                self._result = result

    # What the job's processes do.

    def on_rank_launched(self, now: float) -> None:
        self._ranks_launched += 1
        if self._ranks_launched == len(self.ranks):
            self._started_s = now - self._began_at
            self._effects.append(Do.REPORT_NOW)

    def on_reports(self, data: bytes, now: float) -> None:
        has_news = self.tracker.read_reports(data, now)
        self._effects.append(Do.REPORT_NOW if has_news else Do.REPORT_SOON)
        if self.tracker.is_parked:
            self.conclude(Cause.INTERRUPTED, "its adapter asked for another attempt", now)

    def on_writing(self, now: float) -> None:
        self.tracker.written_at = now

    def on_save_signal(self, now: float, *, is_handled: bool) -> None:
        """A signal that no process handles would kill the job, so it has not been sent."""
        assert self._save_signal is not None
        if is_handled:
            self._save_signal.sent(now)
        elif self._is_signal_requested:
            name = self._launch.save_signal
            self._effects.append(Remark(f"asked to save, but no process of the job handles SIG{name}"))
        self._is_signal_requested = False

    def on_rank_exit(self, exit: RankExit, now: float) -> None:
        if self.phase is Phase.HUNG:  # Taking a rank's stack kills it.
            return
        self._exits[exit.rank] = exit
        # After SIGTERM one rank may die at once while another is still saving.
        is_fatal = exit.exit_code and self.assignment.intent is not Intent.TERMINATE
        if not (is_fatal or len(self._exits) == len(self.ranks)):
            return
        in_order = (exit, *(self._exits[rank] for rank in sorted(self._exits)))
        if failed := next((each for each in in_order if each.exit_code), None):
            who = "its script" if self._launch.batch and not failed.rank else f"rank {failed.rank}"
            self.conclude(Cause.RANK_FAILED, f"{who} on {self._node} {failed.how}", now, failed)
        else:
            self.conclude(Cause.COMPLETED, "", now)

    def on_stacks(self, stalls: tuple[Stall, ...]) -> None:
        assert self._result is not None
        self._result = replace(self._result, stalls=stalls)

    # The passing of time.

    def tick(self, now: float) -> None:
        if self.is_live:
            self._mind_lease(now)
            self._mind_saves(now)
            self._mind_termination(now)

    def wait_s(self, now: float) -> float:
        """How long the next tick may wait if nothing happens."""
        if self._result or self._termination:
            return DYING_POLL_S
        due_at = self._lease.due_at(now) if self.is_live else math.inf
        if self._save_signal and self._may_signal:
            due_at = min(due_at, self._save_signal.due_at)
        if self.is_saving or self.watches_open_files(now):
            due_at = min(due_at, now + SAVE_POLL_S)
        return due_at - now

    def _mind_lease(self, now: float) -> None:
        if self._lease.ask_if_due(now):
            self._effects.append(Do.REPORT_NOW)
        may_run = now < self._lease.good_until
        is_ready = self._is_storage_ready and (self.assignment.may_start or not self._launch.is_gated)
        if may_run and self.phase is Phase.PREPARING and is_ready:
            self.phase, self._has_ranks = Phase.RUNNING, True
            if self._launch.save_signal:
                self._save_signal = SaveSignal(self._launch, self.tracker, now)
            self._effects.append(Do.START_RANKS)
        elif may_run and self.phase is Phase.FROZEN:
            self.phase = Phase.RUNNING
            self._effects.append(Do.THAW)
        elif not may_run and self.phase is Phase.RUNNING:
            self.phase = Phase.FROZEN
            self._effects.append(Do.FREEZE)

    def _mind_saves(self, now: float) -> None:
        if self._save_signal and self._may_signal and self._save_signal.take_turn(now):
            self._effects += [Do.WATCH_OPEN_FILES, Do.SEND_SAVE_SIGNAL]
        if self._sees_save(now) != self.is_saving:
            self.is_saving = not self.is_saving
            self._effects.append(Do.REPORT_NOW)

    def _mind_termination(self, now: float) -> None:
        if (termination := self._termination) is None:
            return
        had_begun = termination.has_begun
        if termination.advance(now, is_saving=self.is_saving or self.assignment.saving):
            self._effects.append(Do.KILL)
        elif termination.has_begun and not had_begun:
            self._effects.append(Do.SEND_SIGTERM)
            self._post_notices()

    def _sees_save(self, now: float) -> bool:
        return self.tracker.is_saving(now) or bool(
            self._save_signal and self._save_signal.is_being_answered()
        )

    # The end.

    def conclude(self, cause: Cause, detail: str, now: float, exit: RankExit | None = None) -> None:
        """Settle the task's result, unless it has one. `exit` is that of the rank which is to blame."""
        if self._result is not None:
            return
        if cause is Cause.COMPLETED:
            # An adapter never lets a script exit in answer to a notice, so only a signal could have.
            was_signalled = bool(self._save_signal or (self._termination and self._termination.has_begun))
            told = self._has_been_told_to_stop and (was_signalled or not self.tracker.ends_only_when_done)
        else:
            told = self.assignment.intent is not Intent.RUN
        if self.phase is Phase.HUNG:  # Whatever cuts the stacks short, the job had hung first.
            result = TaskResult(Cause.HUNG, told_to_stop=True)
            self._effects.append(Do.HAND_IN_STACKS)
        elif exit:
            exit_code = EXIT_KILLED if cause is Cause.OUT_OF_MEMORY else exit.exit_code
            result = TaskResult(cause, detail, exit.rank, exit_code, exit.last_lines, told)
        else:
            result = TaskResult(cause, detail, told_to_stop=told)
        if self._termination and self._termination.overrode_save and cause is not Cause.COMPLETED:
            result = replace(result, save_cut_off=True)
        self.phase, self._result, self._result_at = Phase.DYING, result, now
        self._is_result_final = not (cause is Cause.COMPLETED and self._save_signal)
        self._effects.append(Do.KILL)
        if cause is not Cause.COMPLETED:  # A failure cannot wait for a tree that is slow to die.
            self._effects.append(Do.REPORT_NOW)

    def on_ended(self, at: float) -> None:
        """The tree was gone at this time, and the checkpoint directory has since been scanned."""
        assert self._result is not None
        if self._save_signal and not self._is_result_final:
            answered = self._save_signal.explains_exit(self._result_at)
            self._result, self._is_result_final = replace(self._result, answered_signal=answered), True
        self.phase, self._ended_s = Phase.ENDED, at - self._began_at
        self._effects.append(Do.REPORT_NOW)

    # What its driver may ask.

    @property
    def is_live(self) -> bool:
        return self.phase in (Phase.PREPARING, Phase.RUNNING, Phase.FROZEN)

    @property
    def has_fence(self) -> bool:
        return self._lease.fenced

    @property
    def has_result(self) -> bool:
        return self._result is not None

    @property
    def has_final_result(self) -> bool:
        return self._result is not None and self._is_result_final

    @property
    def may_hang(self) -> bool:
        """Whether the scheduler could judge it hung. In a gang, it is usual for only rank 0 to report."""
        return self._has_ranks and (self.tracker.has_spoken or self._launch.nodes > 1)

    @property
    def _may_signal(self) -> bool:
        return self.phase is Phase.RUNNING and self.assignment.intent is Intent.RUN

    def watches_open_files(self, now: float) -> bool:
        is_asked = self._save_signal is not None and self._save_signal.awaits_answer(now)
        return self.is_live and (is_asked or self._termination is not None)

    def has_stopped_writing(self, now: float) -> bool:
        """Whether a save is about to be taken for complete, only because its files no longer grow."""
        return self.is_saving and not self._sees_save(now) and self.tracker.written_at > -math.inf

    def waits_for_save(self, now: float) -> bool:
        is_saving = self.is_saving or self.assignment.saving
        return self._termination is not None and self._termination.waits(now, is_saving=is_saving)

    def notices(self) -> str:
        """The text of the file from which the job learns what is asked of it."""
        orders = self.assignment
        values = {"save": orders.save_request, "stop": int(self._has_been_told_to_stop)}
        figures = {"interval_s": orders.save_interval_s, "ends_at": orders.ends_at, "mtbf_s": orders.mtbf_s}
        lines = [f"{name} {value}\n" for name, value in values.items()]
        return "".join(lines + [f"{name} {value:.3f}\n" for name, value in figures.items() if value])

    def status(self, now: float) -> TaskStatus:
        result = self._result if self._is_result_final else None
        progress = self.tracker.progress(now, is_final=result is not None)
        return TaskStatus(
            id=self.assignment.id,
            started=self._started_s is not None,
            progress=changed(progress, save_under_way=self.is_saving),
            result=result,
            ended=self.phase is Phase.ENDED,
            result_age_s=now - self._result_at if result else 0.0,
            fenced=self._lease.fenced,
            fence_problem=self._lease.problem,
            permit_request=self._lease.request,
            started_s=self._started_s,
            ended_s=self._ended_s,
            nodes=self._launch.nodes,
            remark="\n".join([*self._storage_remarks, *self.tracker.warnings]),
            prepared=self._launch.is_gated and self._is_storage_ready and self.is_live,
            pulling=self._is_pulling,
            pulled_s=self._pulled_s,
            image_digest=self._image_digest,
            node_problem=self._node_problem,
        )
