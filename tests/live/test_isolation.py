"""An agent that is root keeps jobs apart, with the real kernel, and runs the site's prolog and epilog."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from phalanx_agent.supervisor import cgroups, device_rules
from tests.support.live import until
from tests.support.needs import need
from tests.support.site import open_site

# No driver is behind a stand-in, so to be told that there is none is to have been let in.
OPENABLE = "cat /dev/phalanx/gpu[0-7] 2>&1 | grep 'No such device' | grep -o '/dev/phalanx/gpu.'; true"
WAIT = "echo ready; exec sleep 600"


@pytest.fixture(scope="module")
def site():
    with open_site("--set=scratch_size=32M", "--set=processes=40") as made:
        yield made


def hold(site, script, account="nobody", **keys):
    job = site.start(account, f"{script}; {WAIT}", **keys)
    return job, until(lambda: site.output(job).endswith("ready\n") and site.output(job)).split()[:-1]


def test_a_job_can_open_only_its_own_devices_and_numbers_them_from_zero(site):
    script = f"echo $CUDA_VISIBLE_DEVICES; {OPENABLE}"
    held = [hold(site, script, account, node="gpu01", gpus=2) for account in ("nobody", "root")]

    devices = json.loads(site.cli("node", "gpu01", "--json").stdout)["devices"]
    for job, (numbers, *opened) in held:
        assert (numbers, opened) == ("0,1", [each["file"] for each in devices if each["job_id"] == job.id])
        assert site.cli("exec", job.id, "--", "sh", "-c", OPENABLE).stdout.split() == opened
        assert len(opened) == 2
    assert site.run("nobody", f"cat /dev/null; {OPENABLE}", node="gpu01") == ""
    for job, _ in held:
        site.cancel(job)


def test_version_2_closes_the_same_devices(site):
    need(parent := cgroups.own_directory(), "there is no cgroup of version 2")
    (cgroup := parent / f"phalanx-test-{os.getpid()}").mkdir()
    try:
        numbers = [os.stat(f"/dev/phalanx/gpu{index}").st_rdev for index in range(1, 7)]
        device_rules.close(str(cgroup), [(os.major(each), os.minor(each)) for each in numbers])
        said = subprocess.check_output(
            ["sh", "-c", f"echo 0 > {cgroup}/cgroup.procs; cat /dev/null && {OPENABLE}"]
        )
    finally:
        cgroup.rmdir()
    assert said.split() == [b"/dev/phalanx/gpu0", b"/dev/phalanx/gpu7"]


def test_jobs_are_pinned_to_cpus_of_their_own(site):
    need(len(os.sched_getaffinity(0)) > 1, "there is only one CPU")
    held = [hold(site, "grep Cpus_allowed_list /proc/self/status") for _ in range(2)]
    first, second = (int(said[1]) for _, said in held)
    assert first != second
    for job, _ in held:
        site.cancel(job)


def test_tmpdir_and_shared_memory_are_the_jobs_own_and_go_with_it(site):
    name = f"phalanx-test-{os.getpid()}"
    job, [tmpdir] = hold(site, f"touch $TMPDIR/{name} /dev/shm/{name}; echo $TMPDIR")

    assert name not in site.run("nobody", f"ls -R $TMPDIR /dev/shm; ls {tmpdir} || true")
    assert site.cli("exec", job.id, "--", "ls", f"{tmpdir}/{name}", f"/dev/shm/{name}").returncode == 0
    site.cancel(job)
    assert not any(Path(each, name).exists() for each in (tmpdir, "/dev/shm"))
    until(lambda: not any(str(site.strict) in backing(each) for each in Path("/sys/block").glob("loop*")))


def test_what_a_script_leaves_in_a_folder_of_the_host_stays_there(site):
    result = Path(f"/var/tmp/phalanx-test-result-{os.getpid()}")
    site.run("nobody", f"cd /var; echo done > tmp/{result.name}")
    assert result.read_text() == "done\n"
    result.unlink()


WRITES_FILES = "for each in $(seq 100); do fallocate -l 20M part-$each; sleep 0.05; done"
MAPS_A_FILE = """
import mmap, time
file = open("part-0", "w+b")
file.truncate(1 << 30)
memory = mmap.mmap(file.fileno(), 0)
for at in range(0, 700 << 20, 4096):
    memory[at] = 1
