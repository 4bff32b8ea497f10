"""An agent that is only its link: a connection of its own, with the real one's options, back-off and beats.

It runs nothing. Its tasks start and stop at once, and report steps, pace and usage as a trainer's do. Each
beat carries a full reading of every device. One that is told to relay runs the real relay, but its neighbours
reach it in memory, since one process could not play 16,000 pings a second over sockets.
"""

import asyncio
import contextlib
import os
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

import grpc

from benchmarks.scale import estate
from phalanx_agent.link import BACKOFF_MAX_S, BACKOFF_MIN_S
from phalanx_agent.relaying.relay import Relay
from phalanx_agent.relaying.wire import PING, SILENT_PINGS
from phalanx_proto.convert import to_message
from phalanx_proto.protocol import Reading, Report, TaskId
from phalanx_proto.sealing import Seal
from phalanx_proto.transport import NONCE_BYTES, Route, authorization, digest
from phalanx_proto.v1 import agents_pb2 as pb
from phalanx_proto.v1 import agents_pb2_grpc, types_pb2

STEP_S, WATTS = 2.0, 600.0


_relays: dict[bytes, "LightAgent"] = {}  # The key is the password.


class LightLane:
    def __init__(self, relay: Relay, node: str, token: str) -> None:
        self._relay, self._token, self._parcels = relay, token, asyncio.Queue()
        self._head = pb.Parcel(node=node, nonce=os.urandom(NONCE_BYTES))
        self._number = relay.admit(self)

    async def wait_for_greeting(self) -> bool:
        if greeting := await self._parcels.get():
            self._seal = Seal(digest(self._token), greeting.nonce, self._head.nonce, is_node=True)
        return bool(greeting)

    def send(self, parcel: pb.Parcel) -> None:
        if parcel is not PING:
            self._parcels.put_nowait(parcel)

    def close(self) -> None:
        self._parcels.put_nowait(None)

    def ping(self) -> None:
        self._relay.hear(self._number, PING)

    def cancel(self) -> None:
        self._relay.drop(self._number)

    async def write(self, message: pb.AgentMessage, *, can_wait: bool = False) -> None:
        parcel, self._head = self._head, pb.Parcel()
        parcel.sealed, parcel.can_wait = self._seal.close(message.SerializeToString()), can_wait
        self._relay.hear(self._number, parcel)

    async def __aiter__(self) -> AsyncIterator[pb.SchedulerMessage]:
        while parcel := await self._parcels.get():
            yield pb.SchedulerMessage.FromString(self._seal.open(parcel.sealed))


