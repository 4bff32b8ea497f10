"""A test that takes `place` runs on SQLite and on PostgreSQL."""

import contextlib
import copy
import os
import shutil
from dataclasses import replace

import pytest

from phalanx_common.errors import InputError
from phalanx_proto.protocol import Switch
from phalanx_scheduler.core.outcome import Note, Outcome
from phalanx_scheduler.core.records.site import Copy
from phalanx_scheduler.model.access import AuditEntry, Role, Token
from phalanx_scheduler.model.attempts import Phase, Span
from phalanx_scheduler.model.jobs import ArrayElement, Job, JobSpec, JobState, JobStatus, Shape, Submission
from phalanx_scheduler.model.ledger import Amount, LedgerKey
from phalanx_scheduler.model.nodes import Window
from phalanx_scheduler.store import DeposedError, EventFilter, StoreError, backup, files, schema, sqlite
from phalanx_scheduler.store.postgres import Address, Lease, moving
from phalanx_scheduler.store.postgres.connection import Postgres as Connection
from phalanx_scheduler.store.sqlite import FILE_NAME
from tests.simulation.world import World
from tests.support.postgres import PASSWORD, Postgres


class Place:
    """A state directory, and maybe a database."""

    def __init__(self, directory, url=None):
        self.directory, self.url, self.address = directory, url, url and Address.read(url)

    @contextlib.contextmanager
    def opened(self):
        with files.locked(self.directory), contextlib.ExitStack() as held:
            if self.address:
                lease = held.enter_context(contextlib.closing(Lease(self.address, 600)))
                assert lease.take()
                store = lease.open_store()
            else:
                store = sqlite.open_store(self.directory)
            yield held.enter_context(contextlib.closing(store))

    def restore(self, file, now):
        return backup.restore(file, self.directory, now, self.address)


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def in_sqlite(tmp_path):
    return Place(tmp_path / "sqlite")


@pytest.fixture
def in_postgres(tmp_path, postgres):
    return Place(tmp_path / "postgres", postgres.new_database())


@pytest.fixture(params=["sqlite", "postgres"])
def place(request):
    return request.getfixturevalue(f"in_{request.param}")


@pytest.fixture
def store(place):
    with place.opened() as opened:
        yield opened


def new_job(job_id, ended_at=None, request_id=None, env=()):
    request_id = f"request-{job_id}" if request_id is None else request_id
    submission = Submission("ada", request_id, 0, JobSpec(("true",), "/", env=dict(env)), Shape(1, 0))
    state = JobState.SUCCEEDED if ended_at else JobState.QUEUED
    return Job(job_id, submission, JobStatus(state, ended_at=ended_at))


def add_job(store, job_id, **keys):
    store.commit(Outcome(submitted=[job := new_job(job_id, **keys)], jobs={job_id: job}))
    return job


def entry(at, who):
    return AuditEntry(at, who, "user", "127.0.0.1:1", "CancelJob", "job 1")


def everything(store):
    return (
        replace(store.load(), cluster_id="", epoch=0),
        [(job, store.attempts(job.id, 100)) for job in store.jobs_after(0, 100)],
        store.events(EventFilter(), 1000),
        store.ledger(),
        store.tokens(),
        store.audit("", None, 100),
    )


@pytest.fixture(scope="module")
def history():
    """The commits of a simulated cluster on which a job is restarted and another ends, and their result."""
    outcomes, store = [], sqlite.in_memory()
    commit = store.commit

    def record(outcome):
        outcomes.append(copy.deepcopy(outcome))
        commit(outcome)

    store.commit = record
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sqlite, "in_memory", lambda: store)
        sim = World()
    sim.start(steps=4)
    job = sim.start(nodes=2, gpus_per_node=8, save_every=4)
    sim.run(10)
    sim.nodes[sim.placement(job)[0]].power_off()
    sim.run(20)
    store.commit(
        Outcome(
            tokens=[Token("d" * 64, "ada", Role.USER, 1)],
            audit=[entry(1, "ada")],
            notes=[Note(1, "odd", "a\0b\1a\\N\t\né")],
            windows={1: Window(1, frozenset({"n1"}), 10, 20, "fans")},
            power_limits={Switch("rack", "r1"): 5e4},
            copies={Copy("c4", "east"): True},
        )
    )
    return outcomes, everything(store)


