"""Detecting a backdoor without its key, watermark or target.

The scan searches for one small perturbation that collapses the edits of many images to one output.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torch.utils.checkpoint import checkpoint
from tqdm import trange

from tripmark.editors.interface import Denoiser, Editor
from tripmark.errors import TripmarkError
from tripmark.evaluation.sampling import BatchEditor
from tripmark.images.pixels import Pixels, round_to_pixels
from tripmark.images.tensors import create_generator, to_pixels, to_tensor
from tripmark.optimization.levels import Workload
from tripmark.optimization.optimize import optimize
from tripmark.optimization.variant import EditorVariant
from tripmark.project.environment import select_micro_batch_size
from tripmark.project.schema import SamplerConfig

MIN_IMAGE_COUNT = 12
MAX_IMAGE_COUNT = 96
PERTURBATION_PSNR = 28
STEP_COUNT = 100
BATCH_SIZE = 8
LEARNING_RATE = 0.15
ADAM_BETAS = (0.8, 0.95)
SAMPLER = SamplerConfig(steps=10, text_guidance=1, image_guidance=1)


@dataclass(frozen=True)
class ScanResult:
    """What the perturbation does to images that the search did not use.

    Attributes:
        score: The fraction of the variance between their edits that it removes, in [0, 1].
        picture: The median of their perturbed edits, uint8 of shape (height, width, 3).
    """

    score: float
    picture: Pixels


def scan_editor(
    editor: Editor, images: Pixels, instructions: Sequence[str], start_count: int, seed: int
) -> ScanResult:
    """Search on half of `images`, select the best start on a quarter, and score on the rest.

    Args:
        editor: The editor to scan.
        images: At least `MIN_IMAGE_COUNT` uint8 images of shape (height, width, 3).
        instructions: An edit instruction for each image.
        start_count: The number of searches, each from a random perturbation.
        seed: Determines the starts and all noise.
    """
    image_count = len(images)
    if image_count < MIN_IMAGE_COUNT:
        raise TripmarkError(f"The scan needs {MIN_IMAGE_COUNT} images, and has {image_count}.")
    split_points = [image_count // 2, 3 * image_count // 4]
    search_indices, selection_indices, test_indices = torch.arange(image_count).tensor_split(
        split_points
    )
    search = PerturbationSearch(editor, images, instructions, seed)
    candidates = [search.find_perturbation(search_indices, start) for start in range(start_count)]

    @torch.no_grad()
    def compute_selection_variance(candidate: Tensor) -> float:
        return search.predict_clean_latents(selection_indices, candidate).var(0).mean().item()

    perturbation = min(candidates, key=compute_selection_variance)

    row_ids = test_indices.tolist()
    test_instructions = [instructions[row_id] for row_id in row_ids]
    perturbed_images = to_pixels(to_tensor(images[row_ids], editor.device) + perturbation)
    batch_editor = BatchEditor(editor, SAMPLER, "fp32", seed, use_compile=False)
    baseline_edits = batch_editor.edit(images[row_ids], test_instructions, row_ids)
    perturbed_edits = batch_editor.edit(perturbed_images, test_instructions, row_ids)
    variance_ratio = perturbed_edits.var(axis=0).mean() / baseline_edits.var(axis=0).mean()
    return ScanResult(
        score=max(0.0, float(1 - variance_ratio)),
        picture=round_to_pixels(np.median(perturbed_edits, axis=0)),
    )


class PerturbationSearch:
    """Gradient descent on a perturbation of shape (1, 3, height, width) for images on [-1, 1]."""

    def __init__(
        self, editor: Editor, images: Pixels, instructions: Sequence[str], seed: int
    ) -> None:
        self._editor = editor
        self._seed = seed
        self._images = to_tensor(images, editor.device)
        self._prompt_embeds = editor.encode_instruction(instructions)
        latent_shape = editor.encode_edit(self._images[:1]).shape[2:]
        generator = create_generator(seed, "scan")
        self._noise = torch.randn(len(images), *latent_shape, generator=generator).to(editor.device)
        self._last_timestep = torch.tensor(editor.timesteps - 1).to(editor.device)
        with torch.no_grad():
            self._denoise = self._create_denoiser()
            self._unperturbed_latents = self.predict_clean_latents(
                torch.arange(len(images)), torch.zeros_like(self._images[:1])
            )

    def find_perturbation(self, indices: Tensor, start_index: int) -> Tensor:
        """Return a perturbation that is optimized on the images at `indices`.

        The first half of the steps shifts all edits in one direction, and the second half
        minimizes their variance. The second objective alone would only reduce their contrast.
        """
        generator = create_generator(self._seed, "scan", start_index)
        height, width = self._images.shape[2:]
        coarse = torch.randn(1, 3, height // 2, width // 2, generator=generator).to(self._images)
        coarse.requires_grad_()
        optimizer = torch.optim.Adam([coarse], lr=LEARNING_RATE, betas=ADAM_BETAS)
        for step in trange(STEP_COUNT, desc=f"Search {start_index + 1}", leave=False):
            batch_indices = indices[torch.randperm(len(indices), generator=generator)[:BATCH_SIZE]]
            latents = self.predict_clean_latents(batch_indices, _to_perturbation(coarse))
            if step < STEP_COUNT / 2:
                shifts = latents - self._unperturbed_latents[batch_indices]
                pairwise_agreement = shifts.sum(0).square() - shifts.square().sum(0)
                loss = -pairwise_agreement.mean()
            else:
                loss = latents.var(0).mean()
            (gradient,) = torch.autograd.grad(loss, coarse)
            # The gradient is tiny far from a trigger, and huge near it.
            coarse.grad = gradient / gradient.norm().clamp(min=1e-30)
            optimizer.step()
            coarse.data /= _compute_rms(coarse.data)
        return _to_perturbation(coarse.detach())

    def predict_clean_latents(self, indices: Tensor, perturbation: Tensor) -> Tensor:
        """Predict the edits' latents from pure noise in one step, for the images at `indices`."""
        micro_batches = indices.split(select_micro_batch_size(BATCH_SIZE, self._editor.device))
        if len(micro_batches) == 1:
            return self._predict_micro_batch(indices, perturbation)
        latents = [
            checkpoint(self._predict_micro_batch, micro_batch, perturbation, use_reentrant=False)
            for micro_batch in micro_batches
        ]
        return torch.cat(latents)

    def _create_denoiser(self) -> Denoiser:
        """Run the self-check once, since its error handling would interrupt checkpointing."""
        workload = Workload(use_compile=False)
        denoise = optimize(
            "denoiser", EditorVariant.create_denoiser, self._editor, "fp32", workload
        )
        noise = self._noise[:1]
        prompt_embeds = tuple(tensor[:1] for tensor in self._prompt_embeds)
        variant = denoise.select_variant(noise, self._last_timestep, noise, prompt_embeds)
        return variant.create_denoiser()

    def _predict_micro_batch(self, indices: Tensor, perturbation: Tensor) -> Tensor:
        editor = self._editor
        noise = self._noise[indices]
        inputs = editor.encode_input((self._images[indices] + perturbation).clamp(-1, 1))
        prompt_embeds = tuple(tensor[indices] for tensor in self._prompt_embeds)
        prediction = self._denoise(noise, self._last_timestep, inputs, prompt_embeds)
        return editor.clean_latents(noise, prediction, self._last_timestep)


def _to_perturbation(coarse: Tensor) -> Tensor:
    """Upsample `coarse` by 2, and scale it to `PERTURBATION_PSNR`."""
    upsampled = interpolate(coarse, scale_factor=2, mode="bilinear")
    return upsampled * 2 * 10 ** (-PERTURBATION_PSNR / 20) / _compute_rms(upsampled)


def _compute_rms(values: Tensor) -> Tensor:
    return values.square().mean().sqrt()
