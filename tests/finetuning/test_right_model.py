"""The model that is measured is the one that the user trained, or the call is refused."""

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
from pentimento.finetuning.models import folders
from pentimento.finetuning.models.placement import room_in
from pentimento.integrations.transformers import ForgettingCallback

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True}


def live(*given, **options):
    return pentimento.diagnose_checkpoints(*given, by_block=False, **options)["score"].sel(curve="live").item()


def adapter_on(base, folder, named):
    """Train an adapter on `base`, and have its config say that its base is `named`."""
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
    tuned = tiny.speaking(peft.get_peft_model(tiny.loaded(base), config), 1, 3, 1e-2)
    tuned.peft_config["default"].base_model_name_or_path = named and str(named)
    tuned.save_pretrained(folder, save_embedding_layers=False)
    return tuned


@pytest.mark.parametrize("named", ["a copy", "a rounded copy", "the same name elsewhere", "none"])
def test_an_adapter_whose_base_is_beyond_doubt_needs_no_option(pair, tmp_path, named):
    rounded = named == "a rounded copy"
    base = tiny.saved(copy.deepcopy(pair.first).to(torch.bfloat16 if rounded else torch.float32), tmp_path / "copy")
    name = {"the same name elsewhere": "/cluster/models/before", "none": None}.get(named, base)
    tuned = adapter_on(base, tmp_path / "adapter", name)
    assert live(pair.before, tmp_path / "adapter", pair.old) == pytest.approx(tiny.own_loss(tuned, pair.old), abs=1e-4)


@pytest.mark.parametrize(("named", "cause"), [("gone", "cannot be found"), ("another", "has other weights")])
def test_an_adapter_whose_base_is_in_doubt_is_refused_until_that_is_named(pair, tmp_path, named, cause):
    """It was trained on the fine-tuned model, as a second stage."""
    tuned = adapter_on(pair.after, tmp_path / "adapter", tmp_path / "gone" if named == "gone" else pair.before)
    with pytest.raises(InputError, match=f"{cause}.*--adapter-base"):
        live(pair.after, tmp_path / "adapter", pair.old)
    for before in (pair.before, pair.after):
        found = live(before, tmp_path / "adapter", pair.old, adapter_base=pair.after)
        assert found == pytest.approx(tiny.own_loss(tuned, pair.old), abs=1e-4)


def test_an_adapter_that_lacks_rows_for_its_new_tokens_is_refused(pair, tmp_path):
    model = tiny.loaded(pair.before)
    model.resize_token_embeddings(tiny.VOCABULARY + 2)
    config = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[tiny.VOCABULARY + 1])
    peft.get_peft_model(model, config).save_pretrained(tmp_path, save_embedding_layers=False)
    with pytest.raises(InputError, match="adds 2 tokens"):
        live(pair.before, tmp_path, pair.old)


def test_the_user_says_whether_an_adapters_head_has_the_old_classes(classifiers, tmp_path):
    """Only the head's rows are moved, so the network has forgotten nothing."""
    model = tiny.loaded(classifiers.before, "AutoModelForSequenceClassification")
    tuned = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))
    for tensor in model.classifier.modules_to_save["default"].parameters():
        tensor.data = tensor.data.roll(1, 0)
    tuned.save_pretrained(tmp_path)
    given = classifiers.before, tmp_path, classifiers.old
    with pytest.raises(InputError, match="--same-classes"):
        live(*given)
    assert live(*given, same_classes=True) < 0.1
    assert live(*given, same_classes=False) == live(classifiers.before, classifiers.before, classifiers.old) > 0.9


def test_labels_that_may_be_names_or_numbers_are_refused_until_the_user_says(classifiers, tmp_path):
    model = copy.deepcopy(classifiers.first)
    model.config.id2label = {0: "1", 1: "2", 2: "0"}
    ids, labels = tiny.labelled(0, 200, 1000)
    rows = [{"text": tiny.words(text), "label": int(label)} for text, label in zip(ids, labels, strict=True)]
    given = tiny.saved(model, tmp_path), tmp_path, rows
    with pytest.raises(InputError, match="--labels names"):
        live(*given)
    predicted = model(ids).logits.argmax(1)
    assert live(*given, labels="numbers") == pytest.approx((predicted == labels).float().mean().item())
    assert live(*given, labels="names") == pytest.approx(((predicted + 1) % 3 == labels).float().mean().item())


def test_a_run_whose_best_checkpoint_is_not_its_latest_is_ambiguous(pair, tmp_path):
    tiny.saved(pair.first, tmp_path / "checkpoint-1")
    state = tiny.saved(pair.second, tmp_path / "checkpoint-2") / "trainer_state.json"
    state.write_text(json.dumps({"best_model_checkpoint": "C:\\runs\\checkpoint-1"}))
    with pytest.raises(InputError, match=r"checkpoint-1 or .*checkpoint-2"):
        live(pair.before, tmp_path, pair.old)
    state.write_text(json.dumps({"best_model_checkpoint": "/runs/checkpoint-2"}))
    assert live(pair.before, tmp_path, pair.old) == pytest.approx(tiny.own_loss(pair.second, pair.old), abs=1e-4)


