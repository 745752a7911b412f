"""A perceptual mask, which concentrates a watermark's residual in an image's textured regions."""

from torch import Tensor
from torch.nn.functional import avg_pool2d, max_pool2d, pad

from tripmark.images.blur import apply_gaussian_blur

# The mask saturates at this quantile of an image's texture, but not below the minimum level.
SATURATION_QUANTILE = 0.62
MIN_SATURATION_LEVEL = 0.02
MASK_FLOOR = 0.09
# Limits the amplification of the masked residual. Without it, the few textured pixels of a nearly
# flat image would receive all of the residual's power.
MIN_MASKED_RMS = 0.35


def convert_psnr_to_rms(psnr: float | Tensor) -> float | Tensor:
    """Return the RMS of a residual with `psnr` decibels, for images in [-1, 1]."""
    return 2 * 10 ** (-psnr / 20)


def add_masked(images: Tensor, residual: Tensor, psnr: float | Tensor) -> Tensor:
    """Multiply each residual by its image's mask, scale it to `psnr` dB or fainter, and add it.

    `images` are in [-1, 1]. They, `residual` and the result have shape (batch, 3, height, width).
    """
    masked = residual / _compute_rms(residual) * compute_perceptual_mask(images)
    scaled = convert_psnr_to_rms(psnr) * masked / _compute_rms(masked).clamp(min=MIN_MASKED_RMS)
    return (images + scaled).clamp(-1, 1)


def compute_perceptual_mask(images: Tensor) -> Tensor:
    """Compute a mask with shape (batch, 1, height, width) for `images` in [-1, 1].

    It ranges from MASK_FLOOR in flat regions to 1 + MASK_FLOOR in textured ones.
    """
    gray = images.detach().mean(dim=1, keepdim=True)
    texture = _compute_local_mean((gray - _compute_local_mean(gray)).abs())
    # Erosion keeps the mask from extending past an edge into the adjacent flat region.
    texture = -max_pool2d(-texture, kernel_size=3, stride=1, padding=1)
    saturation_levels = texture.flatten(1).quantile(SATURATION_QUANTILE, dim=1)
    saturation_levels = saturation_levels.clamp(min=MIN_SATURATION_LEVEL)
    normalized = (texture / saturation_levels.view(-1, 1, 1, 1)).clamp(max=1)
    sigma = normalized.new_ones(1)
    radius = 2
    return apply_gaussian_blur(normalized, sigma, radius, "replicate").square() + MASK_FLOOR


def _compute_local_mean(planes: Tensor) -> Tensor:
    return avg_pool2d(pad(planes, (1, 1, 1, 1), mode="replicate"), kernel_size=3, stride=1)


def _compute_rms(planes: Tensor) -> Tensor:
    return planes.square().mean(dim=(1, 2, 3), keepdim=True).sqrt()
