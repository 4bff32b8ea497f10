"""How long a gang of four, with one node to spare, takes to recover from a fault.

The clock runs from the signal that makes the fault to a timestamp written by the last rank of the new gang,
which must then resume from its checkpoint. The victim is each rank in turn, and the fault falls at a random
moment between two beats.
"""

import contextlib
import os
import random
import select
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import psutil

from benchmarks.peers.work import GANG, TIMEOUT_S, TrialError
from phalanx_agent.supervisor import processes

TRAINER = ("-m", "phalanx.testbed.trainer", "--steps=100000", "--step-s=0.1", "--save-every=5")
STAMP_THEN_RUN = ("sh", "-c", 'exec >output; date "+started $RANK %s.%N"; exec "$@"', "sh", sys.executable)

Fault = Callable[[int, list[int]], float]  # Takes a node's daemon, and all of its processes. Says when.


class Cluster(Protocol):
    work: Path

    def train(self, command: Sequence[str], workdir: Path) -> int:
        """Submits a gang that is to be restarted, with `checkpoints` in its working directory."""

    def nodes_of(self, job_id: int) -> Sequence[str]: ...

    def processes_of(self, node: str) -> tuple[int, list[int]]:
        """Its daemon, and all of them."""

    def cancel(self, job_id: int) -> None: ...

    def reboot(self, node: str) -> None: ...


def kill_rank(daemon: int, node: list[int]) -> float:
    rank = next(pid for pid in node if psutil.Process(pid).cmdline()[1:3] == list(TRAINER[:2]))
    return _strike([rank], signal.SIGKILL)


def kill_node(daemon: int, node: list[int]) -> float:
    """The ranks' connections close, so their peers crash. The daemon's stay open, and prove nothing."""
    struck_at = _strike(node, signal.SIGSTOP)
    processes.send(set(node) - {daemon}, signal.SIGKILL)
    return struck_at


def freeze_node(daemon: int, node: list[int]) -> float:
    return _strike(node, signal.SIGSTOP)


def _strike(pids: list[int], number: int) -> float:
    struck_at = time.time()
    processes.send(pids, number)
    return struck_at


def median_s(
    cluster: Cluster, fault: Fault, trials: int, program: Sequence[str] = TRAINER, unsaved_s: int = 0
) -> float:
    """With `unsaved_s`, the job has trained for that long and never saved."""
    if unsaved_s:
        program = (*program, "--step-s=1", "--save-every=100000")
    return statistics.median(_trial(cluster, fault, program, unsaved_s, n % GANG) for n in range(trials))


def _trial(cluster: Cluster, fault: Fault, program: Sequence[str], unsaved_s: int, victim: int) -> float:
    workdir = Path(tempfile.mkdtemp(dir=cluster.work))
    with _listening(workdir / "output", unsaved_s + TIMEOUT_S) as lines:
        job_id = cluster.train([*STAMP_THEN_RUN, *program], workdir)
        next(words for words in lines if words[0] == ("step" if unsaved_s else "saved"))
        node = cluster.nodes_of(job_id)[victim]
        time.sleep(unsaved_s + random.random())

        struck_at = fault(*cluster.processes_of(node))
        started_at = _await_ranks(lines, must_resume=not unsaved_s)
        if fault is not kill_rank:
            cluster.reboot(node)
        cluster.cancel(job_id)
    return started_at - struck_at


def _await_ranks(lines: Iterator[list[str]], must_resume: bool) -> float:
    """When the last of them started. It returns once they have all met."""
    started_at, training = [], set()
    while len(training) < GANG:
        match next(lines):
            case ["started", _, stamp]:
                started_at.append(float(stamp))
            case ["rank", rank, "starting", "at", "step", step] if started_at:
                if must_resume and step == "0":
                    raise TrialError(f"rank {rank} did not resume from the checkpoint")
                training.add(rank)
    return max(started_at)


@contextlib.contextmanager
def _listening(path: Path, timeout_s: float) -> Iterator[Iterator[list[str]]]:
    """The words of each line that the ranks print. A FIFO brings them without any polling."""

    def lines() -> Iterator[list[str]]:
        deadline = time.monotonic() + timeout_s
        while (left_s := deadline - time.monotonic()) > 0 and select.select([fifo], [], [], left_s)[0]:
            yield from map(str.split, fifo.read(1 << 16).decode().splitlines())
        raise TrialError(f"the job did not start and recover within {timeout_s:g} s")

    os.mkfifo(path)
    with path.open("r+b", buffering=0) as fifo:
        yield lines()
