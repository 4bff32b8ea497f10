"""The store of a working directory's code, which lies beside it, where the nodes can read it too.

    WORKDIR/.phalanx-code-UID/
        objects/DIGEST          each version of each file, once
        manifests/DIGEST.json   a snapshot: the digest of each file, by its path
        index.json              the digests at the last look, so that unchanged files are not read again
        written/DIGEST          one for each path that a job has written, which is then its output
        used/TIME/DIGEST.json   files that the jobs of one submission were later seen to use
        used/places.json        where those were, so that the next submission keeps them from the start

The store stays on the user's own storage, so the scheduler never sees the code.
"""

import contextlib
import hashlib
import json
import os
import stat
import time
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from phalanx_common import atomic
from phalanx_common.code import selection
from phalanx_proto.protocol import Code

FORMAT = 1
STORE_PREFIX = ".phalanx-code-"
UNKNOWN = "unknown"  # This marks a change that may have been a job's, and may have been an edit.
SETTLED_NS = 50_000_000  # A file that changed more lately could change again and keep its time.

Digests = dict[str, str]  # By path from the working directory, or by the whole path outside it.
Copies = dict[str, Path]  # Likewise. Each copy is named by its digest.


class Store:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    @cached_property
    def _index(self) -> dict[str, str]:
        """Each value is a file's signature, and then its digest."""
        with contextlib.suppress(OSError, ValueError):
            return dict(json.loads((self.directory / "index.json").read_bytes()))
        return {}

    @classmethod
    def of(cls, manifest: str) -> "Store":
        return cls(Path(manifest).parent.parent)

    def keep(self, workdir: str, files: selection.Files, *, forgets_others: bool = True) -> Digests:
        digests, settled_ns = {}, time.time_ns() - SETTLED_NS
        index = {} if forgets_others else dict(self._index)
        kept = set(os.listdir(self.directory / "objects"))
        for name, status in files.items():
            known, _, digest = self._index.get(name, "").rpartition(" ")
            if known != signature(status) or digest not in kept:
                try:
                    data = Path(workdir, name).read_bytes()
                except OSError:  # The job could not read it either.
                    continue
                digest = digest_of(data)
                if digest not in kept:
                    with atomic.replacing(self.object(digest), mode=_readers(workdir, name)) as file:
                        file.write(data)
            digests[name] = digest
            if status.st_ctime_ns < settled_ns:
                index[name] = f"{signature(status)} {digest}"
        if index != self._index:
            with atomic.replacing(self.directory / "index.json", mode=_readers(workdir, "")) as file:
                file.write(json.dumps(index).encode())
        return digests

    def write_manifest(self, digests: Digests, folder: str = "manifests") -> Path:
        """Its time is that of the latest submission, which `submitted_ns` goes by."""
        data = json.dumps({"format": FORMAT, "files": digests}, sort_keys=True).encode()
        path = self.directory / folder / f"{digest_of(data)}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic.replacing(path, mode=_readers(str(self.directory), "")) as file:
            file.write(data)
        return path

    def copies_in(self, manifest: str) -> Copies:
        """Raises OSError or ValueError if the snapshot is gone or damaged."""
        objects = self.directory / "objects"
        return {name: objects / digest for name, digest in read_manifest(manifest).items()}

    def digests_now(self, workdir: str, names: Iterable[str]) -> Digests:
        """Return the digests of those files that are still there, and that this account can read."""
        digests = {}
        for name in names:
            with contextlib.suppress(
                FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError
            ):
                path = Path(workdir, name)
                known, _, digest = self._index.get(name, "").rpartition(" ")
                with path.open("rb") as file:  # Opening it makes an NFS client ask the server again.
                    is_known = known == signature(os.fstat(file.fileno()))
                    digests[name] = digest if is_known else digest_of(file.read(selection.FILE_BYTES_MAX + 1))
        return digests

    def object(self, digest: str) -> Path:
        return self.directory / "objects" / digest

    def mark_written(self, name: str, by: str) -> None:
        if not (folder := self.directory / "written").exists():
            folder.mkdir(parents=True, exist_ok=True)
            (folder / ".gitignore").write_text("*\n")
        self._mark(name, is_doubt=by == UNKNOWN).write_text(by)

    def refresh_marks(self) -> None:
        """An NFS client remembers that a name was missing, until its folder is opened."""
        with contextlib.suppress(OSError):
            for folder in (self.directory, self.directory / "written"):
                os.close(os.open(folder, os.O_RDONLY))

    def written_since(self, name: str, since_ns: int) -> str:
        """Return who has written the file since then, or nothing if no job has."""
        for mark in (self._mark(name, is_doubt=False), self._mark(name, is_doubt=True)):
            with contextlib.suppress(OSError):
                if mark.stat().st_mtime_ns >= since_ns:
                    return mark.read_text() or "a job"
        return ""

    def _mark(self, name: str, *, is_doubt: bool) -> Path:
        """A doubt has a file of its own, as it may come at the same moment as the writer's claim."""
        mark = self.directory / "written" / digest_of(os.fsencode(name))
        return mark.with_suffix(".doubt") if is_doubt else mark


