"""Keeping the code that a job turns out to use, and that nobody could foresee when it was submitted.

Each of the job's Pythons names the files that it runs (see `kept_code.py`). Those that the snapshot lacks
are added to it, so that every later attempt runs what this one did. If a file is newer than the submission,
its Python waits until the file has been covered or found harmless. Otherwise the job is paused, before it has
run the edit.
"""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from phalanx_agent.supervisor import records
from phalanx_agent.supervisor.code import pauses
from phalanx_agent.supervisor.code.declared_writes import LINE_BYTES_MAX, key_of
from phalanx_agent.supervisor.code.new_edits import NewEdits
from phalanx_agent.supervisor.code.questions import Questions
from phalanx_agent.supervisor.code.submitted import SubmittedCode, invocation_of
from phalanx_agent.supervisor.lines import Lines
from phalanx_common.code import additions, places, selection
from phalanx_common.code.store import (
    UNKNOWN,
    Copies,
    signature,
)
from phalanx_proto.protocol import Launch

PIPE_BYTES = 1 << 20
FIRST_NODES_LEAD_S = 3.0  # Most nodes use the same files, and need not all look through their folders.
ANSWER_WAIT_S = 0.02


@dataclass
class _Verdict:
    # These are the files of the lines that await an answer.
    names: dict[bytes, str] = field(default_factory=dict)
    copies: Copies = field(default_factory=dict)
    signatures: dict[str, str] = field(default_factory=dict)
    edited: Collection[str] = ()


