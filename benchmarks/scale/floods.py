"""A submit flood, a log flood and stalled watchers, all at once, on a testbed with one-second beats.

One user submits arrays as fast as the limit on calls lets them, and an administrator, who has no such limit,
single jobs. Each goes on after reaching the limit on jobs. A gang prints without pause, to one reader that
keeps up and one that never reads. A third user watches a job that steps fast, with more calls than a user may
have open, and reads none. Memory is judged once every limit has been reached.
"""

import argparse
import asyncio
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import grpc
import psutil

from benchmarks.scale import flatness, readings
from benchmarks.scale.verdicts import Figure
from benchmarks.support import figures, scratch
from phalanx import calls
from phalanx.client import Client
from phalanx_proto.transport import Route, authorization
from phalanx_proto.v1 import scheduler_pb2 as pb
from phalanx_proto.v1 import scheduler_pb2_grpc
from phalanx_scheduler.model.settings import Limits

IN_FLIGHT = 100  # Of each submitter's calls.
REACH_S = 600.0
REFUSALS = {
    "jobs": r"\S+ has [\d,]+ jobs that have not ended, and may have [\d,]+; wait for some, or cancel them",
    "calls a second": r"too many calls: a user may make [\d,]+ a second",
    "open calls": r"too many calls: a user may have [\d,]+ open at once",
}
STEPPER = [sys.executable, "-m", "phalanx.testbed.trainer", "--steps=1000000", "--step-s=0.1"]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--jobs-per-user", type=figures.count, default=Limits().jobs_per_user)
    parser.add_argument(
        "--seconds", type=figures.count, default=40, help="for which it goes on at the limits"
    )


def run(options: argparse.Namespace) -> Iterator[Figure]:
    with (
        scratch.five_nodes(f"limits.jobs_per_user={options.jobs_per_user}") as (bed, work),
        bed.client(retry_s=60) as client,
    ):
        scheduler, flood = psutil.Process(bed.pid("scheduler")), _Flood(client, work)
        yield Figure("The scheduler's memory before", readings.resident_mb(scheduler), "MB")
        reached_s, memory_mb = asyncio.run(flood.run(scheduler, options.seconds))
        early_mb, late_mb = flatness.levels(memory_mb)
        yield Figure("Every limit was reached after", reached_s, "s")
        yield Figure("Jobs accepted", flood.accepted, at_most=2 * options.jobs_per_user)
        yield Figure("Logs relayed", flood.log_bytes / 1e6, "MB", at_least=1)
        for limit in REFUSALS:
            yield Figure(f"Refusals that name the limit on {limit}", flood.refusals[limit], at_least=1)
        for text, count in flood.others.most_common(3):
            print(f"{count:,} times: {text}")
        yield Figure("Calls that failed in any other way", flood.others.total(), at_most=0)
        yield Figure("The scheduler's memory at the peak", readings.peak_mb(scheduler), "MB", at_most=1000)
        yield Figure("Its growth at the limits", 100 * (late_mb / early_mb - 1), "%", at_most=2)
        yield Figure("Nodes falsely suspect", len(client.events(kind="node-suspect")))
        yield Figure("Nodes falsely lost", len(client.events(kind="node-lost")), at_most=0)
        attempts = [each for job in (flood.printer, flood.stepper) for each in client.status(job).attempts]
        yield Figure("Attempts that were ended", sum(bool(each.cause) for each in attempts), at_most=0)


class _Flood:
    def __init__(self, client: Client, work: Path) -> None:
        self.accepted = self.log_bytes = 0
        self.refusals, self.others, self._full = Counter[str](), Counter[str](), set[str]()
        self._address, self._work = client.address, work
        self._tokens = {name: client.add_token(name) for name in ("sweeper", "watcher")}
        self._tokens |= {name: client.add_token(name, role="admin") for name in ("hasty", "reader")}
        # These two hold every accelerator, so the floods of jobs only wait.
        self.printer = client.submit(command=["yes", "x" * 99], nodes=2, gpus_per_node=8, workdir=work).id
        self.stepper = client.submit(command=STEPPER, nodes=3, gpus_per_node=8, workdir=work).id
        for job in (self.printer, self.stepper):
            next(each for each in client.watch(job, timeout_s=60) if each.state == "running")

    async def run(self, scheduler: psutil.Process, seconds: int) -> tuple[float, list[float]]:
        """Says how long it took to reach the limits, and gives the scheduler's memory from then on."""
        began, logs = time.monotonic(), pb.StreamLogsRequest(id=self.printer, attempt=1, follow=True)
        stalled = self._stub().StreamLogs(logs, metadata=self._as("reader"))
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._read(logs)), group.create_task(self._watch())]
            for user, keys in (("sweeper", {"array": "1-100"}), ("hasty", {})):
                stub, keys = self._stub(), {"command": ["true"], "gpus": 8, "clean_env": True, **keys}
                tasks += [group.create_task(self._submit(stub, user, keys)) for _ in range(IN_FLIGHT)]
            while len(self._full) < 2 or len(self.refusals) < len(REFUSALS):
                if time.monotonic() > began + REACH_S:
                    raise SystemExit(f"the limits were not reached in {REACH_S:g} s: {self.others}")
                await asyncio.sleep(0.1)
            reached_s, memory_mb = time.monotonic() - began, []
            for _ in range(4 * seconds):
                await asyncio.sleep(0.25)
                memory_mb.append(readings.resident_mb(scheduler))
            for task in (*tasks, stalled):
                task.cancel()
        return reached_s, memory_mb

    async def _submit(self, stub, user: str, keys: dict[str, object]) -> None:
        spec = calls.submission({"workdir": self._work, **keys}, None).spec
        while True:
            try:
                await stub.SubmitJob(pb.SubmitJobRequest(spec=spec), metadata=self._as(user))
                self.accepted += len(spec.array) or 1
            except grpc.aio.AioRpcError as error:
                if self._refused(error) == "jobs":
                    self._full.add(user)

    async def _read(self, request: pb.StreamLogsRequest) -> None:
        async for response in self._stub().StreamLogs(request, metadata=self._as("reader")):
            self.log_bytes += len(response.chunk.data)

    async def _watch(self) -> None:
        stub, request, stalled = self._stub(), pb.WatchJobRequest(id=self.stepper), []
        try:
            while True:
                call = stub.WatchJob(request, metadata=self._as("watcher"))
                try:
                    await call.read()
                    stalled.append(call)
                except grpc.aio.AioRpcError as error:
                    self._refused(error)
                    await asyncio.sleep(0.1)
        finally:
            for call in stalled:
                call.cancel()

    def _refused(self, error: grpc.aio.AioRpcError) -> str | None:
        details = error.details() or error.code().name
        limit = next((name for name, words in REFUSALS.items() if re.fullmatch(words, details)), None)
        (self.refusals if limit else self.others)[limit or details] += 1
        return limit

    def _stub(self) -> scheduler_pb2_grpc.SchedulerStub:
        """On a connection of its own."""
        return scheduler_pb2_grpc.SchedulerStub(Route((self._address,)).channel(self._address, grpc.aio))

    def _as(self, user: str) -> tuple[tuple[str, str], ...]:
        return authorization(self._tokens[user])
