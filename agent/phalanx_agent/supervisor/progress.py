"""What the job says of itself: its reports (docs/job-protocol.md), or the steps in its output."""

import contextlib
import math
import re
import signal
from dataclasses import replace
from types import FrameType

from phalanx_agent.supervisor.records import Lines
from phalanx_proto.protocol import Progress

LINE_MAX = 4096
STEP_MAX = 2**62
SAVE_MAX_S = 86_400.0
PATTERN_TIME_MAX_S = 0.25


class Tracker:
    def __init__(self, launched_at: float, *, listening: bool) -> None:
        self.save_request = 0
        self._progress = Progress(listening=listening)
        self._launched_at = launched_at
        self._saved_at = launched_at
        self._lines = Lines(LINE_MAX)

    def progress(self, now: float) -> Progress:
        return replace(self._progress, checkpoint_age_s=now - self._saved_at)

    def read_reports(self, data: bytes, now: float) -> bool:
        """Says whether there was more in them than steps."""
        before = self._progress
        for line in self._lines.feed(data):
            verb, *words = line.decode(errors="replace").partition("path=")[0].split() or [""]
            fields = dict(word.partition("=")[::2] for word in words)
            with contextlib.suppress(ValueError):  # A garbled report is not worth a job.
                self._report(verb, _step(words[0]) if words and "=" not in words[0] else None, fields, now)
        return replace(self._progress, step=before.step) != before

    def stepped(self, step: int, now: float) -> None:
        progress = self._progress
        if progress.step is None:
            self._progress = replace(progress, step=step, startup_s=now - self._launched_at)
        elif step > progress.step:
            self._progress = replace(progress, step=step)

    def saved(self, step: int | None, now: float, request: int | None = None) -> None:
        progress, self._saved_at = self._progress, now
        answered = self.save_request if request is None else min(request, self.save_request)
        self._progress = replace(
            progress,
            saves=progress.saves + 1,
            checkpoint_step=None if step is None or step > STEP_MAX else step,  # A date in a name, say.
            answered_request=max(progress.answered_request, answered),
        )

    def _report(self, verb: str, step: int | None, fields: dict[str, str], now: float) -> None:
        match verb.lower():
            case "step" if step is not None:
                self.stepped(step, now)
            case "saved":
                self.saved(step, now, int(fields["request"]) if "request" in fields else None)
            case "unblocked" if math.isfinite(blocked_s := float(fields.get("blocked_s", "nan"))):
                self._progress = replace(self._progress, save_s=min(max(0.0, blocked_s), SAVE_MAX_S))
            case "resumed" if step is not None:
                self._progress = replace(self._progress, resumed_step=step)
            case "listening":
                self._progress = replace(self._progress, listening=True)
            case "finished":
                self._progress = replace(self._progress, finished=True)


class StepPattern:
    """Reads steps from the output of one rank. Raises TimeoutError if the user's pattern runs away."""

    def __init__(self, pattern: str) -> None:
        self._pattern = re.compile(pattern)
        self._lines = Lines(LINE_MAX)

    def last_step(self, data: bytes) -> int | None:
        lines = self._lines.feed(data.replace(b"\r", b"\n"))  # Progress bars end their lines that way.
        signal.signal(signal.SIGVTALRM, _time_out)
        signal.setitimer(signal.ITIMER_VIRTUAL, PATTERN_TIME_MAX_S)
        try:
            for line in reversed(lines):
                if match := self._pattern.search(line[-LINE_MAX:].decode(errors="replace")):
                    with contextlib.suppress(ValueError):
                        return _step((match[1] or "").replace(",", ""))
            return None
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _step(text: str) -> int:
    if not 0 <= (step := int(text)) <= STEP_MAX:
        raise ValueError(step)
    return step


def _time_out(_number: int, _frame: FrameType | None) -> None:
    raise TimeoutError
