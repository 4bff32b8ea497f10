"""The guard checks every call. A call that is not listed here is closed to everyone."""

import contextlib
import inspect
import re
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import grpc

from phalanx_proto.protocol import TaskId
from phalanx_proto.transport import TASK_METADATA
from phalanx_scheduler.model.access import Role, Token
from phalanx_scheduler.server.access import audit, logins
from phalanx_scheduler.server.access.keyring import Keyring, LapsedError
from phalanx_scheduler.server.driver import Driver

BURST_S = 10.0

_EXCHANGE, _HEALTH = "/phalanx.v1.Scheduler/Exchange", "/grpc.health.v1.Health/"
# Of these, the ones that act on a job or show its output also check whose it is.
_FOR_USERS = (
    *("SubmitJob", "ResubmitJob", "CancelJob", "PauseJob", "ResumeJob", "UpdateJob", "RequestCheckpoint"),
    *("StreamLogs", "GetJob", "WatchJob", "ListJobs", "ExplainJob", "GetGoodput", "GetReport", "ListTeams"),
    *("ListNodes", "GetNode", "ListEvents", "ListWindows", "ListPools", "ListPowerBudgets", "ListDatasets"),
    *("ListCircuits", "ListCorrections", "GetInfo", "SubmitJobs", "RequeueJob", "Connect"),
    *("CancelUsersJobs", "Exchange"),
)
# A batch job's `sbatch`, `squeue` and the like make these calls.
_FOR_JOBS = (
    *("SubmitJob", "ExplainJob", "CancelJob", "PauseJob", "ResumeJob", "RequeueJob", "UpdateJob", "GetJob"),
    *("ListJobs", "ListNodes", "GetInfo"),
)
_FOR_ADMINS = (
    *(
        "DrainNodes",
        "UndrainNodes",
        "RetestNodes",
        "ReclaimNodes",
        "RemoveNodes",
        "ProbeStorage",
        "AddWindow",
    ),
    *("RemoveWindow", "SetPowerLimit", "ForgetCopy", "ReloadSettings", "Backup", "AddToken", "RevokeTokens"),
    *("ListTokens", "ListAudit", "Release", "RemoveUser"),
)
_ROLES: dict[str, tuple[Role, ...]] = {
    **{f"/phalanx.v1.Scheduler/{name}": (Role.USER, Role.ADMIN) for name in _FOR_USERS},
    **{f"/phalanx.v1.Scheduler/{name}": (Role.ADMIN,) for name in _FOR_ADMINS},
    "/phalanx.v1.Agents/Join": (Role.JOIN, Role.ADMIN),
    "/phalanx.v1.Agents/Attach": (Role.NODE,),
    "/phalanx.v1.Agents/Relay": (Role.NODE,),
    "/phalanx.v1.Agents/UploadLogs": (Role.NODE,),
    "/phalanx.v1.Agents/Tunnel": (Role.NODE,),
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": (Role.USER, Role.ADMIN),
}
_WHOSE = {
    Role.USER: "a user's",
    Role.ADMIN: "an administrator's",
    Role.NODE: "a node's own",
    Role.JOIN: "a joining node's",
}


class DeniedError(Exception):
    """A call was not admitted. `audited` is the call, if the audit trail is to show the refusal."""

    def __init__(self, audited: audit.Call | None, code: grpc.StatusCode, message: str) -> None:
        self.audited, self.code, self.message = audited, code, message


