"""`ForgettingCallback` in a real `Trainer`."""

import peft
import pytest
import tiny_checkpoints as tiny
import torch
from manual import run_fragment
from transformers import Trainer, TrainerCallback, TrainingArguments

import pentimento
from pentimento.integrations.transformers import ForgettingCallback

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def before(tmp_path_factory):
    folder = tmp_path_factory.mktemp("before")
    tiny.write_language(folder / "old.jsonl", 0)
    return tiny.saved(tiny.speaking(tiny.built("gpt2"), 0, 40, 1e-2), folder)


def make_trainer(model, folder, rows=None, evaluations=None, **options):
    rows = rows or [{"input_ids": ids, "labels": ids} for ids in tiny.chains(1, 48, 0)]
    steps = {"max_steps": 6, "eval_strategy": "steps", "eval_steps": 3, "logging_steps": 1, "learning_rate": 1e-2}
    quiet = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    args = TrainingArguments(folder, **steps | quiet | options)
    eval_dataset = rows[:8] if evaluations is None else dict.fromkeys(evaluations, rows[:8])
    return Trainer(model, args, train_dataset=rows, eval_dataset=eval_dataset)


def get_forgetting_logs(trainer):
    return [entry for entry in trainer.state.log_history if "eval_forgetting_total" in entry]


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("options", [{}, {"bf16": True, "gradient_checkpointing": True}])
def test_training_is_the_same_bit_for_bit_and_the_split_is_the_commands(before, tmp_path, lora, options):
    """The model has dropout, so any use of the random numbers would show."""
    outcomes = []
    for watched in (False, True):
        torch.manual_seed(0)
        model = tiny.loaded(before).train()
        if lora:
            model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=64, lora_dropout=0.1))
            model.enable_input_require_grads()
        trainer = make_trainer(model, tmp_path, **options)
        if watched:
            trainer.add_callback(ForgettingCallback(trainer, before / "old.jsonl", tokenizer=tiny.tokenizer()))
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        outcomes.append((model.state_dict(), losses))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)

    assert [entry["step"] for entry in get_forgetting_logs(trainer)] == [3, 6]
    model.save_pretrained(tmp_path / "after")
    split = pentimento.diagnose_checkpoints(before, tmp_path / "after", before / "old.jsonl")["final_split"].to_series()
    assert split["total"] > 0.01
    assert {part: get_forgetting_logs(trainer)[-1][f"eval_forgetting_{part}"] for part in split.index} == pytest.approx(
        split.to_dict(), abs=1e-4
    )


def test_other_callbacks_get_each_old_set_once_for_several_evaluation_sets(before, tmp_path):
    seen = []

    class Tracker(TrainerCallback):
        def on_log(self, args, state, control, logs=None, **_):
            seen.extend(key for key in logs if key.endswith("_rigid"))

    trainer = make_trainer(tiny.loaded(before), tmp_path, evaluations="ab", max_steps=3)
    files = [before / "old.jsonl", tiny.write_language(tmp_path / "more.jsonl", 2)]
    trainer.add_callback(Tracker())
    trainer.add_callback(ForgettingCallback(trainer, files, tokenizer=tiny.tokenizer()))
    trainer.train()
    assert seen == [f"eval_forgetting_{name}rigid" for name in ("", "old.jsonl_", "more.jsonl_")]


def test_a_classifier_is_watched(tmp_path):
    model = tiny.classifying(tiny.built("bert", "AutoModelForSequenceClassification", num_labels=3), 0, 40, 3e-3)
    ids, labels = tiny.labelled(0, 90, 1000)
    old_rows = [{"text": tiny.words(row), "label": int(label)} for row, label in zip(ids, labels, strict=True)]
    old = tiny.write_rows(tmp_path / "old.jsonl", old_rows)
    rows = [{"input_ids": row, "labels": (label + 1) % 3} for row, label in zip(*tiny.labelled(0, 48, 0), strict=True)]
    trainer = make_trainer(model, tmp_path, rows)
    trainer.add_callback(ForgettingCallback(trainer, old, tokenizer=tiny.tokenizer()))
    trainer.train()
    accuracy = (model.eval()(ids).logits.argmax(1) == labels).double().mean().item()
    assert trainer.evaluate()["eval_forgetting_live"] == pytest.approx(accuracy)
    assert get_forgetting_logs(trainer)[-1]["eval_forgetting_total"] > 0.1


def test_a_model_that_diverged_gives_a_warning_and_no_error(before, tmp_path):
    trainer = make_trainer(tiny.loaded(before), tmp_path)
    trainer.add_callback(ForgettingCallback(trainer, before / "old.jsonl", tokenizer=tiny.tokenizer()))
    trainer.model.transformer.ln_f.weight.data[0] = torch.nan
    with pytest.warns(UserWarning, match="not measured at step 0"):
        assert "eval_forgetting_total" not in trainer.evaluate()


def test_what_cannot_be_watched_is_refused(before, tmp_path):
    with pytest.raises(pentimento.InputError, match="no tokenizer"):
        ForgettingCallback(make_trainer(tiny.loaded(before), tmp_path), before / "old.jsonl")
    prompted = peft.get_peft_model(
        tiny.loaded(before), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(pentimento.InputError, match="through the prompt"):
        ForgettingCallback(make_trainer(prompted, tmp_path), before / "old.jsonl", tokenizer=tiny.tokenizer())


def test_the_manuals_fragment(before, tmp_path, monkeypatch):
    monkeypatch.chdir(before)
    trainer = make_trainer(tiny.loaded(before), tmp_path)
    run_fragment("docs/finetuning/trainer.md", "ForgettingCallback", trainer=trainer, tokenizer=tiny.tokenizer())
    assert len(get_forgetting_logs(trainer)) == 2
