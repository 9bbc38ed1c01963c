"""The time and memory of `SFTTrainer` on a GPU with `protect`, over those without, with replay in every step.

    python benchmarks/protection_time.py DATA SAMPLES [--model NAME]

DATA holds clinc150.parquet and gsm8k.jsonl, and SAMPLES is a file from `pentimento sample`. Only the model's
configuration and tokenizer are read. Its weights are random, so it is declared a chat model, and sampling is not timed.
"""

import argparse
import gc
import shutil
import tempfile
import time
from pathlib import Path
from unittest import mock

import pandas as pd
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

from pentimento.finetuning import ProtectConfig
from pentimento.finetuning.chat.lm import LM
from pentimento.integrations.transformers import protect

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EVERY_LAYER = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
N_ROWS = 480
WARM, STEPS = 4, 14
SIZES = {
    "135M": {},
    "1.7B": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24}
    | {"num_attention_heads": 32, "num_key_value_heads": 32},
}
CASES = {
    "135M, LoRA, 8 short rows": ("135M", EVERY_LAYER, "banking", 8, 1),
    "135M, full, 8 short rows": ("135M", None, "banking", 8, 1),
    "1.7B, LoRA, 4 × 8 rows of sums": ("1.7B", EVERY_LAYER, "gsm8k", 8, 4),
    "1.7B, full, 32 rows of sums": ("1.7B", None, "gsm8k", 32, 1),
}


def read_rows(name, data):
    """Read banking requests with their intents as JSON, or GSM8K's problems with their solutions."""
    if name == "banking":
        table = pd.read_parquet(data / "clinc150.parquet").query("domain == 'banking'")
        table = table.sample(frac=1, random_state=0).query("split == 'train'")
        pairs = [(row.text, f'{{"intent": "{row.intent}"}}') for row in table.itertuples()]
    else:
        pairs = pd.read_json(data / "gsm8k.jsonl", lines=True)[["question", "answer"]].values
    return [
        {"prompt": [{"role": "user", "content": prompt}], "completion": [{"role": "assistant", "content": response}]}
        for prompt, response in pairs[:N_ROWS]
    ]


class Clock(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        torch.cuda.synchronize()
        if state.global_step == WARM:
            self.start = time.perf_counter()
            torch.cuda.reset_peak_memory_stats()
        self.end, self.peak = time.perf_counter(), torch.cuda.max_memory_allocated()


def measured(options, protected, size, lora, recipe, batch, accumulated):
    """The seconds of a step, and the peak in bytes."""
    gc.collect(), torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(options.model, **SIZES[size]), dtype=torch.float32
        )
    steps = {"max_steps": STEPS, "per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulated}
    chatting = mock.patch.object(LM, "_ends_its_turn", return_value=True)
    with tempfile.TemporaryDirectory() as folder, chatting:
        trainer = SFTTrainer(
            model,
            SFTConfig(folder, **steps, save_strategy="no", report_to="none", disable_tqdm=True),
            train_dataset=Dataset.from_list(read_rows(recipe, options.data)),
            processing_class=AutoTokenizer.from_pretrained(options.model),
            peft_config=lora and LoraConfig(task_type="CAUSAL_LM", **lora),
            callbacks=[clock := Clock()],
        )
        if protected:
            shutil.copy(options.samples, Path(folder) / "replay.jsonl")  # protect moves it to its own folder.
            protect(trainer, drift=1, config=ProtectConfig(replay_every=1))
        trainer.train()
    return (clock.end - clock.start) / (STEPS - WARM), clock.peak


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("samples", type=Path)
    parser.add_argument("--model", default=SMALL)
    options = parser.parse_args()
    for name, case in CASES.items():
        measured(options, False, *case)  # Kernels are compiled for each new length of batch.
        (seconds, peak), (ours, our_peak) = (measured(options, protected, *case) for protected in (False, True))
        print(f"{name}: time {ours / seconds:.2f} of {seconds:.3f} s,", end=" ")
        print(f"memory {our_peak / peak:.2f} of {peak / 1e9:.1f} GB", flush=True)