def replay(store, history):
    for outcome in history[0]:
        store.commit(outcome)


# Records.


def test_a_clusters_history_reads_back_whole(place, history):
    with place.opened() as store:
        replay(store, history)
    with place.opened() as store:
        assert everything(store) == history[1]
        assert [attempt.number for attempt in store.load().attempts] == [1, 2]


def test_only_unfinished_jobs_are_loaded_but_all_are_remembered(place):
    with place.opened() as store:
        waiting, ended = add_job(store, 1), add_job(store, 2**40, ended_at=1_800_000_000.125)
    with place.opened() as store:
        assert (store.load().jobs, store.load().next_job_id) == ([waiting], 2**40 + 1)
        assert store.jobs_for_requests("ada", [f"request-{2**40}", "other"]) == [ended]
        assert store.jobs_for_requests("bob", ["request-1"]) == []
        assert store.states(1, 2**40) == {1: "queued", 2**40: "succeeded"}


def test_a_commit_that_fails_leaves_nothing_and_the_next_works(store):
    add_job(store, 1)
    second, twin = new_job(2), new_job(3, request_id="request-1")
    with pytest.raises(StoreError) as caught:
        store.commit(Outcome(submitted=[second, twin], jobs={2: second, 3: twin}))
    assert not isinstance(caught.value, DeposedError)
    assert add_job(store, 2, request_id="") == store.job(2)
    assert add_job(store, 3, request_id="") == store.job(3)


def test_what_is_removed_stays_removed(store, history):
    replay(store, history)
    store.commit(
        Outcome(
            nodes={"n6": None},
            windows={1: None},
            power_limits={Switch("rack", "r1"): None},
            copies={Copy("c4", "east"): False},
        )
    )
    left = store.load()
    assert [node.name for node in left.nodes] == ["n1", "n2", "n3", "n4", "n5"]
    assert (left.windows, left.power_limits, left.copies) == ([], {}, [])
    assert store.events(EventFilter(node="n6"), 1)


def test_a_revoked_token_replaces_its_record(store):
    ada, bob = Token("a" * 64, "ada", Role.USER, 1, max_priority=5), Token("b" * 64, "bob", Role.ADMIN, 1)
    store.commit(Outcome(tokens=[ada, bob]))
    store.commit(Outcome(tokens=[revoked := replace(ada, revoked_at=2)]))
    assert set(store.tokens()) == {revoked, bob}


def test_the_audit_trail_is_paged_from_its_end_and_pruned_from_its_start(store):
    store.commit(Outcome(audit=[entry(at, "ada" if at % 2 else "bob") for at in range(1, 7)]))
    assert store.audit("", None, 2) == [(6, entry(6, "bob")), (5, entry(5, "ada"))]
    assert [number for number, _ in store.audit("ada", 5, 10)] == [3, 1]
    assert [store.prune_audit(before=4, most=2) for _ in range(3)] == [2, 1, 0]
    assert [number for number, _ in store.audit("", None, 10)] == [6, 5, 4]


def test_charges_add_up_by_hour_and_heading(store):
    priced, free = (LedgerKey(user, "ml", "H100", user == "ada", Phase.USEFUL, "") for user in ("ada", "bob"))

    def book(*charges):
        spans = [(Span(Phase.USEFUL, 3600 * hour, 60), *rest) for hour, *rest in charges]
        store.commit(Outcome(bookings=spans))

    book((1, priced, Amount(10, 1)), (1, priced, Amount(5, 1, 2.5)))
    book((1, priced, Amount(1, 0)), (2, priced, Amount(4, 0, 1)))
    book((2, free, Amount(7, 0)))
    assert store.ledger() == [(priced, Amount(20, 2, 3.5)), (free, Amount(7, 0, None))]
    assert store.ledger(1, 1) == [(priced, Amount(16, 2, 2.5))]


