"""The agent process: the reconciler in the middle, the link on one side and the supervisors on the other."""

import asyncio
import contextlib
import gc
import time
from collections.abc import Callable
from typing import assert_never

import structlog
from prometheus_client import CollectorRegistry

from phalanx_agent import metrics
from phalanx_agent.link import Link
from phalanx_agent.node import Config, Node, open_node
from phalanx_agent.reconciler import Allegiance, Effect, Forget, Instruct, Reconciler, Start
from phalanx_agent.tasks import retention
from phalanx_agent.tasks.forks import Forks
from phalanx_agent.tasks.runner import Runner
from phalanx_agent.telemetry.source import Source
from phalanx_proto.protocol import Orders, Reading, TaskStatus

PRUNE_EVERY_S = 600.0

log = structlog.get_logger()


async def serve(config: Config, devices: Source, on_ready: Callable[[CollectorRegistry], None]) -> None:
    """Runs until it is cancelled. Its tasks then go on without it."""
    structlog.contextvars.bind_contextvars(node=config.name)
    with open_node(config, devices) as node, contextlib.closing(Forks()) as forks:
        agent = Agent(config, node, forks)
        running = asyncio.create_task(agent.run(on_ready))
        try:
            await asyncio.shield(running)
        finally:
            await agent.leave()
            running.cancel()
            await asyncio.wait([running])


class Agent:
    def __init__(self, config: Config, node: Node, forks: Forks) -> None:
        self._config = config
        self._node = node
        self._forks = forks
        self._link: Link | None = None
        self._readings: list[Reading] = []

    async def run(self, on_ready: Callable[[CollectorRegistry], None]) -> None:
        node = self._node
        async with asyncio.TaskGroup() as group:
            self._runner = Runner(node, self._forks, group, self._on_status)
            self._reconciler = Reconciler(node.identity.allegiance, self._runner.adopt())
            link = self._link = Link(self._config, node, self._reconciler, self._on_orders)
            on_ready(
                metrics.registry(
                    lambda: metrics.View(node, self._readings, self._busy_tasks(), link.connected)
                )
            )
            log.info(
                "serving",
                accelerator=node.inventory.accelerator,
                devices=len(node.inventory.devices),
                simulated=node.inventory.simulated,
            )
            gc.freeze()
            group.create_task(link.run())
            group.create_task(self._sample(link))
            group.create_task(self._prune())

    async def leave(self) -> None:
        if self._link:
            await self._link.leave()

    def _on_orders(self, orders: Orders) -> None:
        self._carry_out(self._reconciler.on_orders(orders, time.monotonic()))

    def _on_status(self, status: TaskStatus, at: float) -> None:
        self._carry_out(self._reconciler.on_status(status, at))

    def _carry_out(self, effects: list[Effect]) -> None:
        for effect in effects:
            match effect:
                case Allegiance():
                    try:
                        self._node.remember(effect)
                    except OSError as error:  # It is remembered for as long as this agent runs.
                        log.warning("epoch-not-stored", error=str(error))
                case Start(assignment):
                    self._runner.start(assignment, self._reconciler.allegiance.cluster_id)
                case Instruct(assignment):
                    self._runner.instruct(assignment)
                case Forget(task_id):
                    self._runner.forget(task_id)
                case _:
                    assert_never(effect)
        if self._link:
            self._link.wake()

    def _busy_tasks(self) -> list[tuple[str, ...]]:
        """The devices of each."""
        return [task.devices for task in list(self._reconciler.observed.values()) if not task.status.ended]

    async def _sample(self, link: Link) -> None:
        period_s = self._node.settings.telemetry_s
        while True:
            busy = {device for devices in self._busy_tasks() for device in devices}
            # A sick device can block the driver. Its figures are then unknown, and beats go on.
            reading = asyncio.create_task(asyncio.to_thread(self._node.devices.read, busy, time.monotonic()))
            if not (await asyncio.wait([reading], timeout=3 * period_s))[0]:
                self._readings = []
                link.offer([])
            self._readings = await reading
            link.offer(self._readings)
            await asyncio.sleep(period_s)

    async def _prune(self) -> None:
        settings = self._node.settings
        while True:
            before = time.time() - settings.kept_logs_age_s
            await asyncio.to_thread(
                retention.prune, self._node.tasks_dir, before, settings.kept_logs_size_bytes
            )
            await asyncio.sleep(min(PRUNE_EVERY_S, settings.kept_logs_age_s))
