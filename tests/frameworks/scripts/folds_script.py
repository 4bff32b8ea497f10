"""A script that trains one weight towards each of some targets, and skips those that it has done."""

import argparse
import os
from types import SimpleNamespace

import torch

parser = argparse.ArgumentParser()
parser.add_argument("framework")
parser.add_argument("--by", choices=["data", "global", "file", "list", "start"], default="data")
parser.add_argument("--file")
parser.add_argument("--arguments", type=eval, default={})
parser.add_argument("--repeat", action="store_true")
parser.add_argument("--folds", type=int, default=1)
parser.add_argument("--out")
options = parser.parse_args()
STEPS, offset = 10, 0.0


class Rows(torch.utils.data.Dataset):
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 8

    def __getitem__(self, index):
        with open(self.path) as file:
            return {"labels": torch.tensor([float(file.read())])}


def loss(weight, labels):
    return (weight - labels - offset).square().mean()


def with_trainer(data):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def forward(self, labels):
            return {"loss": loss(self.weight, labels)}

    class Watch(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            print("took step", state.global_step, flush=True)

    quiet = {"disable_tqdm": True, "dataloader_pin_memory": False, "report_to": [], **options.arguments}
    settings = TrainingArguments(
        "out", max_steps=STEPS, learning_rate=0.5, optim="sgd", max_grad_norm=0, **quiet
    )
    Trainer(model := Model(), settings, train_dataset=data, callbacks=[Watch()]).train()
    return model


def with_lightning(data):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch, index):
            print("took step", self.global_step + 1, flush=True)
            return loss(self.weight, batch["labels"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    trainer = lightning.Trainer(
        max_steps=STEPS, enable_progress_bar=False, enable_model_summary=False, **options.arguments
    )
    trainer.fit(model := Model(), torch.utils.data.DataLoader(data, 2))
    return model


train = with_trainer if options.framework == "trainer" else with_lightning
if options.by == "file":
    print("learnt", round(train(Rows(options.file or "target")).weight.item()))
if options.by == "list":
    with open("targets") as targets:
        rows = [{"labels": torch.tensor([float(each)])} for each in targets]
    for _fold in range(options.folds):
        train(rows)
for fold in [SimpleNamespace(target=each) for each in (1, 5, 9) if options.by not in ("file", "list")]:
    if options.repeat or not os.path.exists(f"done-{fold.target}"):
        if options.by == "start":
            open(f"done-{fold.target}", "w").close()
        offset = fold.target * (options.by != "data")
        model = train([{"labels": torch.tensor([fold.target - offset + 0.0])}] * 8)
        print("learnt", round(model.weight.item()))
        open(f"done-{fold.target}", "w").close()
