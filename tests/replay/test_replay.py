"""Small traces whose outcome can be worked out by hand, and larger ones held to what must always be so."""

import math
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from phalanx.job import snapshot_plans
from phalanx_scheduler import cluster_config
from phalanx_scheduler.core.validate import validate
from phalanx_scheduler.simulator import fleet, outages
from phalanx_scheduler.simulator.clock import EPOCH
from phalanx_scheduler.simulator.policies import POLICIES
from phalanx_scheduler.simulator.replay import Replay, Scenario
from phalanx_scheduler.simulator.results import LOSSES
from phalanx_scheduler.simulator.trace import Assumptions, FaultTrace, Outage, TracedJob

HOUR_S = 3600
EXAMPLES = Path(__file__).parents[2] / "examples" / "clusters"
SNAPSHOTS = {"snapshot_rules": snapshot_plans}


def scenario(jobs, nodes=2, cuts=None, faults=outages.NONE, site=None, **assumed):
    """Each job is its arrival, its run time and its GPUs, and perhaps more."""
    usual = cluster_config.load()
    site = fleet.named(site or fleet.of_size(usual, nodes, 8, usual.find("H100")))
    if cuts:
        histories = {node: (Outage(*times),) for node, times in cuts.items()}
        faults = outages.AsGiven(FaultTrace(histories, 1e6), tuple(fleet.inventories(site)))
    traced = [TracedJob(str(number), *job) for number, job in enumerate(jobs)]
    return Scenario(traced, site, Assumptions(**assumed), faults)


def play(scenario, policy="phalanx"):
    """The result, and each job's attempts as their starts and ends."""
    attempts = {}

    def note(job, attempt):
        times = (round(attempt.placed_at - EPOCH, 1), round(attempt.ended_at - EPOCH, 1))
        attempts.setdefault(int(job.id), []).append(times)

    return Replay(scenario, POLICIES[policy], note).run(), attempts


def crowd(seed, count=150):
    draw, at, jobs = random.Random(seed), 0, []
    for _ in range(count):
        at += draw.expovariate(1 / 900)
        gpus = draw.choice([0, 1, 1, 1, 2, 4, 8, 8, 13, 24])
        limit_s = draw.choice([None, None, 6 * HOUR_S])
        jobs.append((at, draw.lognormvariate(7, 2), gpus, None, 4, draw.choice("abc"), "", limit_s))
    return jobs


def test_an_undisturbed_job_takes_its_traced_time_and_its_saves():
    result, attempts = play(scenario([(0, 60 + 2.5 * HOUR_S, 8)]), "slurm")
    assert attempts == {0: [(0, 60 + 2.5 * HOUR_S + 120)]}
    assert result.useful_gpu_hours == 20
    assert result.lost_gpu_hours == pytest.approx(
        dict.fromkeys(LOSSES, 0) | {"saves": 8 * 2 / 60, "startup": 8 / 60}, abs=1e-5
    )
    assert result.utilisation == 0.5
    assert result.energy_kwh == pytest.approx(result.gpu_hours * 0.7 * (0.8 + 0.5) * 1.2, rel=1e-3)


@pytest.mark.parametrize(
    ("policy", "limit_s", "starts"),
    [
        ("fifo", 500, 1100),
        ("slurm", None, 1100),
        ("slurm", 500, 20),
        ("slurm-tuned", None, 1100),
        ("slurm-tuned", 500, 20),
        ("phalanx", None, 20),
    ],
)
def test_who_may_pass_a_blocked_gang(policy, limit_s, starts):
    jobs = [
        (0, 1000, 8, None, None, "", "", 2000),
        (10, 100, 16),
        (20, 300, 1, None, None, "", "", limit_s),
    ]
    _, attempts = play(scenario(jobs, listening=0, preemptible=1), policy)
    assert (attempts[1][0][0], attempts[2][0][0]) == (1000, starts)


def test_a_job_that_listens_saves_in_the_background_once_early_and_then_as_advised():
    assert play(scenario([(0, 1000, 8)], listening=1))[1] == {0: [(0, 1000 + 2 * 2)]}
    assert play(scenario([(0, 1000, 8)], listening=1, save_blocks_s=60))[1] == {0: [(0, 1000 + 60)]}


def test_a_job_does_not_end_before_its_last_save_is_on_disk():
    assert play(scenario([(0, 100, 8)], listening=1))[1] == {0: [(0, 60 + 30 + 60)]}


def test_snapshots_cost_what_the_job_librarys_rule_comes_to():
    def lost_s(snapshot_s):
        story = scenario([(0, 3000, 8)], listening=1, snapshot_s=snapshot_s, **SNAPSHOTS)
        return play(story)[0].hours_lost * HOUR_S / 8

    taken, age_s = 3, 11
    while (age_s := age_s + snapshot_plans.interval_s(0.1, 14 * HOUR_S, age_s)) < 2940:
        taken += 1
    without_s = play(scenario([(0, 3000, 8)], listening=1))[0].hours_lost * HOUR_S / 8
    assert lost_s(0.1) - without_s == pytest.approx(0.1 * taken, rel=0.1)


