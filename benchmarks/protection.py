"""`protect` beside a lower rate, early stopping and replay of real requests, on the recipes of `chat_finetunes.py`.

    python benchmarks/protection.py DATA FOLDER [NAME ...] [--seeds 0 1 2] [--only METHOD ...]

Run `chat_finetunes.py` first. Models are judged as in `chats.py`. "even" and "late" replay in as many steps as
"protected" did with that seed: at a fixed period, or all at the end. Finished work in FOLDER is kept.
"""

import argparse
import json
import shutil
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from chat_finetunes import BATCH, RECIPES, STEPS, train
from chats import Finetune, load, with_interval
from transformers import TrainerCallback

from pentimento.checkpoints.protection.dial import WEIGHT, Dial
from pentimento.cli.allocator import keep_freed_memory
from pentimento.integrations.transformers import protect

SLOWER, STOP, MORE_ROWS = 4, 15, 2
"""The lower rate's divisor; the step to stop at; and the real requests that are added to a batch."""
METHODS = ["protected", "slower", "stopped", "real"]


class Stop(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step >= STOP


class Runs(Finetune):
    """Each method saves a model in `out`, and gives the seconds that its training took."""

    def plain(self, seed, out, rows=(), slower=1, **options):
        model, recipe = load(self.recipe.base, torch.float32), self.recipe
        model.set_attn_implementation("sdpa")  # As it comes.
        return train(model, [*self.rows(), *rows], out, recipe.rate / slower, recipe.lora, seed=seed, **options)

    def protected(self, seed, out):
        trainers, costs = [], {}

        def prepare(trainer):
            start = time.process_time()
            protect(trainer)
            costs["sampling"] = time.process_time() - start
            trainers.append(trainer)

        seconds = self.plain(seed, out, prepare=prepare, logging_steps=6)
        (out / "costs.json").write_text(json.dumps(costs | {"log": trainers[0].state.log_history}))
        return seconds

    def slower(self, seed, out):
        return self.plain(seed, out, slower=SLOWER)

    def stopped(self, seed, out):
        return self.plain(seed, out, prepare=lambda trainer: trainer.add_callback(Stop()))

    def real(self, seed, out):
        return self.plain(seed, out, self.real_rows(STEPS * MORE_ROWS), per_device_train_batch_size=BATCH + MORE_ROWS)

    def even(self, seed, out):
        return self.scheduled(seed, out, lambda count: np.linspace(0, STEPS, count, endpoint=False).astype(int))

    def late(self, seed, out):
        return self.scheduled(seed, out, lambda count: np.arange(STEPS - count, STEPS))

    def scheduled(self, seed, out, steps):
        out.mkdir(exist_ok=True)
        shutil.copy(self.folder / f"protected {seed}/replay.jsonl", out)
        replays = np.isin(range(STEPS), steps(self.costs(seed)["log"][-1]["protection_replay_steps"]))
        with mock.patch.object(Dial, "weight", side_effect=(WEIGHT * replays).tolist()):
            return self.protected(seed, out)

    def costs(self, seed):
        return json.loads((self.folder / f"protected {seed}/costs.json").read_text())

    def scores(self, method, seeds):
        """Facts, task and seconds, with a row for each seed."""
        labels = ["after" if (method, seed) == ("plain", 0) else f"{method} {seed}" for seed in seeds]
        found = map(self.judged, labels, (partial(getattr(self, method), seed) for seed in seeds))
        return [np.array(each) for each in zip(*found, strict=True)]


def report(runs, seeds, methods):
    """Intervals are over questions, of the mean over seeds."""
    old, (new, task, seconds) = runs.judged("before")[0], runs.scores("plain", seeds)
    print(f"{runs.name}: facts {old.mean():.1%} to {new.mean():.1%}, task {task.mean(1).round(3)}, {seconds.round()} s")
    for method in methods:
        facts, ours, taken = runs.scores(method, seeds)
        print(
            f"  {method}: facts {facts.mean(1).round(3)}, task {ours.mean(1).round(3)};",
            f"forgetting less by {with_interval((facts - new).mean(0), old - new.mean(0))},",
            f"kept {with_interval(ours.mean(0), task.mean(0))}, time {taken.sum() / seconds.sum():.2f}",
            flush=True,
        )
        if method == "protected":
            print(f"    sampling {sum(runs.costs(seed)['sampling'] for seed in seeds) / seconds.sum():.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(RECIPES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--only", nargs="*", default=METHODS, choices=[*METHODS, "even", "late"])
    options = parser.parse_args()
    keep_freed_memory()
    for name in options.names:
        report(Runs(name, options.data, options.folder), options.seeds, options.only)
