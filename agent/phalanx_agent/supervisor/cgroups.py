"""A task's cgroups, where the agent is allowed to make them. A task runs without them too.

One of version 2 holds its tree together. Where the controllers are those of version 1, it has one more for
each of its limits.
"""

import contextlib
import os
from pathlib import Path, PurePosixPath

REMEDY = "its administrator should check the agent's cgroups"


def own_directory(controller: str = "") -> Path | None:
    """This process's cgroup, if it can have children: of version 2, or of version 1 for a `controller`."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                found = directory(path, controller)
                return found if found and os.access(found / "cgroup.procs", os.W_OK) else None
    return None


def directory(path: str, controller: str = "") -> Path | None:
    """The mount is not always /sys/fs/cgroup, and in a container it may show only a branch."""
    for mount in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        _, _, _, root, point, *_, kind, _, options = mount.split(" ")
        fits = kind == "cgroup" and controller in options.split(",") if controller else kind == "cgroup2"
        if fits and PurePosixPath(path).is_relative_to(root):
            return Path(point, PurePosixPath(path).relative_to(root))
    return None


def join(cgroup: str) -> None:
    """Move this process, which must have one thread, into the cgroup.

    Version 1 moves a thread without the lock that a process waits for.
    """
    write(cgroup, "tasks" if os.path.exists(f"{cgroup}/tasks") else "cgroup.procs", 0)


def kill(cgroup: str) -> None:
    if cgroup:
        with contextlib.suppress(OSError):
            write(cgroup, "cgroup.kill", 1)


def members(cgroup: str) -> list[int]:
    return list(map(int, read(cgroup, "cgroup.procs"))) if cgroup else []


def remove(cgroup: str) -> None:
    for each, _, _ in os.walk(cgroup, topdown=False) if cgroup else ():  # A job may have made its own.
        with contextlib.suppress(OSError):
            os.rmdir(each)


def read(cgroup: str | Path, name: str) -> list[str]:
    """The file's words, or none if this kernel has no such file."""
    with contextlib.suppress(OSError), open(f"{cgroup}/{name}", "rb", 0) as file:
        return file.read().decode().split()
    return []


def write(cgroup: str | Path, name: str, value: object) -> None:
    with open(os.open(f"{cgroup}/{name}", os.O_WRONLY | os.O_TRUNC), "wb", 0) as file:
        file.write(str(value).encode())
