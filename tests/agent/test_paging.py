"""A spare process takes its page faults before its work comes."""

import os
import platform
import re
import socket
import subprocess
import sys

import pytest

from phalanx_agent.supervisor import procfs, spares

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


@pytest.mark.parametrize(
    ("crowded", "work_waits", "pages"),
    [([True, True, False], False, True), ([True] * 3, False, False), ([False] * 3, True, False)],
)
def test_a_spare_pages_itself_in_only_in_a_lull(monkeypatch, crowded, work_waits, pages):
    monkeypatch.setattr(spares, "IDLE_MS", 0)
    monkeypatch.setattr(spares, "IDLE_LOOKS", 3)
    monkeypatch.setattr(procfs, "cpus_are_crowded", iter(crowded).__next__)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.send(b"!" * work_waits)
        assert spares._lull_comes_first(theirs.fileno()) is pages


def test_the_cpus_are_crowded_when_more_threads_wait_than_run(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    loops = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(2)]
    try:
        assert any(procfs.cpus_are_crowded() for _ in range(100_000))
        monkeypatch.setattr(os, "cpu_count", lambda: 1 << 20)
        assert not procfs.cpus_are_crowded()
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()
