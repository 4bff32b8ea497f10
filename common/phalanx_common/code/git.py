"""What git says of a job's repository. Without git, or if it is slow, nothing is known."""

import contextlib
import os
import subprocess
from pathlib import Path

WAIT_S = 5.0


class Query:
    """Git runs while the caller does other work."""

    def __init__(self, folder: str | Path, *arguments: str) -> None:
        self._git: subprocess.Popen[bytes] | None = None
        with contextlib.suppress(OSError):
            self._git = subprocess.Popen(
                ["git", "--no-optional-locks", *arguments],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )

    def answer(self) -> str | None:
        if self._git is None:
            return None
        with self._git:
            try:
                output = self._git.communicate(timeout=WAIT_S)[0]
            except subprocess.TimeoutExpired:
                self._git.kill()
                return None
        return None if self._git.returncode else os.fsdecode(output)


def ask_status(workdir: str) -> Query:
    return Query(workdir, "status", "--porcelain=v2", "--branch", "-uno", "--no-ahead-behind")


def commit_in(status: Query) -> tuple[str, bool]:
    """Return the commit, and whether any tracked file differs from it."""
    lines = (status.answer() or "").splitlines()
    commit = next((line.split()[-1] for line in lines if line.startswith("# branch.oid")), "")
    return commit if commit.isalnum() else "", any(not line.startswith("#") for line in lines)


def committed_files(top: Path) -> set[Path]:
    """Return the tracked files that are as the last commit has them."""
    queries = Query(top, "ls-files", "-z"), Query(top, "diff", "--name-only", "-z", "HEAD")
    tracked, changed = (each.answer() for each in queries)
    if tracked is None or changed is None:
        return set()
    return {top / name for name in set(tracked.split("\0")) - set(changed.split("\0"))}
