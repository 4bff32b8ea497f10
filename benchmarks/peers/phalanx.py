"""Phalanx as it is shipped: real daemons with synced commits and metrics, called with a user's token."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path

from benchmarks.peers import recovery, work
from benchmarks.peers.work import GPUS, TrialError
from benchmarks.support import scratch
from phalanx.client import Client
from phalanx_agent.supervisor import processes
from phalanx_tools.testbed.testbed import Testbed

TUNED = ("beat=250ms", "patience_min=1s")
# What no command that is written with these libraries can avoid.
IMPORTS = "import grpc, typer"
EMPTY_COMMAND = f"{IMPORTS}, google.protobuf.timestamp_pb2\ndef run(flag: bool = False): pass\ntyper.run(run)"


def start_s(nodes: int) -> float:
    def run() -> list[str]:
        job = client.submit(command=work.STAMP, nodes=nodes, gpus_per_node=GPUS, workdir=cluster.work)
        time.sleep(work.QUIET_S)  # Our own questions must not compete with the start.
        client.wait(job.id, timeout_s=work.TIMEOUT_S)
        return [line.text for line in client.logs(job.id) if line.rank is not None]

    with _cluster() as cluster:
        client = cluster.client
        return work.start_s(run, nodes, runs=40)


def jobs_per_s(as_array: bool) -> float:
    def run() -> None:
        keys = {"command": work.TRIVIAL, "gpus": 1, "workdir": cluster.work}
        if as_array:
            client.submit(**keys, array=f"1-{work.TRIVIAL_JOBS}")
        else:
            for _ in range(work.TRIVIAL_JOBS):
                client.submit(**keys)
        while live := client.jobs():
            client.wait(live[-1].id, only=True, timeout_s=work.TIMEOUT_S)

    with _cluster() as cluster:
        client = cluster.client
        took_s = work.elapsed_s(run)
        if [job.state for job in client.jobs(include_ended=True)] != ["succeeded"] * work.TRIVIAL_JOBS:
            raise TrialError("not every job succeeded")
        return work.TRIVIAL_JOBS / took_s


def submissions_per_s(connections: int = work.CLIENTS) -> float:
    with _cluster() as cluster:
        keys, clients = cluster.fill(), [cluster.connect() for _ in range(connections)]
        return work.submissions_per_s(lambda number: clients[number % connections].submit(**keys))


@cache
def long_queue() -> tuple[float, float]:
    """The jobs a second that go into it in batches, and the time to list it."""
    with _cluster() as cluster:
        keys, client = cluster.fill(), cluster.client
        jobs = [keys | {"name": f"job{number}"} for number in range(work.WAITING_JOBS)]
        took_s = work.elapsed_s(lambda: client.submit_many(jobs))
        if (listed := len(client.jobs())) != work.WAITING_JOBS + 1:
            raise TrialError(f"{listed:,} jobs were listed")
        return work.WAITING_JOBS / took_s, work.median_s(client.jobs)


@cache
def command_s() -> tuple[float, ...]:
    """The times of `phalanx jobs` with one job to show, of IMPORTS and of EMPTY_COMMAND."""
    with _cluster() as cluster:
        cluster.fill()
        env = os.environ | {"PHALANX_HOME": str(cluster.bed.home)}
        commands = [
            (Path(sys.executable).with_name("phalanx"), "jobs"),
            *((sys.executable, "-c", program) for program in (IMPORTS, EMPTY_COMMAND)),
        ]
        return work.medians_s([partial(work.run, *each, env=env) for each in commands], runs=15)


def recovery_s(
    fault: recovery.Fault,
    settings: Sequence[str] = (),
    program: Sequence[str] = recovery.TRAINER,
    unsaved_s: int = 0,
) -> float:
    with _cluster(*settings) as cluster:
        return recovery.median_s(cluster, fault, 1 if unsaved_s else work.GANG, program, unsaved_s)


class Cluster:
    def __init__(self, bed: Testbed, work_directory: Path, closing: contextlib.ExitStack) -> None:
        self.bed, self.work, self._closing = bed, work_directory, closing
        self._admin = closing.enter_context(bed.client())
        # An administrator's calls would not count towards the limits.
        self._token = self._admin.add_token("user", unix_user=self._admin.nodes()[0].agent.unix_user)
        self.client = self.connect()

    def connect(self) -> Client:
        client = self._closing.enter_context(Client(self._admin.address, self._token))
        client.info()
        return client

    def fill(self) -> dict[str, object]:
        """Takes every GPU. Returns the keys of a job that will have to wait."""
        self.client.submit(command=["sleep", "600"], nodes=work.NODES, gpus_per_node=GPUS, workdir=self.work)
        work.wait_until(lambda: self.client.jobs()[0].state == "running", "the cluster to fill")
        return {"command": work.TRIVIAL, "gpus": 1, "workdir": self.work}

    def train(self, command: Sequence[str], workdir: Path) -> int:
        keys = {"nodes": work.GANG, "gpus_per_node": GPUS, "checkpoint_dir": "checkpoints", "retries": 1}
        return self.client.submit(command=command, workdir=workdir, **keys).id

    def nodes_of(self, job_id: int) -> Sequence[str]:
        return self.client.status(job_id).attempts[-1].nodes

    def processes_of(self, node: str) -> tuple[int, list[int]]:
        agent = self.bed.pid(node)
        return agent, processes.with_descendants([agent])

    def cancel(self, job_id: int) -> None:
        self.client.cancel(job_id)
        if len(attempts := self.client.wait(job_id, timeout_s=work.TIMEOUT_S).attempts) != 2:
            raise TrialError(f"one fault should make 2 attempts, and made {len(attempts)}")

    def reboot(self, node: str) -> None:
        self.bed.fault(node, "kill")
        self.bed.fault(node, "clear")


@contextlib.contextmanager
def _cluster(*settings: str) -> Iterator[Cluster]:
    with scratch.five_nodes(*settings) as (bed, work_directory), contextlib.ExitStack() as closing:
        yield Cluster(bed, work_directory, closing)
