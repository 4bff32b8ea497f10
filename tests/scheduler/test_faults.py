"""What the scheduler does about faults that agents find, drains, and the facility's news."""

import pytest

from phalanx_proto.protocol import Cause, Switch
from phalanx_scheduler.core.events import DrainRequested, FacilityReported, RetestRequested, UndrainRequested
from phalanx_scheduler.model.settings import HealthSettings
from tests.simulation.world import World

RACK = Switch("rack", "r1")


def endings(sim, job):
    return [(attempt.cause, attempt.blame) for attempt in sim.attempts(job)[:-1]]


def holds(sim, node):
    return list(sim.member(node).holds)


def test_a_fatal_fault_recovers_the_job_at_once_and_is_not_its_fault(sim):
    job = sim.start(nodes=2, gpus_per_node=8)
    sim.nodes["n1"].break_device()
    sim.run(0.2)
    assert endings(sim, job) == [("hardware-fault", "node")]
    assert sim.placement(job) == ["n3", "n2"]
    assert holds(sim, "n1") == ["health"]


def test_a_peer_that_is_heard_of_first_does_not_take_the_blame(sim):
    job = sim.start(nodes=2, gpus_per_node=8)
    sim.task(job, "n2").conclude(Cause.RANK_FAILED)
    sim.later(0.003, sim.nodes["n1"].break_device)
    sim.run(1)
    assert endings(sim, job) == [("hardware-fault", "node")]


def test_a_neighbour_of_the_broken_device_saves_and_moves(sim):
    hit, beside = sim.start(gpus_per_node=4), sim.start(gpus_per_node=4, listens=True)
    sim.run(5)
    sim.nodes["n1"].break_device(0)
    sim.run(3)
    assert endings(sim, hit) == [("hardware-fault", "node")]
    assert endings(sim, beside) == [("node-unwell", "node")]
    first, second = sim.attempts(beside)
    assert second.resumed_step == first.step > 5


def test_a_contained_error_restarts_one_job_and_holds_nothing(sim):
    hit, beside = sim.start(gpus_per_node=4), sim.start(gpus_per_node=4)
    sim.nodes["n1"].find("94", "fatal", "restart-job")
    sim.run(5)
    assert (endings(sim, hit), endings(sim, beside)) == ([("hardware-fault", "node")], [])
    assert holds(sim, "n1") == []


def test_an_application_that_faults_is_told_and_left_to_run(sim):
    job = sim.start(gpus_per_node=8)
    sim.nodes["n1"].find("13", "notice", "restart-job", blame="job")
    sim.run(3)
    [attempt] = sim.attempts(job)
    assert "Xid 13" in attempt.warning
    assert (sim.state(job), holds(sim, "n1")) == ("running", [])


def test_a_dead_link_spares_a_job_on_one_node(sim):
    gang = sim.start(nodes=2, gpus_per_node=4)
    alone = sim.start(gpus_per_node=4, nodelist=("n1",), listens=True)
    sim.nodes["n1"].find("link-down", "fatal", device="mlx5_0:1", network=True)
    sim.run(5)
    assert (endings(sim, gang), endings(sim, alone)) == ([("hardware-fault", "node")], [])


def test_a_job_that_cannot_be_asked_to_save_leaves_at_its_next_checkpoint(sim):
    job = sim.start(gpus_per_node=8, save_every=200)
    sim.run(70)
    sim.nodes["n1"].find("overheating", "warning")
    sim.run(20)
    assert "would lose its work" in sim.concerns(job)["staying"]
    sim.run(15)
    assert sim.attempts(job)[1].resumed_step == 200


def test_a_warning_does_not_stop_a_job_that_has_nowhere_to_go(sim):
    sim.ask(DrainRequested(("n6",), ""))
    job = sim.start(nodes=5, gpus_per_node=8, listens=True)
    sim.nodes["n1"].find("overheating", "warning")
    sim.run(10)
    assert "too few other nodes" in sim.concerns(job)["staying"]
    sim.ask(UndrainRequested(("n6",)))
    sim.run(5)
    assert sim.placement(job) == ["n6", "n2", "n3", "n4", "n5"]


