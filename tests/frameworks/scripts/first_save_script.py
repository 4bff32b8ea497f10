"""Saves by Accelerate and by Trainer, once with both ranks and once with the second writing nothing."""

import torch
from transformers import Trainer, TrainingArguments

model = torch.nn.Linear(2, 1)
trainer = Trainer(model, TrainingArguments("trainer", report_to=[]))
trainer.create_optimizer_and_scheduler(num_training_steps=1)
accelerator = trainer.accelerator
accelerator.prepare(model, trainer.optimizer)

for kind in ("whole", "torn"):
    if kind == "torn" and not accelerator.is_main_process:
        torch.save = lambda *_, **__: None
    accelerator.save_state(f"accelerate/{kind}/step_1")
    trainer.args.output_dir = f"trainer/{kind}"
    trainer._save_checkpoint(model, trial=None)
accelerator.end_training()
