import contextlib
import re
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies as st

from phalanx_common.errors import InputError
from phalanx_common.inputs import settings


class Policy(StrEnum):
    FIFO = "fifo"
    FAIR_SHARE = "fair-share"


@dataclass(frozen=True)
class Queue:
    name: str
    weight: float = 1.0


@dataclass(frozen=True)
class Health:
    interval_s: float = 1.0
    strict: bool = False


@dataclass(frozen=True)
class Site:
    port: int = 7000
    policy: Policy = Policy.FIFO
    idle_s: float | None = 60.0
    log_bytes: int = 0
    backoff_s: tuple[float, ...] = ()
    spares: tuple[str, ...] = ()
    health: Health = Health(interval_s=9.0)
    queues: tuple[Queue, ...] = ()
    teams: dict[str, Queue] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.port < 0:
            raise ValueError("port must not be negative")


@pytest.fixture(autouse=True)
def in_scratch_directory(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)


def load(text: str, *overrides: str) -> Site:
    Path("site.yaml").write_text(text)
    return settings.load(Site, Path("site.yaml"), overrides)


def test_nothing_given_means_the_defaults() -> None:
    assert settings.load(Site, None, []) == load("port:\nhealth:\n") == Site()


def test_every_kind_of_field() -> None:
    site = load("""
        Policy: Fair_Share
        idle: null
        log: 1K
        backoff: [1s, 1m]
        health: {strict: yes}
        queues: [{name: a, weight: 2}]
        teams: {Vision: {name: b}}
    """)
    assert site == Site(
        policy=Policy.FAIR_SHARE,
        idle_s=None,
        log_bytes=1024,
        backoff_s=(1, 60),
        health=Health(interval_s=9, strict=True),
        queues=(Queue("a", 2),),
        teams={"Vision": Queue("b")},
    )


def test_flags_win_and_leave_the_rest() -> None:
    text = "PORT: 1\nhealth: {strict: on}\nteams: {a: &a {name: x}, b: *a}"
    assert load(text, "port=2", "port=3", "idle=", "health.interval=5s", "teams.a.weight=4") == Site(
        port=3, idle_s=None, health=Health(5, strict=True), teams={"a": Queue("x", 4), "b": Queue("x")}
    )


@pytest.mark.parametrize("value", ["a,n[1,3]", "[a, n[1,3]]", """["a", 'n[1,3]']"""])
def test_a_flag_gives_a_list_with_commas(value: str) -> None:
    assert load("spares: [z]", f"spares={value}").spares == ("a", "n[1,3]")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("idle_s: 5", "site.yaml, line 1: unknown key 'idle_s': did you mean 'idle'?"),
        ("policy: lifo", "policy: expected one of fifo, fair-share, got 'lifo'"),
        ("health:\n  strict: no\n  interval: 5", "site.yaml, line 3: health.interval: '5' has no unit"),
        ("health:\n  strikt: no", "site.yaml, line 2: health: unknown key 'strikt'"),
        ("health: on", "line 1: health: expected `key: value` lines"),
        ("queues: a", "line 1: queues: expected a list"),
        ("queues:\n- name: a\n- weight: 2", "line 3: queues[1]: 'name' is required"),
        ("teams:\n  a:\n    name: a\n    weight: x", "line 4: teams.a.weight: expected a number"),
        ("port: -1", "site.yaml: port must not be negative"),
    ],
)
def test_bad_files(text: str, message: str) -> None:
    with pytest.raises(InputError, match=re.escape(message)):
        load(text)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("port", "--set: expected NAME=value, got 'port'"),
        ("port=x", "--set: port: expected a whole number, got 'x'"),
        ("prot=1", "--set: unknown key 'prot': did you mean 'port'?"),
        ("health=on", "--set: health: expected NAME.KEY=value"),
        ("port=-1", "site.yaml with --set: port must not be negative"),
    ],
)
def test_bad_flags(override: str, message: str) -> None:
    with pytest.raises(InputError, match=re.escape(message)):
        load("port: 1", override)


def test_keys_are_as_users_write_them() -> None:
    assert settings.keys(Health) == ["interval", "strict"]


paths = st.lists(st.sampled_from([*settings.keys(Site), "name", "interval", ""]), max_size=3).map(".".join)


@hypothesis.given(st.lists(st.tuples(paths, st.text() | st.just("1s")).map("=".join), max_size=3))
def test_any_flags_are_read_or_refused(overrides: list[str]) -> None:
    with contextlib.suppress(InputError):
        settings.load(Site, None, overrides)
