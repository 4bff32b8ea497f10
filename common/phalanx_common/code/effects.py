"""What a job's shell commands do to files, as far as their words show."""

import os
import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from pathlib import Path

SHELL = (".sh", ".bash", ".zsh", ".sbatch", ".slurm")
NOTED_MAX = 1000
OWN_PATH = re.compile(r"\$0|\$\{0|BASH_SOURCE")
ASKS_GIT = re.compile(r"\bgit .{0,999}\b(status|diff|describe|add|commit|stash)\b")

_TAKE_A_TARGET = frozenset({"cp", "mv", "ln", "rsync"})
_GENERATE = frozenset({"make", "cmake", "ninja", "swig", "protoc", "grpc_tools.protoc"})
_NOTICE_A_COVER = frozenset({"flock", "chmod", "ln"})
_UNKNOWN_PART = re.compile(r"\$\w+|\$\{[^}]*\}")


class Effects:
    def __init__(self, resolve: Callable[[Iterable[str]], list[Path]]) -> None:
        """`resolve` gives the paths that words stand for at this point of the script, where that is sure."""
        self.unpacks = False  # It unpacks an archive where it stands.
        self.asks_git = False  # It asks git whether files have changed.
        self.replaces_scripts = False
        self.handles_scripts = False  # It may lock or link one, or change its mode.
        self._resolve, self._generates = resolve, False
        self._written: list[Path] = []
        self._filled: list[tuple[Path, Path]] = []  # It copies the first folder's files to the second.
        self._patterns: list[str] = []
        self._moved: set[str] = set()  # These are the names of the files that it gives to `mv` or `ln`.
        self._moved_to: list[str] = []

    def writes(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self._written)) or any(
            path.is_relative_to(target) and os.path.lexists(source / path.relative_to(target))
            for source, target in self._filled
        )

    def may_move_to(self, path: Path) -> bool:
        return path.name in self._moved or any(fnmatchcase(str(path), each) for each in self._moved_to)

    def may_write(self, path: Path) -> bool:
        return self._generates or any(fnmatchcase(str(path), each) for each in self._patterns)

    def note(self, words: list[str], outputs: list[str]) -> None:
        """Take in one command, whose output is redirected to `outputs`."""
        line, paths = " ".join(words), [each for each in words if each and not each.startswith("-")]
        edits_in_place = bool(re.search(r"\b(sed|perl|yq)\b.* (-\w*i|--in-place)", line))
        if "mv" in words or "ln" in words:
            self._moved.update(map(os.path.basename, words))
        self.asks_git |= bool(ASKS_GIT.search(line))
        self.unpacks |= bool(re.search(r"\b(tar -?\w*x|unzip )", line)) and {"-C", "-d"}.isdisjoint(words)
        self.handles_scripts |= not _NOTICE_A_COVER.isdisjoint(words) or bool(re.search(r"\bcp -\w*l", line))
        self._generates |= not _GENERATE.isdisjoint(words)
        if edits_in_place:
            self.replaces_scripts |= os.path.splitext(words[-1])[1] in ("", *SHELL)
        elif not {"mv", "rm", "ln"}.isdisjoint(words):
            self.replaces_scripts |= bool(OWN_PATH.search(line)) or any(
                each.endswith(SHELL) for each in words
            )
        if len(self._written) + len(self._filled) + len(self._patterns) >= NOTED_MAX:
            return
        if edits_in_place or "tee" in paths:
            outputs = outputs + paths
        elif not _TAKE_A_TARGET.isdisjoint(paths[:-2]):
            outputs = outputs + self._note_copy(paths[1:-1], paths[-1])
            if "mv" in paths and "*" in (name := os.path.basename(paths[-2])):
                self._moved_to += (f"{each}/{name}" for each in self._resolve(paths[-1:]))
        for path in self._resolve(outputs):
            if os.path.isfile(path):
                self._written.append(path)
            elif "$" in str(path) and path.suffix:
                self._patterns.append(_UNKNOWN_PART.sub("*", str(path)))

    def _note_copy(self, sources: list[str], target: str) -> list[str]:
        """Returns the target, unless it is a folder."""
        for folder in filter(os.path.isdir, self._resolve([target])):
            for source in sources:
                parent, name = os.path.split(source)
                if name in ("", ".") or "*" in name:
                    self._filled += (
                        (each, folder) for each in self._resolve([parent or "."]) if each != folder
                    )
                elif name != "..":
                    self._written.append(folder / name)
            return []
        return [target]
