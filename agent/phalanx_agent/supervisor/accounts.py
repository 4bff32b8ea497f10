"""Whose account a job runs as, and becoming it for good.

Only the supervisor, its preparer and its launcher stay root. Each other child calls `become` before it
touches anything of the job's.
"""

import os
import pwd
from typing import TYPE_CHECKING, NamedTuple

from phalanx_agent.supervisor import prctl

if TYPE_CHECKING:  # A launcher loads this module, and has no use for that one.
    from phalanx_agent.supervisor.plans import Policy

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_PATH = "/usr/local/bin:/usr/bin:/bin"


class RefusedError(Exception):
    """The job may not run here. The message names the remedy."""


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str
    allow_setuid: bool

    @property
    def variables(self) -> dict[str, str]:
        return {"HOME": self.home, "USER": self.name, "LOGNAME": self.name}


def find(name: str, policy: "Policy | None", node: str) -> Account | None:
    """Find the job's account, or return None if it is the agent's own.

    This may wait for a directory server.
    """
    if policy is None:
        if name and name != (own := own_name()):
            raise RefusedError(
                f"{node} cannot run a job as {name!r}, since its agent runs as {own}; run the agent as root, "
                f"or use a token with --unix-user {own}, whose jobs can read all that the agent can"
            )
        return None
    if not name:
        raise RefusedError(f"the job names no account for {node} to run it as; resubmit it")
    try:
        entry = pwd.getpwnam(name)
    except (KeyError, ValueError):
        raise RefusedError(
            f"{node} has no account {name!r}; make it on every node, or use a token with another --unix-user"
        ) from None
    remedy = "use a token whose --unix-user is an ordinary account, or"
    if entry.pw_uid == 0:
        if policy.allow_root:
            return None
        raise RefusedError(f"{node} runs no job as root; {remedy} set allow_root=true on its agent")
    if entry.pw_uid < policy.min_uid and not policy.allow_root:
        raise RefusedError(
            f"{name} is a system account on {node}, as its uid {entry.pw_uid} is below {policy.min_uid}; "
            f"{remedy} lower min_uid on its agent"
        )
    groups = tuple(os.getgrouplist(name, entry.pw_gid))
    return Account(name, entry.pw_uid, entry.pw_gid, groups, entry.pw_dir, policy.allow_setuid)


def own_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:  # A container may run under a number that has no account.
        return str(os.geteuid())


def become(account: Account | None, parent: int) -> None:
    """Raises RefusedError if the agent may not. Either way, this process dies with `parent`."""
    try:
        if account:
            _drop(account)
    except OSError as error:
        raise RefusedError(
            f"cannot become {account and account.name}: {error.strerror}; "
            "give the agent CAP_SETUID and CAP_SETGID, or run it as an ordinary account"
        ) from None
    finally:
        prctl.die_with(parent)  # Last, since a change of uid undoes it.


def base_environment(account: Account | None) -> dict[str, str]:
    """Return the variables for a job that brings none of its own."""
    names = ("LANG",) if account else ("PATH", "HOME", "USER", "LOGNAME", "LANG")
    ours = {name: os.environ[name] for name in names if name in os.environ}
    return ours | ({"PATH": _PATH, **account.variables} if account else {})


def _drop(account: Account) -> None:
    os.chdir("/")
    os.dup2(1, 2)  # Standard error was the agent's log.
    variables = base_environment(account)
    os.environ.clear()
    os.environ.update(variables)
    os.setgroups(account.groups)
    os.setresgid(account.gid, account.gid, account.gid)
    os.setresuid(account.uid, account.uid, account.uid)
    prctl.seal(allow_setuid=account.allow_setuid)
