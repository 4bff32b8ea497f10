"""`phalanx demo` tells its story truthfully, and cleans up however it ends."""

import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support.live import processes_with


@pytest.fixture
def demo(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-m", "phalanx", "demo"],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path), "PHALANX_HOME": str(tmp_path / "home")},
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield process
        process.terminate()
    assert processes_with("TMPDIR", tmp_path) == []
    assert list(tmp_path.iterdir()) == []


def read_until(demo, words):
    assert any(words in line for line in demo.stdout)


def test_the_job_lands_in_one_rack_loses_a_node_and_ends_with_the_same_weights(demo):
    story = demo.stdout.read()

    assert demo.wait() == 0, story
    chapters = ["inside rack r", "is dead", "blame: node", "resumes at step", "identical", "What was lost"]
    assert re.search(".*".join([*chapters, "What to try next"]), story, re.DOTALL), story


def test_the_demo_fails_if_the_weights_differ(demo, tmp_path):
    read_until(demo, "Train again")
    [reference] = tmp_path.glob("*/undisturbed.json")

    reference.write_text("[]")

    assert "the weights differ" in demo.stdout.read()
    assert demo.wait() == 1


def test_the_demo_can_be_interrupted(demo):
    read_until(demo, "checkpoint of step")

    demo.send_signal(signal.SIGTERM)

    assert demo.wait(120) == 130
