"""The versions of a model's weights, and the hooks by which its blocks are run."""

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
from pentimento.finetuning.models.store import TensorStore


def test_weights_that_lie_in_the_checkpoints_are_not_copied(pair, tmp_path):
    def stop(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pentimento.diagnose_checkpoints(pair.before, pair.after, pair.old, out=tmp_path, progress=stop)
    assert any(tmp_path.glob("*/*/blocks"))
    assert [each.name for side in ("before", "after") for each in tmp_path.glob(f"*/*/{side}/*")] == [
        "about.safetensors"
    ]


def test_a_tensor_that_loading_changed_is_copied_though_its_name_is_in_the_file(pair, tmp_path):
    store, name = TensorStore(DiskCache(tmp_path), {"after": pair.after}), "model.norm.weight"
    merged = pair.second.model.norm.weight.detach() + 1
    store.keep("after", name, merged)
    assert torch.equal(store.get("after", name), merged)


def test_accelerates_hooks_outlive_ours():
    class Counting(ModelHook):
        calls = 0

        def pre_forward(self, module, *args, **kwargs):
            self.calls += 1
            return args, kwargs

    model, hook = tiny.built("llama"), Counting()
    add_hook_to_module(model.model.layers[0], hook)
    probe = Corpus("", [make_example(tiny.chains(0, 1, 0)[0].tolist(), 0)]).probe_batch()
    predictor = Predictor.from_model(model, probe, "")
    with torch.no_grad(), gradient_checkpointing(predictor):
        assert BlockRunner.checked(predictor, probe)
    calls = hook.calls
    predictor.hidden_states(probe)
    assert hook.calls == calls + 1
