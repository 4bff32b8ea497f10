"""Submitting many jobs: cutting them into calls that the scheduler takes, and gathering its answers."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import cache

from phalanx import spec
from phalanx_common.errors import BatchError
from phalanx_common.inputs import fields
from phalanx_proto.transport import BATCH_BYTES_MAX, BATCH_JOBS_MAX, REQUEST_BYTES_MAX
from phalanx_proto.v1 import scheduler_pb2 as pb
from phalanx_proto.v1 import types_pb2

_FRAMING_BYTES = 8  # At most, round each job of a request.
_NUMBER = re.compile(r"(-*[\w.-]+=)?[-+.\deE]+")


def requests(jobs: Iterable[Mapping[str, object]]) -> list[pb.SubmitJobsRequest]:
    """Make all the requests before any is sent, so that a wrong key in the last job submits none."""
    inherited, umask = spec.inherited_environment(), spec.own_umask()
    programs = spec.ProgramCache()

    @cache
    def keep_code(
        workdir: str, command: tuple[str, ...], paths: frozenset[tuple[str, str]], mounts: tuple[str, ...]
    ) -> types_pb2.Code | None:
        return spec.keep_code(workdir, command, inherited | dict(paths), mounts)

    found: list[pb.SubmitJobsRequest] = []
    was_clean, jobs_left, bytes_left = False, 0, 0
    for place, given in enumerate(jobs):
        with fields.prefixed(f"jobs[{place}]"):
            keys = dict(given)
            request_id = fields.text(keys.pop("request_id", None) or os.urandom(16).hex())
            values = spec.read(keys)
            job = pb.SubmitJobRequest(spec=spec.build_bare(values, umask, programs), request_id=request_id)
            if not values.get("live_code"):
                paths = frozenset(each for each in job.spec.env.items() if "/" in each[1])
                if code := keep_code(
                    job.spec.workdir, _folders_in(job.spec.command), paths, tuple(job.spec.mounts)
                ):
                    job.spec.code.CopyFrom(code)
        is_clean, size = values.get("clean_env", False), job.ByteSize() + _FRAMING_BYTES
        if not jobs_left or size > bytes_left or is_clean != was_clean:
            found.append(pb.SubmitJobsRequest(env={} if is_clean else inherited))
            env_bytes = found[-1].ByteSize()
            jobs_left = min(BATCH_JOBS_MAX, BATCH_BYTES_MAX // max(1, env_bytes))
            was_clean, bytes_left = is_clean, REQUEST_BYTES_MAX - env_bytes
        found[-1].jobs.append(job)
        jobs_left, bytes_left = jobs_left - 1, bytes_left - size
    return found


def _folders_in(command: Iterable[str]) -> tuple[str, ...]:
    """Leave out the numbers by which a sweep's commands differ, so that they share one snapshot."""
    return tuple(word for word in command if not _NUMBER.fullmatch(word))


def ids(responses: Iterable[pb.SubmitJobsResponse]) -> list[int]:
    found: list[int] = []
    refusals: dict[int, str] = {}
    for response in responses:
        refusals |= {len(found) + place: text for place, text in sorted(response.refusals.items())}
        found += response.ids
    if refusals:
        raise BatchError([job_id or None for job_id in found], refusals)
    return found
