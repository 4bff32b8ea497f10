"""A workload as it arrives from a client that is older, newer or written by someone else."""

import pytest

from phalanx_proto.convert import from_message
from phalanx_proto.v1 import workload_pb2
from phalanx_proto.workload import Workload


@pytest.mark.parametrize("number", [0, 99])
def test_an_unset_or_unknown_enum_reads_as_the_fields_default(number):
    message = workload_pb2.Workload(precision=number, kernels=number, split={"recompute": number})
    assert from_message(Workload, message) == Workload()
