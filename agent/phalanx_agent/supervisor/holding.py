"""A task's hold on its checkpoint directory: taking it, keeping it, and noticing a successor.

All of this is done by the storage worker, as the job's account, since any of it may hang.
"""

import contextlib
import math
import time
from pathlib import Path

from phalanx.job import fence, files, frameworks, lineage
from phalanx.job.warm import recipes
from phalanx_agent.supervisor import records
from phalanx_agent.supervisor.lease import lease_s
from phalanx_agent.supervisor.presence import Presence, UnseenError
from phalanx_common.code.snapshots import is_same_code
from phalanx_proto.protocol import Cause, Launch, TaskResult

POLLS_TO_PROVE_LIFE = 4
CLAIM_TRIES = 3  # An attempt that has just ended may be removing the same unused directory.


class StopError(Exception):
    """The task may not start, or may not go on."""

    def __init__(self, cause: Cause, detail: str, finished_attempt: int = 0, age_s: float = 0.0) -> None:
        self.result = TaskResult(cause, detail, finished_attempt=finished_attempt, finished_age_s=age_s)


class Holding:
    def __init__(self, task: records.Task, launch: Launch) -> None:
        self.directory = Path(launch.checkpoint_dir)
        self.me = fence.Holder(task.cluster_id, task.assignment.id.job_id, task.assignment.id.attempt)
        self.remarks: list[str] = []
        self.was_unheld = False
        self.sure_until = math.inf  # Until then it cannot have been replaced, so it may mend a broken fence.
        self._launch, self._node, self._poll_s = launch, task.node, task.fence_poll_s
        self._origin = fence.Origin(launch.owner, launch.recipe, launch.code.manifest if launch.code else "")
        self._presence = Presence(self.directory, self.me, launch.node_rank, task.fence_poll_s)
        self._device: int | None = None

    def take(self) -> None:
        """Claim the directory, and wait until no earlier attempt runs. Raises StopError or OSError."""
        if self._launch.checkpoint_dir_named:
            self.directory.mkdir(parents=True, exist_ok=True)
        try:
            self._claim(take_over_from=self._make_way())
            predecessors = self._launch.predecessors
            is_guarded = bool(predecessors) and fence.is_guarded(self.directory, self.me)
            finish = self._presence.wait_out(predecessors, is_guarded=is_guarded)
        except UnseenError:
            raise StopError(
                Cause.UNFENCED,
                f"{self._node} cannot see the last attempt's fence in {self.directory}, "
                "which must be on storage that all nodes share",
            ) from None
        if finish:
            raise StopError(
                Cause.SUPERSEDED, f"attempt {finish.attempt} had already finished the job", *finish
            )

    def look(self) -> float:
        """Show life and check the fence. Returns when the look began, or raises StopError or OSError."""
        began_at = time.monotonic()
        is_present, holder = self._presence.show_life(), self._holder()
        if holder and (not self._is_mine(holder) or holder.attempt > self.me.attempt):
            raise self._displaced_by(holder)
        if not is_present or holder != self.me:
            if began_at >= self.sure_until:
                raise OSError(0, "its fence has gone")
            self._claim()
        if self._launch.node_rank == 0:
            fence.touch(self.directory, self.me)
        self.sure_until = began_at + lease_s(self._poll_s)
        return began_at

    def record_end(self, *, finished: bool) -> None:
        with contextlib.suppress(OSError, RuntimeError):
            self._presence.record_end(finished=finished)
        with contextlib.suppress(OSError, RuntimeError):
            if self._launch.node_rank == 0:
                fence.release(self.directory, self.me, finished=finished)
            elif not (finished or self._launch.batch):  # A batch job's result is that of its script.
                fence.record_stop(self.directory, self.me)

    def tidy(self) -> None:
        """The scheduler has the result, so the record may go, and with it an unused default directory."""
        launch = self._launch
        with contextlib.suppress(OSError, RuntimeError):
            if fence.holder(self.directory) != self.me or not self._presence.remove():
                return
            files.delete(self.directory / fence.PRIVATE / recipes.FOLDER)  # They hold the job's environment.
            is_unused = files.names_in(self.directory) == [fence.PRIVATE]
            # An earlier attempt that has yet to look must find the fence, however late it does.
            if is_unused and not (launch.checkpoint_dir_named or launch.predecessor_unconfirmed):
                fence.remove(self.directory, self.me)

    def _make_way(self) -> fence.Holder | None:
        """Deal with what another job has left. Returns the holder that this one may take over from."""
        launch, directory, other = self._launch, self.directory, self._holder()
        if other and self._is_mine(other):
            return None
        if other and self._shows_life(directory, other):
            raise StopError(Cause.FENCED, self._in_use(directory, other))
        if not launch.checkpoint_dir_named:
            if other:
                self._move_namesake(other)
            return None
        if launch.fresh:
            self._start_afresh()
        elif not launch.resume and (other or self.me.attempt == 1 or not fence.last_claim(directory)):
            refusal = lineage.refusal(
                directory, self.me.cluster_id, self._origin, is_same_code, launch.resubmits
            )
            # Another of our nodes may have claimed it meanwhile.
            if refusal and not self._is_mine(self._holder()):
                raise StopError(Cause.FENCED, refusal)
            if other and (aside := lineage.set_aside_finished_runs(directory, other, self.me)):
                self.remarks.append(
                    f"it trains again, as job {other.job_id} succeeded; the old saves are in {aside}"
                )
            elif other and not launch.resubmits:
                self.remarks.append(
                    f"it goes on from job {other.job_id}, which had the same command; --fresh starts anew"
                )
        self.was_unheld = self.me.attempt == 1 and fence.last_claim(directory) is None
        return other

    def _move_namesake(self, other: fence.Holder) -> None:
        """Another cluster had a job with this id. Nobody asked to resume from that, so it is moved aside."""
        # Whichever of our nodes comes second finds the name taken, and cannot move our own directory.
        with contextlib.suppress(OSError):
            self.directory.rename(f"{self.directory}.{other.cluster_id}")
        if self._holder() == other:
            raise StopError(Cause.FENCED, self._in_use(self.directory, other))

    def _start_afresh(self) -> None:
        """The first node sets the old work aside before it claims the fence, and the others wait for that."""
        directory = self.directory
        if Path(self._launch.workdir).resolve().is_relative_to(directory.resolve()):
            raise StopError(
                Cause.LAUNCH_FAILED,
                f"--fresh would set aside the working directory, which is in {directory}; "
                "name another --checkpoint-dir",
            )
        if self._launch.node_rank:
            while not self._is_mine(self._holder()):
                time.sleep(self._poll_s / 5)
            return
        for below in frameworks.held_below(directory):
            if (other := fence.holder(below)) and self._shows_life(below, other):
                raise StopError(Cause.FENCED, self._in_use(below, other))
        if aside := lineage.set_aside(directory, self.me):
            self.remarks.append(f"what was in its checkpoint directory has been moved to {aside}")

    def _claim(self, take_over_from: fence.Holder | None = None) -> None:
        # If the storage has been unmounted, a fence in its place would be seen by nobody else.
        device = self.directory.parent.stat().st_dev
        if self._device not in (None, device):
            raise OSError(0, "its storage is no longer mounted")
        for tries_left in reversed(range(CLAIM_TRIES)):
            try:
                self.directory.mkdir(exist_ok=True)
                self._presence.create()
                fence.claim(self.directory, self.me, take_over_from=take_over_from, origin=self._origin)
                break
            except FileNotFoundError:
                if not tries_left:
                    raise
            except fence.FencedError:
                raise self._displaced_by(self._holder()) from None
        self._device = device

    def _holder(self) -> fence.Holder | None:
        try:
            return fence.holder(self.directory)
        except fence.FencedError as error:  # It is of a newer format.
            raise StopError(Cause.FENCED, str(error)) from None

    def _shows_life(self, directory: Path, other: fence.Holder) -> bool:
        first = fence.sign_of_life(directory)
        for _ in range(POLLS_TO_PROVE_LIFE if first is not None else 0):
            time.sleep(self._poll_s)
            sign = fence.sign_of_life(directory)
            if sign is None or fence.holder(directory) != other:
                return False
            if sign != first:
                return True
        return False

    def _is_mine(self, holder: fence.Holder | None) -> bool:
        return holder is not None and holder[:2] == self.me[:2]

    def _displaced_by(self, other: fence.Holder | None) -> StopError:
        if other is None or self._is_mine(other):
            return StopError(Cause.INTERRUPTED, f"a later attempt has claimed {self.directory}")
        return StopError(Cause.FENCED, self._in_use(self.directory, other))

    def _in_use(self, directory: Path, other: fence.Holder) -> str:
        where = "" if other.cluster_id == self.me.cluster_id else f" of cluster {other.cluster_id}"
        return f"job {other.job_id}{where} is using {directory}; give this job its own --checkpoint-dir"
