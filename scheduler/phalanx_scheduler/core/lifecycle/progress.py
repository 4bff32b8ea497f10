"""This module records the steps and checkpoints that a job reports."""

from dataclasses import replace

from phalanx_proto.protocol import Progress
from phalanx_scheduler.core.lifecycle import advice, ledger, strikes
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.attempts import Attempt, Task
from phalanx_scheduler.model.jobs import Job

PROVEN_AFTER_S = 600.0
ON_TRUST_MAX = 3
SAVES_KEPT = 50
NOTE_CHARS_MAX = 300


def record(state: State, attempt: Attempt, task: Task, progress: Progress) -> None:
    """Record a task's progress.

    Every beat repeats it all, so only news causes a write, and a step never does.
    """
    job = state.jobs[attempt.job_id]
    if progress.step is not None and (attempt.step is None or progress.step > attempt.step):
        attempt.step = job.status.step = progress.step
        state.outcome.jobs_with_news.add(job.id)
    if progress.startup_s is not None:
        job.status.startup_s = progress.startup_s
        if progress.start != "warm":
            job.status.cold_startup_s = progress.startup_s
    if progress.wants_keeper or progress.wants_warmth or progress.start or progress.snapshot_note:
        _record_companions(state, job, attempt, task, progress)
    if (progress.listening and not attempt.listening) or (progress.finished and not attempt.finished):
        attempt.listening |= progress.listening
        attempt.expects_steps |= progress.listening and not job.spec.save_signal
        attempt.finished |= progress.finished
        state.save_attempt(attempt)
    if progress.adapter and not attempt.adapter:
        attempt.adapter = progress.adapter[:32]
        state.save_attempt(attempt)
    if progress.needs_same_size and not job.status.needs_same_size:
        job.status.needs_same_size = True
        state.save_job(job)
    if progress.needs_same_size and job.spec.min_nodes is not None:
        _fix_size(state, job, attempt)
    attempt.steps_wrap |= progress.steps_wrap
    attempt.tells_of_saves |= progress.resumed_step is not None
    if attempt.resumed_step is None and (step := _resumed_step(state, attempt, progress)) is not None:
        attempt.resumed_from_memory = progress.resumed_from_memory
        _resumed(state, job, attempt, step, progress.offered_step)
    if has_saved := progress.saves > task.saves:
        task.saves, step_before = progress.saves, job.status.checkpoint_step
        _saved(state, job, attempt, progress)
        # Advice costs as much as the gang is large, so it is not given again for each node of one save.
        has_saved = task.node_rank == 0 or job.status.checkpoint_step != step_before
    if is_timed := task.node_rank == 0 and progress.save_s not in (None, job.status.save_s):
        job.status.save_s = progress.save_s
    if has_saved or is_timed:
        advice.review(state, job, attempt)


def _record_companions(state: State, job: Job, attempt: Attempt, task: Task, progress: Progress) -> None:
    status = job.status
    if job.spec.cold_restarts or job.spec.no_restart:
        return
    if progress.wants_keeper and job.submission.secret and not status.has_keepers:
        status.has_keepers = True
        state.save_job(job)
        state.mark_orders_dirty(attempt)
    if progress.wants_warmth and status.warm_after < attempt.number and job.submission.secret:
        status.warm_after = attempt.number
        state.save_job(job)
    if progress.start and attempt.start in ("", "warm") and attempt.start != progress.start[:NOTE_CHARS_MAX]:
        attempt.start = progress.start[:NOTE_CHARS_MAX]
        state.save_attempt(attempt)
    if progress.snapshot_note or progress.snapshot_step is not None:
        attempt.snapshot_note = progress.snapshot_note[:NOTE_CHARS_MAX]
    if progress.snapshot_step is not None and progress.snapshot_step != attempt.snapshot_step:
        attempt.snapshot_step, attempt.has_partner = progress.snapshot_step, progress.has_partner
        attempt.snapshot_at = state.now - max(0.0, progress.age_s - progress.snapshot_s)
        state.outcome.jobs_with_news.add(job.id)


