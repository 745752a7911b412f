"""The optimization levels, and which of them a machine and a workload can use."""

import os
from dataclasses import dataclass
from enum import IntEnum

import torch

from tripmark.errors import TripmarkError
from tripmark.project.environment import has_compiler, is_pre_ampere_gpu

LEVEL_VARIABLE = "TRIPMARK_OPTIMIZATION"
COMPILE_VARIABLE = "TRIPMARK_COMPILE"


class OptimizationLevel(IntEnum):
    """Each level adds to the one before it."""

    EAGER = 0
    """Unmodified diffusers modules under autocast. It is the reference for the other levels."""
    LAYERS = 1
    """Channels-last memory, 16-bit weight copies, and transposed upsampling in the VAE."""
    GRAPH = 2
    """A CUDA graph, if the workload can be captured."""
    COMPILE = 3
    """Replaced GroupNorm and upsampling layers, and `torch.compile`."""

    def __str__(self) -> str:
        return self.name.lower()


@dataclass(frozen=True)
class Workload:
    """The properties of a computation that limit how it can be optimized."""

    use_compile: bool = True
    """False if the computation runs too few times to repay the compile time."""
    use_cuda_graph: bool = False
    """True if its inputs are tensors of fixed shapes, and it reads no value back to the host."""
    has_dynamic_shapes: bool = False
    """True if it is compiled once for all shapes. Otherwise each shape is compiled separately."""
    use_half_weights: bool = True
    """False if gradients must accumulate in the fp32 weights themselves."""


def list_levels(device: torch.device, workload: Workload) -> list[OptimizationLevel]:
    """Return the levels to try for `workload` on `device`, from the fastest down to EAGER."""
    max_level = get_max_level(device)
    is_applicable = {
        OptimizationLevel.COMPILE: workload.use_compile,
        OptimizationLevel.GRAPH: workload.use_cuda_graph and device.type == "cuda",
        OptimizationLevel.LAYERS: True,
        OptimizationLevel.EAGER: True,
    }
    return [level for level in is_applicable if is_applicable[level] and level <= max_level]


def get_max_level(device: torch.device) -> OptimizationLevel:
    """Return the highest level that the environment variables and `device` allow."""
    requested_level = _read_level_variable()
    compile_flag = os.environ.get(COMPILE_VARIABLE, "")
    if compile_flag not in ("", "0", "1"):
        raise TripmarkError(f"{COMPILE_VARIABLE}={compile_flag}: expected 0 or 1.")

    if requested_level is not None:
        level = requested_level
    elif compile_flag == "1" or _can_compile(device):
        level = OptimizationLevel.COMPILE
    else:
        level = OptimizationLevel.GRAPH

    if compile_flag == "0":
        return min(level, OptimizationLevel.GRAPH)
    return level


def _read_level_variable() -> OptimizationLevel | None:
    name = os.environ.get(LEVEL_VARIABLE, "").strip()
    if not name:
        return None
    if name.upper() not in OptimizationLevel.__members__:
        names = ", ".join(str(level) for level in OptimizationLevel)
        raise TripmarkError(f"{LEVEL_VARIABLE}={name}: expected one of {names}.")
    return OptimizationLevel[name.upper()]


def _can_compile(device: torch.device) -> bool:
    return device.type == "cuda" and not is_pre_ampere_gpu(device) and has_compiler()
