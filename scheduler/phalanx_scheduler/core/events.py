"""These events are everything that can happen to the core."""

from dataclasses import dataclass, field

from phalanx_proto.protocol import Hello, Report, Switch
from phalanx_proto.records import record
from phalanx_scheduler.cost.site import Site
from phalanx_scheduler.model.jobs import JobSpec
from phalanx_scheduler.model.settings import Settings
from phalanx_scheduler.model.topology import Circuit


@record
class JobSubmitted:
    owner: str
    request_id: str
    spec: JobSpec
    # This has the dependencies that have ended, in whole or in part. Each maps to a job that did not succeed,
    # if any. Only the store remembers them, so `store.batch` fills this in.
    ended: dict[int, int | None] = field(default_factory=dict)
    unix_user: str = ""  # The default is the owner's name.
    secret: str = ""
    groups: frozenset[str] = frozenset()  # The owner is in these Unix groups, of those that teams name.


@dataclass(frozen=True, slots=True)
class CancelRequested:
    job_id: int
    by: str
    whole_array: bool = False


@dataclass(frozen=True, slots=True)
class OwnersJobsCancelled:
    owner: str
    by: str
    keep_running: bool = False


@dataclass(frozen=True, slots=True)
class PauseRequested:
    job_id: int
    by: str
    whole_array: bool = False


@dataclass(frozen=True, slots=True)
class ResumeRequested:
    job_id: int
    whole_array: bool = False
    confirm_dead: bool = False


@dataclass(frozen=True, slots=True)
class RequeueRequested:
    job_id: int
    by: str
    attempt: int


@dataclass(frozen=True, slots=True)
class Changes:
    spec: JobSpec
    fields: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class UpdateRequested:
    job_id: int
    by: str
    changes: Changes
    whole_array: bool = False
    by_admin: bool = False  # An administrator may give a time limit beyond the site's policy.
    groups: frozenset[str] = frozenset()  # These are the owner's, as in `JobSubmitted`.


@dataclass(frozen=True, slots=True)
class WindowAdded:
    nodes: tuple[str, ...]
    start: float
    end: float
    reason: str = ""


@dataclass(frozen=True, slots=True)
class WindowRemoved:
    id: int


@dataclass(frozen=True, slots=True)
class SettingsChanged:
    settings: Settings
    site: Site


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
class RemovalRequested:
    nodes: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class ReleaseRequested:
    """An administrator releases what a restore holds. The server releases the tokens of `names`."""

    everything: bool = False
    job_ids: tuple[int, ...] = ()
    nodes: tuple[str, ...] = ()
    names: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class FacilityReported:
    """The facility reports on the nodes below a switch.

    A field that is None was not mentioned, and stays as it was.
    """

    where: Switch
    power_limit_watts: float | None = None
    coolant_celsius: float | None = None
    leak: bool | None = None


@dataclass(frozen=True, slots=True)
class PowerLimitSet:
    where: Switch
    watts: float | None  # None removes the limit that an earlier command set.


@dataclass(frozen=True, slots=True)
class ReclaimNoticed:
    nodes: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class CopyForgotten:
    dataset: str
    site: str


@dataclass(frozen=True, slots=True)
class SiteCommandEnded:
    key: str
    failure: str = ""


@dataclass(frozen=True, slots=True)
class CircuitsReported:
    # These circuits exist, of those that were wanted when the round began.
    made: frozenset[Circuit] = frozenset()
    broken_ports: frozenset[str] = frozenset()
    failure: str = ""  # If this is set, the switch could not be read, and the other fields say nothing.


@dataclass(frozen=True, slots=True)
class AgentAttached:
    session: int  # This names the stream. What still arrives from an earlier stream is ignored.
    hello: Hello


@record
class AgentReported:
    session: int
    node: str
    report: Report


@dataclass(frozen=True, slots=True)
class AgentDetached:
    session: int
    node: str
    fell_silent: bool = False  # Its relay no longer hears it, or has itself fallen silent.


@dataclass(frozen=True, slots=True)
class Tick:
    """Everything that was waiting has been handled, so deadlines may be judged."""


Event = (
    JobSubmitted
    | CancelRequested
    | OwnersJobsCancelled
    | PauseRequested
    | ResumeRequested
    | RequeueRequested
    | UpdateRequested
    | WindowAdded
    | WindowRemoved
    | SettingsChanged
    | SaveRequested
    | DrainRequested
    | UndrainRequested
    | RetestRequested
    | RemovalRequested
    | ReleaseRequested
    | FacilityReported
    | PowerLimitSet
    | ReclaimNoticed
    | CopyForgotten
    | SiteCommandEnded
    | CircuitsReported
    | AgentAttached
    | AgentReported
    | AgentDetached
    | Tick
)
