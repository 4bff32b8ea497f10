"""Copying the state while it is in use, and going back to a copy.

Between a backup and its restore, the cluster used epochs, ids and numbers that the backup
knows nothing of, and agents and checkpoint directories remember them. So a restore leaps past anything
that could have been used in that time.
"""

import contextlib
import os
import shutil
import sqlite3
from dataclasses import dataclass
from pathlib import Path

from phalanx_scheduler.core.outcome import Outcome
from phalanx_scheduler.store import Store, StoreError
from phalanx_scheduler.store.files import lock_directory, publish
from phalanx_scheduler.store.sqlite import FILE_NAME

# Each leap is a fixed part, plus a rate that no cluster keeps up, times the age of the backup.
EPOCHS_LEAP, EPOCHS_PER_S = 1000, 1
ATTEMPTS_LEAP, ATTEMPTS_PER_S = 1000, 0.1
JOB_IDS_LEAP, JOB_IDS_PER_S = 1_000_000, 100


@dataclass(frozen=True, slots=True)
class Restored:
    live_jobs: int
    next_job_id: int
    set_aside: Path | None


def copy(source: Path, target: Path, now: float) -> None:
    """Uses a connection of its own, so the scheduler goes on committing meanwhile."""
    try:
        with contextlib.closing(sqlite3.connect(source)) as db:
            db.execute("VACUUM INTO ?", (str(target),))
        with contextlib.closing(sqlite3.connect(target)) as db, db:
            db.execute("UPDATE cluster SET backup_at = ?", (now,))
    except sqlite3.Error as error:
        raise StoreError(f"cannot copy {source}: {error}; its disk needs room for a second copy") from error


def restore(backup: Path, directory: Path, now: float) -> Restored:
    lock = lock_directory(directory)
    state, staged = directory / FILE_NAME, directory / "restoring.db"
    try:
        if backup.stat().st_size == 0:
            raise StoreError(f"{backup} is empty; use a file that `phalanx backup` wrote")
        staged.touch(mode=0o600)
        shutil.copyfile(backup, staged)
        try:
            live_jobs, next_job_id = _leap(staged, now - backup.stat().st_mtime, now)
        except StoreError as error:
            raise StoreError(
                f"{backup} is not a whole Phalanx backup, so nothing was changed; try another"
            ) from error
        set_aside = _set_aside(state, now)
        publish(staged, state)
        return Restored(live_jobs, next_job_id, set_aside)
    except OSError as error:
        raise StoreError(f"cannot restore {backup} into {directory}: {error.strerror}") from error
    finally:
        staged.unlink(missing_ok=True)
        os.close(lock)


def _leap(path: Path, file_age_s: float, now: float) -> tuple[int, int]:
    with contextlib.closing(Store(path)) as store:
        snapshot, backup_at = store.load(), store.backup_at()
        age_s = max(0.0, file_age_s if backup_at is None else now - backup_at)
        leap, outcome = ATTEMPTS_LEAP + int(ATTEMPTS_PER_S * age_s), Outcome()
        for job in snapshot.jobs:
            job.standing.skip_attempts += leap
            outcome.jobs[job.id] = job
        for attempt in snapshot.attempts:
            attempt.save_request += leap  # Which also asks it to save: no bad thing after a restore.
            outcome.attempts[attempt.job_id, attempt.number] = attempt
        store.commit(outcome)
        next_job_id = snapshot.next_job_id + JOB_IDS_LEAP + int(JOB_IDS_PER_S * age_s)
        store.leave_backup(snapshot.epoch + EPOCHS_LEAP + int(EPOCHS_PER_S * age_s), next_job_id)
        return len(snapshot.jobs), next_job_id


def _set_aside(state: Path, now: float) -> Path | None:
    """With its log: SQLite would otherwise replay the old file's last commits onto the new one."""
    files = [
        path for suffix in ("", "-wal", "-shm") if (path := state.with_name(state.name + suffix)).exists()
    ]
    if not files:
        return None
    aside = state.parent / f"replaced-{now:.3f}"
    aside.mkdir()
    for path in files:
        path.rename(aside / path.name)
    return aside
