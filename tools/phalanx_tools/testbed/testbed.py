"""Manages the testbed's processes: it starts those that are missing, makes them fail, and ends them.

A "part" is the scheduler or one node, and each has a directory of its own.

Every process of a node carries that node's directory in its environment. That, and not a name, is how we
know which processes are ours, so two testbeds never touch each other.
"""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import msgspec
import psutil

from phalanx.client import Client
from phalanx_agent.node import SIMULATED_BOOT
from phalanx_agent.supervisor import cgroups, cleanup, processes, records
from phalanx_agent.telemetry.simulated import faults
from phalanx_common.credentials import (
    Credentials,
    client_file,
    read_credentials,
    read_json,
    write_credentials,
    write_json,
)
from phalanx_common.errors import InputError, PhalanxError, UnavailableError
from phalanx_tools import endpoints
from phalanx_tools.testbed.layout import SCHEDULER, SWITCH, Layout, Server

MARKER = "PHALANX_TESTBED_PART"
# Nodes of a pool that grows have their own lock, as the scheduler may ask for them while `up` holds the
# first.
LOCK, POOL_LOCK = "lock", "pool.lock"
START_S = 60.0
POLL_S = 0.05
WHOLE_NODE_FAULTS = ("power-off", "kill", "freeze", "thaw", "clear")


