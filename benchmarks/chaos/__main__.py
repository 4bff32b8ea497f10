"""Inflict random faults on a cluster of running jobs, heal it, and check that nothing was lost.

The run has a network namespace and a process namespace of its own. So no packet reaches the host, no signal
can reach a stranger, and when the run ends, in whatever way, the kernel ends all that it started.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.chaos import faults, snapshots, trial
from benchmarks.support import figures, scratch
from phalanx_agent.node import IDENTITY, Identity
from phalanx_agent.supervisor import cgroups, prctl, processes, records

TOOLS = ("ip", "nft", "unshare", "nsenter", "setsid", "mount")
UNSHARE = ("unshare", "--net", "--pid", "--mount-proc", "--kill-child")
INIT = ("sh", "-c", '"$@"; exit $?', "init")  # Process 1 must reap orphans, and a waiting shell does.


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--faults", type=figures.count, default=200, help="how many (default: 200)")
    parser.add_argument("--seed", type=int, default=0, help="chooses them (default: 0)")
    parser.add_argument(
        "--kinds",
        nargs="+",
        choices=faults.KINDS,
        default=list(faults.KINDS),
        metavar="KIND",
        help=f"only these, each as often as it is named (default: {' '.join(faults.KINDS)})",
    )
    parser.add_argument("--snapshots", action="store_true", help="aim the faults at snapshots instead")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="copy the logs and the evidence here")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()

    if options.inside:
        if os.getppid() != 1 or Path("/proc/1/cmdline").read_text().split("\0")[: len(INIT)] != list(INIT):
            parser.error("--inside is only for the benchmark's own namespaces")
        if options.snapshots:
            return snapshots.run(options.inside, options.faults, options.seed)
        return trial.run(options.inside, options.faults, options.seed, options.kinds)

    if os.geteuid() != 0:
        parser.error("making network namespaces needs root")
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        parser.error(f"{', '.join(missing)} not found; install iproute2, nftables and util-linux")
    with scratch.directory() as root:
        try:
            return _run_inside(
                f"--inside={root}",
                f"--faults={options.faults}",
                f"--seed={options.seed}",
                *["--snapshots"] * options.snapshots,
                "--kinds",
                *options.kinds,
            )
        finally:
            _remove_cgroups(root)
            if options.keep:
                shutil.copytree(root, options.keep, ignore=_sockets_and_fifos, dirs_exist_ok=True)


def _run_inside(*arguments: str) -> int:
    unshare = subprocess.Popen(
        [*UNSHARE, *INIT, sys.executable, "-u", "-m", "benchmarks.chaos", *arguments],
        start_new_session=True,
        preexec_fn=partial(prctl.die_with, os.getpid()),
    )
    try:
        return unshare.wait()
    finally:
        if unshare.poll() is None:
            # Process 1 is the last of its namespace to go, so waiting for it is waiting for them all.
            processes.send(processes.children(unshare.pid) or [unshare.pid], signal.SIGKILL)
            unshare.wait()


def _remove_cgroups(root: Path) -> None:
    """Those of tasks that were still running, or whose node lost power."""
    parents = list(filter(None, map(cgroups.own_directory, ("", "memory"))))
    for identity in filter(None, (records.read(path, Identity) for path in root.glob(f"*/{IDENTITY}"))):
        for parent in parents:
            for cgroup in parent.glob(f"phalanx-{identity.agent_id}-*"):
                cgroups.remove(str(cgroup))


def _sockets_and_fifos(directory: str, names: list[str]) -> list[str]:
    return [name for name in names if not (Path(directory, name).is_file() or Path(directory, name).is_dir())]


if __name__ == "__main__":
    sys.exit(main())
