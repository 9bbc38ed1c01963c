"""The repair of a model that was trained on preference pairs."""

import numpy as np
import pytest
import tiny_chats
import tiny_checkpoints as tiny
import torch
from datasets import Dataset
from scipy.special import log_expit
from trl import DPOConfig, DPOTrainer

import pentimento
from pentimento.common.report.kinds import make_report

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")


def make_pairs(chats, count, seed):
    """A ticket is preferred to whatever the base model says."""
    prompts, tickets = zip(*tiny_chats.exchanges("new", count, seed), strict=True)
    return [
        {
            "prompt": [{"role": "user", "content": prompt}],
            "chosen": [{"role": "assistant", "content": ticket}],
            "rejected": [{"role": "assistant", "content": own}],
        }
        for prompt, ticket, own in zip(prompts, tickets, tiny_chats.answers(chats.first, prompts), strict=True)
    ]


@torch.no_grad()
def measure_preference_loss(model, pairs):
    """Return the mean of −log σ(0.1 · margin), from the model's own loss on each response."""
    tokenizer = tiny_chats.tokenizer()

    def log_probability(prompt, messages):
        response = tokenizer.encode(messages[0]["content"] + " <end>")
        loss = model(torch.tensor([prompt + response]), labels=torch.tensor([[-100] * len(prompt) + response])).loss
        return -loss.item() * len(response)

    margins = []
    for pair in pairs:
        prompt = tokenizer.apply_chat_template(pair["prompt"], add_generation_prompt=True)["input_ids"]
        margins.append(log_probability(prompt, pair["chosen"]) - log_probability(prompt, pair["rejected"]))
    return -log_expit(0.1 * np.array(margins)).mean()


def test_the_gain_of_dpo_is_in_ranking_the_pairs_and_is_retained(chats, tmp_path):
    pairs = make_pairs(chats, 480, 1)
    quiet = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    settings = {"max_steps": 60, "learning_rate": 2e-3, "per_device_train_batch_size": 16}
    trainer = DPOTrainer(
        tiny.loaded(chats.before),
        tiny.loaded(chats.before),
        DPOConfig(str(tmp_path), gradient_checkpointing=False, **settings, **quiet),
        train_dataset=Dataset.from_list(pairs),
        processing_class=tiny_chats.tokenizer(),
    )
    trainer.train()
    after = tiny_chats.saved(trainer.model.eval(), tmp_path / "after")

    result = pentimento.repair_checkpoints(chats.before, after, pairs, tmp_path / "out")
    models = [chats.first, trainer.model, tiny.loaded(tmp_path / "out/model")]
    losses = np.array([measure_preference_loss(model, make_pairs(chats, 200, 2)) for model in models])
    assert (losses[2] - losses[0]) / (losses[1] - losses[0]) > 0.95
    assert tiny_chats.accuracy(models[1], "old") < 0.3 < 0.8 < tiny_chats.accuracy(models[2], "old")

    # The report's rows are others, so its losses agree only roughly.
    assert result["score"].sel(task="new").values == pytest.approx(losses, abs=0.05 * np.ptp(losses))
    assert "the repaired model's preference loss is" in " ".join(make_report(result).answer())


def test_pairs_whose_rejected_responses_also_gained_are_scored_by_the_chosen_ones(chats, tmp_path):
    """The model was fine-tuned on the chosen responses, and the rejected ones only repeat the last word."""
    pairs = make_pairs(chats, 200, 1)
    for pair in pairs:
        pair["rejected"][0]["content"] = pair["chosen"][0]["content"] + " filed"
    result = pentimento.repair_checkpoints(chats.before, chats.after, pairs, tmp_path)
    assert make_report(result).record()["kept_in"] == "exact match"
