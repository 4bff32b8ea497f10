"""A Trainer script that is all one function, prunes as it goes, and changes its configuration."""

import hashlib
import random

import torch
from torch.nn.utils import prune
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)


def main():
    set_seed(1)
    size = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = BertForSequenceClassification(BertConfig(vocab_size=30, loss_weight=1.0, **size))
    rows = [{"input_ids": row, "labels": int(row[0] % 2)} for row in torch.randint(1, 30, (12, 6))]
    masking, length, epochs, losses = None, 6, 0, []
    extra = torch.utils.data.DataLoader(torch.rand(10), 2, shuffle=True)
    weights_left = (batch.sum() for _ in range(9) for batch in extra)

    def collate(samples):
        nonlocal masking
        masking = masking or random.Random(2)
        ids = torch.stack([each["input_ids"][:length] for each in samples])
        ids[:, masking.randrange(length)] = 0
        return {"input_ids": ids, "labels": torch.tensor([each["labels"] for each in samples])}

    def loss_of(outputs, labels, **_):
        losses.append((loss := torch.nn.functional.cross_entropy(outputs.logits, labels)).item())
        return loss * next(weights_left) * (model.config.loss_weight + epochs / sum(losses))

    class Changing(TrainerCallback):
        def on_epoch_begin(self, *_, **__):
            nonlocal epochs
            epochs += 1

        def on_step_end(self, args, state, control, **_):
            nonlocal length
            print("took step", state.global_step, flush=True)
            length = 2 + state.global_step % 5
            model.config.loss_weight *= 0.9
            args.max_grad_norm *= 0.5
            if state.global_step % 5 == 2:
                prune.l1_unstructured(model.classifier, "weight", 0.2)

    arguments = TrainingArguments(
        "out",
        learning_rate=0.01,
        weight_decay=0.1,
        per_device_train_batch_size=2,
        num_train_epochs=2,
        disable_tqdm=True,
        dataloader_pin_memory=False,
        report_to=[],
    )
    trainer = Trainer(model, arguments, collate, rows, compute_loss_func=loss_of, callbacks=[Changing()])
    extra = trainer.accelerator.prepare(extra)
    trainer.train()
    weights = hashlib.sha256(b"".join(each.numpy().tobytes() for each in model.state_dict().values()))
    print("weights", weights.hexdigest(), epochs, len(losses))


main()
