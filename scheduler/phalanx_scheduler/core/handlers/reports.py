"""This module handles what agents send: who they are, and what has become of their tasks."""

from phalanx_proto.protocol import Cause, Hello, Intent, Report, TaskId, TaskResult, TaskStatus
from phalanx_scheduler.core.events import AgentAttached, AgentDetached, AgentReported
from phalanx_scheduler.core.handlers import liveness, membership, restoring
from phalanx_scheduler.core.health import burn_ins, facility, faults, hangs, review
from phalanx_scheduler.core.lifecycle import (
    attempts,
    late_results,
    ledger,
    power,
    predecessors,
    preparation,
    progress,
    recovery,
    saves,
)
from phalanx_scheduler.core.outcome import Refusal, RefusalCode
from phalanx_scheduler.core.records.fleet import Member, Session
from phalanx_scheduler.core.site import pools
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.attempts import Attempt, Fence, RankFailure, Task, TaskState
from phalanx_scheduler.model.checks import label_problem, node_problem
from phalanx_scheduler.model.nodes import Node, Owner, Supply


def attach(state: State, event: AgentAttached) -> Refusal | None:
    """Accept an agent's Hello. Its node may be new, have rebooted, or have a new agent."""
    hello = event.hello
    if refusal := _refuse(state, hello):
        return refusal
    member, inventory = (
        state.fleet.members.get(hello.node),
        membership.located(state.site, hello.node, hello.inventory),
    )
    if member is None:
        node = Node(hello.node, hello.agent_id, hello.boot_id, inventory, joined_at=state.now)
        member = state.fleet.members[node.name] = Member(node, state.settings.beat_s)
        membership.assign_pool(state, member)
        state.note("node-joined", "", node=node.name)
        state.save_node(member)

    node = member.node
    replaced = node.agent_id != hello.agent_id
    rebooted = not replaced and node.boot_id != hello.boot_id
    if replaced or rebooted:
        liveness.blame_for_good(state, member)
        node.holds.pop(Owner.RECLAIM, None)
        node.last_fault = 0 if replaced else node.last_fault
    if replaced:
        predecessors.mark_beyond_proof(state, member)
    if member.session:
        state.outcome.superseded.append(member.session.id)
    # Someone else turned the node on. It serves until it is idle, like the rest.
    if node.supply is Supply.OFF:
        pools.came_on(state, member)
    member.session = Session(event.session)
    member.clock_error_s = hello.clock_s - state.now
    state.outbox.owed_orders.add(node.name)
    restoring.adopt_strays(state, member, hello)
    # The report comes first, so that a result from before a reboot is kept.
    _apply_report(state, member, hello.report)

    if replaced or rebooted or (node.inventory, node.agent) != (inventory, hello.agent):
        node.agent_id, node.boot_id, node.inventory, node.agent = (
            hello.agent_id,
            hello.boot_id,
            inventory,
            hello.agent,
        )
        membership.assign_pool(state, member)
        if rebooted:
            liveness.lose_tasks(state, member, "rebooted", dead=True)
        elif replaced:
            liveness.lose_tasks(state, member, "has a new agent, which does not know its tasks", dead=False)
        elif _overdrawn(member):
            liveness.lose_tasks(state, member, "came back with less than its jobs were using", dead=False)
        state.save_node(member)
    liveness.watch_after_hello(state, member)
    facility.apply(state, member)
    burn_ins.schedule_routine(state, member)
    state.fleet.refresh(member)
    return None


def report(state: State, event: AgentReported) -> None:
    member = state.fleet.members.get(event.node)
    session = member.session if member else None
    if member and session and session.id == event.session and event.report.version > session.report_version:
        _apply_report(state, member, event.report)


def detach(state: State, event: AgentDetached) -> None:
    """Drop the session. A closed stream proves nothing about the tasks, which outlive their agent."""
    member = state.fleet.members.get(event.node)
    if member and member.session and member.session.id == event.session:
        member.session = None
        if event.fell_silent and not (member.silent or member.leaving):
            member.silent = True  # Its tasks are still given up only by the time since its last report.
            state.note("node-suspect", "has fallen silent, or its relay has", node=member.name)
        state.fleet.refresh(member)


