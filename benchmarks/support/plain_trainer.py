"""The testbed's trainer as an unchanged script would have it: it writes its own checkpoint files."""

import itertools
import os
import pickle
import random
import time
from pathlib import Path

from phalanx.testbed.trainer import Model, Ranks

STEP_S = 0.1
SAVE_EVERY = 5


def main() -> None:
    rank = int(os.environ["RANK"])
    checkpoint = Path(os.environ["PHALANX_CHECKPOINT_DIR"], "model.pickle")
    done, model = pickle.loads(checkpoint.read_bytes()) if checkpoint.exists() else (0, Model.new(seed=0))
    ranks = Ranks(rank, int(os.environ["WORLD_SIZE"]))
    os.write(1, f"rank {rank} starting at step {done}\n".encode())

    for step in itertools.count(done + 1):
        _, gradient = model.gradient(random.Random(f"{step} {rank}"))
        time.sleep(STEP_S)
        model.update(ranks.average(gradient))
        if rank == 0 and step % SAVE_EVERY == 0:
            fresh = checkpoint.with_suffix(".new")
            fresh.write_bytes(pickle.dumps((step, model)))
            fresh.replace(checkpoint)
            os.write(1, f"saved step {step}\n".encode())


if __name__ == "__main__":
    try:
        main()
    except ConnectionError as error:
        raise SystemExit(str(error)) from None
