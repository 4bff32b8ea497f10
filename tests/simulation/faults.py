"""What may befall a simulated cluster. Each draws its victim and its length from the world's seed."""

from phalanx_proto.protocol import Switch
from phalanx_scheduler.core import events
from phalanx_scheduler.model.jobs import JobSpec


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
        world.later(world.random.choice([8, 20]), repair, world, node)


def repair(world, node):
    """Nobody repairs a fault that they have not been told of."""
    if world.scheduler.cluster and world.member(node.name).node.last_fault == node.last_fault:
        node.recover()


def overheat(world):
    node = _node(world)
    node.find("overheating", "warning")
    world.later(world.random.choice([8, 20]), repair, world, node)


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
    pod, end = world.random.randint(1, 3), world.random.randint(0, 1)
    in_use = sorted(port for circuit in world.switch.circuits for port in circuit)
    world.switch.broken_ports.add(in_use[-end] if in_use else f"east/pod{pod}/{end}")


def lose_switch(world):
    _for_a_while(world, world.switch, "down")


def fail_command(world):
    world.provider.failures[world.random.choice(["grow", "release", "stage"])] = "ended with status 1"


def sell_out(world):
    world.provider.has_capacity = False


def hang(world):
    if gangs := [each for each in world.training.gangs.values() if each.step and not each.done]:
        gang = world.random.choice(gangs)
        gang.crashed_by_itself = True
        world.training.hang(world.random.choice(gang.tasks))


def slow_down(world):
    node = _node(world)
    node.slowness = 3.0
    world.later(world.random.choice([2, 15]), setattr, node, "slowness", 1.0)


def leak(world):
    """A broker keeps the order of a topic, so no repeat of the leak may come after the all-clear."""
    if not world.scheduler.cluster:
        return
    switch, lasts_s = world.member(_node(world).name).node.inventory.path[-1], world.random.uniform(3, 15)
    dry = events.FacilityReported(switch, leak=False)
    world.ask(events.FacilityReported(switch, leak=True), lambda _: world.later(lasts_s, world.ask, dry))


QUIET_FAULTS = [hang, slow_down, leak]
SWITCH_FAULTS = [break_port, lose_switch]
SITE_FAULTS = [limit_power, reclaim, *SWITCH_FAULTS, fail_command, sell_out]
GENTLE_FAULTS = [kill_scheduler, kill_scheduler_midway, pause_scheduler, restart_agent, ask_to_save]
FAULTS = [
    *GENTLE_FAULTS,
    *(kill_agent_for_long, kill_agent_midway, cut_power, cut_power, freeze, partition, partition),
    *(kill_supervisors, refuse_launches, slow_dying, drain, cancel, break_device, overheat),
    *(pause, reprioritise, plan_maintenance),
]
