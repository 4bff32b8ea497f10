"""This module advises a job how often to save to disk, and tells it what its snapshots guard against.

Each tier gets Daly's interval for just the failures that it covers. Snapshots cover the crashes that a
restart cures, and the loss of a node if there is a partner. The disk covers the rest, or everything if the
job has taken no snapshot lately.

Nodes and the job itself have records of failures. Besides, any job may crash for the first time, or be
cancelled over a mistake, and that risk falls as the job ages. It is only a guess, so it never makes saves
cost over a hundredth of the run. However low it is, the interval grows no faster than the job's age.
"""

from collections.abc import Collection

from phalanx_proto.records import record
from phalanx_scheduler.core.state import State
from phalanx_scheduler.cost.checkpointing import YOUNG_S, daly_interval_s, failures_per_s
from phalanx_scheduler.model.attempts import Attempt
from phalanx_scheduler.model.jobs import Job

SAVE_MIN_S = 0.001
FIRST_SAVE_S = 30.0
FALLBACK_SHARE = 0.05  # A job needs its disk after this share of the failures that snapshots should cover.
CURED_SHARE = 0.5  # A restart is taken to cure this share of the mishaps that a job has yet to meet.
# A young job saves at the interval at which saves take this share of the run, or at this one if it is longer.
SAVES_SHARE, YOUNG_INTERVAL_MIN_S = 0.01, 600.0
CRASHES_OVER_MIN_S = 600.0  # A job's crashes are counted over at least this long.
CHANGE_MIN = 0.1  # Every node of a gang must be told of new advice, so it changes only by this share or more.


@record
class Risks:
    """The rates are for each second."""

    age_s: float
    faults: float  # The job's nodes fail at this rate.
    crashes: float  # The job has crashed at this rate.
    mishaps: float  # Its owner's jobs crash or are cancelled at this rate, at its age.


def first_interval_s(state: State, job: Job, nodes: Collection[str]) -> float:
    """Return the time until the first save of an attempt that is about to start."""
    return job.spec.checkpoint_interval_s or _interval_s(state, job, _risks(state, job, nodes), None)


def review(state: State, job: Job, attempt: Attempt) -> None:
    """Give new advice, as the job has saved."""
    risks, health = _risks(state, job, attempt.tasks), state.attempts.health[job.id]
    interval_s = job.spec.checkpoint_interval_s or _interval_s(state, job, risks, attempt)
    if _differs(interval_s, attempt.save_interval_s):
        attempt.save_interval_s = interval_s
        state.save_attempt(attempt)
        state.save_job(job)
        state.mark_orders_dirty(attempt)
    if health.mtbf_s and _differs(mtbf_s := _snapshot_mtbf_s(risks, attempt), health.mtbf_s):
        health.mtbf_s = mtbf_s
        state.mark_orders_dirty(attempt)
    state.advance_time_limit_warning(job, attempt)


def has_put_off_saving(state: State, job: Job, attempt: Attempt) -> bool:
    """Return whether the job, by following the advice, has more unsaved work than a young one would."""
    if job.spec.checkpoint_interval_s or not attempt.listening or attempt.cause:
        return False
    unsaved_s = state.now - (attempt.checkpoint_at or attempt.started_at or state.now)
    return min(unsaved_s, attempt.save_interval_s) > YOUNG_INTERVAL_MIN_S


def snapshot_mtbf_s(state: State, job: Job, attempt: Attempt) -> float:
    """Return the mean time between the failures that the attempt's snapshots cover."""
    health = state.attempts.health[job.id]
    health.mtbf_s = health.mtbf_s or _snapshot_mtbf_s(_risks(state, job, attempt.tasks), attempt)
    return health.mtbf_s


def _snapshot_mtbf_s(risks: Risks, attempt: Attempt) -> float:
    faults = risks.faults if len(attempt.tasks) > 1 else 0.0
    return 1 / ((1 - FALLBACK_SHARE) * (faults + risks.crashes) + CURED_SHARE * risks.mishaps)


def _interval_s(state: State, job: Job, risks: Risks, attempt: Attempt | None) -> float:
    status, settings = job.status, state.settings
    known, guessed = risks.faults + risks.crashes, risks.mishaps
    if attempt and _takes_snapshots(state, job, attempt):
        known = risks.faults * (FALLBACK_SHARE if attempt.has_partner else 1) + risks.crashes * FALLBACK_SHARE
        guessed *= 1 - CURED_SHARE
    save_s = settings.assumed_save_s if status.save_s is None else max(status.save_s, SAVE_MIN_S)
    wanted_s = max(save_s / SAVES_SHARE - save_s, YOUNG_INTERVAL_MIN_S)
    # An attempt must save before it may move, or be restarted after a crash. And an elastic job grows only at
    # a save. So neither waits any longer for one than a young job does.
    if attempt and not (job.spec.min_nodes and len(attempt.tasks) < job.most_nodes):
        wanted_s = max(wanted_s, min(daly_interval_s(save_s, 1 / (known + guessed)), risks.age_s))
    interval_s = min(wanted_s, daly_interval_s(save_s, 1 / known), settings.checkpoint_interval_max_s)
    # The first save comes early, to show that saving works and what it costs while little is at stake.
    return interval_s if status.has_saved or status.save_s is not None else min(interval_s, FIRST_SAVE_S)


def _takes_snapshots(state: State, job: Job, attempt: Attempt) -> bool:
    """Return whether a snapshot came between the latest two saves. They stop if memory runs short."""
    since = state.now - attempt.save_interval_s - (job.status.save_took_s or 0.0)
    return attempt.snapshot_at is not None and attempt.snapshot_at >= since


def _risks(state: State, job: Job, nodes: Collection[str]) -> Risks:
    status, running, usual_s = job.status, state.attempts.get(job.id), state.settings.node_mtbf_s
    age_s = status.earlier_runs_s + status.run_s + (state.now - running.placed_at if running else 0.0)
    records = (state.fleet.members[name].node for name in nodes)
    faults = sum(failures_per_s(node.failures, state.now - node.joined_at, usual_s) for node in records)
    pool = state.site.pool(state.site.pool_name(next(iter(nodes))), "")
    if pool and pool.interrupted_every_s:
        faults += len(nodes) / pool.interrupted_every_s
    mishaps = state.shares.mishaps_of(job.account).rate / max(age_s, YOUNG_S)
    return Risks(age_s, faults, status.crashes / max(age_s, CRASHES_OVER_MIN_S), mishaps)


def _differs(new_s: float, old_s: float) -> bool:
    return abs(new_s - old_s) > CHANGE_MIN * old_s
