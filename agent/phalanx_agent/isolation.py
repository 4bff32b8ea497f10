"""Finds out how this node can keep jobs apart, and plans that for each task. Supervisors carry out the plans.

Each means is tried once as the agent starts. So the scheduler knows of any that is missing before it places a
job, and a later failure is a fault of the node.
"""

import contextlib
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from phalanx_agent import cgroup_setup, pinning
from phalanx_agent.settings import Settings
from phalanx_agent.supervisor import cgroups, device_rules, mounts
from phalanx_agent.supervisor.plans import Confinement, Scratch
from phalanx_agent.supervisor.sandbox import scratch
from phalanx_agent.telemetry import device_files
from phalanx_agent.telemetry.hardware import Hardware
from phalanx_proto.protocol import Launch

PROCESSES_MIN = 4096
# A task's scratch space is its share of the node's CPUs, but at least an eighth, of most of the free space.
DISK_SHARE, TASK_SHARE_MIN = 0.8, 1 / 8
SCRATCH_BYTES_MIN, SCRATCH_BYTES_MAX = 16 << 20, 256 << 30  # A larger one takes too long to mount.
PROBLEMS_CHARS_MAX = 256

_SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")


class Isolation:
    def __init__(
        self,
        settings: Settings,
        hardware: Hardware,
        parents: cgroup_setup.Parents,
        directory: Path,
        agent_id: str,
    ) -> None:
        self._settings, self._hardware, self._parents = settings, hardware, parents
        self._directory, self._agent_id = directory, agent_id
        self._disk = settings.scratch_dir or str(directory)
        self._cores = pinning.cores()
        self._threads_max = min(
            int(Path("/proc/sys/kernel", name).read_text()) for name in ("pid_max", "threads-max")
        )
        self.enforces: tuple[str, ...] = ()
        self.problem = ""  # This says what the agent cannot do although it is root.
        if os.geteuid() != 0:
            return
        if not settings.isolation:
            self.problem = "its agent has isolation=false"
            return
        problems = {
            "devices": self._try_devices(),
            "pids": "" if parents.pids else "it has no cgroup with the pids controller",
            "scratch": self._try_scratch(),
        }
        if not hardware.simulated:  # Its CPUs are simulated too.
            problems["cpuset"] = "" if parents.cpuset else "it has no cgroup with the cpuset controller"
        self.enforces = tuple(name for name, problem in problems.items() if not problem)
        hardware.is_confined = "devices" in self.enforces
        if not (parents.memory and (parents.cpu or hardware.simulated)):
            problems["memory"] = "it cannot limit memory and CPUs"
        self.problem = "; ".join(filter(None, problems.values()))[:PROBLEMS_CHARS_MAX]

    def confinement(self, name: str, launch: Launch, taken_cpus: Iterable[int]) -> Confinement:
        """`name` is that of the task's cgroups."""
        parents, hardware, plan = self._parents, self._hardware, Confinement()
        if "cpuset" in self.enforces and launch.cpus:
            near = [hardware.near_cpus.get(device, frozenset()) for device in launch.devices]
            cpus = pinning.choose(launch.cpus, near, taken_cpus, self._cores)
            plan = replace(plan, cpuset_cgroup=f"{parents.cpuset}/{name}", cpus=cpus)
        if "pids" in self.enforces:
            share = max(PROCESSES_MIN, self._threads_max // 2 * launch.cpus // hardware.cpus)
            plan = replace(
                plan, pids_cgroup=f"{parents.pids}/{name}", processes=self._settings.processes or share
            )
        if "devices" in self.enforces and (closed := _numbers(self.others_files(launch))):
            plan = replace(plan, devices_cgroup=f"{parents.devices}/{name}", closed_devices=closed)
        return plan

    def others_files(self, launch: Launch) -> list[str]:
        return [
            each
            for device, files in self._hardware.files.items()
            if device not in launch.devices
            for each in files
        ]

    def scratch(self, job_id: int, launch: Launch) -> Scratch:
        if "scratch" not in self.enforces:
            return Scratch(f"{tempfile.gettempdir()}/phalanx-tmp-{self._agent_id}-{job_id}")
        share = max(TASK_SHARE_MIN, launch.cpus / self._hardware.cpus)
        size_bytes = min(int(share * DISK_SHARE * shutil.disk_usage(self._disk).free), SCRATCH_BYTES_MAX)
        unit = 1 << max(
            size_bytes.bit_length() - 2, 0
        )  # Each size needs a template, so there are only a few.
        size_bytes = max(self._settings.scratch_size_bytes or size_bytes // unit * unit, SCRATCH_BYTES_MIN)
        return self._scratch(
            job_id, size_bytes, () if self._uses_shared_memory(launch) else (scratch.SHARED_MEMORY,)
        )

    def _scratch(self, job_id: int, size_bytes: int, covers: tuple[str, ...]) -> Scratch:
        return Scratch(
            f"{scratch.ROOT}/{job_id}", size_bytes, self._disk, str(self._directory / "scratch"), covers
        )

    def _uses_shared_memory(self, launch: Launch) -> bool:
        """A job keeps the host's /dev/shm if it names something there, which it would otherwise lose."""
        places = [launch.workdir, launch.checkpoint_dir, launch.output_dir, str(self._directory)]
        words = [
            *places,
            *launch.command,
            *(launch.env.get(name, "") for name in (*_SEARCH_PATHS, *launch.given_env)),
        ]
        words += (launch.container.image, *launch.container.mounts) if launch.container else ()
        words += launch.batch.options.values() if launch.batch else ()
        text = "/\0".join(words) + "/"
        # Nobody keeps results in shared memory, so there it matters only what has been staged.
        staged = filter(os.path.lexists, re.findall(rf"{scratch.SHARED_MEMORY}/[\w.@+-]+", text))
        return any(staged) or any(Path(each).is_relative_to(scratch.SHARED_MEMORY) for each in places)

    def _try_devices(self) -> str:
        hardware, parent = self._hardware, self._parents.devices
        try:
            if hardware.simulated and hardware.ids:
                device_files.make_stand_ins(hardware)
            if unknown := [each for each in hardware.ids if not _numbers(hardware.files.get(each, ()))]:
                return f"the file of device {unknown[0]} is not known, so list it in sources.devices.files"
            if hardware.files and not parent:
                return "it has no cgroup for rules on devices"
            if hardware.files:
                self._try_rules(f"{parent}/phalanx-{self._agent_id}-trial")
        except OSError as error:
            return f"it cannot set rules on devices: {error.strerror}"
        return ""

    def _try_rules(self, cgroup: str) -> None:
        os.makedirs(cgroup, exist_ok=True)
        try:
            device_rules.close(
                cgroup, _numbers(each for files in self._hardware.files.values() for each in files)
            )
        finally:
            cgroups.remove(cgroup)

    def _try_scratch(self) -> str:
        def mount() -> None:
            mounts.unshare()
            scratch.mount(self._scratch(0, SCRATCH_BYTES_MIN, (scratch.SHARED_MEMORY,)), None, 0)

        try:
            with ThreadPoolExecutor(1) as thread:  # The namespace is the thread's alone, and ends with it.
                thread.submit(mount).result()
        except OSError as error:
            return f"it cannot mount scratch space from {self._disk[-60:]}: {error.strerror}"
        return ""


def _numbers(files: Iterable[str]) -> tuple[tuple[int, int], ...]:
    found = []
    for each in files:
        with contextlib.suppress(OSError):  # A device that is lost cannot be opened anyway.
            if stat.S_ISCHR((status := os.stat(each)).st_mode):
                found.append((os.major(status.st_rdev), os.minor(status.st_rdev)))
    return tuple(found)