class Testbed:
    __test__ = False  # This stops pytest from collecting the class by its name.

    def __init__(self, home_directory: Path) -> None:
        self.home = home_directory
        self.directory = home_directory.resolve() / "testbed"
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def layout(self) -> Layout | None:
        values = read_json(self.directory / "layout.json")
        try:
            return msgspec.convert(values.get("layout"), Layout) if values else None
        except msgspec.ValidationError:
            raise InputError(f"{self.directory} is damaged; run `phalanx down --erase`") from None

    def up(self, wanted: Layout | None = None) -> dict[str, Any]:
        """Start whatever is missing, and wait until it serves."""
        if read_credentials(self.home) and not self._owns_credentials():
            raise InputError(
                f"{client_file(self.home)} is for a real cluster, and a testbed would replace it; "
                "set PHALANX_HOME to another directory"
            )
        with self._locked():
            layout = self._choose_layout(wanted)
            if not self.pid(SCHEDULER):
                self._start_scheduler(layout)
            elif not read_credentials(self.home):
                write_credentials(self.home, self._credentials())
            missing = self._start_missing(layout, layout.names(on_call=False))
            self._await_nodes(layout, missing)
        endpoint = self._endpoint()
        return {
            "address": endpoint["address"],
            "metrics_url": endpoint["metrics_url"],
            "scheduler_pid": self.pid(SCHEDULER),
            "nodes": [{"name": node, "pid": self.pid(node)} for node in layout.servers()],
        }

    def down(self, *, erase: bool = False) -> bool:
        """Ends the testbed, and returns whether anything was running."""
        if not self.directory.exists():
            return False
        with self._locked():
            # The jobs are cancelled, or the next `up` would take them for victims of a fault and restart
            # them.
            if not erase and (scheduler := self.pid(SCHEDULER)):
                processes.send([scheduler], signal.SIGCONT)
                with contextlib.suppress(PhalanxError, OSError, KeyError), self.client(retry_s=0) as client:
                    for job in client.jobs():
                        client.cancel(job.id)
            was_running = self._kill(self.directory)
            if self._owns_credentials():
                client_file(self.home).unlink()
            if erase:
                shutil.rmtree(self.directory)
        return was_running

    def grow(self, nodes: list[str]) -> None:
        """Starts nodes of a pool that grows, as a cloud would. Like `release`, it is safe to repeat."""
        layout = self._layout_on_call(nodes)
        with self._locked(POOL_LOCK):
            missing = self._start_missing(layout, nodes)
        for _ in self._until_started(missing):
            if all(map(self._has_announced, missing)):
                return

    def release(self, nodes: list[str]) -> None:
        self._layout_on_call(nodes)
        with self._locked(POOL_LOCK):
            for node in nodes:
                if (part := self.directory / node).exists():
                    (part / "powered-off").touch()  # The node will come back with a new boot id.
                    self._kill(part)

    def _layout_on_call(self, nodes: list[str]) -> Layout:
        layout = self.layout()
        if layout is None or not self.pid(SCHEDULER):
            raise InputError(f"this command is for a testbed's scheduler, and none is running in {self.home}")
        if unknown := set(nodes) - set(layout.names(on_call=True)):
            raise InputError(
                f"{min(unknown)[:80]!r} is in no pool of the testbed that grows; "
                "if its cluster file has changed, run `phalanx down` and `phalanx up`"
            )
        return layout

    def fault(self, node: str, kind: str, device: int | None = None) -> str | None:
        """Injects or clears a fault, and returns a description of any harm that was done."""
        layout = self.layout()
        if layout is None:
            raise InputError(
                f"faults are for simulated nodes, and {self.home} has no testbed; run `phalanx up`"
            )
        if node == SWITCH:
            return self._fault_switch(layout, kind)
        kind = kind.lower().replace("_", "-")
        if (server := layout.servers().get(node)) is None:
            raise InputError(f"the testbed has no node {node[:80]!r}; `phalanx nodes` lists them")
        if kind not in WHOLE_NODE_FAULTS and not faults.is_kind(kind):
            kinds = ", ".join([*WHOLE_NODE_FAULTS, *faults.KINDS])
            raise InputError(f"there is no fault {kind[:80]!r}; choose from {kinds}")
        if not self.is_running():
            raise InputError(f"the testbed in {self.home} is down; run `phalanx up`")
        part = self.directory / node
        if server.on_call and not self.pid(node):
            if kind != "clear":
                raise InputError(f"{node} is off until a job wants its pool; `phalanx pools` shows it")
            if part.exists():
                faults.clear(part)
            return None
        if kind not in WHOLE_NODE_FAULTS:
            return self._inject(server, kind, device)
        if kind == "power-off":
            # To kill its processes now would reset their connections, so they die at its boot.
            (part / "powered-off").touch()
            self._freeze(part)
        elif kind == "kill":
            # The agent is stopped rather than killed, because its death would close its connections.
            (part / "powered-off").touch()
            self._kill(part, except_pid=self.pid(node))
        elif kind == "freeze":
            self._freeze(part)
        else:
            repaired = kind == "clear" and faults.clear(part)
            self._wake(layout, node, may_boot=kind == "clear")
            if repaired and self.pid(SCHEDULER):
                with self.client() as client:
                    client.retest(node)
            return None
        return f"{node} has gone silent"

    def _fault_switch(self, layout: Layout, kind: str) -> str:
        from phalanx_scheduler.server.optics import simulated

        if not layout.has_simulated_switch():
            raise InputError("the testbed has no simulated optical switch; a --cluster-file can give it one")
        if not self.is_running():
            raise InputError(f"the testbed in {self.home} is down; run `phalanx up`")
        fault, colon, port = kind.partition(":")
        done = simulated.inject(self.directory / SCHEDULER, fault.lower().replace("_", "-") + colon + port)
        return f"{done[:1].lower()}{done[1:].removesuffix('.')} (simulated)"

    def _inject(self, server: Server, kind: str, device: int | None) -> str:
        node = server.name
        if kind != "disk-full" and (device or 0) >= server.gpus:
            has = f"devices 0 to {server.gpus - 1}" if server.gpus else "no device"
            raise InputError(f"{node} has {has}; `phalanx node {node}` shows it")
        if device is None and self.pid(SCHEDULER):
            with contextlib.suppress(PhalanxError), self.client(retry_s=0) as client:
                device = next((n for n, each in enumerate(client.node(node).devices) if each.job_id), 0)
        faults.inject(self.directory / node, kind, device or 0)
        where = node if kind == "disk-full" else f"{node}, simulated device {device or 0}"
        return f"{where}: {faults.KINDS.get(kind) or faults.KINDS['xid:N']}"

    def _wake(self, layout: Layout, node: str, *, may_boot: bool) -> None:
        if not self._powered_off(node):
            processes.send(self._processes(self.directory / node), signal.SIGCONT)
        elif not may_boot:
            raise InputError(f"{node} is powered off; `phalanx fault {node} clear` boots it")
        else:
            with self._locked(POOL_LOCK if layout.servers()[node].on_call else LOCK):
                self._start_agent(layout, node)
                if self.pid(SCHEDULER):
                    self._await_nodes(layout, [node])

    def client(self, **options: Any) -> Client:
        credentials = self._credentials()
        return Client(credentials.address, credentials.token, **options)

    def pid(self, part: str) -> int | None:
        """Return the pid of the scheduler or of a node's agent, if it is alive."""
        record = read_json(self.directory / part / "pid.json")
        if part in self._children:
            self._children[part].poll()
        with contextlib.suppress(psutil.Error):
            if record and psutil.Process(record["pid"]).environ().get(MARKER) == str(self.directory / part):
                return int(record["pid"])
        return None

    def is_running(self) -> bool:
        return bool(self._processes(self.directory))

    def wait_until_down(self) -> None:
        while self.is_running():
            time.sleep(1)

    def log_path(self, part: str) -> Path:
        return self.directory / part / "daemon.log"

    def _choose_layout(self, wanted: Layout | None) -> Layout:
        stored = self.layout()
        wanted = (wanted or stored or Layout()).refreshed()
        if wanted == stored:
            return wanted
        if stored and self.is_running():
            file_changed = replace(wanted, listed=stored.listed) == stored
            remedy = f"undo the change to {stored.cluster_file}" if file_changed else "drop the flags"
            settings = {*stored.scheduler_settings, *stored.agent_settings}
            differing = settings ^ {*wanted.scheduler_settings, *wanted.agent_settings}
            detail = "".join(
                f", {'with' if each in settings else 'without'} {each}" for each in sorted(differing)
            )
            raise InputError(
                f"a different testbed is running in {self.home}: {stored.describe()}{detail}; "
                f"{remedy}, or run `phalanx down` first"
            )
        if stored and stored.servers().keys() - wanted.servers():  # Its scheduler would miss them for ever.
            for part in (SCHEDULER, *stored.servers()):
                shutil.rmtree(self.directory / part, ignore_errors=True)
            client_file(self.home).unlink(missing_ok=True)
        write_json(self.directory / "layout.json", {"layout": asdict(wanted)})
        return wanted

    def _start_scheduler(self, layout: Layout) -> None:
        flags = [f"--settings={layout.settings_file}"] if layout.settings_file else []
        flags += [f"--set={each}" for each in layout.scheduler_settings]
        if layout.cluster_file:
            flags.append(f"--set=cluster_file={layout.cluster_file}")
        self._spawn(SCHEDULER, "scheduler", *flags)
        for _ in self._until_started([SCHEDULER]):
            if self._has_announced(SCHEDULER):
                return

    def _start_missing(self, layout: Layout, nodes: list[str]) -> list[str]:
        missing = [node for node in nodes if self._powered_off(node) or not self.pid(node)]
        for node in missing:
            self._start_agent(layout, node)
        return missing

    def _start_agent(self, layout: Layout, node: str) -> None:
        part, server = self.directory / node, layout.servers()[node]
        if self._powered_off(node):
            self._kill(part)
            (part / SIMULATED_BOOT).write_text(os.urandom(8).hex())
            (part / "powered-off").unlink()
        self._spawn(
            node,
            "agent",
            f"--name={node}",
            f"--scheduler={self._endpoint()['address']}",
            f"--token-file={self.directory / SCHEDULER / 'node.token'}",
            f"--location={server.location}",
            f"--simulate={server.gpus}x{server.model}",
            f"--pose-as={server.accelerator}",
            "--set=allow_root=true",  # The token that `up` makes names its caller, who may be root.
            *(f"--set={setting}" for setting in layout.agent_settings),
        )

    def _await_nodes(self, layout: Layout, started: list[str]) -> None:
        with self.client() as client:
            for _ in self._until_started(started):
                serving = {node.name for node in client.nodes() if node.state in ("ready", "held")}
                # After a scheduler's restart, the agents that were there all along must reconnect too.
                awaited = {node for node in layout.names(on_call=False) if self._is_awake(node)}
                if all(map(self._has_announced, started)) and serving >= awaited:
                    return

    def _has_announced(self, part: str) -> bool:
        return (endpoints.read(self.directory / part) or {}).get("pid") == self._children[part].pid

    def _is_awake(self, node: str) -> bool:
        with contextlib.suppress(psutil.Error):
            return bool(pid := self.pid(node)) and psutil.Process(pid).status() != psutil.STATUS_STOPPED
        return False

    def _until_started(self, parts: list[str]) -> Iterator[None]:
        deadline = time.monotonic() + START_S + len(parts)
        while time.monotonic() < deadline:
            for part in parts:
                if self._children[part].poll() is not None:
                    last_line = self.log_path(part).read_text(errors="replace").strip().rpartition("\n")[2]
                    raise PhalanxError(f"{part} did not start: {last_line.removeprefix('phalanx: ')}")
            yield
            time.sleep(POLL_S)
        raise UnavailableError(f"the testbed did not come up in time; see the logs under {self.directory}")

    def _spawn(self, part: str, *arguments: str) -> None:
        directory = self.directory / part
        directory.mkdir(mode=0o700, exist_ok=True)
        env = {name: value for name, value in os.environ.items() if not name.startswith("PHALANX_")}
        with self.log_path(part).open("ab") as log:
            self._children[part] = subprocess.Popen(
                [sys.executable, "-P", "-m", "phalanx", *arguments, f"--state-dir={directory}"],
                env=env | {MARKER: str(directory), "PHALANX_HOME": str(self.directory.parent)},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        write_json(directory / "pid.json", {"pid": self._children[part].pid})

    def _processes(self, under: Path) -> list[int]:
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                env = process.environ()
                if Path(env.get(MARKER) or env.get("PHALANX_REPORTS") or "").is_relative_to(under):
                    found.append(process.pid)
        return [pid for pid in dict.fromkeys(processes.with_descendants(found)) if pid != os.getpid()]

    def _freeze(self, under: Path) -> set[int]:
        """Stops processes until a scan finds no new one, since any of them may have been forking."""
        frozen: set[int] = set()
        while fresh := [pid for pid in self._processes(under) if pid not in frozen]:
            processes.send(fresh, signal.SIGSTOP)
            frozen.update(fresh)
        return frozen

    def _kill(self, under: Path, except_pid: int | None = None) -> bool:
        """Kills the processes under a directory.

        All are frozen first, so that none reports another's death.
        """
        victims = [pid for pid in self._freeze(under) if pid != except_pid]
        processes.send(victims, signal.SIGKILL)
        deadline = time.monotonic() + START_S
        while any(map(processes.is_alive, victims)) and time.monotonic() < deadline:
            time.sleep(0.005)
        for child in self._children.values():
            child.poll()
        tasks = [records.read(path, records.Task) for path in under.glob(f"**/tasks/*/{records.TASK}")]
        companions = (records.read(path, records.Companion) for path in under.glob("**/jobs/*/*.json"))
        for task in filter(None, [*tasks, *(each.task for each in companions if each)]):
            cgroups.kill(task.cgroup)
            # A process counts as dead while its other threads are still leaving its cgroups.
            while any(map(cgroups.members, task.cgroups)) and time.monotonic() < deadline:
                time.sleep(0.005)
            cleanup.remove(task)
        return bool(victims)

    def _powered_off(self, node: str) -> bool:
        return (self.directory / node / "powered-off").exists()

    def _endpoint(self) -> dict[str, Any]:
        return endpoints.read(self.directory / SCHEDULER) or {}

    def _credentials(self) -> Credentials:
        token = (self.directory / SCHEDULER / "admin.token").read_text().strip()
        return Credentials(self._endpoint()["address"], token)

    def _owns_credentials(self) -> bool:
        credentials, token = read_credentials(self.home), self.directory / SCHEDULER / "admin.token"
        return credentials is not None and token.exists() and token.read_text().strip() == credentials.token

    @contextlib.contextmanager
    def _locked(self, name: str = LOCK) -> Iterator[None]:
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (self.directory / name).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