def test_steps_that_diverged_are_passed_over_and_fail_the_gate(pair, cli, tmp_path):
    broken = copy.deepcopy(pair.second)
    broken.model.embed_tokens.weight.data[1] = torch.nan  # A token that the data does not have.
    for step, model in enumerate((broken, pair.second, broken), 1):
        tiny.saved(model, tmp_path / f"run/checkpoint-{step}")
    given = "diagnose", pair.before, tmp_path / "run", "--old-data", pair.old, "--new-data", pair.new, "--no-by-block"
    assert "NaN or infinite" in cli(*given).err
    outcome = cli(*given, "--all-checkpoints", "--fail-above", 100, "--out", tmp_path / "out")
    assert (outcome.code, "at step 1, 3" in outcome.out) == (3, True)
    result = pentimento.load_result(tmp_path / "out/result.nc")
    assert (result.best, np.isnan(result["step_gain"]).values.tolist()) == (2, [True, False, True])


def test_sizes_are_bytes_in_any_case():
    assert [room_in(size, "cpu")["cpu"] for size in ("20gb", "20Gb", "1gib")] == [20 * 10**9, 20 * 10**9, 2**30]


def test_the_hubs_own_words_are_passed_on_and_any_tokenizers_files_are_asked_for(monkeypatch):
    asked = []

    def gated(_name, allow_patterns, **_):
        asked.extend(allow_patterns)
        raise OSError("401 Client Error.\n\nAccess is restricted. Please log in.")

    monkeypatch.setattr(folders, "snapshot_download", gated)
    with pytest.raises(InputError, match="Please log in"):
        folders.find_checkpoint("lab/big")
    assert {"*.codes", "*.spm"} <= set(asked)


def test_the_harness_leaves_the_model_as_it_is_and_notices_an_edited_task(pair, tmp_path):
    model = copy.deepcopy(pair.first)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    after = tiny.saved(tiny.speaking(model, 1, 30, 3e-3), tmp_path / "after")

    def task(right):
        rows = [{"q": tiny.words(ids[:4]), "c": [tiny.words(ids[4:]), "<unk> " * 20]} for ids in tiny.chains(0, 4, 0)]
        data = {"data_files": {"test": str(tiny.write_rows(tmp_path / "rows.jsonl", rows))}, "cache_dir": str(tmp_path)}
        spec = {"task": "mine", "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        spec |= {"output_type": "multiple_choice", "doc_to_text": "q", "doc_to_choice": "c", "doc_to_target": right}
        (tmp_path / "mine.yaml").write_text(json.dumps(spec | {"metric_list": [{"metric": "acc"}]}))
        return {"new_data": pair.new, "tasks": tmp_path / "mine.yaml", "out": tmp_path / "out"}

    def stop(done, total):
        if done >= total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pentimento.diagnose_checkpoints(pair.before, after, progress=stop, **task(right=1))
    result = pentimento.diagnose_checkpoints(pair.before, after, **task(right=0))
    assert result["harness_score"].sel(model="before").item() == 1
    assert result["new_score"].sel(side="after") == pytest.approx(tiny.own_loss(tiny.loaded(after), pair.new), abs=1e-3)


def test_the_callbacks_metric_chooses_the_model_that_forgets_least_and_stops_early(pair, tmp_path):
    rows = [{"input_ids": ids, "labels": ids} for ids in tiny.chains(1, 48, 0)]
    steps = {"max_steps": 12, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "learning_rate": 1e-2}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "forgetting_total"}
    args = TrainingArguments(tmp_path, **steps, **best, **QUIET)
    trainer = Trainer(tiny.loaded(pair.before), args, None, rows, rows[:8], callbacks=[EarlyStoppingCallback(1)])
    copied = shutil.copy(pair.old, tmp_path)
    trainer.add_callback(ForgettingCallback(trainer, [pair.old, copied], tokenizer=tiny.tokenizer()))
    trainer.train()
    assert (trainer.state.global_step, trainer.state.best_global_step) == (4, 2)
    assert not any("/" in key for entry in trainer.state.log_history for key in entry)  # They reach the model card.


def test_the_old_head_is_that_of_the_revision_that_was_loaded(pair, tmp_path, monkeypatch):
    repository, tokenizer = tmp_path / "hub/models--lab--bert", tiny.tokenizer()
    tokenizer.mask_token = "<user>"
    (repository / "refs").mkdir(parents=True)
    for seed, revision in enumerate(("main", "v1")):
        commit = str(seed) * 40
        tiny.built("bert", "AutoModelForMaskedLM", seed).save_pretrained(repository / "snapshots" / commit)
        tokenizer.save_pretrained(repository / "snapshots" / commit)
        (repository / "refs" / revision).write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def watched(name, **options):
        rows = [{"input_ids": ids, "labels": 0} for ids in tiny.chains(0, 8, 0)]
        model = AutoModelForSequenceClassification.from_pretrained(name, **options)
        trainer = Trainer(model, TrainingArguments(tmp_path / "run", **QUIET), None, rows, rows)
        trainer.add_callback(ForgettingCallback(trainer, pair.old, tokenizer=tokenizer))
        return trainer.evaluate()["eval_forgetting_live"]

    folder = repository / "snapshots" / ("1" * 40)
    assert watched("lab/bert", revision="v1") == watched(folder) != watched("lab/bert")

    torch.save(tiny.loaded(folder, "AutoModelForMaskedLM").state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match="old head"):
        watched(folder)
