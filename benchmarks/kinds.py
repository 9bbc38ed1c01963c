"""The split, repair, weight interpolation and `protect`, on the fine-tunes of `kind_finetunes.py`.

    python benchmarks/kinds.py DATA FOLDER [NAME ...] [--only STEP ...]

DATA has the folders text and speech. Pentimento is given the training rows and some old data, and every saved model is
scored on other rows by its own library. Interpolation's share is chosen with hindsight on those. A gain is measured
from the old network, under the new head if there is one. Times are CPU seconds. Finished work in FOLDER is kept.
"""

import argparse
import json
import shutil
import time
from functools import partial
from pathlib import Path

import torch
from kind_finetunes import RECIPES

import pentimento
from pentimento.cli.allocator import keep_freed_memory
from pentimento.integrations.transformers import protect

SHARES, KEEP = (0.5, 0.7, 0.85), 0.97
STEPS = ["split", "repaired", "interpolated", "protected"]


class Finetune:
    def __init__(self, name, data, folder):
        self.name, self.recipe, self.folder = name, RECIPES[name](data), folder / name
        self.given = self.recipe.base, self.folder / "after"

    def after(self, out, protected=False):
        torch.manual_seed(0)
        trainer = self.recipe.trainer(out)
        if protected:
            protect(trainer, self.recipe.old)
        trainer.train()
        trainer.save_model()

    def repaired(self, out):
        recipe, work = self.recipe, self.folder / "repair"
        result = pentimento.repair_checkpoints(*self.given, recipe.new, work, old_data=recipe.old, **recipe.options)
        pentimento.save_result(result, self.folder / "repair.nc")
        if not result.attrs["repaired"]:
            raise SystemExit(f"{self.name}: no candidate beat the fine-tuned model.")
        shutil.copytree(work / "model", out)

    def interpolated(self, share, out):
        old, new = (self.recipe.auto.from_pretrained(each) for each in self.given)
        earlier = old.state_dict()
        for name, tensor in new.named_parameters():
            tensor.data = tensor.data if name.startswith(self.recipe.head) else earlier[name].lerp(tensor.data, share)
        shutil.copytree(self.folder / "after", out, dirs_exist_ok=True)
        new.save_pretrained(out)

    def judged(self, label, make):
        """Its scores on the old task and the new, and the seconds that `make(folder)` took."""
        if not (file := self.folder / f"{label}.json").exists():
            shutil.rmtree(self.folder / label, ignore_errors=True)
            start = time.process_time()
            make(self.folder / label)
            seconds = time.process_time() - start
            with torch.no_grad():
                file.write_text(json.dumps([*map(float, self.recipe.scores(self.folder / label)), seconds]))
        return json.loads(file.read_text())

    def split(self):
        if not (file := self.folder / "diagnosis.nc").exists():
            recipe = self.recipe
            result = pentimento.diagnose_checkpoints(*self.given, recipe.old, by_block=False, **recipe.options)
            pentimento.save_result(result, file)
        result = pentimento.load_result(file)
        return f"split in {result.attrs['unit']}: {result['final_split'].to_series().round(3).to_dict()}"


def report(tuned, steps):
    after, before = tuned.judged("after", tuned.after), tuned.judged("at 0", partial(tuned.interpolated, 0))

    def row(label, make):
        old, new, seconds = tuned.judged(label, make)
        won, kept = (old - after[0]) / (before[0] - after[0]), (new - before[1]) / (after[1] - before[1])
        return (
            min(kept, KEEP),
            won,
            f"{label}: {old:.3f}, {new:.3f}; won back {won:.1%}, kept {kept:.1%}; {seconds:.0f} s",
        )

    spans = (f"{unit} {before[at]:.3f} to {after[at]:.3f}" for at, unit in enumerate(tuned.recipe.units))
    print("{}: old {}, new {}; {:.0f} s".format(tuned.name, *spans, after[2]), flush=True)
    lines = {
        "split": tuned.split,
        "repaired": lambda: row("repaired", tuned.repaired)[-1],
        "interpolated": lambda: max(row(f"at {each}", partial(tuned.interpolated, each)) for each in SHARES)[-1],
        "protected": lambda: row("protected", partial(tuned.after, protected=True))[-1],
    }
    for step in steps:
        if (tuned.name, step) != ("embedder", "protected"):
            print(" ", lines[step](), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(RECIPES))
    parser.add_argument("--only", nargs="*", default=STEPS, choices=STEPS)
    options = parser.parse_args()
    keep_freed_memory()
    for name in options.names:
        (options.folder / name).mkdir(parents=True, exist_ok=True)
        report(Finetune(name, options.data, options.folder), options.only)
