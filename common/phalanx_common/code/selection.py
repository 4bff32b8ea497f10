"""Which files are a job's code: the source and configuration in its working directory, and what it names."""

import contextlib
import os
import re
import stat
from collections.abc import Collection, Container, Iterable, Iterator
from pathlib import Path

from phalanx_common.code import places
from phalanx_common.code.effects import SHELL
from phalanx_common.errors import InputError

FILES_MAX = 20_000
FOLDERS_MAX = 10_000
BYTES_MAX = 256 << 20
FILE_BYTES_MAX = 64 << 20
CONFIGURATION_BYTES_MAX = 1 << 20  # A larger file is data, unless it is source or a program that is named.
OUTSIDE_MAX = 5000  # A folder outside that has more files or folders would slow every submission and start.
DATA_ENTRIES = 300  # A folder that has so many entries before its first source file is data.

COMPILED = (".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".pyx")
SOURCE = (".py", *SHELL, *COMPILED, ".jl", ".lua", ".r", ".R")
CONFIGURATION = (
    *(".yaml", ".yml", ".toml", ".json", ".jsonnet", ".gin", ".cfg", ".ini", ".conf", ".jinja", ".j2"),
)
_NOT_CODE = re.compile(
    r"\..*|__pycache__|node_modules|(site|dist)-packages|wandb|mlruns|lightning_logs|multirun"
    r"|(checkpoint|phalanx)-\d+|.*\.(egg|dist)-info"
)
_NOT_CODE_IF_IT_HAS = frozenset({"pyvenv.cfg", "conda-meta", ".phalanx"})
_HOLDS_CONFIGURATION = re.compile(r"(^|/)conf(ig)?s?/")

Files = dict[str, os.stat_result]  # By path from the working directory, or by the whole path outside it.


def is_source(name: str) -> bool:
    return not name.endswith(CONFIGURATION)


def files_in(found: places.Places) -> Files:
    """Raises InputError if the working directory is past the limits."""
    links: list[Path] = []
    try:
        files = dict(_walk(found.workdir, found.names, FILES_MAX, FOLDERS_MAX, links=links))
    except _TooMuchError:
        raise InputError(
            f"{found.workdir} has too much code to keep as it is now: the limits are {FILES_MAX:,} source "
            f"and configuration files, {BYTES_MAX >> 20} MiB and {FOLDERS_MAX:,} folders; submit from the "
            "project's own folder, or add --live-code to run the files as they are at each start"
        ) from None
    if emptied := tuple(f"{name_of(each, found)}/" for each in found.replaced):
        files = {name: status for name, status in files.items() if not name.startswith(emptied)}
    makefiles = [each for each in found.scripts if places.is_makefile(each.name)]
    named = _named(found, [*found.files, *makefiles])
    return files | _in_folders(found, [*found.folders, *found.outside(links)]) | named


def files_in_use(found: places.Places, kept: Container[str], searched: set[Path]) -> tuple[Files, Files]:
    """Return those of a running job's files that are not yet kept, and the modules that lie beside them.

    It adds the folders that it looks through to `searched`, and does not look there again.
    """
    paths = [
        each for each in found.files if name_of(each, found) not in kept and not _is_shunned(each, found)
    ]
    paths = [each for each in paths if each.suffix != ".json"]  # That is more often data or output.
    folders = {each.parent for each in paths if each.suffix == ".py"} - searched - {Path(found.workdir)}
    searched |= folders
    beside = _in_folders(found, sorted(folders))
    return _named(found, paths), {name: status for name, status in beside.items() if name not in kept}


def files_at(found: places.Places, paths: Collection[Path]) -> Files:
    """Return the user's own code among these files, and in those that are folders."""
    folders = [each for each in paths if os.path.isdir(each) and found.may_have_code(each)]
    files = _named(found, (each for each in paths if found.may_have_code(each.parent)))
    own = {name: status for name, status in files.items() if _can_be_covered(name, status)}
    return _in_folders(found, folders) | own


def _named(found: places.Places, paths: Iterable[Path]) -> Files:
    """Return those of the paths that are code. A file that only root can change counts as installed."""
    files = {}
    for path in paths:
        with contextlib.suppress(OSError):
            status = _status_if_code(path, [path.name])
            if status and (status.st_uid != 0 or _can_be_covered(path, status)):
                files[name_of(path, found)] = status
    return files


def _in_folders(found: places.Places, folders: Iterable[Path]) -> Files:
    files: Files = {}
    replaced = tuple(f"{each}/" for each in found.replaced)
    for folder in folders:
        with contextlib.suppress(OSError, _TooMuchError):
            if not _can_be_covered(folder, folder.stat()):
                continue
            files_max = min(OUTSIDE_MAX, FILES_MAX - len(files))
            below = dict(_walk(str(folder), found.names, files_max, OUTSIDE_MAX, without=found.workdir))
            for name, status in below.items():
                path = f"{folder}/{name}"
                is_own_code = _is_code_outside(name, folder, below) and _can_be_covered(path, status)
                if is_own_code and not path.startswith(replaced):
                    files[path.removeprefix(f"{found.workdir}/")] = status
    return files


def _is_code_outside(name: str, folder: Path, others: Container[str]) -> bool:
    """Other jobs may write to the folder, so most of what looks like configuration there is left out."""
    if name.endswith(SOURCE) or os.path.join(os.path.dirname(name), "__init__.py") in others:
        return True
    return bool(_HOLDS_CONFIGURATION.search(f"{folder.name}/{name}"))


def _can_be_covered(path: Path | str, status: os.stat_result) -> bool:
    return status.st_uid == os.getuid() or os.access(path, os.W_OK)


def name_of(path: Path, found: places.Places) -> str:
    return str(path.relative_to(found.workdir) if path.is_relative_to(found.workdir) else path)


def _is_shunned(path: Path, found: places.Places) -> bool:
    """Whether it lies in a cache, a checkpoint or the like. The working directory may itself be in one."""
    below = path.relative_to(os.path.commonpath([path, found.workdir]))
    return any(map(_NOT_CODE.fullmatch, below.parts))


class _TooMuchError(Exception):
    pass


def _walk(
    top: str,
    named: Collection[str],
    files_max: int,
    folders_max: int,
    without: str = "",
    links: list[Path] | None = None,
) -> Iterator[tuple[str, os.stat_result]]:
    """Linked folders are not entered. Those that are packages or hold configuration are added to `links`."""
    # Where there are many projects, only the folders that the command names are entered.
    is_common = places.is_shared_by_projects(top)
    folders, count, total_bytes = [""], 0, 0
    for folder in folders:
        for entry in _entries(os.path.join(top, folder), is_top=not folder):
            try:
                if entry.is_dir(follow_symlinks=False):
                    is_entered = folder or not is_common or entry.name in named
                    if is_entered and not _NOT_CODE.fullmatch(entry.name) and entry.path != without:
                        folders.append(f"{folder}{entry.name}/")
                elif links is not None and entry.is_symlink() and entry.is_dir():
                    is_package = os.path.exists(f"{entry.path}/__init__.py")
                    if is_package or _HOLDS_CONFIGURATION.search(f"{entry.name}/"):
                        links.append(Path(entry.path).resolve())
                elif status := _status_if_code(entry, named):
                    count, total_bytes = count + 1, total_bytes + status.st_size
                    yield folder + entry.name, status
            except OSError:  # It has gone, or is a broken link.
                continue
        if count > files_max or total_bytes > BYTES_MAX or len(folders) > folders_max:
            raise _TooMuchError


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
    is_named_as_code = name.endswith(SOURCE + CONFIGURATION) or (name in named and places.is_makefile(name))
    # Some file systems show every file as executable, so a program has no suffix, or a compiler's.
    if not is_named_as_code and "." in name and not (name in named and name.endswith((".out", ".exe", ".x"))):
        return None
    status = file.stat()
    is_code = stat.S_ISREG(status.st_mode) and (is_named_as_code or status.st_mode & stat.S_IXUSR)
    may_be_large = name.endswith(SOURCE) or (name in named and not is_named_as_code)
    bytes_max = FILE_BYTES_MAX if may_be_large else CONFIGURATION_BYTES_MAX
    return status if is_code and status.st_size <= bytes_max else None
