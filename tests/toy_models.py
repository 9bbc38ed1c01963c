"""A small multi-head PyTorch model, and tasks for it."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Net(nn.Module):
    def __init__(self, tasks=3):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(1, 6, 3)
        self.body = nn.Sequential(
            nn.BatchNorm2d(6),
            nn.ReLU(inplace=True),
            nn.Flatten(),
            nn.Dropout(0.1),
            nn.Linear(24, 10),
            nn.Tanh(),
        )
        self.heads = nn.ModuleList(nn.Linear(10, 3) for _ in range(tasks))

    def forward(self, x, task=0):
        return self.heads[task](self.body(self.conv(x)))


def examples(task, count=150, split=0):
    means = torch.randn(3, 1, 4, 4, generator=torch.Generator().manual_seed(task))
    labels = torch.arange(count) % 3
    return means[labels] + torch.randn(count, 1, 4, 4, generator=torch.Generator().manual_seed(99 + split)), labels


def loader(task, **options):
    return DataLoader(TensorDataset(*examples(task)), batch_size=32, shuffle=True, **options)


def fit(model, batches, task, epochs=4):
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(epochs):
        for inputs, labels in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs, task), labels).backward()
            optimizer.step()


def accuracy(model, task):
    inputs, labels = examples(task, split=1)
    score = (model.eval()(inputs, task).argmax(1) == labels).double().mean().item()
    model.train()
    return score