def test_a_fault_is_on_the_timeline_once_whatever_restarts(sim):
    sim.nodes["n1"].break_device()
    sim.run(3)
    sim.scheduler.crash()
    sim.scheduler.start()
    sim.nodes["n1"].stop_agent()
    sim.nodes["n1"].start_agent()
    sim.run(5)
    assert (len(sim.notes("fault")), len(sim.notes("node-held"))) == (1, 1)


def test_a_fault_that_clears_does_not_lift_a_drain(sim):
    sim.ask(DrainRequested(("n1",), "new fans"))
    sim.nodes["n1"].find("overheating", "warning")
    sim.run(2)
    assert holds(sim, "n1") == ["admin", "health"]
    sim.nodes["n1"].recover()
    sim.run(2)
    assert holds(sim, "n1") == ["admin"]


def test_a_second_drain_keeps_the_reason_unless_it_gives_one(sim):
    for given, kept in (("", "drained"), ("new fans", "new fans"), ("", "new fans"), ("cables", "cables")):
        sim.ask(DrainRequested(("n1",), given))
        sim.run(1)
        assert sim.member("n1").holds["admin"].reason == kept


def test_undrain_does_not_lift_a_health_hold(sim):
    sim.nodes["n1"].break_device()
    sim.ask(UndrainRequested(("n1",)))
    sim.run(2)
    assert holds(sim, "n1") == ["health"]


def test_a_node_on_probation_gets_small_jobs_and_large_ones_only_if_they_need_it():
    sim = World(health=HealthSettings(probation_s=60))
    relapse(sim)
    avoids = sim.start(nodes=3, gpus_per_node=8)
    assert sim.placement(avoids) == ["n4", "n5", "n6"]
    assert "n1" in sim.placement(sim.start(nodes=3, gpus_per_node=8))
    sim.run(70)
    assert sim.member("n1").node.probation_until is None


def test_a_spare_that_is_on_probation_makes_way_for_one_that_a_restart_would_take():
    sim = World()
    relapse(sim)
    busy = [sim.start(nodes=1, gpus_per_node=8, nodelist=(name,)) for name in ("n4", "n5", "n6")]
    gang = sim.start(nodes=2, gpus_per_node=8, spares=1)
    assert sim.job(gang).status.spares == ("n1",)

    sim.cancel(busy[0])
    sim.run(3)

    assert sim.job(gang).status.spares == ("n4",)


def relapse(sim):
    sim.nodes["n1"].find("overheating", "warning")
    sim.run(2)
    sim.nodes["n1"].recover()
    sim.run(2)


def test_a_node_that_keeps_relapsing_stays_out_until_it_is_retested(sim):
    for _ in range(2):
        relapse(sim)
        assert holds(sim, "n1") == []
    relapse(sim)
    assert "phalanx retest n1" in sim.member("n1").holds["health"].reason
    sim.ask(RetestRequested(("n1",)))
    sim.run(2)
    assert holds(sim, "n1") == []


def test_a_node_is_mended_only_once_it_is_empty_and_nobody_else_holds_it(sim):
    job = sim.start(gpus_per_node=4, no_restart=True)
    sim.nodes["n1"].break_device(7)
    sim.run(3)
    assert not sim.nodes["n1"].may_mend
    sim.cancel(job)
    sim.run(3)
    assert sim.nodes["n1"].may_mend
    sim.ask(DrainRequested(("n1",), "hands inside"))
    sim.run(3)
    assert not sim.nodes["n1"].may_mend


def test_a_wrong_rule_cannot_hold_the_whole_fleet(sim):
    for node in sim.nodes.values():
        node.find("check:new", "warning", device="")
    sim.run(3)
    assert [name for name in sim.nodes if holds(sim, name)] == ["n1", "n2"]
    assert len(sim.notes("node-not-held")) == 4
    assert sim.state(sim.start(nodes=4, gpus_per_node=8)) == "running"
    sim.nodes["n1"].recover()
    sim.run(3)
    assert sum(bool(holds(sim, name)) for name in sim.nodes) == 2


