"""Apply remedies to one fine-tune, and score what each saves by plain `generate`.

    python -m benchmarks.assistants.compare DATA FOLDER NAME [REMEDY ...] [--seed N]

FOLDER is what `finetunes.py` made. A remedy may take one number, as in `repair=2` for a budget of 2, or
`two-teachers=1e-4` for a learning rate. Finished work is kept, and the table is printed at the end.
"""

import argparse
import json
import shutil
import time
from pathlib import Path

import pandas as pd

from benchmarks.assistants.diagnosis import load_or_compute
from benchmarks.assistants.finetunes import RECIPES
from benchmarks.assistants.plain import PlainModel
from benchmarks.assistants.remedies import REMEDIES, Case
from benchmarks.assistants.scores import score_model
from pentimento.cli.allocator import keep_freed_memory


def score(case, path, file):
    return load_or_compute(file, lambda: score_model(PlainModel(case.base, path), case.name, case.data, case.folder))


def apply_and_score(case, remedy):
    work = case.folder / case.name / f"{remedy}, seed {case.seed}"
    name, *numbers = remedy.split("=")

    def apply():
        shutil.rmtree(work / "model", ignore_errors=True)
        start = time.process_time()
        REMEDIES[name](case, work / "model", *map(float, numbers))
        return {"seconds": time.process_time() - start}

    cost = load_or_compute(work / "cost.json", apply)
    return score(case, str(work / "model"), work / "scores.json") | cost


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("name", choices=RECIPES)
    parser.add_argument("remedies", nargs="*", default=list(REMEDIES))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    keep_freed_memory()

    case = Case(options.name, options.data, options.folder.resolve(), options.seed)
    own_folder = case.folder / case.name
    training_cost = json.loads((own_folder / "after.json").read_text())
    columns = {
        "base": score(case, case.base, own_folder / "base scores.json"),
        "fine-tuned": score(case, str(case.after), own_folder / "scores.json") | training_cost,
    }
    for remedy in options.remedies:
        if (remedy, case.name) != ("eaft", "dpo"):
            columns[remedy] = apply_and_score(case, remedy)
    print(pd.DataFrame(columns).round(2).to_string())
