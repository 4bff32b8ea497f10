"""An attempt starts whole, stops for one cause, and ends once all its tasks are over.

Blame waits for evidence. Ranks crash well before their dead peer misses a beat, and a node that loses power
closes no connection. So the order to kill the rest of a gang is also a probe: the job keeps the blame only if
every node answers it. A node that does not is left behind, the job restarts without it, and `liveness`
settles the blame when the node turns up or is lost.
"""

import math
from dataclasses import replace

from phalanx_proto.protocol import Cause, Intent, TaskId
from phalanx_scheduler.core.lifecycle import (
    crashes,
    forecasts,
    ledger,
    lemons,
    power,
    predecessors,
    recovery,
    saves,
    strikes,
)
from phalanx_scheduler.core.lifecycle.advice import first_interval_s
from phalanx_scheduler.core.outcome import Refusal, RefusalCode
from phalanx_scheduler.core.records.fleet import Member
from phalanx_scheduler.core.records.reservations import PlacementNow
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model import causes
from phalanx_scheduler.model.attempts import Attempt, Fence, Task, TaskState
from phalanx_scheduler.model.causes import Blame, Trait, blame_for
from phalanx_scheduler.model.formatting import list_names
from phalanx_scheduler.model.jobs import Job, JobState
from phalanx_scheduler.model.topology import common_path
from phalanx_scheduler.placement import devices

SAVE_RECHECK_S = 1.0


def start(state: State, job: Job, placement: PlacementNow) -> None:
    """Start the job's next attempt on the placement that the queue chose."""
    option, proposal = placement.option, placement.proposal
    if option.shape.gpus_per_node != job.shape.gpus_per_node:  # This pool spreads the job's GPUs differently.
        shape = replace(job.shape, nodes=option.shape.nodes, gpus_per_node=option.shape.gpus_per_node)
        job.submission = replace(job.submission, shape=shape)
        state.outcome.revised.append(job)
    nodes = proposal.nodes
    members = [state.fleet.members[name] for name in nodes]
    status = job.status
    status.last_attempt += 1 + status.skip_attempts
    status.skip_attempts = 0
    status.attempts_made += 1
    above = common_path(member.node.inventory.path for member in members)
    attempt = Attempt(
        job_id=job.id,
        number=status.last_attempt,
        tasks={member.name: _task(state, job, member, rank) for rank, member in enumerate(members)},
        within=str(above[-1]) if above else "",
        simulated=any(member.node.inventory.simulated for member in members),
        master_address=members[0].node.inventory.address,
        master_port=members[0].lease_port(),
        predecessor_unconfirmed=status.may_have_a_copy,
        predecessors=predecessors.to_shut_out(state, job),
        save_interval_s=first_interval_s(state, job, nodes),
        placed_at=state.now,
        accelerator=members[0].node.inventory.accelerator,
        backfilled=placement.backfilled,
        guest_of=placement.guest_of,
        quote=placement.quote,
        runner_up=placement.runner_up,
        flows=proposal.flows,
        booked_watts=power.device_watts(job, option),
        circuits=proposal.circuits,
        awaits_circuits=bool(proposal.circuits),
        warning=option.warning or placement.warning,
        is_gated=bool(job.spec.image) or any(each.node.agent.has_prolog for each in members),
        team=job.submission.team,
        waited_from=job.waits_since,
        after=status.waits_after,
        expects_steps=status.step is not None,
        steps_wrap=any(each.steps_wrap for each in state.history.earlier.get(job.id, ())[-1:]),
    )
    status.claim_until, status.freed, status.moves_to = 0.0, (), ()
    status.awaited = status.passed_over = None
    forecasts.on_start(state, job, attempt, option, proposal.links)
    state.transition(job, JobState.STARTING, f"on {list_names(nodes)}", node=nodes[0])
    state.save_attempt(attempt)
    resume(state, attempt)
    state.outcome.uses[job.account] = state.shares.user(job.account)
    state.mark_orders_dirty(attempt)


def _task(state: State, job: Job, member: Member, node_rank: int) -> Task:
    demand = (state.fleet.free.resources(member.name) or member.resources()).demand(job.shape)
    chosen = devices.choose(member.node.inventory, member.free_devices(), demand.gpus)
    return Task(member.name, node_rank, chosen, demand.cpus, demand.memory_bytes, fence=Fence.EXPECTED)