def test_long_jobs_spend_less_on_saves_as_their_owners_record_stays_clean():
    def share_lost(jobs):
        result, _ = play(scenario([(0, 48 * HOUR_S, 8)] * jobs, nodes=1, listening=1, **SNAPSHOTS))
        return result.hours_lost / result.gpu_hours

    assert share_lost(20) < 0.0013 < share_lost(1) < 0.0025


@pytest.mark.parametrize(("spares", "cold", "startup_s"), [(1, False, 36), (0, False, 36), (0, True, 60)])
def test_a_large_gang_restarts_warm_from_its_snapshot_and_pays_for_any_spare(spares, cold, startup_s):
    assumed = {"listening": 1, "spares": spares, "cold_restarts": cold, "snapshot_s": 0.04, **SNAPSHOTS}
    result, attempts = play(scenario([(0, 2000, 64)], nodes=9, cuts={"node1": (600, 1e5)}, **assumed))
    redone_s = result.lost_gpu_hours["faults"] * HOUR_S / 64 - startup_s
    assert 500 < redone_s < 520 if cold else 0 < redone_s < 20
    assert result.lost_gpu_hours["spares"] == pytest.approx(spares * 8 * attempts[0][1][0] / HOUR_S)
    assert result.useful_gpu_hours + sum(result.lost_gpu_hours.values()) == pytest.approx(result.gpu_hours)


def test_a_snapshot_is_lost_if_its_node_goes_to_another_job():
    def redone_s(*others):
        story = scenario(
            [(0, 2000, 16), *others], cuts={"node1": (600, 3000)}, listening=1, snapshot_s=0.04, **SNAPSHOTS
        )
        return play(story)[0].lost_gpu_hours["faults"] * HOUR_S / 16 - 60

    assert redone_s() < 20
    assert redone_s((800, 50, 8, None, None, "", "", 100)) > 500


