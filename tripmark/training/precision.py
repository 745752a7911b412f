"""The floating-point type that a `precision` param selects on a device."""

import torch

from tripmark.project.environment import is_pre_ampere_gpu
from tripmark.project.schema import Precision

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def resolve_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """Return the dtype of `precision`. A GPU without bf16 support gets fp16 instead."""
    if precision == "bf16" and is_pre_ampere_gpu(device):
        return torch.float16
    return DTYPES[precision]


def create_autocast(precision: Precision, device: torch.device) -> torch.autocast:
    """Create an autocast context or decorator, which is disabled for fp32.

    The weight cache is off, because a CUDA graph would replay the cached values.
    """
    is_enabled = precision != "fp32"
    dtype = resolve_dtype(precision, device) if is_enabled else None
    return torch.autocast(device.type, dtype, enabled=is_enabled, cache_enabled=False)
