"""A submit flood, a log flood and stalled watchers, all at once, on a testbed with one-second beats.

One user keeps 100 submissions of arrays in flight, and another 500 full batches, which is more than a user
may have open. Neither stops at the limit on jobs. A gang prints without pause, to one reader that keeps up
and one that never reads. A third user watches a job that steps fast, with more calls than a user may have
open, and stops reading each. Memory is judged once every limit has been reached.
"""

import argparse
import asyncio
import re
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import grpc
import psutil

from benchmarks.scale import estate, flatness, readings
from benchmarks.scale.verdicts import Figure
from benchmarks.support import figures, scratch
from phalanx import calls
from phalanx.client import Client
from phalanx_proto.transport import BATCH_JOBS_MAX, Route, authorization
from phalanx_proto.v1 import scheduler_pb2 as pb
from phalanx_proto.v1 import scheduler_pb2_grpc
from phalanx_scheduler.model.settings import Limits

ARRAYS_IN_FLIGHT, ARRAY_JOBS, BATCHES_IN_FLIGHT = 100, 100, 500
WATCHES_AT_ONCE = 100
REFUSED_S = 1.0  # The pause after a refusal.
REACH_S = 600.0
REFUSALS = {
    "jobs": r"\S+ has [\d,]+ jobs that have not ended, and may have [\d,]+; wait for some, or cancel them",
    "calls": r"too many calls: a user may (make [\d,]+ a second|have [\d,]+ open at once).*",
}
STEPPER = [sys.executable, "-m", "phalanx.testbed.trainer", "--steps=1000000", "--step-s=0.1"]

_Submit = Callable[[], Awaitable[list[str]]]  # Gives a reason if some of its jobs were refused.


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
        self.refusals, self.others, self._at_limit = Counter[str](), Counter[str](), set[str]()
        self._address = client.address
        self._tokens = {name: client.add_token(name) for name in ("sweeper", "batcher", "watcher")}
        self._tokens["reader"] = client.add_token("reader", role="admin")
        # These two hold every accelerator, so the floods of jobs only wait.
        self.printer = client.submit(command=["yes", "x" * 99], nodes=2, gpus_per_node=8, workdir=work).id
        self.stepper = client.submit(command=STEPPER, nodes=3, gpus_per_node=8, workdir=work).id
        for job in (self.printer, self.stepper):
            next(each for each in client.watch(job, timeout_s=60) if each.state == "running")

    async def run(self, scheduler: psutil.Process, seconds: int) -> tuple[float, list[float]]:
        """Says how long it took to reach the limits, and gives the scheduler's memory from then on."""
        began, logs = time.monotonic(), pb.StreamLogsRequest(id=self.printer, attempt=1, follow=True)
        watcher, stalled = self._stub(), self._stub().StreamLogs(logs, metadata=self._as("reader"))
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._read(logs))]
            tasks += [group.create_task(self._watch(watcher)) for _ in range(WATCHES_AT_ONCE)]
            for user, submit, count in self._submitters():
                tasks += [group.create_task(self._repeat(user, submit)) for _ in range(count)]
            while len(self._at_limit) < 3:
                if time.monotonic() > began + REACH_S:
                    raise SystemExit(f"the limits were not reached in {REACH_S:g} s, but by {self._at_limit}")
                await asyncio.sleep(0.1)
            reached_s, memory_mb = time.monotonic() - began, []
            for _ in range(4 * seconds):
                await asyncio.sleep(0.25)
                memory_mb.append(readings.resident_mb(scheduler))
            for task in (*tasks, stalled):
                task.cancel()
        return reached_s, memory_mb

    def _submitters(self) -> Iterator[tuple[str, _Submit, int]]:
        env, keys = estate.environment(0), {"command": ["true"], "gpus": 8, "workdir": "/", "clean_env": True}
        array = calls.submission(keys | {"array": f"1-{ARRAY_JOBS}", "env": env}, None)
        single = calls.submission(keys, None)
        array.request_id = single.request_id = ""
        batch = pb.SubmitJobsRequest(jobs=[single] * BATCH_JOBS_MAX, env=env)
        sweeper, batcher = self._stub(), self._stub()

        async def submit_array() -> list[str]:
            await sweeper.SubmitJob(array, metadata=self._as("sweeper"))
            self.accepted += ARRAY_JOBS
            return []

        async def submit_batch() -> list[str]:
            response = await batcher.SubmitJobs(batch, metadata=self._as("batcher"))
            self.accepted += BATCH_JOBS_MAX - len(response.refusals)
            return list(response.refusals.values())[:1]

        yield "sweeper", submit_array, ARRAYS_IN_FLIGHT
        yield "batcher", submit_batch, BATCHES_IN_FLIGHT

    async def _repeat(self, user: str, submit: _Submit) -> None:
        while True:
            try:
                refusals = await submit()
            except grpc.aio.AioRpcError as error:
                refusals = [error.details() or error.code().name]
            for text in refusals:
                if self._count(text) == "jobs":
                    self._at_limit.add(user)
                await asyncio.sleep(REFUSED_S)

    async def _read(self, request: pb.StreamLogsRequest) -> None:
        async for response in self._stub().StreamLogs(request, metadata=self._as("reader")):
            self.log_bytes += len(response.chunk.data)

    async def _watch(self, stub: scheduler_pb2_grpc.SchedulerStub) -> None:
        request, stalled = pb.WatchJobRequest(id=self.stepper), []
        try:
            while True:
                call = stub.WatchJob(request, metadata=self._as("watcher"))
                try:
                    await call.read()
                    stalled.append(call)
                except grpc.aio.AioRpcError as error:
                    self._count(error.details() or error.code().name)
                    self._at_limit.add("watcher")
                    await asyncio.sleep(REFUSED_S)
        finally:
            for call in stalled:
                call.cancel()

    def _count(self, details: str) -> str | None:
        """Says which limit a refusal names."""
        limit = next((name for name, words in REFUSALS.items() if re.fullmatch(words, details)), None)
        (self.refusals if limit else self.others)[limit or details] += 1
        return limit

    def _stub(self) -> scheduler_pb2_grpc.SchedulerStub:
        """On a connection of its own."""
        return scheduler_pb2_grpc.SchedulerStub(Route((self._address,)).channel(self._address, grpc.aio))

    def _as(self, user: str) -> tuple[tuple[str, str], ...]:
        return authorization(self._tokens[user])
