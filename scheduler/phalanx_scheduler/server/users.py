"""The `Scheduler` service: what users and administrators call."""

import asyncio
import itertools
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from phalanx_proto.convert import from_message, to_message
from phalanx_proto.v1 import scheduler_pb2 as pb
from phalanx_proto.v1 import scheduler_pb2_grpc
from phalanx_proto.workload import Workload
from phalanx_scheduler.core import events
from phalanx_scheduler.core.cluster import Reply
from phalanx_scheduler.core.fleet import Member
from phalanx_scheduler.core.outcome import Why
from phalanx_scheduler.core.state import State
from phalanx_scheduler.cost.learning import fingerprint
from phalanx_scheduler.model import words
from phalanx_scheduler.model.jobs import Job, JobSpec
from phalanx_scheduler.server import views
from phalanx_scheduler.server.auth import Guard
from phalanx_scheduler.server.driver import Driver
from phalanx_scheduler.server.logs import NODES_MAX, LogRelay
from phalanx_scheduler.server.status import Context, commit, nothing, refuse, refuse_for_store
from phalanx_scheduler.server.telemetry import Telemetry
from phalanx_scheduler.store import backup
from phalanx_scheduler.store.sqlite import FILE_NAME, EventFilter, StoreError

PAGE_MAX = 1000
ATTEMPTS_SHOWN = 100
REQUEST_ID_MAX = 128