class LightAgent:
    def __init__(self, number: int, made: estate.Estate, is_frozen: Callable[[], bool]) -> None:
        self.epoch = 0  # Of the scheduler whose orders it has on its present stream.
        self._is_frozen = is_frozen
        hello = estate.hello(number, Report(0, True, (), 0, 1.0))
        self._token = made.token(hello.node)
        self._hello, self._metadata = to_message(pb.Hello, hello), authorization(self._token)
        self.lane: LightLane | None = None
        self.relay: Relay | None = None
        self._its_relay: LightAgent | None = None
        self._unanswered_pings = 0
        self._telemetry = pb.Telemetry(readings=map(_reading, hello.inventory.devices))
        self._beat = pb.AgentMessage(report=self._hello.report, telemetry=self._telemetry)
        self._tasks = {task: _status(task) for task in made.running[hello.node]}
        self._began = dict.fromkeys(self._tasks, time.monotonic())
        self._news, self._ordered = asyncio.Event(), asyncio.Event()

    async def run(self, address: str) -> None:
        async with Route((address,)).channel(address, grpc.aio) as channel:
            self._stub, backoff_s = agents_pb2_grpc.AgentsStub(channel), BACKOFF_MIN_S
            while True:
                if await self._serve(self._stub.Attach(metadata=self._metadata)):
                    backoff_s = BACKOFF_MIN_S
                while self._its_relay:
                    lane = self.lane = LightLane(self._its_relay.relay, self._hello.node, self._token)
                    if not (await lane.wait_for_greeting() and await self._serve(lane)):
                        self.lane = self._its_relay = None
                    if self._is_frozen():
                        return
                await asyncio.sleep(random.uniform(0.5, 1) * backoff_s)
                backoff_s = min(2 * backoff_s, BACKOFF_MAX_S)

    def ping(self) -> None:
        if self.lane and not self._is_frozen():
            self.lane.ping()
            self._unanswered_pings = self._unanswered_pings + 1 if self._its_relay._is_frozen() else 0
            if self._unanswered_pings > SILENT_PINGS:
                self.lane.close()
                self.lane = self._its_relay = None

    async def _serve(self, call: "grpc.aio.StreamStreamCall | LightLane") -> bool:
        """Says whether the scheduler answered."""
        speaking, relaying = asyncio.create_task(self._speak(call)), None
        with contextlib.suppress(grpc.aio.AioRpcError):
            async for message in call:
                if message.HasField("orders"):
                    self._obey(message.orders)
                elif message.be_relay and not self.relay:
                    self.relay = Relay()
                    _relays[self.relay.password] = self
                elif message.HasField("use_relay") and not self.relay:
                    self._its_relay = _relays[message.use_relay.password]
                    break
                if self.relay and not relaying:
                    stream = self._stub.Relay(metadata=self._metadata)
                    stream.write = partial(self._write_unless_frozen, stream.write)
                    relaying = asyncio.create_task(self.relay.carry(stream, ""))
        for each in filter(None, (speaking, relaying, call)):
            each.cancel()
        was_answered, self.epoch = bool(self.epoch), 0
        return was_answered and not self._is_frozen()

    async def _write_unless_frozen(
        self, write: Callable[[pb.Parcels], Awaitable[None]], frame: pb.Parcels
    ) -> None:
        if not self._is_frozen():
            await write(frame)

    def _obey(self, orders: pb.Orders) -> None:
        report = self._beat.report
        wanted = {TaskId(each.id.job_id, each.id.attempt): each.intent for each in orders.tasks}
        dropped = {TaskId(each.job_id, each.attempt) for each in orders.dropped}
        for task in self._tasks.keys() & (self._tasks.keys() - wanted if orders.whole else dropped):
            del self._tasks[task], self._began[task]
            self._news.set()
        for task, intent in wanted.items():
            if task not in self._tasks:
                self._tasks[task], self._began[task] = _status(task), time.monotonic()
                self._news.set()
            if intent != pb.INTENT_RUN:
                result = pb.TaskResult(cause=types_pb2.CAUSE_COMPLETED, told_to_stop=True)
                self._tasks[task].MergeFrom(pb.TaskStatus(ended=True, result=result))
                self._news.set()
        if orders.beat_s != report.beat_s:
            self._news.set()
        self._ordered.set()
        self.epoch, report.orders_version, report.beat_s = orders.epoch, orders.version, orders.beat_s

    async def _speak(self, call: "grpc.aio.StreamStreamCall | LightLane") -> None:
        loop = asyncio.get_running_loop()
        self._beat.report.orders_version = 0
        self._news.clear()
        self._ordered.clear()
        self._hello.clock_s = time.time()
        self._hello.report.CopyFrom(self._next_beat().report)
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            await call.write(pb.AgentMessage(hello=self._hello, telemetry=self._telemetry))
            beat_at = loop.time()
            await self._ordered.wait()
            while not self._is_frozen():
                alarm = loop.call_at(beat_at + self._beat.report.beat_s, self._news.set)
                await self._news.wait()
                self._news.clear()
                alarm.cancel()
                beat_at = loop.time()
                if not self._is_frozen():
                    how = {"can_wait": beat_at >= alarm.when()} if isinstance(call, LightLane) else {}
                    await call.write(self._next_beat(), **how)

    def _next_beat(self) -> pb.AgentMessage:
        report, now = self._beat.report, time.monotonic()
        for task, status in self._tasks.items():
            progress = status.progress
            progress.age_s = progress.last_step_s = now - self._began[task]
            progress.step = progress.signs_of_life = int(progress.age_s / STEP_S)
        report.version += 1
        report.ClearField("tasks")
        report.tasks.extend(self._tasks.values())
        return self._beat


def _status(task: TaskId) -> pb.TaskStatus:
    pace = pb.Pace(step_s=STEP_S, longest_step_s=STEP_S, compute_s=1.5, slowest_compute_s=1.5, input_s=0.0)
    return pb.TaskStatus(
        id=to_message(types_pb2.TaskId, task),
        started=True,
        fenced=True,
        progress=pb.Progress(resumed_step=0, startup_s=STEP_S, pace=pace),
        usage={"utilization": 0.95, "clock_mhz": 1980, "lowest_clock_mhz": 1980, "power_watts": WATTS},
    )


def _reading(device: str) -> types_pb2.Reading:
    reading = Reading(device, 0.95, 60 << 30, 61.0, WATTS, 66.0, 87.0, 1980.0, 0, 0, 0, False)
    return to_message(types_pb2.Reading, reading)
