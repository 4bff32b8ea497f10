"""Finds the files and folders outside its working directory from which a job may take code.

It reads the command, and the shell scripts that the command names, only as far as paths go: it follows `cd`,
plain assignments and a container's mounts, and runs nothing.
"""

import contextlib
import os
import re
import stat
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

PLACES_MAX = 64  # So many files are followed, and so many folders and scripts.
PATHS_MAX = 1000  # So many words are looked up.
SCRIPT_CHARS_MAX = 1 << 20

SHELL = (".sh", ".bash", ".zsh", ".sbatch", ".slurm")

_WORD = re.compile(r"""(?:"[^"\n]*"|'[^'\n]*'|[^\s;&|()<>"'])+""")
_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")
_LOOKS_LIKE_A_PATH = re.compile(r"/|\.[A-Za-z]\w*$")
_TAKES_A_SCRIPT = re.compile(r"-[a-z]*c")
_COPIERS = frozenset({"cp", "scp", "rsync", "sbcast", "tar", "unzip", "clone"})
_PACKAGES = frozenset({"site-packages", "dist-packages"})


class Invocation(NamedTuple):
    workdir: str
    command: Sequence[str]  # A batch script's text may be one of its items.
    env: Mapping[str, str] = {}
    mounts: Sequence[str] = ()


class Places(NamedTuple):
    workdir: str  # None of these paths has a link.
    files: list[Path]
    folders: list[Path]
    names: set[str]  # These are the parts of every word, with and without their suffixes.


def find(invocation: Invocation) -> Places:
    workdir = Path(os.path.realpath(invocation.workdir))
    reader = _Reader(workdir, invocation.env, invocation.mounts)
    reader.read(invocation.command)
    repository = [each for each in (workdir, *workdir.parents) if os.path.exists(f"{each}/.git")][:1]
    imports = [reader.resolve(each) for each in reader.variable("PYTHONPATH", "").split(":") if each]
    beside = [each.parent for each in reader.files if each.suffix == ".py"]
    copies = not _COPIERS.isdisjoint(reader.names)

    def counts(folder: Path) -> bool:
        is_outside = not folder.is_relative_to(workdir)
        return (
            is_outside and not _is_installed(folder) and not _may_be_scratch(folder, workdir, copies=copies)
        )

    folders = dict.fromkeys([*repository, *beside, *reader.entered, *imports])
    return Places(
        str(workdir),
        [each for each in reader.files if counts(each.parent)][:PLACES_MAX],
        list(filter(counts, folders))[:PLACES_MAX],
        reader.names | {name.partition(".")[0] for name in reader.names},
    )


def is_shared_by_projects(folder: str) -> bool:
    """Whether it is a home directory, or a folder such as /tmp. Its path must have no links."""
    return folder in ("/", _home()) or bool(os.stat(folder).st_mode & stat.S_ISVTX)


class _Reader:
    def __init__(self, workdir: Path, env: Mapping[str, str], mounts: Sequence[str]) -> None:
        self._assigned = {"PWD": str(workdir), "SLURM_SUBMIT_DIR": str(workdir)}
        self.files: list[Path] = []
        self.entered: list[Path] = []
        self.names: set[str] = set()
        self._workdir, self._env, self._mounts = workdir, env, list(mounts)
        self._paths_left, self._scripts_left = PATHS_MAX, PLACES_MAX

    def read(self, words: Sequence[str]) -> None:
        for before, word in zip(["", *words], words, strict=False):
            if "\n" in word or _TAKES_A_SCRIPT.fullmatch(before):
                self.read(_split(word))
            elif "\0" not in word:
                self._read_word(self._expand(word), is_entered=before in ("cd", "pushd"))

    def variable(self, name: str, default: str) -> str:
        return self._assigned.get(name) or self._env.get(name) or (_home() if name == "HOME" else default)

    def resolve(self, word: str) -> Path:
        """Return the host's path. The end of a subshell is not seen, so the first directory is tried too."""
        for source, target, *_ in (each.split(":") for each in self._mounts if ":" in each):
            if Path(word).is_relative_to(target):
                word = os.path.join(source, Path(word).relative_to(target))
                break
        tries = [base / word for base in (*self.entered[-1:], self._workdir)]
        return Path(os.path.realpath(next(filter(os.path.exists, tries), tries[-1])))

    def _read_word(self, word: str, *, is_entered: bool) -> None:
        self.names.update(re.findall(r"[^\s/=:]+", word))
        key, _, value = word.rpartition("=")
        if value.startswith("~"):
            value = os.path.expanduser(value)
        if key.isidentifier():
            self._assigned[key] = value
        if key == "--container-mounts":
            self._mounts += value.split(",")
        elif (is_entered or _LOOKS_LIKE_A_PATH.search(value)) and self._paths_left:
            self._paths_left -= 1
            path = self.resolve(value)
            if is_entered and os.path.isdir(path):
                self.entered.append(path)
            elif os.path.isfile(path) and path not in self.files:
                self.files.append(path)
                self._read_script(path)

    def _read_script(self, path: Path) -> None:
        if self._scripts_left and path.suffix in (*SHELL, "") and not _is_installed(path.parent):
            with contextlib.suppress(OSError), path.open(errors="replace") as script:
                if path.suffix or re.match(r"#!.*sh\b", script.readline(100)):
                    self._scripts_left -= 1
                    self.read(_split(script.read(SCRIPT_CHARS_MAX)))

    def _expand(self, word: str) -> str:
        # Longer values are no paths, and a script could double one on each line.
        return _VARIABLE.sub(lambda use: self.variable(use[1] or use[2], use[0])[:4096], word)[:8192]


def _split(text: str) -> list[str]:
    return [re.sub(r"""(["'])(.*?)\1""", r"\2", word) for word in _WORD.findall(_COMMENT.sub("", text))]


def _is_installed(folder: Path) -> bool:
    """Whether it has packages, or the programs of the system or of a Python environment."""
    has_programs = folder.name in ("bin", "sbin") and any(folder.parent.glob("lib/python3*"))
    return has_programs or folder.parts[1:2] == ("usr",) or not _PACKAGES.isdisjoint(folder.parts)


def _may_be_scratch(folder: Path, workdir: Path, *, copies: bool) -> bool:
    """What lies in a folder that each node has for itself, or that the job fills, is only left over there."""
    try:
        status = folder.stat()
        is_on_another_disk = status.st_dev != workdir.stat().st_dev and not folder.is_relative_to(_home())
    except OSError:
        return True
    return bool(status.st_mode & stat.S_ISVTX) or (is_on_another_disk and copies)


def _home() -> str:
    return _without_links(os.path.expanduser("~"))


@cache
def _without_links(path: str) -> str:
    return os.path.realpath(path)
