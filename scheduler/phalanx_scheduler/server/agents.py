"""The `Agents` service: each agent's stream becomes events for the core, and carries its orders back."""

import asyncio
import itertools
import math
from collections.abc import AsyncIterator

import grpc

from phalanx_proto.convert import from_message
from phalanx_proto.protocol import Hello, Report
from phalanx_proto.v1 import agents_pb2 as pb
from phalanx_proto.v1 import agents_pb2_grpc
from phalanx_scheduler.core import events
from phalanx_scheduler.core.outcome import Why
from phalanx_scheduler.server.driver import Driver, Outbox
from phalanx_scheduler.server.logs import LogRelay
from phalanx_scheduler.server.status import Context, commit, nothing, refuse
from phalanx_scheduler.server.telemetry import Telemetry


class AgentsService(agents_pb2_grpc.AgentsServicer):
    def __init__(self, driver: Driver, logs: LogRelay, telemetry: Telemetry) -> None:
        self._driver = driver
        self._logs = logs
        self._session_ids = itertools.count(1)
        self._telemetry = telemetry

    async def Attach(  # type: ignore[override]  # gRPC lets a stream be written through its context.
        self, messages: AsyncIterator[pb.AgentMessage], context: Context
    ) -> None:
        first = await anext(messages, pb.AgentMessage())
        if not (
            first.hello.HasField("inventory")
            and first.hello.HasField("report")
            and _is_sound(first.hello.report)
        ):
            await refuse(context, Why.INVALID, "an agent's first message must be a whole Hello")
        hello, session = from_message(Hello, first.hello), next(self._session_ids)
        outbox = self._driver.outboxes[session] = Outbox()
        try:
            await commit(self._driver, context, events.AgentAttached(session, hello), nothing)
            listening = asyncio.create_task(self._listen(messages, session, hello.node, outbox))
            listening.add_done_callback(lambda _: outbox.put_nowait(None))
            try:
                while message := await outbox.get():
                    await context.write(message)
            finally:
                listening.cancel()
        except grpc.aio.InternalError:  # The stream broke under a write.
            return
        finally:
            del self._driver.outboxes[session]
            await self._driver.tell(events.AgentDetached(session, hello.node))

    async def _listen(
        self, messages: AsyncIterator[pb.AgentMessage], session: int, node: str, outbox: Outbox
    ) -> None:
        telemetry_wanted = True
        async for message in messages:
            if not _is_sound(message.report):
                return
            if message.HasField("report"):
                await self._driver.tell(
                    events.AgentReported(session, node, from_message(Report, message.report))
                )
            elif message.HasField("telemetry"):
                self._telemetry.put(node, message.telemetry.readings)
            if telemetry_wanted == self._telemetry.comes_by_broker(node):
                telemetry_wanted = not telemetry_wanted
                outbox.put_nowait(pb.SchedulerMessage(telemetry_wanted=telemetry_wanted))

    async def UploadLogs(
        self, messages: AsyncIterator[pb.UploadLogsRequest], context: Context
    ) -> pb.UploadLogsResponse:
        await self._logs.receive(messages)
        return pb.UploadLogsResponse()


def _is_sound(report: pb.Report) -> bool:
    """A faulty agent must not get a NaN into the store, which could not read it back."""
    return all(
        task.HasField("id")
        and math.isfinite(task.result_age_s + task.progress.checkpoint_age_s)
        and math.isfinite(task.progress.save_s + task.progress.startup_s)
        and math.isfinite(
            task.progress.pace.longest_step_s + task.progress.pace.step_s + task.usage.power_watts
        )
        and math.isfinite(task.progress.age_s + task.progress.last_step_s + task.progress.saving_s)
        for task in report.tasks
    )