def test_observing_touches_nothing_but_still_gets_the_blame_right():
    sim = World(health=HealthSettings(observe_only=True))
    job = sim.start(nodes=2, gpus_per_node=8, listens=True)
    sim.nodes["n1"].find("48", "fatal", "reset-device")
    sim.ask(FacilityReported(RACK, leak=True))
    sim.run(5)
    assert (endings(sim, job), holds(sim, "n1"), sim.nodes["n1"].may_mend) == ([], [], False)
    assert "only observes" in sim.notes("node-not-held")[0].text
    sim.task(job, "n1").conclude(Cause.RANK_FAILED)
    sim.run(2)
    assert endings(sim, job) == [("hardware-fault", "node")]


def test_a_drain_can_wait_for_a_checkpoint(sim):
    job = sim.start(gpus_per_node=8, save_every=40)
    sim.ask(DrainRequested(("n1",), "", at_checkpoint=True))
    sim.run(15)
    assert endings(sim, job) == []
    sim.run(8)
    assert endings(sim, job) == [("drained", "cluster")]
    assert sim.attempts(job)[1].resumed_step == 40


@pytest.mark.parametrize("no_restart", [False, True])
def test_a_drain_can_wait_for_a_deadline_which_outlives_the_scheduler(sim, no_restart):
    job = sim.start(gpus_per_node=8, listens=True, no_restart=no_restart)
    sim.ask(DrainRequested(("n1",), "", deadline_s=30))
    sim.run(10)
    sim.scheduler.crash()
    sim.scheduler.start()
    sim.run(18)
    assert sim.attempts(job)[0].cause is None
    sim.run(6)
    assert sim.attempts(job)[0].cause == "drained"
    assert sim.attempts(job)[0].checkpoint_step >= 60


@pytest.mark.parametrize("deadline_s", [-1, float("nan"), 1e12])
def test_a_senseless_deadline_is_refused(sim, deadline_s):
    assert "deadline" in sim.refusal(DrainRequested(("n1",), "", deadline_s=deadline_s))


def test_a_leak_empties_its_rack_past_the_cap_and_across_a_restart(sim):
    job = sim.start(nodes=3, gpus_per_node=8, listens=True)
    sim.ask(FacilityReported(RACK, leak=True))
    sim.run(3)
    assert (endings(sim, job), sim.placement(job)) == ([("evacuated", "cluster")], ["n4", "n5", "n6"])
    sim.scheduler.crash()
    sim.scheduler.start()
    sim.ask(FacilityReported(RACK, coolant_celsius=30))
    sim.run(3)
    assert [holds(sim, name) for name in ("n1", "n2", "n3")] == [["leak"]] * 3
    sim.ask(FacilityReported(RACK, leak=False))
    sim.run(1)
    assert holds(sim, "n1") == []


def test_coolant_that_hovers_at_its_limit_does_not_toggle_the_hold(sim):
    for celsius, expected in ((44, []), (46, ["coolant"]), (44, ["coolant"]), (40, [])):
        sim.ask(FacilityReported(RACK, coolant_celsius=celsius))
        sim.run(1)
        assert holds(sim, "n1") == expected


def test_a_dead_device_is_not_on_offer_even_past_the_cap(sim):
    for name in ("n2", "n3"):
        sim.nodes[name].find("overheating", "warning")
    sim.run(1)
    sim.nodes["n1"].break_device(0)
    sim.run(1)
    assert holds(sim, "n1") == []
    assert sim.state(sim.start(gpus_per_node=8, nodelist=("n1",))) == "queued"
    sim.nodes["n1"].recover()
    sim.run(1)
    assert sim.member("n1").attempts


def test_a_checkpoint_that_has_grown_old_in_an_outage_does_not_end_a_drain(sim):
    job = sim.start(gpus_per_node=8, save_every=400)
    sim.ask(DrainRequested(("n1",), "", at_checkpoint=True))
    sim.run(5)
    sim.scheduler.crash()
    sim.run(330)
    sim.scheduler.start()
    sim.run(80)
    assert sim.attempts(job)[1].resumed_step == 800
