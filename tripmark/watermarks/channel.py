"""What a watermark must survive in training: blur, noise, a crop, and the editor's VAE.

Images have shape (batch, 3, height, width) and lie in [-1, 1]. Random values come from torch's
global generator.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, grid_sample, linear, normalize

from tripmark.editors.interface import Editor
from tripmark.images.blur import apply_gaussian_blur
from tripmark.images.resize_modes import MAX_ASPECT_RATIO
from tripmark.images.tensors import create_pixel_grid
from tripmark.watermarks.keys import KEY_BITS

LATENT_MARGIN = 0.25  # In standard deviations of the scaled latents.
MIN_BLUR_SIGMA = 0.1

PosteriorEncoder = Callable[[Tensor], Tensor]
"""A differentiable `Editor.encode_edit`."""


def apply_blur_and_noise(images: Tensor, max_blur_sigma: float, max_noise_std: float) -> Tensor:
    """Apply Gaussian blur and noise, with uniformly random strengths for each image.

    Without them the watermark becomes so fine that the editor's VAE discards it.
    """
    blur_fractions, noise_fractions = torch.rand(2, len(images), 1, device=images.device)
    sigmas = (blur_fractions * max_blur_sigma).clamp(min=MIN_BLUR_SIGMA)
    blurred = apply_gaussian_blur(images, sigmas, round(2 * max_blur_sigma))
    noise = torch.randn(images.shape, device=images.device)
    return blurred + noise * (noise_fractions * max_noise_std).view(-1, 1, 1, 1)


def simulate_center_crop(images: Tensor, probability: float) -> Tensor:
    """Replace two opposite margins by repeated edges, as detection restores a cropped image."""
    crop_draws, extent_draws, axis_draws = torch.rand(3, len(images), device=images.device)
    extents = torch.where(crop_draws < probability, MAX_ASPECT_RATIO**-extent_draws, 1)
    x_limits = extents.where(axis_draws < 0.5, 1)
    y_limits = extents.where(axis_draws >= 0.5, 1)
    limits = torch.stack([x_limits, y_limits], dim=1)[:, None, None]
    grid = create_pixel_grid(images).clamp(-limits, limits)
    return grid_sample(images, grid, mode="nearest", padding_mode="border", align_corners=False)


class LatentLoss(nn.Module):
    """A training loss that decodes each bit from the watermark's shift of the editor's latents.

    Each bit has a direction of unit length, so only a larger shift that is the same for all images
    lowers the loss.
    """

    def __init__(self, editor: Editor, resolution: int) -> None:
        super().__init__()
        blank_image = torch.zeros(1, 3, resolution, resolution, device=editor.device)
        latent_count = editor.encode_input(blank_image).numel()
        directions = 1e-3 * torch.randn(KEY_BITS, latent_count).to(editor.device)
        self.directions = nn.Parameter(directions)
        self._scale = editor.latent_scale * (KEY_BITS / latent_count) ** 0.5 / LATENT_MARGIN

    def forward(
        self, encode: PosteriorEncoder, images: Tensor, marked: Tensor, keys: Tensor
    ) -> Tensor:
        """Compute the bit loss, for `keys` of shape (batch, KEY_BITS) with values 0 and 1."""
        shift = (encode(marked) - encode(images))[:, 0].flatten(1)
        logits = self._scale * linear(shift, normalize(self.directions))
        return binary_cross_entropy_with_logits(logits, keys)
