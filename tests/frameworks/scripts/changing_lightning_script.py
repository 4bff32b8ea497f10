"""A Lightning script whose data, layers, optimizer and metrics all change from epoch to epoch."""

import dataclasses
import hashlib
import sys
import threading

import lightning
import torch
import torchmetrics
from lightning.pytorch import callbacks
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchmetrics import wrappers


class Data(lightning.LightningDataModule):
    def __init__(self, batch_size=2):
        super().__init__()
        self.save_hyperparameters()
        self.is_made = False
        self.rows, self.loaders, self.batches = TensorDataset(torch.randn(16, 4), torch.randn(16)), 0, 0

    def train_dataloader(self):
        self.loaders += 1
        self.is_made = True
        chosen = torch.randperm(16)[: 8 + self.loaders + self.trainer.current_epoch].tolist()
        return DataLoader(Subset(self.rows, chosen), self.hparams.batch_size, shuffle=True)

    def on_after_batch_transfer(self, batch, _):
        self.batches += 1
        return batch[0] + 1 / self.batches, batch[1]


@dataclasses.dataclass(slots=True)
class Weight:
    value: float = 1.0


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.weight = nn.Linear(4, 8).requires_grad_(False), Weight()
        self.head = nn.Sequential(nn.Dropout(0), nn.Linear(8, 1), nn.Flatten(0))
        errors = [torchmetrics.MeanSquaredError(), torchmetrics.MeanAbsoluteError()]
        self.errors = wrappers.MetricTracker(torchmetrics.MetricCollection(errors), maximize=False)
        self.recent = wrappers.Running(torchmetrics.MeanMetric(), window=3)

    def on_train_start(self):
        self.loss = nn.MSELoss()
        assert self.trainer.datamodule.is_made

    def on_train_epoch_start(self):
        self.errors.increment()
        if self.current_epoch == 1:
            self.optimizers().optimizer.add_param_group({"params": self.body.requires_grad_().parameters()})

    def training_step(self, batch, index):
        self.print("took step", self.global_step + 1, flush=True)
        self.weight.value *= 0.9
        self.errors.update((guess := self.head(self.body(batch[0]))).detach(), batch[1])
        self.recent.update((loss := self.loss(guess, batch[1])).detach())
        return loss * self.weight.value

    def on_train_epoch_end(self):
        print("epoch", self.errors.best_metric(return_step=True), self.recent.compute())
        self.head[0].p += 0.1
        self.trainer.datamodule.hparams.batch_size += self.current_epoch == 1

    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters(), 0.01)


class Locking(lightning.Callback):
    """A lock cannot be saved."""

    lock = None

    def on_train_epoch_start(self, trainer, module):
        self.lock = threading.Lock()

    def on_train_batch_end(self, *_):
        assert not self.lock.locked()


lightning.seed_everything(1)
model = Model()
lightning.Trainer(
    max_epochs=5,
    reload_dataloaders_every_n_epochs=2,
    callbacks=[Locking(), *([callbacks.ModelPruning("l1_unstructured")] if "--prune" in sys.argv else [])],
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
).fit(model, Data())
weights = hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in model.parameters()))
print("weights", weights.hexdigest())
