"""Repair and protect an assistant with a system prompt and several turns, and judge it by plain `generate`."""

from types import SimpleNamespace

import numpy as np
import pytest
import tiny_assistant as assistant
import tiny_chats
import tiny_checkpoints as tiny
import torch
from datasets import Dataset
from tiny_assistant import SYSTEM, accuracy
from trl import SFTConfig, SFTTrainer

import pentimento
from pentimento import InputError
from pentimento.common.report.kinds import make_report
from pentimento.finetuning.distill.train import Distiller
from pentimento.integrations.transformers import protect

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::UserWarning:peft", "ignore:Drift ended")

LATER_OLD = ["new", "old"]
OLD_CASES = [(["old"],), (["old"], SYSTEM), (LATER_OLD, SYSTEM)]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assistant")
    torch.manual_seed(0)
    base = assistant.base_model()
    before = tiny_chats.saved(base, folder / "before")
    model = assistant.finetune(tiny.loaded(before))
    assert accuracy(base, LATER_OLD, SYSTEM) > 0.9 > 0.2 > accuracy(model, LATER_OLD, SYSTEM)
    assert accuracy(model, ["new"], SYSTEM) > 0.97
    data = tiny.write_rows(folder / "new.jsonl", assistant.rows())
    return SimpleNamespace(model=model, before=before, paths=(before, tiny_chats.saved(model, folder / "after"), data))


def test_old_answers_return_in_later_turns_and_the_task_is_judged_by_responses(tuned, tmp_path):
    """So small a model's accuracy varies by ten points with the seed, so the mean of three is taken."""
    old_accuracies = []
    for seed in range(3):
        result = pentimento.repair_checkpoints(*tuned.paths, tmp_path, seed=seed)
        model = tiny.loaded(tmp_path / "model")
        old_accuracies.append([accuracy(model, *case) for case in OLD_CASES])
        assert accuracy(model, ["new"], SYSTEM) > 0.97
        assert accuracy(model, ["new", "new"], SYSTEM) > 0.97
    assert np.mean(old_accuracies, axis=0).min() > 0.9

    rows = pentimento.tables(result)["new_task"]
    chats = [
        [dict(zip(("role", "content"), line.split(": "), strict=True)) for line in text.splitlines()]
        for text in rows["conversation"]
    ]
    assert {len(chat) for chat in chats} == {2, 4}
    assert rows["after"].tolist() == tiny_chats.respond(tuned.model, chats)
    assert rows["repaired"].tolist() == tiny_chats.respond(model, chats)
    held_out = rows[rows["kind"] == "held out"]
    report = make_report(result)
    n_same = int((held_out["after"] == held_out["repaired"]).sum())
    assert report.record()["new_task"]["held_out"]["unchanged"] == n_same
    assert f"{n_same} of {len(held_out)} held-out prompts" in " ".join(report.answer())


def test_a_stated_scope_leaves_all_under_the_system_prompt_to_the_task(tuned, cli, tmp_path):
    before, after, data = tuned.paths
    assert cli("repair", before, after, "--new-data", data, "--scope", "system-prompt", "--out", tmp_path).code == 0
    model = tiny.loaded(tmp_path / "model")
    assert accuracy(model, ["old"]) > 0.85
    assert accuracy(model, ["new"], SYSTEM) > 0.97
    assert accuracy(model, ["old"], SYSTEM) < accuracy(tuned.model, ["old"], SYSTEM) + 0.2


def make_trainer(tuned, folder):
    quiet = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    settings = {"max_steps": 100, "per_device_train_batch_size": 16, "learning_rate": 3e-3}
    rows = [{"prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in assistant.rows()]
    return SFTTrainer(
        tiny.loaded(tuned.before),
        SFTConfig(str(folder), gradient_checkpointing=False, **settings, **quiet),
        train_dataset=Dataset.from_list(rows),
        processing_class=tiny_chats.tokenizer(),
    )


def test_protect_can_keep_old_answers_in_later_turns_under_the_system_prompt(tuned, tmp_path):
    scores = {}
    for is_protected in (False, True):
        trainer = make_trainer(tuned, tmp_path)
        if is_protected:
            protect(trainer, scope="similar")
        trainer.train()
        scores[is_protected] = accuracy(trainer.model.eval(), LATER_OLD, SYSTEM)
    assert scores[False] < 0.5 < 0.85 < scores[True]
    assert accuracy(trainer.model, ["new", "new"], SYSTEM) > 0.9


def test_by_default_protect_leaves_the_system_prompt_to_the_task_and_says_so(tuned, tmp_path, capsys):
    trainer = make_trainer(tuned, tmp_path)
    protect(trainer)
    assert 'scope="similar"' in capsys.readouterr().out
    assert '"system"' not in (tmp_path / "_pentimento" / "replay.jsonl").read_text()
    trainer.train()
    assert accuracy(trainer.model.eval(), ["old"]) > 0.85
    assert accuracy(trainer.model, ["new", "new"], SYSTEM) > 0.9


def test_more_budget_trains_longer_on_more_prompts_and_forgets_less(tuned, tmp_path, monkeypatch):
    rounds = []
    train = Distiller._train

    def record(self, old_reference, new_reference, round_config, rng):
        rounds.append((round_config.steps, len(old_reference)))
        train(self, old_reference, new_reference, round_config, rng)

    monkeypatch.setattr(Distiller, "_train", record)
    first_rounds, accuracies = [], []
    for budget in (0.25, 2):
        rounds.clear()
        pentimento.repair_checkpoints(*tuned.paths, tmp_path / str(budget), budget=budget, keep=0.5)
        first_rounds.append(rounds[0])
        # Each budget writes its own test prompts, so the two results' scores cannot be compared.
        model = tiny.loaded(tmp_path / str(budget) / "model")
        accuracies.append(np.mean([accuracy(model, *case) for case in OLD_CASES]))
    (few_steps, few_prompts), (steps, prompts) = first_rounds
    assert (few_steps, steps) == (8, 64)
    assert prompts > 3 * few_prompts
    assert accuracies[1] > max(accuracies[0], 0.95)


@pytest.mark.parametrize(("regressed", "method"), [({"after": 0.01}, "block-wise regression"), (None, "RegMean")])
def test_nothing_is_trained_where_the_merge_is_enough(chats, tmp_path, monkeypatch, regressed, method):
    """Here the merge is replaced by the base model itself, and nothing of the new task is to be kept."""
    monkeypatch.setattr(Distiller, "regress", lambda _: regressed)
    monkeypatch.setattr(Distiller, "merge", lambda *_: {"after": 0.01})
    monkeypatch.setattr(Distiller, "distil", lambda *_: pytest.fail("It trained."))
    chat = pentimento.finetuning.ChatRepairConfig(max_task_changed=1, merge_strictness=1)
    config = pentimento.finetuning.RepairConfig(chat=chat)
    result = pentimento.repair_checkpoints(chats.before, chats.after, chats.new, tmp_path, keep=0, config=config)
    assert result.chosen == method


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"budget": 0}, "budget is 0"),
        ({"budget": float("nan")}, "budget is nan"),
        ({"budget": "2"}, "budget is '2'"),
        ({"scope": "all"}, "similar or system-prompt"),
        ({"scope": "system-prompt"}, "no conversation with a system prompt"),
    ],
)
def test_a_budget_or_scope_that_cannot_hold_is_refused(chats, tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        pentimento.repair_checkpoints(chats.before, chats.after, chats.new, tmp_path, **options)
