"""The shell scripts and makefiles that a job's command leads to, which are covered before anyone edits them.

A shell reads on in the file that it has opened, so a cover that followed an edit would come too late. And a
script that replaces PYTHONPATH is shown in a version that keeps the adapters.
"""

import contextlib
import os
import re
from collections.abc import Collection, Set

from phalanx_agent.supervisor.code.covers import Covers
from phalanx_agent.supervisor.code.pauses import listed
from phalanx_agent.supervisor.code.writers import Writers
from phalanx_common.code import selection
from phalanx_common.code.places import Places, is_makefile
from phalanx_common.code.store import Copies, read_copy
from phalanx_proto.protocol import Launch
from phalanx_slurm import pythonpath

_NAMES_A_SCRIPT = re.compile(rb"""\.(?:sh|bash|sbatch|slurm)["']""")


class Scripts:
    def __init__(self, launch: Launch, places: Places, writers: Writers, covers: Covers) -> None:
        self.names = {selection.name_of(each, places) for each in places.scripts}
        self.unaltered: set[str] = set()  # These are covered by their own text.
        self._places, self._writers, self._covers, self._has_adapters = (
            places,
            writers,
            covers,
            launch.adapters,
        )
        first_words = set(map(os.path.basename, launch.command[:3]))
        self._first = {name for name in self.names if os.path.basename(name) in first_words}

    def cover(self, kept: Copies, changed: Collection[str], *, hides_new_edits: bool) -> list[str]:
        """Returns remarks for the job's owner."""
        losing, names = [], self.names & kept.keys() - set(changed)
        read_on = self._safe_to_cover(names, kept) if hides_new_edits else set()
        for name in names:
            original = shown = b""
            try:
                shown = self.as_shown(name, original := read_copy(kept[name]))
                if shown != original or name in read_on:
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
        if (
            name not in self.names
            or not self._has_adapters
            or self._places.effects.asks_git
            or self._may_be_rewritten(name)
        ):
            return content
        return pythonpath.mend_makefile(content) if is_makefile(name) else pythonpath.mend_script(content)

    def mark_rewritten(self, edited: Set[str]) -> None:
        """Later attempts leave a script uncovered if a Python has tried to write it."""
        for name in self.names - edited:
            if name in self._covers and self._writers.witness.declared.includes(name):
                self._writers.mark(name, self._writers.me)

    def _safe_to_cover(self, names: set[str], kept: Copies) -> set[str]:
        """A cover cannot be replaced, and is another file to a lock. No Python can write the first script."""
        if self._places.effects.asks_git or self._places.effects.handles_scripts:
            return set()
        safe = {name for name in names if not (is_makefile(name) or self._may_be_rewritten(name))}
        sources = (read_copy(copy) for name, copy in kept.items() if name.endswith(".py"))
        with contextlib.suppress(OSError, ValueError):
            if safe <= self._first or not any(map(_NAMES_A_SCRIPT.search, sources)):
                return safe
        return safe & self._first

    def _may_be_rewritten(self, name: str) -> bool:
        places, writers = self._places, self._writers
        replaces_any = places.effects.replaces_scripts or places.effects.unpacks or places.pulled
        return bool(replaces_any) or writers.is_generated(name) or writers.witness.declared.includes(name)
