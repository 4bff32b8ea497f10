"""Describes this node: its name, its devices, and what the agent keeps in its state directory."""

import contextlib
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path

import psutil
import structlog

from phalanx_agent import cgroup_setup, ports
from phalanx_agent.isolation import Isolation
from phalanx_agent.libraries import Libraries
from phalanx_agent.reconciler import ClusterEpoch
from phalanx_agent.settings import Settings
from phalanx_agent.supervisor import accounts, mailbox, records
from phalanx_agent.supervisor.plans import Policy
from phalanx_agent.supervisor.sandbox import runc
from phalanx_agent.telemetry.hardware import Hardware
from phalanx_proto.protocol import Agent, Inventory, Launch, Switch, TaskId
from phalanx_proto.transport import Route

FORMAT = 1
IDENTITY = "agent.json"
SIMULATED_BOOT = "simulated-boot"  # A testbed changes this file to simulate a reboot.

log = structlog.get_logger()


class StateError(Exception):
    """The state directory cannot be used. The message names it and the remedy."""


@dataclass(frozen=True, slots=True)
class Config:
    name: str
    scheduler: Route
    token: str = field(repr=False)
    join_token: str = field(repr=False)
    address: str
    path: tuple[Switch, ...]
    directory: Path
    settings: Settings


@dataclass(frozen=True, slots=True)
class Identity:
    agent_id: str
    first_port: int = 0
    allegiance: ClusterEpoch = field(default_factory=ClusterEpoch)  # The stored format fixes this name.
    format: int = FORMAT


class Node:
    def __init__(self, config: Config, hardware: Hardware, identity: Identity) -> None:
        self.name = config.name
        self.settings = config.settings
        self.hardware = hardware
        self.identity = identity
        self.tasks_dir = config.directory / "tasks"
        self.boot_id = _boot_id(config.directory)
        self.inventory = Inventory(
            path=config.path,
            address=config.address,
            accelerator=hardware.accelerator,
            devices=hardware.ids,
            cpus=hardware.cpus,
            memory_bytes=hardware.memory_bytes,
            simulated=hardware.simulated,
            first_port=identity.first_port,
            port_count=ports.BLOCK,
            links=hardware.links,
        )
        self.directory = config.directory
        self.accounts = _account_policy(config.settings)
        self.libraries = Libraries(
            mailbox.PARENT if self.accounts else self.directory / "python", is_for_others=bool(self.accounts)
        )
        self.cgroups = _cgroup_parents(config.settings, hardware)
        self.isolation = Isolation(config.settings, hardware, self.cgroups, self.directory, identity.agent_id)
        self._real_memory_bytes = psutil.virtual_memory().total
        self.agent = self._describe_agent()

    def _describe_agent(self) -> Agent:
        settings, isolation, files = self.settings, self.isolation, self.hardware.files
        one_account = bool(isolation.problem) and not settings.allow_unconfined
        if one_account:
            log.warning(
                "jobs-not-isolated",
                reason=isolation.problem,
                remedy="mend that, or set allow_unconfined=true",
            )
        return Agent(
            version("phalanx"),
            unix_user=accounts.own_name(),
            enforces=(
                *(name for name in ("memory", "cpu") if getattr(self.cgroups, name)),
                *isolation.enforces,
            ),
            unconfined=isolation.problem,
            one_account=one_account,
            runtime=runc.NAME if "scratch" in isolation.enforces and shutil.which(runc.NAME) else "",
            has_prolog=bool(settings.prolog),
            device_files=tuple(files.get(each, [""])[0] for each in self.hardware.ids) if files else (),
        )

    def serves_metrics_on(self, address: str) -> None:
        host, _, port = address.rpartition(":")
        if host in ("0.0.0.0", "[::]"):
            host = f"[{self.inventory.address}]" if ":" in self.inventory.address else self.inventory.address
        self.agent = replace(self.agent, metrics_address=f"{host}:{port}")

    def task_dir(self, task_id: TaskId) -> Path:
        return self.tasks_dir / str(task_id)

    def task_cgroups(self, name: str, launch: Launch) -> tuple[str, ...]:
        """Return the task's cgroups for its process tree, its memory and its CPUs.

        Each path is empty if the task gets no such cgroup.
        """
        parents = self.cgroups
        imaginary = self.hardware.simulated and launch.memory_bytes > self._real_memory_bytes
        memory = parents.memory if launch.memory_bytes and not imaginary else None
        cpu = parents.cpu if launch.cpus else None
        return tuple(str(parent / name) if parent else "" for parent in (parents.tree, memory, cpu))

    def task_mailbox(self, task_id: TaskId) -> str:
        return str(mailbox.PARENT / f"{self.identity.agent_id}-{task_id}") if self.accounts else ""

    def store_identity(self, cluster_epoch: ClusterEpoch) -> None:
        self.identity = replace(self.identity, allegiance=cluster_epoch)
        records.write(self.directory / IDENTITY, self.identity, sync=True)


@contextlib.contextmanager
def open_node(config: Config, hardware: Hardware) -> Iterator[Node]:
    directory = config.directory
    with contextlib.ExitStack() as held:
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            _require_private(directory)
            lock = os.open(directory / "lock", os.O_WRONLY | os.O_CREAT, 0o600)
            held.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            identity = _read_identity(directory / IDENTITY)
            first_port, lease = ports.lease(identity.first_port)
            held.enter_context(lease)
            node = Node(config, hardware, replace(identity, first_port=first_port))
            node.tasks_dir.mkdir(mode=0o700, exist_ok=True)
            # The file is written only if it has changed, so that an agent on a full disk can still adopt its
            # tasks.
            if node.identity != identity:
                node.store_identity(identity.allegiance)
        except BlockingIOError:
            raise StateError(f"an agent is already using {directory}; stop it, or choose another") from None
        except OSError as error:
            raise StateError(f"cannot start in {directory}: {error.strerror}; check --state-dir") from error
        yield node


def _require_private(directory: Path) -> None:
    """Refuses a directory that others can write to, since they could make root run anything."""
    status = directory.stat()
    if os.geteuid() == 0 and (status.st_uid != 0 or status.st_mode & 0o022):
        raise StateError(
            f"an account other than root can write to {directory}; "
            "give it to root with `chown -R root` and `chmod 700`, or choose another --state-dir"
        )


def _account_policy(settings: Settings) -> Policy | None:
    if os.geteuid() != 0:
        return None
    return Policy(settings.allow_root, settings.min_uid, settings.allow_setuid)


def _cgroup_parents(settings: Settings, hardware: Hardware) -> cgroup_setup.Parents:
    parents = cgroup_setup.find(settings.cgroup_parent) if settings.cgroups else cgroup_setup.Parents()
    if hardware.simulated:  # Its CPUs are simulated, and a limit on them would only slow the testbed down.
        return replace(parents, cpu=None)
    if parents.problem:
        log.warning("limits-not-enforced", reason=parents.problem)
    return parents


def _read_identity(path: Path) -> Identity:
    if not path.exists():
        return Identity(agent_id=secrets.token_hex(6))
    identity = records.read(path, Identity)
    if identity is None:
        raise StateError(f"{path} is damaged; reboot the node and delete it, and the node will join as new")
    if identity.format > FORMAT:
        raise StateError(f"{path} has format {identity.format}, and this Phalanx reads {FORMAT}; upgrade it")
    return identity


def _boot_id(directory: Path) -> str:
    paths = (Path("/proc/sys/kernel/random/boot_id"), directory / SIMULATED_BOOT)
    return "".join(path.read_text().strip() for path in paths if path.exists())
