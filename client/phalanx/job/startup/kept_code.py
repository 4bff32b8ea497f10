"""Tells the supervisor of each file that this process runs or writes, so that it runs the submitted code.

`supervisor/code/used.py` and `declared_writes.py` are the other ends.
"""

import os
import sys

from . import events, pipes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import BinaryIO

_INSTALLED = ("/site-packages/", "/dist-packages/")
_MAY_BE_KEPT_LATER = (".py", ".sh", ".yaml", ".yml", ".toml", ".gin", ".cfg", ".ini", ".conf")
_AS_LINES = str.maketrans(";&|", "\n\n\n")
_ANSWER_WAIT_S = 60.0

_open = open  # A job may replace it, as tests do.


def report() -> None:
    try:
        if "PHALANX_IN_SESSION" in os.environ:
            return
        mailbox = os.path.dirname(os.environ["PHALANX_REPORTS"])
        # Its first line has the time of the submission, and each kept setting's folder's inode and name.
        with open(mailbox + "/usable", "rb") as answers:
            time_text, _, names = answers.readline()[:-1].partition(b" ")
        submitted_ns, settings = int(time_text), set(os.fsdecode(names).split("/"))
    except (KeyError, OSError, ValueError):  # Nobody listens unless the job's code is kept.
        return
    base_names, outputs = {each.partition(" ")[2] for each in settings}, set()
    loader = sys.modules["_frozen_importlib_external"].SourceFileLoader
    stats_of, standard = loader.path_stats, os.path.dirname(os.__file__) + "/"

    def path_stats(self: object, path: str) -> object:
        """Each import of a source file calls this, and it is in no traceback of a syntax error."""
        is_installed = str(path).startswith(standard) or any(each in str(path) for each in _INSTALLED)
        if not (is_installed or str(getattr(self, "name", "")).startswith(("phalanx", "_phalanx"))):
            _name_file(path, mailbox, submitted_ns)
        return stats_of(self, path)

    def on_open(path: object, _: object, flags: int) -> None:
        if type(path) is str and flags & os.O_ACCMODE != os.O_RDONLY:
            declare(path)
        elif type(path) is str and path.rpartition("/")[2] in base_names and is_input(_identity(path)):
            # Settings are often read long after the start, when a sweep has written the next job's.
            _name_file(path, mailbox, submitted_ns, only_if_new=True)

    def is_input(key: str) -> bool:
        return key in settings and key not in outputs

    def on_command(line: str) -> None:
        for command in line[:10_000].translate(_AS_LINES).splitlines():
            words = command.replace(">", " > ").split()
            for number, word in enumerate(words[1:]):
                if words[number] in (">", "tee"):
                    declare(word)
            if not {"cp", "mv", "-i"}.isdisjoint(words) and "python" not in command:
                declare(words[-1])

    def declare(path: str) -> None:
        """Say that this job writes the file, for a node that cannot tell by itself."""
        is_code = path.endswith(_MAY_BE_KEPT_LATER) and not any(each in path for each in _INSTALLED)
        key = _identity(path) if is_code or path.rpartition("/")[2] in base_names else ""
        if (
            key
            and "\n" not in key
            and key not in outputs
            and pipes.send(mailbox + "/writes", os.fsencode(key + "\n"))
        ):
            outputs.add(key)

    loader.path_stats = path_stats
    events.listen("open", on_open)
    events.listen("os.rename", lambda _, target, *__: declare(os.fsdecode(target)))
    events.listen("os.system", lambda line: on_command(os.fsdecode(line)))
    events.listen("subprocess.Popen", lambda _, words, *__: on_command(" ".join(map(os.fsdecode, words))))
    pipes.send(mailbox + "/writes", b"\n")
    for word in getattr(sys, "argv", [])[:100]:
        if os.path.isfile(path := word.rpartition("=")[2]):
            _name_file(path, mailbox, submitted_ns)


def _identity(path: str) -> str:
    """This is the same through any link or mount, and after an editor has replaced the file."""
    folder, name = os.path.split(path)
    try:
        return str(os.stat(folder or ".").st_ino) + " " + name
    except (OSError, ValueError):
        return ""


def _name_file(path: str, mailbox: str, submitted_ns: int, only_if_new: bool = False) -> None:
    """A file that is newer than the submission may be an edit, so wait for the supervisor's word on it."""
    try:
        # Opening it makes an NFS client ask the server again. The audit hook ignores a path of bytes.
        with _open(os.fsencode(path), "rb", 0) as file:
            changed_ns, path = os.fstat(file.fileno()).st_ctime_ns, os.path.join(os.getcwd(), path)
        is_new = changed_ns > submitted_ns
        if "\n" in path or "/.phalanx/" in path or (only_if_new and not is_new):
            return
        line = b"%d %s\n" % (changed_ns, os.fsencode(path))
        if pipes.send(mailbox + "/uses", line) and is_new:
            with _open(mailbox + "/usable", "rb") as answers:
                _wait_for(line, answers)
    except (OSError, ValueError):
        return


def _wait_for(line: bytes, answers: "BinaryIO") -> None:
    import time

    said, deadline = answers.read(), time.monotonic() + _ANSWER_WAIT_S
    while line not in said and time.monotonic() < deadline:
        time.sleep(0.002)
        said += answers.read()
