"""Axes and padding are found by running the model. Each layer here is pooled by hand too."""

import numpy as np
import pytest
import torch
from torch import nn

from pentimento import InputError
from pentimento.continual.pytorch.reading.features import FeatureExtractor


class Apply(nn.Module):
    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, x):
        return self.function(self.inner, x)


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


# Every axis has size 6, so sizes tell nothing.
LAYERS = {
    "tokens": (3, lambda: nn.Linear(6, 6), lambda m, x: m(x).relu(), lambda v: v.mean(1)),
    "units first": (3, lambda: nn.Linear(6, 6), lambda m, x: m(x).transpose(1, 2), lambda v: v.mean(2)),
    "signal": (3, lambda: nn.Conv1d(6, 6, 1), lambda m, x: m(x), lambda v: v.mean(2)),
    "turned signal": (3, lambda: nn.Conv1d(6, 6, 1), lambda m, x: m(x).transpose(1, 2), lambda v: v.mean(1)),
    "sequence first": (3, lambda: nn.GRU(6, 6), lambda m, x: m(x.transpose(0, 1))[0], lambda v: v.mean(0)),
    "no bias": (3, lambda: nn.LSTM(6, 6, bias=False, batch_first=True), lambda m, x: m(x)[0], lambda v: v.mean(1)),
    "attention": (
        3,
        lambda: nn.MultiheadAttention(6, 2),
        lambda m, x: m(*[x.swapaxes(0, 1)] * 3)[0],
        lambda v: v.mean(0),
    ),
    "embedding": (2, lambda: nn.Embedding(2, 6), lambda m, x: m((x > 0).long()), lambda v: v.mean(1)),
    "map": (4, lambda: nn.Conv2d(6, 6, 1, bias=False), lambda m, x: m(x), lambda v: v.mean((2, 3))),
    "channels last": (4, lambda: nn.Conv2d(6, 6, 1), lambda m, x: m(x).movedim(1, -1), lambda v: v.mean((1, 2))),
    "norm of channels": (4, lambda: ChannelNorm(6), lambda m, x: m(x), lambda v: v.mean((2, 3))),
    "examples last": (2, lambda: nn.Linear(6, 6), lambda m, x: m(x).T, lambda v: v.T),
}


@pytest.mark.parametrize("name", LAYERS)
def test_axes_are_found_by_testing(name):
    torch.manual_seed(0)
    axes, inner, function, by_hand = LAYERS[name]
    model, x = Apply(inner(), function), torch.randn(*[6] * axes)
    expected, kept = by_hand(model(x)).detach(), [each.clone() for each in model.parameters()]
    np.testing.assert_allclose(FeatureExtractor(model, "output").extract([{"0": x}])["output"], expected, atol=1e-6)
    torch.testing.assert_close(list(model.parameters()), kept, rtol=0, atol=0)


@pytest.mark.parametrize("model", [nn.Identity(), nn.Sequential(nn.Flatten(0, 1), nn.Linear(6, 6))])
def test_axes_that_stay_unclear_are_refused(model):
    with pytest.raises(InputError, match=r"which axes hold examples and units\. Set pool="):
        FeatureExtractor(model, "output").extract([{"0": torch.randn(6, 6, 6)}])


def test_a_model_that_takes_only_one_size_of_batch():
    model, x = Apply(nn.Linear(4, 4), lambda m, x: m(x) + torch.zeros(7, 5, 4)), torch.randn(7, 5, 4)
    np.testing.assert_allclose(
        FeatureExtractor(model, "output").extract([{"0": x}])["output"], model(x).mean(1).detach(), atol=1e-6
    )


LENGTHS = torch.tensor([5, 3, 2])
REAL = torch.arange(5) < LENGTHS[:, None]


@pytest.mark.parametrize(
    ("forward", "second"),
    [
        (lambda x, attention_mask: x, REAL.long()),
        (lambda x, src_key_padding_mask: x, ~REAL),
        (lambda x, mask: x, REAL),
        (lambda x, mask: x, ~REAL),
        (lambda x, m: x, REAL.float()),
        (lambda *inputs: inputs[0], REAL),
        (lambda x, lengths: x, LENGTHS),
    ],
)
def test_padding_is_found_however_it_is_given(forward, second):
    model, x = nn.Linear(4, 4), torch.randn(3, 5, 4)
    pooled = FeatureExtractor(model, "output", "last").extract([{"0": x, "1": second}], _calling(model, forward))[
        "output"
    ]
    np.testing.assert_allclose(pooled, model(x)[range(3), LENGTHS - 1].detach(), atol=1e-6)


def _calling(model, forward):
    def call(*inputs):
        return model(forward(*inputs))

    call.__wrapped__ = forward
    return call


def test_keyword_inputs_and_the_encoders_fast_path():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    x = torch.randn(3, 5, 4)
    found = FeatureExtractor(encoder, ["layers.0", "output:input"], "last").extract(
        [{"src": x, "src_key_padding_mask": ~REAL}]
    )
    expected = encoder(x, src_key_padding_mask=~REAL).detach()
    np.testing.assert_allclose(found["layers.0"], expected[range(3), LENGTHS - 1], atol=1e-5)
    np.testing.assert_allclose(found["output:input"], x[range(3), LENGTHS - 1])
    assert torch.backends.mha.get_fastpath_enabled()
