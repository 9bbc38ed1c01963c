"""Apply remedies to one fine-tune, and score what each saves by plain `generate`.

    python -m benchmarks.assistants.compare DATA FOLDER NAME [REMEDY ...] [--seeds N ...] [--results FILE]

FOLDER is what `finetunes.py` made. A remedy may take one number, as in `repair=2` for a budget of 2, or
`two-teachers=1e-4` for a learning rate. Each model's scores are added to a CSV file, and a model that is there already
is skipped. The fine-tune's table is printed at the end.
"""

import argparse
import json
import shutil
import time
from pathlib import Path

import pandas as pd
from filelock import FileLock

from benchmarks.assistants.finetunes import RECIPES
from benchmarks.assistants.plain import PlainModel
from benchmarks.assistants.remedies import REMEDIES, Case
from benchmarks.assistants.scores import score_model
from pentimento.cli.allocator import keep_freed_memory

KEYS = ["fine-tune", "model", "seed"]


def read_results(file):
    return pd.read_csv(file) if file.exists() else pd.DataFrame(columns=KEYS)


def make_model(case, model_name):
    """Return the path of a model, and the CPU seconds that it takes to make."""
    if model_name == "base":
        return case.base, None
    if model_name == "fine-tuned":
        return str(case.after), json.loads(case.after.with_suffix(".json").read_text())["seconds"]
    work = case.folder / case.name / f"{model_name}, seed {case.seed}"
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir()
    remedy, *numbers = model_name.split("=")
    start = time.process_time()
    REMEDIES[remedy](case, work / "model", *map(float, numbers))
    return str(work / "model"), time.process_time() - start


def add_result(case, model_name, file):
    key = (case.name, model_name, case.seed)
    if key in read_results(file).set_index(KEYS).index:
        return
    path, seconds = make_model(case, model_name)
    scores = score_model(PlainModel(case.base, path), case.name, case.data, case.folder)
    row = dict(zip(KEYS, key, strict=True)) | scores | {"seconds": seconds and round(seconds)}
    with FileLock(case.folder / "results.lock"):  # Several processes can share the benchmark.
        rows = [*read_results(file).to_dict("records"), row]
        pd.DataFrame(rows).sort_values(KEYS).round(3).to_csv(file, index=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("name", choices=RECIPES)
    parser.add_argument("remedies", nargs="*", default=list(REMEDIES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--results", type=Path, help="by default, results.csv in FOLDER")
    options = parser.parse_args()
    keep_freed_memory()

    results_file = options.results or options.folder / "results.csv"
    first_case = Case(options.name, options.data, options.folder.resolve(), 0)
    add_result(first_case, "base", results_file)
    add_result(first_case, "fine-tuned", results_file)
    for seed in options.seeds:
        for remedy in options.remedies:
            if (remedy, options.name) != ("eaft", "dpo"):
                add_result(first_case._replace(seed=seed), remedy, results_file)
    results = read_results(results_file).set_index(KEYS).loc[options.name]
    print(results.T.round(2).to_string())
