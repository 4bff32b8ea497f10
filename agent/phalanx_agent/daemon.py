"""Runs the agent, which connects the reconciler to the scheduler's link and to the supervisors."""

import asyncio
import contextlib
import gc
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, assert_never

import structlog
from prometheus_client import CollectorRegistry

from phalanx_agent import metrics
from phalanx_agent.burn_in.runner import BurnInRunner, choose_tool
from phalanx_agent.health.rules import Rules
from phalanx_agent.health.runner import HealthRunner
from phalanx_agent.link import Link
from phalanx_agent.node import Config, Node, open_node
from phalanx_agent.reconciler import (
    ClusterEpoch,
    Effect,
    Forget,
    Instruct,
    NodeOrders,
    Observed,
    Recall,
    Reconciler,
    Start,
    SwitchBurnIn,
)
from phalanx_agent.supervisor import disk_reserve
from phalanx_agent.tasks import retention
from phalanx_agent.tasks.forks import Forks
from phalanx_agent.tasks.runner import Runner
from phalanx_agent.telemetry import usage
from phalanx_agent.telemetry.hardware import Hardware
from phalanx_proto.protocol import BurnInResult, Companions, Health, Orders, Reading, TaskStatus

if TYPE_CHECKING:
    from phalanx_agent.mqtt import Publisher

FIRST_SAMPLE_TIMEOUT_S = 2.0
FORWARD_EVERY_S = 4.0  # If readings came less often, the scheduler would take the MQTT broker for dead.
PRUNE_EVERY_S = 600.0
YOUNG_OBJECTS_MAX = 700  # This is Python's own threshold. The command line's would let garbage pile up.

log = structlog.get_logger()


async def serve(
    config: Config, hardware: Hardware, rules: Rules, on_ready: Callable[[CollectorRegistry], str]
) -> None:
    """Runs the agent until it is cancelled. The jobs' tasks then go on without it."""
    structlog.contextvars.bind_contextvars(node=config.name)
    with open_node(config, hardware) as node, contextlib.closing(Forks(node.cgroups.leaf)) as forks:
        agent = Agent(config, node, rules, forks)
        running = asyncio.create_task(agent.run(on_ready))
        try:
            await asyncio.shield(running)
        finally:
            await agent.leave()
            running.cancel()
            await asyncio.wait([running])