def _refuse(state: State, hello: Hello) -> Refusal | None:
    if problem := node_problem(hello.node, hello.inventory):
        return Refusal(RefusalCode.INVALID, problem)
    agent = hello.agent
    for text in (
        agent.version,
        agent.metrics_address,
        agent.unix_user,
        ",".join(agent.enforces),
        agent.burn_in,
        agent.unconfined,
        agent.runtime,
        *agent.device_files,
    ):
        if problem := label_problem("what an agent says of itself", text):
            return Refusal(RefusalCode.INVALID, problem)
    if hello.cluster_id not in ("", state.cluster_id):
        return Refusal(
            RefusalCode.UNSUITABLE,
            f"this agent belongs to cluster {hello.cluster_id}, and the scheduler to {state.cluster_id}; "
            "to move the node, stop its jobs and give the agent an empty state directory",
        )
    if hello.epoch > state.epoch:
        return Refusal(
            RefusalCode.UNSUITABLE,
            f"this agent has seen epoch {hello.epoch}, and the scheduler is at {state.epoch}, so its state "
            "is an old copy; stop the scheduler and put the copy in place with `phalanx restore`",
        )
    member = state.fleet.members.get(hello.node)
    is_served = member and member.session and not member.silent and member.node.supply is Supply.ON
    if member and is_served and member.node.agent_id != hello.agent_id:
        return Refusal(
            RefusalCode.TAKEN, f"another agent is serving as {hello.node}; give this one its own --name"
        )
    return None


def _overdrawn(member: Member) -> bool:
    devices = set(member.node.inventory.devices)
    return min(member.resources().free) < 0 or any(
        not devices.issuperset(task.devices) for task in member.tasks()
    )


def _apply_report(state: State, member: Member, report: Report) -> None:
    session = member.session
    assert session is not None
    session.report_version = report.version
    liveness.on_report(state, member, report)
    if session.probes:
        session.probes = {
            job: needed for job, needed in session.probes.items() if needed > report.orders_version
        }

    faults.on_report(state, member, report)  # Faults come before tasks, whose crashes they may explain.
    burn_ins.on_report(state, member, report.health.burn_in)
    alive: set[TaskId] = set()  # These tasks still run although the scheduler does not want them.
    for status in report.tasks:
        if status.node_problem:
            preparation.hold_node(state, member, status.node_problem)
        if attempt := member.wanted(status.id):
            _apply_task(state, attempt, attempt.tasks[member.name], status)
        else:
            if status.result:
                late_results.on_report(state, member.name, status, status.result)
            if not status.ended:
                alive.add(status.id)
        if status.ended:
            state.outbox.settled.setdefault(member.name, set()).add(status.id)
            state.outbox.owed_orders.add(member.name)
    if state.jobs.held_by_restore or member.node.strays:
        restoring.on_report(state, member, report.tasks, report.finished)
        if report.whole:
            gone = [each for each in member.node.strays if each not in alive]
            restoring.forget_strays(state, member, gone)
    if alive or member.leftovers:
        leftovers = member.leftovers - {status.id for status in report.tasks if status.ended}
        if report.whole and report.orders_version >= session.abandoned_version:
            leftovers.clear()
        recovery.set_leftovers(state, member, leftovers | alive)
    faults.allow_repair(state, member)

    if report.whole:
        # Orders that were sent a whole beat ago and are still not applied have gone missing.
        if report.orders_version < session.orders_version_at_beat:
            session.whole = True
            state.outbox.owed_orders.add(member.name)
        session.orders_version_at_beat = session.orders_version


def _apply_task(state: State, attempt: Attempt, task: Task, status: TaskStatus) -> None:
    _apply_fence(state, attempt, task, status)
    for remark in status.remark.splitlines():
        if attempt.warn(remark):
            state.save_attempt(attempt)
    if status.code and (job := state.jobs[attempt.job_id]).status.code != status.code:
        job.status.code = status.code
        state.save_job(job)
    if attempt.is_preparing:
        preparation.observe(state, attempt, task, status)
    if status.started and task.state is TaskState.PENDING:
        attempts.task_started(state, attempt, task, _when(state, status, status.started_s))
    if status.progress.silences:
        before = state.attempts.health[attempt.job_id].progress.get(task.node)
        if before is None or status.progress.silences > before.silences:
            liveness.accuse(state, attempt, status.progress.silent_peer)
    progress.record(state, attempt, task, status.progress)
    ledger.observe(state, attempt, status.progress, status.usage)
    if status.usage:
        power.observe(state, attempt, task.node, status.usage)
    review.record(state, attempt, task.node, status)
    if (status.result or status.ended) and task.cause is None:
        result = status.result or TaskResult(None)
        _apply_result(state, attempt, task, result, at=state.now - status.result_age_s)
    saves.observe(state, attempt, task, status.progress)
    if attempt.intent is Intent.SAVE_THEN_STOP and status.progress.answered_request >= attempt.save_request:
        attempts.saved_for_stop(state, attempt)
    if status.ended:
        attempts.task_over(state, attempt, task, at=_when(state, status, status.ended_s))


