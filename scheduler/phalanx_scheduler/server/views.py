"""This module builds the API's messages for jobs and nodes. `privacy` decides what each viewer gets."""

from collections.abc import Iterable, Sequence

from phalanx_proto.convert import enum_number, set_time, timestamp, to_message
from phalanx_proto.v1 import scheduler_pb2 as pb
from phalanx_proto.v1 import types_pb2
from phalanx_scheduler.core.lifecycle import ledger
from phalanx_scheduler.core.records.fleet import Member
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.attempts import Attempt, recovery_of
from phalanx_scheduler.model.jobs import Job, JobState
from phalanx_scheduler.model.reputation import score
from phalanx_scheduler.server import privacy
from phalanx_scheduler.server.privacy import Viewer

CLOCK_ERROR_MAX_S = 5.0

_JOB_STATES = {state: enum_number(pb.JobState, state) for state in JobState}


def job_summary(state: State, job: Job, viewer: Viewer, into: pb.Job) -> pb.Job:
    """Write a job's summary into a message in place, since a list has thousands."""
    return privacy.redact_job(_summary(state, job, viewer, into), job, viewer)


def _summary(state: State, job: Job, viewer: Viewer, view: pb.Job) -> pb.Job:
    submission, status, spec, shape = job.submission, job.status, job.spec, job.shape
    view.id, view.name, view.owner, view.team = job.id, job.name, submission.owner, submission.team
    view.state = _JOB_STATES[status.state]
    view.reason = privacy.reason(state, job, viewer)
    view.priority, view.preemptible = spec.priority, spec.preemptible
    view.nodes, view.min_nodes = job.most_nodes, shape.nodes
    view.gpus_per_node, view.procs_per_node = shape.gpus_per_node, job.procs_per_node
    set_time(view.submitted_at, submission.at)
    if spec.time_limit_s is not None:
        view.time_limit_s = spec.time_limit_s
    if element := submission.element:
        view.array_id, view.array_index, view.array_size = element.array_id, element.index, element.size
    if status.attempts_made or status.ended_at is not None:
        view.MergeFrom(_progress(state, job))
    return view


def _progress(state: State, job: Job) -> pb.Job:
    """Return the fields of a summary that only a job which has run or ended has."""
    status, attempt = job.status, state.attempts.get(job.id)
    concerns = state.attempts.health[job.id].concerns if attempt else {}
    return pb.Job(
        exit_code=status.exit_code,
        running_nodes=len(attempt.tasks) if attempt else 0,
        ended_at=timestamp(status.ended_at),
        run_s=status.earlier_runs_s
        + status.run_s
        + (max(0.0, state.now - attempt.placed_at) if attempt else 0.0),
        step=status.step,
        checkpoint_step=status.checkpoint_step,
        restarts=max(0, status.attempts_made - 1),
        concerns=[pb.Concern(kind=kind, text=text) for kind, text in concerns.items()],
    )


def job_in_detail(state: State, job: Job, viewer: Viewer, into: pb.Job, latest: Attempt | None) -> None:
    _add_details(state, job, _summary(state, job, viewer, into), latest)
    into.attempts.extend([_attempt(latest, state.now)] if latest else [])
    privacy.redact_job(into, job, viewer)


def _add_details(state: State, job: Job, view: pb.Job, latest: Attempt | None) -> None:
    spec, details = job.spec, view.details
    view.command.extend(spec.command)
    view.workdir = spec.workdir
    task = next(iter(latest.tasks.values())) if latest else None
    details.pool = state.site.pool_name(task.node) if task else spec.pool
    details.cpus_per_node = task.cpus if task else spec.cpus_per_node or 1
    details.memory_per_node_bytes = task.memory_bytes if task else spec.memory_per_node_bytes or 0
    details.array_running, details.no_restart = spec.array_running, spec.no_restart
    details.awaits.extend(job.status.awaits)
    if batch := spec.batch:
        view.batch_options.update(batch.options)
        details.is_batch, details.partition = True, batch.options.get("partition", "")[:64]
        if batch.begin_at:
            set_time(details.begin_at, batch.begin_at)


def job_in_full(state: State, job: Job, viewer: Viewer, earlier: Sequence[Attempt] = ()) -> pb.Job:
    view = _summary(state, job, viewer, pb.Job())
    _add_details(state, job, view, state.attempts.get(job.id) or next(reversed(earlier), None))
    spec = job.spec
    view.objective, view.cost = spec.objective, ledger.spent(state, job)
    if spec.budget is not None:
        view.budget = spec.budget
    if spec.deadline_s is not None:
        view.deadline.FromMicroseconds(round(1e6 * (job.submission.at + spec.deadline_s)))
    if code := job.code:
        view.code.CopyFrom(to_message(types_pb2.Code, code))
    view.image, view.image_digest = spec.image, job.status.image_digest
    view.spares.extend(() if job.status.state.ended else job.status.spares)
    view.checkpoint_dir, view.output_dir = job.checkpoint_dir, job.output_dir
    view.attempts.extend(
        _attempt(attempt, state.now, earlier) for attempt in earlier if attempt.ended_at is not None
    )
    if live := state.attempts.get(job.id):
        view.attempts.append(_attempt(live, state.now, earlier))
        view.checkpoint_interval_s = live.save_interval_s
    if forecast := job.status.forecast:
        steps = 0 if job.status.state.ended or job.spec.workload is None else job.spec.workload.steps
        view.forecast.CopyFrom(
            pb.Forecast(
                model_step_s=forecast.model_step_s,
                step_s=forecast.step_s,
                measured=forecast.measured,
                learned_from=forecast.learned_from,
                bottleneck=forecast.bottleneck,
                memory_gb=forecast.memory_gb,
                left_s=max(0, steps - (job.status.step or 0)) * forecast.step_s if steps else None,
            )
        )
    return privacy.redact_job(view, job, viewer)


