"""Makes the agent's decisions as a pure state machine, by comparing desired tasks with observed ones.

Orders and task statuses go in; effects and reports come out. A task that has ended is reported until the
scheduler calls it settled, which it does only once the result is on its disk. So nothing is lost with a
message, a stream or either daemon.
"""

from dataclasses import dataclass, replace

from phalanx_proto.protocol import (
    GAVE_WAY,
    Assignment,
    BurnIn,
    BurnInResult,
    Cause,
    Companions,
    Finished,
    Health,
    Intent,
    Orders,
    Report,
    TaskId,
    TaskStatus,
    Usage,
)
from phalanx_proto.records import changed


class ForeignOrdersError(Exception):
    """The orders are from another cluster, or from a scheduler that has been superseded."""


@dataclass(frozen=True, slots=True)
class ClusterEpoch:
    """Names the cluster whose orders the agent takes, and the highest epoch of its scheduler so far.

    As an effect, it must be stored before the other effects are applied.
    """

    cluster_id: str = ""
    epoch: int = 0


@dataclass(frozen=True, slots=True)
class Start:
    """Start the task, unless it has run here before or has no launch. Either way, a status must follow."""

    assignment: Assignment


@dataclass(frozen=True, slots=True)
class Instruct:
    """Pass the latest assignment on to the task's supervisor."""

    assignment: Assignment


@dataclass(frozen=True, slots=True)
class Forget:
    """Drop a task whose result the scheduler has stored."""

    task_id: TaskId
    was_given_up: bool = False


@dataclass(frozen=True, slots=True)
class NodeOrders:
    """Says what the scheduler wants of the node itself."""

    may_repair: bool
    retest: int


@dataclass(frozen=True, slots=True)
class Recall:
    """Find the forgotten tasks of these jobs that finished their work, and pass them to `on_recalled`."""

    job_ids: range


@dataclass(frozen=True, slots=True)
class SwitchBurnIn:
    """Stop any burn-in that is running, and begin this one if there is one."""

    order: BurnIn | None


Effect = ClusterEpoch | Companions | Start | Instruct | Forget | NodeOrders | Recall | SwitchBurnIn


@dataclass(slots=True)
class Observed:
    """Holds what the agent knows of a task on its node."""

    status: TaskStatus
    at: float  # The status's ages are as of this moment.
    devices: tuple[str, ...]
    instructed: Assignment | None = None
    usage: Usage | None = None
    settled: bool = False
    was_given_up: bool = False  # The task was dropped before its end was known, so it may have a successor.


