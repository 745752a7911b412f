"""Removing a watermark from images: by denoising, by regeneration, or by estimating it."""

from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.fft import dctn, idctn
from scipy.ndimage import gaussian_filter
from skimage.restoration import denoise_tv_chambolle
from torch import Tensor

from tripmark.editors.interface import Editor
from tripmark.images.pixels import Pixels, map_in_threads, round_to_pixels
from tripmark.images.tensors import create_generator, iter_chunks, to_pixels
from tripmark.optimization.levels import Workload
from tripmark.optimization.optimize import optimize
from tripmark.optimization.variant import EditorVariant
from tripmark.project.schema import Precision

DDIM_STEP_COUNT = 5
# Over the channel axis, the DCT separates brightness from two opponent colors.
DCT_AXES = (-3, -2, -1)
SPECTRUM_SMOOTHING_SIGMAS = (1.5, 1.5, 0)

ResidualEstimate = NDArray[np.float64]
"""An estimate of what a watermark adds to an image, in 8-bit levels."""


def denoise_images(images: Pixels, weight: float) -> Pixels:
    """Apply total-variation denoising of strength `weight` to each channel of uint8 `images`."""
    denoised = map_in_threads(
        lambda image: denoise_tv_chambolle(image, weight, channel_axis=-1), images
    )
    return round_to_pixels(255 * np.stack(denoised))


class Regenerator:
    """The regeneration attacks of WAVES, on uint8 images of shape (n, height, width, 3).

    Args:
        editor: An editor without the backdoor, which serves as the VAE and the diffusion model.
        precision: The precision to compute in.
        seed: The run's seed.
    """

    def __init__(self, editor: Editor, precision: Precision, seed: int) -> None:
        self._editor = editor
        self._seed = seed
        optimize_for_editor = partial(
            optimize, editor=editor, precision=precision, workload=Workload(use_compile=False)
        )
        self._encode = optimize_for_editor("encoder", EditorVariant.create_encoder)
        self._denoise = optimize_for_editor("denoiser", EditorVariant.create_denoiser)
        self._decode = optimize_for_editor("decoder", EditorVariant.create_decoder)

    def regenerate_with_vae(self, images: Pixels, pass_count: int) -> Pixels:
        """Encode and decode `images` `pass_count` times."""
        for _ in range(pass_count):
            images = self.regenerate_with_diffusion(images, timestep=0)
        return images

    @torch.no_grad()
    def regenerate_with_diffusion(self, images: Pixels, timestep: int) -> Pixels:
        """Add the noise of `timestep` to the latents, and denoise them without conditioning."""
        editor = self._editor
        generator = create_generator(self._seed, "regeneration", timestep)
        outputs = []
        for (chunk,) in iter_chunks(editor.device, images):
            latents = editor.sample_latents(self._encode(chunk), 0)
            noise = torch.randn(latents.shape, generator=generator).to(editor.device)
            outputs.append(to_pixels(self._decode(self._run_ddim(latents, noise, timestep))))
        return np.concatenate(outputs)

    def _run_ddim(self, latents: Tensor, noise: Tensor, first_timestep: int) -> Tensor:
        editor = self._editor
        prompt_embeds = editor.encode_instruction([""] * len(latents))
        timesteps = torch.linspace(first_timestep, 0, DDIM_STEP_COUNT + 1, device=latents.device)
        timesteps = timesteps.round()
        for timestep in timesteps[timesteps > 0].long():
            noisy = editor.add_noise(latents, noise, timestep)
            prediction = self._denoise(noisy, timestep, torch.zeros_like(noisy), prompt_embeds)
            latents = editor.clean_latents(noisy, prediction, timestep)
            # `add_noise` is linear in both arguments, so it can be solved for the noise.
            signal = editor.add_noise(latents, 0 * noise, timestep)
            noise_scale = editor.add_noise(0 * noise, torch.ones_like(noise), timestep)
            noise = (noisy - signal) / noise_scale
        return latents


def estimate_from_pairs(marked: Pixels, originals: Pixels) -> ResidualEstimate:
    """Estimate the residual as the mean difference between `marked` images and `originals`."""
    return (marked - originals.astype(float)).mean(axis=0)


class BlindEstimator:
    """Estimates a residual without the originals, from the statistics of `unrelated_images`."""

    def __init__(self, unrelated_images: Pixels) -> None:
        self._image_count = len(unrelated_images)
        self._mean_image = unrelated_images.mean(axis=0)
        spectra = dctn(unrelated_images.astype(np.float32), axes=DCT_AXES, norm="ortho")
        self._spectrum_variance = spectra.var(axis=0)

    def estimate(self, marked: Pixels) -> ResidualEstimate:
        """Average the `marked` images, and suppress their content with a Wiener filter."""
        spectrum = dctn(marked.mean(axis=0) - self._mean_image, axes=DCT_AXES, norm="ortho")
        sampling_variance = self._spectrum_variance * (1 / len(marked) + 1 / self._image_count)
        content_power = gaussian_filter(sampling_variance, SPECTRUM_SMOOTHING_SIGMAS)
        observed_power = gaussian_filter(spectrum**2, SPECTRUM_SMOOTHING_SIGMAS)
        gain = 1 - content_power / np.maximum(observed_power, content_power + 1e-9)
        return idctn(gain * spectrum, axes=DCT_AXES, norm="ortho")
