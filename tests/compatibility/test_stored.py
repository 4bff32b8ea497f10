"""What each release stored opens whole. `record.py` makes the recordings."""

import contextlib
import json
import re
from pathlib import Path

import msgspec
import pytest

from phalanx_agent import node
from phalanx_agent.health import record
from phalanx_agent.supervisor import records
from phalanx_common import invitation
from phalanx_scheduler.cost.learning import Correction
from phalanx_scheduler.model.access import AuditEntry, Token
from phalanx_scheduler.model.attempts import Attempt
from phalanx_scheduler.model.jobs import JobStatus, Submission
from phalanx_scheduler.model.ledger import FairShareUsage
from phalanx_scheduler.model.messages import Message
from phalanx_scheduler.model.nodes import Node, Window
from phalanx_scheduler.store import schema, sqlite
from tests.compatibility import archive
from tests.support.live import LiveCluster

RECORDINGS = sorted((Path(__file__).parent / "stored").glob("*.txt"))
TABLES = {
    "tokens": Token,
    "audit": AuditEntry,
    "nodes": Node,
    "environments": dict[str, str],
    "submissions": Submission,
    "jobs": JobStatus,
    "attempts": Attempt,
    "corrections": Correction,
    "uses": FairShareUsage,
    "windows": Window,
    "messages": Message,
}
AGENT_FILES = {
    "agent.json": node.Identity,
    "health.json": record.Record,
    "task.json": records.Task,
    "status.json": records.Status,
}


@pytest.fixture(params=RECORDINGS, ids=lambda path: path.stem)
def old(request, tmp_path):
    cluster = LiveCluster(tmp_path)
    archive.unpack(request.param, tmp_path)
    yield cluster
    cluster.close()


def lost(then, now, path=""):
    """Where `now` lacks or differs from something in `then`. It may have more."""
    if isinstance(then, dict) and isinstance(now, dict):
        return [each for key in then for each in lost(then[key], now.get(key, ...), f"{path}.{key}")]
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        return [each for pair in zip(then, now, strict=True) for each in lost(*pair, path)]
    return [] if then == now else [f"{path}: {then!r} is now {now!r}"]


def lost_in_reading(stored, kind):
    """A reader passes over a field that it does not know, so a renamed one would vanish in silence."""
    return lost(json.loads(stored), json.loads(msgspec.json.encode(msgspec.json.decode(stored, type=kind))))


def test_a_field_that_is_no_longer_read_is_noticed():
    assert lost_in_reading('{"agent_id": "a", "allegiance": {"era": 3}}', node.Identity) == [
        ".allegiance.era: 3 is now Ellipsis"
    ]


def test_the_latest_format_has_a_recording():
    assert any(f"PRAGMA user_version = {schema.latest()};" in each.read_text() for each in RECORDINGS)


def test_every_field_of_the_schedulers_records_is_read(old):
    with contextlib.closing(sqlite.open_file(old.bed.directory / "scheduler")) as db:
        assert [table for table in db.tables() if not list(db.scan(table))] == []
        db.store().migrate()
        for table, kind in TABLES.items():
            for (stored,) in db.rows(f"SELECT record FROM {table}"):
                assert lost_in_reading(stored, kind) == [], table


@pytest.mark.parametrize("name", AGENT_FILES)
def test_every_field_of_an_agents_records_is_read(old, name):
    assert (paths := list(old.bed.directory.rglob(name)))
    assert [each for path in paths for each in lost_in_reading(path.read_bytes(), AGENT_FILES[name])] == []


def test_an_invitation_is_read(old):
    invited = invitation.read((old.work.parent / "invitation").read_text())
    assert (invited.address, invited.token) == ("127.0.0.1:7070", "example-token")


def test_the_cluster_comes_back_with_its_history_and_its_job_resumes(old):
    (old.work / "finish").touch()
    old.up()

    answers = json.loads((old.work.parent / "answers.json").read_text())
    assert (
        lost(answers, {each: json.loads(old.cli(*each.split(), "--json").stdout) for each in answers}) == []
    )
    assert [budget.limit_watts for budget in old.client.power_budgets()] == [90_000]
    assert [fault.code for each in old.client.nodes() for fault in each.faults] == ["48"]

    training = old.client.wait(4, timeout_s=120)
    assert (training.state, training.attempts[-1].resumed_step) == ("succeeded", 3)
    assert re.findall(r"^from (.*)", old.output(training, rank=0), re.M) == ["None", "{'step': 3}"]
    assert old.client.wait(5, timeout_s=120).state == "succeeded"
    assert old.submit("true").id == 7
