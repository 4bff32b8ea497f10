"""Admission works out a new job's shape, and refuses the job if the known nodes could never hold it."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from phalanx_common.job_options import DEPENDENCIES_MAX
from phalanx_proto.records import changed
from phalanx_scheduler.core.events import JobSubmitted
from phalanx_scheduler.core.lifecycle import eligibility, time_limits
from phalanx_scheduler.core.outcome import Refusal, RefusalCode
from phalanx_scheduler.core.state import State
from phalanx_scheduler.cost import splits
from phalanx_scheduler.model.checks import spec_problem
from phalanx_scheduler.model.formatting import format_gib, list_names, no_such, plural
from phalanx_scheduler.model.jobs import (
    Account,
    ArrayElement,
    Job,
    JobSpec,
    JobState,
    JobStatus,
    Shape,
    Submission,
)
from phalanx_scheduler.placement import pool_options
from phalanx_scheduler.placement.candidates import Candidates
from phalanx_scheduler.placement.capacity import Capacity
from phalanx_scheduler.placement.compact import Search

REASONS_SHOWN = 5
_NO_NODES: frozenset[str] = frozenset()  # Jobs share this one, as each empty set takes 216 bytes.


def submit(state: State, event: JobSubmitted) -> Job | Refusal:
    if job_id := state.jobs.by_request.get((event.owner, event.request_id)):
        return resubmitted(state.jobs[job_id], event)
    jobs = prepare(state, event)
    if isinstance(jobs, Refusal):
        return jobs
    for job in jobs:
        state.add_job(job)
        if job.spec.batch and job.spec.batch.hold:
            state.transition(job, JobState.PAUSED, "held at its submission")
        eligibility.queue_when_ready(state, job)
        state.outcome.submitted.append(job)
        state.save_job(job)
    array = f", as an array of {len(jobs):,}" if event.spec.array else ""
    state.note("job-submitted", f"by {event.owner}{array}", job_id=jobs[0].id)
    return jobs[0]


def prepare(state: State, event: JobSubmitted) -> list[Job] | Refusal:
    """Return the jobs that a submission would create, without adding them to the state."""
    spec, first_id = event.spec, state.jobs.next_id
    first = check(state, event.owner, spec, event.request_id, event.unix_user or event.owner, event.groups)
    if isinstance(first, Submission) and state.settings.policy.has_rules:
        first = apply_policy(state, first)
    if isinstance(first, Refusal):
        return first
    if event.secret:
        first = changed(first, secret=event.secret)
    has, most = state.jobs.count_by_owner[event.owner], state.settings.limits.jobs_per_user
    if has + (len(spec.array) or 1) > most:
        text = f"{event.owner} has {plural(has, 'job')} that have not ended, and may have {most:,}"
        return Refusal(RefusalCode.UNSUITABLE, f"{text}; wait for some, or cancel them")
    awaits = _awaited(state, event)
    if isinstance(awaits, Refusal):
        return awaits
    must_fail = tuple(
        each for each in (spec.batch.after_not_ok if spec.batch else ()) if not event.ended.get(each)
    )
    if succeeded := set(must_fail) - set(awaits):
        text = f"job {min(succeeded)} succeeded, so a job that waits for it to fail would never start"
        return Refusal(RefusalCode.UNSUITABLE, text)
    if spec.code and spec.code.submitting_job and _leads_to(state, awaits, spec.code.submitting_job):
        first = replace(first, spec=replace(first.spec, code=replace(spec.code, submitting_job=0)))
    jobs = []
    for offset, submission in enumerate(_elements(first, first_id) if spec.array else [first]):
        status = JobStatus(awaits=list(awaits), awaits_failure=must_fail)
        jobs.append(job := Job(first_id + offset, submission, status))
        if holder := state.jobs.by_checkpoint_dir.get(job.checkpoint_dir if spec.checkpoint_dir else ""):
            return Refusal(
                RefusalCode.UNSUITABLE,
                f"job {holder} is using the checkpoint directory {job.checkpoint_dir}; "
                "name another, or wait until that job has ended",
            )
    return jobs


def _leads_to(state: State, awaits: Iterable[int], job_id: int) -> bool:
    """Whether to wait for these jobs is to wait for that one, as far as a short search can tell."""
    found = list(awaits)
    for each in itertools.islice(found, DEPENDENCIES_MAX):
        if each in state.jobs:
            found += state.jobs[each].status.awaits[: max(0, DEPENDENCIES_MAX - len(found))]
    return job_id in found


def _elements(first: Submission, array_id: int) -> Iterator[Submission]:
    indices = first.spec.array
    others = replace(first, request_id="", spec=replace(first.spec, array=()))
    for offset, index in enumerate(indices):
        yield replace(others if offset else first, element=ArrayElement(array_id, len(indices), index))


def check(
    state: State,
    owner: str,
    spec: JobSpec,
    request_id: str = "",
    unix_user: str = "",
    groups: frozenset[str] = frozenset(),
) -> Submission | Refusal:
    if problem := spec_problem(spec):
        return Refusal(RefusalCode.INVALID, problem)
    if problem := _unknown_name(state, spec) or _team_problem(state, owner, groups, spec.team):
        return Refusal(RefusalCode.UNSUITABLE, problem)
    if spec.notify and not state.settings.notify.are_on:
        text = "this cluster sends no messages; leave out --notify, or ask its administrator to set `notify`"
        return Refusal(RefusalCode.UNSUITABLE, text)
    team, needs = spec.team or _usual_team(state, owner, groups), pool_options.placement_key(spec)
    readings = (
        Submission(
            owner,
            request_id,
            state.now,
            spec,
            shape,
            team,
            unix_user=unix_user,
            needs=needs,
            copies_logs=not (spec.batch and spec.batch.options.keys() & {"output", "interactive"}),
        )
        for shape in _shapes(state.fleet.known, spec)
    )
    first = next(readings)
    if (found := next(filter(state.pool_options.of, itertools.chain([first], readings)), None)) is None:
        return Refusal(RefusalCode.UNSUITABLE, why_nowhere(state, first))
    shape = found.shape
    if spec.spares > (spec.nodes or shape.nodes):
        return Refusal(
            RefusalCode.INVALID, f"a job may have no more spares than nodes, and {spec.spares} is more"
        )
    count = shape.nodes * shape.gpus_per_node
    if spec.workload and (problem := splits.problem(spec.workload, spec.workload.split, count or None)):
        return Refusal(RefusalCode.INVALID, f"the workload cannot be split so: {problem}")
    return found


def apply_policy(state: State, job: Submission, *, is_exempt: bool = False) -> Submission | Refusal:
    """Give a checked job its time limit, and refuse it if the site's caps would never let it start."""
    shapes = [option.shape for option in state.pool_options.of(job)]
    problems = [_beyond_a_cap(state, Account(job.team, job.owner), shape) for shape in shapes]
    pools = [shape.pool or "" for shape, problem in zip(shapes, problems, strict=True) if not problem]
    if not pools:
        return Refusal(RefusalCode.UNSUITABLE, problems[0])
    return time_limits.apply(state, job, pools, is_exempt=is_exempt)


