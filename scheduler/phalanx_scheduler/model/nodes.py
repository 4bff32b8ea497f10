"""What is stored about a node. Whether it answers, and what runs on it, is worked out in the core."""

from dataclasses import dataclass, field
from enum import StrEnum

from phalanx_proto.protocol import Inventory


class NodeState(StrEnum):
    READY = "ready"
    HELD = "held"
    SUSPECT = "suspect"
    LOST = "lost"
    UNKNOWN = "unknown"


@dataclass(slots=True)
class Node:
    name: str
    agent_id: str
    boot_id: str
    inventory: Inventory
    joined_at: float
    holds: dict[str, str] = field(default_factory=dict)  # The reason, by owner.
    lost: bool = False
    failures: int = 0  # Attempts that it has cost, for the checkpoint interval.
