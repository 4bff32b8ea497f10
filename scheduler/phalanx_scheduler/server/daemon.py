"""The scheduler process opens the state, and serves whenever it leads, until it is cancelled."""

import asyncio
import concurrent.futures
import contextlib
import functools
import signal
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import grpc
import structlog
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import CollectorRegistry

from phalanx_common.errors import InputError
from phalanx_proto.transport import SERVER_OPTIONS
from phalanx_proto.v1 import agents_pb2_grpc, scheduler_pb2_grpc
from phalanx_scheduler.core.site import circuits
from phalanx_scheduler.cost.site import Site
from phalanx_scheduler.model.settings import Settings
from phalanx_scheduler.server import gauges, gc_tuning, leadership, page, reloading, site_commands
from phalanx_scheduler.server.access import groups
from phalanx_scheduler.server.access.certificates import Certificates
from phalanx_scheduler.server.access.guard import Guard
from phalanx_scheduler.server.access.keyring import Keyring
from phalanx_scheduler.server.agents import AgentsService
from phalanx_scheduler.server.driver import Driver, off_loop
from phalanx_scheduler.server.gauges.nodes import scrape_targets
from phalanx_scheduler.server.job_service import SchedulerService
from phalanx_scheduler.server.logs import LogRelay
from phalanx_scheduler.server.metrics import AtScrapeTime, Metrics
from phalanx_scheduler.server.notifications import Notifier
from phalanx_scheduler.server.optics import reconciler
from phalanx_scheduler.server.reading import Reader
from phalanx_scheduler.server.relays import Relays
from phalanx_scheduler.server.sessions import Sessions
from phalanx_scheduler.server.storage_probes import StorageProbes
from phalanx_scheduler.server.telemetry import Telemetry
from phalanx_scheduler.server.tunnels import Tunnels
from phalanx_scheduler.store import Store, StoreError, files

if TYPE_CHECKING:
    from phalanx_scheduler.store.postgres import Address

SERVICES = ("phalanx.v1.Scheduler", "phalanx.v1.Agents")
SCRAPE_S = 10.0
PRUNE_EVERY_S = 60.0
PRUNE_BATCH = 500
WARN_EVERY_S = 3600.0

T = TypeVar("T")

log = structlog.get_logger()


class ListenError(Exception):
    """The address is taken, or is not this machine's."""


@dataclass(frozen=True, slots=True)
class Config:
    directory: Path
    listen: str
    page_listen: str
    read_settings: Callable[[], Settings]
    database: "Address | None"  # With none, the state is in the directory.
    lease_s: float


class MetricsEndpoint:
    """This supplies the metrics port, which stays open from one term as leader to the next."""

    def __init__(self) -> None:
        self.metrics = CollectorRegistry()
        self.metrics.register(AtScrapeTime(self._collect))
        self._of_standby = ProcessCollector(registry=None)
        self._term: tuple[CollectorRegistry, Callable[[], object]] | None = None

    def targets(self) -> object:
        with contextlib.suppress(concurrent.futures.CancelledError):  # The term has just ended.
            if term := self._term:
                return term[1]()
        return []

    @contextlib.contextmanager
    def showing(self, metrics: CollectorRegistry, read_targets: Callable[[], object]) -> Iterator[None]:
        self._term = metrics, read_targets
        try:
            yield
        finally:
            self._term = None

    def _collect(self) -> list[Metric]:
        leader = functools.partial(
            GaugeMetricFamily, "phalanx_leader", "This is 1 on the leader, and 0 on a standby."
        )
        with contextlib.suppress(concurrent.futures.CancelledError):
            if term := self._term:
                return [leader(1), *term[0].collect()]
        return [leader(0), *self._of_standby.collect()]


async def serve(config: Config, on_up: Callable[[MetricsEndpoint], None]) -> None:
    """Run the scheduler. `on_up` is called once: when it serves, or with PostgreSQL when it is ready to."""
    read = _read(config)
    endpoint, hung_up = MetricsEndpoint(), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hung_up.set)
    announce = functools.cache(lambda: on_up(endpoint))

    async def term(store: Store) -> None:
        nonlocal read
        if config.database:  # A standby may have waited for months, so the files are read again.
            try:
                read = await asyncio.to_thread(_read, config)
            except InputError as error:
                log.error("reload-failed", error=str(error))
        await _lead(config, store, *read, endpoint, hung_up, announce)

    with files.locked(config.directory), gc_tuning.brief_pauses():
        if config.database:
            await leadership.take_turns(config.directory, config.database, config.lease_s, term, announce)
        else:
            await leadership.lead_alone(config.directory, term)


def _read(config: Config) -> tuple[Settings, Site]:
    return (settings := config.read_settings()), reloading.read_site(settings)


