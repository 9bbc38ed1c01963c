"""A short fine-tune of the tiny chat model. As a script it is one of two processes, which also accumulate."""

import sys
from pathlib import Path

import numpy as np
import tiny_chats
import tiny_checkpoints as tiny
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

from pentimento.integrations.transformers import protect

# The drift that the manual says `protect` allows by default: of a chat model, and of any other.
DEFAULT_CHAT_DRIFT = 0.15
DEFAULT_DRIFT = 0.25
# Adam would hide a gradient's scale, and make much of rounding.
SHORT = {"optim": "sgd", "learning_rate": 0.1}
# With so large an epsilon it does neither.
ADAM = {"learning_rate": 0.01, "adam_epsilon": 0.1}


class Killed(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 7:
            raise KeyboardInterrupt


def trainer_for(model, folder, lora, **options):
    rows = [
        {"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in tiny_chats.rows("new", 480, 1)
    ]
    steps = {"max_steps": 12, "per_device_train_batch_size": 16, "learning_rate": 5e-3, "logging_steps": 6}
    plain = {"bf16": False, "gradient_checkpointing": False}
    quiet = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    torch.manual_seed(0)
    return SFTTrainer(
        tiny.loaded(model) if isinstance(model, Path) else model,
        SFTConfig(str(folder), **steps | plain | quiet | options),
        train_dataset=Dataset.from_list(rows),
        processing_class=tiny_chats.tokenizer(),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
        if lora
        else None,
    )


def weights_of(trainer):
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()


if __name__ == "__main__":
    model, folder = map(Path, sys.argv[1:])
    for name, options in {"sgd": SHORT, "adam": ADAM}.items():
        halved = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
        trainer = trainer_for(model, folder, False, **halved, **options)
        assert trainer.args.world_size == 2
        protect(trainer)
        trainer.train()
        if trainer.is_world_process_zero():
            np.save(folder / f"{name}.npy", weights_of(trainer).numpy())
