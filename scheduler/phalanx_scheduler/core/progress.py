"""What a job says of its steps and checkpoints, and the advice that it gets back."""

from collections.abc import Iterable

from phalanx_proto.protocol import Progress
from phalanx_scheduler.core import ledger
from phalanx_scheduler.core.health import strikes
from phalanx_scheduler.core.state import State
from phalanx_scheduler.cost.checkpointing import daly_interval_s, failures_per_s
from phalanx_scheduler.model.attempts import Attempt, Task
from phalanx_scheduler.model.jobs import Job

SAVE_MIN_S = 0.001
PROVEN_AFTER_S = 600.0
ON_TRUST_MAX = 3
SAVES_KEPT = 50


def record(state: State, attempt: Attempt, task: Task, progress: Progress) -> None:
    """Every beat repeats all of this, so only what is new may cause a write. Steps never do."""
    job = state.jobs[attempt.job_id]
    if progress.step is not None and (attempt.step is None or progress.step > attempt.step):
        attempt.step = job.standing.step = progress.step
        state.outcome.stepped.add(job.id)
    if progress.startup_s is not None:
        job.standing.startup_s = progress.startup_s
    if (progress.listening and not attempt.listening) or (progress.finished and not attempt.finished):
        attempt.listening |= progress.listening
        attempt.expects_steps |= progress.listening and not job.spec.save_signal
        attempt.finished |= progress.finished
        state.save_attempt(attempt)
    if progress.resumed_step is not None and attempt.resumed_step is None:
        _resumed(state, job, attempt, progress.resumed_step)
    if progress.saves > task.saves:
        task.saves = progress.saves
        _saved(state, job, attempt, progress)
    if progress.save_s is not None and task.node_rank == 0 and progress.save_s != job.standing.save_s:
        _timed_save(state, job, attempt, progress.save_s)


def advised_interval_s(state: State, job: Job, nodes: Iterable[str]) -> float:
    if job.spec.checkpoint_interval_s:
        return job.spec.checkpoint_interval_s
    settings = state.settings
    records = (state.fleet.members[name].node for name in nodes)
    rate = sum(failures_per_s(n.failures, state.now - n.joined_at, settings.node_mtbf_s) for n in records)
    save_s = settings.assumed_save_s if job.standing.save_s is None else max(job.standing.save_s, SAVE_MIN_S)
    return min(daly_interval_s(save_s, 1 / rate), settings.checkpoint_interval_max_s)


def _resumed(state: State, job: Job, attempt: Attempt, step: int) -> None:
    attempt.resumed_step = step
    if (last := state.last_attempts.pop(job.id, None)) and step != (
        last.checkpoint_step or last.resumed_step or 0
    ):
        last.kept_step = step
        ledger.book(state, job, last)
    expected = job.standing.checkpoint_step
    if expected is not None and step < expected and attempt.checkpoint_at is None:
        attempt.warning = f"resumed from step {step}, although step {expected} had been saved"
        state.note("resumed-early", attempt.warning, job.id, attempt.number)
    if attempt.checkpoint_at is None:
        job.standing.checkpoint_step = step or None
    job.standing.best_step = max(job.standing.best_step, step)
    state.save_attempt(attempt)
    state.save_job(job)


def _saved(state: State, job: Job, attempt: Attempt, progress: Progress) -> None:
    standing, step = job.standing, progress.checkpoint_step
    saved_at = state.now - progress.checkpoint_age_s
    # Any node may be the one to commit.
    if attempt.checkpoint_at is None or saved_at >= attempt.checkpoint_at:
        attempt.checkpoint_at = saved_at
        attempt.saves = [*attempt.saves, (saved_at, step)][-SAVES_KEPT:]
        attempt.checkpoint_step = standing.checkpoint_step = step
    if _is_progress(job, attempt, attempt.step if step is None else step, saved_at):
        standing.setbacks.clear()
        standing.avoid = ()
        if len(attempt.tasks) < job.most_nodes:
            state.growing.add(job.id)
        if not attempt.progressed:
            strikes.worked(state, job, attempt)
        attempt.progressed = True
    state.save_attempt(attempt)
    state.save_job(job)


def _is_progress(job: Job, attempt: Attempt, step: int | None, saved_at: float) -> bool:
    standing = job.standing
    if step is not None:
        standing.best_step, best_before = max(step, standing.best_step), standing.best_step
        return step > best_before
    # With no step to go by, a script that saves and then crashes looks just like one that gets somewhere.
    if saved_at - attempt.placed_at >= PROVEN_AFTER_S:
        standing.taken_on_trust = 0
    elif not attempt.progressed:
        if standing.taken_on_trust >= ON_TRUST_MAX:
            return False
        standing.taken_on_trust += 1
    return True


def _timed_save(state: State, job: Job, attempt: Attempt, save_s: float) -> None:
    job.standing.save_s = save_s
    advice_s = advised_interval_s(state, job, attempt.tasks)
    if abs(advice_s - attempt.save_interval_s) > 0.1 * attempt.save_interval_s:
        attempt.save_interval_s = advice_s
        state.save_attempt(attempt)
        state.save_job(job)
        state.tell(attempt)
