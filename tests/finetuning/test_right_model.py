"""Tests that the model that is measured is the one that the user trained, or else that the call is refused."""

import copy
import json
import shutil

import numpy as np
import peft
import pytest
import tiny_checkpoints as tiny
import torch
from huggingface_hub import constants
from transformers import AutoModelForSequenceClassification, EarlyStoppingCallback, Trainer, TrainingArguments

import pentimento
from pentimento import InputError
from pentimento.finetuning.models import checkpoint as folders
from pentimento.finetuning.models.placement import parse_max_memory
from pentimento.integrations.transformers import ForgettingCallback

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# These `TrainingArguments` keep a trainer on the CPU, with no loggers or progress bars.
QUIET_TRAINING = {"use_cpu": True, "report_to": [], "disable_tqdm": True}


def score_finetuned(before, after, old_data, **options):
    """Return the fine-tuned model's score on the old data, according to a diagnosis."""
    result = pentimento.diagnose_checkpoints(before, after, old_data, by_block=False, **options)
    return result["score"].sel(curve="live").item()


def train_adapter(base_folder, adapter_folder, recorded_base):
    """Train and save an adapter whose config names `recorded_base` as its base, and return the PEFT model."""
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
    peft_model = peft.get_peft_model(tiny.loaded(base_folder), config)
    peft_model = tiny.speaking(peft_model, 1, 3, 1e-2)
    peft_model.peft_config["default"].base_model_name_or_path = None if recorded_base is None else str(recorded_base)
    peft_model.save_pretrained(adapter_folder, save_embedding_layers=False)
    return peft_model


@pytest.mark.parametrize("case", ["a copy", "a rounded copy", "the same name elsewhere", "no name"])
def test_an_adapter_whose_base_is_certain_needs_no_option(pair, tmp_path, case):
    dtype = torch.bfloat16 if case == "a rounded copy" else torch.float32
    base_copy = tiny.saved(copy.deepcopy(pair.first).to(dtype), tmp_path / "copy")
    recorded_bases = {
        "a copy": base_copy,
        "a rounded copy": base_copy,
        "the same name elsewhere": "/cluster/models/before",
        "no name": None,
    }
    peft_model = train_adapter(base_copy, tmp_path / "adapter", recorded_bases[case])

    loss = score_finetuned(pair.before, tmp_path / "adapter", pair.old)

    assert loss == pytest.approx(tiny.own_loss(peft_model, pair.old), abs=1e-4)


@pytest.mark.parametrize(("case", "message"), [("missing", "cannot be found"), ("another model", "weights differ")])
def test_an_adapter_whose_base_is_uncertain_is_refused_until_the_base_is_given(pair, tmp_path, case, message):
    """The adapter is a second stage of training, on top of the fine-tuned model."""
    adapter = tmp_path / "adapter"
    recorded_base = tmp_path / "missing" if case == "missing" else pair.before
    peft_model = train_adapter(pair.after, adapter, recorded_base)

    with pytest.raises(InputError, match=f"{message}.*--adapter-base"):
        score_finetuned(pair.after, adapter, pair.old)
    for before in (pair.before, pair.after):
        loss = score_finetuned(before, adapter, pair.old, adapter_base=pair.after)
        assert loss == pytest.approx(tiny.own_loss(peft_model, pair.old), abs=1e-4)


def test_an_adapter_that_lacks_embeddings_for_its_new_tokens_is_refused(pair, tmp_path):
    model = tiny.loaded(pair.before)
    model.resize_token_embeddings(tiny.VOCABULARY + 2)
    config = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[tiny.VOCABULARY + 1])
    peft.get_peft_model(model, config).save_pretrained(tmp_path, save_embedding_layers=False)
    with pytest.raises(InputError, match="adds 2 tokens"):
        score_finetuned(pair.before, tmp_path, pair.old)


def test_the_user_must_say_whether_an_adapters_head_has_the_base_classes(classifiers, tmp_path):
    """Only the head's rows are permuted, so the backbone has forgotten nothing."""
    before = classifiers.before
    model = tiny.loaded(before, "AutoModelForSequenceClassification")
    peft_model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))
    for parameter in model.classifier.modules_to_save["default"].parameters():
        parameter.data = parameter.data.roll(1, 0)
    peft_model.save_pretrained(tmp_path)

    with pytest.raises(InputError, match="--same-classes"):
        score_finetuned(before, tmp_path, classifiers.old)
    base_accuracy = score_finetuned(before, before, classifiers.old)
    assert base_accuracy > 0.9
    assert score_finetuned(before, tmp_path, classifiers.old, same_classes=True) < 0.1
    assert score_finetuned(before, tmp_path, classifiers.old, same_classes=False) == base_accuracy


