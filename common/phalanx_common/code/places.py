"""Finds the files and folders outside its working directory from which a job may take code.

It reads the command, and the scripts that the command names, only as far as paths go: it follows `cd`, plain
assignments and a container's mounts, and runs nothing. What it cannot foresee, the job tells once it runs.
"""

import contextlib
import os
import re
import stat
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from glob import glob
from itertools import groupby, islice, pairwise
from pathlib import Path
from typing import NamedTuple

from phalanx_common.code import environments
from phalanx_common.code.effects import ASKS_GIT, OWN_PATH, SHELL, Effects

PLACES_MAX = 64  # So many files are followed, and so many folders and scripts.
PATHS_MAX = 1000  # So many words are looked up.
SCRIPT_CHARS_MAX = 1 << 20

MAKEFILES = ("GNUmakefile", "makefile", "Makefile")  # make looks for them in this order.

_WORD = re.compile(r"""\d?>+|(?:"[^"\n]*"|'[^'\n]*'|[^\s;&|()<>"'])+|[\n;&|]""")
_REDIRECTS = re.compile(r"\d?>+")
_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")
_LOOKS_LIKE_A_PATH = re.compile(r"/|\.[A-Za-z]\w*$")
_TAKES_A_SCRIPT = re.compile(r"-[a-z]*c")
_ADDED_TO_PATH = re.compile(r"""sys\.path\.(?:append\(|insert\(\d, *)["']([^"'\n\0]+)""")
_COPIERS = frozenset({"cp", "scp", "rsync", "sbcast", "tar", "unzip", "clone"})
_CHANGES_A_TREE = frozenset({"pull", "checkout", "switch", "reset", "merge", "rebase"})
_ONLY_TALKS_OR_BRANCHES = frozenset({"echo", "-b", "-B", "--create"})
_OF_A_PROJECT = (".git", "pyproject.toml", "setup.py", "__init__.py")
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
    replaced: list[Path]  # The job deletes or updates these folders, which it could not do to a covered file.
    effects: Effects
    runs_python: bool = True
    is_in_repository: bool = False
    scripts: Sequence[Path] = ()  # These are the shell scripts and makefiles that the command leads to.
    named: Sequence[Path] = ()  # The command and its scripts name these files, wherever they lie.
    pulled: Path | None = None  # This is the working directory's repository, if the job updates it.

    @property
    def copies(self) -> bool:
        return not _COPIERS.isdisjoint(self.names)

    def may_have_code(self, folder: Path) -> bool:
        is_scratch = _may_be_scratch(folder, Path(self.workdir), copies=self.copies)
        return not (is_scratch or _is_installed(folder) or any(map(folder.is_relative_to, self.replaced)))

    def outside(self, folders: Iterable[Path]) -> list[Path]:
        return [
            each
            for each in dict.fromkeys(folders)
            if not each.is_relative_to(self.workdir) and self.may_have_code(each)
        ][:PLACES_MAX]


def find(invocation: Invocation) -> Places:
    reader = _Reader(invocation)
    pythons = environments.used_by(reader.names, reader.programs, reader.variable("PATH", ""), _home())
    own = _repository(reader.workdir)
    found = Places(
        str(reader.workdir), [], [], reader.names, reader.replaced, reader.effects, bool(pythons), bool(own)
    )
    editable = [Path(os.path.realpath(each)) for each in environments.editable_in(pythons)]
    imports = [reader.resolve(each) for each in reader.variable("PYTHONPATH", "").split(":") if each]
    repositories = own + [top for each in found.outside(reader.beside) for top in _repository(each)]
    files = [
        each for each in (*reader.files, *filter(os.path.isfile, editable)) if found.outside([each.parent])
    ]
    folders = [*repositories, *reader.beside, *reader.entered, *imports, *reader.projects, *editable]
    return found._replace(
        files=files[:PLACES_MAX],
        folders=found.outside(folders),
        scripts=reader.scripts,
        named=reader.files[:PLACES_MAX],
        pulled=reader.pulled,
    )