def store_of(code: Code, workdir: str) -> Store:
    return Store.of(code.manifest) if code.manifest else Store(next(iter(own_folders(workdir)), own_cache()))


def stores_beside(code: Code, workdir: str) -> list[Store]:
    """Return the snapshot's store, and this account's in the working directory, made yet or not."""
    theirs = [Store.of(code.manifest).directory] if code.manifest else []
    return list(map(Store, dict.fromkeys([*theirs, _places_for(workdir)[0]])))


def own_store(workdir: str) -> Store:
    """Make the store in the working directory or, if that is not the user's to write in, in their cache."""
    directory, in_cache = _places_for(workdir)
    with contextlib.suppress(OSError):
        directory.mkdir(exist_ok=True)
    if not _is_own_folder(directory):
        directory = in_cache
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not (directory / "manifests").exists():
        (directory / ".gitignore").write_text("*\n")
        (directory / "objects").mkdir(exist_ok=True)
        (directory / "manifests").mkdir(exist_ok=True)
    return Store(directory)


def own_folders(workdir: str) -> list[Path]:
    return [each for each in _places_for(workdir) if _is_own_folder(each)]


def own_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "phalanx", "code")


def read_manifest(path: str) -> Digests:
    """Raises OSError or ValueError if it is gone or damaged."""
    if not path:
        return {}
    data = Path(path).read_bytes()
    if digest_of(data) != Path(path).stem:
        raise ValueError("it is damaged")
    digests: Digests = json.loads(data)["files"]
    return digests


def read_copy(copy: Path) -> bytes:
    if digest_of(data := copy.read_bytes()) != copy.name:
        raise ValueError("its copy is damaged")
    return data


def signature(status: os.stat_result) -> str:
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _is_own_folder(path: Path) -> bool:
    return os.path.isdir(path) and path.lstat().st_uid == os.getuid()


def _places_for(workdir: str) -> tuple[Path, Path]:
    return Path(workdir, f"{STORE_PREFIX}{os.getuid()}"), own_cache() / digest_of(os.fsencode(workdir))


def _readers(workdir: str, name: str) -> int:
    """Return a mode under which nobody can read a copy who could not read the file itself."""
    path = Path(workdir, name).resolve()
    status = path.stat()
    mode = status.st_mode & 0o044
    if status.st_gid != os.getegid() and not mode & stat.S_IROTH:
        mode = 0
    above_workdir = {Path(workdir).resolve(), *Path(workdir).resolve().parents}
    if any(not each.stat().st_mode & stat.S_IXOTH for each in set(path.parents) - above_workdir):
        mode = 0
    return 0o600 | mode
