"""The status page's web server."""

import contextlib
from collections.abc import AsyncIterator

from phalanx_scheduler.server.access.certificates import Certificates
from phalanx_scheduler.server.access.guard import Guard
from phalanx_scheduler.server.access.keyring import Keyring
from phalanx_scheduler.server.driver import Driver
from phalanx_scheduler.server.telemetry import Telemetry


@contextlib.asynccontextmanager
async def serving(
    listen: str,
    driver: Driver,
    keyring: Keyring,
    guard: Guard,
    telemetry: Telemetry,
    certificates: Certificates | None,
) -> AsyncIterator[None]:
    yield
