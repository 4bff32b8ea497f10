"""Budgets of power. An H100 node is booked for 2.8 kW, and for 8.4 kW with a job on all its devices."""

import pytest

from phalanx_proto.protocol import Switch, Usage
from phalanx_scheduler.core import events
from phalanx_scheduler.model.settings import QueueSettings
from tests.simulation.world import World

WHOLE = {"gpus_per_node": 8}
RACK = Switch("rack", "rack1")


def world(power="{}", **settings):
    nodes = 'nodes: [{names: "g[1-6]", accelerator: H100, levels: {row: 6, rack: 3}}]'
    return World(cluster=f"{nodes}\npower: {power}", **settings)


def draw(sim, job, watts):
    for node in sim.placement(job):
        sim.nodes[node].reconciler.observed[sim.task(job, node).status.id].usage = Usage(
            1.0, power_watts=watts
        )


def test_a_gang_goes_where_there_is_power():
    assert (sim := world()).placement(sim.start(nodes=2, **WHOLE)) == ["g1", "g2"]
    assert (sim := world("{rack rack1: 15kW}")).placement(sim.start(nodes=2, **WHOLE)) == ["g4", "g5"]


def test_a_row_limits_its_racks_and_why_gives_the_figures():
    sim = world("{row: 30kW}")
    sim.start(nodes=2, **WHOLE)
    assert "row row1 may draw 30.0 kW, of which 28.0 kW is booked" in sim.why(sim.start(**WHOLE)).reason


def test_a_measured_draw_below_the_catalogues_makes_room_once_it_has_settled():
    sim = world("{row: 30kW}", queue=QueueSettings(power_settle_s=10))
    first, second = sim.start(nodes=2, **WHOLE), sim.start(**WHOLE)
    draw(sim, first, 300)
    sim.run(5)
    assert sim.state(second) == "queued"
    sim.run(8)
    assert sim.state(second) == "running"
    draw(sim, first, 690)
    sim.run(5)
    assert "power-limit" in [sim.attempts(each)[0].cause for each in (first, second)]
    assert sim.scheduler.cluster.state.fleet.meter.booked[""] <= 30_000


@pytest.mark.parametrize("event", [events.PowerLimitSet(RACK, 20_000), events.FacilityReported(RACK, 20_000)])
def test_when_a_limit_drops_the_cheapest_saves_and_yields(event):
    sim = world()
    dear = sim.start(nodelist=("g1",), save_every=2, **WHOLE)
    sim.run(2)
    dearer = sim.start(nodelist=("g2",), no_restart=True, **WHOLE)
    cheap = sim.start(listens=True, exclude=("g4", "g5"), **WHOLE)
    sim.training.hang(sim.task(dear, "g1"))  # So it has unsaved work, and cannot be asked to save.
    sim.run(10)
    assert sim.placement(cheap) == ["g3"]
    sim.ask(event)
    sim.run(3)
    first, second = sim.attempts(cheap)
    assert (first.cause, second.resumed_step, list(second.tasks)) == ("power-limit", first.step, ["g6"])
    assert [len(sim.attempts(each)) for each in (dear, dearer)] == [1, 1]


def test_a_limit_that_was_set_outlives_the_scheduler_until_it_is_taken_back():
    sim = world()
    sim.ask(events.PowerLimitSet(RACK, 0))
    job = sim.start(nodes=4, **WHOLE)
    sim.scheduler.crash()
    sim.scheduler.start()
    sim.run(3)
    assert sim.state(job) == "queued"
    sim.ask(events.PowerLimitSet(RACK, None))
    sim.run(1)
    assert sim.state(job) == "running"
    assert "did you mean" in sim.refusal(events.PowerLimitSet(Switch("rack", "rak1"), 5))


def test_small_jobs_do_not_use_up_the_power_that_a_large_one_waits_for():
    sim = world("{row: 35kW}")
    sim.start(steps=10, **WHOLE)
    large = sim.start(nodes=3, **WHOLE)
    small = sim.start(**WHOLE)
    sim.run(8)
    assert (sim.state(large), sim.state(small)) == ("running", "queued")


def test_nobody_is_preempted_for_nodes_that_have_no_power():
    sim = world("{rack rack2: 9kW}")
    victim = sim.start(nodes=3, preemptible=True, **WHOLE)
    sim.run(31)
    sim.start(nodes=4, priority=1, **WHOLE)
    assert sim.state(victim) == "running"


def test_a_job_that_holds_only_the_power_is_preempted_for_it():
    sim = world("{row: 23kW}")
    victim = sim.start(nodelist=("g1",), preemptible=True, **WHOLE)
    sim.run(31)
    job = sim.start(nodelist=("g4",), priority=1, **WHOLE)
    sim.run(2)
    assert (sim.state(victim), sim.state(job)) == ("queued", "running")


def test_a_job_that_was_shed_for_outgrowing_its_booking_is_not_let_in_at_the_old_one():
    sim = world(queue=QueueSettings(power_settle_s=2))
    job = sim.start(save_every=2, **WHOLE)
    draw(sim, job, 300)
    sim.run(5)
    sim.ask(events.PowerLimitSet(Switch("row", "row1"), 20_000))
    sim.nodes["g1"].kill_supervisors()
    sim.run(0.5)
    draw(sim, job, 690)
    sim.run(10)
    assert (sim.state(job), len(sim.attempts(job))) == ("queued", 2)
