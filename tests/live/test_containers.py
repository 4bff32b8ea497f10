"""Jobs in images, with the real Podman, runc and registry."""

import json
import os
import pwd
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from phalanx_agent.supervisor import cgroups
from tests.live.test_accounts import PYTHON
from tests.live.test_isolation import OPENABLE, hold
from tests.support import images
from tests.support.live import until
from tests.support.network_disk import over_the_network
from tests.support.site import open_site


@pytest.fixture(scope="module")
def site():
    with open_site() as made:
        yield made


@pytest.fixture(scope="module")
def root(site):
    return str(images.unpacked(site.public.with_name("root"), "unpacked"))


def test_a_job_runs_in_its_image_as_its_account_with_its_own_devices(site, root):
    (data := site.public.with_name("data")).mkdir()
    (data / "words").write_text("mounted\n")
    script = "cat /version /data/words; id -un; pwd; touch /data/x 2>&-; ls /data /dev/phalanx /usr 2>&-; "
    script += OPENABLE
    data.chmod(0o777)
    job, said = hold(site, script, node="gpu01", gpus=1, image=root, mount=f"{data}:/data:ro")

    assert said[:4] == ["unpacked", "mounted", "nobody", str(site.public)]
    assert said[4:] == ["/data:", "words", "/dev/phalanx:", "gpu0", "/dev/phalanx/gpu0"]
    assert site.cli("exec", job.id, "--", "sh", "-c", "cat /version; id -un").stdout == "unpacked\nnobody\n"
    site.cancel(job)
    assert sorted(os.listdir(root)) == ["bin", "version"]


def test_the_cgroup_that_a_killed_runc_left_is_removed_but_not_one_in_use(site, root):
    own = cgroups.own_directory("freezer") or cgroups.own_directory()
    old, recent = (own / f"phalanx-runc-{time.time() - age_s:.0f}-{os.getpid()}" for age_s in (3600, 0))
    for each in (old, recent):
        each.mkdir()
    try:
        site.run("nobody", "true", image=root)
        assert (old.exists(), recent.exists()) == (False, True)
    finally:
        for each in (old, recent):
            cgroups.remove(str(each))


def test_a_mount_gives_no_more_than_the_account_has(site, root):
    (hidden := site.public.with_name("closed") / "open").mkdir(parents=True)
    hidden.parent.chmod(0o700)
    (theirs := site.public.with_name("roots")).mkdir()
    for mounts, said in (
        ([f"{hidden}:/a"], f"cannot mount {hidden} on strict: Permission denied"),
        ([f"{theirs}:/a", f"{site.public}:/a/planted"], "cannot mount at /a/planted in the image"),
    ):
        job = site.wait(site.start("nobody", "true", image=root, mount=mounts))
        assert said in job.reason and job.attempts[0].blame == "job"
    assert not os.listdir(theirs)


def test_an_images_links_give_no_more_than_the_account_has_and_a_broken_image_is_the_jobs_fault(site):
    root = images.unpacked(site.public.with_name("linked"), "linked")
    for name in ("etc", "private"):
        (root / name).mkdir()
    (root / "private/secret").write_text("hidden")
    (root / "private").chmod(0o700)
    (root / "etc/group").symlink_to("/private/secret")
    (root / "var").mkdir()
    (root / "var/tmp").symlink_to("/private")
    assert "hidden" not in site.run("nobody", "cat /etc/group /private/secret || true", image=str(root))

    (root / "etc/hosts").mkdir()
    job = site.wait(site.start("nobody", "true", image=str(root)))
    assert "/etc/hosts in the image" in job.reason and [each.blame for each in job.attempts] == ["job"]


