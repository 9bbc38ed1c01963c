import copy
import json
import re
from pathlib import Path

import numpy as np
import torch
from planted import sequence

import pentimento
from pentimento.checkpoints.notices import Code as CheckpointCode
from pentimento.core.notices import Code, notice, said_once
from pentimento.core.results import warnings_of
from pentimento.recordings.notices import Code as RecordingCode
from pentimento.runs.notices import Code as RunCode

SOURCES = {path: path.read_text(encoding="utf-8") for path in Path(pentimento.__file__).parent.rglob("*.py")}


def test_every_code_is_used_and_no_other_file_words_a_warning():
    codes = {code.name for area in (Code, CheckpointCode, RecordingCode, RunCode) for code in area}
    assert set(re.findall(r"\bCode\.([A-Z_0-9]+)", "".join(SOURCES.values()))) == codes
    assert [path.name for path, text in SOURCES.items() if "warnings.warn(" in text] == ["notices.py"]


def test_notices_are_joined_by_subject_and_then_by_place():
    first, second, other = (
        notice(RecordingCode.FEW_TRIALS, [name], least=count) for name, count in zip("abc", (5, 5, 4), strict=True)
    )
    said = said_once([first.at("m1"), second.at("m1"), other, first.at("m2"), second.at("m2"), first.at("m2")])
    assert list(map(str, said)) == [
        "m1, m2: Left out on some days, for having under 5 trials on that day or the reference: 'a', 'b'.",
        "Left out on some days, for having under 4 trials on that day or the reference: 'c'.",
    ]


def test_users_text_is_never_taken_for_wording():
    assert (
        str(notice(RunCode.IGNORED_KEY, ["{n:a|b}"])) == "The key '{n:a|b}' is not part of the format, and was ignored."
    )


def test_what_holds_for_every_layer_is_said_once():
    model = torch.nn.Sequential(*(torch.nn.Linear(20, 20) for _ in range(3)))
    labels = torch.arange(10) % 2
    train, test = ((torch.randn(10, 20) + 9 * labels[:, None], labels) for _ in range(2))
    result = pentimento.diagnose_finetuning(model, copy.deepcopy(model), train, test, layers=["0", "1", "2"])
    assert json.loads(result.attrs["notices"]) == [
        {"code": "few_examples", "about": ["old task"], "places": [], "examples": 10},
        {"code": "no_heads", "about": ["0", "1", "2"], "places": []},
    ]
    assert warnings_of(result)[1].startswith("Layers '0', '1', '2' have no linear readout")


def test_what_holds_for_every_task_and_repetition_is_said_once():
    runs = [sequence(units=30, train=20, seed=seed) | {"x": np.ones(1), "y": np.ones(1)} for seed in range(2)]
    ignored, few = warnings_of(pentimento.diagnose(runs, repair=False))
    assert ignored.startswith("The keys 'x', 'y' are not")
    assert few.startswith("Tasks 't0', 't1' have fewer training examples (20)")
