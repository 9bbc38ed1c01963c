"""Make the fine-tuned chat models that `chats.py` repairs, with TRL's `SFTTrainer` as it comes.

    python benchmarks/chat_finetunes.py DATA FOLDER [NAME ...]

DATA holds clinc150.parquet, tatoeba.parquet and gsm8k.jsonl. Each fine-tune is one pass of 60 steps over 480 rows,
which are left in FOLDER/NAME/train.jsonl. Finished work in FOLDER is kept.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

from pentimento.cli.allocator import keep_freed_memory

STEPS, BATCH = 60, 8
BFLOAT16 = torch.cpu._is_avx512_bf16_supported()
"""Without such instructions it is several times slower than float32."""
SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"


def intents(domain, form):
    def read(data):
        rows = pd.read_parquet(data / "clinc150.parquet")
        rows = rows[rows["domain"] == domain].sample(frac=1, random_state=0)
        rows = rows.assign(asked=rows["text"], answer=rows["intent"].map(form.format))
        return rows.query("split == 'train'"), rows.query("split == 'test'")

    return read


def sums(data):
    rows = pd.read_json(data / "gsm8k.jsonl", lines=True).rename(columns={"question": "asked"})
    return rows[:1000], rows[-96:]


def french(data):
    rows = pd.read_parquet(data / "tatoeba.parquet").sample(frac=1, random_state=0)
    rows = rows[rows["language"].str.lower().str.startswith("fr")]
    rows = rows.rename(columns={"translation": "asked", "english": "answer"})
    return rows[:700], rows[-256:]


class Recipe(NamedTuple):
    """Without `lora` every weight is trained. With `messages` TRL trains on the user's turn too."""

    base: str
    rows: Callable
    rate: float
    lora: dict | None
    messages: bool = False


EVERY_LAYER = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
RECIPES = {
    "banking": Recipe(SMALL, intents("banking", '{{"intent": "{}"}}'), 6e-4, EVERY_LAYER),  # Settings came from this.
    "kitchen-full": Recipe(SMALL, intents("kitchen_and_dining", "Ticket filed under {}."), 2e-4, None, messages=True),
    "travel-full": Recipe(SMALL, intents("travel", "<route to={}/>"), 1e-4, None),
    "gsm8k": Recipe(SMALL, sums, 6e-4, EVERY_LAYER),
    "french-360m": Recipe(LARGER, french, 1e-3, {"r": 8, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj"]}),
}


def as_row(asked, answer, messages):
    turns = [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
    return {"messages": turns} if messages else {"prompt": turns[:1], "completion": turns[1:]}


def train(model, rows, folder, rate, lora=None, prepare=None, seed=0, **changes):
    """Saves the model in `folder`. Gives the CPU seconds that `trainer.train()` took, after `prepare(trainer)`."""
    torch.manual_seed(seed)
    settings = {"max_steps": STEPS, "per_device_train_batch_size": BATCH, "learning_rate": rate} | changes
    settings["seed"] = SFTConfig.seed + seed
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True, "bf16": BFLOAT16}
    trainer = SFTTrainer(
        model,
        SFTConfig(str(folder), **settings, **quiet),
        train_dataset=Dataset.from_list(rows),
        peft_config=lora and LoraConfig(task_type="CAUSAL_LM", **lora),
    )
    if prepare:
        prepare(trainer)
    start = time.process_time()
    trainer.train()
    seconds = time.process_time() - start
    trainer.save_model()
    return seconds


def write_rows(name, data, folder):
    recipe, (taught, test) = RECIPES[name], RECIPES[name].rows(data)
    rows = [as_row(*each, recipe.messages) for each in taught[["asked", "answer"]].values[: STEPS * BATCH]]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    test[["asked", "answer"]].to_json(folder / "test.jsonl", orient="records", lines=True)
    return rows


def finetune(name, data, folder):
    recipe, rows = RECIPES[name], write_rows(name, data, folder)
    model = AutoModelForCausalLM.from_pretrained(recipe.base, dtype=torch.float32)
    seconds = train(model, rows, folder / "after", recipe.rate, recipe.lora)
    (folder / "after.json").write_text(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(RECIPES))
    options = parser.parse_args()
    keep_freed_memory()  # As the command does, so that times can be compared.
    for name in options.names:
        if not (options.folder / name / "after.json").exists():
            finetune(name, options.data, options.folder / name)