class Guard(grpc.aio.ServerInterceptor):
    def __init__(self, driver: Driver, keyring: Keyring) -> None:
        self._driver, self._keyring = driver, keyring
        self._paid_until: dict[str, float] = {}  # Each user's leaky bucket is empty at this time.
        self._unanswered = Counter[str]()  # Each user's unanswered submissions count as this many open calls.

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        # Health probes carry no token, and learn nothing.
        if details.method == "/grpc.health.v1.Health/Check":
            return await continuation(details)
        try:
            token = self.admit(details.method, details.invocation_metadata or ())
        except DeniedError as denial:
            return self._refusal(denial.with_traceback(None))
        handler = await continuation(details)
        # An exchange holds no rights of its own, since each of its requests is admitted and counted.
        if handler and handler.response_streaming and not details.method.startswith((_EXCHANGE, _HEALTH)):
            kind = "stream_stream" if handler.request_streaming else "unary_stream"
            return handler._replace(**{kind: self._until_revoked(token, getattr(handler, kind))})
        return handler

    def admit(self, path: str, metadata: Iterable[Any]) -> Token:
        """Count a call and make it the task's current one, or raise DeniedError."""
        method, roles = path.rpartition("/")[2], _ROLES.get(path, ())
        try:
            token = self.identify(_secret(metadata))
        except logins.RefusedError as error:
            raise DeniedError(audit.Call(method, None), grpc.StatusCode.UNAUTHENTICATED, str(error)) from None
        call = audit.Call(method, token)
        audit.current.set(call)
        if token is None or not token.is_valid(self._driver.clock.now()):
            how = (
                "does not accept"
                if token is None
                else "has revoked"
                if token.revoked_at
                else "no longer accepts"
            )
            is_first_knock = token is None and Role.NODE in roles  # An agent tries its token before it joins.
            message = f"the scheduler {how} this token; ask its administrator for one"
            raise DeniedError(None if is_first_knock else call, grpc.StatusCode.UNAUTHENTICATED, message)
        if token.in_doubt:
            message = "the scheduler was restored from a backup; ask its administrator to release this token"
            raise DeniedError(call, grpc.StatusCode.UNAUTHENTICATED, message)
        if token.role is Role.NODE and (task := dict(metadata).get(TASK_METADATA)):
            token = self._owner_of(str(task), token.name)
            if token is None or call.method not in _FOR_JOBS:
                message = "only a running batch job whose owner has a token may ask, and not for everything"
                raise DeniedError(call, grpc.StatusCode.PERMISSION_DENIED, message)
            audit.current.set(call := audit.Call(f"{call.method} by job {task!s}", token))
        if token.role is Role.USER and (excess := self.excess(token)):
            raise DeniedError(None, grpc.StatusCode.UNAVAILABLE, excess)
        if not roles:
            if path.startswith(_HEALTH):
                return token
            raise DeniedError(
                None, grpc.StatusCode.UNIMPLEMENTED, "this scheduler has no such call; upgrade it"
            )
        if token.role not in roles:
            message = f"that needs {_WHOSE[roles[0]]} token, and this is {_WHOSE[token.role]}"
            raise DeniedError(call, grpc.StatusCode.PERMISSION_DENIED, message)
        if self._driver.is_ahead_of_disk:
            message = f"the scheduler cannot read its state: {self._driver.failure}"
            raise DeniedError(None, grpc.StatusCode.UNAVAILABLE, message)
        return token

    def identify(self, secret: str) -> Token | None:
        driver = self._driver
        return self._keyring.find(secret, driver.clock.now(), driver.settings.limits.login_min_uid)

    def _owner_of(self, task: str, node: str) -> Token | None:
        """Return the rights of a batch job that runs on the node. They are its owner's, as a plain user."""
        state, ids = self._driver.state, re.fullmatch(r"([0-9]{1,18})\.([0-9]{1,9})", task)
        member = state.fleet.members.get(node)
        if not (ids and member and member.wanted(TaskId(int(ids[1]), int(ids[2])))):
            return None
        job = state.jobs[int(ids[1])]
        now = self._driver.clock.now()
        by_login = self._keyring.by_login(job.submission.unix_user, now)
        for token in (*self._keyring.people, *filter(None, [by_login])) if job.spec.batch else ():
            if token.name == job.submission.owner and token.is_valid(now) and not token.in_doubt:
                usual = (
                    state.settings.limits.max_priority if token.max_priority is None else token.max_priority
                )
                most = max(usual, job.spec.priority) if token.role is Role.ADMIN else usual
                return replace(token, role=Role.USER, unix_user=job.submission.unix_user, max_priority=most)
        return None

    def excess(self, token: Token) -> str | None:
        """Count a user's call, or return why it is one too many."""
        limits, now = self._driver.settings.limits, self._driver.clock.now()
        if self._paid_until.get(token.name, now) > now + BURST_S:
            return f"too many calls: a user may make {limits.calls_per_second:,} a second"
        if self._keyring.open_calls(token) + self._unanswered[token.name] >= limits.open_calls:
            most = f"{limits.open_calls:,} open at once"
            return f"too many calls: a user may have {most}, and a batch of jobs counts as several"
        self.charge(token, 1)
        return None

    def charge(self, token: Token, calls: float) -> None:
        """Charge a call that has been let in. The user's next call waits for any excess."""
        paid_until = max(self._driver.clock.now(), self._paid_until.get(token.name, 0.0))
        self._paid_until[token.name] = paid_until + calls / self._driver.settings.limits.calls_per_second

    @contextlib.contextmanager
    def holding(self, token: Token, calls: int) -> Iterator[None]:
        """Count a submission as open calls until it is answered, since its jobs wait in memory."""
        self._unanswered[token.name] += calls
        try:
            yield
        finally:
            self._unanswered[token.name] -= calls

    @contextlib.asynccontextmanager
    async def keeping_open(self, token: Token, context: Any) -> AsyncIterator[None]:
        """Count the block as an open call, and end the call once the token is revoked or expires."""
        try:
            async with self._keyring.in_use(token):
                yield
        except LapsedError:
            await context.abort(
                grpc.StatusCode.UNAUTHENTICATED, "this token has been revoked, or has expired"
            )

    def audit_denial(self, denial: DeniedError, context: Any) -> None:
        """Put a call that was not admitted on the audit trail, if it belongs there."""
        if denial.audited:
            self._driver.audit(denial.audited.entry(context, self._driver.clock.now(), "", denial.message))

    def _until_revoked(self, token: Token, behaviour: Any) -> Any:
        async def stream(request: Any, context: Any) -> None:
            async with self.keeping_open(token, context):
                if not inspect.isasyncgen(responses := behaviour(request, context)):
                    await responses
                    return
                async with contextlib.aclosing(responses):
                    async for response in responses:
                        await context.write(response)

        return stream

    def _refusal(self, denial: DeniedError) -> Any:
        async def refuse(_requests: Any, context: Any) -> None:
            self.audit_denial(denial, context)
            await context.abort(denial.code, denial.message)

        return grpc.stream_stream_rpc_method_handler(refuse)


def _secret(metadata: Iterable[Any]) -> str:
    scheme, _, secret = next((value for key, value in metadata if key == "authorization"), "").partition(" ")
    return secret if scheme.lower() == "bearer" else ""
