"""How long each command takes to refuse a bad argument."""

from functools import partial
from pathlib import Path

from timing_cases import CASES, Workload

# Each line has one mistake. `{folder}` exists, and has the files that `make_refusal` writes.
BAD_LINES = {
    "demo": "demo --seed -1",
    "diagnose_run": "diagnose {folder}/missing.npz",
    "diagnose_option": "diagnose {folder}/run.npz --scaling nonsense",
    "diagnose_trials": "diagnose {folder}/missing.csv --label-column stimulus",
    "diagnose_checkpoints": "diagnose {folder}/model {folder}/model --old-data {folder}/missing.jsonl",
    "repair_run": "repair {folder}/missing.npz",
    "repair_trials": "repair {folder}/trials.csv --label-column stimulus --blocks 0",
    "repair_checkpoints": "repair {folder}/model {folder}/model --new-data {folder}/new.jsonl --keep 7",
    "sample": "sample {folder}/model --scope nonsense",
    "decode": "decode {folder}/missing.nc {folder}/trials.csv",
    "compare": "compare {folder}/run.npz {folder}/missing.npz",
    "train": "train --data {folder} --preset nonsense",
    "simulate": "simulate --engine nonsense",
    "mix": "mix --pairing nonsense",
    "reproduce": "reproduce anthes2023 --data {folder}/missing",
}


def make_refusal(line: str, large: bool, folder: Path) -> Workload:
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text('{"model_type": "llama"}')
    (folder / "new.jsonl").write_text('{"text": "a"}\n')
    (folder / "trials.csv").write_text("day,stimulus,n1\n1,a,0\n")
    (folder / "run.npz").touch()
    command = [word.format(folder=folder) for word in line.split()]
    return Workload(
        f"`{line.replace('{folder}/', '').replace('{folder}', '.')}`",
        "starting Python with Typer",
        lambda: None,
        command=[*command, "--out", folder / "out"],
        baseline_imports="import typer",
        statuses=(2,),
        has_sizes=False,
    )


CASES.update({f"refuse_{name}": partial(make_refusal, line) for name, line in BAD_LINES.items()})
