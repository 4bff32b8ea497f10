"""Keeps the agent's one stream to the scheduler connected, directly or through a relay.

Logs and sessions go on a second connection, which is always direct.
"""

import asyncio
import contextlib
import itertools
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
import structlog

from phalanx_agent import storage_check, tunnels
from phalanx_agent.node import Config, Node
from phalanx_agent.reconciler import ForeignOrdersError, Reconciler
from phalanx_agent.relaying.lane import Lane
from phalanx_agent.relaying.relay import Relay
from phalanx_agent.supervisor import logs, records
from phalanx_proto.convert import from_message, to_message
from phalanx_proto.protocol import Hello, Orders, Reading, Report, TaskId
from phalanx_proto.transport import authorization, digest, mistrust
from phalanx_proto.v1 import agents_pb2 as pb
from phalanx_proto.v1 import agents_pb2_grpc, types_pb2

BACKOFF_MIN_S, BACKOFF_MAX_S = 0.05, 1.0
LEAVE_TIMEOUT_S = 1.0
JOIN_S = 30.0
LOG_POLL_S = 0.1
LOG_CHUNK_BYTES = 256 << 10

# Retrying cannot fix these errors. An agent that has connected before or has tasks retries even so.
_REFUSALS = {
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.ALREADY_EXISTS,
}

_Ending = str | grpc.aio.AioRpcError

log = structlog.get_logger()


class RefusedError(Exception):
    """The scheduler has refused this agent. The message says why."""


