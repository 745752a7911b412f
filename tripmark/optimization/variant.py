"""An editor's functions at one optimization level."""

from collections.abc import Callable
from copy import copy
from typing import Any

from diffusers.models.attention_processor import AttnProcessor
from torch import Tensor, nn

from tripmark.editors.interface import Decoder, Denoiser, Editor, Encoder
from tripmark.optimization.compilation import VAE_INDUCTOR_OPTIONS, compile_blocks, compile_module
from tripmark.optimization.group_norm import FrozenGroupNorm, SummedGroupNorm
from tripmark.optimization.half_precision import create_half_weights, refresh_half_weights
from tripmark.optimization.layers import (
    convert_to_channels_last,
    copy_modules,
    replace_group_norms,
    replace_upsampling,
)
from tripmark.optimization.levels import OptimizationLevel, Workload
from tripmark.optimization.upsampling import TransposedKernel
from tripmark.project.schema import Precision
from tripmark.training.precision import create_autocast, resolve_dtype


class EditorVariant:
    """Calls the family's eager functions on optimized, weight-sharing copies of its modules."""

    def __init__(
        self, editor: Editor, precision: Precision, level: OptimizationLevel, workload: Workload
    ) -> None:
        self._editor = editor
        self._precision = precision
        self._level = level
        self._workload = workload
        self._half_weights: dict[nn.Parameter, nn.Parameter] = {}

    def create_denoiser(self) -> Denoiser:
        """Return `Editor.denoiser`. It sees the weights as of the last `refresh_weights`."""
        editor = copy(self._editor)
        if self._level >= OptimizationLevel.LAYERS:
            editor.network = self._optimize_network()
        return editor.denoiser(self._precision)

    def create_decoder(self) -> Decoder:
        """Return `Editor.decoder`. Gradients pass through it to the latents."""
        return self._copy_with_optimized_vae().decoder(self._precision)

    def create_encoder(self) -> Encoder:
        """Return `Editor.encoder`, which takes 8-bit images and computes no gradient."""
        return self._copy_with_optimized_vae().encoder(self._precision)

    def create_differentiable_encoder(self) -> Callable[[Tensor], Tensor]:
        """Return `Editor.encode_edit` under autocast. Gradients pass through it to the images."""
        autocast = create_autocast(self._precision, self._editor.device)
        return autocast(self._copy_with_optimized_vae().encode_edit)

    def get_compute_weight(self, weight: nn.Parameter) -> nn.Parameter:
        """Return the parameter that receives the gradient of `weight` in the denoiser."""
        return self._half_weights.get(weight, weight)

    def refresh_weights(self) -> None:
        """Update the denoiser after the editor's weights have changed."""
        refresh_half_weights(self._half_weights)

    def _optimize_network(self) -> nn.Module:
        original = convert_to_channels_last(self._editor.network)
        if self._workload.use_half_weights:
            dtype = resolve_dtype(self._precision, self._editor.device)
            self._half_weights = create_half_weights(original, dtype)
            self.refresh_weights()

        network = copy_modules(original, self._half_weights)
        if self._level >= OptimizationLevel.COMPILE:
            # Without compilation, converting a UNet's large kernels costs more than it saves.
            replace_upsampling(network)
            replace_group_norms(network, SummedGroupNorm)
            block_classes = (*self._editor.block_classes, SummedGroupNorm, TransposedKernel)
            compile_blocks(network, block_classes, self._workload.has_dynamic_shapes)
        return network

    def _copy_with_optimized_vae(self) -> Editor:
        editor = copy(self._editor)
        if self._level >= OptimizationLevel.LAYERS:
            editor.vae = copy_modules(convert_to_channels_last(editor.vae))
            replace_upsampling(editor.vae)
        if self._level >= OptimizationLevel.COMPILE:
            self._compile_vae(editor.vae)
        return editor

    def _compile_vae(self, vae: Any) -> None:
        """Compile each half as one graph: a VAE has few blocks, with large tensors between them."""
        replace_group_norms(vae, FrozenGroupNorm)
        # Its single attention head is too wide for flash attention.
        vae.set_attn_processor(AttnProcessor())

        has_dynamic_shapes = self._workload.has_dynamic_shapes
        compile_module(vae.encoder, has_dynamic_shapes, VAE_INDUCTOR_OPTIONS)
        if has_dynamic_shapes:
            # Gradients pass through the decoder's convolutions, so only its norms are compiled.
            compile_blocks(vae.decoder, (FrozenGroupNorm,), has_dynamic_shapes)
        else:
            compile_module(vae.decoder, has_dynamic_shapes, VAE_INDUCTOR_OPTIONS)
