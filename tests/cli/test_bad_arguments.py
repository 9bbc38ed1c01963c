"""Bad arguments are refused before any library that is slow to import."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import sys
from pentimento.cli.main import main
try:
    main()
finally:
    print(*{"torch", "transformers", "xarray", "pandas", "scipy", "sklearn", "numba", "matplotlib"} & set(sys.modules))
"""
REPAIR = "repair base tuned --new-data new.jsonl --out out"


def refuse(line, message, tmp_path):
    """Check that a command is refused with the message, and return the slow libraries that it imported."""
    for name in ("base/config.json", "tuned/config.json", "new.jsonl", "mine/report.html", "a.npz"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    command = [sys.executable, "-c", PROGRAM, *line.split()]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert process.returncode == 2
    assert message in process.stderr
    return set(process.stdout.split())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("diagnose base tuned --old-data lost.txt", "There is no file lost.txt"),
        ("diagnose base tuned --questions lost.csv", "There is no file lost.csv"),
        ("diagnose base tuned --score everything", "must be assistant or all"),
        ("diagnose base tuned --max-tokens 0", "--max-tokens (max_tokens=) is 0"),
        ("diagnose base tuned --quantise 4bit", "must be nf4, fp4 or int8"),
        ("diagnose base tuned --out new.jsonl/out", "Nothing can be written"),
        ("diagnose base ../lost", "There is no folder ../lost"),
        ("repair base tuned --out out", "need --new-data"),
        ("repair base tuned --new-data lost.jsonl --out out", "There is no file lost.jsonl"),
        ("repair base new.jsonl --new-data new.jsonl --out out", "new.jsonl is a file"),
        ("repair base tuned --new-data new.jsonl --out mine", "is there already"),
        (f"{REPAIR} --keep 97", "a share from 0 to 1"),
        (f"{REPAIR} --budget 0", "a number from 0.25 to 64"),
        (f"{REPAIR} --scope everything", "must be similar or system-prompt"),
        ("sample base --out samples.jsonl --new-data lost.jsonl", "There is no file lost.jsonl"),
        ("sample base --out samples.jsonl --scope everything", "must be similar or system-prompt"),
        ("sample base --out new.jsonl", "is there already"),
        ("sample ../lost --out samples.jsonl", "There is no folder ../lost"),
        ("diagnose base tuned --device gpu", "Device 'gpu' cannot be used"),
        ("diagnose base tuned --max-memory 20G", "Give a size"),
        ("sample base --out samples.jsonl --device gpu", "Device 'gpu' cannot be used"),
        ("train --data . --device gpu", "Device 'gpu' cannot be used"),
        ("train --data . --epochs 0", "it must be at least 1"),
        ("reproduce strategies --data . --device gpu", "Device 'gpu' cannot be used"),
        ("diagnose runs missing.npz", "does not exist"),
        ("diagnose runs a.npz --scaling big", "--scaling is 'big'"),
        ("repair runs a.npz --objective ranking", "--objective is 'ranking'"),
        ("repair runs a.npz --onsets soon", "--onsets is 'soon'"),
        ("compare a.npz", "at least two"),
        ("compare a.npz missing", "does not exist"),
        ("compare a.npz a.npz --spread wide", "--spread is 'wide'"),
        ("train --data missing", "does not exist"),
        ("train --data . --strategy magic", "--strategy is 'magic'"),
        ("simulate --similarity 0,1.5", "not 1.5"),
        ("simulate --engine euler", "engine must be one of"),
        ("simulate --optimise --budget 2", "budget is a share, and must lie in"),
        ("mix --lr -1", "lr must be a positive number"),
        ("mix --data nowhere", "must be a folder"),
        ("reproduce lee2022 --data nowhere", "must be a folder"),
    ],
)
def test_a_bad_argument_is_refused_before_the_heavy_imports(line, message, tmp_path):
    assert refuse(line, message, tmp_path) == set()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("diagnose lost.csv --label-column s", "no such file"),
        ("diagnose lost.csv --label-column s --objective multilabel", "for trials, choose from"),
        ("repair lost.csv --label-column s --blocks 1", "blocks is 1"),
        ("repair lost.csv --label-column s --undetected gone", "choose missing or silent"),
        ("decode nowhere lost.csv", "no such file or folder"),
    ],
)
def test_a_bad_argument_for_recordings_is_refused_with_pandas_alone(line, message, tmp_path):
    assert refuse(line, message, tmp_path) <= {"pandas"}