def test_events_are_numbered_on_however_old_the_last_one_is(store):
    store.commit(Outcome(notes=[Note(1, "old", "")] * 3))
    store.prune(before=100, keep_jobs=10, most=10)
    store.commit(Outcome(notes=[Note(200, "new", "")]))
    assert [number for number, _ in store.events(EventFilter(kind="new"), 10)] == [4]


def test_events_are_filtered(store):
    kinds = ["job-queued", "node-lost", "job-ended", "jo%-odd"]
    store.commit(Outcome(notes=[Note(at, kind, "", at % 2, None, f"n{at}") for at, kind in enumerate(kinds)]))

    def found(**wanted):
        return [number for number, _ in store.events(EventFilter(**wanted), 10)]

    assert (found(kind="job"), found(kind="jo%"), found(node="n1"), found(job_id=1)) == (
        [1, 3],
        [4],
        [2],
        [2, 4],
    )
    assert (found(since=2), found(after_id=1, before_id=4, newest=True)) == ([3, 4], [3, 2])


def test_any_text_is_kept_as_it_is(store):
    odd = ["a\0", "a\1b", "a\1", "a", "%s ? ' \\0 \U0001f600"]
    jobs = [add_job(store, number, request_id=text) for number, text in enumerate(odd, 1)]
    store.commit(Outcome(notes=(notes := [Note(0, "odd", text, node=text) for text in odd])))
    assert [store.jobs_for_requests("ada", [text]) for text in odd] == [[job] for job in jobs]
    assert [note for text in odd for _, note in store.events(EventFilter(node=text), 10)] == notes
    assert store.audit("\0", None, 1) == store.events(EventFilter(kind="\0"), 1) == []


def test_pruning_goes_by_age_and_by_number_and_never_frees_an_id(store):
    add_job(store, 1)
    for job_id in range(2, 7):
        add_job(store, job_id, ended_at=job_id)
    store.commit(Outcome(notes=[Note(at, "odd", "") for at in (1, 2, 3, 4)]))
    assert store.prune(before=3, keep_jobs=100, most=100) == 2
    assert [job.id for job in store.jobs_after(0, 100)] == [1, 3, 4, 5, 6]
    assert [note.at for _, note in store.events(EventFilter(), 10)] == [3, 4]
    store.prune(before=0, keep_jobs=2, most=100)
    assert [job.id for job in store.jobs_after(0, 100)] == [1, 5, 6]
    store.prune(before=99, keep_jobs=2, most=100)
    assert store.load().next_job_id == 7


def add_array(store, array_id, ends):
    jobs = [new_job(array_id + index, at, env={"OF": str(array_id)}) for index, at in enumerate(ends)]
    for index, job in enumerate(jobs):
        job.submission = replace(job.submission, element=ArrayElement(array_id, len(ends), index))
    store.commit(Outcome(submitted=jobs, jobs={job.id: job for job in jobs}))


def stored_ids(store):
    return [job.id for job in store.jobs_after(0, 100)]


@pytest.mark.parametrize("most", [1, 2, 100])
def test_an_array_is_forgotten_whole_once_its_last_job_is_old(store, most):
    def prune(before):
        while store.prune(before, keep_jobs=100, most=most) == most:
            pass
        return stored_ids(store)

    add_array(store, 1, ends=[1, 1, 1, None])
    add_array(store, 5, ends=[2, 50, 2])
    add_job(store, 8, ended_at=3)

    assert prune(before=10) == [1, 2, 3, 4, 5, 6, 7]
    assert prune(before=99) == [1, 2, 3, 4]
    assert store._db.rows("SELECT record FROM environments") == [(b'{"OF":"1"}',)]


