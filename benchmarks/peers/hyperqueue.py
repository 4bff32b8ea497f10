"""HyperQueue, from its makers' Python package: a server with no journal, and five workers of eight slots.

That package runs them all as threads of one process, so each measurement gets a process of its own.
"""

import contextlib
import importlib.util
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.peers import work
from benchmarks.support import scratch


def obstacle() -> str:
    return "" if importlib.util.find_spec("hyperqueue") else "it is not installed; `make bench` installs it"


def start_s() -> float:
    return _apart("_start_s()")


def jobs_per_s(as_array: bool) -> float:
    return _apart(f"_jobs_per_s({as_array})")


def _apart(call: str) -> float:
    program = f"import {__name__} as peer; print(peer.{call})"
    return float(work.run(sys.executable, "-c", program, env=os.environ | {"RUST_LOG": "error"}).split()[-1])


def _start_s() -> float:
    def run() -> list[str]:
        job = _job(directory, work.STAMP, stdout=str(directory / "stamp"))
        submitted = client.submit(job)
        time.sleep(work.QUIET_S)
        _wait(client, [submitted])
        return (directory / "stamp").read_text().split()

    with _cluster() as (client, directory):
        return work.start_s(run, 1, runs=40)


def _jobs_per_s(as_array: bool) -> float:
    def run() -> None:
        sizes = [work.TRIVIAL_JOBS] if as_array else [1] * work.TRIVIAL_JOBS
        _wait(client, [client.submit(_job(directory, work.TRIVIAL, tasks)) for tasks in sizes])

    with _cluster() as (client, directory):
        return work.TRIVIAL_JOBS / work.elapsed_s(run)


def _job(directory: Path, command: tuple[str, ...], tasks: int = 1, stdout: str | None = None) -> Any:
    from hyperqueue import Job

    job = Job(default_workdir=directory)
    for _ in range(tasks):
        job.program(list(command), stdout=stdout, stderr=None)
    return job


def _wait(client: Any, jobs: list[Any]) -> None:
    """Without the progress bar that `client.wait_for_jobs` would draw."""
    if client.connection.wait_for_jobs(tuple(job.id for job in jobs), lambda _: None):
        raise work.TrialError("not every job succeeded")


@contextlib.contextmanager
def _cluster() -> Iterator[tuple[Any, Path]]:
    from hyperqueue.cluster import LocalCluster, WorkerConfig

    with scratch.directory() as directory, LocalCluster(str(directory / "server")) as cluster:
        for _ in range(work.NODES):
            cluster.start_worker(WorkerConfig(cores=work.GPUS))
        client = cluster.client()
        _wait(client, [client.submit(_job(directory, ("sleep", "0.5"), work.NODES * work.GPUS))])
        yield client, directory
