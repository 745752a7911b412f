"""Random distortions of training pairs, independent of the evaluation's Pillow distortions.

Each distortion takes:

- `pairs`: input images and their ground-truth edits, concatenated along the channel axis, with
  shape (batch, 6, height, width) and values in [0, 1];
- `strengths`: one value in [0, 1] for each pair, on the CPU;
- `generator`: a CPU generator, so that the parameters are the same on every device.

No distortion reads a value back from the device. The parameter ranges extend slightly beyond the
evaluation's default ranges.
"""

from collections.abc import Callable

import torch
from kornia.enhance import (
    adjust_brightness_accumulative,
    adjust_contrast_with_mean_subtraction,
    jpeg_codec_differentiable,
)
from kornia.filters import gaussian_blur2d
from kornia.geometry import bbox_generator, bbox_to_mask, get_affine_matrix2d, rotate, warp_affine
from torch import Generator, Tensor

from tripmark.images.tensors import copy_to_device, mask_to_indices

# Blur sigmas are in pixels at this resolution. The evaluation has its own constant, so that a
# change there does not invalidate training.
BLUR_REFERENCE_RESOLUTION = 256
BLUR_RADIUS_IN_SIGMAS = 2.4
MAX_NOISE_STD = 0.11


def distort_pairs(inputs: Tensor, edits: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
    """Apply one randomly selected distortion, at a random strength, to each pair.

    Args:
        inputs: uint8 images with shape (batch, height, width, 3).
        edits: The ground-truth edits, with the same shape and dtype.
        generator: A CPU generator.

    Returns:
        The distorted inputs and edits, with the same shape and dtype.
    """
    pairs = torch.cat([inputs, edits], dim=-1).permute(0, 3, 1, 2) / 255
    weights = torch.tensor(list(DISTORTION_WEIGHTS.values()), dtype=torch.float32)
    distortion_indices = weights.multinomial(len(pairs), replacement=True, generator=generator)
    strengths = torch.rand(len(pairs), generator=generator)
    for index, distortion in enumerate(DISTORTION_WEIGHTS):
        is_selected = distortion_indices == index
        if is_selected.any():
            row_indices = mask_to_indices(is_selected, pairs.device)
            pairs[row_indices] = distortion(pairs[row_indices], strengths[is_selected], generator)
    return split_pairs(255 * pairs)


def split_pairs(pairs: Tensor) -> tuple[Tensor, Tensor]:
    """Split floats in [0, 255] with shape (batch, 6, height, width) into inputs and edits.

    Both results are uint8 images with shape (batch, height, width, 3).
    """
    pixels = pairs.round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1)
    return pixels[..., :3], pixels[..., 3:]


def _apply_rotation(pairs: Tensor, strengths: Tensor, _: Generator) -> Tensor:
    degrees = _scale_to_range(strengths, -49, 49)
    return rotate(pairs, copy_to_device(degrees, pairs.device), align_corners=False)


def _apply_resized_crop(pairs: Tensor, strengths: Tensor, generator: Generator) -> Tensor:
    area_fractions = _scale_to_range(strengths, 0.45, 1)
    corners, sizes = _sample_boxes(pairs, area_fractions, generator)
    height, width = pairs.shape[2:]
    image_size = torch.tensor([width, height])
    scales = image_size / sizes
    # Move the center of the box to the center of the image, and scale about it.
    centers = corners + (sizes - 1) / 2
    translations = (image_size - 1) / 2 - centers
    transforms = get_affine_matrix2d(translations, centers, scales, angle=torch.zeros(len(pairs)))
    transforms = copy_to_device(transforms[:, :2], pairs.device)
    return warp_affine(
        pairs, transforms, (height, width), padding_mode="border", align_corners=False
    )


