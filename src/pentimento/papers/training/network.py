"""The convolutional network of Zenke, Poole and Ganguli (2017), with rows of its head for each task."""

from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import nn

from pentimento.papers.training.pooled_conv import PooledConv


class _Pixels(nn.Module):
    """(n, 32, 32, 3) bytes to (n, 3, 32, 32) in [0, 1]. The memory stays channels-last, which is faster."""

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return images.permute(0, 3, 1, 2).float().div_(255)


class Heads(nn.ModuleList):
    """A linear layer for each task. If they are `joined`, those so far are the rows of one growing head."""

    def __init__(self, layers: Iterable[nn.Linear], joined: bool = False) -> None:
        super().__init__(layers)
        self.joined = joined

    def logits(self, task: int, features: torch.Tensor) -> torch.Tensor:
        """What the head of `task` answers. Its own classes are the last columns."""
        return torch.cat([self[each](features) for each in range(0 if self.joined else task, task + 1)], 1)

    def first_column(self, task: int) -> int:
        """Where the task's own classes begin among the logits."""
        return sum(cast(nn.Linear, self[each]).out_features for each in range(task)) if self.joined else 0

    def grown(self, tasks: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The weight and bias of the head after so many tasks."""
        layers = [cast(nn.Linear, self[each]) for each in range(tasks)]
        return torch.cat([each.weight for each in layers]), torch.cat([each.bias for each in layers])


class Network(nn.Module):
    """A shared `body` that ends in `width` features, and `heads[task]`."""

    def __init__(self, width: int, classes: Sequence[int], one_head: bool = False) -> None:
        super().__init__()
        # Pooling before the ReLU gives the same function for a quarter of the ReLU's work.
        self.body = nn.Sequential(
            _Pixels(),
            *(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(inplace=True)),  # (32, 32, 32)
            *(PooledConv(32, 32), nn.ReLU(), nn.Dropout(0.25)),  # (32, 15, 15)
            *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(inplace=True)),  # (64, 15, 15)
            *(PooledConv(64, 64), nn.ReLU(), nn.Dropout(0.25)),  # (64, 6, 6)
            *(nn.Flatten(), nn.Linear(64 * 6 * 6, width), nn.ReLU(), nn.Dropout(0.5)),
        )
        self.heads = Heads((nn.Linear(width, count) for count in classes), one_head)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.body(images)