@pytest.mark.parametrize("is_step", [False, True], ids=["job", "step"])
def test_a_restart_keeps_what_the_job_wrote_and_ignores_edits_under_any_mount(site, root, is_step):
    (work := site.public / f"code-{is_step}").mkdir(0o777)
    (results := site.public / f"results-{is_step}").mkdir()
    count = "cat {0}; echo 'n: 1' > {0};".format
    (work / "job.sh").write_text(
        f"cd /code; {count('state.yaml')} {count('/out/state.yaml')} echo ready; exec sleep 600"
    )
    for folder in (work, results):
        (folder / "state.yaml").write_text("n: 0\n")
    subprocess.run(["chown", "-R", "nobody", work], check=True)
    (results / "state.yaml").chmod(0o666)  # It is the submitter's, and so is kept.
    mounts = [f"{work}:/code", f"{results}:/out"]
    srun = ["srun", f"--container-image={root}", f"--container-mounts={','.join(mounts)}"] * is_step
    keys = {} if is_step else {"image": root, "mount": mounts}
    job = site.start("nobody", [*srun, "sh", "/code/job.sh"], node="gpu01", workdir=work, **keys)
    until(lambda: "ready" in site.output(job))

    site.client.pause(job.id)
    site.wait_for(job, lambda job: job.state == "paused")
    (work / "job.sh").write_text("echo edited; echo ready")
    site.client.resume(job.id)

    site.wait_for(job, lambda job: job.attempts[1:] and job.attempts[1].started_at)
    assert "n: 1\nn: 1\n" in until(lambda: "ready" in (said := site.output(job, attempt=2)) and said)
    site.cancel(job)


def test_an_edit_is_covered_under_every_mount_while_the_job_runs(site, root):
    (work := site.public / "running").mkdir()
    (work / "job.yaml").write_text("first\n")
    subprocess.run(["chown", "-R", "nobody", work], check=True)
    script = "echo ready; until [ -e go ]; do sleep 0.02; done; cat job.yaml /code/job.yaml"
    job = site.start("nobody", script, image=root, mount=f"{work}:/code", workdir=work)
    until(lambda: site.output(job))

    (work / "job.yaml").write_text("later\n")

    site.wait_for(job, lambda job: "went back to the submitted job.yaml" in job.attempts[0].warning)
    (work / "go").touch()
    assert site.output(site.wait(job)) == "ready\nfirst\nfirst\n"


def test_every_attempt_runs_the_digest_of_the_first_and_the_pull_is_a_phase(site, tmp_path):
    with images.registry(tmp_path) as registry:
        images.publish("first", f"docker://{registry}/team/image:v1")
        script = "cat /version; echo $FROM_IMAGE; [ $PHALANX_ATTEMPT = 2 ] && exit"
        job, said = hold(site, script, image=f"{registry}/team/image:v1", node=["gpu01", "strict"], nodes=1)
        images.publish("second", f"docker://{registry}/team/image:v1")
        site.client.drain(first := site.client.status(job.id).attempts[0].nodes)
        job = site.wait(job)
        site.client.undrain(first)

        assert (said, site.output(job, attempt=2).split()) == (["first", "yes"], ["first", "yes"])
        assert job.image_digest.startswith(f"{registry}/team/image@sha256:")
        assert [each.attempt for each in site.client.goodput(job.id).timeline if each.phase == "pulling"] == [
            1,
            2,
        ]
        assert site.run("nobody", "cat /version", image=job.image) == "second\n"
        missing = site.wait(site.start("nobody", "true", image=f"{registry}/team/image:v2"))
        assert [(each.cause, each.blame) for each in missing.attempts] == [("launch-failed", "job")]

    assert site.run("nobody", "cat /version", image=job.image) == "second\n"
    waiting = site.start("nobody", "true", image=f"{registry}/team/other", no_restart=True)
    first, *_ = site.wait_for(waiting, lambda job: len(job.attempts) > 1).attempts
    assert (first.cause, first.blame) == ("pull-failed", "cluster")
    site.cancel(waiting)


def test_an_archive_is_loaded_once_and_one_that_changes_pauses_the_job(site):
    archive = site.public / "image.tar"
    images.publish("first", f"oci-archive:{archive}")
    keys = {"image": f"oci-archive:{archive}", "env": {"FROM_IMAGE": "given"}}
    assert site.run("nobody", "cat /version; echo $FROM_IMAGE", **keys) == "first\ngiven\n"
    job, _ = hold(site, "true", **keys)
    assert site.client.goodput(job.id).seconds["pulling"] == 0

    archive.unlink()
    images.publish("second", f"oci-archive:{archive}")
    site.client.pause(job.id)
    site.wait_for(job, lambda job: job.state == "paused")
    site.client.update(job.id, nodelist="gpu01")
    site.client.resume(job.id)
    job = site.wait_for(job, lambda job: job.state == "paused" and len(job.attempts) > 1)
    assert "is no longer the image that it began with" in job.reason
    site.cancel(job)