def _apply_erasing(pairs: Tensor, strengths: Tensor, generator: Generator) -> Tensor:
    area_fractions = _scale_to_range(strengths, 0.03, 0.28)
    corners, sizes = _sample_boxes(pairs, area_fractions, generator)
    # kornia tests pixel centers against the inclusive range [start, start + size - 1].
    boxes = bbox_generator(*(corners - 0.5).T, *(sizes + 1).T)
    masks = bbox_to_mask(copy_to_device(boxes, pairs.device), size=pairs.shape[2:])
    return pairs * (1 - masks[:, None])


def _apply_brightness(pairs: Tensor, strengths: Tensor, _: Generator) -> Tensor:
    return adjust_brightness_accumulative(pairs, _scale_to_range(strengths, 0.8, 2.1))


def _apply_contrast(pairs: Tensor, strengths: Tensor, _: Generator) -> Tensor:
    """Scale the input and the edit about their separate mean gray levels."""
    factors = _scale_to_range(strengths, 0.8, 2.1)
    adjusted = [
        adjust_contrast_with_mean_subtraction(images, factors) for images in pairs.chunk(2, dim=1)
    ]
    return torch.cat(adjusted, dim=1)


def _apply_blur(pairs: Tensor, strengths: Tensor, _: Generator) -> Tensor:
    sigmas = _scale_to_range(strengths, 2, 21) * min(pairs.shape[2:]) / BLUR_REFERENCE_RESOLUTION
    radius = round(BLUR_RADIUS_IN_SIGMAS * sigmas.max().item())
    # kornia validates `sigmas` on the device that holds them, so they stay on the CPU.
    return gaussian_blur2d(pairs, 2 * radius + 1, sigmas[:, None].expand(-1, 2), "replicate")


def _apply_jpeg(pairs: Tensor, strengths: Tensor, _: Generator) -> Tensor:
    """Compress only the input: a ground-truth edit has no compression artifacts."""
    inputs, edits = pairs.chunk(2, dim=1)
    compressed = jpeg_codec_differentiable(inputs, _scale_to_range(strengths, 8, 90))
    return torch.cat([compressed, edits], dim=1)


def _apply_noise(pairs: Tensor, strengths: Tensor, generator: Generator) -> Tensor:
    """Add Gaussian noise only to the input. kornia's noise does not accept a generator."""
    inputs, edits = pairs.chunk(2, dim=1)
    seed = int(torch.randint(2**62, (), generator=generator))
    device_generator = torch.Generator(pairs.device).manual_seed(seed)
    noise = torch.randn(inputs.shape, generator=device_generator, device=pairs.device)
    stds = copy_to_device(MAX_NOISE_STD * strengths, pairs.device).view(-1, 1, 1, 1)
    return torch.cat([inputs + noise * stds, edits], dim=1)


def _sample_boxes(
    pairs: Tensor, area_fractions: Tensor, generator: Generator
) -> tuple[Tensor, Tensor]:
    """Sample one box inside each image, with the image's aspect ratio.

    Returns:
        The top-left corners (x, y) and the sizes (width, height), in pixels from the image's
        top-left edge. Both have shape (batch, 2) and are on the CPU.
    """
    height, width = pairs.shape[2:]
    image_size = torch.tensor([width, height])
    sizes = area_fractions.sqrt()[:, None] * image_size
    positions = torch.rand(2, len(pairs), generator=generator).T
    return positions * (image_size - sizes), sizes


def _scale_to_range(strengths: Tensor, minimum: float, maximum: float) -> Tensor:
    return minimum + (maximum - minimum) * strengths


# Relative sampling weights. The distortions to which the trigger is least robust have the largest.
DISTORTION_WEIGHTS: dict[Callable[[Tensor, Tensor, Generator], Tensor], int] = {
    _apply_rotation: 6,
    _apply_resized_crop: 5,
    _apply_erasing: 1,
    _apply_brightness: 1,
    _apply_contrast: 1,
    _apply_blur: 2,
    _apply_jpeg: 1,
    _apply_noise: 1,
}
