"""Installing Slurm, and running it from a scratch folder: one slurmd a node, each with its own host name."""

import contextlib
import os
import shutil
import stat
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.peers import work
from benchmarks.support import isolation, scratch

# Each with a program that it brings. A service is named after its package.
PACKAGES = {"slurmctld": "slurmctld", "slurmd": "slurmd", "slurm-client": "sbatch", "munge": "munged"}
POLICY = Path("/usr/sbin/policy-rc.d")  # Debian asks it before it starts a service.
FORBIDDEN = 101

NAMES = [f"n{number}" for number in range(1, work.NODES + 1)]
# The sample values in Slurm's guide to high throughput would delay a lone job by 17 s.
EAGER = ("SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1",)
# These stall under a burst, so only the trials of recovery have them.
FOR_RECOVERY = (*EAGER, "SlurmdTimeout=5", "MessageTimeout=3", "KillWait=1", "RequeueExit=99")
FOR_A_LONG_QUEUE = ("SchedulerParameters=defer",)  # Or it would try to schedule at each submission.

# A node's first process. Slurm sleeps until a job's orphans have been reaped, and some hosts' init is slow.
_INIT = (
    "import os, sys; from phalanx_agent.supervisor import prctl; "
    "prctl.become_subreaper(); os.execvp(sys.argv[1], sys.argv[1:])"
)
_CONFIGURATION = """
ClusterName=bench
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={root}/munge.socket{expiry}
StateSaveLocation={root}/state
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/%n.pid
SlurmdSpoolDir={root}/%n
SlurmctldLogFile={root}/slurmctld.log
SlurmdLogFile={root}/%n.log
SlurmctldDebug=error
SlurmdDebug=error
MailProg=/bin/true
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
TopologyPlugin=topology/tree
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SlurmdParameters=config_overrides
GresTypes=gpu
MaxJobCount=100000
ReturnToService=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def install() -> str:
    """Says why it cannot be had, if it cannot. No service is started, now or at the next boot."""
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    if not (missing := [package for package, program in PACKAGES.items() if not shutil.which(program)]):
        return ""
    if not shutil.which("apt-get"):
        return f"install {', '.join(missing)} first, as there is no apt-get to do it"
    print(f"Installing {', '.join(missing)} ...", file=sys.stderr)
    env = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
    try:
        with _services_forbidden():
            work.run("apt-get", "update", env=env)
            work.run("apt-get", "install", "--yes", "--no-install-recommends", *missing, env=env)
        for service in missing:
            if Path("/etc/init.d", service).exists():
                work.run("update-rc.d", service, "disable")
    except work.TrialError as error:
        return f"it could not be installed: {error}"
    return ""


def version() -> str:
    return work.run("slurmd", "-V", env=os.environ | {"SLURM_CONF": os.devnull}).split()[-1]


@contextlib.contextmanager
def _services_forbidden() -> Iterator[None]:
    if POLICY.exists():
        if any(subprocess.run([POLICY, name, "start"]).returncode != FORBIDDEN for name in PACKAGES):
            raise work.TrialError(f"{POLICY} would let its services start, so install it yourself")
        yield
        return
    try:
        POLICY.write_text(f"#!/bin/sh\nexit {FORBIDDEN}\n")
        POLICY.chmod(0o755)
        yield
    finally:
        POLICY.unlink(missing_ok=True)


class Daemons:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.env = os.environ | {"SLURM_CONF": str(root / "slurm.conf")}
        self.children: dict[str, subprocess.Popen[bytes]] = {}

    def run(self, *command: object) -> str:
        return work.run(*command, env=self.env)

    def boot(self, node: str) -> None:
        """With `-b`, it tells the controller that its jobs are gone."""
        script = 'hostname "$0" && mount --bind hosts /etc/hosts && slurmd -D -b -N "$0"; exit'
        self.spawn(node, sys.executable, "-c", _INIT, "unshare", "--uts", "--mount", "sh", "-c", script, node)

    def spawn(self, name: str, *command: str) -> None:
        with (self.root / f"{name}.out").open("ab") as log:
            self.children[name] = subprocess.Popen(
                command, env=self.env, cwd=self.root, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def await_idle(self) -> None:
        def is_idle() -> bool:
            for name, child in self.children.items():
                if child.poll() is not None:
                    raise work.TrialError(f"{name} ended: {(self.root / f'{name}.out').read_text()[-300:]}")
            return self.run("sinfo", "--noheader", "--Node", "--format=%T").split() == ["idle"] * work.NODES

        work.wait_until(is_idle, "Slurm's nodes to be idle")


@contextlib.contextmanager
def running(settings: Sequence[str], credentials_s: int = 0) -> Iterator[Daemons]:
    with scratch.directory() as root:
        credentials_s = (
            5 if settings == FOR_RECOVERY else credentials_s
        )  # A requeued job waits for this long.
        _configure(root, settings, expiry=f",cred_expire={credentials_s}" if credentials_s else "")
        daemons = Daemons(root)
        try:
            files = (f"--{each}-file={root}/munge.{each}" for each in ("key", "pid", "seed", "log"))
            munged = (
                "munged",
                "--foreground",
                "--force",
                "--num-threads=10",
                f"--socket={root}/munge.socket",
            )
            daemons.spawn("munged", *munged, *files)
            work.wait_until((root / "munge.socket").exists, "munged")
            daemons.spawn("slurmctld", "slurmctld", "-D")
            for node in NAMES:
                daemons.boot(node)
            daemons.await_idle()
            yield daemons
        finally:
            isolation.kill()
            for child in daemons.children.values():
                child.wait()


def _configure(root: Path, settings: Sequence[str], expiry: str) -> None:
    nodes = [
        f"NodeName={name} NodeHostname={name} NodeAddr=127.0.0.1 Port={17001 + number} "
        f"CPUs={work.GPUS} Gres=gpu:{work.GPUS}"
        for number, name in enumerate(NAMES)
    ]
    if not any(each.startswith("SchedulerType=") for each in settings):
        settings = [*settings, "SchedulerType=sched/builtin"]
    lines = [*settings, *nodes, _CONFIGURATION.format(root=root, expiry=expiry)]
    (root / "slurm.conf").write_text("\n".join(lines))
    (root / "hosts").write_text(f"127.0.0.1 localhost {' '.join(NAMES)}\n")  # A failed look-up is slow.
    (root / "topology.conf").write_text(f"SwitchName=rack Nodes={','.join(NAMES)}\n")
    (root / "gres.conf").write_text(f"Name=gpu File={root}/gpu[0-{work.GPUS - 1}]\n")
    for number in range(work.GPUS):  # A GPU needs a device file. These are more names for /dev/null.
        os.mknod(root / f"gpu{number}", stat.S_IFCHR | 0o600, os.makedev(1, 3))
    (root / "munge.key").touch(mode=0o600)
    (root / "munge.key").write_bytes(os.urandom(128))
    for name in ("state", "work", *NAMES):
        (root / name).mkdir()