def test_labels_that_could_be_names_or_indices_are_refused_until_the_user_says_which(classifiers, tmp_path):
    model = copy.deepcopy(classifiers.first)
    model.config.id2label = {0: "1", 1: "2", 2: "0"}
    folder = tiny.saved(model, tmp_path)
    input_ids, labels = tiny.labelled(0, 200, 1000)
    rows = [
        {"text": tiny.words(token_ids), "label": int(label)} for token_ids, label in zip(input_ids, labels, strict=True)
    ]
    predicted_indices = model(input_ids).logits.argmax(1)
    predicted_names = (predicted_indices + 1) % 3

    with pytest.raises(InputError, match="--labels names"):
        score_finetuned(folder, folder, rows)
    for meaning, predictions in [("numbers", predicted_indices), ("names", predicted_names)]:
        expected_accuracy = (predictions == labels).float().mean().item()
        assert score_finetuned(folder, folder, rows, labels=meaning) == pytest.approx(expected_accuracy)


def test_a_run_whose_best_checkpoint_is_not_its_latest_is_ambiguous(pair, tmp_path):
    tiny.saved(pair.first, tmp_path / "checkpoint-1")
    state_file = tiny.saved(pair.second, tmp_path / "checkpoint-2") / "trainer_state.json"

    state_file.write_text(json.dumps({"best_model_checkpoint": "C:\\runs\\checkpoint-1"}))
    with pytest.raises(InputError, match=r"checkpoint-1 or .*checkpoint-2"):
        score_finetuned(pair.before, tmp_path, pair.old)

    state_file.write_text(json.dumps({"best_model_checkpoint": "/runs/checkpoint-2"}))
    loss = score_finetuned(pair.before, tmp_path, pair.old)
    assert loss == pytest.approx(tiny.own_loss(pair.second, pair.old), abs=1e-4)


def test_checkpoints_that_diverged_are_skipped_and_fail_the_gate(pair, cli, tmp_path):
    diverged = copy.deepcopy(pair.second)
    diverged.model.embed_tokens.weight.data[1] = torch.nan  # The data does not have this token.
    for step, model in enumerate((diverged, pair.second, diverged), start=1):
        tiny.saved(model, tmp_path / f"run/checkpoint-{step}")
    data_options = ["--old-data", pair.old, "--new-data", pair.new]
    command = ["diagnose", pair.before, tmp_path / "run", *data_options, "--no-by-block"]

    assert "NaN or infinite" in cli(*command).err

    outcome = cli(*command, "--all-checkpoints", "--fail-above", 100, "--out", tmp_path / "out")
    assert outcome.code == 3
    assert "at step 1, 3" in outcome.out
    result = pentimento.load_result(tmp_path / "out/result.nc")
    assert result.best == 2
    assert np.isnan(result["step_gain"]).values.tolist() == [True, False, True]


@pytest.mark.parametrize(("size", "n_bytes"), [("20gb", 20 * 10**9), ("20Gb", 20 * 10**9), ("1gib", 2**30)])
def test_a_memory_size_in_lower_case_means_bytes_and_not_bits(size, n_bytes):
    assert parse_max_memory(size, "cpu") == {"cpu": n_bytes}


def test_a_download_asks_for_all_tokenizer_files_and_passes_on_the_hubs_error(monkeypatch):
    requested_patterns = []

    def download_gated_model(_name, allow_patterns, **_kwargs):
        requested_patterns.extend(allow_patterns)
        raise OSError("401 Client Error.\n\nAccess is restricted. Please log in.")

    monkeypatch.setattr(folders, "snapshot_download", download_gated_model)
    with pytest.raises(InputError, match="Please log in"):
        folders.find_checkpoint("lab/big")
    assert {"*.codes", "*.spm"} <= set(requested_patterns)


def write_harness_task(folder, correct_choice):
    """Write a multiple-choice task for lm-evaluation-harness, in which choice 0 is likely and choice 1 is not."""
    rows = []
    for token_ids in tiny.chains(0, 4, 0):
        rows.append({"question": tiny.words(token_ids[:4]), "choices": [tiny.words(token_ids[4:]), "<unk> " * 20]})
    data_file = tiny.write_rows(folder / "rows.jsonl", rows)
    task = {
        "task": "mine",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data_file)}, "cache_dir": str(folder)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": correct_choice,
        "metric_list": [{"metric": "acc"}],
    }
    task_file = folder / "mine.yaml"
    task_file.write_text(json.dumps(task))
    return task_file


