"""`Client` for asyncio. The methods are explained there."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, Self

import grpc

from phalanx import calls, home
from phalanx.logreader import LogReader
from phalanx.values import Correction, Event, Job, LogLine, Node
from phalanx_proto.convert import from_message, to_message
from phalanx_proto.transport import CHANNEL_OPTIONS, authorization
from phalanx_proto.v1 import scheduler_pb2 as pb
from phalanx_proto.v1 import workload_pb2
from phalanx_proto.v1.scheduler_pb2_grpc import SchedulerStub
from phalanx_proto.workload import Workload


class AsyncClient:
    """Make it inside the event loop that will use it."""

    def __init__(
        self,
        address: str | None = None,
        token: str | None = None,
        *,
        retry_s: float = calls.RETRY_S,
        on_outage: Callable[[str], None] | None = None,
    ) -> None:
        credentials = home.find(address, token)
        self.address = credentials.address
        self._metadata = authorization(credentials.token)
        self._retries = partial(calls.Retries, self.address, retry_s, on_outage)
        self._channel = grpc.aio.insecure_channel(self.address, CHANNEL_OPTIONS)
        self._stub: Any = SchedulerStub(self._channel)

    async def submit(self, *, request_id: str | None = None, **keys: object) -> Job:
        return from_message(Job, await self._call(self._stub.SubmitJob, calls.submission(keys, request_id)))

    async def status(self, job_id: int) -> Job:
        return from_message(
            Job, await self._call(self._stub.GetJob, pb.GetJobRequest(id=calls.job_id(job_id)))
        )

    async def jobs(self, *, include_ended: bool = False) -> list[Job]:
        pages = self._pages(self._stub.ListJobs, pb.ListJobsRequest(include_ended=include_ended))
        return [from_message(Job, job) async for page in pages for job in page.jobs]

    async def cancel(self, job_id: int) -> Job:
        return from_message(
            Job, await self._call(self._stub.CancelJob, pb.CancelJobRequest(id=calls.job_id(job_id)))
        )

    async def checkpoint(self, job_id: int) -> Job:
        request = pb.RequestCheckpointRequest(id=calls.job_id(job_id))
        return from_message(Job, await self._call(self._stub.RequestCheckpoint, request))

    async def watch(self, job_id: int, *, timeout_s: float | None = None) -> AsyncIterator[Job]:
        request, retries = pb.WatchJobRequest(id=calls.job_id(job_id)), self._retries()
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        async for message in self._stream(self._stub.WatchJob, lambda: request, retries, job_id, deadline):
            yield from_message(Job, message)

    async def wait(self, job_id: int, *, timeout_s: float | None = None) -> Job:
        [ended] = [job async for job in self.watch(job_id, timeout_s=timeout_s) if job.ended]
        return ended

    async def logs(
        self, job_id: int, *, rank: int | None = None, attempt: int | None = None, follow: bool = False
    ) -> AsyncIterator[LogLine]:
        reader = LogReader(rank, attempt, follow)
        async for job in self.watch(job_id):
            for each in reader.pending(job):
                retries = self._retries()
                if follow:
                    retries.got_through()
                request = partial(reader.request, job, each)
                async for response in self._stream(self._stub.StreamLogs, request, retries, job_id):
                    for line in reader.read(job, each, response):
                        yield line
                for line in reader.finish(each):
                    yield line
            if reader.is_over(job):
                return

    async def nodes(self) -> list[Node]:
        pages = self._pages(self._stub.ListNodes, pb.ListNodesRequest())
        return [from_message(Node, node) async for page in pages for node in page.nodes]

    async def node(self, name: str) -> Node:
        return from_message(
            Node, await self._call(self._stub.GetNode, pb.GetNodeRequest(name=calls.text(name)))
        )

    async def events(
        self,
        *,
        node: str = "",
        job_id: int | None = None,
        kind: str = "",
        since: datetime | None = None,
        after_id: int = 0,
        last: int | None = None,
    ) -> list[Event]:
        pages = calls.EventPages(node, job_id, kind, since, after_id, last)
        while pages.request:
            pages.take(await self._call(self._stub.ListEvents, pages.request))
        return pages.events()

    async def drain(
        self,
        nodes: str | Iterable[str],
        *,
        reason: str = "",
        at_checkpoint: bool = False,
        deadline_s: float | None = None,
    ) -> None:
        await self._call(self._stub.DrainNodes, calls.drain(nodes, reason, at_checkpoint, deadline_s))

    async def retest(self, nodes: str | Iterable[str]) -> None:
        await self._call(self._stub.RetestNodes, pb.RetestNodesRequest(nodes=calls.node_names(nodes)))

    async def undrain(self, nodes: str | Iterable[str]) -> None:
        await self._call(self._stub.UndrainNodes, pb.UndrainNodesRequest(nodes=calls.node_names(nodes)))

    async def corrections(self, workload: Workload) -> list[Correction]:
        request = pb.ListCorrectionsRequest(workload=to_message(workload_pb2.Workload, workload))
        response = await self._call(self._stub.ListCorrections, request)
        return [from_message(Correction, each) for each in response.corrections]

    async def backup(self, path: str | os.PathLike[str]) -> None:
        retries = self._retries()
        while True:
            try:
                with calls.whole_file(Path(path)) as file:
                    async for piece in self._stub.Backup(pb.BackupRequest(), metadata=self._metadata):
                        file.write(piece.data)
                return
            except grpc.RpcError as error:
                await asyncio.sleep(retries.pause_s(error))

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _call(self, method: Any, request: object) -> Any:
        retries = self._retries()
        while True:
            try:
                return await method(request, metadata=self._metadata, timeout=calls.CALL_TIMEOUT_S)
            except grpc.RpcError as error:
                await asyncio.sleep(retries.pause_s(error))

    async def _pages(self, method: Any, request: Any) -> AsyncIterator[Any]:
        while True:
            yield (page := await self._call(method, request))
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def _stream(
        self,
        method: Any,
        request: Callable[[], object],
        retries: calls.Retries,
        job_id: int,
        deadline: float | None = None,
    ) -> AsyncIterator[Any]:
        while True:
            call = method(request(), metadata=self._metadata, timeout=calls.time_left_s(deadline, job_id))
            try:
                async for message in call:
                    retries.got_through()
                    yield message
                return
            except grpc.RpcError as error:
                calls.time_left_s(deadline, job_id)
                await asyncio.sleep(retries.pause_s(error))
            finally:
                call.cancel()
