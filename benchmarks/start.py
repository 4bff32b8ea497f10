"""How long a job takes to start: from just before `client.submit` to a timestamp written by its last rank.

The scheduler and five agents are real processes with default settings, so the submission is synced to disk
on the way. Each rank is `date`. The cluster is idle before each run, and the client is already connected.
"""

import argparse
import time
from pathlib import Path

from benchmarks.support import figures, scratch
from phalanx.client import Client

CASES = (("one node", 1, 20), ("four-node gang", 4, 40))  # With their nodes, and their target in ms.
WARM_UP_RUNS = 5
QUIET_S = 0.1


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.start", description=__doc__)
    parser.add_argument("--runs", type=figures.count, default=100, help="of each case (default: 100)")
    runs = parser.parse_args().runs

    print(f"Submit to start, in ms, over {runs} runs ({figures.machine()})")
    print(f"{'':16}{'p50':>8}{'p90':>8}{'p99':>8}{'target':>8}")
    with scratch.five_nodes() as (bed, work), bed.client() as client:
        for name, nodes, target_ms in CASES:
            times_ms = [1000 * start_s(client, work, nodes) for _ in range(WARM_UP_RUNS + runs)]
            p50, p90, p99 = (figures.percentile(times_ms[WARM_UP_RUNS:], each) for each in (50, 90, 99))
            print(f"{name:16}{p50:8.1f}{p90:8.1f}{p99:8.1f}{target_ms:8}  {figures.verdict(p50, target_ms)}")


def start_s(client: Client, work: Path, nodes: int) -> float:
    submitted_at = time.time()
    job = client.submit(command=["date", "+%s.%N"], nodes=nodes, gpus_per_node=8, workdir=work)
    time.sleep(QUIET_S)  # Our own questions must not compete with the start.
    job = client.wait(job.id, timeout_s=60)
    stamps = [float(line.text) for line in client.logs(job.id) if line.rank is not None]
    if job.state != "succeeded" or len(stamps) != nodes:
        raise SystemExit(f"job {job.id} {job.state} with {len(stamps)} of {nodes} timestamps: {job.reason}")
    return max(stamps) - submitted_at


if __name__ == "__main__":
    main()
