"""Pools that grow, and nodes that a provider takes back."""

import pytest

from phalanx_scheduler.core import events
from tests.simulation.world import World

WHOLE = {"gpus_per_node": 8}


def world(**keys):
    grow = {"command": "up", "release_command": "down", "boot": "5s", "timeout": "20s", "idle": "10s"} | keys
    return World(
        cluster=f"""
        nodes:
          - {{name: own, names: h1, accelerator: H100, price: 1}}
          - {{name: rented, names: "r[1-4]", accelerator: H100, price: 4, tenure: spot, grow: {grow}}}
        """
    )


def on(sim):
    return [name for name, node in sim.nodes.items() if node.powered and name != "h1"]


@pytest.mark.parametrize(("objective", "rented"), [("time", ["r1"]), ("cost", [])])
def test_a_pool_grows_for_a_job_that_would_rather_pay_than_wait(objective, rented):
    sim = world()
    sim.start(**WHOLE)
    assert on(sim) == []
    job = sim.start(objective=objective, **WHOLE)
    assert ("waits for pool rented to start r1" in sim.why(job).reason) == bool(rented)
    sim.run(4)
    assert (on(sim), sim.state(job)) == (rented, "running" if rented else "queued")


def test_it_grows_at_once_for_a_whole_line_up_to_its_most_and_shrinks_to_its_least():
    sim = world(least=1, most=3)
    sim.run(4)
    assert on(sim) == ["r1"]
    sim.start(pool="rented", array=tuple(range(12)), gpus_per_node=4, steps=10)
    sim.run(3)
    assert (on(sim), len(sim.provider.errands)) == (["r1", "r2", "r3"], 2)
    sim.run(30)
    assert (len(on(sim)), sim.scheduler.cluster.state.jobs) == (1, {})
    assert sim.notes("node-lost") == sim.notes("brake") == []


def test_nodes_that_never_come_are_released_and_asked_for_again_later():
    sim = world()
    sim.provider.has_capacity = False
    job = sim.start(nodes=2, **WHOLE)
    sim.run(25)
    assert "cannot grow for now: r1, r2 did not come within 20 s" in sim.why(job).reason
    sim.provider.has_capacity = True
    sim.run(35)
    assert [each.command for each in sim.provider.errands] == ["up", "down", "up"]
    assert sim.state(job) == "running"


@pytest.mark.parametrize("command", ["grow", "release"])
def test_a_failed_command_leaks_no_node(command):
    sim = world()
    sim.provider.failures[command] = "ended with status 1"
    job = sim.start(pool="rented", steps=2, **WHOLE)
    sim.run(20)
    assert command in sim.notes("pool-failed")[0].text
    sim.provider.failures.clear()
    sim.run(60)
    assert (sim.state(job), on(sim), sim.member("r1").state) == ("succeeded", [], "off")


def test_a_restart_repeats_an_order_that_may_not_have_run():
    sim = world()
    sim.scheduler.crash_point = "after-commit"
    request = sim.submit(pool="rented", **WHOLE)
    sim.run(10)
    assert (sim.state(sim.acknowledged[request]), on(sim)) == ("running", ["r1"])


def test_a_reclaim_notice_makes_a_job_save_and_move_and_the_name_can_be_used_again():
    sim = world()
    job = sim.start(pool="rented", listens=True, **WHOLE)
    sim.run(6)
    sim.ask(events.ReclaimNoticed(("r1",)))
    sim.run(8)
    first, second = sim.attempts(job)
    assert (first.cause, second.resumed_step, on(sim)) == ("reclaimed", first.step, ["r2"])
    assert (sim.member("r1").state, sim.member("r1").holds) == ("off", {})


def test_a_release_confirms_that_a_lost_task_is_dead():
    sim = world()
    job = sim.start(pool="rented", restart_after_confirmed_death=True, **WHOLE)
    sim.run(4)
    sim.nodes["r1"].power_off()
    sim.run(15)
    assert (sim.state(job), len(sim.attempts(job))) == ("running", 2)