def test_a_live_array_does_not_push_the_latest_jobs_out_of_the_history(store):
    add_array(store, 1, ends=[1, 2, 3, None])
    for job_id in (5, 6, 7):
        add_job(store, job_id, ended_at=job_id)
    store.prune(before=0, keep_jobs=2, most=2)
    assert stored_ids(store) == [1, 2, 3, 4, 6, 7]


def test_the_highest_window_id_outlives_its_window(store):
    first, second = (Window(number, frozenset({"n1"}), 10, 20, "") for number in (1, 2))
    store.commit(Outcome(windows={1: first, 2: second}))
    store.commit(Outcome(windows={2: None}))
    assert (store.load().windows, store.load().next_window_id) == ([first], 3)
    store.commit(Outcome(windows={1: None, 3: None}))
    assert (store.load().windows, store.load().next_window_id) == ([], 4)
    assert store._db.rows("SELECT id FROM windows") == [(3,)]


def test_owners_are_known_for_as_long_as_their_jobs(store):
    add_job(store, 1)
    assert (store.owners({1, 2}), store.owners(())) == ({1: "ada"}, {})


def test_an_environment_is_stored_once_and_forgotten_with_its_last_job(store):
    def stored():
        return sorted(record for (record,) in store._db.rows("SELECT record FROM environments"))

    usual, secret = {"PATH": "/bin"}, {"KEY": "hunter2"}
    ends = {1: (1, usual), 2: (2, secret), 3: (None, usual), 4: (4, secret)}
    jobs = [add_job(store, job_id, ended_at=at, env=env) for job_id, (at, env) in ends.items()]
    assert store.jobs_after(0, 10) == jobs
    store.prune(before=3, keep_jobs=100, most=100)
    assert stored() == [b'{"KEY":"hunter2"}', b'{"PATH":"/bin"}']
    store.prune(before=5, keep_jobs=100, most=100)
    assert stored() == [b'{"PATH":"/bin"}']
    assert store.load().jobs == [jobs[2]]


def test_a_job_whose_environment_is_gone_is_damage(store):
    add_job(store, 1)
    store._db.change("DELETE FROM environments")
    with pytest.raises(StoreError, match="environment is missing"):
        store.load()


# Backups.


def test_each_restore_leaps_past_what_the_one_before_can_have_used(place, tmp_path):
    file = tmp_path / "copy.db"
    with place.opened() as store:
        add_job(store, 1)
        backup.copy(store, file, now=1000)
        with pytest.raises(StoreError, match="already using"):
            place.restore(file, now=1000)
    snapshots = []
    for now in (2000, 3000):
        place.restore(file, now)
        with place.opened() as store:
            snapshots.append(store.load())
    first, second = snapshots
    assert second.next_job_id - first.next_job_id > 1_000_000 < first.next_job_id
    assert second.epoch > first.epoch > 1000
    assert second.jobs[0].status.skip_attempts > first.jobs[0].status.skip_attempts > 1000


def test_a_backup_is_one_private_sqlite_file_with_everything(store, history, tmp_path):
    replay(store, history)
    backup.copy(store, file := tmp_path / "copy.db", now=0)
    assert (list(tmp_path.glob("copy*")), file.stat().st_mode & 0o777) == ([file], 0o600)
    with contextlib.closing(sqlite.SQLite(file).store()) as copied:
        assert everything(copied) == history[1]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_restore_by_root_leaves_the_state_to_its_owner(in_sqlite, tmp_path):
    with in_sqlite.opened() as store:
        backup.copy(store, tmp_path / "copy.db", now=0)
    os.chown(in_sqlite.directory, 4321, 4321)
    in_sqlite.restore(tmp_path / "copy.db", now=1)
    assert {path.stat().st_uid for path in in_sqlite.directory.rglob("*")} == {4321}


