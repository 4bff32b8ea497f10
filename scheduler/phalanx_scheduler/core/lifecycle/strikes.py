"""A node that fails every job at once is always free, and so draws all the work. A bad job looks the same.

A job that fails as soon as it starts leaves a strike on the node. Work that succeeds there wipes them, and
so does the same program failing elsewhere too. Two strikes steer jobs away, which also runs the experiment.
It takes more for a hold: strikes from unrelated jobs, or from jobs that are known to work elsewhere.
"""

from phalanx_proto.protocol import Cause
from phalanx_scheduler.core.lifecycle import holds
from phalanx_scheduler.core.records.fleet import Member, Strike
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model import causes
from phalanx_scheduler.model.attempts import Attempt
from phalanx_scheduler.model.causes import Trait
from phalanx_scheduler.model.formatting import list_names
from phalanx_scheduler.model.jobs import Job
from phalanx_scheduler.model.nodes import Hold, Owner

QUICK_S = 60.0
FORGIVEN_AFTER_S = 3600.0
CONVINCING = 3  # A node is held after this many proven strikes, or strikes from this many owners.
# It is also held after this many unproven ones, of several families, while jobs work elsewhere.
OVERWHELMING = 10
PROGRAMS_REMEMBERED = 1000
FAMILY = 4  # A family of jobs shares its owner, directory, program and first argument, as a sweep does.


def is_quick_failure(attempt: Attempt) -> bool:
    lasted_s = (attempt.stopped_at or 0) - attempt.placed_at
    return causes.has(attempt.cause, Trait.STRIKE) and not attempt.progressed and lasted_s < QUICK_S


def count(state: State, job: Job, attempt: Attempt) -> None:
    if attempt.cause is Cause.COMPLETED:
        record_success(state, job, attempt)
        return
    unlaunched = (task.node for task in attempt.tasks.values() if task.cause is Cause.LAUNCH_FAILED)
    node = attempt.culprit or (attempt.first_failure.node if attempt.first_failure else next(unlaunched, ""))
    # A job that names its nodes leaves no strike, or a user could get a node held.
    if node and is_quick_failure(attempt) and not job.spec.nodelist:
        _strike(state, state.fleet.members[node], job, has_failed_before=attempt.after is Cause.RANK_FAILED)
    elif attempt.cause is Cause.RANK_FAILED:  # It may crash at its end, and so at once when it resumes there.
        state.worked.pop(_program(job), None)


def record_success(state: State, job: Job, attempt: Attempt) -> None:
    program = _program(job)
    state.worked.pop(program, None)
    state.worked[program] = (next(iter(attempt.tasks)), state.now)
    if len(state.worked) > PROGRAMS_REMEMBERED:
        del state.worked[next(iter(state.worked))]
    for member in _nodes_with_strikes(state):
        if member.name in attempt.tasks:
            member.strikes.clear()
        for strike in member.strikes:
            strike.proven |= strike.job_id == job.id
        _judge(state, member)


def forgive(state: State, member: Member) -> None:
    """Drop a node's old strikes.

    A node that jobs avoid gets no chance to clear itself, so time must do it.
    """
    if member.strikes:
        member.strikes = [strike for strike in member.strikes if state.now - strike.at < FORGIVEN_AFTER_S]
        state.fleet.refresh(member)
        holds.watch(state, member)


def _strike(state: State, member: Member, job: Job, *, has_failed_before: bool) -> None:
    program, fails_elsewhere = _program(job), has_failed_before
    for other in _nodes_with_strikes(state):
        others = [strike for strike in other.strikes if strike.program[:FAMILY] != program[:FAMILY]]
        if other is not member and len(others) < len(other.strikes):
            other.strikes, fails_elsewhere = others, True
            state.fleet.refresh(other)
    if fails_elsewhere:
        state.worked.pop(program, None)
    elif len(member.strikes) < 2 * OVERWHELMING and all(strike.job_id != job.id for strike in member.strikes):
        where, at = state.worked.get(program, (member.name, 0.0))
        # The program may have been edited since it worked, so a family gives only one proven strike.
        is_new = all(strike.program[:FAMILY] != program[:FAMILY] for strike in member.strikes)
        proven = is_new and where != member.name and state.now - at < FORGIVEN_AFTER_S
        member.strikes.append(Strike(job.id, program, state.now, proven))
        holds.watch(state, member)
        _judge(state, member)


def _judge(state: State, member: Member) -> None:
    strikes = member.strikes
    convincing = (
        max(sum(each.proven for each in strikes), len({each.program[0] for each in strikes})) >= CONVINCING
    )
    last_success_at = next(reversed(state.worked.values()), ("", 0.0))[1]
    families = len({each.program[:FAMILY] for each in strikes})
    overwhelming = len(strikes) >= OVERWHELMING and families >= CONVINCING and last_success_at > strikes[0].at
    others_serve = sum(state.fleet.usable.root.counts_by_resources.values()) > (
        state.fleet.usable.resources(member.name) is not None
    )
    if (convincing or overwhelming) and others_serve:
        jobs = list_names(str(strike.job_id) for strike in strikes)
        member.strikes = []
        holds.impose(
            state,
            member,
            Owner.FAILURES,
            Hold(f"jobs {jobs} failed as soon as they started there", state.now),
        )
    state.fleet.refresh(member)


def family(job: Job) -> str:
    return " ".join(_program(job)[:FAMILY])


def _nodes_with_strikes(state: State) -> list[Member]:
    return [state.fleet.members[name] for name in sorted(state.fleet.with_strikes)]


def _program(job: Job) -> tuple[str, ...]:
    return (job.submission.owner, job.spec.workdir, *(word[:200] for word in job.spec.command[:50]))
