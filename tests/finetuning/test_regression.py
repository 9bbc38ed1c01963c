"""The block-wise regression with which a chat model's repair starts."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import tiny_checkpoints as tiny
import torch
from sklearn.linear_model import Ridge

from pentimento.common import Stages
from pentimento.finetuning import DistillationConfig, RegressionConfig, RepairConfig
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.chat.lm import make_response_corpus, pack_if_supported
from pentimento.finetuning.distill.reference import Reference
from pentimento.finetuning.distill.train import Distiller
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.models.weights import TensorStore, WeightVersions, store_base_weights

PROMPT_LENGTH = 5


def make_rows(language, seed=5):
    return [ids[: 8 + index % 16].tolist() for index, ids in enumerate(tiny.chains(language, 60, seed))]


def make_corpus(rows):
    return make_response_corpus("", [row[:PROMPT_LENGTH] for row in rows], [row[PROMPT_LENGTH:] for row in rows])


def make_models(family, **changes):
    """Return a base model and one that was fine-tuned on another language, in its blocks alone."""
    base = tiny.speaking(tiny.built(family, **changes), 0, 50, 1e-2)
    for module in (*base.modules(), base.get_output_embeddings()):
        if isinstance(module, torch.nn.Embedding) or module is base.get_output_embeddings():
            module.requires_grad_(False)
    return base, tiny.speaking(base, 1, 8, 5e-3).requires_grad_(False)


@torch.no_grad()
def make_distiller(base, finetuned, folder, *, packed=False, **settings):
    old = make_corpus(make_rows(0))
    new = make_corpus(make_rows(1))
    probe = old.make_trial_batch()
    store = TensorStore(DiskCache(folder), {})
    store_base_weights(lambda: Predictor.from_model(base, probe, ""), probe, store)
    predictor = Predictor.from_model(copy.deepcopy(finetuned), probe, "")
    weights = WeightVersions.from_finetuned(predictor, probe, store, new_head=False)
    if packed:
        old = pack_if_supported(old, predictor)
        new = pack_if_supported(new, predictor)
    config = RepairConfig(regression=RegressionConfig(**settings))
    return Distiller(weights, Reference.compute(old, predictor, 8), new, None, probe, config, 1.0, 0, Stages(None, []))


@torch.no_grad()
def run_block(model, depth, row):
    """Return the inputs of a block's last layer, and the block's outputs, in the model's own forward pass."""
    block = model.model.layers[depth]
    seen = []
    with (
        block.mlp.down_proj.register_forward_pre_hook(lambda _, args: seen.append(args[0][0])),
        block.register_forward_hook(lambda _, __, output: seen.append(output[0])),
    ):
        model(torch.tensor([row]))
    return [tensor.double().numpy() for tensor in seen]


def weigh_tokens(row, prompt_endings, config):
    """Each position predicts the next token, so the last of the prompt is the first of the response."""
    token_weights = []
    for length in range(1, len(row) + 1):
        if length < PROMPT_LENGTH or length == len(row):
            token_weights.append(config.prompt_weight)
        elif length == PROMPT_LENGTH or row[length - 3 : length] in prompt_endings:
            token_weights.append(config.first_token_weight)
        else:
            token_weights.append(1.0)
    return np.array(token_weights)


def fit_with_scikit_learn(base, finetuned, config):
    """Correct one block after another, with a whole forward pass of each row."""
    merged = copy.deepcopy(finetuned)
    prompt_endings = [row[PROMPT_LENGTH - 3 : PROMPT_LENGTH] for row in make_rows(0)]
    for depth, block in enumerate(merged.model.layers):
        inputs, errors, sample_weights = [], [], []
        for teacher, rows, task_weight in ((base, make_rows(0), config.old_weight), (finetuned, make_rows(1), 1)):
            token_weights = [weigh_tokens(row, prompt_endings, config) for row in rows]
            total = sum(map(sum, token_weights))
            for row, row_weights in zip(rows, token_weights, strict=True):
                layer_inputs, outputs = run_block(merged, depth, row)
                targets = run_block(teacher, depth, row)[1]
                inputs.append(layer_inputs)
                errors.append(targets - outputs)
                sample_weights.append(task_weight * row_weights / total / np.square(targets).sum(1))
        inputs, errors, sample_weights = map(np.concatenate, (inputs, errors, sample_weights))

        mean_squares = sample_weights @ np.square(inputs)
        scales = np.sqrt(np.maximum(mean_squares, np.quantile(mean_squares, 0.5, method="lower")))
        ridge = Ridge(config.ridge, fit_intercept=False).fit(inputs / scales, errors, sample_weights)
        block.mlp.down_proj.weight += torch.tensor(ridge.coef_ / scales).float()
    return merged


def test_each_correction_is_the_weighted_ridge_regression_of_what_is_still_wrong(tmp_path):
    base, finetuned = make_models("llama")
    distiller = make_distiller(base, finetuned, tmp_path, rank=1000, old_weight=0.7)
    with torch.no_grad():
        merged = distiller.weights.load_predictor(distiller.regress()).model
        expected = fit_with_scikit_learn(base, finetuned, distiller.config.regression)
    torch.testing.assert_close(merged.state_dict(), expected.state_dict(), atol=2e-4, rtol=1e-3)
    name = "model.layers.1.mlp.down_proj.weight"
    assert (expected.state_dict()[name] - finetuned.state_dict()[name]).abs().max() > 0.02


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "opt", "qwen2", "phi", "bloom"])
def test_it_forgets_less_on_other_rows_and_retains_the_new_task(family, tmp_path):
    changes = {"ffn_dim": 64, "word_embed_proj_dim": 32} if family == "opt" else {}
    distiller = make_distiller(*make_models(family, **changes), tmp_path, packed=True)
    batches = [make_corpus(make_rows(language, seed=6)).make_batch(range(60)) for language in (0, 1)]

    def losses(blend):
        predictor = distiller.weights.load_predictor(blend)
        return np.array([predictor.losses(batch).mean().item() for batch in batches])

    with torch.no_grad():
        left, retained = (losses(distiller.regress()) - losses({})) / (losses({"after": 1}) - losses({}))
    assert left < 0.4
    assert retained > 0.85


@pytest.mark.parametrize(("family", "changes"), [("gemma2", {}), ("mixtral", {"num_local_experts": 3})])
def test_it_does_not_apply_where_no_layer_writes_straight_into_the_hidden_states(family, changes, tmp_path):
    distiller = make_distiller(*make_models(family, **changes), tmp_path)
    with torch.no_grad():
        assert distiller.regress() is None


@pytest.mark.parametrize(("rank", "max_rank", "expected"), [(3, None, 3), (16, 2, 2)])
def test_corrections_have_a_low_rank_and_later_training_leaves_them_alone(rank, max_rank, expected, tmp_path):
    distiller = make_distiller(*make_models("llama"), tmp_path, rank=rank)
    weights = distiller.weights
    weights.max_rank = max_rank
    with torch.no_grad():
        merged = distiller.regress()
        distilled = replace(distiller).distil(merged, 1, DistillationConfig(steps=2))  # As in a run that was resumed.
    name = "model.layers.0.mlp.down_proj.weight"
    correction = weights.compute_blend(merged, name) - weights.get("before" if max_rank else "after", name)
    assert torch.linalg.matrix_rank(correction, rtol=1e-4) == expected
    assert torch.equal(weights.compute_blend(distilled, name), weights.compute_blend(merged, name))
    other = "model.layers.0.mlp.up_proj.weight"
    assert not torch.allclose(weights.compute_blend(distilled, other), weights.compute_blend(merged, other))
