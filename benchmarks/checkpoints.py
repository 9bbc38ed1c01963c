"""What diagnosing and repairing a language model cost, in time and in memory.

    python benchmarks/checkpoints.py speed BEFORE AFTER OLD-DATA    against plain perplexity, and at a tenth of the text
    python benchmarks/checkpoints.py repair BEFORE AFTER NEW-DATA   peak memory, against the model's size
    python benchmarks/checkpoints.py depth TOKENIZER NEW-DATA       the same, on made-up Llamas of one width

Each job runs in a process of its own. Times are CPU seconds, and memory is the rise in the peak resident size. Both
count from after the imports, and include loading the models.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import peft  # noqa: F401
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import pentimento.finetuning.diagnose
import pentimento.finetuning.repair
from pentimento.finetuning.data.options import DataConfig
from pentimento.finetuning.pair import CheckpointPair

CONTEXT, TOKENS, REPAIR_TOKENS = 512, 32_768, 2048


def perplexity(before, after, data):
    """Transformers' own loss, on the very batches that the diagnosis takes."""
    pair, losses = CheckpointPair.find(before, after, "cpu"), []
    (corpus,) = pair.read_data("before", {"": Path(data)}, DataConfig(TOKENS, CONTEXT, None, None, 0, CONTEXT))
    for side in ("before", "after"):
        model, total = pair.load_model(side), 0.0
        for batch in corpus.iter_batches():
            labels = batch.inputs["input_ids"].masked_fill(batch.inputs["attention_mask"] == 0, -100)
            with torch.no_grad():
                total += model(**batch.inputs, labels=labels, use_cache=False).loss.item() * len(batch.targets)
        losses.append(total / corpus.n_targets.sum())
        del model
    return losses


def diagnosis(before, after, data, tokens):
    options = {"max_tokens": tokens, "context": CONTEXT, "device": "cpu", "by_block": False}
    result = pentimento.diagnose_checkpoints(before, after, data, **options)
    return result["score"].sel(curve=["before", "live"]).values[0].tolist()


def repair(before, after, data):
    with tempfile.TemporaryDirectory() as out:
        pentimento.repair_checkpoints(before, after, data, out, max_tokens=REPAIR_TOKENS, context=128, device="cpu")


def size_of(before, after):
    """In MB, at the four bytes a weight with which a CPU works."""
    return (
        sum(each.numel() for each in CheckpointPair.find(before, after, "cpu").load_model("after").parameters())
        * 4
        / 1e6
    )


def _measured(job, *arguments):
    start, peak = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    found = job(*arguments)
    return found, time.process_time() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) * 1024 / 1e6


def measured(job, *arguments):
    """What the job gives, its seconds, and its MB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measured, job, *arguments).result()


def report_speed(*inputs):
    jobs = {"plain perplexity": (perplexity, *inputs), "diagnosis": (diagnosis, *inputs, TOKENS)}
    plain = None
    for name, job in (jobs | {"diagnosis of a tenth": (diagnosis, *inputs, TOKENS // 10)}).items():
        (first, second), seconds, memory = measured(*job)
        plain = plain or seconds
        print(
            f"{name}: {seconds:.0f} s, {seconds / plain:.2f} times; {memory:.0f} MB; {first:.5f} to {second:.5f} nats"
        )


def report_repair(before, after, data):
    size, memory = measured(size_of, before, after)[0], measured(repair, before, after, data)[2]
    print(f"{Path(after).name}: the model has {size:.0f} MB, and the repair takes {memory - size:.0f} MB more")


def made_up(tokenizer, blocks, folder):
    """A random Llama, and the same with noise added."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8, "tie_word_embeddings": True}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=blocks, **sizes))
    for name in ("before", f"{blocks} blocks"):
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
        for each in model.parameters():
            each.data += 0.002 * torch.randn_like(each)


def report_depth(tokenizer, data):
    for blocks in (4, 32):
        with tempfile.TemporaryDirectory() as folder:
            measured(made_up, tokenizer, blocks, Path(folder))
            report_repair(f"{folder}/before", f"{folder}/{blocks} blocks", data)


if __name__ == "__main__":
    reports = {"speed": report_speed, "repair": report_repair, "depth": report_depth}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("report", choices=reports)
    parser.add_argument("inputs", nargs="+")
    options = parser.parse_args()
    reports[options.report](*options.inputs)
