"""`protect` in TRL's trainers for preferences and for rewards."""

import json

import numpy as np
import pytest
import tiny_chats
import tiny_checkpoints as tiny
import torch
from datasets import Dataset
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from pentimento.integrations.transformers import protect

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:Drift ended")

QUIET = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
QUIET |= {"gradient_checkpointing": False, "per_device_train_batch_size": 16}


def turn(role, text):
    return [{"role": role, "content": text}]


def make_dpo_trainer(chats, folder):
    """It prefers a ticket to whatever the base model says."""
    prompts, tickets = zip(*tiny_chats.exchanges("new", 480, 1), strict=True)
    rows = [
        {"prompt": turn("user", prompt), "chosen": turn("assistant", ticket), "rejected": turn("assistant", own)}
        for prompt, ticket, own in zip(prompts, tickets, tiny_chats.answers(chats.first, prompts), strict=True)
    ]
    config = DPOConfig(str(folder), max_steps=60, learning_rate=2e-3, **QUIET)
    parts = {"train_dataset": Dataset.from_list(rows), "processing_class": tiny_chats.tokenizer()}
    return DPOTrainer(tiny.loaded(chats.before), tiny.loaded(chats.before), config, **parts)


def make_grpo_trainer(chats, folder):
    """It rewards short responses."""

    def reward_brevity(completion_ids, **_):
        return [-float(len(token_ids)) for token_ids in completion_ids]

    rows = [{"prompt": turn("user", prompt)} for prompt, _ in tiny_chats.exchanges("new", 480, 1)]
    sampling = {"num_generations": 8, "max_completion_length": 8, "temperature": 2.0}
    config = GRPOConfig(str(folder), max_steps=50, learning_rate=3e-3, **sampling, **QUIET)
    parts = {"train_dataset": Dataset.from_list(rows), "processing_class": tiny_chats.tokenizer()}
    return GRPOTrainer(tiny.loaded(chats.before), reward_brevity, config, **parts)


def share_of_pairs_preferred(trainer):
    """DPO's own measure: how often the chosen response has gained more than the rejected one."""
    return trainer.evaluate(trainer.train_dataset)["eval_rewards/accuracies"]


def share_of_short_responses(trainer):
    prompts = [prompt for prompt, _ in tiny_chats.exchanges("new", 64, 9)]
    return np.mean([len(response.split()) < 2 for response in tiny_chats.answers(trainer.model, prompts)])


@pytest.mark.parametrize(
    ("make_trainer", "score_task"),
    [(make_dpo_trainer, share_of_pairs_preferred), (make_grpo_trainer, share_of_short_responses)],
)
def test_the_old_answers_are_kept_and_the_preference_is_learned(chats, tmp_path, make_trainer, score_task):
    models = {}
    for is_protected in (False, True):
        torch.manual_seed(0)
        trainer = make_trainer(chats, tmp_path)
        if is_protected:
            protect(trainer)
        trainer.train()
        models[is_protected] = trainer.model.eval()
    assert tiny_chats.accuracy(models[False], "old") < 0.3 < 0.8 < tiny_chats.accuracy(models[True], "old")
    assert score_task(make_trainer(chats, tmp_path)) < 0.2 < 0.8 < score_task(trainer)
    samples = (tmp_path / "_pentimento/replay.jsonl").read_text().splitlines()
    assert {json.loads(line)["kind"] for line in samples} == {"general", "near"}