def test_the_harness_leaves_the_model_unchanged_and_notices_an_edited_task(pair, tmp_path):
    def interrupt_at_the_end(done, total):
        if done >= total:
            raise KeyboardInterrupt  # A run that finishes deletes its cache.

    # The config still says that the head is tied, so tying the weights again would change the model.
    model = copy.deepcopy(pair.first)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    after = tiny.saved(tiny.speaking(model, 1, 30, 3e-3), tmp_path / "after")
    options = {"new_data": pair.new, "out": tmp_path / "out"}

    task_file = write_harness_task(tmp_path, correct_choice=1)
    with pytest.raises(KeyboardInterrupt):
        pentimento.diagnose_checkpoints(pair.before, after, tasks=task_file, progress=interrupt_at_the_end, **options)
    task_file = write_harness_task(tmp_path, correct_choice=0)
    result = pentimento.diagnose_checkpoints(pair.before, after, tasks=task_file, **options)

    assert result["harness_score"].sel(model="before").item() == 1
    expected_loss = tiny.own_loss(tiny.loaded(after), pair.new)
    assert result["new_score"].sel(side="after") == pytest.approx(expected_loss, abs=1e-3)


def test_the_callbacks_metric_selects_the_model_that_forgets_least_and_stops_early(pair, tmp_path):
    rows = [{"input_ids": token_ids, "labels": token_ids} for token_ids in tiny.chains(1, 48, 0)]
    args = TrainingArguments(
        tmp_path,
        max_steps=12,
        learning_rate=1e-2,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        load_best_model_at_end=True,
        metric_for_best_model="forgetting_total",
        **QUIET_TRAINING,
    )
    trainer = Trainer(
        tiny.loaded(pair.before), args, train_dataset=rows, eval_dataset=rows[:8], callbacks=[EarlyStoppingCallback(1)]
    )
    old_data = [pair.old, shutil.copy(pair.old, tmp_path)]  # Only their paths tell these two files apart.
    trainer.add_callback(ForgettingCallback(trainer, old_data, tokenizer=tiny.tokenizer()))

    trainer.train()

    assert trainer.state.global_step == 4
    assert trainer.state.best_global_step == 2
    for log_entry in trainer.state.log_history:
        assert not any("/" in key for key in log_entry), "A path was logged, and would reach the model card."


def test_the_callback_takes_the_base_head_from_the_revision_that_was_loaded(pair, tmp_path, monkeypatch):
    tokenizer = tiny.tokenizer()
    tokenizer.mask_token = "<user>"
    repository = tmp_path / "hub/models--lab--bert"
    (repository / "refs").mkdir(parents=True)
    for seed, revision in enumerate(("main", "v1")):
        commit = str(seed) * 40
        tiny.built("bert", "AutoModelForMaskedLM", seed).save_pretrained(repository / "snapshots" / commit)
        tokenizer.save_pretrained(repository / "snapshots" / commit)
        (repository / "refs" / revision).write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def evaluate_with_callback(name_or_path, **options):
        rows = [{"input_ids": token_ids, "labels": 0} for token_ids in tiny.chains(0, 8, 0)]
        model = AutoModelForSequenceClassification.from_pretrained(name_or_path, **options)
        args = TrainingArguments(tmp_path / "run", **QUIET_TRAINING)
        trainer = Trainer(model, args, train_dataset=rows, eval_dataset=rows)
        trainer.add_callback(ForgettingCallback(trainer, pair.old, tokenizer=tokenizer))
        return trainer.evaluate()["eval_forgetting_live"]

    v1_folder = repository / "snapshots" / ("1" * 40)
    v1_loss = evaluate_with_callback(v1_folder)
    assert evaluate_with_callback("lab/bert", revision="v1") == v1_loss
    assert evaluate_with_callback("lab/bert") != v1_loss

    # A head that is saved only as a pickle is not opened.
    torch.save(tiny.loaded(v1_folder, "AutoModelForMaskedLM").state_dict(), v1_folder / "pytorch_model.bin")
    (v1_folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match="old head"):
        evaluate_with_callback(v1_folder)