def resume(state: State, attempt: Attempt) -> None:
    """Book the resources and set the timers of an attempt that is new, or was read from the store."""
    job = state.jobs[attempt.job_id]
    state.add_attempt(attempt)
    state.timers.review.set(attempt.job_id, state.listened_s + state.beat_s)
    if attempt.intent is not Intent.RUN:
        _set_stop_deadlines(state, attempt)
    if limit_s := job.spec.time_limit_s:
        ends_at = attempt.placed_at + limit_s - job.status.run_s
        state.timers.job.set(attempt.job_id, ends_at - state.save_lead_s(job))


def task_started(state: State, attempt: Attempt, task: Task, at: float) -> None:
    if attempt.predecessor_unconfirmed and not attempt.partly_started:
        predecessors.mark_shut_out(state, state.jobs[attempt.job_id])
    task.state, attempt.partly_started = TaskState.RUNNING, True
    state.save_attempt(attempt)
    # The last task is likely to report last, which ends the search early.
    tasks = reversed(attempt.tasks.values())
    if attempt.intent is Intent.RUN and all(each.state is not TaskState.PENDING for each in tasks):
        job = state.jobs[attempt.job_id]
        attempt.started_at, job.status.has_run = max(at, attempt.placed_at), True
        state.transition(job, JobState.RUNNING)


def request_save(state: State, job_id: int) -> Refusal | None:
    attempt = state.attempts.get(job_id)
    if attempt is None or attempt.intent is not Intent.RUN:
        return Refusal(RefusalCode.UNSUITABLE, f"job {job_id} is not running, so it has nothing to save")
    if not (attempt.listening or state.jobs[job_id].spec.save_signal):
        return Refusal(
            RefusalCode.UNSUITABLE,
            f"job {job_id} is not listening for requests to save; it must call "
            "phalanx.job.should_save(), or be submitted with --save-signal",
        )
    _ask_to_save(state, attempt)
    return None


def _ask_to_save(state: State, attempt: Attempt) -> None:
    attempt.save_request += 1
    state.save_attempt(attempt)
    state.mark_orders_dirty(attempt)


def enforce_time_limit(state: State, attempt: Attempt) -> None:
    """Ask the job to save as its time limit nears, and stop it once the limit has passed."""
    job = state.jobs[attempt.job_id]
    limit_s, grace_s = job.spec.time_limit_s, job.spec.grace_s
    if limit_s is None or attempt.is_preparing or attempt.intent.exceeds(Intent.SAVE_THEN_STOP):
        return
    ends_at = attempt.placed_at + limit_s - job.status.run_s
    warns_at = ends_at - min(state.save_lead_s(job), limit_s / 2)
    if state.now >= ends_at and attempt.adapter:  # It ends the step that it is in, and saves that.
        stop_after_save(state, attempt, Cause.TIME_LIMIT, "reached its time limit")
        return
    if state.now >= ends_at:
        # A job that could not hear the request to save has its grace after SIGTERM instead, unless it
        # promised another job to be gone.
        kill_after_s = None if attempt.listening or attempt.backfilled else grace_s
        stop(state, attempt, Intent.TERMINATE, Cause.TIME_LIMIT, "reached its time limit", kill_after_s)
        return
    if state.now >= warns_at and not attempt.warned_of_time_limit:
        attempt.warned_of_time_limit = True
        _ask_to_save(state, attempt)
    state.timers.job.set(job.id, ends_at if attempt.warned_of_time_limit else warns_at)


def stop_after_save(state: State, attempt: Attempt, cause: Cause, detail: str, node: str = "") -> None:
    """Stop an attempt in good order, after a save if the job listens for requests.

    `node` is the node that the job must leave, if that is the reason.
    """
    if attempt.intent is not Intent.RUN:
        return
    if blame_for(cause) is Blame.NODE:
        attempt.culprit = node
    if attempt.listening:
        _ask_to_save(state, attempt)
        stop(state, attempt, Intent.SAVE_THEN_STOP, cause, detail)
    else:
        stop(state, attempt, Intent.TERMINATE, cause, detail, state.jobs[attempt.job_id].spec.grace_s)


def saved_for_stop(state: State, attempt: Attempt) -> None:
    state.attempts.health[attempt.job_id].saving_seen_s = -math.inf
    if state.jobs[attempt.job_id].spec.save_signal:
        escalate_stop(state, attempt, Intent.TERMINATE)
    else:  # The job read the notice and is probably exiting, so SIGTERM would only spoil its log.
        state.timers.stop.bring_forward(attempt.job_id, state.listened_s + state.settings.kill_wait_s)


