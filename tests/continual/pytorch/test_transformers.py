"""Transformers models, tiny and built here, so that nothing is downloaded."""

import copy

import numpy as np
import pytest
import torch
from objective_examples import EXAMPLES
from safetensors.torch import load_file
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    GPT2Config,
    GPT2LMHeadModel,
    ViTConfig,
    ViTForImageClassification,
)

import pentimento

PROBLEMS = {
    "classification": ("single_label_classification", lambda counts: counts.argmax(1)),
    "regression": ("regression", lambda counts: counts.float()),
    "multilabel": ("multi_label_classification", lambda counts: (counts > 0).float()),
}


def batches(targets_of, words, count):
    """Padded sentences of a six-word language. The targets are made from how often three of the `words` occur."""
    made = []
    for _ in range(count):
        mask = torch.arange(6) < torch.randint(3, 7, (32, 1))
        tokens = torch.randint(1, 7, (32, 6)) * mask
        labels = targets_of((tokens[..., None] == torch.tensor(words)).sum(1))
        made.append({"input_ids": tokens, "attention_mask": mask.long(), "labels": labels})
    return made


def fit(model, data):
    optimizer = torch.optim.Adam(model.train().parameters(), 5e-3)
    for batch in data * 8:
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    return model


def own_score(objective, model, data):
    logits = torch.cat([model.eval()(**batch).logits.detach() for batch in data])
    return EXAMPLES[objective].score(np.concatenate([batch["labels"] for batch in data]), logits.numpy())


@pytest.mark.parametrize("objective", PROBLEMS)
def test_a_fine_tuned_encoder_is_diagnosed_and_repaired(objective, tmp_path):
    torch.manual_seed(0)
    problem, targets_of = PROBLEMS[objective]
    sizes = {
        "vocab_size": 7,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 32,
    }
    config = BertConfig(**sizes, num_labels=3, problem_type=problem, initializer_range=0.1)
    train, test, new = (batches(targets_of, words, 16) for words in ([1, 2, 3], [1, 2, 3], [2, 3, 1]))
    before = fit(BertForSequenceClassification(config), train)
    after = copy.deepcopy(before)
    after.classifier.requires_grad_(False)  # The features have to turn under it.
    result = pentimento.diagnose_finetuning(
        before, fit(after, new), train, test, head="classifier", objective=objective, new_data=new
    )
    scores = [own_score(objective, model, test) for model in (before, after)]
    assert result.sizes["layer"] > 2
    np.testing.assert_allclose(result["live"].sel(layer=result.readout_layer).values.ravel(), scores, atol=1e-4)
    assert scores[0] > 0.8 > 0.4 > scores[1]

    pentimento.save_heads(result, tmp_path / "head.safetensors")
    head = load_file(tmp_path / "head.safetensors")
    after.classifier.load_state_dict({part: head[f"old task.{part}"] for part in ("weight", "bias")})
    assert own_score(objective, after, test) == pytest.approx(result["repaired"].sel(exemplars=0).item(), abs=0.005)
    assert own_score(objective, after, test) > scores[0] - 0.15


@pytest.mark.parametrize(("kind", "shard"), [("tied", "1GB"), ("tied", "2KB"), ("renamed", "1GB")])
def test_what_save_pretrained_wrote_gives_the_models_result(kind, shard, tmp_path):
    torch.manual_seed(0)
    small = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind == "tied":
        model, inputs = GPT2LMHeadModel(GPT2Config(vocab_size=12, **small)), {"input_ids": torch.randint(12, (64, 6))}
    else:
        model = ViTForImageClassification(ViTConfig(image_size=8, patch_size=4, intermediate_size=8, **small))
        inputs = {"pixel_values": torch.randn(64, 3, 8, 8)}
    data, after = [inputs | {"labels": torch.arange(64) % 2}], copy.deepcopy(model)
    for parameter in after.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    after.save_pretrained(tmp_path, max_shard_size=shard)
    saved, held = (
        pentimento.diagnose_finetuning(model, each, data, data, allow_overlap=True) for each in (tmp_path, after)
    )
    np.testing.assert_allclose(saved["cka"], held["cka"])
    assert saved["cka"].min() < 0.99
