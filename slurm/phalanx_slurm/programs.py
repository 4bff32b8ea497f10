"""Tells from a command whether it uses MPI, or starts its own tasks as a batch script does."""

import contextlib
import os
import re
from collections.abc import Sequence

HEAD_BYTES = 1 << 20

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_LAUNCHERS = ("mpirun", "mpiexec", "srun")
_LAUNCH = (
    rb"(?m)^[^#\n]*?(?:^|[;&|(]|\b(?:exec|time|then|do)\s)\s*"  # A command begins here.
    rb"(?:\w+=\S*\s+)*(?:\S*/)?(?:mpirun|mpiexec|srun)(?:\.\w+)?\s"
)
_KNOWS_ITS_RANK = rb"\$\{?(?:(?:NODE_|GROUP_)?RANK|PHALANX_HOSTFILE)\b"
# The search is much slower if the pattern begins with the NUL, since a program is full of them.
_MPI_LIBRARY = rb"libmpi(?<=\0libmpi)(?:ch|fort|cxx|_\w+)?\.so"


def uses_mpi(program: str, search_path: str, workdir: str = ".") -> bool:
    """A program names the libraries that it needs near its start."""
    head = _head(program, search_path, workdir)
    return head.startswith(b"\x7fELF") and re.search(_MPI_LIBRARY, head) is not None


def launches_tasks(command: Sequence[str], search_path: str, workdir: str) -> bool:
    """Say whether it calls `mpirun` or `srun`, and does not itself see to doing so on only one node."""
    name = os.path.basename(command[0])
    if name.partition(".")[0] in _LAUNCHERS:
        return True
    if name in _SHELLS and "-c" in command[1:-1]:
        text = os.fsencode(command[command.index("-c") + 1])
    else:
        text = shell_script(command, search_path, workdir)[0]
    lines = b"\n".join(line[:1000] for line in text.splitlines() if b"run" in line or b"mpiexec" in line)
    return bool(re.search(_LAUNCH, lines + b"\n")) and not re.search(_KNOWS_ITS_RANK, text)


def launching_words(command: Sequence[str]) -> tuple[str, ...]:
    """Return the words on which `launches_tasks` depends. Only a shell's arguments are among them."""
    return tuple(command if os.path.basename(command[0]) in _SHELLS else command[:1])


def shell_script(command: Sequence[str], search_path: str, workdir: str) -> tuple[bytes, int]:
    """Return the start of the shell script that a command runs, if any, and its place in the command."""
    if os.path.basename(command[0]) in _SHELLS:
        return _head(command[1], "", workdir) if command[1:] else b"", 1
    is_script = re.match(rb"#!.*sh\b", _head(command[0], search_path, workdir, 200))
    return _head(command[0], search_path, workdir) if is_script else b"", 0


def locate(program: str, search_path: str, workdir: str) -> str:
    """Return the path of a program's file, or its name again if it has none."""
    if "/" in program:
        return os.path.join(workdir, program)
    paths = (os.path.join(workdir, folder, program) for folder in search_path.split(os.pathsep))
    return next(filter(os.path.isfile, paths), program)


def _head(program: str, search_path: str, workdir: str, size: int = HEAD_BYTES) -> bytes:
    if "/" in (path := locate(program, search_path, workdir)) and os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
            return file.read(size)
    return b""
