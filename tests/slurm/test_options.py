"""What the recorded comparison cannot show: refusals and their words, the site's names, and `sacct`."""

import pytest

from phalanx_slurm import programs
from tests.support.live import until

SITE = """
cluster_file: cluster.yaml
teams: {vision: {members: ["*"]}}
slurm:
  partitions: {train: big, any: "*"}
  accounts: {proj-17: vision}
  qos: {low: -5}
  features: {nvlink: big, ib: "*"}
"""
POOLS = """
nodes:
  - {name: big, accelerator: H100, names: "h[1-2]", gpus_per_node: 8}
  - {name: small, accelerator: A100, names: "a[1-2]", gpus_per_node: 4}
"""


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("sbatch --tmp=1G --wrap true", "--tmp is not supported; choose nodes that"),
        ("sbatch --nodse=2 --wrap true", "did you mean --nodes?"),
        ("sbatch --image=x --wrap true", "--image is not supported; use --container-image"),
        ("sbatch -d after:1 --wrap true", "use afterok:ID"),
        ("sbatch --gres=mps:50 --wrap true", "write gpu[:TYPE][:COUNT]"),
        ("sbatch --gres=gpu:v100:1 --wrap true", "'v100'; there are H100"),
        ("sbatch --array=0-999999999 --wrap true", "up to 10,000 indices"),
        ("sbatch --begin=someday --wrap true", "now+1hour"),
        ("sbatch --mail-type=SOMETIMES --wrap true", "BEGIN, END"),
        (
            "printf '#!/bin/sh\\n\\n#SBATCH -J two words\\n' | sbatch",
            "line 3: Invalid directive 'words'; quote",
        ),
        ("printf '#!/bin/sh\\n#SBATCH --module=gpu\\n' | sbatch", "line 2: --module is not supported"),
        ("(echo '#!/bin/sh'; yes) | sbatch", "over 1 MiB"),
        ("printf '#!/bin/sh\\n' | iconv -t utf-16 | sbatch", "save it as UTF-8"),
        ("srun --mpi=cray_shasta true", "use pmix"),
        ("srun -m plane=2 true", "only block and cyclic"),
        ("squeue -o %y", "--format has no field 'y'"),
        ("sacct -o Nonsense", "--helpformat"),
        ("scontrol reboot gpu01", "phalanx drain"),
    ],
)
def test_a_refusal_names_the_option_and_the_remedy(slurm, line, words):
    done = slurm.sh(line, check=False)

    assert (done.returncode, done.stdout) == (1, "")
    assert words in done.stderr


@pytest.mark.parametrize(
    "option", ["--hint=nomultithread", "--partition=gpu", "--account=lab", "--qos=high", "--mail-type=END"]
)
def test_an_option_that_can_have_no_effect_here_says_so(slurm, option):
    done = slurm.sh(f"sbatch --wait {option} --wrap true")

    assert f"warning: {option.partition('=')[0]}" in done.stderr


def test_a_script_from_windows_runs(slurm):
    (slurm.work / "dos.sh").write_bytes(
        b"\xef\xbb\xbf#!/bin/bash\r\n#SBATCH -N 2\r\n#SBATCH -o dos\r\necho $SLURM_NNODES\r\n"
    )

    slurm.sh("sbatch --wait dos.sh")

    assert (slurm.work / "dos").read_bytes() == b"2\n"


def test_the_sites_names_map_to_pools_teams_and_priorities(start_slurm, tmp_path):
    (tmp_path / "site.yaml").write_text(SITE)
    (tmp_path / "cluster.yaml").write_text(POOLS)
    site = start_slurm(settings_file=str(tmp_path / "site.yaml"), cluster_file=str(tmp_path / "cluster.yaml"))

    def ran(flags):
        job = site.wait(site.sbatch("true", flags))
        return job.attempts[0].nodes[0][0], job.gpus_per_node, job.team, job.priority

    assert ran("-p train -A proj-17 -q low") == ("h", 0, "vision", -5)
    assert ran("-p small --exclusive") == ("a", 4, "", 0)
    assert ran("-p any -C 'nvlink&ib' --gres=gpu:2") == ("h", 2, "", 0)
    assert ran("--gres=gpu:a100:1") == ran("-C 'v100|a100' -G 1") == ("a", 1, "", 0)
    for flags in ("-p debug", "-A lab", "-q high"):
        assert (
            "the administrator can add others to slurm."
            in site.sh(f"sbatch {flags} --wrap true", check=False).stderr
        )
    assert site.sh("sinfo -h -o '%R %N' -p train,small").stdout == "small a[1-2]\ntrain h[1-2]\n"