class SchedulerService(scheduler_pb2_grpc.SchedulerServicer):
    def __init__(self, driver: Driver, guard: Guard, telemetry: Telemetry, logs: LogRelay, directory: Path):
        self._driver = driver
        self._guard = guard
        self._telemetry = telemetry
        self._logs = logs
        self._directory = directory

    async def SubmitJob(self, request: pb.SubmitJobRequest, context: Context) -> pb.Job:
        if len(request.request_id) > REQUEST_ID_MAX:
            await refuse(context, Why.INVALID, f"request_id may have at most {REQUEST_ID_MAX} characters")

        def view(job: Reply) -> pb.Job:
            assert isinstance(job, Job)
            return views.job_in_full(self._driver.state, job)

        event = events.JobSubmitted(
            self._name(context), request.request_id, from_message(JobSpec, request.spec)
        )
        job = await commit(self._driver, context, event, view)
        is_repeat_with_history = job.restarts or (job.run_s and not job.attempts)
        return await self._view(job.id, context) if is_repeat_with_history else job

    async def GetJob(self, request: pb.GetJobRequest, context: Context) -> pb.Job:
        return await self._view(request.id, context)

    async def ListJobs(self, request: pb.ListJobsRequest, context: Context) -> pb.ListJobsResponse:
        token = request.page_token or "0"
        if not (token.isascii() and token.isdigit() and len(token) < 19):
            await refuse(context, Why.INVALID, "page_token must come from an earlier response")
        after, size = int(token), await _page_size(request.page_size, context)
        async with self._driver.settled() as state:
            if request.include_ended:
                stored = await self._driver.on_disk(self._driver.store.jobs_after, after, size + 1)
                jobs = [state.jobs.get(job.id, job) for job in stored]
            else:
                jobs = list(
                    itertools.islice((job for job in state.jobs.values() if job.id > after), size + 1)
                )
            return pb.ListJobsResponse(
                jobs=[views.job_summary(state, job) for job in jobs[:size]],
                next_page_token=str(jobs[size - 1].id) if len(jobs) > size else "",
            )

    async def WatchJob(self, request: pb.WatchJobRequest, context: Context) -> AsyncIterator[pb.Job]:
        with self._driver.watching(request.id) as changed:
            while True:
                changed.clear()
                view = await self._view(request.id, context)
                yield view
                if view.HasField("ended_at"):
                    return
                await changed.wait()

    async def CancelJob(self, request: pb.CancelJobRequest, context: Context) -> pb.Job:
        await commit(self._driver, context, events.CancelRequested(request.id, self._name(context)), nothing)
        return await self._view(request.id, context)

    async def RequestCheckpoint(self, request: pb.RequestCheckpointRequest, context: Context) -> pb.Job:
        before = await self._view(request.id, context)
        await commit(self._driver, context, events.SaveRequested(request.id), nothing)
        return before

    async def StreamLogs(
        self, request: pb.StreamLogsRequest, context: Context
    ) -> AsyncIterator[pb.StreamLogsResponse]:
        async with self._driver.settled() as state:
            job = await self._find(state, request.id, context)
            attempt = await self._driver.on_disk(self._driver.store.attempt, job.id, request.attempt)
        if attempt is None:
            latest = job.standing.last_attempt
            hint = f"its latest is {latest}" if latest else "it has not started"
            await refuse(context, Why.UNKNOWN, f"job {job.id} has no attempt {request.attempt}; {hint}")
        nodes, procs = list(attempt.tasks), job.procs_per_node
        ranks = range(min(len(nodes), NODES_MAX) * procs)
        if request.HasField("rank"):
            if not 0 <= request.rank < len(nodes) * procs:
                message = (
                    f"job {job.id} has no rank {request.rank}; its ranks are 0 to {len(nodes) * procs - 1}"
                )
                await refuse(context, Why.UNKNOWN, message)
            ranks = range(request.rank, request.rank + 1)
        offsets: dict[str, dict[int, int]] = {}
        for rank in ranks:
            offsets.setdefault(nodes[rank // procs], {})[rank] = max(0, request.offsets.get(rank, 0))
        await self._logs.relay(attempt, offsets, request.follow, context.write)
        if len(nodes) > NODES_MAX and not request.HasField("rank"):
            reason = f"only the first {NODES_MAX} nodes are shown; ask for a later rank by its number"
            yield pb.StreamLogsResponse(gap=pb.LogGap(reason=reason))

    async def ListNodes(self, request: pb.ListNodesRequest, context: Context) -> pb.ListNodesResponse:
        size = await _page_size(request.page_size, context)
        async with self._driver.settled() as state:
            members = state.fleet.members
            names = sorted(name for name in members if name > request.page_token)
            return pb.ListNodesResponse(
                nodes=[
                    views.node_summary(state, members[name], self._telemetry.readings(name))
                    for name in names[:size]
                ],
                next_page_token=names[size - 1] if len(names) > size else "",
            )

    async def GetNode(self, request: pb.GetNodeRequest, context: Context) -> pb.Node:
        async with self._driver.settled() as state:
            member = await _member(state, request.name, context)
            return views.node_in_full(state, member, self._telemetry.readings(member.name))

    async def DrainNodes(self, request: pb.DrainNodesRequest, context: Context) -> pb.DrainNodesResponse:
        await commit(self._driver, context, from_message(events.DrainRequested, request), nothing)
        return pb.DrainNodesResponse()

    async def UndrainNodes(
        self, request: pb.UndrainNodesRequest, context: Context
    ) -> pb.UndrainNodesResponse:
        await commit(self._driver, context, events.UndrainRequested(tuple(request.nodes)), nothing)
        return pb.UndrainNodesResponse()

    async def RetestNodes(self, request: pb.RetestNodesRequest, context: Context) -> pb.RetestNodesResponse:
        await commit(self._driver, context, events.RetestRequested(tuple(request.nodes)), nothing)
        return pb.RetestNodesResponse()

    async def ListEvents(self, request: pb.ListEventsRequest, context: Context) -> pb.ListEventsResponse:
        size = await _page_size(request.page_size, context)
        wanted = EventFilter(
            after_id=request.after_id,
            before_id=request.before_id if request.HasField("before_id") else None,
            newest=request.newest,
            since=request.since.seconds + request.since.nanos / 1e9 if request.HasField("since") else None,
            job_id=request.job_id if request.HasField("job_id") else None,
            node=request.node,
            kind=request.kind,
        )
        async with self._driver.settled() as state:
            if wanted.node:
                await _member(state, wanted.node, context)
            found = await self._driver.on_disk(self._driver.store.events, wanted, size + 1)
        response = pb.ListEventsResponse(more=len(found) > size)
        for event_id, note in sorted(found[:size]):
            response.events.append(to_message(pb.Event, note))
            response.events[-1].id = event_id
        return response

    async def ListCorrections(
        self, request: pb.ListCorrectionsRequest, context: Context
    ) -> pb.ListCorrectionsResponse:
        async with self._driver.settled() as state:
            wanted = fingerprint(state.site.with_own_names(from_message(Workload, request.workload)))
            found = (each for each in state.corrections.values() if each.workload == wanted)
            return pb.ListCorrectionsResponse(corrections=[to_message(pb.Correction, each) for each in found])

    async def Backup(self, request: pb.BackupRequest, context: Context) -> AsyncIterator[pb.BackupResponse]:
        try:
            with tempfile.TemporaryDirectory(prefix="backup-", dir=self._directory) as scratch:
                copy = Path(scratch, FILE_NAME)
                await asyncio.to_thread(
                    backup.copy, self._directory / FILE_NAME, copy, self._driver.clock.now()
                )
                with copy.open("rb") as file:
                    while data := await asyncio.to_thread(file.read, 1 << 20):
                        yield pb.BackupResponse(data=data)
        except (StoreError, OSError) as error:
            await refuse_for_store(context, StoreError(str(error)))

    async def _view(self, job_id: int, context: Context) -> pb.Job:
        async with self._driver.settled() as state:
            job = await self._find(state, job_id, context)
            if job.standing.attempts_made == (job_id in state.attempts):  # It has no ended attempt.
                return views.job_in_full(state, job)
            earlier = await self._driver.on_disk(self._driver.store.attempts, job_id, ATTEMPTS_SHOWN)
            return views.job_in_full(state, job, earlier)

    async def _find(self, state: State, job_id: int, context: Context) -> Job:
        job = state.jobs.get(job_id) or await self._driver.on_disk(self._driver.store.job, job_id)
        if job is None:
            gone = " any more" if 0 < job_id < state.next_job_id else ""
            await refuse(
                context, Why.UNKNOWN, f"there is no job {job_id}{gone}; `phalanx jobs --all` lists them"
            )
        return job

    def _name(self, context: Context) -> str:
        caller = self._guard.caller(context.invocation_metadata())
        assert caller is not None, "the guard lets no stranger through"
        return caller.name


async def _member(state: State, name: str, context: Context) -> Member:
    if name not in state.fleet.members:
        await refuse(context, Why.UNKNOWN, words.unknown("node", name, state.fleet.members))
    return state.fleet.members[name]


async def _page_size(asked: int, context: Context) -> int:
    if asked < 0:
        await refuse(context, Why.INVALID, f"page_size must not be negative, and is {asked}")
    return min(asked or PAGE_MAX, PAGE_MAX)
