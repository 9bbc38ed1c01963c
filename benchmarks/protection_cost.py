"""The time of a protected run, sampling included, over that of the same run without `protect`.

    python benchmarks/protection_cost.py DATA FOLDER [NAME ...]

Both runs are `SFTTrainer` as it comes, on the recipes of `chat_finetunes.py`, one after the other. Times are CPU
seconds, from the call of `protect` to the end of `train`.
"""

import argparse
import shutil
import time
from pathlib import Path

import torch
from chat_finetunes import RECIPES, train, write_rows
from transformers import AutoModelForCausalLM

from pentimento.cli.allocator import keep_freed_memory
from pentimento.integrations.transformers import protect


def timed_run(recipe, rows, out, protected):
    """Return the seconds of sampling and of training."""
    shutil.rmtree(out, ignore_errors=True)  # Or the samples of an earlier run would be used.
    sampling = []

    def prepare(trainer):
        start = time.process_time()
        protect(trainer)
        sampling.append(time.process_time() - start)

    model = AutoModelForCausalLM.from_pretrained(recipe.base, dtype=torch.float32)
    training = train(model, rows, out, recipe.rate, recipe.lora, prepare if protected else None)
    return sum(sampling), training


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=["banking", "kitchen-full", "travel-full", "french-360m"])
    options = parser.parse_args()
    keep_freed_memory()
    for name in options.names:
        folder = options.folder / name
        rows = write_rows(name, options.data, folder)
        _, plain = timed_run(RECIPES[name], rows, folder / "timed-plain", protected=False)
        sampling, training = timed_run(RECIPES[name], rows, folder / "timed-protected", protected=True)
        print(
            f"{name}: plain {plain:.0f} s; protected {training:.0f} s of training and {sampling:.0f} s of sampling, "
            f"{(sampling + training) / plain:.2f} times as long",
            flush=True,
        )
