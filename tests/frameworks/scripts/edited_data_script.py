"""A Trainer or Lightning script that edits its data sets in several ways, each time only once."""

import argparse
import hashlib
import multiprocessing

import numpy as np
import torch
from torch.utils.data import (
    ChainDataset,
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    default_collate,
)

parser = argparse.ArgumentParser()
parser.add_argument("framework")
parser.add_argument("--persistent", action="store_true")
parser.add_argument("--kind", default="concat")
parser.add_argument("--arguments", type=eval, default={})
options = parser.parse_args()
OFFSETS = [0.0]


class Scale:
    def __init__(self, rate):
        self.rate = rate

    def __call__(self, inputs):
        return inputs * self.rate


class Samples(Dataset):
    def __init__(self, count, size=1.0):
        self.size, self.transform, self.labels = size, Scale(1.0), torch.rand(count)
        self.weights, self.generator = np.ones(count, np.float32), np.random.default_rng(0)
        self.stage = multiprocessing.Value("i", 0)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        inputs = self.transform(torch.arange(4.0).add(index).sin()) * self.size + OFFSETS[-1]
        label = self.labels[index : index + 1] * float(self.weights[index]) + self.stage.value
        return {"inputs": inputs + self.generator.random(), "labels": label}


class Stream(Samples, IterableDataset):
    def __iter__(self):
        self.order = torch.randperm(len(self)).tolist()
        return map(self.__getitem__, self.order)


class Joined:
    """A loader takes it for a data set, though it does not say that it is one."""

    def __init__(self, parts):
        self.datasets = parts

    def __len__(self):
        return sum(map(len, self.datasets))

    def __getitem__(self, index):
        return self.datasets[index % 2][index // 2]


class Collator:
    def __init__(self, progress):
        self.rates, self.progress, self.vocabulary = {"inputs": 1.0}, progress, {}

    def __call__(self, samples):
        offset, batch = self.progress() / 100, default_collate(samples).items()
        if not options.persistent:
            offset += self.vocabulary.setdefault(offset, len(self.vocabulary)) / 100
        return {name: each * self.rates.get(name, 1) + offset for name, each in batch}


def edit(epoch, data, collator):
    samples = data.datasets[0]
    if epoch == 0:
        samples.labels.add_(1)
        collator.rates["labels"] = 0.5
    elif epoch == 1:
        samples.size, samples.transform = 2.0, Scale(0.3)
        samples.weights[0] = samples.stage.value = 3
        OFFSETS.append(0.1)
    elif epoch == 2:
        samples.transform.rate = collator.rates["inputs"] = 0.7
        samples.labels.mul_(2)


def data(count, size=1.0):
    kinds = {"concat": (ConcatDataset, Samples), "stream": (ChainDataset, Stream), "plain": (Joined, Samples)}
    whole, part = kinds[options.kind]
    return whole([part(count, size), part(count)])


def loss_of(model, inputs, labels):
    if not model.training:
        print("epoch", float(inputs.sum()), float(labels.sum()), flush=True)
    return (model.layer(inputs) - labels).pow(2).mean()


def with_trainer():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def forward(self, inputs, labels):
            return {"loss": loss_of(self, inputs, labels)}

    class Editing(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            print("took step", state.global_step, flush=True)
            if state.global_step in (4, 8, 12):
                for each in (trainer.train_dataset, trainer.eval_dataset):
                    edit(state.global_step // 4 - 1, each, trainer.data_collator)
            if state.global_step == 10 and options.kind != "stream":
                trainer.eval_dataset = harder
            if state.global_step == 14 and options.kind == "concat":
                trainer.eval_dataset = Subset(harder, [3, 1])

    arguments = TrainingArguments(
        "out",
        per_device_train_batch_size=2,
        num_train_epochs=4,
        eval_strategy="epoch",
        save_strategy="no",
        disable_tqdm=True,
        dataloader_pin_memory=False,
        dataloader_num_workers=int(options.persistent),
        dataloader_persistent_workers=options.persistent,
        report_to=[],
    )
    harder, collator = data(2, 3.0), Collator(lambda: trainer.state.global_step + trainer.state.epoch)
    trainer = Trainer(Model(), arguments, collator, data(4), data(2), callbacks=[Editing()])
    trainer.train()
    return trainer.model


def with_lightning():
    import lightning

    workers = {"num_workers": int(options.persistent), "persistent_workers": options.persistent}

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.sizes = torch.nn.Linear(4, 1), [1.0]
            self.norm = torch.nn.BatchNorm1d(1)
            self.counts = {"validation": 2}

        def progress(self):
            return self.global_step + self.current_epoch

        def train_dataloader(self):
            return DataLoader(
                data(4), 2, shuffle=options.kind != "stream", collate_fn=Collator(self.progress), **workers
            )

        def val_dataloader(self):
            take = self.counts.get if self.trainer.reload_dataloaders_every_n_epochs else self.counts.pop
            self.norm(torch.rand(3, 1))
            self.validation = data(take("validation"), self.sizes[-1])
            return DataLoader(self.validation, 4, collate_fn=Collator(self.progress), **workers)

        def training_step(self, batch, index):
            print("took step", self.global_step + 1, flush=True)
            return loss_of(self, **batch)

        def validation_step(self, batch, index):
            if not self.trainer.sanity_checking:
                loss_of(self, **batch)

        def on_train_epoch_end(self):
            self.sizes.append(self.sizes[-1] + 1)
            for loader in filter(None, [self.trainer.train_dataloader, self.trainer.val_dataloaders]):
                edit(self.current_epoch, loader.dataset, loader.collate_fn)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    quiet = dict.fromkeys(["enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
    lightning.Trainer(max_epochs=4, logger=False, **quiet, **options.arguments).fit(model := Model())
    print("validated on", len(model.validation))
    return model


torch.manual_seed(1)
trained = {"trainer": with_trainer, "lightning": with_lightning}[options.framework]()
weights = b"".join(each.numpy().tobytes() for each in trained.state_dict().values())
print("weights", hashlib.sha256(weights).hexdigest())
