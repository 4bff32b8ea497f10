"""A cgroup (version 2) for each task, where the agent is allowed to make one. Nothing depends on it."""

import contextlib
import os
from pathlib import Path


def own_directory() -> Path | None:
    """This process's cgroup, if it can have children. The mount is not always /sys/fs/cgroup."""
    with contextlib.suppress(OSError):
        own = [
            line[3:] for line in Path("/proc/self/cgroup").read_text().splitlines() if line.startswith("0::")
        ]
        for mount in Path("/proc/self/mounts").read_text(errors="replace").splitlines():
            _, point, kind, *_ = mount.split()
            if kind == "cgroup2" and own and os.access(f"{point}{own[0]}/cgroup.procs", os.W_OK):
                return Path(point + own[0])
    return None


def join(cgroup: str) -> None:
    if cgroup:
        with contextlib.suppress(OSError):
            os.makedirs(cgroup, exist_ok=True)
            _write(f"{cgroup}/cgroup.procs", b"0")


def kill(cgroup: str) -> None:
    if cgroup:
        with contextlib.suppress(OSError):
            _write(f"{cgroup}/cgroup.kill", b"1")


def members(cgroup: str) -> list[int]:
    with contextlib.suppress(OSError):
        return list(map(int, Path(cgroup, "cgroup.procs").read_bytes().split())) if cgroup else []
    return []


def remove(cgroup: str) -> None:
    for directory, _, _ in os.walk(cgroup, topdown=False) if cgroup else ():  # A job may have made its own.
        with contextlib.suppress(OSError):
            os.rmdir(directory)


def _write(path: str, data: bytes) -> None:
    with open(path, "wb", 0) as file:
        file.write(data)
