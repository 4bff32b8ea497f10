"""What the daemon hides from the garbage collector must not need it."""

import gc

from phalanx_scheduler.model.attempts import Attempt
from phalanx_scheduler.model.jobs import Job
from phalanx_scheduler.server import gc_tuning


def test_the_survivors_of_a_slow_collection_are_not_walked_again(monkeypatch):
    monkeypatch.setattr(gc_tuning, "SLOW_S", -1)
    with gc_tuning.brief_pauses():
        kept = [[]]
        gc.collect()
        assert not any(each is kept for each in gc.get_objects())
    assert any(each is kept for each in gc.get_objects())


def test_a_job_that_has_ended_is_freed_without_the_collector(sim):
    def held():
        return {type(each) for each in gc.get_objects()} & {Job, Attempt}

    with gc_tuning.brief_pauses():
        gc.freeze()  # Hides those of other tests.
        with gc_tuning.loading():
            job = sim.start(gpus=16, save_every=2)
            sim.run(10)
            assert held() == {Job, Attempt}
            sim.cancel(job)
            sim.run(40)
            assert held() == set()