def stop(
    state: State,
    attempt: Attempt,
    intent: Intent,
    cause: Cause,
    detail: str,
    kill_after_s: float | None = None,
) -> None:
    """Begin to end an attempt. The first cause stands, and a later one can only make the stop harsher."""
    if attempt.cause is None:
        attempt.cause, attempt.detail = cause, detail
        state.transition(state.jobs[attempt.job_id], JobState.STOPPING, detail)
    escalate_stop(state, attempt, intent, kill_after_s)


def escalate_stop(
    state: State,
    attempt: Attempt,
    intent: Intent,
    kill_after_s: float | None = None,
    *,
    waits_for_save: bool = True,
) -> None:
    """Order a harsher stop than the present one. A milder intent changes nothing."""
    kill_after_s = state.settings.kill_wait_s if kill_after_s is None else kill_after_s
    cancelled = state.jobs[attempt.job_id].status.cancel_requested
    waits_for_save = waits_for_save and not cancelled and attempt.cause is not Cause.HUNG
    if intent is attempt.intent is Intent.TERMINATE:
        if not (cancelled and (kill_after_s < attempt.kill_after_s or attempt.save_wait_s)):
            return
        kill_after_s = min(kill_after_s, attempt.kill_after_s)
    elif not intent.exceeds(attempt.intent):
        return
    state.attempts.order_to_stop(attempt, intent)
    state.expect_end(attempt)
    state.fleet.touched.update(attempt.tasks)
    if intent is Intent.TERMINATE:
        attempt.kill_after_s = kill_after_s
        saves.begin_termination(state, attempt, waits_for_save=waits_for_save)
    if intent is not Intent.SAVE_THEN_STOP and attempt.stopped_at is None:
        attempt.stopped_at, attempt.stop_epoch = state.now, state.epoch
    state.save_attempt(attempt)
    state.mark_orders_dirty(attempt)
    _set_stop_deadlines(state, attempt)


def _set_stop_deadlines(state: State, attempt: Attempt) -> None:
    settings, job, health = state.settings, state.jobs[attempt.job_id], state.attempts.health[attempt.job_id]
    if health.stopping_since_s is None:
        health.stopping_since_s = state.listened_s
    if attempt.intent is Intent.SAVE_THEN_STOP:
        wait_s = state.save_lead_s(job)
        if causes.has(attempt.cause, Trait.UNHURRIED):  # Nobody is waiting for the node.
            wait_s = max(wait_s, settings.health.move_grace_s)
    else:
        wait_s = settings.cleanup_s + (attempt.kill_after_s if attempt.intent is Intent.TERMINATE else 0)
    state.timers.stop.set(attempt.job_id, state.listened_s + wait_s)
    if attempt.intent is Intent.KILL:
        members = _live_members(state, attempt)
        for member in members:
            if session := member.session:
                session.probes[attempt.job_id] = session.orders_version + 1
        due_s = state.listened_s + settings.probe_s
        # The scheduler has just started, so let them reconnect.
        if not all(member.heard for member in members):
            due_s = max(due_s, settings.suspect_after_beats * settings.beat_s + settings.probe_s)
        state.timers.probe.set(attempt.job_id, due_s)


def stop_timed_out(state: State, attempt: Attempt) -> None:
    if saves.holds_up_stop(state, attempt):
        if attempt.intent is Intent.SAVE_THEN_STOP:
            state.timers.stop.set(attempt.job_id, state.listened_s + SAVE_RECHECK_S)
        else:  # The supervisors wait for the save too, and then need their usual time.
            _set_stop_deadlines(state, attempt)
        return
    if attempt.intent is Intent.SAVE_THEN_STOP:
        escalate_stop(state, attempt, Intent.TERMINATE)
        return
    for member in _live_members(state, attempt):  # Each node stays held until its processes are gone.
        abandon(state, attempt, member)


def probe_timed_out(state: State, attempt: Attempt) -> None:
    """Abandon the tasks of nodes that did not answer the kill order, and blame a crash on those nodes."""
    silent = [m for m in _live_members(state, attempt) if not m.session or attempt.job_id in m.session.probes]
    if silent and attempt.cause is Cause.RANK_FAILED:
        attempt.awaited = [member.name for member in silent]
        attempt.cause, attempt.culprit = Cause.NODE_LOST, silent[0].name
        attempt.detail = f"{silent[0].name} stopped answering"
        for member in silent:
            member.missed_probes.append(attempt)
            if member.session:
                member.session.missed_probe_version = member.session.probes[attempt.job_id]
    for member in silent:
        abandon(state, attempt, member)


