"""When rank 0 orders a snapshot."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from phalanx.job import snapshot_plans, snapshots
from phalanx.job.protocol import Notices


@pytest.mark.parametrize(
    ("blocked_s", "mtbf_s", "age_s", "interval_s"),
    [(0.02, 1e6, 0, 5), (0.02, 1e6, 600, 10), (0.02, 1e6, 1e5, 200), (0.02, None, 1e5, 5), (1e-4, 1e6, 0, 1)],
)
def test_the_interval_grows_with_age_up_to_dalys(blocked_s, mtbf_s, age_s, interval_s):
    assert snapshot_plans.interval_s(blocked_s, mtbf_s, age_s) == pytest.approx(interval_s)


@pytest.mark.parametrize(("blocked_s", "is_replaced"), [(0.1, False), (2, True)])
def test_saves_take_the_place_only_of_snapshots_that_are_far_apart(monkeypatch, blocked_s, is_replaced):
    now, taken_at = 1000.0, []

    def capture():
        nonlocal now
        taken_at.append(now)
        now += blocked_s
        return SimpleNamespace(size=0, write=lambda view: None)

    answer = {"is_pending": False, "failure": "", "counts": (0, 0)}
    keeper = SimpleNamespace(ask=lambda **_: answer, buffer=lambda **_: b"")
    monkeypatch.setattr(snapshots, "_Keeper", lambda _: keeper)
    monkeypatch.setattr(snapshots, "time", SimpleNamespace(monotonic=lambda: now, time_ns=lambda: 0))
    environment = SimpleNamespace(holder=SimpleNamespace(attempt=1), directory=Path(), series="")
    reporter = SimpleNamespace(send=lambda *_, **__: None)
    pacer = snapshots.Snapshots(environment, SimpleNamespace(rank=0, size=1), reporter)
    pacer._is_arranged = True
    while (now := now + 1) < 2000:
        pacer.obey(pacer.decide(Notices(mtbf_s=1e6), saved_at=now // 20 * 20), 0, capture)
    assert (len(taken_at) == 3) if is_replaced else (len(taken_at) > 20)
