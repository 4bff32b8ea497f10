"""These are the tables of format 1, and the migrations that lead on from it.

Records are the model's dataclasses as JSON. A new field needs only a default. Any other change needs a
function at the end of MIGRATIONS, which new databases go through too, so that all are alike.
"""

import secrets
from collections.abc import Callable

from phalanx_scheduler.store.database import Database, StoreError

_FIRST = """
CREATE TABLE cluster (id TEXT NOT NULL, epoch INTEGER NOT NULL, next_job_id INTEGER NOT NULL, backup_at REAL);
CREATE TABLE tokens (digest TEXT PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE audit (id INTEGER PRIMARY KEY, at REAL NOT NULL, who TEXT NOT NULL, record BLOB NOT NULL);
CREATE INDEX audit_by_caller ON audit (who);
CREATE TABLE nodes (name TEXT PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE environments (digest TEXT PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE submissions (
    id INTEGER PRIMARY KEY, owner TEXT NOT NULL, request_id TEXT, env TEXT NOT NULL, record BLOB NOT NULL
);
CREATE UNIQUE INDEX submissions_by_request ON submissions (owner, request_id);
CREATE INDEX submissions_by_env ON submissions (env);
CREATE TABLE jobs (id INTEGER PRIMARY KEY, ended_at REAL, record BLOB NOT NULL);
CREATE INDEX jobs_by_end ON jobs (ended_at);
CREATE TABLE attempts (job_id INTEGER, number INTEGER, record BLOB NOT NULL, PRIMARY KEY (job_id, number));
CREATE TABLE corrections (kind TEXT PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE uses (team TEXT, "user" TEXT, record BLOB NOT NULL, PRIMARY KEY (team, "user"));
CREATE TABLE windows (id INTEGER PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE power_limits (level TEXT, name TEXT, watts REAL NOT NULL, PRIMARY KEY (level, name));
CREATE TABLE copies (dataset TEXT, site TEXT, PRIMARY KEY (dataset, site));
CREATE TABLE ledger (
    hour INTEGER, "user" TEXT, team TEXT, accelerator TEXT, simulated INTEGER, phase TEXT, cause TEXT,
    gpu_s REAL NOT NULL, energy_kwh REAL NOT NULL, cost REAL,
    PRIMARY KEY (hour, "user", team, accelerator, simulated, phase, cause)
) WITHOUT ROWID;
CREATE TABLE events (
    id INTEGER PRIMARY KEY, at REAL NOT NULL, kind TEXT NOT NULL, text TEXT NOT NULL,
    job_id INTEGER, attempt INTEGER, node TEXT
);
CREATE INDEX events_by_job ON events (job_id) WHERE job_id IS NOT NULL;
CREATE INDEX events_by_node ON events (node) WHERE node IS NOT NULL
"""


def _add_messages(db: Database) -> None:
    db.define("CREATE TABLE messages (id INTEGER PRIMARY KEY, receiver TEXT NOT NULL, record BLOB NOT NULL)")
    db.define("CREATE INDEX messages_by_receiver ON messages (receiver, id)")


MIGRATIONS: list[Callable[[Database], None]] = [_add_messages]


class NewerFormatError(StoreError):
    """The state is of a newer release, which waiting cannot cure."""


def latest() -> int:
    return 1 + len(MIGRATIONS)


def create(db: Database, number: int) -> None:
    """Create a new cluster's tables, in that format. The caller holds a transaction."""
    for statement in _FIRST.split(";"):
        db.define(statement)
    db.change("INSERT INTO cluster VALUES (?, 0, 1, NULL)", secrets.token_hex(6))
    migrate(db, 1, number)


def migrate(db: Database, first: int, last: int) -> None:
    """Run the migrations. The caller holds a transaction, so all of them happen or none does."""
    for migration in MIGRATIONS[first - 1 : last - 1]:
        migration(db)
    db.set_format(last)


def check(db: Database) -> None:
    if (found := db.format()) > latest():
        raise NewerFormatError(f"{db.name} has format {found}, and this Phalanx reads {latest()}; upgrade it")
