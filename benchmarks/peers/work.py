"""What every contestant is given to do, and how it is timed."""

import random
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

NODES, GPUS, GANG = 5, 8, 4  # The GPUs are those of one node.
STAMP, TRIVIAL = ("date", "+%s.%N"), ("true",)
TRIVIAL_JOBS, WAITING_JOBS = 400, 10_000
CLIENTS = 16
TIMEOUT_S = 90.0
WARM_UP_RUNS = 2
QUIET_S = 0.1


class TrialError(Exception):
    """A contestant did not do the work, so it has no figure."""


def start_s(run: Callable[[], Sequence[str]], ranks: int, runs: int, pause_max_s: float = 0.0) -> float:
    """From just before the submission to the last of the timestamps that `run` returns, on an idle cluster.

    A scheduler that works by the clock needs a random pause, or every run would meet it at the same phase.
    """

    def once() -> float:
        time.sleep(QUIET_S + random.uniform(0, pause_max_s))
        submitted_at = time.time()
        if len(stamps := run()) != ranks:
            raise TrialError(f"{len(stamps)} of {ranks} ranks wrote a timestamp")
        return max(map(float, stamps)) - submitted_at

    return statistics.median([once() for _ in range(WARM_UP_RUNS + runs)][WARM_UP_RUNS:])


def elapsed_s(work: Callable[[], object]) -> float:
    began_at = time.perf_counter()
    work()
    return time.perf_counter() - began_at


def median_s(work: Callable[[], object], runs: int = 9) -> float:
    return medians_s([work], runs)[0]


def medians_s(works: Sequence[Callable[[], object]], runs: int) -> tuple[float, ...]:
    """They take turns, so that they share any noise."""
    rounds = [[elapsed_s(work) for work in works] for _ in range(runs)]
    return tuple(map(statistics.median, zip(*rounds, strict=True)))


def submissions_per_s(submit: Callable[[int], object]) -> float:
    """Each client waits for one answer before it submits again. `submit` is given the client's number."""

    def client(number: int) -> None:
        for _ in range(WAITING_JOBS // CLIENTS):
            submit(number)

    with ThreadPoolExecutor(CLIENTS) as clients:
        return WAITING_JOBS / elapsed_s(lambda: list(clients.map(client, range(CLIENTS))))


def wait_until(condition: Callable[[], object], what: str, poll_s: float = 0.05) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline:
            raise TrialError(f"waited {TIMEOUT_S:g} s for {what}")
        time.sleep(poll_s)


def run(*command: object, env: dict[str, str] | None = None) -> str:
    """Its output. It has no time limit, since `subprocess` would then poll for its end."""
    words = list(map(str, command))
    done = subprocess.run(words, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise TrialError(f"{words[0]} exited with status {done.returncode}: {done.stderr.strip()[-300:]}")
    return done.stdout
