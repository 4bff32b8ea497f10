"""Covering what is edited while an attempt runs, so that it goes on seeing what a new attempt would."""

import time
from collections.abc import Collection

from phalanx_agent.supervisor.code import pauses
from phalanx_agent.supervisor.code.pauses import listed
from phalanx_agent.supervisor.code.submitted import SubmittedCode

# A change counts as an edit once no job has claimed it for so long. The first is for files that jobs or nodes
# are likely to share.
MARK_WAIT_S, SHORT_MARK_WAIT_S = 2.0, 0.5


class NewEdits:
    def __init__(self, code: SubmittedCode, *, has_other_nodes: bool) -> None:
        self._code, self._writers, self._covers = code, code.writers, code.covers
        self._has_other_nodes = has_other_nodes
        self._in_doubt: dict[str, float] = {}  # Each is taken for an edit at this time.
        self._exposed: dict[str, str] = {}  # These could not be covered, for this reason.
        self._review_at = 0.0

    def follow(self, needed: Collection[str]) -> set[str]:
        """Cover what has been edited meanwhile. Returns those of the `needed` files that must wait for that.

        Raises StopError if one of them cannot be covered.
        """
        writers, now = self._writers, time.monotonic()
        changed = writers.look_at(needed) + writers.look(wants_edits=self._code.hides_new_edits)
        if not self._code.hides_new_edits:
            return set()
        is_review_due = self._code.edited and now >= self._review_at
        for name in changed:
            if not writers.is_gone(name):
                self._in_doubt.setdefault(name, now + self._doubt_s(name))
        if self._in_doubt or is_review_due:
            writers.refresh()
        claimed = set(filter(writers.is_claimed, self._in_doubt.keys() & needed))
        due = [name for name, at in self._in_doubt.items() if at <= now or name in claimed]
        for name in due:
            del self._in_doubt[name]
        if covered := set(filter(self._cover_if_edited, self._code.edits_among(due))) - self._code.edited:
            self._code.edited |= covered
            self._code.remarks.append(f"went back to the submitted {listed(covered)} when it was edited")
        if is_review_due or due:
            self._review_at = now + max(MARK_WAIT_S, writers.pause_s)
            self._uncover_outputs()
        if exposed := self._exposed.keys() & needed:
            raise pauses.as_it_would_read_an_edit(exposed, self._exposed[min(exposed)], self._code.job_id)
        self._code.ask_who_wrote(set(needed) - self._in_doubt.keys())
        return self._in_doubt.keys() & needed

    def _doubt_s(self, name: str) -> float:
        if name in self._covers:
            return 0.0  # An editor's rename has taken the cover off.
        if self._has_other_nodes or name.endswith(".json") or self._writers.is_generated(name):
            return MARK_WAIT_S + max(self._writers.pause_s, self._writers.idle_pause_s)
        return SHORT_MARK_WAIT_S

    def _cover_if_edited(self, name: str) -> bool:
        if name.endswith(".json") and self._writers.is_generated(name) and name not in self._covers:
            return False  # It is where jobs keep their state, and a late mark must not cost them a write.
        try:
            is_edited = bool(self._code.differing([name]))
        except OSError:
            return False
        try:
            if is_edited or name in self._covers:
                self._covers.mount(name, self._code.content(name))
        except (OSError, ValueError) as error:
            if name not in self._exposed and name not in self._covers:
                self._code.remarks.append(f"could not cover {name} when it was edited")
            self._exposed[name] = str(getattr(error, "strerror", error))
            return False
        self._exposed.pop(name, None)
        return is_edited

    def _uncover_outputs(self) -> None:
        code = self._code
        written = list(filter(self._writers.is_claimed, self._covers))
        outputs = set(filter(self._covers.unmount, written)) & code.edited
        if outputs:
            code.edited -= outputs
            code.remarks.append(f"no longer runs {listed(outputs)} as submitted, since a job has written it")