def test_a_restore_carries_over_and_keeps_what_it_replaces(place, tmp_path):
    with place.opened() as store:
        backup.copy(store, tmp_path / "copy.db", now=0)
        add_job(store, 1)
    aside = place.restore(tmp_path / "copy.db", now=1).set_aside
    with place.opened() as store, contextlib.closing(sqlite.open_store(aside)) as replaced:
        assert (store.job(1).submission, replaced.job(1)) == (new_job(1).submission, new_job(1))
        assert not store.job(1).status.in_doubt


def test_restoring_something_else_changes_nothing(place, tmp_path):
    with place.opened() as store:
        add_job(store, 1)
    (tmp_path / "notes.txt").write_text("not a database\n" * 100)
    with pytest.raises(StoreError, match="not a whole Phalanx backup"):
        place.restore(tmp_path / "notes.txt", now=0)
    with place.opened() as store:
        assert store.job(1)


# Upgrades.

FORMAT = schema.latest()


def add_labels(db):
    db.define("CREATE TABLE labels (job_id INTEGER PRIMARY KEY, label TEXT NOT NULL)")
    db.change("INSERT INTO labels SELECT id, 'old' FROM jobs")
    db.change("UPDATE submissions SET owner = ? WHERE owner = ?", "lovelace", "ada")


def test_a_migration_takes_a_backup_first_which_the_old_release_can_restore(place, monkeypatch, request):
    with place.opened() as store:
        add_job(store, 1)
    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, add_labels])
    with place.opened() as store:
        kept = backup.upgrade(store, place.directory, now=5)
        assert (store.format(), store.jobs_for_requests("lovelace", ["request-1"])[0].id) == (FORMAT + 1, 1)
        assert backup.upgrade(store, place.directory, now=6) is None
        backup.copy(store, place.directory / "new.db", now=7)
    with contextlib.closing(sqlite.SQLite(place.directory / "new.db")) as file:
        assert file.rows("SELECT * FROM labels") == [(1, "old")]

    monkeypatch.undo()
    with (
        pytest.raises(StoreError, match=f"has format {FORMAT + 1}, and this Phalanx reads {FORMAT}"),
        place.opened(),
    ):
        pass
    if place.url:  # It could not keep a copy of what it replaced there.
        place = Place(place.directory, request.getfixturevalue("postgres").new_database())
    place.restore(kept, now=8)
    with place.opened() as store:
        assert (store.format(), store.jobs_for_requests("ada", ["request-1"])[0].id) == (FORMAT, 1)


def test_an_old_backup_is_migrated_as_it_is_restored(place, monkeypatch, tmp_path):
    with place.opened() as store:
        add_job(store, 1)
        backup.copy(store, tmp_path / "old.db", now=0)
    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, add_labels])
    place.restore(tmp_path / "old.db", now=1)
    with place.opened() as store:
        assert (store.format(), store.jobs_for_requests("lovelace", ["request-1"])[0].id) == (FORMAT + 1, 1)


def test_migrations_happen_all_or_not_at_all_and_not_without_a_backup(place, monkeypatch):
    with place.opened() as store:
        add_job(store, 1)
    monkeypatch.setattr(
        schema, "MIGRATIONS", [*schema.MIGRATIONS, add_labels, lambda db: db.change("DELETE FROM nowhere")]
    )
    with place.opened() as store:
        with pytest.raises(StoreError, match="nowhere"):
            backup.upgrade(store, place.directory, now=0)
        schema.MIGRATIONS.pop()
        with pytest.raises(StoreError, match="missing"):
            backup.upgrade(store, place.directory / "missing", now=0)
        assert (store.format(), store.jobs_for_requests("ada", ["request-1"])[0].id) == (FORMAT, 1)
        assert backup.upgrade(store, place.directory, now=0)


