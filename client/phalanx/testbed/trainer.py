"""A real data-parallel training job in pure Python: `python -m phalanx.testbed.trainer`.

A small network learns which points of a square lie inside a circle. At each step every rank takes the
gradient on its own batch, and rank 0 adds them up and sends the sum back. A batch depends only on the seed,
the step and the rank, and the sum is always taken in rank order. So a run that was interrupted any number of
times ends with the very same weights as one that was not.
"""

import argparse
import json
import math
import os
import random
import sys
import time
from array import array
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from phalanx import job
from phalanx.job import api
from phalanx.job.star import Star
from phalanx.testbed.device import DeviceError, Devices

HIDDEN = 8
WEIGHTS = 4 * HIDDEN + 1  # Each hidden unit has two inputs, a bias and an output; then the output's bias.
BATCH = 32
LEARNING_RATE = 0.15
MOMENTUM = 0.9
PEER_TIMEOUT_S = 600.0


def main() -> None:
    options = _parse_options()
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    process = api.this_process()
    checkpoint = process.latest() if options.snapshots else job.latest()
    model = Model.load(checkpoint.folder(0)) if checkpoint else Model.new(options.seed)
    done = checkpoint.step if checkpoint else 0
    devices, ranks, snapshots = Devices(), Ranks(rank, world_size), None
    if options.snapshots and process.environment.holder:
        from phalanx.job.snapshots import Order, Snapshots

        snapshots = Snapshots(process.environment, ranks, process.reporter)
        process.agreement.decide_snapshot = snapshots.decide
        if found := snapshots.restore(newer_than=done):
            done, model = found[0], Model(**json.loads(bytes(found[1]).rstrip(b"\0")))
        process.reporter.send("resumed", done, path=None, **({"memory": 1} if found else {}))
    _say(f"rank {rank} starting at step {done}")

    for step in range(done + 1, options.steps + 1):
        time.sleep(options.input_s)
        began_s = time.monotonic()
        loss, gradient = model.gradient(random.Random(f"{options.seed} {step} {rank}"))
        if not devices.compute(options.step_s):
            sys.exit(f"rank {rank}: the loss is NaN at step {step}")
        compute_s = time.monotonic() - began_s

        devices.exchange(options.step_s)
        loss, *gradient = ranks.average([loss, *gradient])
        model.update(gradient)
        job.report_step(step, compute_s=compute_s, input_s=options.input_s)
        if rank == 0:
            _say(f"step {step} loss {loss:.4f}")
        if job.should_save(step, every_steps=options.save_every):
            _save(step, model, ranks)
        if snapshots and (order := process.agreement.snapshot_order):
            snapshots.obey(Order(*order), step, partial(_Padded, model, options.snapshot_mib))
        if job.should_stop() and step < options.steps:
            return

    if rank == 0:
        _publish(model, options.result)
    ranks.wait_for_all()  # No rank may call the job finished before its result exists.
    job.finished()
    if snapshots:
        snapshots.close()


class Model:
    """One hidden layer of tanh units and a logistic output, trained by SGD with momentum."""

    def __init__(self, weights: list[float], velocity: list[float]) -> None:
        self.weights = weights
        self.velocity = velocity

    @classmethod
    def new(cls, seed: int) -> "Model":
        draw = random.Random(seed)
        return cls([draw.uniform(-1, 1) for _ in range(WEIGHTS)], [0.0] * WEIGHTS)

    @classmethod
    def load(cls, folder: Path) -> "Model":
        return cls(**json.loads((folder / "model.json").read_text()))

    def save(self, folder: Path) -> None:
        (folder / "model.json").write_text(json.dumps(vars(self)))

    def gradient(self, data: random.Random) -> tuple[float, list[float]]:
        """The mean cross-entropy on one batch, and its gradient."""
        units = [self.weights[4 * unit : 4 * unit + 4] for unit in range(HIDDEN)]
        loss, gradient = 0.0, [0.0] * WEIGHTS
        for _ in range(BATCH):
            x, y = data.uniform(-2, 2), data.uniform(-2, 2)
            inside = x * x + y * y < 2.5
            hidden = [math.tanh(from_x * x + from_y * y + bias) for from_x, from_y, bias, _ in units]
            logit = self.weights[-1] + math.fsum(units[unit][3] * value for unit, value in enumerate(hidden))
            loss += max(logit, 0) - logit * inside + math.log1p(math.exp(-abs(logit)))
            error = (1 + math.tanh(logit / 2)) / 2 - inside
            for unit, value in enumerate(hidden):
                back = error * units[unit][3] * (1 - value * value)
                for place, slope in enumerate((back * x, back * y, back, error * value)):
                    gradient[4 * unit + place] += slope
            gradient[-1] += error
        return loss / BATCH, [slope / BATCH for slope in gradient]

    def update(self, gradient: list[float]) -> None:
        for index, slope in enumerate(gradient):
            self.velocity[index] = MOMENTUM * self.velocity[index] + slope
            self.weights[index] -= LEARNING_RATE * self.velocity[index]


