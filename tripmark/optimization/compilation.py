"""Compiling networks so that neither depth nor the number of image sizes multiplies the time."""

import os
from typing import Any

from torch import nn

from tripmark.project.environment import get_cache_directory

# Blocks of one class share their code object. Beyond torch's limit of 8, they would run eagerly.
MAX_RECOMPILATIONS = 256
# For a VAE's large activations, recomputing a tensor is cheaper than writing it to memory.
VAE_INDUCTOR_OPTIONS = {
    "realize_reads_threshold": 16,
    "realize_acc_reads_threshold": 32,
    "realize_opcount_threshold": 200,
}


def compile_module(
    module: nn.Module, has_dynamic_shapes: bool, options: dict[str, Any] | None = None
) -> None:
    """Compile `module` in place as one graph, with Inductor's `options`."""
    _configure_compiler()
    module.compile(dynamic=has_dynamic_shapes, options=options)


def compile_blocks(
    network: nn.Module, block_classes: tuple[type, ...], has_dynamic_shapes: bool
) -> None:
    """Compile in place the outermost modules of `network` that are of `block_classes`.

    Blocks of one class and width share their kernels. With dynamic shapes, blocks that contain a
    convolution are left out, because torch compiles its backward pass again for each image size.
    """
    for module in network.children():
        is_block = isinstance(module, block_classes)
        if is_block and not (has_dynamic_shapes and _has_convolution(module)):
            compile_module(module, has_dynamic_shapes)
        else:
            compile_blocks(module, block_classes, has_dynamic_shapes)


def _has_convolution(module: nn.Module) -> bool:
    return any(isinstance(layer, nn.Conv2d) for layer in module.modules())


def _configure_compiler() -> None:
    # Both modules are slow to import.
    from torch._dynamo import config as dynamo_config
    from torch.fx.experimental import _config as shape_config

    # The default directory is temporary. This one is shared by experiments and restarts.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(get_cache_directory() / "compiled")
    dynamo_config.recompile_limit = MAX_RECOMPILATIONS
    # Otherwise a norm's epsilon is traced as an input.
    dynamo_config.specialize_float = True
    # Blocks are small enough for DistributedDataParallel to overlap without splitting them.
    dynamo_config.optimize_ddp = False
    # Otherwise a square first image yields a graph that is valid only for squares.
    shape_config.use_duck_shape = False