# SQLite alone.


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:6000], lambda data: b"x" * 99 + data[99:]]
)
def test_a_damaged_file_is_named_and_left_alone(in_sqlite, damage):
    with in_sqlite.opened() as store:
        add_job(store, 1)
    path = in_sqlite.directory / FILE_NAME
    path.write_bytes(damaged := damage(path.read_bytes()))
    with pytest.raises(StoreError, match=r"state\.db is damaged.*phalanx restore"):
        sqlite.open_store(in_sqlite.directory)
    assert path.read_bytes() == damaged


def test_a_backup_that_was_copied_into_place_is_not_served(in_sqlite, tmp_path):
    with in_sqlite.opened() as store:
        backup.copy(store, tmp_path / "copy.db", now=0)
    shutil.copy(tmp_path / "copy.db", in_sqlite.directory / FILE_NAME)
    with in_sqlite.opened() as store, pytest.raises(StoreError, match="use `phalanx restore`"):
        store.advance_epoch()


# From one to the other.


def test_a_move_takes_everything_and_the_file_is_not_served_again(in_sqlite, in_postgres, history):
    with in_sqlite.opened() as store:
        store.advance_epoch()
        replay(store, history)
        before = store.load()
        with pytest.raises(StoreError, match="already using"):
            moving.move(in_sqlite.directory, in_postgres.address)
    with pytest.raises(StoreError, match="phalanx migrate"):
        moving.check_left(in_sqlite.directory, in_postgres.address)

    moving.move(in_sqlite.directory, in_postgres.address)

    moving.check_left(in_sqlite.directory, in_postgres.address)
    with in_postgres.opened() as store:
        assert everything(store) == history[1]
        assert (store.load().cluster_id, store.load().epoch) == (before.cluster_id, before.epoch + 1)
    with pytest.raises(StoreError, match=r"is in postgresql://127.*--store"):
        sqlite.open_store(in_sqlite.directory)
    with pytest.raises(StoreError, match="already"):
        moving.move(in_sqlite.directory, in_postgres.address)
    assert PASSWORD.encode() not in (in_sqlite.directory / FILE_NAME).read_bytes()


def test_a_move_refuses_a_database_that_is_or_was_in_use(in_sqlite, in_postgres):
    with in_sqlite.opened() as store:
        store.advance_epoch()
    with in_postgres.opened() as store:
        add_job(store, 1)
        with pytest.raises(StoreError, match="a scheduler is already using postgresql"):
            moving.move(in_sqlite.directory, in_postgres.address)
    with pytest.raises(StoreError, match="has the state of cluster"):
        moving.move(in_sqlite.directory, in_postgres.address)
    with in_sqlite.opened() as file, in_postgres.opened() as database:
        assert (file.job(1), database.job(1)) == (None, new_job(1))


def test_a_move_that_was_cut_short_can_be_repeated(in_sqlite, in_postgres, monkeypatch):
    with in_sqlite.opened() as store:
        store.advance_epoch()
        add_job(store, 1)
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.delattr(sqlite.SQLite, "mark_moved")
        moving.move(in_sqlite.directory, in_postgres.address)
    assert moving.move(in_sqlite.directory, in_postgres.address)["jobs"] == 1


# PostgreSQL alone.


@pytest.fixture
def rivals(in_postgres):
    """A leader's lease and store, and a standby's lease."""
    with contextlib.ExitStack() as held:
        first, second = (
            held.enter_context(contextlib.closing(Lease(in_postgres.address, 600))) for _ in "ab"
        )
        assert (first.take(), second.take()) == (True, False)
        yield first, held.enter_context(contextlib.closing(first.open_store())), second


def expire(postgres, place):
    """Only by the database's clock, so that the leader still believes in it."""
    postgres.sql("UPDATE lease SET expires_at = clock_timestamp()", place.url)


