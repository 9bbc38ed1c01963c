import copy
import math

import pytest
import torch
from torch import nn
from toy_models import Net, examples

from pentimento.papers.training.network import Heads
from pentimento.papers.training.strategies import EWC, LwF, Replay, SynapticIntelligence


def scalar_network(weight, joined=False):
    """feature = weight · x, and logits (feature, −feature) under each of two heads."""
    body, heads = nn.Linear(1, 1, bias=False), Heads((nn.Linear(1, 2, bias=False) for _ in range(2)), joined)
    body.weight.data.fill_(weight)
    for head in heads:
        head.weight.data = torch.tensor([[1.0], [-1.0]])
    return body, heads


def step(strategy, gradient, lr):
    strategy.body.weight.grad = torch.tensor([[gradient]])
    strategy.step(torch.optim.SGD(strategy.body.parameters(), lr))
    return strategy.body.weight.item()


def test_ewc_by_hand():
    # At weight 0 both classes have p = 1/2 and ∂ log p/∂w = ±x, so the Fisher is the mean of x²: (1 + 9)/2.
    ewc = EWC(*scalar_network(0.0), strength=2.0)
    ewc.end(0, torch.tensor([[1.0], [3.0]]), None)
    assert ewc.state["importance/weight"].item() == pytest.approx(5)
    ewc.body.weight.data.fill_(0.5)
    assert step(ewc, 1.0, lr=0.01) == pytest.approx(0.5 - 0.01 * (1 + 2 * 5 * 0.5))


def test_the_fisher_pass_leaves_batchnorm_and_flags_alone():
    model = Net()
    before = copy.deepcopy(model.state_dict())
    EWC(nn.Sequential(model.conv, model.body), Heads(model.heads), 1.0).end(0, *examples(0, 9))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_synaptic_intelligence_by_hand():
    si = SynapticIntelligence(*scalar_network(0.0), strength=0.5)
    si.begin(0, None)
    step(si, 2.0, lr=0.1), step(si, 1.0, lr=0.1)
    si.end(0, None, None)
    omega = (2 * 0.2 + 1 * 0.1) / (0.3**2 + 0.001)
    si.begin(1, None)
    si.body.weight.data.fill_(0.7)
    moved = -0.01 * (3 + 2 * 0.5 * omega * (0.7 + 0.3))
    assert step(si, 3.0, lr=0.01) == pytest.approx(0.7 + moved)
    assert si.state["path/weight"].item() == pytest.approx(-3 * moved, rel=1e-5)


def test_lwf_by_hand():
    lwf, images = LwF(*scalar_network(math.log(3)), strength=2.0), torch.ones(1, 1)
    lwf.begin(1, images)  # At temperature 2 the old answer is (3/4, 1/4).
    rows = torch.tensor([0])
    assert lwf.loss(1, lwf.body(images), rows).item() == pytest.approx(0, abs=1e-6)
    divergence = 0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    assert lwf.loss(1, torch.zeros(1, 1), rows).item() == pytest.approx(2 * 4 * divergence, rel=1e-5)


def test_replay_by_hand():
    replay = Replay(*scalar_network(1.0), strength=3.0, memory=1)
    replay.heads[1].weight.data *= 2
    for task in range(2):
        replay.end(task, torch.ones(6, 1), torch.arange(6) % 2)
    assert len(replay.state["labels"]) == 4
    losses = [math.log1p(math.exp(margin)) for margin in (-2, 2, -4, 4)]
    assert replay.loss(2, None, None).item() == pytest.approx(3 * sum(losses) / 4)


def test_under_a_growing_head_replay_sets_old_classes_against_new_ones():
    # The logits are (1, −1, 1, −1), and the stored example's class is the first.
    replay = Replay(*scalar_network(1.0, joined=True), strength=1.0, memory=1)
    replay.end(0, torch.ones(1, 1), torch.tensor([0]))
    assert replay.loss(1, None, None).item() == pytest.approx(math.log(2 + 2 * math.exp(-2)))
