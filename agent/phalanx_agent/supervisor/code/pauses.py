"""Why a job that cannot run its submitted code is paused, and what its owner can do about it."""

import os
import re
from collections.abc import Collection, Sequence

from phalanx_agent.supervisor.holding import StopError
from phalanx_agent.supervisor.mounts import Overlay
from phalanx_proto.protocol import Cause

NAMES_SHOWN = 10

_BUSY, _IN_TARS_WAY = b"Device or resource busy", b": Cannot open: File exists"
_LEFT_AS_IT_WAS = re.compile(
    rb"\b(?:sed: cannot rename|mv: |ln: |unable to unlink old).{0,999}%s|\btar: .{0,999}%s"
    % (_BUSY, _IN_TARS_WAY)
)
_REFUSED = re.compile(rb"(?m)^.*%s.*|would be overwritten by \w+:(?:\r?\n\t.*)+" % _BUSY)


def as_it_differs(problem: str, job_id: int) -> StopError:
    return StopError(
        Cause.CODE_CHANGED,
        f"it cannot run the code that was submitted: {problem}; put that back and `phalanx resume {job_id}`, "
        "or add --new-code to run what is there now",
    )


def for_want_of_a_copy(names: Collection[str], job_id: int) -> StopError:
    return StopError(
        Cause.CODE_CHANGED,
        f"it needs {listed(names)}, which changed after submission and before a copy could be kept; undo "
        f"that if you like, and `phalanx resume {job_id}` runs what is there then",
    )


def as_it_would_read_an_edit(names: Collection[str], reason: str, job_id: int) -> StopError:
    return StopError(
        Cause.CODE_CHANGED,
        f"it was about to read your edit of {listed(names)}, and {reason}; `phalanx resume {job_id}` starts "
        "it again as it was submitted, and --new-code takes the edit",
    )


def as_its_writer_is_unknown(names: Collection[str], job_id: int) -> StopError:
    return StopError(
        Cause.CODE_CHANGED,
        f"{listed(names)} changed while a job ran, and its node cannot tell who wrote that; if you did, "
        f"`phalanx resume {job_id}` runs what was submitted; if a job did, add --new-code",
    )


def not_replaced(output: bytes, overlays: Sequence[Overlay], *, has_failed: bool) -> list[Overlay]:
    """Return the covered files that a job has tried to replace, which only its error messages can tell.

    A script often goes on after `sed -i` or `mv` has failed, and would then run with the wrong settings.
    """
    if not overlays or not (has_failed or _BUSY in output or _IN_TARS_WAY in output):
        return []
    said = b"\n".join((_REFUSED if has_failed else _LEFT_AS_IT_WAS).findall(output))
    if b"sed: " in said:  # It names only its draft.
        return list(overlays)
    return [each for each in overlays if os.path.basename(each.target) in said]


def listed(names: Collection[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(sorted(names)[:NAMES_SHOWN]) + more
