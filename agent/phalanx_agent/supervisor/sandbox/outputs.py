"""Keeps what a job has written in its containers outside any mount, which would go with its scratch space.

A script may well save its model in the image's /workspace. When the task ends, the storage worker looks
through each container's writable layer, as the job's account, and copies such files to beside the logs.
"""

import contextlib
import filecmp
import heapq
import itertools
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from phalanx.job import layout
from phalanx_agent.supervisor.code.pauses import listed
from phalanx_common import atomic
from phalanx_proto.protocol import Launch

FILES_MAX, BYTES_MAX = 10_000, 100 << 30
COPY_BYTES = 4 << 20
UNFINISHED = "this-copy-is-unfinished"

_OF_THE_SYSTEM = frozenset(
    f"/{each}"
    for each in (
        "bin",
        "sbin",
        "etc",
        "lib",
        "lib64",
        "run",
        "tmp",
        "var/tmp",
        "var/cache",
        "var/lib",
        "var/log",
    )
)
_OF_PACKAGES = frozenset({"site-packages", "dist-packages", "node_modules", "__pycache__"})
_PREFIXES = ("/usr", "/usr/local")
_IN_A_PREFIX = frozenset(
    {"bin", "sbin", "etc", "include", "lib", "lib64", "libexec", "share", "conda-meta", "pkgs", "pyvenv.cfg"}
)


class _File(NamedTuple):
    written_ns: int
    size_bytes: int
    name: str  # This is its path in the container.
    source: Path


class Outputs:
    def __init__(self, layers: int, launch: Launch, job_id: int, began_ns: int) -> None:
        """`layers` is a descriptor of the folder that has each container's writable layer."""
        logs = Path(launch.output_dir or f"{launch.checkpoint_dir}/logs", f"job-{job_id}")
        self._folder = logs / (layout.CONTAINER_FILES + (f"-{launch.node_rank}" if launch.node_rank else ""))
        found = (each for layer in Path(f"/proc/self/fd/{layers}").iterdir() for each in _files_in(layer))
        # An older file has only been unpacked there, or had its mode changed.
        newest = heapq.nlargest(FILES_MAX + 1, (each for each in found if each.written_ns >= began_ns))
        if not any(each.size_bytes for each in newest):  # Those are only mount points or locks.
            newest.clear()
        self._files, room_bytes = list[_File](), BYTES_MAX
        for each in newest[:FILES_MAX]:
            if each.size_bytes <= room_bytes:
                self._files.append(each)
                room_bytes -= each.size_bytes
        self._is_cut_off = len(self._files) < len(newest)
        self._places = {"/".join(each.name.split("/")[:3]) for each in newest if each.size_bytes}

    def remark(self) -> str:
        if not self._places:
            return ""
        kept = (
            f"the newest {FILES_MAX:,} files or {BYTES_MAX >> 30} GiB are" if self._is_cut_off else "that is"
        )
        return (
            f"wrote {listed(self._places)} in its container, outside any mount; {kept} copied to "
            f"{self._folder}, and a mount there would spare the copy"
        )

    def copy(self, on_progress: Callable[[], None]) -> str:
        """Returns a remark if a file could not be copied."""
        problem = ""
        try:
            if self._files:
                self._folder.parent.mkdir(parents=True, exist_ok=True)
                self._folder.mkdir(0o700, exist_ok=True)  # Nobody else could see these files.
                (self._folder / UNFINISHED).touch()
                errors = [self._copy(each, on_progress) for each in self._files]
                if not (problem := next(filter(None, errors), "")):
                    (self._folder / UNFINISHED).unlink(missing_ok=True)
        except OSError as error:
            problem = str(error.strerror)
        return problem and f"could not copy all that it wrote in its container to {self._folder}: {problem}"

    def _copy(self, file: _File, on_progress: Callable[[], None]) -> str:
        """Returns what went wrong. A newer copy, from a later attempt or another container, stays."""
        target = self._folder / file.name.lstrip("/")
        try:
            # An earlier attempt's link must not lead this copy out of the folder.
            for parent in reversed(target.relative_to(self._folder).parents[:-1]):
                if (self._folder / parent).is_symlink():
                    (self._folder / parent).unlink()
            target.parent.mkdir(parents=True, exist_ok=True)
            if os.path.lexists(target) and target.lstat().st_mtime_ns >= file.written_ns:
                return ""
            self._set_aside(target, file.source)
            if file.source.is_symlink():
                target.unlink(missing_ok=True)
                target.symlink_to(file.source.readlink())
            else:
                mode = file.source.stat().st_mode & 0o777
                with file.source.open("rb") as source, atomic.replacing(target, mode=mode) as copy:
                    while data := source.read(COPY_BYTES):
                        copy.write(data)
                        on_progress()
            os.utime(target, ns=(file.written_ns, file.written_ns), follow_symlinks=False)
        except OSError as error:
            return f"{file.name}: {error.strerror}"
        return ""

    def _set_aside(self, target: Path, source: Path) -> None:
        """An attempt begins afresh, so its log has the name of the last one's, and not its lines."""
        if (
            target.is_file()
            and not target.is_symlink()
            and not (source.is_file() and filecmp.cmp(source, target))
        ):
            names = (Path(f"{target}.{number}") for number in itertools.count(1))
            target.rename(next(name for name in names if not os.path.lexists(name)))


def _files_in(layer: Path) -> Iterator[_File]:
    """Temporary files, caches and installed programs are left out."""
    for path, folders, files in os.walk(layer):
        inside = path.removeprefix(str(layer))
        is_prefix = inside in _PREFIXES or _is_python_environment(Path(path), folders)
        left_out = _OF_PACKAGES | _IN_A_PREFIX if is_prefix else _OF_PACKAGES
        wanted = {
            name
            for name in (*folders, *files)
            if not (name.startswith(".") or name in left_out or f"{inside}/{name}" in _OF_THE_SYSTEM)
        }
        folders[:] = wanted.intersection(folders)
        for name in wanted:
            with contextlib.suppress(OSError):
                status = (source := Path(path, name)).lstat()
                if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                    yield _File(status.st_mtime_ns, status.st_size, f"{inside}/{name}", source)


def _is_python_environment(path: Path, folders: list[str]) -> bool:
    return "conda-meta" in folders or ("lib" in folders and any(path.glob("lib/python*/site-packages")))
