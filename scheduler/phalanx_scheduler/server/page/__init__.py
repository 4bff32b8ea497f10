"""The status page."""

from phalanx_scheduler.server.page.serving import serving

__all__ = ["serving"]
