"""A Trainer script that knows nothing of Phalanx.

It has dropout, shuffling, accumulation and random masks.
"""

import argparse
import gc
import hashlib
import os
import time
from functools import partial

gc.disable()  # Otherwise each start and exit takes a second to look through the libraries.
import torch
from transformers import (
    BertConfig,
    BertForMaskedLM,
    EarlyStoppingCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

gc.freeze()
gc.enable()
parser = argparse.ArgumentParser()
parser.add_argument("--arguments", type=eval, default={})
parser.add_argument("--stream", choices=["seeded", "unseeded"])
parser.add_argument("--own-loader", type=eval)
parser.add_argument("--stages", type=int, default=1)
parser.add_argument("--patience", type=int)
parser.add_argument("--resume")
options = parser.parse_args()


def mask(samples):
    ids = torch.stack([sample["input_ids"] for sample in samples])
    return {"input_ids": ids.masked_fill(torch.rand(ids.shape) < 0.3, 0), "labels": ids}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        generator = torch.Generator().manual_seed(int.from_bytes(os.urandom(4), "big"))
        order = torch.randperm(len(data), generator=generator if options.stream == "unseeded" else None)
        return (data[index] for index in order)


class Watch(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if args.process_index == 0:
            print("took step", state.global_step, flush=True)
        while os.path.exists(f"hold-{state.global_step}"):
            time.sleep(0.01)


set_seed(1)
data = [{"input_ids": row} for row in torch.randint(1, 30, (44, 6))]
size = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
model = BertForMaskedLM(BertConfig(vocab_size=30, max_position_embeddings=6, **size))
for _ in range(options.stages):
    usual = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "num_train_epochs": 2}
    quiet = {"disable_tqdm": True, "dataloader_pin_memory": False, "report_to": []}
    trainer = Trainer(
        model=model,
        args=TrainingArguments(
            os.environ.get("OUT", ".") + "/out",
            **{"learning_rate": 0.01, **usual, **quiet, **options.arguments},
        ),
        train_dataset=Stream() if options.stream else data,
        eval_dataset=data[:4],
        data_collator=mask,
        compute_metrics=lambda _: {"step": trainer.state.global_step},  # noqa: B023
        callbacks=[Watch(), *([EarlyStoppingCallback(options.patience, 10.0)] if options.patience else [])],
    )
    if options.own_loader:
        loader = partial(torch.utils.data.DataLoader, trainer.train_dataset, 2, collate_fn=mask)
        trainer.get_train_dataloader = partial(loader, **options.own_loader)
    result = trainer.train(resume_from_checkpoint=options.resume)
if trainer.is_world_process_zero():
    weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
    print(
        "weights",
        hashlib.sha256(weights).hexdigest(),
        result.global_step,
        trainer.args.world_size,
        flush=True,
    )
