"""Heads and models as users really write them, and a task that they can learn."""

import warnings

import torch
from torch import nn
from torch.nn import functional as F


class Cosine(nn.Module):
    def __init__(self, units, rows):
        super().__init__()
        self.weight, self.sigma = nn.Parameter(torch.randn(rows, units)), nn.Parameter(torch.tensor(8.0))

    def forward(self, x):
        return self.sigma * F.linear(F.normalize(x), F.normalize(self.weight))


class Adapted(nn.Module):
    def __init__(self, units, rows):
        super().__init__()
        self.base, self.down, self.up = nn.Linear(units, rows), nn.Linear(units, 2, False), nn.Linear(2, rows, False)

    def forward(self, x):
        return self.base(x) + 2 * self.up(self.down(x))


class Scaled(nn.Linear):
    def forward(self, x):
        return {"logits": 3 * super().forward(x)}


class OnTheSphere(nn.Linear):
    def forward(self, x):
        return super().forward(5 * F.normalize(x))


def old_weight_norm(units, rows):
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(nn.Linear(units, rows))


HEADS = {
    "cosine": Cosine,
    "adapted": Adapted,
    "scaled": Scaled,
    "on the sphere": OnTheSphere,
    "no bias": lambda units, rows: nn.Linear(units, rows, bias=False),
    "weight norm": lambda units, rows: nn.utils.parametrizations.weight_norm(nn.Linear(units, rows)),
    "old weight norm": old_weight_norm,
    "after dropout": lambda units, rows: nn.Sequential(nn.Dropout(), nn.Linear(units, rows)),
}


class Net(nn.Module):
    """A linear body, two heads, and `finish(head, features)` to give the output."""

    def __init__(self, head=nn.Linear, finish=lambda head, x: head(x), rows=3):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.heads, self.finish = nn.Linear(8, 8), nn.ModuleList(head(8, rows) for _ in "ab"), finish

    def forward(self, x, task=0):
        return self.finish(self.heads[task], self.body(x))

    def turn(self):
        """Rotate the features, as fine-tuning might."""
        turn = torch.linalg.qr(torch.randn(8, 8, generator=torch.Generator().manual_seed(1)))[0]
        self.body.weight.data, self.body.bias.data = turn @ self.body.weight.data, turn @ self.body.bias.data
        return self


def blobs(seed, count=300):
    labels = torch.arange(count) % 3
    return torch.randn(count, 8, generator=torch.Generator().manual_seed(seed)) + 3 * F.one_hot(labels, 8), labels


def logits_of(output):
    return output["logits"] if isinstance(output, dict) else output


def trained(model, data, loss=F.cross_entropy):
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(60):
        optimizer.zero_grad()
        loss(logits_of(model(data[0])), data[1]).backward()
        optimizer.step()
    return model.eval()


def accuracy(model, data):
    return (logits_of(model(data[0])).argmax(1) == data[1]).double().mean().item()
