import copy
import json
import re
from pathlib import Path

import torch
from planted import sequence

import pentimento
from pentimento.common.notices import Code, merge_notices, notice
from pentimento.common.results import get_warnings
from pentimento.continual.notices import Code as RunCode
from pentimento.finetuning.notices import Code as CheckpointCode
from pentimento.recordings.notices import Code as RecordingCode

SOURCES = {path: path.read_text(encoding="utf-8") for path in Path(pentimento.__file__).parent.rglob("*.py")}


def test_every_code_is_used_and_no_other_file_words_a_warning():
    codes = {code.name for area in (Code, CheckpointCode, RecordingCode, RunCode) for code in area}
    assert set(re.findall(r"\bCode\.([A-Z_0-9]+)", "".join(SOURCES.values()))) == codes
    assert [path.name for path, text in SOURCES.items() if "warnings.warn(" in text] == ["notices.py"]


def test_notices_are_joined_by_subject_and_then_by_place():
    first, second, other = (
        notice(RunCode.CONSTANT_TARGETS, [column], key=key) for column, key in enumerate(("a", "a", "b"))
    )
    said = merge_notices(
        [
            first.with_place("m1"),
            second.with_place("m1"),
            other,
            first.with_place("m2"),
            second.with_place("m2"),
            first.with_place("m2"),
        ]
    )
    assert list(map(str, said)) == [
        "m1, m2: Columns 0, 1 of 'a' never vary, so they are left out of the score.",
        "Column 2 of 'b' never varies, so it is left out of the score.",
    ]


def test_users_text_is_never_taken_for_wording():
    assert str(notice(RunCode.NOT_CONVERGED, ["{n:a|b}"])) == "The probe for '{n:a|b}' did not converge."


def test_what_holds_for_every_layer_is_said_once():
    model = torch.nn.Sequential(*(torch.nn.Linear(20, 20) for _ in range(3)))
    labels = torch.arange(10) % 2
    train, test = ((torch.randn(10, 20) + 9 * labels[:, None], labels) for _ in range(2))
    result = pentimento.diagnose_finetuning(model, copy.deepcopy(model), train, test, layers=["0", "1", "2"])
    assert json.loads(result.attrs["notices"]) == [
        {"code": "few_examples", "about": ["old task"], "places": [], "examples": 10},
        {"code": "probe_stands_in", "about": ["old task"], "places": []},
    ]
    assert get_warnings(result)[1].startswith("The run has no linear head for 'old task'")


def test_what_holds_for_every_task_and_repetition_is_said_once():
    runs = [sequence(units=30, train=20, seed=seed) for seed in range(2)]
    (few,) = get_warnings(pentimento.diagnose(runs, repair=False))
    assert few.startswith("Tasks 't0', 't1' have too few training examples (20)")
