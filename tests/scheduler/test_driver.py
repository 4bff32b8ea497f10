"""The driver under a flood, and on a disk that fails."""

import asyncio
import threading
from types import SimpleNamespace

import pytest
from aiohttp.test_utils import make_mocked_request

from phalanx_proto.transport import authorization
from phalanx_scheduler import cluster_config
from phalanx_scheduler.core import events
from phalanx_scheduler.model.access import Role, Token
from phalanx_scheduler.model.jobs import JobSpec
from phalanx_scheduler.model.settings import Limits, Settings
from phalanx_scheduler.server import driver, gauges
from phalanx_scheduler.server.access.guard import Guard
from phalanx_scheduler.server.access.keyring import Keyring
from phalanx_scheduler.server.logs import LogRelay
from phalanx_scheduler.server.metrics import Metrics
from phalanx_scheduler.server.page.routes import Routes
from phalanx_scheduler.server.reading import Reader
from phalanx_scheduler.server.telemetry import Telemetry
from phalanx_scheduler.store import StoreError, sqlite


def new_driver(**settings):
    return driver.Driver(sqlite.in_memory(), Settings(**settings), cluster_config.load(), Metrics([]))


async def test_an_agent_is_heard_behind_one_batch_of_calls_however_many_wait(monkeypatch):
    def decide(cluster, history, batch, now):
        handled.extend(batch)
        return really_decide(cluster, history, batch, now)

    handled, really_decide, news = [], driver.decide, events.AgentDetached(1, "n1")
    monkeypatch.setattr(driver, "BATCH_MAX", 3)
    monkeypatch.setattr(driver, "decide", decide)
    flooded = new_driver()
    calls = asyncio.gather(*(flooded.ask(events.Tick(), lambda _: "answered") for _ in range(10)))
    await asyncio.sleep(0)
    await flooded.post(news)

    running = asyncio.create_task(flooded.run())
    assert await calls == ["answered"] * 10
    assert handled.index(news) == 3
    running.cancel()
    await asyncio.wait([running])


async def test_a_submission_runs_no_sql_on_the_loop(sim):
    done, array = sim.start(steps=1), sim.start(array=(0, 1))
    sim.run(5)
    serving = driver.Driver(sim.store, Settings(), cluster_config.load(), Metrics([]))
    threads = set()
    sim.store._db._db.set_trace_callback(lambda _: threads.add(threading.current_thread()))
    running = asyncio.create_task(serving.run())

    event = events.JobSubmitted("ada", "once", JobSpec(("true",), "/", after_ok=(done, array)))
    job, repeat = [await serving.ask(event, lambda job: job) for _ in range(2)]

    assert (job.status.awaits, repeat.id) == ([array], job.id)
    assert threads and threading.current_thread() not in threads
    running.cancel()
    await asyncio.wait([running])


async def test_calls_that_outlast_the_driver_are_cancelled_so_that_clients_repeat_them():
    async def read():
        async with stopping.settled():
            is_reading.set()
            await asyncio.wait([running])
            await stopping.on_disk(stopping.store.load)

    stopping, is_reading = new_driver(), asyncio.Event()
    running, early = asyncio.create_task(stopping.run()), asyncio.create_task(read())
    await is_reading.wait()

    running.cancel()
    await asyncio.wait([running])

    late = read(), stopping.ask(events.Tick(), lambda _: None)
    ends = await asyncio.gather(early, *late, return_exceptions=True)
    assert list(map(type, ends)) == [asyncio.CancelledError] * 3


def test_submissions_count_as_open_calls_until_they_are_answered(tmp_path):
    limited = new_driver(limits=Limits(open_calls=50))
    guard = Guard(limited, Keyring(limited.store, tmp_path, 0))
    ada, bob = (Token(name, name, Role.USER, 0) for name in ("ada", "bob"))
    with guard.holding(ada, 50):
        assert "may have 50 open at once" in guard.excess(ada)
        assert guard.excess(bob) is None
    assert guard.excess(ada) is None


async def test_nobody_is_shown_a_change_that_could_be_neither_stored_nor_undone(tmp_path, monkeypatch):
    def fail(*_):
        raise StoreError("the disk is gone")

    async def is_let_in():
        call = SimpleNamespace(method="/phalanx.v1.Scheduler/ListWindows", invocation_metadata=credentials)
        return await guard.intercept_service(lambda _: asyncio.sleep(0), call) is None

    async def page_status():
        routes = Routes(broken, guard, Telemetry(), LogRelay(broken))
        request = make_mocked_request("GET", "/api/cluster", dict(credentials))
        return (await routes.answer(request, "127.0.0.1")).status

    async def windows_shown():
        async with broken.settled() as state:
            return state.windows

    async def scraped():
        return {each.name: each.samples for each in await gauges.read(Reader(broken), {}, None)}

    monkeypatch.setattr(driver, "STORE_RETRY_S", 0.01)
    broken = new_driver()
    keyring = Keyring(broken.store, tmp_path, 0)
    guard, now = Guard(broken, keyring), broken.clock.now()
    credentials = authorization((tmp_path / "admin.token").read_text().strip())
    running = asyncio.create_task(broken.run())
    with monkeypatch.context() as failing:
        for name in ("commit", "load"):
            failing.setattr(broken.store, name, fail)
        with pytest.raises(StoreError, match="the disk is gone"):
            await broken.ask(events.WindowAdded((), now + 100, now + 200), lambda _: None)
        reading = asyncio.create_task(windows_shown())
        while not broken.is_ahead_of_disk:
            await asyncio.sleep(0.01)
        assert (len(broken.state.windows), await is_let_in(), await page_status()) == (1, False, 503)
        metrics = await scraped()
        assert (metrics["phalanx_store_failed"][0].value, "phalanx_jobs" in metrics) == (1, False)
    assert await reading == {}
    assert "phalanx_jobs" in await scraped()
    assert (broken.state.windows, await is_let_in(), await page_status()) == ({}, True, 200)
    running.cancel()
    await asyncio.wait([running])
