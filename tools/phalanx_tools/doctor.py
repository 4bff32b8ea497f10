"""Runs the checks of `phalanx doctor`."""

import getpass
import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from importlib.metadata import version
from pathlib import Path

from phalanx.client import Client
from phalanx_common.credentials import Credentials, find_credentials, is_loopback
from phalanx_common.errors import PhalanxError, UnavailableError
from phalanx_common.inputs.hostlist import fold
from phalanx_common.values import Info, Node, Team

CLOCK_ERROR_MAX_S = 5.0
WARNS_AHEAD = timedelta(days=30)
PROBED_AT_ONCE = 1000
GROUPS_SHOWN = 5


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    state: str  # The state is ok, warning, failed or skipped.
    detail: str


def run(storage: Path) -> Iterator[Finding]:
    try:
        credentials = find_credentials()
        with Client._using(credentials) as client:
            asked_at, info, answered_at = time.time(), client.info(), time.time()
            every_node, teams = client.nodes(), client.teams()
            nodes = [node for node in every_node if node.state not in ("off", "booting")]
            yield _scheduler(credentials, info)
            yield _certificates(credentials, info)
            yield _nodes(nodes)
            yield _clocks(info, nodes, asked_at, answered_at)
            yield _versions(info, nodes)
            for check, run_check in (
                ("accounts", _accounts),
                ("cgroups", _cgroups),
                ("isolation", _isolation),
            ):
                yield run_check(nodes) if nodes else Finding(check, "skipped", "it needs a node")
            if any(team.quota for team in teams):
                yield _quotas(teams, every_node)
            yield _storage(
                client, info, [node.name for node in nodes if node.state in ("ready", "held")], storage
            )
    except PhalanxError as error:
        yield Finding("scheduler", "failed", str(error))


def _scheduler(credentials: Credentials, info: Info) -> Finding:
    addresses, you = credentials.route.addresses, f"you are {info.caller.name} ({info.caller.role})"
    leading = []
    for address in addresses:
        try:
            with Client._using(replace(credentials, address=address), retry_s=0) as client:
                client.info()
            leading.append(address)
        except UnavailableError:
            continue
    if len(leading) == len(addresses):
        return Finding("scheduler", "ok", f"{credentials.address} answers; {you}")
    rest = ", ".join(each for each in addresses if each not in leading)
    return Finding(
        "scheduler", "ok", f"{', '.join(leading)} leads, and {rest} is a standby or is down; {you}"
    )


def _certificates(credentials: Credentials, info: Info) -> Finding:
    if not (info.certificate_expires_at and info.authority_expires_at):
        if credentials.authority:
            return Finding(
                "certificates", "failed", "the scheduler cannot read its own any more; see its log"
            )
        if is_loopback(credentials.address):
            return Finding("certificates", "ok", "none is needed on loopback")
        return Finding("certificates", "warning", "traffic is not encrypted; see `phalanx init --help`")
    soon = datetime.now(UTC) + WARNS_AHEAD
    for whose, at, flag in (
        ("authority", info.authority_expires_at, " --authority"),
        ("scheduler", info.certificate_expires_at, ""),
    ):
        if at < soon:
            return Finding(
                "certificates",
                "warning",
                f"the {whose}'s expires on {at:%Y-%m-%d}; run `phalanx renew{flag}`",
            )
    return Finding(
        "certificates", "ok", f"the scheduler's lasts until {info.certificate_expires_at:%Y-%m-%d}"
    )


def _nodes(nodes: list[Node]) -> Finding:
    if not nodes:
        return Finding("nodes", "warning", "none is on; `phalanx invite` lets some join")
    if problems := _grouped(nodes, lambda node: "" if node.state == "ready" else node.state):
        is_silent = any(node.state not in ("ready", "held") for node in nodes)
        return Finding(
            "nodes", "failed" if is_silent else "warning", f"{problems}; `phalanx node NAME` says why"
        )
    return Finding("nodes", "ok", f"all are ready ({len(nodes):,})")


def _clocks(info: Info, nodes: list[Node], asked_at: float, answered_at: float) -> Finding:
    def error(seconds: float) -> str:
        return (
            f"{abs(seconds):.0f} s {'ahead' if seconds > 0 else 'behind'}"
            if abs(seconds) > CLOCK_ERROR_MAX_S
            else ""
        )

    theirs = info.now.timestamp()
    own = error(min(max(theirs, asked_at), answered_at) - theirs)
    problems = ([f"this host: {own}"] if own else []) + [
        _grouped(nodes, lambda node: error(node.clock_error_s))
    ]
    if any(problems):
        return Finding(
            "clocks", "warning", f"{'; '.join(filter(None, problems))}; run NTP, and restart those daemons"
        )
    return Finding("clocks", "ok", f"all are within {CLOCK_ERROR_MAX_S:g} s of the scheduler's")


def _is_too_old(node: Node) -> bool:
    return any(hold.owner == "upgrade" for hold in node.holds)


