"""The core: events in, changed records and orders out. It never awaits, reads a clock or does I/O.

Whoever drives it must keep to this order, so that nothing is launched or acknowledged that a restart
would forget:

    replies = [cluster.handle(event, now) for event in waiting]
    cluster.handle(Tick(), now)
    outcome = cluster.take_outcome()
    commit(outcome)  # If this fails, throw the core away and load a new one.
    send(outcome.orders, replies)

A job passes through `admission`, `scheduling`, `attempts` and `recovery`. Agents are heard in `reports`,
spoken to in `orders`, and missed in `liveness`. What ails the living is found in `health`.
"""

from typing import assert_never

from phalanx_proto.protocol import TaskId
from phalanx_scheduler.core import admission, attempts, holds, liveness, orders, recovery, reports, scheduling
from phalanx_scheduler.core.events import (
    AgentAttached,
    AgentDetached,
    AgentReported,
    CancelRequested,
    DrainRequested,
    Event,
    FacilityReported,
    JobSubmitted,
    RetestRequested,
    SaveRequested,
    Tick,
    UndrainRequested,
)
from phalanx_scheduler.core.fleet import Member
from phalanx_scheduler.core.health import facility, lemons, review, strikes
from phalanx_scheduler.core.outcome import Outcome, Refusal, Snapshot
from phalanx_scheduler.core.state import State
from phalanx_scheduler.cost.site import Site
from phalanx_scheduler.model.jobs import Job, JobState
from phalanx_scheduler.model.settings import Settings

TICK_S = 0.25
"""The longest that the driver may go without a Tick. A longer gap is taken for a pause of our own."""

Reply = Job | Refusal | None


class Cluster:
    def __init__(self, snapshot: Snapshot, settings: Settings, site: Site, now: float) -> None:
        state = self.state = State(
            settings, site, snapshot.cluster_id, snapshot.epoch, snapshot.next_job_id, now
        )
        state.corrections = {each.kind: each for each in snapshot.corrections}
        for node in snapshot.nodes:
            state.fleet.members[node.name] = Member(node, settings.beat_s, heard_at=now)
            state.fleet.reputation.include(node.reputation, now)
        for job in snapshot.jobs:
            state.add_job(job)
            for node_name, number in job.standing.unconfirmed:
                state.fleet.members[node_name].leftovers.add(TaskId(job.id, number))
            if job.standing.state is JobState.QUEUED:
                recovery.queue_when_ready(state, job)
        for attempt in snapshot.attempts:
            if attempt.ended_at is None:
                attempts.resume(state, attempt)
            elif state.jobs[attempt.job_id].standing.unconfirmed:
                state.given_up[attempt.job_id] = attempt
        for member in state.fleet.members.values():
            state.fleet.refresh(member)
            liveness.watch(state, member)
            holds.watch(state, member)
            lemons.judge(state, member, quietly=True)
        scheduling.start_what_fits(state)

    def handle(self, event: Event, now: float) -> Reply:
        state = self.state
        # Our own pause says nothing about the nodes, so one gap can add only so much silence.
        state.listened_s += min(max(0.0, now - state.now), TICK_S * 1.2)
        state.now = now
        match event:
            case AgentReported():
                reports.report(state, event)
            case AgentAttached():
                return reports.attach(state, event)
            case AgentDetached():
                reports.detach(state, event)
            case JobSubmitted():
                return admission.submit(state, event)
            case CancelRequested():
                attempts.cancel(state, event.job_id, event.by)
            case SaveRequested():
                return attempts.request_save(state, event.job_id)
            case DrainRequested():
                return holds.drain(state, event)
            case UndrainRequested():
                return holds.undrain(state, event.nodes)
            case RetestRequested():
                return holds.retest(state, event.nodes)
            case FacilityReported():
                facility.hear(state, event)
            case Tick():
                self._judge_deadlines()
            case _:
                assert_never(event)
        return None

    def take_outcome(self) -> Outcome:
        """Start what now fits, and hand over everything that has changed since the last call."""
        state = self.state
        scheduling.start_what_fits(state)
        orders.write(state)
        outcome, state.outcome = state.outcome, Outcome()
        return outcome

    def next_tick_in_s(self) -> float:
        state = self.state
        listening = min(
            timers.next_due() for timers in (state.stop_timers, state.probe_timers, state.node_timers)
        )
        return max(0.001, min(TICK_S, listening - state.listened_s, state.job_timers.next_due() - state.now))

    def _judge_deadlines(self) -> None:
        state = self.state
        liveness.judge(state)
        # One deadline can end a job whose own is due too, hence the look-ups.
        for job_id in state.probe_timers.pop_due(state.listened_s):
            if attempt := state.attempts.get(job_id):
                attempts.probe_timed_out(state, attempt)
        for job_id in state.stop_timers.pop_due(state.listened_s):
            if attempt := state.attempts.get(job_id):
                attempts.stop_timed_out(state, attempt)
        for name in state.hold_timers.pop_due(state.listened_s):
            for recheck in (holds.recheck, strikes.forgive, lemons.judge):
                recheck(state, state.fleet.members[name])
        for job_id in state.review_timers.pop_due(state.listened_s):
            if attempt := state.attempts.get(job_id):
                review.review(state, attempt)
        for job_id in state.job_timers.pop_due(state.now):
            if attempt := state.attempts.get(job_id):
                attempts.mind_time_limit(state, attempt)
            elif job := state.jobs.get(job_id):
                recovery.queue_when_ready(state, job)
