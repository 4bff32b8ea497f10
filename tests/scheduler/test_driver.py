"""The driver under a flood."""

import asyncio

from phalanx_scheduler import catalogue
from phalanx_scheduler.core import events
from phalanx_scheduler.model.access import Role, Token
from phalanx_scheduler.model.settings import Limits, Settings
from phalanx_scheduler.server import driver
from phalanx_scheduler.server.access.guard import Guard
from phalanx_scheduler.server.access.keyring import Keyring
from phalanx_scheduler.server.metrics import Metrics
from phalanx_scheduler.store import sqlite


def new_driver(**settings):
    return driver.Driver(sqlite.in_memory(), Settings(**settings), catalogue.load(), Metrics([]))


async def test_an_agent_is_heard_behind_one_batch_of_calls_however_many_wait(monkeypatch):
    def decide(cluster, store, batch, now):
        handled.extend(batch)
        return really_decide(cluster, store, batch, now)

    handled, really_decide, news = [], driver.decide, events.AgentDetached(1, "n1")
    monkeypatch.setattr(driver, "BATCH_MAX", 3)
    monkeypatch.setattr(driver, "decide", decide)
    flooded = new_driver()
    calls = asyncio.gather(*(flooded.ask(events.Tick(), lambda _: "answered") for _ in range(10)))
    await asyncio.sleep(0)
    await flooded.tell(news)

    running = asyncio.create_task(flooded.run())
    assert await calls == ["answered"] * 10
    assert handled.index(news) == 3
    running.cancel()
    await asyncio.wait([running])


def test_submissions_count_as_open_calls_until_they_are_answered(tmp_path):
    limited = new_driver(limits=Limits(open_calls=50))
    guard = Guard(limited, Keyring(limited.store, tmp_path, 0))
    ada, bob = (Token(name, name, Role.USER, 0) for name in ("ada", "bob"))
    with guard.holding(ada, 50):
        assert "may have 50 open at once" in guard.excess(ada)
        assert guard.excess(bob) is None
    assert guard.excess(ada) is None
