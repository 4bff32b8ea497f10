"""A real scheduler and real agents, for tests and benchmarks."""

import contextlib
import getpass
import os
import signal
import subprocess
import sys
import time

import psutil

import phalanx
from phalanx_common.credentials import read_credentials
from phalanx_tools.testbed.layout import Layout
from phalanx_tools.testbed.testbed import Testbed

TRAINER = [sys.executable, "-m", "phalanx.testbed.trainer"]


def until(condition, timeout_s=60):
    """Waits for `condition()` to be true, and returns what it gave."""
    deadline = time.monotonic() + timeout_s
    while True:
        began = time.monotonic()
        if value := condition():
            return value
        assert time.monotonic() < deadline, f"still not true after {timeout_s} s"
        # A costly look, such as at a job's output, must leave the cores to what is being waited for.
        time.sleep(min(max(0.02, 8 * (time.monotonic() - began)), 0.2))


def is_listening(job):
    """A loop reports its first step before it first asks whether to save, so only the second shows that."""
    attempt = job.attempts[-1] if job.attempts else None
    return attempt and (attempt.step or 0) >= (attempt.resumed_step or 0) + 2


def processes_with(name, value):
    """Whatever inherited this variable, found without asking the testbed."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(name) == str(value):
                found.append(process)
    return found


class LiveCluster:
    def __init__(self, directory):
        self.work = directory / "work"
        self.work.mkdir(parents=True)
        self.bed = Testbed(directory / "home")
        self.client = None
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("PHALANX_")}
        self.env["PHALANX_HOME"] = str(self.bed.home)

    def up(self, **layout):
        """With no arguments, starts whatever is missing."""
        started = self.bed.up(Layout(**layout) if layout else None)
        self.client = self.client or self.bed.client(retry_s=60)
        return started

    def kill_scheduler(self):
        os.kill(self.bed.pid("scheduler"), signal.SIGKILL)
        until(lambda: not self.bed.pid("scheduler"))

    def submit(self, *command, **keys):
        return self.client.submit(command=list(command), **{"workdir": self.work, **keys})

    def wait(self, job):
        return self.client.wait(job.id, timeout_s=120)

    def wait_for(self, job, condition):
        """The job, once `condition(job)` holds."""
        for now in self.client.watch(job.id, timeout_s=120):
            if condition(now):
                return now
        raise AssertionError(f"it ended first: {now}")

    def output(self, job, **which):
        return "".join(line.text for line in self.client.logs(job.id, **which))

    def node(self, name):
        return next(node for node in self.client.nodes() if node.name == name)

    def client_of(self, name):
        """A client for another user, whose jobs run as the account that runs the tests."""
        token = self.client.add_token(name, unix_user=getpass.getuser())
        return phalanx.Client(read_credentials(self.bed.home).address, token)

    def cli(self, *arguments, env=None, input=None):
        return subprocess.run(
            [sys.executable, "-m", "phalanx", *map(str, arguments)],
            input=input,
            cwd=self.work,
            env=self.env | (env or {}),
            capture_output=True,
            text=True,
            timeout=120,
        )

    def close(self):
        if self.client:
            self.client.close()
        self.bed.down(erase=True)
