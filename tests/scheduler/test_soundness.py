"""What a faulty agent or a careless caller must not get into the core."""

import pytest

from phalanx_proto.v1 import agents_pb2
from phalanx_scheduler.core import events
from phalanx_scheduler.model.jobs import JobSpec
from phalanx_scheduler.server.sessions import _is_sound
from phalanx_scheduler.store import batch


@pytest.mark.parametrize(
    "absurd",
    [
        {"usage": {"power_watts": 1.7e308}},
        {"usage": {"lowest_clock_mhz": -1}},
        {"progress": {"save_s": 1e300}},
    ],
)
def test_an_absurd_figure_is_dropped_and_the_rest_of_the_report_is_heard(absurd):
    report = agents_pb2.Report(tasks=[{"id": {"job_id": 1}, "ended": True, **absurd}])
    assert _is_sound(report)
    assert report.tasks[0] == agents_pb2.TaskStatus(id={"job_id": 1}, ended=True)


def test_the_jobs_that_one_may_wait_for_are_counted_once_and_bounded(sim, monkeypatch):
    monkeypatch.setattr(batch, "AWAITED_MAX", 15)
    first, second = (sim.start(array=tuple(range(10))) for _ in range(2))

    def refusal(*after):
        return sim.refusal(
            events.JobSubmitted("ada", "", JobSpec(("train", "1", "0", "0", "0"), "/", after_ok=after))
        )

    assert refusal(*[first] * 1000) is None
    assert "may wait for 15 jobs" in refusal(first, second)
