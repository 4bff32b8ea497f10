"""This module writes the orders that tell agents which tasks should run.

An agent gets the whole set on a new stream or after a lost message, and otherwise only the changes.
"""

from phalanx_common.inputs import hostlist
from phalanx_proto.protocol import (
    Assignment,
    Cause,
    Companion,
    Companions,
    Container,
    Intent,
    Launch,
    Orders,
    TaskId,
)
from phalanx_proto.records import changed
from phalanx_scheduler.core.lifecycle import advice
from phalanx_scheduler.core.records.fleet import Member, Session
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.attempts import Attempt, Task, TaskState
from phalanx_scheduler.model.jobs import Job
from phalanx_scheduler.placement import devices


def write(state: State) -> None:
    launches: dict[int, Launch] = {}  # This has one node's launch for each job.
    for name in sorted(state.outbox.owed_orders):
        member = state.fleet.members[name]
        if session := member.session:
            state.outcome.orders[session.id] = _orders(state, member, session, launches)
    state.outbox.owed_orders.clear()
    state.outbox.settled.clear()


def _orders(state: State, member: Member, session: Session, launches: dict[int, Launch]) -> Orders:
    dropped: list[TaskId] = []
    if session.whole:
        wanted = member.live_attempts()
    else:
        wanted = []
        for task_id in sorted(session.changed):
            if attempt := member.wanted(task_id):
                wanted.append(attempt)
            else:
                dropped.append(task_id)
    tasks = [
        _assignment(state, each, each.tasks[member.name], launches)
        for each in wanted
        if not (each.awaits_circuits and each.intent is Intent.RUN)
    ]
    session.orders_version += 1
    orders = Orders(
        cluster_id=state.cluster_id,
        epoch=state.epoch,
        version=session.orders_version,
        whole=session.whole,
        tasks=tuple(tasks),
        dropped=tuple(dropped),
        beat_s=state.beat_s,
        may_mend=session.may_mend,
        retest=member.node.retests,
        burn_in=member.burn_in,
        spared=tuple(member.node.strays),
        recall=(min(state.jobs.held_by_restore), max(state.jobs.held_by_restore))
        if session.whole and state.jobs.held_by_restore
        else (),
        companions=_companions(state, member) if session.whole or session.companions_changed else None,
        probe=session.owes_probe,
        settled=tuple(sorted(state.outbox.settled.get(member.name, ()))),
    )
    session.whole = session.companions_changed = session.owes_probe = False
    session.changed.clear()
    return orders


def _companions(state: State, member: Member) -> Companions:
    wanted = []
    for job in (state.jobs[job_id] for job_id in sorted(member.companions)):
        attempt = state.attempts.get(job.id) or state.history.earlier[job.id][-1]
        task = attempt.tasks.get(member.name) or next(iter(attempt.tasks.values()))
        held = _devices_for_standby(member, job, task)
        launch = changed(_launch(state, job, attempt, task), devices=held, predecessors=(), batch=None)
        wanted.append(Companion(job.id, launch, job.status.has_keepers, job.status.warm_after))
    return Companions(tuple(wanted))


def _devices_for_standby(member: Member, job: Job, task: Task) -> tuple[str, ...]:
    """Return the devices that the job's next attempt would get here. Imports must see just those."""
    if job.id in member.attempts:
        return task.devices
    free = member.free_devices()
    return (
        devices.choose(member.node.inventory, free, len(task.devices))
        if len(free) >= len(task.devices)
        else ()
    )


def _assignment(state: State, attempt: Attempt, task: Task, launches: dict[int, Launch]) -> Assignment:
    job = state.jobs[attempt.job_id]
    return Assignment(
        id=TaskId(job.id, attempt.number),
        intent=attempt.intent,
        launch=_launch_like(state, attempt, task, launches) if task.state is TaskState.PENDING else None,
        save_request=attempt.save_request,
        save_interval_s=attempt.save_interval_s,
        kill_after_s=attempt.kill_after_s,
        hung=attempt.cause is Cause.HUNG,
        save_wait_s=attempt.save_wait_s,
        saving=state.attempts.health[job.id].told_of_saving,
        permit=task.permit,
        may_start=attempt.may_start,
        mtbf_s=advice.snapshot_mtbf_s(state, job, attempt) if job.status.has_keepers else 0.0,
        ends_at=attempt.placed_at + job.time_left_s if job.spec.batch and job.time_left_s else 0.0,
    )


