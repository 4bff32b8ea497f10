"""This module turns what an agent sends into events for the core, whether it comes directly or by a relay."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass

from phalanx_proto.convert import from_message
from phalanx_proto.protocol import Hello, Report
from phalanx_proto.v1 import agents_pb2 as pb
from phalanx_scheduler.core import events
from phalanx_scheduler.server.driver import Driver, Outbox
from phalanx_scheduler.server.storage_probes import StorageProbes
from phalanx_scheduler.server.telemetry import Telemetry

SECONDS_MAX = 1e12
READING_MAX = 1e6


@dataclass(slots=True)
class Session:
    id: int
    node: str
    outbox: Outbox
    wants_telemetry: bool = True
    fell_silent: bool = False


class Sessions:
    def __init__(self, driver: Driver, probes: StorageProbes, telemetry: Telemetry) -> None:
        self._driver, self._probes, self._telemetry = driver, probes, telemetry
        self._ids = itertools.count(1)
        self.latest_hello_at = defaultdict[str, float](float)  # Each is by the node's own clock.

    def open(self, first: pb.AgentMessage, outbox: Outbox) -> tuple[Session, events.AgentAttached]:
        """The caller must give the event to the core, and close the session whatever comes of it."""
        hello = from_message(Hello, first.hello)
        session = Session(next(self._ids), hello.node, outbox)
        self._driver.outboxes[session.id] = outbox
        self.latest_hello_at[hello.node] = max(self.latest_hello_at[hello.node], hello.clock_s)
        return session, events.AgentAttached(session.id, hello)

    async def hear(self, session: Session, message: pb.AgentMessage) -> bool:
        """Say whether the message was sound, and so whether the session may go on."""
        node = session.node
        if not _is_sound(message.report):
            return False
        if message.HasField("telemetry"):
            self._telemetry.put(node, message.telemetry.readings)
        if message.HasField("report"):
            await self._driver.post(
                events.AgentReported(session.id, node, from_message(Report, message.report))
            )
        elif message.HasField("storage_reply"):
            self._probes.on_reply(node, message.storage_reply)
        if session.wants_telemetry == self._telemetry.comes_by_broker(node):
            session.wants_telemetry = not session.wants_telemetry
            session.outbox.put_nowait(pb.SchedulerMessage(telemetry_wanted=session.wants_telemetry))
        return True

    async def close(self, session: Session) -> None:
        del self._driver.outboxes[session.id]
        await self._driver.post(events.AgentDetached(session.id, session.node, session.fell_silent))


def is_hello(first: pb.AgentMessage) -> bool:
    hello = first.hello
    return hello.HasField("inventory") and hello.HasField("report") and _is_sound(hello.report)


def _is_sound(report: pb.Report) -> bool:
    """A faulty agent must not get a NaN or an infinity into the store, which could not read it back.

    A figure that is merely absurd may be a job's or a sensor's, and is dropped.
    """
    for task in report.tasks:
        progress, pace, usage = task.progress, task.progress.pace, task.usage
        seconds = (
            *(
                task.result_age_s,
                progress.checkpoint_age_s,
                progress.save_s,
                progress.startup_s,
                progress.age_s,
            ),
            *(progress.last_step_s, progress.saving_s, progress.still_s, pace.step_s, pace.longest_step_s),
            *(pace.compute_s, pace.slowest_compute_s, pace.input_s, progress.snapshot_s),
        )
        if not (task.HasField("id") and math.isfinite(total_s := sum(map(abs, seconds)))):
            return False
        if total_s > SECONDS_MAX:
            task.ClearField("progress")
            task.result_age_s = 0.0
        readings = (usage.utilization, usage.clock_mhz, usage.lowest_clock_mhz, usage.power_watts)
        if not all(0 <= each <= READING_MAX for each in readings):
            task.ClearField("usage")
    return True
