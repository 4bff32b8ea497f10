"""What the job says of itself: its steps and its saves, as docs/job-protocol.md has them."""

import contextlib
import math
from dataclasses import replace

from phalanx_agent.supervisor.lines import Lines
from phalanx_agent.supervisor.pace import RANK_MAX, SOURCES_MAX, Layout, Pacer, Source
from phalanx_proto.protocol import Progress
from phalanx_proto.records import changed

LINE_MAX = 4096
STEP_MAX = 2**62
SECONDS_MAX = 86_400.0
GROWTH_BYTES_MIN = 1 << 18  # Less than this, in a second, is no sign of a save unless one has been asked for.
FIRST_STEPS = 3  # So many reports show where a script began, and how often it reports.
WARNINGS_MAX, WARNING_CHARS_MAX = 5, 500
JUMP = 4  # A first report that is this many strides behind the second was only a progress bar's zero.
WRITTEN_LATELY_S = 5.0
HANDOVER_S = 2.0  # By then the scheduler knows of a save in the background, and follows it across the nodes.


class Tracker:
    def __init__(self, launched_at: float, layout: Layout, *, listening: bool) -> None:
        self.save_request = 0
        self.signs_of_life = 0
        self.advances = 0  # How often its step has gone up.
        self.advances_at_save = 0
        self.asked_at: float | None = None  # When it was signalled to save, until it has.
        self.written_at = -math.inf
        self.pacer = Pacer(layout)
        self.warnings: list[str] = []
        self._adapted: set[str] = set()  # These processes train under an adapter.
        self._parked: set[str] = set()  # These have saved for a stop, and wait to be killed.
        self._reads_notices = False  # The script itself hears of a stop, and may exit for it.
        self._bars: dict[
            Source, tuple[int, int]
        ] = {}  # Each has its steps in earlier epochs and in this one.
        self._first_steps: list[int] = []
        self._announced_at = -math.inf  # When it last spoke of a save that is not known to be complete.
        self._save_began_at: float | None = None
        self._step: int | None = None  # Apart from the rest, which is too slow to copy at every step.
        self._progress = Progress(listening=listening)
        self._saves = _Saves()
        self._snapshot: tuple[int | None, float] = None, 0.0  # Like a step, it is not reported at once.
        self._launched_at = launched_at
        self._saved_at = self._stepped_at = launched_at
        self._lines = Lines(LINE_MAX)

    @property
    def has_spoken(self) -> bool:
        return self._step is not None or self._progress.listening

    @property
    def is_parked(self) -> bool:
        return bool(self._parked) and self._adapted <= self._parked

    @property
    def ends_only_when_done(self) -> bool:
        return bool(self._progress.adapter) and not self._reads_notices

    @property
    def step(self) -> int | None:
        return self._step

    @property
    def reported(self) -> Progress:
        """The part of its progress that changes seldom."""
        return self._progress

    def progress(self, now: float, *, is_final: bool = False) -> Progress:
        first_step, stride = self._beginning(is_final=is_final)
        return changed(
            self._progress,
            step=self._step,
            checkpoint_age_s=now - self._saved_at,
            signs_of_life=self.signs_of_life,
            saving=self._saves.blocking,
            pace=self.pacer.pace(),
            age_s=now - self._launched_at,
            last_step_s=None if self._step is None else self._stepped_at - self._launched_at,
            saving_s=now - self._saves.training_clock(now),
            first_step=first_step,
            step_stride=stride,
            steps_wrap=self.pacer.has_wrapped,
            snapshot_step=self._snapshot[0],
            snapshot_s=self._snapshot[1],
        )

    def is_saving(self, now: float) -> bool:
        """Whether it says so, or is seen to write to its checkpoint directory."""
        is_announced = self._saves.blocking or now < self._announced_at + HANDOVER_S
        return is_announced or now < self.written_at + WRITTEN_LATELY_S

    def is_stepping(self, now: float) -> bool:
        """Whether its steps are coming at their usual pace, as they do not in an evaluation or at its end."""
        return now - self._stepped_at <= max(2 * self.pacer.latest_step_s, 1.0)

    def offered(self, step: int | None) -> None:
        self._progress = replace(self._progress, offered_step=step if (step or 0) <= STEP_MAX else None)

    def written(self, size_bytes: int, now: float, *, is_stopping: bool) -> None:
        if size_bytes >= GROWTH_BYTES_MIN:
            self.signs_of_life += 1
        if size_bytes >= GROWTH_BYTES_MIN or is_stopping or self.asked_at is not None:
            self.written_at = now

    def _beginning(self, *, is_final: bool) -> tuple[int | None, int | None]:
        match self._first_steps:
            case [first, second, third]:
                is_jump = first == 0 and second > JUMP * (third - second)
                return (second, third - second) if is_jump else (first, max(second - first, third - second))
            case [first, second] if is_final and first:
                return first, second - first
            case [1] | [0, 1] | [1, _]:
                return self._first_steps[0], 1
        return None, None

    def read_reports(self, data: bytes, now: float) -> bool:
        """Says whether there was more in them than steps."""
        before, was_saving, warnings = self._progress, self._saves.blocking, len(self.warnings)
        for line in self._lines.feed(data):
            if line.startswith((b"warning ", b"cold ", b"snapshots ", b"silent ")):
                self._hear_text(*line.decode(errors="replace").split(" ", 1))
                continue
            verb, *words = line.decode(errors="replace").partition("path=")[0].split() or [""]
            fields = dict(word.partition("=")[::2] for word in words)
            with contextlib.suppress(ValueError):  # A garbled report is not worth a job.
                if verb == "adapter" and words:
                    self._adapt(words[0], fields)
                else:
                    step = parse_step(words[0]) if words and "=" not in words[0] else None
                    self._report(verb, step, fields, now)
        return (
            self._saves.blocking != was_saving
            or len(self.warnings) > warnings
            or (self._progress is not before and self._progress != before)
        )

    def _hear_text(self, verb: str, text: str) -> None:
        progress, text = self._progress, text[:WARNING_CHARS_MAX]
        if verb == "warning":
            self._warn(text)
        elif verb == "snapshots":
            self._progress = replace(progress, snapshot_note=text)
        elif verb == "silent":
            self._progress = replace(progress, silent_peer=text, silences=min(progress.silences + 1, 2**30))
        elif not progress.start.startswith("cold"):
            self._progress = replace(progress, start=f"cold: {text}")

    def _warn(self, text: str) -> None:
        if text[:WARNING_CHARS_MAX] not in self.warnings and len(self.warnings) < WARNINGS_MAX:
            self.warnings.append(text[:WARNING_CHARS_MAX])

    def _adapt(self, name: str, fields: dict[str, str]) -> None:
        if len(self._adapted) < SOURCES_MAX:
            self._adapted.add(fields.get("pid", ""))
        self._progress = replace(
            self._progress, adapter=name[:32], listening=True, needs_same_size="same_size" in fields
        )

    def _over_epochs(self, source: Source, shown: int) -> int:
        """A progress bar starts again with each epoch, and the job's steps go on."""
        earlier, last = self._bars.get(source, (0, 0))
        if 2 * shown < last:
            earlier += last
        self._bars[source] = earlier, shown
        return min(earlier + shown, STEP_MAX)

    def stepped(self, source: Source, step: int, now: float) -> None:
        if source.printed and self._progress.adapter:  # The adapter's count is the true one.
            return
        shown, step = step, self._over_epochs(source, step) if source.printed else step
        if self._step is None:
            self._progress = replace(self._progress, startup_s=now - self._launched_at)
        if self._step is None or step > self._step:
            self.advances += 1
            if len(self._first_steps) < FIRST_STEPS:
                self._first_steps.append(step)
        self._step, self._stepped_at = max(step, self._step or 0), now
        self.signs_of_life += 1
        self._saves.stepped(source, step, now)
        starting = step in (0, self._progress.resumed_step)
        self.pacer.stepped(source, shown, self._saves.training_clock(now), starting=starting)

    def saved(self, step: int | None, now: float, request: int | None = None) -> None:
        progress, self._saved_at = self._progress, now
        # A save that a signal's handler makes has read no notice, but it answers the request all the same.
        follows_signal = self.asked_at is not None and (self._save_began_at or 0) >= self.asked_at
        if request is None or (follows_signal and step == progress.saving_step):
            request = self.save_request
        answered = min(request, self.save_request)
        self.signs_of_life += 1
        self._saves.end(Source(), now)  # A script that names no ranks need not send `unblocked` as well.
        began_at = self._save_began_at if self.asked_at is None else self.asked_at
        self.asked_at = self._save_began_at = None
        self.advances_at_save = self.advances
        self._announced_at = self.written_at = -math.inf
        self._progress = replace(
            progress,
            saves=progress.saves + 1,
            save_took_s=progress.save_took_s if began_at is None else now - began_at,
            checkpoint_step=None if step is None or step > STEP_MAX else step,  # A date in a name, say.
            answered_request=max(progress.answered_request, answered),
        )

    def _report(self, verb: str, step: int | None, fields: dict[str, str], now: float) -> None:
        source = Source(_rank(fields.get("rank")))
        match verb.lower():
            case "step" if step is not None:
                self.stepped(source, step, now)
                self.pacer.spent(source, _seconds(fields.get("compute_s")), _seconds(fields.get("input_s")))
            case "saving":
                self.signs_of_life += 1
                if not self._saves.blocking:
                    self._save_began_at = now
                self._saves.begin(source, max(step or 0, self._step or 0), now)
                self._progress = replace(self._progress, saving_step=step)
            case "saved":
                self.saved(step, now, int(fields["request"]) if "request" in fields else None)
            case "unblocked":
                self.signs_of_life += 1
                self._saves.end(source, now)
                if self._save_began_at is not None:
                    self._announced_at = now
                if math.isfinite(blocked_s := float(fields.get("blocked_s", "nan"))):
                    self._progress = replace(self._progress, save_s=min(max(0.0, blocked_s), SECONDS_MAX))
            # Later runs count on from there.
            case "resumed" if step is not None and not self._progress.adapter:
                self._progress = replace(
                    self._progress, resumed_step=step, resumed_from_memory="memory" in fields
                )
            case "keeper":
                self._progress = replace(self._progress, wants_keeper=True)
            case "imported":
                self._progress = replace(self._progress, wants_warmth=True)
            case "warm":
                self._progress = replace(self._progress, start=self._progress.start or "warm")
            case "snapshot" if step is not None:
                self._snapshot = (
                    step,
                    max(0.0, now - self._launched_at - (_seconds(fields.get("age_s")) or 0.0)),
                )
                self._progress = replace(self._progress, has_partner="partner" in fields)
            case "copied":
                self._saves.count_pause(min(_seconds(fields.get("blocked_s")) or 0.0, now - self._stepped_at))
            case "left":
                self._adapted.discard(fields.get("pid", ""))
            case "parked" if len(self._parked) < SOURCES_MAX:
                self._parked.add(fields.get("pid", ""))
            case "unfinished":
                self._reads_notices = True
            case "listening":
                self._reads_notices = True
                self._progress = replace(self._progress, listening=True)
            case "finished":
                self._progress = replace(self._progress, finished=True)


