"""How long a standby takes to serve after its leader is killed, is paused, or is stopped in good order.

PostgreSQL, two schedulers with TLS and default settings, and two agents are real processes on loopback. One
job runs throughout, and a client that knows both addresses submits others. Times run from the signal, which
comes at a random moment of the lease. A paused leader is woken only after all three have been taken.
"""

import argparse
import random
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from benchmarks.support import figures, scratch
from tests.support.live import until
from tests.support.postgres import Postgres
from tests.support.standby import Pair

CASES = {"killed": signal.SIGKILL, "paused": signal.SIGSTOP, "stopped": signal.SIGTERM}
COLUMNS = ("standby serves", "client is answered", "agents are back")
NODES = 2
TARGET_S = 5.0
SUBMIT_EVERY_S = 0.1


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.failover", description=__doc__)
    parser.add_argument("--runs", type=figures.count, default=10, help="of each case (default: 10)")
    parser.add_argument("--waiting", type=int, default=0, help="thousands of jobs in the queue at the start")
    runs, waiting = (arguments := parser.parse_args()).runs, arguments.waiting

    print(f"Seconds from the signal, as median and worst of {runs} runs ({figures.machine()})")
    print(f"{'leader':10}" + "".join(f"{name:>20}" for name in COLUMNS))
    with (
        scratch.directory() as root,
        Postgres(syncs=True) as postgres,
        Pair(root, postgres.new_database()) as pair,
        ThreadPoolExecutor(1 + len(COLUMNS)) as threads,
    ):
        pair.up(NODES)
        lasting = pair.submit("sleep", "1d", nodes=NODES, gpus_per_node=8)
        pair.wait_for(lasting, lambda job: job.state == "running")
        for _ in range(waiting):
            pair.submit("true", gpus=8, array="1-1000")
        earlier, acknowledged = {job.id for job in pair.client.jobs()}, list[int]()
        over = threading.Event()

        def submit() -> None:
            while not over.wait(SUBMIT_EVERY_S):
                acknowledged.append(pair.submit("true", gpus=8).id)

        submitting = threads.submit(submit)
        try:
            for name, number in CASES.items():
                columns = list(zip(*(fail_over(pair, number, threads) for _ in range(runs)), strict=True))
                cells = (f"{figures.percentile(each, 50):14.2f}{max(each):6.2f}" for each in columns)
                print(f"{name:10}{''.join(cells)}  {figures.verdict(max(columns[0]), TARGET_S)}", flush=True)
        finally:
            over.set()
        submitting.result()
        kept = {job.id for job in pair.client.jobs()} - earlier
        attempts = [attempt.cause for attempt in pair.client.status(lasting.id).attempts]
    lost, extra = set(acknowledged) - kept, kept - set(acknowledged)
    print(f"Of {len(acknowledged):,} acknowledged jobs, {len(lost)} were lost and {len(extra)} doubled")
    print(f"The running job was {'not ' * (attempts == [None])}disturbed ({figures.machine()})")
    if lost or extra or attempts != [None] or len(kept) != len(acknowledged):
        raise SystemExit(1)


def fail_over(pair: Pair, number: int, threads: ThreadPoolExecutor) -> list[float]:
    leader, standby = pair.leader()
    time.sleep(random.uniform(1, 1.5))
    agents = [name for name in pair.processes if name not in pair.ports]
    before = [pair.logged(name).count("connected") for name in agents]

    def standby_answers() -> bool:
        """To a call that needs a commit, for the audit trail."""
        if not pair.listens(standby):
            return False
        with pair.new_client(only=standby) as client:
            client.undrain(agents[0])
        return True

    def client_is_answered() -> bool:
        return pair.client.info().epoch > epoch

    def agents_are_back() -> bool:
        return all(pair.logged(name).count("connected") > n for name, n in zip(agents, before, strict=True))

    def time_s(condition: Callable[[], bool]) -> float:
        until(condition)
        return time.monotonic() - signalled_at

    epoch, signalled_at = pair.client.info().epoch, time.monotonic()
    pair.processes[leader].send_signal(number)
    times_s = list(threads.map(time_s, (standby_answers, client_is_answered, agents_are_back)))
    if number == signal.SIGSTOP:
        pair.processes[leader].send_signal(signal.SIGCONT)
    else:
        pair.processes[leader].wait()
        pair.start(leader)
    until(lambda: pair.logged(leader)[-1] == "standing-by")
    return times_s


if __name__ == "__main__":
    main()
