"""Linear layers give PyTorch's own outputs and gradients when they run on oneDNN."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from pentimento.finetuning.models import onednn


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This build of PyTorch has no oneDNN.")
@pytest.mark.parametrize("shape", [(3, 50, 256), (128, 256), (2, 256)])
def test_outputs_and_gradients_are_pytorchs(shape, monkeypatch):
    monkeypatch.setattr(onednn, "_is_mkl_slow", lambda: True)
    calls = []
    original = onednn._linear_with_onednn
    monkeypatch.setattr(onednn, "_linear_with_onednn", lambda *arguments: calls.append(1) or original(*arguments))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 300), nn.Tanh(), Conv1D(256, 300), nn.Linear(256, 256, bias=False))
    inputs = torch.randn(shape)

    def run():
        outputs = checkpoint(model, inputs, use_reentrant=False)
        return outputs, *torch.autograd.grad(outputs.square().mean(), list(model.parameters()))

    expected = run()
    with onednn.onednn_linear_layers(model):
        actual = run()
    torch.testing.assert_close(actual, expected)
    assert bool(calls) == (shape != (2, 256))
    assert not any("forward" in vars(module) for module in model.modules())