def of_use(invocation: Invocation, paths: Iterable[str]) -> tuple[Places, list[Path]]:
    """Return the places of the files that a running job says it uses, and the path of each on the host."""
    reader = _Reader(invocation)
    found = Places(str(reader.workdir), [], [], reader.names, reader.replaced, reader.effects)
    may_have_code, real_paths = cache(found.may_have_code), list(map(reader.resolve, paths))
    return found._replace(files=[each for each in real_paths if may_have_code(each.parent)]), real_paths


def is_makefile(name: str) -> bool:
    return os.path.basename(name) in MAKEFILES or name.endswith(".mk")


def is_shared_by_projects(folder: str) -> bool:
    """Whether it is a home directory, or a folder such as /tmp. Its path must have no links."""
    return folder in ("/", _home()) or bool(os.stat(folder).st_mode & stat.S_ISVTX)


class _Reader:
    def __init__(self, invocation: Invocation) -> None:
        self.workdir = Path(os.path.realpath(invocation.workdir))
        self.files: list[Path] = []
        self.entered: list[Path] = []
        self.beside: list[Path] = []  # These are the folders of the scripts that find code beside themselves.
        self.projects: list[Path] = []
        self.replaced: list[Path] = []
        self.scripts: list[Path] = []
        self.effects = Effects(self._surely)
        self.pulled: Path | None = None
        self._is_lost = False  # The job has entered a folder that is unknown, or is not there yet.
        self.programs: list[Path] = []  # These keep their links, since an environment's Python is one.
        self.names: set[str] = set()
        self._assigned = {"PWD": str(self.workdir), "SLURM_SUBMIT_DIR": str(self.workdir)}
        self._env, self._mounts = invocation.env, list(invocation.mounts)
        self._paths_left, self._scripts_left = PATHS_MAX, PLACES_MAX
        self._read(invocation.command)
        self.names |= {name.partition(".")[0] for name in self.names}

    def variable(self, name: str, default: str) -> str:
        return self._assigned.get(name) or self._env.get(name) or (_home() if name == "HOME" else default)

    def resolve(self, word: str) -> Path:
        return Path(os.path.realpath(self._on_host(word)))

    def _on_host(self, word: str) -> Path:
        """The end of a subshell is not seen, so the first directory is tried too."""
        for source, target, *_ in (each.split(":") for each in self._mounts if ":" in each):
            if Path(word).is_relative_to(target):
                word = os.path.join(source, Path(word).relative_to(target))
                break
        tries = [base / word for base in (*self.entered[-1:], self.workdir)]
        return next(filter(os.path.exists, tries), tries[-1])

    def _read(self, words: Sequence[str]) -> None:
        plain, outputs, verbs = list[str](), list[str](), _COPIERS.intersection(words)
        for before, word in zip(["", *words], words, strict=False):
            if "\n" in word or _TAKES_A_SCRIPT.fullmatch(before):
                self._read_text(word)
            elif "\0" not in word and not _REDIRECTS.fullmatch(word):
                (outputs if _REDIRECTS.fullmatch(before) else plain).append(expanded := self._expand(word))
                self._read_word(expanded, verbs, is_entered=before in ("cd", "pushd"))
        self.effects.note(plain[:PLACES_MAX], outputs)
        if "make" in plain:
            self._find_makefile(plain[:PLACES_MAX])
        for each in self._replaced_by(plain) if len(self.replaced) < PLACES_MAX else ():
            if not self.workdir.is_relative_to(each):
                self.replaced.append(each)
            elif "git" in plain:
                self.pulled = each

    def _read_text(self, text: str) -> None:
        words = _WORD.findall(_COMMENT.sub("", text).replace("\\\n", " "))
        for is_break, command in groupby(words, lambda word: word in ("\n", ";", "&", "|")):
            if not is_break:
                self._read([re.sub(r"""(["'])(.*?)\1""", r"\2", word) for word in command])

    def _find_makefile(self, words: list[str]) -> None:
        """It is not read for paths, since most of its rules will not run. A generated one is output."""
        options = dict(pairwise(words))
        names = [options["-f"]] if "-f" in options else MAKEFILES
        paths = self._surely(os.path.join(options.get("-C", ""), each) for each in names)
        for path in islice(filter(os.path.isfile, paths), len(self.scripts) < PLACES_MAX):
            with contextlib.suppress(OSError), path.open(errors="replace") as makefile:
                text = makefile.read(SCRIPT_CHARS_MAX)
                if is_makefile(path.name) and "generated" not in text.partition("\n")[0].lower():
                    self.scripts.append(path)
                    self.effects.asks_git |= bool(ASKS_GIT.search(text))

    def _replaced_by(self, words: list[str]) -> list[Path]:
        paths = [os.path.expanduser(each) for each in words[:PLACES_MAX] if each and not each.startswith("-")]
        if (
            "git" in words
            and not _CHANGES_A_TREE.isdisjoint(words)
            and _ONLY_TALKS_OR_BRANCHES.isdisjoint(words)
        ):
            folders = self._surely([words[words.index("-C") + 1] if "-C" in words[:-1] else "."])
            return [top for each in folders if os.path.isdir(each) for top in _repository(each)]
        if "rm" in paths and any(re.match(r"-\w*[rR]", each) for each in words):
            return self._surely(each.removesuffix("*") for each in paths[paths.index("rm") + 1 :])
        if "rsync" in paths[:-2]:
            return [each / os.path.basename(paths[-2]) for each in self._surely(paths[-1:])]
        return []

    def _surely(self, words: Iterable[str]) -> list[Path]:
        """Resolve paths without guessing, since what the job replaces is not kept."""
        here = self.entered[-1] if self.entered else self.workdir
        return [self.resolve(str(here / each)) for each in words if os.path.isabs(each) or not self._is_lost]

    def _read_word(self, word: str, verbs: frozenset[str], *, is_entered: bool) -> None:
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
            if is_entered:
                self._is_lost = not os.path.isdir(path) or (self._is_lost and not os.path.isabs(value))
            if is_entered and os.path.isdir(path):
                self.entered.append(path)
            elif os.path.isdir(path) and "clone" not in verbs and _is_project(path, is_copied=bool(verbs)):
                self.projects.append(path)
            elif os.path.isfile(path):
                if "bin/" in value:
                    self.programs.append(self._on_host(value))
                if path not in self.files:
                    self.files.append(path)
                    self._read_script(path)

    def _read_script(self, path: Path) -> None:
        if not self._scripts_left or path.suffix not in (*SHELL, ".py", "") or _is_installed(path.parent):
            return
        with contextlib.suppress(OSError), path.open(errors="replace") as script:
            if path.suffix or re.match(r"#!.*sh\b", script.readline(100)):
                self._scripts_left -= 1
                text = script.read(SCRIPT_CHARS_MAX)
                if path.suffix == ".py" or OWN_PATH.search(text):
                    self.beside.append(path.parent)
                if path.suffix == ".py":
                    self.projects += map(self.resolve, _ADDED_TO_PATH.findall(text)[:PLACES_MAX])
                else:
                    self.scripts.append(path)
                    self._read_text(text)

    def _expand(self, word: str) -> str:
        # Longer values are no paths, and a script could double one on each line.
        return _VARIABLE.sub(lambda use: self.variable(use[1] or use[2], use[0])[:4096], word)[:8192]


def _repository(folder: Path) -> list[Path]:
    return [each for each in (folder, *folder.parents) if os.path.exists(f"{each}/.git")][:1]


def _is_project(folder: Path, *, is_copied: bool) -> bool:
    if any(os.path.exists(f"{folder}/{each}") for each in _OF_A_PROJECT):
        return True
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return is_copied and any(each.name.endswith(".py") for each in islice(entries, PLACES_MAX))
    return False


def _is_installed(folder: Path) -> bool:
    """Whether it has packages, or the programs of the system or of a Python environment."""
    has_programs = folder.name in ("bin", "sbin") and bool(glob("lib/python3*", root_dir=folder.parent))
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