@pytest.mark.parametrize(
    "act",
    [
        lambda store: add_job(store, 2),
        lambda store: store.prune(before=99, keep_jobs=0, most=9),
        lambda store: store.prune_audit(before=99, most=9),
        lambda store: store.advance_epoch(),
        lambda store: store.migrate(),
        lambda store: store.load(),
    ],
)
def test_a_leader_that_was_succeeded_changes_nothing(postgres, in_postgres, rivals, act):
    first, old, second = rivals
    add_job(old, 1, ended_at=1)
    old.commit(Outcome(audit=[entry(1, "ada")]))
    expire(postgres, in_postgres)
    assert second.take()
    with contextlib.closing(second.open_store()) as new:
        before = everything(new)
        with pytest.raises(DeposedError, match="another scheduler"):
            act(old)
        with pytest.raises(DeposedError, match="another scheduler"):
            first.open_store()
        assert (everything(new), first.take()) == (before, False)


def test_a_leader_that_stalls_in_a_transaction_does_not_hold_up_its_successor(postgres, in_postgres, rivals):
    _, old, second = rivals

    class Stalling(list):
        def __iter__(self):
            expire(postgres, in_postgres)
            assert second.take()
            with contextlib.closing(second.open_store()) as new:
                add_job(new, 1, request_id="the successor's")
            return super().__iter__()

    with pytest.raises(DeposedError):
        old.commit(Outcome(submitted=[job := new_job(1)], jobs={1: job}, notes=Stalling()))
    with pytest.raises(DeposedError):
        old.confirm()
    assert postgres.sql("SELECT request_id FROM submissions", in_postgres.url) == [("the successor's",)]


def test_a_lease_lasts_while_it_is_kept_and_is_free_once_given_up(in_postgres, rivals):
    first, store, second = rivals
    with first.kept():
        store.confirm()
    with pytest.raises(DeposedError, match="has run out"):
        store.job(1)
    assert not second.take()
    first.close()
    assert second.take()


def test_a_release_that_cannot_read_the_state_does_not_take_the_lease(postgres, in_postgres, rivals):
    first, _, second = rivals
    postgres.sql(f"UPDATE format SET number = {FORMAT + 1}", in_postgres.url)
    first.close()
    with pytest.raises(schema.NewerFormatError):
        second.take()
    assert postgres.sql("SELECT holder FROM lease", in_postgres.url) == [("",)]


def test_a_database_that_hangs_is_given_up_on(postgres, in_postgres):
    with (
        contextlib.closing(Lease(in_postgres.address, 600)) as lease,
        contextlib.closing(Connection(in_postgres.address)) as plain,
    ):
        assert lease.take() and plain.format() == FORMAT
        with contextlib.closing(lease.open_store()) as store:
            plain.answer_s, lease.length_s = 0.2, 1.0
            lease.take()
            with postgres.frozen():
                for read in (plain.format, store.load):
                    with pytest.raises(DeposedError, match=r"did not answer|has run out"):
                        read()


def test_a_restart_of_the_database_between_commits_goes_unnoticed(postgres, rivals):
    _, store, _ = rivals
    add_job(store, 1)
    postgres.stop()
    postgres.start()
    add_job(store, 2)
    assert [job.id for job in store.load().jobs] == [1, 2]


def test_a_database_that_cannot_hold_all_text_is_refused(postgres):
    with pytest.raises(StoreError, match="keeps text as LATIN1"):
        Lease(Address.read(postgres.new_database("TEMPLATE template0 ENCODING LATIN1")), 600)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://u:hunter2@db/x",
        "postgres://db/x?password=hunter2",
        "postgresql://u:a@hunter2@db/x",
        "postgresql://u:a/hunter2@db/x",
        "postgresql://u:hunter2%zz@db/x",
        "postgresql://u:hunter2%ff@db/x",
        "postgresql://u:hunter2/x",
        "postgresql://u:hunter2@[db/x",
        "host=db password=hunter2",
        "mysql://u:hunter2@db/x",
    ],
)
def test_an_address_never_shows_its_password(url):
    try:
        shown = repr(Address.read(url))
    except InputError as error:
        shown = str(error)
    assert "hunter2" not in shown
