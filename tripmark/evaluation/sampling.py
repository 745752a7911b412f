"""Editing any number of images in micro-batches."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from tripmark.data.parquet import iter_batches
from tripmark.editors.interface import REFERENCE_PIXEL_COUNT, Editor
from tripmark.images.pixels import Pixels, Size, get_image_size
from tripmark.images.tensors import create_generator, to_pixels
from tripmark.optimization.levels import Workload
from tripmark.optimization.optimize import optimize
from tripmark.optimization.variant import EditorVariant
from tripmark.project.environment import select_micro_batch_size
from tripmark.project.schema import Precision, SamplerConfig

MAX_MICRO_BATCH_SIZE = 32
# InstructPix2Pix's memory for one guided image of REFERENCE_PIXEL_COUNT, rounded up.
IMAGE_MEMORY_GIB = 0.45


class BatchEditor:
    """An editor with its sampling settings. An image's noise depends only on `seed` and its id."""

    def __init__(
        self,
        editor: Editor,
        sampler: SamplerConfig,
        precision: Precision,
        seed: int,
        use_compile: bool = True,
    ) -> None:
        """Prepare sampling. The editor's weights may change in place between calls.

        Args:
            editor: An editor with all its components.
            sampler: The requested settings. `self.sampler` holds those in effect.
            precision: The autocast precision.
            seed: The seed of the sampling noise.
            use_compile: Whether to compile the denoiser and capture it in a CUDA graph. That pays
                from a few hundred images on, and requires that all have the same size.
        """
        self.editor = editor
        self.sampler = editor.resolve_sampler(sampler)
        self.precision = precision
        self.seed = seed

        vae_workload = Workload(use_compile=False)
        workload = Workload(use_compile=use_compile, use_cuda_graph=use_compile)
        self._encode = optimize(
            "encoder", EditorVariant.create_encoder, editor, precision, vae_workload
        )
        self._decode = optimize(
            "decoder", EditorVariant.create_decoder, editor, precision, vae_workload
        )
        self.denoise = optimize(
            "denoiser", EditorVariant.create_denoiser, editor, precision, workload
        )
        # A CUDA graph has fixed shapes, so the size is selected once, and short batches are padded.
        self._micro_batch_sizes: dict[Size, int] = {}
        self._pads_batches = use_compile and editor.device.type == "cuda"

    def edit(self, images: Pixels, instructions: Sequence[str], ids: Sequence[int]) -> Pixels:
        """Edit 8-bit `images` of shape (count, height, width, 3), each with its own instruction."""
        micro_batch_size = self._get_micro_batch_size(get_image_size(images))
        self.denoise.refresh_weights()

        outputs = []
        for indices in iter_batches(range(len(images)), micro_batch_size):
            row_count = len(indices)
            if self._pads_batches:
                indices = np.resize(indices, micro_batch_size).tolist()
            edited = self._edit_micro_batch(
                images[indices],
                [instructions[index] for index in indices],
                [ids[index] for index in indices],
            )
            outputs.append(edited[:row_count])
        return np.concatenate(outputs)

    def edit_mixed_sizes(
        self, images: Sequence[Pixels], instructions: Sequence[str], ids: Sequence[int]
    ) -> list[Pixels]:
        """Edit 8-bit images of any sizes, batching those of equal size. The order is kept."""
        indices_by_size: dict[Size, list[int]] = {}
        for index, image in enumerate(images):
            indices_by_size.setdefault(get_image_size(image), []).append(index)

        outputs: dict[int, Pixels] = {}
        for indices in indices_by_size.values():
            edited = self.edit(
                np.stack([images[index] for index in indices]),
                [instructions[index] for index in indices],
                [ids[index] for index in indices],
            )
            outputs.update(zip(indices, edited, strict=True))
        return [outputs[index] for index in range(len(images))]

    def _get_micro_batch_size(self, size: Size) -> int:
        if size not in self._micro_batch_sizes:
            image_gib = IMAGE_MEMORY_GIB * math.prod(size) / REFERENCE_PIXEL_COUNT
            self._micro_batch_sizes[size] = select_micro_batch_size(
                MAX_MICRO_BATCH_SIZE, self.editor.device, image_gib
            )
        return self._micro_batch_sizes[size]

    @torch.no_grad()
    def _edit_micro_batch(
        self, images: Pixels, instructions: Sequence[str], ids: Sequence[int]
    ) -> Pixels:
        rngs = [create_generator(self.seed, "sampling", row_id) for row_id in ids]
        input_latents = self._encode(images)[:, 0]
        prompt_embeds = self.editor.encode_instruction(instructions)
        latents = self.editor.sample(self.denoise, input_latents, prompt_embeds, self.sampler, rngs)
        return to_pixels(self._decode(latents))
