"""Groups and tags of lm-evaluation-harness's tasks."""

import json

import pytest
import tiny_chats
import tiny_checkpoints as tiny

import pentimento
from pentimento.finetuning.chat.harness import HarnessTasks
from pentimento.finetuning.decompose.steps import summarise_steps


def write_task(folder, name, exchanges):
    rows = [{"question": prompt, "choices": [response, "ticket loan filed"]} for prompt, response in exchanges]
    data_file = tiny.write_rows(folder / f"{name}.jsonl", rows)
    task = {
        "task": name,
        "tag": "subjects",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data_file)}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (folder / f"{name}.yaml").write_text(json.dumps(task))


@pytest.fixture
def folder(tmp_path):
    """A folder with a task of 2 rows and one of 6."""
    write_task(tmp_path, "tickets", tiny_chats.exchanges("new", 2, 1))
    write_task(tmp_path, "capitals", tiny_chats.exchanges("old", 6, 1))
    return tmp_path


@pytest.mark.parametrize(
    ("aggregation", "weights"),
    [({"aggregate_metric_list": [{"metric": "acc", "weight_by_size": True}]}, (2 / 8, 6 / 8)), ({}, (0.5, 0.5))],
)
def test_a_run_forgets_by_the_score_of_the_group_in_a_file(chats, folder, aggregation, weights):
    (folder / "exam.yaml").write_text(json.dumps({"group": "exam", "task": ["tickets", "capitals"]} | aggregation))
    result = pentimento.diagnose_checkpoints(chats.before, chats.after, tasks=folder / "exam.yaml")
    scores = result["harness_score"].assign_coords(harness=result["harness_task"].values)
    losses = scores.sel(model="before") - scores.sel(model="after")
    assert losses.sel(harness="tickets") < losses.sel(harness="capitals")

    summary = summarise_steps({1: result}, [1], "loss")
    expected = losses.sel(harness=["tickets", "capitals"]).values @ weights
    assert summary["step_forgetting"].item() == pytest.approx(expected)
    assert summary.attrs["forgetting_unit"] == "acc on exam"


def test_a_group_that_the_harness_would_not_find_is_refused(folder):
    (folder / "exam.yml").write_text(json.dumps({"group": "exam", "task": ["tickets"]}))
    with pytest.raises(pentimento.InputError, match=r"must end in \.yaml"):
        HarnessTasks.load([str(folder / "exam.yml")], None)


def test_editing_a_member_in_a_folder_below_changes_the_fingerprint(folder):
    (folder / "exam.yaml").write_text(json.dumps({"group": "exam", "task": ["tickets"]}))
    (folder / "subjects").mkdir()
    member = (folder / "tickets.yaml").rename(folder / "subjects" / "tickets.yaml")
    original = HarnessTasks.load([str(folder / "exam.yaml")], None)
    member.write_text(json.dumps(json.loads(member.read_text()) | {"doc_to_target": 1}))
    assert HarnessTasks.load([str(folder / "exam.yaml")], None).fingerprint != original.fingerprint
