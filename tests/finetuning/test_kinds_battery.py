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
from protected import DEFAULT_DRIFT

import pentimento
from pentimento.common.results import get_warnings
from pentimento.finetuning.pair import CheckpointPair
from pentimento.finetuning.tasks import KINDS
from pentimento.integrations.transformers import ForgettingCallback, protect

ALIKE = "speech-to-text model", "sequence classifier, of a number", "sequence classifier, of several labels"
"""Where only the reading or the measure differs from another row's."""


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
    load, sides = CheckpointPair.load_model, []
    monkeypatch.setattr(CheckpointPair, "load_model", lambda pair, side: sides.append(side) or load(pair, side))
    result = pentimento.diagnose_checkpoints(*case.models, case.old, new_data=case.new, out=tmp_path)
    xr.testing.assert_equal(result, case.result)
    assert "before" not in sides or "recall" in result  # An embedder is asked how it compares vectors.


def test_too_little_data_is_refused_by_name(case):
    with pytest.raises(pentimento.InputError, match=f"{case.old.name}.* too little"):
        pentimento.diagnose_checkpoints(*case.models, case.old, max_tokens=50)


def score_models(case, models, task):
    """Score saved models with their own library, signed so that higher is better. Task 0 is the old one."""
    return [case.sign * case.score(model, task) for model in models]


def compute_shares(case, finetuned, treated):
    """Return the share of the lost old score that `treated` recovers, and the share of the new gain that it retains."""
    models = (case.models[0], finetuned, treated)
    old_base, old_finetuned, old_treated = score_models(case, models, task=0)
    new_base, new_finetuned, new_treated = score_models(case, models, task=1)
    assert old_base - old_finetuned > 0.15, "The fine-tune forgets too little to test anything."
    assert new_finetuned - new_base > 0.15, "The fine-tune learns too little to test anything."
    recovered = (old_treated - old_finetuned) / (old_base - old_finetuned)
    retained = (new_treated - new_base) / (new_finetuned - new_base)
    return recovered, retained


def test_a_repair_recovers_most_of_the_old_score_and_retains_the_new(case, tmp_path):
    result = pentimento.repair_checkpoints(*case.models, case.new, tmp_path, old_data=case.old)
    assert result.attrs["repaired"]
    recovered, retained = compute_shares(case, case.models[1], tmp_path / "model")
    assert recovered > 0.6
    assert retained > 0.93  # The default of 0.97 is met on a few dozen validation rows, and these are all the rows.

    again = pentimento.diagnose_checkpoints(case.models[0], tmp_path / "model", case.old, by_block=False)
    assert again["score"].sel(curve="live").item() == pytest.approx(case.score(tmp_path / "model", 0), abs=2e-5)


def processor(pair):
    takes = pair.preprocessing["before"]
    return (
        SimpleNamespace(tokenizer=takes.processor, feature_extractor=takes.load_media_processor())
        if takes.load_media_processor
        else takes.processor
    )


@only("sentence embedder")
def test_the_callback_gives_the_commands_split(case, tmp_path):
    pair = CheckpointPair.find(*case.models, "cpu")
    trainer = transformers.Trainer(pair.load_model("before"), transformers.TrainingArguments(tmp_path, report_to=[]))
    callback, found = ForgettingCallback(trainer, case.old, tokenizer=processor(pair)), {}
    trainer.model.load_state_dict(pair.load_model("after").state_dict())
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
    assert "the base model's predictions were used as labels" in " ".join(get_warnings(result))
    before, after = result["score"].sel(curve=["before", "live"]).values[0]
    if "text_score" in result:
        assert before <= case.score(case.models[0], 0) + 1e-4 < after
    else:
        assert after + 0.1 < before == pytest.approx(1)


def make_trainer(kind, case, folder):
    """Make a trainer that fine-tunes the base model on the new data. Return it with the model's processor."""
    pair = CheckpointPair.find(*case.models, "cpu")
    (new,) = pair.read_data("after", {"new": case.new}, pair.kind.make_data_config([*pair.configs], seed=0))

    def collate(indices):
        batch = new.make_batch(indices)
        labels = batch.targets
        if kind == "causal language model":
            labels = batch.inputs["input_ids"]
        elif batch.task in ("masked", "entities"):
            labels = torch.full(batch.loss_mask.shape, -100).masked_scatter(batch.loss_mask, batch.targets.long())
        return {"labels": labels} | batch.inputs

    arguments = transformers.TrainingArguments(
        folder,
        max_steps=80,
        per_device_train_batch_size=16,
        learning_rate=2e-3 if kind == "causal language model" else 5e-3,
        remove_unused_columns=False,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(pair.load_model("before").requires_grad_(), arguments, collate, range(len(new)))
    return trainer, processor(pair)


@only("sentence embedder")  # `protect` refuses embedders.
def test_protection_from_inputs_alone_keeps_most_of_what_standard_finetuning_loses(kind, case, tmp_path):
    standard, _ = make_trainer(kind, case, tmp_path / "standard")
    standard.train()
    standard.save_model()

    protected, tokenizer = make_trainer(kind, case, tmp_path / "protected")
    if kind == "causal language model":
        protect(protected, tokenizer=tokenizer)  # It writes its own old data.
    else:
        with pytest.raises(pentimento.InputError, match="need no labels"):
            protect(protected, tokenizer=tokenizer)
        protect(protected, without_labels(case, tmp_path), tokenizer=tokenizer)
    protected.train()
    protected.save_model()

    recovered, retained = compute_shares(case, tmp_path / "standard", tmp_path / "protected")
    assert recovered > 0.7
    assert retained > 0.8
    assert protected.state.log_history[-1]["protection_drift"] <= DEFAULT_DRIFT
