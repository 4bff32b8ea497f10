"""Whose checkpoints a job may go on from.

A script resumes from whatever it finds in its directory. If that was left by a job with another learning
rate, the result is wrong and nothing shows it. So a directory with a different job's work in it is refused,
unless the submitter says what to do with that work. The node decides, and the command line asks ahead where
it can.
"""

import contextlib
import re
from collections.abc import Callable
from pathlib import Path

from . import fence, files, frameworks, layout

SET_ASIDE_PREFIX = ".set-aside-"
_LOGS, _CODE = "logs", ".phalanx-code-"
_LOGS_OF_A_JOB = re.compile(r"job-\d+")


def refusal(
    directory: Path,
    cluster_id: str,
    origin: fence.Origin,
    is_same_code: Callable[[str, str], bool],
    resubmits: int = 0,
) -> str:
    """Why a new job may not use the directory as it stands. It is empty if it may."""
    if not (work := _work_in(directory)):
        return ""
    if claim := fence.last_claim(directory):
        holder, left_by = claim
        is_alike = left_by[:2] == origin[:2] and is_same_code(left_by.code, origin.code)
        if is_alike or (holder and (holder.cluster_id, holder.job_id) == (cluster_id, resubmits)):
            return ""
        return _refusal(directory, cluster_id, origin, claim)
    for below in frameworks.held_below(directory) if any(map(Path.is_dir, work)) else ():
        if (claim := fence.last_claim(below)) and _work_in(below):
            return _refusal(below, cluster_id, origin, claim)
    return ""


def unheld_notice(directory: Path, found: frameworks.Found) -> str:
    return f"no Phalanx job has held {directory}, and this one is offered {found.path} to resume from"


def set_aside(directory: Path, me: fence.Holder) -> Path | None:
    """Move the work in a directory into a hidden folder there, and return that folder if there was any."""
    aside = _aside(directory, me)
    for path in (work := _work_in(directory)):
        target = aside / path.relative_to(directory)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
    return aside if work else None


def set_aside_finished_runs(directory: Path, other: fence.Holder, me: fence.Holder) -> Path | None:
    """Move the adapters' saves if `other` has succeeded, since to run such a job again is to train again.

    A batch script may exit with 0 though its training has failed, and then the saves stay.
    """
    saves, target = directory / layout.ADAPTERS, _aside(directory, me) / layout.ADAPTERS
    runs = [saves / name for name in files.names_in(saves) if layout.published(saves / name)]
    is_done = bool(runs) and all((run / layout.FINISHED).exists() for run in runs)
    if is_done and fence.has_finished(directory, other):
        # Whichever of our nodes comes second finds the name taken, and cannot move our own saves.
        with contextlib.suppress(OSError):
            target.parent.mkdir(exist_ok=True)
            saves.rename(target)
    return target if target.parent.name in files.names_in(directory) and target.exists() else None


def _aside(directory: Path, me: fence.Holder) -> Path:
    return directory / f"{SET_ASIDE_PREFIX}by-job-{me.job_id}-of-{me.cluster_id}"


def _work_in(directory: Path) -> list[Path]:
    """List all that a script might resume from, which is everything but what Phalanx itself keeps there."""
    names = (name for name in files.names_in(directory) if not name.startswith((SET_ASIDE_PREFIX, _CODE)))
    work = [directory / name for name in names if name not in (fence.PRIVATE, _LOGS)]
    logs = directory / _LOGS
    return work + [logs / name for name in files.names_in(logs) if not _LOGS_OF_A_JOB.fullmatch(name)]


def _refusal(
    directory: Path, cluster_id: str, origin: fence.Origin, claim: tuple[fence.Holder | None, fence.Origin]
) -> str:
    holder, left_by = claim
    if holder is None:
        other = "a job whose record there is damaged"
    else:
        other = f"job {holder.job_id}"
        if holder.cluster_id != cluster_id:
            other += f" of cluster {holder.cluster_id}"
        if not left_by.recipe:
            other += ", whose command was not recorded"
        elif left_by.owner != origin.owner:
            other += f", which was {left_by.owner}'s"
        elif left_by.recipe == origin.recipe and left_by.code != origin.code:
            other += ", whose code has been edited since"
        else:
            other += ", which had another command or --env"
    return (
        f"{directory} holds the work of {other}; add --resume to go on from it, or --fresh to set it aside "
        "and start anew, or name another --checkpoint-dir"
    )
