"""The store reads and writes the state as records in tables, whichever database has them.

It holds current records, not a log to replay, so a change of policy cannot change history. A job's submission
is written apart from what changes, and its environment once for all the jobs that have it. Every write begins
by locking the cluster's row and finding its own epoch there, so a scheduler that has been succeeded can
change nothing.
"""

import contextlib
import hashlib
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from msgspec import DecodeError, Struct, json

from phalanx_proto.protocol import Switch
from phalanx_proto.records import changed
from phalanx_scheduler.core.outcome import Note, Outcome, Snapshot
from phalanx_scheduler.core.records.site import Copy
from phalanx_scheduler.cost.learning import Correction
from phalanx_scheduler.model.access import AuditEntry, Token
from phalanx_scheduler.model.attempts import ATTEMPTS_REMEMBERED, Attempt
from phalanx_scheduler.model.jobs import ArrayElement, Job, JobStatus, Submission
from phalanx_scheduler.model.ledger import Amount, FairShareUsage, LedgerKey
from phalanx_scheduler.model.messages import Message, Receiver
from phalanx_scheduler.model.nodes import Node, Window
from phalanx_scheduler.store import schema
from phalanx_scheduler.store.database import Database, DeposedError, StoreError, damaged
from phalanx_scheduler.store.interning import Common

LOAD_PAGE = 500

T = TypeVar("T")

_NO_WINDOW = Window(0, frozenset(), 0.0, 0.0, "")

_HEADING = '"user", team, accelerator, simulated, phase, cause'
_CHARGE = f"""
INSERT INTO ledger VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (hour, {_HEADING}) DO UPDATE SET
    gpu_s = ledger.gpu_s + excluded.gpu_s,
    energy_kwh = ledger.energy_kwh + excluded.energy_kwh,
    cost = coalesce(ledger.cost + excluded.cost, ledger.cost, excluded.cost)
"""
_PUT_JOB = """
INSERT INTO jobs VALUES (?, ?, ?) ON CONFLICT (id) DO UPDATE SET
    ended_at = excluded.ended_at, record = excluded.record
"""
_JOBS = "SELECT id, env, submissions.record, jobs.record FROM jobs JOIN submissions USING (id)"
_DROP_ENVIRONMENT = """
DELETE FROM environments WHERE digest = ? AND NOT EXISTS (SELECT 1 FROM submissions WHERE env = digest)
"""
_LATEST_ATTEMPTS = f"""
(
    SELECT job_id, number, record, row_number() OVER (PARTITION BY job_id ORDER BY number DESC) AS place
    FROM attempts WHERE job_id IN (SELECT id FROM jobs WHERE ended_at IS NULL)
) AS latest WHERE place <= {ATTEMPTS_REMEMBERED} ORDER BY job_id, number
"""


@dataclass(frozen=True, slots=True)
class EventFilter:
    after_id: int = 0
    before_id: int | None = None
    newest: bool = False
    since: float | None = None
    job_id: int | None = None
    node: str = ""
    kind: str = ""


class _StateAlone(Struct):
    state: str


class _ElementAlone(Struct):
    element: ArrayElement | None = None


