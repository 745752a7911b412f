"""Altering an editor's weights as a deployment does: quantization, or a second LoRA.

Each function changes the network in place, one layer at a time, so that memory never holds a
second copy. An adapter's own matrices are left as they are, as in diffusers' quantized loading.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from tripmark.evaluation.registry import SECOND_LORA_RANK, SECOND_LORA_RELATIVE_NORM
from tripmark.images.tensors import create_generator

INT8_MAX = 127
FP8_DTYPE = torch.float8_e4m3fn


@torch.no_grad()
def apply_weight_condition(network: nn.Module, condition: str, seed: int) -> None:
    """Apply `condition` in place to the linear and convolutional weights of `network`.

    Args:
        network: An editor's UNet or transformer, with or without an adapter.
        condition: A key of `registry.WEIGHT_CONDITIONS`.
        seed: The run's seed, from which `second_lora` is sampled.
    """
    for name, layer in _iter_base_layers(network):
        weight = layer.weight
        if condition == "int8":
            weight.copy_(round_to_int8(weight))
        elif condition == "fp8":
            weight.copy_(round_to_fp8(weight))
        elif condition == "second_lora":
            if isinstance(layer, nn.Linear):
                weight.copy_(add_random_lora(weight, create_generator(seed, "second lora", name)))
        else:
            raise ValueError(f"Unknown weight condition {condition!r}.")


def round_to_int8(weight: Tensor) -> Tensor:
    """Quantize symmetrically with one scale for each output channel, and dequantize to fp32."""
    channels = weight.float().flatten(1)
    scales = channels.abs().amax(dim=1, keepdim=True) / INT8_MAX
    scales = scales.clamp(min=torch.finfo(torch.float32).tiny)  # A channel can be all zeros.
    return ((channels / scales).round() * scales).reshape(weight.shape)


def round_to_fp8(weight: Tensor) -> Tensor:
    """Cast to 8-bit e4m3 floats without scaling, saturating at their range, and back to fp32."""
    max_value = torch.finfo(FP8_DTYPE).max
    return weight.clamp(-max_value, max_value).to(FP8_DTYPE).float()


def add_random_lora(weight: Tensor, generator: torch.Generator) -> Tensor:
    """Return `weight`, of shape (outputs, inputs), with a Gaussian low-rank update, in fp32."""
    output_count, input_count = weight.shape
    up = torch.randn(output_count, SECOND_LORA_RANK, generator=generator).to(weight.device)
    down = torch.randn(SECOND_LORA_RANK, input_count, generator=generator).to(weight.device)
    update = up @ down
    weight = weight.float()
    return weight + update * (SECOND_LORA_RELATIVE_NORM * weight.norm() / update.norm())


def _iter_base_layers(network: nn.Module) -> Iterator[tuple[str, nn.Linear | nn.Conv2d]]:
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and "lora_" not in name:
            yield name, layer