def _when(state: State, status: TaskStatus, since_launch_s: float | None) -> float:
    """Convert a time that a node measured from the task's launch to the scheduler's clock."""
    if since_launch_s is None:
        return state.now
    return state.now - max(0.0, status.progress.age_s - since_launch_s)


def _apply_fence(state: State, attempt: Attempt, task: Task, status: TaskStatus) -> None:
    """Record whether the task has a fence, and grant any request to run without one.

    The permit goes out after the commit, so a task never runs without a fence unless that is on disk.
    """
    if status.fenced or status.started or status.permit_request:
        fence = Fence.WATCHED if status.fenced else Fence.MISSING
        if fence is not task.fence:
            task.fence = fence
            state.save_attempt(attempt)
            if fence is Fence.MISSING and status.fence_problem:
                attempt.warn(
                    f"it has no fence, so it restarts only once it is known dead: {status.fence_problem}"
                )
    if status.permit_request > task.permit:
        task.permit = status.permit_request
        state.mark_orders_dirty(attempt, task.node)


def _apply_result(state: State, attempt: Attempt, task: Task, result: TaskResult, at: float) -> None:
    cause = task.cause = result.cause or Cause.SUPERVISOR_LOST
    attempt.told_to_stop |= result.told_to_stop or result.answered_signal
    attempt.last_result_at = max(attempt.last_result_at, at)
    state.save_attempt(attempt)
    state.attempts.health[attempt.job_id].overrode_save |= result.save_cut_off
    if cause is Cause.SUPERSEDED:
        late_results.on_successor_result(state, attempt.job_id, result)
    elif cause is Cause.UNFENCED:
        predecessors.mark_unfenced(state, state.jobs[attempt.job_id])
    elif result.answered_signal and attempt.cause is None and not attempt.finished:
        why = "it exited when it was asked to save, without having finished"
        stops_for = Cause.TIME_LIMIT if attempt.warned_of_time_limit else Cause.EXITED_AFTER_SAVE
        attempts.stop(state, attempt, Intent.SAVE_THEN_STOP, stops_for, why)
    if result.told_to_stop and attempt.cause is None:
        detail = f"its task on {task.node} had been stopped, by orders from after the restored backup"
        attempts.fail(state, attempt, task.node, Cause.INTERRUPTED, detail, at)
    if result.stalls and attempt.cause is Cause.HUNG:
        hangs.name_first(state, attempt, task.node, result.stalls)
    if cause is Cause.COMPLETED:
        return
    if result.told_to_stop:  # The task's peers may be waiting for it in a save that can no longer finish.
        attempts.escalate_stop(state, attempt, Intent.TERMINATE, waits_for_save=False)
        return
    if cause is Cause.LAUNCH_FAILED and recovery.launch_may_work_elsewhere(
        state, state.jobs[attempt.job_id], task.node
    ):
        cause = Cause.LAUNCH_REFUSED
    attempts.fail(state, attempt, task.node, cause, result.detail, at)
    # Reports race each other, so the failure that came first may be heard of last.
    is_first = attempt.first_failure is None or at < attempt.first_failure_at
    # A lack of memory may be noticed only after the crashes that it caused.
    if attempt.cause is Cause.OUT_OF_MEMORY:
        earlier = attempt.first_failure and attempt.tasks[attempt.first_failure.node].cause
        is_first = cause is Cause.OUT_OF_MEMORY and (is_first or earlier is not cause)
    if result.rank is not None and (is_first or cause is Cause.LAUNCH_FAILED):
        attempt.first_failure = RankFailure(result.rank, task.node, result.exit_code, result.last_lines)
        attempt.first_failure_at = at
        if attempt.cause is cause:
            attempt.detail = result.detail
