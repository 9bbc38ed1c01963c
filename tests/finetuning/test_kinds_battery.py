"""The checks that every kind of checkpoint passes. A new kind needs only its row in `kind_examples.py`."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
import xarray as xr
from kind_examples import EXAMPLES

import pentimento
from pentimento.common.results import warnings_of
from pentimento.finetuning.pair import CheckpointPair
from pentimento.finetuning.tasks import KINDS
from pentimento.integrations.transformers import ForgettingCallback, protect

ALIKE = "speech-to-text model", "sequence classifier, of a number", "sequence classifier, of several labels"
"""Where only the reading or the measure differs from another row's."""
NO_ROOM = "sequence classifier, of several labels", "sequence classifier, that ranks"
"""Toy models that are too small to hold both tasks, so that a repair may find nothing better."""


def only(*left_out):
    return pytest.mark.parametrize("kind", [name for name in EXAMPLES if name not in left_out])


@pytest.fixture(params=EXAMPLES)
def kind(request):
    return request.param


@pytest.fixture
def case(kind, kind_case):
    return kind_case(kind)


def test_every_kind_has_a_row():
    assert {each.name for each in KINDS} <= EXAMPLES.keys()


def test_it_is_recognised_and_its_scores_are_its_own_librarys(kind, case):
    assert json.loads(case.result.settings)["model"] == kind.partition(",")[0]
    found = [case.result["score"].sel(curve=["before", "live"]).values[0], case.result["new_score"].values]
    np.testing.assert_allclose(found, [[case.score(each, task) for each in case.models] for task in (0, 1)], atol=2e-5)


def test_the_parts_add_up_to_a_clear_loss(case):
    split = pentimento.tables(case.result)["split"].set_index("part")
    before, after = (case.score(each, 0) for each in case.models)
    parts = split.loc[["head_change", "rigid", "deformation", "forgotten"], "value"]
    assert parts.sum() == pytest.approx(case.sign * (before - after), abs=2e-5)
    assert 0 < split.loc["total", "low"] - 1e-9 < parts.sum() < split.loc["total", "high"] + 1e-9


@only(*ALIKE)
def test_against_itself_it_has_lost_nothing_and_compares_as_the_better(case):
    same = pentimento.diagnose_checkpoints(case.models[0], case.models[0], case.old)
    assert abs(same["final_split"]).max() < 1e-5
    compared = pentimento.compare({"tuned": case.result, "untouched": same}).sel(measure="total", pair=0)
    assert compared["paired"]
    np.testing.assert_allclose(
        -compared["difference_high"], case.result["final_split_low"].sel(part="total"), atol=1e-5
    )


