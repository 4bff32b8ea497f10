"""A job spends on saves what its risk is worth, and never has much at stake while it is young."""

import pytest

from phalanx_scheduler.core import events
from phalanx_scheduler.cost.checkpointing import Mishaps, daly_interval_s
from tests.simulation.world import World

HOUR_S, DAY_S, SAVE_S = 3600, 86_400, 0.2
JOB = {"gpus_per_node": 8, "listens": True}


def state(sim):
    return sim.scheduler.cluster.state


def advice_s(sim, job):
    sim.ask(events.SaveRequested(job))
    sim.run(2)
    return sim.attempts(job)[-1].save_interval_s


def aged(sim, age_s, **keys):
    job = sim.start(**JOB, **keys)
    state(sim).jobs[job].status.earlier_runs_s = age_s
    return job


def test_a_job_saves_less_often_as_it_ages(sim):
    young, old = (advice_s(sim, aged(sim, age_s)) for age_s in (0, 9 * DAY_S))
    assert young == 600
    assert old == pytest.approx(daly_interval_s(SAVE_S, 1 / (1 / 264 + 1 / 63) * DAY_S), rel=0.01)


@pytest.mark.parametrize(("age_s", "interval_s"), [(0, 600), (900, 900), (DAY_S, 2000)])
def test_however_good_its_owners_record_the_interval_is_within_the_jobs_age_and_the_cap(age_s, interval_s):
    sim = World(checkpoint_interval_max_s=2000)
    sim.training.save_s = 0.5
    job = aged(sim, age_s)
    state(sim).shares.mishaps_of(state(sim).jobs[job].account).exposure = 1000
    assert advice_s(sim, job) == pytest.approx(interval_s, rel=0.01)


def test_an_old_job_saves_soon_after_a_restart(sim):
    job = aged(sim, 9 * DAY_S)
    assert advice_s(sim, job) > 600
    sim.ask(events.DrainRequested(tuple(sim.placement(job)), ""))
    sim.run(10)
    assert sim.attempts(job)[1].save_interval_s == 600


def test_an_elastic_job_keeps_saving_often_while_it_could_grow(sim):
    assert advice_s(sim, aged(sim, 9 * DAY_S, nodes=8, min_nodes=2)) == 600


def test_an_interval_that_the_user_gave_stays(sim):
    assert advice_s(sim, aged(sim, 9 * DAY_S, checkpoint_interval_s=77)) == 77


def test_a_cancel_counts_against_its_owners_later_jobs_only(sim):
    before_s = advice_s(sim, job := aged(sim, 9 * DAY_S))
    sim.cancel(job)
    sim.run(3)
    assert advice_s(sim, aged(sim, 9 * DAY_S)) < 0.92 * before_s
    assert advice_s(sim, aged(sim, 9 * DAY_S, owner="bo")) == pytest.approx(before_s, rel=0.01)


def test_a_long_clean_record_is_soon_spoilt():
    record = Mishaps()
    for _ in range(5000):
        record.add(0, DAY_S, is_mishap=False)
    assert record.rate == pytest.approx(0.001)
    for _ in range(10):
        record.add(0, 2 * HOUR_S, is_mishap=True)
    assert record.rate == pytest.approx(0.01, rel=0.02)


def test_the_disk_takes_over_once_snapshots_have_stopped(sim):
    sim.training.takes_snapshots = True
    job = aged(sim, 90 * DAY_S, nodes=2)
    with_snapshots_s = advice_s(sim, job)
    sim.training.takes_snapshots = False
    sim.run(2)
    state(sim).attempts[job].snapshot_at -= 2 * with_snapshots_s
    assert advice_s(sim, job) < with_snapshots_s / 2


def test_snapshots_with_no_partner_are_not_hurried_by_faults_that_they_would_not_survive():
    sim = World(node_mtbf_s=HOUR_S)
    sim.training.takes_snapshots = True
    alone, gang = sim.start(**JOB), sim.start(nodes=2, **JOB)
    sim.run(2)
    health = state(sim).attempts.health
    assert health[alone].mtbf_s == pytest.approx(14 * HOUR_S)
    assert health[gang].mtbf_s < 0.6 * HOUR_S


def test_a_job_on_spot_nodes_saves_for_their_interruptions():
    sim = World(
        cluster="nodes: [{name: spot, names: s1, accelerator: H100, tenure: spot, interrupted_every: 1d}]"
    )
    assert advice_s(sim, aged(sim, 90 * DAY_S)) == pytest.approx(daly_interval_s(SAVE_S, DAY_S), rel=0.01)


@pytest.mark.parametrize(("unsaved_s", "cancels", "saves"), [(60, 1, False), (900, 1, True), (900, 2, False)])
def test_a_cancel_first_saves_what_the_advice_has_put_off(sim, unsaved_s, cancels, saves):
    job = aged(sim, 9 * DAY_S)
    assert advice_s(sim, job) > 900
    attempt = state(sim).attempts[job]
    attempt.checkpoint_at -= unsaved_s
    before = attempt.checkpoint_step

    for _ in range(cancels):
        sim.cancel(job)
    sim.run(20)

    assert sim.state(job) == "cancelled"
    assert (sim.attempts(job)[0].checkpoint_step > before) == saves
