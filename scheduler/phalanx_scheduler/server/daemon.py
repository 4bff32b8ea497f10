"""The scheduler process: open the state, serve until cancelled, and close it again."""

import asyncio
import contextlib
import gc
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import grpc
import structlog
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client.core import Metric
from prometheus_client.registry import CollectorRegistry

from phalanx.errors import InputError
from phalanx_proto.transport import SERVER_OPTIONS
from phalanx_proto.v1 import agents_pb2_grpc, scheduler_pb2_grpc
from phalanx_scheduler.core.site import circuits
from phalanx_scheduler.model.settings import Settings
from phalanx_scheduler.server import errands, reloading
from phalanx_scheduler.server.agents import AgentsService
from phalanx_scheduler.server.auth import Guard
from phalanx_scheduler.server.driver import Driver
from phalanx_scheduler.server.logs import LogRelay
from phalanx_scheduler.server.metrics import AtScrapeTime, Metrics, broker_gauges, gauges
from phalanx_scheduler.server.optics import reconciler
from phalanx_scheduler.server.telemetry import Telemetry
from phalanx_scheduler.server.users import SchedulerService
from phalanx_scheduler.store.sqlite import Store, StoreError

SERVICES = ("phalanx.v1.Scheduler", "phalanx.v1.Agents")
PRUNE_EVERY_S = 60.0
PRUNE_BATCH = 500

log = structlog.get_logger()


class ListenError(Exception):
    """The address is taken, or is not this machine's."""


@dataclass(frozen=True, slots=True)
class Serving:
    port: int
    metrics: CollectorRegistry


async def serve(
    directory: Path, listen: str, read_settings: Callable[[], Settings], on_ready: Callable[[Serving], None]
) -> None:
    settings = read_settings()
    site = reloading.read_site(settings)
    with contextlib.closing(Store.open(directory)) as store:
        metrics = Metrics(store.ledger())
        guard = Guard(store, directory)
        driver = Driver(store, settings, site, metrics)
        metrics.registry.register(AtScrapeTime(_gauge_reader(driver, metrics)))
        telemetry, listener = Telemetry(), None
        if settings.mqtt.url:
            from phalanx_scheduler.server.mqtt import (
                Listener,  # Those with no broker do not pay for its client.
            )

            listener = Listener(settings.mqtt, driver, telemetry)
            metrics.registry.register(
                AtScrapeTime(lambda: broker_gauges(listener.connected, listener.malformed))
            )

        server = grpc.aio.server(interceptors=[guard], options=SERVER_OPTIONS)
        logs = LogRelay(driver)
        agents_pb2_grpc.add_AgentsServicer_to_server(AgentsService(driver, logs, telemetry), server)
        users = SchedulerService(driver, guard, telemetry, logs, directory, read_settings)
        scheduler_pb2_grpc.add_SchedulerServicer_to_server(users, server)
        healthy = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(healthy, server)
        reflection.enable_server_reflection((*SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
        try:
            port = server.add_insecure_port(listen)
        except RuntimeError:
            raise ListenError(
                f"cannot listen on {listen}: it is in use, or not an address of this machine"
            ) from None

        async def report_health() -> None:
            statuses = health_pb2.HealthCheckResponse
            while True:
                for service in ("", *SERVICES):
                    await healthy.set(service, statuses.NOT_SERVING if driver.failure else statuses.SERVING)
                await asyncio.sleep(1)

        gc.freeze()  # What is loaded by now stays, so the collector need not walk it again and again.
        await server.start()
        try:
            on_ready(Serving(port, metrics.registry))
            log.info("serving", port=port, cluster=driver.state.cluster_id, epoch=driver.state.epoch)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(driver.run())
                tasks.create_task(report_health())
                tasks.create_task(errands.run(driver))
                tasks.create_task(reconciler.run(driver, directory, circuits.wanted))
                tasks.create_task(_prune_history(driver))
                tasks.create_task(_reload_on_hangup(driver, read_settings))
                if listener:
                    tasks.create_task(listener.run())
        finally:
            await server.stop(None)


async def _reload_on_hangup(driver: Driver, read_settings: Callable[[], Settings]) -> None:
    asked = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, asked.set)
    while await asked.wait():
        asked.clear()
        try:
            log.info("reloaded", changed=await reloading.reload(driver, read_settings))
        except (InputError, StoreError) as error:
            log.error("reload-failed", error=str(error))


async def _prune_history(driver: Driver) -> None:
    while True:
        settings, pruned = driver.settings, 0
        with contextlib.suppress(StoreError):  # The driver finds that out too, and says so.
            async with driver.settled():
                before = driver.clock.now() - settings.history_s
                pruned = await driver.on_disk(driver.store.prune, before, settings.history_jobs, PRUNE_BATCH)
        await asyncio.sleep(0.05 if pruned == PRUNE_BATCH else min(PRUNE_EVERY_S, settings.history_s))


def _gauge_reader(driver: Driver, metrics: Metrics) -> Callable[[], list[Metric]]:
    """A scrape arrives on a thread of its own, and the core may be read only on the loop."""
    loop = asyncio.get_running_loop()

    async def read() -> list[Metric]:
        async with driver.settled() as state:
            return [*gauges(state, driver.failure is not None), *metrics.ledger(state)]

    return lambda: asyncio.run_coroutine_threadsafe(read(), loop).result(timeout=10)
