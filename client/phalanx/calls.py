"""What `Client` and `AsyncClient` share: their requests, and when a failed call is tried again."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, BinaryIO

import grpc

from phalanx.failover import FailoverStub
from phalanx_common import atomic, errors
from phalanx_common.values import AuditEntry, Event, Job
from phalanx_proto import transport
from phalanx_proto.convert import enum_number, from_message, timestamp
from phalanx_proto.v1 import scheduler_pb2 as pb
from phalanx_proto.v1 import types_pb2

CALL_TIMEOUT_S = 20.0
RETRY_S = 5.0
PAGE_MAX = 1000
REPORT_COLUMNS = ("user", "team", "accelerator", "cause", "phase")
PAUSE_MIN_S, PAUSE_MAX_S = 0.05, 0.5

_Code = grpc.StatusCode
_PASSING = {_Code.UNAVAILABLE, _Code.CANCELLED, _Code.DEADLINE_EXCEEDED}
_ERRORS: dict[grpc.StatusCode, type[errors.PhalanxError]] = {
    _Code.INVALID_ARGUMENT: errors.InputError,
    _Code.FAILED_PRECONDITION: errors.InputError,
    _Code.ALREADY_EXISTS: errors.InputError,
    _Code.NOT_FOUND: errors.NotFoundError,
    _Code.UNAUTHENTICATED: errors.AccessError,
    _Code.PERMISSION_DENIED: errors.AccessError,
    _Code.RESOURCE_EXHAUSTED: errors.UnavailableError,
}


class Retries:
    """Every call is safe to repeat. One that follows a job sits out any outage, once it has got through."""

    def __init__(
        self, stub: FailoverStub, retry_s: float, on_outage: Callable[[str], None] | None = None
    ) -> None:
        self._stub, self._address = stub, str(stub.route)
        self._trying, self._untried = stub.current, len(stub.channels)
        self._give_up_at = time.monotonic() + retry_s
        self._on_outage = on_outage
        self._pause_s = PAUSE_MIN_S
        self._may_have_arrived = False

    def got_through(self) -> None:
        self._give_up_at, self._pause_s = float("inf"), PAUSE_MIN_S

    def pause_s(self, error: Any) -> float:
        """How long to wait before the next try. Raises the error for users if there is to be none."""
        code, details = error.code(), error.details() or ""
        if code not in _PASSING and not details.startswith("Stream removed"):
            raise _ERRORS.get(code, errors.PhalanxError)(details or code.name) from None
        is_too_many = details.startswith("too many calls")
        if not is_too_many:
            self._may_have_arrived |= not re.search(
                "failed to connect|resolution failed|errors resolving", details, re.I
            )
            self._stub.pass_over(self._trying)
        self._trying, self._untried = self._stub.current, self._untried - 1
        if self._untried > 0 and not is_too_many:
            return 0.0
        if mistrust := transport.mistrust(details):
            raise errors.AccessError(f"cannot trust the scheduler at {self._address}: {mistrust}") from None
        if time.monotonic() >= self._give_up_at:
            if is_too_many:
                raise errors.UnavailableError(details) from None
            if self._may_have_arrived:
                raise errors.UnavailableError(
                    f"lost the scheduler at {self._address} before it answered, so the request may yet take "
                    "effect; check `phalanx jobs --all` before you repeat it"
                ) from None
            raise errors.UnavailableError(
                f"cannot reach the scheduler at {self._address}; check that it is running "
                "(`phalanx up --detach` restarts a testbed) and that PHALANX_ADDRESS, if set, is right"
                + ("; if it uses TLS, name its ca.pem in PHALANX_CA" if "Socket closed" in details else "")
            ) from None
        if self._on_outage and self._pause_s == PAUSE_MIN_S and self._give_up_at == float("inf"):
            self._on_outage(f"lost the scheduler at {self._address}; waiting for it")
        self._pause_s = min(2 * self._pause_s, PAUSE_MAX_S)
        return self._pause_s


def submission(keys: Mapping[str, object], request_id: str | None) -> pb.SubmitJobRequest:
    from phalanx import spec  # Only those who submit pay for the parsers.

    values = spec.read(keys)
    job = spec.build(values)
    if not values.get("live_code") and (
        code := spec.keep_code(job.workdir, job.command, job.env, job.mounts)
    ):
        job.code.CopyFrom(code)
    return pb.SubmitJobRequest(spec=job, request_id=request_id or os.urandom(16).hex())


def dry_run(keys: Mapping[str, object]) -> pb.ExplainJobRequest:
    from phalanx import spec

    return pb.ExplainJobRequest(spec=spec.build(spec.read(keys)))


def listing(include_ended: bool, array_id: int | None) -> pb.ListJobsRequest:
    return pb.ListJobsRequest(
        include_ended=include_ended, array_id=None if array_id is None else job_id(array_id)
    )


def update(job: Job, only: bool, keys: Mapping[str, object]) -> pb.UpdateJobRequest:
    if not keys:
        raise errors.InputError("there is nothing to change; give a new value, such as a priority")
    from phalanx import changes

    return pb.UpdateJobRequest(id=job.id, changes=changes.build(job, keys), whole_array=not only)


def resubmission(
    job: Job, keys: Mapping[str, object], request_id: str | None, *, only: bool, failed: bool, fresh: bool
) -> pb.ResubmitJobRequest:
    from phalanx import changes

    return pb.ResubmitJobRequest(
        id=job.id,
        request_id=request_id or os.urandom(16).hex(),
        changes=changes.build(job, keys, for_copy=True),
        fresh=fresh,
        only=only,
        failed=failed,
    )


def array_outcome(jobs: Iterable[Job]) -> Job:
    """The one that failed first, or else that was cancelled first, or else that ended last."""
    by_end = sorted(jobs, key=lambda job: (job.ended_at or job.submitted_at, job.id))
    unhappy = (job for state in ("failed", "cancelled") for job in by_end if job.state == state)
    outcome = next(unhappy, by_end[-1])
    if outcome.state == "succeeded" and len(by_end) < (outcome.array_size or 0):
        raise errors.NotFoundError(
            f"some jobs of array {outcome.array_id} have left the history, so nobody can tell whether it "
            f"succeeded; `phalanx jobs --all --array {outcome.array_id}` lists the rest"
        )
    return outcome


def report(by: str | Iterable[str], since: datetime | None, until: datetime | None) -> pb.GetReportRequest:
    if since and until and since.timestamp() > until.timestamp():
        raise errors.InputError("the report would end before it begins; swap since and until")
    return pb.GetReportRequest(
        by=report_columns(by),
        since=timestamp(since.timestamp()) if since else None,
        until=timestamp(until.timestamp()) if until else None,
    )


def report_columns(by: str | Iterable[str]) -> list[str]:
    from phalanx_common.inputs import ranges

    meanings = {name + ending: name for name in REPORT_COLUMNS for ending in ("", "s")}
    written = by.split(",") if isinstance(by, str) else by
    usual = f"any of {', '.join(REPORT_COLUMNS)}"
    return list(dict.fromkeys(ranges.word(each, meanings, usual) for each in written))


def window(
    nodes: str | Iterable[str] | None, start: datetime, duration: str | timedelta, reason: str
) -> pb.AddWindowRequest:
    from phalanx_common.inputs import fields

    names = () if nodes is None else node_names(nodes)
    if nodes is not None and not names:  # An empty variable in a script must not empty the whole cluster.
        raise errors.InputError("the list of nodes is empty; name some, or leave it out to mean all")
    return pb.AddWindowRequest(
        nodes=names,
        start=timestamp(start.timestamp()),
        end=timestamp(start.timestamp() + fields.duration(duration)),
        reason=text(reason),
    )


def drain(
    nodes: str | Iterable[str], reason: str, at_checkpoint: bool, deadline_s: float | None
) -> pb.DrainNodesRequest:
    return pb.DrainNodesRequest(
        nodes=node_names(nodes), reason=text(reason), at_checkpoint=at_checkpoint, deadline_s=deadline_s
    )


def power_limit(level: str, name: str, limit: str | float | None) -> pb.SetPowerLimitRequest:
    from phalanx_common.inputs import ranges, units

    if limit is not None:
        limit = units.watts(limit) if isinstance(limit, str) else ranges.real(0, units.POWER_MAX_WATTS)(limit)
    where = types_pb2.Switch(level=text(level).lower(), name=text(name))
    return pb.SetPowerLimitRequest(where=where, watts=limit)


def new_token(
    name: str, role: str, unix_user: str, max_priority: int | None, lifetime: str | timedelta | None
) -> tuple[str, pb.AddTokenRequest]:
    from phalanx_common.inputs import fields, ranges

    secret, roles = transport.new_token(), {each: each for each in ("user", "admin", "join", "login")}
    if max_priority is not None and abs(max_priority) > 1_000_000:
        raise errors.InputError(f"a priority must be from -1,000,000 to 1,000,000, not {max_priority:,}")
    role, digest = ranges.word(role, roles, "user, admin, join or login"), transport.digest(secret)
    if role == "login":
        from phalanx_common import tickets

        digest = tickets.Signer(secret).digest
    return secret, pb.AddTokenRequest(
        digest=digest,
        name=text(name),
        role=enum_number(pb.Role, role),
        unix_user=text(unix_user),
        max_priority=max_priority,
        lifetime_s=None if lifetime is None else fields.duration(lifetime),
    )


class AuditPages:
    def __init__(self, who: str, last: int) -> None:
        self.request: pb.ListAuditRequest | None = pb.ListAuditRequest(
            who=text(who), page_size=min(PAGE_MAX, max(1, last))
        )
        self._last = last
        self._newest_first: list[pb.AuditEntry] = []

    def take(self, page: pb.ListAuditResponse) -> None:
        self._newest_first += page.entries
        if self.request and page.entries and len(self._newest_first) < self._last:
            self.request.before_id = page.entries[-1].id
        else:
            self.request = None

    def entries(self) -> list[AuditEntry]:
        return [from_message(AuditEntry, each) for each in reversed(self._newest_first[: self._last])]


class EventPages:
    """Reads the timeline backwards until it has enough."""

    def __init__(
        self, node: str, job: int | None, kind: str, since: datetime | None, after_id: int, last: int | None
    ) -> None:
        self.request: pb.ListEventsRequest | None = pb.ListEventsRequest(
            newest=True,
            page_size=min(PAGE_MAX, max(1, PAGE_MAX if last is None else last)),
            after_id=after_id,
            node=text(node),
            job_id=None if job is None else job_id(job),
            kind=text(kind),
            since=timestamp(since.timestamp()) if since else None,
        )
        self._last = last
        self._newest_first: list[pb.Event] = []

    def take(self, page: pb.ListEventsResponse) -> None:
        self._newest_first += reversed(page.events)
        if self.request and page.more and (self._last is None or len(self._newest_first) < self._last):
            self.request.before_id = page.events[0].id
        else:
            self.request = None

    def events(self) -> list[Event]:
        return [from_message(Event, event) for event in reversed(self._newest_first[: self._last])]


def text(value: str) -> str:
    """A shell can pass bytes that are not UTF-8, and a request cannot hold those."""
    return value.encode(errors="replace").decode()


def node_names(nodes: str | Iterable[str]) -> tuple[str, ...]:
    from phalanx_common.inputs import fields

    return fields.hostnames(nodes if isinstance(nodes, str) else list(nodes))


def job_id(value: object) -> int:
    """Check a job's id. It may be text, which is how `phalanx submit` and PHALANX_JOB_ID give it."""
    return id_of("job", value)


def id_of(what: str, value: object) -> int:
    text = str(value).strip()
    if not re.fullmatch(r"0*[1-9][0-9]{0,17}", text):
        raise errors.NotFoundError(f"there is no {what} {text[:40]}; an id is a positive whole number")
    return int(text.lstrip("0"))


def deadline(timeout_s: float | None) -> float | None:
    return None if timeout_s is None else time.monotonic() + timeout_s


def time_left_s(deadline: float | None, job: int) -> float | None:
    if deadline is not None and deadline <= time.monotonic():
        raise TimeoutError(f"job {job} has not ended yet")
    return None if deadline is None else deadline - time.monotonic()


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    try:
        with atomic.replacing(path, sync=True) as file:
            yield file
    except OSError as error:
        raise errors.InputError(f"cannot write {path}: {error.strerror}; name another file") from error


def release(
    everything: bool, job_ids: Iterable[int], nodes: str | Iterable[str], names: Iterable[str]
) -> pb.ReleaseRequest:
    return pb.ReleaseRequest(
        everything=everything, job_ids=job_ids, nodes=node_names(nodes) if nodes else (), names=names
    )
