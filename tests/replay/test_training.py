"""The closed forms for an attempt's progress, against counting it out second by second."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phalanx_scheduler.simulator.training import Training


def counted(work, startup, save, interval, until):
    """The work done, the work saved, the saves, and when it ended if it has."""
    done = saved = saves = 0
    saving = None
    for second in range(startup, until):
        if done == work:
            return done, saved, saves, second
        if saving is None and done - saved == interval:
            saving = save
        if saving is None:
            done += 1
        elif (saving := saving - 1) == 0:
            saved, saves, saving = done, saves + 1, None
    return done, saved, saves, None


@given(*[st.integers(1, 40)] * 4, st.lists(st.integers(0, 300), min_size=1, max_size=4))
def test_it_agrees_with_counting_however_often_it_is_looked_at(work, startup, save, interval, times):
    training = Training(work, 0, 1.0, save, interval, at=0, ready_at=startup)
    ends_at = counted(work, startup, save, interval, 10_000)[3]
    for now in sorted(times):
        training.advance(now)
        assert (training.done, training.saved, training.saves) == counted(work, startup, save, interval, now)[
            :3
        ]
        assert training.ends_at == ends_at


def test_a_request_is_answered_after_start_up_and_restarts_the_interval():
    training = Training(1000, 0, 2.0, save_s=10, interval_s=300, at=0, ready_at=60, is_asked=True)
    assert training.next_saved_at == 70
    training.advance(380)
    assert (training.saves, training.saved) == (2, pytest.approx(150))
