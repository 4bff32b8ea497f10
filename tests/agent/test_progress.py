import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phalanx_agent.supervisor.progress import StepPattern, Tracker
from phalanx_proto.convert import to_message
from phalanx_proto.protocol import Progress, TaskId, TaskStatus
from phalanx_proto.v1 import agents_pb2


@pytest.fixture
def tracker():
    return Tracker(100.0, listening=False)


def test_reports_add_up_to_the_jobs_progress(tracker):
    tracker.read_reports(b"resumed 40\nlistening\nstep 41 rank=0 compute_s=0.5\n", 103.0)
    tracker.read_reports(b"saving 41\nsaved 41 path=/a b/request=9\nunblocked 41 blocked_s=2.5\n", 106.0)
    tracker.read_reports(b"finished\n", 107.0)

    assert tracker.progress(110.0) == Progress(
        step=41,
        resumed_step=40,
        saves=1,
        checkpoint_step=41,
        checkpoint_age_s=4.0,
        save_s=2.5,
        startup_s=3.0,
        listening=True,
        finished=True,
    )


def test_steps_are_no_news_and_a_slow_rank_does_not_turn_them_back(tracker):
    tracker.read_reports(b"step 1\n", 101.0)

    assert not tracker.read_reports(b"step 12\nstep 11\nstep 1", 102.0)
    assert tracker.progress(102.0).step == 12
    tracker.read_reports(b"3\n", 103.0)
    assert tracker.progress(103.0).step == 13


@pytest.mark.parametrize(("key", "answered"), [("", 2), ("request=0", 0), ("request=1", 1), ("request=9", 2)])
def test_a_save_answers_the_request_that_it_names_but_none_still_to_come(tracker, key, answered):
    tracker.save_request = 2
    tracker.read_reports(f"saved 5 {key}\n".encode(), 101.0)

    assert tracker.progress(101.0).answered_request == answered


@pytest.mark.parametrize(
    "line",
    [
        b"",
        b"step",
        b"step x",
        b"step -1",
        b"step " + b"9" * 30,
        b"unblocked 1 blocked_s=nan",
        b"\xff",
        b"new 1",
    ],
)
def test_a_garbled_or_unknown_report_changes_nothing(tracker, line):
    assert not tracker.read_reports(line + b"\n", 100.0)
    assert tracker.progress(100.0) == Progress()


@settings(deadline=None)
@given(st.sampled_from(["step", "saved", "resumed", "unblocked"]), st.integers(), st.integers(), st.floats())
def test_no_number_from_a_job_can_keep_its_node_from_reporting(verb, step, request_number, blocked_s):
    tracker = Tracker(0.0, listening=False)
    tracker.read_reports(f"{verb} {step} request={request_number} blocked_s={blocked_s}\n".encode(), 1.0)
    tracker.saved(abs(step) * 10**20, 1.0)  # As read from a checkpoint's name.

    to_message(agents_pb2.TaskStatus, TaskStatus(TaskId(1, 1), progress=tracker.progress(1.0)))


def test_a_pattern_takes_the_last_whole_line_that_matches():
    pattern = StepPattern(r"step ([\d,]+)")

    assert pattern.last_step(b"step 9\rstep 1,000\nloss 0.3\nstep 10") == 1000
    assert pattern.last_step(b"01") is None
    assert pattern.last_step(b"\nstep ,\n") == 1001


def test_a_runaway_pattern_times_out():
    with pytest.raises(TimeoutError):
        StepPattern(r"((\d+)+)+x").last_step(b"1" * 60 + b"\n")