def _launch_like(state: State, attempt: Attempt, task: Task, launches: dict[int, Launch]) -> Launch:
    """A gang's launches differ only in the task, so all but the first are copies."""
    if (first := launches.get(attempt.job_id)) is None:
        first = launches[attempt.job_id] = _launch(state, state.jobs[attempt.job_id], attempt, task)
        return first
    return changed(
        first, node_rank=task.node_rank, devices=task.devices, cpus=task.cpus, memory_bytes=task.memory_bytes
    )


def _launch(state: State, job: Job, attempt: Attempt, task: Task) -> Launch:
    spec = job.spec
    return Launch(
        command=spec.command,
        workdir=spec.workdir,
        env=job.environment,
        umask=spec.umask,
        node_rank=task.node_rank,
        nodes=len(attempt.tasks),
        procs_per_node=job.procs_per_node,
        devices=task.devices,
        master_address=attempt.master_address,
        master_port=attempt.master_port,
        checkpoint_dir=job.checkpoint_dir,
        checkpoint_dir_named=bool(spec.checkpoint_dir),
        output_dir=job.output_dir,
        step_pattern=spec.step_pattern,
        save_signal=spec.save_signal,
        predecessor_unconfirmed=attempt.predecessor_unconfirmed,
        unix_user=job.submission.unix_user,
        cpus=task.cpus,
        memory_bytes=task.memory_bytes,
        predecessors=attempt.predecessors,
        owner=job.submission.owner,
        recipe=job.recipe,
        resume=spec.resume,
        fresh=spec.fresh and not job.status.has_run,
        resubmits=spec.resubmits,
        signal_every_s=_signal_every_s(state, job),
        grace_s=spec.grace_s,
        node_list=_node_list(state, attempt),
        is_workstation=len(task.devices) > 1 and spec.procs_per_node is None and not spec.proc_per_gpu,
        adapters=not spec.no_adapters,
        code=job.code,
        batch=spec.batch,
        mpi=spec.mpi,
        takes_input=spec.takes_input,
        secret=job.submission.secret and f"{job.submission.secret}{job.id}",
        has_keepers=job.status.has_keepers and not spec.cold_restarts,
        name=job.name,
        restarts=job.status.attempts_made - 1,
        shell_idle_s=state.settings.shell_idle_s,
        keeps_code=_keeps_code(job),
        addresses=_addresses(state, attempt) if spec.batch and attempt.simulated else (),
        container=Container(spec.image, spec.mounts, job.status.image_digest) if spec.image else None,
        is_gated=attempt.is_gated,
        given_env=job.given_env,
    )


def _keeps_code(job: Job) -> bool:
    spec = job.spec
    is_wanted = spec.batch is not None and "keeps-code" in spec.batch.options and not spec.no_restart
    return is_wanted and not job.code


def _addresses(state: State, attempt: Attempt) -> tuple[str, ...]:
    return tuple(
        state.fleet.members[name].node.inventory.address
        for name in attempt.tasks
        if name in state.fleet.members
    )


def _node_list(state: State, attempt: Attempt) -> str:
    if (health := state.attempts.health.get(attempt.job_id)) is None:
        return ""  # A companion's job is between attempts.
    if len(attempt.tasks) == 1:
        return next(iter(attempt.tasks))
    health.node_list = health.node_list or hostlist.fold(attempt.tasks)
    return health.node_list


def _signal_every_s(state: State, job: Job) -> float:
    """Return the interval between save signals, doubled if the last attempt exited right after its signal.

    A script that finishes just after its first signal seems to exit in answer to it, at every attempt. At
    twice the interval it finishes before any signal comes.
    """
    last = state.history.last.get(job.id)
    may_have_finished = last is not None and last.cause is Cause.EXITED_AFTER_SAVE and last.step is None
    return (job.spec.checkpoint_interval_s or 0.0) * (2 if may_have_finished else 1)
