"""A report on checkpoints ends with a command that can be pasted."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

import pentimento
from pentimento.common.commands import format_command
from pentimento.common.report.kinds import make_report

STORED = Path(__file__).parents[1] / "stored"


def read_command(outcome):
    program, *arguments = shlex.split(outcome.out.splitlines()[-1])
    assert program == "pentimento"
    return arguments


def test_the_commands_lead_from_a_diagnosis_to_a_repair_and_to_its_diagnosis(pair, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my data").mkdir()
    old = shutil.copy(pair.old, "my data/it's $old.jsonl")
    options = ["--old-data", old, "--new-data", str(pair.new), "--max-tokens", "2048", "--no-end-token"]

    repair = read_command(cli("diagnose", pair.before, pair.after, *options, "--no-by-block"))
    assert repair == ["repair", str(pair.before), str(pair.after), *options, "--out", "after-repaired"]

    diagnose = read_command(cli(*repair))
    model = str(Path("after-repaired/model"))
    assert diagnose == ["diagnose", str(pair.before), model, *options, "--out", str(Path("after-repaired/diagnosis"))]
    assert cli(*diagnose).code == 0


def test_rows_in_memory_are_asked_for_in_words(pair):
    rows = [json.loads(line) for line in pair.old.read_text().splitlines()]
    result = pentimento.diagnose_checkpoints(pair.before, pair.after, rows, by_block=False, max_tokens=2048)
    advice = make_report(result).next_steps()[0]
    assert "adding --old-data with a file of your old data and --new-data with a file" in advice


@pytest.mark.parametrize("name", ["checkpoint-diagnosis-v2", "checkpoint-repair-v2"])
def test_an_earlier_result_gives_advice_without_made_up_paths(name):
    advice = make_report(pentimento.load_result(STORED / f"{name}.nc")).next_steps()[0]
    assert not {"FILE", "DIR", "None"} & set(advice.split())
    assert advice.isascii()


def test_a_model_whose_name_begins_with_a_hyphen_is_not_taken_for_an_option():
    command = format_command("diagnose", ["lab/base", "-tuned"], {"tasks": ["a", "b"], "same_classes": True})
    assert command == "pentimento diagnose lab/base ./-tuned --tasks a --tasks b --same-classes"
