"""Keeping the core's state, so that a restart forgets nothing that was acknowledged."""

from phalanx_scheduler.store.database import StoreError
from phalanx_scheduler.store.sqlite import EventFilter, Store

__all__ = ["EventFilter", "Store", "StoreError"]
