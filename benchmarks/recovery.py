"""How long a gang of four, with one node to spare, takes to recover from a fault.

The clock starts at the signal that makes the fault, and is read twice:

    started    the last rank's process has written a timestamp. The targets are for this.
    training   the last rank has loaded Python and the checkpoint, and has met its peers

Every job has a checkpoint directory, so the fence is on. The victim is each rank in turn, and the fault
falls at a random moment between two beats.
"""

import argparse
import contextlib
import os
import random
import select
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.support import figures, plain_trainer, scratch
from phalanx.client import Client
from phalanx.testbed.bed import Testbed
from phalanx_agent.supervisor import processes

RANKS = 4
TIMEOUT_S = 60.0
TRAINER = ("-m", "phalanx.testbed.trainer", "--steps=100000", "--step-s=0.1", "--save-every=5")
STAMP_THEN_RUN = ("sh", "-c", 'exec >output; date "+started $RANK %s.%N"; exec "$@"', "sh", sys.executable)


def kill_rank(agent: int, node: list[int]) -> float:
    rank = next(pid for pid in node if "PHALANX_JOB_ID" in psutil.Process(pid).environ())
    return _strike([rank], signal.SIGKILL)


def kill_node(agent: int, node: list[int]) -> float:
    """The ranks' connections close, so their peers crash. The agent's stays open, so it proves nothing."""
    struck_at = _strike(node, signal.SIGSTOP)
    processes.send(set(node) - {agent}, signal.SIGKILL)
    return struck_at


def freeze_node(agent: int, node: list[int]) -> float:
    return _strike(node, signal.SIGSTOP)


def _strike(pids: list[int], number: int) -> float:
    struck_at = time.time()
    processes.send(pids, number)
    return struck_at


@dataclass(frozen=True, slots=True)
class Case:
    name: str
    fault: Callable[[int, list[int]], float]  # Takes the agent and all of its node's processes. Says when.
    target_s: float | None
    settings: tuple[str, ...] = ()
    program: tuple[str, ...] = TRAINER


CASES = (
    Case("killed rank", kill_rank, 0.25),
    Case("killed node", kill_node, 1),
    Case("silent node", freeze_node, 6),
    Case("silent node, tuned", freeze_node, 2, settings=("beat=250ms", "patience_min=1s")),
    Case("killed node, own files", kill_node, None, program=(plain_trainer.__file__,)),
)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.recovery",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--trials", type=figures.count, default=8, help="of each case (default: 8)")
    trials = parser.parse_args().trials

    print(f"Fault to recovery, in seconds, over {trials} trials ({figures.machine()})")
    print(f"{'':24}{'started':>16}{'training':>16}")
    print(f"{'':24}{'  median   worst' * 2}{'target':>8}")
    for case in CASES:
        with scratch.five_nodes(*case.settings) as (bed, work), bed.client() as client:
            results = [trial(case, bed, client, work, victim=number % RANKS) for number in range(trials)]
        print(_row(case, *zip(*results, strict=True)), flush=True)


def trial(case: Case, bed: Testbed, client: Client, work: Path, victim: int) -> tuple[float, float]:
    workdir = Path(tempfile.mkdtemp(dir=work))
    with _listening(workdir / "output") as lines:
        job = client.submit(
            command=[*STAMP_THEN_RUN, *case.program],
            nodes=RANKS,
            gpus_per_node=8,
            workdir=workdir,
            checkpoint_dir="checkpoints",
            retries=1,
        )
        next(words for words in lines if words[0] == "saved")
        node = client.status(job.id).attempts[-1].nodes[victim]
        agent = bed.pid(node)
        time.sleep(random.random())

        struck_at = case.fault(agent, processes.with_descendants([agent]))
        started_at, training_at = _await_ranks(lines)

        client.cancel(job.id)
        if len(attempts := client.wait(job.id, timeout_s=TIMEOUT_S).attempts) != 2:
            raise SystemExit(f"{case.name}: one fault should make 2 attempts, and made {len(attempts)}")
    if case.fault is not kill_rank:
        bed.fault(node, "power-off")
        bed.fault(node, "clear")
    return started_at - struck_at, training_at - struck_at


def _await_ranks(lines: Iterator[list[str]]) -> tuple[float, float]:
    """When the last of them started, and when the last was training."""
    started_at, training = [], set()
    while len(training) < RANKS:
        match next(lines):
            case ["started", _, stamp]:
                started_at.append(float(stamp))
            case ["rank", rank, "starting", "at", "step", step]:
                if step == "0":
                    raise SystemExit(f"rank {rank} did not resume from the checkpoint")
                training.add(rank)
    return max(started_at), time.time()


@contextlib.contextmanager
def _listening(path: Path) -> Iterator[Iterator[list[str]]]:
    """The words of each line that the ranks print. A FIFO brings them without any polling."""

    def lines() -> Iterator[list[str]]:
        deadline = time.monotonic() + TIMEOUT_S
        while (left_s := deadline - time.monotonic()) > 0 and select.select([fifo], [], [], left_s)[0]:
            yield from map(str.split, fifo.read(1 << 16).decode().splitlines())
        raise SystemExit(f"the job did not start and recover within {TIMEOUT_S:g} s")

    os.mkfifo(path)
    with path.open("r+b", buffering=0) as fifo:
        yield lines()


def _row(case: Case, started_s: tuple[float, ...], training_s: tuple[float, ...]) -> str:
    row = f"{case.name:24}"
    for times_s in (started_s, training_s):
        row += f"{statistics.median(times_s):8.3f}{max(times_s):8.3f}"
    if case.target_s is None:
        return f"{row}{'none':>8}  it waits out the fence"
    row += f"{case.target_s:8g}  {figures.verdict(statistics.median(started_s), case.target_s)}"
    return f"{row}, with {' '.join(case.settings)}" if case.settings else row


if __name__ == "__main__":
    main()
