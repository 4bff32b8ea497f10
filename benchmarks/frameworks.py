"""Real frameworks on a testbed: what a drain and a fault do to their weights, and what the adapters cost.

    python -m benchmarks.frameworks [ROW...]

It needs PyTorch, the `frameworks` extra, JAX and Orbax. As root it runs in a network namespace of its own.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from benchmarks.support import figures, isolation, scratch
from phalanx.job.adapters import attributes
from phalanx.job.position import Position
from phalanx_common.code import places, snapshots
from tests.frameworks import disturbing
from tests.support.live import LiveCluster

TWO_NODES = {"nodes": 2, "gpus_per_node": 1}
STORIES = {
    "accelerate": (
        ["-m", "accelerate.commands.launch", "accelerate_script.py"],
        TWO_NODES | {"drained_in": 5},
    ),
    "jax": (["jax_script.py"], TWO_NODES | {"drained_in": 2}),
    "fsdp2": (["keep_script.py", "--wrap", "fsdp"], TWO_NODES),
    "ddp": (["keep_script.py", "--wrap", "ddp"], TWO_NODES),
    "lightning-on-two-nodes": (["lightning_script.py"], TWO_NODES),
    "trainer-on-four-gpus": (
        ["trainer_script.py", "--arguments", "{'num_train_epochs': 4}"],
        {"nodes": 2, "gpus_per_node": 2},
    ),
}
LARGE_DATA: dict[str, Callable[[], object]] = {
    "1,280,000 file names with labels": lambda: [
        (f"/data/{each}.jpg", each % 1000) for each in range(1_280_000)
    ],
    "500,000 small dictionaries": lambda: [{"text": str(each), "ids": [1, 2]} for each in range(500_000)],
    "50,000 lists of 512 tokens": lambda: [list(range(512)) for _ in range(50_000)],
    "120,000 rows of three small tensors": lambda: [tuple(torch.ones(3, 128)) for _ in range(120_000)],
    "an array of 4 GiB": lambda: np.ones(4 << 30, np.uint8),
}
STEP_S = 0.1
# A step does next to nothing, so the time between two is the framework's own cost, and the adapter's.
TIMED = {
    "Trainer": """
import time, torch, transformers
class Model(torch.nn.Linear):
    def forward(self, x):
        print("at", time.perf_counter())
        return {"loss": super().forward(x).sum()}
arguments = transformers.TrainingArguments("out", max_steps=2000, disable_tqdm=True, save_strategy="no")
transformers.Trainer(Model(4, 1), arguments, train_dataset=[{"x": torch.ones(4)}] * 16000).train()
""",
    "Lightning": """
