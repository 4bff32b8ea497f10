"""One seed's story: random jobs under random faults; then everything heals, and every job must finish.

One seed in four is gentle. It has only what must never disturb a job: the scheduler dying or stalling,
agents restarting, and messages that are late or repeated. One in three of the rest has a cluster file, with
circuits, budgets of power, data at another site and a pool that grows, and their faults too.
"""

from phalanx_proto.protocol import Switch
from phalanx_scheduler.core import events
from phalanx_scheduler.model.jobs import JobSpec
from phalanx_scheduler.model.settings import QueueSettings, Team
from tests.simulation.world import Weather, World

STORM_S = 30.0
HEALING_S = 900.0
TEAMS = {"a": Team(2, {"H100": 16}), "b": Team(1, {"H100": 8}), "c": Team(1, {"H100": 32}, borrow=False)}
CLUSTER = """
nodes:
  - name: owned
    names: "n[1-6]"
    accelerator: H100
    site: east
    levels: {pod: 2}
    crossconnect: {level: pod, ports: 2, port_gbps: 3200, switch_time: 1s}
    price: 3
  - name: spot
    names: "s[1-3]"
    accelerator: H100
    site: west
    tenure: spot
    price: 1
    grow: {command: grow, release_command: release, boot: 2s, timeout: 10s, idle: 3s}
power: {site east: 45kW}
datasets: {text: {size: 1G, at: [east]}}
staging: {command: copy}
"""


def play(seed):
    """Raises AssertionError if anything that must hold does not. Returns the world, as it ended."""
    gentle, queue = (
        seed % 4 == 0,
        QueueSettings(min_run_s=1, recovery_claim_s=10, ageing_s=10, firm_after_s=20),
    )
    cluster = CLUSTER if not gentle and seed % 3 == 2 else ""
    world = World(seed, racks=(3, 2), cluster=cluster, queue=queue, teams=TEAMS if seed % 2 else {})
    draw = world.random
    for _ in range(draw.randint(1, 4) if cluster else 0):
        world.later(draw.uniform(0, STORM_S), draw.choice(SITE_FAULTS), world)
    world.training.peers_crash = draw.random() < 0.7
    world.weather = Weather(
        0 if gentle else draw.choice([0, 0.02, 0.2]), draw.choice([0, 0.2]), draw.choice([0, 0.3])
    )
    if not gentle and draw.random() < 0.3:
        world.weather.delay_s = 2.0

    requests = []
    for _ in range(draw.randint(4, 9)):
        world.later(draw.uniform(0, STORM_S / 2), lambda: requests.append(_submit(world, gentle)))
    for slot in range(4 if gentle else draw.randint(3, 8)):
        at = (slot + draw.random() / 2) * STORM_S / 4 if gentle else draw.uniform(0, STORM_S)
        world.later(at, draw.choice(GENTLE_FAULTS if gentle else FAULTS), world)
        if not gentle and draw.random() < 0.5:  # Faults come in pairs.
            world.later(at + draw.choice([0, 0.01, 0.4, 3]), draw.choice(FAULTS), world)
    world.run(STORM_S + 4)

    _heal(world)
    for _ in range(int(HEALING_S)):
        world.run(1)
        if _is_at_rest(world, requests):
            break
    else:
        raise AssertionError(f"after healing, it never came to rest: {world.scheduler.cluster.state.jobs}")
    jobs = world.store.jobs_after(0, 1000)
    asked_for = sum(len(world.job(job_id).spec.array) or 1 for job_id in world.acknowledged.values())
    assert len(jobs) == asked_for, "there are jobs that nobody asked for"
    for job in jobs:
        _judge(world, job.id, gentle)
    booked_s = sum(amount.gpu_s for _, amount in world.store.ledger())
    assert abs(booked_s - sum(sum(job.standing.gpu_seconds.values()) for job in jobs)) < 0.01, (
        "the ledgers differ"
    )
    return world


def _submit(world, gentle):
    draw = world.random
    nodes, steps = draw.choice([1, 1, 2, 2, 3, 4]), draw.randint(1, 24)
    keys = {"within": "site" if world.switch else "rack"} if nodes <= 3 and draw.random() < 0.3 else {}
    if not gentle:
        keys |= draw.choice(
            [{}] * 6
            + [{"crash_at": draw.randint(1, steps), "retries": draw.randint(0, 2)}, {"no_restart": True}]
            + [{"time_limit_s": draw.uniform(1, 20), "grace_s": 2.0}, {"restart_after_confirmed_death": True}]
        )
        keys |= _queue_keys(world, nodes, restarts=not keys.get("no_restart"))
    if world.switch:
        keys |= draw.choice([{}, {"objective": "cost"}, {"objective": "cost", "data": ("text",)}])
    return world.submit(
        owner=draw.choice(["ada", "bo"]),
        steps=steps,
        save_every=draw.choice([0, 2, 5]),
        listens=draw.random() < 0.6,
        nodes=nodes,
        gpus_per_node=draw.choice([0, 2, 4, 8]),
        priority=draw.choice([0, 0, 1]),
        **keys,
    )


