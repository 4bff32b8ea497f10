"""A scheduler and its agents, started by their ordinary commands, each on a host of its own."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.chaos import census
from benchmarks.chaos.network import Network
from phalanx.client import Client
from phalanx_agent.node import SIMULATED_BOOT
from phalanx_agent.supervisor import processes
from phalanx_tools import endpoints

SCHEDULER = "scheduler"
NODES = tuple(f"gpu{number}" for number in range(1, 7))
GPUS_PER_NODE = 6
PORT = 7000
TIMEOUT_S = 90.0
# Short enough that some faults outlast the scheduler's patience, and others do not.
SETTINGS = ("beat=250ms", "patience_min=1.5s", "patience_max=3s", "backoff_max=2s")


class Cluster:
    def __init__(self, root: Path) -> None:
        self.network = Network((SCHEDULER, *NODES))
        self._root = root
        self._address = f"{self.network.address(SCHEDULER)}:{PORT}"
        self._daemons: dict[str, subprocess.Popen[bytes]] = {}

        self.start(SCHEDULER)
        self.await_daemon(SCHEDULER)
        token = (root / SCHEDULER / "admin.token").read_text().strip()
        self.client = Client(self._address, token, insecure=True, retry_s=TIMEOUT_S)
        for node in NODES:
            self.start(node)
        if not until(lambda: len(self.client.nodes()) == len(NODES)):
            raise RuntimeError(f"not every agent joined: {self.crashes()}")

    def start(self, host: str) -> None:
        directory = self._root / host
        directory.mkdir(mode=0o700, exist_ok=True)
        if host == SCHEDULER:
            arguments = ["scheduler", f"--listen={self._address}", *(f"--set={each}" for each in SETTINGS)]
        else:
            arguments = [
                "agent",
                f"--name={host}",
                f"--scheduler={self._address}",
                f"--token-file={self._root / SCHEDULER / 'node.token'}",
                f"--location=rack=r{NODES.index(host) // 3 + 1}",
                f"--simulate={GPUS_PER_NODE}xH100",
                "--set=allow_root=true",
            ]
        phalanx = [*self.network.enter(host), sys.executable, "-P", "-m", "phalanx"]
        env = {name: value for name, value in os.environ.items() if not name.startswith("PHALANX_")}
        with (directory / "daemon.log").open("ab") as log:
            self._daemons[host] = subprocess.Popen(
                [*phalanx, *arguments, "--insecure", f"--state-dir={directory}"],
                env=env | {"PHALANX_HOME": str(self._root / "home")},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def await_daemon(self, host: str) -> None:
        daemon = self._daemons[host]

        def serves() -> bool:
            return (endpoints.read(self._root / host) or {}).get("pid") == daemon.pid

        until(lambda: serves() or daemon.poll() is not None)
        self._require_alive(host)

    def end(self, host: str, number: int) -> None:
        """The daemon alone."""
        self._require_alive(host)
        daemon = self._daemons.pop(host)
        daemon.send_signal(number)
        daemon.wait(TIMEOUT_S)

    def freeze(self, host: str) -> set[int]:
        """Until a look finds nobody new, since any of them may have been forking."""
        frozen: set[int] = set()
        while fresh := {process.pid for process in self.processes(host)} - frozen:
            processes.send(fresh, signal.SIGSTOP)
            frozen |= fresh
        return frozen

    def power_off(self, node: str) -> None:
        """The cable goes before the processes do, so that no peer sees a connection close."""
        victims = self.freeze(node)
        self.network.unplug(node)
        self.end(node, signal.SIGKILL)
        processes.send(victims, signal.SIGKILL)
        until(lambda: not self.processes(node))

    def boot(self, node: str) -> None:
        (self._root / node / SIMULATED_BOOT).write_text(os.urandom(8).hex())
        self.network.plug(node)
        self.start(node)

    def strays(self) -> list[census.Process]:
        """Whatever an idle cluster should not have.

        An agent has a fork server, and that has idle supervisors.
        """
        daemons = {daemon.pid for daemon in self._daemons.values()}
        ours = {1, os.getpid(), *daemons, *(holder.pid for holder in self.network.holders.values())}
        everyone = census.everyone()
        for server in (each for each in everyone if each.parent in daemons):
            ours |= {server.pid, *_idle_supervisors(server, everyone)}
        return [each for each in everyone if each.pid not in ours]

    def crashes(self) -> list[str]:
        return [self._obituary(host) for host, daemon in self._daemons.items() if daemon.poll() is not None]

    def _require_alive(self, host: str) -> None:
        if self._daemons[host].poll() is not None:
            raise RuntimeError(self._obituary(host))

    def _obituary(self, host: str) -> str:
        last_words = (self._root / host / "daemon.log").read_text(errors="replace")[-2000:]
        return f"{host} exited unasked, with status {self._daemons[host].returncode}:\n{last_words}"

    def processes(self, host: str) -> list[census.Process]:
        namespace, holder = self.network.namespace(host), self.network.holders[host].pid
        return [each for each in census.everyone() if each.namespace == namespace and each.pid != holder]


def _idle_supervisors(server: census.Process, everyone: list[census.Process]) -> Iterator[int]:
    """Each has a preparer, a storage worker and a launcher, and no other child."""
    for supervisor in (each for each in everyone if each.parent == server.pid):
        children = [each for each in everyone if each.parent == supervisor.pid]
        if len(children) == 3 and not any(each.job_id for each in children):
            yield from (supervisor.pid, *(each.pid for each in children))


def until(condition: Callable[[], object], timeout_s: float = TIMEOUT_S) -> bool:
    """Says whether it came true in time."""
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True
