"""The copies that a job sees in the place of its owner's files.

The storage worker makes them, as the job's account. Ranks mount those that are there when they start. Any
other is mounted by the preparer.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from phalanx.job import fence, files
from phalanx_agent.supervisor.mounts import Overlay
from phalanx_agent.supervisor.privileged import Cover, Preparer, Uncover
from phalanx_common.code import selection
from phalanx_common.code.store import digest_of
from phalanx_common.images import Mount
from phalanx_proto.protocol import Launch


class Covers:
    def __init__(self, launch: Launch, preparer: Preparer) -> None:
        self._launch, self._preparer = launch, preparer
        self._copies: dict[str, Path] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._copies

    def __iter__(self) -> Iterator[str]:
        return iter(self._copies)

    @property
    def overlays(self) -> list[Overlay]:
        return [each for name, copy in self._copies.items() for each in self._in_every_view(name, copy)]

    def changed_ns(self, name: str) -> int | None:
        """Return when the cover last changed. A process that sees this time sees the cover."""
        with contextlib.suppress(KeyError, OSError):
            return self._copies[name].stat().st_ctime_ns
        return None

    def add(self, name: str, content: bytes) -> None:
        """Cover a file for the ranks that have yet to start. Raises OSError."""
        self._copies[name] = self._copy(name, content)

    def mount(self, name: str, content: bytes) -> None:
        """Cover a file at once, or again if an editor has replaced it. Raises OSError."""
        self._mount(name, self._copy(name, content))

    def stand_in(self, name: str, content: bytes) -> None:
        """Cover a file that nobody has edited, with one that looks the same to make. Raises OSError."""
        if not self._preparer.is_there:
            raise OSError(0, "the job has no mounts of its own")
        real, copy = Path(self._launch.workdir, name), self._copy(name, content)
        if os.access(real, os.X_OK) and not os.access(copy, os.X_OK):
            raise PermissionError(0, "the checkpoint directory allows no programs")
        os.utime(copy, ns=(0, real.stat().st_mtime_ns))
        self._mount(name, copy)

    def unmount(self, name: str) -> bool:
        """Say whether the cover is gone. One that the job has written to stays."""
        with contextlib.suppress(OSError):
            if not self._is_written(name):
                for each in self._in_every_view(name, self._copies[name]):
                    self._preparer.ask(Uncover(each))
                del self._copies[name]
        return name not in self._copies

    def written(self) -> list[str]:
        """Return the files to whose covers the job has written."""
        return [name for name in self._copies if self._is_written(name)]

    def hand_over(self, name: str, suffix: str) -> None:
        """Copy a cover to the real folder. Raises OSError."""
        real = Path(self._launch.workdir, name)
        (target := Path(f"{real}{suffix}")).touch(real.stat().st_mode & 0o666)
        shutil.copyfile(self._copies[name], target)

    def outdate_builds(self) -> None:
        """What the job has built from a cover must not pass for a build of the edit."""
        for name in self._copies:
            with contextlib.suppress(OSError):
                if name.endswith(selection.COMPILED):
                    os.utime(Path(self._launch.workdir, name))

    def _mount(self, name: str, copy: Path) -> None:
        for each in self._in_every_view(name, copy):
            self._preparer.ask(Cover(each))
        self._copies[name] = copy

    def _copy(self, name: str, content: bytes) -> Path:
        """The copy is the job's own and lasts between attempts, in case the job writes to it.

        All the job's nodes make it at once. The first one's stays, as that node may have mounted it.
        """
        folder = Path(self._launch.checkpoint_dir, fence.PRIVATE, "covers", _digest(name, content))
        if not (copy := folder / "copy").exists():
            folder.parent.mkdir(mode=0o700, exist_ok=True)
            draft = folder.with_name(files.unique_name("draft")) / copy.name
            draft.parent.mkdir()
            draft.write_bytes(content)
            draft.chmod(0o600 | Path(self._launch.workdir, name).stat().st_mode & 0o777)
            # Python tells cached bytecode by the source's time, which must differ from the edited file's.
            os.utime(draft, (0, 10**9 + int(folder.name[:6], 16)))
            if not files.publish(draft.parent, folder):
                files.delete(draft.parent)
        if name.endswith(selection.COMPILED):
            os.utime(copy)  # Or make would keep what it has built from another version.
        return copy

    def _is_written(self, name: str) -> bool:
        with contextlib.suppress(OSError), self._copies[name].open("rb") as copy:
            return _digest(name, copy.read(selection.FILE_BYTES_MAX + 1)) != self._copies[name].parent.name
        return False

    def _in_every_view(self, name: str, copy: Path) -> list[Overlay]:
        """A container may see a file in several places, and has only some of the host's folders."""
        launch, path = self._launch, Path(self._launch.workdir, name)
        targets = [str(path)]
        if launch.container:
            is_seen = any(map(path.is_relative_to, (launch.workdir, os.path.expanduser("~"))))
            targets = targets if is_seen else []
            targets += filter(None, (Mount.of(each).inside(str(path)) for each in launch.container.mounts))
        return [Overlay(os.fsencode(copy), os.fsencode(each)) for each in targets]


def _digest(name: str, content: bytes) -> str:
    return digest_of(os.fsencode(name) + b"\0" + content)
