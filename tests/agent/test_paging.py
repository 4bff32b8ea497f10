"""A spare process takes its page faults before its work comes."""

import platform
import re
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(
    tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < (5, 14), reason="needs Linux 5.14"
)

FAULTS_OF_A_CHILD = """
import gc, os, resource, sys
from phalanx_agent.supervisor import paging

objects = [[] for _ in range(50_000)]
if os.fork():
    sys.exit(os.wait()[1])
for name in sys.argv[1:]:
    getattr(paging, name)()
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
gc.collect()
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


def faults_after(*steps):
    return int(subprocess.check_output([sys.executable, "-c", FAULTS_OF_A_CHILD, *steps]))


def test_a_child_that_has_paged_itself_in_takes_next_to_no_faults():
    assert faults_after("map_code", "copy_data") < faults_after() / 20
