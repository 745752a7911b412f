"""GroupNorm as per-channel means, followed by one multiply and add.

When compiled, both steps read channels-last memory sequentially. `nn.GroupNorm` does not.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Coefficients(NamedTuple):
    """The statistics of a batch, and the affine map that normalizes it."""

    mean: Tensor
    """Shape (batch, groups, 1)."""
    inverse_std: Tensor
    """Shape (batch, groups, 1)."""
    scale: Tensor
    """Shape (batch, groups, channels per group)."""
    shift: Tensor
    """Shape (batch, groups, channels per group)."""


class SummedGroupNorm(nn.Module):
    """A replacement for `norm` that shares its weights, and computes in fp32."""

    def __init__(self, norm: nn.GroupNorm) -> None:
        super().__init__()
        self.weight = norm.weight
        self.bias = norm.bias
        self.group_count = norm.num_groups
        self.eps = norm.eps

    def forward(self, features: Tensor) -> Tensor:
        values = features.float()
        coefficients = self.compute_coefficients(values)
        scale = _broadcast_channels(coefficients.scale, values)
        shift = _broadcast_channels(coefficients.shift, values)
        return (values * scale + shift).to(features.dtype)

    def compute_coefficients(self, values: Tensor) -> Coefficients:
        """Compute the coefficients for `values` of shape (batch, channels, ...)."""
        mean = self.average_groups(_average_positions(values))
        mean_square = self.average_groups(_average_positions(values.square()))
        variance = (mean_square - mean.square()).clamp(min=0)
        inverse_std = (variance + self.eps).rsqrt()
        scale = self.weight.view(self.group_count, -1) * inverse_std
        shift = self.bias.view(self.group_count, -1) - mean * scale
        return Coefficients(mean, inverse_std, scale, shift)

    def average_groups(self, channel_values: Tensor) -> Tensor:
        """Reduce shape (batch, channels) to (batch, groups, 1)."""
        return channel_values.unflatten(1, (self.group_count, -1)).mean(2, keepdim=True)


class FrozenGroupNorm(SummedGroupNorm):
    """A variant for a VAE's large activations, which gives its weights no gradient.

    The forward and the backward pass each read the activations only twice.
    """

    def forward(self, features: Tensor) -> Tensor:
        return _FrozenGroupNormFunction.apply(features, self)


class _FrozenGroupNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, norm: SummedGroupNorm) -> Tensor:
        values = features.float()
        coefficients = norm.compute_coefficients(values)
        affine = _materialize(torch.stack([coefficients.scale, coefficients.shift]))
        scale = _broadcast_channels(affine[0], values)
        shift = _broadcast_channels(affine[1], values)
        ctx.save_for_backward(features, coefficients.mean, coefficients.inverse_std, scale)
        ctx.norm = norm

        result = values * scale + shift
        return result if result.dtype == features.dtype else result.to(features.dtype)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None]:
        """Add the statistics' contribution, which is linear in the input within each group."""
        features, mean, inverse_std, scale = ctx.saved_tensors
        norm = ctx.norm
        values = features.float()
        gradient = output_gradient.float()

        gradient_mean = norm.average_groups(_average_positions(gradient) * norm.weight)
        product_mean = norm.average_groups(_average_positions(gradient * values) * norm.weight)
        group_slope = (gradient_mean * mean - product_mean) * inverse_std**3
        group_offset = -gradient_mean * inverse_std - group_slope * mean

        channels_per_group = values.shape[1] // norm.group_count
        linear_terms = torch.stack([group_slope, group_offset])
        linear_terms = _materialize(linear_terms.expand(-1, -1, -1, channels_per_group))
        slope = _broadcast_channels(linear_terms[0], values)
        offset = _broadcast_channels(linear_terms[1], values)
        return (gradient * scale + values * slope + offset).to(features.dtype), None


@torch.library.custom_op("tripmark::materialize", mutates_args=())
def _materialize(coefficients: Tensor) -> Tensor:
    """Copy in an opaque operator, so that the compiler does not recompute it for every pixel."""
    return coefficients.clone(memory_format=torch.contiguous_format)


_materialize.register_fake(lambda coefficients: coefficients.new_empty(coefficients.shape))


def _average_positions(values: Tensor) -> Tensor:
    return values.mean(tuple(range(2, values.ndim)))


def _broadcast_channels(coefficients: Tensor, values: Tensor) -> Tensor:
    spatial_axes = [1 for _ in values.shape[2:]]
    return coefficients.view(*values.shape[:2], *spatial_axes)
