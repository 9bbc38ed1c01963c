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
        (output_grad,) = gradients
        images, weight, winners = (_to_channels_last(tensor) for tensor in ctx.saved_tensors)
        images_grad = np.empty_like(images)
        weight_grad = np.zeros_like(weight)
        _scatter_gradients(images, weight, winners, _to_channels_last(output_grad), images_grad, weight_grad)
        return _to_channels_first(images_grad), _to_channels_first(weight_grad), output_grad.sum((0, 2, 3))


def _to_channels_last(tensor: Tensor) -> np.ndarray:
    return tensor.detach().permute(0, 2, 3, 1).contiguous().numpy()


def _to_channels_first(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array).permute(0, 3, 1, 2)


@kernel(fastmath=True)
def _scatter_gradients(
    images: np.ndarray,  # (examples, height, width, in_channels)
    weight: np.ndarray,  # (out_channels, 3, 3, in_channels)
    winners: np.ndarray,  # (examples, height', width', out_channels): flat positions in the convolution's output
    output_grad: np.ndarray,  # like `winners`
    images_grad: np.ndarray,
    weight_grad: np.ndarray,
) -> None:
    """Fill `images_grad`, and add to `weight_grad`, from the outputs whose gradient is not zero.

    Indices are unsigned, which spares a test for negative ones and lets the inner loops be vectorised.
    """
    _, _, width, in_channels = images.shape
    out_channels = len(weight)
    row_length = np.uint64(3 * in_channels)  # One row of a 3×3 patch is contiguous in memory.
    flat_weight = weight.ravel()
    flat_weight_grad = weight_grad.ravel()
    nonzero_indices = np.empty(output_grad[0].size, np.uint32)
    for example in range(len(images)):
        image = images[example].ravel()
        image_grad = images_grad[example].ravel()
        gradients = output_grad[example].ravel()
        positions = winners[example].ravel()
        image_grad[:] = 0

        n_nonzero = 0
        for index in range(len(gradients)):  # No branch here: the zeros are unpredictable.
            nonzero_indices[n_nonzero] = index
            n_nonzero += gradients[index] != 0

        for index in nonzero_indices[:n_nonzero]:
            gradient = gradients[index]
            position = np.uint32(positions[index])
            # The patch's top left pixel. The image is two pixels wider than the convolution's output.
            corner = position + 2 * (position // np.uint32(width - 2))
            channel = index % np.uint32(out_channels)
            for row in range(3):
                image_offset = np.uint64((corner + row * width) * in_channels)
                weight_offset = np.uint64((3 * channel + row) * 3 * in_channels)
                for k in range(row_length):
                    image_grad[image_offset + k] += gradient * flat_weight[weight_offset + k]
                for k in range(row_length):
                    flat_weight_grad[weight_offset + k] += gradient * image[image_offset + k]
