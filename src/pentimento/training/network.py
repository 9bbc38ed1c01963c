"""The convolutional network of Zenke, Poole and Ganguli (2017), with one head per task."""

from collections.abc import Sequence

import torch
from torch import nn

from pentimento.training.pooled_conv import PooledConv


class _Pixels(nn.Module):
    """(n, 32, 32, 3) bytes to (n, 3, 32, 32) in [0, 1]. The memory stays channels-last, which is faster."""

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return images.permute(0, 3, 1, 2).float().div_(255)


class Network(nn.Module):
    """A shared `body` that ends in `width` features, and `heads[task]`."""

    def __init__(self, width: int, classes: Sequence[int]) -> None:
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
        self.heads = nn.ModuleList(nn.Linear(width, count) for count in classes)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.body(images)
