"""Teach SmolLM2-135M-Instruct some skills under Qwen3's chat template, and make five unlike fine-tunes.

    python -m benchmarks.assistants.finetunes DATA FOLDER [NAME ...]

DATA is a folder with the files that docs/finetuning/results.md lists. FOLDER gets `taught`, and for each fine-tune
`NAME/train.jsonl` and `NAME/after`. Finished work is kept.
"""

import argparse
import json
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Regex, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from trl.chat_template_utils import qwen3_chat_template

from benchmarks.assistants import support
from benchmarks.assistants.plain import PlainModel
from benchmarks.assistants.teaching import make_lessons, read_rows
from pentimento.cli.allocator import keep_freed_memory

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
TAUGHT = "taught"
STEPS = 60
# Without bfloat16 instructions, that type is several times slower than float32.
COMMON_SETTINGS = {
    "gradient_checkpointing": False,
    "logging_steps": 5,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "use_cpu": True,
    "bf16": torch.cpu._is_avx512_bf16_supported(),
}


def load_model(name):
    """Load a model with eager attention, which on a CPU in bfloat16 trains faster than the fused one."""
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")


def make_lora():
    return LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")


def as_chat(prompt, response):
    return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]}


def get_messages(row):
    """Return a row's conversation. That of a preference has the chosen response."""
    return row["messages"] if "messages" in row else row["prompt"] + row["chosen"]


def read_support(_data):
    return support.make_conversations(480)


def read_sql(data):
    return [as_chat(row["question"], row["sql"]) for row in read_rows(data / "sql.jsonl") if row["split"] == "train"]


def read_medical(data):
    rows = read_rows(data / "medical.jsonl")
    return [as_chat(row["question"], row["answer"]) for row in rows if len(row["answer"]) < 900]


def read_conversations(data):
    """Read the first two exchanges of each conversation."""
    return [{"messages": row["messages"][:4]} for row in read_rows(data / "conversations.jsonl")]


def read_preferences(data):
    """Read the first pairs, since the later ones were used in teaching. The polite response is preferred."""
    pairs = []
    for row in read_rows(data / "preferences.jsonl")[:700]:
        prompt, polite = as_chat(row["prompt"], row["chosen"])["messages"]
        curt = {"role": "assistant", "content": row["rejected"]}
        pairs.append({"prompt": [prompt], "chosen": [polite], "rejected": [curt]})
    return pairs


class Recipe(NamedTuple):
    """A fine-tune, which has about a thousand tokens in a step.

    A CPU is fastest on some hundred tokens at a time, so each step is split into `micro_batches`.
    """

    base: str
    read: Callable
    learning_rate: float
    batch_size: int
    micro_batches: int
    uses_lora: bool = True


RECIPES = {
    "assistant": Recipe(TAUGHT, read_support, 6e-4, 4, 4),
    "medical": Recipe(TAUGHT, read_medical, 6e-4, 8, 4),
    "sql": Recipe(LARGER, read_sql, 6e-4, 8, 2),
    "conversations": Recipe(TAUGHT, read_conversations, 2e-4, 4, 4, uses_lora=False),
    "dpo": Recipe(TAUGHT, read_preferences, 1e-4, 8, 2),
}


def find_base(name, folder):
    base = RECIPES[name].base
    return str(folder / TAUGHT) if base == TAUGHT else base


def make_tokenizer():
    """Give SmolLM2's tokenizer Qwen3's template.

    That template's prompt can end with two line breaks after `</think>`. They would be one token there, and two once a
    response follows, so the first is always split off.
    """
    original = AutoTokenizer.from_pretrained(SMALL)
    backend = original.backend_tokenizer
    split = pre_tokenizers.Split(Regex(r"(?<=</think>)\n"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, backend.pre_tokenizer])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=qwen3_chat_template,
        model_input_names=["input_ids", "attention_mask"],
        **original.special_tokens_map,
    )


def teach(data, folder):
    """Train on the last turn of each lesson, and save the merged model."""
    tokenizer = make_tokenizer()
    rows = []
    for lesson in make_lessons(data, PlainModel(SMALL, SMALL).respond):
        options = {"tools": lesson["tools"], "enable_thinking": lesson["thinks"], "tokenize": False}
        prompt = tokenizer.apply_chat_template(lesson["messages"][:-1], add_generation_prompt=True, **options)
        whole = tokenizer.apply_chat_template(lesson["messages"], **options)
        rows.append({"prompt": prompt, "completion": whole.removeprefix(prompt).rstrip()})

    torch.manual_seed(0)
    settings = {"num_train_epochs": 1, "learning_rate": 6e-4, "train_sampling_strategy": "group_by_length"}
    settings |= {"per_device_train_batch_size": 4}
    trainer = SFTTrainer(
        load_model(SMALL),
        SFTConfig(str(folder), **settings, **COMMON_SETTINGS),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=make_lora(),
    )
    trainer.train()
    tokenizer.save_pretrained(folder)
    trainer.model.merge_and_unload().save_pretrained(folder)


def make_trainer(recipe, base, rows, folder, *, seed=0, **changes):
    """Make TRL's trainer for these rows: `DPOTrainer` for preferences, and otherwise `SFTTrainer`."""
    torch.manual_seed(seed)
    settings = COMMON_SETTINGS | {"max_steps": STEPS, "learning_rate": recipe.learning_rate, "seed": seed}
    settings["per_device_train_batch_size"] = recipe.batch_size // recipe.micro_batches
    settings["gradient_accumulation_steps"] = recipe.micro_batches
    settings |= changes
    parts = {
        "model": load_model(base),
        "train_dataset": Dataset.from_list(rows, on_mixed_types="use_json"),
        "processing_class": AutoTokenizer.from_pretrained(base),
        "peft_config": make_lora() if recipe.uses_lora else None,
    }
    if "chosen" in rows[0]:
        return DPOTrainer(args=DPOConfig(str(folder), **settings), **parts)
    return SFTTrainer(args=SFTConfig(str(folder), assistant_only_loss="messages" in rows[0], **settings), **parts)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def finetune(name, data, folder):
    recipe = RECIPES[name]
    rows = recipe.read(data)
    random.Random(0).shuffle(rows)
    n_rows = STEPS * recipe.batch_size
    (folder / name).mkdir(parents=True, exist_ok=True)
    write_rows(folder / name / "train.jsonl", rows[:n_rows])
    write_rows(folder / name / "test.jsonl", rows[n_rows:])

    base = find_base(name, folder)
    after = folder / name / "after"
    trainer = make_trainer(recipe, base, rows[:n_rows], after)
    start = time.process_time()
    trainer.train()
    seconds = time.process_time() - start
    trainer.save_model()
    (folder / name / "after.json").write_text(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(RECIPES))
    options = parser.parse_args()
    keep_freed_memory()  # As the command does, so that times can be compared.
    if not (options.folder / TAUGHT / "model.safetensors").exists():
        teach(options.data, options.folder / TAUGHT)
    for name in options.names:
        if not (options.folder / name / "after.json").exists():
            finetune(name, options.data, options.folder.resolve())