def _beyond_a_cap(state: State, account: Account, shape: Shape) -> str:
    gpus = shape.nodes * shape.gpus_per_node
    for cap in state.caps.of(account, shape.pool or "") if state.caps else ():
        if not cap.max_running:
            return f"{cap.whose} may run no jobs; ask the administrator"
        if gpus > cap.max_gpus:
            most = plural(int(cap.max_gpus), "GPU")
            return (
                f"{cap.whose} may hold {most}, and the job needs {gpus:,}; ask for less, or for a higher cap"
            )
    return ""


def resubmitted(job: Job, event: JobSubmitted) -> Job | Refusal:
    # Files may have changed since the first call, not least by the job's own doing.
    if job.spec_as_given == replace(event.spec, code=job.spec.code) or job.submission.updated:
        return job
    return Refusal(
        RefusalCode.TAKEN, f"that request id was used for job {job.id}, which is different; choose a new one"
    )


def _usual_team(state: State, owner: str, groups: frozenset[str]) -> str:
    """Return the first team that lists the owner by name, or else the first that has one of their groups."""
    teams = state.settings.teams.items()
    by_name = (name for name, team in teams if owner in team.members)
    by_group = (name for name, team in teams if team.has_one_of(groups))
    return next(by_name, "") or (next(by_group, "") if groups else "")


