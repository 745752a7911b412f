"""Comparing the outputs of an optimized computation with those of the eager one."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tripmark.project.schema import Precision
from tripmark.training.precision import resolve_dtype

# The maximum relative L2 error of an output: several times the rounding error of each dtype.
TOLERANCES = {torch.float32: 0.001, torch.float16: 0.05, torch.bfloat16: 0.2}
# On a GPU, fp32 convolutions round their inputs to TensorFloat-32, which has fp16's precision.
TF32_TOLERANCE = 0.05
# One tensor of an output has more relative rounding error than all of them together.
TENSOR_TOLERANCE_FACTOR = 3

Outputs = list[list[Tensor]]
"""The tensors of each output, such as a loss and a gradient, which have separate scales."""


def get_tolerance(precision: Precision, device: torch.device) -> float:
    """Return the maximum relative error that rounding explains at `precision` on `device`."""
    dtype = resolve_dtype(precision, device)
    if dtype == torch.float32 and device.type == "cuda":
        return TF32_TOLERANCE
    return TOLERANCES[dtype]


def split_outputs(result: Any) -> Outputs:
    """List the tensors of `result`: a tensor, or a tuple of tensors and lists of tensors."""
    outputs = result if isinstance(result, tuple) else (result,)
    return [[leaf for leaf in tree_leaves(output) if leaf is not None] for output in outputs]


def copy_to_host(outputs: Outputs) -> Outputs:
    """Copy `outputs` to the CPU, which frees GPU memory for the optimized computation."""
    return [[tensor.detach().to("cpu", copy=True) for tensor in output] for output in outputs]


def is_finite(outputs: Outputs) -> bool:
    """Return whether no tensor of `outputs` holds an infinity or a NaN."""
    return all(bool(tensor.isfinite().all()) for output in outputs for tensor in output)


def compute_relative_error(actual: Outputs, expected: Outputs) -> float:
    """Return the largest relative error of any output, or infinity if `actual` is not finite."""
    errors = [
        _compute_output_error(actual_tensors, expected_tensors)
        for actual_tensors, expected_tensors in zip(actual, expected, strict=True)
    ]
    return max(errors)


@torch.no_grad()
def _compute_output_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Measure the tensors together and separately, so that a fault in a small layer shows."""
    error_norms = []
    expected_norms = []
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        reference = expected_tensor.to(actual_tensor.device).float()
        error_norms.append((actual_tensor.float() - reference).norm())
        expected_norms.append(reference.norm())
    errors = torch.stack(error_norms).cpu().double()
    norms = torch.stack(expected_norms).cpu().double()
    if not errors.isfinite().all():
        return math.inf
    if not errors.any():
        return 0

    # A tensor that is nearly zero holds only rounding error, so it is held to the average scale.
    element_counts = torch.tensor([tensor.numel() for tensor in expected])
    average_norms = norms.norm() * (element_counts / element_counts.sum()).sqrt()
    max_tensor_error = (errors / norms.maximum(average_norms)).max()
    total_error = errors.norm() / norms.norm()
    return float(max(total_error, max_tensor_error / TENSOR_TOLERANCE_FACTOR))
