"""Limits under version 2, against a stand-in for the kernel, since a host offers only one version."""

import errno
import os
from types import SimpleNamespace

import pytest

from phalanx_agent import cgroup_setup
from phalanx_agent.supervisor import cgroups, launcher, limits
from phalanx_agent.supervisor.mounts import Overlay
from phalanx_agent.supervisor.plans import Confinement
from phalanx_agent.supervisor.ranks import HostRuntime
from phalanx_agent.supervisor.runtime import Allocation, JobStep

STRANGER = 1


class Kernel:
    """It has one rule: a cgroup holds processes or hands down controllers, and never both."""

    def __init__(self, root):
        self.root, self.own = root, None

    def make(self, path, *pids):
        (cgroup := self.root / path).mkdir(parents=True)
        (cgroup / "cgroup.type").write_text("domain")
        (cgroup / "cgroup.controllers").write_text("cpuset cpu io memory pids")
        (cgroup / "cgroup.procs").write_text(" ".join(map(str, pids)))
        self.own = cgroup if os.getpid() in pids else self.own
        return cgroup

    def write(self, cgroup, name, value):
        if cgroups.read(cgroup, "cgroup.subtree_control" if name == "cgroup.procs" else "cgroup.procs"):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        if name == "cgroup.procs":
            for path in self.root.rglob(name):
                path.write_text(" ".join(pid for pid in path.read_text().split() if pid != str(value)))
            self.own = cgroup if value == os.getpid() else self.own
        with (cgroup / name).open("a") as file:
            file.write(f" {value}".replace("+", ""))


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    kernel = Kernel(tmp_path)
    monkeypatch.setattr(cgroups, "write", kernel.write)
    monkeypatch.setattr(cgroups, "own_directory", lambda controller="": None if controller else kernel.own)
    monkeypatch.setattr(cgroups, "directory", lambda path: tmp_path / path.lstrip("/"))
    return kernel


def test_an_agent_alone_in_its_cgroup_steps_into_a_leaf_and_the_next_finds_the_same_parent(kernel):
    container = kernel.make("container", os.getpid())

    assert cgroup_setup.find("") == cgroup_setup.Parents(*[container] * 6)
    assert kernel.own == container / cgroup_setup.LEAF
    assert cgroup_setup.find("") == cgroup_setup.Parents(*[container] * 6)


def test_supervisors_from_before_the_subgroup_are_moved_into_it(kernel):
    service = kernel.make("agent.service", STRANGER)
    leaf = kernel.make(f"agent.service/{cgroup_setup.LEAF}", os.getpid())

    assert cgroup_setup.find("") == cgroup_setup.Parents(*[service] * 6)
    assert STRANGER in cgroups.members(leaf)


@pytest.mark.parametrize(
    ("name", "others", "remedy"),
    [("agent.service", [], "DelegateSubgroup=phalanx-agent"), ("session.scope", [STRANGER], "as a service")],
)
def test_a_cgroup_that_others_must_enter_is_left_as_it_is(kernel, name, others, remedy):
    own = kernel.make(name, os.getpid(), *others)

    found = cgroup_setup.find("")

    assert (found.tree, found.memory, found.cpu, kernel.own) == (own, None, None, own)
    assert remedy in found.problem


def test_a_named_parent_leaves_the_service_free_to_restart(kernel):
    service, tasks = kernel.make("a.slice/agent.service", os.getpid()), kernel.make("a.slice/tasks", STRANGER)

    assert cgroup_setup.find("/a.slice/tasks") == cgroup_setup.Parents(
        *[tasks] * 6, tasks / cgroup_setup.LEAF
    )
    assert not cgroups.read(service, "cgroup.subtree_control")


def test_limits_are_set_and_a_kill_is_told_from_one_for_the_whole_node(tmp_path):
    cgroup, names = str(tmp_path), ("memory.max", "memory.swap.max", "cpu.max")
    task = SimpleNamespace(
        node="n1", confinement=Confinement(), cgroups=[cgroup], memory_cgroup=cgroup, cpu_cgroup=cgroup
    )
    launch = SimpleNamespace(cpus=12, memory_bytes=64 << 30)
    for name in names:
        (tmp_path / name).write_text("max")

    def verdict(oom, oom_kill):
        (tmp_path / "memory.events").write_text(f"low 0\nmax 9\noom {oom}\noom_kill {oom_kill}\n")
        return limits.out_of_memory(task, launch)

    assert limits.impose(task, launch) == ""
    assert [(tmp_path / name).read_text() for name in names] == [str(64 << 30), "0", "1200000 100000"]
    (tmp_path / "memory.peak").write_text(str(3 << 29))
    assert verdict(0, 0) == ""
    assert "needed more than their 64 GiB" in verdict(1, 1)
    assert "n1 itself ran out of memory, when it had used at most 1.5 GiB of its 64 GiB" in verdict(0, 1)


def test_a_limit_that_cannot_be_set_or_joined_is_a_reason_to_refuse_the_launch(tmp_path):
    cgroup = str(tmp_path / "no/such")
    limited = SimpleNamespace(
        node="n1", confinement=Confinement(), cgroups=[cgroup], memory_cgroup="", cpu_cgroup=cgroup
    )
    assert "could not limit the job's CPUs" in limits.impose(limited, SimpleNamespace(cpus=1, memory_bytes=1))
    assert "could not put the job under its limits" in launcher.join_cgroups(
        Allocation("n1", None, {}, (cgroup,), (cgroup,))
    )
    assert launcher.join_cgroups(Allocation("n1", None, {}, (cgroup,), ())) == ""


def test_a_rank_whose_sandbox_has_gone_is_refused_and_its_code_is_not_blamed():
    runtime = HostRuntime()
    allocation = Allocation("n1", None, {}, (), (), "/proc/0/fd/3", (Overlay(b"copy", b"train.py"),))

    rank = runtime.start(allocation, JobStep(("true",), "/", 0o022), {})

    status = os.waitstatus_to_exitcode(os.waitpid(rank.pid, 0)[1])
    with open(rank.launch) as verdict, open(rank.output):
        assert status == launcher.EXIT_NOT_LIMITED and "lost the job's sandbox" in verdict.read()
    runtime._launcher.close()
    os.waitpid(runtime.pid, 0)
