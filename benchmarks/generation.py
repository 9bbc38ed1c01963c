"""Pentimento's batched generation beside plain `generate`, on the same model in the same precision.

    python benchmarks/generation.py DATA

DATA holds facts.jsonl, whose questions are the prompts. Times are CPU seconds.
"""

import sys
import time
from pathlib import Path
from unittest import mock

import pandas as pd
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pentimento.cli.allocator import keep_freed_memory
from pentimento.finetuning.chat.lm import PROBE_BATCH
from pentimento.finetuning.models import generation
from pentimento.finetuning.models.precision import autocast_bf16, cached_bf16_weights
from pentimento.finetuning.models.predictor import Predictor

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
N_PROMPTS = 64


def seconds(call):
    start = time.process_time()
    call()
    return time.process_time() - start


@torch.no_grad()
def compare(predictor, tokenizer, prompts, n_tokens):
    generator = generation.BatchGenerator(predictor, {tokenizer.eos_token_id})
    generator.generate(prompts[:2], 2)  # This finds how the model's prompts can be batched.
    inputs = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")

    def plain():
        # It gets the same weights in bfloat16, so that only the batching differs.
        with cached_bf16_weights(predictor, 0), generator._use_bf16_head(), autocast_bf16(predictor.model):
            predictor.model.generate(**inputs, max_new_tokens=n_tokens, do_sample=False)

    times = {"plain generate": seconds(plain)}
    with mock.patch.multiple(generation, _FIRST_HORIZON=n_tokens, _TOKENS_PER_CALL=n_tokens):
        times["shared prefix"] = seconds(lambda: generator.generate(prompts, n_tokens))
    times["and finished rows dropped"] = seconds(lambda: generator.generate(prompts, n_tokens))
    print(f"{n_tokens} tokens:", "; ".join(f"{name} {value:.1f} s" for name, value in times.items()), flush=True)


if __name__ == "__main__":
    keep_freed_memory()
    tokenizer = AutoTokenizer.from_pretrained(SMALL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)
    questions = pd.read_json(Path(sys.argv[1]) / "facts.jsonl", lines=True)["question"][:N_PROMPTS]
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    for n_tokens in (24, 64, 192):
        compare(Predictor.from_model(model, PROBE_BATCH, SMALL), tokenizer, prompts, n_tokens)
