"""The attempts of an imaginary job, whose script and adapters are real."""

import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from phalanx.job import fence
from phalanx_agent.libraries import Libraries
from tests.support.needs import need

SCRIPTS = Path(__file__).parent / "scripts"
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "GLOO_SOCKET_IFNAME": "lo"}


@dataclass
class Attempt:
    output: str
    reports: list[str]

    @property
    def steps(self):
        return [int(step) for step in re.findall(r"took step (\d+)", self.output)]

    def said(self, word):
        return re.findall(rf"^{word} (.*)", self.output, re.MULTILINE)

    def reported(self, verb):
        return [each.partition(" ")[2] for each in self.reports if each.partition(" ")[0] == verb]


class Server:
    def __init__(self, directory, *modules):
        for name in modules:
            need(find_spec(name.partition(".")[0]), f"{name} is not installed")
        size = {"PET_NNODES": "1", "PET_NPROC_PER_NODE": "1", "PHALANX_JOB_ID": "1"}
        # FRAMEWORKS_PYTHON may name an environment with other versions of the frameworks.
        self._process = subprocess.Popen(
            [
                os.environ.get("FRAMEWORKS_PYTHON", sys.executable),
                str(Path(__file__).with_name("forking.py")),
                *modules,
            ],
            env=os.environ
            | OFFLINE
            | size
            | {"PYTHONPATH": Libraries(directory, is_for_others=False).adapters()},
            cwd=directory,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, order):
        print(json.dumps(order), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self):
        with self._process:
            self._process.kill()


class Job:
    def __init__(self, server, directory, script, *arguments):
        self.directory, self.argv = directory, [str(SCRIPTS / script), *map(str, arguments)]
        self._server, self._id, self._attempts = server, 1, 0
        self.env = {}
        directory.mkdir(exist_ok=True)

    def attempt(self, *, stop_at=None, crash_at=None, adapters=True):
        """`stop_at` and `crash_at` count the steps of this attempt."""
        self._attempts += 1
        env = {
            "PHALANX_JOB_ID": str(self._id),
            "PHALANX_ATTEMPT": str(self._attempts),
            "PHALANX_CHECKPOINT_DIR": str(self.directory / "phalanx-1"),
            **self.env,
            "PHALANX_NOTICES": str(self.directory / "notices"),
        }
        order = {"directory": str(self.directory), "argv": self.argv, "env": env, "adapters": adapters}
        reports = self._server.run(order | {"stop_at": stop_at, "crash_at": crash_at})
        return Attempt((self.directory / "output").read_text(), reports)

    def resubmit(self):
        old = fence.holder(directory := self.directory / "phalanx-1")
        self._id, self._attempts = self._id + 1, 0
        fence.claim(directory, old._replace(job_id=self._id, attempt=1), take_over_from=old)

    def stopped_every(self, steps):
        """Run attempts of so many steps each, until the script has printed its weights."""
        attempts = []
        while not (attempts and attempts[-1].said("weights")):
            attempts.append(self.attempt(stop_at=steps))
            assert "Traceback" not in attempts[-1].output and len(attempts) < 40, attempts[-1].output
        return attempts


@contextmanager
def on_a_vanishing_disk(job, number):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as job.env["TMPDIR"]:
        yield job.env["TMPDIR"]


def named_after_the_time(job, number):
    return nullcontext(f"runs/exp_0102_0304{number:02}")


def assert_new_folders_change_nothing(server, tmp_path, script, *arguments, every, folder):
    """`folder` gives each attempt its OUT. The last attempt finds that the run has finished."""

    def attempt(job, **how):
        with folder(job, len(attempts)) as job.env["OUT"]:
            return job.attempt(**how)

    job, attempts = Job(server, tmp_path / "stopped", script, *arguments), []
    calm = attempt(Job(server, tmp_path / "calm", script, *arguments), adapters=False)
    while sum(bool(each.said("weights")) for each in attempts) < 2:
        attempts.append(attempt(job, stop_at=every))
        assert "Traceback" not in attempts[-1].output and len(attempts) < 40, attempts[-1].output

    assert [each.reported("warning") for each in attempts] == [[]] * len(attempts)
    assert [step for each in attempts for step in each.steps] == calm.steps
    assert [line for each in attempts for line in each.said("weights")] == calm.said("weights") * 2
    copies = [len(list(each.glob("copy-*"))) for each in job.directory.glob("phalanx-1/*/*/.outputs")]
    assert 1 <= max(copies) <= 3  # No script here wants more than its best two and its last.


def assert_stops_change_nothing(server, tmp_path, script, *arguments, every):
    calm = Job(server, tmp_path / "calm", script, *arguments).attempt(adapters=False)
    assert calm.said("weights"), calm.output

    attempts = Job(server, tmp_path / "stopped", script, *arguments).stopped_every(every)

    assert [each.reported("warning") for each in attempts] == [[]] * len(attempts)
    assert len(attempts) > 2
    assert [step for each in attempts for step in each.steps] == calm.steps
    for word in ("epoch", "weights"):
        assert [line for each in attempts for line in each.said(word)] == calm.said(word)
    return attempts
