"""Gradients as return values, which a self-check can compare and a CUDA graph can replay."""

from collections.abc import Sequence

from torch import Tensor


def compute_gradients(loss: Tensor, weights: Sequence[Tensor]) -> list[Tensor | None]:
    """Return the gradient of the scalar `loss` for each weight, or None for an unused weight.

    Unlike `torch.autograd.grad`, it gives each gradient the memory layout of its weight, as fused
    optimizers require. Every weight's `grad` is None afterwards.
    """
    for weight in weights:
        weight.grad = None
    loss.backward()
    gradients = [weight.grad for weight in weights]
    for weight in weights:
        weight.grad = None
    return gradients