def _attempt(attempt: Attempt, now: float, earlier: Sequence[Attempt] = ()) -> pb.Attempt:
    recovery = recovery_of(attempt, earlier)
    ended = attempt.ended_at is not None  # Until the attempt ends, evidence may still change the blame.
    return pb.Attempt(
        number=attempt.number,
        nodes=list(attempt.tasks),
        within=attempt.within,
        simulated=attempt.simulated,
        placed_at=timestamp(attempt.placed_at),
        started_at=timestamp(attempt.started_at),
        ended_at=timestamp(attempt.ended_at),
        cause=enum_number(types_pb2.Cause, attempt.cause if ended else None),
        blame=enum_number(pb.Blame, attempt.blame if ended else None),
        detail=attempt.detail,
        first_failure=to_message(pb.RankFailure, attempt.first_failure) if attempt.first_failure else None,
        resumed_step=attempt.resumed_step,
        step=attempt.step,
        checkpoint_step=attempt.checkpoint_step,
        unsaved_s=attempt.unsaved_s(now),
        warning=attempt.warning,
        quote=to_message(pb.Quote, attempt.quote) if attempt.quote else None,
        runner_up=to_message(pb.Quote, attempt.runner_up) if attempt.runner_up else None,
        circuits=len(attempt.circuits),
        adapter=attempt.adapter,
        snapshot_step=attempt.snapshot_step,
        snapshot_at=timestamp(attempt.snapshot_at),
        snapshot_note=attempt.snapshot_note,
        recovery=to_message(pb.Recovery, recovery) if recovery else None,
    )


def node_summary(
    state: State, member: Member, readings: Iterable[types_pb2.Reading], viewer: Viewer
) -> pb.Node:
    inventory, resources, error_s = member.node.inventory, member.resources(), member.clock_error_s
    skew = f"its clock is {abs(error_s):.0f} s {'ahead of' if error_s > 0 else 'behind'} the scheduler's"
    warnings = [f"would be held by {owner}: {hold.reason}" for owner, hold in member.suppressed_holds.items()]
    if abs(error_s) > CLOCK_ERROR_MAX_S:
        warnings.append(skew)
    view = pb.Node(
        name=member.name,
        pool=member.pool,
        state=enum_number(pb.NodeState, member.state),
        holds=[
            pb.Hold(
                owner=owner,
                reason=hold.reason,
                since=timestamp(hold.since),
                deadline=timestamp(hold.deadline),
            )
            for owner, hold in member.holds.items()
        ],
        path=[to_message(types_pb2.Switch, switch) for switch in inventory.path],
        accelerator=inventory.accelerator,
        simulated=inventory.simulated,
        gpus=resources.total.gpus,
        free_gpus=resources.free.gpus,
        cpus=resources.total.cpus,
        free_cpus=resources.free.cpus,
        memory_bytes=resources.total.memory_bytes,
        free_memory_bytes=resources.free.memory_bytes,
        jobs=sorted(member.attempts),
        readings=() if member.silent or member.name in state.fleet.off else readings,
        warning="; ".join(warnings),
        faults=[to_message(types_pb2.Fault, fault) for fault in member.faults],
        burn_in=_burn_in(member),
        burn_in_at=timestamp(member.node.verdict.at if member.node.verdict else None),
        agent=to_message(types_pb2.Agent, member.node.agent),
        clock_error_s=error_s,
        probation_until=timestamp(member.node.probation_until),
        reputation=to_message(
            pb.Reputation, score(member.node.reputation, state.fleet.reputation, state.now)
        ),
    )
    return privacy.redact_node(view, viewer)


def _burn_in(member: Member) -> str:
    node = member.node
    if node.inventory.devices and not node.agent.burn_in:
        return "it can have none, as its agent finds no PyTorch (burn_in_python), dcgmi or all_reduce_perf"
    return "one is running" if member.burn_in else node.verdict.summary if node.verdict else ""


def node_in_full(
    state: State, member: Member, readings: Iterable[types_pb2.Reading], viewer: Viewer
) -> pb.Node:
    view, inventory = node_summary(state, member, readings, viewer), member.node.inventory
    jobs = {
        device: job for job, each in member.attempts.items() for device in each.tasks[member.name].devices
    }
    files = dict(zip(inventory.devices, member.node.agent.device_files, strict=False))
    view.devices.extend(
        pb.Device(id=each, job_id=jobs.get(each), file=files.get(each, "")) for each in inventory.devices
    )
    for switch in inventory.path:
        if facility := state.facilities.get(switch):
            view.facilities.append(to_message(pb.Facility, facility))
            view.facilities[-1].where.CopyFrom(to_message(types_pb2.Switch, switch))
    return view
