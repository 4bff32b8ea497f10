"""The shell scripts and makefiles that a job's command leads to, which are covered before anyone edits them.

A shell reads on in the file that it has opened, so a cover that followed an edit would come too late. And a
script that replaces PYTHONPATH is shown in a version that keeps the adapters.
"""

from collections.abc import Set

from phalanx_agent.supervisor.code.covers import Covers
from phalanx_agent.supervisor.code.pauses import listed
from phalanx_agent.supervisor.code.writers import Writers
from phalanx_common.code import selection
from phalanx_common.code.places import Places, is_makefile
from phalanx_common.code.store import Copies, read_copy
from phalanx_slurm import pythonpath


class Scripts:
    def __init__(self, places: Places, writers: Writers, covers: Covers, *, has_adapters: bool) -> None:
        self.names = {selection.name_of(each, places) for each in places.scripts}
        self.unaltered: set[str] = set()  # These are covered by their own text.
        self._places, self._writers, self._covers, self._has_adapters = places, writers, covers, has_adapters

    def cover(self, unchanged: Copies, *, hides_new_edits: bool) -> list[str]:
        """Returns remarks for the job's owner."""
        losing = []
        for name, copy in unchanged.items():
            original = shown = b""
            try:
                shown = self.as_shown(name, original := read_copy(copy))
                is_read_on = hides_new_edits and not is_makefile(name)
                if shown != original or (is_read_on and not self._may_be_rewritten(name)):
                    self._covers.mount(name, shown)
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
            or self._places.asks_git
            or self._may_be_rewritten(name)
        ):
            return content
        return pythonpath.mend_makefile(content) if is_makefile(name) else pythonpath.mend_script(content)

    def mark_rewritten(self, edited: Set[str]) -> None:
        """Later attempts leave a script uncovered if a Python has tried to write it."""
        for name in self.names - edited:
            if name in self._covers and self._writers.witness.declared.includes(name):
                self._writers.mark(name, self._writers.me)

    def _may_be_rewritten(self, name: str) -> bool:
        writers = self._writers
        return (
            self._places.replaces_scripts
            or writers.is_generated(name)
            or writers.witness.declared.includes(name)
        )
