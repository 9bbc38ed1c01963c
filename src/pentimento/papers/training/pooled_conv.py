"""A convolution followed by max pooling, with a backward pass that skips the zeros.

Pooling passes gradient to one position in four, and the ReLU and dropout after it zero most of those. A dense
backward pass spends over half of a CPU training step multiplying these zeros.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pentimento.common.kernels import kernel


class PooledConv(nn.Conv2d):
    """`max_pool2d(conv2d(x), 2)` for an unpadded 3×3 convolution."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3)

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu and input.dtype == torch.float32 and torch.is_grad_enabled():
            return _SparseBackward.apply(input, self.weight, self.bias)
        return F.max_pool2d(super().forward(input), 2)


class _SparseBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        pooled, winners = F.max_pool2d(F.conv2d(images, weight, bias), 2, return_indices=True)
        ctx.save_for_backward(images, weight, winners)
        return pooled

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        images, weight, winners, gradient = (
            tensor.detach().permute(0, 2, 3, 1).contiguous().numpy() for tensor in (*ctx.saved_tensors, gradients[0])
        )
        to_images, to_weight = np.empty_like(images), np.zeros_like(weight)
        _scatter(images, weight, winners, gradient, to_images, to_weight)
        by_images, by_weight = (torch.from_numpy(array).permute(0, 3, 1, 2) for array in (to_images, to_weight))
        return by_images, by_weight, gradients[0].sum((0, 2, 3))


@kernel(fastmath=True)
def _scatter(
    images: np.ndarray,  # (examples, height, width, inputs)
    weight: np.ndarray,  # (outputs, 3, 3, inputs)
    winners: np.ndarray,  # (examples, height', width', outputs): flat positions in the convolution's output
    gradient: np.ndarray,  # like `winners`
    to_images: np.ndarray,
    to_weight: np.ndarray,
) -> None:
    _, _, width, inputs = images.shape
    outputs, run = len(weight), np.uint64(3 * inputs)  # One row of a 3×3 patch is contiguous in memory.
    kernel, to_kernel = weight.ravel(), to_weight.ravel()
    places = np.empty(gradient[0].size, np.uint32)
    for example in range(len(images)):
        image, to_image = images[example].ravel(), to_images[example].ravel()
        slopes, positions = gradient[example].ravel(), winners[example].ravel()
        to_image[:] = 0
        count = 0
        for place in range(len(slopes)):  # No branch here: the zeros are unpredictable.
            places[count] = place
            count += slopes[place] != 0
        for place in places[:count]:
            slope, position = slopes[place], np.uint32(positions[place])
            corner = position + 2 * (position // np.uint32(width - 2))
            unit = place % np.uint32(outputs)
            for row in range(3):
                x, w = np.uint64((corner + row * width) * inputs), np.uint64((3 * unit + row) * 3 * inputs)
                for k in range(run):
                    to_image[x + k] += slope * kernel[w + k]
                for k in range(run):
                    to_kernel[w + k] += slope * image[x + k]
