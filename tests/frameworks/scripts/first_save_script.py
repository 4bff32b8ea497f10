"""Saves by Accelerate and by Trainer, once with all ranks and once with the last writing nothing."""

import gc
import os

gc.disable()  # Otherwise each start and exit takes a second to look through the libraries.
import torch
from accelerate.utils import ProjectConfiguration
from transformers import Trainer, TrainingArguments

gc.freeze()
gc.enable()
model = torch.nn.Linear(2, 1)
trainer = Trainer(model, TrainingArguments("trainer", report_to=[]))
trainer.create_optimizer_and_scheduler(num_training_steps=1)
accelerator = trainer.accelerator
accelerator.prepare(model, trainer.optimizer)

if accelerator.is_main_process:
    accelerator.save_state("accelerate/alone/step_1")
save = torch.save
for kind in ("whole", "torn"):
    if kind == "torn" and accelerator.is_last_process:
        torch.save = lambda *_, **__: None
    accelerator.save_state(f"accelerate/{kind}/step_1")
    trainer.args.output_dir = f"trainer/{kind}"
    trainer._save_checkpoint(model, trial=None)
torch.save = save

# Then it resumes, as a second attempt would, with names that Accelerate chooses.
accelerator.project_configuration = ProjectConfiguration(
    "named", automatic_checkpoint_naming=True, iteration=3
)
os.environ["PHALANX_RESUME_FROM"] = str(accelerator.save_state())
accelerator.wait_for_everyone()
accelerator.project_configuration.iteration = 0
accelerator.load_state(os.environ["PHALANX_RESUME_FROM"])
if accelerator.is_main_process:
    print("next number", accelerator.save_iteration)
accelerator.end_training()
