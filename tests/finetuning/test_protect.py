"""`protect` in real trainers, through its public interface, judged by Transformers itself."""

import itertools
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import tiny_chats
import tiny_checkpoints as tiny
import torch
from datasets import Dataset
from huggingface_hub.utils import filter_repo_objects
from manual import run_fragment
from protected import ADAM, DEFAULT_CHAT_DRIFT, DEFAULT_DRIFT, SHORT, Killed, trainer_for, weights_of
from transformers import Trainer, TrainingArguments, default_data_collator
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from trl import SFTConfig, SFTTrainer

from pentimento import InputError
from pentimento.integrations.transformers import protect

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::UserWarning:peft", "ignore:Drift ended")

SAMPLES = "_pentimento/replay.jsonl"


def rows_in(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.mark.parametrize(
    ("lora", "options"),
    [
        (True, {"learning_rate": 1e-2, "per_device_train_batch_size": 32, "lr_scheduler_type": "constant"}),
        (False, {"bf16": True, "gradient_checkpointing": True, "packing": True, "per_device_train_batch_size": 8}),
    ],
)
def test_old_answers_are_kept_and_the_new_task_learned(chats, tmp_path, capsys, lora, options):
    """Without protection such a fine-tune loses nearly all, as `chats.second` did."""
    trainer = trainer_for(chats.before, tmp_path, lora, max_steps=100, max_length=40, **options)
    run_fragment("docs/finetuning/protect.md", "protect(trainer)", trainer=trainer)
    model = trainer.model.eval()
    assert tiny_chats.accuracy(chats.second, "old") < 0.1
    assert tiny_chats.accuracy(model, "old") > 0.9
    assert tiny_chats.accuracy(model, "new") > 0.9
    assert trainer.state.log_history[-1]["protection_drift"] <= DEFAULT_CHAT_DRIFT

    assert {row["kind"] for row in rows_in(tmp_path / SAMPLES)} == {"general", "near"}
    last, losses = trainer.state.log_history[-1], [each for each in trainer.state.log_history if "loss" in each]
    assert last["protection_changed"] <= 0.25 * last["protection_requests"]
    assert {"drift", "replay_effort", "mean_token_accuracy"} <= losses[-1].keys()
    assert f"replay in {last['protection_replay_steps']} of 100 steps" in capsys.readouterr().out


def finetune_on_text(pair, folder, *old_data, protected=True, **options):
    """Fine-tune on language 1. Return the rise in the old loss, the fall in the new loss, and the last log."""
    rows = [{"input_ids": ids, "labels": ids} for ids in tiny.chains(1, 960, 0)]
    quiet = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    args = TrainingArguments(folder, max_steps=120, learning_rate=1.5e-3, **quiet)
    trainer = Trainer(tiny.loaded(pair.before), args, train_dataset=rows)
    if protected:
        protect(trainer, *old_data, tokenizer=tiny.tokenizer(), **options)
    trainer.train()
    return SimpleNamespace(
        forgetting=tiny.own_loss(trainer.model, pair.old) - tiny.own_loss(pair.first, pair.old),
        gain=tiny.own_loss(pair.first, pair.new) - tiny.own_loss(trainer.model, pair.new),
        log=trainer.state.log_history[-1],
    )


def test_text_is_kept_and_the_new_text_learned_by_default_with_no_old_data(pair, tmp_path):
    standard = finetune_on_text(pair, tmp_path, protected=False)
    protected = finetune_on_text(pair, tmp_path)
    assert standard.forgetting > 0.5
    assert protected.forgetting < 0.3 * standard.forgetting
    assert protected.gain > 0.85 * standard.gain
    assert protected.log["protection_drift"] <= DEFAULT_DRIFT
    assert all(row.keys() == {"text"} for row in rows_in(tmp_path / SAMPLES))


def test_allowing_more_drift_takes_less_replay_and_forgets_more(pair, tmp_path):
    strict = finetune_on_text(pair, tmp_path, pair.old, drift=0.05)
    lenient = finetune_on_text(pair, tmp_path, pair.old, drift=1)
    assert strict.forgetting < 0.5 * lenient.forgetting
    assert strict.log["protection_drift"] < lenient.log["protection_drift"]
    assert lenient.log["protection_replay_steps"] < 0.7 * strict.log["protection_replay_steps"]


@pytest.fixture(scope="module")
def whole(chats, tmp_path_factory):
    """A short run, in one process, with nothing accumulated."""
    trainer = trainer_for(chats.before, tmp_path_factory.mktemp("whole"), False, **ADAM)
    protect(trainer)
    trainer.train()
    assert trainer.state.log_history[-1]["protection_drift"] > 0
    return trainer


def test_a_killed_run_resumes_to_the_same_result(chats, whole, tmp_path):
    saving = ADAM | {"save_strategy": "steps", "save_steps": 5}
    trainer = trainer_for(chats.before, tmp_path, False, **saving)
    protect(trainer)
    trainer.add_callback(Killed())
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert rows_in(tmp_path / SAMPLES) == rows_in(Path(whole.args.output_dir) / SAMPLES)

    trainer = trainer_for(chats.before, tmp_path, False, **saving)
    protect(trainer)
    trainer.train(resume_from_checkpoint=True)
    assert torch.equal(weights_of(trainer), weights_of(whole))

    protect(trainer := trainer_for(tmp_path / "checkpoint-5", tmp_path / "other", False))
    with pytest.raises(InputError, match="another base model"):
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-5"))


def test_accumulation_and_two_processes_agree_with_one(chats, whole, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    launch = [sys.executable, "-m", "accelerate.commands.accelerate_cli", "launch", "--multi_gpu", "--num_processes=2"]
    launch.append("--main_process_port=0")  # That flag starts several processes, which here train on the CPU.
    script = Path(__file__).parents[1] / "protected.py"
    done = subprocess.run([*launch, script, chats.before, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("Drift on held-out") == 2
    protect(plain := trainer_for(chats.before, tmp_path, False, **SHORT))
    plain.train()
    start = torch.nn.utils.parameters_to_vector(chats.first.parameters()).detach().numpy()
    for name, trainer in {"sgd": plain, "adam": whole}.items():
        ours, theirs = np.load(tmp_path / f"{name}.npy"), weights_of(trainer).numpy()
        assert np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(theirs - start)


def test_a_scaled_loss_gives_the_same_result(chats, whole, tmp_path):
    """As in float16, where the trainer scales every loss up, and its own gradients down again."""
    trainer = trainer_for(chats.before, tmp_path, False, **ADAM)
    accelerator = trainer.accelerator
    accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**10)
    accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(trainer.optimizer.optimizer)
    protect(trainer)
    trainer.train()
    torch.testing.assert_close(weights_of(trainer), weights_of(whole))


def test_what_an_adapter_has_learned_is_protected_and_it_is_left_as_it_was(chats, tmp_path):
    model = peft.PeftModel.from_pretrained(tiny.loaded(chats.before), chats.after, is_trainable=True)
    frozen = next(each for each in model.parameters() if each.requires_grad).requires_grad_(False)
    trainer = trainer_for(model.train(), tmp_path, False, learning_rate=0.0, max_steps=2)
    random = torch.get_rng_state()
    protect(trainer)
    assert (frozen.requires_grad, model.training) == (False, True)
    assert torch.equal(random, torch.get_rng_state())
    assert tiny_chats.accuracy(model.eval(), "new") > 0.95

    trainer.train()
    assert trainer.state.log_history[-1]["protection_drift"] < 1e-4  # Nothing pulls it back to its base.


def test_edited_samples_are_used_and_stale_ones_replaced(chats, tmp_path):
    file = tmp_path / SAMPLES
    protect(trainer_for(chats.before, tmp_path, False))
    first = file.read_text()
    protect(trainer_for(chats.before, tmp_path, False, seed=1))
    assert file.read_text() != first
    file.write_text(edited := "\r\n".join(first.splitlines()[:5]), "utf-8-sig", newline="")
    with pytest.raises(InputError, match="edited since"):
        protect(trainer_for(chats.before, tmp_path, False))
    with pytest.raises(InputError, match=r"replay\.jsonl.*too little"):
        protect(trainer_for(chats.before, tmp_path, False, seed=1))
    assert file.read_bytes() == edited.encode("utf-8-sig")


def test_the_command_writes_samples_that_are_the_models_own_and_that_trl_takes(chats, tmp_path, cli):
    file = tmp_path / "replay.jsonl"
    assert cli("sample", chats.before, "--new-data", chats.new, "--out", file).code == 0
    asked = [row["messages"][:-1] for row in rows_in(file)]
    assert {len(chat) for chat in asked} == {1, 3}
    assert [row["messages"][-1]["content"] for row in rows_in(file)] == tiny_chats.respond(chats.first, asked, 32)
    args = SFTConfig(tmp_path, use_cpu=True, bf16=False, report_to=[])
    trainer = SFTTrainer(tiny.loaded(chats.before), args, train_dataset=Dataset.from_list(rows_in(file)))
    assert len(trainer.train_dataset) == len(asked) > 100
    again = cli("sample", chats.before, "--out", file)
    assert (again.code, "is there already" in again.err) == (2, True)


def test_what_cannot_be_protected_is_refused_before_anything_is_written(chats, classifiers, tmp_path):
    args, rows = TrainingArguments(tmp_path, use_cpu=True, report_to=[]), [{"input_ids": [5, 6, 7]}]
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)

    def trainer(model=None, rows=rows, **options):
        given = {"train_dataset": rows, "processing_class": tiny_chats.tokenizer()} | options
        return Trainer(None if "model_init" in given else model or tiny.loaded(chats.before), args, **given)

    refused = {
        "no train_dataset": trainer(rows=None),
        "model_init": trainer(model_init=lambda: tiny.loaded(chats.before)),
        "weights is trained": trainer(tiny.loaded(chats.before).requires_grad_(False)),
        "through the prompt": trainer(peft.get_peft_model(tiny.loaded(chats.before), prompt)),
        "cannot write samples": trainer(classifiers.first),
        "no tokenizer": trainer(processing_class=None),
        "give input_ids": trainer(rows=[{"chosen": [1], "rejected": [2]}]),
        "not str": "trainer",
    }
    for cause, each in refused.items():
        with pytest.raises(InputError, match=cause):
            protect(each)
    for drift in (0, 5, "0.1", float("nan"), True):
        with pytest.raises(InputError, match="share above 0"):
            protect(trainer(), drift=drift)
    assert not [*tmp_path.iterdir()]


def uploaded(folder):
    """The text of all that `Trainer.push_to_hub` would upload from the folder, by its own patterns."""
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    chosen = filter_repo_objects(names, ignore_patterns=["_*", "checkpoint-*"])
    return "".join((folder / name).read_text(errors="ignore") for name in chosen)


def test_samples_are_never_where_a_trainer_uploads_them(chats, tmp_path, cli):
    protect(trainer_for(chats.before, tmp_path / "written", False))
    assert "capital of" in (tmp_path / "written" / SAMPLES).read_text()
    assert uploaded(tmp_path / "written") == ""

    given = tmp_path / "given"
    assert cli("sample", chats.before, "--out", given / "replay.jsonl").code == 0
    samples = (given / "replay.jsonl").read_text()
    protect(trainer_for(chats.before, given, False))
    assert (uploaded(given), (given / SAMPLES).read_text()) == ("", samples)

    (given / "replay.jsonl").write_text(samples[: samples.index("\n")])
    with pytest.raises(InputError, match="in both"):
        protect(trainer_for(chats.before, given, False))
    assert (given / SAMPLES).read_text() == samples


def test_the_command_writes_only_whole_responses(chats, tmp_path, cli):
    """A response about a land takes six tokens with its end, and any other takes two."""
    given = "sample", chats.before, "--tokens", 4, "--count", 1024
    assert cli(*given, "--unfinished", "--out", tmp_path / "all.jsonl").code == 0
    assert not all(row["finished"] for row in rows_in(tmp_path / "all.jsonl"))
    outcome = cli(*given, "--out", tmp_path / "whole.jsonl")
    whole = [row for row in rows_in(tmp_path / "all.jsonl") if row["finished"]]
    assert rows_in(tmp_path / "whole.jsonl") == whole if whole else "Raise --tokens" in outcome.err


@pytest.mark.parametrize("stream", ["one pass", "one pass, buffered", "begins again"])
def test_training_gets_every_row_of_a_stream(pair, tmp_path, stream):
    rows = [{"input_ids": ids, "labels": ids, "place": place} for place, ids in enumerate(tiny.chains(1, 600, 0))]
    source, seen = iter(rows), []

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            if stream == "begins again":
                yield from map(dict, rows)
            while buffer := [*itertools.islice(source, 50 if "buffered" in stream else stream == "one pass")]:
                yield from buffer

    def collate(batch):
        seen.extend(row.pop("place") for row in batch)
        return default_data_collator(batch)

    quiet = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    args = TrainingArguments(
        tmp_path, max_steps=6, per_device_train_batch_size=100, remove_unused_columns=False, **quiet
    )
    trainer = Trainer(tiny.loaded(pair.before), args, collate, Stream())
    protect(trainer, tokenizer=tiny.tokenizer())
    trainer.train()
    assert sorted(seen) == [*range(600)]
    assert seen == sorted(seen) or "buffered" in stream


def test_flash_attention_is_never_given_a_packed_rows_mask(chats, tmp_path, monkeypatch):
    ranks = set()

    def flash(_module, query, key, value, mask, scaling=None, **_):
        ranks.add(0 if mask is None else mask.ndim)
        visible = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril(key.shape[2] - query.shape[2])
        visible = visible if mask is None else visible & mask[:, None, None].bool()
        outputs = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, visible, scale=scaling, enable_gqa=True
        )
        return outputs.transpose(1, 2), None

    trainer = trainer_for(chats.before, tmp_path, False)
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, "flash_attention_2", flash)
    trainer.model.config._attn_implementation = "flash_attention_2"
    protect(trainer)
    assert ranks == {0, 2}