class _Padded:
    """A model as a snapshot has it, with zeros that stand in for a larger one."""

    def __init__(self, model: Model, mib: int) -> None:
        self._text = json.dumps(vars(model)).encode().ljust(4096, b"\0")
        self.size = len(self._text) + (mib << 20)

    def write(self, view: memoryview) -> None:
        view[: len(self._text)] = self._text


class Ranks:
    """The collectives, all by way of rank 0."""

    def __init__(self, rank: int, world_size: int) -> None:
        self.rank = rank
        self.size = world_size
        self._star = None
        if world_size > 1:
            self._star = Star.gather(
                (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])),
                rank,
                world_size,
                purpose="the trainer",
                group=f"job {os.environ.get('PHALANX_JOB_ID')}, attempt {os.environ.get('PHALANX_ATTEMPT')}",
                key=os.environ.get("PHALANX_SAVE_KEY", ""),
                timeout_s=PEER_TIMEOUT_S,
                silence_s=PEER_TIMEOUT_S,
            )

    def average(self, values: list[float]) -> list[float]:
        if self._star is None:
            return values
        mine = array("d", values).tobytes()
        if self.rank != 0:
            self._star.send(mine)
            return array("d", self._star.receive(0, len(mine))).tolist()
        others = [array("d", self._star.receive(peer, len(mine))) for peer in range(1, self.size)]
        mean = [math.fsum(column) / self.size for column in zip(values, *others, strict=True)]
        self._star.send(array("d", mean).tobytes())
        return mean

    def exchange(self, value: Any, decide: Callable[[list[Any]], list[Any]]) -> Any:
        import pickle

        def send(star: Star, item: Any) -> None:
            star.send(len(data := pickle.dumps(item)).to_bytes(4, "big") + data)

        def receive(star: Star, peer: int) -> Any:
            return pickle.loads(star.receive(peer, int.from_bytes(star.receive(peer, 4), "big")))

        if self._star and self.rank:
            send(self._star, value)
            return receive(self._star, 0)[self.rank]
        answers = decide([value, *(receive(self._star, peer) for peer in range(1, self.size) if self._star)])
        if self._star:
            send(self._star, answers)
        return answers[0]

    def wait_for_all(self) -> None:
        self.average([0.0])


def _save(step: int, model: Model, ranks: Ranks) -> None:
    with job.save(step) as folder:
        if ranks.rank == 0:  # Every rank has the same model.
            model.save(folder)
    ranks.wait_for_all()  # Only so that the next line is true: the last rank to finish commits.
    if ranks.rank == 0:
        _say(f"saved step {step}")


def _publish(model: Model, result: Path | None) -> None:
    import hashlib  # Not at the top, where every restart would wait for it.

    text = json.dumps(model.weights)
    if result:
        temporary = result.with_name(f".{result.name}.{os.urandom(4).hex()}")
        temporary.write_text(text)
        temporary.replace(result)
    _say(f"weights sha256 {hashlib.sha256(text.encode()).hexdigest()}")


def _say(line: str) -> None:
    sys.stdout.write(f"{line}\n")  # In one piece, as ranks may share the stream.
    sys.stdout.flush()


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a small network across the ranks of a job.")
    parser.add_argument("--steps", type=int, default=200, metavar="N", help="steps to train (default: 200)")
    parser.add_argument("--step-s", type=float, default=0.0, metavar="X", help="simulated seconds per step")
    parser.add_argument("--input-s", type=float, default=0.0, metavar="X", help="seconds of waiting for data")
    parser.add_argument("--save-every", type=int, metavar="N", help="steps per save (default: as advised)")
    parser.add_argument("--result", type=Path, metavar="FILE", help="where to write the final weights")
    parser.add_argument("--seed", type=int, default=0, help="chooses the first weights and the data")
    parser.add_argument(
        "--snapshots", action="store_true", help="also keep the state in memory, on two nodes"
    )
    parser.add_argument("--snapshot-mib", type=int, default=0, metavar="N", help="pad each rank's snapshot")
    options = parser.parse_args()
    if options.steps < 0 or not (options.step_s >= 0 and options.input_s >= 0):
        parser.error("--steps, --step-s and --input-s cannot be negative")
    if options.save_every is not None and options.save_every < 1:
        parser.error("--save-every must be at least 1")
    return options


if __name__ == "__main__":
    try:
        main()
    except (ConnectionError, TimeoutError, DeviceError, job.FencedError) as error:
        sys.exit(f"rank {os.environ.get('RANK', 0)}: {error}")
