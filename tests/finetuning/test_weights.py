"""Tests of how the versions of a model's weights are stored, and of the hooks that run its blocks."""

import pytest
import tiny_checkpoints as tiny
import torch
from accelerate.hooks import ModelHook, add_hook_to_module

import pentimento
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.data.language import make_example
from pentimento.finetuning.models.blocks import BlockRunner
from pentimento.finetuning.models.gradients import gradient_checkpointing
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.models.weights import TensorStore


def test_weights_that_the_checkpoints_hold_are_not_copied_to_the_cache(pair, tmp_path):
    def interrupt_at_the_end(done, total):
        if done == total:
            raise KeyboardInterrupt  # A run that finishes deletes its cache.

    with pytest.raises(KeyboardInterrupt):
        pentimento.diagnose_checkpoints(pair.before, pair.after, pair.old, out=tmp_path, progress=interrupt_at_the_end)

    assert any(tmp_path.glob("*/*/blocks"))
    cached_files = [*tmp_path.glob("*/*/before/*"), *tmp_path.glob("*/*/after/*")]
    assert [file.name for file in cached_files] == ["about.safetensors"]


def test_a_tensor_that_loading_changed_is_cached_although_the_checkpoint_has_its_name(pair, tmp_path):
    store = TensorStore(DiskCache(tmp_path), {"after": pair.after})
    changed_weight = pair.second.model.norm.weight.detach() + 1

    store.put_if_missing("after", "model.norm.weight", changed_weight)

    assert torch.equal(store.get("after", "model.norm.weight"), changed_weight)


def test_an_accelerate_hook_still_runs_after_a_blocks_forward_was_replaced():
    class CountingHook(ModelHook):
        n_calls = 0

        def pre_forward(self, module, *args, **kwargs):
            self.n_calls += 1
            return args, kwargs

    model = tiny.built("llama")
    hook = CountingHook()
    add_hook_to_module(model.model.layers[0], hook)
    token_ids = tiny.chains(0, 1, 0)[0].tolist()
    probe = Corpus("", [make_example(token_ids, 0)]).make_trial_batch()
    predictor = Predictor.from_model(model, probe, "")
    with torch.no_grad(), gradient_checkpointing(predictor):
        assert BlockRunner.from_predictor(predictor, probe)

    n_earlier_calls = hook.n_calls
    predictor.hidden_states(probe)

    assert hook.n_calls == n_earlier_calls + 1
