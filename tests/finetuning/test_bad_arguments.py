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
    print(*{"torch", "transformers", "xarray", "pandas", "scipy", "matplotlib"} & set(sys.modules))
"""
REPAIR = "repair base tuned --new-data new.jsonl --out out"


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
    ],
)
def test_a_bad_argument_is_refused_before_the_heavy_imports(line, message, tmp_path):
    for name in ("base/config.json", "tuned/config.json", "new.jsonl", "mine/report.html"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    command = [sys.executable, "-c", PROGRAM, *line.split()]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert process.returncode == 2
    assert message in process.stderr
    assert process.stdout.strip() == ""
