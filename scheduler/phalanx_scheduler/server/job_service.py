"""This module has the `Scheduler` service and its calls about jobs. It inherits the other calls."""

import bisect
import math
import re
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from dataclasses import replace
from pathlib import Path

from phalanx_common import invitation
from phalanx_proto.convert import from_message, to_message
from phalanx_proto.transport import (
    BATCH_BYTES_MAX,
    BATCH_JOBS_MAX,
    SECRET_VARIABLES,
    TICKET_PREFIX,
    TOKEN_PREFIX,
)
from phalanx_proto.v1 import scheduler_pb2 as pb
from phalanx_proto.v1 import scheduler_pb2_grpc, types_pb2
from phalanx_scheduler.core import events
from phalanx_scheduler.core.cluster import Reply
from phalanx_scheduler.core.handlers import job_control, resubmission
from phalanx_scheduler.core.lifecycle import admission
from phalanx_scheduler.core.outcome import Refusal, RefusalCode
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.access import Role
from phalanx_scheduler.model.jobs import Job, JobSpec
from phalanx_scheduler.model.settings import Settings
from phalanx_scheduler.server import ledger_views, privacy, views
from phalanx_scheduler.server.access import audit
from phalanx_scheduler.server.access.calls import AccessCalls, check_name
from phalanx_scheduler.server.access.certificates import Certificates
from phalanx_scheduler.server.access.groups import LOOKUP_S, Groups
from phalanx_scheduler.server.access.guard import Guard
from phalanx_scheduler.server.access.keyring import Keyring
from phalanx_scheduler.server.cluster_calls import ClusterCalls
from phalanx_scheduler.server.committing import (
    Context,
    commit,
    commit_each,
    forbid,
    note,
    nothing,
    page_size,
    refuse,
)
from phalanx_scheduler.server.driver import Driver
from phalanx_scheduler.server.exchange import Exchange
from phalanx_scheduler.server.logs import NODES_MAX, LogRelay
from phalanx_scheduler.server.site_calls import SiteCalls
from phalanx_scheduler.server.storage_probes import StorageProbes
from phalanx_scheduler.server.telemetry import Telemetry
from phalanx_scheduler.server.tunnels import Tunnels
from phalanx_scheduler.store.batch import read_history, with_history
from phalanx_scheduler.store.interning import Environments

ATTEMPTS_SHOWN = 100
REQUEST_ID_MAX = 128
JOBS_PER_CALL = 10  # This many jobs in a batch cost about as much as one call.

_TOKEN = re.compile(f"{TOKEN_PREFIX}[0-9a-f]{{48}}|(?:{invitation.PREFIX}|{TICKET_PREFIX})[\\w-]{{40}}")
_ControlRequest = (
    events.CancelRequested
    | events.RequeueRequested
    | events.PauseRequested
    | events.ResumeRequested
    | events.UpdateRequested
)