time.sleep(30)
"""


def test_a_job_is_stopped_before_it_fills_the_agents_disk_and_its_neighbour_goes_on(site):
    image, disk = site.public / "disk.img", site.strict.with_name("small disk")
    disk.mkdir()
    subprocess.run(["/usr/sbin/mke2fs", "-q", "-t", "ext4", "-m", "0", image, "1500M"], check=True)
    subprocess.run(["mount", "-o", "loop", image, disk], check=True)
    try:
        (home := disk / "home").mkdir()
        home.chmod(0o777)
        subprocess.run(["fallocate", "-l", "300M", home / "notes"], check=True)
        with site.agent("small", disk / "state", "--set=allow_root=true"):
            churn = "echo ready; while sleep 0.05; do echo >> notes; fallocate -l 50M x; rm x; done"
            neighbour, _ = hold(site, churn, "root", node="small", workdir=home)
            for user, script in (("nobody", WRITES_FILES), ("root", f"{sys.executable} -c '{MAPS_A_FILE}'")):
                job = site.wait(site.start(user, script, node="small", workdir=home, no_restart=True))

                assert job.state == "failed" and job.attempts[0].blame == "job"
                assert "before it filled the disk" in job.reason and f"{home}/part-" in job.reason
                assert shutil.disk_usage(disk).free > 100 << 20
                for each in home.glob("part-*"):
                    each.unlink()
            assert site.client.status(neighbour.id).state == "running"
            site.cancel(neighbour)

            script = "fallocate -l 2G all; yes word | head -n 400000"
            said = site.run("nobody", script, node="small", workdir=home)
            assert "No space left on device" in said and said.count("word\n") == 400_000
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def backing(device):
    return subprocess.run(["cat", device / "loop/backing_file"], capture_output=True, text=True).stdout


def test_a_job_keeps_a_shared_folder_that_it_names_and_a_tmpdir_that_it_was_given(site):
    (data := Path(f"/dev/shm/phalanx-test-data-{os.getpid()}")).write_text("staged\n")
    try:
        assert site.run("nobody", f"cat {data}; echo $TMPDIR", env={"TMPDIR": "/given"}) == "staged\n/given\n"
    finally:
        data.unlink()


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("head -c 40M /dev/zero > $TMPDIR/large", "filled its 32 MiB of scratch space"),
        ("for each in $(seq 50); do sleep 600 & done; wait", "its limit of 40 processes and threads"),
    ],
    ids=["scratch", "processes"],
)
def test_a_job_that_reaches_a_cap_is_told(site, script, said):
    job = site.wait(site.start("nobody", script))
    assert job.state == "failed" and said in job.attempts[0].first_failure.last_lines


@pytest.mark.parametrize("is_allowed", [False, True])
def test_a_node_that_cannot_keep_jobs_apart_says_so_and_serves_one_account_at_a_time(site, is_allowed):
    name = f"open-{is_allowed}".lower()
    flags = "--simulate=2xH100", "--set=scratch_dir=/no/such", "--set=allow_root=true"
    with site.agent(name, site.strict.with_name(name), *flags, f"--set=allow_unconfined={is_allowed}"):
        assert "cannot mount scratch space from /no/such" in site.cli("doctor").stdout
        first, [tmpdir] = hold(site, "echo $TMPDIR", node=name)
        site.run("nobody", "true", node=name)
        other = site.start("root", "true", node=name)
        if not is_allowed:
            until(lambda: "one account's at a time" in site.client.status(other.id).reason)
            site.cancel(first)
        assert site.wait(other).state == "succeeded"
        if is_allowed:
            site.cancel(first)
        assert not Path(tmpdir).exists()


@pytest.fixture
def hooked(start_cluster, tmp_path):
    def script(name):
        return f"{name}=cd {tmp_path}; echo {name} $SLURM_JOB_ID >> journal; sh {name}-$PHALANX_NODE"

    for name in ("prolog", "epilog"):
        for node in ("gpu01", "gpu02", "gpu03"):
            (tmp_path / f"{name}-{node}").touch()
    return start_cluster(nodes=3, agent_settings=(script("prolog"), script("epilog"), "prolog_timeout=6s"))


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("echo the disk is gone; exit 3", "exited with status 3: the disk is gone"),
        ("sleep 600", "took longer than 6 s"),
    ],
    ids=["fails", "hangs"],
)
def test_a_failed_prolog_holds_its_node_and_costs_the_job_nothing(hooked, tmp_path, script, reason):
    (tmp_path / "prolog-gpu02").write_text(script)

    job = hooked.wait(
        hooked.submit("sh", "-c", f"echo ran >> {tmp_path}/journal", nodes=2, no_restart=True, time="5s")
    )

    assert (job.state, [(each.cause, each.blame) for each in job.attempts]) == (
        "succeeded",
        [("launch-refused", "node"), ("completed", None)],
    )
    assert reason in hooked.cli("node", "gpu02").stdout and hooked.node("gpu02").state == "held"
    words = [line.split()[0] for line in (tmp_path / "journal").read_text().splitlines()]
    assert words[4:7] == ["prolog", "prolog", "ran"] and sorted(words[7:]) == ["epilog", "epilog", "ran"]


def test_a_failed_epilog_holds_its_node_and_leaves_the_result(hooked, tmp_path):
    (tmp_path / "epilog-gpu01").write_text("exit 1")

    assert hooked.wait(hooked.submit("true", nodelist="gpu01")).state == "succeeded"

    assert "its epilog for job 1 exited with status 1" in hooked.cli("node", "gpu01").stdout
    hooked.client.undrain(["gpu01"])
    until(lambda: hooked.node("gpu01").state == "ready")


def test_a_supervisor_serves_one_accounts_jobs_in_turn_and_carries_nothing_over(site):
    script = (
        "echo $PPID $(umask) $SECRET $(ls $TMPDIR /dev/shm | grep left); touch $TMPDIR/left /dev/shm/left"
    )
    seen = {}

    def is_used_again(account):
        supervisor, *rest = site.run(account, script, node="gpu01").split()
        assert len(rest) == 1
        was_seen = supervisor in seen
        assert seen.setdefault(supervisor, account) == account
        return was_seen

    site.run("nobody", "true", node="gpu01", env={"SECRET": "of-the-first"})
    until(lambda: is_used_again("nobody"))
    until(lambda: is_used_again("root"))


KILLS_STRAYS = """
import os, psutil
preparer = next(each for each in psutil.Process().parents() if each.name() == "phalanx-prepare")
for stray in preparer.parent().children():
    if stray.username() == os.environ["PHALANX_UNIX_USER"]:
        stray.kill()
        stray.wait()
"""


def test_a_prolog_may_kill_what_an_account_has_left_running(site):
    (prolog := site.public / "strays.py").write_text(KILLS_STRAYS)
    with site.agent("tidy", site.strict.with_name("tidy"), f"--set=prolog={sys.executable} {prolog}"):
        supervisors = []

        def is_used_again():
            job = site.wait(site.start("nobody", "echo $PPID", node="tidy"))
            assert [each.cause for each in job.attempts] == ["completed"]
            supervisors.append(site.output(job))
            return len(set(supervisors)) < len(supervisors)

        until(is_used_again)
