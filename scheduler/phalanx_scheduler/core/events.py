"""Everything that can happen to the core."""

from dataclasses import dataclass

from phalanx_proto.protocol import Hello, Report
from phalanx_scheduler.model.jobs import JobSpec


@dataclass(frozen=True, slots=True)
class JobSubmitted:
    owner: str
    request_id: str
    spec: JobSpec


@dataclass(frozen=True, slots=True)
class CancelRequested:
    job_id: int
    by: str


@dataclass(frozen=True, slots=True)
class SaveRequested:
    job_id: int


@dataclass(frozen=True, slots=True)
class DrainRequested:
    nodes: tuple[str, ...]
    reason: str


@dataclass(frozen=True, slots=True)
class UndrainRequested:
    nodes: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class AgentAttached:
    session: int  # Names the stream. What still arrives from an earlier one is ignored.
    hello: Hello


@dataclass(frozen=True, slots=True)
class AgentReported:
    session: int
    node: str
    report: Report


@dataclass(frozen=True, slots=True)
class AgentDetached:
    session: int
    node: str


@dataclass(frozen=True, slots=True)
class Tick:
    """Everything that was waiting has been handled, so deadlines may be judged."""


Event = (
    JobSubmitted
    | CancelRequested
    | SaveRequested
    | DrainRequested
    | UndrainRequested
    | AgentAttached
    | AgentReported
    | AgentDetached
    | Tick
)
