"""Hangs, stragglers and starved jobs; and telling a bad node from a bad job."""

import random

import pytest

from phalanx_proto.protocol import Cause, Pace, Standstill, Usage
from phalanx_scheduler.core.events import DrainRequested
from phalanx_scheduler.model.reputation import HALF_LIFE_S, Reputation, score
from phalanx_scheduler.model.settings import HealthSettings
from tests.simulation.world import World


def causes(sim, job):
    return [attempt.cause for attempt in sim.attempts(job)]


def held(sim):
    return {name: list(sim.member(name).holds) for name in sim.nodes if sim.member(name).holds}


def stuck_job(sim, *, still=True, **keys):
    job = sim.start(nodes=3, gpus_per_node=8, **{"save_every": 4, **keys})
    sim.run(5)
    sim.training.hang(sim.task(job, "n2"), still=still)
    return job


def test_a_hung_job_is_restarted_and_the_rank_that_stopped_first_is_named(sim):
    job = stuck_job(sim)
    sim.run(28)
    assert causes(sim, job) == [None]
    sim.run(8)
    first, second = sim.attempts(job)
    assert (first.cause, first.blame, second.resumed_step) == ("hung", "job", 8)
    assert "rank 1 on n2 stopped first" in first.detail
    assert first.first_failure.last_lines == "load < train"


def test_a_hang_with_no_progress_spends_a_retry(sim):
    job = stuck_job(sim, save_every=0)
    sim.run(40)
    assert (sim.state(job), sim.job(job).status.exit_code) == ("failed", 137)


def test_a_job_that_is_still_computing_is_flagged_much_later_and_left_running(sim):
    job = stuck_job(sim, still=False)
    sim.run(590)
    assert sim.concerns(job) == {}
    sim.run(1500)
    assert causes(sim, job) == [None]
    assert "may have hung between steps" in sim.concerns(job)["hung"]


def test_ranks_that_spin_are_ended_once_their_peer_is_seen_not_to_run(sim):
    job = stuck_job(sim, still=False)
    sim.run(590)
    for node in sim.placement(job):
        sim.task(job, node).progress(
            standstill=Standstill(linked=1, stuck_s=590 * (node == "n2"), mute_s=590)
        )
    sim.run(20)
    assert causes(sim, job) == ["hung", None]


def test_a_stopped_rank_is_found_as_soon_whatever_its_peers_do(sim):
    job = stuck_job(sim, still=False)
    sim.run(25)
    sim.task(job, "n2").progress(standstill=Standstill(stopped=1))
    sim.run(10)
    assert "one of its ranks has been stopped" in sim.attempts(job)[0].detail


def test_a_lone_rank_that_waits_in_silence_is_only_flagged(sim):
    job = sim.start(gpus_per_node=8, steps=20)
    sim.run(5)
    sim.training.hang(task := sim.task(job, "n1"))
    sim.run(45)
    assert "--hang-timeout would end it" in sim.concerns(job)["hung"]
    sim.training.gangs[task.status.id].stuck = None
    sim.run(10)
    assert causes(sim, job) == ["completed"]


def test_a_long_save_is_not_taken_for_a_hang(sim):
    job = stuck_job(sim)
    sim.task(job, "n2").progress(saving=True)
    sim.run(1700)
    assert causes(sim, job) == [None]
    sim.run(110)
    assert "in a save" in sim.attempts(job)[0].detail


def test_the_limit_between_steps_is_learned(sim):
    job = stuck_job(sim)
    for node in sim.placement(job):
        sim.task(job, node).progress(pace=Pace(0.5, longest_step_s=40))
    sim.run(195)
    assert causes(sim, job) == [None]
    sim.run(15)
    assert causes(sim, job) == ["hung", None]


def test_a_restart_that_never_reaches_a_step_is_hung_in_start_up(sim):
    job = sim.start(gpus_per_node=8, retries=1, hang_timeout_s=10)
    sim.run(5)
    sim.training.reports_steps = False
    sim.nodes["n1"].break_device()
    sim.run(620)
    assert "in start-up" in sim.attempts(job)[1].detail


def test_a_job_that_reports_nothing_is_never_killed_for_silence(sim):
    sim.training.reports_steps = False
    job = stuck_job(sim, hang_timeout_s=10)
    sim.run(2000)
    assert causes(sim, job) == [None]


@pytest.mark.parametrize(("timeout_s", "expected"), [(0, [None]), (5, ["hung", None])])
def test_a_job_can_set_its_own_limit(sim, timeout_s, expected):
    job = stuck_job(sim, hang_timeout_s=timeout_s)
    sim.run(10 if timeout_s else 700)
    assert causes(sim, job) == expected


def test_an_outage_of_the_scheduler_is_not_a_hang(sim):
    job = sim.start(nodes=2, gpus_per_node=8, hang_timeout_s=5)
    sim.run(5)
    sim.scheduler.pause()
    sim.run(100)
    sim.scheduler.pause(False)
    sim.run(20)
    assert causes(sim, job) == [None]


