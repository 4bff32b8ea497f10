"""Making an attempt run the code that was submitted, whatever has been edited since.

The storage worker compares the working directory with the job's snapshot. Each edited file is then covered,
in the job's eyes only, by a copy of the submitted one. A file that a job has written is output, and is left
alone.
"""

import contextlib
import os
import re
import time
import zlib
from pathlib import Path

from phalanx.job import fence
from phalanx_agent.supervisor.holding import StopError
from phalanx_agent.supervisor.mounts import Overlay
from phalanx_agent.supervisor.own_writes import OwnWrites
from phalanx_common.code import places, selection, snapshots
from phalanx_common.errors import InputError
from phalanx_proto.protocol import Cause, Code, Launch

NAMES_SHOWN = 10
LOOKS_SHARE = 0.02  # Looking for the job's writes takes at most this share of the time.
RENAME_WAIT_S = 2.0  # A file is often written under another name, and then renamed.
BLIND_LOOK_EVERY_S = 1.0
_UNKNOWN = "unknown"
_EDITOR = re.compile(
    r"jupyter(lab|[- ](lab|notebook|server))|jupyter\w*\.sh|code-server|code tunnel|\bsshd\b"
)
_IMPORT = re.compile(rb"^[ \t]*(?:from|import) (.*)", re.MULTILINE)


