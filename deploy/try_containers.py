"""Builds the image and runs a job on the Compose file's services, with no Docker engine and no registry.

    sudo .venv/bin/python deploy/try_containers.py [DIRECTORY]

The base image is made by debootstrap. Debian's Mosquitto and Prometheus stand in for the official images, and
Grafana is left out. Each container has a network namespace of its own, on a bridge that the host is not on.
Then one container boots systemd, and runs the two units as a bare host would.
DIRECTORY keeps the base, so that a second run is quicker.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import ssl
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

DEPLOY = Path(__file__).resolve().parent
PROGRAMS = ("debootstrap", "buildah", "podman", "runc", "catatonit", "ip")
PACKAGES = "python3,python3-venv,ca-certificates,mosquitto,prometheus,systemd"
BASE, IMAGE = "localhost/phalanx-base", "localhost/phalanx"
STAND_INS = {
    "mosquitto": ["mosquitto", "-c", "/mosquitto/config/mosquitto.conf"],
    "prometheus": [
        "prometheus",
        "--config.file=/etc/prometheus/prometheus.yml",
        "--storage.tsdb.path=/prometheus",
    ],
}
TRAINER = "python -m phalanx.testbed.trainer --steps 300 --step-s 0.05 --save-every 20"
# As docs/install.md has it, on one host. The image has the account already, and gave it two directories.
SET_UP_UNITS = """
chown root: /var/lib/phalanx /etc/phalanx
phalanx init --address 127.0.0.1:7070 --state-dir /var/lib/phalanx/scheduler
chown -R phalanx: /var/lib/phalanx/scheduler
cp /var/lib/phalanx/scheduler/client.json /etc/phalanx/
cp /units/*.service /etc/systemd/system/
systemctl enable --now phalanx-scheduler
until phalanx nodes; do systemctl is-active phalanx-scheduler; done
install -m 600 /dev/stdin /etc/phalanx/agent.env <<EOF
PHALANX_JOIN=$(phalanx invite)
PHALANX_FLAGS=--simulate 8xH100 --location pod=p1,rack=r3
EOF
systemctl enable --now phalanx-agent
"""
WAIT_S = 300
COMMAND_S = 3600


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", nargs="?", type=Path, default=Path("/var/cache/phalanx-containers"))
    directory = parser.parse_args().directory.resolve()
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        sys.exit(f"install {', '.join(missing)} first")
    if os.geteuid():
        sys.exit("run this as root, which debootstrap and network namespaces need")

    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    del services["grafana"]
    host = Host(directory, list(services))
    host.build()
    with host.network(), host.containers():
        for name, service in sorted(services.items(), key=lambda each: "depends_on" in each[1]):
            host.start(name, service)
        check(host, [name for name, service in services.items() if "depends_on" in service])
    with host.containers():
        check_units(host)
    say("all is well")


def check(host: "Host", agents: list[str]) -> None:
    def ask(*command: str) -> Any:
        return json.loads(host.within("scheduler", "phalanx", *command, "--json"))

    def query(expression: str) -> float:
        url = f"http://prometheus:9090/api/v1/query?query={expression}"
        fetch = "import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1]).read().decode())"
        found = json.loads(host.within("scheduler", "python", "-c", fetch, url))["data"]["result"]
        return sum(float(each["value"][1]) for each in found)

    until("the agents have joined", lambda: [n["state"] for n in ask("nodes")] == ["ready"] * len(agents))
    secrets = host.within(agents[0], "find", "/etc", "/var/lib/phalanx", "/work", "-readable", check=False)
    assert "node.token" in secrets and not re.search(r"admin\.token|ca\.key|server\.pem", secrets)
    say("an agent sees neither the administrator's token nor a key")
    until("the scheduler hears the broker", lambda: query("phalanx_mqtt_connected") == 1)
    until("Prometheus has found every agent", lambda: query("phalanx_agent_connected") == len(agents))

    job = host.within("scheduler", "phalanx", "submit", "--gpus", "16", "--", *TRAINER.split()).strip()
    until("a job on two containers has saved", lambda: ask("checkpoints", job))
    victim = ask("status", job)["attempts"][0]["nodes"][-1]
    host.podman("kill", victim)
    host.within("scheduler", "phalanx", "wait", job)
    attempts = ask("status", job)["attempts"]
    assert [each["blame"] for each in attempts] == ["node", None], attempts
    say(f"it lost {victim}, and ended on {' and '.join(attempts[-1]['nodes'])}")
    print(host.within("scheduler", "phalanx", "goodput", job))

    for name in ("scheduler", victim):
        host.podman("restart", name)
    until("restarted containers are back", lambda: all(node["state"] == "ready" for node in ask("nodes")))
    assert ask("status", job)["state"] == "succeeded"


def check_units(host: "Host") -> None:
    def shell(script: str) -> str:
        return host.within("scheduler", "sh", "-ec", script).strip()

    def job() -> Any:
        return json.loads(shell("phalanx status 1 --json"))

    def is_ready() -> bool:
        return '"ready"' in shell("phalanx nodes --json")

    def survive(action: str, daemon: str) -> None:
        endpoint = f"cat /var/lib/phalanx/{daemon}/endpoint.json"  # It has the process id.
        before = shell(endpoint)
        shell(f"systemctl {action} phalanx-{daemon}")
        until(f"the {daemon} is back after `{action}`", lambda: shell(endpoint) != before and is_ready())

    host.boot("scheduler")
    until("systemd is up", lambda: shell("systemctl is-active multi-user.target"))
    shell(SET_UP_UNITS)
    until("the agent has joined", is_ready)
    waiter = "id -un; until [ -e finish ]; do sleep 0.1; done"
    shell(f"PHALANX_TOKEN=$(phalanx adduser phalanx) phalanx submit --gpus 8 -- sh -c '{waiter}'")
    until("a job runs", lambda: job()["state"] == "running")
    survive("restart", "agent")
    survive("kill --kill-whom=main --signal=KILL", "agent")
    survive("restart", "scheduler")
    shell("touch finish; phalanx wait 1")
    assert (len(job()["attempts"]), shell("phalanx logs 1").split()[-1]) == (1, "phalanx"), job()
    say("the job ended in its first attempt, and ran as its submitter")


class Host:
    """Its images, containers and volumes are kept apart from any that the machine has."""

    def __init__(self, directory: Path, names: list[str]) -> None:
        self._directory = directory
        self._addresses = {name: f"10.70.70.{index}" for index, name in enumerate(names, 1)}
        self._storage = f"--storage-driver=vfs --root={directory}/storage --runroot={directory}/run".split()

    def build(self) -> None:
        root = self._directory / "root"
        if self.podman("images", "--quiet", BASE) == "":
            say("making the base image")
            shutil.rmtree(root, ignore_errors=True)
            mirror = os.environ.get("DEBIAN_MIRROR", "").split()
            run("debootstrap", "--variant=minbase", f"--include={PACKAGES}", "bookworm", root, *mirror)
            shutil.rmtree(root / "var/cache/apt/archives")
            container = run("buildah", *self._storage, "from", "scratch").strip()
            run("buildah", *self._storage, "add", container, root, "/")
            run("buildah", *self._storage, "config", "--env=PATH=/usr/sbin:/usr/bin", container)
            run("buildah", *self._storage, "commit", "--rm", container, BASE)
            shutil.rmtree(root)
        say("building the image")
        # So that pip trusts a site's own package mirror, if the host does.
        trusted = ssl.get_default_verify_paths().cafile or "/etc/ssl/certs/ca-certificates.crt"
        run(
            *("buildah", *self._storage, "bud", "--isolation=chroot", f"--build-arg=BASE={BASE}"),
            *(["--build-arg=PIP_INDEX_URL"] if "PIP_INDEX_URL" in os.environ else []),
            f"--volume={os.path.realpath(trusted)}:/etc/ssl/certs/ca-certificates.crt:ro",
            *(f"--file={DEPLOY / 'Containerfile'}", f"--tag={IMAGE}", DEPLOY.parent),
        )

    @contextlib.contextmanager
    def network(self) -> Iterator[None]:
        hub = self._namespace("hub")
        with contextlib.ExitStack() as made:
            for namespace in (hub, *map(self._namespace, self._addresses)):
                run("ip", "netns", "add", namespace)
                made.callback(run, "ip", "netns", "delete", namespace)
            run(*f"ip -n {hub} link add hub up type bridge".split())
            for name, address in self._addresses.items():
                own = self._namespace(name)
                run(*f"ip -n {hub} link add {name} up master hub type veth peer eth0 netns {own}".split())
                run(*f"ip -n {own} address add {address}/24 dev eth0".split())
                for device in ("lo", "eth0"):
                    run("ip", "-n", own, "link", "set", device, "up")
            yield

    @contextlib.contextmanager
    def containers(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            for name in self._addresses:
                say(f"the log of {name}")
                subprocess.run(self._podman("logs", "--tail=15", name))
            subprocess.run(self._podman("exec", "scheduler", "journalctl", "--lines=40", "--quiet"))
            raise
        finally:
            self.podman("rm", "--force", "--ignore", "--time=5", *self._addresses)
            self.podman("volume", "prune", "--force")
            self.podman("image", "prune", "--force")

    def start(self, name: str, service: dict[str, Any]) -> None:
        if "depends_on" in service:
            until("", lambda: self.within("scheduler", "phalanx", "nodes", "--json"))
        command = [word.replace("$$", "$") for word in service.get("command", ())]
        self.podman(
            *("run", "--detach", f"--name={name}", f"--hostname={name}", "--http-proxy=false"),
            f"--network=ns:/run/netns/{self._namespace(name)}",
            *("--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024"),
            *(f"--add-host={other}:{address}" for other, address in self._addresses.items()),
            *(["--init"] if service.get("init") else []),
            *(f"--cap-drop={each}" for each in service.get("cap_drop", ())),
            *(f"--security-opt={each}" for each in service.get("security_opt", ())),
            *(f"--env={key}={value}" for key, value in service.get("environment", {}).items()),
            *(f"--volume={DEPLOY / each if each[0] == '.' else each}" for each in service["volumes"]),
            *((BASE, *STAND_INS[name]) if name in STAND_INS else (IMAGE, *command)),
        )
        say(f"started {name}")

    def boot(self, name: str) -> None:
        self.podman(
            *("run", "--detach", f"--name={name}", "--network=none", "--user=root", "--systemd=always"),
            *("--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024"),
            "--env=PHALANX_HOME=/root/.phalanx",
            *(f"--volume={DEPLOY / 'systemd'}:/units:ro", IMAGE, "/lib/systemd/systemd"),
            # Debian's packages would start these.
            *(f"systemd.mask={each}.service" for each in STAND_INS),
        )

    def within(self, name: str, *command: str, check: bool = True) -> str:
        return run(*self._podman("exec", name, *command), check=check)

    def podman(self, *arguments: str) -> str:
        return run(*self._podman(*arguments))

    def _podman(self, *arguments: str) -> list[str]:
        engine = ("--runtime=runc", "--cgroup-manager=cgroupfs", "--events-backend=file")
        return ["podman", *self._storage, f"--tmpdir={self._directory}/tmp", *engine, *arguments]

    def _namespace(self, name: str) -> str:
        return f"phalanx-{os.getpid()}-{name}"


def run(*command: object, check: bool = True) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=COMMAND_S)
    if check and done.returncode:
        raise RuntimeError(f"{' '.join(done.args)} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def until(fact: str, condition: Callable[[], object]) -> None:
    deadline, failure = time.monotonic() + WAIT_S, None
    while time.monotonic() < deadline:
        try:
            if condition():
                return say(fact)
        except RuntimeError as error:  # It may not be up yet.
            failure = error
        time.sleep(1)
    raise TimeoutError(f"not true after {WAIT_S} s: {fact or 'the scheduler answers'}") from failure


def say(text: str) -> None:
    if text:
        print(time.strftime("%H:%M:%S"), text, flush=True)


if __name__ == "__main__":
    main()
