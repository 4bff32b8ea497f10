"""A Lightning script that keeps state wherever Lightning does not save it, and prints all of it at its end.

OUT names its output folder.
"""

import hashlib
import os
import random
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch import callbacks, loggers
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Shards(Dataset):
    """It has one shard in memory."""

    def __init__(self):
        self.epoch, self.shard, self.rows = 0, -1, None

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if self.shard != index // 4:
            self.shard, self.rows = index // 4, torch.arange(16.0).view(4, 4).add(index // 4).sin()
        return self.rows[index % 4] + self.epoch, torch.tensor([index / 8])


class Shuffling:
    passes = 0

    def __len__(self):
        return 8

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(8), 8))


class Average:
    def __init__(self, model):
        self.weights = {name: each.detach().clone() for name, each in model.named_parameters()}

    def update(self, model):
        for name, each in model.named_parameters():
            self.weights[name] = 0.9 * self.weights[name] + 0.1 * each.detach()


class Annealed(nn.Linear):
    calls = 0

    def forward(self, inputs):
        self.calls += self.training
        return super().forward(inputs) / (1 + self.calls / 10)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Annealed(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
        self.average = Average(self.layers)

    def on_train_epoch_start(self):
        data.epoch = self.current_epoch

    def training_step(self, batch, index):
        self.print("took step", self.global_step + 1, flush=True)
        self.average.update(self.layers)
        self.log("loss", loss := nn.functional.mse_loss(self.layers(batch[0]), batch[1]))
        return loss

    def validation_step(self, batch, index):
        self.log("age", float(self.current_epoch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def digest():
    tensors = [*model.parameters(), *model.average.weights.values()]
    return hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in tensors)).hexdigest()[:12]


lightning.seed_everything(1)
data, validation, model = Shards(), DataLoader(Shards(), 8), Model()
keeper = callbacks.ModelCheckpoint(monitor="age", save_top_k=2, save_last=sys.argv[1] == "file" or "link")
trainer = lightning.Trainer(
    max_epochs=4,
    callbacks=[keeper, callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2)],
    logger=loggers.CSVLogger(os.environ["OUT"], flush_logs_every_n_steps=4),
    log_every_n_steps=1,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(model, DataLoader(data, 2, sampler=Shuffling()), validation)
results = [
    digest(),
    Path(trainer.logger.log_dir, "metrics.csv").read_text(),
    sorted(os.listdir(keeper.dirpath)),
]
for checkpoint in ("best", "last"):
    trainer.validate(model, validation, ckpt_path=checkpoint, verbose=False)
    results.append(digest())
print("weights", results)
