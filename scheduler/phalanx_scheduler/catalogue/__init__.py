"""The accelerators that the model knows, and what a cluster file adds: more of them, nodes and prices."""

from phalanx_scheduler.catalogue.cluster import load, load_either
from phalanx_scheduler.catalogue.entries import require

__all__ = ["load", "load_either", "require"]
