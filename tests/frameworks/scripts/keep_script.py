"""A hand-written loop under `keep`, on one rank or several, with DDP or FSDP2."""

import argparse
import gc
import hashlib
import importlib.util
import os
import time

gc.disable()  # Otherwise each start and exit takes a second to look through the libraries.
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from phalanx.job.torch import keep

gc.freeze()
gc.enable()
parser = argparse.ArgumentParser()
parser.add_argument("--wrap", choices=["ddp", "fsdp"])
parser.add_argument("--endless", action="store_true", help="Count steps, and not epochs.")
parser.add_argument("--wide", action="store_true", help="Have tensors that the ranks split among them.")
options = parser.parse_args()

torch.manual_seed(1)
data = TensorDataset(torch.randn(24, 4), torch.randn(24, 2))
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 2))
if options.wide:
    model = nn.Sequential(nn.Linear(4, 600), nn.BatchNorm1d(600), nn.Linear(600, 600), nn.Linear(600, 2))
sampler = None
if options.wrap:
    dist.init_process_group("gloo")
    sampler = DistributedSampler(data)
if options.wrap == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
elif options.wrap:
    from torch.distributed.fsdp import fully_shard

    fully_shard(model)
loader = DataLoader(data, 3, shuffle=sampler is None, sampler=sampler)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
state = keep(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader)


def say(*words):
    if not options.wrap or dist.get_rank() == 0:
        print(*words, flush=True)


def weights():
    whole = (each.full_tensor() if options.wrap == "fsdp" else each for each in model.parameters())
    return hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in whole)).hexdigest()


def train(batch, step):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(batch[0]), batch[1]).backward()
    optimizer.step()
    say("took step", step)
    while os.path.exists(f"hold-{step}"):
        importlib.util.find_spec("a_missing_module")  # Trainer does so at every step.
        time.sleep(0.01)
    if state.end_step(step):
        say("stopped at", weights())
        raise SystemExit


def endlessly():
    while True:
        yield from loader


say("began at", weights())
if options.endless:
    batches = endlessly()
    for step in range(state.step + 1, 21):
        train(next(batches), step)
else:
    for epoch in range(state.epoch, 3):
        if sampler:
            sampler.set_epoch(epoch)
        for batch in loader:
            train(batch, state.step + 1)
        scheduler.step()
state.finish()
say("weights", weights(), state.step, dist.get_world_size() if options.wrap else 1)
if options.wrap:
    dist.destroy_process_group()
if options.wrap == "fsdp":
    os._exit(0)  # After FSDP2 on Gloo, PyTorch's own threads sometimes abort the interpreter as it exits.
