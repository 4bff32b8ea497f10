"""`shell`, `exec`, `forward` and the input of `run`, at a real terminal where that matters."""

import contextlib
import hashlib
import os
import select
import signal
import subprocess
import sys
import termios
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

import phalanx
from phalanx_tools.slurm import FromOutside
from tests.slurm.conftest import PATIENT
from tests.support.live import until

PHALANX = f"{sys.executable} -m phalanx"


class Terminal:
    def __init__(self, cluster, command):
        self.master, self.slave = os.openpty()
        self.seen = b""
        termios.tcsetwinsize(self.master, (30, 100))
        env = cluster.env | {"SHELL": "/bin/bash", "HOME": str(cluster.work), "TERM": "dumb"}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.slave)
        self.process = subprocess.Popen(
            ["setsid", "--ctty", "sh", "-c", f"exec {command}"], cwd=cluster.work, env=env, **streams
        )

    def type(self, keys):
        os.write(self.master, keys.encode())

    def expect(self, text):
        while text.encode() not in self.seen:
            assert select.select([self.master], [], [], 60)[0], self.seen
            self.seen += os.read(self.master, 1 << 16)
        self.seen = self.seen.partition(text.encode())[2]

    def ask(self, command, answer):
        self.type(f'echo "<$({command})>"\n')
        self.expect(f"<{answer}>")

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.master)
        os.close(self.slave)


def terminal(cluster, command):
    return contextlib.closing(Terminal(cluster, command))


def last_job(cluster):
    return cluster.client.jobs(include_ended=True)[-1]


@pytest.fixture
def running(slurm):
    job = slurm.submit("sleep", "600", nodes=2, gpus_per_node=2, env={"MINE": "yes"})
    yield slurm.wait_for(job, lambda job: job.state == "running")
    slurm.client.cancel(job.id)


@pytest.mark.parametrize("command", [f"{PHALANX} shell --gpus 2", "srun --gres=gpu:2 --pty bash"])
def test_a_shell_is_a_real_terminal_and_leaving_it_ends_the_job(slurm, command):
    with terminal(slurm, command) as shell:
        modes = termios.tcgetattr(shell.slave)
        shell.ask("printenv CUDA_VISIBLE_DEVICES", "0,1")
        shell.ask("stty size", "30 100")
        termios.tcsetwinsize(shell.master, (40, 120))
        shell.ask('until [ "$(stty size)" != "30 100" ]; do sleep 0.05; done; stty size', "40 120")
        for key, status in (("\x03", 130), ("\x1a", 148)):
            shell.type("sh -c 'echo as''leep; exec sleep 99'\n")
            shell.expect("asleep")
            shell.type(key)
            shell.expect("\n")
            shell.ask("echo $?", status)
        shell.type("kill -9 %1; wait; disown -a; exit 7\n")

        assert shell.process.wait(60) == 7
        assert termios.tcgetattr(shell.slave)[3] & termios.ECHO == modes[3] & termios.ECHO
    assert slurm.wait(last_job(slurm)).exit_code == 7


def test_exec_runs_with_the_jobs_environment_and_passes_on_streams_and_status(slurm, running):
    node, data = running.attempts[0].nodes[1], "".join(f"{each}\n" for each in range(500_000))
    script = "echo $MINE $PHALANX_NODE $CUDA_VISIBLE_DEVICES >&2; cat; exit 9"

    done = slurm.sh(f"{PHALANX} exec {running.id} --node {node} -- sh -c '{script}'", check=False, input=data)

    assert (done.returncode, done.stderr, done.stdout == data) == (9, f"yes {node} 0,1\n", True)
    assert slurm.cli("exec", running.id, "--", "no-such-program").returncode == 127
    assert "is not on 'gpu99'" in slurm.cli("exec", running.id, "--node", "gpu99", "--", "true").stderr
    assert slurm.client.status(running.id).state == "running"