class Reconciler:
    def __init__(self, cluster_epoch: ClusterEpoch, adopted: list[Observed]) -> None:
        self.cluster_epoch = cluster_epoch
        self.observed = {task.status.id: task for task in adopted}
        self.beat_s = 1.0
        # Until the first orders come, every task is left alone.
        self._desired: dict[TaskId, Assignment] | None = None
        self._orders_version = 0
        self._report_version = 0
        self._changed_tasks: set[TaskId] = set()
        self._announced_beat_s = self.beat_s
        self.health = Health()
        self._health_changed = False
        self._crashed = False
        self._may_repair = False
        self._burn_in: BurnIn | None = None  # This is set only while the burn-in runs.
        self._spared: frozenset[TaskId] = frozenset()
        self._recalled: tuple[Finished, ...] = ()

    def connect(self, now: float) -> Report:
        """Begin a new stream, and give the report for its Hello."""
        self._orders_version = self._report_version = 0
        return self.beat(now)

    def on_orders(self, orders: Orders, now: float) -> list[Effect]:
        cluster_epoch = ClusterEpoch(orders.cluster_id, orders.epoch)
        if (
            self.cluster_epoch.cluster_id not in ("", orders.cluster_id)
            or orders.epoch < self.cluster_epoch.epoch
        ):
            raise ForeignOrdersError(
                f"refused orders from {cluster_epoch}, having served {self.cluster_epoch}"
            )
        if orders.version <= self._orders_version:
            return []
        if orders.whole:
            self._desired = {}
        elif self._desired is None or not self._orders_version or orders.version != self._orders_version + 1:
            # An update went missing. Our beats will show that, and the scheduler will send the whole set.
            return []
        self._orders_version, self.beat_s = orders.version, orders.beat_s
        self._spared = frozenset(orders.spared)
        self._desired.update((assignment.id, assignment) for assignment in orders.tasks)
        for task_id in orders.dropped:
            self._desired.pop(task_id, None)
        for task_id in self.observed.keys() & orders.settled:
            self.observed[task_id].settled = True
        # An order to kill also checks that the node is alive, so it is answered before the task has died.
        probed = [assignment.id for assignment in orders.tasks if assignment.intent is Intent.KILL]
        self._changed_tasks.update(probed)
        self._crashed |= bool(probed)

        effects: list[Effect] = [cluster_epoch] if cluster_epoch != self.cluster_epoch else []
        self.cluster_epoch = cluster_epoch
        effects += self._follow_burn_in(orders.burn_in)
        effects += self._reconcile(now)
        effects += [orders.companions] if orders.companions else []
        self._health_changed |= orders.probe
        if (orders.may_mend, orders.retest) != (self._may_repair, self.health.retested):
            self._may_repair = orders.may_mend
            effects.append(NodeOrders(orders.may_mend, orders.retest))
        if orders.recall:
            effects.append(Recall(range(orders.recall[0], orders.recall[-1] + 1)))
        return effects

    def on_status(self, status: TaskStatus, at: float) -> list[Effect]:
        task = self.observed.get(status.id)
        if task is None:
            return []
        if _milestones(status) != _milestones(task.status):
            self._changed_tasks.add(status.id)
        if status.result and not task.status.result:
            self._crashed |= status.result.cause in (Cause.RANK_FAILED, Cause.HUNG)
        task.status, task.at = status, at
        return self._reconcile(at) if status.ended else []

    def on_recalled(self, finished: tuple[Finished, ...]) -> None:
        self._recalled = finished

    def on_burn_in(self, result: BurnInResult) -> None:
        self._burn_in = None
        self.health, self._health_changed = replace(self.health, burn_in=result), True

    def on_health(self, health: Health) -> None:
        health = replace(health, burn_in=self.health.burn_in)
        if health != self.health:
            self._health_changed |= _health_summary(health) != _health_summary(self.health)
            self.health = health

    def take_crash(self) -> bool:
        """Returns whether a rank has crashed, here or on a peer, since the last call.

        If one has, the caller must sample the hardware before the next report.
        """
        crashed, self._crashed = self._crashed, False
        return crashed

    def devices_by_task(self) -> dict[TaskId, tuple[str, ...]]:
        """Returns each task's devices. Ended tasks are included, since a fault may be why they ended."""
        return {task_id: task.devices for task_id, task in self.observed.items()}

    def beat(self, now: float, *, leaving: bool = False) -> Report:
        return self._report(sorted(self.observed), now, whole=True, leaving=leaving)

    @property
    def has_news(self) -> bool:
        return bool(self._changed_tasks or self._health_changed or self._recalled)

    def urgent_report(self, now: float) -> Report | None:
        """Returns a report of the changes that should not wait for the next beat, if there are any."""
        # Only a whole report can say that a task is gone. The scheduler also times us by the interval that we
        # last reported, so it must hear of a longer one before we use it.
        if self._changed_tasks - self.observed.keys() or self.beat_s != self._announced_beat_s:
            return self.beat(now)
        if self.has_news:
            return self._report(sorted(self._changed_tasks), now, whole=False)
        return None

    def _follow_burn_in(self, order: BurnIn | None) -> list[Effect]:
        """Starts or stops the burn-in. It is stopped before any task starts on its devices."""
        assert self._desired is not None
        if order and self.health.burn_in and self.health.burn_in.id == order.id:
            order = None
        if order:
            wanted = (each.launch.devices for each in self._desired.values() if each.launch)
            running = (task.devices for task in self.observed.values() if not task.status.ended)
            if any(not set(order.devices).isdisjoint(devices) for devices in (*wanted, *running)):
                was_running = self._burn_in is not None
                self.on_burn_in(BurnInResult(order.id, skipped=GAVE_WAY))
                return [SwitchBurnIn(None)] if was_running else []
        if order == self._burn_in:
            return []
        self._burn_in = order
        return [SwitchBurnIn(order)]

    def _reconcile(self, now: float) -> list[Effect]:
        if self._desired is None:
            return []
        effects: list[Effect] = []
        for task_id, task in sorted(self.observed.items()):
            wanted = self._desired.get(task_id)
            task.was_given_up |= not (wanted or task.settled)
            if not task.status.ended:
                if task_id in self._spared and not wanted:
                    continue
                instruction = changed(wanted, launch=None) if wanted else _kill(task_id)
                if instruction != task.instructed:
                    task.instructed = instruction
                    effects.append(Instruct(instruction))
            elif task.settled and not wanted:
                del self.observed[task_id]
                effects.append(Forget(task_id, task.was_given_up))

        busy = {device for task in self.observed.values() if not task.status.ended for device in task.devices}
        for task_id in sorted(self._desired.keys() - self.observed.keys()):
            assignment = self._desired[task_id]
            launch = assignment.launch if assignment.intent is Intent.RUN else None
            devices = launch.devices if launch else ()
            if busy.isdisjoint(devices):  # Otherwise the devices' last task is still dying.
                busy.update(devices)
                self.observed[task_id] = Observed(
                    TaskStatus(task_id), now, devices, changed(assignment, launch=None)
                )
                effects.append(Start(changed(assignment, launch=launch)))
        return effects

    def _report(self, task_ids: list[TaskId], now: float, *, whole: bool, leaving: bool = False) -> Report:
        self._report_version += 1
        self._changed_tasks.clear()
        self._health_changed = False
        self._announced_beat_s = self.beat_s
        tasks = tuple(_with_current_ages(self.observed[task_id], now) for task_id in task_ids)
        recalled, self._recalled = self._recalled, ()
        return Report(
            self._report_version,
            whole,
            tasks,
            self._orders_version,
            self.beat_s,
            leaving,
            self.health,
            recalled,
        )


def _kill(task_id: TaskId) -> Assignment:
    return Assignment(task_id, Intent.KILL, launch=None, save_request=0, save_interval_s=0, kill_after_s=0)


def _milestones(status: TaskStatus) -> tuple[object, ...]:
    progress = status.progress
    return (
        status.started,
        status.result,
        status.ended,
        progress.saves,
        progress.listening,
        progress.resumed_step,
        progress.step_stride,
        progress.save_under_way,
        progress.wants_keeper,
        progress.wants_warmth,
        progress.silences,
        progress.has_partner,
        status.fenced and status.started,
        status.permit_request,
        status.pulling,
        status.prepared,
    )


def _health_summary(health: Health) -> tuple[object, ...]:
    return (health.testing, health.retested, *(fault.id for fault in health.faults))


def _with_current_ages(task: Observed, now: float) -> TaskStatus:
    status, since_s = task.status, max(0.0, now - task.at)
    then = status.progress
    progress = changed(then, checkpoint_age_s=then.checkpoint_age_s + since_s, age_s=then.age_s + since_s)
    return changed(status, progress=progress, result_age_s=status.result_age_s + since_s, usage=task.usage)
