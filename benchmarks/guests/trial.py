"""Installs Phalanx as docs/install.md says, and then makes each check. A check that fails raises an error."""

import functools
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.guests import counter, disk, hosts
from benchmarks.guests.hosts import Guest, until
from phalanx import Client, Job

STALL_S = 100.0
# Emulation is some twenty times slower than the machine, so the timers are longer.
SCHEDULER_FLAGS = (
    "--set beat=4s --set patience_min=40s --set patience_max=40s --set probe=20s --set cleanup=60s"
)
AGENT_FLAGS = "--settings /etc/phalanx/agent.yaml"
AGENT_SETTINGS = """
fence_poll: 3s
telemetry: 10s
sources:
  devices: {accelerator: H100, count: 2, variable: CUDA_VISIBLE_DEVICES, files: [/dev/gpu0, /dev/gpu1]}
"""
LOOK_AROUND = """
for each in /dev/gpu?; do (: <$each) 2>&- && echo opens $each; done
echo numbered $CUDA_VISIBLE_DEVICES
echo cpus $(grep Cpus_allowed_list /proc/self/status | cut -f2)
echo cgroup $(cut -d: -f3 /proc/self/cgroup)
echo processes $(cat /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/pids.max)
touch $TMPDIR/$USER /dev/shm/$USER
echo sees $(find $TMPDIR /dev/shm -maxdepth 1 -name ada -o -name bo | wc -l)
exec sleep 3600
"""
READ_AND_WRITE = """
import os, pathlib, time
print("waiting")
while "go" not in os.listdir():
    time.sleep(1)
for name in ("settings.yaml", "other.yaml", "result.yaml", "made.sh"):
    print(pathlib.Path(name).read_text())
for name in ("result.yaml", "made.sh"):
    pathlib.Path(name).write_text("written")
print("done")
"""


