"""Repair of a chat model's answers, beside weight interpolation and replay, on what `chat_finetunes.py` made.

    python benchmarks/chats.py DATA FOLDER [NAME ...] [--only MODEL ...]

DATA holds facts.jsonl and requests.jsonl. The repair has the training rows, no old data and default settings. Every
model is saved, loaded by its own library, and judged by plain `generate`, in bfloat16 if the CPU has it. Times are
CPU seconds. Finished work in FOLDER is kept.
"""

import argparse
import json
import re
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from chat_finetunes import BATCH, BFLOAT16, RECIPES, as_row, train
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl.data_utils import common_prefix_length

import pentimento
from pentimento.cli.allocator import keep_freed_memory

FACTS = slice(240, None)
"""Settings were chosen on the others."""
FACT_TOKENS, REPLAY_STEPS, SHARE = 20, 20, 0.7


def load(folder, dtype=torch.bfloat16 if BFLOAT16 else torch.float32, **options):
    """An adapter stays unmerged."""
    if (config := Path(folder) / "adapter_config.json").exists():
        return PeftModel.from_pretrained(
            load(json.loads(config.read_text())["base_model_name_or_path"], dtype), folder, **options
        )
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")  # Quicker on a CPU.
    # Given a slice of the states, PyTorch would copy a frozen head for each row.
    model.lm_head.register_forward_pre_hook(lambda _, given: given[0].clone(memory_format=torch.contiguous_format))
    return model


