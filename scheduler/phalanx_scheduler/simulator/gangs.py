"""Gangs are the attempts on virtual nodes. They follow the core's orders, and report as supervisors do.

Every save is paid for, but a report of each would be most of a replay's work. So a job that listens reports
its first save, those that it is asked for, and one whenever its attempt has aged by half, since the advice
changes with age. A preemptible one also reports a save each hour, since the choice of victims depends on
their unsaved work.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

from phalanx_proto.protocol import Assignment, Cause, Intent, Orders, Progress, TaskId, TaskResult, TaskStatus
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.attempts import Attempt
from phalanx_scheduler.simulator.clock import Clock
from phalanx_scheduler.simulator.nodes import Node, Nodes
from phalanx_scheduler.simulator.restarts import Cadence, Restarts
from phalanx_scheduler.simulator.submitting import ReplayedJob
from phalanx_scheduler.simulator.trace import Assumptions
from phalanx_scheduler.simulator.training import Training

STEPS_PER_S = 1000
REPORT_EVERY_S = 3600.0
REPORT_AGED_BY = 0.5
_FINISHED = TaskResult(Cause.COMPLETED)
_YIELDED = TaskResult(Cause.COMPLETED, told_to_stop=True)
_KILLED = TaskResult(Cause.INTERRUPTED, told_to_stop=True)
_CRASHED = TaskResult(Cause.RANK_FAILED, "lost a peer", rank=0, exit_code=1)


@dataclass(slots=True, eq=False)
class Gang:
    id: TaskId
    replayed: ReplayedJob
    nodes: list[Node] = field(default_factory=list)  # The gang is alive on these nodes.
    training: Training | None = None  # This is set once all its nodes have the task.
    began_at: float = 0.0
    resumed: float = 0.0
    is_warm: bool = False
    has_partner: bool = False
    request: int = 0  # This is the number of the latest request to save.
    owes_save_after: int = -1  # The core waits to hear of a save beyond this many.
    stops_when_saved: bool = False
    save_blocks_s: float = 0.0
    mtbf_s: float = 0.0  # The core has said that its snapshots cover failures this far apart.
    cadence: Cadence | None = None
    reported_at: float = 0.0  # It last reported a save at this time.
    plans: int = 0  # This numbers the plans, so that actions set on the clock by an earlier one are ignored.
    is_over: bool = False


class Gangs:
    def __init__(
        self,
        state: State,
        clock: Clock,
        nodes: Nodes,
        replayed_jobs: dict[int, ReplayedJob],
        assumed: Assumptions,
        restarts: Restarts,
    ) -> None:
        self.by_job: dict[int, Gang] = {}
        self._state, self._clock, self._nodes, self._replayed_jobs = state, clock, nodes, replayed_jobs
        self._assumed, self._restarts = assumed, restarts
        self._rack_nodes = max(Counter(node.inventory.path for node in nodes.by_name.values()).values())

    def on_orders(self, node: Node, orders: Orders) -> None:
        node.orders_version = orders.version
        if orders.companions:
            since, now = node.companions, self._clock.now
            node.companions = {each.job_id: since.get(each.job_id, now) for each in orders.companions.jobs}
        for order in orders.tasks:
            job_id = order.id.job_id
            gang = self.by_job.get(job_id) or self.by_job.setdefault(
                job_id, Gang(order.id, self._replayed_jobs[job_id])
            )
            if order.launch and job_id not in node.jobs:
                node.jobs[job_id] = None
                gang.nodes.append(node)
                if len(gang.nodes) == order.launch.nodes:
                    self._begin(gang, order)
            if order.intent is not Intent.RUN or gang.training:
                self._instruct(gang, order)

    def kill_node(self, node: Node) -> None:
        """Kill the node's ranks, whose peers then crash."""
        gangs = [self.by_job[job_id] for job_id in node.jobs]
        node.jobs.clear()
        for gang in gangs:
            gang.nodes.remove(node)
            if gang.training:
                gang.training.advance(self._clock.now)
        self._nodes.fall_silent(node, [self._status(gang) for gang in gangs])
        for gang in gangs:
            self._end(gang, _CRASHED)

    def _begin(self, gang: Gang, order: Assignment) -> None:
        now, replayed, assumed = self._clock.now, gang.replayed, self._assumed
        startup_s, gang.is_warm = self._restarts.begin(gang.id.job_id, replayed, gang.nodes, now)
        gang.began_at, gang.resumed, gang.has_partner = now, replayed.saved, len(gang.nodes) > 1
        blocks_s = assumed.background_blocks_s if replayed.listens else assumed.unadvised_blocks_s
        gang.save_blocks_s = blocks_s
        training = gang.training = Training(
            work=max(0.0, replayed.traced.run_s - assumed.startup_s),
            saved=replayed.saved,
            slowdown=self._slowdown(gang, self._state.attempts[gang.id.job_id]) if len(gang.nodes) > 1 else 1,
            save_s=blocks_s,
            interval_s=order.save_interval_s,
            at=now,
            ready_at=now + startup_s,
            landing_s=assumed.save_s - blocks_s,
        )
        _set_interval(training, order.save_interval_s)
        if replayed.listens:
            gang.owes_save_after = 0
            training.warm_up_s = self._restarts.warm_up_s(training.work - training.saved)
            gang.mtbf_s = order.mtbf_s
            self._pace_snapshots(gang, training)
        status = self._status(gang)
        for node in gang.nodes:
            self._nodes.send_report(node, status)
        self._plan(gang, training)

    def _pace_snapshots(self, gang: Gang, training: Training) -> None:
        cadence = gang.cadence = self._restarts.cadence(gang.mtbf_s, training)
        if cadence:
            training.set_snapshot_share(cadence.share(self._assumed.snapshot_blocks_s, training.interval_s))

    def _slowdown(self, gang: Gang, attempt: Attempt) -> float:
        if self._assumed.workload and (quote := attempt.quote):
            return 1 + quote.network_s / quote.run_s
        racks = len({node.inventory.path for node in gang.nodes})
        is_spread = racks > math.ceil(len(gang.nodes) / self._rack_nodes)
        return 1 + self._assumed.spread_penalty if is_spread else 1.0

    def _instruct(self, gang: Gang, order: Assignment) -> None:
        training, stops = gang.training, order.intent is Intent.SAVE_THEN_STOP
        if training is None or gang.is_over or not (stops or order.intent is Intent.RUN):
            self._clock.at(self._clock.now, self._end, gang, _KILLED)
            return
        is_asked = gang.replayed.listens and order.save_request > gang.request
        is_advised = order.save_interval_s != training.first_interval_s or order.mtbf_s != gang.mtbf_s
        if gang.stops_when_saved or not (is_asked or is_advised):
            return
        training.advance(self._clock.now)
        _set_interval(training, order.save_interval_s)
        gang.mtbf_s = order.mtbf_s
        if gang.cadence:
            self._pace_snapshots(gang, training)
        if is_asked:
            gang.request, gang.owes_save_after = order.save_request, training.saves
            gang.stops_when_saved = stops
            if stops:
                training.save_for_stop()
            else:
                training.is_asked = True
        self._plan(gang, training)

    def _plan(self, gang: Gang, training: Training) -> None:
        """Schedule the gang's next report."""
        gang.plans += 1
        lands_at, is_owed = math.inf, gang.owes_save_after >= 0
        if is_owed and training.saves > gang.owes_save_after:
            lands_at = max(self._clock.now, training.lands_at)
        elif is_owed:
            lands_at = training.next_saved_at + training.landing_s
        elif gang.replayed.listens:
            quiet_s = REPORT_AGED_BY * (gang.reported_at - gang.began_at)
            if gang.replayed.is_preemptible:
                quiet_s = min(quiet_s, REPORT_EVERY_S)
            period_s = training.interval_s + training.save_s
            lands_at = training.next_saved_at + training.landing_s + quiet_s // period_s * period_s
        ends_at = training.ends_at
        if lands_at < ends_at:
            self._clock.at(lands_at, self._saved, gang, training, gang.plans)
        else:
            self._clock.at(ends_at, self._finished, gang, training, gang.plans)

    def _saved(self, gang: Gang, training: Training, plan: int) -> None:
        if plan != gang.plans:
            return
        training.advance(self._clock.now)
        if gang.stops_when_saved:
            self._end(gang, _YIELDED)
        else:
            gang.owes_save_after, gang.reported_at = -1, self._clock.now
            if gang.cadence:
                self._pace_snapshots(gang, training)
            self._plan(gang, training)
            self._nodes.send_report(gang.nodes[0], self._status(gang))

    def _finished(self, gang: Gang, training: Training, plan: int) -> None:
        if plan != gang.plans:
            return
        training.advance(self._clock.now)
        if self._clock.now < training.lands_at:  # A job does not exit before its save is on disk.
            self._clock.at(training.lands_at, self._finished, gang, training, plan)
        else:
            self._end(gang, _FINISHED)

    def _end(self, gang: Gang, result: TaskResult) -> None:
        now, nodes = self._clock.now, gang.nodes
        training = None if gang.is_over or result is _FINISHED else gang.training
        if training:
            training.advance(now)
        gang.is_over, gang.plans = True, gang.plans + 1
        gang.nodes, status = [], self._status(gang, result)
        if training and result is _CRASHED:
            self._restarts.crashed(gang.replayed, training, nodes, gang.cadence, now)
        elif training:
            self._restarts.stopped(gang.replayed, training, now)
        for node in nodes:
            del node.jobs[gang.id.job_id]
            self._nodes.send_report(node, status)

    def _status(self, gang: Gang, result: TaskResult | None = None) -> TaskStatus:
        if (training := gang.training) is None:
            return TaskStatus(gang.id, result=result, ended=result is not None)
        now, has_stepped, listens = self._clock.now, training.computing_s > 0, gang.replayed.listens
        saves, saved, landed_at = training.landed(now)
        # A job that has finished has no more use for advice or for companions.
        goes_on = result is not _FINISHED
        has_saved, wants_companions = goes_on and saves > 0, goes_on and listens and has_stepped
        snapshot_s = 0.0
        if wants_companions and gang.cadence:
            snapshot_s = now - gang.began_at - gang.cadence.since_last_s(training)
        step = int(training.done * STEPS_PER_S) if has_stepped else None
        progress = Progress(
            step=step,
            resumed_step=int(gang.resumed * STEPS_PER_S),
            saves=saves if has_saved else 0,
            checkpoint_step=int(saved * STEPS_PER_S) if has_saved else None,
            checkpoint_age_s=now - landed_at if has_saved else 0.0,
            save_s=gang.save_blocks_s if has_saved else None,
            save_took_s=self._assumed.save_s if has_saved else None,
            startup_s=training.ready_at - gang.began_at,
            listening=listens,
            finished=not goes_on,
            age_s=now - gang.began_at,
            last_step_s=training.at - gang.began_at if has_stepped else None,
            saving_s=training.saving_s,
            wants_keeper=snapshot_s > 0,
            wants_warmth=wants_companions,
            start="warm" if gang.is_warm else "",
            has_partner=snapshot_s > 0 and gang.has_partner,
            snapshot_step=step if snapshot_s else None,
            snapshot_s=snapshot_s,
        )
        return TaskStatus(gang.id, True, progress, result, result is not None, fenced=True)


def _set_interval(training: Training, interval_s: float) -> None:
    """Follow the advice, but begin no save while the one before is still being written."""
    training.first_interval_s, training.interval_s = interval_s, max(interval_s, training.landing_s + 1)