def test_a_hang_that_is_only_observed_is_flagged():
    sim = World(health=HealthSettings(observe_only=True))
    job = stuck_job(sim)
    sim.run(60)
    assert (causes(sim, job), list(sim.concerns(job)), len(sim.notes("job-hung"))) == ([None], ["hung"], 1)


def test_a_slow_node_is_named_and_replaced_after_a_save_and_tried_again_later():
    sim = World(health=HealthSettings(retry_after_s=60))
    job = sim.start(nodes=2, gpus_per_node=8, listens=True, save_every=10)
    sim.nodes["n2"].slowness = 2
    sim.run(25)
    first, second = sim.attempts(job)
    assert (first.cause, first.blame, second.resumed_step) == ("straggler", "node", first.step)
    assert "n2-gpu0" in first.detail
    assert held(sim) == {"n2": ["straggler"]}
    sim.run(70)
    assert held(sim) == {}


def test_a_moment_of_slowness_moves_nothing(sim):
    job = sim.start(nodes=2, gpus_per_node=8, listens=True, save_every=10)
    for slowness in (2, 1, 2, 1, 1.1, 1.1):
        sim.nodes["n2"].slowness = slowness
        sim.run(15)
    assert (causes(sim, job), sim.notes("job-straggler")) == ([None], [])


@pytest.mark.parametrize(
    "keys", [{"nodes": 6}, {"nodes": 3, "within": "rack"}, {"nodes": 2, "time_limit_s": 24}]
)
def test_a_straggler_stays_when_a_move_cannot_pay(sim, keys):
    job = sim.start(gpus_per_node=8, listens=True, grace_s=1, **keys)
    sim.nodes["n2"].slowness = 2
    sim.run(23.3)
    assert (causes(sim, job), held(sim), list(sim.concerns(job))) == ([None], {}, ["straggler"])


def test_a_rank_that_is_slow_everywhere_costs_one_move_and_clears_the_node(sim):
    sim.training.heavy_rank = 1
    job = sim.start(nodes=2, gpus_per_node=8, listens=True, save_every=10)
    sim.run(200)
    assert (causes(sim, job), held(sim)) == (["straggler", None], {})
    assert "its work is larger" in sim.concerns(job)["straggler"]


def use(sim, job, usage, **by_node):
    for node in sim.placement(job):
        sim.nodes[node].reconciler.observed[sim.task(job, node).status.id].usage = by_node.get(node, usage)


def test_a_clock_gives_away_a_straggler_in_a_job_that_reports_nothing(sim):
    sim.training.reports_steps = False
    job = sim.start(nodes=3, gpus_per_node=8, no_restart=True)
    use(sim, job, Usage(1, 1980, 1950, "fine"), n3=Usage(1, 1980, 1100, "n3-gpu5"))
    sim.run(25)
    assert "n3-gpu5 of n3 runs at 1100 MHz" in sim.concerns(job)["straggler"]


@pytest.mark.parametrize(
    ("utilization", "pace", "cause"),
    [
        (0.0, None, "idleness"),
        (0.15, None, "input pipeline, or other work"),
        (0.2, Pace(1000, 1000, compute_s=200, input_s=750), "waits for data in 75%"),
        (0.99, Pace(1000, 1000, compute_s=150, input_s=10), "communication"),
        (0.99, Pace(1000, 1000, compute_s=800), None),
        (0.6, None, None),
    ],
)
def test_a_starved_job_is_flagged_with_its_likely_cause(sim, utilization, pace, cause):
    sim.training.reports_steps = False
    job = sim.start(nodes=2, gpus_per_node=8)
    use(sim, job, Usage(utilization))
    for node in sim.placement(job):
        sim.task(job, node).progress(pace=pace)
    sim.run(100)
    assert sim.concerns(job) == {}
    sim.run(30)
    assert cause in sim.concerns(job)["starved"] if cause else sim.concerns(job) == {}
    assert causes(sim, job) == [None]


def test_a_node_that_fails_every_job_is_steered_clear_of(sim):
    sim.nodes["n1"].crashes_jobs = True
    jobs = []
    for _ in range(8):
        jobs.append(sim.start(steps=2, gpus_per_node=8))
        sim.run(3)
    assert [sim.state(job) for job in jobs] == ["failed"] * 2 + ["succeeded"] * 6


@pytest.mark.parametrize("breakage", ["crashes_jobs", "lacks_mount"])
def test_it_is_held_when_unrelated_jobs_fail_there(sim, breakage):
    setattr(sim.nodes["n1"], breakage, True)
    sim.start(nodes=5, gpus_per_node=8, exclude=("n1",))
    for number, owner in enumerate(("ada", "bo", "cy")):
        assert held(sim) == {}
        sim.start(steps=number + 1, gpus_per_node=8, owner=owner)
        sim.run(1)
    assert held(sim) == {"n1": ["failures"]}


