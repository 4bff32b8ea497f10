"""Taking nodes out of service, and giving them back. Each hold has an owner, and only that owner lifts it."""

from phalanx_proto.protocol import Cause
from phalanx_scheduler.core import attempts
from phalanx_scheduler.core.outcome import Refusal, Why
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model import words
from phalanx_scheduler.model.checks import label_problem

ADMINISTRATOR = "admin"


def drain(state: State, nodes: tuple[str, ...], reason: str) -> Refusal | None:
    if problem := label_problem("the reason", reason):
        return Refusal(Why.INVALID, problem)
    if refusal := _unknown(state, nodes):
        return refusal
    for name in nodes:
        member = state.fleet.members[name]
        member.node.holds[ADMINISTRATOR] = reason or "drained"
        state.note("node-drained", reason, node=name)
        state.save_node(member)
        for attempt in member.live_attempts():
            # A job that may not restart would only be destroyed, so it is left to finish.
            if not state.jobs[attempt.job_id].spec.no_restart:
                attempts.stop_after_save(state, attempt, Cause.DRAINED, f"{name} was drained")
    return None


def undrain(state: State, nodes: tuple[str, ...]) -> Refusal | None:
    if refusal := _unknown(state, nodes):
        return refusal
    for name in nodes:
        member = state.fleet.members[name]
        if member.node.holds.pop(ADMINISTRATOR, None):
            state.note("node-undrained", "", node=name)
            state.save_node(member)
    return None


def _unknown(state: State, nodes: tuple[str, ...]) -> Refusal | None:
    for name in nodes:
        if name not in state.fleet.members:
            return Refusal(Why.UNKNOWN, words.unknown("node", name, state.fleet.members))
    return None
