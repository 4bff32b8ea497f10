"""Which files are a job's code: the source and configuration in its working directory, and what it names."""

import contextlib
import os
import re
import stat
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from phalanx_common.errors import InputError

FILES_MAX = 20_000
FOLDERS_MAX = 10_000
BYTES_MAX = 256 << 20
FILE_BYTES_MAX = 64 << 20
CONFIGURATION_BYTES_MAX = 1 << 20  # A larger file is data, unless it is source or a program that is named.
PLACES_MAX = 16  # So many files and folders outside the working directory are followed.
DATA_ENTRIES = 300  # A folder that has so many entries before its first source file is data.

SCRIPT = (".sh", ".bash", ".zsh", ".sbatch", ".slurm")
SOURCE = (
    *(".py", ".pyx", *SCRIPT),
    *(".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".jl", ".lua", ".r", ".R"),
)
CONFIGURATION = (
    *(".yaml", ".yml", ".toml", ".json", ".jsonnet", ".gin", ".cfg", ".ini", ".conf", ".jinja", ".j2"),
)
_NOT_CODE = re.compile(
    r"\..*|__pycache__|node_modules|(site|dist)-packages|wandb|mlruns|lightning_logs|multirun"
    r"|(checkpoint|phalanx)-\d+|.*\.(egg|dist)-info"
)
_NOT_CODE_IF_IT_HAS = frozenset({"pyvenv.cfg", "conda-meta", ".phalanx"})
_INSTALLED = frozenset({"site-packages", "dist-packages"})
_WORD = re.compile(r"(\bcd\s+['\"]?)?([^\s=:'\";&|()<>]+)")
_HOME = re.compile(r"^(~|\$HOME|\$\{HOME\})(?=/|$)")

_File = tuple[str, os.stat_result]


def is_source(name: str) -> bool:
    return not name.endswith(CONFIGURATION)


def files_in(workdir: str, command: Sequence[str]) -> Iterator[_File]:
    """Yield each file's path from the working directory, or its whole path if it lies outside.

    Raises InputError if the working directory is past the limits.
    """
    text = " ".join(command)
    text = " ".join([text, *_scripts_named(workdir, text)])
    named = set(re.findall(r"[^\s/=:'\";]+", text))
    named |= {word.partition(".")[0] for word in named}
    yield from _walk(workdir, named)
    yield from _outside(Path(workdir).resolve(), text, named).items()


def _scripts_named(workdir: str, text: str) -> Iterator[str]:
    for word in [word for _, word in _WORD.findall(text) if word.endswith(SCRIPT)][:PLACES_MAX]:
        with contextlib.suppress(OSError):
            if (path := _resolved(Path(workdir), word)).is_file():
                with path.open(errors="replace") as script:
                    yield script.read(CONFIGURATION_BYTES_MAX)


def _outside(workdir: Path, text: str, named: Collection[str]) -> dict[str, os.stat_result]:
    """Find the files that are named, and the source in the repository and beside a script that is named.

    Configuration counts only if it is named, since other jobs may write theirs in those folders.
    """
    files, folders = _places_outside(workdir, text)
    found = {}
    for path in files:
        with contextlib.suppress(OSError):
            # A job's writes are heard only on the working directory's disk, and JSON may be its output.
            if (status := _status_if_code(path, ())) and (
                path.suffix != ".json" or status.st_dev == workdir.stat().st_dev
            ):
                found[str(path)] = status
    for folder in folders:
        with contextlib.suppress(OSError, InputError):
            below = {folder / name: status for name, status in _walk(str(folder), named)}
            found |= {
                str(path): status
                for path, status in below.items()
                if path.name.endswith(SOURCE) and not path.is_relative_to(workdir)
            }
    # Only its owner's files can be covered for a job.
    return {name: status for name, status in found.items() if status.st_uid == os.getuid()}


def _places_outside(workdir: Path, text: str) -> tuple[list[Path], list[Path]]:
    """Return the files that are named, and the folders whose source the job may use."""
    files: list[Path] = []
    folders = [each for each in (workdir, *workdir.parents) if os.path.exists(each / ".git")][:1]
    words = [
        (after_cd, word)
        for after_cd, word in dict.fromkeys(_WORD.findall(text))
        if word.startswith(("/", "..")) or _HOME.match(word)
        if after_cd or word.endswith(SOURCE + CONFIGURATION)
    ]
    for after_cd, word in words[:PLACES_MAX]:
        path = _resolved(workdir, word)
        is_installed = path.parent.name == "bin" or not _INSTALLED.isdisjoint(path.parts)
        if is_installed or path.is_relative_to(workdir):
            continue
        if after_cd:
            folders.append(path)
        else:
            files.append(path)
            if word.endswith(SOURCE):
                folders.append(path.parent)
    return files, [each for each in dict.fromkeys(folders) if each != workdir]


def _resolved(workdir: Path, word: str) -> Path:
    return Path(os.path.realpath(workdir / os.path.expanduser(_HOME.sub("~", word))))


def _walk(top: str, named: Collection[str]) -> Iterator[_File]:
    # A home directory or /tmp holds many projects, so only the folders that the command names are entered.
    is_common = top in ("/", os.path.expanduser("~")) or os.stat(top).st_mode & stat.S_ISVTX
    folders, count, total_bytes = [""], 0, 0
    for folder in folders:
        for entry in _entries(os.path.join(top, folder), is_top=not folder):
            try:
                if entry.is_dir(follow_symlinks=False):
                    if not _NOT_CODE.fullmatch(entry.name) and (
                        folder or not is_common or entry.name in named
                    ):
                        folders.append(f"{folder}{entry.name}/")
                elif status := _status_if_code(entry, named):
                    count, total_bytes = count + 1, total_bytes + status.st_size
                    yield folder + entry.name, status
            except OSError:  # It has gone, or is a broken link.
                continue
        if count > FILES_MAX or total_bytes > BYTES_MAX or len(folders) > FOLDERS_MAX:
            raise InputError(
                f"{top} has too much code to keep as it is now: the limits are {FILES_MAX:,} source and "
                f"configuration files, {BYTES_MAX >> 20} MiB and {FOLDERS_MAX:,} folders; submit from the "
                "project's own folder, or add --live-code to run the files as they are at each start"
            )


def _entries(folder: str, *, is_top: bool) -> list[os.DirEntry[str]]:
    entries, has_source = [], is_top
    try:
        with os.scandir(folder) as listing:
            for entry in listing:
                entries.append(entry)
                has_source = has_source or entry.name.endswith(SOURCE)
                if not is_top and entry.name in _NOT_CODE_IF_IT_HAS:
                    return []
                if not has_source and len(entries) > DATA_ENTRIES:
                    return []
    except OSError:
        return []
    return entries


def _status_if_code(file: os.DirEntry[str] | Path, named: Collection[str]) -> os.stat_result | None:
    name = file.name
    is_named_as_code = name.endswith(SOURCE) or name.endswith(CONFIGURATION)
    # Some file systems show every file as executable, so a program has no suffix, or a compiler's.
    if not is_named_as_code and "." in name and not (name in named and name.endswith((".out", ".exe", ".x"))):
        return None
    status = file.stat()
    is_code = stat.S_ISREG(status.st_mode) and (is_named_as_code or status.st_mode & stat.S_IXUSR)
    may_be_large = name.endswith(SOURCE) or (name in named and not is_named_as_code)
    bytes_max = FILE_BYTES_MAX if may_be_large else CONFIGURATION_BYTES_MAX
    return status if is_code and status.st_size <= bytes_max else None
