"""This module records a replay, and computes its figures.

Lost time is what the jobs really lost, and not what the scheduler's ledger says.
"""

import bisect
import itertools
import math
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from phalanx_proto.protocol import Cause
from phalanx_scheduler.core.cluster import Reply
from phalanx_scheduler.core.outcome import Refusal
from phalanx_scheduler.model import causes
from phalanx_scheduler.model.attempts import Attempt
from phalanx_scheduler.model.causes import Trait, is_failure
from phalanx_scheduler.model.jobs import EXIT_TIME_LIMIT, Job, JobState
from phalanx_scheduler.model.ledger import HOUR_S
from phalanx_scheduler.simulator.clock import EPOCH
from phalanx_scheduler.simulator.policies import Policy
from phalanx_scheduler.simulator.results import LOSSES, Moment, Result, SizeClass, Spread
from phalanx_scheduler.simulator.submitting import ReplayedJob
from phalanx_scheduler.simulator.training import Training

REFUSALS_TOLD = 5


class Stretches:
    """This packs stretches of time, each with a number of accelerators, as there may be millions."""

    def __init__(self) -> None:
        self.starts, self.ends, self.gpus = array("d"), array("d"), array("l")

    def add(self, start: float, end: float, gpus: int) -> None:
        self.starts.append(start - EPOCH)
        self.ends.append(end - EPOCH)
        self.gpus.append(gpus)

    def __iter__(self) -> Iterator[tuple[float, float, int]]:
        return zip(self.starts, self.ends, self.gpus, strict=True)


class Recorder:
    def __init__(self, gpus: int) -> None:
        self.gpus = gpus
        self.lives, self.held, self.down = Stretches(), Stretches(), Stretches()
        # These are in the order of `lives`.
        self.waits_s, self.first_waits_s = array("d"), array("d")
        self.users: list[str] = []
        self.finished = 0
        self.unfinished = Counter[str]()
        self.lost_gpu_s = dict.fromkeys(LOSSES, 0.0)
        self.useful_gpu_s = 0.0
        self.stops = Counter[str]()
        self.energy_kwh = 0.0
        self.cost: float | None = None
        self.last_at = EPOCH
        self._spares: dict[int, tuple[float, int]] = {}  # Since that time, a job has so many spare GPUs.

    def refused(self, reply: Reply) -> None:
        assert isinstance(reply, Refusal)
        reason = f"refused, as {reply.message.removesuffix('; ask for less')}"
        is_told = reason in self.unfinished or len(self.unfinished) < REFUSALS_TOLD
        self.unfinished[reason if is_told else "refused for other reasons"] += 1

    def attempt_ended(self, replayed: ReplayedJob, attempt: Attempt, training: Training | None) -> None:
        assert attempt.ended_at is not None
        held_s, gpus, lost = attempt.ended_at - attempt.placed_at, replayed.gpus, self.lost_gpu_s
        self.held.add(attempt.placed_at, attempt.ended_at, gpus)
        self.energy_kwh += attempt.kilowatts * gpus * held_s / HOUR_S
        if attempt.price_per_hour is not None:
            self.cost = (self.cost or 0.0) + attempt.price_per_hour * gpus * held_s / HOUR_S
        self.last_at = attempt.ended_at
        replayed.held_s += held_s
        replayed.first_placed_at = replayed.first_placed_at or attempt.placed_at

        # A trace does not say what became of the work of a job that ran out of time, so it counts as kept.
        cut_by = None if causes.has(attempt.cause, Trait.RAN_ITS_COURSE) else _loss_for(attempt.cause)
        if training is None:
            lost[cut_by or "preemption"] += gpus * held_s
        else:
            if cut_by and training.saved < replayed.saved:
                self.snapshot_lost(replayed)
            kept = (training.saved if cut_by else training.done) - replayed.saved
            starting_s = min(training.ready_at, training.at) - attempt.placed_at
            saving_s = min(training.saving_s, training.saving_before_stop_s) + training.snapshots_s
            self.useful_gpu_s += gpus * kept
            lost["placement"] += gpus * max(0.0, kept * (training.slowdown - 1))
            lost["saves"] += gpus * saving_s
            lost[replayed.restarts_for] += gpus * starting_s
            rest_s = held_s - kept * training.slowdown - saving_s - starting_s
            lost[cut_by or "saves"] += gpus * max(0.0, rest_s)
            replayed.saved = training.saved
        if cut_by:
            replayed.restarts_for = cut_by
            self.stops[cut_by] += 1

    def snapshot_lost(self, replayed: ReplayedJob) -> None:
        """Count as lost the work that was kept only in a snapshot, which is gone."""
        gpu_s = replayed.gpus * (replayed.saved - replayed.on_disk)
        self.useful_gpu_s -= gpu_s
        self.lost_gpu_s["faults"] += gpu_s
        replayed.saved = replayed.on_disk

    def count_spares(self, job: Job, now: float) -> None:
        """Count the spares that the job has held since it last changed."""
        since, gpus = self._spares.pop(job.id, (now, 0))
        self.lost_gpu_s["spares"] += gpus * (now - since)
        if job.status.spares and job.status.ended_at is None:
            self._spares[job.id] = now, len(job.status.spares) * job.shape.gpus_per_node

    def job_ended(self, replayed: ReplayedJob, job: Job) -> None:
        submitted_at, status = job.submission.at, job.status
        assert status.ended_at is not None
        self.lives.add(submitted_at, status.ended_at, replayed.gpus)
        self.waits_s.append(max(0.0, status.ended_at - submitted_at - replayed.held_s))
        self.first_waits_s.append((replayed.first_placed_at or status.ended_at) - submitted_at)
        self.users.append(replayed.traced.user)
        if status.state is JobState.SUCCEEDED:
            self.finished += 1
        elif status.exit_code == EXIT_TIME_LIMIT:
            self.unfinished["reached their time limit"] += 1
        else:
            self.unfinished["failed too often before a checkpoint"] += 1