def test_a_vendors_specification_brings_its_files_variables_and_hooks(site, root, tmp_path):
    (library := site.public / "libvendor.so").write_text("driver\n")
    hook = {"hookName": "createContainer", "path": "/bin/sh", "args": ["sh", "-c", f"cat > {tmp_path}/state"]}
    mount = {"hostPath": str(library), "containerPath": "/lib/libvendor.so", "options": ["ro", "bind"]}
    devices = [
        {
            "name": name,
            "containerEdits": {"deviceNodes": [{"path": f"/dev/phalanx/gpu{each}"} for each in numbers]},
        }
        for name, numbers in (("all", (0, 1)), ("1", (0,)), ("0", (1,)))
    ]
    common = {"env": ["VENDOR=1"], "mounts": [mount], "hooks": [hook]}
    (tmp_path / "vendor.yaml").write_text(
        json.dumps({"kind": "a.org/gpu", "devices": devices, "containerEdits": common})
    )

    with site.agent("cdi", site.strict.with_name("cdi"), "--simulate=2xH100", f"--set=cdi_dirs=[{tmp_path}]"):
        said = site.run(
            "nobody", "cat /lib/libvendor.so; echo $VENDOR; ls /dev/phalanx", node="cdi", gpus=1, image=root
        )

    assert said.split() == ["driver", "1", "gpu0"] and "bundle" in (tmp_path / "state").read_text()


@pytest.mark.parametrize("account", ["nobody", "root"])
def test_srun_puts_a_step_in_a_container(site, root, account):
    script = site.public / f"{account}.sh"
    flags = f"--container-image={root} --container-mounts={site.public}:/code --container-workdir=/code"
    script.write_text(
        f"srun -n2 {flags} sh -c 'echo $SLURM_PROCID $(cat /version) $(id -u) $PWD' | sort\nls /version"
    )

    job = site.wait(site.start(account, ["/bin/sh", str(script)], node="gpu01", cpus_per_node=2))

    uid = pwd.getpwnam(account).pw_uid
    assert site.output(job).startswith(f"0 unpacked {uid} /code\n1 unpacked {uid} /code\nls: ")


@pytest.mark.parametrize("how", ["job", "live-code", "step"])
def test_what_a_job_writes_in_its_image_is_copied_out_and_named(site, how):
    root = images.unpacked(site.public.with_name(f"open-{how}"), "open")
    (root / "workspace").mkdir()
    (root / "workspace").chmod(0o777)
    (root / "workspace/old").write_text("of the image")
    (root / "workspace/old").chmod(0o666)
    wanted = ["out/model.bin", "result.txt"]
    unwanted = [".cache/a", "../tmp/b", "env/bin/pip", "env/lib/python3.12/site-packages/c.py"]
    script = "cd /workspace; : >> old; ln -s result.txt link; touch done; "
    script += "".join(f"mkdir -p $(dirname {each}); echo {each} > {each}; " for each in wanted + unwanted)
    srun = ["srun", f"--container-image={root}"] * (how == "step")
    keys = {} if srun else {"image": str(root), "live_code": how == "live-code"}

    job = site.wait(site.start("nobody", [*srun, "sh", "-ec", script], node="gpu01", **keys))

    warning = job.attempts[0].warning
    assert "wrote /workspace/link, /workspace/out, /workspace/result.txt in its container" in warning
    copy = Path(re.search(r"copied to (\S+),", warning)[1])
    kept = {
        str(each.relative_to(copy / "workspace")): each.read_text()
        for each in copy.rglob("*")
        if not each.is_dir()
    }
    assert kept == {each: f"{each}\n" for each in wanted} | {"link": "result.txt\n", "done": ""}
    assert (copy.owner(), copy.stat().st_mode & 0o77) == ("nobody", 0)


