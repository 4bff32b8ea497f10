"""Who has changed a job's code: this job, another one, or a person.

Each job leaves a mark for every kept file that it writes, where later attempts and other jobs can find it. A
change that has no mark is an edit. `witness.py` tells which writes are this task's.
"""

import contextlib
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from phalanx.job import fence
from phalanx_agent.supervisor.code.folder_writes import RENAME_WAIT_S
from phalanx_agent.supervisor.code.witness import EDITOR, Witness, being_written
from phalanx_common.code import selection, snapshots
from phalanx_common.code.store import UNKNOWN, Store, own_cache, signature, stores_beside
from phalanx_proto.protocol import Code, Launch

LOOKS_SHARE = 0.02  # Looking for changes takes at most this share of the time.
# Configuration is read early on, so the pause between looks grows with the attempt's age.
PAUSE_PER_AGE, PAUSE_MAX_S = 0.02, 5.0
ASK_SERVER_EVERY_S = 1.0


class Writers:
    def __init__(self, launch: Launch, code: Code, me: str, command: str, witness: Witness) -> None:
        self.me, self.witness, self._is_editor = me, witness, bool(EDITOR.search(command))
        program, *arguments = launch.command or ("",)
        is_shell = launch.takes_input and "/" not in program and all(each[:1] == "-" for each in arguments)
        self.is_interactive = is_shell or self._is_editor
        self.pause_s = 0.0  # The next look comes at least this long after the last.
        self._workdir, self._is_first_node = launch.workdir, launch.node_rank == 0
        self._command, self._submitter = command, f"job {code.submitting_job}"
        self._since_ns = snapshots.submitted_ns(code)
        self._private = Store(Path(launch.checkpoint_dir, fence.PRIVATE))
        # The job's account may not be the one that submitted it, and then cannot write in that one's store.
        self._stores = stores_beside(code, launch.workdir)
        # Jobs with other working directories may write the same files.
        self._shared = Store(own_cache())
        self._signatures: dict[str, str] = {}
        self._missing: set[str] = set()
        self._began_at = self._looked_at = self._asked_server_at = time.monotonic()
        self._busy_until, self._writes_before = 0.0, 0

    def watch(self, names: Iterable[str]) -> None:
        self.watch_since({name: self._signature(name) for name in names})

    def watch_since(self, signatures: Mapping[str, str]) -> None:
        self._signatures |= signatures
        self.witness.watch(signatures)
        self._busy_until = time.monotonic() + self.pause_s + RENAME_WAIT_S

    def refresh(self) -> None:
        """Make sure that `of` knows the latest marks of other nodes."""
        for store in (*self._stores, self._private, self._shared):
            store.refresh_marks()

    def of(self, name: str) -> str:
        """Return the job that has written the file since the submission, or UNKNOWN, or nothing."""
        marks = [(each, name) for each in (*self._stores, self._private)]
        marks.append((self._shared, self.witness.real_path(name)))
        writers = (store.written_since(key, self._since_ns) for store, key in marks)
        counting = (each for each in writers if self._counts(each, name))
        return min(counting, key=lambda each: each == UNKNOWN, default="")

    def is_claimed(self, name: str) -> bool:
        return self.of(name) not in ("", UNKNOWN)

    def is_generated(self, name: str) -> bool:
        """Whether any job of this working directory has ever written the file."""
        return any(self._counts(each.written_since(name, 0), name) for each in self._stores)

    def look(self, *, wants_edits: bool = False, is_last: bool = False) -> list[str]:
        """Mark what the job has written, if a look is due. Returns the other files that have changed."""
        self.listen()
        began_at = time.monotonic()
        is_busy = began_at < self._busy_until
        pause_s = self.pause_s if is_busy else max(self.pause_s, self.idle_pause_s)
        if not is_last and began_at < self._looked_at + pause_s:
            return []
        names: Iterable[str] = self.witness.unheard
        if is_busy or is_last or (wants_edits and self._is_first_node):
            names = self._signatures
        elif wants_edits:  # Python asks about its modules, so a thousand nodes need not all watch them.
            names = (name for name in self._signatures if not name.endswith(".py"))
        if wants_edits and began_at >= self._asked_server_at + ASK_SERVER_EVERY_S:
            self._asked_server_at = began_at
            self.witness.refresh_named()
        writes = self.witness.count
        others = self.look_at(names, is_last=is_last)
        self._looked_at, self._writes_before = time.monotonic(), writes
        self.pause_s = (self._looked_at - began_at) / LOOKS_SHARE
        return others

    @property
    def idle_pause_s(self) -> float:
        return min(PAUSE_MAX_S, (time.monotonic() - self._began_at) * PAUSE_PER_AGE)

    def look_at(self, names: Iterable[str], *, is_last: bool = False) -> list[str]:
        changed = {name: now for name in names if (now := self._signature(name)) != self._signatures[name]}
        for name, now in list(changed.items()):
            if now:
                self._missing.discard(name)
            elif not (is_last or name in self._missing):  # It may be only for a moment, while it is saved.
                self._missing.add(name)
                del changed[name]
        if not changed:
            return []
        still_open = being_written()
        self.listen()
        writers = {name: self._writer(name, still_open) for name in changed}
        self._signatures |= changed
        for name, writer in writers.items():
            if writer == self.me or (writer and not self.of(name)):
                self.mark(name, writer)
        return [name for name, writer in writers.items() if writer != self.me]

    def listen(self) -> None:
        if self.witness.listen():
            self._busy_until = time.monotonic() + self.pause_s + RENAME_WAIT_S

    def mark(self, name: str, writer: str) -> None:
        """What someone saves through a job, as in Jupyter, is an edit in the eyes of every other job."""
        if writer != UNKNOWN and not self._is_editor:
            with contextlib.suppress(OSError):
                self._shared.mark_written(self.witness.real_path(name), writer)
        for store in (self._private,) if self._is_editor else (*self._stores, self._private):
            with contextlib.suppress(OSError):
                store.mark_written(name, writer)
                return

    def is_gone(self, name: str) -> bool:
        try:
            os.stat(os.path.join(self._workdir, name))
        except OSError as error:
            return not isinstance(error, PermissionError)
        return False

    def _counts(self, writer: str, name: str) -> bool:
        """What the submitting job writes is meant for its next job. JSON may be state that they share."""
        is_setting = not name.endswith(".json") or os.path.basename(name) in self._command
        return bool(writer) and not (writer == self._submitter and is_setting)

    def _writer(self, name: str, still_open: set[int]) -> str:
        try:
            status = os.stat(os.path.join(self._workdir, name))
        except OSError:
            return "" if selection.is_source(name) else UNKNOWN  # Nothing hears who deletes an output.
        inode_before = self._signatures[name].partition(" ")[0]
        is_own = self.witness.has_changed(name, status, inode_before, self._writes_before)
        if is_own or status.st_ino in still_open:
            return self.me
        is_doubtful = is_own is None and inode_before and not self.is_interactive
        return UNKNOWN if is_doubtful else self.witness.other_job(name)

    def _signature(self, name: str) -> str:
        with contextlib.suppress(OSError):
            return signature(os.stat(os.path.join(self._workdir, name)))
        return ""