def _loss_for(cause: Cause | None) -> str:
    if cause is Cause.MOVED:
        return "moves"
    return "faults" if is_failure(cause) else "preemption"


MOMENTS = 240
SIZES = (0, 1, 4, 8, 32, 128, 1024, 8192)  # Each size class has up to this many accelerators.


def measure(policy: Policy, recorder: Recorder) -> Result:
    span_s = recorder.last_at - EPOCH
    lives_s = [end - start for start, end, _ in recorder.lives]
    held_gpu_s = math.fsum((end - start) * gpus for start, end, gpus in recorder.held)
    held_gpu_s += recorder.lost_gpu_s["spares"]
    waits_s = sorted(recorder.waits_s)
    return Result(
        name=policy.name,
        policy=policy.kind,
        jobs=len(lives_s),
        finished=recorder.finished,
        unfinished=dict(recorder.unfinished),
        span_s=round(span_s, 3),
        wait=_spread(waits_s),
        first_wait=_spread(recorder.first_waits_s),
        completion=_spread(lives_s),
        by_size=_by_size(recorder, lives_s),
        utilisation=_share(held_gpu_s, recorder.gpus * span_s),
        goodput=_share(recorder.useful_gpu_s, held_gpu_s),
        gpu_hours=_hours(held_gpu_s),
        useful_gpu_hours=_hours(recorder.useful_gpu_s),
        lost_gpu_hours={cause: _hours(gpu_s) for cause, gpu_s in recorder.lost_gpu_s.items()},
        node_faults=sum(start <= span_s for start in recorder.down.starts),
        interruptions=recorder.stops["faults"],
        preemptions=recorder.stops["preemption"],
        fairness=_fairness(recorder, lives_s),
        fairness_among="users" if any(recorder.users) else "jobs",
        cost=None if recorder.cost is None else round(recorder.cost, 2),
        energy_kwh=round(recorder.energy_kwh, 3),
        wait_percentiles_s=[_percentile(waits_s, percent) for percent in range(101)],
        timeline=_timeline(recorder, span_s),
        moves=recorder.stops["moves"],
    )


def _spread(seconds: Iterable[float]) -> Spread:
    ordered = sorted(seconds)
    mean_s = math.fsum(ordered) / (len(ordered) or 1)
    return Spread(round(mean_s, 3), _percentile(ordered, 50), _percentile(ordered, 99))


def _percentile(ordered: Sequence[float], percent: int) -> float:
    """Return a percentile, by nearest rank."""
    return round(ordered[max(0, math.ceil(len(ordered) * percent / 100) - 1)], 3) if ordered else 0.0


def _by_size(recorder: Recorder, lives_s: list[float]) -> list[SizeClass]:
    classes: dict[int, list[int]] = {}
    for index, gpus in enumerate(recorder.lives.gpus):
        classes.setdefault(bisect.bisect_left(SIZES, gpus), []).append(index)
    found = []
    for _, jobs in sorted(classes.items()):
        sizes = {recorder.lives.gpus[each] for each in jobs}
        label = f"{min(sizes)}-{max(sizes)}" if len(sizes) > 1 else str(min(sizes))
        waits, lives = (
            _spread(recorder.waits_s[each] for each in jobs),
            _spread(lives_s[each] for each in jobs),
        )
        found.append(SizeClass(label, len(jobs), waits, lives))
    return found


def _fairness(recorder: Recorder, lives_s: list[float]) -> float:
    """Return Jain's index of the share of time for which each user's jobs, or else each job, held nodes."""
    waits, lives = list(recorder.waits_s), lives_s
    if any(recorder.users):
        sums: dict[str, tuple[float, float]] = {}
        for user, wait_s, life_s in zip(recorder.users, waits, lives, strict=True):
            before = sums.get(user, (0.0, 0.0))
            sums[user] = before[0] + wait_s, before[1] + life_s
        waits, lives = [each[0] for each in sums.values()], [each[1] for each in sums.values()]
    served = [1 - wait_s / life_s if life_s else 1.0 for wait_s, life_s in zip(waits, lives, strict=True)]
    squares = math.fsum(each * each for each in served)
    return round(math.fsum(served) ** 2 / (len(served) * squares), 6) if squares else 1.0


def _timeline(recorder: Recorder, span_s: float) -> list[Moment]:
    if span_s <= 0:
        return []
    held, alive, down = (_means(each, span_s) for each in (recorder.held, recorder.lives, recorder.down))
    return [
        Moment(round(n * span_s / MOMENTS, 3), _tidy(held[n]), _tidy(alive[n] - held[n]), _tidy(down[n]))
        for n in range(MOMENTS)
    ]


def _means(stretches: Stretches, span_s: float) -> list[float]:
    """Return the mean accelerators in each moment.

    Each end of a stretch changes its own moment in part, and all later ones in whole.
    """
    in_part, from_here = [0.0] * (MOMENTS + 1), [0] * (MOMENTS + 2)
    for start, end, gpus in stretches:
        for at, change in ((start, gpus), (end, -gpus)):
            moment, past = divmod(min(at / span_s, 1.0) * MOMENTS, 1)
            in_part[int(moment)] += change * (1 - past)
            from_here[int(moment) + 1] += change
    return [part + whole for part, whole in zip(in_part, itertools.accumulate(from_here), strict=False)]


def _tidy(gpus: float) -> float:
    return max(0.0, round(gpus, 2))


def _share(part: float, whole: float) -> float:
    return round(part / whole, 6) if whole else 0.0


def _hours(seconds: float) -> float:
    return round(seconds / HOUR_S, 6)