def test_a_later_attempts_file_does_not_replace_an_earlier_ones(site, root):
    script = "echo $PHALANX_ATTEMPT > /log; echo same > /config; [ $PHALANX_ATTEMPT = 2 ]"

    job = site.wait(site.start("root", script, node="gpu01", image=root, retries=1))

    copy = Path(job.output_dir, f"job-{job.id}/container-files")
    assert {each.name: each.read_text() for each in copy.iterdir()} == {
        "log": "2\n",
        "log.1": "1\n",
        "config": "same\n",
    }


def test_a_job_succeeds_only_once_its_files_are_on_slow_storage(site, root):
    for each in (disk := site.work / "disk", slow := site.work / "slow"):
        each.mkdir()
    with over_the_network(disk, slow, "--write-rate=1M"):
        script = "dd if=/dev/zero of=/model bs=1M count=6"

        job = site.wait(site.start("root", script, node="gpu01", image=root, output=slow))

        copy = disk / f"job-{job.id}/container-files"
        assert {each.name: each.stat().st_size for each in copy.iterdir()} == {"model": 6 << 20}


def test_a_job_that_writes_only_where_it_should_is_told_nothing(site, root):
    job = site.wait(
        site.start("root", "echo 1 > $TMPDIR/a; echo 1 > /tmp/b; echo 1 > c", node="gpu01", image=root)
    )

    assert (job.state, job.attempts[0].warning) == ("succeeded", "")


def test_a_batch_script_and_its_steps_run_in_the_jobs_image(site, root):
    (script := site.public / "job.sbatch").write_text(
        f"#!/bin/sh\n#SBATCH -w gpu01 --container-image={root} -o out\ncat /version\nsrun cat /version\n"
    )
    site.wait(site.client.status(int(site.cli("submit", script).stdout)))
    assert (site.work / "out").read_text() == "unpacked\nunpacked\n"


def test_a_shell_opens_in_an_image(site, root):
    command = [sys.executable, "-m", "phalanx", "shell", "--nodelist=gpu01", f"--image={root}"]
    done = subprocess.run(
        command, input="cat /version\nexit 3\n", cwd=site.work, env=site.env, capture_output=True, text=True
    )
    assert "unpacked" in done.stdout and done.returncode == 3


@pytest.mark.parametrize("owner", ["nobody", "daemon"])
def test_a_mounted_module_is_kept_once_it_is_imported_and_a_teammates_edit_pauses_the_job(site, owner):
    image = images.unpacked(site.public.with_name(f"python-{owner}"), "python")
    for name in ("lib", "lib64"):
        (image / name).symlink_to(f"usr/{name}")
    (work := site.public / f"uses-{owner}").mkdir(0o777)
    (library := site.public.with_name(f"library-{owner}")).mkdir()
    (work / "job.yaml").touch()
    (library / "tool.py").write_text("print('first')")
    subprocess.run(["chown", "nobody", work], check=True)
    subprocess.run(["chown", "-R", owner, library], check=True)
    script = "import sys, time; sys.path += ['/code']; import tool; time.sleep(600)"
    keys = {"image": str(image), "mount": [f"{library}:/code", "/usr:ro"], "workdir": work}
    job = site.start("nobody", [PYTHON, "-c", script], node="gpu01", **keys)
    until(lambda: any(work.glob(".phalanx-code-*/used/*/[!.]*.json")))

    site.client.pause(job.id)
    site.wait_for(job, lambda job: job.state == "paused")
    (library / "tool.py").write_text("print('later')")
    site.client.resume(job.id)

    if owner == "nobody":
        site.wait_for(job, lambda job: job.attempts[1:] and job.attempts[1].started_at)
        assert until(lambda: site.output(job, attempt=2)) == "first\n"
    else:
        paused = site.wait_for(job, lambda job: job.attempts[1:] and job.state == "paused")
        assert "'/code/tool.py' is another user's" in paused.reason
    site.cancel(job)
