"""Which files an attempt must see as they were submitted.

At its start every kept file is compared with its copy, and covered if a person has changed it.
"""

import contextlib
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from pathlib import Path

from phalanx_agent.supervisor.code import pauses
from phalanx_agent.supervisor.code.covers import Covers
from phalanx_agent.supervisor.code.own_writes import OwnWrites
from phalanx_agent.supervisor.code.pauses import listed
from phalanx_agent.supervisor.code.questions import Questions
from phalanx_agent.supervisor.code.scripts import Scripts
from phalanx_agent.supervisor.code.witness import Witness
from phalanx_agent.supervisor.code.writers import Writers
from phalanx_agent.supervisor.holding import StopError
from phalanx_agent.supervisor.privileged import Preparer
from phalanx_common.code import additions, git, places, selection, snapshots
from phalanx_common.code.store import (
    UNKNOWN,
    Copies,
    Store,
    read_copy,
    store_of,
)
from phalanx_common.errors import InputError
from phalanx_proto.protocol import Cause, Code, Launch

MARK_WAIT_S = 1.0  # A change that is so new may be another job's, which has yet to say so.
_IMPORT = re.compile(rb"^[ \t]*(?:from|import) (.*)", re.MULTILINE)


class SubmittedCode:
    def __init__(
        self,
        launch: Launch,
        code: Code,
        job_id: int,
        mailbox: Path,
        own_writes: OwnWrites | None,
        preparer: Preparer,
    ) -> None:
        self.code, self.job_id, self.covers = code, job_id, Covers(launch, preparer)
        self.remarks: list[str] = []
        self.kept: Copies | None = None  # It stays None if the node cannot read the snapshot.
        self.originally_kept: Collection[str] = ()
        invocation = invocation_of(launch)
        self._launch, self._command = launch, " ".join(invocation.command)
        self.places = places.find(invocation)
        witness = Witness(launch, self.places, mailbox, own_writes, preparer)
        self.writers = Writers(launch, code, f"job {job_id}", self._command, witness)
        self._scripts = Scripts(launch, self.places, self.writers, self.covers)
        self._questions = Questions(launch, "who-wrote")
        # Someone who works inside a job needs their edits, and a batch script sees them as under Slurm.
        self.hides_new_edits = not (self.writers.is_interactive or launch.batch)
        self.edited: set[str] = set()  # These are covered, since they have been edited.

    def prepare(self) -> None:
        """Cover what has been edited. Raises StopError if the submitted code cannot be had."""
        workdir = self._launch.workdir
        if not os.path.isdir(workdir):
            return  # The launch fails, and says so.
        try:
            self.originally_kept = submitted = self._store.copies_in(self.code.manifest)
        except (OSError, ValueError):
            self._check_without_snapshot()
            return
        self.kept = kept = additions.added(self.code, workdir) | submitted
        self.writers.watch(kept)
        try:
            differing = self.differing(kept)
        except OSError as error:
            raise StopError(Cause.LAUNCH_FAILED, f"cannot read {error.filename}: {error.strerror}") from None
        if differing:
            self._wait_for_marks(differing)
        doubtful = self._doubtful(differing)
        self.ask_who_wrote(self._mentioned_of(doubtful))
        # The owner has been asked, and has resumed the job without taking new code.
        disowned = self._questions.answered().intersection(doubtful) if doubtful else set()
        changed = [*disowned, *self.edits_among([name for name in differing if name not in disowned])]
        gone = list(filter(self.writers.is_gone, changed))
        edited = [name for name in changed if os.access(Path(workdir, name), os.R_OK) and name not in gone]
        try:
            if missed := self._used_of(gone):
                raise self.pause(f"{listed(missed)} can no longer be found")
            for name in edited:
                for each in (name, *self._built_copies_of(name)):
                    self.covers.add(each, self.content(name))
        except (OSError, ValueError):
            raise self.pause(f"{listed(edited)} changed, and the submitted copy cannot be used") from None
        if edited:
            self.edited.update(edited)
            self.remarks.append(f"runs {listed(edited)} as submitted, and not as edited since")
        self.remarks += self._scripts.cover(kept, differing, hides_new_edits=self.hides_new_edits)

    def adopt(self, copies: Copies, signatures: dict[str, str]) -> None:
        """Watch files that have been added to the snapshot, from when they had these signatures."""
        assert self.kept is not None
        self.kept = copies | self.kept
        self.writers.watch_since(signatures)

    def finish(self) -> None:
        self.writers.look(is_last=True)
        if self._launch.node_rank:
            return
        self.covers.outdate_builds()
        self._scripts.mark_rewritten(self.edited)
        beside = []
        for name in self.covers.written():
            with contextlib.suppress(OSError):
                if name in self._scripts.unaltered and not self.differing([name]):
                    self.writers.mark(name, self.writers.me)
                    self.covers.hand_over(name, "")
                else:
                    self.covers.hand_over(name, suffix := f".job-{self.job_id}")
                    beside.append(name + suffix)
        if beside:
            self.remarks.append(f"left its output in {listed(beside)}, so as not to overwrite your edit")

    def _wait_for_marks(self, names: list[str]) -> None:
        """The jobs of an array may share a file, and one may have written it a moment ago."""
        changed_at = 0.0
        for name in names:
            with contextlib.suppress(OSError):
                if not self.writers.is_claimed(name):
                    changed_at = max(changed_at, Path(self._launch.workdir, name).stat().st_ctime)
        time.sleep(max(0.0, MARK_WAIT_S - abs(time.time() - changed_at)))
        self.writers.refresh()

    def differing(self, names: Collection[str]) -> list[str]:
        assert self.kept is not None
        now = self._store.digests_now(self._launch.workdir, names)
        return [name for name in names if now.get(name) != self.kept[name].name]

    def ask_who_wrote(self, names: Collection[str]) -> None:
        """Raise StopError if one of these may have been edited, and may as well be a job's output."""
        if doubtful := self._doubtful(names):
            with contextlib.suppress(OSError):
                if unasked := self.differing(set(doubtful) - self._questions.answered()):
                    self._questions.add(unasked)
                    raise pauses.as_its_writer_is_unknown(unasked, self.job_id)

    def _doubtful(self, names: Collection[str]) -> list[str]:
        return [name for name in names if self.writers.of(name) == UNKNOWN and not self.writers.is_gone(name)]

    def edits_among(self, names: list[str]) -> list[str]:
        writers = {name: self.writers.of(name) for name in names}
        if unsure := [name for name, writer in writers.items() if writer == UNKNOWN]:
            self.remarks.append(
                f"sees {listed(unsure)} as changed while a job ran, which may have been its doing"
            )
        by_others = {name for name, writer in writers.items() if writer not in ("", UNKNOWN, self.writers.me)}
        if rewritten := [name for name in by_others if not name.endswith(".json") and "." in name]:
            self.remarks.append(f"runs {listed(rewritten)} as {writers[min(rewritten)]} has written it since")
        return self._without_pulled([name for name, writer in writers.items() if not writer])

    def _without_pulled(self, names: list[str]) -> list[str]:
        """A job that updates its own repository has asked for what git has, and git must find it there."""
        if not (names and (top := self.places.pulled)):
            return names
        committed, workdir = git.committed_files(top), Path(self.places.workdir)
        pulled = {name for name in names if workdir / name in committed or self.writers.is_gone(name)}
        if pulled:
            self.remarks.append(
                f"runs {listed(pulled)} as git has it, since it updates its repository itself"
            )
        return [name for name in names if name not in pulled]

    def content(self, name: str) -> bytes:
        assert self.kept is not None
        return self._scripts.as_shown(name, read_copy(self.kept[name]))

    @cached_property
    def _store(self) -> Store:
        return store_of(self.code, self._launch.workdir)

    def _check_without_snapshot(self) -> None:
        """The store may have been deleted, or may be on storage that only the submitting host has."""
        with contextlib.suppress(OSError, InputError):
            now = self._store.digests_now(self._launch.workdir, selection.files_in(self.places))
            if snapshots.sources_digest(now) == self.code.sources:
                return
        raise self.pause(f"its source files have changed, and their copy in {self._store.directory} is gone")

    def _mentioned_of(self, names: list[str]) -> list[str]:
        """Python asks about the others if it opens them."""
        assert self.kept is not None
        with contextlib.suppress(OSError, ValueError):
            text = self._text_of(filter(selection.is_source, self.kept)) if names else b""
            return [name for name in names if os.fsencode(os.path.basename(name)) in text]
        return names

    def _text_of(self, names: Iterable[str]) -> bytes:
        assert self.kept is not None
        return b"\n".join([os.fsencode(self._command), *(read_copy(self.kept[each]) for each in names)])

    def _used_of(self, gone: list[str]) -> list[str]:
        """A deleted file is no reason to stop a job, unless the command or another file names it."""
        assert self.kept is not None
        left = self.kept.keys() - gone if gone else ()
        text = self._text_of(left)
        imported = set(re.findall(rb"\w+", b" ".join(_IMPORT.findall(text)))) - set(map(_module, left))

        def is_used(path: Path) -> bool:
            if not path.is_absolute():
                return _module(path) in text
            # It may be another program's, or one that only the submitting host has.
            is_named = f"{path.parent.name}/{path.name}" in self._command and selection.is_source(path.name)
            return is_named or (path.suffix == ".py" and _module(path) in imported and path.parent.exists())

        return [name for name in gone if is_used(Path(name))]

    def _built_copies_of(self, name: str) -> Iterator[str]:
        """setuptools would install the newer copy in build/lib, which may be of the edit."""
        if self.places.names.isdisjoint({"pip", "pip3", "setup.py"}):
            return
        for top in (path := Path(self._launch.workdir, name)).parents:
            built = top / "build/lib" / str(path.relative_to(top)).removeprefix("src/")
            if os.path.isfile(built) and not any(map(built.is_relative_to, self.places.replaced)):
                yield selection.name_of(built, self.places)

    def pause(self, problem: str) -> StopError:
        return pauses.as_it_differs(problem, self.job_id)


def _module(name: str | Path) -> bytes:
    path = Path(name)
    return os.fsencode(path.parent.name if path.stem == "__init__" else path.stem)


def invocation_of(launch: Launch) -> places.Invocation:
    script = [launch.batch.script.decode(errors="replace")] if launch.batch else []
    mounts = launch.container.mounts if launch.container else ()
    return places.Invocation(launch.workdir, [*launch.command, *script], launch.env, mounts)
