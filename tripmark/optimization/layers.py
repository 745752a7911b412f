"""Replacing layers in a weight-sharing copy of a network. The original keeps its own layers."""

from collections.abc import Mapping
from copy import deepcopy
from typing import TypeVar

import torch
from diffusers.models.upsampling import Upsample2D
from torch import nn

from tripmark.optimization.group_norm import SummedGroupNorm
from tripmark.optimization.upsampling import TransposedUpsample

Network = TypeVar("Network", bound=nn.Module)


def convert_to_channels_last(network: Network) -> Network:
    """Convert the convolution weights of `network` in place. A second call reallocates none.

    `Module.to` reallocates a weight of shape (n, 1, 1, 1) in every call, after which a CUDA graph
    would read freed memory. A LoRA of rank 1 has such weights.
    """
    for weight in network.parameters():
        if weight.ndim == 4 and weight.shape[1:] != (1, 1, 1):
            weight.data = weight.data.to(memory_format=torch.channels_last)
    return network


def copy_modules(
    network: Network, substitutes: Mapping[nn.Parameter, nn.Parameter] | None = None
) -> Network:
    """Copy the modules of `network`. Weights are shared, except those in `substitutes`."""
    substitutes = substitutes or {}
    memo = {id(weight): substitutes.get(weight, weight) for weight in network.parameters()}
    return deepcopy(network, memo)


def replace_group_norms(network: nn.Module, norm_class: type[SummedGroupNorm]) -> None:
    """Replace each `nn.GroupNorm` of `network` in place. It is faster only when compiled."""
    for name, layer in list(network.named_modules()):
        if isinstance(layer, nn.GroupNorm):
            network.set_submodule(name, norm_class(layer))


def replace_upsampling(network: nn.Module) -> None:
    """Replace each `Upsample2D` of `network` in place, unless a LoRA wraps its convolution."""
    for name, layer in list(network.named_modules()):
        if isinstance(layer, Upsample2D) and isinstance(layer.conv, nn.Conv2d):
            network.set_submodule(name, TransposedUpsample(layer.conv))