class Trial:
    def __init__(self, folder: Path) -> None:
        hosts.make_switch()
        self._folder, self._head = folder, Guest("head", folder)
        self._nodes = {name: Guest(name, folder) for name in ("n1", "n2")}

    def install(self) -> str:
        head = self._head
        head.run("systemctl enable --now nfs-server; mount --bind /srv/shared /shared")
        head.run(f"echo 'PHALANX_FLAGS={SCHEDULER_FLAGS}' > /etc/phalanx/scheduler.env")
        invitation = max(head.run(disk.step(2)).split(), key=len)

        def join(node: Guest) -> None:
            node.run("echo 'head:/srv/shared /shared nfs defaults 0 0' >> /etc/fstab; mount /shared")
            node.run(f"echo '{AGENT_SETTINGS}' > /etc/phalanx/agent.yaml")
            commands = disk.step(3).replace("the-invitation", invitation)
            node.run(commands.replace("expected_gpus=8", f"expected_gpus=2 {AGENT_FLAGS}") + "sync")

        with ThreadPoolExecutor() as threads:
            list(threads.map(join, self._nodes.values()))
        head.run(disk.step(4).replace("the-key", max(head.run("phalanx invite --login").split(), key=len)))

        # The checks are watched from outside, where a question does not take ten seconds.
        (self._folder / "client.json").write_text(head.run("cat ~/.phalanx/client.json"))
        os.environ["PHALANX_HOME"] = str(self._folder)
        self._client = Client(retry_s=hosts.TIMEOUT_S)
        self._await_ready(*self._nodes)
        findings = head.run(disk.step(5))
        print(findings)
        assert head.run("phalanx run -- id -un", "ada").endswith("ada")
        assert "Permission denied" in self._nodes["n1"].run("ls /shared/ada || true")
        return "a user with no token ran a job over TLS, in a folder of NFS that root cannot read"

    def confine(self) -> str:
        script = f"cat > look.sh <<'EOF'{LOOK_AROUND}EOF\n"
        flags = "--nodelist n1 --gpus 1 --memory-per-node 300M"
        jobs = [self._submit(f"{flags} -- sh look.sh", account, script) for account in ("ada", "bo")]
        first, second = (
            dict(line.split() for line in until(lambda job=job: self._said(job, "sees")).splitlines())
            for job in jobs
        )
        assert {first["opens"], second["opens"]} == {"/dev/gpu0", "/dev/gpu1"} and first["cpus"] != second[
            "cpus"
        ]
        for facts, job in zip((first, second), jobs, strict=True):
            assert self._said(job, "opens").count("opens") == 1
            assert (facts["numbered"], facts["sees"]) == ("0", "2") and facts["processes"].isdecimal()
            assert facts["cgroup"].startswith("/system.slice/phalanx-tasks.service/phalanx-")
        self._nodes["n1"].run("systemctl daemon-reload")
        assert "not permitted" in self._head.run(
            f"phalanx exec {jobs[0].id} -- cat {second['opens']} || true", "ada"
        )
        for job in jobs:
            self._client.cancel(job.id)
        greedy = self._client.wait(self._submit("--memory-per-node 40M -- tail /dev/zero", "bo").id)
        assert greedy.attempts[0].cause == "out-of-memory", greedy
        return "two users had their own device, CPU and files, even after a reload; a job ran out of memory"

    def keep_code(self) -> str:
        files = f"mkdir code; cd code; cat > job.py <<'EOF'{READ_AND_WRITE}EOF\n"
        files += "echo submitted | tee settings.yaml other.yaml result.yaml > made.sh\n"
        flags = "-- /opt/phalanx/bin/python job.py"
        first = self._submit(f"--nodelist n1 {flags}", "ada", files)
        second = self._submit(f"--nodelist n2 --after-ok {first.id} {flags}", "ada", "cd code; ")
        until(lambda: self._said(first, "waiting"))
        self._head.run("cd code; sed -i s/submitted/edited/ settings.yaml", "ada")
        self._nodes["n1"].run("cd code; sed -i s/submitted/edited/ other.yaml; touch go", "ada")
        said = [until(lambda job=job: self._said(job, "done")).split()[1:-1] for job in (first, second)]
        assert said == [["submitted"] * 4, ["submitted"] * 2 + ["written"] * 2], said
        return "edits on two hosts reached neither a running job nor the next, which saw its outputs"

    def restart_and_upgrade(self) -> str:
        script = f"cp /dev/stdin counter.py <<'EOF'\n{Path(counter.__file__).read_text()}EOF\n"
        self._job = self._submit("--gpus 1 -- /opt/phalanx/bin/python counter.py", "ada", script)
        node = self._await_steps()
        node.run("systemctl restart phalanx-agent")
        self._await_steps()
        node.run(
            "/opt/phalanx/bin/pip install --quiet --no-deps /root/next/*.whl; systemctl restart "
            "phalanx-agent; sync"
        )
        until(lambda: self._client.node(node.name).agent.version == disk.NEXT_VERSION)
        self._head.run(f"phalanx run --nodelist {node.name} --gpus 1 -- true", "bo")
        self._await_steps()
        assert len(self._job.attempts) == 1, self._job
        return "the job went on in its first attempt, and another started beside it"

    def stall_storage(self) -> str:
        with hosts.storage_stalled():
            began_s = time.monotonic()
            while time.monotonic() < began_s + STALL_S:
                assert [each.state for each in self._client.nodes()] == ["ready", "ready"]
                time.sleep(2)
        self._await_steps()
        assert len(self._job.attempts) == 1, self._job
        return f"after {STALL_S:g} s with no NFS, no node had been lost, and the job went on"

    def pause(self) -> str:
        node, number = self._await_steps(), len(self._job.attempts)
        with node.paused():
            resumed = self._await_next_attempt()
        self._await_ready(node.name)
        last = max(map(int, re.findall(r"committed (\d+)", self._said(self._job, "committed", number))))
        assert last <= resumed, (
            f"the old attempt committed step {last}, and the new one began after {resumed}"
        )
        return f"the job resumed from step {resumed}, and the old attempt committed nothing once it woke"

    def kill(self) -> str:
        node = self._await_steps()
        saved = self._job.checkpoint_step
        node.kill()
        resumed = self._await_next_attempt()
        assert resumed >= saved
        node.boot()
        self._await_ready(node.name)
        return f"the job resumed from step {resumed} on NFS, and the node came back"

    def reboot(self) -> str:
        node = self._await_steps()
        node.run("systemd-run --on-active=1 systemctl reboot")
        resumed = self._await_next_attempt()
        self._await_ready(node.name)
        self._head.run("touch enough", "ada")
        job = self._client.wait(self._job.id)
        assert job.state == "succeeded", job
        *_, step, digest = self._said(job, "committed", len(job.attempts)).split()
        assert digest == functools.reduce(counter.advance, range(1, int(step) + 1), "")
        causes = ", ".join(str(each.cause) for each in job.attempts)
        return (
            f"the job resumed from step {resumed}, and ended with the right digest of {step} steps ({causes})"
        )

    def _submit(self, arguments: str, account: str, before: str = "") -> Job:
        said = self._head.run(f"{before}phalanx submit {arguments} 2>/dev/null", account)
        return self._client.status(int(said))

    def _said(self, job: Job, word: str, attempt: int = 1) -> str:
        """Return an attempt's output, once it has this word."""
        if (now := self._client.status(job.id)).state in ("failed", "paused"):
            raise RuntimeError(now)
        lines = self._client.logs(job.id, attempt=attempt) if len(now.attempts) >= attempt else ()
        text = "".join(line.text for line in lines if line.rank is not None)
        return text if word in text else ""

    def _await_steps(self) -> Guest:
        """Wait until the counter has saved twice more, and return its node."""
        wanted = (self._client.status(self._job.id).checkpoint_step or 0) + 2

        def has_saved() -> bool:
            self._job = self._client.status(self._job.id)
            assert not self._job.ended, self._job
            return (self._job.checkpoint_step or 0) >= wanted

        until(has_saved)
        return self._nodes[self._job.attempts[-1].nodes[0]]

    def _await_next_attempt(self) -> int:
        """Return the step from which it resumed."""
        said = until(lambda: self._said(self._job, "committed", len(self._job.attempts) + 1))
        self._await_steps()
        return int(re.findall(r"resumed (\d+)", said)[0])

    def _await_ready(self, *names: str) -> None:
        until(lambda: {each.name for each in self._client.nodes() if each.state == "ready"} >= set(names))


CHECKS = (
    Trial.install,
    Trial.confine,
    Trial.keep_code,
    Trial.restart_and_upgrade,
    Trial.stall_storage,
    Trial.pause,
    Trial.kill,
    Trial.reboot,
)