class _Saves:
    """Which ranks are blocked by a save, and a clock that stands while any is."""

    def __init__(self) -> None:
        self._steps: dict[Source, int] = {}
        self._blocked_at = 0.0
        self._blocked_s = 0.0

    @property
    def blocking(self) -> bool:
        return bool(self._steps)

    def training_clock(self, now: float) -> float:
        return (self._blocked_at if self._steps else now) - self._blocked_s

    def count_pause(self, seconds: float) -> None:
        self._blocked_s += 0.0 if self._steps else seconds

    def begin(self, source: Source, step: int, now: float) -> None:
        if not self._steps:
            self._blocked_at = now
        if len(self._steps) < SOURCES_MAX:
            self._steps[source] = step

    def end(self, source: Source, now: float) -> None:
        if self._steps.pop(source, None) is not None and not self._steps:
            self._blocked_s += now - self._blocked_at

    def stepped(self, source: Source, step: int, now: float) -> None:
        """An `unblocked` can be lost. Another rank may be one step ahead of a save, but not two."""
        for saver in [each for each, at_step in self._steps.items() if each == source or step > at_step + 1]:
            self.end(saver, now)


def parse_step(text: str) -> int:
    if not 0 <= (step := int(text)) <= STEP_MAX:
        raise ValueError(step)
    return step


def _rank(text: str | None) -> int | None:
    try:
        return rank if text and 0 <= (rank := int(text)) <= RANK_MAX else None
    except ValueError:
        return None


def _seconds(text: str | None) -> float | None:
    try:
        return seconds if text and 0 <= (seconds := float(text)) <= SECONDS_MAX else None
    except ValueError:
        return None