def _fix_size(state: State, job: Job, attempt: Attempt) -> None:
    """An elastic job whose saves load on no other size would lose all its work by growing or shrinking."""
    nodes = len(attempt.tasks)
    spec = replace(job.spec, nodes=nodes, min_nodes=None, node_multiple=None)
    state.revise_running(job, replace(job.submission, spec=spec, shape=replace(job.shape, nodes=nodes)))
    state.outcome.revised.append(job)
    state.passes.growing.discard(job.id)
    attempt.warn(f"keeps its present size from now on, as {attempt.adapter} cannot resume exactly on another")
    state.save_attempt(attempt)


def _resumed_step(state: State, attempt: Attempt, progress: Progress) -> int | None:
    """Return the step from which the attempt resumed, as the job states it or as its first steps show."""
    first, stride = progress.first_step, progress.step_stride
    if progress.resumed_step is not None or first is None or stride is None or attempt.steps_wrap:
        return progress.resumed_step
    # Scripts count from 0 or from 1, and many report only every few steps.
    earlier = state.history.earlier.get(attempt.job_id, ())
    for saved in (progress.offered_step, *(each.checkpoint_step for each in reversed(earlier))):
        if saved is not None and first - stride <= saved <= first:
            return saved
    return max(0, first - stride)


def _resumed(state: State, job: Job, attempt: Attempt, step: int, offered_step: int | None) -> None:
    status, earlier = job.status, state.history.earlier.get(job.id, [])
    attempt.resumed_step = step
    state.history.last.pop(job.id, None)
    _book_what_was_kept(state, job, step)
    saved = max(offered_step or 0, 0 if attempt.checkpoint_at else status.checkpoint_step or 0)
    reached = max((each.step or 0 for each in earlier[-1:]), default=0)
    if step < saved:
        warning = f"resumed from step {step}, although step {saved} had been saved"
    elif step == 0 and reached > 0:
        warning = f"started again from step 0, so the {reached:,} steps before were lost"
    else:
        warning = ""
    if warning:
        attempt.warn(warning)
        state.note("resumed-early", warning, job.id, attempt.number)
    if not attempt.resumed_from_memory:
        if attempt.checkpoint_at is None:
            status.checkpoint_step = step or None
        status.best_step = max(status.best_step, step)
    state.save_attempt(attempt)
    state.save_job(job)


def _book_what_was_kept(state: State, job: Job, step: int) -> None:
    """Book the steps beyond `step` as redone, whichever of the earlier attempts took them."""
    for attempt in reversed(state.history.earlier.get(job.id, ())):
        if attempt.kept_step == step:
            return
        attempt.kept_step = step
        ledger.book(state, job, attempt)
        if attempt.resumed_step is None and attempt.step is not None:
            return
        step = min(step, step if attempt.resumed_step is None else attempt.resumed_step)


def _saved(state: State, job: Job, attempt: Attempt, progress: Progress) -> None:
    status, step = job.status, progress.checkpoint_step
    saved_at = state.now - progress.checkpoint_age_s
    status.has_saved, status.save_took_s = True, progress.save_took_s or status.save_took_s
    # Any node may commit a checkpoint, so reports can arrive out of order.
    if attempt.checkpoint_at is None or saved_at >= attempt.checkpoint_at:
        attempt.checkpoint_at = saved_at
        attempt.saves = [*attempt.saves, (saved_at, step)][-SAVES_KEPT:]
        attempt.checkpoint_step = status.checkpoint_step = step
    if _is_progress(job, attempt, attempt.step if step is None else step, saved_at):
        status.setbacks.clear()
        status.avoid = ()
        if len(attempt.tasks) < job.most_nodes and not job.spec.batch:
            state.passes.growing.add(job.id)
        if not attempt.progressed:
            strikes.record_success(state, job, attempt)
        if len(attempt.tasks) > 1:
            state.moves.note_gang_saved(job)
        attempt.progressed = True
    state.save_attempt(attempt)
    state.save_job(job)


def _is_progress(job: Job, attempt: Attempt, step: int | None, saved_at: float) -> bool:
    status = job.status
    if step is not None:
        status.best_step, best_before = max(step, status.best_step), status.best_step
        return step > best_before
    # With no step to go by, a script that saves and then crashes looks just like one that gets somewhere.
    if saved_at - attempt.placed_at >= PROVEN_AFTER_S:
        status.taken_on_trust = 0
    elif not attempt.progressed:
        if status.taken_on_trust >= ON_TRUST_MAX:
            return False
        status.taken_on_trust += 1
    return True