class SubmittedCode:
    def __init__(self, launch: Launch, code: Code, job_id: int, own_writes: OwnWrites | None) -> None:
        self.remarks: list[str] = []
        self._launch, self.code, self._job_id, self._own_writes = launch, code, job_id, own_writes
        self._me, self._store = f"job {job_id}", snapshots.Store.of(code.manifest)
        # The job's account may not be the one that submitted it, and then cannot write in the store.
        self._private = snapshots.Store(Path(launch.checkpoint_dir, fence.PRIVATE))
        # Jobs with other working directories may write the same files.
        self._shared = snapshots.Store(snapshots.own_cache())
        self._command = " ".join(invocation_of(launch).command)
        self._signatures: dict[str, str] = {}
        self._unheard: set[str] = set()  # Nothing tells who writes these configuration files.
        self._look_at = self._look_until = 0.0

    def overlays(self) -> list[Overlay]:
        """Return what must be covered. Raises StopError if the submitted code cannot be had."""
        workdir, manifest = self._launch.workdir, self.code.manifest
        if not os.path.isdir(workdir):
            return []  # The launch fails, and says so.
        try:
            submitted = snapshots.read_manifest(manifest)
        except (OSError, ValueError):
            self._check_without_snapshot()
            return []
        self._signatures = {name: self._signature(name) for name in submitted}
        self._unheard = {name for name in submitted if not (selection.is_source(name) or self._hears(name))}
        try:
            now = self._store.digests_now(workdir, submitted)
        except OSError as error:
            raise StopError(Cause.LAUNCH_FAILED, f"cannot read {error.filename}: {error.strerror}") from None
        writers = {name: self._marked_writer(name) for name in submitted if now.get(name) != submitted[name]}
        if unsure := [name for name, writer in writers.items() if writer == _UNKNOWN]:
            self.remarks.append(
                f"sees {listed(unsure)} as changed while a job ran, which may have been its doing"
            )
        by_others = {name for name, writer in writers.items() if writer not in ("", _UNKNOWN, self._me)}
        if rewritten := [name for name in by_others if name.endswith(selection.SOURCE)]:
            self.remarks.append(f"runs {listed(rewritten)} as {writers[min(rewritten)]} has written it since")
        edited = [name for name, writer in writers.items() if not writer]
        try:
            gone, edited = list(filter(self._is_gone, edited)), [name for name in edited if name in now]
            if missed := self._used_of(gone, submitted):
                raise self.stop(f"{listed(missed)} can no longer be found")
            overlays = [self._overlay(name, submitted[name]) for name in edited]
            overlays += self._over_built_copies(overlays)
        except (OSError, ValueError):
            raise self.stop(f"{listed(edited)} changed, and the submitted copy cannot be used") from None
        if edited:
            self.remarks.append(f"runs {listed(edited)} as submitted, and not as edited since")
        return overlays

    def adopt(self, code: Code, files: selection.Files) -> None:
        """Watch the files that have been added to the snapshot too. The job may have written one already."""
        self.code, self._store = code, snapshots.Store.of(code.manifest)
        self._signatures |= {name: snapshots.signature(status) for name, status in files.items()}
        self._unheard |= {name for name in files if not (selection.is_source(name) or self._hears(name))}
        self._look_until = max(time.monotonic(), self._look_at) + RENAME_WAIT_S

    def listen(self) -> None:
        if self._own_writes and self._own_writes.hear():
            self._look_until = max(time.monotonic(), self._look_at) + RENAME_WAIT_S

    def has_written(self, name: str) -> bool | None:
        """Say whether this task has written the file. Returns None if that cannot be known."""
        if self._own_writes is None:
            return None
        if self._own_writes.includes(os.path.join(self._launch.workdir, name)):
            return True
        return False if self._hears(name) and not self._own_writes.may_have_forgotten else None

    def note_writes(self, *, is_last: bool = False) -> None:
        """Record which of the submitted files the job has written, so that no later attempt undoes that."""
        began_at = time.monotonic()
        self.listen()
        has_written = began_at < self._look_until
        if not (is_last or (began_at >= self._look_at and (has_written or self._unheard))):
            return
        for name in self._signatures if has_written or is_last else self._unheard:
            if (now := self._signature(name)) != self._signatures[name] and (writer := self._writer(name)):
                self._signatures[name] = now
                self._mark(name, writer)
        pause_s = (time.monotonic() - began_at) / LOOKS_SHARE
        self._look_at = began_at + max(pause_s, 0.0 if has_written else BLIND_LOOK_EVERY_S)

    def stop(self, problem: str) -> StopError:
        return StopError(Cause.CODE_CHANGED, paused_for(problem, self._job_id))

    def _hears(self, name: str) -> bool:
        """Writes are heard on the working directory's mount, which in a container has nothing outside it."""
        if self._own_writes is None:
            return False
        if not os.path.isabs(name):
            return True
        if self._launch.container or "--container-image" in self._command:
            return False
        try:
            return os.stat(name).st_dev == os.stat(self._launch.workdir).st_dev
        except OSError:
            return False

    def _writer(self, name: str) -> str:
        if self.has_written(name):
            return self._me
        is_deleted_output = not selection.is_source(name) and self._is_gone(name)  # No mark hears of that.
        return _UNKNOWN if name in self._unheard or is_deleted_output else ""

    def _check_without_snapshot(self) -> None:
        """The store may have been deleted, or may be on storage that only the submitting host has."""
        workdir = self._launch.workdir
        with contextlib.suppress(OSError, InputError):
            names = selection.files_in(places.find(invocation_of(self._launch)))
            if snapshots.sources_digest(self._store.digests_now(workdir, names)) == self.code.sources:
                return
        raise self.stop(f"its source files have changed, and their copy in {self._store.directory} is gone")

    def _is_gone(self, name: str) -> bool:
        try:
            os.stat(os.path.join(self._launch.workdir, name))
        except OSError as error:
            return not isinstance(error, PermissionError)
        return False

    def _used_of(self, gone: list[str], submitted: snapshots.Digests) -> list[str]:
        """A deleted file is no reason to stop a job, unless the command or another file names it."""
        left = submitted.keys() - gone if gone else ()
        text = b"\n".join(
            [os.fsencode(self._command), *(self._store.read_object(submitted[each]) for each in left)]
        )
        imported = set(re.findall(rb"\w+", b" ".join(_IMPORT.findall(text)))) - set(map(_module, left))

        def is_used(path: Path) -> bool:
            if not path.is_absolute():
                return _module(path) in text
            # It may be another program's, or one that only the submitting host has.
            is_named = f"{path.parent.name}/{path.name}" in self._command and selection.is_source(path.name)
            return is_named or (path.suffix == ".py" and _module(path) in imported and path.parent.exists())

        return [name for name in gone if is_used(Path(name))]

    def _overlay(self, name: str, digest: str) -> Overlay:
        """The copy is the job's own and lasts between attempts, in case the job writes to it."""
        target = Path(self._launch.workdir, name)
        copy = self._private.directory / "code" / f"{digest}-{zlib.crc32(os.fsencode(name)):08x}"
        if not copy.exists():
            copy.parent.mkdir(mode=0o700, exist_ok=True)
            draft = copy.with_suffix(f".{self._launch.node_rank}")
            draft.write_bytes(self._store.read_object(digest))
            draft.chmod(0o600 | target.stat().st_mode & 0o111)
            # Python tells cached bytecode by the source's time, which must differ from the edited file's.
            os.utime(draft, (0, 10**9 + int(digest[:6], 16)))
            draft.rename(copy)
        return Overlay(os.fsencode(copy), os.fsencode(target))

    def _over_built_copies(self, overlays: list[Overlay]) -> list[Overlay]:
        """setuptools would install the newer copy in build/lib, which may be of the edit."""
        found = places.find(invocation_of(self._launch)) if overlays else None
        if found is None or found.names.isdisjoint({"pip", "pip3", "setup.py"}):
            return []
        more = {}
        for each in overlays:
            for top in (target := Path(os.fsdecode(each.target))).parents:
                built = top / "build/lib" / str(target.relative_to(top)).removeprefix("src/")
                if os.path.isfile(built) and not any(map(built.is_relative_to, found.replaced)):
                    more[os.fsencode(built)] = each.source
        covered = {each.target for each in overlays}
        return [Overlay(source, target) for target, source in more.items() if target not in covered]

    def _marked_writer(self, name: str) -> str:
        marks = ((self._store, name), (self._private, name), (self._shared, self._real_path(name)))
        return next(filter(None, (store.written_since(key, self.code.manifest) for store, key in marks)), "")

    def _real_path(self, name: str) -> str:
        return os.path.realpath(os.path.join(self._launch.workdir, name))

    def _mark(self, name: str, writer: str) -> None:
        """What someone saves through a job, as in Jupyter, is an edit in the eyes of every other job."""
        is_editor = _EDITOR.search(self._command)
        if writer == self._me and not is_editor:
            with contextlib.suppress(OSError):
                self._shared.mark_written(self._real_path(name), writer)
        for store in (self._private,) if is_editor else (self._store, self._private):
            with contextlib.suppress(OSError):
                store.mark_written(name, writer)
                return

    def _signature(self, name: str) -> str:
        with contextlib.suppress(OSError):
            return snapshots.signature(os.stat(os.path.join(self._launch.workdir, name)))
        return ""


def _module(name: str | Path) -> bytes:
    path = Path(name)
    return os.fsencode(path.parent.name if path.stem == "__init__" else path.stem)


def invocation_of(launch: Launch) -> places.Invocation:
    script = [launch.batch.script.decode(errors="replace")] if launch.batch else []
    mounts = launch.container.mounts if launch.container else ()
    return places.Invocation(launch.workdir, [*launch.command, *script], launch.env, mounts)


def paused_for(problem: str, job_id: int) -> str:
    return (
        f"it cannot run the code that was submitted: {problem}; put that back and `phalanx resume {job_id}`, "
        "or add --new-code to run what is there now"
    )


def listed(names: list[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(sorted(names)[:NAMES_SHOWN]) + more