class SchedulerService(ClusterCalls, SiteCalls, AccessCalls, scheduler_pb2_grpc.SchedulerServicer):
    def __init__(
        self,
        driver: Driver,
        keyring: Keyring,
        guard: Guard,
        certificates: Certificates | None,
        telemetry: Telemetry,
        logs: LogRelay,
        tunnels: Tunnels,
        probes: StorageProbes,
        directory: Path,
        read_settings: Callable[[], Settings],
    ) -> None:
        super().__init__(driver, probes, telemetry, directory, read_settings)
        self._keyring, self._certificates = keyring, certificates
        self._guard = guard
        self._logs, self._tunnels = logs, tunnels
        self._environments = Environments()
        self._groups = Groups()

    async def SubmitJob(self, request: pb.SubmitJobRequest, context: Context) -> pb.Job:
        return await self._submit(self._submission(request.request_id, request.spec), context)

    async def SubmitJobs(self, request: pb.SubmitJobsRequest, context: Context) -> pb.SubmitJobsResponse:
        if (count := len(request.jobs)) > BATCH_JOBS_MAX:
            await refuse(
                context, RefusalCode.INVALID, f"a batch may have {BATCH_JOBS_MAX} jobs, not {count:,}"
            )
        if count * pb.SubmitJobsRequest(env=request.env).ByteSize() > BATCH_BYTES_MAX:
            text = f"a batch's environments may have {BATCH_BYTES_MAX >> 20} MiB; send fewer jobs at once"
            await refuse(context, RefusalCode.INVALID, text)
        self._guard.charge(audit.caller(), count / JOBS_PER_CALL)
        env = _without_secrets(request.env)
        batch = [self._submission(job.request_id, job.spec, env) for job in request.jobs]
        for event in batch:
            await self._validate(event, context)
        if groups := await self._groups_of(audit.caller().account, context):
            batch = [replace(event, groups=groups) for event in batch]
        with self._guard.holding(audit.caller(), math.ceil(count / JOBS_PER_CALL)):
            replies = await commit_each(self._driver, context, batch, lambda job: job)
        return pb.SubmitJobsResponse(
            ids=[reply.id if isinstance(reply, Job) else 0 for reply in replies],
            refusals={at: reply.message for at, reply in enumerate(replies) if isinstance(reply, Refusal)},
        )

    async def ResubmitJob(self, request: pb.ResubmitJobRequest, context: Context) -> pb.Job:
        job, changes = await self._find_own(request.id, context), _changes(request.changes)
        element = job.submission.element
        if element and element.array_id == job.id and not request.only:
            async with self._driver.settled() as state:
                jobs = await self._array(state, job.id, 0, element.size, context)
            spec = resubmission.of_array(jobs, changes, fresh=request.fresh, failed=request.failed)
        elif request.failed:
            remedy = f"give its array's id, {element.array_id}, without --only" if element else "leave it out"
            spec = Refusal(
                RefusalCode.INVALID, f"--failed is for a whole array, and not for job {job.id}; {remedy}"
            )
        else:
            spec = resubmission.of_job(job, changes, fresh=request.fresh)
        if isinstance(spec, Refusal):
            await refuse(context, spec.code, spec.message)
        # The copy keeps its owner, or an administrator would run another user's command as themselves.
        first = job.submission
        event = events.JobSubmitted(
            first.owner, request.request_id, spec, unix_user=first.unix_user, secret=secrets.token_hex(16)
        )
        if spec.after_ok or spec.after_any:
            await self._validate_dependencies(event, changes, context)
        return await self._submit(event, context)

    async def _validate_dependencies(
        self, copy: events.JobSubmitted, changes: events.Changes, context: Context
    ) -> None:
        """Refuse a copy with a dependency that cannot be met.

        Admission would refuse it too, but could not tell the user that the dependency was inherited.
        """
        async with self._driver.settled() as state:
            history = await self._driver.on_disk(read_history, state, self._driver.store, [copy])
            known = with_history(state, history, copy)
        refusal = known if isinstance(known, Refusal) else resubmission.unmet_dependency(known, changes)
        if refusal and not history.repeated:
            await refuse(context, refusal.code, refusal.message)

    def _submission(
        self, request_id: str, message: types_pb2.JobSpec, shared_env: dict[str, str] | None = None
    ) -> events.JobSubmitted:
        caller, env = audit.caller(), (shared_env or {}) | _without_secrets(message.env)
        message.ClearField("env")
        # Only ResubmitJob may say that a job has a right to another's checkpoints.
        env = self._environments.shared(caller.name, env)
        spec = from_message(JobSpec, message, env=env, resubmits=0, checkpoint_ids={})
        return events.JobSubmitted(
            caller.name, request_id, spec, unix_user=caller.unix_user, secret=secrets.token_hex(16)
        )

    async def _validate(self, event: events.JobSubmitted, context: Context) -> None:
        await self._check_priority(event.spec.priority, context)
        if len(event.request_id) > REQUEST_ID_MAX:
            await refuse(
                context, RefusalCode.INVALID, f"request_id may have at most {REQUEST_ID_MAX} characters"
            )

    async def _submit(self, event: events.JobSubmitted, context: Context) -> pb.Job:
        await self._validate(event, context)
        if groups := await self._groups_of(event.unix_user or event.owner, context):
            event = replace(event, groups=groups)
        caller = audit.caller()  # `view` runs in the driver's task, which knows no caller.

        def view(job: Reply) -> pb.Job:
            assert isinstance(job, Job)
            return views.job_in_full(self._driver.state, job, caller)

        with self._guard.holding(caller, 1):
            job = await commit(self._driver, context, event, view)
        is_repeat_with_history = job.restarts or (job.run_s and not job.attempts)
        return await self._view(job.id, context) if is_repeat_with_history else job

    async def GetJob(self, request: pb.GetJobRequest, context: Context) -> pb.Job:
        return await self._view(request.id, context)

    async def ListJobs(self, request: pb.ListJobsRequest, context: Context) -> pb.ListJobsResponse:
        token = request.page_token or "0"
        if not (token.isascii() and token.isdigit() and len(token) < 19):
            await refuse(context, RefusalCode.INVALID, "page_token must come from an earlier response")
        after, size = int(token), await page_size(request.page_size, context)
        async with self._driver.settled() as state:
            if request.HasField("array_id"):
                jobs = await self._array(
                    state, request.array_id, after, size + 1, context, ended=request.include_ended
                )
            elif request.include_ended and request.HasField("ended_since"):
                since = request.ended_since.seconds
                stored = await self._driver.on_disk(
                    self._driver.store.recent_jobs_after, after, size + 1, since
                )
                jobs = [state.jobs.get(job.id, job) for job in stored]
            elif request.include_ended:
                stored = await self._driver.on_disk(self._driver.store.jobs_after, after, size + 1)
                jobs = [state.jobs.get(job.id, job) for job in stored]
            else:
                ids = list(state.jobs)  # The ids are in rising order.
                first = bisect.bisect(ids, after)
                jobs = [state.jobs[job_id] for job_id in ids[first : first + size + 1]]
            page = pb.ListJobsResponse(next_page_token=str(jobs[size - 1].id) if len(jobs) > size else "")
            if not request.detailed:
                for job in jobs[:size]:
                    views.job_summary(state, job, audit.caller(), page.jobs.add())
                return page
            stopped = [job for job in jobs[:size] if job.id not in state.attempts]
            earlier = await self._driver.on_disk(self._driver.store.latest_attempts, stopped)
            for job in jobs[:size]:
                latest = state.attempts.get(job.id) or earlier.get(job.id)
                views.job_in_detail(state, job, audit.caller(), page.jobs.add(), latest)
            return page

    async def WatchJob(self, request: pb.WatchJobRequest, context: Context) -> AsyncGenerator[pb.Job, None]:
        with self._driver.watching(request.id) as changed:
            while True:
                changed.clear()
                view = await self._view(request.id, context)
                yield view
                if view.HasField("ended_at"):
                    return
                await changed.wait()

    async def Exchange(  # type: ignore[override]  # gRPC lets a stream be written through its context.
        self, requests: AsyncIterator[pb.ExchangeRequest], context: Context
    ) -> None:
        await Exchange(self._guard, self.SubmitJob, self.WatchJob, context).serve(requests)

    async def CancelJob(self, request: pb.CancelJobRequest, context: Context) -> pb.Job:
        event = events.CancelRequested(request.id, audit.caller().name, request.whole_array)
        async with self._driver.settled() as state:
            is_newer_than_backup = request.id in state.strays and request.id not in state.jobs
        if is_newer_than_backup and audit.caller().role is Role.ADMIN:  # The job's owner is unknown.
            await commit(self._driver, context, event, nothing)
            return pb.Job(id=request.id, state=pb.JOB_STATE_CANCELLED)
        return await self._control(event, context)

    async def CancelUsersJobs(
        self, request: pb.CancelUsersJobsRequest, context: Context
    ) -> pb.CancelUsersJobsResponse:
        await check_name(request.user, context)
        if not (caller := audit.caller()).acts_for(request.user):
            text = f"you are {caller.name}, and only an administrator may cancel {request.user}'s jobs"
            await forbid(self._driver, context, text)
        async with self._driver.settled() as state:
            count = state.jobs.count_by_owner[request.user]
        if count:
            await commit(
                self._driver, context, events.OwnersJobsCancelled(request.user, caller.name), nothing
            )
        return pb.CancelUsersJobsResponse(jobs=count)

    async def PauseJob(self, request: pb.PauseJobRequest, context: Context) -> pb.Job:
        return await self._control(
            events.PauseRequested(request.id, audit.caller().name, request.whole_array), context
        )

    async def ResumeJob(self, request: pb.ResumeJobRequest, context: Context) -> pb.Job:
        return await self._control(
            events.ResumeRequested(request.id, request.whole_array, request.confirm_dead), context
        )

    async def RequeueJob(self, request: pb.RequeueJobRequest, context: Context) -> pb.Job:
        return await self._control(
            events.RequeueRequested(request.id, audit.caller().name, request.attempt), context
        )

    async def Connect(  # type: ignore[override]  # gRPC lets a stream be written through its context.
        self, requests: AsyncIterator[pb.ConnectRequest], context: Context
    ) -> None:
        first = await anext(requests, pb.ConnectRequest())
        job = await self._find_own(first.id, context)
        if not first.is_input or job.submission.owner != audit.caller().name:
            note(self._driver, context, f"job {job.id}, of {job.submission.owner}")
        await self._tunnels.serve_visitor(first, requests, context)

    async def UpdateJob(self, request: pb.UpdateJobRequest, context: Context) -> pb.Job:
        if "priority" in request.changes.fields:
            await self._check_priority(request.changes.spec.priority, context)
        caller, job = audit.caller(), (await self._find_own(request.id, context)).submission
        event = events.UpdateRequested(
            request.id,
            caller.name,
            _changes(request.changes),
            request.whole_array,
            by_admin=caller.role is Role.ADMIN,
            groups=await self._groups_of(job.unix_user or job.owner, context),
        )
        return await self._control(event, context)

    async def ExplainJob(self, request: pb.ExplainJobRequest, context: Context) -> pb.Explanation:
        is_dry_run = request.HasField("spec")
        groups = await self._groups_of(audit.caller().account, context) if is_dry_run else frozenset()
        async with self._driver.settled() as state:
            if is_dry_run:
                event = replace(self._submission("", request.spec), groups=groups)
                history = await self._driver.on_disk(read_history, state, self._driver.store, [event])
                known = with_history(state, history, event)
                jobs = known if isinstance(known, Refusal) else admission.prepare(state, known)
                if isinstance(jobs, Refusal):
                    await refuse(context, jobs.code, jobs.message)
            else:
                jobs = [await self._find(state, request.id, context)]
            return to_message(pb.Explanation, privacy.explanation(state, jobs[0], audit.caller()))

    async def GetGoodput(self, request: pb.GetGoodputRequest, context: Context) -> pb.Goodput:
        async with self._driver.settled() as state:
            job = await self._find(state, request.id, context)
            stored = await self._driver.on_disk(self._driver.store.attempts, job.id, ATTEMPTS_SHOWN)
            return ledger_views.goodput(state, job, stored)

    async def RequestCheckpoint(self, request: pb.RequestCheckpointRequest, context: Context) -> pb.Job:
        await self._find_own(request.id, context)
        before = await self._view(request.id, context)
        await commit(self._driver, context, events.SaveRequested(request.id), nothing)
        return before

    async def StreamLogs(
        self, request: pb.StreamLogsRequest, context: Context
    ) -> AsyncIterator[pb.StreamLogsResponse]:
        job = await self._find_own(request.id, context)
        if job.submission.owner != audit.caller().name:
            note(self._driver, context, f"job {job.id}")
        async with self._driver.settled():
            attempt = await self._driver.on_disk(self._driver.store.attempt, job.id, request.attempt)
        if attempt is None:
            latest = job.status.last_attempt
            hint = f"its latest is {latest}" if latest else "it has not started"
            await refuse(
                context, RefusalCode.UNKNOWN, f"job {job.id} has no attempt {request.attempt}; {hint}"
            )
        nodes = list(attempt.tasks)
        procs = attempt.gpus // len(nodes) if job.spec.proc_per_gpu else job.procs_per_node
        ranks = range(min(len(nodes), NODES_MAX) * procs)
        if request.HasField("rank"):
            if not 0 <= request.rank < len(nodes) * procs:
                message = (
                    f"job {job.id} has no rank {request.rank}; its ranks are 0 to {len(nodes) * procs - 1}"
                )
                await refuse(context, RefusalCode.UNKNOWN, message)
            ranks = range(request.rank, request.rank + 1)
        offsets: dict[str, dict[int, int]] = {}
        for rank in ranks:
            offsets.setdefault(nodes[rank // procs], {})[rank] = max(0, request.offsets.get(rank, 0))
        await self._logs.relay(attempt, offsets, request.follow, context.write)
        if len(nodes) > NODES_MAX and not request.HasField("rank"):
            reason = f"only the first {NODES_MAX} nodes are shown; ask for a later rank by its number"
            yield pb.StreamLogsResponse(gap=pb.LogGap(reason=reason))

    async def _control(self, event: _ControlRequest, context: Context) -> pb.Job:
        await self._find_own(event.job_id, context)
        await commit(self._driver, context, event, nothing)
        return await self._view(event.job_id, context)

    async def _array(
        self, state: State, array_id: int, after: int, most: int, context: Context, *, ended: bool = True
    ) -> list[Job]:
        """Return up to `most` of the array's jobs whose ids are above `after`."""
        if array := state.jobs.arrays.get(array_id):
            size = array.size
        else:
            element = (await self._find(state, array_id, context)).submission.element
            if element is None or element.array_id != array_id:
                await refuse(context, RefusalCode.UNKNOWN, f"job {array_id} is not the first of an array")
            size = element.size
        ids = range(max(after + 1, array_id), array_id + size)
        if not ended or (array and array.live == size):
            return [state.jobs[each] for each in ids if each in state.jobs][:most]
        stored = await self._driver.on_disk(self._driver.store.jobs_after, ids.start - 1, min(most, len(ids)))
        return [state.jobs.get(job.id, job) for job in stored if job.id in ids]

    async def _view(self, job_id: int, context: Context) -> pb.Job:
        async with self._driver.settled() as state:
            job = await self._find(state, job_id, context)
            earlier = []
            if job.status.attempts_made > (job_id in state.attempts):
                earlier = await self._driver.on_disk(self._driver.store.attempts, job_id, ATTEMPTS_SHOWN)
            return views.job_in_full(state, job, audit.caller(), earlier)

    async def _find_own(self, job_id: int, context: Context) -> Job:
        """Return the job, and end the call unless the caller owns it or is an administrator."""
        async with self._driver.settled() as state:
            job = await self._find(state, job_id, context)
        if not audit.caller().acts_for(job.submission.owner):
            await forbid(
                self._driver,
                context,
                f"job {job.id} is {job.submission.owner}'s; ask them, or an administrator",
            )
        return job

    async def _groups_of(self, account: str, context: Context) -> frozenset[str]:
        """Guessing would put the job in the wrong team, so the call ends if the groups cannot be had."""
        try:
            return await self._groups.of(account, self._driver.settings)
        except TimeoutError:
            text = f"the scheduler's host did not find the Unix groups of {account} in {LOOKUP_S:g} s"
            await refuse(context, RefusalCode.UNSUITABLE, f"{text}; try again, or tell its administrator")

    async def _check_priority(self, priority: int, context: Context) -> None:
        caller = audit.caller()
        most = (
            self._driver.settings.limits.max_priority if caller.max_priority is None else caller.max_priority
        )
        if caller.role is not Role.ADMIN and priority > most:
            text = (
                f"{caller.name} may give a priority of at most {most}; an administrator can give a job more"
            )
            await forbid(self._driver, context, text)

    async def _find(self, state: State, job_id: int, context: Context) -> Job:
        job = state.jobs.get(job_id) or await self._driver.on_disk(self._driver.store.job, job_id)
        if job is None:
            gone = " any more" if 0 < job_id < state.jobs.next_id else ""
            await refuse(
                context,
                RefusalCode.UNKNOWN,
                f"there is no job {job_id}{gone}; `phalanx jobs --all` lists them",
            )
        return job


def _without_secrets(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the environment without any token, whatever its variable is called."""
    env = {name: variables[name] for name in variables if name not in SECRET_VARIABLES}
    if not _TOKEN.search("\n".join(env.values())):
        return env
    return {name: value for name, value in env.items() if not _TOKEN.search(value)}


def _changes(message: pb.Changes) -> events.Changes:
    # Any longer list has a field that is refused.
    most = len(job_control.CHANGEABLE) + len(resubmission.DEPENDENCIES) + 1
    return events.Changes(from_message(JobSpec, message.spec), tuple(dict.fromkeys(message.fields))[:most])
