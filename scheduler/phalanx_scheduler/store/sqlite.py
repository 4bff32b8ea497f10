"""The state in one SQLite file, in WAL mode with a sync on every commit.

It holds current records, not a log to replay, so a change of policy cannot change history. Records are
the model's dataclasses as JSON: a new field needs a default, and any other change needs a new FORMAT and
a migration. A job's submission, which can be large, is written apart from what changes.
"""

import contextlib
import os
import secrets
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from msgspec import DecodeError, json

from phalanx_proto.protocol import Switch
from phalanx_scheduler.core.outcome import Note, Outcome, Snapshot
from phalanx_scheduler.core.site.records import Copy
from phalanx_scheduler.cost.learning import Correction
from phalanx_scheduler.model.access import AuditEntry, Token
from phalanx_scheduler.model.attempts import Attempt
from phalanx_scheduler.model.jobs import Job, Standing, Submission
from phalanx_scheduler.model.ledger import Amount, Heading
from phalanx_scheduler.model.nodes import Node, Window
from phalanx_scheduler.model.sharing import Use
from phalanx_scheduler.store.database import StoreError
from phalanx_scheduler.store.files import lock_directory, publish

T = TypeVar("T")

FORMAT = 1
FILE_NAME = "state.db"
APPLICATION_ID = int.from_bytes(b"PHLX")

_SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
CREATE TABLE cluster (id TEXT NOT NULL, epoch INTEGER NOT NULL, next_job_id INTEGER NOT NULL, backup_at REAL);
CREATE TABLE tokens (digest TEXT PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE audit (id INTEGER PRIMARY KEY, at REAL NOT NULL, who TEXT NOT NULL, record BLOB NOT NULL);
CREATE INDEX audit_by_caller ON audit (who);
CREATE TABLE nodes (name TEXT PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE submissions (id INTEGER PRIMARY KEY, owner TEXT NOT NULL, request_id TEXT, record BLOB NOT NULL);
CREATE UNIQUE INDEX submissions_by_request ON submissions (owner, request_id);
CREATE TABLE jobs (id INTEGER PRIMARY KEY, ended_at REAL, record BLOB NOT NULL);
CREATE INDEX jobs_by_end ON jobs (ended_at);
CREATE TABLE attempts (job_id INTEGER, number INTEGER, record BLOB NOT NULL, PRIMARY KEY (job_id, number));
CREATE TABLE corrections (kind TEXT PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE uses (team TEXT, user TEXT, record BLOB NOT NULL, PRIMARY KEY (team, user));
CREATE TABLE windows (id INTEGER PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE power_limits (level TEXT, name TEXT, watts REAL NOT NULL, PRIMARY KEY (level, name));
CREATE TABLE copies (dataset TEXT, site TEXT, PRIMARY KEY (dataset, site));
CREATE TABLE ledger (
    hour INTEGER, user TEXT, team TEXT, accelerator TEXT, simulated INTEGER, phase TEXT, cause TEXT,
    gpu_s REAL NOT NULL, energy_kwh REAL NOT NULL, cost REAL,
    PRIMARY KEY (hour, user, team, accelerator, simulated, phase, cause)
) WITHOUT ROWID;
CREATE TABLE events (
    id INTEGER PRIMARY KEY, at REAL NOT NULL, kind TEXT NOT NULL, text TEXT NOT NULL,
    job_id INTEGER, attempt INTEGER, node TEXT
);
CREATE INDEX events_by_job ON events (job_id) WHERE job_id IS NOT NULL;
CREATE INDEX events_by_node ON events (node) WHERE node IS NOT NULL;
"""
_CHARGE = """
INSERT INTO ledger VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
    gpu_s = gpu_s + excluded.gpu_s,
    energy_kwh = energy_kwh + excluded.energy_kwh,
    cost = coalesce(cost + excluded.cost, cost, excluded.cost)
"""
_JOBS = "SELECT id, submissions.record, jobs.record FROM jobs JOIN submissions USING (id)"


@dataclass(frozen=True, slots=True)
class EventFilter:
    after_id: int = 0
    before_id: int | None = None
    newest: bool = False
    since: float | None = None
    job_id: int | None = None
    node: str = ""
    kind: str = ""


class Store:
    """Not for two threads at once, but it may be handed from one to another."""

    def __init__(self, path: Path | None) -> None:
        """Opens, checks and if need be creates the file. With no path the state is kept in memory."""
        self.path = path
        self._lock: int | None = None
        with self._explained():
            self._db = sqlite3.connect(path or ":memory:", isolation_level=None, check_same_thread=False)
            self._prepare()

    @classmethod
    def open(cls, directory: Path) -> Self:
        """Opens a state directory, for this process alone."""
        lock = lock_directory(directory)
        try:
            path = directory / FILE_NAME
            if not path.exists():
                cls._create(path)
            if path.stat().st_size == 0:
                raise StoreError(_damaged(path, "it is empty"))
            store = cls(path)
        except BaseException:
            os.close(lock)
            raise
        store._lock = lock
        return store

    @classmethod
    def _create(cls, path: Path) -> None:
        """Made aside and renamed, so that a state file that is empty can only be a damaged one."""
        fresh = path.with_suffix(".new")
        try:
            fresh.unlink(missing_ok=True)
            fresh.touch(mode=0o600)  # It will hold users' environments.
            cls(fresh).close()
            publish(fresh, path)
        except OSError as error:
            raise StoreError(f"cannot create {path}: {error.strerror}; choose another --state-dir") from error

    def close(self) -> None:
        self._db.close()
        if self._lock is not None:
            os.close(self._lock)

    def _prepare(self) -> None:
        if not self._rows("SELECT 1 FROM sqlite_schema LIMIT 1"):
            cluster = f"INSERT INTO cluster VALUES ('{secrets.token_hex(6)}', 0, 1, NULL);"
            self._db.executescript(f"BEGIN; {_SCHEMA} {cluster} COMMIT;")
        if self._value("PRAGMA application_id") != APPLICATION_ID:
            raise StoreError(f"{self.path} is not Phalanx's state; check the path")
        if (found := self._value("PRAGMA user_version")) > FORMAT:
            raise StoreError(f"{self.path} has format {found}, and this Phalanx reads {FORMAT}; upgrade it")
        if (verdict := self._value("PRAGMA quick_check(1)")) != "ok":
            raise StoreError(_damaged(self.path, verdict.splitlines()[-1]))
        self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")

    # What the core needs.

    def advance_epoch(self) -> None:
        if self.backup_at() is not None:
            raise StoreError(
                f"{self.path} is a backup that was copied into place; use `phalanx restore` instead"
            )
        with self._transaction():
            self._db.execute("UPDATE cluster SET epoch = epoch + 1")

    def load(self) -> Snapshot:
        with self._explained():
            [(cluster_id, epoch, next_job_id)] = self._rows("SELECT id, epoch, next_job_id FROM cluster")
            jobs = self._jobs("WHERE ended_at IS NULL ORDER BY id")
            return Snapshot(
                cluster_id,
                epoch,
                next_job_id,
                nodes=self._records(Node, "nodes ORDER BY name"),
                jobs=jobs,
                attempts=[
                    a for job in jobs if job.standing.last_attempt for a in self.attempts(job.id, most=1)
                ],
                corrections=self._records(Correction, "corrections"),
                uses=self._records(Use, "uses"),
                windows=self._records(Window, "windows"),
                power_limits={
                    Switch(*where): watts for *where, watts in self._rows("SELECT * FROM power_limits")
                },
                copies=[Copy(*row) for row in self._rows("SELECT * FROM copies")],
            )

    def commit(self, outcome: Outcome) -> None:
        with self._transaction():
            self._put(
                "INSERT INTO submissions VALUES (?, ?, ?, ?)",
                [
                    (
                        job.id,
                        job.submission.owner,
                        job.submission.request_id or None,
                        json.encode(job.submission),
                    )
                    for job in outcome.submitted
                ],
            )
            self._put(
                "UPDATE submissions SET record = ? WHERE id = ?",
                [(json.encode(job.submission), job.id) for job in outcome.revised],
            )
            self._put(
                "INSERT OR REPLACE INTO uses VALUES (?, ?, ?)",
                [(*account, json.encode(use)) for account, use in outcome.uses.items()],
            )
            self._put("DELETE FROM windows WHERE id = ?", [(window_id,) for window_id in outcome.windows])
            self._put(
                "INSERT INTO windows VALUES (?, ?)",
                [(each.id, json.encode(each)) for each in outcome.windows.values() if each],
            )
            limits = [(where.level, where.name, watts) for where, watts in outcome.power_limits.items()]
            self._put("DELETE FROM power_limits WHERE level = ? AND name = ?", [row[:2] for row in limits])
            self._put(
                "INSERT INTO power_limits VALUES (?, ?, ?)", [row for row in limits if row[2] is not None]
            )
            self._put("DELETE FROM copies WHERE dataset = ? AND site = ?", list(outcome.copies))
            self._put(
                "INSERT INTO copies VALUES (?, ?)", [each for each, kept in outcome.copies.items() if kept]
            )
            self._put(_CHARGE, [(hour, *heading, *amount) for hour, heading, amount in outcome.charges])
            self._put("UPDATE cluster SET next_job_id = ?", [(job.id + 1,) for job in outcome.submitted[-1:]])
            self._put(
                "INSERT OR REPLACE INTO jobs VALUES (?, ?, ?)",
                [(job.id, job.standing.ended_at, json.encode(job.standing)) for job in outcome.jobs.values()],
            )
            self._put(
                "INSERT OR REPLACE INTO attempts VALUES (?, ?, ?)",
                [(*key, json.encode(attempt)) for key, attempt in outcome.attempts.items()],
            )
            self._put(
                "INSERT OR REPLACE INTO nodes VALUES (?, ?)",
                [(name, json.encode(node)) for name, node in outcome.nodes.items() if node],
            )
            self._put(
                "DELETE FROM nodes WHERE name = ?",
                [(name,) for name, node in outcome.nodes.items() if not node],
            )
            self._put(
                "INSERT OR REPLACE INTO tokens VALUES (?, ?)",
                [(t.digest, json.encode(t)) for t in outcome.tokens],
            )
            self._put(
                "INSERT INTO audit VALUES (NULL, ?, ?, ?)",
                [(e.at, e.who, json.encode(e)) for e in outcome.audit],
            )
            self._put(
                "INSERT OR REPLACE INTO corrections VALUES (?, ?)",
                [
                    (json.encode(kind).decode(), json.encode(each))
                    for kind, each in outcome.corrections.items()
                ],
            )
            self._put(
                "INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?)",
                [(n.at, n.kind, n.text, n.job_id, n.attempt, n.node) for n in outcome.notes],
            )

    # History.

    def job(self, job_id: int) -> Job | None:
        return next(iter(self._jobs("WHERE id = ?", job_id)), None)

    def job_for_request(self, owner: str, request_id: str) -> Job | None:
        return next(iter(self._jobs("WHERE owner = ? AND request_id = ?", owner, request_id)), None)

    def jobs_after(self, job_id: int, most: int) -> list[Job]:
        return self._jobs("WHERE id > ? ORDER BY id LIMIT ?", job_id, most)

    def attempts(self, job_id: int, most: int) -> list[Attempt]:
        """The latest ones, oldest first."""
        return self._attempts("WHERE job_id = ? ORDER BY number DESC LIMIT ?", job_id, most)[::-1]

    def attempt(self, job_id: int, number: int) -> Attempt | None:
        return next(iter(self._attempts("WHERE job_id = ? AND number = ?", job_id, number)), None)

    def ledger(self, first_hour: int = 0, last_hour: int = 2**40) -> list[tuple[Heading, Amount]]:
        rows = self._rows(
            "SELECT user, team, accelerator, simulated, phase, cause, sum(gpu_s), sum(energy_kwh), sum(cost) "
            "FROM ledger WHERE hour BETWEEN ? AND ? GROUP BY 1, 2, 3, 4, 5, 6",
            first_hour,
            last_hour,
        )
        return [(Heading(*row[:6])._replace(simulated=bool(row[3])), Amount(*row[6:])) for row in rows]

    def states(self, first_id: int, last_id: int) -> dict[int, str]:
        query = "SELECT id, json_extract(CAST(record AS TEXT), '$.state') FROM jobs WHERE id BETWEEN ? AND ?"
        return dict(self._rows(query, first_id, last_id))

    def events(self, wanted: EventFilter, most: int) -> list[tuple[int, Note]]:
        """With their ids, from the end at which the filter begins."""
        conditions = {
            "id > ?": wanted.after_id,
            "id < ?": wanted.before_id,
            "at >= ?": wanted.since,
            "job_id = ?": wanted.job_id,
            "node = ?": wanted.node or None,
            "instr(kind, ?) = 1": wanted.kind or None,
        }
        given = {condition: value for condition, value in conditions.items() if value is not None}
        order = "DESC" if wanted.newest else "ASC"
        query = f"SELECT * FROM events WHERE {' AND '.join(given)} ORDER BY id {order} LIMIT ?"
        return [(event_id, Note(*note)) for event_id, *note in self._rows(query, *given.values(), most)]

    def prune(self, before: float, keep_jobs: int, most: int) -> int:
        """Forgets up to `most` ended jobs, and as many events, that are past the limits. Says how many."""
        with self._transaction():
            excess = self._value("SELECT count(*) FROM jobs WHERE ended_at IS NOT NULL") - keep_jobs
            oldest = self._rows(
                "SELECT id, ended_at FROM jobs WHERE ended_at IS NOT NULL ORDER BY 2 LIMIT ?", most
            )
            ids = [
                (job_id,) for n, (job_id, ended_at) in enumerate(oldest) if n < excess or ended_at < before
            ]
            for rows in ("jobs WHERE id", "submissions WHERE id", "attempts WHERE job_id"):
                self._put(f"DELETE FROM {rows} = ?", ids)
            events = self._db.execute(
                "DELETE FROM events WHERE id < (SELECT min(id) FROM events) + ? "
                "AND (at < ? OR id <= (SELECT max(id) FROM events) - ?)",
                (most, before, 10 * keep_jobs),
            )
            return max(len(ids), events.rowcount)

    # Access.

    def tokens(self) -> list[Token]:
        with self._explained():
            return self._records(Token, "tokens")

    def audit(self, who: str, before_id: int | None, most: int) -> list[tuple[int, AuditEntry]]:
        """Newest first, with their ids."""
        query = (
            f"SELECT id, record FROM audit WHERE id < ? {'AND who = ?' * bool(who)} ORDER BY id DESC LIMIT ?"
        )
        rows = self._rows(query, 2**63 - 1 if before_id is None else before_id, *[who] * bool(who), most)
        with self._explained():
            return [(entry_id, json.decode(record, type=AuditEntry)) for entry_id, record in rows]

    def prune_audit(self, before: float, most: int) -> int:
        with self._transaction():
            statement = "DELETE FROM audit WHERE id < (SELECT min(id) FROM audit) + ? AND at < ?"
            return self._db.execute(statement, (most, before)).rowcount

    # Backups.

    def backup_at(self) -> float | None:
        moment: float | None = self._value("SELECT backup_at FROM cluster")
        return moment

    def leave_backup(self, epoch: int, next_job_id: int) -> None:
        with self._transaction():
            self._db.execute(
                "UPDATE cluster SET epoch = ?, next_job_id = ?, backup_at = NULL", (epoch, next_job_id)
            )

    def _jobs(self, where: str, *values: object) -> list[Job]:
        with self._explained():
            return [
                Job(job_id, json.decode(submission, type=Submission), json.decode(standing, type=Standing))
                for job_id, submission, standing in self._db.execute(f"{_JOBS} {where}", values)
            ]

    def _attempts(self, where: str, *values: object) -> list[Attempt]:
        with self._explained():
            return [
                json.decode(row[0], type=Attempt)
                for row in self._rows(f"SELECT record FROM attempts {where}", *values)
            ]

    def _records(self, kind: type[T], table: str) -> list[T]:
        return [json.decode(record, type=kind) for (record,) in self._rows(f"SELECT record FROM {table}")]

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._explained():
            return self._db.execute(query, values).fetchall()

    def _value(self, query: str) -> Any:
        return self._rows(query)[0][0]

    def _put(self, statement: str, rows: list[Any]) -> None:
        if rows:
            self._db.executemany(statement, rows)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._explained():
            self._db.execute("BEGIN IMMEDIATE")
            try:
                yield
                self._db.execute("COMMIT")
            finally:
                if self._db.in_transaction:
                    self._db.execute("ROLLBACK")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise StoreError(
                f"cannot use {self.path}: {error}; free some space on its disk, or make it writable"
            ) from error
        except (sqlite3.DatabaseError, DecodeError, UnicodeDecodeError) as error:
            raise StoreError(_damaged(self.path, str(error))) from error


def in_memory() -> Store:
    return Store(None)


def _damaged(path: Path | None, how: str) -> str:
    return (
        f"{path} is damaged ({how}), and has been left as it is; put a backup in place with `phalanx restore`"
    )
