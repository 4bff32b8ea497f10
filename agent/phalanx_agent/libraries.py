"""Puts the adapters and Slurm's commands where any job can use them, whatever its account."""

import compileall
import contextlib
import functools
import hashlib
import os
import re
import shlex
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import phalanx.job
import phalanx_common
import phalanx_slurm
from phalanx_agent.supervisor.sandbox import runc
from phalanx_slurm import main as slurm

FOR_PROGRAMS = Path("/var/cache/phalanx")  # Many systems forbid programs in /run.

_OF_COMMON = (
    "__init__.py",
    "errors.py",
    "inputs/__init__.py",
    "inputs/escaping.py",
    "inputs/hostlist.py",
    "images.py",
)
_ON_THE_HOST = "#!{python} -IS"
# An image need have no Python, so the host's is run with the host's own loader and libraries.
_IN_A_CONTAINER = """#!/bin/sh
'''exec' {loader} --library-path {libraries} {python} -IS "$0" "$@" #'''"""
_PROGRAM = """{start}
import sys

sys.path.append(__file__.rsplit("/", 2)[0])
from phalanx_slurm.main import main

main({name!r})
"""


class Libraries:
    """Each copy has its digest in its name, so running jobs keep theirs through an upgrade."""

    def __init__(self, parent: Path, *, is_for_others: bool) -> None:
        self._parent = parent
        job, slurm_code, common = (
            Path(str(each.__file__)).parent for each in (phalanx.job, phalanx_slurm, phalanx_common)
        )
        startup = sorted(job.glob("startup/*.py"))
        adapters = _read(job, "_phalanx_job", sorted(set(job.rglob("*.py")) - set(startup)))
        # This part stands alone, since to import `_phalanx_job` would slow every Python's start.
        adapters |= _read(job / "startup", "_phalanx_startup", startup)
        adapters["sitecustomize.py"] = adapters.pop("_phalanx_startup/sitecustomize.py")
        self._adapters = _Copy("adapters", adapters)
        python = _python(is_for_others)
        loader, folders = _libraries_of(python)
        self.python_paths = str(python), *folders
        inside = {
            "loader": runc.HOST + loader,
            "python": f"{runc.HOST}{python}",
            "libraries": ":".join(runc.HOST + each for each in folders),
        }
        starts = {
            "bin": _ON_THE_HOST.format(python=python),
            "contained": _IN_A_CONTAINER.format_map(
                {name: shlex.quote(text) for name, text in inside.items()}
            ),
        }
        self._slurm = _Copy(
            "slurm",
            _read(slurm_code, "phalanx_slurm", sorted(slurm_code.rglob("*.py")))
            | _read(common, "phalanx_common", (common / name for name in _OF_COMMON))
            | {
                f"{folder}/{name}": _PROGRAM.format(start=start, name=name).encode()
                for folder, start in starts.items()
                for name in slurm.PROGRAMS
            },
        )

    def adapters(self) -> str:
        """Return the folder for a job's PYTHONPATH, making it if need be. Raises OSError."""
        return str(self._adapters.put_in(self._parent))

    def programs(self, *, contained: bool = False) -> str:
        """Return the folder for a job's PATH, likewise."""
        forbids_programs = os.statvfs(self._parent.parent).f_flag & os.ST_NOEXEC
        return str(
            self._slurm.put_in(FOR_PROGRAMS if forbids_programs else self._parent)
            / ("contained" if contained else "bin")
        )


class _Copy:
    def __init__(self, name: str, files: dict[str, bytes]) -> None:
        self._files = files
        self._name = f"{name}-{hashlib.sha256(repr(files).encode()).hexdigest()[:16]}"

    def put_in(self, parent: Path) -> Path:
        if not (directory := parent / self._name).exists():
            parent.mkdir(mode=0o711, exist_ok=True)
            parent.chmod(0o711)
            draft = Path(tempfile.mkdtemp(dir=parent))
            try:
                self._write(draft, directory)
                with contextlib.suppress(OSError):  # Another agent of a testbed was quicker.
                    draft.rename(directory)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        return directory

    def _write(self, draft: Path, directory: Path) -> None:
        for name, text in self._files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(text)
        # The rest of the adapters is left to a job's own Python, which may be of any version.
        compileall.compile_dir(draft, ddir=str(directory), rx=re.compile("/_phalanx_job/"), quiet=2)
        for path in (draft, *draft.rglob("*")):
            os.chmod(path, 0o755 if path.is_dir() or path.parent.name in ("bin", "contained") else 0o644)


def _read(source: Path, package: str, paths: Iterable[Path]) -> dict[str, bytes]:
    return {f"{package}/{path.relative_to(source)}": path.read_bytes() for path in paths}


def _libraries_of(python: Path) -> tuple[str, list[str]]:
    """Return the system's loader, and the folders from which this Python loads anything."""
    loader = "".join(
        re.findall(r"/\S*/ld-[^/\s]*$", Path("/proc/self/maps").read_text(errors="replace"), re.MULTILINE)[:1]
    )
    folders = {Path(loader or "/lib/ld").parent, python.parents[1] / "lib", python.parents[1] / "lib64"}
    return loader, sorted(str(each) for each in folders if each.is_dir())


@functools.cache
def _python(is_for_others: bool) -> Path:
    """Return the agent's own Python or, if other accounts cannot reach that, one of the system's."""
    own = Path(sys.executable).resolve()
    if not is_for_others or all(each.stat().st_mode & stat.S_IXOTH for each in own.parents):
        return own
    return max(Path("/usr/bin").glob("python3.1[1-9]"), default=own)
