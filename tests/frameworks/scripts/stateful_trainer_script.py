"""A Trainer script that keeps state wherever Trainer does not save it, and prints all of it at its end.

OUT names its output folder.
"""

import collections
import copy
import hashlib
import os

import numpy
import torch
from transformers import BertConfig, BertForMaskedLM, Trainer, TrainerCallback, TrainingArguments, set_seed


class Masking:
    """It makes its generator with its first batch, as `DataCollatorForLanguageModeling` does."""

    def __init__(self):
        self.generator, self._generator_pid, self.share = None, None, 0.3

    def __call__(self, samples):
        if self._generator_pid != os.getpid():
            self.generator, self._generator_pid = numpy.random.default_rng(3), os.getpid()
        ids = torch.stack([sample["input_ids"] for sample in samples])
        is_masked = torch.from_numpy(self.generator.random(ids.shape) < self.share)
        return {"input_ids": ids.masked_fill(is_masked, 0), "labels": ids}


class Averaging(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        self.average = copy.deepcopy(model)
        model.bert.encoder.requires_grad_(False)

    def on_step_end(self, args, state, control, model, **_):
        print("took step", state.global_step, flush=True)
        masking.share *= 1.05
        model.bert.embeddings.dropout.p *= 1.05
        if state.global_step == 2:
            model.bert.encoder.requires_grad_(True)
        for average, weight in zip(self.average.parameters(), model.parameters(), strict=True):
            average.data.lerp_(weight.data, 0.1)

    def on_train_end(self, args, state, control, model, **_):
        for average, weight in zip(self.average.parameters(), model.parameters(), strict=True):
            weight.data.add_(average.data)


class Recording(TrainerCallback):
    def __init__(self, history):
        self.history = history

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            self.history["loss"].append(round(logs["loss"], 3))


class WarmingUp(Trainer):
    batches = 0

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        self.batches += model.training
        outputs = model(**inputs)
        loss = outputs.loss * min(1, self.batches / 20)
        return (loss, outputs) if return_outputs else loss


set_seed(1)
data = [{"input_ids": row} for row in torch.randint(1, 30, (12, 6))]
size = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
model = BertForMaskedLM(BertConfig(vocab_size=30, max_position_embeddings=6, **size))
history, masking = collections.defaultdict(list), Masking()
arguments = TrainingArguments(
    os.environ["OUT"],
    learning_rate=0.01,
    per_device_train_batch_size=2,
    num_train_epochs=2,
    logging_steps=5,
    save_steps=3,
    save_total_limit=2,
    disable_tqdm=True,
    dataloader_pin_memory=False,
    report_to=[],
)
callbacks = [Averaging(), Recording(history)]
result = WarmingUp(model, arguments, masking, data, callbacks=callbacks).train()
weights = hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in model.parameters()))
outputs = sorted(os.listdir(arguments.output_dir))
print("weights", weights.hexdigest(), round(result.training_loss, 3), dict(history), outputs)