def _queue_keys(world, nodes, restarts):
    draw, earlier = world.random, sorted(world.acknowledged.values())
    options = [{}, {"array": (0, 1, 2), "array_running": draw.choice([0, 1, 2])}]
    options += [{"after_any": (draw.choice(earlier),)}] if earlier else []
    if restarts:
        options += [{"preemptible": True}] * 4 + [{"spares": 1}, {"min_nodes": draw.randint(1, nodes)}]
    teams = ["a", "b", "c", ""] if restarts else ["c"]
    return draw.choice(options) | ({"team": draw.choice(teams)} if world.scheduler.settings.teams else {})


def _heal(world):
    world.weather = Weather()
    world.scheduler.crash_point = None
    world.scheduler.start()
    world.scheduler.pause(False)
    world.provider.failures, world.provider.has_capacity = {}, True
    if world.switch:
        world.switch.down, world.switch.broken_ports = False, set()
    for node in world.nodes.values():
        node.frozen = node.cut_off = node.refuses_launches = node.crashes_midway = False
        node.dying_takes_s = 0.01
        node.boot()
        node.start_agent()


def _is_at_rest(world, requests):
    state = world.scheduler.cluster and world.scheduler.cluster.state
    for node in world.nodes.values():
        _repair(world, node)
    for job in list(state.jobs.values()) if state else ():
        if job.standing.state == "paused":
            world.ask(events.ResumeRequested(job.id))
    if state and (held := tuple(name for name, member in state.fleet.members.items() if member.node.holds)):
        world.ask(events.UndrainRequested(held))
        world.ask(events.RetestRequested(held))
    for where in list(state.power.commanded) if state else ():
        world.ask(events.PowerLimitSet(where, None))
    for window_id in list(state.windows) if state else ():  # The clock may have been set back an hour.
        world.ask(events.WindowRemoved(window_id))
    return (
        state
        and not state.jobs
        and len(world.acknowledged) == len(requests)
        and all(
            each.state == ("off" if each.pool == "spot" else "ready") for each in state.fleet.members.values()
        )
        and not any(node.rented for name, node in world.nodes.items() if world.member(name).pool == "spot")
        and all(
            node.reconciler and not node.reconciler.observed for node in world.nodes.values() if node.rented
        )
        and not (world.switch and world.switch.circuits)
        and not any(node.live_tasks() for node in world.nodes.values())
    )


def _judge(world, job_id, gentle):
    job, attempts = world.job(job_id), world.attempts(job_id)
    spec, state = job.spec, job.standing.state
    story = f"job {job_id} {state}: {job.standing.reason}: {[(a.cause, a.detail) for a in attempts]}"
    gangs = {key.attempt: gang for key, gang in world.training.gangs.items() if key.job_id == job_id}
    if job_id in world.cancelled:
        assert state == "cancelled", f"an acknowledged cancel did not hold: {story}"
    if gentle:
        assert (state, len(attempts)) == ("succeeded", 1), f"a restart of a daemon disturbed {story}"
    if state == "succeeded":
        assert gangs[attempts[-1].number].step >= int(spec.command[1]), f"unfinished, yet {story}"
    if state == "failed":
        crashed = any(gang.crashed_by_itself for gang in gangs.values())
        assert crashed or spec.no_restart or spec.time_limit_s, f"through no fault of its own, {story}"
    for attempt in attempts:
        if attempt.cause == "rank-failed":
            assert gangs[attempt.number].crashed_by_itself, f"blamed for another's fault: {story}"
    for attempt in attempts[:-1]:
        heard_to_finish = all(task.cause == "completed" for task in attempt.tasks.values())
        assert attempt.told_to_stop or not heard_to_finish, f"finished, and was run again: {story}"


# The faults.


def _node(world):
    return world.random.choice(list(world.nodes.values()))


def _for_a_while(world, thing, flag):
    setattr(thing, flag, True)
    world.later(world.random.choice([0.3, 2, 7, 20]), setattr, thing, flag, False)


def kill_scheduler(world):
    world.scheduler.crash()
    jump_s = world.random.choice([0, 0, -3600, 3600])
    world.later(world.random.choice([0.1, 3, 20]), world.scheduler.start, jump_s)