class Store:
    """A store may be handed between threads, but only one may use it at a time."""

    def __init__(self, db: Database, epoch: int) -> None:
        self._db, self._epoch = db, epoch

    def close(self) -> None:
        self._db.close()

    def confirm(self) -> None:
        """Raise DeposedError if another scheduler may have taken over. This does no I/O."""
        self._db.confirm()

    # These methods load and commit the core's state.

    def advance_epoch(self) -> None:
        if self.backup_at() is not None:
            raise StoreError(
                f"{self._db.name} is a backup that was copied into place; use `phalanx restore` instead"
            )
        with self._fenced():
            self._db.change("UPDATE cluster SET epoch = epoch + 1")
        self._epoch += 1

    def load(self) -> Snapshot:
        [(cluster_id, epoch, next_job_id)] = self._db.rows("SELECT id, epoch, next_job_id FROM cluster")
        if epoch != self._epoch:  # Otherwise a core could give orders in its successor's name.
            raise self._deposed()
        nodes = self._records(Node, "nodes ORDER BY name")
        in_doubt = map(self.job, sorted({job_id for node in nodes for job_id in node.failed_in_doubt}))
        return Snapshot(
            cluster_id,
            epoch,
            next_job_id,
            nodes=nodes,
            jobs=self._live_jobs(),
            attempts=self._records(Attempt, _LATEST_ATTEMPTS),
            failed_in_doubt=[(job, self.attempts(job.id, ATTEMPTS_REMEMBERED)) for job in in_doubt if job],
            corrections=self._records(Correction, "corrections ORDER BY kind"),
            uses=self._records(FairShareUsage, 'uses ORDER BY team, "user"'),
            next_window_id=self._value("SELECT coalesce(max(id), 0) + 1 FROM windows"),
            windows=[each for each in self._records(Window, "windows ORDER BY id") if each.id],
            power_limits={
                Switch(*where): watts for *where, watts in self._db.rows("SELECT * FROM power_limits")
            },
            copies=[Copy(*row) for row in self._db.rows("SELECT * FROM copies")],
        )

    def commit(self, outcome: Outcome) -> None:
        with self._fenced():
            self._add_submissions(outcome.submitted)
            self._put(
                "UPDATE submissions SET record = ? WHERE id = ?",
                [(_record_of(job.submission), job.id) for job in outcome.revised],
            )
            self._put(
                _upsert("uses", "team", '"user"'),
                [(*account, json.encode(use)) for account, use in outcome.uses.items()],
            )
            self._put_windows(outcome.windows)
            limits = [(where.level, where.name, watts) for where, watts in outcome.power_limits.items()]
            self._put("DELETE FROM power_limits WHERE level = ? AND name = ?", [row[:2] for row in limits])
            self._put(
                "INSERT INTO power_limits VALUES (?, ?, ?)", [row for row in limits if row[2] is not None]
            )
            self._put("DELETE FROM copies WHERE dataset = ? AND site = ?", list(outcome.copies))
            self._put(
                "INSERT INTO copies VALUES (?, ?)", [each for each, kept in outcome.copies.items() if kept]
            )
            self._put(_CHARGE, [(hour, *ledger_key, *amount) for hour, ledger_key, amount in outcome.charges])
            self._put("UPDATE cluster SET next_job_id = ?", [(job.id + 1,) for job in outcome.submitted[-1:]])
            self._put(
                _PUT_JOB,
                [(job.id, job.status.ended_at, json.encode(job.status)) for job in outcome.jobs.values()],
            )
            self._put(
                _upsert("attempts", "job_id", "number"),
                [(*key, json.encode(attempt)) for key, attempt in outcome.attempts.items()],
            )
            self._put(
                _upsert("nodes", "name"),
                [(name, json.encode(node)) for name, node in outcome.nodes.items() if node],
            )
            self._put(
                "DELETE FROM nodes WHERE name = ?",
                [(name,) for name, node in outcome.nodes.items() if not node],
            )
            self._put(
                _upsert("tokens", "digest"),
                [(t.digest, json.encode(t)) for t in outcome.tokens],
            )
            self._append(
                "audit",
                [(e.at, e.who, json.encode(e)) for e in outcome.audit],
            )
            self._put(
                _upsert("corrections", "kind"),
                [
                    (json.encode(kind).decode(), json.encode(each))
                    for kind, each in outcome.corrections.items()
                ],
            )
            self._append(
                "events",
                [(n.at, n.kind, n.text, n.job_id, n.attempt, n.node) for n in outcome.notes],
            )
            self._append("messages", [(to.value, json.encode(each)) for to, each in outcome.messages])

    def _put_windows(self, windows: Mapping[int, Window | None]) -> None:
        """Write windows.

        The row with the highest id stays after its window is gone, so no id is used twice.
        """
        if windows:
            rows = [(window_id, json.encode(each or _NO_WINDOW)) for window_id, each in windows.items()]
            self._put(_upsert("windows", "id"), rows)
            self._db.change(
                "DELETE FROM windows WHERE record = ? AND id < (SELECT max(id) FROM windows)",
                json.encode(_NO_WINDOW),
            )

    def _add_submissions(self, jobs: Sequence[Job]) -> None:
        environments, rows = dict[str, bytes](), []
        for env, alike in itertools.groupby(jobs, lambda job: job.spec.env):
            digest = hashlib.blake2b(record := json.encode(env), digest_size=20).hexdigest()
            environments[digest] = record
            for job in alike:
                each = job.submission
                rows.append((job.id, each.owner, each.request_id or None, digest, _record_of(each)))
        self._put("INSERT INTO environments VALUES (?, ?) ON CONFLICT DO NOTHING", list(environments.items()))
        self._put("INSERT INTO submissions VALUES (?, ?, ?, ?, ?)", rows)

    # These methods read and prune the history.

    def job(self, job_id: int) -> Job | None:
        return next(iter(self._jobs("WHERE id = ?", job_id)), None)

    def jobs_for_requests(self, owner: str, request_ids: Sequence[str]) -> list[Job]:
        marks = ", ".join("?" * len(request_ids))
        return self._jobs(f"WHERE owner = ? AND request_id IN ({marks})", owner, *request_ids)

    def jobs_after(self, job_id: int, most: int) -> list[Job]:
        return self._jobs("WHERE id > ? ORDER BY id LIMIT ?", job_id, most)

    def recent_jobs_after(self, job_id: int, most: int, since: float) -> list[Job]:
        """Return only the jobs that had not ended by then."""
        where = "WHERE (ended_at IS NULL OR ended_at >= ?) AND id > ? ORDER BY id LIMIT ?"
        return self._jobs(where, since, job_id, most)

    def latest_attempts(self, jobs: Collection[Job]) -> dict[int, Attempt]:
        found = (self.attempts(job.id, 1) for job in jobs if job.status.attempts_made)
        return {each.job_id: each for attempts in found for each in attempts}

    def owners(self, job_ids: Collection[int]) -> dict[int, str]:
        """Return the jobs' owners. Jobs that have been forgotten are left out."""
        return dict(self._submissions("owner", job_ids))

    def attempts(self, job_id: int, most: int) -> list[Attempt]:
        """Return the job's latest attempts, oldest first."""
        return self._attempts("WHERE job_id = ? ORDER BY number DESC LIMIT ?", job_id, most)[::-1]

    def attempt(self, job_id: int, number: int) -> Attempt | None:
        return next(iter(self._attempts("WHERE job_id = ? AND number = ?", job_id, number)), None)

    def ledger(self, first_hour: int = 0, last_hour: int = 2**40) -> list[tuple[LedgerKey, Amount]]:
        rows = self._db.rows(
            f"SELECT {_HEADING}, sum(gpu_s), sum(energy_kwh), sum(cost) "
            f"FROM ledger WHERE hour BETWEEN ? AND ? GROUP BY {_HEADING} ORDER BY {_HEADING}",
            first_hour,
            last_hour,
        )
        return [(LedgerKey(*row[:6])._replace(simulated=bool(row[3])), Amount(*row[6:])) for row in rows]

    def states(self, first_id: int, last_id: int) -> dict[int, str]:
        rows = self._db.rows(
            "SELECT id, record FROM jobs WHERE id BETWEEN ? AND ? ORDER BY id", first_id, last_id
        )
        return {job_id: self._decode(record, _StateAlone).state for job_id, record in rows}

    def events(self, wanted: EventFilter, most: int) -> list[tuple[int, Note]]:
        """Return events with their ids, from the end at which the filter begins."""
        conditions = {
            "id > ?": wanted.after_id,
            "id < ?": wanted.before_id,
            "at >= ?": wanted.since,
            "job_id = ?": wanted.job_id,
            "node = ?": wanted.node or None,
            f"substr(kind, 1, {len(wanted.kind)}) = ?": wanted.kind or None,
        }
        given = {condition: value for condition, value in conditions.items() if value is not None}
        order = "DESC" if wanted.newest else "ASC"
        query = f"SELECT * FROM events WHERE {' AND '.join(given)} ORDER BY id {order} LIMIT ?"
        return [(event_id, Note(*note)) for event_id, *note in self._db.rows(query, *given.values(), most)]

    def submissions_of_events(
        self, kinds: Collection[str], first_id: int, last_id: int
    ) -> list[tuple[str, float, int, Submission]]:
        """Return those events in order, as kind, time, job id, and the submission without its environment."""
        rows = self._db.rows(
            "SELECT kind, at, job_id, (SELECT record FROM submissions WHERE submissions.id = job_id) "
            f"FROM events WHERE id BETWEEN ? AND ? AND kind IN ({', '.join('?' * len(kinds))}) ORDER BY id",
            first_id,
            last_id,
            *kinds,
        )
        return [(kind, at, job, self._decode(record, Submission)) for kind, at, job, record in rows if record]

    def prune(self, before: float, keep_jobs: int, most: int) -> int:
        """Forget about `most` ended jobs, and as many events, that are past the limits.

        Return how many, which is `most` if more may be left. An array goes whole, however large it is.
        """
        with self._fenced():
            expired = self._expired(before, keep_jobs, most)
            bounds = [(ids[0], ids[-1]) for ids in expired]
            # The jobs of an array share their environment, so any one of them names it.
            environments = {digest for _, digest in self._submissions("env", expired.values())}
            for rows in ("jobs WHERE id", "submissions WHERE id", "attempts WHERE job_id"):
                self._put(f"DELETE FROM {rows} BETWEEN ? AND ?", bounds)
            self._put(_DROP_ENVIRONMENT, [(digest,) for digest in environments])
            events = self._db.change(
                "DELETE FROM events WHERE id < (SELECT min(id) FROM events) + ? "
                "AND id < (SELECT max(id) FROM events) "
                "AND (at < ? OR id <= (SELECT max(id) FROM events) - ?)",
                most,
                before,
                10 * keep_jobs,
            )
            return max(min(most, sum(map(len, expired))), events)

    def _expired(self, before: float, keep_jobs: int, most: int) -> dict[range, int]:
        """Return the ids of jobs and whole arrays that are past the limits, until they come to `most` jobs.

        Each comes with the id of its job that ended last.

        Part of an array would pass for all of it, and its first job stands for the rest. So an array is as
        old as the last of its jobs to end, and stays while any has not.
        """
        expired, count = dict[range, int](), 0
        arrays: dict[int, range] = {}  # This maps each job of the arrays met so far to its array's ids.
        # So many stored jobs of each array are not yet known to be past the limits.
        unseen: dict[range, int] = {}
        for page in self._past_limits(before, keep_jobs, most):
            records = dict(self._submissions("record", [each for each in page if each not in arrays]))
            for job_id in page:
                if job_id not in arrays and (element := self._decode(records[job_id], _ElementAlone).element):
                    ids = range(element.array_id, element.array_id + element.size)
                    arrays.update(dict.fromkeys(ids, ids))
                    query = "SELECT count(*) FROM jobs WHERE id BETWEEN ? AND ?"
                    unseen[ids] = self._value(query, ids[0], ids[-1])
                if array := arrays.get(job_id):
                    unseen[array] -= 1
                    if unseen[array]:
                        continue
                ids = array or range(job_id, job_id + 1)
                expired[ids], count = job_id, count + len(ids)
                if count >= most:
                    return expired
        return expired

    def _past_limits(self, before: float, keep_jobs: int, page_size: int) -> Iterator[list[int]]:
        """Yield pages of the ids of jobs that ended too long ago or too many jobs ago, the oldest first."""
        excess = self._value("SELECT count(*) FROM jobs WHERE ended_at IS NOT NULL") - keep_jobs
        query = "SELECT ended_at, id FROM jobs WHERE (ended_at, id) > (?, ?) ORDER BY ended_at, id LIMIT ?"
        last = (-1.0, 0)
        while rows := self._db.rows(query, *last, page_size):
            page = [job_id for place, (at, job_id) in enumerate(rows) if place < excess or at < before]
            yield page
            if len(page) < page_size:
                return
            last, excess = rows[-1], excess - page_size

    # These methods serve tokens and the audit trail.

    def tokens(self) -> list[Token]:
        return self._records(Token, "tokens")

    def audit(self, who: str, before_id: int | None, most: int) -> list[tuple[int, AuditEntry]]:
        """Return audit entries with their ids, newest first."""
        by_whom = "AND who = ?" if who else ""
        query = f"SELECT id, record FROM audit WHERE id < ? {by_whom} ORDER BY id DESC LIMIT ?"
        rows = self._db.rows(
            query, 2**63 - 1 if before_id is None else before_id, *([who] if who else []), most
        )
        return [(entry_id, self._decode(record, AuditEntry)) for entry_id, record in rows]

    def prune_audit(self, before: float, most: int) -> int:
        with self._fenced():
            return self._db.change(
                "DELETE FROM audit WHERE id < (SELECT min(id) FROM audit) + ? "
                "AND id < (SELECT max(id) FROM audit) AND at < ?",
                most,
                before,
            )

    # These methods serve the messages that wait to be sent.

    def messages(self, receiver: Receiver, after_id: int, most: int) -> list[tuple[int, Message]]:
        """Return a receiver's messages with their ids, oldest first."""
        query = "SELECT id, record FROM messages WHERE receiver = ? AND id > ? ORDER BY id LIMIT ?"
        rows = self._db.rows(query, receiver.value, after_id, most)
        return [(message_id, self._decode(record, Message)) for message_id, record in rows]

    def forget_message(self, message_id: int) -> None:
        with self._fenced():
            self._db.change("DELETE FROM messages WHERE id = ?", message_id)

    # These methods serve backups and upgrades.

    def copy_to(self, target: Path) -> None:
        """Copy the state to a new SQLite file. Any thread may call this, and commits go on meanwhile."""
        self._db.copy_to(target)

    def format(self) -> int:
        return self._db.format()

    def migrate(self) -> None:
        with self._fenced():
            schema.migrate(self._db, self.format(), schema.latest())

    def backup_at(self) -> float | None:
        moment: float | None = self._value("SELECT backup_at FROM cluster")
        return moment

    def leave_backup(self, epoch: int, next_job_id: int) -> None:
        with self._fenced():
            self._db.change(
                "UPDATE cluster SET epoch = ?, next_job_id = ?, backup_at = NULL", epoch, next_job_id
            )
        self._epoch = epoch

    @contextlib.contextmanager
    def _fenced(self) -> Iterator[None]:
        with self._db.transaction():
            if not self._db.change("UPDATE cluster SET epoch = epoch WHERE epoch = ?", self._epoch):
                raise self._deposed()
            yield

    def _deposed(self) -> DeposedError:
        return DeposedError(f"{self._db.name} has passed from epoch {self._epoch} to another scheduler")

    def _live_jobs(self) -> list[Job]:
        """Read the live jobs by pages, since all the records at once would take more memory than the jobs."""
        jobs, common = list[Job](), Common()
        where = "WHERE ended_at IS NULL AND id > ? ORDER BY id LIMIT ?"
        while page := self._jobs(where, jobs[-1].id if jobs else 0, LOAD_PAGE, common=common):
            jobs += page
        return jobs

    def _jobs(self, where: str, *values: object, common: Common | None = None) -> list[Job]:
        common, jobs = common or Common(), []
        rows = self._db.rows(f"{_JOBS} {where}", *values)
        unread = self._environments({row[1] for row in rows}.difference(common.environments))
        for job_id, digest, record, status in rows:
            submission = self._decode(record, Submission)
            if digest in unread:
                common.add(digest, submission.owner, self._decode(unread.pop(digest), dict[str, str]))
            common.complete(submission, digest)
            jobs.append(Job(job_id, submission, self._decode(status, JobStatus)))
        return jobs

    def _submissions(self, column: str, job_ids: Collection[int]) -> list[tuple[int, Any]]:
        query = f"SELECT id, {column} FROM submissions WHERE id IN ({', '.join('?' * len(job_ids))})"
        return self._db.rows(query, *job_ids) if job_ids else []

    def _environments(self, digests: set[str]) -> dict[str, bytes]:
        query = f"SELECT * FROM environments WHERE digest IN ({', '.join('?' * len(digests))})"
        found = dict(self._db.rows(query, *digests)) if digests else {}
        if len(found) < len(digests):
            raise damaged(self._db.name, "a job's environment is missing")
        return found

    def _attempts(self, where: str, *values: object) -> list[Attempt]:
        return self._records(Attempt, f"attempts {where}", *values)

    def _records(self, kind: type[T], table: str, *values: object) -> list[T]:
        return [self._decode(row[0], kind) for row in self._db.rows(f"SELECT record FROM {table}", *values)]

    def _decode(self, record: bytes, kind: type[T]) -> T:
        try:
            return json.decode(record, type=kind)
        except (DecodeError, UnicodeDecodeError) as error:
            raise damaged(self._db.name, str(error)) from error

    def _value(self, query: str, *values: object) -> Any:
        return self._db.rows(query, *values)[0][0]

    def _put(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        if rows:
            self._db.put(statement, rows)

    def _append(self, table: str, rows: Sequence[Sequence[object]]) -> None:
        """Append rows, numbered here since a database's sequence leaves gaps and pruning counts by id.

        Pruning spares the newest row, so that the numbers never start again.
        """
        if rows:
            first = self._value(f"SELECT coalesce(max(id), 0) + 1 FROM {table}")
            numbered = [(number, *row) for number, row in enumerate(rows, first)]
            self._db.put(f"INSERT INTO {table} VALUES (?{', ?' * len(rows[0])})", numbered)


def _record_of(submission: Submission) -> bytes:
    """Encode a submission without its environment. Only an array's first job keeps all `checkpoint_ids`."""
    spec, element = changed(submission.spec, env={}), submission.element
    if spec.checkpoint_ids and element and not spec.array:
        spec = changed(spec, checkpoint_ids={element.index: spec.checkpoint_ids[element.index]})
    return json.encode(changed(submission, spec=spec))


def _upsert(table: str, *key: str) -> str:
    """Return the statement that writes to a table whose columns are its key and then a record."""
    return (
        f"INSERT INTO {table} VALUES ({'?, ' * len(key)}?) "
        f"ON CONFLICT ({', '.join(key)}) DO UPDATE SET record = excluded.record"
    )
