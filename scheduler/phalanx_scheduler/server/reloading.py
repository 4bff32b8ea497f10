"""Reading the settings and the cluster file again, for `phalanx reload` and SIGHUP."""

import asyncio
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path

from phalanx_scheduler import catalogue
from phalanx_scheduler.core.events import SettingsChanged
from phalanx_scheduler.cost.site import Site
from phalanx_scheduler.model.settings import Settings
from phalanx_scheduler.server.driver import Driver

AFTER_RESTART = ("mqtt",)


def read_site(settings: Settings) -> Site:
    return catalogue.load(Path(settings.cluster_file).expanduser() if settings.cluster_file else None)


async def reload(driver: Driver, read_settings: Callable[[], Settings]) -> list[str]:
    """Says what has changed. Both files are read whole first, so that an error in either changes nothing."""
    settings = await asyncio.to_thread(read_settings)
    site, old = await asyncio.to_thread(read_site, settings), driver.settings
    changed = [
        each.name.removesuffix("_s")
        for each in fields(old)
        if getattr(old, each.name) != getattr(settings, each.name)
    ]
    changed += ["cluster_file"] * (site != driver.site and "cluster_file" not in changed)
    settings = replace(settings, mqtt=old.mqtt)
    await driver.ask(SettingsChanged(settings, site), lambda _: None)
    return changed