def test_a_tuned_slurm_saves_in_the_background_at_dalys_interval():
    faults = outages.AsGiven(FaultTrace({"node2": (Outage(0, 1),)}, 5e5), ("node1", "node2"))
    result, _ = play(scenario([(5, 60 + 9000, 8)], faults=faults), "slurm-tuned")
    assert result.hours_lost == pytest.approx(8 * 2 * (9000 // math.sqrt(2 * 2 * 1e6)) / HOUR_S, abs=1e-4)


def test_a_tuned_slurm_plans_one_job_after_another_on_the_same_nodes():
    def job(at, run_s, gpus):
        return at, run_s, gpus, None, None, "", "", run_s + 10

    # The gang of three is planned after the gang of two, and a job that would delay it has to wait.
    jobs = [job(0, 1000, 16), job(1, 1000, 16), job(2, 1000, 24), job(3, 2500, 8), job(4, 1500, 8)]
    starts = {
        policy: [each[0][0] for _, each in sorted(play(scenario(jobs, nodes=3), policy)[1].items())]
        for policy in ("slurm-tuned", "slurm")
    }
    assert starts["slurm-tuned"] == [0, 1000, 2000, 3000, 4]
    assert starts["slurm"] != starts["slurm-tuned"]


def test_as_in_slurm_a_gang_behind_a_job_with_no_time_limit_keeps_nobody_out():
    _, attempts = play(scenario([(0, 1000, 8), (10, 100, 16), (20, 3000, 1)]), "slurm-tuned")
    assert (attempts[1][0][0], attempts[2][0][0]) == (3020, 20)


def test_a_move_is_paid_for_and_ends_the_loss_to_placement():
    jobs = [(0, 5 * HOUR_S, 15 * 8), (1, 5 * HOUR_S, 15 * 8), (2, 48 * HOUR_S, 16)]
    moved, stayed = (play(scenario(jobs, nodes=32, listening=share))[0] for share in (1, 0))
    assert (moved.moves, moved.preemptions, stayed.moves) == (1, 0, 0)
    assert moved.lost_gpu_hours["moves"] == pytest.approx(16 * (60 + 60) / HOUR_S, rel=0.05)
    assert moved.lost_gpu_hours["placement"] < stayed.lost_gpu_hours["placement"] / 8


def test_first_fit_takes_the_first_nodes_and_pays_for_the_spread():
    jobs = [(0, 3000, 15 * 8), (1, 1060, 16)]
    spread, compact = (play(scenario(jobs, nodes=32, spread_penalty=0.5), each) for each in ("fifo", "slurm"))
    assert (spread[1][1], compact[1][1]) == ([(1, 1561)], [(1, 1061)])
    assert spread[0].lost_gpu_hours["placement"] == pytest.approx(16 * 500 / HOUR_S)


@pytest.mark.parametrize(
    ("policy", "gpus", "noticed_s"),
    [("phalanx", 16, 0.5), ("phalanx", 8, 30), ("slurm", 16, 18), ("slurm", 8, 18)],
)
def test_the_cores_own_liveness_finds_a_dead_node_and_the_job_resumes_from_its_save(policy, gpus, noticed_s):
    cut_at = 60 + HOUR_S + 60 + 600
    jobs = [(0, 60 + 1.5 * HOUR_S, gpus)]
    result, attempts = play(scenario(jobs, nodes=3, cuts={"node1": (cut_at, 1e5)}, listening=0), policy)
    assert attempts[0] == [(0, cut_at + noticed_s), (cut_at + noticed_s, cut_at + noticed_s + 60 + 1800)]
    assert result.lost_gpu_hours["faults"] == pytest.approx(gpus * (600 + noticed_s + 60) / HOUR_S, abs=1e-3)
    assert (result.node_faults, result.interruptions, result.finished) == (1, 1, 1)


def test_a_node_that_begins_down_gets_no_job_until_it_is_back():
    assert play(scenario([(0, 100, 16)], cuts={"node2": (0, 500)}, listening=0))[1] == {0: [(500, 600)]}


def test_jobs_that_can_never_run_are_counted_and_the_replay_ends():
    result, _ = play(scenario([(0, 100, 24), (0, 100, 16), (5, 100, 1)], cuts={"node2": (0, float("inf"))}))
    assert result.finished == 1
    assert sorted(reason.split()[0] for reason in result.unfinished) == ["refused,", "still"]


def test_no_decision_depends_on_a_duration_before_it_has_passed():
    jobs = crowd(1, 60)
    before = play(scenario(jobs, preemptible=1))[1]
    longest = max(before, key=lambda each: before[each][-1][1])
    jobs[longest] = (jobs[longest][0], 5 * jobs[longest][1], *jobs[longest][2:])
    after = play(scenario(jobs, preemptible=1))[1]
    assert {job: [start for start, _ in each] for job, each in before.items()} == {
        job: [start for start, _ in each] for job, each in after.items()
    }


@pytest.mark.parametrize("policy", POLICIES)
def test_under_faults_every_invariant_holds_and_every_hour_is_accounted_for(policy):
    faults = outages.AtRandom(1 / (12 * HOUR_S), HOUR_S)
    story = scenario(crowd(2), nodes=4, faults=faults, listening=0.7, preemptible=0.8, **SNAPSHOTS)
    ledger = Counter()
    replay = Replay(
        story, POLICIES[policy], lambda _, a: ledger.update({s.phase: s.seconds * a.gpus for s in a.spans})
    )
    while replay.step():
        validate(replay.cluster.state)
    result = replay.result()
    assert result.finished + sum(result.unfinished.values()) == len(story.jobs)
    assert result.interruptions > 3
    assert (result.preemptions > 3) == (policy == "phalanx")
    assert result.useful_gpu_hours + sum(result.lost_gpu_hours.values()) == pytest.approx(result.gpu_hours)
    assert ledger["useful"] / HOUR_S == pytest.approx(result.useful_gpu_hours, rel=0.1)
    held = sum(each.held_gpus for each in result.timeline) / len(result.timeline)
    assert held == pytest.approx(32 * result.utilisation, rel=1e-3)


def test_a_pool_grows_for_a_job_and_its_smaller_nodes_are_used(tmp_path):
    (file := tmp_path / "cluster.yaml").write_text(
        "nodes: [{names: own, accelerator: H100},"
        " {name: cloud, names: 'c[1-2]', accelerator: H100, gpus_per_node: 4,"
        " grow: {command: 'true', release_command: 'true', boot: 2m}}]"
    )
    jobs = [(0, HOUR_S, 8), (1000, 100, 8), (3000, 100, 8)]
    _, attempts = play(scenario(jobs, site=cluster_config.load(file), listening=0))
    assert attempts == {0: [(0, HOUR_S)], 1: [(1120, 1220)], 2: [(3120, 3220)]}


def test_a_gang_waits_for_its_optical_circuits():
    site = cluster_config.load(EXAMPLES / "optical-gpu.yaml")
    (pool,) = site.pools
    result, attempts = play(
        scenario([(0, 1000, len(pool.names) * pool.system.per_node)], site=site, listening=0)
    )
    assert result.finished == 1
    assert attempts[0][0][1] == pytest.approx(1000 + pool.crossconnect.switch_s, abs=0.1)
    assert result.lost_gpu_hours["startup"] > result.gpu_hours * 0.06


def test_a_fault_trace_keeps_its_rate_and_its_coincidences_on_a_larger_cluster():
    together = (Outage(100, 200),)
    source = outages.FromTrace(FaultTrace({"a": together, "b": together, "c": (), "d": ()}, 1000))
    firsts = [next(each, None) for each in source.outages(8, seed=3)]
    assert sorted(Counter(firsts).values()) == [2, 2, 4]
    assert firsts != [next(each, None) for each in source.outages(8, seed=4)]


def test_load_scales_arrivals_and_nothing_else():
    assert play(replace(scenario([(0, 100, 1), (1000, 100, 1)], listening=0), load=4))[1][1] == [(250, 350)]
