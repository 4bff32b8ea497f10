"""What the agent has decided about a task's surroundings. These are parts of its record, in `records.py`."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Policy:
    """The accounts as which an agent that is root may run jobs."""

    allow_root: bool
    min_uid: int
    allow_setuid: bool
    strangers_as_root: bool = False  # It has no effect, and stays because stored task records have it.


@dataclass(frozen=True, slots=True)
class Confinement:
    """Each cgroup is empty if the task is not confined in that way. In version 2 they are all the same."""

    cpuset_cgroup: str = ""
    cpus: tuple[int, ...] = ()
    pids_cgroup: str = ""
    processes: int = 0
    devices_cgroup: str = ""
    closed_devices: tuple[
        tuple[int, int], ...
    ] = ()  # These are the major and minor numbers of others' devices.


@dataclass(frozen=True, slots=True)
class Scratch:
    tmpdir: str = ""
    size_bytes: int = 0  # With no size, `tmpdir` is a plain folder on the host.
    disk: str = ""  # The space is taken from this folder's file system.
    templates: str = ""
    covers: tuple[str, ...] = ()  # The task gets an empty tmpfs in place of each of these folders.


@dataclass(frozen=True, slots=True)
class DeviceEdits:
    """This is what a container needs to use its devices, in the terms of the OCI runtime specification."""

    env: dict[str, str] = field(default_factory=dict)
    devices: list[dict[str, Any]] = field(default_factory=list)
    mounts: list[dict[str, Any]] = field(default_factory=list)
    hooks: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    problem: str = ""


@dataclass(frozen=True, slots=True)
class Containers:
    cache: str
    run_dir: str
    cache_bytes: int
    pull_timeout_s: float
    edits: DeviceEdits
    folders: tuple[str, ...]  # These hold the task's mailbox, the adapters and Slurm's commands.
    own_folders: tuple[str, ...]  # A job of the agent's own account needs these too.
    python: tuple[str, ...]  # Slurm's commands need these paths of the host. The first is the interpreter.
    programs: str


@dataclass(frozen=True, slots=True)
class Hooks:
    prolog: str = ""
    epilog: str = ""
    prolog_timeout_s: float = 0.0
    epilog_timeout_s: float = 0.0