class Link:
    def __init__(
        self,
        config: Config,
        node: Node,
        reconciler: Reconciler,
        on_orders: Callable[[Orders], None],
        sample_hardware: Callable[[], Awaitable[None]],
    ):
        self.connected = False
        self.connections = 0
        self._config = config
        self._node = node
        self._reconciler = reconciler
        self._on_orders = on_orders
        self._sample_hardware = sample_hardware
        self._telemetry_wanted = True
        self._metadata = authorization(config.token)
        self._wake = asyncio.Event()
        self._readings: list[Reading] | None = None
        self._replies: list[pb.StorageReply] = []
        self._leaving = False
        self._bulk: grpc.aio.Channel | None = None
        self._relay: Relay | None = None  # This agent is a relay,
        self._relay_order: pb.RelayOrder | None = None  # or it has one.
        self._next_lane: Lane | None = None

    def wake(self) -> None:
        """Wakes the sender, because the reconciler may have something to report."""
        self._wake.set()

    def offer(self, readings: list[Reading]) -> None:
        """Queues readings for the next beat, in place of any that are unsent."""
        self._readings = readings

    async def leave(self) -> None:
        """Tell the scheduler that the coming silence is a restart."""
        self._leaving = True
        self.wake()
        deadline = time.monotonic() + LEAVE_TIMEOUT_S
        while self.connected and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    async def run(self) -> None:
        route = self._config.scheduler
        async with contextlib.AsyncExitStack() as held:
            channels = {
                address: [
                    await held.enter_async_context(route.channel(address, grpc.aio))
                    for _ in ("control", "bulk")
                ]
                for address in route.addresses
            }
            background = await held.enter_async_context(asyncio.TaskGroup())
            job_calls = tunnels.JobCalls(
                self._node, self._metadata, lambda: self._bulk if self.connected else None
            )
            held.callback(background.create_task(job_calls.serve()).cancel)
            backoff_s, last_errors = BACKOFF_MIN_S, dict[str, str]()
            for address, (control, bulk) in itertools.cycle(channels.items()):
                self._bulk = bulk
                problem = await self._serve(control, address, background)
                if self.connected:
                    backoff_s, last_errors = BACKOFF_MIN_S, {}
                    self._relay_order = self._relay_order if self._next_lane else None
                self.connected = False
                # A node waits at its relay for a scheduler that is down, and only now and then looks itself.
                answered_at = time.monotonic()
                while not self._leaving and (lane := self._next_lane or await self._open_lane(answered_at)):
                    self._next_lane = None
                    self._bulk = channels[lane.scheduler][1] if lane.scheduler in channels else self._bulk
                    await self._run_stream(lane, lane.scheduler, background, None)
                    was_answered, self.connected, problem = self.connected, False, "its relay has failed"
                    backoff_s, answered_at = BACKOFF_MIN_S if was_answered else backoff_s, lane.answered_at
                    if not (was_answered and lane.was_closed_by_relay):
                        break
                if self._leaving:
                    return
                if problem != last_errors.get(address):
                    last_errors[address] = problem
                    log.warning("disconnected", scheduler=address, error=problem)
                # The jitter keeps a whole fleet from reconnecting at once.
                await asyncio.sleep(random.uniform(0.5, 1) * backoff_s / len(channels))
                backoff_s = min(2 * backoff_s, BACKOFF_MAX_S)

    async def _serve(self, control: grpc.aio.Channel, address: str, background: asyncio.TaskGroup) -> str:
        """Attaches to one scheduler, joining first if it must. Returns why the stream ended."""

        def attach() -> Awaitable[_Ending]:
            return self._run_stream(
                _stub(control).Attach(metadata=self._metadata), address, background, control
            )

        config, ended = self._config, await attach()
        if (
            isinstance(ended, grpc.aio.AioRpcError)
            and ended.code() is grpc.StatusCode.UNAUTHENTICATED
            and config.join_token
        ):
            request = pb.JoinRequest(node=config.name, digest=digest(config.token))
            try:
                await _stub(control).Join(request, metadata=authorization(config.join_token), timeout=JOIN_S)
                ended = await attach()
            except grpc.aio.AioRpcError as error:
                ended = error
        if isinstance(ended, str):
            return ended
        details = ended.details() or ""
        if self._relay and ended.code() in _REFUSALS:  # Its neighbours would wait here for a scheduler.
            self._relay.close()
            self._relay = None
        if (ended.code() in _REFUSALS or mistrust(details)) and not (
            self.connections or self._reconciler.observed
        ):
            said = f"cannot be trusted: {why}" if (why := mistrust(details)) else f"said: {details}"
            raise RefusedError(f"the scheduler at {config.scheduler} {said}")
        return mistrust(details) or details

    async def _run_stream(
        self, call: Any, address: str, background: asyncio.TaskGroup, direct: grpc.aio.Channel | None
    ) -> _Ending:
        """Runs one stream until it ends, and returns why it did."""
        async with asyncio.TaskGroup() as group:  # If the sender crashed unnoticed, the node would look dead.
            sending, relaying = group.create_task(self._send_reports(call)), None
            try:
                async for message in call:
                    is_first = not self.connected
                    self._hear(message, background)
                    if not direct or (relaying and not relaying.done()):
                        continue
                    if message.be_relay or (self._relay and (is_first or message.HasField("use_relay"))):
                        relaying = group.create_task(self._be_relay(direct, address))
                    elif message.HasField("use_relay"):
                        relaying = group.create_task(self._move_to(message.use_relay))
            except ForeignOrdersError as error:
                return str(error)
            except grpc.aio.AioRpcError as error:
                return error
            finally:
                for each in filter(None, (sending, relaying, call)):
                    each.cancel()
        return "the scheduler closed the stream"

    def _hear(self, message: pb.SchedulerMessage, background: asyncio.TaskGroup) -> None:
        if not self.connected:
            self.connected, self.connections = True, self.connections + 1
            self.wake()
            log.info("connected", scheduler=str(self._config.scheduler))
        assert self._bulk is not None
        match message.WhichOneof("kind"):
            case "orders":
                self._on_orders(from_message(Orders, message.orders))
            case "log_request":
                background.create_task(self._upload(self._bulk, message.log_request))
            case "storage_probe":
                background.create_task(self._check_storage(message.storage_probe))
            case "tunnel_request":
                request = message.tunnel_request
                background.create_task(tunnels.carry_session(self._node, self._bulk, self._metadata, request))
            case "telemetry_wanted":
                self._telemetry_wanted = message.telemetry_wanted

    async def _be_relay(self, direct: grpc.aio.Channel, address: str) -> None:
        if self._relay is None:
            relay = Relay()
            try:
                await relay.listen(self._node.inventory.address)
            except OSError as error:  # The scheduler then asks another node.
                log.warning("relay-not-started", error=str(error))
                return
            self._relay = relay
            log.info("relaying", port=relay.port)
        if await self._relay.carry(_stub(direct).Relay(metadata=self._metadata), address):
            self._relay.close()
            self._relay = None

    async def _move_to(self, order: pb.RelayOrder) -> None:
        """The direct stream is given up only once the relay has answered."""
        self._relay_order = order
        self._next_lane = await self._open_lane(time.monotonic())
        log.info("relay-chosen" if self._next_lane else "relay-unreachable", host=order.host, port=order.port)
        self.wake()

    async def _open_lane(self, answered_at: float) -> Lane | None:
        if self._relay_order is None:
            return None
        return await Lane.open(
            self._relay_order,
            self._node.name,
            self._config.token,
            lambda: self._reconciler.beat_s,
            answered_at,
        )

    async def _send_reports(self, call: Any) -> None:
        reconciler = self._reconciler

        async def send(
            report: Report, telemetry: pb.Telemetry | None = None, *, can_wait: bool = False
        ) -> None:
            message = pb.AgentMessage(report=to_message(pb.Report, report), telemetry=telemetry)
            await (call.write(message, can_wait=can_wait) if isinstance(call, Lane) else call.write(message))

        self._telemetry_wanted = True
        try:
            while reconciler.take_crash():
                await self._sample_hardware()
            hello = to_message(pb.Hello, self._hello())
            await call.write(pb.AgentMessage(hello=hello, telemetry=self._take_telemetry()))
            beat_at = time.monotonic()
            # No beat is sent until the scheduler answers, since a busy one would find them piled up unread.
            while not (self.connected or self._leaving):
                self._wake.clear()
                await self._wake.wait()
            while not (self._leaving or self._next_lane):
                self._wake.clear()
                now = time.monotonic()
                if reconciler.take_crash():
                    await self._sample_hardware()
                elif now >= beat_at + reconciler.beat_s:
                    beat_at, can_wait = now, not reconciler.has_news
                    await send(reconciler.beat(now), self._take_telemetry(), can_wait=can_wait)
                elif report := reconciler.urgent_report(now):
                    await send(report)
                elif self._replies:
                    await call.write(pb.AgentMessage(storage_reply=self._replies.pop()))
                else:
                    alarm = asyncio.get_running_loop().call_later(
                        beat_at + reconciler.beat_s - now, self.wake
                    )
                    await self._wake.wait()
                    alarm.cancel()
            if self._leaving:
                await send(reconciler.beat(time.monotonic(), leaving=True))
            await call.done_writing()
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            pass  # The reader sees the same failure, with its reason.

    def _take_telemetry(self) -> pb.Telemetry | None:
        if self._readings is None or not self._telemetry_wanted:
            return None
        readings, self._readings = self._readings, None
        return pb.Telemetry(readings=[to_message(types_pb2.Reading, each) for each in readings])

    def _hello(self) -> Hello:
        node, cluster_epoch = self._node, self._reconciler.cluster_epoch
        return Hello(
            node=node.name,
            agent_id=node.identity.agent_id,
            boot_id=node.boot_id,
            cluster_id=cluster_epoch.cluster_id,
            epoch=cluster_epoch.epoch,
            inventory=node.inventory,
            report=self._reconciler.connect(time.monotonic()),
            clock_s=time.time(),
            agent=node.agent,
        )

    async def _check_storage(self, probe: pb.StorageProbe) -> None:
        answer = await storage_check.answer(probe, self._node.name)
        self._replies.append(pb.StorageReply(request_id=probe.request_id, answer=answer))
        self.wake()

    async def _upload(self, channel: grpc.aio.Channel, request: pb.LogRequest) -> None:
        call = _stub(channel).UploadLogs(metadata=self._metadata, wait_for_ready=True)
        try:
            async for message in self._log_messages(request, call.done):
                await call.write(message)
            await call.done_writing()
            await call
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError, OSError):
            call.cancel()  # The reader has gone, or the scheduler will ask again.

    async def _log_messages(
        self, request: pb.LogRequest, unwanted: Callable[[], bool]
    ) -> AsyncIterator[pb.UploadLogsRequest]:
        task_id, offsets = from_message(TaskId, request.task), dict(request.offsets)
        directory = self._node.task_dir(task_id)
        yield pb.UploadLogsRequest(request_id=request.request_id)
        while not unwanted():
            task = self._reconciler.observed.get(task_id)
            if task is None and not directory.exists():
                yield pb.UploadLogsRequest(
                    missing=f"{self._node.name} has no logs of that attempt, or no longer"
                )
                return
            is_running = task is not None and not task.status.ended
            may_grow = request.follow and is_running
            # The ends are read first, so that output printed in between is not counted as lost.
            ends = {} if may_grow else await asyncio.to_thread(logs.ends, directory / records.LOGS)
            pieces = await asyncio.to_thread(logs.read, directory / records.LOGS, offsets, LOG_CHUNK_BYTES)
            for rank, offset, data in pieces:
                yield pb.UploadLogsRequest(chunk=types_pb2.LogChunk(rank=rank, offset=offset, data=data))
            if not (pieces or may_grow):
                node, missing = self._node.name, ""
                if lost := sum(max(0, ends.get(rank, 0) - offset) for rank, offset in offsets.items()):
                    missing = f"the last {lost:,} bytes were lost to a full disk on {node}"
                elif not is_running and await asyncio.to_thread(logs.is_open, directory / records.LOGS):
                    missing = f"the log was cut short when {node}, or the task's supervisor there, went down"
                yield pb.UploadLogsRequest(complete=not missing, missing=missing)
                return
            if not pieces:
                await asyncio.sleep(LOG_POLL_S)


def _stub(channel: grpc.aio.Channel) -> Any:
    return agents_pb2_grpc.AgentsStub(channel)