def fail(state: State, attempt: Attempt, node: str, cause: Cause, detail: str, at: float) -> None:
    """Stop an attempt that has failed on a node. A fault of the node explains any crash of its peers."""
    at_fault = blame_for(cause) is Blame.NODE
    unexplained = attempt.cause is Cause.RANK_FAILED or bool(attempt.awaited)
    unexplained |= attempt.cause is Cause.HUNG and at_fault
    # After an outage of the scheduler, the time limit may have passed for an attempt that failed long before.
    # Times from different epochs do not compare, since the clock may have been set in between.
    earlier = attempt.stop_epoch == state.epoch and at < (attempt.stopped_at or at)
    came_first = attempt.cause is Cause.TIME_LIMIT and (at_fault or earlier)
    attempt.stopped_at = min(at, attempt.stopped_at or at)
    if attempt.cause is None or came_first or (unexplained and cause is not Cause.RANK_FAILED):
        stop(state, attempt, Intent.KILL, cause, detail)
        attempt.awaited.clear()
        attempt.cause, attempt.detail, attempt.culprit = cause, detail, node if at_fault else ""
        state.save_attempt(attempt)
    escalate_stop(state, attempt, Intent.KILL if at_fault else Intent.TERMINATE, waits_for_save=False)


def abandon(state: State, attempt: Attempt, member: Member) -> None:
    """Go on without a task that may still be alive. `predecessors` keeps the job from running twice."""
    job = state.jobs[attempt.job_id]
    job.status.unconfirmed.append((member.name, attempt.number))
    state.save_job(job)
    member.leftovers.add(TaskId(attempt.job_id, attempt.number))
    if member.session:
        member.session.abandoned_version = member.session.orders_version + 1
    state.fleet.refresh(member)
    task_over(state, attempt, attempt.tasks[member.name], TaskState.ABANDONED)


def task_over(
    state: State, attempt: Attempt, task: Task, how: TaskState = TaskState.ENDED, at: float | None = None
) -> None:
    """Record the end of a task, and end the attempt if that was its last.

    `at` is when the node says that the task ended, which after an outage is long before now.
    """
    task.state = how
    attempt.last_task_ended_at = max(attempt.last_task_ended_at, state.now if at is None else at)
    state.save_attempt(attempt)
    state.mark_orders_dirty(attempt, task.node)
    if not any(each.state.live for each in reversed(attempt.tasks.values())):
        _end(state, attempt)


def _end(state: State, attempt: Attempt) -> None:
    job = state.jobs[attempt.job_id]
    if attempt.cause is None:
        state.transition(job, JobState.STOPPING)
    if attempt.completed and not job.status.requeue_requested:
        attempt.cause, attempt.detail, attempt.culprit = Cause.COMPLETED, "", ""
        attempt.stopped_at = attempt.last_result_at
    attempt.ended_at = min(state.now, max(attempt.last_task_ended_at, attempt.placed_at))
    attempt.stopped_at = attempt.stopped_at or attempt.last_result_at or state.now
    attempt.stopped_at = min(attempt.stopped_at, attempt.ended_at)
    if not attempt.is_preparing:
        job.status.run_s += max(0.0, attempt.stopped_at - attempt.placed_at)
        state.shares.count_mishaps(job, attempt, attempt.stopped_at - attempt.placed_at)

    saves.warn_if_cut_off(state, attempt)
    forecasts.review(state, attempt)
    ledger.book(state, job, attempt)
    state.remove_attempt(attempt)
    lemons.count(state, job, attempt)
    strikes.count(state, job, attempt)
    crashes.suspect(state, job, attempt)
    recovery.decide(state, job, attempt)


def _live_members(state: State, attempt: Attempt) -> list[Member]:
    return [state.fleet.members[task.node] for task in attempt.tasks.values() if task.state.live]


def has_spent_budget(state: State, job: Job) -> bool:
    return job.spec.budget is not None and ledger.spent(state, job) >= job.spec.budget


def enforce_budget(state: State, attempt: Attempt) -> None:
    """Pause a job that has spent its budget, so that it can go on if it is given more."""
    if has_spent_budget(state, job := state.jobs[attempt.job_id]):
        job.status.pause_requested = True
        state.save_job(job)
        how = "stopped" if job.spec.no_restart else "paused"
        why = f"{how} when it had spent a budget of {job.spec.budget:g}"
        stop_after_save(state, attempt, Cause.PAUSED, why)
