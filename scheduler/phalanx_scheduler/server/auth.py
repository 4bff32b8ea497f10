"""Who is calling, and whether they may. Every call is closed unless it is opened here."""

import hashlib
import os
import pwd
import secrets
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

import grpc

from phalanx_scheduler.store.sqlite import Store, StoreError, publish


class Role(StrEnum):
    ADMIN = "admin"
    NODE = "node"


@dataclass(frozen=True, slots=True)
class Caller:
    name: str
    role: Role


def token_file(directory: Path, role: Role) -> Path:
    return directory / f"{role}.token"


class Guard(grpc.aio.ServerInterceptor):
    def __init__(self, store: Store, directory: Path) -> None:
        """Issues a token for each role that has no file in the state directory."""
        for role, name in ((Role.ADMIN, _account_name()), (Role.NODE, "nodes")):
            hashed = _hash(_read_or_issue(token_file(directory, role)))
            if hashed not in store.tokens():
                store.replace_token(hashed, name, role)
        self._callers = {hashed: Caller(name, Role(role)) for hashed, (name, role) in store.tokens().items()}

    def caller(self, metadata: Iterable[Any] | None) -> Caller | None:
        for key, value in metadata or ():
            if key == "authorization":
                scheme, _, token = value.partition(" ")
                return self._callers.get(_hash(token)) if scheme.lower() == "bearer" else None
        return None

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        if details.method.startswith("/grpc.health.v1.Health/"):  # Probes carry no token, and learn nothing.
            return await continuation(details)
        caller = self.caller(details.invocation_metadata)
        if caller is None:
            return _refusal(
                grpc.StatusCode.UNAUTHENTICATED,
                "the scheduler does not accept this token; its tokens are admin.token and node.token "
                "in its state directory",
            )
        if caller.role is not Role.ADMIN and not details.method.startswith("/phalanx.v1.Agents/"):
            return _refusal(
                grpc.StatusCode.PERMISSION_DENIED, "a node's token is for agents alone; use a user's"
            )
        return await continuation(details)


def _refusal(code: grpc.StatusCode, message: str) -> Any:
    async def refuse(_requests: Any, context: Any) -> None:
        await context.abort(code, message)

    return grpc.stream_stream_rpc_method_handler(refuse)


def _read_or_issue(path: Path) -> str:
    try:
        if path.exists() and (token := path.read_text(errors="replace").strip()):
            return token
        token, fresh = secrets.token_urlsafe(32), path.with_suffix(".new")
        with open(os.open(fresh, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            print(token, file=file, flush=True)
            os.fsync(file.fileno())
        publish(fresh, path)
    except OSError as error:
        raise StoreError(f"cannot use {path}: {error.strerror}; make it readable, or delete it") from error
    return token


def _hash(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()  # Tokens are random, so there is nothing to stretch.


def _account_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # A container may run under a number that has no account.
        return str(os.getuid())
