"""A Lightning script that knows nothing of Phalanx.

It has dropout, shuffling, accumulation and noisy data.
"""

import argparse
import gc
import hashlib
import os
import random
import time
from pathlib import Path

gc.disable()  # Otherwise each start and exit takes a second to look through the libraries.
import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler, default_collate, random_split

gc.freeze()
gc.enable()
parser = argparse.ArgumentParser()
parser.add_argument("--arguments", type=eval, default={})
parser.add_argument("--loader", type=eval, default={})
parser.add_argument("--stages", type=int, default=1)
parser.add_argument("--unseeded", action="store_true")
parser.add_argument("--best", action="store_true")
parser.add_argument("--random-targets", action="store_true")
parser.add_argument("--in-place", action="store_true")
parser.add_argument("--reloading", action="store_true")
parser.add_argument("--early", action="store_true")
parser.add_argument("--overwrite", action="store_true")
options = parser.parse_args()


class Noisy(Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        target = torch.rand(1) if options.random_targets else torch.tensor([index / 48])
        return torch.arange(4.0).add(index).sin() + 0.1 * torch.randn(4), target


class InPlace(Sampler):
    def __init__(self, data):
        self.order = list(range(len(data)))

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


def mixing(samples, history=[]):  # noqa: B006
    """Only loading every batch again gives a worker this history."""
    inputs, targets = default_collate(samples)
    history.append(inputs)
    return inputs + 0.1 * history[0], targets


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.batches = 0

    def on_train_epoch_start(self):
        self.losses = []

    def training_step(self, batch, index):
        self.batches += 1
        loss = nn.functional.mse_loss(self.layers(batch[0]), batch[1]) * min(1, self.batches / 20)
        self.losses.append(loss.item())
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def on_before_optimizer_step(self, optimizer):
        self.print("took step", self.global_step + 1, flush=True)
        while os.path.exists(f"hold-{self.global_step + 1}"):
            time.sleep(0.01)

    def on_train_epoch_end(self):
        losses = sorted((name, float(each)) for name, each in self.trainer.callback_metrics.items())
        self.print("epoch", len(self.losses), losses, flush=True)

    def validation_step(self, batch, index):
        self.log("val_loss", nn.functional.mse_loss(self.layers(batch[0]), batch[1]), sync_dist=True)

    def val_dataloader(self):
        return DataLoader([(torch.ones(4), torch.ones(1))] * 2, 2, num_workers=1, persistent_workers=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "loss"}}


if not options.unseeded:
    lightning.seed_everything(1)
training, validation = random_split(Noisy(), [44, 4])
model = Model()
for stage in range(options.stages):
    epochs = int(Path("epochs").read_text()) if stage == 0 and Path("epochs").exists() else 3
    usual = {"max_epochs": epochs, "accumulate_grad_batches": 3, "enable_progress_bar": False}
    if options.best:  # The worst is taken for the best, so that it is an early one.
        keeper = lightning.pytorch.callbacks.ModelCheckpoint(monitor="val_loss", mode="max")
        usual |= {"callbacks": [keeper], "default_root_dir": os.environ.get("OUT")}
    if options.early:
        usual["callbacks"] = [lightning.pytorch.callbacks.EarlyStopping("val_loss", 10.0, patience=1)]
    if options.overwrite:
        usual["callbacks"] = [lightning.pytorch.callbacks.ModelCheckpoint(filename="model")]
    trainer = lightning.Trainer(**{**usual, "enable_model_summary": False, **options.arguments})
    if trainer.is_global_zero:
        print("validates on", validation.indices, flush=True)
    workers = options.loader if "persistent_workers" in options.loader else {}
    validating = [] if options.reloading else [DataLoader(validation, 2, **workers)]
    order = {"sampler": InPlace(training), "collate_fn": mixing} if options.in_place else {"shuffle": True}
    trainer.fit(model, DataLoader(training, 2, **order, **options.loader), *validating)
if options.best:
    trainer.validate(model, DataLoader(validation, 2), ckpt_path="best", verbose=False)
    assert "epoch=2" not in keeper.best_model_path
if trainer.is_global_zero:
    weights = b"".join(each.numpy().tobytes() for each in model.state_dict().values())
    print("weights", hashlib.sha256(weights).hexdigest(), trainer.global_step, trainer.world_size, flush=True)
