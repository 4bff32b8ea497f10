"""Which files an attempt must see as they were submitted.

At its start every kept file is compared with its copy. While it runs, each one that changes is judged again,
so the job goes on seeing what a new attempt would.
"""

import contextlib
import os
import re
import time
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

from phalanx_agent.supervisor.code import pauses
from phalanx_agent.supervisor.code.covers import Covers
from phalanx_agent.supervisor.code.own_writes import OwnWrites
from phalanx_agent.supervisor.code.pauses import listed
from phalanx_agent.supervisor.code.writers import UNKNOWN, Writers
from phalanx_agent.supervisor.holding import StopError
from phalanx_common.code import git, places, selection, snapshots
from phalanx_common.errors import InputError
from phalanx_proto.protocol import Cause, Code, Launch
from phalanx_slurm import pythonpath

# A change counts as an edit once no job has claimed it for so long. The first is for files that jobs or nodes
# are likely to share.
MARK_WAIT_S, SHORT_MARK_WAIT_S = 2.0, 0.5
_IMPORT = re.compile(rb"^[ \t]*(?:from|import) (.*)", re.MULTILINE)


class SubmittedCode:
    def __init__(
        self, launch: Launch, code: Code, job_id: int, own_writes: OwnWrites | None, covers: Covers
    ) -> None:
        self.code, self.job_id, self.covers = code, job_id, covers
        self.remarks: list[str] = []
        self.kept: snapshots.Copies | None = None  # It stays None if the node cannot read the snapshot.
        self.originally_kept: Collection[str] = ()
        self._launch, self._command = launch, " ".join(invocation_of(launch).command)
        self.places = places.find(invocation_of(launch))
        self.writers = Writers(launch, code, f"job {job_id}", self._command, self.places.moved, own_writes)
        program, *arguments = launch.command or ("",)
        is_shell = launch.takes_input and "/" not in program and all(each[:1] == "-" for each in arguments)
        self.is_interactive = is_shell or self.writers.is_editor
        # Someone who works inside a job needs their edits, and a batch script sees them as under Slurm.
        self.hides_new_edits = covers.can_mount and not (self.is_interactive or launch.batch)
        self._edited: set[str] = set()
        self._review_at = 0.0
        self._in_doubt: dict[str, float] = {}  # Each is taken for an edit at this time.
        self._exposed: dict[str, str] = {}  # These could not be covered, for this reason.

    def prepare(self) -> None:
        """Cover what has been edited. Raises StopError if the submitted code cannot be had."""
        workdir = self._launch.workdir
        if not os.path.isdir(workdir):
            return  # The launch fails, and says so.
        try:
            self.originally_kept = submitted = snapshots.copies_in(self.code.manifest)
        except (OSError, ValueError):
            self._check_without_snapshot()
            return
        self.kept = kept = snapshots.added(self.code, workdir) | submitted
        self.writers.watch(kept)
        try:
            differing = self._differing(kept)
        except OSError as error:
            raise StopError(Cause.LAUNCH_FAILED, f"cannot read {error.filename}: {error.strerror}") from None
        self._wait_for_marks(differing)
        changed = self._without_pulled(self._without_outputs(differing))
        gone = list(filter(self.writers.is_gone, changed))
        edited = [name for name in changed if os.access(Path(workdir, name), os.R_OK) and name not in gone]
        try:
            if missed := self._used_of(gone):
                raise self._pause(f"{listed(missed)} can no longer be found")
            for name in edited:
                for each in (name, *self._built_copies_of(name)):
                    self.covers.add(each, self._content(name))
        except (OSError, ValueError):
            raise self._pause(f"{listed(edited)} changed, and the submitted copy cannot be used") from None
        if edited:
            self._edited.update(edited)
            self.remarks.append(f"runs {listed(edited)} as submitted, and not as edited since")
        self._keep_adapters(self._losing_adapters.difference(differing))

    def adopt(self, copies: snapshots.Copies, signatures: dict[str, str]) -> None:
        """Watch files that have been added to the snapshot, from when they had these signatures."""
        assert self.kept is not None
        self.kept = copies | self.kept
        self.writers.watch_since(signatures)

    def follow(self, needed: Collection[str] = ()) -> set[str]:
        """Cover what has been edited meanwhile. Returns those of the `needed` files that must wait for that.

        Raises StopError if one of them cannot be covered.
        """
        writers, now = self.writers, time.monotonic()
        changed = writers.look_at(needed) + writers.look(wants_edits=self.hides_new_edits)
        if not self.hides_new_edits:
            return set()
        is_review_due = self._edited and now >= self._review_at
        for name in changed:
            if writers.hears(name) and not writers.is_gone(name):
                self._in_doubt.setdefault(name, now + self._doubt_s(name))
        if self._in_doubt or is_review_due:
            writers.refresh()
        claimed = set(filter(writers.of, self._in_doubt.keys() & needed))
        due = [name for name, at in self._in_doubt.items() if at <= now or name in claimed]
        for name in due:
            del self._in_doubt[name]
        if covered := set(filter(self._cover_if_edited, self._without_outputs(due))) - self._edited:
            self._edited |= covered
            self.remarks.append(f"went back to the submitted {listed(covered)} when it was edited")
        if is_review_due:
            self._review_at = now + max(MARK_WAIT_S, writers.pause_s)
            self._uncover_outputs()
        if exposed := self._exposed.keys() & needed:
            reason = self._exposed[min(exposed)]
            raise self._pause(f"{listed(exposed)} changed, and cannot be covered ({reason})")
        return self._in_doubt.keys() & needed

    def finish(self) -> None:
        self.writers.look(is_last=True)
        if self._launch.node_rank:
            return
        self.covers.outdate_builds()
        if names := self.covers.hand_over_writes(f".job-{self.job_id}"):
            self.remarks.append(f"left its output in {listed(names)}, so as not to overwrite your edit")

    def _wait_for_marks(self, names: list[str]) -> None:
        """The jobs of an array may share a file, and one may have written it a moment ago."""
        changed_at = 0.0
        for name in names:
            with contextlib.suppress(OSError):
                if not self.writers.of(name):
                    changed_at = max(changed_at, Path(self._launch.workdir, name).stat().st_ctime)
        time.sleep(max(0.0, 2 * SHORT_MARK_WAIT_S - abs(time.time() - changed_at)))
        if names:
            self.writers.refresh()

    def _doubt_s(self, name: str) -> float:
        if name in self.covers:
            return 0.0  # An editor's rename has taken the cover off.
        if self._launch.nodes > 1 or name.endswith(".json") or self.writers.is_generated(name):
            return MARK_WAIT_S + max(self.writers.pause_s, self.writers.idle_pause_s)
        return SHORT_MARK_WAIT_S

    def _cover_if_edited(self, name: str) -> bool:
        if name.endswith(".json") and self.writers.is_generated(name):
            return False  # It is where jobs keep their state, and a late mark must not cost them a write.
        try:
            is_edited = bool(self._differing([name]))
        except OSError:
            return False
        try:
            if is_edited or name in self.covers:
                self.covers.mount(name, self._content(name))
        except (OSError, ValueError) as error:
            if name not in self._exposed:
                self.remarks.append(f"sees {name} as edited, since it could not be covered")
            self._exposed[name] = str(getattr(error, "strerror", error))
            return False
        self._exposed.pop(name, None)
        return is_edited

    def _uncover_outputs(self) -> None:
        if outputs := [name for name in self._edited if self.writers.of(name) and self.covers.unmount(name)]:
            self._edited.difference_update(outputs)
            self.remarks.append(f"no longer runs {listed(outputs)} as submitted, since a job has written it")

    def _differing(self, names: Collection[str]) -> list[str]:
        assert self.kept is not None
        now = self._store.digests_now(self._launch.workdir, names)
        return [name for name in names if now.get(name) != self.kept[name].name]

    def _without_outputs(self, names: list[str]) -> list[str]:
        writers = {name: self.writers.of(name) for name in names}
        if unsure := [name for name, writer in writers.items() if writer == UNKNOWN]:
            self.remarks.append(
                f"sees {listed(unsure)} as changed while a job ran, which may have been its doing"
            )
        by_others = {name for name, writer in writers.items() if writer not in ("", UNKNOWN, self.writers.me)}
        if rewritten := [name for name in by_others if not name.endswith(".json") and "." in name]:
            self.remarks.append(f"runs {listed(rewritten)} as {writers[min(rewritten)]} has written it since")
        return [name for name, writer in writers.items() if not writer]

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

    def _content(self, name: str) -> bytes:
        assert self.kept is not None
        content = snapshots.read_copy(self.kept[name])
        return pythonpath.mend_script(content) if self._may_mend(name) else content

    def _may_mend(self, name: str) -> bool:
        if name not in self._losing_adapters:
            return False
        return not (self.places.needs_own_scripts or self.writers.is_generated(name))

    def _keep_adapters(self, scripts: Collection[str]) -> None:
        for name in filter(self._may_mend, scripts):
            with contextlib.suppress(OSError, ValueError):
                self.covers.mount(name, self._content(name))
        if (
            left := [name for name in scripts if name not in self.covers]
        ) and "srun" not in self.places.names:
            self.remarks.append(
                f"has no adapters in a Python that lacks Phalanx, as {listed(left)} replaces PYTHONPATH; "
                "end its value with :$PYTHONPATH"
            )

    @cached_property
    def _losing_adapters(self) -> set[str]:
        """These shell scripts of the job's replace PYTHONPATH."""
        kept, found = self.kept or {}, set()
        names = (selection.name_of(each, self.places) for each in self.places.scripts)
        for name in kept.keys() & names if self._launch.adapters else ():
            with contextlib.suppress(OSError, ValueError):
                if pythonpath.is_replaced_by(snapshots.read_copy(kept[name])):
                    found.add(name)
        return found

    @cached_property
    def _store(self) -> snapshots.Store:
        return snapshots.store_of(self.code, self._launch.workdir)

    def _check_without_snapshot(self) -> None:
        """The store may have been deleted, or may be on storage that only the submitting host has."""
        with contextlib.suppress(OSError, InputError):
            now = self._store.digests_now(self._launch.workdir, selection.files_in(self.places))
            if snapshots.sources_digest(now) == self.code.sources:
                return
        raise self._pause(f"its source files have changed, and their copy in {self._store.directory} is gone")

    def _used_of(self, gone: list[str]) -> list[str]:
        """A deleted file is no reason to stop a job, unless the command or another file names it."""
        assert self.kept is not None
        left = self.kept.keys() - gone if gone else ()
        text = b"\n".join(
            [os.fsencode(self._command), *(snapshots.read_copy(self.kept[each]) for each in left)]
        )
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

    def _pause(self, problem: str) -> StopError:
        return pauses.as_it_differs(problem, self.job_id)


def _module(name: str | Path) -> bytes:
    path = Path(name)
    return os.fsencode(path.parent.name if path.stem == "__init__" else path.stem)


def invocation_of(launch: Launch) -> places.Invocation:
    script = [launch.batch.script.decode(errors="replace")] if launch.batch else []
    mounts = launch.container.mounts if launch.container else ()
    return places.Invocation(launch.workdir, [*launch.command, *script], launch.env, mounts)