@torch.no_grad()
def answers(model, tokenizer, requests, tokens):
    order, said = np.argsort([len(each) for each in requests]), {}
    for places in np.array_split(order, -(-len(order) // 100)):
        chats = [[{"role": "user", "content": requests[at]}] for at in places]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        opening = prompts[0][
            : common_prefix_length(min(prompts), max(prompts)) - 1
        ]  # The system prompt, which is computed once.
        rests = tokenizer.pad({"input_ids": [each[len(opening) :] for each in prompts]}, return_tensors="pt")
        shared = {"input_ids": torch.tensor([opening]), "attention_mask": torch.ones(1, len(opening), dtype=torch.long)}
        (cache := model(**shared, use_cache=True).past_key_values).batch_repeat_interleave(len(chats))
        inputs = {key: torch.cat([each.expand(len(chats), -1), rests[key]], 1) for key, each in shared.items()}
        ids = model.generate(**inputs, past_key_values=cache, use_cache=True, max_new_tokens=tokens, do_sample=False)
        ids = ids[:, inputs["input_ids"].shape[1] :]
        said |= dict(zip(places, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True))
    return [said[at].strip() for at in range(len(requests))]


def exact(said, wanted):
    return float(said == wanted)


def word_f1(said, wanted):
    ours, theirs = (Counter(re.findall(r"\w+", each.lower())) for each in (said, wanted))
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total())


# How the new task is scored, the most tokens of an answer, and how many are asked for.
# So small a model gets almost no sum right.
TASKS = {
    "banking": (exact, 14, 300),
    "kitchen-full": (exact, 14, 300),
    "travel-full": (exact, 14, 300),
    "gsm8k": (word_f1, 80, 48),
    "french-360m": (word_f1, 16, 128),
}


class Finetune:
    def __init__(self, name, data, folder):
        self.name, self.data, self.folder, self.recipe = name, data, folder / name, RECIPES[name]
        self.tokenizer = AutoTokenizer.from_pretrained(self.recipe.base, padding_side="left")
        self.facts = pd.read_json(data / "facts.jsonl", lines=True)[FACTS]
        self.test = pd.read_json(self.folder / "test.jsonl", lines=True)[: TASKS[name][2]]

    def repaired(self, out):
        start = time.process_time()
        result = pentimento.repair_checkpoints(
            self.recipe.base, self.folder / "after", self.folder / "train.jsonl", out
        )
        seconds = time.process_time() - start
        if not result.attrs["repaired"]:
            raise SystemExit(f"{self.name}: no candidate beat the fine-tuned model.")
        pentimento.save_result(result, out / "result.nc")
        return seconds

    def interpolated(self, out):
        start, model = time.process_time(), load(self.folder / "after", torch.float32)
        model, old = model.merge_and_unload() if self.recipe.lora else model, load(self.recipe.base, torch.float32)
        for tensor, earlier in zip(model.parameters(), old.parameters(), strict=True):
            tensor.data = earlier.lerp(tensor.data, SHARE)
        model.save_pretrained(out)
        return time.process_time() - start

    def rows(self):
        return [json.loads(line) for line in (self.folder / "train.jsonl").read_text().splitlines()]

    def real_rows(self, count):
        """The shortest requests that people wrote, with the old model's answers."""
        requests = sorted(pd.read_json(self.data / "requests.jsonl", lines=True)["prompt"], key=len)[:count]
        said = answers(load(self.recipe.base), self.tokenizer, requests, 32)
        return [as_row(*each, self.recipe.messages) for each in zip(requests, said, strict=True)]

    def replayed(self, out):
        """More fine-tuning, on as many real requests as rows of the new task."""
        start, count = time.process_time(), REPLAY_STEPS * BATCH // 2
        rows = self.rows()[:count] + self.real_rows(count)
        model = load(self.folder / "after", torch.float32, is_trainable=True)
        quick = {"max_steps": REPLAY_STEPS, "gradient_checkpointing": False}
        return time.process_time() - start + train(model, rows, out, self.recipe.rate, **quick)

    def judged(self, label, make=None):
        """The answers to the facts and to the new task's tests, and the seconds that `make(folder)` took."""
        made, file = self.folder / f"{label}.json", self.folder / f"{label}-answers.json"
        if make and not made.exists():
            made.write_text(json.dumps({"seconds": make(self.folder / label)}))
        if not file.exists():
            places = {"before": self.recipe.base, "repaired": self.folder / "repaired/model"}
            model = load(places.get(label, self.folder / label))
            said = {"facts": answers(model, self.tokenizer, self.facts["question"].tolist(), FACT_TOKENS)}
            if label != "before" or TASKS[self.name][0] is not exact:
                said["task"] = answers(model, self.tokenizer, self.test["asked"].tolist(), TASKS[self.name][1])
            file.write_text(json.dumps(said))
        said = json.loads(file.read_text())
        pairs = zip(said["facts"], self.facts["answer"], strict=True)
        facts = np.array([bool(re.search(rf"\b{re.escape(wanted)}\b", text, re.I)) for text, wanted in pairs], float)
        task = np.array([*map(TASKS[self.name][0], said.get("task", [""] * len(self.test)), self.test["answer"])])
        return facts, task, json.loads(made.read_text())["seconds"] if made.exists() else np.nan


def with_interval(part, whole):
    """Σ part / Σ whole, and its 95% interval from resampling rows."""
    draws = np.random.default_rng(0).integers(len(part), size=(2000, len(part)))
    if np.quantile(whole[draws].sum(1), 0.025) <= 0 or not whole[draws].sum(1).all():
        return "(too little was lost to say)"
    low, high = np.quantile(part[draws].sum(1) / whole[draws].sum(1), [0.025, 0.975])
    return f"{part.sum() / whole.sum():.1%} ({low:.0%} to {high:.0%})"


def report(tuned, labels):
    (old, old_task, _), (new, task, seconds) = tuned.judged("before"), tuned.judged("after")
    lost = (old > new).astype(float)
    print(f"{tuned.name}, {seconds:.0f} s: facts {old.mean():.1%} to {new.mean():.1%},", end=" ")
    print(f"task {old_task.mean():.1%} to {task.mean():.1%}")
    for label in labels:
        facts, ours, seconds = tuned.judged(label, getattr(tuned, label))
        print(
            f"  {label}: facts {facts.mean():.1%}, task {ours.mean():.1%}, {seconds:.0f} s;",
            f"won back {with_interval(facts - new, old - new)},",
            f"the very ones lost {with_interval(facts * lost, lost)},",
            f"kept {with_interval(ours, task)}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(RECIPES))
    parser.add_argument("--only", nargs="*", default=["repaired", "interpolated", "replayed"])
    options = parser.parse_args()
    keep_freed_memory()
    for name in options.names:
        report(Finetune(name, options.data, options.folder), options.only)
