"""Has runc set up a container around a root file system, with its devices and their vendor's hooks.

The container has the host's network and processes, and only a mount namespace of its own. That is all that
we keep: runc creates the container, we take hold of the namespace, and runc deletes it without its ever
having started. Ranks then join the namespace as the supervisor's own children, so signals, limits and logs
need nothing new. Another runtime, such as Apptainer or enroot, would need only to give what `create` does.
"""

import contextlib
import json
import os
import subprocess
import time
from pathlib import Path

from phalanx_agent.supervisor import cgroups
from phalanx_agent.supervisor.plans import Containers

NAME = "runc"
HOST = "/.phalanx/host"  # The host's Python is below this, for Slurm's commands and for sessions.
TIMEOUT_S = 120.0
_PREFIX = "phalanx-runc-"  # The time follows this in the name of a container, and so of its cgroups.


def create(bundle: Path, root: Path, plan: Containers) -> int:
    """Return a descriptor of the container's mount namespace. Raises OSError."""
    (bundle / "config.json").write_text(json.dumps(_config(root, plan)))
    _remove_old_cgroups()
    name, pid_file = f"{_PREFIX}{time.time():.0f}-{os.urandom(6).hex()}", bundle / "pid"
    try:
        _run(bundle, "create", f"--bundle={bundle}", f"--pid-file={pid_file}", "--no-new-keyring", name)
        return os.open(f"/proc/{int(pid_file.read_text())}/ns/mnt", os.O_RDONLY)
    finally:
        _run(bundle, "delete", "--force", name)


def _remove_old_cgroups() -> None:
    """A task that is killed in `create` leaves runc's, below this process's own or beside them."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        if own := cgroups.own_directory(line.split(":")[1].partition(",")[0]):
            for each in (*own.glob(f"{_PREFIX}*"), *own.parent.glob(f"{_PREFIX}*")):
                with contextlib.suppress(ValueError):
                    if time.time() - int(each.name.split("-")[2]) > 2 * TIMEOUT_S:
                        cgroups.remove(str(each))


def _run(bundle: Path, *arguments: str) -> None:
    with (bundle / "log").open("w+", errors="replace") as log:  # The container would keep a pipe open.
        command = [NAME, f"--root={bundle}/state", *arguments]
        try:
            has_failed = subprocess.run(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=TIMEOUT_S
            ).returncode
        except subprocess.TimeoutExpired:
            raise OSError(0, f"{NAME} took longer than {TIMEOUT_S:g} s") from None
        if has_failed:
            log.seek(0)
            raise OSError(0, " ".join(log.read().rpartition("msg=")[2].split())[-300:])


def _config(root: Path, plan: Containers) -> dict[str, object]:
    def mount(target: str, kind: str, *options: str, source: str = "") -> dict[str, object]:
        return {"destination": target, "type": kind, "source": source or kind, "options": options}

    return {
        "ociVersion": "1.0.2",
        "root": {"path": str(root)},
        # The program is never run, but runc wants one that exists.
        "process": {
            "args": [HOST + plan.python[0]],
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
            "noNewPrivileges": True,
        },
        "mounts": [
            mount("/proc", "proc", "nosuid", "nodev", "noexec"),
            mount("/dev", "tmpfs", "nosuid", "mode=755", "size=1m"),
            mount("/dev/pts", "devpts", "nosuid", "noexec", "newinstance", "ptmxmode=0666", "mode=0620"),
            mount("/dev/shm", "tmpfs", "nosuid", "nodev"),
            *(mount(HOST + each, "bind", "bind", "ro", "nosuid", source=each) for each in plan.python),
            *plan.edits.mounts,
        ],
        "hooks": plan.edits.hooks,
        "linux": {
            "namespaces": [{"type": "mount"}],
            "devices": plan.edits.devices,
            "rootfsPropagation": "rslave",
        },
    }
