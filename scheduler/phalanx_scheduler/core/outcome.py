"""The core hands back records to commit, orders to send once they are committed, and refusals."""

from dataclasses import dataclass, field
from enum import Enum, auto

from phalanx_proto.protocol import Orders, Switch
from phalanx_proto.records import record
from phalanx_scheduler.core.records.site import Copy
from phalanx_scheduler.cost.learning import Correction, CorrectionKey
from phalanx_scheduler.model.access import AuditEntry, Token
from phalanx_scheduler.model.attempts import Attempt, Recovery, Span
from phalanx_scheduler.model.jobs import Account, Job
from phalanx_scheduler.model.ledger import Amount, FairShareUsage, LedgerKey, by_hour
from phalanx_scheduler.model.messages import Message, Receiver
from phalanx_scheduler.model.nodes import Node, Window
from phalanx_scheduler.model.site_commands import SiteCommand


class RefusalCode(Enum):
    INVALID = auto()
    UNKNOWN = auto()
    UNSUITABLE = auto()
    TAKEN = auto()


@dataclass(frozen=True, slots=True)
class Refusal:
    code: RefusalCode
    message: str


@record
class Note:
    """A note is a line of the timeline that `phalanx events` shows. State is never rebuilt from notes."""

    at: float
    kind: str
    text: str
    job_id: int | None = None
    attempt: int | None = None
    node: str | None = None


@dataclass(slots=True)
class Outcome:
    submitted: list[Job] = field(default_factory=list)
    revised: list[Job] = field(default_factory=list)  # These jobs' submissions have changed.
    jobs: dict[int, Job] = field(default_factory=dict)
    attempts: dict[tuple[int, int], Attempt] = field(default_factory=dict)
    nodes: dict[str, Node | None] = field(default_factory=dict)  # A node that was removed maps to None.
    corrections: dict[CorrectionKey, Correction] = field(default_factory=dict)
    uses: dict[Account, FairShareUsage] = field(default_factory=dict)
    windows: dict[int, Window | None] = field(default_factory=dict)  # A window that is gone maps to None.
    power_limits: dict[Switch, float | None] = field(default_factory=dict)
    copies: dict[Copy, bool] = field(default_factory=dict)  # The value says whether the copy exists.
    # These are to be added to the ledger.
    bookings: list[tuple[Span, LedgerKey, Amount]] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    # These three are added by the server.
    messages: list[tuple[Receiver, Message]] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    audit: list[AuditEntry] = field(default_factory=list)

    orders: dict[int, Orders] = field(default_factory=dict)  # The key is the session.
    site_commands: list[SiteCommand] = field(default_factory=list)  # These are to be started.
    circuits_changed: bool = False
    # These sessions have been replaced, and are to be closed.
    superseded: list[int] = field(default_factory=list)
    ended_attempts: list[Attempt] = field(default_factory=list)
    recoveries: list[Recovery] = field(default_factory=list)
    # These jobs have news for watchers, but nothing to commit.
    jobs_with_news: set[int] = field(default_factory=set)

    @property
    def charges(self) -> list[tuple[int, LedgerKey, Amount]]:
        """Return the bookings, divided by the hour."""
        return [
            (hour, ledger_key, amount.times(share))
            for span, ledger_key, amount in self.bookings
            for hour, share in by_hour(span)
        ]

    @property
    def has_changes(self) -> bool:
        return bool(self.jobs or self.attempts or self.nodes or self.corrections or self.notes or self.audit)


@dataclass(slots=True)
class Snapshot:
    """A core starts from this stored state, which has all nodes and the jobs that have not ended."""

    cluster_id: str
    epoch: int
    next_job_id: int = 1
    nodes: list[Node] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
    # These are the latest few attempts of each job, oldest first.
    attempts: list[Attempt] = field(default_factory=list)
    # These jobs, listed with their attempts, failed for the silence of a node that may yet report success.
    failed_in_doubt: list[tuple[Job, list[Attempt]]] = field(default_factory=list)
    next_window_id: int = 1
    corrections: list[Correction] = field(default_factory=list)
    uses: list[FairShareUsage] = field(default_factory=list)
    windows: list[Window] = field(default_factory=list)
    power_limits: dict[Switch, float] = field(default_factory=dict)
    copies: list[Copy] = field(default_factory=list)