import time, torch, lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, batch):
        print("at", time.perf_counter())
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
trainer = lightning.Trainer(max_steps=2000, enable_progress_bar=False, enable_checkpointing=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(16000, 4), 8))
""",
}


def main() -> None:
    rows = {**dict.fromkeys(STORIES, story), "resharding": resharding, "cost": cost, "submission": submission}
    rows |= {"large-data": large_data, "replay": replay}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"Any of: {', '.join(rows)}.")
    chosen = parser.parse_args().rows or list(rows)
    if unknown := set(chosen) - rows.keys():
        parser.error(f"there is no row {min(unknown)}")
    print(figures.processor())
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]  # JAX would send its own ranks' calls through a proxy.
    with isolation.namespace():
        for name in chosen:
            with scratch.directory() as root:
                cluster = LiveCluster(root)
                try:
                    cluster.up(nodes=4, scheduler_settings=disturbing.SETTINGS)
                    print(f"{name}: {rows[name](cluster, name)}", flush=True)
                finally:
                    cluster.close()


def story(cluster: LiveCluster, name: str) -> str:
    arguments, size = STORIES[name]
    is_keep = arguments[0] == "keep_script.py"
    python = sys.executable if is_keep else disturbing.python_without_phalanx(cluster.work.parent / "venv")
    outcome = disturbing.drain_and_fault(cluster, [python, *arguments], **size)
    attempts = ", ".join(f"{each.cause} from step {each.resumed_step}" for each in outcome.job.attempts)
    return (
        f"weights {'identical' if outcome.calm == outcome.disturbed else 'DIFFERENT'} on "
        f"{outcome.calm.split()[-1]} ranks; the drain cost {outcome.redone_after_drain} steps; {attempts}"
    )


def resharding(cluster: LiveCluster, _: str) -> str:
    (cluster.work / "job").mkdir()
    (cluster.work / "job/hold-1").touch()
    job = disturbing.submit(cluster, "job", [sys.executable, *STORIES["fsdp2"][0]], **TWO_NODES)
    disturbing.ask_and_release(cluster, job, 1, lambda _: cluster.client.pause(job.id))
    cluster.wait_for(job, lambda job: job.state == "paused")
    cluster.client.update(job.id, nodes=3)
    cluster.client.resume(job.id)
    ranks = disturbing.weights_of(cluster, job).split()[-1]
    stopped, began = (disturbing.said(cluster, job, words)[-1] for words in ("stopped at", "began at"))
    return (
        f"FSDP2 saved on 2 ranks and loaded {'the same' if stopped == began else 'OTHER'} weights on {ranks}"
    )


def cost(cluster: LiveCluster, _: str) -> str:
    def step_s(script: str, **keys: bool) -> float:
        job = cluster.wait(cluster.submit(sys.executable, "-c", script, env={"OMP_NUM_THREADS": "1"}, **keys))
        assert job.state == "succeeded" and bool(job.attempts[0].adapter) != bool(keys), cluster.output(job)
        times = list(map(float, re.findall(r"^at (.*)", cluster.output(job), re.MULTILINE)))
        return (times[-1] - times[100]) / (len(times) - 101)

    results = []
    for name, script in TIMED.items():
        added_s = step_s(script) - step_s(script, no_adapters=True)
        share = added_s / STEP_S
        results.append(f"{name} {1000 * added_s:.2f} ms a step, {share:.2%} ({figures.verdict(share, 0.01)})")
    return "; ".join(results)


def large_data(*_: object) -> str:
    def look_s(data: object) -> float:
        owners = attributes.of_callbacks([SimpleNamespace(read=lambda: data)])
        own = attributes.Attributes(torch.nn.Linear(2, 2), lambda: owners, list, Position())
        return statistics.median(timeit.repeat(own.capture, number=1, repeat=3))

    return "; ".join(f"{name} {look_s(make()):.2f} s" for name, make in LARGE_DATA.items())


class Augmented:
    def __len__(self) -> int:
        return 16_000

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(0.002)  # It stands for reading and decoding an image.
        return index + torch.rand(())


def replay(*_: object) -> str:
    def begin() -> Callable[[], object]:
        return iter(loader).__next__

    loader, position = torch.utils.data.DataLoader(Augmented(), 8, True, num_workers=2), Position()
    position.begin_epoch([loader])
    next_batch, began_s = begin(), time.perf_counter()
    for _ in range(1900):
        position.fetch(next_batch)
    saved, saved_s = position.state(), time.perf_counter()
    match = Position().resume(saved, [loader], begin, lambda match: match)
    return (
        f"1,900 augmented batches took {saved_s - began_s:.1f} s to load, and resuming after them "
        f"{time.perf_counter() - saved_s:.2f} s; the match is {match.name.lower()}"
    )


def submission(cluster: LiveCluster, _: str) -> str:
    for number in range(2000):
        path = Path(cluster.work, f"package{number // 50}/module{number}.py")
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"# {number}\n" * 1000)
    who = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.org"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Begin"]):
        subprocess.run(["git", *who, *arguments], cwd=cluster.work, check=True)
    times_s = []
    for _ in range(12):
        began_s = time.perf_counter()
        snapshots.take(places.Invocation(str(cluster.work), ["true"]))
        times_s.append(time.perf_counter() - began_s)
    later_s = statistics.median(times_s[1:])
    return (
        f"2,000 files in git add {1000 * times_s[0]:.0f} ms the first time, and {1000 * later_s:.0f} ms once "
        f"they are unchanged ({figures.verdict(later_s, 0.1)})"
    )


if __name__ == "__main__":
    main()