def _versions(info: Info, nodes: list[Node]) -> Finding:
    def other(theirs: str) -> str:
        return "" if theirs == info.version else theirs or "unknown"

    def of_agent(node: Node) -> str:
        return other(node.agent.version) or ("an older build" if _is_too_old(node) else "")

    own = other(version("phalanx"))
    problems = [own and f"this host: {own}", _grouped(nodes, of_agent)]
    if differing := "; ".join(filter(None, problems)):
        detail = f"the scheduler, which must be the newest, has {info.version}; {differing}"
        return Finding("versions", "warning", detail)
    return Finding("versions", "ok", f"all have {info.version}")


def _accounts(nodes: list[Node]) -> Finding:
    def shared(node: Node) -> str:
        account = node.agent.unix_user or "its agent's account"
        return "" if account == "root" else f"only tokens for {account} can run jobs"

    if problems := _grouped(nodes, shared):
        return Finding("accounts", "warning", f"{problems}; with several users, run the agents as root")
    return Finding("accounts", "ok", "each job runs as its submitter")


def _cgroups(nodes: list[Node]) -> Finding:
    def lacking(node: Node) -> str:
        # A simulated node's CPUs are not limited.
        wanted = ("memory",) if node.simulated else ("memory", "cpu")
        limits = " or ".join(each for each in wanted if each not in node.agent.enforces)
        return limits and f"no limit on {limits}"

    if problems := _grouped(nodes, lacking):
        return Finding("cgroups", "warning", f"{problems}; give the agent a cgroup, as its systemd unit does")
    but = ", but for simulated nodes' CPUs" if any(node.simulated for node in nodes) else ""
    return Finding("cgroups", "ok", f"memory and CPUs are enforced{but}")


def _isolation(nodes: list[Node]) -> Finding:
    def unconfined(node: Node) -> str:
        if _is_too_old(node):
            return "its agent must be upgraded before it can say"
        if node.agent.unix_user != "root":
            return "an agent that is not root cannot keep jobs apart"
        return node.agent.unconfined + "; it runs one account's jobs at a time" * node.agent.one_account

    if problems := _grouped(nodes, unconfined):
        return Finding("isolation", "warning", problems)
    return Finding("isolation", "ok", "each job has its own devices, processes and scratch space")


def _quotas(teams: list[Team], nodes: list[Node]) -> Finding:
    """Looks for quotas that do nothing. The scheduler accepts them, since their nodes may yet join."""
    present = {node.accelerator.upper() for node in nodes if node.gpus}
    if idle := [f"{team.name}: {name}" for team in teams for name in team.quota if name not in present]:
        detail = (
            f"no node has the accelerator of these quotas: {', '.join(idle[:GROUPS_SHOWN])}; "
            "write it as `phalanx nodes` does"
        )
        return Finding("quotas", "warning", detail)
    return Finding("quotas", "ok", "each is of an accelerator that some node has")


def _storage(client: Client, info: Info, nodes: list[str], directory: Path) -> Finding:
    """Checks sharing both ways: each node reads a file of ours, and we look for one that it wrote."""
    if info.caller.role != "admin" or not nodes:
        return Finding("storage", "skipped", "it needs an administrator's token, and a node that answers")
    nonce, failures = os.urandom(32), {}
    digest = hashlib.sha256(nonce).hexdigest()
    try:
        with tempfile.TemporaryDirectory(
            prefix=".phalanx-doctor-", dir=directory, ignore_cleanup_errors=True
        ) as folder:
            (probe := Path(folder, "probe")).write_bytes(nonce)
            if os.geteuid() == 0:  # On the nodes, NFS usually takes root for nobody.
                probe.chmod(0o644)
                os.chmod(folder, 0o1733)
            for at in range(0, len(nodes), PROBED_AT_ONCE):
                for answer in client._probe_storage(
                    nodes[at : at + PROBED_AT_ONCE], probe, getpass.getuser()
                ):
                    is_shared = answer.digest == digest and Path(f"{probe}.{answer.node}").exists()
                    failures[answer.node] = answer.failure or (
                        "" if is_shared else "what it wrote is not seen here"
                    )
    except OSError as error:
        return Finding("storage", "failed", f"cannot write in {directory}: {error.strerror}; give --storage")
    if problems := _by_text(failures.items()):
        return Finding(
            "storage", "failed", f"{directory} is not shared; {problems}; mount it there, or give --storage"
        )
    return Finding("storage", "ok", f"{directory} is shared with every node that answers ({len(nodes):,})")


def _grouped(nodes: list[Node], trouble: Callable[[Node], str]) -> str:
    return _by_text((node.name, trouble(node)) for node in nodes)


def _by_text(troubles: Iterable[tuple[str, str]]) -> str:
    groups: dict[str, list[str]] = {}
    for name, text in troubles:
        if text:
            groups.setdefault(text, []).append(name)
    shown = [f"{fold(names)[:200]}: {text}" for text, names in groups.items()][:GROUPS_SHOWN]
    return "; ".join(shown + (["and more"] if len(groups) > GROUPS_SHOWN else []))