class Agent:
    def __init__(self, config: Config, node: Node, rules: Rules, forks: Forks) -> None:
        self._config = config
        self._node = node
        self._forks = forks
        self._link: Link | None = None
        self._readings: list[Reading] = []
        self._rules = rules
        self._publisher: Publisher | None = None
        if config.settings.mqtt.url:
            from phalanx_agent import mqtt  # A node with no broker does not load the MQTT client.

            inventory = node.inventory
            self._publisher = mqtt.Publisher(
                config.settings.mqtt,
                node.name,
                accelerator=inventory.accelerator,
                simulated=inventory.simulated,
            )

    async def run(self, on_ready: Callable[[CollectorRegistry], str]) -> None:
        node = self._node
        async with asyncio.TaskGroup() as group:
            self._group = group
            self._runner = Runner(node, self._forks, group, self._on_status)
            self._reconciler = Reconciler(node.identity.allegiance, self._runner.adopt())
            tool = choose_tool(node.hardware, node.settings)
            node.agent = replace(node.agent, burn_in=tool.name if tool else "")
            self._burn_ins = BurnInRunner(tool, group, self._on_burn_in)
            self._health = HealthRunner(node, self._rules, self._reconciler.devices_by_task, self._on_health)
            group.create_task(self._health.run())
            await self._health.sample_now(crash=False, timeout_s=FIRST_SAMPLE_TIMEOUT_S)
            link = self._link = Link(
                self._config, node, self._reconciler, self._on_orders, self._health.sample_now
            )
            metrics_address = on_ready(
                metrics.registry(
                    lambda: metrics.View(
                        node, self._readings, self._reconciler.health, len(self._live_tasks()), link.connected
                    )
                )
            )
            node.serves_metrics_on(metrics_address)
            log.info(
                "serving",
                accelerator=node.inventory.accelerator,
                devices=len(node.inventory.devices),
                simulated=node.inventory.simulated,
            )
            gc.freeze()
            gc.set_threshold(YOUNG_OBJECTS_MAX)
            group.create_task(self._forward_readings(link))
            group.create_task(link.run())
            if self._publisher:
                group.create_task(self._publisher.run())
            group.create_task(self._prune())

    async def leave(self) -> None:
        if self._link:
            await self._link.leave()

    def _on_orders(self, orders: Orders) -> None:
        self._apply(self._reconciler.on_orders(orders, time.monotonic()))

    def _on_status(self, status: TaskStatus, at: float) -> None:
        self._apply(self._reconciler.on_status(status, at))

    def _on_burn_in(self, result: BurnInResult) -> None:
        self._reconciler.on_burn_in(result)
        self._apply([])

    def _on_health(self, health: Health) -> None:
        if health != replace(self._reconciler.health, burn_in=None):
            self._reconciler.on_health(health)
            self._apply([])
            if self._publisher:
                self._publisher.offer(self._readings, health)

    def _apply(self, effects: list[Effect]) -> None:
        for effect in effects:
            match effect:
                case ClusterEpoch():
                    try:
                        self._node.store_identity(effect)
                    except OSError as error:  # The epoch stays in memory for as long as this agent runs.
                        log.warning("epoch-not-stored", error=str(error))
                case Companions(jobs):
                    self._runner.accompany(jobs, self._reconciler.cluster_epoch.cluster_id)
                case Start(assignment):
                    self._runner.start(assignment, self._reconciler.cluster_epoch.cluster_id)
                case Instruct(assignment):
                    self._runner.instruct(assignment)
                case Forget(task_id, was_given_up):
                    self._runner.forget(task_id, was_given_up=was_given_up)
                case NodeOrders(may_repair, retest):
                    self._health.on_orders(may_repair=may_repair, retest=retest)
                case SwitchBurnIn(order):
                    self._burn_ins.switch_to(order)
                case Recall(job_ids):
                    self._group.create_task(self._recall(job_ids))
                case _:
                    assert_never(effect)
        if self._link:
            self._link.wake()

    async def _recall(self, job_ids: range) -> None:
        with contextlib.suppress(OSError):  # The jobs then stay held, for the administrator to judge.
            self._reconciler.on_recalled(
                await asyncio.to_thread(retention.finished, self._node.tasks_dir, job_ids)
            )
            self._apply([])

    def _live_tasks(self) -> list[Observed]:
        return [task for task in list(self._reconciler.observed.values()) if not task.status.ended]

    async def _forward_readings(self, link: Link) -> None:
        history = usage.History()
        while True:
            tasks, self._readings = self._live_tasks(), self._health.readings()
            loads = {device: usage.load(task.status.progress) for task in tasks for device in task.devices}
            self._node.hardware.bear(loads)
            history.add([reading for reading in self._readings if reading.device in loads])
            for task in tasks:
                task.usage = history.usage(task.devices)
            link.offer(self._readings)
            if self._publisher:
                self._publisher.offer(self._readings, self._reconciler.health)
            await asyncio.sleep(min(self._node.settings.telemetry_s, FORWARD_EVERY_S))

    async def _prune(self) -> None:
        settings = self._node.settings
        while True:
            if self._node.isolation.enforces and not self._node.inventory.simulated:
                await asyncio.to_thread(disk_reserve.set_aside, self._node.tasks_dir)
            before = time.time() - settings.kept_logs_age_s
            await asyncio.to_thread(
                retention.prune, self._node.tasks_dir, before, settings.kept_logs_size_bytes
            )
            await asyncio.sleep(min(PRUNE_EVERY_S, settings.kept_logs_age_s))
