"""The shell scripts and makefiles of a job that are covered before anyone edits them.

A shell reads on in the file that it has opened, so the command's own script is run from a copy, as sbatch's
is. And a script that replaces PYTHONPATH is shown in a version that keeps the adapters.
"""

import os
import re
from collections.abc import Collection, Set
from pathlib import Path

from phalanx_agent.supervisor.code.covers import Covers
from phalanx_agent.supervisor.code.pauses import listed
from phalanx_agent.supervisor.code.writers import Writers
from phalanx_common.code import selection
from phalanx_common.code.places import Places, is_makefile
from phalanx_common.code.store import Copies, read_copy
from phalanx_proto.protocol import Launch
from phalanx_slurm import pythonpath

_BEFORE_A_SCRIPT = re.compile(r"(.*/)?(ba|da|z)?sh|-[a-z]+")


class Scripts:
    def __init__(self, launch: Launch, places: Places, writers: Writers, covers: Covers) -> None:
        self.names = {selection.name_of(each, places) for each in places.scripts}
        self.unaltered: set[str] = set()  # These are covered by their own text.
        self._places, self._writers, self._covers = places, writers, covers
        self._has_adapters = launch.adapters
        words = (each for each in launch.command if not _BEFORE_A_SCRIPT.fullmatch(each))
        own = os.path.realpath(os.path.join(places.workdir, next(words, "").replace("\0", "")))
        self._own = selection.name_of(Path(own), places)

    def cover(self, kept: Copies, changed: Collection[str], *, hides_new_edits: bool) -> list[str]:
        """Returns remarks for the job's owner."""
        losing, names = [], self.names & kept.keys() - set(changed)
        for name in names:
            original = shown = b""
            try:
                shown = self.as_shown(name, original := read_copy(kept[name]))
                if shown != original or (hides_new_edits and self._is_read_on(name)):
                    self._covers.stand_in(name, shown)
                    self.unaltered.update([name] if shown == original else [])
            except (OSError, ValueError):
                shown = original
            replaces = pythonpath.is_replaced_by_makefile if is_makefile(name) else pythonpath.is_replaced_by
            if self._has_adapters and shown == original and replaces(original):
                losing.append(name)
        if not losing or "srun" in self._places.names:
            return []
        return [
            f"has no adapters in a Python that lacks Phalanx, as {listed(losing)} replaces PYTHONPATH; "
            "end its value with :$PYTHONPATH"
        ]

    def as_shown(self, name: str, content: bytes) -> bytes:
        may_mend = name in self.names and self._has_adapters and not self._places.effects.asks_git
        if not may_mend or self._may_be_rewritten(name):
            return content
        return pythonpath.mend_makefile(content) if is_makefile(name) else pythonpath.mend_script(content)

    def mark_rewritten(self, edited: Set[str]) -> None:
        """Later attempts leave a script uncovered if a Python has tried to write it."""
        for name in self.names - edited:
            if name in self._covers and self._writers.witness.declared.includes(name):
                self._writers.mark(name, self._writers.me)

    def _is_read_on(self, name: str) -> bool:
        """Only the command's own script is worth a cover, which cannot be replaced and is no lock."""
        effects = self._places.effects
        is_noticed = effects.asks_git or effects.handles_scripts or self._may_be_rewritten(name)
        return name == self._own and not is_noticed

    def _may_be_rewritten(self, name: str) -> bool:
        places, writers = self._places, self._writers
        replaces_any = places.effects.replaces_scripts or places.effects.unpacks or places.pulled
        return bool(replaces_any) or writers.is_generated(name) or writers.witness.declared.includes(name)
