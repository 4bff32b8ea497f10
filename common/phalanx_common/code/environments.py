"""The Python environments that a command uses, and the packages there that `pip install -e` left editable."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Set
from functools import lru_cache
from glob import glob
from pathlib import Path

_PACKAGES = "lib/python3*/site-packages"
_PYTHON = re.compile(r"python[\d.]*|.*\.py")
_MAPPED = re.compile(r"^MAPPING\b.*", re.MULTILINE)


def used_by(names: Set[str], programs: Iterable[Path], search_path: str, home: str) -> list[Path]:
    """Return the top folder of each. There is none if the command shows no sign of running Python."""
    named = [each.parent.parent for each in programs if _is_environment(each.parent.parent)]
    active, its_programs = _active(search_path)
    if named or any(map(_PYTHON.fullmatch, names)) or not its_programs.isdisjoint(names):
        return list(dict.fromkeys([*named, *active, Path(home, ".local")]))
    return []


def editable_in(environments: Iterable[Path]) -> Iterator[Path]:
    """Yield where their source lies. Phalanx's own is left out, since it must match the agents."""
    for folder in (top / each for top in environments for each in glob(_PACKAGES, root_dir=top)):
        for name in _names_in(folder):
            is_finder = name.startswith("__editable__") and name.endswith("_finder.py")
            if (is_finder or name.endswith(".pth")) and "phalanx" not in name:
                with contextlib.suppress(OSError):
                    yield from _paths_in((folder / name).read_text(errors="replace"), is_finder=is_finder)


@lru_cache(maxsize=16)
def _active(search_path: str) -> tuple[list[Path], frozenset[str]]:
    """Return the environment whose Python comes first, if any does, and the names of its programs."""
    with_python = (Path(each) for each in search_path.split(":") if os.path.exists(f"{each}/python3"))
    if (folder := next(with_python, None)) and _is_environment(folder.parent):
        return [folder.parent], frozenset(_names_in(folder))
    return [], frozenset()


def _paths_in(text: str, *, is_finder: bool) -> Iterator[Path]:
    """A .pth file has a path on each line. A finder by setuptools maps names to paths that have no suffix."""
    if is_finder:
        for each in re.findall(r"'(/[^'\0]+)'", "".join(_MAPPED.findall(text))):
            yield Path(each if os.path.exists(each) else f"{each}.py")
    else:
        yield from map(Path, re.findall(r"^/[^\n\0]*", text, re.MULTILINE))


def _is_environment(top: Path) -> bool:
    return top.is_absolute() and any(os.path.exists(f"{top}/{each}") for each in ("pyvenv.cfg", "conda-meta"))


def _names_in(folder: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return os.listdir(folder)
    return []
