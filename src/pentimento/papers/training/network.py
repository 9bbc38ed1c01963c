"""The convolutional network of Zenke, Poole and Ganguli (2017), with rows of its head for each task."""

from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import nn

from pentimento.papers.training.pooled_conv import PooledConv


class _ScalePixels(nn.Module):
    """A map from (n, 32, 32, 3) bytes to (n, 3, 32, 32) in [0, 1]. Memory stays channels-last, which is faster."""

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return images.permute(0, 3, 1, 2).float().div_(255)


class Heads(nn.ModuleList):
    """A linear layer for each task. If they are `joined`, those so far are the rows of one growing head."""

    def __init__(self, layers: Iterable[nn.Linear], joined: bool = False) -> None:
        super().__init__(layers)
        self.joined = joined

    def logits(self, task: int, features: torch.Tensor) -> torch.Tensor:
        """Compute the logits of the head of `task`. Its own classes are the last columns."""
        first_task = 0 if self.joined else task
        return torch.cat([self[index](features) for index in range(first_task, task + 1)], 1)

    def count_earlier_classes(self, task: int) -> int:
        """Count the columns that come before the task's own classes among its logits."""
        return sum(layer.out_features for layer in self._get_layers(task)) if self.joined else 0

    def join_layers(self, n_tasks: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the weight and bias of the growing head after so many tasks."""
        layers = self._get_layers(n_tasks)
        return torch.cat([layer.weight for layer in layers]), torch.cat([layer.bias for layer in layers])

    def _get_layers(self, n_tasks: int) -> list[nn.Linear]:
        return [cast(nn.Linear, self[index]) for index in range(n_tasks)]


class Network(nn.Module):
    """A shared `body` that ends in `width` features, and `heads[task]`."""

    def __init__(self, width: int, classes: Sequence[int], one_head: bool = False) -> None:
        super().__init__()
        # Pooling before the ReLU gives the same function for a quarter of the ReLU's work.
        self.body = nn.Sequential(
            _ScalePixels(),
            nn.Conv2d(3, 32, 3, padding=1),  # (32, 32, 32)
            nn.ReLU(inplace=True),
            PooledConv(32, 32),  # (32, 15, 15)
            nn.ReLU(),
            nn.Dropout(0.25),
            nn.Conv2d(32, 64, 3, padding=1),  # (64, 15, 15)
            nn.ReLU(inplace=True),
            PooledConv(64, 64),  # (64, 6, 6)
            nn.ReLU(),
            nn.Dropout(0.25),
            nn.Flatten(),
            nn.Linear(64 * 6 * 6, width),
            nn.ReLU(),
            nn.Dropout(0.5),
        )
        self.heads = Heads((nn.Linear(width, count) for count in classes), one_head)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.body(images)