def test_sacct_tells_how_jobs_ended(slurm):
    done, failed = (
        slurm.sbatch("true", "-J done -N2 --gres=gpu:2 -c3 --mem=1G"),
        slurm.sbatch("exit 3", "-J failed"),
    )
    late, array = slurm.sbatch("sleep 99", "-J late"), slurm.sbatch("true", "-J sweep --hold --array=2-4")
    slurm.wait_for(late, lambda job: job.state == "running")
    slurm.client.update(late.id, time="1s")
    for job in (done, failed, late):
        slurm.wait(job)
    ids = f"{done.id},{failed.id},{late.id},{array.id}"

    assert slurm.sh(f"sacct -X -P -j {ids} -o JobID,JobName,State,ExitCode").stdout.splitlines() == [
        "JobID|JobName|State|ExitCode",
        f"{done.id}|done|COMPLETED|0:0",
        f"{failed.id}|failed|FAILED|3:0",
        f"{late.id}|late|TIMEOUT|0:15",
        f"{array.id}_[2-4]|sweep|PENDING|0:0",
    ]
    assert slurm.sh(f"sacct -n -p -j {done.id} --format=jobid,alloctres").stdout.splitlines() == [
        f"{done.id}{step}|cpu=6,gres/gpu=4,mem=2G,node=2|" for step in ("", ".batch")
    ]
    assert slurm.sh("sacct -X --name failed -o jobname%4,state").stdout.splitlines() == [
        "Job+      State ",
        "---- ---------- ",
        "fai+     FAILED ",
    ]
    slurm.client.cancel(array.id)


def test_a_job_that_waits_for_a_failure_is_cancelled_by_a_success(slurm):
    good, mixed = (
        slurm.sbatch("true", "--hold"),
        slurm.sbatch("exit $SLURM_ARRAY_TASK_ID", "--hold --array=1,0"),
    )
    never, rescue = (slurm.sbatch("true", f"-d afternotok:{job.id}") for job in (good, mixed))

    slurm.sh(f"scontrol release {good.id} {mixed.id}")

    assert (slurm.wait(never).state, slurm.wait(rescue).state) == ("cancelled", "succeeded")
    assert "would never start" in slurm.sh(f"sbatch -d afternotok:{good.id} --wrap true", check=False).stderr


@pytest.mark.parametrize(
    "how", ["submit job.sbatch x", "submit -- bash job.sbatch x", "run -- ./job.sbatch x"]
)
def test_phalanxs_own_commands_read_the_directives(slurm, how):
    (script := slurm.work / "job.sbatch").write_text(
        "#!/bin/bash\n#SBATCH -N2 --gres=gpu:2\necho $1 $(srun printenv CUDA_VISIBLE_DEVICES)\n"
    )
    script.chmod(0o755)
    verb, *rest = how.split()

    done = slurm.cli(verb, "--priority=-3", *rest)

    job = slurm.wait(slurm.client.jobs(include_ended=True)[-1])
    assert (done.returncode, job.priority, slurm.file_of(job)) == (0, -3, "x 0,1 0,1\n")
    assert slurm.output(job) == "x 0,1 0,1\n"


def test_linking_never_replaces_another_program(slurm, tmp_path):
    (tmp_path / "squeue").write_text("the real one")

    assert "is not Phalanx's" in slurm.cli("slurm", "link", tmp_path).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["squeue"]


def test_a_batch_job_leaves_no_folder_of_logs(slurm):
    job = slurm.wait(slurm.sbatch("echo text"))

    until(lambda: not (slurm.work / f"phalanx-{job.id}").exists())
    assert slurm.file_of(job) == "text\n"


@pytest.mark.parametrize(
    ("text", "launches"),
    [
        ("mpirun -n 4 ./a", True),
        ("cd x && OMP_NUM_THREADS=2 /opt/bin/mpiexec.hydra ./a", True),
        ("for i in 1 2; do srun ./a; done", True),
        ("echo mpirun is not used # srun a", False),
        ("python train.py --launcher srun ", False),
        ('if [ "$RANK" = 0 ]; then mpirun --hostfile $PHALANX_HOSTFILE ./a; fi', False),
    ],
)
def test_a_command_that_starts_its_own_tasks_is_recognised(text, launches):
    assert programs.launches_tasks(["bash", "-c", text], "", "/") is launches
