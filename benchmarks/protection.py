"""`protect` beside a lower rate, early stopping and replay of real requests, on the recipes of `chat_finetunes.py`.

    python benchmarks/protection.py DATA FOLDER [NAME ...] [--seeds 0 1 2] [--only METHOD ...]

Models are judged as in `chats.py`. "eased" allows more drift, with the samples that "protected" wrote.
Finished work in FOLDER is kept.

Only "stopped" runs `SFTTrainer` as it comes. The others get the same loss sooner from `shared_opening.py`, which is
checked against it. So nothing is timed here: `protection_cost.py` does that.
"""

import argparse
import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import torch
from chat_finetunes import BATCH, RECIPES, STEPS, train, write_rows
from chats import Finetune, load, with_interval
from shared_opening import shared_loss
from transformers import TrainerCallback

from pentimento.cli.allocator import keep_freed_memory
from pentimento.integrations.transformers import protect

SLOWER, STOP, MORE_ROWS = 4, 15, 1
"""The lower rate's divisor; the step to stop at; and the real requests that are added to a batch."""
EASED_DRIFT = 0.3
METHODS = ["protected", "slower", "stopped", "real"]


class Stop(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step >= STOP


class Runs(Finetune):
    """Each method saves a model in `out`, with its `log.json`."""

    def plain(self, seed, out, rows=(), slower=1, prepare=None, quick=True, **options):
        model, recipe = load(self.recipe.base, torch.float32), self.recipe
        model.set_attn_implementation("sdpa")  # As it comes.
        trainers = []

        def set_up(trainer):
            trainers.append(trainer)
            if prepare:
                prepare(trainer)
            if quick:
                trainer.compute_loss = shared_loss

        options |= {"logging_steps": 3, "gradient_checkpointing": not quick}
        seconds = train(model, [*self.rows(), *rows], out, recipe.rate / slower, recipe.lora, set_up, seed, **options)
        (out / "log.json").write_text(json.dumps(trainers[0].state.log_history))
        return seconds

    def protected(self, seed, out):
        return self.plain(seed, out, prepare=protect)

    def slower(self, seed, out):
        return self.plain(seed, out, slower=SLOWER)

    def stopped(self, seed, out):
        return self.plain(seed, out, prepare=lambda trainer: trainer.add_callback(Stop()), quick=False)

    def real(self, seed, out):
        return self.plain(seed, out, self.real_rows(STEPS * MORE_ROWS), per_device_train_batch_size=BATCH + MORE_ROWS)

    def eased(self, seed, out):
        self.scores("protected", [seed])
        out.mkdir(exist_ok=True)
        shutil.copy(self.folder / f"protected {seed}/_pentimento/replay.jsonl", out)
        return self.plain(seed, out, prepare=partial(protect, drift=EASED_DRIFT))

    def scores(self, method, seeds):
        """Facts and task, with a row for each seed."""
        found = [self.judged(f"{method} {seed}", partial(getattr(self, method), seed))[:2] for seed in seeds]
        return [np.array(each) for each in zip(*found, strict=True)]

    def check_shared_loss(self):
        """Check that the quicker loss is `SFTTrainer`'s own."""
        self.scores("stopped", [0]), self.scores("plain", [0])
        logs = (json.loads((self.folder / f"{method} 0/log.json").read_text()) for method in ("stopped", "plain"))
        np.testing.assert_allclose(*([entry["loss"] for entry in log[:3]] for log in logs), rtol=0.05)


def report(runs, seeds, methods):
    """Intervals are over questions, of the mean over seeds."""
    old, (new, task) = runs.judged("before")[0], runs.scores("plain", seeds)
    lost = old > new
    runs.check_shared_loss()
    print(f"{runs.name}: facts {old.mean():.3f} to {new.mean(1).round(3)}, task {task.mean(1).round(3)}")
    for method in methods:
        facts, ours = runs.scores(method, seeds)
        print(
            f"  {method}: facts {facts.mean(1).round(3)}, task {ours.mean(1).round(3)};",
            f"forgetting less by {with_interval((facts - new).mean(0), old - new.mean(0))},",
            f"the very ones spared {with_interval((facts * lost).mean(0), lost.mean(0))},",
            f"kept {with_interval(ours.mean(0), task.mean(0))}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(RECIPES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--only", nargs="*", default=METHODS, choices=[*METHODS, "eased"])
    options = parser.parse_args()
    keep_freed_memory()
    for name in options.names:
        write_rows(name, options.data, options.folder / name)
        report(Runs(name, options.data, options.folder), options.seeds, options.only)
