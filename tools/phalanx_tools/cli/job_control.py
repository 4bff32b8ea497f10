"""The commands that change a job's course."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from phalanx_common import job_options
from phalanx_common.errors import InputError
from phalanx_common.job_options import OPTIONS, Change
from phalanx_tools.cli.job_flags import given_flags, takes_flags
from phalanx_tools.cli.status import describe_size, describe_states
from phalanx_tools.cli.submit import announce
from phalanx_tools.output import JobId, JobIds, Only, connect, count, print_json, read_id, remark

if TYPE_CHECKING:
    from phalanx.client import Client
    from phalanx_common.values import Job

Unset = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY[,KEY...]", help="Put these options back to their defaults, as in `--unset within,time`."
    ),
]
NewCode = Annotated[
    bool, typer.Option("--new-code", help="Run the files as they are now, and not as they were submitted.")
]
PrintsJob = Annotated[bool, typer.Option("--json", help="Print the job as JSON.")]


def cancel(
    job_ids: Annotated[
        list[int] | None,
        typer.Argument(metavar="ID...", parser=read_id, help="Give the jobs' ids.", show_default=False),
    ] = None,
    only: Only = False,
    user: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Cancel all of this user's jobs, in place of giving ids."),
    ] = None,
) -> None:
    """Cancel jobs, or whole arrays. Their ranks get SIGTERM, and SIGKILL a few seconds later.

    A job that has put off saving for over 10 minutes on the scheduler's advice saves first, unless it is
    cancelled again.
    """

    def describe(job: "Job") -> str:
        return f"had already {job.state}" if job.state in ("succeeded", "failed") else ""

    if (user is None) == (not job_ids):
        raise InputError("give either the jobs' ids or --user NAME; see `phalanx cancel --help`")
    with connect() as client:
        if user is None:
            _steer(client, client.cancel, job_ids or [], only, describe)
        else:
            remark(f"cancelled {count(client.cancel_all(user), 'job')} of {user}")


def pause(job_ids: JobIds, only: Only = False) -> None:
    """Take jobs out of the queue, or have them save and stop. They keep their places."""
    with connect() as client:
        _steer(client, client.pause, job_ids, only, _describe_pause)


def resume(
    job_ids: JobIds,
    only: Only = False,
    new_code: NewCode = False,
    confirm_dead: Annotated[
        bool,
        typer.Option(
            "--confirm-dead",
            help="You have made sure that its earlier attempts on silent nodes are dead. If one is not, "
            "the job runs twice.",
        ),
    ] = False,
) -> None:
    """Put paused jobs back in the queue, in their old places."""
    with connect() as client:
        act = partial(client.resume, confirm_dead=confirm_dead, new_code=new_code)
        _steer(client, act, job_ids, only, _describe_state)


@takes_flags(job_options.changeable(Change.WHILE_WAITING))
def update(
    context: typer.Context,
    job_id: JobId,
    unset: Unset = None,
    only: Only = False,
    as_json: PrintsJob = False,
    **_: Any,
) -> None:
    """Change a job that is waiting or paused. It keeps its place, and whatever is not given here.

    Of a running job, only {flags} can change.
    A deadline that is a duration counts from now.
    """
    keys = _read_changes(context, Change.WHILE_WAITING)
    if not keys:
        raise InputError(
            f"there is nothing to change; give a flag, as in: phalanx update {job_id} --priority 5"
        )
    with connect() as client:
        job = client.update(job_id, only=only, **keys)
        _tell(client, job, only, lambda job: f"has {describe_size(job)}, and {_describe_state(job)}")
    if as_json:
        print_json(job)


update.__doc__ = (update.__doc__ or "").format(flags=job_options.changeable_in_words(Change.WHILE_RUNNING))


@takes_flags(job_options.changeable(Change.IN_A_COPY))
def resubmit(
    context: typer.Context,
    job_id: JobId,
    unset: Unset = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Start from nothing, not from its checkpoints.")
    ] = False,
    new_code: NewCode = False,
    failed: Annotated[
        bool, typer.Option("--failed", help="Copy only those jobs of an array that failed.")
    ] = False,
    only: Only = False,
    as_json: PrintsJob = False,
    **_: Any,
) -> None:
    """Queue a copy of a job or an array that has ended, and print its id.

    Each job resumes from its own checkpoints, and waits for the jobs that it was still waiting for.
    `--after-ok` and `--after-any` name others in their place, and `--unset after-ok` drops them.
    """
    keys = _read_changes(context, Change.IN_A_COPY)
    with connect() as client:
        job = client.resubmit(job_id, only=only, failed=failed, fresh=fresh, new_code=new_code, **keys)
    announce(job)
    if job.code and not new_code:
        remark("it runs the code that was first submitted; --new-code would take your edits")
    if as_json:
        print_json(job)
    else:
        print(job.id)


def _steer(
    client: "Client",
    act: "Callable[..., Job]",
    job_ids: list[int],
    only: bool,
    describe: "Callable[[Job], str]",
) -> None:
    refusals = []
    for job_id in job_ids:
        try:
            _tell(client, act(job_id, only=only), only, describe)
        except InputError as error:  # One slip must not spare the rest.
            refusals.append(error)
    for earlier in refusals[:-1]:
        remark(str(earlier))
    if refusals:
        raise refusals[-1]


def _tell(client: "Client", job: "Job", only: bool, describe: "Callable[[Job], str]") -> None:
    if job.leads_array and not only:
        remark(
            f"done for array {job.id}: {describe_states(client.jobs(include_ended=True, array_id=job.id))}"
        )
    elif text := describe(job):
        remark(f"job {job.id} {text}")


def _describe_state(job: "Job") -> str:
    return f"is {job.state}" + (f": {job.reason}" if job.reason else "")


def _describe_pause(job: "Job") -> str:
    remedy = f"`phalanx resume {job.id}` puts it back"
    if job.state == "paused":
        return f"is paused; {remedy}"
    if job.ended or not job.attempts:
        return _describe_state(job)
    if job.attempts[-1].step is None and job.attempts[-1].checkpoint_step is None:
        return f"is stopping, and may lose this attempt's work: it has told of no step or save; {remedy}"
    return f"is stopping, after a save if it listens for the request; {remedy}"


def _read_changes(context: typer.Context, when: Change) -> dict[str, Any]:
    from phalanx import spec
    from phalanx_common.inputs import fields

    options = job_options.changeable(when)
    flags = given_flags(context, options)
    spec.check_flags(flags)
    written = {key.strip().lstrip("-") for flag in context.params["unset"] or () for key in flag.split(",")}
    unset = fields.match_keys(
        sorted(written), [option.key for option in options], place=lambda key: "--unset"
    )
    if both := sorted(flags.keys() & unset):
        raise InputError(f"{OPTIONS[both[0]].flag} is both given and unset; keep one of the two")
    return flags | dict.fromkeys(unset)