class UsedCode:
    def __init__(self, launch: Launch, submitted: SubmittedCode, mailbox: Path) -> None:
        self._launch, self._submitted, self._taken_at = launch, submitted, submitted.code.taken_at
        self._new_edits = NewEdits(submitted, has_other_nodes=launch.nodes > 1)
        self._began_ns = submitted.writers.witness.began_ns
        self._fifo = os.open(mailbox / records.USES, os.O_RDWR | os.O_NONBLOCK)
        with contextlib.suppress(OSError):  # Each account has a limit on the size of its pipes.
            fcntl.fcntl(self._fifo, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        self._answers = mailbox / records.USABLE
        self._answer([b"%d %s" % (self._taken_at * 1e9, b"/".join(self._guarded_settings()))])
        self._questions = Questions(launch, str(self._taken_at))
        self._lines = Lines(LINE_BYTES_MAX)
        self._heard: set[bytes] = set()
        self._unjudged: list[bytes] = []
        self._judge_at = 0.0
        self._unanswered: dict[bytes, str] = {}
        self._searched: set[Path] = set()
        self._old_folders: set[str] = set()
        self._thread: threading.Thread | None = None
        self._verdict = _Verdict()

    @property
    def descriptors(self) -> list[int]:
        """`poll` must be called as soon as one of these can be read."""
        return [self._fifo, *self._submitted.writers.witness.descriptors]

    def close(self) -> None:
        os.close(self._fifo)

    def poll(self) -> None:
        """Judge what has been named, and answer the Pythons that wait. Raises StopError."""
        self._hear()
        if self._unjudged and not self._thread and time.monotonic() >= self._judge_at:
            self._begin(may_pause=not self._submitted.writers.is_interactive)
        self._collect(ANSWER_WAIT_S)
        needed = {name for line, name in self._unanswered.items() if not self._sees_cover(line, name)}
        waiting = self._new_edits.follow(needed & (self._submitted.kept or {}).keys())
        self._answer([line for line, name in self._unanswered.items() if name not in waiting])
        self._unanswered = {line: name for line, name in self._unanswered.items() if name in waiting}

    def finish(self) -> None:
        self._hear()
        if self._thread:
            self._thread.join()
        self._verdict.edited = ()
        self._collect(None)
        if self._unjudged:
            self._begin(may_pause=False)
            self._collect(None)

    def _guarded_settings(self) -> Iterator[bytes]:
        """Python asks before it reads these, and says when it writes them."""
        for name in self._submitted.kept or ():
            if not (selection.is_source(name) or "\n" in name) and (
                key := key_of(Path(self._launch.workdir, name))
            ):
                yield key

    def _sees_cover(self, line: bytes, name: str) -> bool:
        return self._submitted.covers.changed_ns(name) == int(line.partition(b" ")[0])

    def _hear(self) -> None:
        """Each line is the time of a file's last change in nanoseconds, and its path."""
        with contextlib.suppress(BlockingIOError):
            for line in self._lines.feed(os.read(self._fifo, PIPE_BYTES)):
                time_ns, _, path = line.partition(b" ")
                if line in self._heard or not (time_ns.isdigit() and path.startswith(b"/")) or b"\0" in path:
                    continue
                if len(self._heard) >= selection.FILES_MAX:
                    if self._is_awaited(line):
                        self._answer([line])
                    continue
                if self._is_awaited(line) or not self._launch.node_rank:
                    self._judge_at = 0.0
                elif not self._unjudged:
                    self._judge_at = time.monotonic() + FIRST_NODES_LEAD_S
                self._heard.add(line)
                self._unjudged.append(line)

    def _is_awaited(self, line: bytes) -> bool:
        return int(line.partition(b" ")[0]) > int(self._taken_at * 1e9)

    def _answer(self, lines: list[bytes]) -> None:
        if lines:
            with contextlib.suppress(OSError), self._answers.open("ab") as file:
                file.write(b"".join(line + b"\n" for line in lines))

    def _begin(self, *, may_pause: bool) -> None:
        """A thread does the work, since the fence must not wait for it."""
        self._submitted.writers.listen()
        lines, self._unjudged = self._unjudged, []
        self._verdict = _Verdict({line: "" for line in lines if self._is_awaited(line)})
        self._thread = threading.Thread(target=self._judge, args=(lines, may_pause), daemon=True)
        self._thread.start()

    def _collect(self, wait_s: float | None) -> None:
        if self._thread is None:
            return
        self._thread.join(wait_s)
        if self._thread.is_alive():
            return
        verdict, self._thread = self._verdict, None
        if verdict.edited:
            self._questions.add(verdict.edited)
            raise pauses.for_want_of_a_copy(verdict.edited, self._submitted.job_id)
        if verdict.copies:
            self._submitted.adopt(verdict.copies, verdict.signatures)
        self._unanswered |= verdict.names

    # The rest runs in the thread.

    def _judge(self, lines: list[bytes], may_pause: bool) -> None:
        submitted, verdict, workdir = self._submitted, self._verdict, self._launch.workdir
        if submitted.kept is None:
            return
        paths = [os.fsdecode(line.partition(b" ")[2]) for line in lines]
        found, real_paths = places.of_use(invocation_of(self._launch), paths)
        for line, path in zip(lines, real_paths, strict=True):
            if line in verdict.names:
                verdict.names[line] = selection.name_of(path, found)
        # Another node or job may have added some. Nothing is known of them here, so they count as changed.
        added = additions.added(submitted.code, workdir)
        verdict.copies = {name: copy for name, copy in added.items() if name not in submitted.kept}
        verdict.signatures = dict.fromkeys(verdict.copies, "")
        used, beside = selection.files_in_use(found, added | submitted.kept, self._searched)
        old = {name: status for name, status in beside.items() if not self._is_late(status)}
        self._old_folders |= set(map(os.path.dirname, old))
        used = {name: status for name, status in used.items() if not self._is_own_work(name, status, found)}
        if not used:
            return
        with contextlib.suppress(OSError):
            additions.remember(workdir, used)
        edited = set(filter(self._is_edit, used.keys() - self._questions.answered()))
        if self._launch.batch:  # It sees what is edited while it runs, as it would under Slurm.
            edited = {name for name in edited if used[name].st_ctime_ns < self._began_ns}
        edited_beside = set(filter(self._is_edit, beside.keys() - old.keys()))
        if edited and may_pause:
            verdict.edited = edited | edited_beside
            return
        settled = {name for name, status in beside.items() if status.st_ctime_ns < self._began_ns}
        self._keep({name: beside[name] for name in settled - edited_beside} | used)
        if late := [name for name, status in used.items() if self._is_late(status)]:
            submitted.remarks.append(f"runs {pauses.listed(late)} as it was written after submission")

    def _keep(self, files: selection.Files) -> None:
        try:
            self._verdict.copies |= additions.add(self._submitted.code, self._launch.workdir, files)
        except OSError as error:
            self._submitted.remarks.append(
                f"a restart would see {pauses.listed(files)} as it is then, for want of a copy: "
                f"{error.strerror}"
            )
        else:
            kept = files.keys() & self._verdict.copies.keys()
            self._verdict.signatures |= {name: signature(files[name]) for name in kept}

    def _is_own_work(self, name: str, status: os.stat_result, found: places.Places) -> bool:
        """The job must be free to make that again. If writes are not heard, its neighbours' age tells."""
        if status.st_ctime_ns < self._began_ns:
            return False
        writers = self._submitted.writers
        if (has_written := writers.witness.has_written(name)) is None:
            has_written = found.copies or os.path.dirname(name) not in self._old_folders
            writer = UNKNOWN
        else:
            writer = writers.me
        if has_written and self._is_edit(name):
            writers.mark(name, writer)
        # Only the first node judges such a file, since that is where a job's scripts run.
        return has_written or self._launch.node_rank > 0

    def _is_edit(self, name: str) -> bool:
        """Whether a person has changed a source file since the submission. A new one does not count."""
        path, folder = Path(self._launch.workdir, name), os.path.dirname(name)
        try:
            if not (name.endswith(selection.SOURCE) and self._is_late(path.stat())):
                return False
            neighbours = islice(path.parent.iterdir(), selection.OUTSIDE_MAX)
            old = [each for each in neighbours if not self._is_late(each.lstat())]
            is_in_new_folder = not old and self._is_late(path.parent.stat())
        except OSError:
            return False
        # The submission would have kept it, had it been there.
        modules = [os.path.join(folder, each.name) for each in old if each.suffix == ".py"]
        was_searched = bool(modules) or not os.path.isabs(name)
        was_searched = was_searched and all(each in self._submitted.originally_kept for each in modules)
        was_named = path in self._submitted.places.files
        return not (is_in_new_folder or was_searched or was_named or self._submitted.writers.of(name))

    def _is_late(self, status: os.stat_result) -> bool:
        """A file may be dated in the future, and to change its mode is no edit."""
        return min(status.st_mtime, status.st_ctime) > self._taken_at
