import contextlib
import shutil
import sqlite3

import pytest

from phalanx_scheduler.core.outcome import Outcome
from phalanx_scheduler.model.jobs import Job, JobSpec, JobState, Shape, Standing, Submission
from phalanx_scheduler.store import Store, StoreError, backup
from phalanx_scheduler.store.sqlite import FILE_NAME


def add_job(store, job_id, ended_at=None):
    submission = Submission("ada", f"request-{job_id}", 0, JobSpec(("true",), "/"), Shape(1, 0))
    job = Job(
        job_id, submission, Standing(JobState.SUCCEEDED if ended_at else JobState.QUEUED, ended_at=ended_at)
    )
    store.commit(Outcome(submitted=[job], jobs={job_id: job}))
    return job


def opened(directory):
    return contextlib.closing(Store.open(directory))


def test_only_unfinished_jobs_are_loaded_but_all_are_remembered(tmp_path):
    with opened(tmp_path) as store:
        waiting, ended = add_job(store, 1), add_job(store, 2, ended_at=5)
    with opened(tmp_path) as store:
        assert (store.load().jobs, store.load().next_job_id) == ([waiting], 3)
        assert store.job_for_request("ada", "request-2") == ended
        assert store.job_for_request("bob", "request-2") is None


def test_pruning_goes_by_age_and_by_number_and_never_frees_an_id(tmp_path):
    with opened(tmp_path) as store:
        add_job(store, 1)
        for job_id in range(2, 7):
            add_job(store, job_id, ended_at=job_id)
        store.prune(before=3, keep_jobs=100, most=100)
        assert [job.id for job in store.jobs_after(0, 100)] == [1, 3, 4, 5, 6]
        store.prune(before=0, keep_jobs=2, most=100)
        assert [job.id for job in store.jobs_after(0, 100)] == [1, 5, 6]
        store.prune(before=99, keep_jobs=2, most=100)
        assert store.load().next_job_id == 7


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:6000], lambda data: b"x" * 99 + data[99:]]
)
def test_a_damaged_file_is_named_and_left_alone(tmp_path, damage):
    with opened(tmp_path) as store:
        add_job(store, 1)
    path = tmp_path / FILE_NAME
    path.write_bytes(damaged := damage(path.read_bytes()))
    with pytest.raises(StoreError, match=r"state\.db is damaged.*phalanx restore"):
        Store.open(tmp_path)
    assert path.read_bytes() == damaged


def test_a_newer_format_is_refused(tmp_path):
    Store.open(tmp_path).close()
    with contextlib.closing(sqlite3.connect(tmp_path / FILE_NAME)) as db:
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(StoreError, match="has format 2"):
        Store.open(tmp_path)


def test_each_restore_leaps_past_what_the_one_before_can_have_used(tmp_path):
    state, copy = tmp_path / "state", tmp_path / "copy.db"
    with opened(state) as store:
        add_job(store, 1)
        backup.copy(state / FILE_NAME, copy, now=1000)
        with pytest.raises(StoreError, match="already using"):
            backup.restore(copy, state, now=1000)
    snapshots = []
    for now in (2000, 3000):
        backup.restore(copy, state, now)
        with opened(state) as store:
            snapshots.append(store.load())
    first, second = snapshots
    assert second.next_job_id - first.next_job_id == 100_000 < first.next_job_id
    assert second.epoch > first.epoch > 1000
    assert second.jobs[0].standing.skip_attempts > first.jobs[0].standing.skip_attempts > 1000


def test_a_backup_that_was_copied_into_place_is_not_served(tmp_path):
    Store.open(tmp_path).close()
    backup.copy(tmp_path / FILE_NAME, tmp_path / "copy.db", now=0)
    shutil.copy(tmp_path / "copy.db", tmp_path / FILE_NAME)
    with opened(tmp_path) as store, pytest.raises(StoreError, match="use `phalanx restore`"):
        store.advance_epoch()


def test_restoring_something_else_changes_nothing(tmp_path):
    with opened(tmp_path) as store:
        add_job(store, 1)
    (tmp_path / "notes.txt").write_text("not a database\n" * 100)
    with pytest.raises(StoreError, match="not a whole Phalanx backup"):
        backup.restore(tmp_path / "notes.txt", tmp_path, now=0)
    with opened(tmp_path) as store:
        assert store.job(1)
