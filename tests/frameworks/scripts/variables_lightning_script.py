"""A Lightning script that keeps its state in global variables, closures, hooks and data."""

import argparse
import copy
import functools
import hashlib
import itertools
import os
import random

import lightning
import numpy
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler


class Config:
    scale = 1.0


class Rows(Dataset):
    def __init__(self):
        self.inputs, self.labels = torch.randn(12, 4), torch.randn(12, 1)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        global shard, shard_number
        if shard_number != index // 6:
            shard, shard_number = memoryview(bytes([index // 6])), index // 6  # It cannot be saved.
        return self.inputs[index] * Config.scale + noise.normal() + shard[0], self.labels[index]


class Shuffling(Sampler):
    def __init__(self):
        self.order = list(range(12))

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


def counter():
    count = 0

    def count_on():
        nonlocal count
        count += 1
        return count

    return count_on


def fading(layer, inputs, output, state):
    state["calls"] += 1
    return output * (1 + 1 / state["calls"])


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.loss = nn.Linear(4, 8), nn.Linear(8, 1), nn.HuberLoss()
        self.options, self.stage, self.weigh = options, STAGES[0], lambda loss: loss
        self.body.register_forward_hook(functools.partial(fading, state={"calls": 0}))
        self.other_loss, self.criterion = nn.L1Loss(), self.loss
        self.register_buffer("centre", None)

    def on_train_epoch_start(self):
        global log
        log = open("log", "a")  # noqa: SIM115

    def training_step(self, batch, index):
        global steps, average
        self.print("took step", steps := steps + 1, flush=True)
        log.write("step\n")
        assert self.options is options and options.pid == os.getpid()
        Config.scale, options.rate = Config.scale * 0.95, options.rate * 0.9
        features = self.body(batch[0])
        self.centre = features.detach().mean(0) + (0 if self.centre is None else self.centre / 2)
        loss = self.criterion(self.head(features - self.centre), batch[1])
        average = average or copy.deepcopy(self.head).requires_grad_(False)
        average.weight.lerp_(self.head.weight.detach(), 0.1)
        if hasattr(self, "teacher"):
            loss += (self.teacher(features) - average(features)).square().mean()
        losses.append(loss.item())
        weight = self.options.rate + sum(losses) / (slow() + fast() * fast()) + next(turns) / 9
        return self.weigh(loss) * weight * self.stage["weight"] * STAGES[0]["weight"]

    def on_train_epoch_end(self):
        rows.labels[self.current_epoch] *= -1
        if self.current_epoch == 0:
            self.teacher, factor = copy.deepcopy(self.head).requires_grad_(False), torch.rand(1)
            self.handle = self.head.register_forward_hook(lambda layer, inputs, output: output * factor)
            torch.save(factor, f"{results}/factor.pt")
            self.stage, self.weigh = STAGES[1], lambda loss: loss * self.current_epoch
            self.loss.delta, self.trainer.gradient_clip_val = 0.1, 0.5
        elif self.current_epoch == 1:
            self.body = nn.Sequential(self.body, nn.Tanh(), grown := nn.Linear(8, 8))
            self.optimizers().optimizer.add_param_group({"params": grown.parameters()})
        elif self.current_epoch == 2:
            self.handle.remove()
            self.trainer.train_dataloader.batch_sampler.batch_size = 2
            self.criterion = self.other_loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, 0.9)


lightning.seed_everything(1)
STAGES = [{"weight": 1.0}, {"weight": 0.5}]
options, noise = argparse.Namespace(rate=1.0, pid=os.getpid()), numpy.random.default_rng(1)
steps, losses, average, log, shard, shard_number = 0, [], None, None, None, -1
slow, fast, turns = counter(), counter(), itertools.cycle(range(7))
os.mkdir(results := f"results-{os.getpid()}")
rows, model = Rows(), Model()
lightning.Trainer(
    max_epochs=4,
    gradient_clip_val=9,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
).fit(model, DataLoader(rows, 3, sampler=Shuffling()))
weights = hashlib.sha256(b"".join(each.numpy().tobytes() for each in model.state_dict().values()))
print("weights", weights.hexdigest(), steps, len(losses), torch.load(f"{results}/factor.pt"))