def kill_scheduler_midway(world):
    world.scheduler.crash_point = world.random.choice(["before-commit", "after-commit", "while-sending"])


def pause_scheduler(world):
    world.scheduler.pause()
    world.later(world.random.choice([0.5, 6, 20]), world.scheduler.pause, False)


def restart_agent(world):
    node, orderly = _node(world), world.random.random() < 0.5
    node.stop_agent(orderly=orderly)
    world.later(world.random.uniform(0.1, 1.5), node.start_agent)


def kill_agent_for_long(world):
    node = _node(world)
    node.stop_agent(orderly=world.random.random() < 0.5)
    world.later(world.random.uniform(2, 20), node.start_agent)


def kill_agent_midway(world):
    _node(world).crashes_midway = True


def cut_power(world):
    node = _node(world)
    node.power_off()
    world.later(world.random.choice([0.2, 2, 20]), node.boot)


def freeze(world):
    _for_a_while(world, _node(world), "frozen")


def partition(world):
    for node in world.random.sample(list(world.nodes.values()), world.random.choice([1, 1, 2, 3, 5])):
        _for_a_while(world, node, "cut_off")


def kill_supervisors(world):
    if (node := _node(world)).running:
        node.kill_supervisors()


def refuse_launches(world):
    _for_a_while(world, _node(world), "refuses_launches")


def slow_dying(world):
    _node(world).dying_takes_s = world.random.choice([2, 45])


def drain(world):
    names = (_node(world).name,)
    at_checkpoint, deadline_s = world.random.choice([(False, None), (False, None), (True, None), (True, 3.0)])
    world.ask(events.DrainRequested(names, "repair", at_checkpoint, deadline_s))
    world.later(world.random.uniform(1, 15), world.ask, events.UndrainRequested(names))


def break_device(world):
    if (node := _node(world)).running:
        node.break_device(world.random.randrange(8))
        world.later(world.random.choice([8, 20]), _repair, world, node)


def _repair(world, node):
    """Nobody repairs a fault that they have not been told of."""
    if world.scheduler.cluster and world.member(node.name).node.last_fault == node.last_fault:
        node.recover()


def overheat(world):
    node = _node(world)
    node.find("overheating", "warning")
    world.later(world.random.choice([8, 20]), _repair, world, node)


def pause(world):
    job_id = world.random.randint(1, 9)
    world.ask(events.PauseRequested(job_id, "ada", whole_array=world.random.random() < 0.5))
    world.later(world.random.choice([0.01, 3]), world.ask, events.ResumeRequested(job_id, whole_array=True))


def reprioritise(world):
    changes = events.Changes(JobSpec((), "", priority=world.random.randint(-1, 3)), ("priority",))
    world.ask(events.UpdateRequested(world.random.randint(1, 9), "ada", changes))


def plan_maintenance(world):
    start = world.scheduler.now + world.random.choice([0, 5, 40])
    world.ask(events.WindowAdded((_node(world).name,), start, start + 10))


def cancel(world):
    if world.acknowledged:
        world.cancel(world.random.choice(sorted(world.acknowledged.values())))


def ask_to_save(world):
    world.ask(events.SaveRequested(world.random.randint(1, 9)))


def limit_power(world):
    where = world.random.choice([Switch("site", "east"), Switch("pod", "pod1")])
    world.ask(events.PowerLimitSet(where, world.random.choice([0, 12_000, 30_000])))
    world.later(world.random.uniform(1, 15), world.ask, events.PowerLimitSet(where, None))


def reclaim(world):
    node = world.nodes[f"s{world.random.randint(1, 3)}"]
    world.ask(events.ReclaimNoticed((node.name,)))
    world.later(world.random.choice([0.1, 3]), node.power_off)


def break_port(world):
    world.switch.broken_ports.add(f"east/pod{world.random.randint(1, 3)}/{world.random.randint(0, 1)}")


def lose_switch(world):
    _for_a_while(world, world.switch, "down")


def fail_command(world):
    world.provider.failures[world.random.choice(["grow", "release", "stage"])] = "ended with status 1"


def sell_out(world):
    world.provider.has_capacity = False


SITE_FAULTS = [limit_power, reclaim, break_port, lose_switch, fail_command, sell_out]
GENTLE_FAULTS = [kill_scheduler, kill_scheduler_midway, pause_scheduler, restart_agent, ask_to_save]
FAULTS = [
    *GENTLE_FAULTS,
    *(kill_agent_for_long, kill_agent_midway, cut_power, cut_power, freeze, partition, partition),
    *(kill_supervisors, refuse_launches, slow_dying, drain, cancel, break_device, overheat),
    *(pause, reprioritise, plan_maintenance),
]
