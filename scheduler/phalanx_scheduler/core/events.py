"""Everything that can happen to the core."""

from dataclasses import dataclass

from phalanx_proto.protocol import Hello, Report, Switch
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
    at_checkpoint: bool = False
    deadline_s: float | None = None


@dataclass(frozen=True, slots=True)
class UndrainRequested:
    nodes: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class RetestRequested:
    nodes: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class FacilityReported:
    """Of the nodes below a switch. What is None was not mentioned, and stays as it was."""

    where: Switch
    power_limit_watts: float | None = None
    coolant_celsius: float | None = None
    leak: bool | None = None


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
    | RetestRequested
    | FacilityReported
    | AgentAttached
    | AgentReported
    | AgentDetached
    | Tick
)