def _team_problem(state: State, owner: str, groups: frozenset[str], name: str) -> str | None:
    """Return why the owner may not use this team, if there is a reason.

    Only the administrator makes teams, or a user could get a fresh fair share with each new name.
    """
    teams = state.settings.teams
    if name and name not in teams:
        return no_such("team", name, teams) if teams else "this cluster has no teams; leave out --team"
    if name and not (teams[name].members or teams[name].groups):
        return (
            f"team {name} has no members; ask the administrator to list them under teams.{name}.members, "
            'or "*" for everyone'
        )
    if name and not teams[name].admits(owner, groups):
        return f"{owner} is no member of team {name}; ask the administrator, or leave out --team"
    return None


def _awaited(state: State, event: JobSubmitted) -> list[int] | Refusal:
    """Return the jobs and arrays that the job depends on, and that have not ended."""
    spec, awaits = event.spec, []
    for job_id in dict.fromkeys((*spec.after_ok, *spec.after_any)):
        lives = job_id in state.jobs or job_id in state.jobs.arrays
        if not lives and job_id not in event.ended:
            return Refusal(
                RefusalCode.UNKNOWN, f"there is no job {job_id} to wait for; `phalanx jobs --all` lists them"
            )
        if job_id in spec.after_ok and (failed := event.ended.get(job_id)):
            return Refusal(
                RefusalCode.UNSUITABLE,
                f"job {failed} did not succeed, so a job with --after-ok {job_id} would never start",
            )
        if lives:
            awaits.append(job_id)
    if spec.batch and spec.batch.singleton:
        alike = (
            job for job in state.jobs.values() if (job.submission.owner, job.name) == (event.owner, spec.name)
        )
        ids = (element.array_id if (element := job.submission.element) else job.id for job in alike)
        if len(awaits := list(dict.fromkeys([*awaits, *ids]))) > DEPENDENCIES_MAX:
            return Refusal(
                RefusalCode.UNSUITABLE, f"a singleton may wait for at most {DEPENDENCIES_MAX:,} jobs"
            )
    return awaits


def describe(shape: Shape) -> str:
    """Describe a shape in words, such as "4 nodes with 8 H100 GPUs each in one rack"."""
    kind = f"{shape.accelerator} GPU".strip()
    needs = [plural(shape.gpus_per_node, kind)] if shape.gpus_per_node else []
    if shape.cpus_per_node or not needs:
        needs.append(plural(shape.cpus_per_node or 1, "CPU"))
    if shape.memory_per_node_bytes:
        needs.append(format_gib(shape.memory_per_node_bytes))
    each = " each" if shape.nodes > 1 else ""
    where = f" in one {shape.within}" if shape.within else ""
    where += f" of pool {shape.pool}" if shape.pool else ""
    where += f" in segments of {shape.segment:,}" if shape.segment > 1 else ""
    among = (
        " among those it names" if shape.nodelist else " besides those it excludes" if shape.exclude else ""
    )
    return f"{plural(shape.nodes, 'node')} with {', '.join(needs)}{each}{where}{among}"