def test_it_is_held_when_the_same_jobs_work_elsewhere(sim):
    sim.nodes["n1"].crashes_jobs = True
    others = sim.start(nodes=5, gpus_per_node=8, exclude=("n1",))
    jobs = [sim.start(steps=2, gpus_per_node=8, retries=20) for _ in range(3)]
    sim.run(5)
    sim.cancel(others)
    sim.run(70)
    assert [sim.state(job) for job in jobs] == ["succeeded"] * 3
    assert held(sim) == {"n1": ["failures"]}


def test_a_job_that_fails_everywhere_is_blamed_and_no_node_is(sim):
    jobs = []
    for _ in range(20):
        jobs.append(sim.start(crash_at=1, gpus_per_node=8, retries=2))
        sim.start(steps=1)
        sim.run(5)
    assert {attempt.blame for job in jobs for attempt in sim.attempts(job)} == {"job"}
    assert sim.notes("node-held") == sim.notes("node-lemon") == []


def test_a_job_that_crashes_at_its_end_and_again_when_it_resumes_there_gets_no_node_held(sim):
    for owner in ("ada", "bo", "cy"):
        job = sim.start(gpus_per_node=8, save_every=2, owner=owner, exclude=("n3", "n4", "n5", "n6"))
        for lasts_s in (5, 0.5):
            sim.run(lasts_s)
            sim.task(job, sim.placement(job)[0]).conclude(Cause.RANK_FAILED)
        sim.run(1)
        assert causes(sim, job) == ["rank-failed"] * 2

    assert sim.notes("node-held") == [] and not any(sim.member(name).strikes for name in sim.nodes)


def test_large_jobs_are_steered_away_from_a_lemon_even_after_a_restart(sim):
    for _ in range(12):
        sim.start(steps=1, nodes=3, gpus_per_node=8, exclude=("n1",))
        sim.run(1)
    for _ in range(3):
        sim.start(nodes=3, gpus_per_node=8, nodelist=("n1", "n2", "n3"), no_restart=True)
        sim.nodes["n1"].kill_supervisors()
        sim.run(2)
    assert [note.node for note in sim.notes("node-lemon")] == ["n1"]
    sim.scheduler.crash()
    sim.scheduler.start()
    sim.run(2)
    assert sim.placement(sim.start(nodes=3, gpus_per_node=8)) == ["n4", "n5", "n6"]
    assert held(sim) == {}


def test_one_job_that_keeps_crashing_makes_no_lemon(sim):
    job = sim.start(nodes=2, gpus_per_node=8, save_every=2)
    for _ in range(10):
        sim.run(3)
        sim.task(job, sim.placement(job)[0]).conclude(Cause.RANK_FAILED)
    sim.run(1)
    assert len(sim.attempts(job)) == 11
    assert sim.notes("node-lemon") == []


def test_a_lemon_stands_out_from_chance_and_from_nodes_that_serve_large_jobs():
    draw, fleet, nodes = random.Random(0), Reputation(), [Reputation() for _ in range(200)]
    for _ in range(3000):
        large = draw.random() < 0.1
        gang = draw.sample(range(100, 200), 32) if large else draw.sample(range(100), 2)
        failed = draw.random() < (0.4 if large else 0.5 if 7 in gang else 0.01)
        for index in gang:
            for counts in (nodes[index], fleet):
                counts.count(len(gang), now=0, failed=failed)
    assert [index for index, node in enumerate(nodes) if score(node, fleet, 0).lemon] == [7]
    assert not score(nodes[7], fleet, 5 * HALF_LIFE_S).lemon


def test_a_job_whose_devices_work_while_its_host_sleeps_is_not_still(sim):
    job = stuck_job(sim)
    use(sim, job, Usage(1.0))
    sim.run(100)
    assert causes(sim, job) == [None]


def test_a_busy_job_has_no_limit_until_its_pace_is_known(sim):
    sim.training.reports_steps = False
    job = sim.start(gpus_per_node=8)
    sim.task(job, "n1").progress(step=0, signs_of_life=1)
    sim.run(2000)
    assert causes(sim, job) == [None]


def test_the_free_restart_after_a_crash_is_tried_on_another_node(sim):
    job = sim.start(gpus_per_node=8, save_every=2)
    sim.run(3)
    sim.nodes["n1"].crashes_jobs = True
    sim.task(job, "n1").conclude(Cause.RANK_FAILED)
    sim.run(3)
    assert (sim.state(job), sim.placement(job)) == ("running", ["n2"])


def test_a_sweep_with_a_bug_holds_no_node(sim):
    sim.start(nodes=5, gpus_per_node=8, exclude=("n1",))
    for _ in range(12):
        sim.start(crash_at=1, gpus_per_node=1)
    sim.run(2)
    sim.ask(DrainRequested(("n1",), ""))
    sim.cancel(1)
    sim.start(steps=1)
    sim.run(5)
    assert sim.notes("node-held") == []


def test_one_incident_makes_no_lemon_of_a_node_with_many_jobs(sim):
    for _ in range(30):
        sim.start(steps=1, gpus_per_node=1, exclude=("n1",))
    for _ in range(8):
        sim.start(gpus_per_node=1, nodelist=("n1",))
    sim.nodes["n1"].kill_supervisors()
    sim.run(5)
    assert sim.notes("node-lemon") == []
