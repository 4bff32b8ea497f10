"""From new values for some of a job's keys to the request that `update` and `resubmit` send."""

import os
from collections.abc import Mapping
from typing import Any

from phalanx import spec
from phalanx_common import job_options, job_parsers
from phalanx_common.errors import InputError
from phalanx_common.inputs import fields
from phalanx_common.job_options import Change
from phalanx_common.values import Job
from phalanx_proto.v1 import scheduler_pb2 as pb
from phalanx_proto.v1 import types_pb2


def build(job: Job, keys: Mapping[str, object], *, for_copy: bool = False) -> pb.Changes:
    """A key that is None goes back to its default."""
    parsers = job_parsers.parsers(
        job_options.changeable(Change.IN_A_COPY if for_copy else Change.WHILE_WAITING)
    )
    for key in map(fields.canonical, keys):
        if key in job_options.OPTIONS and key not in parsers:
            raise InputError(f"a job's {key} cannot be changed; submit a new job")
    named = fields.match_keys(keys, parsers, place=lambda key: "")
    values = dict.fromkeys(named) | spec.unpack(fields.convert(keys, parsers))
    spec.check_limits(values)
    values = spec.to_fields(_implied_size(job, values) | values, None if for_copy else job.submitted_at)
    if "code" in values:  # Its key is `live_code`, so to turn that off is to take a new snapshot.
        # The API returns no job's variables or mounts, but the old snapshot shows where they led.
        is_live = values["code"]
        values["code"] = (
            None if is_live else spec.keep_code(job.workdir, job.command, os.environ, like=job.code)
        )
    return pb.Changes(spec=types_pb2.JobSpec(**values), fields=sorted(values))


def _implied_size(job: Job, values: Mapping[str, Any]) -> dict[str, Any]:
    """A size can be said in three ways, so a new one must not be mixed with what is left of the old."""
    implied: dict[str, Any] = {}
    if values.get("slice") is not None:
        implied = {"gpus": None, "gpus_per_node": None, "nodes": None}
    elif values.get("gpus") is not None:
        implied = {"gpus_per_node": None, "nodes": None, "slice": None}
    elif "nodes" in values:
        implied = {"gpus": None, "gpus_per_node": job.gpus_per_node, "slice": None}
    elif values.keys() & {"gpus", "gpus_per_node"}:
        return {"gpus": None, "gpus_per_node": None, "nodes": job.nodes, "slice": None}
    elif "slice" in values:
        return {"gpus": None, "gpus_per_node": job.gpus_per_node, "nodes": job.nodes}
    if implied and values.get("min_nodes") is None:
        implied |= {"min_nodes": None, "node_multiple": None}
    return implied