async def _lead(
    config: Config,
    store: Store,
    settings: Settings,
    site: Site,
    endpoint: MetricsEndpoint,
    hung_up: asyncio.Event,
    on_serving: Callable[[], None],
) -> None:
    directory, listen, page_listen = config.directory, config.listen, config.page_listen
    read_settings = config.read_settings
    certificates = Certificates(directory) if Certificates(directory).exist else None
    metrics = Metrics(await off_loop(store.ledger))
    with gc_tuning.loading():
        driver = await off_loop(Driver, store, settings, site, metrics)
        keyring = await off_loop(Keyring, store, directory, driver.clock.now())
    try:
        reloading.check_quotas(driver.state, settings, site)
    except InputError as error:
        if not (config.database and driver.state.fleet.members):
            raise
        # A standby must take over a working cluster regardless.
        log.error("quota-unusable", error=str(error))
    try:
        reloading.check_policy(driver.state, settings, site)
    except InputError as error:
        if not driver.state.fleet.members:
            raise
        # A reserved node may have been removed since, which must not keep a working cluster down.
        log.error("policy-unusable", error=str(error))
    driver.on_tokens, guard = keyring.learn, Guard(driver, keyring)
    notifier = Notifier(driver)
    driver.on_outcome = notifier.add_messages
    metrics.registry.register(
        AtScrapeTime(_from_thread(driver, lambda reader: gauges.read(reader, metrics.booked, certificates)))
    )
    telemetry, listener = Telemetry(), None
    if settings.mqtt.url:
        # Only a site with a broker pays for loading its client.
        from phalanx_scheduler.server.mqtt import (
            Listener,
        )

        listener = Listener(settings.mqtt, driver, telemetry)
        metrics.registry.register(
            AtScrapeTime(lambda: gauges.of_broker(listener.connected, listener.malformed))
        )

    server = grpc.aio.server(interceptors=[guard], options=SERVER_OPTIONS)
    # gRPC also finds each method by its name. If they were registered, it would go through all at every call.
    server.add_registered_method_handlers = lambda *_: None  # type: ignore[method-assign]
    logs, tunnels, probes = LogRelay(driver), Tunnels(driver), StorageProbes(driver)
    sessions = Sessions(driver, probes, telemetry)
    relays = Relays(driver, keyring, sessions)
    agents_pb2_grpc.add_AgentsServicer_to_server(
        AgentsService(driver, keyring, logs, tunnels, sessions, relays), server
    )
    job_service = SchedulerService(
        driver, keyring, guard, certificates, telemetry, logs, tunnels, probes, directory, read_settings
    )
    scheduler_pb2_grpc.add_SchedulerServicer_to_server(job_service, server)
    healthy = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(healthy, server)
    reflection.enable_server_reflection((*SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
    try:
        port = (
            server.add_secure_port(listen, certificates.for_grpc())
            if certificates
            else server.add_insecure_port(listen)
        )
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

    async with contextlib.AsyncExitStack() as serving:
        await serving.enter_async_context(
            page.serving(page_listen, driver, guard, telemetry, logs, certificates)
        )
        job_service.page_port = int(page_listen.rpartition(":")[2])
        await server.start()
        serving.push_async_callback(server.stop, None)
        serving.enter_context(endpoint.showing(metrics.registry, _from_thread(driver, scrape_targets)))
        on_serving()
        log.info("serving", port=port, cluster=driver.state.cluster_id, epoch=driver.state.epoch)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(driver.run())
            tasks.create_task(report_health())
            tasks.create_task(gc_tuning.keep_up())
            tasks.create_task(site_commands.run(driver))
            tasks.create_task(reconciler.run(driver, directory, circuits.wanted))
            tasks.create_task(notifier.run())
            tasks.create_task(relays.run())
            tasks.create_task(_prune_history(driver))
            tasks.create_task(_warn_of_unknown_groups(settings))
            tasks.create_task(_reload_on_hangup(driver, read_settings, hung_up))
            if certificates:
                tasks.create_task(_warn_of_expiry(driver, certificates))
            if listener:
                tasks.create_task(listener.run())


async def _reload_on_hangup(
    driver: Driver, read_settings: Callable[[], Settings], asked: asyncio.Event
) -> None:
    while await asked.wait():
        asked.clear()
        try:
            log.info("reloaded", changed=await reloading.reload(driver, read_settings))
        except (InputError, StoreError) as error:
            log.error("reload-failed", error=str(error))


async def _warn_of_unknown_groups(settings: Settings) -> None:
    """The directory may only be slow to start, so an unknown group does not stop the scheduler."""
    try:
        await asyncio.to_thread(groups.check, settings)
    except InputError as error:
        log.error("group-unknown", error=str(error))


async def _warn_of_expiry(driver: Driver, certificates: Certificates) -> None:
    while True:
        try:
            warning = certificates.warning(driver.clock.now())
        except InputError as error:
            warning = str(error)
        if warning:
            log.warning("certificate-expiring", detail=warning)
        await asyncio.sleep(WARN_EVERY_S)


async def _prune_history(driver: Driver) -> None:
    while True:
        settings, pruned = driver.settings, 0
        with contextlib.suppress(StoreError):  # The driver notices a failed store too, and reports it.
            async with driver.settled():
                before = driver.clock.now() - settings.history_s
                pruned = await driver.on_disk(driver.store.prune, before, settings.history_jobs, PRUNE_BATCH)
                before = driver.clock.now() - settings.limits.audit_s
                pruned = max(pruned, await driver.on_disk(driver.store.prune_audit, before, PRUNE_BATCH))
        await asyncio.sleep(0.05 if pruned == PRUNE_BATCH else min(PRUNE_EVERY_S, settings.history_s))


def _from_thread(driver: Driver, view: Callable[[Reader], Coroutine[Any, Any, T]]) -> Callable[[], T]:
    """Wrap a view for a scrape's own thread, since the core may be read only on the loop."""
    loop = asyncio.get_running_loop()

    def read() -> T:
        reading = asyncio.run_coroutine_threadsafe(view(Reader(driver)), loop)
        try:
            return reading.result(SCRAPE_S)
        finally:
            reading.cancel()

    return read
