"""Nearest-neighbor 2x upsampling and a 3x3 convolution, as one 4x4 transposed convolution.

It needs 4/9 of the multiplications.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import conv_transpose2d, interpolate, pad


class TransposedUpsample(nn.Module):
    """A replacement for diffusers' `Upsample2D` that shares its convolution, `conv`."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv
        self.kernel = TransposedKernel()

    def forward(self, features: Tensor, size: Sequence[int] | None = None) -> Tensor:
        """Upsample `features`. A UNet passes `size` where it has downsampled an odd side."""
        doubled_size = tuple(2 * side_length for side_length in features.shape[2:])
        if size and tuple(size) != doubled_size:
            return self.conv(interpolate(features, size))
        kernel = self.kernel(self.conv.weight)
        return conv_transpose2d(features, kernel, self.conv.bias, stride=2, padding=1)


class TransposedKernel(nn.Module):
    """The conversion of the kernel. As a module it is compiled once for all image sizes."""

    def forward(self, weight: Tensor) -> Tensor:
        """Sum neighboring 3x3 weights, which multiply copies of the same input pixel."""
        padded = pad(weight.flip(2, 3).transpose(0, 1), (1, 1, 1, 1))
        row_sums = padded[:, :, 1:] + padded[:, :, :-1]
        kernel = row_sums[..., 1:] + row_sums[..., :-1]
        return kernel.contiguous(memory_format=torch.channels_last)
