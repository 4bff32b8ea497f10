"""Records what this release stores: `python -m tests.compatibility.record FILE`, for a new FILE in `stored/`.

Run it when a stored format gets a new version, and leave the older recordings as they are. A testbed is
used until each table and file holds something, and then all of it loses power under a running job.
"""

import json
import re
import socket
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from phalanx_common import invitation
from phalanx_common.credentials import Credentials
from phalanx_proto.transport import TOKEN_PREFIX, digest
from tests.compatibility import archive
from tests.support.live import LiveCluster, until

CLUSTER = """
nodes:
  - name: owned
    names: "gpu[01-03]"
    accelerator: H100
    site: east
    levels: {pod: 1}
    crossconnect: {level: pod, ports: 2, port_gbps: 3200, switch_time: 100ms}
    price: 3
sites: {east: {gbps: 100}, west: {gbps: 100}}
datasets: {text: {size: 1G, at: [west]}}
staging: {command: "true"}
"""
# Nothing expires for ten years, which is the longest that a setting may say.
SETTINGS = (
    *("history=3650d", "limits.audit=3650d", "probe=3s", "patience_min=20s"),
    *("teams.vision.weight=2", "teams.vision.members=*"),
)
TRAINER = """
import json, os, time
from phalanx import job

start = job.latest()
print("from", start and json.loads((start.path / "rank-0" / "state.json").read_text()), flush=True)
for step in range(start.step + 1 if start else 1, 10**6):
    time.sleep(0.02)
    job.report_step(step)
    if step == 3:
        with job.save(step) as folder:
            (folder / "state.json").write_text(json.dumps({"step": step}))
    if os.path.exists("finish"):
        break
"""
# A blank scratch disk is named by its size.
NOT_STORED = re.compile(r"daemon\.log|pid\.json|endpoint\.json|.*lock|.*-(wal|shm)|\d+")
QUESTIONS = ("status 1", "status 2", "status 3", "goodput 1", "logs 1", "maintenance", "datasets", "tokens")


def main(target: Path) -> None:
    with tempfile.TemporaryDirectory() as folder, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))  # It never listens, so a message stays stored.
        webhook = f"notify.webhook=http://127.0.0.1:{deaf.getsockname()[1]}/"
        cluster = LiveCluster(root := Path(folder).resolve())
        try:
            _use(cluster, webhook)
            answers = {each: json.loads(cluster.cli(*each.split(), "--json").stdout) for each in QUESTIONS}
            (root / "answers.json").write_text(json.dumps(answers))
            cluster.bed._kill(cluster.bed.directory)
            files = [
                each for each in root.rglob("*") if each.is_file() and not NOT_STORED.fullmatch(each.name)
            ]
            text = archive.pack(root, files).replace(webhook, "notify.domain=example.org")
        finally:
            cluster.close()
    for number, secret in enumerate(dict.fromkeys(re.findall(rf"{TOKEN_PREFIX}\w+", text))):
        example = f"example-token-{number}"
        text = text.replace(secret, example).replace(digest(secret), digest(example))
    text = text.replace(Path("/proc/sys/kernel/random/boot_id").read_text().strip(), "an-earlier-boot")
    invited = invitation.write(Credentials("127.0.0.1:7070", "example-token"))
    target.write_text(f"{text}==> invitation <==\n{invited}\n")


def _use(cluster: LiveCluster, webhook: str) -> None:
    (cluster.work / "cluster.yaml").write_text(CLUSTER)
    (cluster.work / "train.py").write_text(TRAINER)
    flags = [f"--set={each}" for each in (*SETTINGS, webhook)]
    started = cluster.cli("up", "--detach", "--cluster-file=cluster.yaml", *flags)
    assert started.returncode == 0, started.stderr
    client = cluster.client = cluster.bed.client()

    def submit(*command: str, **keys: object):
        return cluster.submit(*command, clean_env=True, env={"PATH": "/usr/bin:/bin"}, **keys)

    steps = "for step in $(seq 40); do echo step $step; sleep 0.02; done"
    timed = {"step_pattern": r"step (\d+)", "workload": {"preset": "llama3-8b"}}
    cluster.wait(submit("sh", "-c", steps, gpus=8, data=["text"], team="vision", **timed))
    cluster.wait(submit("sh", "-c", "echo no >&2; exit 3", retries=1, notify="fail"))
    cluster.wait(client.cancel(submit("sleep", "600", nodes=3, gpus_per_node=8).id))
    training = submit(
        sys.executable, "train.py", nodes=2, gpus_per_node=8, checkpoint_dir="saves", name="train"
    )
    cluster.wait_for(training, lambda now: now.checkpoint_step)
    submit("true", array="0-1", after_ok=[training.id], name="after")
    spare = next(each.name for each in client.nodes() if not each.jobs)
    cluster.bed.fault(spare, "xid:48")
    until(lambda: cluster.node(spare).holds)
    client.add_window(spare, start=datetime(2036, 1, 1, tzinfo=UTC), duration="1h", reason="firmware")
    client.set_power_limit("site", "east", "90kW")
    client.add_token("ada", max_priority=2)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