def test_only_the_owner_enters_or_an_administrator_who_is_audited(slurm):
    with slurm.client_of("ada") as ada, slurm.client_of("bob") as bob:
        job = slurm.wait_for(
            ada.submit(command="sleep 600", workdir=slurm.work), lambda job: job.state == "running"
        )
        as_bob = {"PHALANX_ADDRESS": bob.address, "PHALANX_TOKEN": bob._metadata()[0][1].split()[1]}

    for command in (["exec", job.id, "--", "touch", "entered"], ["forward", job.id, 8888]):
        assert f"job {job.id} is ada's" in slurm.cli(*command, env=as_bob).stderr
    assert not (slurm.work / "entered").exists()
    assert slurm.cli("exec", job.id, "--", "true").returncode == 0
    until(
        lambda: (
            ("Connect", f"job {job.id}, of ada", "")
            in [(each.call, each.subject, each.refusal) for each in slurm.client.audit()]
        )
    )
    slurm.client.cancel(job.id)


def test_forward_reaches_a_server_in_the_job(slurm):
    (slurm.work / "big").write_bytes(data := os.urandom(3 << 20))
    job = slurm.submit(
        "sh", "-c", f"echo $MASTER_PORT; exec {sys.executable} -m http.server -b 127.0.0.1 $MASTER_PORT"
    )
    port = until(lambda: "Serving" in (text := slurm.output(job)) and text.split()[0])
    command = [*PHALANX.split(), "forward", str(job.id), port, "--local-port=0"]
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open

    with subprocess.Popen(command, env=slurm.env, stdout=subprocess.PIPE, text=True) as forward:
        try:
            address = forward.stdout.readline().strip()
            with ThreadPoolExecutor() as pool:
                assert all(pool.map(lambda _: fetch(f"{address}/big", timeout=60).read() == data, range(3)))
            if os.geteuid() == 0:
                ask = f"exec 3<>/dev/tcp/127.0.0.1/{address.split(':')[2]}; printf 'GET /\\n\\n' >&3; cat <&3"
                assert not subprocess.run(["bash", "-c", ask], user="nobody", capture_output=True).stdout
        finally:
            slurm.client.cancel(job.id)
    assert forward.returncode == 0


def test_the_input_of_run_reaches_only_the_first_rank_and_again_after_a_restart(start_slurm):
    slurm = start_slurm(nodes=3, scheduler_settings=PATIENT)
    data = "".join(f"{each}\n" for each in range(200_000))
    script = """
    if [ $PHALANX_ATTEMPT = 1 ]; then head -c 99999 >/dev/null; touch part-$RANK; sleep 99; fi
    md5sum >sum-$RANK
    """

    with ThreadPoolExecutor() as pool:
        run = pool.submit(slurm.sh, f"{PHALANX} run --nodes 2 --grace 0s -- sh -c '{script}'", input=data)
        until((slurm.work / "part-0").exists)
        slurm.client.drain(slurm.client.status(last_job(slurm).id).attempts[0].nodes[0])
        run.result()

    sums = [(slurm.work / f"sum-{rank}").read_text().split()[0] for rank in (0, 1)]
    assert sums == [hashlib.md5(each.encode()).hexdigest() for each in (data, "")]


def test_a_shell_outlives_both_daemons(start_slurm):
    slurm = start_slurm(nodes=1, scheduler_settings=PATIENT)
    with terminal(slurm, f"{PHALANX} shell") as shell:
        shell.type("kept=yes\n")
        for part in ("scheduler", "gpu01"):
            shell.ask("echo $kept", "yes")
            os.kill(slurm.bed.pid(part), signal.SIGKILL)
            until(lambda part=part: not slurm.bed.pid(part))
            if part == "gpu01":
                is_away = pytest.raises(phalanx.UnavailableError, match="as gpu01 is not")
                with slurm.bed.client(retry_s=0) as client, is_away:
                    FromOutside(client).open_tunnel(last_job(slurm).id, 1)
            shell.type(f"kept=$kept; echo typed-for-$((1 + 1))-{part}\n")
            slurm.up()
            shell.expect(f"typed-for-2-{part}")
        shell.type("exit\n")
        assert shell.process.wait(60) == 0


def test_a_forgotten_shell_ends_but_a_busy_one_does_not(start_slurm):
    slurm = start_slurm(nodes=1, scheduler_settings=(*PATIENT, "shell_idle=3s"))
    with terminal(slurm, f"{PHALANX} shell") as shell:
        shell.ask("timeout 5 sh -c 'while :; do :; done'; echo worked", "worked")
        shell.expect("has been idle for 3 s")
        shell.process.wait(60)
    assert slurm.wait(last_job(slurm)).ended
