"""16-bit copies of the fp32 weights that are trained and saved.

Autocast alone converts every weight in every forward pass. The copies give the same results.
"""

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

# Training and its validation sampler share one copy of each weight.
_COPIES_BY_DTYPE = {dtype: WeakIdKeyDictionary() for dtype in (torch.bfloat16, torch.float16)}


def create_half_weights(network: nn.Module, dtype: torch.dtype) -> dict[nn.Parameter, nn.Parameter]:
    """Map each fp32 weight of a linear or convolutional layer to an uninitialized copy.

    Normalization layers compute in fp32, so they get none. The result is empty if `dtype` is fp32.
    """
    if dtype == torch.float32:
        return {}
    half_weights = {}
    for layer in network.modules():
        if not isinstance(layer, nn.Linear | nn.Conv2d):
            continue
        for weight in layer.parameters(recurse=False):
            if weight.dtype == torch.float32:
                half_weights[weight] = _get_copy(weight, dtype)
    return half_weights


@torch.no_grad()
def refresh_half_weights(half_weights: dict[nn.Parameter, nn.Parameter]) -> None:
    """Copy the current values in place, since a CUDA graph reads fixed addresses."""
    if half_weights:
        torch._foreach_copy_(list(half_weights.values()), list(half_weights.keys()))


def _get_copy(weight: nn.Parameter, dtype: torch.dtype) -> nn.Parameter:
    copies = _COPIES_BY_DTYPE[dtype]
    if weight not in copies:
        copies[weight] = nn.Parameter(torch.empty_like(weight, dtype=dtype))
    return copies[weight].requires_grad_(weight.requires_grad)