def _unknown_name(state: State, spec: JobSpec) -> str | None:
    fleet = state.fleet
    if not fleet.members:
        return "no node has joined this cluster yet; start `phalanx agent` on one"
    for name in (*spec.nodelist, *spec.exclude):
        if name not in fleet.members:
            return no_such("node", name, fleet.members)
    by_resources = fleet.known.root.counts_by_resources
    if spec.accelerator and spec.accelerator.upper() not in (
        accelerators := {r.accelerator for r in by_resources} - {""}
    ):
        return no_such("accelerator", spec.accelerator, accelerators)
    if spec.within and spec.within.lower() not in fleet.known.levels():
        return no_such("topology level", spec.within, fleet.known.levels())
    if spec.pool and spec.pool not in (pools := [pool.name for pool in state.site.pools if pool.names]):
        return no_such("pool", spec.pool, pools)
    for name in spec.data:
        if name not in state.site.datasets:
            return no_such("data set", name, state.site.datasets)
    return None


def why_nowhere(state: State, job: Submission) -> str:
    spec = job.spec
    if problem := _unknown_name(state, spec):
        return problem
    if ruled_out := state.pool_options.feasibility(job).ruled_out:
        alike = {why: [name for name in ruled_out if ruled_out[name] == why] for why in ruled_out.values()}
        reasons = [f"not on {list_names(names)}, as {why}" for why, names in alike.items()]
        return f"the job can run nowhere: {'; '.join(reasons[:REASONS_SHOWN])}"
    problem = _too_large(state.fleet.known, job.shape)
    if spec.gpus and not spec.nodes:
        return f"{spec.gpus:,} GPUs must be spread evenly over their nodes, so {problem}"
    return problem


def _shapes(known: Capacity, spec: JobSpec) -> Iterator[Shape]:
    """Yield the shapes that would satisfy the spec, best first. A total of GPUs can be spread in several."""
    shape = Shape(
        nodes=spec.min_nodes or spec.nodes or 1,
        gpus_per_node=spec.gpus_per_node or 0,
        cpus_per_node=spec.cpus_per_node,
        memory_per_node_bytes=spec.memory_per_node_bytes,
        accelerator=spec.accelerator.upper(),
        within=spec.within.lower(),
        nodelist=frozenset(spec.nodelist) or _NO_NODES,
        exclude=frozenset(spec.exclude) or _NO_NODES,
        pool=spec.pool or None,
        segment=spec.segment or 1,
        slice=spec.slice_sides,
    )
    if not (total := spec.total_gpus):
        yield shape
    elif spec.nodes:
        yield replace(shape, gpus_per_node=total // spec.nodes)
    else:
        largest = max(resources.total.gpus for resources in known.root.counts_by_resources)
        for per_node in range(max(1, min(largest, total)), 0, -1):
            if total % per_node == 0:
                yield replace(shape, nodes=total // per_node, gpus_per_node=per_node)


def _too_large(known: Capacity, shape: Shape) -> str:
    kinds = {
        (resources.pool, resources.accelerator if shape.gpus_per_node else shape.accelerator)
        for resources in known.by_resources
    }
    typed = (
        replace(shape, pool=pool, accelerator=accelerator)
        for pool, accelerator in kinds
        if shape.pool in (None, pool) and shape.accelerator in ("", accelerator)
    )
    most = max((Search(Candidates(known, each)).most_nodes() for each in typed), default=0)
    needs = f"the job needs {describe(shape)}, but"
    if most:
        level = shape.within or ("pool" if len({pool for pool, _ in kinds}) > 1 and not shape.pool else "")
        holder = f"the largest {level}" if level else "that pool" if shape.pool else "the cluster"
        return f"{needs} {holder} has only {most:,} such; ask for less"
    largest = max(resources.total for resources in known.root.counts_by_resources)
    return (
        f"{needs} there is no such node: the largest has {plural(largest.gpus, 'GPU')}, "
        f"{plural(largest.cpus, 'CPU')} and {format_gib(largest.memory_bytes)}; ask for less"
    )