@only(*ALIKE)
def test_a_killed_diagnosis_goes_on_and_out_changes_no_number(case, tmp_path, monkeypatch):
    def stop(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pentimento.diagnose_checkpoints(*case.models, case.old, new_data=case.new, out=tmp_path, progress=stop)
    load, sides = CheckpointPair.load, []
    monkeypatch.setattr(CheckpointPair, "load", lambda pair, side: sides.append(side) or load(pair, side))
    result = pentimento.diagnose_checkpoints(*case.models, case.old, new_data=case.new, out=tmp_path)
    xr.testing.assert_equal(result, case.result)
    assert "before" not in sides or "recall" in result  # An embedder is asked how it compares vectors.


def test_too_little_data_is_refused_by_name(case):
    with pytest.raises(pentimento.InputError, match=f"{case.old.name}.* too little"):
        pentimento.diagnose_checkpoints(*case.models, case.old, max_tokens=50)


def test_a_repair_loads_in_its_own_library_forgets_less_and_keeps_the_gain(kind, case, tmp_path):
    keep = 0 if kind == "sentence embedder" else 0.97  # That toy was only damaged, and has no gain to keep.
    result = pentimento.repair_checkpoints(*case.models, case.new, tmp_path, old_data=case.old, keep=keep)
    if kind in NO_ROOM and not result.attrs["repaired"]:
        assert not (tmp_path / "model").exists()
        return
    models = (*case.models, tmp_path / "model")
    (_, after, repaired), (start, tuned, kept) = ([case.sign * case.score(each, t) for each in models] for t in (0, 1))
    assert repaired > after
    assert kept - start > 0.9 * (tuned - start)
    again = pentimento.diagnose_checkpoints(case.models[0], tmp_path / "model", case.old, by_block=False)
    assert again["score"].sel(curve="live").item() == pytest.approx(case.sign * repaired, abs=2e-5)


def processor(pair):
    takes = pair.preprocessing["before"]
    return (
        SimpleNamespace(tokenizer=takes.processor, feature_extractor=takes.media()) if takes.media else takes.processor
    )


@only("sentence embedder")
def test_the_callback_gives_the_commands_split(case, tmp_path):
    pair = CheckpointPair.find(*case.models, "cpu")
    trainer = transformers.Trainer(pair.load("before"), transformers.TrainingArguments(tmp_path, report_to=[]))
    callback, found = ForgettingCallback(trainer, case.old, tokenizer=processor(pair)), {}
    trainer.model.load_state_dict(pair.load("after").state_dict())
    callback.on_evaluate(trainer.args, trainer.state, trainer.control, metrics=found)
    split = case.result["final_split"].to_series()
    assert [found[f"eval_forgetting_{part}"] for part in split.index] == pytest.approx(split.tolist(), abs=1e-4)


def without_labels(case, folder):
    """The old rows, with only what the model is given."""
    table = pd.read_parquet(case.old) if case.old.suffix == ".parquet" else pd.read_json(case.old, lines=True)
    if "negative" in table:
        table["documents"] = table.pop("positive") + table.pop("negative")
    answers = ["completion", "label", "ner_tags", "document"] + ["text"] * ("audio" in table)
    table.drop(columns=answers, errors="ignore").to_parquet(folder / "inputs.parquet")
    return folder / "inputs.parquet"


@only("causal language model", "masked language model", "sentence embedder")
def test_without_labels_the_old_model_is_right_and_the_new_one_is_not(case, tmp_path):
    result = pentimento.diagnose_checkpoints(*case.models, without_labels(case, tmp_path), by_block=False)
    assert "the old model's answers were taken as right" in " ".join(warnings_of(result))
    before, after = result["score"].sel(curve=["before", "live"]).values[0]
    if "text_score" in result:
        assert before <= case.score(case.models[0], 0) + 1e-4 < after
    else:
        assert after + 0.1 < before == pytest.approx(1)


@only("causal language model", "sequence classifier", "sentence embedder")
@pytest.mark.filterwarnings("ignore:Drift ended")
def test_protection_from_inputs_alone_keeps_most_of_what_is_lost_without(case, tmp_path):
    pair = CheckpointPair.find(*case.models, "cpu")
    (new,) = pair.read("after", {"new": case.new}, pair.kind.make_data_config([*pair.configs], seed=0))

    def collate(places):
        batch = new.batch(places)
        by_token = torch.full(batch.scored.shape, -100).masked_scatter(batch.scored, batch.targets.long())
        return {"labels": by_token if batch.task in ("masked", "entities") else batch.targets} | batch.inputs

    steps = 250 if new.task == "ranks" else 50  # A batch has few relevant candidates.
    options = {"max_steps": steps, "per_device_train_batch_size": 16, "learning_rate": 5e-3, "use_cpu": True}
    arguments = transformers.TrainingArguments(tmp_path, report_to=[], remove_unused_columns=False, **options)
    trainer = transformers.Trainer(pair.load("before").requires_grad_(), arguments, collate, range(len(new)))
    with pytest.raises(pentimento.InputError, match="need no labels"):
        protect(trainer, tokenizer=processor(pair))
    protect(trainer, without_labels(case, tmp_path), drift=0.1, tokenizer=processor(pair))
    trainer.train()
    trainer.save_model(tmp_path / "model")
    models = (*case.models, tmp_path / "model")
    (old, after, ours), (start, tuned, kept) = ([case.sign * case.score(each, t) for each in models] for t in (0, 1))
    assert ours - after > 0.5 * (old - after)
    assert kept - start > 0.3 * (tuned - start)
